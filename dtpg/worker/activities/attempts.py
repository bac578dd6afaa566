"""An attempt at an activity: the invocation that goes to an executor, and the outcome it gives."""

import asyncio
import contextlib
import enum
import logging
import time
from datetime import datetime
from typing import Any

import msgspec

from dtpg.model.exchange import CallContext, Report
from dtpg.model.failures import encode_failure, is_retryable
from dtpg.store.guards import GuardedConnection, own_fault_in
from dtpg.worker.hosting.registry import Hosted

logger = logging.getLogger("dtpg.activity")


class Invocation(msgspec.Struct, gc=False):
    """What to run, as plain data that may be sent to another process."""

    name: str
    version: str
    key: int
    execution: int
    task: int
    token: int
    instance_id: str
    request_id: str
    trace: str | None
    input: str | None
    """Cleared once it is no longer needed, since it may be large."""
    context: CallContext | None = None
    attempt: int = 1
    last_heartbeat: str | None = None
    claimed_at: datetime | None = None


class Ending(enum.Enum):
    """How an attempt ended."""

    RETURNED = enum.auto()
    FAILED = enum.auto()
    FAILED_FOR_GOOD = enum.auto()
    """No retry policy applies."""
    CANCELLED = enum.auto()
    """Its code stopped when it was asked to, so its task reads as cancelled."""
    COMMITTED = enum.auto()
    """Its own transaction has recorded the result."""
    HANDED_BACK = enum.auto()
    """It goes back to its queue, with no attempt spent."""


class Outcome(msgspec.Struct, frozen=True, gc=False):
    """What came of an invocation, as plain data."""

    ending: Ending
    payload: str | None = None
    """The encoded result or failure."""


HANDED_BACK = Outcome(Ending.HANDED_BACK)


class Control(msgspec.Struct):
    """What the worker and an activity's code tell each other while it runs, across threads."""

    cancelled_at: float | None = None
    progress: str | None = None
    """The details of the code's last heartbeat."""
    connection: GuardedConnection | None = None
    task: asyncio.Task[Any] | None = None
    """Set only while it awaits the activity's own code, so that nothing else is interrupted."""
    _was_interrupted: bool = False

    def cancel(self) -> None:
        """From any thread: tell the code to stop, and interrupt it once if it is async."""
        if self.cancelled_at is None:
            self.cancelled_at = time.monotonic()
            self._interrupt_soon()

    def enter_task(self) -> None:
        self.task = asyncio.current_task()
        if self.cancelled_at is not None:
            self._interrupt_soon()

    def _interrupt_soon(self) -> None:
        if (task := self.task) is not None:
            with contextlib.suppress(RuntimeError):  # the application has closed its loop
                task.get_loop().call_soon_threadsafe(self._interrupt)

    def _interrupt(self) -> None:
        if self.task is not None and not self._was_interrupted:
            self._was_interrupted = True
            self.task.cancel()


class Attempt(msgspec.Struct, frozen=True, eq=False):
    """One claim of an activity: its invocation, the code for it, and the means to stop that."""

    invocation: Invocation
    hosted: Hosted
    control: Control

    @property
    def is_cancelled(self) -> bool:
        return self.control.cancelled_at is not None

    def report(self, payload: str | None = None) -> Report:
        invocation = self.invocation
        return Report(
            invocation.key, invocation.execution, invocation.task, invocation.token, payload
        )

    def failure(self, error: BaseException, *, retryable: bool = True) -> Outcome:
        """Log an error, and return the outcome that it gives."""
        if self.control.connection is not None and (misuse := own_fault_in(error)):
            misuse.__cause__, error = error, misuse
        ending = Ending.FAILED if retryable and is_retryable(error) else Ending.FAILED_FOR_GOOD
        outcome, invocation = Outcome(ending, encode_failure(error)), self.invocation
        if not self.is_cancelled:
            logger.warning(
                'Activity "%s" of %r failed, in attempt %d',
                *(invocation.name, invocation.instance_id, invocation.attempt),
                exc_info=error,
            )
        return outcome


class Finished(msgspec.Struct, frozen=True, eq=False):
    """An attempt with its outcome, on the way from its executor to the scheduler."""

    attempt: Attempt
    outcome: Outcome
