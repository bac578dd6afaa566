"""The events that code may read ahead of their turn: a live turn's, and a history's."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from dtpg.model import history
from dtpg.model.exchange import Message
from dtpg.replay.events import NO_EVENT, Received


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
    """The events that were read ahead when the history was made."""

    def __init__(self, events: Iterable[tuple[int, history.HistoryEvent]]) -> None:
        self._left: dict[tuple[str, int], deque[Received]] = defaultdict(deque)
        for index, event in events:
            if type(event) is history.EventRaisedEvent and event.during is not None:
                self._left[event.name.casefold(), event.during].append(Received(index, event))
        self.taken: set[int] = set()

    def next_sequence(self, key: str) -> int:
        return NO_EVENT

    def take(self, key: str, during: int) -> Received | None:
        if not (left := self._left.get((key, during))):
            return None
        self.taken.add(left[0].at)
        return left.popleft()


def _key_of(message: Message) -> str:
    return (message.name or "").casefold()
