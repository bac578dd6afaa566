"""A context for calling an activity directly, with no database and no worker."""

import uuid
from typing import Any

from dtpg.model import payloads
from dtpg.model.exchange import Invocation
from dtpg.worker.activities.attempts import ActivityContext, Control


class ActivityTestContext(ActivityContext):
    """An ActivityContext that a test can cancel, and whose heartbeats it can read."""

    def __init__(
        self, invocation: Invocation, control: Control, resources: Any, idempotency_key: str | None
    ) -> None:
        super().__init__(invocation, control, resources)
        self._idempotency_key = idempotency_key
        self.heartbeats: list[Any] = []
        """The details of each heartbeat, as a later attempt would get them."""

    @property
    def idempotency_key(self) -> str:
        return self._idempotency_key or super().idempotency_key

    def heartbeat(self, details: object = None) -> None:
        super().heartbeat(details)
        self.heartbeats.append(payloads.decode(self._control.progress, "heartbeat's details"))

    def cancel(self) -> None:
        """Make `cancelled` True."""
        self._control.cancel()


def activity_context(
    *,
    orchestration_id: str = "test",
    task_id: int = 1,
    attempt: int = 1,
    tenant: str | None = None,
    idempotency_key: str | None = None,
    last_heartbeat: object = None,
    cancelled: bool = False,
    resources: object = None,
    connection: Any = None,
) -> ActivityTestContext:
    """Return a context with these values. The default idempotency key follows from the two ids."""
    invocation = Invocation(
        key=0,
        execution=1,
        task=task_id,
        instance_id=orchestration_id,
        request_id=str(uuid.uuid5(uuid.NAMESPACE_OID, orchestration_id)),
        trace=None,
        input=None,
        attempt=attempt,
        tenant=tenant,
        last_heartbeat=payloads.encode(last_heartbeat, "last heartbeat"),
    )
    control = Control(connection=connection)
    if cancelled:
        control.cancel()
    return ActivityTestContext(invocation, control, resources, idempotency_key)
