"""A call that the client sends again, or that a restore makes happen again, counts once."""

from datetime import timedelta

import pytest

import dtpg
from dtpg.client.steps import Query
from dtpg.store.sandbox import scratch_database
from tests.support.hub import Hub
from tests.support.programs import eventually

COUNTER = dtpg.EntityInstanceId("counter", "1")


async def approval(ctx, _):
    return await ctx.wait_for_external_event("approve")


async def failing(ctx, _):
    raise ValueError


@pytest.fixture
def first_try(hub, monkeypatch):
    """Makes a call, and returns a function that sends its request again as a retry would."""

    def call(method, *arguments, **options):
        sent, query = [], hub.client._query
        with monkeypatch.context() as patch:
            patch.setattr(hub.client, "_query", lambda step: sent.append(step) or query(step))
            getattr(hub.client, method)(*arguments, **options)
        assert isinstance(sent[0], Query)
        return lambda: query(sent[0])

    return call


@pytest.mark.parametrize("policy", [None, "use_existing", "if_finished", "terminate"])
@pytest.mark.parametrize("then", ["purged", "replaced"])
def test_a_start_is_not_made_again_once_its_instance_is_gone(hub, first_try, policy, then):
    retry = first_try(
        "schedule_new_orchestration", "first", instance_id="a", reuse_id_policy=policy
    )
    hub.client.terminate_orchestration("a")
    hub.client.purge_orchestration("a")
    if then == "replaced":
        hub.start("successor", instance_id="a")
    retry()
    expected = [("successor", "pending")] if then == "replaced" else []
    assert hub.rows("select name, status from dtpg.instances") == expected


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("terminate_orchestration", {}),
        ("cancel_orchestration", {}),
        ("suspend_orchestration", {}),
        ("raise_orchestration_event", {"event_name": "approve"}),
        ("raise_orchestration_event", {"event_name": "approve", "idempotency_key": "key"}),
    ],
)
def test_a_retry_does_not_reach_a_successor_or_miss_a_purged_id(hub, first_try, method, options):
    hub.start(approval, instance_id="a")
    retry = first_try(method, "a", **options)
    hub.client.terminate_orchestration("a")
    hub.client.purge_orchestration("a")
    retry()
    hub.start(approval, instance_id="a")
    retry()
    assert hub.state("a").runtime_status.name == "PENDING"
    assert hub.is_empty("inbox", "sends")


def test_a_retried_purge_gives_its_count_again_and_spares_a_successor(hub, first_try):
    hub.client.terminate_orchestration(hub.start(approval, instance_id="a"))
    retry = first_try("purge_orchestration", "a")
    hub.client.terminate_orchestration(hub.start(approval, instance_id="a"))
    assert retry() == [("[1, null]",)]
    assert hub.state("a") is not None


def test_a_retry_does_not_undo_what_somebody_did_since(hub, first_try):
    hub.serve(failing)
    hub.wait(hub.start(failing, instance_id="a"))
    hub.client.suspend_orchestration(hub.start(approval, instance_id="b"))
    retries = [
        first_try("restart_orchestration", "a"),
        first_try("resume_orchestration", "b"),
        first_try("set_limit", "activity", "x", concurrency=1),
    ]
    hub.wait("a")
    hub.client.purge_orchestration("a")
    hub.client.suspend_orchestration("b")
    hub.client.remove_limit("activity", "x")
    for retry in retries:
        retry()
    assert hub.rows("select instance_id, status from dtpg.instances") == [("b", "suspended")]
    assert hub.client.limits() == []


def test_a_retried_cancel_is_no_second_request(hub, first_try):
    with hub.serve(approval):
        hub.waiting_for(hub.start(approval, instance_id="a"), "event")
    first_try("cancel_orchestration", "a")()
    assert hub.count("inbox") == 1


def test_steps_that_a_restore_repeats_keep_their_idempotency_keys(server_url, template):
    def key(ctx, _):
        return ctx.idempotency_key

    async def tree(ctx, depth):
        keys = [await ctx.call_activity(key)]
        for _ in range(2 if depth else 0):
            keys += await ctx.call_sub_orchestrator(tree, input=depth - 1)
        return keys

    def go_on(url, others):
        with Hub(url) as hub:
            hub.client.schedule_many("other", range(others))  # so that children get other keys
            hub.serve(tree, activities=[key])
            hub.advance(timedelta(minutes=61))
            [tick] = eventually(hub.client.schedules)
            return hub.output("root") + hub.output(tick.last_instance_id)

    with scratch_database(server_url, template) as url:
        with Hub(url) as hub:
            hub.start(tree, 2, instance_id="root")
            hub.client.create_schedule("hourly", tree, interval=timedelta(hours=1), input=1)
        with scratch_database(server_url, url) as restored:
            first, second = go_on(url, 1), go_on(restored, 5)
    assert first == second
    assert len(set(first)) == 7 + 3
