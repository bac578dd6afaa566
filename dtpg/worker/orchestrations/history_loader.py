"""Reads the stored histories that claimed instances need before they can take a turn."""

from collections.abc import Callable, Sequence
from typing import Any

from dtpg.model.envelopes import TRACE
from dtpg.model.errors import DatabaseError
from dtpg.store.errors import explain_refusal
from dtpg.worker.ledger import Ledger
from dtpg.worker.orchestrations.instances import Instances

ReadHistories = Callable[[Sequence[tuple[int, int, int]]], list[tuple[int, int, str | None]]]


class HistoryLoader:
    """Makes instances that are behind runnable, within the payload budget."""

    def __init__(self, instances: Instances[Any], ledger: Ledger, read: ReadHistories) -> None:
        self._instances, self._ledger, self._read = instances, ledger, read
        self._lone_reads = 0
        """After a refused read, this many histories are read one at a time."""

    def load(self) -> None:
        """Read one reply's worth of the histories that are needed."""
        instances = self._instances
        if self._ledger.is_full_of_instances(ignored=instances.behind):
            self._give_back_unread()
        if not (waiting := list(instances.behind)):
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
                instances.give_back(waiting[0], stall=explain_refusal("read its history", error))
            return
        for key, turn, text in rows:
            instance = behind[key]
            if turn == instance.turns < instance.claim.turns:
                instance.turns += 1
                instance.size += len(text or "")
                if text and TRACE in text:
                    instances.sealed.add(key)
                if turn < 0:
                    instance.execution.input = text
                elif text is not None:
                    instance.unreplayed.append(text)
        for instance in behind.values():
            if rows:
                instances.loaded(instance)
            else:  # purged or replaced since it was claimed
                instances.give_back(instance)

    def _give_back_unread(self) -> None:
        """With the budget used up, read on only in a history that is begun or known to be small.

        A claim does not tell a history's size, but one for small items does.
        """
        for place, instance in enumerate(list(self._instances.behind)):
            is_begun = place == 0 and instance in self._ledger.orchestrations.large
            if not (instance.is_known_small or is_begun):
                self._instances.give_back(instance)
