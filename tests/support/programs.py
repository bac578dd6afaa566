"""Runs dtpg's commands as a user does, and looks for what they leave behind."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

DTPG = (sys.executable, "-m", "dtpg")


def run(*command, env=None, **options):
    """Run a command to its end, with `env` added to the environment."""
    return subprocess.run(
        command,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        check=False,
        **options,
    )


def eventually(condition, timeout=30):
    """Wait until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s"
        time.sleep(0.02)
    return value


class TempRoot:
    """A TMPDIR that any user can write to. It marks the files and processes of one test."""

    def __init__(self, path):
        self.path = path
        self.env = {"TMPDIR": str(path)}

    def processes(self):
        found = []
        for process in psutil.process_iter():
            # PostgreSQL writes its process titles over its environment, but stays in its folder.
            with suppress(psutil.Error, FileNotFoundError):  # an old psutil lets that through
                in_folder = process.cwd().startswith(str(self.path))
                if in_folder or process.environ().get("TMPDIR") == str(self.path):
                    found.append(process)
        return found

    def leftovers(self):
        return [*self.path.iterdir(), *self.processes()]


@pytest.fixture
def temp_root():
    # Not under tmp_path, which is private, and too long for a socket.
    with tempfile.TemporaryDirectory(prefix="a space ", dir="/tmp") as name:
        path = Path(name).resolve()
        path.chmod(0o1777)
        yield TempRoot(path)


@pytest.fixture
def closed_port():
    """A loopback port that is reserved for the test and refuses connections."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]
