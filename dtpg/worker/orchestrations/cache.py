"""Keeps instances between their turns, within bounds."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

_MOST_ENTRIES = 20_000
_MOST_BYTES = 128 * 1024 * 1024
_IDLE_SECONDS = 30.0
_COSTLY_BYTES = 64 * 1024
"""A history this large is slow to replay, so its instance stays however long it is idle."""


class Cache(Generic[T]):
    """Evicts the oldest entries by count, by size and by idle time."""

    def __init__(self, on_evict: Callable[[T], object]) -> None:
        self._on_evict = on_evict
        self._entries: OrderedDict[int, tuple[T, int, float]] = OrderedDict()
        self._bytes = 0

    def put(self, key: int, value: T, size: int, now: float) -> None:
        entries = self._entries
        entries[key] = (value, size, now)
        self._bytes += size
        while len(entries) > _MOST_ENTRIES or (self._bytes > _MOST_BYTES and len(entries) > 1):
            self._evict_oldest()

    def take(self, key: int) -> T | None:
        if (entry := self._entries.pop(key, None)) is None:
            return None
        self._bytes -= entry[1]
        return entry[0]

    def expire(self, now: float) -> None:
        """An idle instance is waiting for long, or has ended on another worker."""
        while self._entries:
            key, (value, size, since) = next(iter(self._entries.items()))
            if now < since + _IDLE_SECONDS:
                return
            if size < _COSTLY_BYTES:
                self._evict_oldest()
            else:
                self._entries[key] = (value, size, now)
                self._entries.move_to_end(key)

    def clear(self) -> None:
        while self._entries:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        _, (value, size, _) = self._entries.popitem(last=False)
        self._bytes -= size
        self._on_evict(value)
