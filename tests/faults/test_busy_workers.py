"""A worker that computes keeps its lease. One that is stopped or killed does not."""

import os
import signal
import threading
from datetime import timedelta

import psutil
import pytest

import dtpg
from dtpg.store.sandbox import changed_url
from tests.support.fleet import expire, renewer_of
from tests.support.programs import eventually

# It holds the GIL until something is written to the pipe.
NATIVE = """
import ctypes
os.mkfifo("pipe")

@worker.activity
def native(ctx, _):
    pipe = os.open("pipe", os.O_RDWR)
    note("began")
    if os.path.exists("sleep instead"):
        time.sleep(60)
    return ctypes.PyDLL(None).read(pipe, ctypes.create_string_buffer(1), 1)
"""


def serve_flow(hub, activity):
    async def flow(ctx, _):
        return await ctx.call_activity(activity)

    hub.serve(flow)
    return hub.start(flow)


def busy_since(hub, process):
    return hub.value("select busy_since from dtpg._workers where pid = %s", process.pid)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def outlive_a_lease(hub, pid):
    """Only a renewal saves a lease that is nearly over, and then over."""
    for _ in range(2):
        age = "update dtpg._workers set seen_at = seen_at - %s where pid = %s"
        hub.rows(age, timedelta(seconds=50), pid)
        eventually(lambda: hub.value("select live from dtpg.workers where pid = %s", pid))
        hub.rows("select dtpg.reap()")


def test_a_draining_worker_keeps_its_lease_while_native_code_holds_the_gil(hub, fleet):
    worker = fleet.start(NATIVE)
    renewer = renewer_of(worker)
    assert hub.url not in " ".join(renewer.cmdline())
    instance_id = serve_flow(hub, "native")
    eventually(lambda: busy_since(hub, worker))
    for number in (signal.SIGINT, signal.SIGTERM):
        renewer.send_signal(number)
    worker.terminate()
    hub.rows("update dtpg._workers set busy_since = busy_since - interval '1 minute'")
    outlive_a_lease(hub, worker.pid)
    eventually(lambda: "has been too busy for its heartbeat" in worker.log())

    (fleet.folder / "pipe").write_text("x")
    assert hub.output(instance_id) == 1
    assert worker.wait(20) == 0
    assert fleet.ledger() == ["began"]
    assert is_gone(renewer)


def test_a_busy_worker_that_is_stopped_loses_its_lease_and_counts_no_death_once_back(hub, fleet):
    worker = fleet.start(
        f"{NATIVE}\nsys.modules['dtpg.worker.scheduler.renewer']._CALM_SECONDS = 0"
    )
    grown = renewer_of(worker)
    serve_flow(hub, "native")
    eventually(lambda: busy_since(hub, worker))
    worker.send_signal(signal.SIGSTOP)
    eventually(lambda: not grown.net_connections("all"))
    expire(hub, worker)
    deaths = "select deaths from dtpg.items where name = 'native'"
    assert hub.value(deaths) == 1

    fleet.touch("sleep instead")
    (fleet.folder / "pipe").write_text("x")
    worker.send_signal(signal.SIGCONT)
    eventually(lambda: hub.value(deaths) == 0)
    eventually(lambda: is_gone(grown))
    assert renewer_of(worker) != grown


def test_a_worker_that_was_busy_says_so_and_is_no_longer_shown_as_busy(hub, caplog):
    hub.serve()
    hub.rows("update dtpg._workers set busy_since = dtpg.now() - interval '1 minute'")
    eventually(lambda: "was too busy for its heartbeat for 6" in caplog.text)
    assert hub.value("select busy_since from dtpg._workers") is None


def test_a_renewer_is_started_again_and_ends_with_a_killed_worker(hub, fleet):
    worker = fleet.start(
        """
        import ctypes

        @worker.activity
        def fork_natively(ctx, _):
            libc = ctypes.PyDLL(None)
            if (child := libc.fork()) == 0:
                libc.sleep(60)
                libc._exit(0)
            return child
        """
    )
    first = renewer_of(worker)
    first.kill()
    eventually(lambda: not first.is_running())
    second = renewer_of(worker)
    child = psutil.Process(hub.output(serve_flow(hub, "fork_natively")))
    try:
        worker.kill()
        eventually(lambda: is_gone(second))
    finally:
        child.kill()


@pytest.fixture
def role(hub):
    name = f"limited_{hub.value('select current_database()')}"[:63]
    hub.rows(f"create role {name} login password 'limited'")
    hub.rows("select dtpg.grant_access(%s, 'worker')", name)
    yield name
    hub.rows(f"drop owned by {name}")
    hub.rows(f"drop role {name}")


def test_a_worker_whose_heartbeat_cannot_reconnect_keeps_its_lease_and_works(hub, role):
    with dtpg.Worker(changed_url(hub.url, user=role, password="limited")) as worker:
        worker.add_activity(lambda ctx, _: "done", name="work")
        worker.start()
        hub.rows(f"alter role {role} connection limit 1")
        hub.rows(
            "select pg_terminate_backend(pid, 10000) from pg_stat_activity "
            "where usename = %s and application_name = 'dtpg heartbeat'",
            role,
        )
        outlive_a_lease(hub, os.getpid())
        assert hub.output(serve_flow(hub, "work")) == "done"


def test_a_worker_whose_heartbeat_cannot_reconnect_waits_before_it_reaps_again(hub, role):
    with dtpg.Worker(changed_url(hub.url, user=role, password="limited")) as worker:
        worker.start()
        hub.rows(f"alter role {role} connection limit 1")
        before = hub.now
        hub.rows(
            "select pg_terminate_backend(pid, 10000) from pg_stat_activity "
            "where usename = %s and application_name = 'dtpg heartbeat'",
            role,
        )
        cut_at = hub.now
        eventually(lambda: hub.value("select seen_at from dtpg._workers") > cut_at)
        assert hub.value("select steady_since from dtpg._workers") > before


def test_a_transaction_outlives_the_closing_of_the_heartbeats_connection(hub):
    release, began = threading.Event(), []

    def book(ctx, _):
        began.append(ctx.attempt)
        release.wait()
        ctx.connection.execute("select")

    with dtpg.Worker(hub.url) as worker:
        worker.add_activity(book, transactional=True)
        worker.start()
        instance_id = serve_flow(hub, "book")
        eventually(lambda: began)
        hub.rows(
            "select pg_terminate_backend(pid, 10000) from pg_stat_activity "
            "where datname = current_database() and application_name = 'dtpg heartbeat'"
        )
        for _ in range(2):  # the second beat comes after all that reconnecting does
            now = hub.now
            eventually(lambda now=now: hub.value("select min(seen_at) from dtpg._workers") > now)
        release.set()
        hub.output(instance_id)
    assert began == [1]
