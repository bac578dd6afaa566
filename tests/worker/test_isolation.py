"""One bad or blocked item never takes its batch with it."""

import threading
from datetime import timedelta

import dtpg
from dtpg.store.connect import connect
from tests.support.programs import eventually


async def flow(ctx, value):
    return await ctx.call_activity("work", input=value)


def refuse(hub, table, condition):
    hub.rows(f"alter table dtpg.{table} add constraint refused check ({condition})")


def test_a_result_that_the_database_refuses_fails_alone(hub):
    refuse(hub, "inbox", "payload <> '13'")
    hub.serve(flow)
    ids = hub.client.schedule_many(flow, range(40))
    eventually(lambda: hub.value("select dtpg.demand('activity', 'work')") == 40)
    worker = dtpg.Worker()
    worker.add_activity(lambda ctx, value: value, name="work")
    hub.host(worker)
    states = hub.client.wait_for_many(ids)
    assert "The database refused to record it" in states.pop(13).failure_details.message
    assert [state.get_output() for state in states] == [i for i in range(40) if i != 13]


def test_a_turn_that_the_database_refuses_stalls_alone_and_resumes_when_it_can(hub):
    refuse(hub, "_instances", "input <> '13' or turns = 0")
    ids = hub.client.schedule_many(flow, range(40))
    worker = dtpg.Worker()
    worker.add_orchestrator(flow)
    worker.add_activity(lambda ctx, value: value, name="work")
    hub.host(worker)
    refused = ids.pop(13)
    assert all(state.failure_details is None for state in hub.client.wait_for_many(ids))
    assert "refused" in eventually(lambda: hub.state(refused).stalled_reason)

    hub.rows("alter table dtpg._instances drop constraint refused")
    hub.advance(timedelta(minutes=5))
    assert hub.output(refused) == 13


def test_an_instance_locked_by_an_open_transaction_holds_up_no_other(hub):
    release, ran = threading.Event(), []

    def work(ctx, value):
        ran.append(value)
        release.wait()
        return value

    hub.serve(flow, activities=[work])
    ids = hub.client.schedule_many(flow, range(20))
    eventually(lambda: len(ran) == 20)
    with connect(hub.url) as operator, operator.transaction():
        operator.execute("select from dtpg._instances where instance_id = %s for update", [ids[7]])
        release.set()
        hub.client.wait_for_many(ids[:7] + ids[8:], timeout=20)
        assert hub.output(hub.start(flow, "later")) == "later"
    assert hub.output(ids[7]) == 7
    assert len(ran) == 21
