"""How an SDK's history is stored: as the events of dtpg/model/history.py, with a few more fields.

So clients, views and the dashboard read it like any other.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import Any, Union, get_args

import msgspec

from dtpg.model import history
from dtpg.model.exchange import CallContext


def task_of(action_id: int) -> int:
    """Most SDKs number their actions from 0, and task 0 is an instance's own work item."""
    return action_id or -1


def action_of(task: int) -> int:
    return max(task, 0)


class Origin(msgspec.Struct, omit_defaults=True):
    """What `dtpg.read_origins` gives."""

    instance_id: str = ""
    request_id: str = ""
    trace: str | None = None
    tags: dict[str, str] | None = None
    start_at: datetime | None = None
    parent_key: int = 0
    parent_execution: int = 0
    parent_task: int = 0
    parent_request_id: str = ""
    parent_name: str | None = None
    parent_version: str | None = None


class Span(msgspec.Struct):
    """The orchestration's own span, which its worker carries from turn to turn."""

    span_id: str
    start_ns: int


class TurnStarted(history.OrchestratorStartedEvent, tag="OrchestratorStarted"):
    """Adds the orchestration's span, once its worker has named one."""

    span: Span | None = None


class Started(history.ExecutionStartedEvent, tag="ExecutionStarted"):
    """Adds who started the instance, which the SDKs are told."""

    origin: Origin | None = None


class Completed(history.ExecutionCompletedEvent, tag="ExecutionCompleted"):
    """Adds what a rewind needs."""

    undo: list[int] = msgspec.field(default_factory=list)
    """The failed tasks that a rewind runs again."""


class TaskScheduled(history.TaskScheduledEvent, tag="TaskScheduled"):
    """Adds what the activity is given beside its input."""

    context: CallContext | None = None


class ChildCreated(
    history.SubOrchestrationInstanceCreatedEvent, tag="SubOrchestrationInstanceCreated"
):
    """Adds the trace that the child continues."""

    trace: str | None = None


class EntityCalled(history.EntityOperationCalledEvent, tag="EntityOperationCalled"):
    """Adds the id by which the SDK matches the answer."""

    request_id: str = ""
    scheduled_time: datetime | None = None


class EntitySignaled(history.EntityOperationSignaledEvent, tag="EntityOperationSignaled"):
    """Adds the id that the SDK gave the signal."""

    request_id: str = ""


class LockRequested(history.EntityLockRequestedEvent, tag="EntityLockRequested"):
    """Adds the id by which the SDK matches the grant."""

    request_id: str = ""
    """The critical section's id."""


class UnlockSent(history.EntityUnlockSentEvent, tag="EntityUnlockSent"):
    """Adds the id of the critical section that ends."""

    request_id: str = ""


_EXTENDED = (
    *(TurnStarted, Started, Completed, TaskScheduled, ChildCreated),
    *(EntityCalled, EntitySignaled, LockRequested, UnlockSent),
)
_TYPES: dict[object, Any] = {
    found.__struct_config__.tag: found for found in (*get_args(history.AnyHistoryEvent), *_EXTENDED)
}
_ANY: Any = Union[*_TYPES.values()]
_decode = msgspec.json.Decoder(list[_ANY]).decode


def decode_turns(turns: Iterable[str]) -> list[history.HistoryEvent]:
    return [event for turn in turns for event in _decode(history.expand_turn(turn))]
