"""The workloads that only dtpg runs: the rest of its programming model, and how it scales."""

import resource
import statistics
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psycopg

import dtpg
from tests.benchmarks import common
from tests.benchmarks.common import TIMEOUT, WORKLOAD, item, verify
from tests.benchmarks.dtpg_shared import (
    ASYNC_ACTIVITIES,
    Client,
    add_activity,
    fanout,
    serve,
    setup,
)

TIMER = timedelta(milliseconds=100)
EVENT_SENDERS = 8
COUNTERS = 100
WINDOW = 500  # steps that a step's cost is averaged over
CONCURRENCY = 50
URGENT_CALLS = 100
FLOOD = 10_000  # activities of one instance
SLOT_SECONDS = 0.05


async def timers(ctx, value):
    due = ctx.current_utc_datetime + TIMER
    await ctx.create_timer(due)
    if ctx.current_utc_datetime < due:
        raise AssertionError(f"the timer for {due} fired at {ctx.current_utc_datetime}")
    return value


async def events(ctx, _):
    return await ctx.wait_for_external_event("go")


def measure_events(client, n):
    """From the first event raised at N waiting workflows to the last completion."""
    instance_ids = client.hub.schedule_many("events", [None] * n)
    for instance_id in instance_ids:
        client.hub.wait_for_orchestration_start(instance_id, timeout=TIMEOUT)

    def send(i):
        client.hub.raise_orchestration_event(instance_ids[i], "go", data=item(i))

    start = time.time()
    with ThreadPoolExecutor(EVENT_SENDERS) as senders:
        list(senders.map(send, range(n)))
    end, results = client.wait(instance_ids)
    verify(results, [item(i) for i in range(n)])
    return {"value": n / (end - start), "unit": "events/s"}


async def child(ctx, value):
    return value


async def children(ctx, n):
    return await dtpg.when_all([ctx.call_sub_orchestrator(child, input=item(i)) for i in range(n)])


def seconds_to_gather(client, flow, n):
    start = time.perf_counter()
    results = client.one(n, flow)
    elapsed = time.perf_counter() - start
    verify(results, [item(i) for i in range(n)])
    return elapsed


def measure_children(client, n):
    return {"value": n / seconds_to_gather(client, "children", n), "unit": "children/s"}


def counter(ctx, amount):
    ctx.set_state(ctx.get_state(int, 0) + amount)
    return amount


async def entities(ctx, deposit):
    entity = dtpg.EntityInstanceId("counter", deposit["key"])
    ctx.signal_entity(entity, "add", deposit["amount"])
    # Operations keep their order, so the call's answer shows that the signal has been applied too.
    return await ctx.call_entity(entity, "add", deposit["amount"])


def measure_entities(client, n):
    """N workflows, each of which signals and then calls one of the counters."""
    keys = [uuid.uuid4().hex for _ in range(min(n, COUNTERS))]
    amounts = list(range(1, n + 1))
    deposits = [{"key": keys[i % len(keys)], "amount": amounts[i]} for i in range(n)]
    start = time.time()
    end, results = client.many(deposits)
    verify(results, amounts)
    for i, key in enumerate(keys):
        entity = client.hub.get_entity(dtpg.EntityInstanceId("counter", key))
        verify(entity.get_typed_state(int), 2 * sum(amounts[i :: len(keys)]))
    return {"value": 2 * n / (end - start), "unit": "operations/s"}


async def long_scale(ctx, n):
    return [await ctx.call_activity("stamp", input=i) for i in range(n)]


def measure_long_scale(client, n):
    """The mean cost of a step around step 500 and at the end of one instance of N steps."""
    if n < 2 * WINDOW:
        raise SystemExit(f"long_scale needs a size of at least {2 * WINDOW}, not {n}")
    steps, stamps = zip(*client.one(n), strict=True)
    verify(list(steps), list(range(n)))

    def ms_a_step(last):
        return (stamps[last] - stamps[last - WINDOW]) / WINDOW * 1000

    early, late = ms_a_step(WINDOW + WINDOW // 2), ms_a_step(n - 1)
    figures = {"ms a step near step 500": early, f"ms a step near step {n:,}": late}
    return {"value": late / early, "unit": "times the early step's cost"} | figures


def peak_megabytes(_):
    bytes_a_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_a_unit / 1e6


async def peak_memory(ctx, _):
    return await ctx.call_activity("peak_megabytes")


def measure_fanout_scale(client, n):
    """A fan-out of N against one of a tenth of that, on the same worker."""
    small, large = (seconds_to_gather(client, "fanout", size) for size in (n // 10, n))
    return {
        "value": large / small,
        "unit": "times the small fan-out's time",
        f"s for {n // 10:,}": small,
        f"s for {n:,}": large,
        "MB peak RSS of the worker": client.one(None, "peak_memory"),
    }


async def one_step(ctx, value):
    return await ctx.call_activity("a", input=value)


def book(ctx, value):
    ctx.connection.execute("insert into bookings values (%s)", [value["i"]])
    return value


async def book_async(ctx, value):
    await ctx.connection.execute("insert into bookings values (%s)", [value["i"]])
    return value


def measure_transactional(client, n):
    with psycopg.connect(common.url(), autocommit=True) as db:
        db.execute("drop table if exists bookings; create table bookings (i integer)")
        result = common.throughput(client, n)
        verify([i for (i,) in db.execute("select i from bookings order by i")], list(range(n)))
    return result


def measure_limited(client, n):
    client.hub.set_limit("activity", "a", concurrency=CONCURRENCY)
    return common.throughput(client, n)


def measure_priority(client, n):
    """An urgent workflow, from submit to result, while the worker is busy with a backlog of N."""
    for start in range(0, n, 10_000):
        backlog = client.hub.schedule_many("priority", [None] * min(n - start, 10_000))
    samples = []
    for i in range(min(n, URGENT_CALLS)):
        start = time.perf_counter()
        urgent = client.hub.schedule_new_orchestration("priority", input=item(i), priority=9)
        verify(client.wait([urgent])[1], [item(i)])
        samples.append((time.perf_counter() - start) * 1000)
    last = client.hub.get_orchestration_state(backlog[-1])
    if n > URGENT_CALLS and last.runtime_status is not dtpg.OrchestrationStatus.PENDING:
        raise SystemExit(f"the backlog of {n} ran out during the measurement: give a larger size")
    return {"value": statistics.median(samples), "unit": "ms", "slowest ms": max(samples)}


async def flood(ctx, n):
    await dtpg.when_all([ctx.call_activity("started") for _ in range(n)])


async def newcomer(ctx, _):
    return await ctx.call_activity("started")


def started(ctx, _):
    at = time.time()
    time.sleep(SLOT_SECONDS)
    return at


def queue_flood(hub, n):
    hub.set_limit("activity", "started", concurrency=0)
    floods = hub.schedule_many(
        "flood", [min(n - at, FLOOD) for at in range(0, n, FLOOD)], tenant="big"
    )
    for instance_id in floods:
        hub.wait_for_orchestration_start(instance_id, timeout=TIMEOUT)


def measure_newcomer(client, n):
    """From a new tenant's submit until its activity begins, while another's N fill the slots."""
    hub = client.hub
    queue_flood(hub, n)
    hub.remove_limit("activity", "started")
    samples = []
    for _ in range(min(n, URGENT_CALLS)):
        start = time.time()
        instance_id = hub.schedule_new_orchestration("newcomer", tenant=uuid.uuid4().hex)
        samples.append((client.wait([instance_id])[1][0] - start) * 1000)
    if n > URGENT_CALLS and not hub.tenant_backlog("big"):
        raise SystemExit(f"the backlog of {n} ran out during the measurement: give a larger size")
    return {"value": statistics.median(samples), "unit": "ms", "slowest ms": max(samples)}


def measure_schedules(client, n):
    """From the moment at which N schedules all tick to the last completion."""
    ids = [uuid.uuid4().hex for _ in range(n)]
    at = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=2 + n // 200)
    for i, schedule_id in enumerate(ids):
        client.hub.create_schedule(
            schedule_id, "schedules", interval=timedelta(days=1), start_at=at, input=item(i)
        )
    if datetime.now(UTC) > at:
        raise SystemExit("the schedules were not all made before their tick")
    with psycopg.connect(common.url(), autocommit=True) as db:
        waiting = "select from dtpg.schedules where next_run_at <= %s limit 1"
        common.until(lambda: not db.execute(waiting, [at]).rowcount, 0.02)
    end, results = client.wait([f"{found}:{at:%Y-%m-%dT%H:%M:%SZ}" for found in ids])
    verify(results, [item(i) for i in range(n)])
    return {"value": n / (end - at.timestamp()), "unit": "ticks/s"}


def worker(role):
    host = dtpg.Worker(common.url(), name=role)
    # Only what the workload needs, so that other routes and kinds add nothing to its claims.
    for flow in ORCHESTRATORS[WORKLOAD]:
        host.add_orchestrator(flow, name=WORKLOAD if flow is one_step else None)
    if WORKLOAD == "entities":
        host.add_entity(counter)
    elif WORKLOAD == "long_scale":
        add_activity(host, "stamp", lambda i: [i, time.perf_counter()])
    elif WORKLOAD == "fanout_scale":
        add_activity(host, "a", lambda value: value)
        add_activity(host, "peak_megabytes", peak_megabytes)
    elif WORKLOAD == "transactional":
        host.add_activity(book_async if ASYNC_ACTIVITIES else book, name="a", transactional=True)
    elif WORKLOAD == "newcomer":
        host.add_activity(started)
    elif one_step in ORCHESTRATORS[WORKLOAD]:
        add_activity(host, "a", lambda value: value)
    serve(host)


def warm_up(client):
    measure = MEASURES[WORKLOAD]
    measure(client, 2 * WINDOW if WORKLOAD == "long_scale" else 10)
    return measure


ORCHESTRATORS = {
    "timers": [timers],
    "events": [events],
    "children": [children, child],
    "entities": [entities],
    "newcomer": [flood, newcomer],
    "long_scale": [long_scale],
    "fanout_scale": [fanout, peak_memory],
    **{name: [one_step] for name in ("transactional", "limited", "priority", "schedules")},
}
MEASURES = {
    "timers": common.throughput,
    "events": measure_events,
    "children": measure_children,
    "entities": measure_entities,
    "long_scale": measure_long_scale,
    "fanout_scale": measure_fanout_scale,
    "transactional": measure_transactional,
    "limited": measure_limited,
    "priority": measure_priority,
    "newcomer": measure_newcomer,
    "schedules": measure_schedules,
}
SIZES = {
    "timers": 10_000,
    "events": 5_000,
    "children": 10_000,
    "entities": 5_000,
    "long_scale": 50_000,
    "fanout_scale": 100_000,
    "transactional": 5_000,
    "limited": 10_000,
    "priority": 200_000,
    "newcomer": 1_000_000,
    "schedules": 2_000,
}

if __name__ == "__main__":
    common.main("dtpg", SIZES, worker, Client, setup, warm_up)
