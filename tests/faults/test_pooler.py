"""PgBouncer in transaction mode. `--pooler` runs the other tests through it too."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import dtpg
from dtpg.store.connect import connect
from dtpg.store.migrate import migrate
from tests.support.programs import eventually
from tests.upgrades.next_release import next_release


def double(ctx, number):
    return 2 * number


async def order(ctx, number):
    return await ctx.call_activity(double, input=number)


@pytest.fixture
def through_pooler(direct_url, pooled, monkeypatch):
    monkeypatch.setenv("DATABASE_URL", pooled(direct_url))


def serving(add, function):
    worker = dtpg.Worker()
    add(worker, function)
    worker.start()
    return worker


def advice(caplog):
    return [record for record in caplog.records if "DTPG_LISTEN_URL" in record.getMessage()]


def test_behind_a_pooler_workers_poll_and_each_warns_once(through_pooler, caplog):
    with (
        serving(dtpg.Worker.add_orchestrator, order),
        serving(dtpg.Worker.add_activity, double),
        dtpg.Client() as client,
    ):
        # Enough calls for a driver to begin preparing its statements.
        ids = [client.schedule_new_orchestration(order, input=number) for number in range(20)]
        outputs = [client.wait_for_orchestration_completion(id_).get_output() for id_ in ids]
    assert outputs == list(range(0, 40, 2))
    assert caplog.records == advice(caplog)
    assert [record.levelname for record in caplog.records] == ["WARNING", "WARNING"]


def test_a_listen_url_restores_wake_ups(through_pooler, direct_url, monkeypatch, caplog):
    monkeypatch.setenv("DTPG_LISTEN_URL", direct_url)
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "600")
    with (
        serving(dtpg.Worker.add_orchestrator, order),
        serving(dtpg.Worker.add_activity, double),
        dtpg.Client() as client,
        connect(direct_url) as database,
    ):
        for number in range(3):
            instance_id = client.schedule_new_orchestration(order, input=number)
            # A wait that nothing woke would outlast the test's own time limit.
            state = client.wait_for_orchestration_completion(instance_id, timeout=500)
            assert state.get_output() == 2 * number
        direct = "select count(*) from dtpg._workers where direct"
        eventually(lambda: database.execute(direct).fetchone() == (2,))
    assert advice(caplog) == []


def test_racing_migrations_pass_through_a_pooler_and_leave_no_lock(empty_url, pooled, tmp_path):
    url, folder = pooled(empty_url), next_release(tmp_path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(migrate, [url] * 4))
    migrate(url, folder=folder)
    with connect(empty_url) as database:
        assert database.execute("table dtpg.migration_version").fetchall() == [("next",)]
        locks = """select count(*) from pg_locks join pg_database on database = oid
            where datname = current_database() and locktype = 'advisory'"""
        assert database.execute(locks).fetchone() == (0,)
