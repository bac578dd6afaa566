"""The rules of a live turn that hold for dtpg's orchestrators and for the SDKs' alike."""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import TypeVar

from dtpg.model import history, limits
from dtpg.model.exchange import Message, RewindInfo, Turn
from dtpg.model.failures import encode_failure
from dtpg.replay.journal import history_full

T = TypeVar("T")


def is_history_full(length: int, size: int) -> bool:
    return length >= limits.HISTORY_EVENTS or size >= limits.HISTORY_BYTES


def out_of_room(unread_events: dict[str, int] | None = None) -> Turn:
    """The turn that fails an instance whose history is full. No retry or rewind could help."""
    info = RewindInfo(retryable=False, tasks=[], obstacle="history")
    failure = encode_failure(history_full())
    return Turn(status="failed", failure=failure, rewind=info, unread_events=unread_events)


def not_before_timers(
    now: datetime, messages: Sequence[Message], execution: T, action_of: Callable[[T, int], object]
) -> datetime:
    """The worker read the clock a moment before a timer fired, and the code must not see that.

    `action_of` finds the recorded action of an execution's open task.
    """
    for message in messages:
        if message.type == "timer":
            action = action_of(execution, message.task or 0)
            if isinstance(action, history.TimerCreatedEvent):
                now = max(now, action.fire_at)
    return now


def last_id(messages: Sequence[Message]) -> int:
    """A result that was folded into the turn has no id."""
    return max((message.id for message in messages), default=0)
