"""Keeps a worker going through refusals, locks and lost connections.

Whatever may be at fault gets a call of its own, so that a refusal can only be its own. It is then
shown and kept apart, and the rest goes on.
"""

import logging
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, get_args

from dtpg.model.errors import DatabaseError, DatabaseUnavailableError, DtpgError
from dtpg.model.exchange import Batch, Job, JobName, Refusal, Reply, Report
from dtpg.model.failures import encode_failure
from dtpg.store.errors import OutcomeUnknownError, explain_refusal, is_bad_data, is_contention
from dtpg.worker.activities.attempts import Ending, Outcome
from dtpg.worker.ledger import SMALL_BYTES
from dtpg.worker.log_limit import LogLimit
from dtpg.worker.scheduler.connection import SchedulerConnection
from dtpg.worker.scheduler.outbox import (
    Entry,
    InFlight,
    Notice,
    Outbox,
    OutcomeEntry,
    Subject,
    TurnEntry,
)
from dtpg.worker.scheduler.throttle import Throttle

logger = logging.getLogger("dtpg.worker")

_MOST_LOSSES = 3
"""What has lost the connection this often counts as refused."""
_MOST_REMEMBERED = 1000
_REST_FACTOR = 4
"""A refused call keeps the connection from other work, so it rests this many times as long."""
_LOCKED_SECONDS = 10.0
_CALM_SECONDS = 60.0
_QUIET_SECONDS = 10.0
_HISTORY = -1
"""Stands for the task in the subject of a history's read."""


class _Fault(NamedTuple):
    """How a call failed, how long that took, and how often its subject has lost the connection."""

    error: DatabaseError
    took: float
    losses: int = 0

    @classmethod
    def of_loss(cls, error: DtpgError, began: float) -> "_Fault":
        return cls(DatabaseError(str(error), "08000"), time.monotonic() - began)


class Recovery:
    """Narrows a failed call down to the entry, job or claim at fault, and rejoins after a loss."""

    def __init__(
        self,
        connection: SchedulerConnection,
        outbox: Outbox,
        settle: Callable[[InFlight, Reply | None], object],
        stall: Callable[[TurnEntry, str], object],
    ) -> None:
        """`settle` gets no reply for a call that was refused."""
        self._connection, self._outbox = connection, outbox
        self._settle, self._stall = settle, stall
        self.throttle = Throttle()
        self.rejoin_at: float | None = None
        self.risky: dict[Subject, _Fault] = {}
        """The reports and reads that have lost the connection."""
        self._losses_in_a_row = 0
        self._refused_jobs: dict[JobName, tuple[float, int]] = {}
        """When each is tried again, and how often it was refused."""
        self._log_limit = LogLimit()

    # Refusals

    def refused(self, error: DatabaseError) -> None:
        """Of the call in flight, have all commit that can."""
        call, self._outbox.in_flight = self._outbox.in_flight, None
        assert call is not None
        fault = _Fault(error, time.monotonic() - call.sent_at)
        if not is_contention(error):
            self._of_maintenance(call.batch, fault)
        self._settle(call, None)
        for turn in call.batch.turns:
            for activity in turn.calls:
                activity.eager = False
        if not (self.report_apart(call.entries) or is_contention(error)):
            self._of_claims(call, fault)
        elif not call.entries:
            time.sleep(0.5)  # or a claim that keeps meeting a lock would be a busy loop

    def report_apart(self, entries: list[Entry]) -> bool:
        """Split entries until one that fails stands alone. Returns whether there was one."""
        parts, was_found = self._outbox.untried, False
        parts += [entries] if entries else []
        while parts:
            part = parts.pop()
            batch = self._outbox.batch_of(part)
            batch.impatient = True
            if (fault := self._call(part, batch)) and len(part) > 1:
                parts += reversed(_split(part))
            elif fault:
                self._of_entry(part[0], fault)
                was_found = True
        return was_found

    def maintain_apart(self, now: float) -> None:
        """Give each job that is not resting a call of its own. Those refused last go last."""
        refused = self._refused_jobs
        jobs = sorted((refused.get(name, (0.0, 0)), name) for name in get_args(JobName))
        self._refused_jobs = {n: job for n, job in refused.items() if now < job[0] + _CALM_SECONDS}
        self._outbox.may_maintain = not self._refused_jobs
        for (retry_at, refusals), name in jobs:
            batch = Batch(maintain=True, job=Job(name, refusals))
            fault = self._call([], batch) if retry_at <= now else None
            if fault and not is_contention(fault.error):
                self._of_maintenance(batch, fault)

    def _call(self, entries: list[Entry], batch: Batch) -> _Fault | None:
        began = time.monotonic()
        try:
            self._outbox.send(entries, batch)
            self._settle(*self._outbox.receive())
        except DatabaseError as error:
            self._outbox.in_flight = None
            return _Fault(error, time.monotonic() - began)
        return None

    def _of_entry(self, entry: Entry, fault: _Fault) -> None:
        (key, _), error = entry.subject(), fault.error
        if is_contention(error):
            self._outbox.put_off(entry)
            if entry.waited > _LOCKED_SECONDS:
                self._log(
                    f"A report waits for the instance with key {key}, which another transaction "
                    "has locked. End that transaction."
                )
        elif isinstance(entry, TurnEntry):
            self._note_loss(entry.subject(), fault, _MOST_LOSSES - 1)
            self._stall(entry, explain_refusal("record its turn", error))
        elif isinstance(entry, OutcomeEntry):
            self._of_outcome(entry, fault)
        elif not key:  # another such notice follows the next refusal
            self._log(explain_refusal("record a stall", error))
        else:
            self._log(explain_refusal(f"record a report on the instance with key {key}", error))
            if not is_bad_data(error):
                self._outbox.put_off(entry, _REST_FACTOR * fault.took)

    def _of_outcome(self, entry: OutcomeEntry, fault: _Fault) -> None:
        attempt, error = entry.attempt, fault.error
        reason = explain_refusal(f'record the outcome of activity "{attempt.hosted.name}"', error)
        self._log(f"{reason} It belongs to {attempt.invocation.instance_id!r}.")
        if is_bad_data(error) and not entry.is_replaced:
            failure = DatabaseError(explain_refusal("record it", error), error.sqlstate)
            attempt.outcome = Outcome(Ending.FAILED_FOR_GOOD, encode_failure(failure))
            entry.progress, entry.is_replaced = None, True
            self._outbox.put_off(entry)
        else:
            # The work is done and the cause may pass, so the outcome is kept.
            self._outbox.add(Notice("refusals", Refusal(reason, claim=attempt.report())))
            self._outbox.put_off(entry, _REST_FACTOR * fault.took)
            entry.is_refused = True

    def _of_maintenance(self, batch: Batch, fault: _Fault) -> None:
        self._outbox.may_maintain &= not batch.maintain
        if (job := batch.job) is not None:
            retry_at = time.monotonic() + max(_REST_FACTOR * fault.took, 0.5)
            self._refused_jobs[job.name] = (retry_at, job.refusals + 1)
            self._log(explain_refusal(f"maintain {job.name}", fault.error))

    def _of_claims(self, call: InFlight, fault: _Fault) -> None:
        """For a call in which no entry was at fault."""
        if call.batch.slots is None:
            return
        rest, now = max(_REST_FACTOR * fault.took, 0.5), time.monotonic()
        is_alone = not (call.entries or call.batch.maintain)
        if (cursor := self.throttle.refused(call.batch, is_alone, rest, now)) is None:
            self._log(explain_refusal("take a batch, so smaller ones follow", fault.error))
            return
        self._log(reason := explain_refusal(f'hand out {cursor.kind} "{cursor.name}"', fault.error))
        pause = self.throttle.next_pause(rest, now)
        self._outbox.add(Notice("refusals", Refusal(reason, queue=cursor, pause=pause)))

    def _log(self, message: str) -> None:
        if self._log_limit.allows(message):
            logger.error("%s", message)

    # Lost connections

    def lose_touch(self, error: DtpgError) -> None:
        """The call in flight may or may not have committed."""
        self._connection.disconnect()
        if isinstance(error, OutcomeUnknownError):
            # Notifications are only hints, so work goes on without them while they fail.
            self._outbox.quiet_until = time.monotonic() + _QUIET_SECONDS
        if (call := self._outbox.in_flight) and isinstance(error, DatabaseUnavailableError):
            self._of_lost_call(call, _Fault.of_loss(error, call.sent_at))
        self.rejoin_at = time.monotonic() + self._connection.outage.pause_after(error)

    def _of_lost_call(self, call: InFlight, fault: _Fault) -> None:
        """A call can itself end its connection, as by `transaction_timeout` or a pooler's limit."""
        largest = max(call.entries, key=lambda entry: entry.size, default=None)
        if largest is not None and largest.size > SMALL_BYTES:
            self._note_loss(largest.subject(), fault)
            return
        self._losses_in_a_row += 1
        if self._losses_in_a_row >= _MOST_LOSSES or call.batch.job is not None:
            self._of_maintenance(call.batch, fault)
            self._of_claims(call, fault)

    def rejoin(self, kept: Sequence[Report]) -> None:
        for report in self._connection.reconcile(kept):
            self._outbox.put_off(Notice("releases", report))
        self._connection.outage.end()
        self.rejoin_at = None

    def committed(self, entries: list[Entry]) -> None:
        self._losses_in_a_row = 0
        for entry in entries if self.risky else ():
            if type(entry) is not Notice:
                self.risky.pop(entry.subject(), None)

    def without_risky(self, entries: list[Entry]) -> list[Entry]:
        """Keep out of a batch what is likely to take it down."""
        others = []
        for entry in entries:
            if entry.subject() not in self.risky or type(entry) is Notice:
                others.append(entry)
            elif fault := self._lost_too_often(entry.subject()):
                self._of_entry(entry, fault)
            else:
                self._outbox.put_off(entry)
        return others

    def read_histories(
        self, wanted: Sequence[tuple[int, int, int]]
    ) -> list[tuple[int, int, str | None]]:
        """Raises DatabaseError if the read is refused, or has lost the connection too often."""
        subject, began = (wanted[0][0], _HISTORY), time.monotonic()
        if fault := self._lost_too_often(subject):
            raise fault.error
        try:
            rows = self._connection.read_histories(wanted)
        except DatabaseUnavailableError as error:
            self._note_loss(subject, _Fault.of_loss(error, began))
            raise
        self.risky.pop(subject, None)
        return rows

    def _lost_too_often(self, subject: Subject) -> _Fault | None:
        """The last loss, if it is time to treat it as a refusal. One more try follows later."""
        if (fault := self.risky.get(subject)) is None or fault.losses < _MOST_LOSSES:
            return None
        self._note_loss(subject, fault, _MOST_LOSSES - 1)
        return fault

    def _note_loss(self, subject: Subject, fault: _Fault, losses: int = 0) -> None:
        """Count one more loss, unless their number is given."""
        losses = losses or self.risky.get(subject, fault).losses + 1
        self.risky[subject] = fault._replace(losses=losses)
        if len(self.risky) > _MOST_REMEMBERED:
            del self.risky[next(iter(self.risky))]


def _split(entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """A try may last until a timeout, so an entry larger than all the rest goes apart at once."""
    largest = max(entries, key=lambda entry: entry.size)
    if 2 * largest.size > sum(entry.size for entry in entries):
        return [entry for entry in entries if entry is not largest], [largest]
    return entries[: len(entries) // 2], entries[len(entries) // 2 :]
