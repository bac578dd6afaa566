"""Reads the stored histories that claimed instances need before they can take a turn."""

from collections.abc import Callable, Sequence
from typing import Any

from dtpg.model.errors import DatabaseError
from dtpg.store.errors import explain_refusal
from dtpg.worker.ledger import Budget
from dtpg.worker.orchestrations.instances import Instances

ReadHistories = Callable[[Sequence[tuple[int, int, int]]], list[tuple[int, int, str | None]]]


class HistoryLoader:
    """Makes instances that are behind runnable, within the payload budget."""

    def __init__(self, budget: Budget, read: ReadHistories) -> None:
        self._budget, self._read = budget, read
        self._lone_reads = 0
        """After a refused read, this many histories are read one at a time."""

    def load(self, instances: Instances[Any]) -> None:
        """Read one reply's worth of the histories that are needed."""
        if instances.large:
            self._give_back_unread(instances)
        for instance in instances.behind:
            if instance.is_dropped:
                instances.unload(instance)
        waiting = instances.behind = [found for found in instances.behind if not found.is_dropped]
        if not waiting:
            return
        count = 1 if self._lone_reads else len(waiting)
        behind = {found.claim.key: found for found in waiting[:count]}
        self._lone_reads = max(self._lone_reads - 1, 0)
        try:
            rows = self._read(
                [(key, one.claim.execution, one.turns) for key, one in behind.items()]
            )
        except DatabaseError as error:
            if count > 1:
                self._lone_reads = count
            else:
                instances.stall(waiting[0], explain_refusal("read its history", error))
            return
        for key, turn, text in rows:
            instance = behind[key]
            if turn == instance.turns < instance.claim.turns:
                instance.turns += 1
                instance.size += len(text or "")
                if turn < 0:
                    instance.execution.input = text
                elif text is not None:
                    instance.unreplayed.append(text)
        instances.behind = []
        for instance in behind.values():
            instances.weigh(instance)
            if instance.turns == instance.claim.turns:
                instances.runnable.append(instance)
            elif rows:
                instances.behind.append(instance)
            else:  # purged or replaced since it was claimed
                instances.give_back(instance)
        instances.behind += waiting[count:]

    def _give_back_unread(self, instances: Instances[Any]) -> None:
        """With the budget used up, read on only in a history that is begun or known to be small.

        A claim does not tell a history's size, but one for small items does.
        """
        behind = set(instances.behind)
        if self._budget.is_full_of(
            [size for one, size in instances.large.items() if one not in behind]
        ):
            for instance in instances.behind:
                is_begun = instance is instances.behind[0] and instance in instances.large
                if not (instance.is_known_small or is_begun):
                    instances.give_back(instance)
