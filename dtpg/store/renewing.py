"""The program of a worker's renewer. See dtpg/worker/scheduler/renewer.py.

It reads lines of JSON: first its settings, then the lease each time that the worker has renewed it.
It stays small by importing only the standard library until the worker is late.
"""

import contextlib
import json
import os
import signal
import sys
import threading
import time
from typing import Any, BinaryIO

LATE_SECONDS = 2.5
"""A worker beats every second, and counts as live for five."""
_RENEW_SECONDS = 1.0
_CALL_TIMEOUT = 10.0
WARN_SECONDS = 10.0
REPEAT_WARNING_SECONDS = 60.0


class _Renewing:
    """Renews the worker's lease whenever its own heartbeat is late."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._name, self._pid = settings["name"], settings["pid"]
        self._conninfo, self._schema = settings["conninfo"], settings["schema"]
        self._lease: tuple[int, str] | None = None
        self._has_heard = threading.Event()
        self._warn_at = 0.0

    def listen(self, pipe: BinaryIO) -> None:
        try:
            for line in pipe:
                self._lease = json.loads(line)
                self._has_heard.set()
        finally:
            os._exit(0)

    def watch(self) -> None:
        while True:
            if self._has_heard.wait(LATE_SECONDS):
                self._has_heard.clear()
            elif self._is_worker_running() and self._lease is not None:
                self._stand_in(self._lease)

    def _stand_in(self, lease: tuple[int, str]) -> None:
        """Renew the lease until the worker is heard again, stops or dies."""
        from dtpg.model.errors import DtpgError
        from dtpg.store.session import Session

        # Whatever keeps this process from the server, the worker will meet and report itself.
        with (
            contextlib.suppress(DtpgError),
            Session(self._conninfo, self._schema, "dtpg renewer", _CALL_TIMEOUT) as session,
        ):
            while not self._has_heard.is_set() and self._is_worker_running():
                [(busy_for,)] = session.rows(
                    "select dtpg.renew_lease($1, $2, $3)", [*lease, session.backend_pid]
                )
                self._warn(busy_for)
                self._has_heard.wait(_RENEW_SECONDS)

    def _is_worker_running(self) -> bool:
        """Exits if it has died: a child that native code has forked can keep the pipe open."""
        import psutil

        try:
            status = psutil.Process(self._pid).status()
        except psutil.NoSuchProcess:
            sys.exit()
        if status in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD):
            sys.exit()
        return status not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)

    def _warn(self, busy_for: float) -> None:
        """The worker's own logging cannot run just now."""
        if busy_for >= WARN_SECONDS and time.monotonic() >= self._warn_at:
            self._warn_at = time.monotonic() + REPEAT_WARNING_SECONDS
            with contextlib.suppress(OSError):
                print(
                    f'dtpg: Worker "{self._name}" (process {self._pid}) has been too busy for its '
                    f"heartbeat for {busy_for:.0f} s, and keeps its lease. If that lasts, see what "
                    f"holds the GIL: py-spy dump --pid {self._pid}",
                    file=sys.stderr,
                )


def main() -> None:
    # A supervisor may signal every process of the service, and the worker then drains for a while.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    pipe = os.fdopen(0, "rb")  # Python cannot exit while a thread reads sys.stdin
    if line := pipe.readline():
        settings = json.loads(line)
        sys.path[:] = settings["path"]
        renewing = _Renewing(settings)
        threading.Thread(target=renewing.listen, args=[pipe], daemon=True).start()
        renewing.watch()


if __name__ == "__main__":
    main()
