import asyncio
import contextlib
import threading

import pytest

import dtpg
from dtpg.store.migrate import migrate
from dtpg.store.sandbox import changed_url, scratch_database
from tests.support.programs import eventually


async def flow(ctx, value):
    return await ctx.call_activity("work", input=value)


def worker_for(url, work, **options):
    worker = dtpg.Worker(url, **options)
    worker.add_orchestrator(flow)
    worker.add_activity(work, name="work")
    return worker


def test_entering_with_does_not_start_and_leaving_stops(hub):
    with worker_for(hub.url, lambda ctx, _: None) as worker:
        assert hub.client.workers() == []
        worker.start()
        assert [found.live for found in hub.client.workers()] == [True]
    assert hub.client.workers() == []
    assert hub.route("activity", "work").last_worker_seen_at is not None


def test_a_stopped_worker_leaves_no_thread_or_connection_and_can_start_again(hub):
    async def work(ctx, value):
        return value

    def own_threads():
        names = {f"dtpg-{job}" for job in ("worker", "heartbeat", "pool", "standby", "asyncio")}
        return {thread for thread in threading.enumerate() if thread.name in names}

    others = own_threads()
    worker = worker_for(hub.url, work)
    for value in (1, 2):
        with worker:
            worker.start()
            assert hub.output(hub.start(flow, value)) == value
        eventually(lambda: own_threads() <= others)
    query = """select from pg_stat_activity where datname = current_database()
               and application_name in ('dtpg worker', 'dtpg heartbeat')"""
    eventually(lambda: not hub.rows(query))


@pytest.mark.parametrize("is_async", [False, True])
def test_the_lifespan_is_entered_before_the_first_claim_and_left_after_the_last(hub, is_async):
    seen = []

    @contextlib.contextmanager
    def lifespan():
        seen.append(("entered", hub.route("orchestration", "flow").pending))
        yield "model"
        seen.append("left")

    @contextlib.asynccontextmanager
    async def async_lifespan():
        with lifespan() as model:
            yield model

    instance_id = hub.start(flow)
    options = {"lifespan": async_lifespan if is_async else lifespan}
    with worker_for(hub.url, lambda ctx, _: seen.append(ctx.resources), **options) as worker:
        worker.start()
        hub.wait(instance_id)
    assert seen == [("entered", 1), "model", "left"]


def test_a_lifespan_that_fails_ends_the_worker_before_it_registers(hub):
    def lifespan():
        raise FileNotFoundError("model.onnx")

    with pytest.raises(FileNotFoundError):
        worker_for(hub.url, lambda ctx, _: None, lifespan=lifespan).start()
    assert hub.client.backlog() == []


def test_serve_runs_async_activities_on_the_applications_loop_and_drains_when_cancelled(hub):
    async def main():
        began, release = asyncio.Event(), asyncio.Event()
        home = asyncio.get_running_loop()

        async def work(ctx, _):
            began.set()
            await release.wait()
            return asyncio.get_running_loop() is home

        serving = asyncio.create_task(worker_for(hub.url, work).serve())
        await began.wait()
        serving.cancel()
        await asyncio.sleep(0)
        release.set()
        with pytest.raises(asyncio.CancelledError):
            await serving

    instance_id = hub.start(flow)
    asyncio.run(main())
    hub.serve(flow)
    assert hub.output(instance_id) is True


def run_until_it_begins(run, has_begun, seconds):
    """On a slow machine a short run can end before its first claim, so each is longer."""
    while not has_begun.is_set():
        assert seconds < 30
        run(seconds)
        seconds *= 2


def test_a_worker_with_no_patience_ends_only_once_it_has_done_the_work_that_waits(hub):
    def work(ctx, _):
        threading.Event().wait(0.3 if ctx.orchestration_id == ids[0] else 0)
        return "finished"

    ids = hub.client.schedule_many(flow, [None] * 3)
    worker_for(hub.url, work, drain_timeout=0, max_activities=1).run(idle_timeout=0)
    assert [hub.state(instance_id).get_output() for instance_id in ids] == ["finished"] * 3


def test_out_of_time_a_worker_finishes_what_it_runs_and_claims_no_more(hub, caplog):
    has_begun = threading.Event()

    def work(ctx, _):
        has_begun.set()
        eventually(lambda: "is finishing" in caplog.text)
        threading.Event().wait(0.4)  # past its drain_timeout

    def run(seconds):
        caplog.clear()
        worker = dtpg.Worker(hub.url, max_activities=1, drain_timeout=0)
        worker.add_activity(work)
        worker.run(max_runtime=seconds)

    caplog.set_level("INFO", "dtpg.worker")
    hub.serve(flow)
    hub.client.schedule_many(flow, [1, 2])
    eventually(lambda: hub.value("select dtpg.demand('activity', 'work')") == 2)
    run_until_it_begins(run, has_begun, 0.6)
    route = hub.route("activity", "work")
    assert (route.pending, route.running) == (1, 0)


def test_a_worker_keeps_trying_an_unreachable_server(own_server, caplog):
    migrate(own_server.url)
    own_server.stop()
    worker = worker_for(own_server.url, lambda ctx, value: value)
    running = threading.Thread(target=worker.run)
    running.start()
    try:
        eventually(lambda: "will keep trying. Cannot reach PostgreSQL" in caplog.text)
        own_server.start()
        with dtpg.Client(own_server.url) as client:
            instance_id = client.schedule_new_orchestration(flow, input=7)
            assert client.wait_for_orchestration_completion(instance_id).get_output() == 7
    finally:
        worker.stop()
        running.join()


def test_start_gives_up_on_an_unreachable_server_after_its_timeout(tmp_path, monkeypatch):
    monkeypatch.setenv("DTPG_START_TIMEOUT", "0.3")
    with pytest.raises(dtpg.DatabaseUnavailableError, match="Cannot reach"):
        dtpg.Worker(f"host={tmp_path}").start()


def test_no_url_a_refused_login_and_a_wrong_schema_end_the_worker(empty_url, hub):
    with pytest.raises(dtpg.ConfigurationError, match="DATABASE_URL"):
        dtpg.Worker().run()
    with pytest.raises(dtpg.LoginRefusedError):
        dtpg.Worker(changed_url(empty_url, user="nobody_at_all")).run()
    with pytest.raises(dtpg.SchemaMismatchError, match="run `dtpg migrate`"):
        dtpg.Worker(empty_url).run()


@pytest.mark.parametrize(
    ("versions", "fix"), [("0, 0", "dtpg migrate"), ("9, 8", "upgrade the dtpg")]
)
def test_a_schema_that_is_too_old_or_too_new_is_refused_with_the_fix(hub, versions, fix):
    hub.rows(
        "create or replace function dtpg.schema_version(out version int, out oldest_supported int) "
        f"language sql as 'select {versions}'"
    )
    with pytest.raises(dtpg.SchemaMismatchError, match=fix):
        hub.serve(flow)


def test_a_listen_url_for_another_hub_is_refused(hub, server_url, template, monkeypatch):
    with scratch_database(server_url, template) as other:
        monkeypatch.setenv("DATABASE_URL", hub.url)
        monkeypatch.setenv("DTPG_LISTEN_URL", other)
        with pytest.raises(dtpg.ConfigurationError, match="the same database"):
            dtpg.Worker().start()


def test_a_database_that_defaults_to_serializable_works(hub):
    url = changed_url(hub.url, options="-c default_transaction_isolation=serializable")
    with worker_for(url, lambda ctx, value: value) as worker, dtpg.Client(url) as client:
        worker.start()
        states = client.wait_for_many(client.schedule_many(flow, range(200)))
    assert [state.get_output() for state in states] == list(range(200))
