"""Counts the large payloads that a worker holds. Its slots bound the small ones."""

from collections.abc import Collection, Container, Iterable
from typing import NamedTuple

from dtpg.model.exchange import ClaimedTurn, Message
from dtpg.model.filters import Kind
from dtpg.worker.activities.attempts import Attempt

SMALL_BYTES = 64 * 1024


class Room(NamedTuple):
    """What the budgets leave for a call's claims."""

    full: list[Kind]
    """Of these kinds, only small items may be claimed."""
    activity_bytes: int
    by_name: dict[str, int]
    """For activities whose large results wait to be recorded, how many more would fit."""


class Budget:
    """Each kind of work has its own, so that none waits for another kind to end.

    An item is taken while anything is left, so one always fits.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.attempts: dict[Attempt, int] = {}
        self.entities: dict[int, int] = {}
        """By key, the state and mail of those whose turn is running."""

    def count_inputs(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            item = attempt.item
            if (size := len(item.input or "") + len(item.heartbeat or "")) > SMALL_BYTES:
                self.attempts[attempt] = size

    def count_result(self, attempt: Attempt) -> None:
        """The result takes the input's place."""
        self.attempts.pop(attempt, None)
        if (size := len(attempt.outcome or "")) > SMALL_BYTES:
            self.attempts[attempt] = size

    def keep_only(self, held: Container[Attempt]) -> None:
        self.attempts = {found: size for found, size in self.attempts.items() if found in held}

    def count_entity(self, claim: ClaimedTurn, mail: list[Message]) -> None:
        size = len(claim.payload or "") + sum(len(message.payload or "") for message in mail)
        if size > SMALL_BYTES:
            self.entities[claim.key] = size

    def is_full_of(self, instance_sizes: Collection[int]) -> bool:
        """The largest does not count, since a single history may be more than the budget."""
        return sum(instance_sizes) - max(instance_sizes, default=0) >= self.limit

    def room(self, instance_sizes: Collection[int]) -> Room:
        if not (self.attempts or self.entities or instance_sizes):
            return Room([], self.limit, {})
        left = self.limit - sum(self.attempts.values())
        is_full: dict[Kind, bool] = {
            "orchestration": self.is_full_of(instance_sizes),
            "activity": left <= 0,
            "entity": sum(self.entities.values()) >= self.limit,
        }
        by_name = {
            attempt.hosted.name: max(left, 0) // size
            for attempt, size in self.attempts.items()
            if attempt.is_finished and len(attempt.outcome or "") == size
        }
        return Room([kind for kind in is_full if is_full[kind]], left, by_name)
