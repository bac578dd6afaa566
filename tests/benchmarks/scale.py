"""`routed` on a large, crowded or long-running hub, as a share of its speed on an empty one."""

import contextlib
import math
import statistics
import time
from datetime import timedelta

import psycopg

import dtpg
from dtpg.store.migrate import migrate
from tests.benchmarks.common import ACTIVITIES, TIMEOUT, item, verify
from tests.benchmarks.dtpg_shared import output
from tests.benchmarks.processes import Meter, running
from tests.benchmarks.report import number, print_header, print_row
from tests.benchmarks.server import new_database, profiled

BATCH = 10_000
ROWS = 1_000_000
SNAPSHOT_BATCHES = 10
CROWD = {"processes": 2, "workers": 23, "names each": 22}  # beside routed's own four
LABEL_SETS = 200
RETENTION = timedelta(seconds=30)
TABLES = ("_instances", "history", "work_items", "inbox")


class Routed:
    def __init__(self, url, db, client, meter, fraction):
        self.url, self.db, self.client, self.meter = url, db, client, meter
        self.batch, self.rows = max(1, round(BATCH * fraction)), max(1, round(ROWS * fraction))
        self.requirements = [None]
        """Each gets an equal share of a run's workflows."""

    def run(self, n=None):
        """Workflows a second, and the database's CPU milliseconds for each."""
        inputs = [item(i) for i in range(n or self.batch)]
        with self.meter:
            share = math.ceil(len(inputs) / len(self.requirements))
            ids = [
                instance_id
                for place, require in enumerate(self.requirements)
                for instance_id in self.client.schedule_many(
                    "routed", inputs[place * share : (place + 1) * share], require=require
                )
            ]
            states = self.client.wait_for_many(ids, timeout=TIMEOUT)
        verify([output(state) for state in states], inputs)
        self.finished_id = ids[0]
        return len(ids) / self.meter.seconds, 1000 * self.meter.cpu["database"] / len(ids)

    def one(self, query, *parameters):
        return self.db.execute(query, parameters).fetchone()[0]

    def bytes_in(self, table):
        return self.one("select pg_total_relation_size(%s)", f"dtpg.{table}")

    def settle(self):
        """Pay now for what was loaded, as a hub that grew over weeks has long since done."""
        self.db.execute("vacuum analyze")
        self.db.execute("checkpoint")

    def multiply(self, instance_id):
        """Copy an instance, with its history, work items and timers, until there are `rows`."""
        key = self.one("select key from dtpg._instances where instance_id = %s", instance_id)
        last = self.one("select setval('dtpg.keys', nextval('dtpg.keys') + %s)", self.rows)
        fresh = {
            "key": "copy",
            "instance_id": "md5(copy::text)",
            "position": "nextval('dtpg.positions')",
            "due_at": "due_at + copy * interval '1 ms'",
        }
        for table in ("_instances", "history", "work_items", "timers"):
            found = self.db.execute(f"select * from dtpg.{table} limit 0").description
            values = ", ".join(fresh.get(column.name, column.name) for column in found)
            self.db.execute(
                f"""insert into dtpg.{table} select {values}
                    from generate_series({last - self.rows + 2}, {last}) copy,
                         (select * from dtpg.{table} where key = {key} offset 0) original"""
            )
        self.settle()


@contextlib.contextmanager
def routed(server, fraction):
    with new_database(server.url) as url, contextlib.ExitStack() as stack:
        migrate(url)
        workers = [
            stack.enter_context(
                running(url, "dtpg_shared", "routed", "--worker", role, DTPG_LABELS="region=eu")
            )
            for role in ("main", *ACTIVITIES)
        ]
        db = stack.enter_context(psycopg.connect(url, autocommit=True))
        client = stack.enter_context(dtpg.Client(url))
        hub = Routed(url, db, client, Meter(server.process, workers), fraction)
        hub.run(100)
        yield hub


async def sleeper(ctx, _):
    await ctx.create_timer(timedelta(days=30))


def large(hub):
    hub.multiply(hub.client.schedule_new_orchestration("unhosted", input=item(0)))
    verify(hub.one("select pending from dtpg.backlog where name = 'unhosted'"), hub.rows)
    yield f"{hub.rows:,} pending items of another name"

    with dtpg.Worker(hub.url, name="sleeper") as worker:
        worker.add_orchestrator(sleeper)
        worker.start()
        sleeping = hub.client.schedule_new_orchestration(sleeper)
        hub.client.wait_for_orchestration_start(sleeping)
    hub.multiply(sleeping)
    verify(hub.one("select count(*) from dtpg.timers"), hub.rows)
    yield f"Those, and {hub.rows:,} future timers"

    count = "select count(*) from dtpg.instances where status = 'completed'"
    before = hub.one(count)
    hub.multiply(hub.finished_id)
    verify(hub.one(count), before + hub.rows - 1)
    yield f"Those, and {hub.rows:,} finished instances"


def crowded(hub):
    processes, *each = CROWD.values()
    with contextlib.ExitStack() as stack:
        for process in range(processes):
            stack.enter_context(running(hub.url, "crowd", process, *each))
        names = hub.one("select count(*) from dtpg.backlog")
        live = "select count(*) from dtpg.workers where live"
        workers = hub.one(live)
        verify(workers, 4 + processes * CROWD["workers"])
        yield f"{names:,} names and {workers} workers, the idle ones in {processes} processes"
        verify(hub.one(live), workers)


def old_snapshot(hub):
    with psycopg.connect(hub.url) as reader:
        reader.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        count = "select count(*) from dtpg.instances"
        seen = reader.execute(count).fetchone()
        for _ in range(SNAPSHOT_BATCHES):
            hub.run()
        yield f"A snapshot that has been open for {SNAPSHOT_BATCHES * hub.batch:,} workflows"
        verify(reader.execute(count).fetchone(), seen)


async def caller(ctx, require):
    await dtpg.when_all([ctx.call_activity(name, require=require) for name in ACTIVITIES])


def waiting_for(hub, requirements):
    """Leave work of routed's names waiting for each requirement. Returns the last caller's id."""
    with dtpg.Worker(hub.url, name="caller") as worker:
        worker.add_orchestrator(caller)
        worker.start()
        for require in requirements:
            hub.client.schedule_new_orchestration("routed", require=require)
        ids = hub.client.schedule_many(caller, requirements)
        for instance_id in ids:
            hub.client.wait_for_orchestration_start(instance_id)
    return ids[-1]


def required(hub):
    hub.requirements = [{"region": "eu"}]
    yield "A requirement on every workflow"

    waiting_for(hub, [{"region": f"r{number}"} for number in range(LABEL_SETS)])
    verify(hub.one("select sum(unmet) from dtpg.backlog"), 4 * LABEL_SETS)
    yield f"That, and work of the same names that waits for {LABEL_SETS} other sets of labels"


def spread(hub):
    hub.requirements = [{"region": ["eu", f"r{number}"]} for number in range(LABEL_SETS)]
    yield f"{LABEL_SETS} requirements at once, all of which the same workers meet"


def absent_label(hub):
    hub.rows //= len(ACTIVITIES)
    hub.multiply(waiting_for(hub, [{"region": "us"}]))
    waiting = hub.one("select sum(unmet) from dtpg.backlog")
    verify(waiting, len(ACTIVITIES) * hub.rows + 1)
    yield f"{waiting:,} items of the same names that wait for an absent label"


CONDITIONS = {
    "large": large,
    "crowded": crowded,
    "snapshot": old_snapshot,
    "required": required,
    "spread": spread,
    "absent_label": absent_label,
}


def median_run(hub, rounds):
    with profiled(hub.db):
        runs = [hub.run() for _ in range(rounds)]
    return [statistics.median(figures) for figures in zip(*runs, strict=True)]


def print_costs(hub, rounds):
    def totals():
        hub.db.execute("vacuum")
        wal = hub.one("select pg_current_wal_lsn() - '0/0'")
        return int(wal), hub.bytes_in("_instances") + hub.bytes_in("history")

    before = totals()
    _, cpu = median_run(hub, rounds)
    wal, stored = ((b - a) / (rounds * hub.batch) for a, b in zip(before, totals(), strict=True))
    print_header("A routed workflow costs the database", "")
    print_row("CPU, ms", number(cpu))
    print_row("WAL, bytes, with its vacuum", number(wal))
    print_row("Stored, bytes, with indexes", number(stored))


def scale(server, conditions, rounds, fraction):
    with routed(server, fraction) as hub:
        print_costs(hub, rounds)
    print_header(
        "routed, with",
        "workflows/s",
        "on the empty hub",
        "share",
        "database CPU ms",
        "on the empty",
    )
    for name in conditions:
        with routed(server, fraction) as hub:
            base_speed, base_cpu = median_run(hub, rounds)
            for label in CONDITIONS[name](hub):
                speed, cpu = median_run(hub, rounds)
                speeds, cpus = map(number, (speed, base_speed)), map(number, (cpu, base_cpu))
                print_row(label, *speeds, f"{speed / base_speed:.0%}", *cpus)


def soak(server, minutes, rounds, fraction):
    with routed(server, fraction) as hub:
        base_speed, _ = median_run(hub, rounds)
        print(f"\nWithout retention: {number(base_speed)} workflows/s.", end=" ")
        print(f"Ended instances are now purged after {RETENTION.seconds} s.")
        hub.client.set_retention(RETENTION)
        print_header("Minute", "workflows/s", "share", "instances", *(f"{t}, MB" for t in TABLES))
        start = time.monotonic()
        for minute in range(1, minutes + 1):
            speeds = [hub.run()[0]]
            while time.monotonic() - start < 60 * minute:
                speeds.append(hub.run()[0])
            speed = statistics.harmonic_mean(speeds)
            kept = hub.one("select count(*) from dtpg.instances")
            sizes = (number(hub.bytes_in(table) / 1e6) for table in TABLES)
            print_row(str(minute), number(speed), f"{speed / base_speed:.0%}", f"{kept:,}", *sizes)
