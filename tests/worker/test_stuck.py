"""Code that cannot be stopped keeps its slot, and is shown for as long as it does."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import dtpg
from tests.support.programs import eventually


@pytest.fixture(autouse=True)
def _no_grace(monkeypatch):
    monkeypatch.setattr("dtpg.worker.activities.stuck._GRACE_SECONDS", 0)
    monkeypatch.setattr("dtpg.worker.orchestrations.entities._STUCK_SECONDS", 0)


@pytest.fixture
def may_end():
    yield (event := threading.Event())
    event.set()


async def call(ctx, name):
    return await ctx.call_activity(name, timeout=timedelta(minutes=1))


def stuck(hub):
    found = [work for worker in hub.client.workers() for work in worker.stuck]
    return sorted((work.name, work.instance_id, work.reason) for work in found)


def test_an_attempt_that_runs_on_keeps_its_slot_and_is_shown(hub, may_end, caplog):
    began = []

    def hangs(ctx, _):
        began.append(ctx)
        may_end.wait()

    async def offloads(ctx, _):
        await asyncio.to_thread(hangs, ctx, None)

    async def swallows(ctx, _):
        began.append(ctx)
        while not may_end.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)

    def healthy(ctx, _):
        return may_end.is_set()

    names = ["hangs", "offloads", "swallows"]
    hub.serve(call, activities=[hangs, offloads, swallows, healthy], max_activities=3)
    for name in names:
        hub.start(call, name, instance_id=f"of {name}")
    eventually(lambda: len(began) == 3)
    hub._clock.advance(timedelta(seconds=61))
    timed_out_at = hub.value("select dtpg.now()")
    waiting = hub.start(call, "healthy")

    eventually(lambda: stuck(hub) == [(name, f"of {name}", "not_stopping") for name in names])
    route = hub.route("activity", "hangs")
    assert (route.running, route.stuck, hub.route("activity", "healthy").stuck) == (0, 1, 0)
    assert timed_out_at - timedelta(seconds=1) < route.stuck_since < hub.value("select dtpg.now()")
    assert [group["name"] for group in hub.value("select dtpg.stuck_routes()")].count("hangs") == 1

    may_end.set()
    assert hub.output(waiting) is True
    eventually(lambda: stuck(hub) == [])
    assert hub.route("activity", "hangs").stuck_since is None
    assert caplog.text.count("keeps its slot") == 3


def test_an_attempts_threads_keep_its_slot_on_the_applications_loop(hub, url, may_end):
    threads, own = [], ThreadPoolExecutor(thread_name_prefix="own")

    def hangs():
        threads.append(threading.current_thread().name)
        may_end.wait()

    async def in_default(ctx, _):
        await asyncio.to_thread(hangs)

    async def in_own(ctx, _):
        await asyncio.get_running_loop().run_in_executor(own, hangs)

    async def healthy(ctx, _):
        return await asyncio.to_thread(may_end.is_set)

    worker = dtpg.Worker(url, max_activities=2)
    for activity in (in_default, in_own, healthy):
        worker.add_activity(activity)
    names = ["in_default", "in_own"]

    def interrupt():
        for name in names:
            hub.start(call, name, instance_id=name)
        eventually(lambda: len(threads) == 2)
        hub._clock.advance(timedelta(seconds=61))
        waiting = hub.start(call, "healthy")
        eventually(lambda: stuck(hub) == [(name, name, "not_stopping") for name in names])
        may_end.set()
        return hub.output(waiting)

    async def application():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(4, "application"))
        serving = asyncio.create_task(worker.serve())
        try:
            return await asyncio.to_thread(interrupt)
        finally:
            may_end.set()
            worker.stop()
            await serving

    hub.serve(call)
    with own:
        assert asyncio.run(application()) is True
    assert sorted(name.partition("_")[0] for name in threads) == ["application", "own"]


def test_the_activity_that_blocks_the_loop_is_named(hub, may_end):
    began = threading.Event()

    async def innocent(ctx, _):
        began.set()
        await asyncio.to_thread(may_end.wait)

    async def blocks(ctx, _):
        may_end.wait()

    hub.serve(call, activities=[innocent, blocks])
    hub.start(call, "innocent")
    assert began.wait(20)
    instance_id = hub.start(call, "blocks")
    eventually(lambda: stuck(hub) == [("blocks", instance_id, "blocking_loop")])


def test_a_hung_entity_is_shown_until_its_worker_has_gone(hub, may_end):
    def meter(ctx, _):
        may_end.wait()

    worker = hub.serve(entities=[meter])
    hub.client.signal_entity(dtpg.EntityInstanceId("meter", "a"), "read")
    eventually(lambda: stuck(hub) == [("meter", "@meter@a", "slow_operation")])
    assert hub.route("entity", "meter").stuck == 1
    worker._stop(0)
    assert hub.count("stuck_work") == 0
