import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import dtpg
from dtpg.store.connect import connect
from dtpg.store.errors import SCHEMA_VERSION
from dtpg.store.migrate import migrate, migration_sql
from dtpg.store.sandbox import changed_url
from tests.support.fleet import Fleet
from tests.support.hub import Hub
from tests.support.postgres import ordinary_role, public_rights
from tests.support.programs import eventually, run
from tests.upgrades.next_release import next_release

TALLY = dtpg.EntityInstanceId("tally", "all")
WORKER = """
@worker.orchestrator
async def order(ctx, number):
    charged = await ctx.call_activity(charge, input=number)
    return [charged, await ctx.wait_for_external_event("shipped")]

@worker.activity
def charge(ctx, number):
    note(number)
    return number

@worker.entity
def tally(ctx, amount):
    ctx.set_state(ctx.get_state(int, 0) + amount)
"""


@pytest.fixture
def hub(empty_url):
    """Made by the migrations, unlike the usual one."""
    migrate(empty_url)
    with Hub(empty_url) as fresh:
        yield fresh


@pytest.fixture
def fleet(hub, tmp_path):
    made = Fleet(hub.url, tmp_path)
    yield made
    made.close()


def greet(ctx, name):
    return f"hello {name}"


def by_function(url, folder):
    migrate(url, folder=folder)


def by_printed_sql(url, folder):
    with connect(url) as connection:
        connection.execute(migration_sql(folder=folder))


def by_alembic(url, folder):
    (folder / "alembic.ini").write_text("[alembic]\nscript_location = %(here)s\n")
    command = (sys.executable, "-m", "alembic", "upgrade", "head")
    result = run(*command, cwd=folder, env={"DATABASE_URL": url})
    assert result.returncode == 0, result.stderr


def revision(hub):
    return hub.value("select version_num from dtpg.migration_version")


@contextmanager
def orders_arriving(client):
    """Give the numbers of the orders that were accepted, a list that grows until the end."""
    accepted, numbers, is_over = [], itertools.count(), threading.Event()

    def place_orders():
        while not is_over.is_set():
            number = next(numbers)
            client.schedule_new_orchestration("order", input=number, instance_id=str(number))
            client.signal_entity(TALLY, "add", 1)
            client.get_orchestration_state(str(number))
            client.raise_orchestration_event(str(number), "shipped", data=-number)
            accepted.append(number)

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(place_orders) for _ in range(4)]
        try:
            yield accepted
        finally:
            is_over.set()
            for caller in callers:
                caller.result()


def test_old_workers_and_clients_run_through_an_upgrade_and_lose_nothing(hub, fleet, tmp_path):
    folder = next_release(tmp_path)
    workers = [fleet.start(WORKER) for _ in range(2)]
    with orders_arriving(hub.client) as accepted:
        eventually(lambda: len(fleet.ledger()) > 50)
        migrate(hub.url, folder=folder)
        before = len(accepted)
        eventually(lambda: len(accepted) > before + 50)

    accepted.sort()
    states = hub.client.wait_for_many(map(str, accepted))
    assert [state.get_output() for state in states] == [[number, -number] for number in accepted]
    assert sorted(map(int, fleet.ledger())) == accepted
    eventually(lambda: hub.route("entity", "tally").pending == 0 == hub.count("work_items"))
    assert hub.client.get_entity(TALLY).get_state(int) == len(accepted)
    assert hub.value("select last_value from dtpg.new_exchanges") > 1
    for worker in workers:
        assert worker.poll() is None
        assert "ERROR" not in worker.log()
    deadlocks = "select deadlocks from pg_stat_database where datname = current_database()"
    assert hub.value(deadlocks) == 0


@pytest.mark.parametrize("way", [by_function, by_printed_sql, by_alembic])
def test_a_migration_that_waits_for_an_open_transaction_holds_nobody_up(way, hub, tmp_path):
    folder = next_release(tmp_path)
    sleeping = """select count(*) from pg_stat_activity
        where datname = current_database() and wait_event = 'PgSleep'"""
    hub.serve(greet)
    with ThreadPoolExecutor() as pool, connect(hub.url) as application:
        with application.transaction():
            early = hub.start(greet, "early", connection=application)
            migration = pool.submit(way, hub.url, folder)
            eventually(lambda: hub.value(sleeping))
            assert hub.output(hub.start(greet, "meanwhile")) == "hello meanwhile"
            assert not migration.done()
        migration.result()
    assert revision(hub) == "next"
    assert hub.output(early) == "hello early"


def test_a_migration_lets_go_for_a_transaction_that_began_while_it_waited(hub, tmp_path):
    folder = next_release(tmp_path)
    waits = """select count(*) from pg_stat_activity
        where datname = current_database() and wait_event = %s"""
    with ThreadPoolExecutor() as pool, connect(hub.url) as older, connect(hub.url) as newer:
        turns = itertools.cycle([(older, newer, "work_items"), (newer, older, "timers")])

        def hand_over():
            """The migration asks only briefly, so it may take several tries to catch it asking."""
            ending, beginning, table = next(turns)
            beginning.execute(f"begin; select from dtpg.{table}")
            ending.execute("commit")
            is_asking = any(hub.value(waits, "relation") for _ in range(200))
            return is_asking and beginning

        older.execute("begin; select from dtpg.timers")
        migration = pool.submit(migrate, hub.url, folder=folder)
        eventually(lambda: hub.value(waits, "PgSleep"))
        holder = eventually(hand_over)
        # The migration holds one of these and wants another: one of the two must give way.
        holder.execute("select from dtpg._instances, dtpg.timers, dtpg.work_items")
        assert not migration.done()
        holder.execute("commit")
        migration.result()
    assert revision(hub) == "next"


def test_a_migration_that_never_gets_its_locks_names_their_holder(hub, tmp_path):
    impatient = changed_url(hub.url, options="-c dtpg.migration_wait=100ms")
    before = revision(hub)
    with connect(hub.url) as report, report.transaction():
        report.execute("select from dtpg.instances")
        with pytest.raises(
            dtpg.DatabaseUnavailableError, match=f"process {report.info.backend_pid}"
        ):
            migrate(impatient, folder=next_release(tmp_path))
    assert revision(hub) == before


def test_a_revision_keeps_grants_and_settings(hub, tmp_path):
    settings = """select proname, proconfig from pg_proc
        where pronamespace = 'dtpg'::regnamespace and proconfig is not null order by 1"""
    before = hub.rows(settings)
    with ordinary_role(hub.url) as (role, role_url), connect(role_url) as monitor:
        hub.rows("select dtpg.grant_access(%s, 'monitor')", role)
        migrate(hub.url, folder=next_release(tmp_path))
        assert monitor.execute("select dtpg.demand('activity', 'charge')").fetchone() == (0,)
    assert hub.rows(settings) == before
    assert public_rights(hub.url) == []


def test_a_worker_that_the_new_schema_drops_ends_with_the_fix(hub, fleet, tmp_path):
    running = fleet.start(WORKER)
    migrate(hub.url, folder=next_release(tmp_path, oldest_supported=SCHEMA_VERSION + 1))
    starting = fleet.start(WORKER, wait=False)
    for worker in (starting, running):
        assert worker.wait(15) != 0
        assert "upgrade the dtpg package" in worker.log()
    assert "is serving" not in starting.log()


def test_a_client_that_the_new_schema_drops_refuses_with_the_fix(hub, tmp_path):
    migrate(hub.url, folder=next_release(tmp_path, oldest_supported=SCHEMA_VERSION + 1))
    with dtpg.Client(hub.url) as client, pytest.raises(dtpg.SchemaMismatchError, match="upgrade"):
        client.schedule_new_orchestration("order")


def test_a_worker_that_is_ahead_of_the_schema_refuses_with_the_fix(hub, monkeypatch):
    monkeypatch.setattr("dtpg.store.errors.SCHEMA_VERSION", SCHEMA_VERSION + 1)
    with pytest.raises(dtpg.SchemaMismatchError, match="run `dtpg migrate`"):
        hub.serve(greet)
