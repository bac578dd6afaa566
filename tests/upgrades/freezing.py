"""`make freeze-release`: saves a hub with live instances of every kind, and loads it again.

A hub is saved as its revision and its rows, which any version of PostgreSQL can load.
"""

import hashlib
import json
import runpy
import shutil
import socket
import sys
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import dtpg
from dtpg.local import LocalServer
from dtpg.store.connect import connect
from dtpg.store.migrate import VERSION_TABLE, migrate
from migrations.generate import latest_sql, release_of, revision_files
from tests.support import ROOT
from tests.support.direct import DirectWorker
from tests.support.hub import Hub
from tests.support.programs import eventually
from tests.upgrades import workflows

RELEASES = Path(__file__).with_name("releases")

# Each instance's input, and what it is left waiting for.
_WAITING = {
    "awaiting-activity": ("unhosted", "activity", "unhosted"),
    "awaiting-retry": ("retry", "activity", "flaky"),
    "awaiting-timer": ("timer", "timer", None),
    "awaiting-event": ("event", "event", "go"),
    "awaiting-child": ("child", "orchestration", "workflow"),
    "awaiting-entity": ("entity", "entity", "vault"),
    "holding-lock": ("hold", "event", "go"),
    "awaiting-lock": ("lock", "lock", "account"),
    "suspended": ("event", "event", "go"),
    "stalled": ("event", "event", "go"),
    "continued": ("continue", "event", "go"),
    "claimed": ("abandoned", "activity", "abandoned"),
    "unrelayed": ("event", "event", "go"),
}


def freeze(url, folder):
    """Fill an empty database, and save it in a new folder."""
    migrate(url)
    with Hub(url) as hub:
        _leave_waiting(hub)
        _stall(hub)
        _leave_without_workers(hub)
        saved = json.dumps(_contents(hub), indent=1)
    # Stack traces and leases name the machine that made them.
    saved = saved.replace(str(ROOT), "/dtpg").replace(f"\\t{socket.gethostname()}\\t", "\\thost\\t")
    folder.mkdir(parents=True)
    (folder / "hub.json").write_text(f"{saved}\n")
    shutil.copy(workflows.__file__, folder)


def thaw(url, folder):
    """Make an empty database what the frozen one was, at the revision that it had."""
    saved = read(folder)
    migrate(url, until=saved["revision"])
    with connect(url) as connection, connection.transaction():
        connection.execute("set local session_replication_role = replica")  # any order of tables
        for table, rows in saved["tables"].items():
            connection.execute(f"delete from dtpg.{table}")
            with connection.cursor().copy(f"copy dtpg.{table} from stdin") as copy:
                copy.write("".join(rows))
        for sequence, value in saved["sequences"].items():
            connection.execute("select setval(%s, %s)", [f"dtpg.{sequence}", value])


def finish(url, folder):
    """Run a thawed hub to its end, with the code that was frozen with it."""
    with Hub(url) as hub:
        # The story goes on from where it stopped, whatever today's date is.
        hub._clock.advance(datetime.fromisoformat(read(folder)["frozen_at"]) - hub.now)
        hub.rows("update dtpg._workers set seen_at = dtpg.now() - interval '1 hour'")
        hub.rows("select dtpg.reap()")  # as any worker would, five seconds after its start
        runpy.run_path(str(folder / "workflows.py"))["finish"](hub)
        assert [hub.count(table) for table in ("work_items", "timers", "sends")] == [0, 0, 0]


def read(folder):
    return json.loads((folder / "hub.json").read_text())


def revision_digests():
    return {
        path.name: hashlib.sha256(path.read_text(encoding="utf-8").encode()).hexdigest()
        for path in revision_files()
    }


def _leave_waiting(hub):
    def repaired(ctx, _):
        raise ValueError("not repaired yet")

    worker = dtpg.Worker(name="frozen")
    worker.add_orchestrator(workflows.workflow)
    for activity in (workflows.echo, workflows.flaky, repaired):
        worker.add_activity(activity)
    worker.add_entity(workflows.counter, "account")
    hub.host(worker)

    for instance_id, (then, kind, name) in _WAITING.items():
        hub.start("workflow", then, instance_id=instance_id)
        hub.waiting_for(instance_id, kind, name)
    eventually(lambda: hub.waiting_for("awaiting-retry", "activity", "flaky").last_failure)
    eventually(lambda: hub.state("child"))
    hub.waiting_for("child", "event")
    assert hub.wait(hub.start("workflow", "repaired", instance_id="failed")).failure_details
    hub.output(hub.start("workflow", instance_id="completed"))
    hub.client.suspend_orchestration("suspended")
    hub.client.raise_orchestration_event("suspended", "go", data="early")
    worker.stop()


def _stall(hub):
    async def workflow(ctx, _):
        await ctx.create_timer(workflows.DAY)

    bad_deploy = hub.serve(workflow, name="frozen")
    hub.client.raise_orchestration_event("stalled", "go", data="early")
    eventually(lambda: hub.state("stalled").stalled_reason)
    bad_deploy.stop()
    assert hub.value("select count(stalled_reason) from dtpg.instances") == 1


def _leave_without_workers(hub):
    dead = DirectWorker(hub.url, "dead", activity=["abandoned"])
    assert dead.ask("activity", "abandoned")
    dead.session.close()
    hub.start("workflow", instance_id="pending")
    hub.start("workflow", instance_id="delayed", start_at=hub.now + workflows.DAY)
    hub.rows("""select dtpg.raise_event('unrelayed', 'go', '"unrelayed"')""")
    hub.rows("select dtpg.signal_entity('account', 'tally', 'add', '1')")
    hub.client.signal_entity(workflows.TALLY, "add", 2, hub.now + workflows.DAY, connection=hub.db)
    assert hub.count("sends") == 3


def _contents(hub):
    tables = {}
    for (table,) in hub.rows(
        "select tablename from pg_tables where schemaname = 'dtpg' and tablename <> %s order by 1",
        VERSION_TABLE,
    ):
        with hub.db.cursor().copy(f"copy dtpg.{table} to stdout") as copy:
            tables[table] = [bytes(row).decode() for row in copy]
    sequences = """select sequencename, last_value from pg_sequences
        where schemaname = 'dtpg' and last_value is not null order by 1"""
    return {
        "revision": hub.value(f"select version_num from dtpg.{VERSION_TABLE}"),
        "digests": revision_digests(),
        "frozen_at": hub.now.isoformat(),
        "sequences": dict(hub.rows(sequences)),
        "tables": tables,
    }


def main():
    folder = RELEASES / version("dtpg")
    if folder.exists():
        sys.exit(f"{folder} exists. Raise the version in pyproject.toml, or delete the folder.")
    latest = revision_files()[-1]
    if not release_of(latest) and latest.read_text(encoding="utf-8") != latest_sql():
        sys.exit("The migration is behind sql/: run `make migration`.")
    with LocalServer() as server:
        freeze(server.url, folder)
    print(f"Wrote {folder}")


if __name__ == "__main__":
    main()
