"""Mocked activities. They run on a worker of their own, and the database keeps others from them."""

import difflib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import NonCallableMock

from dtpg.model.errors import InvalidArgumentError, PayloadError
from dtpg.model.names import ActivityRef, input_annotation, is_batch, own_name, target_of
from dtpg.model.registrations import targets_of
from dtpg.store.sandbox import reserve_activities
from dtpg.store.session import Session
from dtpg.worker.hosting.registry import Hosted
from dtpg.worker.worker import Worker

_WORKER_NAME = "task_hub.mock"
_DRAIN_SECONDS = 3600

Activity = str | Callable[..., object] | ActivityRef[Any, Any]


class Mock(NamedTuple):
    """What a test has asked to run in an activity's place."""

    activity: Activity
    code: Callable[..., object]
    is_transactional: bool


class _StandIn(NamedTuple):
    """A mock as it is served for one name and version."""

    mock: Mock
    input_type: Any
    """That of the real activity, for a mock that has no annotation."""
    real: Hosted | None


class Mocks:
    """Serves a test's mocks, on a worker that is replaced whenever they change."""

    def __init__(self, session: Session, serve: Callable[[Worker], object]) -> None:
        self._session, self._serve = session, serve
        self._mocks: list[Mock] = []
        self._real: list[Hosted] = []
        self._served: dict[tuple[str, str | None], _StandIn] = {}
        self._called: set[str] = set()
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

    def forget_worker(self) -> None:
        """Have the next change replace the mocks' worker, whose settings are out of date."""
        self._served = {}

    def _route(self, mocks: list[Mock]) -> None:
        wanted: dict[tuple[str, str | None], _StandIn] = {}
        for mock in mocks:  # a later one replaces an earlier
            for name in self.names_of(mock.activity):
                real = [hosted for hosted in self._real if hosted.name == name]
                wanted[name, None] = _StandIn(mock, input_annotation(mock.activity), None)
                for hosted in real:
                    wanted[name, hosted.version] = _StandIn(mock, _input_type(hosted), hosted)
        if wanted == self._served:
            return

        worker = Worker(name=_WORKER_NAME)
        for (name, version), (mock, input_type, _) in wanted.items():
            code = _wrapped(mock.code)
            add: Callable[..., str] = worker.add_activity
            if is_batch(code):
                add = worker.add_batch_activity
            add(
                code,
                name=ActivityRef[input_type, Any](name),  # type: ignore[valid-type]
                version=version,
                transactional=mock.is_transactional,
            )
        for hosted in worker._registry:
            self._intercept_input(hosted, wanted[hosted.name, hosted.version].real)
        reserve_activities(self._session, {name for name, _ in wanted}, _WORKER_NAME)
        if self._worker is not None and self._worker._supervisor is not None:
            self._worker._supervisor.stop(_DRAIN_SECONDS)  # without waiting for the mocks that run
        self._serve(worker)
        self._worker, self._served = worker, wanted

    def _intercept_input(self, mock: Hosted, real: Hosted | None) -> None:
        """Note each call, and give a mock that has no default of its own the real activity's."""
        mock.prepare()
        decode = mock.decode_input

        def decode_input(payload: str | None, what: str) -> Any:
            self._called.add(mock.name)
            value = decode(payload, what)
            if payload is None and value is None and real is not None:
                return real.decode_input(None, what)
            return value

        mock.decode_input = decode_input

    def check_names(self) -> None:
        """Raise for a name that mocks nothing, since the real activity then runs unnoticed."""
        hosted = {found.name: found.name for found in self._real}
        by_function = {getattr(found.code, "__name__", ""): found.name for found in self._real}
        for name in (mock.activity for mock in self._mocks):
            if isinstance(name, str) and name not in hosted and name not in self._called:
                known = by_function | hosted
                nearest = difflib.get_close_matches(name, known, n=1)
                hint = f' Did you mean "{known[nearest[0]]}"?' if nearest else ""
                raise InvalidArgumentError(
                    f'The mock of "{name}" was never called, and no hosted worker has an activity '
                    f'of that name.{hint} If the name is right, mock ActivityRef("{name}").'
                )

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
        return _checked(code(ctx, input))

    async def call_async(ctx: object, input: Any) -> Any:
        return _checked(await code(ctx, input))

    return call_async if hasattr(code, "assert_awaited") else call


def _checked(result: object) -> object:
    if isinstance(result, NonCallableMock):
        raise PayloadError(
            "The mock returned another Mock, which cannot be stored as a result. Give it a "
            "return_value, as in Mock(return_value=None)."
        )
    return result


def _input_type(hosted: Hosted) -> Any:
    annotation = input_annotation(hosted.code)
    return hosted.input_type if annotation is Any else annotation
