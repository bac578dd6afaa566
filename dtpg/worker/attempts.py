"""One attempt at an activity, as the worker and as the activity's code see it."""

import logging
import uuid
from datetime import datetime
from typing import Any

from dtpg.model import payloads
from dtpg.model.errors import TransactionError
from dtpg.model.exchange import ClaimedActivity, Report, execution_id
from dtpg.model.failures import encode_failure, is_retryable
from dtpg.store.transactions import AnyConnection, own_fault_in
from dtpg.worker.registry import Hosted

logger = logging.getLogger("dtpg.activity")


class Attempt:
    """One claim of an activity, from its start until its outcome is recorded."""

    __slots__ = (
        "claimed_at",
        "connection",
        "heartbeat",
        "hosted",
        "is_cancelled",
        "is_committed",
        "is_failed",
        "is_finished",
        "is_handed_back",
        "is_retryable",
        "item",
        "outcome",
        "saved_heartbeat",
        "token",
    )

    def __init__(
        self, hosted: Hosted, item: ClaimedActivity, token: int, claimed_at: datetime | None = None
    ) -> None:
        self.hosted, self.item, self.token = hosted, item, token
        self.claimed_at = claimed_at
        self.connection: AnyConnection | None = None
        self.is_committed = self.is_handed_back = False
        self.is_cancelled = item.cancelled
        self.is_finished = self.is_failed = self.is_retryable = False
        self.outcome: str | None = None
        self.heartbeat: str | None = None
        self.saved_heartbeat: str | None = None

    def report(self, payload: str | None = None) -> Report:
        item = self.item
        return Report(item.key, item.execution, item.task, self.token, payload, self.is_retryable)

    def cancel(self) -> None:
        """From any thread: its outcome is no longer wanted."""
        self.is_cancelled = True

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

    def returned(self, result: object) -> None:
        try:
            self.outcome = payloads.encode(result, f'result of "{self.hosted.name}"')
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
        self._attempt.heartbeat = payloads.encode(details, "heartbeat's details")

    @property
    def last_heartbeat(self) -> Any:
        """The details that an earlier attempt last saved, or None."""
        return payloads.decode(self._attempt.item.heartbeat, "heartbeat's details")
