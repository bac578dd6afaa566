"""A worker's share of ending stale transactions. See sql/functions/stale_transactions.sql."""

import logging
import time

from dtpg.store.attempts import end_stale_transactions
from dtpg.store.session import Session
from dtpg.worker.activities.attempts import Attempt

logger = logging.getLogger("dtpg.worker")

_CHECK_SECONDS = 10.0


class StaleTransactions:
    """Has the scheduler end them now and then, and at each beat while one may be in the way."""

    def __init__(self) -> None:
        self._due_at = 0.0
        self._were_open: set[Attempt] = set()
        self._refused: set[int] = set()

    def expect(self) -> None:
        """One of this worker's own has become stale."""
        self._due_at = 0.0

    def end_if_due(self, session: Session, now_open: set[Attempt]) -> None:
        # A transaction that has lasted a whole beat may be waiting for a stale one's lock.
        may_be_blocked = not now_open.isdisjoint(self._were_open)
        self._were_open = now_open
        if not may_be_blocked and time.monotonic() < self._due_at:
            return
        refused = end_stale_transactions(session)
        self._due_at = time.monotonic() + _CHECK_SECONDS
        for pid in refused - self._refused:
            logger.warning(
                "Backend %d holds the transaction of an attempt that is over, and this worker's "
                "role may not end it. Run `select pg_terminate_backend(%d)`, and grant "
                "pg_signal_backend to the owner of the hub's schema.",
                *(pid, pid),
            )
        self._refused = refused
