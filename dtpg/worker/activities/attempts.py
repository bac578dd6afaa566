"""One attempt at an activity, as the worker and as the activity's code see it."""

import asyncio
import contextlib
import logging
import time
import uuid
from datetime import datetime
from typing import Any

from dtpg.model import payloads
from dtpg.model.errors import TaskCancelledError, TransactionError
from dtpg.model.exchange import ClaimedActivity, Report, execution_id
from dtpg.model.failures import encode_failure, is_retryable
from dtpg.store.guards import AnyConnection, own_fault_in
from dtpg.worker.hosting.registry import Hosted

logger = logging.getLogger("dtpg.activity")


class Attempt:
    """One claim of an activity, from its start until its outcome is recorded."""

    __slots__ = (
        "_was_interrupted",
        "cancelled_at",
        "claimed_at",
        "connection",
        "defers_heartbeat",
        "heartbeat",
        "hosted",
        "is_committed",
        "is_failed",
        "is_finished",
        "is_handed_back",
        "is_retryable",
        "is_stopped",
        "item",
        "outcome",
        "saved_heartbeat",
        "task",
        "token",
    )

    def __init__(
        self, hosted: Hosted, item: ClaimedActivity, token: int, claimed_at: datetime | None = None
    ) -> None:
        self.hosted, self.item, self.token = hosted, item, token
        self.claimed_at = claimed_at
        self.connection: AnyConnection | None = None
        self.is_committed = self.is_handed_back = self._was_interrupted = False
        self.cancelled_at = time.monotonic() if item.cancelled else None
        self.task: asyncio.Task[Any] | None = None
        """Set only while it awaits the activity's own code, so that nothing else is interrupted."""
        self.defers_heartbeat = False
        """Whether its progress is saved only when it fails."""
        self.is_finished = self.is_failed = self.is_retryable = self.is_stopped = False
        self.outcome: str | None = None
        self.heartbeat: str | None = None
        self.saved_heartbeat: str | None = None

    def report(self, payload: str | None = None) -> Report:
        item = self.item
        return Report(
            item.key,
            item.execution,
            item.task,
            self.token,
            payload,
            self.is_retryable,
            self.is_stopped,
        )

    @property
    def is_cancelled(self) -> bool:
        return self.cancelled_at is not None

    def cancel(self) -> None:
        """From any thread: tell its code to stop, and interrupt it once if it is async."""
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

    def stopped(self) -> None:
        """Its code has let the interruption through, so its task reads as cancelled."""
        error = TaskCancelledError(f'Activity "{self.hosted.name}" was cancelled while it ran.')
        self.fail(error, retryable=False)
        self.is_stopped = True

    def fail(self, error: BaseException, *, retryable: bool) -> None:
        self.is_failed, self.is_retryable = True, retryable
        self.outcome = encode_failure(error)

    def raised(self, error: BaseException, *, retryable: bool = True) -> None:
        if self.connection is not None and (misuse := own_fault_in(error)):
            misuse.__cause__, error = error, misuse
        self.fail(error, retryable=retryable and is_retryable(error))
        if not self.is_cancelled:
            logger.warning(
                'Activity "%s" of %r failed, in attempt %d',
                *(self.hosted.name, self.item.instance_id, self.item.attempt),
                exc_info=error,
            )

    def hand_back(self, error: BaseException) -> None:
        """Its code has raised while the worker was stopping, which spends no attempt."""
        self.fail(error, retryable=True)  # so that no instance takes it for a result
        self.is_handed_back = True

    def returned(self, result: object) -> None:
        try:
            what = f'result of "{self.hosted.name}"'
            self.outcome = payloads.encode(result, what, self.hosted.result_annotation)
        except Exception as error:
            self.raised(error, retryable=False)  # it would do its work again, and fail again


class ActivityContext:
    """What an activity is given. It may run twice, so give side effects its idempotency key."""

    __slots__ = ("_attempt", "resources")

    def __init__(self, attempt: Attempt, resources: Any) -> None:
        self._attempt = attempt
        self.resources = resources
        """The value of the worker's lifespan."""

    @property
    def orchestration_id(self) -> str:
        return self._attempt.item.instance_id

    @property
    def task_id(self) -> int:
        return self._attempt.item.task

    @property
    def attempt(self) -> int:
        """Counts from 1. A crash or a restart of the worker does not raise it."""
        return self._attempt.item.attempt

    @property
    def idempotency_key(self) -> str:
        """A UUID that is the same for every attempt of this task, and differs for any other."""
        item = self._attempt.item
        name = f"{execution_id(item.request_id, item.key, item.execution)}.{item.task}"
        return str(uuid.uuid5(uuid.NAMESPACE_OID, name))

    @property
    def cancelled(self) -> bool:
        """True, within about a second, once the task is cancelled, timed out or terminated."""
        return self._attempt.is_cancelled

    @property
    def connection(self) -> Any:
        """A transactional activity's psycopg connection: an AsyncConnection for `async def`."""
        if self._attempt.connection is None:
            raise TransactionError(
                "Only an activity that is registered with transactional=True has ctx.connection, "
                "and only while it runs."
            )
        return self._attempt.connection

    def heartbeat(self, details: object = None) -> None:
        """Note progress, for a later attempt to resume from. It is saved about once a second."""
        attempt, encoded = self._attempt, payloads.encode(details, "heartbeat's details")
        if attempt.defers_heartbeat:
            attempt.saved_heartbeat = encoded
        attempt.heartbeat = encoded

    @property
    def last_heartbeat(self) -> Any:
        """The details that an earlier attempt last saved, or None."""
        return payloads.decode(self._attempt.item.heartbeat, "heartbeat's details")
