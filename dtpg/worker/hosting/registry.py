"""What a worker hosts, and the filters that follow from it."""

import difflib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

from dtpg.model import limits, names, payloads, registrations
from dtpg.model.annotations import signature
from dtpg.model.entities import entity_name
from dtpg.model.errors import ConfigurationError, NotRegisteredError, PayloadError
from dtpg.model.filters import Kind, WorkItemFilters
from dtpg.model.leases import Declared
from dtpg.replay.context import OrchestrationContext
from dtpg.replay.entities import Operate, methods_of, operate_with
from dtpg.replay.execution import Execution
from dtpg.worker.hosting import importing

_KINDS: tuple[Kind, ...] = ("orchestration", "activity", "entity")


class Batching(NamedTuple):
    """How the calls of a batch activity are gathered."""

    max_size: int
    max_wait: float
    split_on_error: bool


@dataclass(eq=False)
class Hosted:
    """One registration."""

    kind: Kind
    name: str
    version: str | None
    """None takes every version."""
    code: Callable[..., Any]
    lifespan: object = None
    """That of the worker on which it was registered."""
    input_type: Any = Any
    """Where an ActivityRef gives one."""
    is_transactional: bool = False
    max_concurrency: int | None = None
    is_process: bool = False
    batching: Batching | None = None
    code_named: registrations.CodeNamed = lambda _kind, _name: []
    """That of the worker that hosts it."""

    def __post_init__(self) -> None:
        # For errors about its payloads.
        self.input_label, self.result_label = f'input of "{self.name}"', f'result of "{self.name}"'

    def remember(self) -> None:
        """Tell the whole process what this code is registered as, for calls that name the code."""
        target = registrations.Target(self.name, self.version)
        if self.kind != "entity":
            registrations.remember(self.kind, self.code, target)
        if self.batching is not None:
            names.remember_batch(self.code, target)

    @property
    def lifespan_label(self) -> str:
        return f'The lifespan of the process activity "{self.name}"'

    @property
    def calls_a_slot(self) -> int:
        return 1 if self.batching is None else self.batching.max_size

    @cached_property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.code) or inspect.iscoroutinefunction(
            type(self.code).__call__
        )

    # Annotations are read when the worker starts, so they may name classes defined further down.
    @cached_property
    def decode_input(self) -> payloads.Decoder:
        return names.input_decoder(self.code, otherwise=self.input_type)

    @cached_property
    def input_annotation(self) -> Any:
        return names.input_annotation(self.code)

    @cached_property
    def result_annotation(self) -> Any:
        return names.result_annotation(self.code)

    @cached_property
    def operations(self) -> list[str] | None:
        """Those of an entity that is a class. A function's are not known."""
        is_class = self.kind == "entity" and isinstance(self.code, type)
        return list(methods_of(cast(type, self.code))) if is_class else None

    @cached_property
    def operate(self) -> Operate:
        return operate_with(self.code)

    def orchestrate(self, execution: Execution) -> object:
        registrations.own_worker.set(self.code_named)
        execution.input_annotation = self.input_annotation
        execution.result_annotation = self.result_annotation
        journal = execution.journal
        value = journal.decode(self.decode_input, execution.input, self.input_label, journal.index)
        return self.code(OrchestrationContext(execution), value)

    def prepare(self) -> None:
        try:
            _ = self.operate if self.kind == "entity" else self.decode_input
            if self.batching is not None:
                names.check_batch_result(self.code)
        except PayloadError as error:
            raise ConfigurationError(f'The {self.kind} "{self.name}" cannot run. {error}') from None


class Registry:
    """A worker's registrations, by kind, name and version."""

    def __init__(self) -> None:
        self._hosted: dict[tuple[Kind, str], dict[str | None, Hosted]] = {}
        self._missing: dict[tuple[Kind, str, str], Hosted] = {}

    def __iter__(self) -> Iterator[Hosted]:
        return (hosted for versions in self._hosted.values() for hosted in versions.values())

    def add(self, hosted: Hosted) -> None:
        _check_callable(hosted)
        if hosted.is_process:
            _check_process(hosted)
        versions = self._hosted.setdefault((hosted.kind, hosted.name), {})
        if hosted.version in versions:
            version = "" if hosted.version is None else f' in version "{hosted.version}"'
            raise ConfigurationError(
                f'The {hosted.kind} "{hosted.name}" is already registered{version}.'
            )
        for other in versions.values():
            _check_same_slots(hosted, other)
        versions[hosted.version] = hosted
        hosted.code_named = self._code_named
        hosted.remember()

    def _code_named(self, kind: Any, name: str) -> list[object]:
        return [hosted.code for hosted in self._hosted.get((kind, name), {}).values()]

    @contextmanager
    def running(self) -> Iterator[None]:
        """While the worker runs, a client's start by function is checked against its code."""
        registrations.running_workers.append(self._code_named)
        try:
            yield
        finally:
            registrations.running_workers.remove(self._code_named)

    def lookup(self, kind: Kind, name: str, version: str) -> Hosted | None:
        versions = self._hosted.get((kind, name), {})
        return versions.get(version) or versions.get(None)

    def find(self, kind: Kind, name: str, version: str) -> Hosted:
        """Only an unfiltered worker is ever given a name that it lacks, and it fails that."""
        return self.lookup(kind, name, version) or self._stand_in(kind, name, version)

    def _stand_in(self, kind: Kind, name: str, version: str) -> Hosted:
        def missing(_ctx: object, _input: object) -> None:
            raise NotRegisteredError(
                f'The {kind} "{name}" is not registered on any worker.{self._hint(kind, name)}'
            )

        if (route := (kind, name, version)) not in self._missing:
            self._missing[route] = Hosted(*route, missing)
        return self._missing[route]

    def declared(self, filters: WorkItemFilters | None) -> Declared:
        """Return the filters to register: all that is hosted, or the given part of it."""
        declared: Declared = {kind: {} for kind in _KINDS}
        wanted: list[tuple[Kind, str, tuple[str, ...]]]
        if filters is None:
            wanted = [(kind, name, ()) for kind, name in self._hosted]
        else:
            lists = (filters.orchestrations, filters.activities, filters.entities)
            wanted = [
                _read_filter(kind, found)
                for kind, given in zip(_KINDS, lists, strict=True)
                for found in ([given] if isinstance(given, str) else given)
            ]
        for kind, name, given_versions in wanted:
            versions = self._versions(kind, name, given_versions)
            earlier = declared[kind].get(name, versions)
            declared[kind][name] = sorted({*earlier, *versions}) if earlier and versions else []
        return declared

    def operations(self) -> dict[str, list[str]]:
        """Return those of each entity class."""
        return {found.name: found.operations for found in self if found.operations is not None}

    def _versions(self, kind: Kind, name: str, given: tuple[str, ...]) -> list[str]:
        registered = self._hosted.get((kind, name))
        if registered is None:
            raise ConfigurationError(
                f'The filters name the {kind} "{name}", which this worker has not registered.'
                f"{self._hint(kind, name)}"
            )
        for version in given:
            if self.lookup(kind, name, version) is None:
                raise ConfigurationError(
                    f'The filters name version "{version}" of the {kind} "{name}", which this '
                    "worker has not registered."
                )
        if given or None in registered:
            return list(given)
        return [version for version in registered if version is not None]

    def _hint(self, kind: Kind, name: str) -> str:
        known = [found for found_kind, found in self._hosted if found_kind == kind]
        nearest = difflib.get_close_matches(name, known, n=1)
        return f' Did you mean "{nearest[0]}"?' if nearest else ""


def _read_filter(kind: Kind, given: object) -> tuple[Kind, str, tuple[str, ...]]:
    name = getattr(given, "name", given)
    versions = getattr(given, "versions", None) or ()
    return (
        kind,
        entity_name(name) if kind == "entity" else names.target_of(kind, name).name,
        tuple(map(limits.checked_version, [versions] if isinstance(versions, str) else versions)),
    )


def _check_same_slots(hosted: Hosted, other: Hosted) -> None:
    subject = f'The versions of the activity "{hosted.name}" share its slots, so'
    if hosted.max_concurrency != other.max_concurrency:
        raise ConfigurationError(
            f"{subject} give them the same max_concurrency, not {other.max_concurrency} and "
            f"{hosted.max_concurrency}."
        )
    if hosted.calls_a_slot != other.calls_a_slot or bool(hosted.batching) != bool(other.batching):
        raise ConfigurationError(
            f"{subject} make them all batch activities with the same max_size, or host this one on "
            "another worker."
        )


def _check_process(hosted: Hosted) -> None:
    subject = f'The activity "{hosted.name}"'
    if hosted.is_transactional:
        raise ConfigurationError(
            f"{subject} cannot have both process=True and transactional=True, since its connection "
            "is the worker's. Compute in a process activity, and write in a transactional one."
        )
    if os.name != "posix" or getattr(sys, "frozen", False):
        raise ConfigurationError(
            f"{subject} has process=True, which needs a Python interpreter on Linux or macOS. "
            "Leave the option out, and run several workers."
        )
    importing.check_definition(hosted.code, subject)
    importing.check_definition(hosted.lifespan, hosted.lifespan_label)


def _check_callable(hosted: Hosted) -> None:
    subject = f'The {hosted.kind} "{hosted.name}"'
    if not callable(hosted.code):
        raise ConfigurationError(f"{subject} must be a function, not {hosted.code!r}.")
    is_class = hosted.kind == "entity" and isinstance(hosted.code, type)
    try:
        signature(hosted.code).bind(*(() if is_class else (None, None)))
    except TypeError:
        need = "be made with no arguments" if is_class else "take two arguments: (ctx, input)"
        raise ConfigurationError(f"{subject} must {need}.") from None
    if hosted.kind == "activity" and hosted.batching is None and names.is_batch(hosted.code):
        raise ConfigurationError(f"{subject} takes a batch. Register it with add_batch_activity.")
    if hosted.kind == "activity" and (
        inspect.isgeneratorfunction(hosted.code) or inspect.isasyncgenfunction(hosted.code)
    ):
        raise ConfigurationError(f"{subject} is a generator. Did you mean to add an orchestrator?")
