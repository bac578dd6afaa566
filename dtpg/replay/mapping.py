"""`ctx.map`: a fan-out through a window."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from dtpg.model.errors import TaskCancelledError
from dtpg.replay.scheduled import TaskTable
from dtpg.replay.tasks import Group, Task

T = TypeVar("T")


class MapTask(Group[list[T]]):
    """Gives the results in input order. After a failure it starts nothing more, and raises it
    once the running calls have ended."""

    def __init__(
        self,
        table: TaskTable,
        call: Callable[[Any], Task[T]],
        inputs: list[Any],
        window: int,
        on_progress: Callable[[int, int], object] | None,
    ) -> None:
        super().__init__([])  # only the calls that fail become members
        self._table, self._call, self._inputs = table, call, inputs
        self._window, self._on_progress = window, on_progress
        self._results: list[Any] = [None] * len(inputs)
        self._running: dict[Task[Any], int] = {}
        self._next = self._completed = 0
        self._stopped_by: Exception | None = None
        self._first_id = table.journal.next_id
        table.maps[self] = None
        self._fill()

    def __hash__(self) -> int:
        """Not by its members, which change."""
        return self._first_id

    @property
    def total(self) -> int:
        return len(self._results)

    @property
    def completed(self) -> int:
        return self._completed

    def cancel(self) -> bool:
        if self._done:
            return False
        self._stopped_by = self._stopped_by or TaskCancelledError("The map was cancelled.")
        for task in self._running:
            task.cancel()
        return True

    def _member_ended(self, member: Task[Any]) -> None:
        place = self._running.pop(member)
        if member._error is not None:
            member._see()
            self._members.append(member)
        else:
            self._results[place] = member._value
            self._completed += 1
        self._fill(report=member._error is None)

    def _fill(self, *, report: bool = False) -> None:
        try:
            if report and self._on_progress is not None:
                self._on_progress(self._completed, self.total)
            while (
                self._next < len(self._inputs)
                and len(self._running) < self._window
                and not (self._members or self._stopped_by)
            ):
                task = self._call(self._inputs[self._next])
                task._groups = (self,)
                self._running[task] = self._next
                self._next += 1
        except Exception as error:  # an input that cannot be encoded, or the callback's own
            self._stopped_by = self._stopped_by or error
        if not self._running:
            self._finish()

    def _finish(self) -> None:
        del self._table.maps[self]
        self._inputs = []
        if self._members:
            self._fail_with_first(self._members)
        elif self._stopped_by is None or (
            isinstance(self._stopped_by, TaskCancelledError) and self._completed == self.total
        ):
            self._settle(self._results)
        else:
            self._fail(self._stopped_by, self._table.journal.index)
