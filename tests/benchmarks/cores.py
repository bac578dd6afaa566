"""CPU-bound activities in a thread and in child processes, and what a call to a child costs."""

import statistics
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import dtpg
from dtpg.store.migrate import migrate
from dtpg.worker.hosting.cores import usable_cores
from tests.benchmarks.common import TIMEOUT, ready, verify
from tests.benchmarks.processes import running
from tests.benchmarks.server import new_database

SQUARES = 1_000_000
"""About 30 ms of pure Python."""
CALLS = 40
STEPS = 1000


def squares(ctx, n):
    return sum(i * i for i in range(n))


async def side_by_side(ctx, name):
    return await dtpg.when_all([ctx.call_activity(name, input=SQUARES) for _ in range(CALLS)])


async def in_sequence(ctx, name):
    return [await ctx.call_activity(name, input=0) for _ in range(STEPS)]


def seconds(client, orchestrator, name, expected):
    began = time.perf_counter()
    instance_id = client.schedule_new_orchestration(orchestrator, input=name)
    state = client.wait_for_orchestration_completion(instance_id, timeout=TIMEOUT)
    elapsed = time.perf_counter() - began
    verify(state.get_output(), expected)
    return elapsed


def seconds_in_pool(pool, expected):
    began = time.perf_counter()
    verify(list(pool.map(squares, [None] * CALLS, [SQUARES] * CALLS)), expected)
    return time.perf_counter() - began


def medians(rounds, *measures):
    """They take turns, so that a slow spell of the machine falls on all of them."""
    samples = [[measure() for measure in measures] for _ in range(rounds)]
    return map(statistics.median, zip(*samples, strict=True))


def compare(client, pool, rounds):
    def both(orchestrator, expected):
        return [partial(seconds, client, orchestrator, n, expected) for n in ("thread", "process")]

    sums = [squares(None, SQUARES)] * CALLS
    thread, process, bare = medians(
        rounds, *both(side_by_side, sums), partial(seconds_in_pool, pool, sums)
    )
    print(f"CPU-bound calls a second, on {usable_cores()} cores:")
    for name, taken in {"one thread": thread, "processes": process, "a bare pool": bare}.items():
        print(f"  {name:12}{CALLS / taken:6.1f}  {thread / taken:.2f} times")
    thread, process = (s * 1000 / STEPS for s in medians(rounds, *both(in_sequence, [0] * STEPS)))
    print(f"An empty step: {thread:.2f} ms in a thread, and {process:.2f} ms in a process")


def cores(server, rounds):
    """A ProcessPoolExecutor with no database shows the most that the machine gives."""
    with new_database(server.url) as url, ProcessPoolExecutor(usable_cores()) as pool:
        pool.submit(int).result()  # start its processes
        migrate(url)
        with running(url, "cores"), dtpg.Client(url) as client:
            compare(client, pool, rounds)


if __name__ == "__main__":
    worker = dtpg.Worker()
    worker.add_orchestrator(side_by_side)
    worker.add_orchestrator(in_sequence)
    worker.add_activity(squares, name="thread", max_concurrency=1)
    worker.add_activity(squares, name="process", process=True)
    worker.start()
    ready()
    threading.Event().wait()
