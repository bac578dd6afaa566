"""Doctor shows what has its workers, and still will not move by itself."""

import threading
from datetime import timedelta

import dtpg
from tests.entities.kinds import A, Account
from tests.support.programs import eventually


def finding(hub, code):
    """Wait for the finding, which must not be made during its grace."""

    def find(grace):
        return next((f for f in hub.client.diagnose(grace=grace) if f.code == code), None)

    found = eventually(lambda: find(timedelta(0)))
    assert find(timedelta(minutes=5)) is None
    return found


def test_an_instance_that_swallowed_its_cancellation(hub):
    async def agent(ctx, _):
        try:
            await ctx.wait_for_external_event("never")
        except Exception:
            await ctx.wait_for_external_event("nor this")

    hub.serve(agent)
    hub.waiting_for(hub.start(agent, instance_id="a"), "event")
    hub.client.cancel_orchestration("a")
    assert '"a" of orchestration "agent" is still live' in finding(hub, "cancel_ignored").message
    hub.client.cancel_orchestration("a")
    hub.wait("a")
    assert hub.client.diagnose(grace=timedelta(0)) == []


def test_a_signal_that_no_worker_has_the_operation_for(hub):
    hub.serve(entities=[Account])
    hub.client.signal_entity(A, "ad", 1)
    assert "It has: add," in finding(hub, "unknown_operation").message


def test_a_descendant_that_waits_for_its_ancestors_lock(hub):
    async def descendant(ctx, depth):
        if depth:
            await ctx.call_sub_orchestrator(descendant, input=depth - 1)
        await ctx.call_entity(A, "get")

    async def holder(ctx, _):
        with await ctx.lock_entities([A]):
            await ctx.call_sub_orchestrator(descendant, input=1)

    hub.serve(holder, descendant, entities=[Account])
    hub.start(holder, instance_id="a")
    assert f'{A}, which its ancestor "a" has locked' in finding(hub, "lock_deadlock").message


def test_parents_that_take_every_slot_from_their_children(hub):
    async def tree(ctx, depth):
        if depth:
            await ctx.call_sub_orchestrator(tree, input=depth - 1)

    hub.client.set_limit("orchestration", "tree", concurrency=2)
    hub.serve(tree)
    instance_id = hub.start(tree, 2)
    assert finding(hub, "limit_deadlock").name == "tree"
    hub.client.set_limit("orchestration", "tree", concurrency=3)
    assert hub.wait(instance_id).runtime_status is dtpg.OrchestrationStatus.COMPLETED


def test_a_thread_that_runs_on_after_its_timeout(hub, cli):
    release = threading.Event()

    def hung(ctx, _):
        release.wait(60)

    async def impatient(ctx, _):
        await ctx.call_activity(hung, timeout=timedelta(seconds=0.1))

    hub.serve(impatient, activities=[hung])
    hub.start(impatient, instance_id="a")
    try:
        [found] = eventually(hub.client.diagnose)
        assert (found.code, found.name, 'of "a"' in found.message) == ("stuck", "hung", True)
        assert "0 (1 stuck)" in cli("backlog").stdout
        assert "0 (1 stuck)" in cli("workers").stdout
    finally:
        release.set()
    eventually(lambda: not hub.client.diagnose())


def test_a_worker_whose_lease_only_its_renewer_renews(hub, direct, cli):
    direct.worker("cruncher")
    hub.rows("update dtpg._workers set busy_since = dtpg.now(), seen_at = dtpg.now() + '1 hour'")
    assert 'worker "cruncher"' in finding(hub, "unresponsive").message
    assert "unresponsive" in cli("workers").stdout
