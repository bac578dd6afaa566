import threading
from datetime import timedelta

import pytest

import dtpg
from tests.support.programs import eventually

HOUR = timedelta(hours=1)


def refund(ctx, _):
    return "refunded"


async def saga(ctx, _):
    try:
        await dtpg.when_all([ctx.call_activity("ship"), ctx.wait_for_external_event("never")])
    except dtpg.OrchestrationCancelledError as error:
        ctx.set_custom_status([str(error), await ctx.call_activity(refund)])
        raise


def test_a_cancelled_task_that_has_not_begun_raises_where_it_is_awaited(hub):
    def cancelling(ctx, _):
        tasks = [
            ctx.create_timer(HOUR),
            ctx.wait_for_external_event("go", timeout=HOUR),
            ctx.call_activity("unhosted"),
            ctx.call_sub_orchestrator("unhosted"),
            ctx.map("unhosted", range(5), max_concurrency=2),
        ]
        outcomes = []
        for task in tasks:
            was_open = task.cancel()
            try:
                yield task
            except dtpg.TaskCancelledError:
                outcomes.append((was_open, task.is_cancelled, task.cancel()))
        return outcomes

    hub.serve(cancelling)
    assert hub.output(hub.start(cancelling)) == [[True, True, False]] * 5
    assert (hub.count("timers"), hub.count("work_items")) == (0, 0)


def test_a_running_activity_is_signalled_and_gives_its_real_outcome(hub):
    has_begun = threading.Event()

    def patient(ctx, _):
        has_begun.set()
        eventually(lambda: ctx.cancelled)
        return "stopped cleanly"

    async def cancelling(ctx, _):
        task = ctx.call_activity(patient)
        await ctx.wait_for_external_event("stop")
        task.cancel()
        return await task

    hub.serve(cancelling, activities=[patient])
    instance_id = hub.start(cancelling)
    assert has_begun.wait(20)
    hub.client.raise_orchestration_event(instance_id, "stop")
    assert hub.output(instance_id) == "stopped cleanly"


def test_a_cancelled_instance_drops_its_pending_work_and_compensates(hub):
    worker = hub.serve(saga)
    instance_id = hub.start(saga)
    hub.waiting_for(instance_id, "activity", "ship")
    hub.client.cancel_orchestration(instance_id, reason="changed my mind")
    hub.waiting_for(instance_id, "activity", "refund")
    hub.serve(activities=[refund])
    state = hub.wait(instance_id)
    assert state.failure_details.is_caused_by(dtpg.OrchestrationCancelledError)
    message = "The orchestration was cancelled: changed my mind"
    assert state.get_custom_status() == [message, "refunded"]
    assert hub.count("work_items") == 0
    worker.check_replay([hub.events(instance_id)])


async def stubborn(ctx, depth):
    task = ctx.call_sub_orchestrator(stubborn, input=depth - 1) if depth else None
    for swallowed in range(2):
        ctx.set_custom_status(swallowed)
        try:
            await (task or ctx.wait_for_external_event("never"))
        except dtpg.OrchestrationCancelledError:
            if swallowed:
                raise


def test_a_second_cancel_raises_again_and_reaches_a_child_that_swallowed_the_first(hub):
    worker = hub.serve(stubborn)
    parent = hub.start(stubborn, 1)
    [created] = eventually(lambda: hub.events(parent, dtpg.SubOrchestrationInstanceCreatedEvent))
    child = created.instance_id
    hub.waiting_for(child, "event")
    hub.client.cancel_orchestration(parent)
    eventually(lambda: [hub.state(one).get_custom_status() for one in (parent, child)] == [1, 1])
    assert hub.value("select count(cancelled_at) from dtpg.instances") == 2

    hub.client.cancel_orchestration(parent)
    for one in (parent, child):
        assert hub.wait(one).failure_details.is_caused_by(dtpg.OrchestrationCancelledError)
    assert hub.value("select count(cancelled_at) from dtpg.instances") == 0
    worker.check_replay([hub.events(parent), hub.events(child)])


def test_cancelling_a_parent_lets_its_child_compensate_without_a_retry(hub):
    async def parent(ctx, _):
        again = dtpg.RetryPolicy(first_retry_interval=timedelta(0), max_number_of_attempts=5)
        await ctx.call_sub_orchestrator(saga, instance_id="child", retry_policy=again)

    hub.serve(parent, saga, activities=[refund])
    instance_id = hub.start(parent)
    eventually(lambda: hub.state("child"))
    hub.waiting_for("child", "activity", "ship")
    hub.client.cancel_orchestration(instance_id)
    assert hub.wait("child").get_custom_status()[1] == "refunded"
    assert hub.wait(instance_id).failure_details.is_caused_by(dtpg.OrchestrationCancelledError)


def test_dropping_suspended_code_schedules_nothing_from_its_finally_block(hub):
    async def tidy(ctx, _):
        try:
            await ctx.wait_for_external_event("go")
        finally:
            await ctx.call_activity(refund)

    worker = hub.serve(tidy)
    instance_id = hub.start(tidy)
    hub.waiting_for(instance_id, "event")
    worker.stop()
    assert hub.count("work_items") == 0
    hub.serve(tidy, activities=[refund])
    hub.client.raise_orchestration_event(instance_id, "go")
    hub.output(instance_id)
    assert len(hub.events(instance_id, dtpg.TaskScheduledEvent)) == 1


def cancel_while_refunding(hub, orchestrator, *activities):
    worker = hub.serve(orchestrator)
    instance_id = hub.start(orchestrator)
    hub.waiting_for(instance_id, "activity", "refund")
    hub.client.cancel_orchestration(instance_id)
    hub.settle()
    assert hub.events(instance_id, dtpg.ExecutionCancelledEvent)
    hub.serve(activities=activities)
    state = hub.wait(instance_id)
    worker.check_replay([hub.events(instance_id)])
    return state


def test_a_shielded_block_runs_to_its_end_and_keeps_its_tasks(hub):
    async def compensating(ctx, _):
        ctx.call_activity("ship")
        with ctx.shielded():
            ctx.call_activity("notify")
            with ctx.shielded():
                await ctx.call_activity(refund)
            ctx.set_custom_status(await ctx.call_activity(refund))
        ctx.set_custom_status("went on")

    state = cancel_while_refunding(hub, compensating, refund)
    assert state.failure_details.is_caused_by(dtpg.OrchestrationCancelledError)
    assert state.get_custom_status() == "refunded"
    assert hub.rows("select name from dtpg.items") == [("notify",)]


@pytest.mark.parametrize("continues", [False, True])
def test_a_cancellation_outlasts_an_error_in_the_shielded_block(hub, continues):
    async def compensating(ctx, _):
        try:
            with ctx.shielded():
                raise KeyError(await ctx.call_activity(refund))
        except KeyError:
            ctx.set_custom_status("caught")
        if continues:
            ctx.continue_as_new(None)
        await ctx.wait_for_external_event("never")

    state = cancel_while_refunding(hub, compensating, refund)
    assert state.failure_details.is_caused_by(dtpg.OrchestrationCancelledError)
    assert state.get_custom_status() == "caught"
