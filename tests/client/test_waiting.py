import asyncio
import os
import signal
import threading
from datetime import timedelta

import pytest

import dtpg
from dtpg import OrchestrationStatus as Status
from dtpg.store.watcher import Watcher
from tests.client.flows import await_go, echo, sessions
from tests.support.programs import eventually

LISTENER = "application_name = 'dtpg client listener' and query ~ '^listen'"


def until_asleep(hub, listeners=1):
    """Until the waits listen, and have made the read that follows that."""
    eventually(
        lambda: hub.value(
            f"""select count(*) >= %s and max(state_change) < (
                    select max(query_start) from pg_stat_activity
                    where datname = current_database() and state = 'idle' and query ~ 'read_states')
                from pg_stat_activity where datname = current_database() and {LISTENER}""",
            listeners,
        )
    )


def test_waits_are_woken_and_not_polled(hub, client, background):
    instance_id = hub.start(await_go)
    started = background(client.wait_for_orchestration_start, instance_id)
    ended = background(client.wait_for_orchestration_completion, instance_id)
    all_ended = background(client.wait_for_many, [instance_id])
    until_asleep(hub, listeners=2)

    hub.serve(await_go)
    assert started.result(10).runtime_status is Status.RUNNING
    assert not ended.done()
    client.raise_orchestration_event(instance_id, "go", data=1)
    assert ended.result(10).get_output() == all_ended.result(10)[0].get_output() == 1


@pytest.mark.parametrize("verb", ["terminate", "cancel", "suspend"])
def test_a_wait_for_the_start_is_woken_when_there_will_be_none(hub, background, monkeypatch, verb):
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "60")
    instance_id = hub.start(echo)
    with dtpg.Client(hub.url) as client:
        started = background(client.wait_for_orchestration_start, instance_id)
        until_asleep(hub)
        getattr(hub.client, f"{verb}_orchestration")(instance_id)
        assert started.result(10).runtime_status is not Status.PENDING


def test_an_ending_while_the_listener_is_away_is_not_missed(hub, client, background):
    instance_id = hub.start(echo)
    ended = background(client.wait_for_orchestration_completion, instance_id)
    until_asleep(hub)
    hub.rows(
        "select pg_terminate_backend(pid) from pg_stat_activity "
        f"where datname = current_database() and {LISTENER}"
    )
    hub.client.terminate_orchestration(instance_id)
    assert ended.result(10).runtime_status is Status.TERMINATED


def test_behind_a_pooler_a_wait_polls_briskly(hub, direct_url, pooled, client_for, background):
    instance_id = hub.start(echo)
    with client_for(pooled(direct_url)) as client:
        ended = background(client.wait_for_orchestration_completion, instance_id)
        eventually(lambda: sessions(hub, "state = 'idle' and query ~ 'read_states'"))
        hub.client.terminate_orchestration(instance_id)
        assert ended.result(10).runtime_status is Status.TERMINATED


def test_a_wait_times_out_or_names_the_missing_id(hub, client):
    ids = client.schedule_many(echo, [1, 2], instance_ids=["a", "b"])
    with pytest.raises(TimeoutError, match='"a" had not started'):
        client.wait_for_orchestration_start("a", timeout=0)
    with pytest.raises(TimeoutError, match='"a" and 1 more had not ended'):
        client.wait_for_many(ids, timeout=timedelta(milliseconds=50))
    with pytest.raises(dtpg.OrchestrationNotFoundError, match='"c"'):
        client.wait_for_many([*ids, "c"])


def test_closing_a_client_ends_its_waits_and_its_connections(hub, client, background):
    instance_id = client.schedule_new_orchestration(echo)
    ended = background(client.wait_for_orchestration_completion, instance_id)
    until_asleep(hub)
    client.close()
    with pytest.raises(dtpg.DtpgError, match="closed"):
        ended.result(10)
    with pytest.raises(dtpg.DtpgError, match="closed"):
        client.wait_for_orchestration_completion(instance_id)
    eventually(lambda: sessions(hub, "application_name ~ 'dtpg client'") == 0, timeout=4)


def test_cancelled_waits_leave_the_client_usable(hub):
    async def main():
        async with dtpg.AsyncClient(hub.url) as client:
            for turns in range(60):  # cancels at every stage, from connecting to sleeping
                waits = [
                    asyncio.create_task(client.wait_for_orchestration_completion(instance_id))
                    for _ in range(3)
                ]
                for _ in range(turns):
                    await asyncio.sleep(0)
                for wait in waits:
                    wait.cancel()
                outcomes = await asyncio.gather(*waits, return_exceptions=True)
                assert {type(found) for found in outcomes} == {asyncio.CancelledError}
                await client.backlog()
            await client.terminate_orchestration(instance_id)
            return await client.wait_for_orchestration_completion(instance_id)

    instance_id = hub.start(echo)
    assert asyncio.run(main()).runtime_status is Status.TERMINATED


def test_a_wait_does_not_block_the_event_loop(hub):
    async def main():
        async with dtpg.AsyncClient(hub.url) as client:
            instance_id = await client.schedule_new_orchestration(await_go)
            ended = asyncio.create_task(client.wait_for_orchestration_completion(instance_id))
            await client.wait_for_orchestration_start(instance_id)
            await client.raise_orchestration_event(instance_id, "go", data="done")
            return (await ended).get_output()

    hub.serve(await_go)
    assert asyncio.run(main()) == "done"


@pytest.fixture
def blocking(hub, monkeypatch):
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "60")
    with dtpg.Client(hub.url) as client:
        yield client


@pytest.fixture
def readers(monkeypatch):
    """The threads of the waits that are reading a listener themselves."""
    reading, read = set(), Watcher._read

    def noting(self, listener, seconds, reader=None):
        if reader is not None:
            reading.add(threading.current_thread())
        try:
            read(self, listener, seconds, reader)
        finally:
            reading.discard(threading.current_thread())

    monkeypatch.setattr(Watcher, "_read", noting)
    return reading


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_waits_are_woken_whichever_of_them_reads_the_listener(
    hub, blocking, background, readers, order
):
    hub.client.schedule_many(echo, [1, 2], instance_ids=["a", "b"])
    waits = {"a": background(blocking.wait_for_orchestration_completion, "a")}
    eventually(lambda: readers)
    waits["b"] = background(blocking.wait_for_orchestration_completion, "b")
    eventually(lambda: len(blocking._watchers["dtpg_ended"]._watches) == 2)
    first, last = order
    hub.client.terminate_orchestration(first)
    assert waits[first].result(10).instance_id == first
    eventually(lambda: readers)  # the one that is left takes over
    hub.client.terminate_orchestration(last)
    assert waits[last].result(10).instance_id == last
    assert sessions(hub, "application_name = 'dtpg client listener'") == 1


def test_waits_that_come_and_go_in_many_threads_are_all_woken(hub, blocking, background):
    def run(count):
        for number in range(count):
            instance_id = blocking.schedule_new_orchestration(echo, input=number)
            state = blocking.wait_for_orchestration_completion(instance_id, timeout=None)
            assert state.get_output() == number

    hub.serve(echo)
    for running in [background(run, count) for count in (5, 20, 40, 80)]:
        running.result(30)


def test_a_wait_for_many_reads_endings_together(hub, blocking, background, readers, monkeypatch):
    ids, reads, query = hub.client.schedule_many(echo, range(400)), [], blocking._query
    may_read = threading.Event()

    def held_up(step):
        if readers_seen:
            may_read.wait(30)
            reads.append(step)
        return query(step)

    readers_seen = False
    monkeypatch.setattr(blocking, "_query", held_up)
    ended = background(blocking.wait_for_many, ids)
    readers_seen = bool(eventually(lambda: set(readers)))
    for instance_id in ids:
        hub.client.terminate_orchestration(instance_id)
    may_read.set()
    assert len(ended.result(30)) == 400
    assert len(reads) < 40


def test_ctrl_c_in_a_wait_or_a_call_leaves_the_client_usable(hub, blocking, background, readers):
    def interrupt_once(condition):
        eventually(condition)
        os.kill(os.getpid(), signal.SIGINT)

    instance_id = hub.start(echo)
    background(interrupt_once, lambda: readers)
    with pytest.raises(KeyboardInterrupt):
        blocking.wait_for_orchestration_completion(instance_id)
    with hub.db.transaction():
        hub.rows("select from dtpg._instances for update")
        is_blocked = "select from pg_locks where pg_backend_pid() = any (pg_blocking_pids(pid))"
        background(interrupt_once, lambda: hub.rows(is_blocked))
        with pytest.raises(KeyboardInterrupt):
            blocking.suspend_orchestration(instance_id)
    ended = background(blocking.wait_for_orchestration_completion, instance_id)
    eventually(lambda: readers)
    blocking.terminate_orchestration(instance_id)
    assert ended.result(10).runtime_status is Status.TERMINATED
