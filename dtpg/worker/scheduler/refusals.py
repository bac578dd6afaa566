"""What becomes of work that the database keeps refusing: it is shown, and the rest goes on."""

import logging
import time
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple, get_args

from dtpg.model.errors import DatabaseError, DtpgError
from dtpg.model.exchange import Batch, Job, JobName, Refusal
from dtpg.model.failures import encode_failure
from dtpg.store.errors import explain_refusal, is_bad_data, is_contention
from dtpg.worker.activities.attempts import Ending, Outcome
from dtpg.worker.ledger import SMALL_BYTES
from dtpg.worker.log_limit import LogLimit
from dtpg.worker.scheduler.cursors import Cursors
from dtpg.worker.scheduler.maintenance import Maintenance
from dtpg.worker.scheduler.outbox import (
    Entry,
    Notice,
    Outbox,
    OutcomeEntry,
    RefusalNote,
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


class Loss(NamedTuple):
    """How often one report or read has lost the connection, and how it last did."""

    times: int
    error: DatabaseError
    took: float


class _RefusedJob(NamedTuple):
    """How often a job was refused, and when it is tried again."""

    times: int
    retry_at: float


Isolated = Job | Literal["claim"]
"""What goes in a call of its own, so that a refusal of that call can only be its own."""


class Refusals:
    """Narrows a refusal down to the entry, job or claim at fault, and keeps that one apart."""

    def __init__(
        self, outbox: Outbox, maintenance: Maintenance, stall: Callable[[TurnEntry, str], object]
    ) -> None:
        self._outbox, self._maintenance, self._stall = outbox, maintenance, stall
        self.throttle = Throttle()
        self.is_maintenance_split = False
        """After refused maintenance each job is isolated, so that the others go on."""
        self._jobs_left: list[JobName] = []
        self._has_progressed = False
        self._refused_jobs: dict[JobName, _RefusedJob] = {}
        self._wants_isolated_claim = self._was_last_call_isolated = False
        self._losses_in_a_row = 0
        self.losses: dict[Subject, Loss] = {}
        self._log_limit = LogLimit()

    def next_isolated(
        self, is_maintenance_due: bool, cursors: Cursors, now: float
    ) -> Isolated | None:
        """None calls for an ordinary batch. While other work waits, the two take turns."""
        was_isolated, self._was_last_call_isolated = self._was_last_call_isolated, False
        if was_isolated and (self._outbox or cursors):
            return None
        if is_maintenance_due and self.is_maintenance_split and (job := self._next_job(now)):
            return job
        return "claim" if self._wants_isolated_claim else None

    def sent_isolated(self, isolated: Isolated) -> None:
        self._was_last_call_isolated = True
        if isolated == "claim":
            self._wants_isolated_claim = False

    def _next_job(self, now: float) -> Job | None:
        refused, never = self._refused_jobs, _RefusedJob(0, now)
        self._jobs_left = self._jobs_left or [
            name for name in get_args(JobName) if refused.get(name, never).retry_at <= now
        ]
        if not self._jobs_left:
            self.maintained(0, progressed=False)
            return None
        name = self._jobs_left.pop(0)
        return Job(name, refused.get(name, never).times)

    def maintained(self, due_in: float, progressed: bool) -> None:
        """Schedule the next maintenance, unless jobs of a split one are still to be done."""
        if self.is_maintenance_split:
            self._has_progressed |= progressed
            if self._jobs_left:
                return
            progressed, self._has_progressed = self._has_progressed, False
            self._refused_jobs = {
                name: found
                for name, found in self._refused_jobs.items()
                if time.monotonic() < found.retry_at + _CALM_SECONDS
            }
            self.is_maintenance_split = bool(self._refused_jobs)
        self._maintenance.maintained(due_in, progressed)

    def of_entry(self, entry: Entry, error: DatabaseError, took: float) -> None:
        """For one that was refused in a call of its own."""
        key, _ = subject = entry.subject()
        if is_contention(error):
            self._outbox.put_off(entry)
            if entry.waited > _LOCKED_SECONDS:
                self._log(
                    f"A report waits for the instance with key {key}, which another transaction "
                    "has locked. End that transaction."
                )
        elif isinstance(entry, TurnEntry):
            self._remember(subject, Loss(_MOST_LOSSES - 1, error, took))
            self._stall(entry, explain_refusal("record its turn", error))
        elif isinstance(entry, OutcomeEntry):
            self._of_outcome(entry, error, took)
        elif isinstance(entry, RefusalNote):  # another follows the next refusal
            self._log(explain_refusal("record a stall", error))
        else:
            self._log(explain_refusal(f"record a report on the instance with key {key}", error))
            if not is_bad_data(error):
                self._outbox.put_off(entry, _REST_FACTOR * took)

    def _of_outcome(self, entry: OutcomeEntry, error: DatabaseError, took: float) -> None:
        attempt = entry.attempt
        reason = explain_refusal(f'record the outcome of activity "{attempt.hosted.name}"', error)
        self._log(f"{reason} It belongs to {attempt.invocation.instance_id!r}.")
        if is_bad_data(error) and not entry.is_replaced:
            reason = explain_refusal("record it", error)
            failure = encode_failure(DatabaseError(reason, error.sqlstate))
            attempt.outcome = Outcome(Ending.FAILED_FOR_GOOD, failure)
            attempt.control.progress, entry.is_replaced = None, True
            self._outbox.put_off(entry)
        else:
            # The work is done and the cause may pass, so the outcome is kept.
            self._outbox.add(RefusalNote(Refusal(reason, claim=attempt.report())))
            self._outbox.put_off(entry, _REST_FACTOR * took)
            entry.is_refused = True

    def of_maintenance(self, job: Job | None, error: DatabaseError, took: float) -> None:
        """None stands for all the jobs."""
        self.is_maintenance_split = True
        if job is None:
            self._jobs_left = list(get_args(JobName))
        else:
            retry_at = time.monotonic() + max(_REST_FACTOR * took, 0.5)
            self._refused_jobs[job.name] = _RefusedJob(job.refusals + 1, retry_at)
            self._log(explain_refusal(f"maintain {job.name}", error))

    def of_claims(self, batch: Batch, is_alone: bool, error: DatabaseError, took: float) -> None:
        """For a batch in which no entry was at fault."""
        if batch.slots is None:
            return
        rest, is_alone = max(_REST_FACTOR * took, 0.5), is_alone and not batch.maintain
        cursor = self.throttle.refused(batch, is_alone, rest, time.monotonic())
        if cursor is None:
            self._wants_isolated_claim = self.throttle.is_down_to_one
            self._log(explain_refusal("take a batch, so smaller ones follow", error))
            return
        reason = explain_refusal(f'hand out {cursor.kind} "{cursor.name}"', error)
        self._log(reason)
        pause = self.throttle.next_pause(rest, time.monotonic())
        self._outbox.add(RefusalNote(Refusal(reason, queue=cursor, pause=pause)))

    def of_lost_call(
        self, entries: list[Entry], batch: Batch, error: DtpgError, took: float
    ) -> None:
        """A call can itself end its connection, as by `transaction_timeout` or a pooler's limit."""
        largest = max(entries, key=lambda entry: entry.size, default=None)
        if largest is not None and largest.size > SMALL_BYTES:
            self.count_loss(largest.subject(), error, took)
            return
        self._losses_in_a_row += 1
        if self._losses_in_a_row >= _MOST_LOSSES:
            refusal = DatabaseError(str(error), "08000")
            if batch.maintain:
                self.of_maintenance(batch.job, refusal, took)
            self.of_claims(batch, not entries, refusal, took)

    def answered(self, entries: list[Entry]) -> None:
        """For a call that has committed."""
        self._losses_in_a_row = 0
        if self.losses:
            self.clear_losses(e.subject() for e in entries if type(e) is not Notice)

    def count_loss(self, subject: Subject, error: DtpgError, took: float) -> None:
        times = self.losses[subject].times if subject in self.losses else 0
        self._remember(subject, Loss(times + 1, DatabaseError(str(error), "08000"), took))

    def clear_losses(self, subjects: Iterable[Subject]) -> None:
        for subject in subjects:
            self.losses.pop(subject, None)

    def lost_too_often(self, subject: Subject) -> Loss | None:
        """The last loss, if it is time to treat it as a refusal. One more try follows later."""
        if (loss := self.losses.get(subject)) is None or loss.times < _MOST_LOSSES:
            return None
        self.losses[subject] = loss._replace(times=_MOST_LOSSES - 1)
        return loss

    def without_suspects(self, entries: list[Entry]) -> list[Entry]:
        """Keep out of a batch what is likely to take it down."""
        others = []
        for entry in entries:
            subject = entry.subject()
            if subject not in self.losses or not isinstance(entry, TurnEntry | OutcomeEntry):
                others.append(entry)
            elif (loss := self.lost_too_often(subject)) is not None:
                self.of_entry(entry, loss.error, loss.took)
            else:
                self._outbox.put_off(entry)
        return others

    def _remember(self, subject: Subject, loss: Loss) -> None:
        if len(self.losses) >= _MOST_REMEMBERED:
            del self.losses[next(iter(self.losses))]
        self.losses[subject] = loss

    def _log(self, message: str) -> None:
        if self._log_limit.allows(message):
            logger.error("%s", message)
