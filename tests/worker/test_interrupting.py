"""An async activity whose outcome is no longer wanted gets CancelledError."""

import asyncio
import functools
from datetime import timedelta

import pytest

import dtpg
from tests.support.programs import eventually

RETRY = dtpg.RetryPolicy(first_retry_interval=timedelta(milliseconds=1), max_number_of_attempts=3)


def behind_a_plain_wrapper(code):
    @functools.wraps(code)
    def wrapper(ctx, value):
        return code(ctx, value)

    return wrapper


async def flow(ctx, how):
    if how == "timeout":
        task = ctx.call_activity("work", input=how, timeout=timedelta(minutes=1))
    else:
        task = ctx.call_activity("work", input=how, retry_policy=RETRY)
    if how in ("cancel", "answer"):
        await ctx.wait_for_external_event("stop")
        task.cancel()
    try:
        return await task
    except dtpg.DtpgError as error:
        return [type(error).__name__, task.is_cancelled]


@pytest.mark.parametrize(
    "wrap", [lambda code: code, behind_a_plain_wrapper], ids=["bare", "wrapped"]
)
def test_it_is_interrupted_once_and_frees_its_slot(hub, wrap, caplog):
    began, unwound = [], []

    async def work(ctx, how):
        if how == "healthy":
            return "done"
        began.append(how)
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.sleep(0.01)
            unwound.append((how, ctx.cancelled))
            if how != "answer":
                raise
        return "what it had so far"

    ways = ["answer", "cancel", "terminate", "timeout"]
    hub.serve(flow, activities=[wrap(work)], max_activities=len(ways))
    ids = {how: hub.start(flow, how) for how in ways}
    eventually(lambda: sorted(began) == ways)
    healthy = hub.start(flow, "healthy")
    hub.client.raise_orchestration_event(ids["answer"], "stop")
    hub.client.raise_orchestration_event(ids["cancel"], "stop")
    hub.client.terminate_orchestration(ids["terminate"])
    hub._clock.advance(timedelta(seconds=61))

    assert hub.output(healthy) == "done"
    assert hub.output(ids["answer"]) == "what it had so far"
    assert hub.output(ids["cancel"]) == ["TaskCancelledError", True]
    assert hub.output(ids["timeout"]) == ["TaskTimeoutError", False]
    eventually(lambda: sorted(unwound) == [(how, True) for how in ways])
    assert sorted(began) == ways
    assert "failed" not in caplog.text


def test_one_that_was_cancelled_under_a_dead_worker_is_interrupted_under_the_next(hub, direct):
    async def work(ctx, _):
        await asyncio.Event().wait()

    hub.serve(flow)
    instance_id = hub.start(flow, "cancel")
    dead = direct.worker(activity=["work"])
    eventually(lambda: dead.ask("activity", "work"))
    hub.client.raise_orchestration_event(instance_id, "stop")
    eventually(lambda: hub.rows("select from dtpg.work_items where cancelled"))
    direct.silence(dead)
    eventually(lambda: direct.reap() or hub.count("_workers") == 1)
    hub.serve(activities=[work])
    assert hub.output(instance_id) == ["TaskCancelledError", True]
