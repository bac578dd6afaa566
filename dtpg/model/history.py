"""The events of a history. A turn is stored as a JSON array of them: this is a format."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec
from msgspec import field

from dtpg.model.failures import FailureDetails, decode_failure
from dtpg.model.labels import Requirement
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
    """An event that is no action, and so has no id of its own."""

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
    tenant: str | None = None


class RewindPlan(msgspec.Struct, omit_defaults=True):
    """What a rewind undoes: see dtpg/replay/rewind.py."""

    cut: int
    """The index of the event during which the code first saw the failure."""
    first_dropped_id: int
    first_free_id: int
    tasks: list[int] = []
    """The failed tasks to run again."""


class ExecutionCompletedEvent(_Unnumbered):
    """The code has returned or raised."""

    status: Literal["completed", "failed"]
    result: str | None = None
    """Stored with the instance, and filled in when a client reads the history."""
    failure: str | None = None
    rewind: RewindPlan | None = None

    @property
    def failure_details(self) -> FailureDetails | None:
        return None if self.failure is None else decode_failure(self.failure)


class ExecutionTerminatedEvent(_Unnumbered):
    """The instance was ended without running its code."""

    input: str | None = None
    """The output. Stored with the instance, and filled in when a client reads the history."""


class ExecutionRewoundEvent(_Unnumbered):
    """A failed execution was told to go on from before its failure."""

    reason: str | None = None


class ExecutionCancelledEvent(_Unnumbered):
    """Someone has asked the orchestration to stop, which its code may handle."""

    reason: str | None = None


class EventRaisedEvent(_Unnumbered):
    """An external event has arrived."""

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
    """How the scheduler retries an activity, times it out (in seconds) and places it."""

    retry: Retry | None = None
    timeout: float | None = None
    start_timeout: float | None = None
    require: Requirement | None = None
    """What the call adds to its instance's requirement."""
    pin: int | None = None
    """The id of the only worker that may run it."""
    tenant: str | None = None
    """In place of its instance's."""


class TaskScheduledEvent(Action):
    """The code has called an activity."""

    name: str
    version: str = ""
    input: str | None = None
    priority: int | None = None
    options: ActivityOptions | None = None
    tags: dict[str, str] | None = None

    def step(self) -> str:
        return f'call activity "{self.name}"'


class SubOrchestrationInstanceCreatedEvent(Action):
    """The code has started a child."""

    name: str
    instance_id: str
    version: str = ""
    input: str | None = None
    priority: int | None = None
    retry: Retry | None = None
    tags: dict[str, str] | None = None
    require: Requirement | None = None
    tenant: str | None = None

    def step(self) -> str:
        return f'call sub-orchestration "{self.name}"'


class TimerCreatedEvent(Action):
    """The code has set a timer, or a wait's timeout."""

    fire_at: datetime

    def step(self) -> str:
        return "create a timer"


class EventSentEvent(Action):
    """The code has raised an event to another instance."""

    name: str
    instance_id: str
    input: str | None = None

    def step(self) -> str:
        return f'send event "{self.name}" to "{self.instance_id}"'


class EntityOperationCalledEvent(Action):
    """The code has sent an entity an operation, and expects its result."""

    operation: str = field(name="name")
    target_instance_id: str
    input: str | None = None

    def step(self) -> str:
        return f'call "{self.operation}" on {self.target_instance_id}'


class EntityOperationSignaledEvent(Action):
    """The code has sent an entity an operation, and expects no answer."""

    operation: str = field(name="name")
    target_instance_id: str
    input: str | None = None
    scheduled_time: datetime | None = None

    def step(self) -> str:
        return f'signal "{self.operation}" to {self.target_instance_id}'


class EntityLockRequestedEvent(Action):
    """The code has asked to enter a critical section."""

    lock_set: list[str]

    def step(self) -> str:
        return f"lock {', '.join(self.lock_set)}"


class EntityUnlockSentEvent(Action):
    """The code has left a critical section, or withdrawn its request for one."""

    lock_set: list[str]

    def step(self) -> str:
        return f"unlock {', '.join(self.lock_set)}"


class Outcome(_Unnumbered):
    """How the task of an earlier action ended."""

    task_scheduled_id: int = field(name="id")


class Success(Outcome):
    """A task has ended well."""

    result: str | None = None
    worker: str | None = None
    worker_id: int | None = None
    attempt: int = 1
    started_at: datetime | None = None
    """When an activity's last attempt was claimed. None if that was as it was scheduled."""


class Failure(Outcome):
    """A task has failed, timed out or been dropped, and will not be retried."""

    failure: str
    worker: str | None = None
    worker_id: int | None = None
    cause: Literal["failed", "timed_out", "dropped"] = "failed"
    attempt: int = 1
    started_at: datetime | None = None

    @property
    def failure_details(self) -> FailureDetails:
        return decode_failure(self.failure)


class TaskCompletedEvent(Success):
    """An activity has returned."""


class TaskFailedEvent(Failure):
    """An activity has ended without a result."""


class SubOrchestrationInstanceCompletedEvent(Success):
    """A child has returned."""


class SubOrchestrationInstanceFailedEvent(Failure):
    """A child has ended without a result."""


class EntityOperationCompletedEvent(Success):
    """An entity's operation has returned."""


class EntityOperationFailedEvent(Failure):
    """An entity's operation has failed."""


class EntityLockGrantedEvent(Success):
    """The orchestration holds every entity of its critical section."""


class TimerFiredEvent(Success):
    """A timer's time has come."""

    @property
    def timer_id(self) -> int:
        return self.task_scheduled_id


class Note(_Unnumbered):
    """Something that the code did or met, which replay does not compare."""


class TaskCancelRequestedEvent(Note):
    """The code has cancelled a task. Only a timer ends by that alone."""

    task_scheduled_id: int = field(name="id")


class PatchedEvent(Note):
    """The code has taken the new branch of `ctx.patched`."""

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

_encode = msgspec.json.Encoder(enc_hook=str.__str__).encode  # for a `Spooled`
_decode = msgspec.json.Decoder(list[AnyHistoryEvent]).decode


ABBREVIATED = (
    '[{"type":"OrchestratorStarted","worker":"',
    '","worker_id":',
    ',"timestamp":"20',
    '"},{"type":"ExecutionStarted"',
    '"},{"type":"TaskCompleted","id":',
    '},{"type":"TaskScheduled","id":',
    '},{"type":"ExecutionCompleted","status":"completed"}]',
    ',"name":"',
    '","input":"',
    ',"result":"',
    '","worker":"',
    ',"started_at":"20',
    r"\":\"",
    r"\":",
    r",\"",
    r"{\"",
    r"\"}",
)
"""A short turn is stored with the nth of these as the character n, which JSON never has.

`dtpg.expand_events` undoes that in SQL. A phrase can be added at the end, and none can change."""

_ABBREVIATIONS = [(phrase, chr(code)) for code, phrase in enumerate(ABBREVIATED, 1)]
_FOR_SEALED = [pair for pair in _ABBREVIATIONS if len(pair[0]) > 30]
"""Beside ciphertext, the short phrases save too little to be worth a search."""
_SHORT_TURN = 2000
"""PostgreSQL compresses longer ones itself."""


def encode_turn(events: Sequence[HistoryEvent | dict[str, Any]], *, is_sealed: bool = False) -> str:
    text = _encode(events).decode()
    if len(text) < _SHORT_TURN and text.startswith(ABBREVIATED[0]):
        for phrase, character in _FOR_SEALED if is_sealed else _ABBREVIATIONS:
            text = text.replace(phrase, character)
    return text


def encode_in_full(events: Sequence[HistoryEvent]) -> str:
    """Without abbreviations, for a turn that is written again before it is stored."""
    return _encode(events).decode()


def expand_turn(text: str) -> str:
    """Return a stored turn as JSON."""
    if text.startswith("\x01"):
        for phrase, character in _ABBREVIATIONS:
            text = text.replace(character, phrase)
    return text


def decode_turns(turns: Iterable[str]) -> list[AnyHistoryEvent]:
    return [event for turn in turns for event in _decode(expand_turn(turn))]
