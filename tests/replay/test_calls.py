"""Activities and children, and the three ways to write an orchestrator."""

import asyncio
import logging
import re
import threading
from datetime import timedelta

import pytest

import dtpg
from dtpg.replay.execution import Execution, Identity
from tests.support.programs import eventually

TWICE = dtpg.RetryPolicy(first_retry_interval=timedelta(hours=1), max_number_of_attempts=2)


def double(ctx, number):
    if number < 0:
        raise ValueError(f"{number} is negative") from KeyError("sign")
    return 2 * number


async def awaiting(ctx, number):
    return await ctx.call_activity(double, input=number)


def yielding(ctx, number):
    nothing = yield dtpg.when_all([])
    return [*nothing, (yield ctx.call_activity("double", input=number))]


def plain(ctx, number):
    return number


def test_an_orchestrator_may_await_yield_or_just_return(hub):
    hub.serve(awaiting, yielding, plain, activities=[double])
    assert [hub.run(code, 2) for code in (awaiting, yielding, plain)] == [4, [4], 2]


def test_an_uncaught_failure_keeps_its_causes_through_every_parent(hub):
    async def parent(ctx, _):
        await ctx.call_sub_orchestrator(awaiting, input=-1, instance_id="child")

    hub.serve(parent, awaiting, activities=[double])
    failure = hub.wait(hub.start(parent)).failure_details
    assert failure.message == (
        "Sub-orchestration task #1 failed: child: Activity task #1 failed: -1 is negative"
    )
    cause = failure.inner_failure.inner_failure
    assert failure.is_caused_by(dtpg.TaskFailedError)
    assert (cause.error_type, cause.is_caused_by(Exception)) == ("builtins.ValueError", True)
    assert "in double" in cause.stack_trace
    assert cause.inner_failure.is_caused_by("KeyError")


def test_when_all_raises_once_after_its_slowest_member(hub):
    async def fan_out(ctx, _):
        tasks = [ctx.call_activity(double, input=-1), ctx.call_activity(double, input=-2)]
        tasks.append(ctx.call_activity("slow"))
        try:
            await dtpg.when_all(tasks)
        except dtpg.TaskFailedError as error:
            ctx.set_custom_status(error.task_name)
            return [task.get_exception().details.message for task in tasks[:2]], tasks[2].result

    def slow(ctx, _):
        return "late"

    hub.serve(fan_out, activities=[double])
    instance_id = hub.start(fan_out)
    eventually(lambda: len(hub.events(instance_id, dtpg.TaskFailedEvent)) == 2)
    hub.serve(activities=[slow])
    assert hub.output(instance_id) == [["-1 is negative", "-2 is negative"], "late"]
    assert hub.state(instance_id).get_custom_status() == "double"


def test_a_fan_in_keeps_its_order_and_reads_and_writes_in_proportion_to_its_width(hub, proxy):
    runs = []

    async def fan_out(ctx, count):
        runs.append(count)
        return await dtpg.when_all(ctx.call_activity(double, input=n) for n in range(count))

    def bytes_read_and_written(count):
        before = proxy.reply_bytes
        assert hub.output(hub.start(fan_out, count)) == list(range(0, 2 * count, 2))
        written = hub.value("select sum(length(events)) from dtpg.history")
        hub.client.purge_orchestrations_by()
        return proxy.reply_bytes - before, written

    hub.serve(activities=[double], max_activities=10)  # so that results come in small batches
    with dtpg.Worker(proxy.url) as worker:
        worker.add_orchestrator(fan_out)
        worker.start()
        narrow, wide = bytes_read_and_written(200), bytes_read_and_written(2000)
    assert wide[0] < 25 * narrow[0]  # the number of batches varies
    assert wide[1] < 15 * narrow[1]
    assert runs == [200, 2000]


MISUSES = {
    "sleep": lambda: asyncio.sleep(1),
    "yield to the loop": lambda: asyncio.sleep(0),
    "thread": lambda: asyncio.to_thread(print),
    "gather": lambda: asyncio.gather(asyncio.Future()),
    "wait_for": lambda: asyncio.wait_for(None, 1),
}


def test_awaiting_asyncio_fails_with_what_to_use_instead(hub):
    async def misuse(ctx, name):
        await MISUSES[name]()

    hub.serve(misuse)
    for name in MISUSES:
        assert "ctx.create_timer" in hub.wait(hub.start(misuse, name)).failure_details.message


def test_returning_a_task_or_exiting_fails_only_that_instance(hub):
    def forgetful(ctx, _):
        return ctx.call_activity(double, input=1)

    async def exiting(ctx, _):
        raise SystemExit(1)

    hub.serve(forgetful, exiting, plain)
    assert "Await it" in hub.wait(hub.start(forgetful)).failure_details.message
    assert hub.wait(hub.start(exiting)).failure_details.is_caused_by(SystemExit)
    assert hub.run(plain, 1) == 1


@pytest.mark.parametrize("spins", [True, False], ids=["spinning", "blocked"])
def test_an_orchestrator_that_never_awaits_is_named_and_holds_up_no_other(
    hub, caplog, monkeypatch, spins
):
    has_begun, release = threading.Event(), threading.Event()

    def stuck(ctx, _):
        has_begun.set()
        while spins and not release.is_set():
            pass
        release.wait()

    monkeypatch.setenv("DTPG_TURN_WARNING", "0.1")
    hub.serve(stuck, awaiting, activities=[double])
    instance_id = hub.start(stuck)
    try:
        assert has_begun.wait(30)
        others = hub.client.wait_for_many(hub.client.schedule_many(awaiting, range(50)), timeout=30)
        assert [state.get_output() for state in others] == list(range(0, 100, 2))
        warning = f'"stuck" of {instance_id!r} has run for ([0-9.]+) s'
        assert float(eventually(lambda: re.search(warning, caplog.text))[1]) < 5  # the default
    finally:
        release.set()
    assert hub.output(instance_id) is None


def test_a_child_is_routed_by_its_own_name_and_version(hub):
    async def parent(ctx, _):
        return await ctx.call_sub_orchestrator("child", tags={"team": "a"})

    def child(ctx, _):
        return ctx.parent_instance_id, ctx.version

    hub.serve(parent)
    instance_id = hub.start(parent, version="7")
    wait = hub.waiting_for(instance_id, "orchestration", "child")
    assert (wait.live_workers, hub.state(wait.instance_id).tags) == (0, {"team": "a"})
    hub.serve(child)
    assert hub.output(instance_id) == [instance_id, None]


def test_default_child_ids_differ_across_executions_and_fit_under_the_longest_id(hub):
    async def parent(ctx, ids):
        ids += await dtpg.when_all([ctx.call_sub_orchestrator(child) for _ in range(2)])
        return ctx.continue_as_new(ids) if len(ids) < 4 else ids

    def child(ctx, _):
        return ctx.instance_id

    hub.serve(parent, child)
    ids = hub.run(parent, [], instance_id="é" * 256)
    assert len(set(ids)) == 4
    assert all(hub.state(found) for found in ids)


def test_a_child_id_that_is_taken_fails_only_that_task(hub):
    async def parent(ctx, _):
        ids = ["taken", "twin", "twin", ctx.instance_id]
        tasks = [ctx.call_sub_orchestrator(plain, input=1, instance_id=found) for found in ids]
        for task in tasks:
            await dtpg.when_any([task])
        return [t.get_exception().details.error_type if t.is_failed else t.result for t in tasks]

    hub.serve(parent, plain)
    hub.run(plain, "first", instance_id="taken")
    taken, *twins, own = hub.run(parent)
    assert taken == own == "dtpg.OrchestrationAlreadyExistsError"
    assert set(twins) == {1, taken}
    assert hub.state("taken").get_output() == "first"


def test_a_retried_child_keeps_its_id_input_and_version(hub):
    attempts = []

    async def parent(ctx, _):
        return await ctx.call_sub_orchestrator(child, input=5, version="2", retry_policy=TWICE)

    def child(ctx, number):
        attempts.append((ctx.instance_id, ctx.version, number))
        return 1 / (len(attempts) - 1)

    hub.serve(parent, child)
    assert hub.run(parent) == 1
    assert attempts == [(attempts[0][0], "2", 5)] * 2


def test_map_keeps_to_its_window_and_order_and_reports_progress(hub):
    async def mapping(ctx, _):
        def report(completed, total):
            ctx.set_custom_status(f"{completed}/{total}")

        nothing = await ctx.map(double, [], max_concurrency=1)
        return nothing + await ctx.map(double, range(20), max_concurrency=3, on_progress=report)

    hub.serve(mapping, activities=[double])
    instance_id = hub.start(mapping)
    assert hub.output(instance_id) == list(range(0, 40, 2))
    assert hub.state(instance_id).get_custom_status() == "20/20"
    running, most = 0, 0
    for event in hub.events(instance_id):
        running += isinstance(event, dtpg.TaskScheduledEvent)
        running -= isinstance(event, dtpg.TaskCompletedEvent)
        most = max(most, running)
    assert most == 3


def test_map_starts_nothing_after_a_failure(hub):
    async def mapping(ctx, _):
        await ctx.map(double, [1, -1, 2, 3], max_concurrency=1)

    hub.serve(mapping, activities=[double])
    instance_id = hub.start(mapping)
    assert "-1 is negative" in hub.wait(instance_id).failure_details.message
    assert len(hub.events(instance_id, dtpg.TaskScheduledEvent)) == 2


def test_time_uuids_and_log_lines_are_not_made_anew_by_a_replay(hub, caplog):
    seen = []

    async def observing(ctx, _):
        logger = ctx.create_replay_safe_logger(logging.getLogger("observing"))
        logger.warning("before")
        seen.append((ctx.current_utc_datetime, ctx.new_uuid(), ctx.new_uuid(), ctx.is_replaying))
        await ctx.wait_for_external_event("go")
        logger.warning("after")

    first = hub.serve(observing)
    instance_id = hub.start(observing)
    hub.waiting_for(instance_id, "event")
    first.stop()
    hub.serve(observing)
    hub.client.raise_orchestration_event(instance_id, "go")
    hub.output(instance_id)
    (*live, was_replaying), (*replayed, is_replaying) = seen
    assert (live, was_replaying, is_replaying) == (replayed, False, True)
    assert live[1] != live[2]
    assert [r.message for r in caplog.records if r.name == "observing"] == ["before", "after"]


def test_uuids_are_those_of_microsofts_sdk():
    execution = Execution(None, Identity("i", "", "", "", None), None)
    execution.begin_turn(execution.journal.now.replace(year=2026))
    assert dtpg.OrchestrationContext(execution).new_uuid() == "f7ab887a-567e-50bf-a714-7da93ea9ea89"


def test_custom_status_stays_until_it_is_changed_or_cleared(hub):
    async def reporting(ctx, _):
        ctx.set_custom_status({"step": 1})
        await ctx.call_activity(double, input=1)
        await ctx.wait_for_external_event("go")
        ctx.set_custom_status(None)

    hub.serve(reporting, activities=[double])
    instance_id = hub.start(reporting, tags={"customer": "c1"})
    hub.waiting_for(instance_id, "event")
    assert hub.state(instance_id).get_custom_status() == {"step": 1}
    hub.client.raise_orchestration_event(instance_id, "go")
    state = hub.wait(instance_id)
    assert (state.serialized_custom_status, state.tags) == (None, {"customer": "c1"})
