"""The events that code may read ahead of their turn: a live turn's, and a history's."""

from collections import defaultdict, deque
from collections.abc import Sequence

from dtpg.model import history
from dtpg.model.exchange import Message
from dtpg.replay.events import NO_EVENT, Received
from dtpg.replay.journal import Journal
from dtpg.replay.rewind import Indexed, Reopened, Resumed


class MailAhead:
    """The events in a turn's mail that have not been handled yet."""

    def __init__(
        self, messages: Sequence[Message], recorded: list[history.HistoryEvent], first_index: int
    ) -> None:
        """`recorded` is the turn's part of the history, which begins at `first_index`."""
        self._recorded, self._first_index = recorded, first_index
        self._left: dict[str, deque[Message]] = defaultdict(deque)
        for message in messages:
            if message.type == "event":
                self._left[_key_of(message)].append(message)
        self.taken: set[int] = set()

    def reach(self, message: Message) -> history.EventRaisedEvent | None:
        """Return the event whose turn has come, unless the code has read it already."""
        if message.id in self.taken:
            return None
        self._left[_key_of(message)].popleft()
        return history.EventRaisedEvent(message.name or "", message.payload, message.id)

    def next_sequence(self, key: str) -> int:
        left = self._left.get(key)
        return left[0].id if left else NO_EVENT

    def take(self, key: str, during: int) -> Received | None:
        if not (left := self._left.get(key)):
            return None
        message = left.popleft()
        self.taken.add(message.id)
        event = history.EventRaisedEvent(message.name or "", message.payload, message.id, during)
        self._recorded.append(event)
        return Received(self._first_index + len(self._recorded) - 1, event)


class HistoryAhead:
    """The events further on in a history that the code may read now.

    Those are the ones that it read ahead when the history was made. In the new course that a rewind
    sets, they are also all that came before the rewind and, the first time, the next turn's mail.
    """

    def __init__(self, events: Sequence[Indexed], journal: Journal, mail: MailAhead | None) -> None:
        self._journal, self._mail = journal, mail
        self._left: dict[str, deque[Received]] = defaultdict(deque)
        self._rewinds: dict[int, int] = {}
        """For each plan, by its identity, the index of its rewind."""
        for index, event in events:
            if type(event) is history.EventRaisedEvent:
                self._left[event.name.casefold()].append(Received(index, event))
            elif type(event) is Reopened:
                self._rewinds[id(event.plan)] = index
        self._open: list[history.RewindPlan] = []
        self._taken: set[int] = set()

    def reach(self, found: Indexed) -> bool:
        """Move on to this event. Returns False if the code has read it already."""
        index, event = found
        if type(event) is history.EventRaisedEvent:
            if index in self._taken:
                return False
            self._left[event.name.casefold()].popleft()
        elif type(event) is Resumed:
            self._open.append(event.plan)
        return True

    def next_sequence(self, key: str) -> int:
        if left := self._left.get(key):
            return left[0].event.sequence
        return NO_EVENT if self._mail is None else self._mail.next_sequence(key)

    def take(self, key: str, during: int) -> Received | None:
        begun = [
            self._rewinds[id(plan)]
            for plan in self._open
            if self._journal.next_id >= plan.first_dropped_id  # past the steps that it keeps
        ]
        if not (left := self._left.get(key)):
            if self._mail is None or not self._journal.is_fresh:
                return None
            return self._mail.take(key, during) if max(self._rewinds.values()) in begun else None
        at, event = left[0]
        passed = [rewind for rewind in self._rewinds.values() if during < rewind < at]
        was_read_here = event.during == during and (not passed or max(passed) in begun)
        # Release 0.1 recorded no sequence, and its rewinds read nothing ahead.
        if not (was_read_here or (event.sequence and at < max(begun, default=0))):
            return None
        self._taken.add(at)
        return left.popleft()


def _key_of(message: Message) -> str:
    return (message.name or "").casefold()
