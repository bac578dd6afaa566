"""Counts what a worker holds: a slot for each item, and the bytes of those that are large."""

from collections.abc import Container, Mapping, Sequence
from typing import Generic, TypeVar

import msgspec

from dtpg.model.exchange import BatchRoom, SlotGroup
from dtpg.model.filters import Kind
from dtpg.worker.activities.attempts import Attempt
from dtpg.worker.activities.batcher import Batcher

Holder = TypeVar("Holder")

SMALL_BYTES = 64 * 1024
"""Slots alone bound the payloads up to this size."""
_MOST_BATCHED_A_CLAIM = 10_000
"""The most items of one batch activity that a call claims."""


class Capacity(msgspec.Struct, gc=False):
    """A number of slots of each kind."""

    orchestrations: int
    activities: int
    entities: int
    groups: dict[str, SlotGroup] = {}
    """Fewer slots for some of the activities."""
    batches: dict[str, BatchRoom] = {}
    """By name, how a batch activity's items fill them."""
    spare_ahead: dict[str, int] = {}
    """A batch activity's `spare`, if it also claims for the batches that are about to end."""


class Room(msgspec.Struct, gc=False):
    """What the budgets of bytes leave for a call's claims."""

    full: list[Kind]
    """Of these kinds, only small items may be claimed."""
    activity_bytes: int
    by_name: dict[str, int]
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


class BatchAccount:
    """The items of one batch activity. Slots do not bound the small ones, so their bytes count."""

    def __init__(self, batcher: Batcher) -> None:
        self.batcher = batcher
        self.sizes: dict[Attempt, int] = {}
        """Of every item. A large one has 0, since the activities' budget counts it."""
        self._bytes = 0
        self.finished: set[Attempt] = set()
        """The items whose outcomes are yet to be recorded."""

    def hold(self, attempt: Attempt, size: int) -> None:
        size = size if size <= SMALL_BYTES else 0
        self._bytes += size - self.sizes.get(attempt, 0)
        self.sizes[attempt] = size

    def finish(self, attempt: Attempt, size: int) -> None:
        self.hold(attempt, size)
        self.finished.add(attempt)

    def release(self, attempt: Attempt) -> None:
        self._bytes -= self.sizes.pop(attempt, 0)
        self.finished.discard(attempt)

    def has_unfinished(self) -> bool:
        return len(self.sizes) > len(self.finished)

    def bytes_without(self, gone: set[Attempt]) -> int:
        return self._bytes - sum(map(self.sizes.__getitem__, gone))


class Ledger:
    """The one record of a worker's slots and bytes.

    Each kind of work has a budget of its own, so that none waits for another kind to end. An item
    is taken while anything is left, so one always fits.
    """

    def __init__(self, capacity: Capacity, budget: int, batchers: Mapping[str, Batcher]) -> None:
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
        self.batches = {name: BatchAccount(batcher) for name, batcher in batchers.items()}
        """Their items are among `activities`, but hold the slots of their batcher."""
        self._large_results: set[Attempt] = set()

    def resize(self, key: str, slots: int) -> None:
        """Give a group another number of slots, as when a child process comes or goes."""
        groups = self._capacity.groups
        groups[key] = SlotGroup(groups[key].names, slots)

    def is_empty(self) -> bool:
        return not (self.activities.holders or self.orchestrations.holders or self.entities.holders)

    def started(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            invocation = attempt.invocation
            size = len(invocation.input or "") + len(invocation.last_heartbeat or "")
            self.activities.hold(attempt, size)
            if attempt.hosted.batching is not None:
                self.batches[attempt.hosted.name].hold(attempt, size)
                continue
            for holders in self._groups_of.get(attempt.hosted.name, ()):
                holders.add(attempt)

    def finished(self, attempt: Attempt) -> None:
        """The result takes the input's place."""
        size = len(attempt.outcome.payload or "")
        self.activities.large.pop(attempt, None)
        if size > SMALL_BYTES:
            self.activities.large[attempt] = size
            self._large_results.add(attempt)
        if attempt.hosted.batching is not None:
            self.batches[attempt.hosted.name].finish(attempt, size)
        for holders in self._groups_of.get(attempt.hosted.name, ()):
            holders.discard(attempt)

    def recorded(self, attempt: Attempt) -> None:
        self.activities.release(attempt)
        self._large_results.discard(attempt)
        if attempt.hosted.batching is not None:
            self.batches[attempt.hosted.name].release(attempt)

    def free(
        self, leaving_instances: int, leaving: list[Attempt], refused: Sequence[Attempt], now: float
    ) -> Capacity:
        """The slots that are free once a call has committed, by which these holders leave.

        `refused` outcomes wait for the database, and up to a limit leave their slots to others.
        """
        most = self._capacity
        if refused:
            leaving = [*leaving, *refused[: most.activities]]
        free = Capacity(
            most.orchestrations - len(self.orchestrations.holders) + leaving_instances,
            most.activities - len(self.activities.holders) + len(leaving),
            most.entities - len(self.entities.holders),
            most.groups and self._free_in_groups(),
        )
        if self.batches:
            self._count_batches(free, leaving, now)
        return free

    def _free_in_groups(self) -> dict[str, SlotGroup]:
        return {
            key: SlotGroup(group.names, group.slots - len(self.groups[key]))
            for key, group in self._capacity.groups.items()
        }

    def _count_batches(self, free: Capacity, leaving: list[Attempt], now: float) -> None:
        """Count the slots of each batcher in the place of its items."""
        for name, account in self.batches.items():
            batcher = account.batcher
            gone = account.finished.intersection(leaving)
            slots, spare, spare_ahead = batcher.room(now)
            # Results that wait to be recorded hold slots, as those of any other activity do.
            unrecorded = (len(account.finished) - len(gone)) // batcher.size
            counted_as_slots = len(account.sizes) - len(gone)
            free.activities += counted_as_slots - slots - unrecorded
            for group in free.groups.values():
                if name in group.names:
                    group.slots -= slots
            most = _MOST_BATCHED_A_CLAIM if account.bytes_without(gone) < self._budget else 0
            free.batches[name] = BatchRoom(batcher.size, spare, most)
            reports_keep_up = unrecorded <= slots
            if spare_ahead > spare and reports_keep_up:
                free.spare_ahead[name] = spare_ahead

    def give_slots_to_batches(self, is_draining: bool, now: float) -> None:
        """Between calls only, since a call may use every slot that was free when it was sent."""
        for name, account in self.batches.items():
            if account.has_unfinished():
                free = self.free(0, [], (), now)
                in_groups = [group.slots for group in free.groups.values() if name in group.names]
                account.batcher.add_runners(min([free.activities, *in_groups]), is_draining, now)

    def room(self) -> Room:
        activities, entities = self.activities.large, self.entities.large
        if not (activities or entities or len(self.orchestrations.large) > 1):
            return Room([], self._budget, {})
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
        return Room([kind for kind in is_full if is_full[kind]], left, by_name)

    def is_full_of_instances(self, ignored: Container[object] = ()) -> bool:
        """The largest does not count, since a single history may be more than the budget."""
        if len(self.orchestrations.large) <= 1:
            return False
        sizes = [size for one, size in self.orchestrations.large.items() if one not in ignored]
        return sum(sizes) - max(sizes, default=0) >= self._budget
