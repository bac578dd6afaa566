"""Critical sections: an orchestration's exclusive hold on several entities."""

from __future__ import annotations

from typing import Any, Self

from dtpg.model import history
from dtpg.model.errors import TaskCancelledError
from dtpg.replay.journal import Moment
from dtpg.replay.scheduled import ScheduledTask, TaskTable
from dtpg.replay.tasks import Task


class EntityLock:
    """Holds the entities until its `with` block ends, or the orchestration does."""

    def __init__(self, section: Section) -> None:
        self._section = section

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        self._section._leave()


class Sections:
    """The critical section that an execution is in, and when it last left one."""

    current: Section | None = None
    left_at: Moment | None = None


class Section(ScheduledTask[EntityLock]):
    """The task of acquiring a section, and afterwards the section itself."""

    __slots__ = ("_calls", "_entities", "_sections")
    _success = history.EntityLockGrantedEvent
    _noun = "Lock request"

    def __init__(self, table: TaskTable, sections: Sections, entities: list[str]) -> None:
        if sections.current is not None:
            raise RuntimeError("Critical sections cannot be nested. Lock all the entities at once.")
        if not entities:
            raise RuntimeError("A critical section needs at least one entity.")
        action = history.EntityLockRequestedEvent(table.journal.new_id(), entities)
        super().__init__(table, action)
        self._sections, self._entities = sections, entities
        self._calls: dict[str, Task[Any] | None] = dict.fromkeys(entities)
        sections.current = self

    def cancel(self) -> bool:
        """Withdraw a request that has not been granted."""
        if self._done:
            return False
        self._leave()
        del self._table.open[self._id]
        self._fail(TaskCancelledError("The lock request was cancelled."), self._table.journal.index)
        return True

    def _check_call(self, entity: str) -> None:
        if not self._done:
            raise RuntimeError("Await lock_entities before calling an entity.")
        if entity not in self._calls:
            raise RuntimeError(
                f"A critical section can call only the entities that it has locked, not {entity}."
            )
        if (earlier := self._calls[entity]) is not None and not earlier._done:
            raise RuntimeError(f"A critical section can make one call at a time to {entity}.")

    def _check_signal(self, entity: str) -> None:
        if entity in self._calls:
            raise RuntimeError(f"A critical section cannot signal {entity}, which it has locked.")

    def _end(self, outcome: history.Outcome, index: int) -> None:
        self._settle(EntityLock(self))

    def _leave(self) -> None:
        sections, journal = self._sections, self._table.journal
        if sections.current is self:
            sections.current, sections.left_at = None, journal.moment()
            journal.ask(history.EntityUnlockSentEvent(journal.new_id(), self._entities))
