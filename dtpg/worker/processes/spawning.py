"""Starts a child process that cannot outlive this one, and ends it with all that it has started."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from dtpg.store import forks
from dtpg.worker.processes.protocol import Channel

# The worker's own folders come last until dtpg is loaded, since a file there may be named like a
# module that dtpg needs. The worker's copy of dtpg comes first.
_PROGRAM = (
    "import sys; _, socket, home, *path = sys.argv; sys.path += path; "
    "sys.path.insert(0, home); import dtpg; del sys.path[0]; "
    "from dtpg.worker.processes.child import main; main(int(socket))"
)


class Process:
    """A new interpreter, and not a fork, which would inherit the locks of the worker's threads.

    It leads a process group of its own. So Ctrl-C does not reach it, and one signal ends it with
    its descendants.
    """

    def __init__(self) -> None:
        home = str(Path(__file__).parents[3])
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        # A child that was forked meanwhile would keep this one's ends of the pipes open.
        with forks.postponed, contextlib.ExitStack() as childs_ends:
            ours, theirs = multiprocessing.Pipe()
            watched, self._lifeline = multiprocessing.Pipe(duplex=False)
            passed = [childs_ends.enter_context(end).fileno() for end in (theirs, watched)]
            self.channel = Channel(ours)
            forks.reset_in_children(self, lambda process: process._lifeline.close())
            arguments = [str(theirs.fileno()), home, *map(str, sys.path)]
            self._popen = subprocess.Popen(
                [sys.executable, *flags, "-P", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=passed,
                start_new_session=True,
            )
            self.pid = self._popen.pid
            _kill_when_closed(watched.fileno(), self.pid)

    def has_exited(self) -> bool:
        return self._popen.poll() is not None

    def kill(self) -> None:
        """From any thread."""
        if self._lifeline.closed:  # its id may be another process's by now
            return
        descendants = []  # some may have left its group
        with contextlib.suppress(psutil.Error, OSError):
            if not self.has_exited():
                descendants = psutil.Process(self.pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        for descendant in descendants:
            with contextlib.suppress(psutil.Error):
                descendant.kill()

    def close(self, seconds: float) -> int:
        """Give it that long to exit, kill whatever is left, and return its status."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(seconds)
        self.kill()
        self._lifeline.close()
        self.channel.close()
        return self._popen.wait()


def _kill_when_closed(pipe: int, group: int) -> None:
    """Have Linux kill the group when the pipe's other end closes, as it does at this one's death.

    That needs no code to run in the child, which may hold the GIL or be stopped. On other systems
    the child's listener kills the group.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    if status == -signal.SIGKILL:
        return "was killed by SIGKILL, which is what the system sends when it is out of memory"
    name = next((found.name for found in signal.Signals if found == -status), f"signal {-status}")
    return f"was killed by {name} ({signal.strsignal(-status)})"
