"""Every feature through every interface that has it, at one size and at ten times that size."""

import contextlib
import statistics
import time

import psycopg

import dtpg
from dtpg.store.migrate import migrate
from tests.benchmarks import features
from tests.benchmarks.common import verify
from tests.benchmarks.interfaces import CALLERS, INTERFACES
from tests.benchmarks.processes import Meter, cpu_seconds, running
from tests.benchmarks.report import number, print_header, print_row
from tests.benchmarks.server import new_database, profiled

FEATURES = [*features.FEATURES, "worker"]
IDLE_SECONDS = 10


class Hub:
    def __init__(self, url, db, client, meter):
        self.url, self.db, self.client, self.meter = url, db, client, meter

    def count(self, rows):
        return self.db.execute(f"select count(*) from {rows}").fetchone()[0]

    def empty(self):
        tables = (
            "_instances history work_items timers inbox sends receipts critical_sections "
            "_limits admitted _schedules promised_events"
        )
        # Not truncate, whose locks could deadlock with the worker's.
        self.db.execute("; ".join(f"delete from dtpg.{table}" for table in tables.split()))
        self.db.execute("vacuum " + ", ".join(f"dtpg.{table}" for table in tables.split()))


@contextlib.contextmanager
def new_hub(server):
    with new_database(server.url) as url:
        migrate(url)
        with (
            running(url, "wide_worker") as worker,
            psycopg.connect(url, autocommit=True) as db,
            dtpg.Client(url) as client,
        ):
            yield Hub(url, db, client, Meter(server.process, [worker]))


def measure(hub, feature, interface, n):
    """Its seconds, each side's CPU seconds, and the worker's megabytes."""
    with contextlib.closing(INTERFACES[interface](hub.url)) as via:
        feature.measure(hub, via, n)
    hub.empty()
    return hub.meter.seconds, hub.meter.cpu, hub.meter.workers[0].memory_info().rss / 1e6


def print_feature(hub, name, interfaces, fraction):
    feature = features.FEATURES[name]
    sizes = {
        each: 1
        if each == "CLI" and feature.is_command_each
        else round(feature.size * fraction) or 1
        for each in interfaces
        if hasattr(INTERFACES[each], feature.needs)
    }
    measure(hub, feature, "Client", 2)  # warms up the worker
    # All the small runs come first, since a process seldom gives memory back.
    smalls = {interface: measure(hub, feature, interface, n) for interface, n in sizes.items()}
    for interface, n in sizes.items():
        small, _, small_memory = smalls[interface]
        with profiled(hub.db):
            large, cpu, memory = measure(hub, feature, interface, 10 * n)
        print_row(
            name,
            interface,
            f"{n:,} {feature.counts}",
            number(1000 * small),
            number(1000 * large),
            f"{large / small:.1f}",
            " / ".join(f"{1000 * max(0, seconds):,.0f}" for seconds in cpu.values()),
            f"{small_memory:.0f}, {memory:.0f}",
        )


def print_worker(hub):
    def transactions():
        query = """select xact_commit + xact_rollback from pg_stat_database
                   where datname = current_database()"""
        return hub.db.execute(query).fetchone()[0]

    verify(features.outputs(hub, hub.client.schedule_many("echo", [1])), [1])
    time.sleep(11)  # Postgres may hold back a quiet backend's counters for 10 s
    before = transactions()
    with hub.meter:
        time.sleep(IDLE_SECONDS)
    rate = (transactions() - before - 1) / IDLE_SECONDS

    def start():
        began = time.perf_counter()
        with running(hub.url, "crowd", 0, 1, 4) as worker:
            return time.perf_counter() - began, cpu_seconds(worker), worker.memory_info().rss / 1e6

    starts = [start() for _ in range(5)]
    seconds, cpu, megabytes = map(statistics.median, zip(*starts, strict=True))
    print_header("A worker", "")
    print_row("From launching Python to being registered, s", number(seconds))
    print_row("CPU time of that, s", number(cpu))
    print_row("Resident memory, MB", number(megabytes))
    print_row("Idle, share of a core", f"{hub.meter.cpu['workers'] / hub.meter.seconds:.1%}")
    print_row("Idle, transactions/s", number(rate))


def wide(server, names, interfaces, fraction):
    print(f"\nSingle requests come from {CALLERS} threads or tasks, or one by one in SQL and CLI.")
    if timed := [name for name in names if name != "worker"]:
        large = [
            "10 N, ms",
            "growth",
            "CPU ms of client / worker / database",
            "worker MB, N and 10 N",
        ]
        print_header("Feature", "Interface", "N", "N, ms", *large)
    for name in timed:
        with new_hub(server) as hub:
            print_feature(hub, name, interfaces, fraction)
    if "worker" in names:
        with new_hub(server) as hub:
            print_worker(hub)
