"""Purging an instance, or reusing its id, loses and orphans none of what it has set going."""

from datetime import timedelta

import pytest

import dtpg
from tests.support.programs import eventually


async def order(ctx, tag):
    ctx.call_activity("send_receipt", input=tag)


async def child(ctx, waits):
    return await ctx.wait_for_external_event("never") if waits else ctx.new_uuid()


async def abandoning(ctx, _):
    ctx.call_sub_orchestrator(child, input=True)
    raise ValueError


async def with_fixed_child(ctx, waits):
    task = ctx.call_sub_orchestrator(child, input=waits, instance_id="fixed")
    return None if waits == "abandoned" else await task


def statuses(hub, name):
    return hub.rows("select status from dtpg.instances where name = %s", name)


FREEING = {
    "purge": lambda hub: hub.client.purge_orchestration("a"),
    "purge_by": lambda hub: hub.client.purge_orchestrations_by(),
    "restart": lambda hub: hub.client.restart_orchestration("a"),
    "if_finished": lambda hub: hub.start("other", instance_id="a", reuse_id_policy="if_finished"),
    "terminate": lambda hub: hub.start("other", instance_id="a", reuse_id_policy="terminate"),
}


@pytest.mark.parametrize("how", FREEING)
def test_an_activity_that_was_not_awaited_still_runs_as_itself(hub, how):
    sent = []

    def send_receipt(ctx, tag):
        sent.append((tag, ctx.orchestration_id))

    with hub.serve(order):
        hub.output(hub.start(order, "private", instance_id="a"))
    FREEING[how](hub)
    successors = int(not how.startswith("purge"))
    assert hub.count("instances") == len(hub.client.get_all_orchestration_states()) == successors
    assert hub.count("history") == 0

    hub.serve(activities=[send_receipt])
    eventually(lambda: hub.count("_instances") == successors)
    assert sent == [("private", "a")]


@pytest.mark.parametrize("is_purged", [False, True])
def test_terminating_an_ended_id_drops_an_activity_that_nobody_will_host(hub, is_purged):
    hub.serve(order)
    hub.output(hub.start(order, instance_id="a"))
    if is_purged:
        hub.client.purge_orchestration("a")
    hub.client.terminate_orchestration("a")
    assert (hub.count("work_items"), hub.count("_instances")) == (0, int(not is_purged))


def test_a_failed_instance_whose_activities_were_terminated_is_not_rewound_into_a_hang(hub):
    async def failing(ctx, _):
        ctx.call_activity("unhosted")
        raise ValueError

    hub.serve(failing)
    hub.wait(hub.start(failing, instance_id="a"))
    hub.client.terminate_orchestration("a")
    with pytest.raises(dtpg.OrchestrationStateError, match="activities were terminated"):
        hub.client.rewind_orchestration("a", force=True)


@pytest.mark.parametrize("how", FREEING)
def test_terminate_and_purge_reach_the_children_of_earlier_runs(hub, how):
    hub.serve(abandoning, child)
    hub.wait(hub.start(abandoning, instance_id="a"))
    hub.client.restart_orchestration("a")
    hub.wait("a")
    FREEING[how](hub)
    if how == "restart":
        hub.wait("a")
    hub.client.terminate_orchestration("a")
    assert statuses(hub, "child") == [("terminated",)] * (3 if how == "restart" else 2)
    assert hub.client.purge_orchestration("a").is_complete
    assert hub.is_empty("_instances", "history", "work_items")


def test_a_purge_gets_past_more_retired_children_than_fit_a_step(hub):
    async def many(ctx, _):
        await dtpg.when_all([ctx.call_sub_orchestrator(order) for _ in range(1001)])
        await ctx.call_sub_orchestrator(child)

    hub.serve(many, order, child)
    hub.output(hub.start(many, instance_id="a"))
    assert hub.client.purge_orchestration("a") == dtpg.PurgeInstancesResult(1003, True)
    assert (hub.count("instances"), hub.count("work_items")) == (0, 1001)
    hub.client.terminate_orchestration("a")
    assert hub.is_empty("_instances", "work_items")


def test_a_parent_with_fixed_child_ids_can_be_restarted(hub):
    hub.serve(with_fixed_child, child)
    first = hub.output(hub.start(with_fixed_child, instance_id="a"))
    hub.client.restart_orchestration("a")
    assert hub.output("a") not in (first, None)
    assert hub.count("_instances") == 2


def test_a_fixed_id_that_a_live_or_a_strangers_child_has_is_not_taken_from_it(hub):
    hub.serve(with_fixed_child, child)
    hub.output(hub.start(with_fixed_child, "abandoned", instance_id="a"))
    hub.start(with_fixed_child, instance_id="a", reuse_id_policy="if_finished")
    assert "An earlier run started it" in hub.wait("a").failure_details.message
    hub.client.terminate_orchestration("a")
    assert "already exists" in hub.wait(hub.start(with_fixed_child)).failure_details.message
    hub.client.restart_orchestration("a")
    assert hub.output("a")


def test_a_retried_child_with_fixed_ids_for_its_own_children_starts_them_again(hub):
    attempts = []

    def flaky(ctx, _):
        attempts.append(None)
        if len(attempts) == 1:
            raise ValueError

    async def middle(ctx, _):
        await ctx.call_sub_orchestrator(child, instance_id="fixed")
        await ctx.call_activity(flaky)

    async def top(ctx, _):
        retry = dtpg.RetryPolicy(first_retry_interval=timedelta(0), max_number_of_attempts=2)
        await ctx.call_sub_orchestrator(middle, retry_policy=retry)

    hub.serve(top, middle, child, activities=[flaky])
    hub.output(hub.start(top))
    assert len(attempts) == 2


def test_a_restart_frees_a_fixed_id_however_far_down_it_is_used(hub):
    async def top(ctx, _):
        return await ctx.call_sub_orchestrator(with_fixed_child)

    hub.serve(top, with_fixed_child, child)
    first = hub.output(hub.start(top, instance_id="a"))
    hub.client.restart_orchestration("a")
    assert hub.output("a") != first


def test_a_successor_waits_for_the_termination_of_the_children_whose_ids_it_needs(hub):
    async def parent(ctx, waits):
        calls = (
            ctx.call_sub_orchestrator(child, input=waits, instance_id=str(n)) for n in range(1100)
        )
        await dtpg.when_all(calls)

    hub.serve(parent, child)
    hub.start(parent, True, instance_id="a")
    eventually(lambda: statuses(hub, "child") == [("running",)] * 1100)
    hub.start(parent, False, instance_id="a", reuse_id_policy="terminate")
    assert hub.output("a") is None


def test_a_purge_does_not_stop_a_termination_that_is_on_its_way_down(hub):
    async def top(ctx, _):
        await ctx.call_sub_orchestrator(with_fixed_child, input="abandoned", instance_id="middle")
        await ctx.wait_for_external_event("never")

    with hub.serve(top, with_fixed_child):
        hub.waiting_for(hub.start(top, instance_id="a"), "event")
    hub.start("other", instance_id="a", reuse_id_policy="terminate")
    hub.client.purge_orchestration("middle")
    hub.serve(child)
    assert hub.wait("fixed").runtime_status.name == "TERMINATED"
