"""A tenant is given once, and all that follows from the start has it."""

from datetime import timedelta

import pytest

import dtpg
from dtpg import OrchestrationQuery
from tests.support.programs import eventually


def whose(ctx, _):
    if ctx.attempt == 1 and _ == "flaky":
        raise RuntimeError("once")
    return ctx.tenant


async def child(ctx, _):
    return [ctx.tenant, await ctx.call_activity(whose)]


async def parent(ctx, seen):
    policy = dtpg.RetryPolicy(first_retry_interval=timedelta(0), max_number_of_attempts=2)
    found = [
        ctx.tenant,
        await ctx.call_activity(whose),
        await ctx.call_activity(whose, input="flaky", retry_policy=policy),
        *await ctx.map(whose, range(2), max_concurrency=2),
        *await ctx.call_sub_orchestrator(child),
        await ctx.call_activity(whose, tenant="call"),
        *await ctx.call_sub_orchestrator(child, tenant="child"),
    ]
    return ctx.continue_as_new(found) if seen is None else seen + found


@pytest.mark.parametrize("is_routed", [False, True])
def test_activities_retries_children_continuations_and_restarts_inherit_it(task_hub, is_routed):
    worker = dtpg.Worker()
    worker.add_orchestrator(parent), worker.add_orchestrator(child)
    activities = dtpg.Worker(name="activities") if is_routed else worker
    activities.add_activity(whose)
    for one in {worker, activities}:
        task_hub.host(one)
    for tenant in ("acme/é 1", None):
        expected = ([tenant] * 7 + ["call", "child", "child"]) * 2
        first = task_hub.client.schedule_new_orchestration(parent, tenant=tenant)
        assert task_hub.finish(first).get_output() == expected
        again = task_hub.finish(task_hub.client.restart_orchestration(first))
        assert (again.tenant, again.get_output()) == (tenant, expected)


def test_schedules_sql_entities_and_the_command_line_start_for_a_tenant(hub, cli):
    def starter(ctx, _):
        ctx.schedule_new_orchestration("Order", instance_id="entity", tenant="e")

    hub.serve(entities=[starter])
    hub.client.signal_entity(dtpg.EntityInstanceId("starter", "1"), "go")
    hub.client.create_schedule("nightly", "Order", cron="@daily", tenant="s")
    assert hub.client.schedules()[0].tenant == "s"
    assert hub.state(hub.client.trigger_schedule("nightly")).tenant == "s"
    assert (
        hub.state(hub.value("select dtpg.start_orchestration('Order', tenant => 'q')")).tenant
        == "q"
    )
    cli("start", "Order", "--id", "cli", "--tenant", "c")
    [listed] = cli.json("list", "--tenant", "c")
    assert (listed["instance_id"], listed["tenant"]) == ("cli", "c")
    assert eventually(lambda: hub.state("entity")).tenant == "e"


def test_a_bulk_start_can_give_each_instance_its_own(hub):
    ids = hub.client.schedule_many("Order", range(3), tenants=["a", None, "b"])
    assert [hub.state(one).tenant for one in ids] == ["a", None, "b"]
    for options in ({"tenants": "abc"}, {"tenants": ["a"]}, {"tenants": [*"abc"], "tenant": "a"}):
        with pytest.raises(dtpg.InvalidArgumentError, match="tenants"):
            hub.client.schedule_many("Order", range(3), **options)


def test_queries_and_purges_select_by_tenant_and_tags(hub):
    for instance_id, tenant in {"a1": "a", "b1": "b", "a2": "a", "a3": "a", "none": None}.items():
        hub.start("Order", instance_id=instance_id, tenant=tenant, tags={"n": instance_id[1]})
        hub.client.terminate_orchestration(instance_id)

    def found(**query):
        states = hub.client.get_all_orchestration_states(OrchestrationQuery(**query))
        return [state.instance_id for state in states]

    assert found(tenant="a", max_instance_count=2) == ["a1", "a2", "a3"]
    assert hub.client.purge_orchestrations_by(tags={"n": "1"}).deleted_instance_count == 2
    assert hub.client.purge_orchestrations_by(tenant="a").deleted_instance_count == 2
    assert found() == ["none"]


@pytest.mark.parametrize("tenant", ["", " ", 7, "a\0", "x" * 513])
def test_a_bad_tenant_is_refused(hub, tenant):
    for call in (hub.start, lambda _, tenant: hub.client.purge_orchestrations_by(tenant=tenant)):
        with pytest.raises(dtpg.DtpgError, match="tenant"):
            call("Order", tenant=tenant)
