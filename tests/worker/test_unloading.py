"""Python runs an orchestrator's `finally` blocks when a worker drops it from memory."""

import gc
import threading
import weakref
from datetime import timedelta

import pytest

import dtpg
from dtpg.worker.orchestrations import cache, turns
from tests.support.programs import eventually


@pytest.fixture(autouse=True)
def _cache_of_one(monkeypatch):
    monkeypatch.setattr(cache, "_MOST_ENTRIES", 1)


async def idle(ctx, _):
    return await ctx.wait_for_external_event("go")


def evict(hub, orchestrator):
    instance_id = hub.start(orchestrator)
    hub.waiting_for(instance_id, "event")
    hub.waiting_for(hub.start(idle), "event")
    return instance_id


def test_an_endless_finally_holds_up_nothing_and_is_named_in_the_log(hub, caplog, monkeypatch):
    monkeypatch.setenv("DTPG_TURN_WARNING", "0.1")
    monkeypatch.setattr(turns, "_STOP_SECONDS", 0.1)
    release, unwound = threading.Event(), threading.Event()

    async def endless(ctx, _):
        try:
            await ctx.wait_for_external_event("go")
        finally:
            release.wait(60)

    async def tidy(ctx, _):
        try:
            return await ctx.wait_for_external_event("go")
        finally:
            unwound.set()

    worker = hub.serve(endless, tidy, idle)
    stuck = evict(hub, endless)
    eventually(lambda: f"\"endless\" of '{stuck}' has been unloading" in caplog.text)
    other = evict(hub, tidy)
    assert unwound.wait(20)
    hub.client.raise_orchestration_event(other, "go", data=7)
    assert hub.output(other) == 7
    worker.stop()
    assert "stops with orchestrators still unloading" in caplog.text
    release.set()


def test_an_error_in_unloading_is_logged_but_an_await_is_none(hub, caplog):
    async def compensate(ctx):
        try:
            await ctx.wait_for_external_event("go")
        finally:
            await ctx.call_activity("undo")

    async def awaiting(ctx, _):
        await compensate(ctx)

    async def broken(ctx, _):
        try:
            await ctx.wait_for_external_event("go")
        finally:
            raise KeyError("lost")

    worker = hub.serve(awaiting, broken, idle)
    evict(hub, awaiting)
    instance_id = evict(hub, broken)
    worker.stop()
    [record] = [found for found in caplog.records if "was unloaded" in found.getMessage()]
    assert instance_id in record.getMessage()
    assert record.exc_info[0] is KeyError


class Bulk:
    """Stands for a large local variable."""


@pytest.mark.parametrize("course", ["raises", "fails", "catches", "waits"])
def test_an_unloaded_instance_is_freed_without_the_cycle_collector(hub, course, monkeypatch):
    monkeypatch.setattr("logging.Logger.handle", lambda *_: None)  # pytest keeps every record
    kept = []

    def refuse(ctx, _):
        raise ValueError

    async def holder(ctx, _):
        ctx._execution.probe = bulk = Bulk()
        kept.append(weakref.ref(bulk))
        if course == "raises":
            raise KeyError
        if course == "waits":
            both = dtpg.when_all([ctx.call_activity("absent"), ctx.wait_for_external_event("go")])
            await dtpg.when_any([both, ctx.create_timer(timedelta(days=1))])
        try:
            await dtpg.when_all([ctx.call_activity("refuse")])
        except dtpg.TaskFailedError:
            if course == "fails":
                raise

    hub.serve(holder, idle, activities=[refuse])
    gc.disable()
    try:
        if course == "waits":
            evict(hub, holder)
        else:
            hub.wait(hub.start(holder))
        hub.waiting_for(hub.start(idle), "event")
        eventually(lambda: kept[0]() is None)
    finally:
        gc.enable()
