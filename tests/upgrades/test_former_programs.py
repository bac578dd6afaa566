"""The real workers and clients of 0.1, taken from the git history, meet the current schema."""

import shutil

import psycopg
import pytest

import dtpg
from dtpg.store.connect import connect
from dtpg.store.migrate import migrate
from tests.support import ROOT, unavailable
from tests.support.fleet import Fleet
from tests.support.hub import Hub
from tests.support.programs import eventually, run

RELEASE = "b672d70"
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


@pytest.fixture
def former(tmp_path):
    """The environment in which a process imports 0.1."""
    archive = tmp_path / "former.zip"
    if run("git", "-C", ROOT, "archive", "--output", archive, RELEASE, "dtpg").returncode:
        if run("git", "-C", ROOT, "rev-parse", "--is-shallow-repository").stdout.strip() == "true":
            pytest.skip("a shallow clone lacks the history of 0.1")
        unavailable(f"this checkout lacks commit {RELEASE}, the release of 0.1")
    shutil.unpack_archive(archive, tmp_path / "former")
    return {"PYTHONPATH": str(tmp_path / "former")}


@pytest.fixture
def fleet(empty_url, tmp_path):
    migrate(empty_url, until="0001")
    made = Fleet(empty_url, tmp_path)
    yield made
    made.close()


def test_they_stop_with_the_fix_and_lose_nothing(former, fleet):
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
