"""A worker that is nothing but calls into sql/, so that a test can tell the scheduler anything."""

import json
import uuid
from datetime import timedelta

import pytest

from dtpg.model.exchange import (
    Batch,
    Call,
    Cursor,
    Report,
    Slots,
    Turn,
    decode_activities,
    decode_claimed_turns,
)
from dtpg.model.leases import Beat, Registration
from dtpg.store import scheduler
from dtpg.store.session import Session

LEASE = timedelta(seconds=61)


class DirectWorker:
    def __init__(self, url, name="direct", filtered=True, labels=(), **filters):
        """Each filter is a list of names, or of versions by name."""
        declared = {
            kind: names if isinstance(names, dict) else {name: [] for name in names}
            for kind, names in filters.items()
        }
        self.session = Session(url, "dtpg", "test", 30)
        registration = Registration(str(uuid.uuid4()), name, "host", 1, filtered, declared)
        registration.labels = dict(labels)
        self.lease = scheduler.register(self.session, registration)

    def exchange(self, **parts):
        return scheduler.exchange(self.session, self.lease, Batch(**parts))

    def beat(self, **fields):
        beat = Beat(self.lease.request_id, self.session.backend_pid, **fields)
        return scheduler.heartbeat(self.session, self.lease, beat)

    def look(self):
        return [cursor for cursor, _ in self.beat(look=True).ready]

    def ask(self, kind, name, slots=1, version=""):
        """Ask every queue of a name, whatever the filters say. Returns each item's Report."""
        return self.claim(self.cursors(kind, name, version), Slots(**{kind: slots}))

    def cursors(self, kind, name, version="", history=None):
        """Made up, from the beginning of each queue. The scheduler trusts none of their fields."""
        rows = self.session.rows("select id, kind, name, version, history from dtpg.queues")
        return [
            Cursor(row[0], 0, kind, name, False, False)
            for row in rows
            if row[1:4] == (kind, name, version) and history in (None, row[4])
        ]

    def claim(self, wanted, slots):
        reply = self.exchange(wanted=wanted, slots=slots)
        reports = []
        for claims in reply.claims or ():
            if claims.cursor.kind == "activity":
                found = [(i.key, i.execution, i.task) for i in decode_activities(claims.items)]
            else:
                found = [(i.key, 0, 0) for i in decode_claimed_turns(claims.items)]
            reports += [Report(*item, reply.token) for item in found]
        return reports

    def complete(self, claim, result):
        report = Report(claim.key, claim.execution, claim.task, claim.token, json.dumps(result))
        return self.exchange(results=[report])

    def turn(self, claim, *, folded=(), **fields):
        return self.exchange(
            turns=[Turn(claim.key, claim.token, events="[]", folded=list(folded), **fields)]
        )

    def buffers(self, **parts):
        """Make an exchange, and return how many pages it touched."""
        self.session.send(
            b"explain (analyze, buffers, format json) select dtpg.apply_batch($1, $2, $3, $4)",
            scheduler.batch_parameters(self.lease, Batch(**parts)),
            (0, 0, 0, 1),
        )
        [plan] = json.loads(self.session.receive())
        return plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]


class Direct:
    def __init__(self, hub):
        self.hub = hub
        self._workers = []
        self._orchestrator = None

    def worker(self, *arguments, **filters):
        self._workers.append(DirectWorker(self.hub.url, *arguments, **filters))
        return self._workers[-1]

    def schedule(self, name, count=1, version="", **fields):
        """Make pending activities, through a first turn of a new instance. Returns its id."""
        self._orchestrator = self._orchestrator or self.worker("parent", orchestration=["parent"])
        instance_id = self.hub.start("parent")
        [claim] = self._orchestrator.claim(
            self._orchestrator.cursors("orchestration", "parent", history="none"),
            Slots(orchestration=1),
        )
        calls = [Call(task + 1, name, version, **fields) for task in range(count)]
        self._orchestrator.turn(claim, calls=calls)
        return instance_id

    def silence(self, worker, since=LEASE):
        """Make a worker's last heartbeat that old."""
        self.hub.rows(
            "update dtpg._workers set seen_at = dtpg.now() - %s where worker_id = %s",
            since,
            worker.lease.worker_id,
        )

    def reap(self):
        self.hub.rows("select dtpg.reap()")

    def results(self):
        query = "select payload::json from dtpg.inbox where type = 'completed' order by id"
        return [payload for (payload,) in self.hub.rows(query)]


@pytest.fixture
def direct(hub):
    made = Direct(hub)
    yield made
    for worker in made._workers:
        worker.session.close()
