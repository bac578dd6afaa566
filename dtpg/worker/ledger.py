"""Counts what a worker holds: a slot for each item, and the bytes of those that are large."""

from collections.abc import Container
from typing import Generic, TypeVar

import msgspec

from dtpg.model.exchange import SlotGroup
from dtpg.model.filters import Kind
from dtpg.worker.activities.attempts import Attempt

Holder = TypeVar("Holder")

SMALL_BYTES = 64 * 1024
"""Slots alone bound the payloads up to this size."""


class Capacity(msgspec.Struct, frozen=True, gc=False):
    """A number of slots of each kind."""

    orchestrations: int
    activities: int
    entities: int
    groups: dict[str, SlotGroup] = {}
    """Fewer slots for some of the activities."""


class Room(msgspec.Struct, gc=False):
    """What the budgets of bytes leave for a call's claims."""

    full: list[Kind]
    """Of these kinds, only small items may be claimed."""
    activity_bytes: int
    groups: list[SlotGroup]
    """For activities whose large results wait to be recorded, how many more would fit."""


class Account(Generic[Holder]):
    """Who holds the slots of one kind, and the size of each holder that is large."""

    __slots__ = ("holders", "large")

    def __init__(self) -> None:
        self.holders: set[Holder] = set()
        self.large: dict[Holder, int] = {}

    def hold(self, holder: Holder, size: int = 0) -> None:
        """Take a slot, or note the new size of a holder that has one."""
        self.holders.add(holder)
        if size > SMALL_BYTES:
            self.large[holder] = size
        elif self.large:
            self.large.pop(holder, None)

    def release(self, holder: Holder) -> None:
        self.holders.discard(holder)
        if self.large:
            self.large.pop(holder, None)


class Ledger:
    """The one record of a worker's slots and bytes.

    Each kind of work has a budget of its own, so that none waits for another kind to end. An item
    is taken while anything is left, so one always fits.
    """

    def __init__(self, capacity: Capacity, budget: int) -> None:
        self._capacity, self._budget = capacity, budget
        self.orchestrations: Account[object] = Account()
        """An instance, from its claim until it is let go and its code is not running."""
        self.activities: Account[Attempt] = Account()
        """An attempt, until its outcome has committed, also if its code cannot be stopped."""
        self.entities: Account[tuple[int, int]] = Account()
        """A key and a token, until that turn is sent."""
        self.groups: dict[str, set[Attempt]] = {key: set() for key in capacity.groups}
        """An attempt, while its code runs. A slow report then leaves no scarce slot unused."""
        self._groups_of: dict[str, list[set[Attempt]]] = {}
        for key, group in capacity.groups.items():
            for name in group.names:
                self._groups_of.setdefault(name, []).append(self.groups[key])
        self._large_results: set[Attempt] = set()

    def resize(self, key: str, slots: int) -> None:
        groups = self._capacity.groups
        groups[key] = SlotGroup(groups[key].names, slots)

    def is_empty(self) -> bool:
        return not (self.activities.holders or self.orchestrations.holders or self.entities.holders)

    def started(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            invocation = attempt.invocation
            size = len(invocation.input or "") + len(invocation.last_heartbeat or "")
            self.activities.hold(attempt, size)
            for holders in self._groups_of.get(attempt.hosted.name, ()):
                holders.add(attempt)

    def finished(self, attempt: Attempt) -> None:
        """The result takes the input's place."""
        size = len(attempt.outcome.payload or "")
        self.activities.large.pop(attempt, None)
        if size > SMALL_BYTES:
            self.activities.large[attempt] = size
            self._large_results.add(attempt)
        for holders in self._groups_of.get(attempt.hosted.name, ()):
            holders.discard(attempt)

    def recorded(self, attempt: Attempt) -> None:
        self.activities.release(attempt)
        self._large_results.discard(attempt)

    def free(self, leaving_instances: int, leaving_attempts: int, refused: int) -> Capacity:
        """The slots that are free once a batch has committed, by which so many holders leave.

        `refused` outcomes wait for the database, and up to a limit leave their slots to others.
        """
        most = self._capacity
        leaving_attempts += min(refused, most.activities)
        return Capacity(
            most.orchestrations - len(self.orchestrations.holders) + leaving_instances,
            most.activities - len(self.activities.holders) + leaving_attempts,
            most.entities - len(self.entities.holders),
            most.groups and self._free_in_groups(),
        )

    def _free_in_groups(self) -> dict[str, SlotGroup]:
        return {
            key: SlotGroup(group.names, group.slots - len(self.groups[key]))
            for key, group in self._capacity.groups.items()
        }

    def room(self) -> Room:
        activities, entities = self.activities.large, self.entities.large
        if not (activities or entities or len(self.orchestrations.large) > 1):
            return Room([], self._budget, [])
        left = self._budget - sum(activities.values())
        is_full: dict[Kind, bool] = {
            "orchestration": self.is_full_of_instances(),
            "activity": left <= 0,
            "entity": sum(entities.values()) >= self._budget,
        }
        by_name = {
            attempt.hosted.name: max(left, 0) // activities[attempt]
            for attempt in self._large_results
        }
        groups = [SlotGroup([name], fitting) for name, fitting in by_name.items()]
        return Room([kind for kind in is_full if is_full[kind]], left, groups)

    def is_full_of_instances(self, ignored: Container[object] = ()) -> bool:
        """The largest does not count, since a single history may be more than the budget."""
        if len(self.orchestrations.large) <= 1:
            return False
        sizes = [size for one, size in self.orchestrations.large.items() if one not in ignored]
        return sum(sizes) - max(sizes, default=0) >= self._budget
