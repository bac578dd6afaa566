import threading
import time

import pytest

import dtpg
from dtpg.store import scheduler
from dtpg.store.connect import connect


async def flow(ctx, value):
    return await ctx.call_activity("work", input=value)


def test_an_error_that_cannot_be_described_still_fails_its_task(hub):
    class DeclinedError(dtpg.TaskFailedError):
        def __init__(self):
            pass

    def work(ctx, _):
        raise DeclinedError

    hub.serve(flow, activities=[work])
    state = hub.wait(hub.start(flow))
    assert state.runtime_status is dtpg.OrchestrationStatus.FAILED


def test_work_of_another_version_makes_a_worker_look_for_nothing(hub, direct_url, monkeypatch):
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "600")  # so that no look is due to time passing
    polls, poll = [], scheduler.poll
    monkeypatch.setattr(scheduler, "poll", lambda *given: polls.append(1) or poll(*given))
    with dtpg.Worker(direct_url) as old:
        old.add_orchestrator(flow, version="1")
        old.start()
        for _ in range(100):
            hub.start("flow", version="2")
            time.sleep(0.005)
    assert len(polls) < 10


@pytest.mark.parametrize("has_listen_url", [False, True])
def test_a_worker_that_loses_its_lease_before_its_first_heartbeat_registers_anew(
    hub, direct_url, monkeypatch, has_listen_url
):
    hub.rows(
        """create function public.reap_at_once() returns trigger language plpgsql as $$
           begin
               delete from dtpg._workers;
               return null;
           end $$;
           create constraint trigger reaped after insert on dtpg._workers initially deferred
           for each row when (new.worker_id = 1) execute function public.reap_at_once()"""
    )
    monkeypatch.setenv("DATABASE_URL", hub.url)
    monkeypatch.setenv("DTPG_LISTEN_URL", direct_url if has_listen_url else "")
    with dtpg.Worker() as worker:
        worker.add_orchestrator(flow)
        worker.add_activity(lambda ctx, value: value, name="work")
        worker.start()
        assert hub.output(hub.start(flow, 7)) == 7
        assert [found.worker_id for found in hub.client.workers()] == [2]


def test_a_locked_instance_neither_holds_up_nor_repeats_another_after_a_reconnection(hub):
    in_turn, is_locked, runs = threading.Event(), threading.Event(), []

    def blocked(ctx, _):
        in_turn.set()
        is_locked.wait()

    def slow(ctx, _):
        runs.append(ctx.operation)
        time.sleep(1.5)  # across the worker's tries to give the locked instance back
        ctx.set_state(1)

    async def caller(ctx, _):
        await ctx.call_entity(dtpg.EntityInstanceId("slow", "a"), "op")

    hub.serve(blocked, caller, entities=[slow])
    instance_id = hub.start(blocked)
    assert in_turn.wait(10)
    with connect(hub.url) as operator, operator.transaction():
        operator.execute(
            "select from dtpg._instances where instance_id = %s for update", [instance_id]
        )
        hub.rows(
            "select pg_terminate_backend(pid) from pg_stat_activity "
            "where application_name = 'dtpg worker' and datname = current_database()"
        )
        is_locked.set()
        hub.output(hub.start(caller))
    hub.output(instance_id)
    assert runs == ["op"]
