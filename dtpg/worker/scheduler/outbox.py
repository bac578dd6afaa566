"""What a worker has finished, from then until the scheduler has answered its report."""

import bisect
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Literal, assert_never

import msgspec

from dtpg.model.exchange import Batch, Refusal, Reply, Report, Turn
from dtpg.model.payload_fields import estimate_size
from dtpg.worker.activities.attempts import Attempt, Ending
from dtpg.worker.ledger import SMALL_BYTES
from dtpg.worker.scheduler.connection import SchedulerConnection

_ENTRIES_A_BATCH = 2000
_BYTES_A_BATCH = 8 * 1024 * 1024
MOST_TURN_BYTES = 4 * _BYTES_A_BATCH

Subject = tuple[int, int]
"""An instance's key and a task, which is 0 for the instance's own item."""


class Entry:
    """One report to the scheduler, which commits as a whole or not at all."""

    size: int
    finished: Sequence[Attempt] = ()
    """The attempts whose slots are free once it has committed."""
    waited = 0.0
    """For how long it has been put off in all."""
    sealed: dict[str | None, str | None] | None = None
    """What is stored for each of its payloads, if they were sealed ahead of sending."""

    @abstractmethod
    def subject(self) -> Subject: ...

    @abstractmethod
    def add_to(self, batch: Batch) -> None: ...


class OutcomeEntry(Entry):
    """An activity's outcome."""

    is_refused = False
    is_replaced = False
    """It is the failure that says why the first outcome could not be stored."""

    def __init__(self, attempt: Attempt) -> None:
        # Read once, since a thread that the activity left behind may go on changing it.
        self.progress = attempt.control.progress
        self.size = len(attempt.outcome.payload or "") + len(self.progress or "")
        self.attempt, self.finished = attempt, (attempt,)

    def subject(self) -> Subject:
        return self.attempt.invocation.key, self.attempt.invocation.task

    def add_to(self, batch: Batch) -> None:
        attempt, outcome = self.attempt, self.attempt.outcome
        report = attempt.report(outcome.payload)
        match outcome.ending:
            case Ending.RETURNED:
                batch.results.append(report)
                return
            case Ending.COMMITTED:
                batch.maintain = True  # relays the result
                return
            case Ending.HANDED_BACK:
                batch.maintain = True  # a commit whose reply was lost may have got through
                batch.releases.append(report)
            case Ending.FAILED | Ending.FAILED_FOR_GOOD | Ending.CANCELLED:
                report.retryable = outcome.ending is Ending.FAILED
                report.is_cancelled = outcome.ending is Ending.CANCELLED
                batch.failures.append(report)
            case _:
                assert_never(outcome.ending)
        if self.progress is not None:
            batch.heartbeats.append(attempt.report(self.progress))


class TurnEntry(Entry):
    """A turn, with the results that were folded into it."""

    def __init__(self, turn: Turn, folded: Sequence[Attempt] = ()) -> None:
        self.finished, self.turn = folded, turn
        if turn.events is None or turn.failure is not None or turn.actions is not None:
            self.size = estimate_size(turn)
        else:  # the usual turn is spared that walk, since its events repeat its calls' inputs
            self.size = (
                2 * len(turn.events) + len(turn.output or "") + len(turn.custom_status or "")
            )

    def subject(self) -> Subject:
        return self.turn.key, 0

    def add_to(self, batch: Batch) -> None:
        batch.turns.append(self.turn)
        if self.finished:
            self.turn.folded = [attempt.report() for attempt in self.finished]


class EntityTurn(TurnEntry):
    """An entity's turn. The worker keeps nothing else of an entity."""


class Notice(Entry):
    """A report that nothing in the worker waits for."""

    def __init__(
        self,
        section: Literal["heartbeats", "stalls", "releases", "refusals"],
        item: Report | Refusal,
    ) -> None:
        self.section, self.item = section, item
        self.size = len(item.payload or "" if isinstance(item, Report) else item.reason)

    def subject(self) -> Subject:
        """A refusal has none, since its success says nothing about what was refused."""
        return (self.item.key, self.item.task) if isinstance(self.item, Report) else (0, 0)

    def add_to(self, batch: Batch) -> None:
        getattr(batch, self.section).append(self.item)


class InFlight(msgspec.Struct):
    """A batch that awaits its reply, and the entries that it was made of."""

    entries: list[Entry]
    batch: Batch
    sent_at: float
    eager: list[Attempt] | None = None
    """The activities that its turns ask to run at once."""


class Outbox:
    """Queues entries, and sends them one batch at a time.

    Large ones queue apart, so that a small one waits for at most a batch of them.
    """

    def __init__(self, connection: SchedulerConnection) -> None:
        self._connection = connection
        self._small: deque[Entry] = deque()
        self._large: deque[Entry] = deque()
        self._put_off: list[tuple[float, Entry]] = []
        self.in_flight: InFlight | None = None
        self.untried: list[list[Entry]] = []
        """The parts of a refused batch that are yet to be sent again."""
        self.may_maintain = True
        """False after refused maintenance, whose jobs then go in calls of their own."""
        self.quiet_until = self._rests_until = 0.0

    def __bool__(self) -> bool:
        return bool(self._small or self._large or self._put_off)

    def __len__(self) -> int:
        return len(self._small) + len(self._large) + len(self._put_off)

    def add(self, entry: Entry) -> None:
        # Heartbeats must keep their order.
        is_large = entry.size > SMALL_BYTES and type(entry) is not Notice
        (self._large if is_large else self._small).append(entry)

    def add_outcomes(self, finished: Iterable[Attempt]) -> None:
        for one in finished:
            self.add(OutcomeEntry(one))

    def has_ready(self) -> bool:
        return bool(self._small or self._large)

    def has_room_for_turns(self) -> bool:
        """For orchestrations' turns. Entities are bounded by their slots."""
        if not self._large:
            return True
        turns = [entry for entry in self._large if isinstance(entry, TurnEntry)]
        return sum(turn.size for turn in turns if type(turn) is not EntityTurn) < MOST_TURN_BYTES

    def refused_outcomes(self) -> Sequence[Attempt]:
        if not self._put_off:
            return ()
        return [e.attempt for _, e in self._put_off if type(e) is OutcomeEntry and e.is_refused]

    def take(self) -> list[Entry]:
        """Return a batch's worth."""
        turn_keys: set[int] = set()
        entries = _take(self._small, turn_keys)
        return entries + _take(self._large, turn_keys) if self._large else entries

    def batch_of(self, entries: list[Entry]) -> Batch:
        batch = Batch()
        for entry in entries:
            entry.add_to(batch)
        batch.maintain &= self.may_maintain
        return batch

    def send(self, entries: list[Entry], batch: Batch) -> None:
        self.in_flight = InFlight(entries, batch, now := time.monotonic())
        batch.quiet = now < self.quiet_until
        batch.notify_first = not batch.maintain and all(map(Turn.is_plain, batch.turns))
        self._connection.send(self._as_stored(entries, batch))

    def _as_stored(self, entries: list[Entry], batch: Batch) -> Batch:
        """Return the batch of these entries with its payloads as the database keeps them."""
        return batch

    def close(self) -> None:
        """Stop whatever it does in other threads."""

    def receive(self) -> tuple[InFlight, Reply]:
        """Wait for the reply. If this raises, the call stays in flight."""
        assert self.in_flight is not None
        call, reply, self.in_flight = self.in_flight, self._connection.receive(), None
        return call, reply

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

    def keep_only_outcomes(self) -> list[Entry]:
        """After a lost reply turns are taken again, but a result is never worked out twice.

        Returns all the entries that there were.
        """
        entries = [*(entry for _, entry in self._put_off), *self._small, *self._large]
        entries += [entry for part in self.untried for entry in part]
        # What was just tried goes last, or one that keeps losing the connection starves the rest.
        entries += self.in_flight.entries if self.in_flight else []
        self._small, self._large, self._put_off, self.untried = deque(), deque(), [], []
        self.in_flight = None
        self.add_outcomes(dict.fromkeys(one for entry in entries for one in entry.finished))
        return entries


def _take(queue: deque[Entry], turn_keys: set[int]) -> list[Entry]:
    entries: list[Entry] = []
    size = 0
    while queue and len(entries) < _ENTRIES_A_BATCH:
        entry = queue[0]
        size += entry.size
        if entries and size > _BYTES_A_BATCH:
            break
        if isinstance(entry, TurnEntry):
            # A stale turn beside its successor would take the successor's results down with it.
            if entry.turn.key in turn_keys:
                break
            turn_keys.add(entry.turn.key)
        entries.append(queue.popleft())
    return entries
