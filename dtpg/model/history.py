"""The events of a history. A turn is stored as a JSON array of them: this is a format."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from msgspec import field

from dtpg.model.failures import FailureDetails, decode_failure
from dtpg.model.retry import Retry

UNSTAMPED = datetime.min.replace(tzinfo=UTC)


class HistoryEvent(
    msgspec.Struct,
    tag=lambda name: name.removesuffix("Event"),
    omit_defaults=True,
    kw_only=True,
    gc=False,
):
    """Payloads are JSON text. Only a turn's first event stores the time, which holds for all."""

    timestamp: datetime = UNSTAMPED

    def to_dict(self) -> dict[str, Any]:
        return {"type": self.__struct_config__.tag, **msgspec.structs.asdict(self)}


class _Unnumbered(HistoryEvent):
    @property
    def event_id(self) -> int:
        return -1


class OrchestratorStartedEvent(_Unnumbered):
    """Begins a turn."""

    worker: str | None = None
    worker_id: int | None = None


class ExecutionStartedEvent(_Unnumbered):
    """Its fields are stored with the instance, and filled in when a client reads the history."""

    name: str = ""
    version: str | None = None
    input: str | None = None
    instance_id: str = ""
    parent_instance_id: str | None = None
    execution_id: str = ""


class RewindPlan(msgspec.Struct, omit_defaults=True):
    """What a rewind undoes: see dtpg/replay/rewind.py."""

    cut: int
    """The index of the event during which the code first saw the failure."""
    first_dropped_id: int
    first_free_id: int
    tasks: list[int] = []
    """The failed tasks to run again."""


class ExecutionCompletedEvent(_Unnumbered):
    status: Literal["completed", "failed"]
    result: str | None = None
    """Stored with the instance, and filled in when a client reads the history."""
    failure: str | None = None
    rewind: RewindPlan | None = None

    @property
    def failure_details(self) -> FailureDetails | None:
        return None if self.failure is None else decode_failure(self.failure)


class ExecutionTerminatedEvent(_Unnumbered):
    input: str | None = None
    """The output. Stored with the instance, and filled in when a client reads the history."""


class ExecutionRewoundEvent(_Unnumbered):
    reason: str | None = None


class ExecutionCancelledEvent(_Unnumbered):
    reason: str | None = None


class EventRaisedEvent(_Unnumbered):
    name: str
    input: str | None = None
    sequence: int = 0
    """Orders an instance's events by their arrival, also across executions. 0 is unknown."""
    during: int | None = None
    """If the code asked for it ahead of its turn: the index of the event being handled."""


class Action(HistoryEvent):
    """Something that the code asked for. Replay compares each with what the code asks for now."""

    event_id: int = field(name="id")

    def step(self) -> str:
        """The kind, the name and the target. dtpg/replay/comparison.py compares the rest."""
        raise NotImplementedError


class ActivityOptions(msgspec.Struct, omit_defaults=True):
    retry: Retry | None = None
    timeout: float | None = None
    start_timeout: float | None = None


class TaskScheduledEvent(Action):
    name: str
    version: str = ""
    input: str | None = None
    priority: int | None = None
    options: ActivityOptions | None = None
    tags: dict[str, str] | None = None

    def step(self) -> str:
        return f'call activity "{self.name}"'


class SubOrchestrationInstanceCreatedEvent(Action):
    name: str
    instance_id: str
    version: str = ""
    input: str | None = None
    priority: int | None = None
    retry: Retry | None = None
    tags: dict[str, str] | None = None

    def step(self) -> str:
        return f'call sub-orchestration "{self.name}"'


class TimerCreatedEvent(Action):
    fire_at: datetime

    def step(self) -> str:
        return "create a timer"


class EventSentEvent(Action):
    name: str
    instance_id: str
    input: str | None = None

    def step(self) -> str:
        return f'send event "{self.name}" to "{self.instance_id}"'


class EntityOperationCalledEvent(Action):
    operation: str = field(name="name")
    target_instance_id: str
    input: str | None = None

    def step(self) -> str:
        return f'call "{self.operation}" on {self.target_instance_id}'


class EntityOperationSignaledEvent(Action):
    operation: str = field(name="name")
    target_instance_id: str
    input: str | None = None
    scheduled_time: datetime | None = None

    def step(self) -> str:
        return f'signal "{self.operation}" to {self.target_instance_id}'


class EntityLockRequestedEvent(Action):
    lock_set: list[str]

    def step(self) -> str:
        return f"lock {', '.join(self.lock_set)}"


class EntityUnlockSentEvent(Action):
    lock_set: list[str]

    def step(self) -> str:
        return f"unlock {', '.join(self.lock_set)}"


class Outcome(_Unnumbered):
    """How the task of an earlier action ended."""

    task_scheduled_id: int = field(name="id")


class Success(Outcome):
    result: str | None = None
    worker: str | None = None
    worker_id: int | None = None
    attempt: int = 1
    started_at: datetime | None = None
    """When an activity's last attempt was claimed. None if that was as it was scheduled."""


class Failure(Outcome):
    failure: str
    worker: str | None = None
    worker_id: int | None = None
    cause: Literal["failed", "timed_out", "dropped"] = "failed"
    attempt: int = 1
    started_at: datetime | None = None

    @property
    def failure_details(self) -> FailureDetails:
        return decode_failure(self.failure)


class TaskCompletedEvent(Success): ...


class TaskFailedEvent(Failure): ...


class SubOrchestrationInstanceCompletedEvent(Success): ...


class SubOrchestrationInstanceFailedEvent(Failure): ...


class EntityOperationCompletedEvent(Success): ...


class EntityOperationFailedEvent(Failure): ...


class EntityLockGrantedEvent(Success): ...


class TimerFiredEvent(Success):
    @property
    def timer_id(self) -> int:
        return self.task_scheduled_id


class Note(_Unnumbered):
    """Something that the code did or met, which replay does not compare."""


class TaskCancelRequestedEvent(Note):
    task_scheduled_id: int = field(name="id")


class PatchedEvent(Note):
    name: str


class PayloadRejectedEvent(Note):
    """An earlier event's payload did not fit its annotation, and the code was given this error."""

    index: int
    message: str
    during: int
    """The index of the event that was being handled, which is later for a buffered payload."""


class InputRefusedEvent(Note):
    """The code passed an input that could not be stored, and was given an error."""

    next_id: int
    """The id that the step would have had."""


AnyHistoryEvent = (
    OrchestratorStartedEvent
    | ExecutionStartedEvent
    | ExecutionCompletedEvent
    | ExecutionTerminatedEvent
    | ExecutionRewoundEvent
    | ExecutionCancelledEvent
    | EventRaisedEvent
    | TaskScheduledEvent
    | SubOrchestrationInstanceCreatedEvent
    | TimerCreatedEvent
    | EventSentEvent
    | EntityOperationCalledEvent
    | EntityOperationSignaledEvent
    | EntityLockRequestedEvent
    | EntityUnlockSentEvent
    | TaskCompletedEvent
    | TaskFailedEvent
    | SubOrchestrationInstanceCompletedEvent
    | SubOrchestrationInstanceFailedEvent
    | EntityOperationCompletedEvent
    | EntityOperationFailedEvent
    | EntityLockGrantedEvent
    | TimerFiredEvent
    | TaskCancelRequestedEvent
    | PatchedEvent
    | PayloadRejectedEvent
    | InputRefusedEvent
)

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(list[AnyHistoryEvent]).decode


def encode_turn(events: list[HistoryEvent]) -> str:
    return _encode(events).decode()


def decode_turns(turns: Iterable[str]) -> list[AnyHistoryEvent]:
    return [event for turn in turns for event in _decode(turn)]
