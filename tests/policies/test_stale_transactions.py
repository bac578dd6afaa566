"""The transaction of an attempt that is over is ended, and no other is."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import psycopg
import pytest

import dtpg
from dtpg.store.attempts import end_stale_transactions
from dtpg.store.connect import connect
from dtpg.store.session import Session
from dtpg.store.transactions import Transactions
from tests.support.fleet import expire
from tests.support.postgres import apply_source, ordinary_role
from tests.support.programs import eventually

RETRY = dtpg.RetryPolicy(first_retry_interval=timedelta(milliseconds=1), max_number_of_attempts=2)
DEBIT = "update account set n = n + 1"


@pytest.fixture
def _account(hub):
    hub.rows("create table account as select 0 as n")


async def retried(ctx, name):
    return await ctx.call_activity(name, retry_policy=RETRY, timeout=timedelta(minutes=1))


def marked(hub):
    return [pid for (pid,) in hub.rows("select pid from dtpg.marked_transactions()")]


@pytest.mark.usefixtures("_account")
def test_hung_attempts_give_up_their_locks_and_their_connections(hub, monkeypatch):
    monkeypatch.setenv("DTPG_TRANSACTION_POOL_SIZE", "4")
    may_end, began = threading.Event(), []

    def hangs(ctx, _):
        ctx.connection.execute(DEBIT)
        if ctx.attempt == 1:
            began.append(ctx)
            may_end.wait()

    def waits_for_the_row(ctx, _):
        began.append(ctx)
        ctx.connection.execute(DEBIT)

    def sleeps_in_a_statement(ctx, _):
        began.append(ctx)
        ctx.connection.execute("select pg_sleep(%s)", [600 * (ctx.attempt == 1)])

    async def awaits(ctx, _):
        began.append(ctx)
        if ctx.attempt == 1:
            await asyncio.gather(ctx.connection.execute("select pg_sleep(600)"))

    worker = dtpg.Worker()
    worker.add_orchestrator(retried)
    activities = [hangs, waits_for_the_row, sleeps_in_a_statement, awaits]
    for activity in activities:
        worker.add_activity(activity, transactional=True)
    worker.add_activity(lambda ctx, _: together.wait(20), name="meets", transactional=True)
    together = threading.Barrier(4)
    hub.host(worker)
    ids = []
    for activity in activities:
        ids.append(hub.start(retried, activity.__name__))
        eventually(lambda: len(began) == len(ids))
    stale = marked(hub)
    assert len(stale) == 4
    hub._clock.advance(timedelta(seconds=61))

    assert list(map(hub.output, ids)) == [None] * 4
    assert hub.value("table account") == 2
    eventually(lambda: not marked(hub))
    # They meet only if all four connections are to be had, while the first thread still hangs.
    assert sorted(map(hub.output, hub.client.schedule_many(retried, ["meets"] * 4))) == [0, 1, 2, 3]
    may_end.set()


@pytest.mark.usefixtures("_account")
def test_a_cancelled_attempt_that_returns_still_commits(hub):
    async def cancelling(ctx, _):
        task = ctx.call_activity("debit")
        await ctx.wait_for_external_event("stop")
        task.cancel()
        return await task

    def debit(ctx, _):
        ctx.connection.execute(DEBIT)
        hub.client.raise_orchestration_event(ctx.orchestration_id, "stop")
        eventually(lambda: ctx.cancelled)
        seen = "select seen_at from dtpg._workers"
        before = hub.value(seen)
        eventually(lambda: hub.value(seen) > before)
        return ctx.connection.execute(DEBIT).rowcount

    worker = dtpg.Worker()
    worker.add_orchestrator(cancelling)
    worker.add_activity(debit, transactional=True)
    hub.host(worker)
    assert (hub.output(hub.start(cancelling)), hub.value("table account")) == (1, 2)


@pytest.mark.usefixtures("_account")
@pytest.mark.parametrize("ending", ["a rerun", "no rerun"])
def test_another_worker_ends_a_frozen_workers_transaction(hub, fleet, monkeypatch, ending):
    monkeypatch.setattr(
        "dtpg.worker.activities.transactional._CHECK_SECONDS", 600 if ending == "a rerun" else 0
    )
    process = fleet.start(f"""
        @worker.activity(transactional=True)
        def debit(ctx, _):
            ctx.connection.execute("{DEBIT}")
            note("locked")
            time.sleep(600)
    """)
    hub.serve(retried)
    instance_id = hub.start(retried, "debit")
    eventually(fleet.ledger)
    process.send_signal(signal.SIGSTOP)
    if ending == "a rerun":
        worker = dtpg.Worker()
        worker.add_activity(
            lambda ctx, _: ctx.connection.execute(DEBIT).rowcount, name="debit", transactional=True
        )
        hub.host(worker)
        expire(hub, process)
        assert hub.output(instance_id) == 1
    else:
        hub.client.terminate_orchestration(instance_id)
        hub.rows(f"set local lock_timeout = '20s'; {DEBIT}")
    assert hub.value("table account") == 1


def test_only_the_stale_transaction_is_ended(hub, direct, direct_url, empty_url):
    direct.schedule("pay", 2)
    worker = direct.worker(activity=["pay"])
    claims = worker.ask("activity", "pay", 2)
    apply_source(empty_url)
    here, elsewhere = Transactions(hub.url, "dtpg", 20), Transactions(empty_url, "dtpg", 20)
    stale, live = (here.begin(worker.lease.worker_id, claim) for claim in claims)
    of_another_hub = elsewhere.begin(worker.lease.worker_id, claims[0])
    finished = here.begin(worker.lease.worker_id, claims[0])
    here.end(finished, is_committed=False)
    worker.exchange(releases=[claims[0]])
    with connect(direct_url) as bystander, bystander.transaction():
        bystander.execute("select pg_advisory_xact_lock(1, 2), pg_advisory_xact_lock(3)")
        [(pid,)] = stale.execute("select pg_backend_pid()")
        assert pid in marked(hub)
        assert hub.rows("select dtpg.lock_stale_transactions()") == [(pid,)]
        assert end_stale_transactions(worker.session) == set()
        eventually(lambda: pid not in marked(hub))
        for connection in (live, of_another_hub, bystander):
            assert connection.execute("select 1").fetchone() == (1,)
    with pytest.raises(psycopg.OperationalError):
        stale.execute("select 1")
    for pool, connection in ((here, stale), (here, live), (elsewhere, of_another_hub)):
        pool.end(connection, is_committed=False)
        pool.close_idle(all_of_them=True)


def test_a_backend_that_is_about_to_be_ended_goes_on_to_no_other_work(hub, direct):
    direct.schedule("pay")
    worker = direct.worker(activity=["pay"])
    [claim] = worker.ask("activity", "pay")
    transactions = Transactions(hub.url, "dtpg", 20)
    stale = transactions.begin(worker.lease.worker_id, claim)
    worker.exchange(releases=[claim])
    with ThreadPoolExecutor() as pool, hub.db.transaction():
        pid = hub.value("select dtpg.lock_stale_transactions()")
        ending = pool.submit(transactions.end, stale, is_committed=False)
        eventually(lambda: hub.value("select pg_blocking_pids(%s)", pid))
        assert not ending.done()
    transactions.close_idle(all_of_them=True)


def test_it_takes_the_right_of_either_the_worker_or_the_owner(empty_url):
    with (
        ordinary_role(empty_url) as (owner, owner_url),
        ordinary_role(empty_url) as (role, role_url),
        ordinary_role(empty_url) as (other, other_url),
        connect(empty_url) as admin,
    ):
        admin.execute(f"create schema dtpg authorization {owner}")
        apply_source(owner_url)
        for name in (role, other):
            admin.execute("select dtpg.grant_access(%s, 'worker')", [name])

        def unended():
            return admin.execute("select dtpg.unended_transactions()").fetchone()[0]

        def is_ended_by(url):
            with closing(connect(role_url)) as stale, Session(url, "dtpg", "test", 20) as session:
                stale.execute("begin; select dtpg.mark_transaction(1, 2, 3, 4, 5)")
                assert unended() == [{"pid": stale.info.backend_pid, "role": role}]
                if refused := end_stale_transactions(session):
                    assert refused == {stale.info.backend_pid}
                    stale.execute("rollback")
                eventually(lambda: not unended())
                return not refused

        assert is_ended_by(role_url)
        assert not is_ended_by(other_url)
        admin.execute(f"grant pg_signal_backend to {owner}")
        assert is_ended_by(other_url)
