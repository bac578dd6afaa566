"""Instances stay in memory between turns, and history rebuilds any that did not."""

import threading
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise

import pytest

import dtpg
from dtpg.worker.orchestrations import cache
from dtpg.worker.orchestrations.instances import Stickiness
from tests.support.programs import eventually


def echo(ctx, value):
    return value


@pytest.fixture
def entered():
    return Counter()


@pytest.fixture
def flow(entered):
    async def flow(ctx, steps):
        entered[ctx.instance_id] += 1
        total = 0
        for step in range(steps):
            total += await ctx.call_activity(echo, input=step)
        return total + await ctx.wait_for_external_event("last")

    return flow


def finish(hub, instance_id):
    hub.client.raise_orchestration_event(instance_id, "last", data=1000)
    return hub.output(instance_id)


def test_a_live_instance_is_never_replayed(hub, flow, entered):
    hub.serve(flow)
    hub.serve(activities=[echo])
    assert finish(hub, hub.start(flow, 30)) == 1435
    assert list(entered.values()) == [1]


def test_replicas_catch_up_with_each_other_instead_of_replaying(hub, entered):
    occupied, released = threading.Semaphore(0), threading.Semaphore(0)

    async def occupy(ctx, _):
        occupied.release()
        released.acquire(timeout=20)

    async def collect(ctx, count):
        entered[ctx.instance_id] += 1
        return [await ctx.wait_for_external_event("next") for _ in range(count)]

    @contextmanager
    def busy(replica):
        """Fill its only slot, so that the other replica takes the next turn."""
        occupier = hub.start(replica)
        assert occupied.acquire(timeout=20)
        yield
        released.release()
        hub.output(occupier)

    def turns():
        return [e.worker_id for e in hub.events(instance_id, dtpg.OrchestratorStartedEvent)]

    for replica in ("left", "right"):
        worker = dtpg.Worker(max_orchestrations=1)
        worker.add_orchestrator(collect)
        worker.add_orchestrator(occupy, name=replica)
        hub.host(worker)
    instance_id = hub.start(collect, 4)
    hub.waiting_for(instance_id, "event")
    for step, replica in enumerate(["left", "right"] * 2):
        with busy(replica):
            hub.client.raise_orchestration_event(instance_id, "next", data=step)
            eventually(lambda step=step: len(turns()) == step + 2)
    assert hub.output(instance_id) == [0, 1, 2, 3]
    assert all(one != other for one, other in pairwise(turns()[1:]))
    assert entered[instance_id] == 2


def test_a_restarted_worker_replays_and_repeats_no_activity(hub, flow, entered):
    ran = []
    activities = dtpg.Worker()
    activities.add_activity(lambda ctx, step: ran.append(step) or step, name="echo")
    hub.host(activities)
    first = hub.serve(flow)
    instance_id = hub.start(flow, 5)
    hub.waiting_for(instance_id, "event")
    first.stop()
    hub.serve(flow)
    assert finish(hub, instance_id) == 1010
    assert (ran, entered[instance_id]) == ([0, 1, 2, 3, 4], 2)


def test_the_cache_is_bounded_and_eviction_changes_no_outcome(hub, flow, entered, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_ENTRIES", 2)
    hub.serve(flow)
    hub.serve(activities=[echo])
    ids = hub.client.schedule_many(flow, [4] * 20)
    assert [finish(hub, instance_id) for instance_id in ids] == [1006] * 20
    assert entered.total() > 30


def test_dropping_suspended_code_records_nothing(hub):
    unwound = []

    async def careful(ctx, _):
        try:
            await ctx.wait_for_external_event("last")
        finally:
            unwound.append(ctx.is_replaying)
            await ctx.call_activity(echo, input="compensation")

    worker = hub.serve(careful, activities=[echo])
    instance_id = hub.start(careful)
    hub.waiting_for(instance_id, "event")
    worker.stop()
    assert unwound == [True]
    assert hub.events(instance_id, dtpg.TaskScheduledEvent) == []


def test_a_history_larger_than_one_reply_is_read_in_parts(hub):
    async def bulky(ctx, text):
        sizes = [len(await ctx.call_activity(echo, input=text)) for _ in range(4)]
        await ctx.wait_for_external_event("last")
        return sizes

    first = hub.serve(bulky, activities=[echo])
    instance_id = hub.start(bulky, "x" * 3_000_000)
    hub.waiting_for(instance_id, "event")
    first.stop()
    hub.serve(bulky)
    assert finish(hub, instance_id) == [3_000_000] * 4


def test_an_event_reaches_an_instance_that_is_kept_for_step_after_step(hub):
    async def busy(ctx, _):
        stop = ctx.wait_for_external_event("stop")
        while not stop.is_complete:
            await ctx.call_activity(echo)
        return stop.result

    hub.serve(busy, activities=[echo])
    instance_id = hub.start(busy)
    eventually(lambda: hub.count("history") > 20)
    hub.client.raise_orchestration_event(instance_id, "stop", data="now")
    assert hub.output(instance_id) == "now"


def test_a_worker_stops_keeping_instances_for_a_name_that_has_become_slow():
    holds = Stickiness()
    assert not holds.is_worthwhile("ship", if_unknown=False)
    for _ in range(1000):
        holds.learn("ship", 0.001)
    assert holds.is_worthwhile("ship", if_unknown=False)
    for _ in range(10):
        holds.learn("ship", 5)
    assert not holds.is_worthwhile("ship", if_unknown=True)
