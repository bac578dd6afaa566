from datetime import timedelta

import pytest

import dtpg
from dtpg import OrchestrationStatus as Status

DAY = timedelta(days=1)


async def flow(ctx, ending):
    if ending == "parent":
        await ctx.call_sub_orchestrator(flow, input="completed")
    elif ending == "careless":
        ctx.call_activity("unhosted")
        await ctx.create_timer(timedelta(0))
    elif ending == "failed":
        ctx.create_timer(900 * DAY)
        raise ValueError
    elif ending != "completed":
        await ctx.wait_for_external_event("never")


def ids(hub):
    return {found for (found,) in hub.rows("select instance_id from dtpg.instances")}


def test_retention_is_off_until_set_and_goes_by_status(hub):
    def tally(ctx, _):
        ctx.set_state(1)

    hub.serve(flow, entities=[tally])
    live = {"running", "suspended", "careless"}
    for ending in (*live, "parent", "failed", "terminated"):
        hub.start(flow, ending, instance_id=ending)
    hub.client.signal_entity(dtpg.EntityInstanceId("tally", "a"), "any")
    hub.settle()
    hub.client.raise_orchestration_event("terminated", "unread", idempotency_key="k")
    hub.client.terminate_orchestration("terminated")
    hub.client.suspend_orchestration("suspended")
    hub.advance(100 * DAY)
    assert (len(ids(hub)), hub.client.retention()) == (7, {})

    hub.client.set_retention(101 * DAY)
    hub.client.set_retention(200 * DAY, status=Status.FAILED)
    hub.client.set_retention(None, status=[Status.TERMINATED])
    assert hub.client.retention() == {Status.COMPLETED: 101 * DAY, Status.FAILED: 200 * DAY}
    hub.settle()
    assert len(ids(hub)) == 7
    hub.advance(2 * DAY)
    assert ids(hub) == live | {"failed", "terminated"}
    hub.advance(100 * DAY)
    assert ids(hub) == live | {"terminated"}
    hub.client.set_retention(DAY)
    hub.settle()
    assert (ids(hub), hub.count("entities")) == (live, 1)
    for table in ("history", "inbox", "timers", "work_items"):
        assert not hub.rows(f"select key from dtpg.{table} except select key from dtpg._instances")
    hub.client.set_retention(None)
    assert hub.count("retention_scan") == 0


def test_the_age_counts_from_the_end(hub):
    hub.serve(flow)
    hub.client.set_retention(DAY)
    instance_id = hub.start(flow)
    hub.advance(10 * DAY)
    hub.client.terminate_orchestration(instance_id)
    hub.advance(DAY / 2)
    assert ids(hub) == {instance_id}
    hub.advance(DAY)
    assert ids(hub) == set()


@pytest.mark.parametrize(("turns", "most"), [(1, 1000), (100, 200)])
def test_it_goes_in_small_steps_past_live_work_and_then_rests(hub, direct, turns, most):
    hub.client.schedule_many("live", [None] * 1100)
    hub.client.schedule_many("old", [None] * 2500)
    hub.rows(
        "delete from dtpg.work_items using dtpg.queues q where q.id = queue_id and name = 'old'"
    )
    hub.rows(
        "update dtpg._instances set status = 'completed', turns = %s where name = 'old'", turns
    )
    hub.advance(2 * DAY)
    hub.client.set_retention(DAY)
    worker, counts = direct.worker(), [3600]
    while (reply := worker.exchange(maintain=True)).progressed:
        counts.append(hub.count("instances"))
        assert counts[-2] - counts[-1] <= most
        assert len(counts) < 20
    assert (counts[-1], reply.due_in) == (1100, 60)


def test_it_keeps_up_with_a_stream_of_work(hub):
    hub.serve(flow)
    hub.client.set_retention(timedelta(minutes=1))
    for _ in range(3):
        hub.client.wait_for_many(hub.client.schedule_many(flow, ["completed"] * 1200))
        hub.advance(timedelta(seconds=70))
        assert hub.count("instances") == hub.count("history") == 0


def test_bad_retention_is_refused(hub):
    for age, status in [(DAY, Status.RUNNING), (DAY, []), (-DAY, None), (timedelta.max, None)]:
        with pytest.raises(dtpg.InvalidArgumentError):
            hub.client.set_retention(age, status=status)
