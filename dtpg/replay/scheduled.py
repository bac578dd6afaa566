"""Tasks that an action starts and a message from the scheduler ends."""

from __future__ import annotations

import weakref
import zlib
from datetime import datetime
from typing import Any, ClassVar, TypeVar

from dtpg.model import history, payloads
from dtpg.model.entities import EntityOperationFailedException, stored_entity_id
from dtpg.model.errors import InvalidArgumentError, PayloadError, TaskCancelledError
from dtpg.model.exchange import Message
from dtpg.model.failures import TaskFailedError, TaskTimeoutError, WorkerLostError, describe
from dtpg.replay.journal import Journal
from dtpg.replay.tasks import Task

T_co = TypeVar("T_co", covariant=True)


class TaskTable:
    """One execution's unfinished tasks. Each task enters itself, and gets its journal from here."""

    __slots__ = ("errors", "instance_id", "journal", "maps", "open")

    def __init__(self, instance_id: str, journal: Journal) -> None:
        self.instance_id, self.journal = instance_id, journal
        self.open: dict[int, ScheduledTask[Any]] = {}
        self.maps: dict[Task[Any], None] = {}
        self.errors: list[weakref.ref[Exception]] = []
        """What tasks have failed with. Their tracebacks keep the code's variables alive."""


class Leaf(Task[T_co]):
    """A task that the scheduler or an event ends."""

    __slots__ = ("_table",)

    def __init__(self, table: TaskTable) -> None:
        Task.__init__(self)
        self._table = table

    def __hash__(self) -> int:
        """Not by address, so that a set of tasks has the same order in every replay."""
        return zlib.crc32(self._task_name().encode())

    def _fail(self, error: Exception, order: int) -> None:
        if isinstance(error, TaskFailedError):
            error.task_name = self._task_name()
        self._table.errors.append(weakref.ref(error))
        Task._fail(self, error, order)

    def _task_name(self) -> str:
        raise NotImplementedError

    def _see(self) -> None:
        if self._seen_at is None:
            self._seen_at = self._table.journal.moment()


class ScheduledTask(Leaf[T_co]):
    """A task that asks for one action, and ends with the outcome that has the action's id."""

    __slots__ = ("_action", "_decode", "_id", "_is_rerunnable")

    _success: ClassVar[type[history.Success]]
    _failure: ClassVar[type[history.Failure]] = history.TaskFailedEvent
    _noun: ClassVar[str]

    def __init__(
        self,
        table: TaskTable,
        action: history.Action,
        decode: payloads.Decoder = payloads.decode,
    ) -> None:
        Leaf.__init__(self, table)
        self._id = action.event_id
        self._action: Any = action
        self._decode = decode
        self._is_rerunnable = False
        table.open[action.event_id] = self
        table.journal.ask(action)

    def __hash__(self) -> int:
        return self._id

    def cancel(self) -> bool:
        """Drop the work if it has not begun, else signal it. Awaiting gives the real outcome."""
        if not self._done:
            self._table.journal.request_cancel(self._id)
        return not self._done

    def _rerun_id(self) -> int | None:
        return self._id if self._is_rerunnable else None

    def _rerun(self, now: datetime) -> None:
        self._table.journal.ask(self._action)

    def _event_for(self, message: Message) -> history.Outcome:
        task_id = self._id
        worker, worker_id, attempt = message.worker, message.worker_id, message.attempt or 1
        match message.type:
            case "failed" | "timed_out" | "dropped" as cause:
                failure = message.payload or ""
                return self._failure(
                    task_id, failure, worker, worker_id, cause, attempt, message.started_at
                )
        return self._success(
            task_id, message.payload, worker, worker_id, attempt, message.started_at
        )

    def _end(self, outcome: history.Outcome, index: int) -> None:
        if not isinstance(outcome, history.Success):
            assert isinstance(outcome, history.Failure)
            self._is_rerunnable = outcome.cause != "dropped"
            self._fail(self._error_for(outcome), index)
            return
        try:
            value = self._table.journal.decode(self._decode, outcome.result, self._what(), index)
        except PayloadError as error:
            self._see()  # the work itself succeeded, so a rewind only decodes it again
            self._fail(TaskFailedError(self._failed(str(error)), describe(error)), index)
        else:
            self._action = None  # lets go of the input
            self._settle(value)

    def _error_for(self, outcome: history.Failure) -> Exception:
        details = outcome.failure_details
        if outcome.cause == "dropped":
            return TaskCancelledError(f"{self._noun} #{self._id} was cancelled.")
        error_type = TaskTimeoutError if outcome.cause == "timed_out" else TaskFailedError
        return error_type(self._failed(details.message), details)

    def _task_name(self) -> str:
        return str(self._action.name)

    def _what(self) -> str:
        return f'result of "{self._action.name}"'

    def _failed(self, reason: str) -> str:
        return f"{self._noun} #{self._id} failed: {reason}"


class ActivityTask(ScheduledTask[T_co]):
    """A call of an activity."""

    __slots__ = ("_worker_id",)
    _success = history.TaskCompletedEvent
    _noun = "Activity task"

    def _end(self, outcome: Any, index: int) -> None:
        self._worker_id: int | None = outcome.worker_id
        ScheduledTask._end(self, outcome, index)

    def _error_for(self, outcome: history.Failure) -> Exception:
        details, options = outcome.failure_details, self._action.options
        if outcome.worker_id is None:
            self._worker_id = options and options.pin  # so that a sequence stays with its worker
            if details.error_type == "dtpg.WorkerLostError":
                return WorkerLostError(self._failed(details.message), details)
        return super()._error_for(outcome)

    def _failed(self, reason: str) -> str:
        return f"{self._table.instance_id}: {super()._failed(reason)}"


def worker_of(task: object) -> int:
    """Return the id of the worker that ran the task given as `same_worker_as`."""
    if not isinstance(task, ActivityTask):
        raise InvalidArgumentError(
            f"same_worker_as must be the task that call_activity returned, not a "
            f"{type(task).__name__}. Keep the task in a variable, await it, and then pass it."
        )
    if not task.is_complete:
        raise InvalidArgumentError(
            f'same_worker_as is a call of "{task._task_name()}" that has not ended, so its worker '
            "is not known yet. Await it first."
        )
    if task._worker_id is None:
        raise InvalidArgumentError(
            f"same_worker_as is the activity task #{task._id}, which no worker ran to its end."
        )
    return task._worker_id


class ChildTask(ScheduledTask[T_co]):
    """A call of a sub-orchestration."""

    __slots__ = ()
    _success = history.SubOrchestrationInstanceCompletedEvent
    _failure = history.SubOrchestrationInstanceFailedEvent
    _noun = "Sub-orchestration task"


class EntityCallTask(ScheduledTask[T_co]):
    """A call of an entity's operation."""

    __slots__ = ()
    _success = history.EntityOperationCompletedEvent
    _failure = history.EntityOperationFailedEvent
    _noun = "Entity call"

    def cancel(self) -> bool:
        """An operation that was sent always runs, so this does nothing and returns False."""
        return False

    def _error_for(self, outcome: history.Failure) -> Exception:
        entity = stored_entity_id(self._action.target_instance_id)
        operation = self._action.operation
        return EntityOperationFailedException(entity, operation, outcome.failure_details)

    def _task_name(self) -> str:
        return str(self._action.operation)

    def _what(self) -> str:
        return f'result of "{self._action.operation}"'

    def _failed(self, reason: str) -> str:
        return (
            f"Operation '{self._action.operation}' on entity '{self._action.target_instance_id}' "
            f"failed with error: {reason}"
        )


class TimerTask(ScheduledTask[None]):
    """A durable timer. Cancelling it removes it, and awaiting it then raises TaskCancelledError."""

    __slots__ = ("_is_instant",)
    _success = history.TimerFiredEvent
    _noun = "Timer"

    def __init__(self, table: TaskTable, action: history.TimerCreatedEvent) -> None:
        self._is_instant = action.fire_at == table.journal.now
        super().__init__(table, action)

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        del self._table.open[self._id]
        self._fail(TaskCancelledError("The timer was cancelled."), self._table.journal.index)
        return True

    def _end(self, outcome: history.Outcome, index: int) -> None:
        self._settle(None)
