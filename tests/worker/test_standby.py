"""A lone activity may run on the loop's thread, and still holds nothing up."""

import select
import threading
import traceback
from datetime import timedelta

import pytest

import dtpg
from tests.support.programs import eventually

pytestmark = pytest.mark.skipif(not hasattr(select, "epoll"), reason="It needs epoll")


def is_on_the_loop():
    return any(frame.name == "start_jobs" for frame in traceback.extract_stack())


@pytest.fixture
def blocked(hub, monkeypatch):
    """Gives a worker whose loop's thread is inside an activity, and the event that ends that."""
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "600")
    # Another test in this process may have set Django up, which keeps activities off the loop.
    monkeypatch.setattr("dtpg.worker.django_connections.is_in_use", lambda: False)
    has_begun, release = threading.Event(), threading.Event()

    def block(ctx, _):
        if found := is_on_the_loop():
            has_begun.set()
            release.wait()
        return found

    async def blocking(ctx, _):
        while not await ctx.call_activity(block):
            pass

    async def other(ctx, _):
        await ctx.create_timer(timedelta(milliseconds=1))
        return await ctx.call_activity("echo", input="done")

    with dtpg.Worker(hub.url, drain_timeout=0) as worker:
        worker.add_activity(block)
        worker.add_activity(lambda ctx, value: value, name="echo")
        worker.add_orchestrator(blocking)
        worker.add_orchestrator(other)
        worker.start()
        instance_id = hub.start(blocking)
        eventually(has_begun.is_set)
        yield worker, instance_id, release
        release.set()


def test_other_work_runs_and_the_activitys_result_still_counts(hub, blocked):
    _, instance_id, release = blocked
    assert hub.output(hub.start("other")) == "done"
    release.set()
    hub.output(instance_id)


def test_the_worker_stops_and_hands_the_activity_back(hub, blocked):
    worker, _, _ = blocked
    worker.stop()
    assert hub.count("workers") == 0
    assert hub.value("select count(*) from dtpg.work_items where worker_id is not null") == 0


def test_a_worker_that_was_refused_a_thread_says_so_and_asks_again(hub, monkeypatch, caplog):
    start, may_start = threading.Thread.start, threading.Event()

    def start_unless_refused(thread):
        if thread.name == "dtpg-pool" and not may_start.is_set():
            raise RuntimeError("can't start new thread")
        start(thread)

    async def greet(ctx, _):
        return "done"

    monkeypatch.setattr(threading.Thread, "start", start_unless_refused)
    with dtpg.Worker(hub.url, drain_timeout=0) as worker:
        worker.add_orchestrator(greet)
        worker.start()
        eventually(lambda: "the system gives no more threads" in caplog.text)
        may_start.set()
        assert hub.output(hub.start(greet)) == "done"
