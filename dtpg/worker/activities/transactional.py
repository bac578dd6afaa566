"""Runs an activity in a transaction that commits with its result."""

import asyncio
import logging
import time
from collections.abc import Callable

from dtpg.model.errors import DatabaseUnavailableError, DtpgError, LoginRefusedError
from dtpg.model.exchange import unread_for
from dtpg.model.leases import Lease
from dtpg.sealing.sealer import Sealer
from dtpg.store.attempts import end_stale_transactions, lost_claims
from dtpg.store.errors import LeaseLostError
from dtpg.store.guards import GuardedAsync
from dtpg.store.session import Session
from dtpg.store.transactions import Transactions
from dtpg.worker.activities.attempts import HANDED_BACK, Attempt, Ending, Outcome
from dtpg.worker.activities.executors import Call
from dtpg.worker.activities.stopping import pause
from dtpg.worker.log_limit import LogLimit

logger = logging.getLogger("dtpg.activity")

_PAUSE_SECONDS = 0.5
"""Before an attempt that got no connection is handed back, so that an outage is no busy loop."""
_FREE_LOSSES = 5
"""A lost connection spends no attempt, unless it is so frequent that the activity is the cause."""
_CHECK_SECONDS = 10.0
_COMMITTED = Outcome(Ending.COMMITTED)


class _UnsealedError(Exception):
    """The codec or the payload store has failed, which is no fault of the activity's."""


class Transactional:
    """Wraps calls of activities in transactions. No result leaves it uncommitted."""

    def __init__(
        self,
        call: Call,
        transactions: Transactions,
        worker_id: Callable[[], int],
        on_early_end: Callable[[Attempt], object],
        sealer: Sealer,
    ) -> None:
        """`on_early_end` hears of an attempt that goes on without its connection."""
        self._call, self._transactions, self._sealer = call, transactions, sealer
        self._worker_id, self._on_early_end = worker_id, on_early_end
        self._open: set[Attempt] = set()
        """Each attempt's own thread adds and removes it. The heartbeat's reads a copy."""
        self._stale = StaleTransactions()
        self._losses: dict[tuple[int, int, int, int], int] = {}
        self._log_limit = LogLimit()

    async def call(self, attempt: Attempt) -> Outcome:
        pool, is_async = self._transactions, attempt.hosted.is_async
        try:
            claim = self._worker_id(), attempt.report()
            connection = await pool.begin_async(*claim) if is_async else pool.begin(*claim)
        except (DatabaseUnavailableError, LoginRefusedError) as error:
            if self._log_limit.allows():
                name = attempt.hosted.name
                logger.warning('Activity "%s" waits for a connection. %s', name, error)
            await pause(_PAUSE_SECONDS, is_async)
            return HANDED_BACK
        except DtpgError as error:
            return attempt.failure(error)
        attempt.control.connection, outcome = connection, HANDED_BACK
        self._open.add(attempt)
        try:
            outcome = await self._call(attempt)
            if connection.broken:
                raise DatabaseUnavailableError("The activity lost its connection.")
            if outcome.ending is Ending.RETURNED:
                stored = await self._sealed(outcome.payload, is_async)
                result = self._worker_id(), attempt.report(stored)
                if isinstance(connection, GuardedAsync):
                    await pool.commit_async(connection, *result)
                else:
                    pool.commit(connection, *result)
                outcome = _COMMITTED
        except _UnsealedError as error:
            if self._log_limit.allows("unsealed"):
                logger.warning('Activity "%s" will run again. %s', attempt.hosted.name, error)
            outcome = Outcome(Ending.HANDED_BACK, unread_for(str(error)))
        except DatabaseUnavailableError as error:
            outcome = self._lost(attempt, outcome, error)
        except Exception as error:
            outcome = HANDED_BACK if isinstance(error, LeaseLostError) else attempt.failure(error)
        finally:
            attempt.control.connection = None
            if isinstance(connection, GuardedAsync):
                await pool.end_async(connection, is_committed=outcome is _COMMITTED)
            else:
                pool.end(connection, is_committed=outcome is _COMMITTED)
            self._open.discard(attempt)
        if attempt.is_cancelled:  # it may now wait long for its threads
            self._on_early_end(attempt)
        return outcome

    async def _sealed(self, result: str | None, is_async: bool) -> str | None:
        """It does not wait out an outage, since the transaction holds the application's locks."""
        if result is None:
            return None
        try:
            if is_async and self._sealer.blocks_to_seal(result):
                return await asyncio.to_thread(self._sealer.seal, result)
            return self._sealer.seal(result)
        except DtpgError as error:
            raise _UnsealedError(f"Its result cannot be stored. {error}") from None

    def end_stale(self, session: Session, lease: Lease) -> None:
        """After a heartbeat, take their connections from the attempts that have lost their claims.

        A cancelled attempt that still has its claim may yet commit.
        """
        if cancelled := [found for found in self._open.copy() if found.is_cancelled]:
            for place in lost_claims(session, lease, [found.report() for found in cancelled]):
                attempt = cancelled[place]
                if (connection := attempt.control.connection) is not None:
                    self._transactions.disconnect(connection)
                self._open.discard(attempt)
                self._on_early_end(attempt)
                self._stale.expect()
        self._stale.end_if_due(session, self._open.copy())

    def _lost(self, attempt: Attempt, outcome: Outcome, error: Exception) -> Outcome:
        """If a commit got through after all, the item is gone and neither report does anything."""
        if len(self._losses) > 10_000:  # of items that have finished since
            self._losses.clear()
        invocation = attempt.invocation
        which = (invocation.key, invocation.execution, invocation.task, invocation.attempt)
        self._losses[which] = losses = self._losses.get(which, 0) + 1
        if losses <= _FREE_LOSSES:
            return HANDED_BACK
        return attempt.failure(error) if outcome.ending is Ending.RETURNED else outcome


class StaleTransactions:
    """Has the scheduler end the transactions of attempts that are over, whoever began them.

    It does so now and then, and at each beat while one may be in the way.
    """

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
            logging.getLogger("dtpg.worker").warning(
                "Backend %d holds the transaction of an attempt that is over, and this worker's "
                "role may not end it. Run `select pg_terminate_backend(%d)`, and grant "
                "pg_signal_backend to the owner of the hub's schema.",
                *(pid, pid),
            )
        self._refused = refused
