"""The processes that a run starts, and the CPU time that they use."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass

import grpc
import psutil

from tests.benchmarks.systems import CHECKOUT


def environment(database_url, folder):
    """With no DTPG_* variable and no .env file: default settings, and never a real database."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("DTPG_")}
    return kept | {"DATABASE_URL": database_url, "PYTHONPATH": str(CHECKOUT), "TMPDIR": folder}


@contextlib.contextmanager
def running(database_url, module, *arguments, **variables):
    """The process of a module of this package, from when it calls `common.ready`."""
    command = [sys.executable, "-m", f"{__package__}.{module}", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command, cwd=folder, env=environment(database_url, folder) | variables, **pipes
        ) as it,
    ):
        try:
            if "ready\n" not in it.stdout:
                raise SystemExit(f"{' '.join(command[2:])} did not start.")
            yield psutil.Process(it.pid)
        finally:
            it.kill()


@contextlib.contextmanager
def serving_grpc(module_and_arguments, address, **options):
    """A channel to that process, once it answers."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen([sys.executable, "-m", *module_and_arguments], **pipes, **options) as it,
        grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)]) as channel,
    ):
        try:
            grpc.channel_ready_future(channel).result(60)
            yield channel
        finally:
            it.kill()


def cpu_seconds(process, *, live_children=False):
    """Its own time, and that of the children that have ended."""
    seconds = 0
    for each in [process, *(process.children() if live_children else [])]:
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(each.cpu_times()[:4])
    return seconds


@dataclass
class Meter:
    """Wall and CPU seconds of the last `with` block. The client is this process."""

    server: psutil.Process
    workers: list[psutil.Process]

    def __enter__(self):
        self._cpu, self._start = self._read(), time.perf_counter()

    def __exit__(self, *_):
        self.seconds = time.perf_counter() - self._start
        self.cpu = {side: used - self._cpu[side] for side, used in self._read().items()}

    def _read(self):
        return {
            "client": cpu_seconds(psutil.Process()),
            "workers": sum(map(cpu_seconds, self.workers)),
            "database": cpu_seconds(self.server, live_children=True),
        }
