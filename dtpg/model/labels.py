"""Labels, which say what a worker is, and requirements, which say who may take a piece of work.

sql/functions/labels.sql has the rule, and repeats these checks for callers in SQL.
"""

import functools
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from dtpg.model.errors import InvalidArgumentError
from dtpg.model.limits import check_size

Require = Mapping[str, str | Collection[str]]
"""For each label, the value that a worker must have, or several of which it must have one."""
Requirement = dict[str, list[str]]
"""The same as it is stored."""

_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,62}")
_VALUE = re.compile(r"[A-Za-z0-9._/:+-]{1,253}")
_MOST_BYTES = 1000


@dataclass(frozen=True, slots=True)
class MissingLabel:
    """Why work waits: what the live host that comes closest to its requirement lacks."""

    label: str
    values: list[str]
    """Those that would do."""
    nearest_label: str | None
    """The same label if that host has it with another value, or else one with a similar name."""
    nearest_value: str | None

    @property
    def wanted(self) -> str:
        return describe({self.label: self.values})

    @property
    def nearest(self) -> str | None:
        return self.nearest_label and f"{self.nearest_label}={self.nearest_value}"

    def __str__(self) -> str:
        return self.wanted + (f" (the nearest is {self.nearest})" if self.nearest else "")


@dataclass(frozen=True, slots=True)
class UnmetRequirement:
    """A route's pending work of one requirement, which none of its live hosts meets."""

    require: Requirement
    pending: int
    missing_label: MissingLabel


def checked_labels(labels: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(labels, Mapping):
        raise InvalidArgumentError(
            f'The labels must be a mapping, such as {{"region": "eu"}}, not {labels!r:.80}.'
        )
    checked = {_label(label): _value(label, value) for label, value in labels.items()}
    _check_size("set of labels", {label: [value] for label, value in checked.items()})
    return checked


def checked_requirement(require: Require | None) -> Requirement | None:
    """Return None for one that any worker meets."""
    if require is None:
        return None
    if not isinstance(require, Mapping):
        raise InvalidArgumentError(
            f'require must be a mapping, such as {{"region": "eu"}}, not {require!r:.80}.'
        )
    pairs: Any = tuple(require.items())
    try:
        return _remembered(pairs)
    except TypeError:  # a list of values cannot be hashed
        return _requirement(pairs)


def _requirement(pairs: tuple[tuple[str, object], ...]) -> Requirement | None:
    checked = {_label(label): _values(label, given) for label, given in pairs}
    _check_size("requirement", checked)
    return checked or None


_remembered = functools.lru_cache(maxsize=1024)(_requirement)
"""An orchestrator passes the same one in every call and replay. Nobody may change the result."""


def within(of_reference: Requirement, of_call: Requirement) -> Requirement:
    """Add a call's requirement to that of its `ActivityRef`, which it must not widen."""
    for label in of_reference.keys() & of_call.keys():
        if not set(of_call[label]) <= set(of_reference[label]):
            raise InvalidArgumentError(
                f"The call requires {describe({label: of_call[label]})}, but its ActivityRef "
                f"allows only {describe({label: of_reference[label]})}. Change one of them."
            )
    return of_reference | of_call


def parse_labels(texts: Iterable[str]) -> dict[str, str]:
    """Read `region=eu,gpu=a100`."""
    labels: dict[str, str] = {}
    for label, value in _pairs(texts):
        if labels.setdefault(label, value) != value:
            raise InvalidArgumentError(
                f'The label "{label}" is both {labels[label]} and {value}. A worker has one value.'
            )
    return checked_labels(labels)


def parse_requirement(texts: Iterable[str]) -> Requirement | None:
    """Read `region=eu,gpu=a100|h100`. A label that is repeated has all the values given."""
    require: Requirement = {}
    for label, values in _pairs(texts):
        require.setdefault(label, []).extend(values.split("|"))
    return checked_requirement(require)


def describe(labels: Require) -> str:
    """Write labels or a requirement as the functions above read them."""
    return ",".join(
        f"{label}={given if isinstance(given, str) else '|'.join(given)}"
        for label, given in sorted(labels.items())
    )


def _pairs(texts: Iterable[str]) -> Iterable[tuple[str, str]]:
    for pair in filter(str.strip, ",".join(texts).split(",")):
        label, has_value, value = pair.partition("=")
        if not has_value or "=" in value or any(quote in pair for quote in "\"'"):
            raise InvalidArgumentError(
                f"Write {pair!r:.80} as NAME=VALUE, with no quotes and with commas between labels, "
                "as in region=eu,gpu=a100."
            )
        yield label.strip(), value.strip()


def _label(label: object) -> str:
    if not isinstance(label, str) or not (found := _LABEL.fullmatch(label)):
        raise InvalidArgumentError(
            f"The label {label!r:.80} must be 1 to 63 letters, digits and . _ / -, and begin with "
            "a letter or a digit."
        )
    return found[0]


def _value(label: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidArgumentError(
            f'The label "{label}" has the value {value!r:.80}, which must be a string.'
        )
    if not (found := _VALUE.fullmatch(value)):
        raise InvalidArgumentError(
            f'The label "{label}" has the value {value!r:.80}, which must be 1 to 253 letters, '
            "digits and . _ / : + -."
        )
    return found[0]


def _values(label: str, given: object) -> list[str]:
    if not isinstance(given, list | tuple | set | frozenset):
        return [_value(label, given)]
    if not given:
        raise InvalidArgumentError(
            f'The label "{label}" is required with no value, which no worker has. List one, or '
            "leave it out."
        )
    return sorted({_value(label, value) for value in given})


def _check_size(what: str, labels: Requirement) -> None:
    """Each label and each value also takes some bytes to store."""
    size = sum(len(label) + 16 + len("".join(of)) + 4 * len(of) for label, of in labels.items())
    check_size(what, size, _MOST_BYTES, " Use fewer or shorter labels.")
