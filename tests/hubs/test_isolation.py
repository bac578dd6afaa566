"""Two hubs in one database, with the same names, ids, keys and worker ids, share nothing."""

import asyncio
import contextlib
import json
import threading
from datetime import timedelta
from pathlib import Path

import pytest
from durabletask.client import TaskHubGrpcClient

import dtpg
from dtpg.dashboard import create_app
from dtpg.store.connect import connect
from dtpg.testing import TaskHub
from tests.cli.conftest import Commands
from tests.dashboard.conftest import PAGES, Visitor, served
from tests.faults.test_busy_workers import NATIVE, serve_flow
from tests.gateway.support import Gateway
from tests.support.postgres import ordinary_role
from tests.support.programs import DTPG, eventually, run

COUNTER = dtpg.EntityInstanceId("counter", "one")


async def flow(ctx, _):
    return await ctx.call_activity("where")


def counter(ctx, amount):
    ctx.set_state((ctx.get_state() or 0) + amount)
    return ctx.get_state()


def host(hub, fn=None, **options):
    """Serve the activity `where` apart from its orchestrator. By default it names the hub."""
    worker = dtpg.Worker()
    worker.add_activity(fn or (lambda ctx, _: hub.schema), name="where", **options)
    return hub.host(worker)


def test_each_hub_runs_only_its_own_work(hub, staging):
    async def both(ctx, amount):
        return [await ctx.call_activity("where"), await ctx.call_entity(COUNTER, "add", amount)]

    for amount, each in enumerate((hub, staging), 1):
        each.serve(both, entities=[counter])
        each.start(both, amount, instance_id="same")
    host(hub)
    assert hub.output("same") == ["dtpg", 1]
    assert staging.waiting_for("same", "activity").live_workers == 0
    host(staging)
    assert staging.output("same") == ["staging", 2]
    staging.client.purge_orchestration("same")
    assert (staging.state("same"), hub.output("same")) == (None, ["dtpg", 1])


def test_a_client_made_by_a_workers_code_uses_that_workers_hub(hub, staging, url):
    def chosen(*_):
        with dtpg.Client(url) as client:
            return client.schema

    @contextlib.contextmanager
    def lifespan():
        yield chosen()

    @contextlib.asynccontextmanager
    async def async_lifespan():
        yield chosen()

    def blocking(ctx, _):
        return [ctx.resources, chosen()]

    async def awaiting(ctx, _):
        return await asyncio.to_thread(chosen)

    def counter(ctx, _):
        return chosen()

    async def ask(ctx, _):
        found = await ctx.call_activity(blocking)
        return [*found, await ctx.call_activity(awaiting), await ctx.call_entity(COUNTER, "get")]

    code = {"activities": [blocking, awaiting], "entities": [counter]}
    for entered in (lifespan, async_lifespan):
        worker = staging.serve(ask, lifespan=entered, **code)
        assert staging.output(staging.start(ask)) == ["staging"] * 4
        worker.stop()
    hub.serve(ask, lifespan=lifespan, **code)
    assert hub.output(hub.start(ask)) == ["dtpg"] * 4
    assert chosen() == "dtpg"


def test_a_client_that_names_no_hub_is_refused_beside_a_worker_of_another(hub, staging, url):
    with dtpg.Client(url) as unnamed, dtpg.Client(url, schema="dtpg") as named:

        def starts(ctx, _):
            try:
                return unnamed.schedule_new_orchestration("next", instance_id="next")
            except dtpg.ConfigurationError as error:
                return str(error)

        for each in (hub, staging):
            each.serve(flow)
            host(each, starts)
        assert 'a worker of this process is in "staging"' in staging.output(staging.start(flow))
        with pytest.raises(dtpg.ConfigurationError, match='schema="staging"'):
            unnamed.schedule_new_orchestration("next", instance_id="next")
        assert named.get_orchestration_state("next") is None
        assert hub.output(hub.start(flow)) == "next"


def test_a_client_that_names_no_hub_is_refused_before_that_worker_runs(url, monkeypatch):
    async def read():
        async with dtpg.AsyncClient(url) as client:
            return await client.schedules()

    worker = dtpg.Worker(url, schema="staging")
    with pytest.raises(dtpg.ConfigurationError, match="names no hub"):
        asyncio.run(read())
    with monkeypatch.context() as patch:
        patch.setenv("DTPG_SCHEMA", "dtpg")
        assert asyncio.run(read()) == []
    del worker
    assert asyncio.run(read()) == []


def test_the_error_for_a_missing_id_names_a_hub_other_than_the_default(hub, staging):
    for each, ending in ((hub, '"x".'), (staging, '"x". The hub is "staging".')):
        client = each.client
        for call in (client.get_orchestration_history, client.pause_schedule):
            with pytest.raises(LookupError) as raised:
                call("x")
            assert str(raised.value).endswith(f"has the id {ending}")


def test_a_hub_notifies_and_locks_only_under_its_own_name(staging, direct_url, monkeypatch):
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "60")
    with connect(direct_url) as listener, TaskHub(direct_url, schema="staging") as woken:
        for channel in ("dtpg_started", "dtpg_ended", "dtpg_maintenance", "dtpg.staging.ended"):
            listener.execute(f'listen "{channel}"')
        worker = dtpg.Worker()
        worker.add_orchestrator(flow)
        woken.host(worker)
        host(woken)
        instance_id = woken.client.schedule_new_orchestration(flow)
        assert woken.client.wait_for_orchestration_completion(instance_id, timeout=20)
        heard = [found.channel for found in listener.notifies(timeout=20, stop_after=1)]
        assert heard == ["dtpg.staging.ended"]
        locks = """select distinct classid = hashtext('dtpg.staging alive')::oid from pg_locks l
            join pg_database d on d.oid = l.database and datname = current_database()
            where locktype = 'advisory'"""
        eventually(lambda: listener.execute(locks).fetchall() == [(True,)])


def test_a_limit_binds_only_its_own_hub(hub, staging):
    release = threading.Event()
    for each in (hub, staging):
        each.client.set_limit("activity", "where", concurrency=1)
        each.serve(flow)
    host(staging, lambda ctx, _: release.wait(20))
    host(hub)
    held = [staging.start(flow) for _ in range(2)]
    eventually(lambda: staging.client.limits()[0].in_use == 1)
    assert hub.output(hub.start(flow)) == "dtpg"
    hub.client.remove_limit("activity", "where")
    assert len(staging.client.limits()) == 1
    release.set()
    assert [staging.output(instance_id) for instance_id in held] == [True, True]


def test_schedules_and_clocks_are_apart(hub, staging):
    for each in (hub, staging):
        each.serve(flow)
        host(each)
        each.client.create_schedule("hourly", flow, interval=timedelta(hours=1))
    staging.advance(timedelta(hours=2))
    runs = staging.client.get_all_orchestration_states()
    assert [staging.output(one.instance_id) for one in runs] == ["staging"] * 2
    assert hub.client.get_all_orchestration_states() == []


def test_a_dead_worker_is_not_kept_alive_by_its_namesake_in_another_hub(
    hub, staging, fleet, direct_url
):
    hub.serve(flow)
    code = "worker.add_activity(lambda ctx, _: 1, name='where')"
    doomed = fleet.start(code, env={"DTPG_SCHEMA": "staging", "DATABASE_URL": direct_url})
    ids = "select worker_id from {}.workers"
    assert hub.rows(ids.format("dtpg")) == hub.rows(ids.format("staging"))
    eventually(lambda: hub.value("select direct from staging._workers"))
    doomed.kill()
    doomed.wait()
    hub.rows("update staging._workers set seen_at = seen_at - interval '10 s'")
    eventually(lambda: hub.rows("select staging.reap()") and not staging.client.workers())
    assert len(hub.client.workers()) == 1


def test_the_renewer_renews_in_its_workers_hub(staging, fleet):
    worker = fleet.start(NATIVE, options="schema='staging'")
    instance_id = serve_flow(staging, "native")
    busy = "select busy_since from staging._workers where pid = %s"
    eventually(lambda: staging.value(busy, worker.pid))
    (fleet.folder / "pipe").write_text("x")
    assert staging.output(instance_id) == 1


def test_a_hub_ends_only_its_own_stale_transactions(hub, staging):
    hub.rows("create table payments (hub text)")
    began, release = threading.Semaphore(0), threading.Event()
    marked = "select pid from {}.marked_transactions()"

    def payer(name):
        def pay(ctx, _):
            ctx.connection.execute("insert into payments values (%s)", [name])
            began.release()
            release.wait(20)
            return "dtpg.now() in 'dtpg_ended'"  # a value is never renamed

        return pay

    for each in (hub, staging):
        each.serve(flow)
        host(each, payer(each.schema), transactional=True)
        each.start(flow, instance_id="same")
        assert began.acquire(timeout=20)
    [ours], [theirs] = (hub.rows(marked.format(name)) for name in ("dtpg", "staging"))
    assert ours != theirs
    hub.client.terminate_orchestration("same")
    hub.rows("select dtpg.end_stale_transactions()")
    eventually(lambda: not hub.rows(marked.format("dtpg")))
    assert hub.rows(marked.format("staging")) == [theirs]
    release.set()
    assert staging.output("same") == "dtpg.now() in 'dtpg_ended'"
    assert hub.rows("table payments") == [("staging",)]


def test_one_transaction_can_write_to_both(hub, staging, url):
    with connect(url) as connection:
        for instance_id, is_undone in (("undone", True), ("kept", False)):
            with connection.transaction(force_rollback=is_undone):
                for each in (hub, staging):
                    each.start(each.schema, instance_id=instance_id, connection=connection)
                    each.client.raise_orchestration_event(instance_id, "e", connection=connection)
    for each in (hub, staging):
        states = each.client.get_all_orchestration_states()
        assert [(state.instance_id, state.name) for state in states] == [("kept", each.schema)]


def test_the_async_client_takes_a_schema(hub, staging, url):
    async def main():
        async with dtpg.AsyncClient(url, schema="staging") as client:
            await client.schedule_new_orchestration(flow, instance_id="i")
            return await client.wait_for_orchestration_completion("i", timeout=20)

    staging.serve(flow)
    host(staging)
    assert (asyncio.run(main()).get_output(), hub.state("i")) == ("staging", None)


def test_a_mock_and_a_replay_work_in_any_hub(url):
    async def call(ctx, _):
        return await ctx.call_activity("dtpg.where")

    worker = dtpg.Worker(schema="elsewhere")
    worker.add_orchestrator(call)
    worker.add_activity(lambda ctx, _: "real", name="dtpg.where")
    with TaskHub(url, schema="staging") as task_hub:
        task_hub.host(worker)
        task_hub.mock("dtpg.where", lambda ctx, _: "mocked")
        assert task_hub.run(call) == "mocked"


def test_access_to_one_hub_gives_none_to_another(direct_url):
    with ordinary_role(direct_url) as (role, role_url), connect(direct_url) as admin:
        admin.execute("select staging.grant_access(%s, 'client')", [role])
        with dtpg.Client(role_url, schema="staging") as client:
            client.schedule_new_orchestration(flow)
        with dtpg.Client(role_url) as client, pytest.raises(dtpg.PermissionDeniedError):
            client.schedule_new_orchestration(flow)


@pytest.fixture
def cli(url, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", url)
    monkeypatch.syspath_prepend(Path.cwd())
    return Commands()


def test_every_command_takes_a_schema(hub, staging, cli, monkeypatch):
    cli("start", "flow", "--id", "i", "--schema", "staging")
    assert (staging.state("i").name, hub.state("i"), cli.json("list")) == ("flow", None, [])
    setting = ("set", "activity", "where", "--concurrency", 1)
    for words in (
        ("--schema=staging", "limits", *setting),
        ("limits", "--schema=staging", *setting),
    ):
        cli(*words)
        assert (len(staging.client.limits()), hub.client.limits()) == (1, [])
        cli("limits", "remove", "activity", "where", "--schema", "staging")
    assert (
        "`--schema staging` too" in cli("doctor", "--schema=staging", "--grace=0s", code=1).stderr
    )
    assert "such as my_hub" in cli.error("list", "--schema", "my-hub", code=2)
    assert "dtpg migrate --schema absent" in cli.error("health", "--schema", "absent")
    monkeypatch.setenv("DTPG_SCHEMA", "staging")
    assert (cli.json("list", "--schema", "dtpg"), len(cli.json("list"))) == ([], 1)


def test_a_command_follows_the_schema_of_its_target(hub, staging, cli):
    code = "worker.add_orchestrator(lambda ctx, _: (yield), name='dtpg.flow')"
    plain, own = cli.target(code), cli.target(code, "schema='staging'")
    staging.start("dtpg.flow")
    for words, demand in (([plain], 0), ([plain, "--schema=staging"], 1), ([own], 1)):
        assert hub.value(cli("keda", *words, "--kind=query").stdout) == demand
    job = cli.json("keda", own, "--kind=scaled-job", "--image=i")
    assert '"--schema", "staging"' in json.dumps(job)
    assert 'schema="staging", and --schema is dtpg' in cli.error("worker", own, "--schema=dtpg")


def test_the_worker_command_gives_its_schema_to_the_clients_of_its_code(staging, fleet):
    Path("app.py").write_text(
        "import dtpg\nworker, client = dtpg.Worker(), dtpg.Client()\n"
        "worker.add_activity(lambda ctx, _: client.schema, name='where')"
    )
    fleet.run("-m", "dtpg", "worker", "app.py", "--schema", "staging")
    staging.serve(flow)
    assert staging.output(staging.start(flow)) == "staging"


def test_the_dashboard_shows_one_hub_and_says_which(hub, staging, url):
    hub.start("in production")
    staging.start("in staging")
    with served(create_app(url, schema="staging")) as address, Visitor(address) as visitor:
        assert all("· staging" in visitor.page(page) for page in PAGES)
        page = visitor.page("/instances")
    assert ("in staging" in page, "in production" in page) == (True, False)


def test_one_gateway_serves_both(hub, staging, url, tmp_path):
    def answering(name):
        def flow(ctx, _):
            return name

        return flow

    with Gateway(url, tmp_path, "--hub=live", "--hub=Test:staging") as gateway:
        for name, each in (("live", hub), ("test", staging)):
            header = [("taskhub", name)]
            gateway.host(gateway.worker(answering(name), metadata=header))
            with TaskHubGrpcClient(host_address=gateway.address, metadata=header) as client:
                client.schedule_new_orchestration("flow", instance_id="same")
                state = client.wait_for_orchestration_completion("same", timeout=20)
            assert state.get_output() == each.output("same") == name


def test_the_demo_runs_in_the_schema_that_it_is_given(empty_url):
    result = run(*DTPG, "demo", "--database-url", empty_url, "--schema", "shown")
    assert result.returncode == 0, result.stdout + result.stderr
    with connect(empty_url) as connection:
        query = "select count(*), to_regnamespace('dtpg') from shown.instances"
        assert connection.execute(query).fetchall() == [(3, None)]
