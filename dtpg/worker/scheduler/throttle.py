"""Makes claims smaller while the database refuses them, until the item at fault stands alone."""

from dtpg.model import limits
from dtpg.model.exchange import Batch, Cursor

_USUAL_ITEMS = 512
_SHRINKING = 8
_GROWING_SECONDS = 5.0
_LONGEST_PAUSE = 300.0
_CALM_SECONDS = 60.0


class Throttle:
    """Limits a batch's claims after a refusal, and leaves the queue at fault alone."""

    def __init__(self) -> None:
        self._most = _USUAL_ITEMS
        self._grows_at = 0.0
        self._paused: dict[int, float] = {}
        """Until when each of these queues is left alone."""
        self._pause = self._pause_ends = 0.0
        self.wants_lone_claim = False
        """The next call is to do nothing but claim one item."""

    def refused(self, batch: Batch, is_alone: bool, rest: float, now: float) -> Cursor | None:
        """Returns the queue whose first item is at fault. It is left alone for `rest` seconds."""
        if is_alone and self._most == 1 and len(batch.wanted) == 1:
            [cursor] = batch.wanted
            self._paused[cursor.queue] = now + rest
            self._most = _USUAL_ITEMS
            return cursor
        self._most = max(self._most // _SHRINKING, 1)
        self._grows_at, self.wants_lone_claim = now + _GROWING_SECONDS + rest, self._most == 1
        return None

    def next_pause(self, rest: float, now: float) -> float:
        """How long to set an item at fault aside. It doubles only while refusals keep coming."""
        if now > self._pause_ends + _CALM_SECONDS:
            self._pause = 0.0
        self._pause = min(max(2 * self._pause, 2 * rest, 2.0), _LONGEST_PAUSE)
        self._pause_ends = now + self._pause
        return self._pause

    def apply(self, batch: Batch, now: float) -> None:
        self.wants_lone_claim = False
        if self._paused:
            self._paused = {queue: ends for queue, ends in self._paused.items() if ends > now}
            batch.wanted = [cursor for cursor in batch.wanted if cursor.queue not in self._paused]
        if self._most == _USUAL_ITEMS or (slots := batch.slots) is None:
            return
        if now > self._grows_at:
            self._most, self._grows_at = 2 * self._most, now + _GROWING_SECONDS
        slots.orchestration = min(slots.orchestration, self._most)
        slots.activity = min(slots.activity, self._most)
        slots.entity = min(slots.entity, self._most)
        for room in slots.batches.values():
            room.most = min(room.most, self._most)
        slots.bytes = limits.PAYLOAD_BYTES * self._most // _USUAL_ITEMS
        if self._most == 1:
            del batch.wanted[1:]
