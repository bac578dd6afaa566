"""What `wide` measures. Each takes a hub, an interface and a size, and times only its `with`."""

from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import dtpg
from tests.benchmarks.common import TIMEOUT, item, until, verify
from tests.benchmarks.dtpg_shared import output
from tests.benchmarks.wide_worker import Order, OrderModel, order_of

LIMIT = 20
PAIRS = 10
BURST = 10


class Feature(NamedTuple):
    measure: Callable
    size: int  # the small one
    counts: str
    needs: str = "run"  # a method of the interface
    is_command_each: bool = False  # the command line needs a process for each


def items(n):
    return [item(i) for i in range(n)]


def outputs(hub, ids):
    return [output(state) for state in hub.client.wait_for_many(ids, timeout=TIMEOUT)]


def waiting(hub, n):
    ids = hub.client.schedule_many("event", [None] * n)
    until(lambda: hub.count("dtpg.instances where status = 'running'") == n, 0.02)
    return ids


def many(name, hub, via, n):
    inputs = items(n)
    with hub.meter:
        results = via.run(name, inputs)
    verify(results, inputs)


def one_of_many(name, hub, via, n):
    inputs = [items(n)]
    with hub.meter:
        results = via.run(name, inputs)
    verify(results, inputs)


def single_starts(hub, via, n):
    with hub.meter:
        results = outputs(hub, via.start_singly("echo", items(n)))
    verify(results, items(n))


def events(hub, via, n):
    ids = waiting(hub, n)
    with hub.meter:
        via.raise_events(dict(zip(ids, items(n), strict=True)))
        results = outputs(hub, ids)
    verify(results, items(n))


def in_bursts(n):
    return [str(i // BURST) for i in range(-(-n // BURST) * BURST)]


def raise_or_start(hub, via, n):
    ids = in_bursts(n)
    with hub.meter:
        via.raise_or_start(ids, BURST)
        results = outputs(hub, ids[::BURST])
    verify(results, [[1] * BURST] * len(results))


def debounce(hub, via, n):
    keys = in_bursts(n)
    with hub.meter:
        results = outputs(hub, via.debounce(keys, timedelta(milliseconds=100)))
    verify(results, keys)


def signals(hub, via, n):
    entities = [dtpg.EntityInstanceId("counter", str(i)) for i in range(n)]
    with hub.meter:
        via.signal(entities)
        until(lambda: hub.count("dtpg.entities where state is not null") == n, 0.05)
        states = via.entity_states()
    verify(states, [1] * n)


def entity_calls(hub, via, n):
    with hub.meter:
        results = via.run("count", ["one"] * n)
    verify(sorted(results), list(range(1, n + 1)))


def locks(hub, via, n):
    pairs = [[f"a{i % PAIRS}", f"b{i % PAIRS}"] for i in range(n)]
    with hub.meter:
        results = via.run("locked", pairs)
    verify(sorted(results), [[i // PAIRS + 1] * 2 for i in range(n)])


def continue_as_new(hub, via, n):
    with hub.meter:
        results = via.run("renewed", [[0, n]])
    verify(results, [n])


def transactional(hub, via, n):
    hub.db.execute("drop table if exists ledger; create table ledger (i integer primary key)")
    many("book", hub, via, n)
    verify(hub.count("ledger"), n)


def limits(kind, hub, via, n):
    with hub.meter:
        via.limit(kind, "company", LIMIT)
        results = via.run("company", [None] * n)
    verify([1 <= count <= LIMIT for count in results], [True] * n)


def schedules(hub, via, n):
    with hub.meter:
        via.schedule("echo", [f"every-day-{i}" for i in range(n)])
        until(lambda: hub.count("dtpg.instances where status = 'completed'") >= n, 0.05)
    verify(hub.count("dtpg.instances"), n)


def queries(hub, via, n):
    hub.client.schedule_many("unhosted", items(n), tags={"team": "shop"})
    ids = hub.client.schedule_many("unhosted", items(n), tags={"team": "web"})
    with hub.meter:
        found = via.tagged("team", "web")
    verify(sorted(found), sorted(ids))


def history(hub, via, n):
    instance_id = hub.client.schedule_new_orchestration("mapped", input=items(n))
    outputs(hub, [instance_id])
    with hub.meter:
        found = via.history(instance_id)
    turns = hub.count("dtpg.history")
    verify(len(found), 2 * n + turns + 2)  # each step and its outcome, the start and the end


def terminate(hub, via, n):
    ids = waiting(hub, n)
    with hub.meter:
        via.terminate(ids)
    verify(hub.count("dtpg.instances where status = 'terminated'"), n)


def terminate_tree(hub, via, n):
    parent = hub.client.schedule_new_orchestration("patient", input=n)
    until(lambda: hub.count("dtpg.instances where status = 'running'") == n + 1, 0.02)
    with hub.meter:
        via.terminate([parent])
        until(lambda: hub.count("dtpg.instances where status = 'terminated'") == n + 1, 0.02)


def purge(hub, via, n):
    outputs(hub, hub.client.schedule_many("echo", items(n)))
    with hub.meter:
        deleted = via.purge()
    verify((deleted, hub.count("dtpg.instances")), (n, 0))


def backlog(hub, via, n):
    for name in range(10):
        hub.client.schedule_many(f"unhosted-{name}", items(n)[name::10])
    with hub.meter:
        pending = via.pending()
    verify(pending, n)


def payloads(kind, workflows, hub, via, size):
    """A typed value in and out of an orchestration and its activity."""
    inputs = [order_of(kind, size)] * workflows
    with hub.meter:
        results = via.run(kind.__name__, inputs, kind)
    verify(results, inputs)


def small_payloads(kind, hub, via, n):
    payloads(kind, n, hub, via, 100)


FEATURES = {
    "starts": Feature(partial(many, "echo"), 300, "workflows of one activity, in one request"),
    "single_starts": Feature(single_starts, 200, "requests", "start_singly", True),
    "timers": Feature(partial(many, "timer"), 300, "workflows"),
    "events": Feature(events, 200, "waiting workflows", "raise_events", True),
    "raise_or_start": Feature(raise_or_start, 200, f"calls, {BURST} an id", "raise_or_start"),
    "debounce": Feature(debounce, 200, f"calls, {BURST} a key, that wait 0.1 s", "debounce"),
    "retries": Feature(partial(many, "flaky"), 100, "activities that fail twice"),
    "children": Feature(partial(one_of_many, "children"), 200, "children of one parent"),
    "signals": Feature(signals, 200, "entities, signalled and then listed", "signal", True),
    "entity_calls": Feature(entity_calls, 200, "workflows that call the same entity"),
    "locks": Feature(locks, 50, f"sections on {PAIRS} pairs of entities"),
    "map": Feature(partial(one_of_many, "mapped"), 500, "inputs, 100 at a time"),
    "continue_as_new": Feature(continue_as_new, 30, "executions of one activity"),
    "transactional": Feature(transactional, 100, "activities that insert a row"),
    "activity_limit": Feature(partial(limits, "activity"), 200, "workflows", "limit"),
    "workflow_limit": Feature(partial(limits, "orchestration"), 200, "workflows", "limit"),
    "schedules": Feature(schedules, 100, "schedules, made and run once", "schedule", True),
    "queries": Feature(queries, 500, "matches of a tag, among twice as many", "tagged"),
    "history": Feature(history, 500, "steps", "history"),
    "terminate": Feature(terminate, 100, "requests", "terminate"),
    "terminate_tree": Feature(terminate_tree, 200, "children of one parent", "terminate"),
    "purge": Feature(purge, 300, "instances", "purge"),
    "backlog": Feature(backlog, 1000, "pending items", "pending"),
    "def_50ms": Feature(partial(many, "pause"), 100, "activities that sleep"),
    "async_50ms": Feature(partial(many, "pause_async"), 100, "activities that sleep"),
}
for _name, _kind in {"dataclass": Order, "model": OrderModel}.items():
    FEATURES |= {
        f"{_name}_100B": Feature(partial(small_payloads, _kind), 200, "workflows"),
        f"{_name}_100kB": Feature(partial(payloads, _kind, 10), 10_000, "bytes, in ten workflows"),
        f"{_name}_10MB": Feature(partial(payloads, _kind, 1), 1_000_000, "bytes"),
    }
