"""Cancelling an orchestration, which a shielded block holds off."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dtpg.model.errors import OrchestrationCancelledError
from dtpg.replay.scheduled import ActivityTask, ChildTask, TaskTable
from dtpg.replay.sections import Section
from dtpg.replay.tasks import Task


class Cancellation:
    """A request to cancel an execution, from its arrival until the code is given the error."""

    __slots__ = ("_shields", "_spared", "pending", "was_requested")

    def __init__(self) -> None:
        self.pending: OrchestrationCancelledError | None = None
        """Asked for, and not yet raised in the code."""
        self.was_requested = False
        self._shields = 0
        self._spared: tuple[Task[Any], ...] = ()

    def request(self, reason: str | None) -> None:
        message = "The orchestration was cancelled" + (f": {reason}" if reason else "")
        self.pending, self.was_requested = OrchestrationCancelledError(message), True

    def take(self, table: TaskTable) -> OrchestrationCancelledError | None:
        """Drop the execution's work and return the error to raise, if it is time for that."""
        if self.pending is None or self._shields:
            return None
        spared = set(self._spared)
        # Work that nobody has begun must not begin after the compensation has run.
        for task in (*table.maps, *table.open.values()):
            is_work = task in table.maps or isinstance(task, ActivityTask | ChildTask)
            if isinstance(task, Section) or (is_work and spared.isdisjoint((task, *task._groups))):
                task.cancel()
        error, self.pending = self.pending, None
        return error

    @contextmanager
    def shield(self, table: TaskTable) -> Iterator[None]:
        first_id, earlier_maps = table.journal.next_id, set(table.maps)
        self._shields += 1
        try:
            yield
        finally:
            self._shields -= 1
            tasks = map(table.open.get, range(first_id, table.journal.next_id))
            made = (*self._spared, *filter(None, tasks), *(table.maps.keys() - earlier_maps))
            self._spared = tuple(task for task in made if not task._done)
        # Not reached when the block raises: its error goes first, and the next await is cancelled.
        if (error := self.take(table)) is not None:
            raise error
