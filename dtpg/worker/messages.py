"""All that other threads can tell a worker's loop."""

import enum
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Protocol

import msgspec

from dtpg.model.exchange import ClaimedTurn, Cursor, Turn
from dtpg.worker.activities.attempts import Attempt


class Signal(enum.Enum):
    """A message with no data."""

    STOP_CLAIMING = enum.auto()
    ABANDON = enum.auto()
    """End without waiting for what is still running."""
    LEASE_LOST = enum.auto()
    MAINTENANCE_DUE = enum.auto()
    WAKE = enum.auto()


class MailAnnounced(msgspec.Struct):
    """Instances that this worker holds have new mail."""

    keys: list[int]


class Listening(msgspec.Struct):
    """Whether notifications reach the worker from now on."""

    is_on: bool


class BeatAnswered(msgspec.Struct):
    """What a heartbeat or a poll has found."""

    cursors: list[Cursor] | None
    due_in: float


class TransactionEnded(msgspec.Struct):
    """An attempt that still runs no longer has a connection."""

    attempt: Attempt


class TurnEnded(msgspec.Struct):
    """An `Instance`'s turn has ended, which ran so long that another thread took the loop over."""

    instance: Any
    outcome: Turn | str


class EntityTurnEnded(msgspec.Struct):
    """An entity's turn has run."""

    claim: ClaimedTurn
    token: int
    outcome: Turn | str | None
    """A string says why it must stall. None hands it back."""


class Request(Protocol):
    """Work that an executor has sent to another process."""

    def on_answer(self, answer: Any) -> None:
        """Called in the loop's thread."""


class Answered(msgspec.Struct):
    """Another process's answer, which only its request can read."""

    request: Request
    answer: object


Inbound = (
    Attempt  # that has finished
    | Cursor
    | MailAnnounced
    | EntityTurnEnded
    | Answered
    | BeatAnswered
    | TransactionEnded
    | TurnEnded
    | Listening
    | Signal
)
Post = Callable[[Inbound], object]
InboundQueue = SimpleQueue[Inbound]


class LoopHandle(Protocol):
    """The loop as the heartbeat's thread may use it."""

    @property
    def busy_at(self) -> float: ...
    @property
    def post(self) -> Post: ...
    def running_attempts(self) -> list[Attempt]: ...
