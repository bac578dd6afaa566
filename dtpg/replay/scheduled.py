"""Tasks that an action starts and a message from the scheduler ends."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from dtpg.model import history, payloads
from dtpg.model.entities import EntityOperationFailedException, stored_entity_id
from dtpg.model.errors import PayloadError, TaskCancelledError
from dtpg.model.exchange import Message
from dtpg.model.failures import TaskFailedError, TaskTimeoutError, describe
from dtpg.replay.tasks import Leaf

if TYPE_CHECKING:
    from dtpg.replay.execution import Execution

T_co = TypeVar("T_co", covariant=True)


class ScheduledTask(Leaf[T_co]):
    __slots__ = ("_action", "_decode", "_is_rerunnable")

    _success: ClassVar[type[history.Success]]
    _failure: ClassVar[type[history.Failure]] = history.TaskFailedEvent
    _noun: ClassVar[str]

    def __init__(
        self,
        execution: Execution,
        action: history.Action,
        decode: payloads.Decoder = payloads.decode,
    ) -> None:
        Leaf.__init__(self, execution)
        self._action: Any = action
        self._decode = decode
        self._is_rerunnable = False
        execution.open_tasks[action.event_id] = self
        execution.journal.ask(action)

    def __hash__(self) -> int:
        task_id: int = self._action.event_id
        return task_id

    def cancel(self) -> bool:
        """Drop the work if it has not begun, else signal it. Awaiting gives the real outcome."""
        if not self._done:
            self._execution.request_cancel(self._action.event_id)
        return not self._done

    def _rerun_id(self) -> int | None:
        return self._action.event_id if self._is_rerunnable else None

    def _rerun(self, now: datetime) -> None:
        self._execution.journal.ask(self._action)

    def _event_for(self, message: Message) -> history.Outcome:
        task_id = self._action.event_id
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
        if isinstance(outcome, history.Failure):
            self._is_rerunnable = outcome.cause != "dropped"
            self._fail(self._error_for(outcome), index)
            return
        assert isinstance(outcome, history.Success)
        try:
            value = self._execution.journal.decode(
                self._decode, outcome.result, self._what(), index
            )
        except PayloadError as error:
            self._see()  # the work itself succeeded, so a rewind only decodes it again
            self._fail(TaskFailedError(self._failed(str(error)), describe(error)), index)
        else:
            self._action = _Finished(self._action.event_id)  # lets go of the input
            self._settle(value)

    def _error_for(self, outcome: history.Failure) -> Exception:
        details = outcome.failure_details
        if outcome.cause == "dropped":
            return TaskCancelledError(f"{self._noun} #{self._action.event_id} was cancelled.")
        error_type = TaskTimeoutError if outcome.cause == "timed_out" else TaskFailedError
        return error_type(self._failed(details.message), details)

    def _task_name(self) -> str:
        return str(self._action.name)

    def _what(self) -> str:
        return f'result of "{self._action.name}"'

    def _failed(self, reason: str) -> str:
        return f"{self._noun} #{self._action.event_id} failed: {reason}"


class _Finished:
    __slots__ = ("event_id",)

    def __init__(self, event_id: int) -> None:
        self.event_id = event_id


class ActivityTask(ScheduledTask[T_co]):
    __slots__ = ()
    _success = history.TaskCompletedEvent
    _noun = "Activity task"

    def _failed(self, reason: str) -> str:
        return f"{self._execution.identity.instance_id}: {super()._failed(reason)}"


class ChildTask(ScheduledTask[T_co]):
    __slots__ = ()
    _success = history.SubOrchestrationInstanceCompletedEvent
    _failure = history.SubOrchestrationInstanceFailedEvent
    _noun = "Sub-orchestration task"


class EntityCallTask(ScheduledTask[T_co]):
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

    def __init__(self, execution: Execution, action: history.TimerCreatedEvent) -> None:
        self._is_instant = action.fire_at == execution.now
        super().__init__(execution, action)

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        del self._execution.open_tasks[self._action.event_id]
        self._fail(TaskCancelledError("The timer was cancelled."), self._execution.journal.index)
        return True

    def _end(self, outcome: history.Outcome, index: int) -> None:
        self._settle(None)
