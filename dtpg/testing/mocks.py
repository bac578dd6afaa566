"""Mocked activities. They run on a worker of their own, and the database keeps others from them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from dtpg.model.errors import InvalidArgumentError
from dtpg.model.names import ActivityRef, input_annotation, own_name, target_of
from dtpg.model.registrations import targets_of
from dtpg.store.sandbox import reserve_activities
from dtpg.worker.registry import Hosted
from dtpg.worker.worker import Worker

_WORKER_NAME = "task_hub.mock"
_DRAIN_SECONDS = 3600

Activity = str | Callable[..., object] | ActivityRef[Any, Any]


class Mock(NamedTuple):
    activity: Activity
    code: Callable[..., object]
    is_transactional: bool


class _StandIn(NamedTuple):
    mock: Mock
    input_type: Any
    """That of the real activity, for a mock that has no annotation."""


class Mocks:
    def __init__(self, url: str, serve: Callable[[Worker], object]) -> None:
        self._url, self._serve = url, serve
        self._mocks: list[Mock] = []
        self._real: list[Hosted] = []
        self._served: dict[tuple[str, str | None], _StandIn] = {}
        self._worker: Worker | None = None

    def add(self, mock: Mock) -> None:
        if not callable(mock.code):
            raise InvalidArgumentError(f"A mock must be a function, not {mock.code!r:.100}.")
        self._route([*self._mocks, mock])
        self._mocks.append(mock)

    def before_hosting(self, worker: Worker) -> None:
        """A worker tells under which names, and with which types, a function is hosted."""
        self._real += [hosted for hosted in worker._registry if hosted.kind == "activity"]
        self._route(self._mocks)

    def _route(self, mocks: list[Mock]) -> None:
        wanted = {}
        for mock in mocks:  # a later one replaces an earlier
            for name in self.names_of(mock.activity):
                real = [hosted for hosted in self._real if hosted.name == name]
                types = {hosted.version: _input_type(hosted) for hosted in real}
                for version, input_type in {None: input_annotation(mock.activity), **types}.items():
                    wanted[name, version] = _StandIn(mock, input_type)
        if wanted == self._served:
            return

        worker = Worker(name=_WORKER_NAME)
        for (name, version), (mock, input_type) in wanted.items():
            worker.add_activity(
                _wrapped(mock.code),
                name=ActivityRef[input_type, Any](name),  # type: ignore[valid-type]
                version=version,
                transactional=mock.is_transactional,
            )
        reserve_activities(self._url, {name for name, _ in wanted}, _WORKER_NAME)
        if self._worker is not None and self._worker._service is not None:
            self._worker._service.stop(_DRAIN_SECONDS)  # without waiting for the mocks that run
        self._serve(worker)
        self._worker, self._served = worker, wanted

    def names_of(self, activity: Activity) -> set[str]:
        if isinstance(activity, ActivityRef):
            return {activity.name}
        if not callable(activity):
            return {target_of("activity", activity).name}
        registered = {target.name for target in targets_of("activity", activity)}
        return registered or {own_name("activity", activity)}


def _wrapped(code: Callable[..., Any]) -> Callable[..., object]:
    """Return a new callable, or calls by the test's own function would go to the mocked name."""
    if not hasattr(code, "assert_called"):
        return functools.partial(code)

    # A unittest mock with a spec has a signature that cannot be read or resolved.
    def call(ctx: object, input: Any) -> Any:
        return code(ctx, input)

    async def call_async(ctx: object, input: Any) -> Any:
        return await code(ctx, input)

    return call_async if hasattr(code, "assert_awaited") else call


def _input_type(hosted: Hosted) -> Any:
    annotation = input_annotation(hosted.code)
    return hosted.input_type if annotation is Any else annotation
