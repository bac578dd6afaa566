"""What a worker claims for a batch activity, and when a batch runs."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import dtpg
from dtpg.model.exchange import BatchRoom, SlotGroup, Slots
from dtpg.worker.activities import batcher
from tests.batches.support import (
    FLOWS,
    FOR_EVER,
    Device,
    backlog,
    held,
    many,
    one,
    outputs,
    serve,
)
from tests.support.programs import eventually


@pytest.fixture
def device():
    yield (made := Device())
    made.let_through()


@pytest.mark.parametrize("together", [True, False], ids=["eager", "claimed"])
def test_a_batch_gathers_the_calls_of_many_workflows_in_one_slot(hub, device, together):
    if not together:
        hub.serve(*FLOWS)
    serve(hub, device, together=together, max_activities=1, max_size=8, max_wait=FOR_EVER)
    ids = [hub.start(one, i) for i in range(24)]
    eventually(lambda: device.batches and hub.value("select dtpg.demand('activity', 'work')") == 24)
    assert held(hub) == 8
    device.let_through()
    assert outputs(hub, ids) == list(range(24))
    assert device.sizes() == [8] * 3


@pytest.mark.parametrize("limit", ["max_activities", "max_concurrency"])
def test_a_worker_claims_only_the_batches_that_it_has_slots_for(hub, device, limit):
    ids = backlog(hub, range(40))
    serve(hub, device, together=False, max_size=8, **{limit: 2})
    eventually(lambda: len(device.batches) == 2)
    assert held(hub) == 16

    other = Device(passes=100)
    serve(hub, other, together=False, max_size=8)
    eventually(lambda: other.sizes() == [8] * 3)
    device.let_through()
    assert outputs(hub, ids) == list(range(40))


def test_a_limit_counts_calls_and_not_batches(hub, device):
    ids = backlog(hub, range(9))
    hub.client.set_limit("activity", "work", concurrency=3)
    serve(hub, device, together=False)
    eventually(lambda: device.batches)
    assert held(hub) == 3
    device.let_through()
    assert outputs(hub, ids) == list(range(9))
    assert max(device.sizes()) == 3


def test_a_lone_call_takes_a_free_slot_while_another_batch_runs(hub, device):
    serve(hub, device)
    ids = [hub.start(one, 1)]
    eventually(lambda: device.batches == [[1]])
    ids.append(hub.start(one, 2))
    eventually(lambda: device.batches == [[1], [2]])
    device.let_through()
    assert outputs(hub, ids) == [1, 2]


@pytest.fixture
def claimed_ahead(hub, device, monkeypatch):
    """Of twelve calls, four are done, four are running and four wait behind them."""
    monkeypatch.setattr(batcher, "_AHEAD_SECONDS", FOR_EVER)
    monkeypatch.setattr(batcher, "_PATIENCE_SECONDS", FOR_EVER)
    ids = backlog(hub, range(12))
    worker = serve(hub, device, together=False, max_size=4, max_concurrency=1)
    device.let_through(1)
    eventually(lambda: len(device.batches) == 2 and held(hub) == 8)
    return worker, ids


def test_the_next_batch_starts_with_no_help_from_the_database(hub, device, claimed_ahead):
    with hub.db.transaction():
        hub.rows("lock table dtpg.work_items")
        device.let_through(1)
        eventually(lambda: device.sizes() == [4] * 3)


def test_calls_that_wait_behind_an_overdue_batch_go_to_another_worker(
    hub, device, claimed_ahead, monkeypatch
):
    _, ids = claimed_ahead
    monkeypatch.setattr(batcher, "_AHEAD_SECONDS", 0)
    monkeypatch.setattr(batcher, "_PATIENCE_SECONDS", 0)
    attempts = []
    serve(hub, lambda ctx, xs: attempts.extend(i.attempt for i in ctx.items) or xs, together=False)
    eventually(lambda: attempts == [1] * 4)
    device.let_through()
    assert outputs(hub, ids) == list(range(12))


def test_a_stopping_worker_finishes_its_batch_and_hands_back_the_next(hub, device, claimed_ahead):
    worker, _ = claimed_ahead
    with ThreadPoolExecutor(1) as thread:
        thread.submit(worker.stop)
        eventually(lambda: held(hub) == 4)
        device.let_through()
    assert (device.sizes(), hub.route("activity", "work").pending) == ([4, 4], 4)


def test_an_error_that_is_returned_while_the_worker_stops_spends_no_attempt(hub):
    is_running = threading.Event()

    def work(ctx, inputs):
        is_running.set()
        eventually(worker._supervisor.is_stopping)
        return [ConnectionError(), "first worker"]

    worker = serve(hub, work, max_size=2, max_wait=FOR_EVER)
    instance_id = hub.start(many, [1, 2])
    assert is_running.wait(20)
    worker.stop()
    serve(hub, lambda ctx, inputs: [item.attempt for item in ctx.items])
    assert hub.output(instance_id) == [1, "first worker"]


def test_a_worker_is_idle_only_once_its_gathered_calls_have_run(hub, url):
    [instance_id] = backlog(hub, [7])
    worker = dtpg.Worker(url)
    worker.add_batch_activity(Device(passes=1), name="work", max_wait=0.5)
    worker.run(idle_timeout=0.1)
    assert hub.output(instance_id) == 7


def test_a_batch_activity_with_a_backlog_leaves_the_only_slot_to_others_too(hub):
    order = []

    def work(ctx, inputs):
        order.append("batch")
        time.sleep(0.01)
        return inputs

    async def call_other(ctx, _):
        await ctx.call_activity("other")

    ids = backlog(hub, range(20))
    hub.serve(call_other)
    for other in hub.client.schedule_many(call_other, [None] * 4):
        hub.waiting_for(other, "activity")
    worker = dtpg.Worker(max_activities=1)
    worker.add_batch_activity(work, max_size=2)
    worker.add_activity(lambda ctx, _: order.append("other"), name="other")
    hub.host(worker)
    outputs(hub, ids)
    assert order[:10].count("other") == 4


@pytest.mark.parametrize("size", [50_000, 200_000], ids=["small", "large"])
def test_the_bytes_of_batches_stay_within_the_budget(hub, device, monkeypatch, size):
    monkeypatch.setenv("DTPG_PAYLOAD_BUDGET_MIB", "1")
    hub.rows("create or replace function dtpg.batch_bytes() returns integer return 1")
    fitting = 2**20 // size + 1
    ids = backlog(hub, ["x" * size] * (fitting + 5))
    serve(hub, device, together=False)
    eventually(lambda: sum(device.sizes()) >= fitting)
    assert held(hub) == fitting
    device.let_through()
    assert outputs(hub, ids) == ["x" * size] * len(ids)


def test_a_claim_counts_a_batch_as_one_slot(direct, hub):
    names = ["a", "b", "plain"]
    for name in names:
        direct.schedule(name, 3, priority=1)
        direct.schedule(name, 20 if name == "a" else 50)
    worker = direct.worker(activity=names)
    wanted = [cursor for name in names for cursor in worker.cursors("activity", name)]
    batches = {"a": BatchRoom(10, 5, 1000), "b": BatchRoom(10, 2, 1000)}
    worker.claim(wanted, Slots(activity=12, groups=[SlotGroup(["a", "b"], 3)], batches=batches))
    assert [hub.route("activity", name).running for name in names] == [23, 12, 9]

    wanted = worker.cursors("activity", "b")
    assert len(worker.claim(wanted, Slots(activity=0, batches={"b": BatchRoom(10, 4, 9)}))) == 4
    assert len(worker.claim(wanted, Slots(activity=5, batches={"b": BatchRoom(10, 4, 9)}))) == 9
