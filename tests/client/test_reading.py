from dataclasses import replace
from datetime import timedelta

import pytest

import dtpg
from dtpg import OrchestrationQuery as Query
from dtpg import OrchestrationStatus as Status
from tests.client.flows import HOSTILE, await_go, call, echo, fail
from tests.support.programs import eventually


def test_each_field_of_a_query_narrows_it(hub, client):
    hub.start("a", 1, instance_id="10%", tags={"team": "x", HOSTILE: HOSTILE})
    hub.start("a", 2, instance_id="100", version="2", tags={"team": "y"})
    hub.start("b", 3, instance_id="1_0")
    client.terminate_orchestration("100")
    client.signal_entity(dtpg.EntityInstanceId("a", "1"), "add")
    second = hub.state("100").created_at

    def found(**fields):
        return [s.instance_id for s in client.get_all_orchestration_states(Query(**fields))]

    assert found() == found(stalled=False) == found(runtime_status=[]) == ["10%", "100", "1_0"]
    assert found(name="a") == ["10%", "100"]
    assert found(name="a", version="") == found(instance_id_prefix="10%") == ["10%"]
    assert found(tags={HOSTILE: HOSTILE}) == found(created_time_to=second) == ["10%"]
    assert found(version="2") == found(runtime_status=[Status.TERMINATED]) == ["100"]
    assert found(created_time_from=second) == ["100", "1_0"]
    assert found(stalled=True) == found(limit=0) == found(instance_id_prefix="@") == []
    assert client.get_all_orchestration_states()[0].serialized_input is None
    with_payloads = client.get_all_orchestration_states(Query(fetch_inputs_and_outputs=True))
    assert [state.get_input() for state in with_payloads] == [1, 2, 3]


def test_pages_cover_every_instance_once(hub):
    ids = hub.client.schedule_many(echo, range(1100))

    def found(query):
        return [state.instance_id for state in hub.client.get_all_orchestration_states(query)]

    assert found(None) == found(Query(max_instance_count=275)) == ids
    query, pages = Query(limit=400, max_instance_count=300), []
    while page := found(query):
        pages.append(page)
        query = replace(query, after=page[-1])
    assert pages == [ids[:400], ids[400:800], ids[800:]]


def test_a_history_tells_what_happened_in_order(hub, client):
    async def order(ctx, item):
        return await ctx.call_activity(echo, input=item) + "!"

    instance_id = hub.start(order, "tea", version="3")
    assert client.get_orchestration_history(instance_id) == []
    hub.serve(order, activities=[echo], name="shop")
    hub.output(instance_id)

    events = client.get_orchestration_history(instance_id)
    started, scheduled, completed, ended = (
        event for event in events if not isinstance(event, dtpg.OrchestratorStartedEvent)
    )
    assert (started.name, started.version, started.input) == ("order", "3", '"tea"')
    assert (scheduled.name, scheduled.event_id) == ("echo", completed.task_scheduled_id)
    assert (completed.result, completed.worker, ended.result) == ('"tea"', "shop", '"tea!"')
    times = [hub.state(instance_id).created_at, *(event.timestamp for event in events)]
    assert times[1:] == sorted(times[1:])
    assert abs(times[-1] - times[0]) < timedelta(minutes=1)

    same = client.get_orchestration_history(instance_id, execution_id=started.execution_id)
    assert same == events
    with pytest.raises(dtpg.OrchestrationNotFoundError, match="only the current one"):
        client.get_orchestration_history(instance_id, execution_id="another")


def test_a_history_larger_than_one_reply_is_read_whole(hub):
    async def heavy(ctx, _):
        for _ in range(4):
            await ctx.call_activity(echo, input="x" * 2_500_000)

    hub.serve(heavy, activities=[echo])
    hub.output(instance_id := hub.start(heavy))
    assert len(hub.events(instance_id, dtpg.TaskCompletedEvent)) == 4


def test_waiting_on_names_every_wait_and_who_could_end_it(hub):
    async def everything(ctx, _):
        policy = dtpg.RetryPolicy(first_retry_interval=timedelta(hours=1), max_number_of_attempts=2)
        await dtpg.when_all(
            [
                ctx.call_activity("ShipOrdr"),
                ctx.call_activity(fail, input="no stock", retry_policy=policy),
                ctx.call_sub_orchestrator("Refnud", instance_id="child"),
                ctx.call_entity(dtpg.EntityInstanceId("countre", "a"), "add"),
                ctx.create_timer(timedelta(days=1)),
                ctx.wait_for_external_event("approval"),
            ]
        )

    hub.serve(everything, activities=[fail])
    instance_id = hub.start(everything)
    eventually(lambda: hub.waiting_for(instance_id, "activity", "fail").attempt == 2)
    eventually(lambda: len(hub.state(instance_id).waiting_on) == 6)

    waits = {wait.name: wait for wait in hub.state(instance_id).waiting_on}
    listed = hub.client.get_all_orchestration_states()[0]
    assert {wait.name: wait for wait in listed.waiting_on} == waits
    assert {n: (w.kind, w.state, w.instance_id, w.live_workers) for n, w in waits.items()} == {
        "ShipOrdr": ("activity", "pending", None, 0),
        "fail": ("activity", "delayed", None, 1),
        "Refnud": ("orchestration", "pending", "child", 0),
        "countre": ("entity", "pending", "@countre@a", 0),
        None: ("timer", "delayed", None, None),
        "approval": ("event", "pending", None, None),
    }
    assert waits["fail"].last_failure.message == "no stock"
    assert waits["fail"].until < waits[None].until
    assert hub.route("entity", "countre").last_worker_seen_at is None


def test_the_backlog_and_the_workers_show_who_hosts_what(hub, client):
    hub.serve(call, await_go, name=HOSTILE)
    for instance_id in client.schedule_many(call, ["unhosted"] * 3):
        hub.waiting_for(instance_id, "activity")

    rows = {row.name: row for row in client.backlog()}
    assert {n: (r.kind, r.pending, r.live_workers) for n, r in rows.items()} == {
        "unhosted": ("activity", 3, 0),
        "call": ("orchestration", 0, 1),
        "await_go": ("orchestration", 0, 1),
    }
    assert rows["unhosted"].oldest_pending_at <= hub.now
    assert rows["unhosted"].last_worker_seen_at is None
    [worker] = client.workers()
    assert (worker.name, worker.live, worker.filtered) == (HOSTILE, True, True)
    assert [found.name for found in worker.filters] == ["await_go", "call"]


def test_a_payload_that_was_not_fetched_does_not_pass_for_none(hub):
    hub.client.terminate_orchestration(hub.client.schedule_new_orchestration("unhosted"), output=0)
    [state] = hub.client.get_all_orchestration_states()
    assert (state.get_input(), state.get_custom_status()) == (None, None)
    with pytest.raises(dtpg.OrchestrationStateError, match="fetch_inputs_and_outputs=True"):
        state.get_output()
