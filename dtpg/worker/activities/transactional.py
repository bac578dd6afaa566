"""Runs an activity in a transaction that commits with its result."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from dtpg.model.errors import DatabaseUnavailableError, DtpgError, LoginRefusedError
from dtpg.store.errors import LeaseLostError
from dtpg.store.guards import GuardedConnection
from dtpg.store.transactions import Transactions
from dtpg.worker.activities.attempts import Attempt

logger = logging.getLogger("dtpg.activity")

_PAUSE_SECONDS = 0.5
_WARNING_SECONDS = 30.0
_FREE_LOSSES = 5
"""A lost connection spends no attempt, unless it is so frequent that the activity is the cause."""


class Transactional:
    """Each method leaves the attempt failed, committed, or to be handed back."""

    def __init__(self, transactions: Transactions, worker_id: Callable[[], int]) -> None:
        self._transactions, self._worker_id = transactions, worker_id
        self._losses: dict[tuple[int, int, int, int], int] = {}
        self._quiet_until = 0.0

    def run(self, attempt: Attempt, call: Callable[[Attempt], None]) -> None:
        try:
            connection = self._transactions.begin(self._worker_id(), attempt.report())
        except DtpgError as error:
            time.sleep(self._could_not_begin(attempt, error))
            return
        _lend(connection, attempt)
        try:
            call(attempt)
            if self._may_commit(attempt, connection):
                report = attempt.report(attempt.outcome)
                self._transactions.commit(connection, self._worker_id(), report)
                attempt.is_committed = True
        except Exception as error:
            self._could_not_commit(attempt, error)
        finally:
            attempt.connection = None
            self._transactions.end(connection, is_committed=attempt.is_committed)

    async def run_async(self, attempt: Attempt, call: Callable[[Attempt], Awaitable[None]]) -> None:
        try:
            connection = await self._transactions.begin_async(self._worker_id(), attempt.report())
        except DtpgError as error:
            await asyncio.sleep(self._could_not_begin(attempt, error))
            return
        _lend(connection, attempt)
        try:
            await call(attempt)
            if self._may_commit(attempt, connection):
                report = attempt.report(attempt.outcome)
                await self._transactions.commit_async(connection, self._worker_id(), report)
                attempt.is_committed = True
        except Exception as error:
            self._could_not_commit(attempt, error)
        finally:
            attempt.connection = None
            await self._transactions.end_async(connection, is_committed=attempt.is_committed)

    def disconnect(self, attempt: Attempt) -> None:
        """From any thread: take a stale attempt's connection away from its code."""
        if (connection := attempt.connection) is not None:
            self._transactions.disconnect(connection)

    def _could_not_begin(self, attempt: Attempt, error: DtpgError) -> float:
        """Returns how long to wait, so that an outage does not become a busy loop."""
        if not isinstance(error, DatabaseUnavailableError | LoginRefusedError):
            attempt.raised(error)
            return 0
        attempt.is_handed_back = True
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_SECONDS
            logger.warning('Activity "%s" waits for a connection. %s', attempt.hosted.name, error)
        return _PAUSE_SECONDS

    def _may_commit(self, attempt: Attempt, connection: GuardedConnection) -> bool:
        if connection.broken:
            self._lost(attempt, DatabaseUnavailableError("The activity lost its connection."))
        return not (connection.broken or attempt.is_failed or attempt.is_handed_back)

    def _could_not_commit(self, attempt: Attempt, error: Exception) -> None:
        if isinstance(error, LeaseLostError):
            attempt.is_handed_back = True
        elif isinstance(error, DatabaseUnavailableError):
            self._lost(attempt, error)
        else:
            attempt.raised(error)

    def _lost(self, attempt: Attempt, error: DatabaseUnavailableError) -> None:
        """If a commit got through after all, the item is gone and neither report does anything."""
        if len(self._losses) > 10_000:  # of items that have finished since
            self._losses.clear()
        item = attempt.item
        which = (item.key, item.execution, item.task, item.attempt)
        self._losses[which] = losses = self._losses.get(which, 0) + 1
        if losses <= _FREE_LOSSES:
            attempt.is_handed_back = True
        elif not attempt.is_failed:
            attempt.raised(error)


def _lend(connection: GuardedConnection, attempt: Attempt) -> None:
    attempt.connection = connection
    # Saving progress changes the work item, which such a transaction could then not delete.
    attempt.defers_heartbeat = connection.has_fixed_snapshot
