"""Lets an idle loop's thread run a lone activity, which spares a step two wake-ups.

Nothing waits for that activity. A message or a notification has another thread take the loop over
at once, and the standby's next tick does so before any of the loop's timers is due.
"""

import select
import threading
from collections.abc import Callable

from dtpg.store.session import Session
from dtpg.worker import django_connections
from dtpg.worker.activities.attempts import Attempt
from dtpg.worker.messages import Inbound, InboundQueue
from dtpg.worker.orchestrations.turns import DeposedError
from dtpg.worker.pools import Threads

_TICK_SECONDS = 0.2


class Standby:
    """Starts threaded activities for the loop, and watches in its place while it runs one."""

    def __init__(self, threads: Threads, inbound: InboundQueue, lead: Callable[[], object]) -> None:
        """`lead` has another thread run the loop."""
        self._threads, self._inbound, self._lead = threads, inbound, lead
        self.jobs: list[Callable[[], object]] = []
        """They wait until the loop has sent what it can, or their thread would delay the server."""
        self._lock = threading.Lock()
        self._away: tuple[int, int] | None = None
        """The loop's thread and its socket, while that thread runs a job."""
        self._is_closed = False
        # Unlike poll, epoll can be given a socket without waking the thread that waits.
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        if self._epoll is not None:
            threading.Thread(target=self._watch, name="dtpg-standby", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True

    def start_jobs(self, idle_for: float, session: Session | None) -> None:
        """Raises DeposedError if this thread has run a job, and lost the loop meanwhile."""
        jobs = self.jobs.copy()
        self.jobs.clear()
        has_time = idle_for > _TICK_SECONDS and len(jobs) == 1 and not self._is_closed
        # Django's connections are closed when their thread ends, which the loop's never does.
        may_run_here = has_time and not django_connections.is_in_use()
        if not (may_run_here and self._epoll and session) or session.has_notifications:
            self._threads.submit(jobs)
            return
        with self._lock:
            self._away = away = threading.get_ident(), session.socket
            self._inbound.on_put = self._on_put
            self._epoll.register(session.socket, select.EPOLLIN)
        try:
            if self._inbound.messages:
                self._take_over()
            jobs[0]()
        finally:
            if not self._end_absence(away):
                raise DeposedError

    def _on_put(self, message: Inbound) -> None:
        away = self._away
        is_own_outcome = away and away[0] == threading.get_ident() and type(message) is Attempt
        if not is_own_outcome:
            self._take_over()

    def _take_over(self) -> None:
        if (away := self._away) and self._end_absence(away):
            self._lead()

    def _end_absence(self, away: tuple[int, int]) -> bool:
        """Returns True to the one caller that is to go on with the loop."""
        with self._lock:
            if self._away is not away or self._epoll is None:
                return False
            self._away = self._inbound.on_put = None
            self._epoll.unregister(away[1])
            return True

    def _watch(self) -> None:
        assert self._epoll is not None
        with self._epoll as epoll:
            while not self._is_closed:
                epoll.poll(_TICK_SECONDS)
                self._take_over()
