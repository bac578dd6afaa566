import asyncio
import contextvars
import threading
import time
from datetime import timedelta

import pytest

import dtpg
from tests.client.flows import await_go
from tests.support.programs import eventually


async def fan(ctx, count):
    return await dtpg.when_all([ctx.call_activity("work", input=i) for i in range(count)])


@pytest.mark.parametrize("together", [False, True])
def test_a_worker_holds_no_more_activities_than_it_can_run(hub, together):
    release = threading.Event()

    def work(ctx, i):
        release.wait()
        return i

    if not together:
        hub.serve(fan)
    hub.serve(*[fan] * together, activities=[work], max_activities=1)
    instance_id = hub.start(fan, 3)
    eventually(lambda: hub.route("activity", "work").running)
    assert (hub.route("activity", "work").running, hub.route("activity", "work").pending) == (1, 2)

    hub.serve(activities=[work], max_activities=1)
    eventually(lambda: hub.route("activity", "work").running == 2)
    release.set()
    assert hub.output(instance_id) == [0, 1, 2]


def test_every_slot_runs_at_once_in_threads(hub):
    everyone = threading.Barrier(60, timeout=15)

    def work(ctx, _):
        return everyone.wait()

    hub.serve(fan, activities=[work], max_activities=60)
    assert sorted(hub.run(fan, 60)) == list(range(60))


def test_every_slot_runs_at_once_on_the_event_loop(hub):
    everyone = asyncio.Barrier(500)

    async def work(ctx, _):
        return await everyone.wait()

    hub.serve(fan, activities=[work], max_activities=500)
    assert sorted(hub.run(fan, 500)) == list(range(500))


def test_an_activity_never_sees_the_context_variables_of_another(hub):
    tenant = contextvars.ContextVar("tenant", default=None)

    def work(ctx, i):
        seen = tenant.get()
        tenant.set(i)
        return seen

    hub.serve(fan, activities=[work], max_activities=1)
    assert hub.run(fan, 5) == [None] * 5


def test_one_orchestration_slot_serves_many_instances(hub):
    hub.serve(fan, activities=[_echo("work")], max_orchestrations=1)
    ids = hub.client.schedule_many(fan, [2] * 30)
    assert [state.get_output() for state in hub.client.wait_for_many(ids)] == [[0, 1]] * 30


def test_full_activity_slots_do_not_hold_up_orchestrations_that_need_none(hub):
    release = threading.Event()

    def work(ctx, _):
        release.wait()

    async def quick(ctx, _):
        return "done"

    hub.serve(fan, quick, activities=[work], max_activities=1)
    hub.waiting_for(hub.start(fan, 5), "activity")
    states = hub.client.wait_for_many(hub.client.schedule_many(quick, [None] * 300), timeout=20)
    release.set()
    assert {state.get_output() for state in states} == {"done"}


@pytest.mark.parametrize("is_async", [False, True])
def test_slots_survive_timeouts_and_every_kind_of_exception(hub, is_async, monkeypatch):
    monkeypatch.setattr("dtpg.worker.activities.stopping._GRACE_SECONDS", 0)
    errors = [SystemExit(1), KeyboardInterrupt(), asyncio.CancelledError(), GeneratorExit()]
    trio, recovered = threading.Barrier(3, timeout=30), threading.Event()

    def is_wanted(ctx):
        return hub.rows("select from dtpg.work_items where task = %s", ctx.task_id)

    def work(ctx, i):
        if i < len(errors):
            raise errors[i]
        while is_wanted(ctx):
            time.sleep(0.002)

    async def work_async(ctx, i):
        work(ctx, i)

    def meet(ctx, _):
        trio.wait()
        recovered.wait()

    async def flow(ctx, _):
        limit = timedelta(milliseconds=5)
        outcomes = [
            ctx.call_activity("work", input=i, timeout=None if i < len(errors) else limit)
            for i in range(len(errors) + 100)
        ]
        with pytest.raises(dtpg.TaskFailedError):
            await dtpg.when_all(outcomes)
        await dtpg.when_all([ctx.call_activity(meet), ctx.call_activity(meet)])
        return [task.get_exception().details.error_type for task in outcomes]

    with hub.serve(await_go):
        waiting = hub.client.schedule_many(await_go, range(50))
        eventually(lambda: hub.is_empty("work_items"))
    worker = dtpg.Worker(max_activities=2)
    worker.add_orchestrator(flow)
    worker.add_orchestrator(await_go)
    worker.add_activity(work_async if is_async else work, name="work")
    worker.add_activity(meet)
    hub.host(worker)
    instance_id = hub.start(flow)

    trio.wait()  # both slots work, and stay taken while the fifty are replayed
    for found in waiting:
        hub.client.raise_orchestration_event(found, "go", data=found)
    assert [state.get_output() for state in hub.client.wait_for_many(waiting)] == waiting
    recovered.set()
    names = [name.rpartition(".")[2] for name in hub.output(instance_id)]
    assert names == [type(error).__name__ for error in errors] + ["TaskTimeoutError"] * 100


def _echo(name):
    def echo(ctx, value):
        return value

    echo.__name__ = name
    return echo
