"""What these tests run in child processes. It imports little, since each child imports it."""

import asyncio
import contextlib
import ctypes
import logging
import os
import resource
import signal
import subprocess
import time
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import dtpg

logger = logging.getLogger("tests.hosted")


async def call(ctx, spec):
    policy = dtpg.RetryPolicy(
        first_retry_interval=timedelta(milliseconds=1), max_number_of_attempts=spec["attempts"]
    )
    timeout = timedelta(seconds=spec["timeout"])
    return await ctx.call_activity(
        spec["name"], input=spec["input"], retry_policy=policy, timeout=timeout
    )


def spec(activity, input=None, *, attempts=1, timeout=3600):
    return {"name": activity.__name__, "input": input, "attempts": attempts, "timeout": timeout}


def wait_for(file):
    while not Path(file).exists():
        time.sleep(0.01)


@contextlib.contextmanager
def lifespan(folder):
    """It raises while there is a file named `broken`."""
    if (folder / "broken").exists():
        raise OSError("the model is missing")
    (folder / f"entered {os.getpid()}").touch()
    yield os.getpid()
    (folder / f"left {os.getpid()}").touch()


def context(ctx, _):
    ids = [ctx.orchestration_id, ctx.task_id, ctx.attempt, ctx.idempotency_key]
    return {"pid": os.getpid(), "resources": ctx.resources, "ids": ids, "cancelled": ctx.cancelled}


async def context_async(ctx, _):
    await asyncio.sleep(0)
    return context(ctx, None)


@dataclass
class Stay:
    first: date
    nights: int


def last_day(ctx, stay: Stay) -> date:
    return stay.first + timedelta(days=stay.nights)


def echo(ctx, value):
    return value


class DeclinedError(dtpg.NonRetryableError):
    def __init__(self, card, reason):  # pickle could not rebuild it
        super().__init__(f"{card}: {reason}")


def declines(ctx, _):
    raise DeclinedError(f"card {ctx.attempt}", "expired") from KeyError("limit")


def logs(ctx, _):
    logger.debug("hidden")
    logger.info("took %d ms", 7, extra={"order": 42, "lock": ctx, "day": date(2030, 1, 2)})
    raise ValueError("on purpose")


def dies(ctx, how):
    if ctx.attempt > 1:
        return [ctx.attempt, ctx.last_heartbeat]
    ctx.heartbeat(how)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if how == "segfault":
        ctypes.string_at(0)
    if how == "exit":
        os._exit(3)
    return os.kill(os.getpid(), signal.SIGKILL)


def floods(ctx, file):
    if ctx.attempt > 1:
        return ctx.last_heartbeat
    for number in range(5000):
        ctx.heartbeat(number)
    wait_for(file)
    raise OSError


def holds(ctx, file):
    Path(f"{file} {os.getpid()}").touch()
    wait_for(file)
    return [os.getpid(), ctx.attempt]


def hangs(ctx, file):
    """With the GIL held, so that nothing in its process can stop it."""
    sleepers = [subprocess.Popen(["sleep", "100"], start_new_session=own) for own in (False, True)]
    Path(f"{file}.new").write_text(f"{os.getpid()} {sleepers[0].pid} {sleepers[1].pid}")
    Path(f"{file}.new").rename(file)
    ctypes.PyDLL(None).sleep(100)


def obeys(ctx, file):
    Path(file).touch()
    while not ctx.cancelled:
        time.sleep(0.01)
    Path(f"{file} stopped").touch()


async def obeys_async(ctx, file):
    Path(file).touch()  # noqa: ASYNC240
    try:
        await asyncio.sleep(100)
    except asyncio.CancelledError:
        Path(f"{file} stopped").touch()  # noqa: ASYNC240
        raise
