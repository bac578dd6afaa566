"""The faults. Each strikes only processes that the run has started."""

import os
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg

import dtpg
from dtpg.store.connect import connect
from dtpg.store.sandbox import changed_url
from tests.faults.chaos import sealing
from tests.faults.chaos.workflows import BUSY, HOSTED
from tests.processes.support import child_pids, has_ended
from tests.support import wire
from tests.support.programs import eventually

_PROGRAM = Path(__file__).with_name("workflows.py")


class Faults:
    """Each role has a worker that is killed now and then, and a veteran that never is.

    The busy worker connects past the proxy, so only the server's outages reach it.
    """

    def __init__(self, server, proxy, folder, random):
        self._server, self._proxy, self._folder, self._random = server, proxy, folder, random
        roles = sorted(HOSTED.keys() - {BUSY})
        self.veterans = {role: self._spawn(role, proxy.url, "old") for role in roles}
        self._recruits = {role: self._spawn(role, proxy.url) for role in roles}
        self._busy = self._spawn(BUSY, changed_url(server.url, application_name=BUSY))
        if sealing.is_on():
            keyless = {sealing.KEYS: None}
            self.veterans["keyless"] = self._spawn("orchestrator", proxy.url, "old", keyless)
        self.struck = Counter()
        self.exited = []
        """Workers that ended by themselves."""

    def strike(self, only=None):
        weights = {
            self.kill: 3,
            self.drain: 2,
            self.freeze: 4,
            self.crash_server: 1,
            self.restart_server: 1,
            self.cut_connections: 2,
            self.end_a_backend: 2,
            self.lose_replies: 4,
            self.swallow: 1,
            self.interrupt_store: 2 * sealing.is_on(),
        }
        [fault] = (
            [getattr(self, only)]
            if only
            else self._random.choices(list(weights), list(weights.values()))
        )
        self.exited += [p.args[-1] for p in (*self._workers(), self._busy) if p.poll() is not None]
        fault()
        self.struck[fault.__name__] += 1

    def kill(self):
        self._replace(signal.SIGKILL)

    def drain(self):
        self._replace(signal.SIGTERM)

    def kill_children(self, pids):
        """Those of them that are still a worker's."""
        for process in self._workers():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                for pid in pids & child_pids(process.pid):
                    os.kill(pid, signal.SIGKILL)

    def freeze(self):
        """Stop a worker while others do its work. Its lease is aged, to save a minute."""
        process = self._random.choice(self._workers())
        process.send_signal(signal.SIGSTOP)
        try:
            with connect(self._server.url) as db, connect(self._server.url) as guard:
                db.execute(
                    "update dtpg._workers set seen_at = seen_at - interval '2 minutes' "
                    "where pid = %s",
                    [process.pid],
                )
                # Unlike a worker, this reaps just after an outage too. It spares a locked lease.
                with guard.transaction():
                    guard.execute("select from dtpg._workers where name = %s for update", [BUSY])
                    db.execute("select dtpg.reap()")
            time.sleep(self._random.uniform(0.2, 0.8))
        finally:
            process.send_signal(signal.SIGCONT)

    def crash_server(self):
        self._server.crash()
        time.sleep(self._random.uniform(0, 1))
        self._server.start()

    def restart_server(self):
        self._server.stop()
        self._server.start()

    def cut_connections(self):
        self._proxy.cut()

    def end_a_backend(self):
        with connect(self._server.url) as db:
            pids = db.execute(
                "select pid from pg_stat_activity where application_name like 'dtpg %' order by pid"
            ).fetchall()
            if pids:
                db.execute("select pg_terminate_backend(%s)", self._random.choice(pids))

    def lose_replies(self):
        words = [
            wire.TURN,
            wire.REPORT,
            wire.STEPS,
            "dtpg.submit",
            '"maintain"',
            "close dtpg_guard",
        ]
        for word in self._random.sample(words, 2):
            self._random.choice([self._proxy.lose_reply, self._proxy.lose_request])(word)

    def swallow(self):
        self._proxy.swallow()
        time.sleep(self._random.uniform(0, 1))
        self._proxy.recover()

    def interrupt_store(self):
        sealing.interrupt_store(self._folder, self._random.uniform(0.2, 1.5))

    def outlast_the_busy_lease(self):
        """Bring the busy worker's lease near its end, and wait until it is renewed or reaped."""
        age = "update dtpg._workers set seen_at = now() - interval '45 s' where name = %s"
        stale = "select from dtpg._workers where name = %s and seen_at < now() - interval '45 s'"
        for _ in range(2):  # since a heartbeat may have been under way
            self._count_busy(age)
            while self._count_busy(stale):
                time.sleep(0.25)

    def _count_busy(self, query):
        def count():
            with (
                suppress(dtpg.DtpgError, psycopg.OperationalError),
                connect(self._server.url) as db,
            ):
                return [db.execute(query, [BUSY]).rowcount]
            return None  # the server is down

        return eventually(count)[0]

    def memory(self):
        """Each veteran's resident megabytes."""
        return {
            role: psutil.Process(found.pid).memory_info().rss >> 20
            for role, found in self.veterans.items()
        }

    def close(self):
        for process in (*self._workers(), self._busy):
            process.kill()
            process.wait()

    def _workers(self):
        return [*self.veterans.values(), *self._recruits.values()]

    def _replace(self, number):
        role = self._random.choice(sorted(self._recruits))
        old, self._recruits[role] = self._recruits[role], self._spawn(role, self._proxy.url)
        children = child_pids(old.pid) if old.poll() is None else ()
        old.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            old.wait(20)
        if old.poll() is None:
            self.exited.append(f"{role}, which did not end when told to")
            old.kill()
            old.wait()
        eventually(lambda: all(map(has_ended, children)))

    def _spawn(self, role, url, site="new", variables=None):
        env = (
            os.environ
            | (sealing.rotated() if site == "new" else variables or {})
            | {"DTPG_DATABASE_URL": url, "DTPG_LISTEN_URL": "", "DTPG_LABELS": f"site={site}"}
        )
        with (self._folder / f"{role}.log").open("a") as log:
            return subprocess.Popen(
                [sys.executable, _PROGRAM, role],
                env={name: value for name, value in env.items() if value is not None},
                cwd=self._folder,
                stdout=log,
                stderr=log,
            )
