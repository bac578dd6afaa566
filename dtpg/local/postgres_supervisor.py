"""The process that owns a local server's folder and its postmaster.

It is a process of its own so that it can clean up after an owner that was killed outright.
It reads one request a line, as JSON, and answers each with one line. It runs as a script and
imports only the standard library, so that it starts at once.
"""

import fcntl
import hashlib
import json
import os
import pwd
import select
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

# A socket's whole path must fit in 103 bytes on macOS.
_LONGEST_PARENT = 64
_ROOTS_HOMES = Path("/var/lib/dtpg")
_START_TIMEOUT = 60.0
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Cluster:
    """A private folder with a data directory, a socket and a log, and the server running in it."""

    def __init__(self) -> None:
        # PostgreSQL refuses to run as root.
        self._user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="dtpg-", dir=self._parent_folder()))
        self._log = self._folder / "server.log"
        self._data = self._folder / "data"
        self._bin_dir = Path()
        self._process: subprocess.Popen[bytes] | None = None

    def settle(self, home: str) -> str:
        """Keep the data in a folder that lasts, and return that. No other server may use it."""
        folder = Path(home)
        if not self._can_reach(next(parent for parent in folder.parents if parent.exists())):
            # Rather than open root's private folders to the user that the server runs as.
            folder = _ROOTS_HOMES / hashlib.sha256(os.fsencode(home)).hexdigest()[:16]
        if not folder.exists():
            folder.mkdir(parents=True)
            folder.chmod(0o711)
            (folder / ".gitignore").write_text("*\n")
        try:
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(
                f"another is using {folder}. Stop that, or use another folder."
            ) from None
        self._data = folder / "pgdata"
        return str(folder)

    def create(
        self, bin_dir: str, site_packages: str | None, parts: list[str], password: str
    ) -> str:
        self._bin_dir = Path(bin_dir)
        if not self._can_reach(self._bin_dir):
            self._copy_programs(site_packages, parts)
        (self._folder / "password").write_text(password)
        if self._user:
            for path in (self._folder, *self._folder.rglob("*")):
                os.chown(path, self._user.pw_uid, self._user.pw_gid, follow_symlinks=False)
        if not self._data.exists():
            self._initialise()
        return str(self._folder)

    def _initialise(self) -> None:
        # Under another name until it is whole, since the next start would trust a part of it.
        fresh = self._data.with_suffix(".incomplete")
        shutil.rmtree(fresh, ignore_errors=True)
        fresh.mkdir(0o700)
        if self._user:
            os.chown(fresh, self._user.pw_uid, self._user.pw_gid)
        # The folder's mode guards the socket. Any local user can reach a port, hence the password.
        initdb = self._spawn(
            "initdb",
            f"--pgdata={fresh}",
            "--username=postgres",
            "--pwfile=password",
            "--auth-local=trust",
            "--auth-host=scram-sha-256",
            "--encoding=UTF8",
            "--no-locale",
            *([] if self._keeps_data else ["--no-sync"]),
        )
        if initdb.wait() != 0:
            raise self._failure("initdb failed")
        fresh.rename(self._data)

    @property
    def _keeps_data(self) -> bool:
        return self._data.parent != self._folder

    def start(self, settings: dict[str, str]) -> int:
        if self._process and self._process.poll() is None:
            return self._process.pid
        settings = {"unix_socket_directories": f'"{self._folder}"', **settings}
        options = (f"--{name}={value}" for name, value in settings.items())
        postgres = self._spawn("postgres", "-D", str(self._data), *options)
        deadline = time.monotonic() + _START_TIMEOUT
        while not self._is_ready(postgres.pid):
            if postgres.poll() is not None or time.monotonic() > deadline:
                raise self._failure("postgres did not start")
            time.sleep(0.01)
        return postgres.pid

    def stop(self, signal_number: int) -> None:
        if self._process:
            self._process.send_signal(signal_number)
            self._process.wait()

    def remove(self) -> None:
        self.stop(signal.SIGINT if self._keeps_data else signal.SIGQUIT)
        shutil.rmtree(self._folder)

    def _spawn(self, program: str, *arguments: str) -> "subprocess.Popen[bytes]":
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [self._bin_dir / program, *arguments],
                cwd=self._folder,
                env={name: value for name, value in os.environ.items() if name[:2] != "PG"}
                | {"LC_ALL": "C"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                user=self._user.pw_uid if self._user else None,
                group=self._user.pw_gid if self._user else None,
                extra_groups=[] if self._user else None,
            )
        return self._process

    def _is_ready(self, pid: int) -> bool:
        """Read the postmaster's status as pg_ctl does, from the eighth line of its pid file."""
        try:
            lines = (self._data / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:
            return False
        return len(lines) >= 8 and lines[0] == str(pid) and lines[7].strip() == "ready"

    def _parent_folder(self) -> Path:
        preferred = Path(tempfile.gettempdir()).resolve()
        # libpq reads a comma in a host as a list of hosts.
        fits = len(os.fsencode(preferred)) <= _LONGEST_PARENT and "," not in str(preferred)
        return preferred if fits and self._can_reach(preferred) else Path("/tmp")

    def _can_reach(self, folder: Path) -> bool:
        return self._user is None or all(
            path.stat().st_mode & stat.S_IXOTH for path in (folder, *folder.parents)
        )

    def _copy_programs(self, site_packages: str | None, parts: list[str]) -> None:
        """Copy programs out of root's private folders, rather than open those to everyone."""
        if site_packages is None:
            raise RuntimeError(
                f"PostgreSQL does not run as root, and other users cannot read {self._bin_dir}. "
                "Run as an ordinary user, or install PostgreSQL in a public folder."
            )
        copy = self._folder / "programs"
        for part in parts:
            shutil.copytree(part, copy / Path(part).relative_to(site_packages))
        self._bin_dir = copy / self._bin_dir.relative_to(site_packages)

    def _failure(self, what: str) -> RuntimeError:
        last_lines = self._log.read_text(errors="replace").splitlines()[-8:]
        return RuntimeError("\n".join([f"{what}. Its log ends:", *last_lines]))


def _next_request(owner: int) -> dict[str, Any] | None:
    # A fork of the owner can keep the pipe open after the owner's death, so watch both.
    while os.getppid() == owner:
        if select.select([sys.stdin], [], [], 0.2)[0]:
            line = sys.stdin.readline()
            return json.loads(line) if line else None
    return None


def main(owner: int) -> None:
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda *_: sys.exit())
    cluster = Cluster()
    try:
        while request := _next_request(owner):
            try:
                reply = {"result": getattr(cluster, request["method"])(**request["arguments"])}
            except (OSError, RuntimeError) as error:
                reply = {"error": str(error)}
            with suppress(BrokenPipeError):
                os.write(sys.stdout.fileno(), f"{json.dumps(reply)}\n".encode())
    finally:
        for number in _ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        cluster.remove()


if __name__ == "__main__":
    main(owner=int(sys.argv[1]))
