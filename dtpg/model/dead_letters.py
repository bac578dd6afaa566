"""What was accepted and could not be carried out."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from dtpg.model.failures import FailureDetails


@dataclass(frozen=True, slots=True)
class DeadLetter:
    """A failed signal, an undeliverable event or a refused start: a row of `dtpg.dead_letters`."""

    id: int
    type: Literal["signal", "event", "start"]
    target_id: str
    """The entity's id, or the instance id."""
    name: str
    """That of the operation, the event or the orchestration."""
    version: str | None
    serialized_payload: str | None
    failure_details: FailureDetails
    sender_id: str | None
    """The instance or the entity that sent it, or None for a client."""
    created_at: datetime
    awaits_operation: bool
    """A signal that runs by itself once a worker has its operation."""
