"""A file in which each run of an activity notes itself, out of reach of the database's faults."""

import json
import os
import secrets
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

FILE = "ledger"


class Run(NamedTuple):
    nonce: str
    role: str
    name: str
    instance_id: str
    key: str
    attempt: int
    details: object


def note(ctx, role, name, details=None):
    """Returns a result that no other run has, so that the checker can tell which was recorded."""
    run = Run(
        secrets.token_hex(6),
        *(role, name, ctx.orchestration_id, ctx.idempotency_key, ctx.attempt, details),
    )
    with Path(FILE).open("ab", buffering=0) as ledger:
        ledger.write(f"{json.dumps(run)}\n".encode())
    return run.nonce


def read(folder):
    return [Run(*json.loads(line)) for line in (folder / FILE).read_text().splitlines()]


@contextmanager
def awaiting(folder, name, instance_id, seconds):
    """After the block, wait at most that long for a run that has begun since before it."""
    wanted, added = json.dumps([name, instance_id])[1:-1].encode(), b""
    with (folder / FILE).open("rb") as ledger:
        ledger.seek(0, os.SEEK_END)
        yield
        ends = time.monotonic() + seconds
        while wanted not in (added := added[-1000:] + ledger.read()) and time.monotonic() < ends:
            time.sleep(0.005)
