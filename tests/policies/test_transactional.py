import asyncio
import contextlib
import signal
import threading
from datetime import timedelta

import psycopg
import pytest
from psycopg import ClientCursor, sql
from psycopg.rows import dict_row

import dtpg
from tests.support.fleet import expire
from tests.support.postgres import ordinary_role
from tests.support.programs import eventually

RETRY = dtpg.RetryPolicy(first_retry_interval=timedelta(milliseconds=1), max_number_of_attempts=3)
WRITE = "insert into ledger values (1)"
ANEW = f"rollback; begin read write; {WRITE}; commit"
CONNECTIONS = """from pg_stat_activity
                 where application_name = 'dtpg transaction' and datname = current_database()"""


@pytest.fixture(autouse=True)
def _ledger(hub):
    hub.rows("create table ledger (n integer)")


def ledger(hub):
    return [n for (n,) in hub.rows("select n from ledger order by n")]


async def once(ctx, value):
    return await ctx.call_activity("pay", input=value)


async def retried(ctx, timeout):
    timeout = timeout and timedelta(seconds=timeout)
    return await ctx.call_activity("pay", retry_policy=RETRY, timeout=timeout)


def serve(hub, pay, url=None):
    worker = dtpg.Worker(url or hub.url)
    worker.add_orchestrator(once)
    worker.add_orchestrator(retried)
    worker.add_activity(pay, name="pay", transactional=True)
    worker.start()
    hub._cleanup.callback(worker._stop, 0.5)


@pytest.fixture(params=["def", "async def"])
def paying(request):
    """Makes an activity that writes its run's number, calls `then(ctx, number)`, and returns it."""

    def make(then=lambda ctx, number: None):
        runs = []

        def pay(ctx, _):
            runs.append(ctx.attempt)
            ctx.connection.execute("insert into ledger values (%s)", [number := len(runs)])
            then(ctx, number)
            return number

        async def pay_async(ctx, _):
            runs.append(ctx.attempt)
            await ctx.connection.execute("insert into ledger values (%s)", [number := len(runs)])
            await asyncio.to_thread(then, ctx, number)
            return number

        return (pay if request.param == "def" else pay_async), runs

    return make


def failure_of(hub, instance_id):
    return hub.wait(instance_id).failure_details.inner_failure


def test_only_the_attempt_that_succeeds_leaves_its_writes(hub, paying):
    def fail_twice(ctx, number):
        if number < 3:
            raise ConnectionError

    serve(hub, paying(fail_twice)[0])
    assert [hub.output(hub.start(retried))] == ledger(hub) == [3]


def test_an_attempt_that_timed_out_commits_nothing(hub, paying):
    may_end = threading.Event()
    pay, runs = paying(lambda ctx, number: number == 1 and may_end.wait(20))
    serve(hub, pay)
    instance_id = hub.start(retried, 60)
    eventually(lambda: runs)
    hub._clock.advance(timedelta(seconds=61))
    assert hub.output(instance_id) == 2
    may_end.set()
    eventually(lambda: not hub.rows(f"select pid {CONNECTIONS} and state <> 'idle'"))
    assert ledger(hub) == [2]


def test_a_terminated_instances_activity_commits_nothing(hub, paying):
    pay, runs = paying(lambda ctx, _: hub.client.terminate_orchestration(ctx.orchestration_id))
    serve(hub, pay)
    hub.wait(hub.start(once))
    eventually(lambda: not hub.rows(f"select pid {CONNECTIONS} and state <> 'idle'"))
    assert (runs, ledger(hub)) == ([1], [])


@pytest.mark.parametrize(("fault", "run"), [("lose_reply", 1), ("lose_request", 2)])
def test_a_lost_commit_writes_once_and_spends_no_attempt(hub, proxy, paying, fault, run):
    pay, runs = paying()
    serve(hub, pay, proxy.url)
    sprung = getattr(proxy, fault)("complete_in_transaction")
    assert [hub.output(hub.start(once))] == ledger(hub) == [run]
    assert sprung.wait(10)
    assert runs == [1] * run


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_that_is_killed_or_loses_its_lease_commits_nothing(hub, fleet, number):
    process = fleet.start("""
        @worker.activity(transactional=True)
        def pay(ctx, _):
            ctx.connection.execute("insert into ledger values (-1)")
            note("written")
            wait_for_file("go")
    """)
    hub.serve(once)
    instance_id = hub.start(once)
    eventually(fleet.ledger)
    process.send_signal(number)
    expire(hub, process)
    serve(hub, lambda ctx, _: ctx.connection.execute(WRITE).rowcount)
    assert hub.output(instance_id) == 1
    fleet.touch("go")
    process.send_signal(signal.SIGCONT)
    eventually(lambda: not hub.rows(f"select pid {CONNECTIONS} and state <> 'idle'"))
    assert ledger(hub) == [1]


def swallowing(statement):
    def misuse(connection):
        with contextlib.suppress(Exception):
            connection.execute(statement)

    return misuse


MISUSES = {
    "commit()": lambda connection: connection.commit(),
    "rollback()": lambda connection: connection.rollback(),
    "close()": lambda connection: connection.close(),
    "with": lambda connection: connection.__enter__(),
    "commit": lambda connection: connection.execute("commit"),
    "commit and chain": lambda connection: connection.execute("commit and chain"),
    "rollback": lambda connection: connection.execute("rollback"),
    "rollback, then a write": lambda c: (c.execute("rollback"), c.execute(WRITE)),
    "rollback and a write": lambda connection: connection.execute(f"rollback; {WRITE}"),
    "rollback and chain": lambda c: (c.execute("rollback and chain"), c.execute(WRITE)),
    "commit and a write": lambda connection: connection.execute(f"commit; {WRITE}"),
    "end and a write": lambda connection: connection.execute(f"close all; end; {WRITE}"),
    "abort and a write": lambda connection: connection.execute(f"/**/ABORT; {WRITE}".encode()),
    "a transaction of its own": lambda c: c.execute(ANEW),
    "composed": lambda c: c.cursor().execute(sql.SQL("{}").format(sql.SQL(ANEW))),
    "in a copy": lambda c: c.cursor().copy(f"{ANEW}; copy ledger to stdout").__enter__(),
    "by another factory": lambda c: (setattr(c, "cursor_factory", ClientCursor), c.execute(ANEW)),
    "commit on a cursor made by hand": lambda c: ClientCursor(c).execute(f"commit; {WRITE}"),
    "rollback on a cursor made by hand": lambda c: ClientCursor(c).execute("rollback"),
    "a swallowed rollback": swallowing("rollback"),
    "a swallowed commit": swallowing("commit"),
    "a swallowed error": swallowing("select 1 / 0"),
}


def test_code_that_ends_its_own_transaction_gets_a_clear_error_and_writes_nothing(hub):
    def pay(ctx, misuse):
        ctx.connection.execute(WRITE)
        MISUSES[misuse](ctx.connection)

    serve(hub, pay)
    for misuse in MISUSES:
        assert failure_of(hub, hub.start(once, misuse)).is_caused_by(dtpg.TransactionError), misuse
        assert ledger(hub) == [], misuse


def test_async_code_that_ends_its_own_transaction_gets_the_same_error(hub):
    async def pay(ctx, misuse):
        await ctx.connection.execute(WRITE)
        if misuse == "with":
            await ctx.connection.__aenter__()
        await MISUSES[misuse](ctx.connection)

    serve(hub, pay)
    for misuse in ("commit()", "rollback()", "close()", "with", "commit", "rollback", "composed"):
        assert failure_of(hub, hub.start(once, misuse)).is_caused_by(dtpg.TransactionError), misuse
    assert ledger(hub) == []


def test_behind_a_pooler_a_misuse_leaves_no_write_and_nothing_on_any_session(
    hub, direct_url, pooled
):
    def pay(ctx, misuse):
        ctx.connection.execute("select pg_advisory_lock(1); prepare mine as select")
        MISUSES[misuse](ctx.connection)

    serve(hub, pay, url := pooled(direct_url))
    misuses = ["rollback", "rollback and a write", "a transaction of its own", "end and a write"]
    for instance_id in hub.client.schedule_many(once, misuses):
        assert failure_of(hub, instance_id).is_caused_by(dtpg.TransactionError)
    assert ledger(hub) == []
    with psycopg.connect(url, autocommit=True, prepare_threshold=None) as other:
        left = """select current_setting('transaction_read_only'), pg_try_advisory_xact_lock(1),
                         exists (select from pg_prepared_statements)"""
        # The pooler takes its sessions in turn.
        assert {other.execute(left).fetchone() for _ in range(20)} == {("off", True, False)}


def test_progress_does_not_fail_the_commit_above_read_committed(hub, direct_url):
    def pay(ctx, _):
        ctx.connection.execute(WRITE)
        ctx.heartbeat(ctx.attempt)
        if ctx.attempt == 1:
            raise ConnectionError
        beats = set()
        eventually(
            lambda: beats.add(hub.value("select seen_at from dtpg._workers")) or len(beats) > 2
        )
        return [ctx.attempt, ctx.last_heartbeat]

    database = hub.value("select current_database()")
    hub.rows(f"alter database {database} set default_transaction_isolation = 'repeatable read'")
    serve(hub, pay, direct_url)
    assert (hub.output(hub.start(retried)), ledger(hub)) == ([2, 1], [1])


def test_a_savepoint_undoes_a_part_and_any_text_is_a_result(hub):
    text = "100% 'a' \\ %s $1 \0 é"

    def pay(ctx, _):
        with contextlib.suppress(psycopg.Error), ctx.connection.transaction():
            ctx.connection.execute("insert into ledger values (2); select 1 / 0")
        ctx.connection.execute(WRITE)
        return text

    serve(hub, pay)
    assert (hub.output(hub.start(once)), ledger(hub)) == (text, [1])


def test_a_deferred_constraint_fails_the_attempt(hub):
    hub.rows("alter table ledger add unique (n) deferrable initially deferred")
    serve(hub, lambda ctx, _: ctx.connection.execute(f"{WRITE}, (1)").rowcount)
    assert failure_of(hub, hub.start(once)).error_type.endswith("UniqueViolation")
    assert ledger(hub) == []


def test_an_applications_trigger_fails_the_attempt_whatever_it_is_called(hub):
    hub.rows(
        "create function submit() returns trigger language plpgsql as "
        "$$ begin perform 1 / 0; end $$; create constraint trigger checked after insert on ledger "
        "initially deferred for each row execute function submit()"
    )
    serve(hub, lambda ctx, _: ctx.connection.execute(WRITE).rowcount)
    assert failure_of(hub, hub.start(once)).error_type.endswith("DivisionByZero")


def test_the_pool_is_bounded_and_a_slow_activity_blocks_nobody(hub, monkeypatch, paying):
    monkeypatch.setenv("DTPG_TRANSACTION_POOL_SIZE", "2")
    may_end = threading.Event()
    pay, runs = paying(lambda ctx, number: may_end.wait(20))

    async def other(ctx, _):
        return await ctx.call_activity("plain")

    worker = dtpg.Worker()
    worker.add_orchestrator(once)
    worker.add_orchestrator(other)
    worker.add_activity(pay, name="pay", transactional=True)
    worker.add_activity(lambda ctx, _: "done", name="plain")
    hub.host(worker)
    ids = hub.client.schedule_many(once, [None] * 20)
    eventually(lambda: len(runs) == 2)
    assert hub.output(hub.start(other)) == "done"
    assert (len(runs), hub.route("activity", "pay").running) == (2, 2)
    may_end.set()
    assert sorted(map(hub.output, ids)) == ledger(hub)
    assert len(ledger(hub)) == 20
    assert hub.value(f"select count(*) {CONNECTIONS}") <= 2


def test_an_outage_spends_no_attempt(hub, direct_url, paying, caplog):
    def cut_the_first(ctx, number):
        if number == 1:
            hub.rows(f"alter role {role} connection limit 0")
            hub.rows("select pg_terminate_backend(%s, 5000)", ctx.connection.info.backend_pid)

    pay, runs = paying(cut_the_first)
    with ordinary_role(direct_url) as (role, url):
        hub.rows(f"grant insert on ledger to {role}; select dtpg.grant_access('{role}', 'worker')")
        with dtpg.Worker(url) as worker:
            worker.add_orchestrator(once)
            worker.add_activity(pay, name="pay", transactional=True)
            worker.start()
            instance_id = hub.start(once)
            eventually(lambda: "waits for a connection" in caplog.text)
            hub.rows(f"alter role {role} connection limit -1")
            assert [hub.output(instance_id)] == ledger(hub) == [2]
    assert runs == [1, 1]


def test_an_activity_that_always_loses_its_connection_fails_in_the_end(hub, direct_url, paying):
    def cut(ctx, _):
        hub.rows("select pg_terminate_backend(%s)", ctx.connection.info.backend_pid)
        eventually(lambda: not hub.rows(f"select pid {CONNECTIONS}"))

    pay, runs = paying(cut)
    serve(hub, pay, direct_url)
    assert failure_of(hub, hub.start(once)).is_caused_by(dtpg.DatabaseUnavailableError)
    assert (len(runs), ledger(hub)) == (6, [])


@pytest.mark.parametrize("ending", ["returns", "raises"])
def test_nothing_of_one_activitys_session_reaches_the_next(hub, direct_url, monkeypatch, ending):
    monkeypatch.setenv("DTPG_TRANSACTION_POOL_SIZE", "1")  # so that both get the same session
    kept = []

    def pay(ctx, role):
        connection = ctx.connection
        seen = connection.execute(
            """select pg_backend_pid(), current_user,
                      coalesce(current_setting('app.tenant', true), ''),
                      current_setting('search_path'), to_regclass('scratch'),
                      (select count(*) from pg_locks
                       where locktype = 'advisory' and pid = pg_backend_pid()),
                      (select count(*) from pg_prepared_statements),
                      (select count(*) from pg_cursors)"""
        ).fetchone()
        if role is None:
            for stale in kept[1:]:
                with pytest.raises(psycopg.OperationalError):
                    stale.execute(WRITE)
            return [seen, kept[0]]
        kept.extend([seen, connection, connection.cursor()])
        connection.row_factory = dict_row
        connection.execute(
            f"""set app.tenant = 'a'; create temp table scratch (); select pg_advisory_lock(1);
                prepare mine as select; declare held cursor with hold for select;
                set search_path = ''; set role {role}"""
        )
        if ending == "raises":
            raise ValueError
        return None

    serve(hub, pay, direct_url)
    with ordinary_role(hub.url) as (role, _):
        assert (hub.wait(hub.start(once, role)).failure_details is None) == (ending == "returns")
        after, before = hub.output(hub.start(once))
    assert after == before


def test_a_plain_activity_is_told_why_it_has_no_connection(hub):
    def pay(ctx, _):
        return ctx.connection

    hub.serve(once, activities=[pay])
    assert "transactional=True" in failure_of(hub, hub.start(once)).message
