"""Runs Python files as processes that cannot outlive this one."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

_EXIT_WITH_PARENT = Path(__file__).with_name("exit_with_parent.py")


def forget_variables(*prefixes: str) -> None:
    """Remove these from the environment, for this process and all that it starts."""
    for name in list(os.environ):
        if name.upper().startswith(prefixes):
            del os.environ[name]


class ChildProcesses:
    """Processes that get SIGTERM when this is closed or when this process ends, however it ends."""

    def __init__(self) -> None:
        self._files: dict[subprocess.Popen[bytes], Path] = {}

    def start(
        self, file: Path, environment: Mapping[str, str], *arguments: str, quiet: bool = False
    ) -> int:
        """Run the file, and return its process's id. A quiet one logs only errors."""
        # In a session of its own it does not get Ctrl-C, so its owner decides what stops first.
        process = subprocess.Popen(
            [sys.executable, "-P", _EXIT_WITH_PARENT, "quiet" if quiet else "", file, *arguments],
            stdin=subprocess.PIPE,
            env=environment,
            start_new_session=True,
        )
        self._files[process] = file
        return process.pid

    def ended(self) -> list[Path]:
        """Return the files whose processes have exited."""
        return [file for process, file in self._files.items() if process.poll() is not None]

    def close(self) -> None:
        """Stop them all at once, and wait for them."""
        for process in self._files:
            if process.stdin:
                process.stdin.close()
        for process in self._files:
            process.wait()
