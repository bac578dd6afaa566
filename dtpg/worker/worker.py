"""The worker that users configure."""

import asyncio
import dataclasses
import inspect
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from types import EllipsisType
from typing import Any, Self, TypedDict, TypeVar, Unpack, overload

from dtpg.model import limits
from dtpg.model.at_rest import NOTHING, AtRest, Keys, StoreUrl
from dtpg.model.batches import BatchCode
from dtpg.model.entities import entity_name
from dtpg.model.errors import ConfigurationError
from dtpg.model.filters import Kind, WorkItemFilters
from dtpg.model.history import HistoryEvent
from dtpg.model.hubs import checked_schema
from dtpg.model.labels import checked_labels
from dtpg.model.names import ActivityRef, own_name
from dtpg.sealing.sealer import PayloadCodec
from dtpg.settings import load_labels, load_settings, note_hub
from dtpg.worker.activities.batch_calls import BatchContext
from dtpg.worker.hosting.config import Config
from dtpg.worker.hosting.importing import check_not_imported_by_child
from dtpg.worker.hosting.lifespans import check_lifespan
from dtpg.worker.hosting.registry import Batching, Hosted, Registry
from dtpg.worker.hosting.replay_check import check_replay
from dtpg.worker.signals import on_signals
from dtpg.worker.supervisor import Supervisor

Code = TypeVar("Code", bound=Callable[..., Any])
In = TypeVar("In")
Out = TypeVar("Out")
Seconds = float | timedelta

_LARGEST_BATCH = 10_000
_LONGEST_BATCH_WAIT = 3600


class BatchOptions(TypedDict, total=False):
    """The keywords of `add_batch_activity`, for type checkers."""

    version: str | None
    max_size: int
    max_wait: Seconds
    split_on_error: bool
    process: bool
    max_concurrency: int | None


class Worker:
    """Hosts orchestrators, activities and entities, and gets only the work that it hosts.

    It connects only when it runs, by default to `DATABASE_URL` and the hub in `DTPG_SCHEMA`.
    Replicas share a `name`, which defaults to that of the module that made the worker. `lifespan`
    is a context manager, or a function that returns one, whose value activities get as
    `ctx.resources`. `labels`, added to those in `DTPG_LABELS`, let it take work that requires them.
    `encryption_keys`, `payload_store` and `codec` say how payloads are kept at rest.
    """

    def __init__(
        self,
        database_url: str | None = None,
        *,
        schema: str | None = None,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        max_activities: int = 100,
        max_orchestrations: int = 1000,
        max_entities: int = 200,
        max_processes: int | None = None,
        lifespan: object = None,
        drain_timeout: Seconds = 25,
        encryption_keys: Keys | None = None,
        payload_store: StoreUrl | None = None,
        codec: PayloadCodec | None = None,
    ) -> None:
        check_lifespan(lifespan)
        self.name = _calling_module() if name is None else limits.checked_name("worker name", name)
        self._labels = {} if labels is None else checked_labels(labels)
        self._database_url = database_url
        self._at_rest = AtRest.of(encryption_keys, payload_store, codec)
        self._schema = None if schema is None else checked_schema(schema)
        if self._schema is not None:
            note_hub(self, self._schema)
        self._slots: dict[Kind, int] = {
            "orchestration": _slots("max_orchestrations", max_orchestrations),
            "activity": _slots("max_activities", max_activities),
            "entity": _slots("max_entities", max_entities),
        }
        self._max_processes = _optional_slots("max_processes", max_processes)
        self._lifespan = lifespan
        self._drain_timeout = min(_seconds("drain_timeout", drain_timeout), 1e9)
        self._registry = Registry()
        self._filters: WorkItemFilters | EllipsisType | None = ...
        self._supervisor: Supervisor | None = None

    def add_orchestrator(
        self, fn: Callable[..., Any], *, name: str | None = None, version: str | None = None
    ) -> str:
        """Host an orchestrator, and return its name. With no version it takes every version."""
        return self._add("orchestration", fn, name, version)

    @overload
    def add_activity(
        self,
        fn: Callable[..., Any],
        *,
        name: str | None = None,
        version: str | None = None,
        transactional: bool = False,
        max_concurrency: int | None = None,
        process: bool = False,
    ) -> str: ...
    @overload
    def add_activity(
        self,
        fn: Callable[[Any, In], Out] | Callable[[Any, In], Awaitable[Out]],
        *,
        name: ActivityRef[In, Out],
        version: str | None = None,
        transactional: bool = False,
        max_concurrency: int | None = None,
        process: bool = False,
    ) -> str: ...
    def add_activity(
        self,
        fn: Callable[..., Any],
        *,
        name: Any = None,
        version: str | None = None,
        transactional: bool = False,
        max_concurrency: int | None = None,
        process: bool = False,
    ) -> str:
        """Host an activity, `def` or `async def`, and return its name.

        What a `transactional` one writes through `ctx.connection` commits with its result, once.
        This worker runs at most `max_concurrency` of that name at once, and claims no more.
        With `process` it runs in a child process, which a timeout or a cancellation stops.
        """
        return self._add(
            "activity",
            fn,
            name,
            version,
            is_transactional=bool(transactional),
            max_concurrency=_optional_slots("max_concurrency", max_concurrency),
            is_process=bool(process),
        )

    @overload
    def add_batch_activity(
        self, fn: Callable[..., Any], *, name: str | None = None, **options: Unpack[BatchOptions]
    ) -> str: ...
    @overload
    def add_batch_activity(
        self,
        fn: BatchCode[BatchContext, In, Out],
        *,
        name: ActivityRef[In, Out],
        **options: Unpack[BatchOptions],
    ) -> str: ...
    def add_batch_activity(
        self,
        fn: Callable[..., Any],
        *,
        name: Any = None,
        version: str | None = None,
        max_size: int = 64,
        max_wait: Seconds = timedelta(milliseconds=10),
        split_on_error: bool = False,
        process: bool = False,
        max_concurrency: int | None = None,
        transactional: bool = False,
    ) -> str:
        """Host `fn(ctx, inputs)`, which returns a result or an exception for each input.

        Callers pass one input and get one result. A batch takes one slot, and runs once it has
        `max_size` calls or the first has waited `max_wait`. If `fn` raises, every call fails,
        unless `split_on_error` has the batch halved until the call at fault stands alone.
        """
        if transactional:
            raise ConfigurationError(
                "A batch activity cannot be transactional, since its items succeed and fail one "
                "by one. Use add_activity, or store each item's idempotency_key with its writes."
            )
        if (wait := _seconds("max_wait", max_wait)) > _LONGEST_BATCH_WAIT:
            raise ConfigurationError(f"max_wait is {wait:g} seconds, and must be an hour or less.")
        size = _slots("max_size", max_size, _LARGEST_BATCH)
        return self._add(
            "activity",
            fn,
            name,
            version,
            batching=Batching(size, wait, bool(split_on_error)),
            is_process=bool(process),
            max_concurrency=_optional_slots("max_concurrency", max_concurrency),
        )

    def add_entity(self, fn: Callable[..., Any], name: str | None = None) -> str:
        """Host an entity, a function or a DurableEntity class. Returns its name in lower case."""
        if name is None:
            name = getattr(fn, "__durable_entity_name__", None) or own_name("entity", fn)
        return self._add("entity", fn, entity_name(name), None)

    @overload
    def orchestrator(self, fn: Code, /) -> Code: ...
    @overload
    def orchestrator(
        self, *, name: str | None = None, version: str | None = None
    ) -> Callable[[Code], Code]: ...
    def orchestrator(self, *fn: Any, **options: Any) -> Any:
        """`add_orchestrator` as a decorator."""
        return _decorate(self.add_orchestrator, fn, options)

    @overload
    def activity(self, fn: Code, /) -> Code: ...
    @overload
    def activity(
        self,
        *,
        name: str | ActivityRef[Any, Any] | None = None,
        version: str | None = None,
        transactional: bool = False,
        max_concurrency: int | None = None,
        process: bool = False,
    ) -> Callable[[Code], Code]: ...
    def activity(self, *fn: Any, **options: Any) -> Any:
        """`add_activity` as a decorator."""
        return _decorate(self.add_activity, fn, options)

    @overload
    def batch_activity(self, fn: Code, /) -> Code: ...
    @overload
    def batch_activity(
        self, *, name: str | ActivityRef[Any, Any] | None = None, **options: Unpack[BatchOptions]
    ) -> Callable[[Code], Code]: ...
    def batch_activity(self, *fn: Any, **options: Any) -> Any:
        """`add_batch_activity` as a decorator."""
        return _decorate(self.add_batch_activity, fn, options)

    @overload
    def entity(self, fn: Code, /) -> Code: ...
    @overload
    def entity(self, *, name: str | None = None) -> Callable[[Code], Code]: ...
    def entity(self, *fn: Any, **options: Any) -> Any:
        """`add_entity` as a decorator."""
        return _decorate(self.add_entity, fn, options)

    def include(self, other_worker: "Worker") -> None:
        """Host another worker's registrations too, with its lifespan."""
        self._check_not_serving()
        for hosted in list(other_worker._registry):
            self._registry.add(dataclasses.replace(hosted))

    def use_work_item_filters(self, filters: WorkItemFilters | EllipsisType | None = ...) -> None:
        """Take all that is registered (the default), a part of it, or with None also names that no
        worker has ever declared, which then fail as not registered."""
        self._check_not_serving()
        if not isinstance(filters, WorkItemFilters | EllipsisType | None):
            raise ConfigurationError(
                f"The filters must be a WorkItemFilters or None, not {filters!r}."
            )
        self._filters = filters

    def check_replay(self, histories: Iterable[Sequence[HistoryEvent]]) -> None:
        """Replay histories from `get_orchestration_history` on this code, with no database.

        Raises NonDeterminismError, which lists each instance that would stall.
        """
        check_replay(self._registry, histories)

    def run(
        self, *, idle_timeout: Seconds | None = None, max_runtime: Seconds | None = None
    ) -> None:
        """Serve until SIGTERM or SIGINT, then drain for `drain_timeout`. A second signal ends that.

        When idle or out of time, stop claiming and let running activities finish, however long.
        """
        supervisor = self._new_supervisor(**_time_limits(idle_timeout, max_runtime))
        with on_signals(
            lambda: supervisor.stop(0 if supervisor.is_stopping() else self._drain_timeout)
        ):
            supervisor.thread.start()
            while supervisor.thread.is_alive():
                supervisor.thread.join(1)  # an endless join would keep signals from Windows
        supervisor.raise_error()

    def start(self) -> None:
        """Serve in the background. Returns once the filters are registered."""
        self._start(self._database_url, self._schema)

    def stop(self) -> None:
        """Stop claiming, wait up to `drain_timeout` for activities, and hand back the rest."""
        self._stop(self._drain_timeout)

    def _stop(self, drain_timeout: float) -> None:
        if (supervisor := self._supervisor) is None:
            return
        supervisor.stop(drain_timeout)
        # Waiting on the loop that runs the activities would keep them from finishing.
        if (
            supervisor.serving is None
            or supervisor.serving.get_loop() is not asyncio._get_running_loop()
        ):
            supervisor.thread.join()

    async def serve(
        self, *, idle_timeout: Seconds | None = None, max_runtime: Seconds | None = None
    ) -> None:
        """Serve until cancelled or stopped, then drain. Async activities run on this event loop."""
        supervisor = self._new_supervisor(
            serving=asyncio.current_task(), **_time_limits(idle_timeout, max_runtime)
        )
        supervisor.thread.start()
        try:
            await supervisor.ended_on_loop.wait()
        except asyncio.CancelledError:
            supervisor.stop(self._drain_timeout)
            try:
                await supervisor.ended_on_loop.wait()
            finally:
                supervisor.stop(0)
            raise
        supervisor.raise_error()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _add(
        self,
        kind: Kind,
        fn: Any,
        name: str | ActivityRef[Any, Any] | None,
        version: str | None,
        **options: Any,
    ) -> str:
        """`options` are fields of `Hosted`."""
        self._check_not_serving()
        if kind == "activity" and isinstance(name, ActivityRef):
            options["input_type"], name = name.types[0], name.name
        name = own_name(kind, fn) if name is None else limits.checked_name(f"{kind} name", name)
        version = None if version is None else limits.checked_version(version)
        self._registry.add(Hosted(kind, name, version, fn, self._lifespan, **options))
        return name

    def _start(
        self, database_url: str | None, schema: str | None, fallback: AtRest = NOTHING
    ) -> None:
        supervisor = self._new_supervisor(
            self._config(database_url, schema, fallback), is_patient=False
        )
        supervisor.thread.start()
        try:
            supervisor.is_settled.wait()
        except BaseException:
            supervisor.stop(0)
            raise
        supervisor.raise_error()

    def _new_supervisor(self, config: Config | None = None, **options: Any) -> Supervisor:
        check_not_imported_by_child()
        config = config or self._config(self._database_url, self._schema)
        self._supervisor = Supervisor(config, **options)
        return self._supervisor

    def _config(
        self, database_url: str | None, schema: str | None, fallback: AtRest = NOTHING
    ) -> Config:
        self._check_not_serving()
        for hosted in self._registry:
            hosted.prepare()
        custom = self._filters if isinstance(self._filters, WorkItemFilters) else None
        declared = self._registry.declared(custom)
        settings = load_settings(database_url, schema=schema, at_rest=self._at_rest.over(fallback))
        if self._max_processes is not None:
            settings = settings.model_copy(update={"max_processes": self._max_processes})
        return Config(
            settings,
            self.name,
            self._registry,
            self._filters is not None,
            declared,
            self._slots,
            self._lifespan,
            checked_labels(load_labels() | self._labels),
        )

    def _check_not_serving(self) -> None:
        if self._supervisor is not None and not self._supervisor.has_ended:
            raise RuntimeError("The worker is serving. Stop it before changing or starting it.")


def config_of(worker: Worker) -> Config:
    """For dtpg's own tools: what the worker would register. Its settings lead to no database."""
    return worker._config("dbname=unused", worker._schema)


def add_labels(worker: Worker, labels: dict[str, str]) -> None:
    """For dtpg's own tools: give it these labels, whichever values its code has for them."""
    worker._labels |= labels


def redirect(worker: Worker, database_url: str, longest_drain: float) -> None:
    """For dtpg's own tools: have it serve that database, whichever its code names."""
    worker._database_url = database_url
    worker._drain_timeout = min(worker._drain_timeout, longest_drain)


def set_max_processes(worker: Worker, count: int) -> None:
    """For the command line, whose flag wins over the code."""
    worker._max_processes = count


def _decorate(add: Callable[..., str], given: tuple[Any, ...], options: dict[str, Any]) -> Any:
    def register(code: Code) -> Code:
        add(code, **options)
        return code

    [fn] = given or [None]
    if isinstance(fn, str | ActivityRef):
        options["name"], fn = fn, None
    return register if fn is None else register(fn)


def _calling_module() -> str:
    callers = (
        frame.f_globals
        for frame, _ in traceback.walk_stack(inspect.currentframe())
        if frame.f_globals is not globals() and not isinstance(frame.f_locals.get("self"), Worker)
    )
    found: dict[str, Any] = next(callers, {})
    name = str(found.get("__name__", "worker"))
    if name not in ("__main__", "__mp_main__"):
        return name
    return (
        getattr(found.get("__spec__"), "name", None) or Path(found.get("__file__", "worker")).stem
    )


def _slots(what: str, count: int, most: int = 1_000_000) -> int:
    if type(count) is bool or not isinstance(count, int) or not 1 <= count <= most:
        raise ConfigurationError(f"{what} is {count!r}, and must be from 1 to {most}.")
    return count


def _optional_slots(what: str, count: int | None) -> int | None:
    return None if count is None else _slots(what, count)


def _seconds(what: str, given: Seconds) -> float:
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if not isinstance(seconds, int | float) or not seconds >= 0:
        raise ConfigurationError(f"{what} is {given!r}, and must be zero or more seconds.")
    return seconds


def _time_limits(idle_timeout: Seconds | None, max_runtime: Seconds | None) -> dict[str, Any]:
    given = {"idle_timeout": idle_timeout, "max_runtime": max_runtime}
    return {what: _seconds(what, value) for what, value in given.items() if value is not None}
