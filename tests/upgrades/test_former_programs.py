"""The real workers and clients of 0.1, taken from the git history, meet the current schema."""

from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import dtpg
from dtpg.store.connect import connect
from dtpg.store.migrate import migrate, migration_sql
from tests.support.hub import Hub
from tests.support.programs import eventually

WORKER = """
@worker.orchestrator
async def order(ctx, number):
    charged = await ctx.call_activity(charge, input=number)
    return [charged, await ctx.wait_for_external_event("shipped")]

@worker.activity
def charge(ctx, number):
    note("charged", number)
    if number == 0:
        wait_for_file("migrated")
    return number
"""
CLIENT = """
client = dtpg.Client()
for number in range(100_000):
    client.schedule_new_orchestration("order", input=number, instance_id=str(number))
    note("placed", number)
    time.sleep(0.02)
"""
IN_TRANSACTION = """
import psycopg
with psycopg.connect(os.environ["DATABASE_URL"]) as connection:
    dtpg.Client().schedule_new_orchestration("order", instance_id="late", connection=connection)
"""


def wait_until_blocking(connection):
    blocked = """select from pg_locks
        where not granted and pg_backend_pid() = any (pg_blocking_pids(pid))"""
    eventually(lambda: connection.execute(blocked).rowcount)


def test_they_stop_with_the_fix_and_lose_nothing(former, first_fleet):
    fleet = first_fleet

    def noted(word):
        return {int(line.split()[1]) for line in fleet.ledger() if line.startswith(word)}

    programs = [
        fleet.start(WORKER, env=former),
        fleet.start(CLIENT, run="", env=former, wait=False),
    ]
    eventually(lambda: len(noted("charged")) > 10)
    with connect(fleet.url) as connection:
        lease = connection.execute("select worker_id, epoch from dtpg.leases").fetchone()
        migrate(fleet.url)
        # At once, and not only when its heartbeat finds the new schema.
        with pytest.raises(psycopg.Error, match="lease of worker 1 has ended"):
            connection.execute("call dtpg.exchange(%s, %s, '{}', null)", lease)
    fleet.touch("migrated")
    programs.append(fleet.start(IN_TRANSACTION, run="", env=former, wait=False))
    for program in programs:
        assert program.wait(30) != 0
        assert "upgrade the dtpg package" in program.log()
    assert "SchemaMismatchError" in programs[1].log()

    placed = sorted(noted("placed"))
    with Hub(fleet.url) as hub:
        assert hub.count("instances") == len(placed)
        # The former worker could not sign off, so its lease has to run out.
        hub.rows("update dtpg._workers set seen_at = seen_at - interval '1 hour'")
        hub.rows("select dtpg.reap()")
    fleet.start(WORKER)
    with dtpg.Client(fleet.url) as client:
        for number in placed:
            client.raise_orchestration_event(str(number), "shipped", data=-number)
        states = client.wait_for_many(map(str, placed))
    assert [state.get_output() for state in states] == [[number, -number] for number in placed]


def test_a_start_that_waited_for_the_migration_is_refused_with_the_fix(former, first_fleet):
    client = first_fleet.start(CLIENT, run="", env=former, wait=False)
    eventually(lambda: len(first_fleet.ledger()) > 10)
    with connect(first_fleet.url) as connection, connection.transaction():
        connection.execute(migration_sql())
        wait_until_blocking(connection)
    assert client.wait(30) != 0
    assert "upgrade the dtpg package" in client.log()
    with Hub(first_fleet.url) as hub:
        assert hub.count("instances") == len(first_fleet.ledger())


@pytest.mark.parametrize(
    "call", ["start_orchestration('order')", "raise_event('early', 'shipped')"]
)
def test_an_applications_sql_that_waited_for_the_migration_may_try_again(call, empty_url):
    migrate(empty_url, until="0001")
    with ThreadPoolExecutor() as pool, connect(empty_url) as application:
        application.execute("select dtpg.start_orchestration('order', instance_id => 'early')")
        application.execute(f"select dtpg.{call}")
        with connect(empty_url) as connection, connection.transaction():
            connection.execute(migration_sql())
            first_try = pool.submit(application.execute, f"select dtpg.{call}")
            wait_until_blocking(connection)
        with pytest.raises(psycopg.errors.SerializationFailure, match="Try it again"):
            first_try.result()
        application.execute(f"select dtpg.{call}")
