import threading
from dataclasses import dataclass
from datetime import timedelta

import pytest

import dtpg
from dtpg.store.sandbox import changed_url


@dataclass
class Reminder:
    days_waited: int


worker = dtpg.Worker()


@worker.orchestrator
async def remind(ctx, days: int) -> Reminder:
    began = ctx.current_utc_datetime
    await ctx.create_timer(timedelta(days=days))
    return Reminder((ctx.current_utc_datetime - began).days)


@worker.orchestrator
async def count_days(ctx, _):
    for day in range(1, 100):
        await ctx.create_timer(timedelta(days=1))
        ctx.set_custom_status(day)


@worker.orchestrator
async def call(ctx, name):
    return await ctx.call_activity(name)


@worker.activity
def explode(ctx, _):
    raise ValueError("boom")


def test_run_skips_a_thirty_day_timer_and_returns_the_typed_output(task_hub):
    task_hub.host(worker)
    assert task_hub.run(remind, 30) == Reminder(30)


def test_advance_fires_each_timer_on_the_way_and_no_later_one(task_hub):
    task_hub.host(worker)
    instance_id = task_hub.client.schedule_new_orchestration(count_days)
    task_hub.advance(timedelta(days=3, hours=12))
    assert task_hub.client.get_orchestration_state(instance_id).get_custom_status() == 3


def test_moving_the_clock_costs_no_worker_its_lease(task_hub):
    task_hub.host(worker)
    [before] = task_hub.client.workers()
    task_hub.advance(timedelta(days=400))
    [after] = task_hub.client.workers()
    assert (after.worker_id, after.live) == (before.worker_id, True)


def test_run_raises_the_failure(task_hub):
    task_hub.host(worker)
    with pytest.raises(dtpg.OrchestrationFailedError, match="boom"):
        task_hub.run(call, "explode")


def test_a_run_that_cannot_end_names_what_nobody_hosts(task_hub):
    task_hub.host(worker)
    begun = task_hub.client.schedule_new_orchestration(call, input="explod")
    task_hub.client.wait_for_orchestration_start(begun)
    with pytest.raises(TimeoutError, match='activity "explod", which no worker hosts'):
        task_hub.run(call, instance_id=begun, reuse_id_policy="use_existing", timeout=0.1)


def test_it_ignores_every_configured_url(task_hub, server_url, monkeypatch):
    decoy = changed_url(server_url, dbname="no_such_database")
    for name in ("DATABASE_URL", "DTPG_DATABASE_URL", "DTPG_LISTEN_URL"):
        monkeypatch.setenv(name, decoy)
    configured = dtpg.Worker(decoy)
    configured.include(worker)
    task_hub.host(configured)
    assert task_hub.run(remind, 1) == Reminder(1)


def test_advance_raises_for_work_that_goes_on_unless_the_test_is_holding_it_up(task_hub):
    has_begun, may_end = threading.Event(), threading.Event()

    def hang(ctx, _):
        has_begun.set()
        may_end.wait(20)

    async def impatient(ctx, _):
        await ctx.call_activity(hang, timeout=timedelta(hours=1))

    slow = dtpg.Worker()
    slow.add_orchestrator(impatient)
    slow.add_activity(hang)
    task_hub.host(slow)
    instance_id = task_hub.client.schedule_new_orchestration(impatient)
    assert has_begun.wait(20)
    task_hub.settle(ignoring=[hang])
    before = task_hub.now
    with pytest.raises(TimeoutError, match=r'pass ignoring=\["hang"\]'):
        task_hub.advance(timedelta(days=1), timeout=0.05)
    assert task_hub.now < before + timedelta(hours=1)

    task_hub.advance(timedelta(days=1), ignoring=["hang"])
    failure = task_hub.client.get_orchestration_state(instance_id).failure_details
    may_end.set()
    assert failure.is_caused_by(dtpg.TaskTimeoutError)
