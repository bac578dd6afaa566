"""Workers as real processes, which a test can signal."""

import contextlib
import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.support.programs import eventually

# Every program has `worker`, and `note`, which adds a line to the test's ledger.
_OPENING = """
import asyncio, logging, os, pathlib, sys, time
from datetime import timedelta
import dtpg

logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
worker = dtpg.Worker({options})

def note(*words):
    with open("ledger", "a") as ledger:
        ledger.write(" ".join(map(str, words)) + "\\n")

def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


class Fleet:
    def __init__(self, url, folder):
        self.url, self.folder = url, folder
        self._processes = []
        (folder / "ledger").touch()

    def start(self, code, *, options="", run="worker.run()", env=None, wait=True):
        """Run a worker with this code, by default until it serves."""
        program = self.folder / f"worker_{len(self._processes)}.py"
        program.write_text(f"{_OPENING.format(options=options)}\n{textwrap.dedent(code)}\n{run}\n")
        return self.run(program, env=env, wait=wait)

    def run(self, *arguments, env=None, wait=True):
        log = self.folder / f"worker_{len(self._processes)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                env=os.environ | {"DATABASE_URL": self.url} | (env or {}),
                cwd=self.folder,
                stdout=output,
                stderr=output,
            )
        process.log = log.read_text
        self._processes.append(process)
        if wait:
            eventually(lambda: "is serving" in process.log() or process.poll() is not None)
        return process

    def ledger(self):
        return (self.folder / "ledger").read_text().splitlines()

    def touch(self, name):
        (self.folder / name).touch()

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
            print(process.log())  # pytest shows it if the test has failed


@pytest.fixture
def fleet(url, tmp_path):
    made = Fleet(url, tmp_path)
    yield made
    made.close()


def renewer_of(process):
    def find():
        children = psutil.Process(process.pid).children()
        with contextlib.suppress(psutil.NoSuchProcess):  # one that is being replaced just now
            return [child for child in children if "renewing.py" in "".join(child.cmdline())]
        return []

    [renewer] = eventually(find)
    return renewer


def expire(hub, process):
    """Take a stopped or dead process's work back now, without sitting its lease out."""

    def is_reaped():
        # Aged at each try, since a heartbeat that was under way renews the lease.
        age = "update dtpg._workers set seen_at = seen_at - interval '2 minutes' where pid = %s"
        hub.rows(age, process.pid)
        hub.rows("select dtpg.reap()")
        return not hub.rows("select from dtpg._workers where pid = %s", process.pid)

    eventually(is_reaped)
