"""What an orchestrator is given."""

from __future__ import annotations

import hashlib
import logging
import uuid
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime, timedelta
from typing import Any, TypedDict, TypeVar, Unpack, overload

from dtpg.model import history, limits, payloads
from dtpg.model.batches import BatchCode, Context
from dtpg.model.entities import EntityInstanceId, entity_id_text
from dtpg.model.errors import InvalidArgumentError
from dtpg.model.labels import Require, checked_requirement, within
from dtpg.model.names import ActivityRef, input_annotation, result_decoder, target_of
from dtpg.model.payloads import NO_INPUT
from dtpg.model.retry import RetryPolicy, stored_retry
from dtpg.replay.events import EventWait
from dtpg.replay.execution import Continued, Execution
from dtpg.replay.journal import Journal
from dtpg.replay.mapping import MapTask
from dtpg.replay.scheduled import ActivityTask, ChildTask, EntityCallTask, TimerTask, worker_of
from dtpg.replay.sections import EntityLock, Section
from dtpg.replay.tasks import Task

In = TypeVar("In")
Out = TypeVar("Out")

# The Durable Task SDKs' own, so that ported code gets UUIDs of the same making.
_UUID_NAMESPACE = uuid.uuid5(uuid.NAMESPACE_OID, "9e952958-5e33-4daf-827f-2fa12937b875")


class CallOptions(TypedDict, total=False):
    """The keywords of every call, for type checkers."""

    retry_policy: RetryPolicy | None
    version: str | None
    priority: int | None
    tags: Mapping[str, str] | None
    require: Require | None
    tenant: str | None


class ActivityCallOptions(CallOptions, total=False):
    """The keywords of `call_activity`."""

    timeout: timedelta | None
    start_timeout: timedelta | None
    same_worker_as: Task[Any] | None


class ChildCallOptions(CallOptions, total=False):
    """The keywords of `call_sub_orchestrator`."""

    instance_id: str | None


class MapOptions(ActivityCallOptions, total=False):
    """The keywords of `map`."""

    on_progress: Callable[[int, int], object] | None


class ReplaySafeLogger(logging.LoggerAdapter[logging.Logger]):
    """Says each line once, and nothing while the history is replayed."""

    def __init__(self, logger: logging.Logger, is_replaying: Callable[[], bool]) -> None:
        super().__init__(logger)
        self._is_replaying = is_replaying

    def isEnabledFor(self, level: int) -> bool:  # noqa: N802
        return not self._is_replaying() and self.logger.isEnabledFor(level)

    def process(self, msg: Any, kwargs: Any) -> tuple[Any, Any]:
        return msg, kwargs  # the default would discard the caller's `extra`


class OrchestrationContext:
    """Work is scheduled when it is called for, and its outcome is had by awaiting the task."""

    __slots__ = ("_execution", "_uuids")

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._uuids = 0

    @property
    def instance_id(self) -> str:
        return self._execution.identity.instance_id

    @property
    def parent_instance_id(self) -> str | None:
        return self._execution.identity.parent_instance_id

    @property
    def name(self) -> str:
        return self._execution.identity.name

    @property
    def version(self) -> str | None:
        return self._execution.identity.version or None

    @property
    def tenant(self) -> str | None:
        return self._execution.identity.tenant

    @property
    def current_utc_datetime(self) -> datetime:
        """The database's time when this turn began, the same in every replay."""
        return self._execution.journal.now

    @property
    def is_replaying(self) -> bool:
        return self._execution.is_replaying

    @overload
    def call_activity(
        self,
        activity: str | Callable[..., object] | ActivityRef[Any, Any],
        *,
        input: object = NO_INPUT,
        return_type: type[Out],
        **options: Unpack[ActivityCallOptions],
    ) -> Task[Out]: ...
    @overload
    def call_activity(
        self,
        activity: BatchCode[Context, In, Out],
        *,
        input: In = ...,
        **options: Unpack[ActivityCallOptions],
    ) -> Task[Out]: ...
    @overload
    def call_activity(
        self,
        activity: ActivityRef[In, Out] | Callable[[Any, In], Awaitable[Out]],
        *,
        input: In = ...,
        **options: Unpack[ActivityCallOptions],
    ) -> Task[Out]: ...
    @overload
    def call_activity(
        self,
        activity: Callable[[Any, In], Out],
        *,
        input: In = ...,
        **options: Unpack[ActivityCallOptions],
    ) -> Task[Out]: ...
    @overload
    def call_activity(
        self,
        activity: str,
        *,
        input: object = NO_INPUT,
        return_type: Any = None,
        **options: Unpack[ActivityCallOptions],
    ) -> Task[Any]: ...
    def call_activity(
        self,
        activity: Any,
        *,
        input: object = NO_INPUT,
        return_type: Any = None,
        retry_policy: RetryPolicy | None = None,
        timeout: timedelta | None = None,
        start_timeout: timedelta | None = None,
        version: str | None = None,
        priority: int | None = None,
        tags: Mapping[str, str] | None = None,
        require: Require | None = None,
        tenant: str | None = None,
        same_worker_as: Task[Any] | None = None,
    ) -> Task[Any]:
        """Run an activity on whichever worker hosts it.

        `timeout` bounds each attempt from its claim, and is retried. `start_timeout` bounds the
        wait for a worker, and is not. The version, the priority and the tenant default to the
        orchestration's.

        `require` adds labels to those that the orchestration requires. `same_worker_as` is an
        activity's task that has ended: only its worker may run this, or WorkerLostError is raised.
        """
        annotation = Any if type(activity) is str else input_annotation(activity)
        if isinstance(activity, ActivityRef):
            retry_policy = retry_policy or activity.retry_policy
            timeout = activity.timeout if timeout is None else timeout
            if activity.require is not None:
                require = within(activity.require, checked_requirement(require) or {})
            return_type = return_type or activity.types[1]
            activity = activity.name
        execution = self._execution
        name, registered = target_of("activity", activity)
        action = history.TaskScheduledEvent(
            0,
            name,
            (registered or execution.identity.version)
            if version is None
            else limits.checked_version(version),
            execution.journal.encode(input, f'input of "{name}"', annotation),
        )
        if priority is not None or tags is not None:
            action.priority, action.tags = (
                limits.checked_priority(priority),
                limits.checked_tags(tags),
            )
        if retry_policy is not None or timeout is not None or start_timeout is not None:
            action.options = history.ActivityOptions(
                stored_retry(retry_policy),
                _timeout_seconds("timeout", timeout),
                _timeout_seconds("start_timeout", start_timeout),
            )
        if require is not None or same_worker_as is not None or tenant is not None:
            action.options = options = action.options or history.ActivityOptions()
            options.require = checked_requirement(require)
            options.tenant = limits.checked_tenant(tenant)
            options.pin = None if same_worker_as is None else worker_of(same_worker_as)
        decode = _decoder(activity, return_type)
        action.event_id = execution.journal.new_id()  # last, so that a refused call takes no id
        return ActivityTask(execution.tasks, action, decode)

    @overload
    def call_sub_orchestrator(
        self,
        orchestrator: str | Callable[..., object],
        *,
        input: object = NO_INPUT,
        return_type: type[Out],
        **options: Unpack[ChildCallOptions],
    ) -> Task[Out]: ...
    @overload
    def call_sub_orchestrator(
        self,
        orchestrator: Callable[
            [OrchestrationContext, In], Awaitable[Out] | Generator[Any, Any, Out]
        ],
        *,
        input: In = ...,
        **options: Unpack[ChildCallOptions],
    ) -> Task[Out]: ...
    @overload
    def call_sub_orchestrator(
        self,
        orchestrator: Callable[[OrchestrationContext, In], Out],
        *,
        input: In = ...,
        **options: Unpack[ChildCallOptions],
    ) -> Task[Out]: ...
    @overload
    def call_sub_orchestrator(
        self,
        orchestrator: str,
        *,
        input: object = NO_INPUT,
        return_type: Any = None,
        **options: Unpack[ChildCallOptions],
    ) -> Task[Any]: ...
    def call_sub_orchestrator(
        self,
        orchestrator: Any,
        *,
        input: object = NO_INPUT,
        return_type: Any = None,
        instance_id: str | None = None,
        retry_policy: RetryPolicy | None = None,
        version: str | None = None,
        priority: int | None = None,
        tags: Mapping[str, str] | None = None,
        require: Require | None = None,
        tenant: str | None = None,
    ) -> Task[Any]:
        """Run a child, routed by its own name and version. `require` adds to this one's labels."""
        execution = self._execution
        name, registered = target_of("orchestration", orchestrator)
        action = history.SubOrchestrationInstanceCreatedEvent(
            0,
            name,
            "" if instance_id is None else limits.checked_instance_id(instance_id),
            limits.checked_version(registered if version is None else version),
            execution.journal.encode(input, f'input of "{name}"', input_annotation(orchestrator)),
            limits.checked_priority(priority),
            stored_retry(retry_policy),
            limits.checked_tags(tags),
            checked_requirement(require),
            limits.checked_tenant(tenant),
        )
        decode = _decoder(orchestrator, return_type)
        action.event_id = execution.journal.new_id()
        action.instance_id = action.instance_id or self._child_id(action.event_id)
        return ChildTask(execution.tasks, action, decode)

    def _child_id(self, task_id: int) -> str:
        """The parent's id, as much as fits, and what no other execution or task has."""
        execution = hashlib.sha256(self._execution.identity.execution_id.encode()).hexdigest()[:16]
        parent = self.instance_id.encode()[: limits.NAME_BYTES - 32].decode(errors="ignore")
        return f"{parent}:{execution}:{task_id:04x}"

    @overload
    def map(
        self,
        activity: str | Callable[..., object] | ActivityRef[Any, Any],
        inputs: Iterable[object],
        *,
        max_concurrency: int,
        return_type: type[Out],
        **options: Unpack[MapOptions],
    ) -> MapTask[Out]: ...
    @overload
    def map(
        self,
        activity: BatchCode[Context, In, Out],
        inputs: Iterable[In],
        *,
        max_concurrency: int,
        **options: Unpack[MapOptions],
    ) -> MapTask[Out]: ...
    @overload
    def map(
        self,
        activity: ActivityRef[In, Out] | Callable[[Any, In], Awaitable[Out]],
        inputs: Iterable[In],
        *,
        max_concurrency: int,
        **options: Unpack[MapOptions],
    ) -> MapTask[Out]: ...
    @overload
    def map(
        self,
        activity: Callable[[Any, In], Out],
        inputs: Iterable[In],
        *,
        max_concurrency: int,
        **options: Unpack[MapOptions],
    ) -> MapTask[Out]: ...
    @overload
    def map(
        self,
        activity: str,
        inputs: Iterable[object],
        *,
        max_concurrency: int,
        return_type: Any = None,
        **options: Unpack[MapOptions],
    ) -> MapTask[Any]: ...
    def map(
        self, activity: Any, inputs: Iterable[object], *, max_concurrency: int, **options: Any
    ) -> MapTask[Any]:
        """Call an activity for each input, at most `max_concurrency` at a time.

        `on_progress(completed, total)` is called after each result. It is orchestrator code, so it
        may set the custom status and must be deterministic.
        """
        if not isinstance(max_concurrency, int) or max_concurrency < 1:
            raise InvalidArgumentError(
                f"max_concurrency is {max_concurrency!r}, and must be 1 or more."
            )
        if isinstance(inputs, str | bytes):
            raise InvalidArgumentError("inputs must be a list of values, not a single string.")
        on_progress = options.pop("on_progress", None)

        journal = self._execution.journal
        allows_changes = journal.allows_changes

        def call(value: object) -> Task[Any]:
            task: Task[Any]
            if journal.allows_changes == allows_changes:
                task = self.call_activity(activity, input=value, **options)
            else:  # the code has since left, or entered, such a block
                with _allowing_changes(journal, allows_changes):
                    task = call(value)
            return task

        return MapTask(self._execution.tasks, call, list(inputs), max_concurrency, on_progress)

    def create_timer(self, fire_at: datetime | timedelta) -> TimerTask:
        """A timer that survives restarts. One in the past fires at once."""
        due_at = self._when("fire_at", fire_at)
        execution = self._execution
        return TimerTask(
            execution.tasks, history.TimerCreatedEvent(execution.journal.new_id(), due_at)
        )

    def _when(self, what: str, when: datetime | timedelta) -> datetime:
        if isinstance(when, timedelta):
            span = limits.checked_duration(what, max(when, timedelta(0)))
            return self.current_utc_datetime + span
        if not isinstance(when, datetime):
            limits.checked_duration(what, when)
        return limits.checked_time(what, when)

    @overload
    def wait_for_external_event(
        self, name: str, *, data_type: type[Out], timeout: timedelta | datetime | None = None
    ) -> Task[Out]: ...
    @overload
    def wait_for_external_event(
        self, name: str, *, data_type: Any = None, timeout: timedelta | datetime | None = None
    ) -> Task[Any]: ...
    def wait_for_external_event(
        self, name: str, *, data_type: Any = None, timeout: timedelta | datetime | None = None
    ) -> Task[Any]:
        """Wait for the next event of that name, in any letter case. Earlier ones are buffered."""
        return EventWait(
            self._execution.tasks,
            self._execution.events,
            limits.checked_name("event name", name),
            payloads.decoder(data_type),
            None if timeout is None else self._when("timeout", timeout),
        )

    def send_event(self, instance_id: str, event_name: str, *, data: object = None) -> None:
        """Raise an event to another instance. It is dropped if that is missing or has ended."""
        journal = self._execution.journal
        target = limits.checked_instance_id(instance_id)
        name = limits.checked_name("event name", event_name)
        payload = journal.encode(NO_INPUT if data is None else data, f'data of the event "{name}"')
        journal.ask(history.EventSentEvent(journal.new_id(), name, target, payload))

    @overload
    def call_entity(
        self,
        entity: EntityInstanceId,
        operation: str,
        input: object = NO_INPUT,
        *,
        return_type: type[Out],
    ) -> Task[Out]: ...
    @overload
    def call_entity(
        self,
        entity: EntityInstanceId,
        operation: str,
        input: object = NO_INPUT,
        *,
        return_type: Any = None,
    ) -> Task[Any]: ...
    def call_entity(
        self,
        entity: EntityInstanceId,
        operation: str,
        input: object = NO_INPUT,
        *,
        return_type: Any = None,
    ) -> Task[Any]:
        """Run an operation of an entity, and get its result."""
        execution, section = self._execution, self._execution.sections.current
        name, target, payload = self._operation(entity, operation, input)
        decode = payloads.decoder(return_type)
        if section is not None:
            section._check_call(target)
        action = history.EntityOperationCalledEvent(
            execution.journal.new_id(), name, target, payload
        )
        task: Task[Any] = EntityCallTask(execution.tasks, action, decode)
        if section is not None:
            section._calls[target] = task
        return task

    def signal_entity(
        self,
        entity_id: EntityInstanceId,
        operation_name: str,
        input: object = NO_INPUT,
        signal_time: datetime | None = None,
    ) -> None:
        """Send an entity an operation, now or at `signal_time`, without waiting for it."""
        journal = self._execution.journal
        name, target, payload = self._operation(entity_id, operation_name, input)
        due_at = limits.optional_time("signal_time", signal_time)
        if (section := self._execution.sections.current) is not None:
            section._check_signal(target)
        journal.ask(
            history.EntityOperationSignaledEvent(journal.new_id(), name, target, payload, due_at)
        )

    def _operation(
        self, entity: object, operation: str, value: object
    ) -> tuple[str, str, str | None]:
        name = limits.checked_name("operation name", operation)
        return (
            name,
            entity_id_text(entity),
            self._execution.journal.encode(value, f'input of "{name}"'),
        )

    def lock_entities(self, entities: Iterable[EntityInstanceId]) -> Task[EntityLock]:
        """Hold entities against every other sender: `with await ctx.lock_entities([a, b]):`."""
        ids = sorted({entity_id_text(entity) for entity in entities})
        return Section(self._execution.tasks, self._execution.sections, ids)

    def continue_as_new(
        self,
        new_input: object = NO_INPUT,
        *,
        save_events: bool = True,
        new_version: str | None = None,
    ) -> None:
        """Start over with an empty history once the code returns or next awaits."""
        execution = self._execution
        # Another version may have another annotation.
        annotation = execution.input_annotation if new_version is None else Any
        execution.continuation = Continued(
            execution.journal.encode_unrecorded(new_input, "new input", annotation),
            None if new_version is None else limits.checked_version(new_version),
            save_events,
        )

    def set_custom_status(self, custom_status: object) -> None:
        """Set what `state.get_custom_status()` gives. None clears it."""
        self._execution.custom_status = self._execution.journal.encode_unrecorded(
            custom_status, "custom status"
        )

    def shielded(self) -> AbstractContextManager[None]:
        """Hold a cancellation off until the `with` block ends, and never drop the block's tasks."""
        return self._execution.cancellation.shield(self._execution.tasks)

    def patched(self, name: str) -> bool:
        """Guard a change: False for an execution that passed this point before it, else True."""
        return self._execution.journal.patched(limits.checked_name("patch name", name))

    def allow_changed_inputs(self) -> AbstractContextManager[None]:
        """In the `with` block, a recorded step keeps its outcome whatever its input is now."""
        return _allowing_changes(self._execution.journal, True)

    def new_uuid(self) -> str:
        """A new UUID, the same in every replay."""
        name = f"{self.instance_id}_{self.current_utc_datetime:%Y-%m-%dT%H:%M:%S.%fZ}_{self._uuids}"
        self._uuids += 1
        return str(uuid.uuid5(_UUID_NAMESPACE, name))

    def create_replay_safe_logger(self, logger: logging.Logger) -> ReplaySafeLogger:
        return ReplaySafeLogger(logger, lambda: self._execution.is_replaying)


@contextmanager
def _allowing_changes(journal: Journal, allows: bool) -> Iterator[None]:
    before, journal.allows_changes = journal.allows_changes, allows
    try:
        yield
    finally:
        journal.allows_changes = before


def _decoder(target: Any, return_type: Any) -> payloads.Decoder:
    if return_type is not None:
        return payloads.decoder(return_type)
    return payloads.decode if isinstance(target, str) else result_decoder(target)


def _timeout_seconds(what: str, timeout: timedelta | None) -> float | None:
    seconds = limits.optional_seconds(what, timeout)
    if seconds == 0:
        raise InvalidArgumentError(f"{what} is zero. Leave it out to have none.")
    return seconds
