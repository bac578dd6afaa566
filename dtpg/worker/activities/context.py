"""An attempt as the activity's code sees it."""

import uuid
from typing import Any

from dtpg.model import payloads
from dtpg.model.errors import TransactionError
from dtpg.model.exchange import execution_id
from dtpg.worker.activities.attempts import Control, Invocation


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
        self._control.progress = payloads.encode(details, "heartbeat's details")

    @property
    def last_heartbeat(self) -> Any:
        """The details that an earlier attempt last saved, or None."""
        return payloads.decode(self._invocation.last_heartbeat, "heartbeat's details")
