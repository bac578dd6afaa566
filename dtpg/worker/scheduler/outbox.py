"""What a worker has finished and not yet reported."""

import bisect
import time
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from dtpg.model.exchange import Batch, Refusal, Report, Turn
from dtpg.worker.activities.attempts import Attempt
from dtpg.worker.ledger import SMALL_BYTES

if TYPE_CHECKING:
    from dtpg.worker.orchestrations.instances import Instance

_ENTRIES_A_BATCH = 2000
_BYTES_A_BATCH = 8 * 1024 * 1024
_MOST_TURN_BYTES = 4 * _BYTES_A_BATCH

Subject = tuple[int, int]
"""An instance's key and a task, which is 0 for the instance's own item."""


class Entry:
    """Commits as a whole or not at all."""

    __slots__ = ("attempts", "size", "waited")

    def __init__(self, size: int, attempts: list[Attempt]) -> None:
        self.size = size
        self.attempts = attempts
        """Those whose slots are free once it has committed."""
        self.waited = 0.0
        """For how long it has been put off in all."""

    def subject(self) -> Subject:
        raise NotImplementedError

    def add_to(self, batch: Batch) -> None:
        raise NotImplementedError


class Outcome(Entry):
    """An activity's result or failure."""

    __slots__ = ("is_refused", "is_replaced")

    def __init__(self, attempt: Attempt) -> None:
        Entry.__init__(self, len(attempt.outcome or "") + len(attempt.heartbeat or ""), [attempt])
        self.is_refused = False
        self.is_replaced = False
        """It is the failure that says why the first outcome could not be stored."""

    def subject(self) -> Subject:
        item = self.attempts[0].item
        return item.key, item.task

    def add_to(self, batch: Batch) -> None:
        [attempt] = self.attempts
        if attempt.is_committed or attempt.is_handed_back:
            batch.sweep = True  # relays the result, if it did commit
            if not attempt.is_handed_back:
                return
            batch.releases.append(attempt.report())
        elif attempt.is_failed:
            batch.failures.append(attempt.report(attempt.outcome))
        else:
            batch.results.append(attempt.report(attempt.outcome))
            return
        if attempt.heartbeat is not None:
            batch.heartbeats.append(attempt.report(attempt.heartbeat))


class TurnEntry(Entry):
    """A turn, with the results that were folded into it. An entity's has no instance in memory."""

    __slots__ = ("instance", "turn")

    def __init__(self, turn: Turn, instance: "Instance[Any] | None", folded: list[Attempt]) -> None:
        size = 2 * len(turn.events or "") + len(turn.output or "") + len(turn.custom_status or "")
        if turn.events is None and (turn.actions is not None or turn.calls):
            size += _action_bytes(turn)
        Entry.__init__(self, size, folded)
        self.turn, self.instance = turn, instance

    def subject(self) -> Subject:
        return self.turn.key, 0

    def add_to(self, batch: Batch) -> None:
        batch.turns.append(self.turn)
        for attempt in self.attempts:
            batch.folded.append(attempt.report())


def _action_bytes(turn: Turn) -> int:
    payloads = [call.input for call in turn.calls]
    if (actions := turn.actions) is not None:
        payloads += [send.payload for send in actions.sends]
        payloads += [start.input for start in actions.starts]
        if actions.continuation is not None:
            payloads += [actions.continuation.input, actions.continuation.events]
    return sum(100 + len(payload or "") for payload in payloads)


class Notice(Entry):
    """A report that nothing in the worker waits for."""

    __slots__ = ("report", "section")

    def __init__(
        self, section: Literal["heartbeats", "stalls", "releases"], report: Report
    ) -> None:
        super().__init__(len(report.payload or ""), [])
        self.section, self.report = section, report

    def subject(self) -> Subject:
        return self.report.key, self.report.task

    def add_to(self, batch: Batch) -> None:
        getattr(batch, self.section).append(self.report)


class RefusalNote(Entry):
    """Has the scheduler show what the database keeps refusing."""

    __slots__ = ("refusal",)

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(len(refusal.reason), [])
        self.refusal = refusal

    def subject(self) -> Subject:
        return 0, 0  # its success says nothing about what was refused

    def add_to(self, batch: Batch) -> None:
        batch.refusals.append(self.refusal)


class Outbox:
    """Large entries queue apart, so that a small one waits for at most a batch of them."""

    def __init__(self) -> None:
        self._small: deque[Entry] = deque()
        self.large: deque[Entry] = deque()
        self._put_off: list[tuple[float, Entry]] = []
        self._rests_until = 0.0

    def __len__(self) -> int:
        return len(self._small) + len(self.large) + len(self._put_off)

    def add(self, entry: Entry) -> None:
        # Heartbeats must keep their order.
        is_large = entry.size > SMALL_BYTES and type(entry) is not Notice
        (self.large if is_large else self._small).append(entry)

    def has_ready(self) -> bool:
        return bool(self._small or self.large)

    def has_room_for_turns(self) -> bool:
        return (
            not self.large
            or sum(
                entry.size for entry in self.large if type(entry) is TurnEntry and entry.instance
            )
            < _MOST_TURN_BYTES
        )

    def large_entity_turns(self) -> int:
        return sum(type(entry) is TurnEntry and entry.instance is None for entry in self.large)

    def refused_outcomes(self) -> int:
        return sum(type(entry) is Outcome and entry.is_refused for _, entry in self._put_off)

    def take(self) -> list[Entry]:
        """Return a batch's worth."""
        turn_keys: set[int] = set()
        entries = _take(self._small, turn_keys)
        return entries + _take(self.large, turn_keys) if self.large else entries

    def put_off(self, entry: Entry, rest: float = 0.0) -> None:
        """Have it tried later, alone. Those that need a `rest` first take their rests in turn."""
        now = time.monotonic()
        pause = min(entry.waited + 0.1, 2.0)
        if rest:
            self._rests_until = max(self._rests_until, now) + rest
            pause = max(pause, self._rests_until - now)
        entry.waited += pause
        bisect.insort(self._put_off, (now + pause, entry), key=lambda pair: pair[0])

    def next_due(self) -> float | None:
        return self._put_off[0][0] if self._put_off else None

    def take_put_off(self) -> Entry:
        return self._put_off.pop(0)[1]

    def keep_only_outcomes(self, unanswered: Iterable[Entry]) -> list[Entry]:
        """After a lost reply turns are taken again, but a result is never worked out twice.

        Returns all the entries that there were.
        """
        # What was just tried goes last, or one that keeps losing the connection starves the rest.
        entries = [*(entry for _, entry in self._put_off), *self._small, *self.large, *unanswered]
        self._small.clear()
        self.large.clear()
        self._put_off = []
        attempts = dict.fromkeys(attempt for entry in entries for attempt in entry.attempts)
        for attempt in attempts:
            self.add(Outcome(attempt))
        return entries


def _take(queue: deque[Entry], turn_keys: set[int]) -> list[Entry]:
    entries: list[Entry] = []
    size = 0
    while queue and len(entries) < _ENTRIES_A_BATCH:
        entry = queue[0]
        size += entry.size
        if entries and size > _BYTES_A_BATCH:
            break
        if type(entry) is TurnEntry:
            # A stale turn beside its successor would take the successor's results down with it.
            if entry.turn.key in turn_keys:
                break
            turn_keys.add(entry.turn.key)
        entries.append(queue.popleft())
    return entries
