"""What an orchestrator awaits: the base of every task, and the tasks made of others."""

from __future__ import annotations

from collections.abc import Generator, Iterable, Iterator
from typing import Any, Generic, TypeVar

from dtpg.model.errors import TaskCancelledError
from dtpg.replay.journal import Moment

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
AnyTask = TypeVar("AnyTask", bound="Task[Any]")

_ORIGIN = "__dtpg_origin__"


class Task(Generic[T_co]):
    """Something to `await`, or to `yield` from a generator."""

    __slots__ = ("_done", "_error", "_groups", "_order", "_seen_at", "_value")
    _has_event_waits = False

    def __init__(self) -> None:
        self._done = False
        self._value: Any = None
        self._error: Exception | None = None
        self._groups: tuple[Group[Any], ...] = ()
        self._order = 0  # of failures: the earliest is the one that a group raises
        self._seen_at: Moment | None = None

    def __await__(self) -> Generator[Any, Any, T_co]:
        result: T_co = yield self
        return result

    @property
    def is_complete(self) -> bool:
        if not self._done:
            self._poll()
        if self._error is not None:
            self._see()
        return self._done

    @property
    def is_failed(self) -> bool:
        return self.is_complete and self._error is not None

    @property
    def is_cancelled(self) -> bool:
        return self.is_complete and isinstance(self._error, TaskCancelledError)

    @property
    def result(self) -> T_co:
        return self.get_result()

    def get_result(self) -> T_co:
        """Return the result, or raise the failure."""
        if not self.is_complete:
            raise ValueError("The task has not completed. Await it first.")
        if self._error is not None:
            raise self._raised()
        value: T_co = self._value
        return value

    def get_exception(self) -> Exception:
        if not self.is_failed:
            raise ValueError("The task has not failed.")
        return self._raised()

    def cancel(self) -> bool:
        """Ask for the task to be dropped. Returns False if it has already ended."""
        raise NotImplementedError

    def _settle(self, value: object) -> None:
        self._done, self._value = True, value
        groups, self._groups = self._groups, ()
        for group in groups:
            if not group._done:
                group._member_ended(self)

    def _fail(self, error: Exception, order: int) -> None:
        self._error, self._order = error, order
        self._settle(None)

    def _raised(self) -> Exception:
        """Return the error, marked so that a rewind knows which tasks it came from."""
        assert self._error is not None
        self._see()
        setattr(self._error, _ORIGIN, self)
        return self._error

    def _poll(self) -> None:
        """The code is asking whether the task is done."""

    def _see(self) -> None:
        """The code can now tell that the task has failed, so a rewind must go back to here."""

    def _failed_leaves(self) -> Iterator[Task[Any]]:
        if self._error is not None:
            yield self

    def _rerun_id(self) -> int | None:
        """The action that a rewind must repeat to give this failed task another chance."""
        return None


# Microsoft's SDK tells these apart. Here every task can be cancelled, and the database retries.
CompletableTask = Task
CancellableTask = Task
RetryableTask = Task


def origin_of(error: BaseException) -> Task[Any] | None:
    return vars(error).get(_ORIGIN)


def forget_origin(error: BaseException) -> None:
    vars(error).pop(_ORIGIN, None)


def unlink(tasks: list[Task[Any]]) -> None:
    """Part these tasks, and all that are linked to them, from their groups and members."""
    while tasks:
        task = tasks.pop()
        tasks += task._groups
        task._groups = ()
        if isinstance(task, Group):
            tasks += task._members
            task._members = []


class Group(Task[T_co]):
    """A task that ends with its members."""

    __slots__ = ("_has_event_waits", "_members")

    def __init__(self, members: list[Any]) -> None:
        super().__init__()
        self._members = members
        self._has_event_waits = False
        for member in members:
            if not isinstance(member, Task):
                raise TypeError(
                    f"when_all and when_any take dtpg tasks, not {type(member).__name__}. To run "
                    "several steps side by side with others, put them in a sub-orchestration."
                )
            self._has_event_waits |= member._has_event_waits

    def __hash__(self) -> int:
        return hash(tuple(self._members))

    def get_tasks(self) -> list[Task[Any]]:
        return list(self._members)

    def cancel(self) -> bool:
        if self._done:
            return False
        for member in self._members:
            member.cancel()
        return True

    def _member_ended(self, member: Task[Any]) -> None:
        raise NotImplementedError

    def _poll(self) -> None:
        for member in self._members if self._has_event_waits else ():
            if not self._done and not member._done:
                member._poll()

    def _see(self) -> None:
        for leaf in self._failed_leaves():
            leaf._see()

    def _failed_leaves(self) -> Iterator[Task[Any]]:
        if self._error is not None:
            for member in self._members:
                yield from member._failed_leaves()

    def _fail_with_first(self, failed: Iterable[Task[Any]]) -> None:
        first = min(failed, key=lambda member: member._order)
        assert first._error is not None
        self._fail(first._error, first._order)


class WhenAllTask(Group[list[T]]):
    """Ends once every member has: see `when_all`."""

    __slots__ = ("_pending",)

    def __init__(self, members: list[Task[T]]) -> None:
        super().__init__(members)
        self._pending = 0
        for member in members:
            if not member._done:
                member._groups += (self,)
                self._pending += 1
        if not self._pending:
            self._finish()

    @property
    def pending_tasks(self) -> int:
        return self._pending

    def get_completed_tasks(self) -> int:
        return len(self._members) - self._pending

    def _member_ended(self, member: Task[Any]) -> None:
        self._pending -= 1
        if not self._pending:
            self._finish()

    def _finish(self) -> None:
        if failed := [member for member in self._members if member._error is not None]:
            self._fail_with_first(failed)
        else:
            self._settle([member._value for member in self._members])


class WhenAnyTask(Group[AnyTask]):
    """Ends with the first member that does: see `when_any`."""

    __slots__ = ()

    def __init__(self, members: list[AnyTask]) -> None:
        super().__init__(members)
        if not members:
            raise ValueError("when_any needs at least one task: with none it would never end.")
        if any(member._done for member in members):
            # The race is over, and a wait whose event is buffered has finished it too.
            for member in members:
                if not member._done:
                    member._poll()
                if member._done:
                    self._member_ended(member)
                    return
        for member in members:
            # Without the finished ones, a loop that races one task again and again would pile up.
            member._groups = (*(group for group in member._groups if not group._done), self)

    def _member_ended(self, member: Task[Any]) -> None:
        if member._error is not None:
            member._see()
        self._settle(member)


def when_all(tasks: Iterable[Task[T]]) -> WhenAllTask[T]:
    """Wait for every task. Gives the results in order, or raises the failure that came first."""
    return WhenAllTask(list(tasks))


def when_any(tasks: Iterable[AnyTask]) -> WhenAnyTask[AnyTask]:
    """Wait for one task to end, and give that task. It never raises, and the others go on."""
    return WhenAnyTask(list(tasks))
