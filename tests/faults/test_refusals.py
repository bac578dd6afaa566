"""What the database keeps refusing is shown with its fix, and holds up nothing else."""

from datetime import timedelta

import pytest

import dtpg
from tests.support.programs import eventually

TIME_OUT = "perform pg_cancel_backend(pg_backend_pid()); perform pg_sleep(5)"
HANG_UP = "perform pg_terminate_backend(pg_backend_pid()); perform pg_sleep(5)"


def refuse(hub, event, condition, how=TIME_OUT):
    """A trigger cancels the call as a timeout does, so a slow machine has no other refused."""
    hub.rows(
        f"create function refuse() returns trigger language plpgsql as $$ begin {how}; end $$;"
        f"create trigger refuse before {event} for each row when ({condition}) "
        "execute function refuse()"
    )


def relent(hub):
    hub.rows("drop function refuse cascade")
    hub.advance(timedelta(minutes=5))


def stall_of(hub, instance_id):
    return eventually(lambda: hub.state(instance_id).stalled_reason)


def echo(ctx, value):
    return value


async def relay(ctx, value):
    return await ctx.call_activity("echo", input=value)


def test_a_turn_past_the_statement_timeout_stalls_and_goes_on_once_it_can(hub):
    refuse(hub, "update on dtpg._instances", "new.input = '13' and new.turns > 0")
    hub.serve(relay, activities=[echo])
    slow = hub.start(relay, 13)
    assert "Raise statement_timeout" in stall_of(hub, slow)
    assert hub.output(hub.start(relay, 1)) == 1
    relent(hub)
    assert hub.output(slow) == 13


def test_a_turn_that_keeps_ending_its_connection_stalls(hub):
    refuse(hub, "insert on dtpg.work_items", "length(new.input) > 100000", HANG_UP)
    hub.serve(relay, activities=[echo])
    fatal = hub.start(relay, "x" * 200_000)
    assert "transaction_timeout" in stall_of(hub, fatal)
    assert hub.output(hub.start(relay, 1)) == 1


def test_a_refused_result_is_shown_frees_its_slot_and_is_not_worked_out_twice(hub):
    ran = []
    refuse(hub, "insert on dtpg.inbox", "new.payload = '13'")
    hub.serve(relay)
    activities = dtpg.Worker(max_activities=1)
    activities.add_activity(lambda ctx, value: ran.append(value) or value, name="echo")
    hub.host(activities)
    refused = hub.start(relay, 13)
    assert 'outcome of activity "echo"' in stall_of(hub, refused)
    assert hub.output(hub.start(relay, 1)) == 1
    relent(hub)
    assert (hub.output(refused), ran) == (13, [13, 1])


def test_an_item_that_cannot_be_claimed_is_shown_and_those_behind_it_run(hub):
    refuse(hub, "update on dtpg.work_items", "new.input = '13' and new.worker_id is not null")
    hub.serve(relay)
    ids = hub.client.schedule_many(relay, range(10, 30))
    eventually(lambda: hub.value("select dtpg.demand('activity', 'echo')") == 20)
    hub.serve(activities=[echo])
    refused = ids.pop(3)
    assert 'hand out activity "echo"' in stall_of(hub, refused)
    assert all(state.failure_details is None for state in hub.client.wait_for_many(ids, timeout=20))
    relent(hub)
    assert hub.output(refused) == 13


@pytest.mark.parametrize("how", [TIME_OUT, HANG_UP], ids=["refused", "hung up"])
def test_a_refused_job_is_logged_and_timers_still_fire(hub, caplog, how):
    async def nap(ctx, _):
        await ctx.create_timer(timedelta(milliseconds=100))
        return "awake"

    refuse(hub, "delete on dtpg._instances", "true", how)
    hub.serve(nap)
    hub.output(old := hub.start(nap))
    hub.rows("update dtpg._instances set updated_at = updated_at - interval '2 days'")
    hub.client.set_retention(timedelta(days=1))
    eventually(lambda: "refused to maintain retention" in caplog.text)
    assert hub.output(hub.start(nap)) == "awake"
    hub.rows("drop function refuse cascade")
    eventually(lambda: hub.state(old) is None)


@pytest.mark.parametrize("how", [TIME_OUT, HANG_UP], ids=["refused", "hung up"])
def test_a_history_that_cannot_be_read_stalls_alone(hub, how):
    async def patient(ctx, _):
        return await ctx.wait_for_external_event("go")

    first = hub.serve(patient)
    ids = hub.client.schedule_many(patient, ["unreadable", None, None])
    for instance_id in ids:
        hub.waiting_for(instance_id, "event")
    first.stop()
    hub.rows(
        "alter function dtpg.read_histories rename to read_all;"
        "create function dtpg.read_histories(p_wanted jsonb) "
        "returns table (key bigint, turn integer, events text) language plpgsql as $$ begin "
        "if exists (select from dtpg.read_all(p_wanted) r where r.events = '\"unreadable\"') "
        f"then {how}; end if; return query select * from dtpg.read_all(p_wanted); end $$"
    )
    for instance_id in ids:
        hub.client.raise_orchestration_event(instance_id, "go", data=1)
    hub.serve(patient)
    assert "read its history" in stall_of(hub, ids[0])
    assert [hub.output(instance_id) for instance_id in ids[1:]] == [1, 1]
