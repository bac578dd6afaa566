"""A signal to a worker's process group ends its activities' children, and spends no attempt."""

import contextlib
import os
import signal
import subprocess

import pytest

import dtpg
from tests.support.programs import eventually

PROGRAM = """
import multiprocessing, signal, subprocess, threading
from concurrent.futures import ProcessPoolExecutor

os.setsid()
signal.signal(signal.SIGINT, signal.default_int_handler)
FORK = multiprocessing.get_context("fork")
COMMAND = ["sh", "-c", "echo began >> ledger; exec sleep 60"]

def nap(_=None):
    note("began")
    wait_for_file("never")

@worker.activity
def executor(ctx, _):
    with ProcessPoolExecutor(1, FORK) as processes:
        processes.submit(nap).result()

@worker.activity
def pool(ctx, _):
    with FORK.Pool(1) as processes:
        processes.map(nap, [1])

@worker.activity(transactional=True)
def command(ctx, _):
    subprocess.run(COMMAND, check=True)

@worker.activity
async def wrapped(ctx, _):
    try:
        await asyncio.to_thread(subprocess.run, COMMAND, check=True)
    except Exception as error:
        raise RuntimeError("The command failed.") from error

@worker.activity
def late(ctx, is_final):
    note("began")
    wait_for_file("fail")
    ctx.heartbeat("so far")
    raise (dtpg.NonRetryableError if is_final else ValueError)("no")
"""
# Both applications stop their worker only well after the children have ended.
START = """
signalled = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: signalled.set())
with worker:
    worker.start()
    signalled.wait()
    time.sleep(0.5)
"""
SERVE = """
async def main():
    loop, serving = asyncio.get_running_loop(), asyncio.create_task(worker.serve())
    loop.add_signal_handler(signal.SIGTERM, loop.call_later, 0.5, serving.cancel)
    await asyncio.wait([serving])
asyncio.run(main())
"""


async def flow(ctx, call):
    return await ctx.call_activity(call[0], input=call[1])


@pytest.fixture
def start(fleet):
    groups = []

    def start(**options):
        groups.append(fleet.start(PROGRAM, **options))
        return groups[-1]

    yield start
    for leader in groups:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader.pid, signal.SIGKILL)


def succeed(hub, *names):
    successor = dtpg.Worker(hub.url)
    for name in names:
        successor.add_activity(lambda ctx, _: [ctx.attempt, ctx.last_heartbeat], name=name)
    successor.start()
    return successor


@pytest.mark.parametrize(
    ("run", "number"),
    [
        ("worker.run()", signal.SIGINT),
        ("worker.run()", signal.SIGTERM),
        (START, signal.SIGTERM),
        (SERVE, signal.SIGTERM),
    ],
    ids=["interrupted", "terminated", "start", "serve"],
)
def test_activities_whose_children_it_ends_run_again(hub, fleet, start, run, number):
    names = ["executor", "command", "wrapped"]
    hub.serve(flow)
    leaving, ids = start(run=run, options="drain_timeout=600"), []
    for name in names:  # in turn, so that no fork inherits the pipes of a command that is starting
        ids.append(hub.start(flow, [name, None]))
        eventually(lambda: len(fleet.ledger()) == len(ids))
    os.killpg(leaving.pid, number)
    assert leaving.wait(15) == 0
    with succeed(hub, *names):
        assert [hub.output(found) for found in ids] == [[1, None]] * 3


def test_an_activity_whose_pool_never_answers_runs_again_after_the_drain(hub, fleet, start):
    hub.serve(flow)
    leaving = start(options="drain_timeout=0.5")
    instance_id = hub.start(flow, ["pool", None])
    eventually(fleet.ledger)
    os.killpg(leaving.pid, signal.SIGTERM)
    with succeed(hub, "pool"):
        assert hub.output(instance_id) == [1, None]
    assert leaving.wait(5) == 0


def test_only_a_non_retryable_error_fails_an_attempt_during_a_stop(hub, fleet, start):
    hub.serve(flow)
    leaving = start()
    ordinary, final = (hub.start(flow, ["late", is_final]) for is_final in (False, True))
    eventually(lambda: len(fleet.ledger()) == 2)
    leaving.terminate()
    eventually(lambda: "is finishing" in leaving.log())
    fleet.touch("fail")
    assert leaving.wait(15) == 0
    with succeed(hub, "late"):
        assert hub.output(ordinary) == [1, "so far"]
        assert hub.wait(final).runtime_status.name == "FAILED"


def test_an_orchestrator_on_the_stopping_worker_takes_no_hand_back_for_a_result(hub, fleet):
    code = """
        @worker.activity
        def work(ctx, _):
            worker._supervisor.stop(25)
            raise ValueError("no")

        @worker.orchestrator
        async def flow(ctx, _):
            return await ctx.call_activity("work")

        # The instance is then still held when the attempt ends, as it is during a long turn.
        from dtpg.worker.orchestrations.instances import Instances
        end_waits = Instances.end_sticky_waits
        Instances.end_sticky_waits = lambda self, now: end_waits(self, min(now, time.monotonic()))
        """
    leaving = fleet.start(code)
    instance_id = hub.start(flow, ["work", None])
    assert leaving.wait(15) == 0
    hub.serve(flow)
    with succeed(hub, "work"):
        assert hub.output(instance_id) == [1, None]


def test_a_worker_that_is_out_of_time_still_fails_an_attempt(hub, fleet, start):
    hub.serve(flow)
    instance_id = hub.start(flow, ["late", False])
    leaving = start(run="worker.run(max_runtime=2)")
    eventually(lambda: "is finishing" in leaving.log())
    fleet.touch("fail")
    assert hub.wait(instance_id).runtime_status.name == "FAILED"


def test_a_child_that_is_signalled_alone_fails_the_attempt(hub, monkeypatch):
    def command(ctx, _):
        subprocess.run(["/bin/sh", "-c", "kill $$"], check=True)

    monkeypatch.setattr("dtpg.worker.activities.stopping._GRACE_SECONDS", 0.1)
    hub.serve(flow, activities=[command])
    assert "SIGTERM" in hub.wait(hub.start(flow, ["command", None])).failure_details.message
