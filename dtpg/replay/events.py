"""External events. One goes to a wait that is being awaited, and otherwise stays buffered.

So a wait that lost a race, and was left behind, cannot swallow the next event.

Code that asks `is_complete` also sees the events further on in the turn's mail. Otherwise code
that drains its events and returns would end past them.
"""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import islice
from typing import Any, NamedTuple, Protocol, TypeVar

from dtpg.model import history, limits, payloads
from dtpg.model.errors import PayloadError, TaskCancelledError
from dtpg.model.failures import FailureDetails, TaskFailedError, TaskTimeoutError, describe
from dtpg.replay.scheduled import Leaf, TaskTable, TimerTask
from dtpg.replay.tasks import Group, Task

T_co = TypeVar("T_co", covariant=True)


NO_EVENT = 2**62
"""Stands for the sequence of an event that has not come."""


class Received(NamedTuple):
    """An event, and its index in the history."""

    at: int
    event: history.EventRaisedEvent

    def order(self) -> tuple[int, int]:
        return self.event.sequence, self.at


class EventWait(Leaf[T_co]):
    """A wait for the next event of one name."""

    __slots__ = (
        "_deadline",
        "_decode",
        "_events",
        "_expired_at",
        "_key",
        "_lost_to_timer",
        "_name",
        "_since",
    )
    _has_event_waits = True

    def __init__(
        self,
        table: TaskTable,
        events: Events,
        name: str,
        decode: payloads.Decoder,
        until: datetime | None,
    ) -> None:
        super().__init__(table)
        self._events = events
        self._name, self._key = name, name.casefold()
        self._decode = decode
        self._since = table.journal.now
        self._expired_at: int | None = None
        self._lost_to_timer = False
        """It has lost a race against a timer, which a later event must not overturn."""
        self._deadline = None if until is None else _Deadline(table, self, until)

    def cancel(self) -> bool:
        if self._done:
            return False
        self._stop_deadline()
        self._fail(TaskCancelledError("The wait was cancelled."), self._table.journal.index)
        return True

    def _poll(self) -> None:
        journal, deadline = self._table.journal, self._deadline
        is_overdue = deadline is not None and deadline._action.fire_at <= journal.now
        if not (self._lost_to_timer or is_overdue):
            self._events.look_ahead(self._key, journal.index)
        self._try()

    def _try(self) -> None:
        if (raised := self._next_event()) is not None:
            self._events.remove(self._key)
            self._take(raised)
        elif self._expired_at is not None:
            message = f'The event "{self._name}" did not come in time.'
            details = FailureDetails(message, "dtpg.TaskTimeoutError")
            self._fail(TaskTimeoutError(message, details), self._expired_at)

    def _next_event(self) -> Received | None:
        """An event that came in time counts, also for a wait that is awaited too late."""
        raised = self._events.oldest(self._key)
        is_late = raised and self._expired_at is not None and raised.at > self._expired_at
        return None if is_late else raised

    def _take(self, raised: Received) -> None:
        self._stop_deadline()
        what = f'data of the event "{self._name}"'
        try:
            value = self._table.journal.decode(self._decode, raised.event.input, what, raised.at)
        except PayloadError as error:
            self._see()
            self._fail(TaskFailedError(str(error), describe(error)), raised.at)
        else:
            self._settle(value)

    def _task_name(self) -> str:
        return self._name

    def _rerun_id(self) -> int | None:
        if self._deadline is None or not isinstance(self._error, TaskTimeoutError):
            return None
        return self._deadline._id

    def _stop_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()


class _Deadline(TimerTask):
    """The timer behind a wait's timeout."""

    __slots__ = ("_span", "_wait")

    def __init__(self, table: TaskTable, wait: EventWait[Any], until: datetime) -> None:
        super().__init__(table, history.TimerCreatedEvent(table.journal.new_id(), until))
        self._wait, self._span = wait, min(until - table.journal.now, limits.LONGEST_DURATION)

    def _rerun(self, now: datetime) -> None:
        self._action.fire_at = now + max(self._span, timedelta(0))
        super()._rerun(now)

    def _end(self, outcome: history.Outcome, index: int) -> None:
        self._settle(None)
        self._wait._expired_at = index
        if self._wait._next_event() is None:
            self._wait._try()


class _Armed(NamedTuple):
    """A wait that the code is awaiting."""

    wait: EventWait[Any]
    groups: tuple[Task[Any], ...]
    """Those through which it is awaited. Once one of them has ended, it no longer is."""

    def is_awaited(self) -> bool:
        return not self.wait._done and not any(group._done for group in self.groups)


class Ahead(Protocol):
    """The events that come after the one being handled: see dtpg/replay/lookahead.py."""

    def take(self, key: str, during: int) -> Received | None: ...
    def next_sequence(self, key: str) -> int: ...


class Events:
    """An execution's buffered events, and the waits that its code is awaiting."""

    def __init__(self) -> None:
        self._buffered: dict[str, deque[Received]] = {}
        self._counts: dict[str, int] = {}
        """Of the buffered, by name as it was spelled, since SQL cannot casefold."""
        self._armed: dict[str, deque[_Armed]] = {}
        self.ahead: Ahead | None = None
        self.names: dict[str, None] = {}
        """The first hundred that the code has looked for."""
        self.looked_before: dict[str, int] = {}
        """For each name that this turn looked for, the sequence of the latest event it found."""
        self.polled: dict[str, None] = {}
        """The names that this turn polled for in vain."""

    def arm(self, task: Task[Any]) -> None:
        """The code awaits this task. Buffered events are handed out in the order they came."""
        self._armed = {}
        for armed in _waits_in(task, ()):
            armed.wait._lost_to_timer = False
            self._armed.setdefault(armed.wait._key, deque()).append(armed)
        self._note_armed()
        available = [
            (raised.order(), key)
            for key, waits in self._armed.items()
            for raised, _ in zip(self._buffered.get(key, ()), waits, strict=False)
        ]
        for _, key in sorted(available):
            self._offer(key)
        for waits in self._armed.values():
            for armed in waits:
                if armed.wait._expired_at is not None and armed.is_awaited():
                    armed.wait._try()

    def poll_armed(self, awaited: Task[Any], during: int) -> None:
        """Offer the awaited waits the events that come later in the turn too."""
        for key in self._armed:
            self.look_ahead(key, during)
        self.arm(awaited)

    def disarm(self, *, by_timer: bool = False) -> None:
        for waits in self._armed.values() if by_timer else ():
            for armed in waits:
                armed.wait._lost_to_timer = True
        self._armed = {}

    def receive(self, event: history.EventRaisedEvent, index: int) -> None:
        self._offer(self.buffer(Received(index, event)))

    def buffer(self, raised: Received) -> str:
        key = raised.event.name.casefold()
        buffered = self._buffered.setdefault(key, deque())
        if buffered and raised.order() < buffered[-1].order():  # an earlier execution left it
            bisect.insort(buffered, raised, key=Received.order)
        else:
            buffered.append(raised)
        self._counts[raised.event.name] = self._counts.get(raised.event.name, 0) + 1
        return key

    def look_ahead(self, key: str, during: int) -> None:
        if key in self._buffered:
            return
        if self.ahead is None or (raised := self.ahead.take(key, during)) is None:
            self.polled[key] = None
        else:
            self.buffer(raised)

    def oldest(self, key: str) -> Received | None:
        if buffered := self._buffered.get(key):
            self._note(key, buffered[0].event.sequence)
            return buffered[0]
        self._note(key, NO_EVENT if self.ahead is None else self.ahead.next_sequence(key))
        return None

    def _note_armed(self) -> None:
        for key in self._armed:
            self.oldest(key)

    def _note(self, key: str, before: int) -> None:
        self.looked_before[key] = max(before, self.looked_before.get(key, 0))
        if len(self.names) < 100:
            self.names[key] = None

    def begin_turn(self) -> None:
        if self.looked_before:
            self.looked_before, self.polled = {}, {}

    def remove(self, key: str) -> None:
        name = self._buffered[key].popleft().event.name
        self._counts[name] -= 1
        if not self._counts[name]:
            del self._counts[name]
        if not self._buffered[key]:
            del self._buffered[key]

    def unread(self) -> list[history.EventRaisedEvent]:
        found = [raised for buffered in self._buffered.values() for raised in buffered]
        return [raised.event for raised in sorted(found, key=Received.order)]

    def unread_counts(self, most_names: int | None) -> dict[str, int] | None:
        return dict(islice(self._counts.items(), most_names)) if self._counts else None

    def end_turn(self) -> dict[str, datetime] | None:
        """Return the first hundred names that are still awaited, and since when."""
        if not self._armed:
            return None
        self._note_armed()  # a wait that has had one of several events still looks for the next
        found: dict[str, datetime] = {}
        for waits in self._armed.values():
            if wait := next((armed.wait for armed in waits if armed.is_awaited()), None):
                found[wait._name] = wait._since
                if len(found) == 100:
                    break
        return found or None

    def _offer(self, key: str) -> None:
        waits = self._armed.get(key)
        while waits and key in self._buffered:
            armed = waits.popleft()
            if armed.is_awaited():
                armed.wait._try()
                if armed.wait._expired_at is None:
                    break
        if waits is not None and not waits:
            del self._armed[key]


def _waits_in(task: Task[Any], groups: tuple[Task[Any], ...]) -> Iterator[_Armed]:
    if task._done or not task._has_event_waits:
        return
    if isinstance(task, EventWait):
        yield _Armed(task, groups)
    elif isinstance(task, Group):
        for member in task._members:
            yield from _waits_in(member, (*groups, task))
