"""Gets a worker's batches to the scheduler, through refusals, locks and lost connections."""

import time
from collections.abc import Callable, Sequence

import msgspec

from dtpg.model.errors import DatabaseError, DatabaseUnavailableError, DtpgError
from dtpg.model.exchange import Batch, Reply, Report
from dtpg.store.errors import OutcomeUnknownError, is_contention
from dtpg.worker.scheduler.connection import SchedulerConnection
from dtpg.worker.scheduler.outbox import Entry, Notice, Outbox
from dtpg.worker.scheduler.refusals import Refusals

_QUIET_SECONDS = 10.0
_HISTORY = -1
"""Stands for the task in the subject of a history's read."""


class InFlight(msgspec.Struct):
    """A batch that awaits its reply, and the entries that it was made of."""

    entries: list[Entry]
    batch: Batch


class BatchSender:
    """Sends one batch at a time.

    Every entry that it is given ends in `settle`, with `refusals`, or back in the outbox.
    """

    def __init__(
        self,
        connection: SchedulerConnection,
        outbox: Outbox,
        refusals: Refusals,
        settle: Callable[[InFlight, Reply | None], object],
    ) -> None:
        """`settle` gets no reply for a batch that was refused, and then no entries either."""
        self._connection, self._outbox = connection, outbox
        self._refusals, self._settle = refusals, settle
        self._unanswered: set[Entry] = set()
        self.in_flight: InFlight | None = None
        self.last_call: InFlight | None = None
        """Until its reply has come. It may be a part of the batch in flight."""
        self.rejoin_at: float | None = None
        self._quiet_until = self._sent_at = 0.0

    def batch_of(self, entries: list[Entry]) -> Batch:
        batch = Batch(quiet=time.monotonic() < self._quiet_until)
        for entry in entries:
            entry.add_to(batch)
        batch.maintain &= not self._refusals.is_maintenance_split
        self._unanswered.update(entries)
        return batch

    def send(self, entries: list[Entry], batch: Batch) -> None:
        self.in_flight = InFlight(entries, batch)
        self._send(self.in_flight)

    def _send(self, call: InFlight) -> None:
        self.last_call, self._sent_at = call, time.monotonic()
        self._connection.send(call.batch)

    def collect(self) -> None:
        """Wait for the reply to the batch that was sent."""
        assert self.in_flight is not None
        entries, batch = self.in_flight.entries, self.in_flight.batch
        try:
            self._receive(self.in_flight)
        except DatabaseError as error:
            took = time.monotonic() - self._sent_at
            if batch.maintain and not is_contention(error):
                self._refusals.of_maintenance(batch.job, error, took)
            self._settle(InFlight([], batch), None)
            for turn in batch.turns:
                for call in turn.calls:
                    call.eager = False
            is_explained = self.report_apart(entries)
            if not (is_explained or is_contention(error)):
                self._refusals.of_claims(batch, not entries, error, took)
            elif not entries:
                time.sleep(0.5)
        self.in_flight = self.last_call = None

    def _receive(self, call: InFlight) -> None:
        reply = self._connection.receive()
        self.last_call = None
        self._unanswered.difference_update(call.entries)
        self._refusals.answered(call.entries)
        self._settle(call, reply)

    def report_apart(self, entries: list[Entry]) -> bool:
        """Split a batch until the entry that fails it stands alone, so that the others commit.

        Returns whether there was such an entry.
        """
        if not entries:
            return False
        call = InFlight(entries, self.batch_of(entries))
        call.batch.impatient = True
        try:
            self._send(call)
            self._receive(call)
            return False
        except DatabaseError as error:
            self.last_call = None
            if len(entries) == 1:
                self._unanswered.remove(entries[0])
                self._refusals.of_entry(entries[0], error, time.monotonic() - self._sent_at)
                return True
        return any([self.report_apart(part) for part in _split(entries)])  # noqa: C419

    def read_histories(
        self, wanted: Sequence[tuple[int, int, int]]
    ) -> list[tuple[int, int, str | None]]:
        """Raises DatabaseError if the read is refused, or has lost the connection too often."""
        subject, refusals = (wanted[0][0], _HISTORY), self._refusals
        if (loss := refusals.lost_too_often(subject)) is not None:
            raise loss.error
        began = time.monotonic()
        try:
            rows = self._connection.read_histories(wanted)
        except DatabaseUnavailableError as error:
            refusals.count_loss(subject, error, time.monotonic() - began)
            raise
        refusals.clear_losses([subject])
        return rows

    def lose_touch(self, error: DtpgError) -> None:
        """The last call may or may not have committed."""
        self._connection.disconnect()
        if isinstance(error, OutcomeUnknownError):
            # Notifications are only hints, so work goes on without them while they fail.
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
        if (call := self.last_call) is not None and isinstance(error, DatabaseUnavailableError):
            took = time.monotonic() - self._sent_at
            self._refusals.of_lost_call(call.entries, call.batch, error, took)
        self.rejoin_at = time.monotonic() + self._connection.outage.pause_after(error)

    def take_back(self) -> list[Entry]:
        """Leave only activities' outcomes to report. Returns all the entries that there were."""
        unanswered, self._unanswered = self._unanswered, set()
        self.in_flight = self.last_call = None
        return self._outbox.keep_only_outcomes(unanswered)

    def rejoin_soon(self) -> None:
        self.rejoin_at = self.rejoin_at or time.monotonic()

    def rejoin(self, kept: Sequence[Report]) -> None:
        for report in self._connection.reconcile(kept):
            self._outbox.put_off(Notice("releases", report))
        self._connection.outage.end()
        self.rejoin_at = None


def _split(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """A try may last until a timeout, so an entry larger than all the rest goes apart at once."""
    largest = max(entries, key=lambda entry: entry.size)
    if 2 * largest.size > sum(entry.size for entry in entries):
        return [entry for entry in entries if entry is not largest], [largest]
    return entries[: len(entries) // 2], entries[len(entries) // 2 :]
