"""A worker's second connection: its heartbeat, and the full looks for work.

It has a thread of its own, which runs no user code. When user code keeps the GIL from it, the
worker's renewer keeps the lease.
"""

import logging
import math
import random
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from queue import Empty

from dtpg.model.errors import ConfigurationError, DtpgError
from dtpg.model.leases import Beat, BeatReply, Lease
from dtpg.store import scheduler
from dtpg.store.errors import LeaseLostError
from dtpg.store.renewing import WARN_SECONDS
from dtpg.store.session import Session
from dtpg.worker.log_limit import LogLimit
from dtpg.worker.messages import BeatAnswered, Borrow, LoopHandle, Signal
from dtpg.worker.scheduler.connection import Outage, SchedulerConnection
from dtpg.worker.scheduler.listener import Listener
from dtpg.worker.scheduler.pins import PinCheck
from dtpg.worker.scheduler.unhosted import UnhostedWork

logger = logging.getLogger("dtpg.worker")

_BEAT_SECONDS = 1.0
_BEAT_TIMEOUT = 3.0
_STAND_IN_SECONDS = 30.0


class Heartbeat:
    """Renews the lease, and looks for the work that no notification has told of."""

    def __init__(
        self,
        connection: SchedulerConnection,
        loop: LoopHandle,
        after_beat: Callable[[Session, Lease], object],
        interrupt_others: Callable[[], object] = lambda: None,
    ) -> None:
        self._settings, self._connection = connection.settings, connection
        self._loop, self._after_beat, self._interrupt_others = loop, after_beat, interrupt_others
        self._outage = Outage(f'The heartbeat of worker "{connection.name}"')
        self._session: Session | None = None
        self._borrowed: Session | None = None
        self._look_at = 0.0
        """The first beat from then on has a look in it."""
        self._poll_at = math.inf
        self._looks: list[float] = []
        """The times at which a look was asked for."""
        self._listener: Listener | None = None
        self._timeout = _BEAT_TIMEOUT
        self._failed_at: float | None = None
        self._has_warned = self._is_borrowing = self._has_timed_out = False
        self._busy_log_limit = LogLimit()
        self._unhosted = UnhostedWork()
        self.pins = PinCheck(loop, lambda: connection.looks.put(0))
        self._is_stopping = threading.Event()
        self.sees_orphans = self._had_orphans = False
        self.is_draining = False
        self.is_beating = threading.Event()
        self.error: DtpgError | None = None
        self.thread = threading.Thread(target=self._run, name="dtpg-heartbeat", daemon=True)

    def stop(self) -> None:
        self._is_stopping.set()
        self._connection.looks.put(0)  # ends a wait for one
        if (session := self._session) is not None:
            session.interrupt()
        self.thread.join(1)

    def _run(self) -> None:
        listen_url, is_standing_in = self._settings.listen_conninfo, False
        while not self._is_stopping.is_set():
            url = self._settings.conninfo if is_standing_in or not listen_url else listen_url
            until = time.monotonic() + _STAND_IN_SECONDS if is_standing_in else math.inf
            was_connected = False
            try:
                with Session(
                    url, self._settings.hub_schema, "dtpg heartbeat", self._timeout
                ) as session:
                    self._session, was_connected = session, True
                    self._serve(session, self._connection.lease, until)
                is_standing_in = False
            except DtpgError as error:
                if self._is_stopping.is_set():
                    return
                self._failed(error, is_by_listen_url=url == listen_url)
                if self._session is not None and was_connected:
                    self._has_timed_out |= self._session.has_timed_out
                elif self.is_beating.is_set():
                    # The loop's connection may work though a new one is refused.
                    self._listener, self._is_borrowing = None, True
                    self._loop.post(Borrow(self._beat_on_borrowed))
                # The lease must not run out merely because the direct route is down.
                is_standing_in = url == listen_url and not was_connected
                self._is_stopping.wait(self._outage.pause_after(error))

    def _failed(self, error: DtpgError, *, is_by_listen_url: bool) -> None:
        self.error = error
        self._failed_at = self._failed_at or time.monotonic()
        # A renewer would fare no better.
        self._connection.on_renewal_attempt(self._connection.lease)
        if isinstance(error, LeaseLostError):
            self._failed_at = None
            self._loop.post(Signal.LEASE_LOST)
            if is_by_listen_url:
                self.error = ConfigurationError(
                    "DTPG_LISTEN_URL must lead to the same database as the database URL."
                )

    @property
    def _is_listening(self) -> bool:
        return self._connection.is_direct or self._listener is not None

    def _beat_on_borrowed(self, session: Session) -> None:
        # A first beat puts reaping off: the server may have restarted, and others be on their way.
        if self._is_borrowing:
            self._beat(session, self._connection.lease, is_first=session is not self._borrowed)
            self._borrowed = session

    def _serve(self, session: Session, lease: Lease, until: float) -> None:
        connection, self._is_borrowing = self._connection, False
        was_direct = connection.is_direct
        self._listener = None if was_direct else self._start_listening(session, lease)
        self._look_at, is_first = 0.0, True
        while lease is connection.lease and connection.is_direct == was_direct:
            began = time.monotonic()
            try:
                self._beat(session, lease, is_first)
            finally:  # a server that is merely slow gets longer next time
                took = time.monotonic() - began
                session.timeout = self._timeout = min(max(_BEAT_TIMEOUT, 3 * took), 45)
            if is_first:
                self._recovered()
            is_first = False
            next_beat = time.monotonic() + _BEAT_SECONDS * random.uniform(0.85, 1)
            if next_beat > until or not self._pass_time(session, lease, next_beat):
                return

    def _pass_time(self, session: Session, lease: Lease, until: float) -> bool:
        """Make the looks that cannot wait for the next beat. Returns False if it must stop."""
        while not self._is_stopping.is_set():
            if (now := time.monotonic()) >= until:
                return True
            if not self._is_listening:  # the sooner after work, the likelier that more follows
                quiet_for = now - self._loop.busy_at
                self._poll_at = min(self._poll_at, now + max(quiet_for / 4, 0.01))
            if self._take_due_looks(now) or now >= self._poll_at:
                self._take_in(lease, scheduler.poll(session, lease), now)
                self.pins.answer_if_asked(session, lease)
            else:
                self._wait(session, lease, min(self._poll_at, until, *self._looks) - now)
        return False

    def _take_due_looks(self, now: float) -> bool:
        while not self._connection.looks.empty():
            self._looks.append(self._connection.looks.get())
        asked, self._looks = self._looks, [due for due in self._looks if due > now]
        return len(asked) > len(self._looks)

    def _wait(self, session: Session, lease: Lease, seconds: float) -> None:
        """Until that time is up, or a look is asked for."""
        looks = self._connection.looks
        if self._listener is None:
            with suppress(Empty):
                self._looks.append(looks.get(timeout=seconds))
            return
        self._listener.follow(session, lease)
        with closing(session.notifications(seconds)) as arriving:
            while looks.empty() and (notification := next(arriving, None)):
                self._listener.hear(*notification)

    def _start_listening(self, session: Session, lease: Lease) -> Listener | None:
        if session.can_listen():
            listener = Listener(self._loop.post, self._connection.looks.put)
            listener.follow(session, lease)
            return listener
        session.ignore_notifications()
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                'Notifications do not reach worker "%s", as behind a transaction pooler, so it '
                "polls. For low latency and quick takeover, set DTPG_LISTEN_URL to a direct "
                "connection.",
                self._connection.name,
            )
        return None

    def _recovered(self) -> None:
        # What left this connection hanging has probably done the same to the others. If it was
        # closed instead, theirs were either closed too or are sound.
        if self._has_timed_out:
            self._interrupt_others()
        if self._failed_at is not None and self._connection.answered_at < self._failed_at:
            self._connection.interrupt()
        self._failed_at, self._has_timed_out = None, False
        self._outage.end()
        self.is_beating.set()

    def _beat(self, session: Session, lease: Lease, is_first: bool) -> None:
        began = time.monotonic()
        running = {
            (one.key, one.execution, one.task, attempt.token): attempt
            for attempt in self._loop.running_attempts()
            for one in [attempt.invocation]
            if not attempt.is_cancelled
        }
        look = self._take_due_looks(began) or began >= self._look_at or self.sees_orphans
        beat = Beat(lease.request_id, session.backend_pid, is_first, look, not self._is_listening)
        beat.find_unhosted = look and self._unhosted.is_due(began)
        beat.running = [attempt.report() for attempt in running.values()]
        beat.draining = self.is_draining
        reply = scheduler.heartbeat(session, lease, beat)
        self._connection.on_renewal_attempt(self._connection.lease)
        if reply.busy_for >= WARN_SECONDS and self._busy_log_limit.allows():
            logger.warning(
                'Worker "%s" was too busy for its heartbeat for %.0f s, and kept its lease. Code '
                "that holds the GIL delays all else in its process: run it in a process pool, or "
                "lower max_activities.",
                *(self._connection.name, reply.busy_for),
            )
        for found in reply.unwanted or ():
            running[found.key, found.execution, found.task, found.token].control.cancel()
        self._after_beat(session, lease)
        self.pins.answer_if_asked(session, lease)
        # For one beat more, since an item that has just been taken back is yet to be claimed.
        self.sees_orphans, self._had_orphans = reply.orphans or self._had_orphans, reply.orphans
        if beat.find_unhosted:
            self._unhosted.saw(reply.unhosted or [], began)
        self._take_in(lease, reply, began)

    def _take_in(self, lease: Lease, reply: BeatReply, began: float) -> None:
        cursors = None
        if reply.ready is not None:
            # An unfiltered worker learns its names from the work that it finds.
            found = {channel: (cursor.kind, cursor.name) for cursor, channel in reply.ready}
            if found.keys() - lease.channels.keys():
                lease.channels = lease.channels | found
            cursors = [cursor for cursor, _ in reply.ready]
            # An old snapshot makes a look slow, since it starts behind every dead row.
            interval, took = self._settings.poll_interval, time.monotonic() - began
            longest = (30 if self._is_listening else 5) * interval
            self._look_at = began + max(0.8 * interval, min(50 * took, longest))
            self._poll_at = began + interval if interval < _BEAT_SECONDS else math.inf
        self._loop.post(BeatAnswered(cursors, reply.due_in, self._is_listening, reply.tenants_wait))
