"""How long `dtpg migrate` locks a large hub of release 0.1."""

import time

import psycopg

from dtpg.store.migrate import migration_sql
from tests.benchmarks.common import verify
from tests.benchmarks.report import number, print_header, print_row
from tests.benchmarks.server import new_database, profiled
from tests.upgrades import freezing

ENDED = 800_000
LIVE = 200_000
# Of the saved hub's instances, those whose work is ready, claimed or parked, and two without any.
LIVE_ORIGINALS = [
    *("pending", "delayed", "stalled", "@vault@v"),
    *("awaiting-activity", "awaiting-retry", "claimed", "awaiting-timer", "suspended"),
]
TABLES = ("orchestrations", "history", "work_items", "timers", "inbox")

_FOUR_TURNS = """
    insert into dtpg.history select key, turn + 2, events from dtpg.history
    where key = (select key from dtpg.orchestrations where instance_id = 'completed');
    update dtpg.orchestrations set turns = 4 where instance_id = 'completed'
"""
# The originals have priority 0. Schema 1 has three ranks for each, in the top byte of a position.
_PRIORITY = "(copy % 19 - 9)"
_FRESH = {
    "key": "copy * 100 + key",
    "instance_id": "instance_id || copy",
    "priority": _PRIORITY,
    "position": f"((position >> 56) - 3 * {_PRIORITY}) << 56 | nextval('dtpg.positions')",
}
_COUNTS = """
    select (select count(*) from dtpg.instances where status = 'completed'),
           (select count(*) from dtpg.instances where status <> 'completed')
               + (select count(*) from dtpg.entities),
           (select count(*) from dtpg.history), (select count(*) from dtpg.work_items)
"""
_WORK = """
    select kind, name, version, priority, worker_id is null, position is null, count(*)
    from dtpg.{} group by 1, 2, 3, 4, 5, 6 order by 1, 2, 3, 4, 5, 6
"""


def multiply(db, instance_ids, copies):
    """Copy these instances, with all their rows, once for each number in `copies`."""
    keys = "select key from dtpg.orchestrations where instance_id = any (%s)"
    listed = ", ".join(str(key) for (key,) in db.execute(keys, [instance_ids]))
    for table in TABLES:
        columns = db.execute(f"select * from dtpg.{table} limit 0").description
        values = ", ".join(_FRESH.get(column.name, column.name) for column in columns)
        db.execute(
            f"""insert into dtpg.{table} overriding system value select {values}
                from generate_series({copies.start}::bigint, {copies.stop - 1}) copy,
                     (select * from dtpg.{table} where key in ({listed}) offset 0) original
                order by copy"""
        )


def fill(url, db, fraction):
    freezing.thaw(url, freezing.RELEASES / "0.1.0")
    db.execute(_FOUR_TURNS)
    ended = range(1, 1 + round(ENDED * fraction))
    live = range(ended.stop, ended.stop + round(LIVE * fraction / len(LIVE_ORIGINALS)))
    multiply(db, ["completed"], ended)
    multiply(db, LIVE_ORIGINALS, live)
    db.execute("vacuum analyze")
    db.execute("checkpoint")


def upgrade(server, fraction):
    with new_database(server.url) as url, psycopg.connect(url, autocommit=True) as db:
        fill(url, db, fraction)
        counts = db.execute(_COUNTS).fetchone()
        work = db.execute(_WORK.format("work_items")).fetchall()
        [size] = db.execute("select pg_database_size(current_database())").fetchone()

        # Nobody else is connected, so it has its locks from its start to its commit.
        statement = migration_sql()
        with profiled(db):
            start = time.perf_counter()
            db.execute(statement)
            seconds = time.perf_counter() - start

        verify(db.execute(_COUNTS).fetchone(), counts)
        verify(db.execute(_WORK.format("items")).fetchall(), work)
    print_header("Ended instances", "live", "turns", "work items", "MB", "locked, s")
    print_row(*(f"{count:,}" for count in counts), number(size / 1e6), number(seconds))
