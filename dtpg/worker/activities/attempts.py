"""An attempt at an activity, as its executor and its code see it, and the outcome that it has."""

import asyncio
import contextlib
import enum
import logging
import time
import uuid
from datetime import datetime
from typing import Any

import msgspec

from dtpg.model import payloads
from dtpg.model.errors import TaskCancelledError, TransactionError
from dtpg.model.exchange import Invocation, Report, execution_id
from dtpg.model.failures import encode_failure, is_retryable
from dtpg.store.guards import GuardedConnection, own_fault_in
from dtpg.worker.hosting.registry import Hosted

logger = logging.getLogger("dtpg.activity")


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

    def note_progress(self, details: str | None) -> None:
        self.progress = details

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


class Attempt(msgspec.Struct, eq=False):
    """One claim of an activity, from its start until its outcome has committed."""

    invocation: Invocation
    hosted: Hosted
    version: str
    """The one that was called, where `hosted` may take every version."""
    token: int
    claimed_at: datetime | None = None
    is_suspect: bool = False
    control: Control = msgspec.field(default_factory=Control)
    is_running: bool = True
    outcome: Outcome = HANDED_BACK
    """Set by its executor, as it stops running."""
    _saved_progress: str | None = None

    @property
    def is_cancelled(self) -> bool:
        return self.control.cancelled_at is not None

    def report(self, payload: str | None = None) -> Report:
        invocation = self.invocation
        return Report(invocation.key, invocation.execution, invocation.task, self.token, payload)

    def unsaved_progress(self) -> Report | None:
        """The code's last heartbeat, if it was made since the last call."""
        progress, connection = self.control.progress, self.control.connection
        # Saving changes the work item, which a transaction with an old snapshot cannot delete.
        if progress is self._saved_progress or (connection and connection.has_fixed_snapshot):
            return None
        self._saved_progress = progress
        return self.report(progress)

    def arguments(self, resources: Any) -> tuple[Any, Any]:
        """What its code is called with."""
        invocation, hosted = self.invocation, self.hosted
        value = hosted.decode_input(invocation.input, hosted.input_label)
        return ActivityContext(invocation, self.control, resources), value

    def returned(self, result: object) -> Outcome:
        hosted = self.hosted
        try:
            payload = payloads.encode(result, hosted.result_label, hosted.result_annotation)
        except Exception as error:  # a retry would do the work again, and fail again
            return self.failure(error, retryable=False)
        return Outcome(Ending.RETURNED, payload)

    def failure(self, error: BaseException, *, retryable: bool = True) -> Outcome:
        """Log an error, and return the outcome that it gives."""
        if self.control.connection is not None and (misuse := own_fault_in(error)):
            misuse.__cause__, error = error, misuse
        ending = Ending.FAILED if retryable and is_retryable(error) else Ending.FAILED_FOR_GOOD
        if not self.is_cancelled:
            with contextlib.suppress(BaseException):  # printing an error runs its own code
                self.log_failure(error)
        return Outcome(ending, encode_failure(error))

    def cancellation(self, when: str = "while it ran") -> Outcome:
        """The outcome of code that was stopped because it was cancelled."""
        reason = f'Activity "{self.hosted.name}" was cancelled {when}.'
        return Outcome(Ending.CANCELLED, encode_failure(TaskCancelledError(reason)))

    def log_failure(self, error: BaseException) -> None:
        logger.warning(
            'Activity "%s" of %r failed, in attempt %d',
            *(self.hosted.name, self.invocation.instance_id, self.invocation.attempt),
            exc_info=error,
        )


class ActivityContext:
    """What an activity is given. It may run twice, so give side effects its idempotency key."""

    __slots__ = ("_control", "_invocation", "resources")

    def __init__(self, invocation: Invocation, control: Control, resources: Any) -> None:
        self._invocation, self._control = invocation, control
        self.resources = resources
        """The value of the worker's lifespan."""

    @property
    def orchestration_id(self) -> str:
        return self._invocation.instance_id

    @property
    def tenant(self) -> str | None:
        """That of the call, or else of its orchestration."""
        return self._invocation.tenant

    @property
    def task_id(self) -> int:
        return self._invocation.task

    @property
    def attempt(self) -> int:
        """Counts from 1. A crash or a restart of the worker does not raise it."""
        return self._invocation.attempt

    @property
    def idempotency_key(self) -> str:
        """A UUID that is the same for every attempt of this task, and differs for any other."""
        invocation = self._invocation
        execution = execution_id(invocation.request_id, invocation.key, invocation.execution)
        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{execution}.{invocation.task}"))

    @property
    def cancelled(self) -> bool:
        """True, within about a second, once the task is cancelled, timed out or terminated."""
        return self._control.cancelled_at is not None

    @property
    def connection(self) -> Any:
        """A transactional activity's psycopg connection: an AsyncConnection for `async def`."""
        if self._control.connection is None:
            raise TransactionError(
                "Only an activity that is registered with transactional=True has ctx.connection, "
                "and only while it runs."
            )
        return self._control.connection

    def heartbeat(self, details: object = None) -> None:
        """Note progress, for a later attempt to resume from. It is saved about once a second."""
        self._control.note_progress(payloads.encode(details, "heartbeat's details"))

    @property
    def last_heartbeat(self) -> Any:
        """The details that an earlier attempt last saved, or None."""
        return payloads.decode(self._invocation.last_heartbeat, "heartbeat's details")
