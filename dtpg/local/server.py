"""Starts, interrupts and removes a local PostgreSQL server."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from dtpg.local.programs import find_programs
from dtpg.model.errors import DtpgError

_SUPERVISOR = Path(__file__).with_name("postgres_supervisor.py")


class LocalServerError(DtpgError):
    """The local server could not be created or started."""


class LocalServer:
    """A PostgreSQL server in a private temporary folder. Entering `with` starts it.

    The server and its files go away when it is closed or when this process ends, however it ends.

    Args:
        bin_dir: The folder of `initdb` and `postgres`. By default they are looked for.
        tcp: Also listen on a free loopback port, behind a random password: see `tcp_url`.
        settings: Server settings, such as `{"max_connections": 300}`. Each start reads them.
        home: A folder in which the data, the port and the password outlast the server.
    """

    def __init__(
        self,
        *,
        bin_dir: str | Path | None = None,
        tcp: bool = False,
        settings: Mapping[str, object] | None = None,
        home: Path | None = None,
    ) -> None:
        self._programs = find_programs(None if bin_dir is None else Path(bin_dir))
        self._tcp = tcp
        self._password = secrets.token_hex(16)
        self._supervisor: subprocess.Popen[str] | None = None
        self._folder: Path | None = None
        self.home = home and home.expanduser().resolve()
        self.settings = dict(settings or {})
        # Without TCP the port only names the socket's file, so it cannot clash.
        self.port = _free_port() if tcp else 5432
        self.pid: int | None = None

    @property
    def folder(self) -> Path:
        """The folder that holds the socket, `server.log` and, without a `home`, `data`."""
        if self._folder is None:
            raise LocalServerError("The local server has not been started: call start() first.")
        return self._folder

    @property
    def url(self) -> str:
        """The superuser's URL, through the socket."""
        return f"postgresql://postgres@/postgres?host={quote(str(self.folder))}&port={self.port}"

    @property
    def tcp_url(self) -> str:
        """The superuser's URL, through the loopback port."""
        if not self._tcp:
            raise LocalServerError("The local server has no port: make it with tcp=True.")
        return f"postgresql://postgres:{self._password}@127.0.0.1:{self.port}/postgres"

    def start(self) -> None:
        """Return once it accepts connections. After `stop` or `crash`, its data and URLs stay."""
        try:
            if self._supervisor is None:
                self._create()
            address = {"listen_addresses": "127.0.0.1" if self._tcp else "", "port": self.port}
            self.pid = self._ask("start", settings={**address, **self.settings})
        except BaseException:
            self.close()
            raise

    def stop(self) -> None:
        """Disconnect every client and shut down cleanly, as a planned restart does."""
        self._ask("stop", signal_number=signal.SIGINT)
        self.pid = None

    def crash(self) -> None:
        """End every server process without a checkpoint: the next start runs crash recovery."""
        self._ask("stop", signal_number=signal.SIGQUIT)
        self.pid = None

    def close(self) -> None:
        """Stop the server and remove its files."""
        supervisor, self._supervisor, self.pid = self._supervisor, None, None
        if supervisor is not None:
            with suppress(BrokenPipeError):
                supervisor.communicate("null\n")

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _create(self) -> None:
        # In a session of its own, Ctrl-C does not take the server from under its clients.
        self._supervisor = subprocess.Popen(
            [sys.executable, "-I", "-S", _SUPERVISOR, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        if self.home is not None:
            self.home = Path(self._ask("settle", home=self.home))
            self._keep_login(self.home / "login.json")
        self._folder = Path(self._ask("create", password=self._password, **vars(self._programs)))

    def _keep_login(self, file: Path) -> None:
        """Use the last start's password, and its port unless that has been taken."""
        if file.exists():
            login = json.loads(file.read_text())
            self._password = login["password"]
            with suppress(OSError):
                self.port = _free_port(login["port"])
        file.touch(0o600)
        file.write_text(json.dumps({"password": self._password, "port": self.port}))

    def _ask(self, method: str, **arguments: object) -> Any:
        if (
            self._supervisor is None
            or self._supervisor.stdin is None
            or self._supervisor.stdout is None
        ):
            raise LocalServerError("The local server is not open: call start() first.")
        request = json.dumps({"method": method, "arguments": arguments}, default=str)
        with suppress(BrokenPipeError):
            print(request, file=self._supervisor.stdin, flush=True)
        reply = json.loads(
            self._supervisor.stdout.readline() or '{"error": "its supervisor has exited."}'
        )
        if "error" in reply:
            raise LocalServerError(f"The local PostgreSQL server failed: {reply['error']}")
        return reply["result"]


def _free_port(wanted: int = 0) -> int:
    with socket.create_server(("127.0.0.1", wanted)) as probe:
        return int(probe.getsockname()[1])
