"""A small process that renews a worker's lease while the worker is too busy to.

The heartbeat's thread needs the GIL, which user code can keep from it for any length of time.
"""

import contextlib
import json
import logging
import math
import os
import subprocess
import sys
import threading
import time

from dtpg.model.leases import Lease
from dtpg.store import forks, renewing

logger = logging.getLogger("dtpg.worker")

_LONGEST_PAUSE = 60.0
_CALM_SECONDS = 60.0
"""A renewer that was needed has loaded psycopg. This much later a small one replaces it."""


class Renewer:
    """Runs dtpg/store/renewing.py, which ends with this process however that ends."""

    def __init__(self, conninfo: str, schema: str, name: str) -> None:
        self._conninfo, self._schema, self._name = conninfo, schema, name
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._lease_line = b""
        self._start_at = self._pause = 0.0
        self._postponed_at = self._replace_at = math.inf
        forks.reset_in_children(self, Renewer._disown)

    def keep_running(self) -> None:
        """Start the process, and another if it has ended or grown."""
        if self._process is not None and (status := self._process.poll()) is not None:
            logger.warning(
                'The renewer of worker "%s" ended with status %d, and is started again',
                *(self._name, status),
            )
            self.close()
        now, previous = time.monotonic(), self._process
        if now < (self._start_at if previous is None else self._replace_at):
            return
        self._replace_at = math.inf
        is_failing = now < self._start_at + _LONGEST_PAUSE
        self._pause = min(2 * self._pause or 0.1, _LONGEST_PAUSE) if is_failing else 0.0
        self._start_at = now + self._pause
        try:
            self._start()
        except OSError as error:
            logger.warning(
                'Worker "%s" cannot start its renewer, so it loses its lease if the GIL is held '
                "for a minute: %s",
                *(self._name, error),
            )
        else:
            _end(previous)  # only now, so that the lease is never left without one

    def postpone(self, lease: Lease) -> None:
        """Say that the worker is looking after this lease itself. Safe from any thread."""
        with self._lock:
            if (now := time.monotonic()) > self._postponed_at + renewing.LATE_SECONDS:
                self._replace_at = now + _CALM_SECONDS
            self._postponed_at = now
            self._lease_line = _line([lease.worker_id, lease.request_id])
            self._write(self._lease_line)

    def close(self) -> None:
        with self._lock:
            process, self._process = self._process, None
        _end(process)

    def _start(self) -> None:
        # In a bundled program the executable is the program, which would start another worker.
        if getattr(sys, "frozen", False) or not sys.executable:
            raise OSError("this program has no Python interpreter to run it with")
        settings = {
            "name": self._name,
            "pid": os.getpid(),
            "conninfo": self._conninfo,
            "schema": self._schema,
            "path": [str(folder) for folder in sys.path],
        }
        # A child that was forked meanwhile would hold pipes whose closing Popen waits for.
        with forks.postponed, self._lock:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-P", renewing.__file__],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                start_new_session=True,  # out of reach of Ctrl-C
            )
            self._write(_line(settings) + self._lease_line)
            if os.name == "posix" and self._process.stdin is not None:
                # A renewer that has stopped reading must not hold up the heartbeat.
                os.set_blocking(self._process.stdin.fileno(), False)

    def _write(self, line: bytes) -> None:
        if self._process is not None and self._process.stdin is not None:
            with contextlib.suppress(OSError):  # it has ended, which `keep_running` will see
                self._process.stdin.write(line)

    def _disown(self) -> None:
        process, self._process, self._lock = self._process, None, threading.Lock()
        if process is not None and process.stdin is not None:
            process.stdin.close()
            process.returncode = 0  # it is not this process's to wait for


def _end(process: subprocess.Popen[bytes] | None) -> None:
    if process is not None:
        with process:
            process.kill()


def _line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"
