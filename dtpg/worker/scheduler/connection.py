"""A worker's connection for exchanges, and the lease that it works under."""

import logging
import os
import random
import socket
import time
import uuid
from collections.abc import Callable, Sequence
from queue import SimpleQueue

from dtpg.model.errors import DtpgError
from dtpg.model.exchange import Batch, Reply, Report
from dtpg.model.leases import Declared, Lease, Registration
from dtpg.sealing.sealer import Sealer
from dtpg.settings import Settings
from dtpg.store import scheduler
from dtpg.store.errors import LeaseLostError
from dtpg.store.session import Session
from dtpg.worker.log_limit import LogLimit

logger = logging.getLogger("dtpg.worker")

_OPENING_SECONDS = 5.0
_PING_SECONDS = 5.0


class Outage:
    """Paces attempts to reconnect, and logs why they fail without repeating itself."""

    def __init__(self, subject: str) -> None:
        self._subject = subject
        self._pause = 0.0
        self._log_limit = LogLimit()

    def pause_after(self, error: DtpgError) -> float:
        if self._log_limit.allows():
            logger.warning("%s will keep trying. %s", self._subject, error)
        pause, self._pause = self._pause, min(2 * self._pause or 0.05, 1.0)
        return pause * random.uniform(0.5, 1)

    def end(self) -> None:
        if self._pause:
            logger.info("%s is connected", self._subject)
        self._pause, self._log_limit = 0.0, LogLimit()


class SchedulerConnection:
    """Makes a worker's calls, on a connection that it opens when needed, under its lease."""

    runs_own_code = True
    """The worker's code is in this process or its children, and not behind a gateway."""

    def __init__(
        self,
        settings: Settings,
        name: str,
        filtered: bool,
        declared: Declared,
        operations: dict[str, list[str]] | None = None,
        on_renewal_attempt: Callable[[Lease], object] = lambda _: None,
        labels: dict[str, str] | None = None,
    ) -> None:
        """`on_renewal_attempt` hears that the lease was made or renewed, or could not be."""
        self.name, self.on_renewal_attempt = name, on_renewal_attempt
        self.outage = Outage(f'Worker "{name}"')
        self.settings, self.sealer = settings, Sealer(settings)
        self._registration = Registration(
            str(uuid.uuid4()), name, socket.gethostname(), os.getpid(), filtered, declared
        )
        self._registration.operations = operations or {}
        self._registration.labels = labels or {}
        self.open_session: Session | None = None
        self._has_opening_failed = False
        self._lease: Lease | None = None
        self.answered_at = 0.0
        self.is_direct = False
        """Its last session had no pooler in between, so the loop listens on it."""
        self.looks: SimpleQueue[float] = SimpleQueue()
        """The times at which the heartbeat is asked for a full look."""

    @property
    def lease(self) -> Lease:
        assert self._lease is not None
        return self._lease

    @property
    def session(self) -> Session:
        if self.open_session is None:
            timeout = self.settings.call_timeout
            # Nothing can interrupt the opening, so it gets the whole time only at a second try.
            opening = timeout if self._has_opening_failed else min(timeout, _OPENING_SECONDS)
            self._has_opening_failed = True
            self.open_session = Session(
                self.settings.conninfo, self.settings.hub_schema, "dtpg worker", opening
            )
            self.open_session.timeout, self._has_opening_failed = timeout, False
            self.is_direct = self.open_session.is_direct
            if self.is_direct:
                # The entry points set this path. If it differed, each call would check its plans.
                self.open_session.rows("set search_path = pg_catalog, pg_temp")
            else:
                self.open_session.ignore_notifications()
            self.answered_at = time.monotonic()
        return self.open_session

    def disconnect(self) -> None:
        session, self.open_session = self.open_session, None
        if session is not None:
            session.close()

    def interrupt(self) -> None:
        """From another thread, make the call in progress fail."""
        if (session := self.open_session) is not None:
            session.interrupt()

    def register(self) -> None:
        registration = self._registration
        registration.labels = registration.labels | self.sealer.labels
        registration.backend_pid = self.session.backend_pid
        self._lease = scheduler.register(self.session, registration)
        # For the lease after this one.
        registration.succeeds, registration.request_id = registration.request_id, str(uuid.uuid4())
        self.on_renewal_attempt(self._lease)

    def lend(self, call: Callable[[Session], object]) -> None:
        call(self.session)
        self.answered_at = time.monotonic()

    def ping_if_quiet(self, now: float) -> None:
        """Only a call that gets no answer shows that a listening connection is half open."""
        if self.is_direct and now > self.answered_at + _PING_SECONDS:
            self.session.timeout = _PING_SECONDS
            self.lend(lambda session: session.rows(""))
            self.session.timeout = self.settings.call_timeout

    def send(self, batch: Batch) -> None:
        scheduler.send_batch(self.session, self.lease, batch)

    def receive(self) -> Reply:
        reply = scheduler.receive_reply(self.session)
        self.answered_at = time.monotonic()
        return reply

    def read_histories(
        self, wanted: Sequence[tuple[int, int, int]]
    ) -> list[tuple[int, int, str | None]]:
        return scheduler.read_histories(self.session, wanted)

    def reconcile(self, kept: Sequence[Report]) -> list[Report]:
        """Give back all but those claims. Returns those that must be released later."""
        try:
            return scheduler.reconcile(self.session, self.lease, kept)
        except LeaseLostError:
            logger.warning('Worker "%s" was taken for dead, and registers anew', self.name)
            self.register()
            return []

    def leave(self) -> None:
        """Give back what is held, if the server can be reached. Else the lease runs out."""
        try:
            for _ in range(20):
                if self._lease is None or scheduler.unregister(self.session, self._lease):
                    break
                time.sleep(0.05)
        except LeaseLostError:
            pass
        except DtpgError as error:
            logger.warning('Worker "%s" could not sign off. %s', self.name, error)
        finally:
            self.disconnect()
