import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
from psycopg.conninfo import conninfo_to_dict

import dtpg
from dtpg.model.exchange import Actions, Call, Slots, Turn
from dtpg.store import scheduler
from dtpg.store.connect import connect
from dtpg.store.sandbox import changed_url
from dtpg.store.session import Session
from tests.support.direct import DirectWorker
from tests.support.fleet import Fleet
from tests.support.hub import Hub
from tests.support.postgres import apply_source
from tests.support.programs import eventually
from tests.support.standby import synchronous_standby


async def flow(ctx, i):
    return [await ctx.call_activity("work", input=i) for _ in range(3)]


@contextmanager
def serving(url, work):
    with dtpg.Worker(url) as first, dtpg.Worker(url) as second, dtpg.Client(url) as client:
        first.add_orchestrator(flow)
        second.add_activity(work, name="work")
        first.start()
        second.start()
        yield client


def under_load(url, fault):
    """Start orders one by one from a few threads through the fault. All must complete, once."""
    ran, has_passed = [], threading.Event()

    def work(ctx, i):
        ran.append((i, ctx.task_id))
        return [i, ctx.attempt]

    def start(lane):
        accepted = []
        while not has_passed.is_set():
            i = 3 * len(accepted) + lane
            accepted.append(
                (i, client.schedule_new_orchestration(flow, input=i, instance_id=str(i)))
            )
            has_passed.wait(0.005)
        return accepted

    with serving(url, work) as client, ThreadPoolExecutor(3) as threads:
        lanes = [threads.submit(start, lane) for lane in range(3)]
        try:
            eventually(lambda: len(ran) > 50)
            workers = {found.worker_id for found in client.workers()}
            fault()
            before = len(ran)
            eventually(lambda: len(ran) > before + 50)
        finally:
            has_passed.set()
        accepted = dict(pair for lane in lanes for pair in lane.result())
        states = client.wait_for_many(accepted.values())
        assert [state.get_output() for state in states] == [[[i, 1]] * 3 for i in accepted]
        assert {found.worker_id for found in client.workers()} == workers
    assert len(ran) == len(set(ran)) == 3 * len(accepted)


@pytest.mark.parametrize("ending", ["crash", "stop"])
def test_nothing_is_lost_or_repeated_when_the_server_goes_down(own_server, ending):
    apply_source(own_server.url)

    def restart():
        getattr(own_server, ending)()
        own_server.start()

    under_load(own_server.tcp_url, restart)


def test_an_entitys_turn_from_before_a_crash_cannot_pass_for_a_later_one(own_server):
    """Its thread runs on through the crash, and only its token fences it."""
    url = own_server.url
    apply_source(url)
    worker = DirectWorker(url, entity=["cart"])
    with Hub(url) as hub:
        hub.rows("alter system set wal_writer_delay = '10s'")  # what is not flushed at once is lost
        hub.rows("select pg_reload_conf()")
        hub.client.signal_entity(dtpg.EntityInstanceId("cart", "1"), "add")
        wanted = worker.look()
        hub.rows("checkpoint")
        [stale] = worker.claim(wanted, Slots(entity=1))
        own_server.crash()
    worker.session.close()
    own_server.start()

    with Session(url, "dtpg", "test", 30) as worker.session:
        scheduler.reconcile(worker.session, worker.lease, [])
        assert worker.claim(wanted, Slots(entity=1))
        assert worker.exchange(turns=[Turn(stale.key, stale.token, output="1")]).rejected


def test_a_call_that_notifies_before_its_flush_is_answered_only_after_it(own_server):
    url = own_server.url
    apply_source(url)
    orchestrator = DirectWorker(url, orchestration=["flow"])
    worker = DirectWorker(url, activity=["work"])
    with Hub(url) as hub, orchestrator.session, worker.session:
        hub.rows("alter system set wal_writer_delay = '10s'")
        hub.rows("select pg_reload_conf()")

        def flushes(call):
            written = hub.value("select pg_current_wal_insert_lsn()::text")
            call()
            return hub.value("select pg_current_wal_flush_lsn() > %s::pg_lsn", written)

        assert flushes(lambda: hub.client.schedule_new_orchestration("flow"))
        [claim] = orchestrator.ask("orchestration", "flow")
        turn = Turn(claim.key, claim.token, events="[]", sticky=True, calls=[Call(1, "work", "")])
        assert flushes(lambda: orchestrator.exchange(turns=[turn], notify_first=True))
        [result] = worker.ask("activity", "work")
        assert flushes(lambda: worker.exchange(results=[result], notify_first=True))
        assert hub.value("select is_called from dtpg.flushes")


@pytest.mark.parametrize(
    "seen_by_clients", [{"status": "completed"}, {"custom_status": "1"}, {"actions": Actions()}]
)
def test_a_turn_that_a_client_may_act_on_is_flushed_before_it_is_seen(seen_by_clients):
    assert Turn(sticky=True).is_plain()
    assert not Turn(sticky=True, **seen_by_clients).is_plain()


def test_after_an_outage_longer_than_any_lease_no_worker_is_taken_for_dead(own_server):
    apply_source(own_server.url)

    def outage():
        own_server.stop()
        port, own_server.port = own_server.port, 1  # out of the workers' reach, by its socket only
        own_server.settings["listen_addresses"] = ""
        own_server.start()
        with connect(own_server.url) as db:
            db.execute(
                "update dtpg._workers set seen_at = seen_at - interval '1 hour', "
                "steady_since = steady_since - interval '1 hour'"
            )
        own_server.stop()
        own_server.port = port
        del own_server.settings["listen_addresses"]
        own_server.start()

    under_load(own_server.tcp_url, outage)


def test_an_outage_that_outlasts_every_timeout_ends_no_worker_listener_or_wait(
    own_server, monkeypatch, caplog
):
    def work(ctx, i):
        return ctx.connection.execute("select %s", [i]).fetchone()[0]

    async def approval(ctx, _):
        return await flow(ctx, await ctx.wait_for_external_event("go"))

    url = own_server.tcp_url
    apply_source(url)
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "600")  # so that only a notification ends a wait
    with dtpg.Worker(url) as worker, dtpg.Client(url) as client, ThreadPoolExecutor() as threads:
        monkeypatch.setenv("DTPG_CALL_TIMEOUT", "1")
        monkeypatch.setenv("DTPG_START_TIMEOUT", "3")
        worker.add_orchestrator(flow)
        worker.add_orchestrator(approval)
        worker.add_activity(work, transactional=True)
        worker.start()
        [before] = client.workers()
        client.schedule_new_orchestration(approval, instance_id="across")
        client.wait_for_orchestration_start("across")
        with dtpg.Client(url) as impatient:
            waiting = threads.submit(impatient.wait_for_orchestration_completion, "across")
            own_server.stop()
            for _ in range(4):  # and so past the heartbeat's timeout too
                with pytest.raises(dtpg.DatabaseUnavailableError, match="Gave up after 1 s"):
                    impatient.backlog()
            own_server.start()
            client.raise_orchestration_event("across", "go", data=1)
            assert waiting.result(30).get_output() == [1, 1, 1]

        client.create_schedule("later", flow, input=2, interval=timedelta(milliseconds=100))
        completed = dtpg.OrchestrationQuery(runtime_status=[dtpg.OrchestrationStatus.COMPLETED])
        eventually(lambda: len(list(client.get_all_orchestration_states(completed))) > 1)
        client.delete_schedule("later")
        woken = client.schedule_new_orchestration(flow, input=3)
        assert client.wait_for_orchestration_completion(woken, timeout=30).get_output() == [3] * 3
        assert [found.worker_id for found in client.workers()] == [before.worker_id]
    assert "will keep trying" in caplog.text


def test_nothing_is_lost_or_repeated_when_a_synchronous_standby_is_promoted(own_server):
    apply_source(own_server.url)
    with synchronous_standby(own_server) as standby:
        ports = f"{conninfo_to_dict(own_server.tcp_url)['port']},{standby.port}"

        def fail_over():
            own_server.crash()
            with connect(changed_url(standby.url, target_session_attrs="any")) as db:
                db.execute("select pg_promote()")

        under_load(
            changed_url(own_server.tcp_url, host="127.0.0.1,127.0.0.1", port=ports), fail_over
        )


def test_a_takeover_goes_through_although_the_server_restarts_during_it(own_server, tmp_path):
    apply_source(own_server.url)
    code = """
        @worker.activity
        def work(ctx, i):
            note("began")
            wait_for_file("go on")
            return ctx.attempt
        """
    fleet = Fleet(own_server.url, tmp_path)
    try:
        killed = fleet.start(code)
        with Hub(own_server.url) as hub:
            hub.serve(flow)
            instance_id = hub.start(flow)
            eventually(fleet.ledger)
            killed.kill()
            fleet.touch("go on")
            fleet.start(code)
            own_server.crash()
            own_server.start()
            assert hub.output(instance_id) == [1, 1, 1]
    finally:
        fleet.close()
