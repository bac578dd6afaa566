import asyncio
import threading
from contextlib import suppress

import pytest

import dtpg
from tests.support import wire
from tests.support.programs import eventually

COUNTER = dtpg.EntityInstanceId("counter", "1")


def counter(ctx, _):
    ctx.set_state(ctx.get_state(int, 0) + 1)


async def flow(ctx, _):
    return [await ctx.call_activity("work") for _ in range(3)]


@pytest.fixture
def ran():
    return []


@pytest.fixture
def serve(proxy, ran):
    """Starts a worker behind the proxy."""
    workers = []

    def start(*, orchestrator=True, activity=True, before=lambda: None):
        def work(ctx, _):
            ran.append((ctx.task_id, ctx.attempt))
            before()
            return ctx.task_id

        workers.append(worker := dtpg.Worker(proxy.url, drain_timeout=0.5))
        worker.add_entity(counter)
        if orchestrator:
            worker.add_orchestrator(flow)
        if activity:
            worker.add_activity(work)
        worker.start()
        return worker

    yield start
    for worker in workers:
        worker.stop()


@pytest.mark.parametrize("lose", ["lose_reply", "lose_request"])
@pytest.mark.parametrize(
    ("together", "word"),
    [
        (False, ',"activity",'),
        (False, wire.REPORT),
        (False, wire.CALL),
        (True, wire.EAGER_CALL),
        (True, wire.STEPS),
        (True, wire.ENDING),
    ],
    ids=["claim", "result", "call", "eager call", "step", "ending"],
)
def test_an_exchange_that_is_lost_runs_and_records_each_step_once(
    hub, proxy, serve, ran, lose, together, word
):
    serve(activity=together)
    if not together:
        serve(orchestrator=False)
    lost = getattr(proxy, lose)("dtpg.exchange", word)
    instance_id = hub.start(flow)
    assert hub.output(instance_id) == [1, 2, 3]
    assert lost.wait(5)
    assert ran == [(1, 1), (2, 1), (3, 1)]
    assert len(hub.events(instance_id, dtpg.TaskCompletedEvent)) == 3


def test_an_entity_turn_whose_reply_is_lost_counts_once(hub, proxy, serve):
    serve()
    lost = proxy.lose_reply("dtpg.exchange", wire.TURN)
    hub.client.signal_entity(COUNTER, "add")
    assert lost.wait(10)
    hub.client.signal_entity(COUNTER, "add")
    eventually(lambda: hub.is_empty("inbox", "sends"))
    assert hub.client.get_entity(COUNTER).get_typed_state() == 2


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("lose", ["lose_reply", "lose_request"])
def test_a_clients_call_that_is_lost_applies_once(hub, proxy, lose, is_async):
    with asyncio.Runner() as runner:
        client = (dtpg.AsyncClient if is_async else dtpg.Client)(proxy.url)

        def call(method, *arguments, **options):
            lost = getattr(proxy, lose)("dtpg.submit")
            result = getattr(client, method)(*arguments, **options)
            result = runner.run(result) if is_async else result
            assert lost.is_set()
            return result

        call("schedule_new_orchestration", "flow", instance_id="order")
        call("schedule_many", "flow", [1, 2])
        call("raise_orchestration_event", "order", "paid")
        call("signal_entity", COUNTER, "add")
        assert hub.rows("select name from dtpg.inbox order by id") == [("paid",), ("add",)]
        call("terminate_orchestration", "order")
        call("restart_orchestration", "order")
        call("schedule_new_orchestration", "flow", instance_id="order", reuse_id_policy="terminate")
        runner.run(client.close()) if is_async else client.close()
    assert hub.rows("select status from dtpg.instances") == [("pending",)] * 3


def test_a_worker_comes_back_from_connections_that_are_half_open(hub, proxy, serve, ran):
    swallowed = threading.Event()

    def swallow_once():
        if not swallowed.is_set():
            proxy.swallow()
            proxy.recover()  # for new connections
            swallowed.set()

    serve(before=swallow_once)
    # Within the wait's 20 s, which is less than the exchange's own deadline.
    assert hub.output(hub.start(flow)) == [1, 2, 3]
    assert ran == [(1, 1), (2, 1), (3, 1)]


def test_a_transactional_activity_comes_back_from_a_half_open_connection(hub, proxy):
    hub.rows("create table public.bookings (attempt integer)")
    is_swallowed = threading.Event()

    def book(ctx, _):
        if not is_swallowed.is_set():
            is_swallowed.set()
            proxy.swallow()
            proxy.recover()  # for new connections
        ctx.connection.execute("insert into public.bookings values (%s)", [ctx.attempt])

    async def booking(ctx, _):
        await ctx.call_activity(book)

    hub.serve(booking)
    with dtpg.Worker(proxy.url) as worker:
        worker.add_activity(book, transactional=True)
        worker.start()
        hub.output(hub.start(booking))
    assert hub.rows("select attempt from public.bookings") == [(1,)]


def test_a_call_on_a_half_open_connection_is_made_again_before_its_deadline(
    hub, proxy, monkeypatch
):
    monkeypatch.setenv("DTPG_CALL_TIMEOUT", "9")
    with dtpg.Client(proxy.url) as client:
        client.backlog()
        proxy.swallow()
        proxy.recover()  # for new connections
        client.schedule_new_orchestration("flow")
    assert hub.count("instances") == 1


def test_a_call_and_a_shutdown_give_up_on_a_server_that_has_vanished(proxy, serve, monkeypatch):
    monkeypatch.setenv("DTPG_CALL_TIMEOUT", "0.5")
    worker = serve()

    def connects(client):
        with suppress(dtpg.DatabaseUnavailableError):  # half a second may be too short
            return client.workers()

    with dtpg.Client(proxy.url) as client:
        eventually(lambda: connects(client))
        proxy.swallow()
        with pytest.raises(dtpg.DatabaseUnavailableError, match="Gave up"):
            client.backlog()
    worker.stop()
    assert not any(thread.name == "dtpg-worker" for thread in threading.enumerate())


@pytest.mark.parametrize("application", ["dtpg worker", "dtpg heartbeat"])
def test_work_that_comes_while_the_listener_is_down_runs_and_wake_ups_return(
    hub, serve, monkeypatch, application
):
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "600")
    serve()
    listeners = """select pid from pg_stat_activity
                   where datname = current_database() and application_name = %s"""
    [(pid,)] = hub.rows(listeners, application)
    with hub.db.transaction():
        in_the_gap = hub.value("select dtpg.start_orchestration('flow')")
        hub.rows("select pg_terminate_backend(%s)", pid)
    hub.output(in_the_gap)
    hub.output(hub.start(flow))


def test_sessions_that_turn_read_only_are_replaced_and_no_attempt_is_spent(hub, serve, ran):
    # Each session that exists now fails as a demoted primary's would. New ones reach a writer.
    hub.rows("create table public.demoted (pid integer)")
    hub.rows(
        """create function public.refuse() returns trigger language plpgsql as $$
           begin
               if pg_backend_pid() in (select pid from public.demoted) then
                   set transaction read only;
                   delete from public.demoted;
               end if;
               return null;
           end $$"""
    )
    for table in ("_workers", "work_items"):
        hub.rows(
            f"create trigger refuse before insert or update or delete on dtpg.{table} "
            "execute function public.refuse()"
        )
    serve()
    hub.client.backlog()
    hub.rows("insert into public.demoted select pid from pg_stat_activity")
    assert hub.output(hub.start(flow)) == [1, 2, 3]
    assert ran == [(1, 1), (2, 1), (3, 1)]


def test_a_worker_keeps_its_lease_while_its_listen_url_is_down(hub, proxy, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", hub.url)
    monkeypatch.setenv("DTPG_LISTEN_URL", proxy.url)
    with dtpg.Worker() as worker:
        worker.start()
        proxy.close()
        gone_at = hub.now
        eventually(lambda: hub.client.workers()[0].last_seen_at > gone_at)
