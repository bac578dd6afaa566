"""Decodes a union whose members can look alike in JSON, and notes when they do."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import combinations
from typing import Any, NamedTuple

import msgspec
from pydantic_core import ValidationError

from dtpg.model import encoding, records
from dtpg.model.core_schemas import Schema

Validate = Callable[[bytes], Any]

_TEXT = {"str", "bytes", "uuid", "date", "time", "datetime", "timedelta", "url"}
_ARRAYS = {"list", "tuple", "set", "frozenset", "deque", "generator"}
_OBJECTS = {"dict", "ordered-dict", "counter", "model-fields", "dataclass-args", "typed-dict"}
_JSON_KINDS = {
    **dict.fromkeys(_TEXT, "str"),
    **dict.fromkeys(_ARRAYS, "list"),
    **dict.fromkeys(_OBJECTS, "dict"),
    **{kind: kind for kind in ("int", "float", "bool", "none")},
}


class _Decision(NamedTuple):
    """Which member of a union one piece of JSON was given to."""

    validate: Validate
    values: list[Any]
    """What each member that fits made of the JSON."""
    tie: tuple[Any, Any] | None


class Choices:
    """What one decoding passed over."""

    def __init__(self, decisions: dict[tuple[object, bytes], _Decision | ValidationError]) -> None:
        self.decisions = decisions
        """By union and JSON, for the whole decoding."""
        self.others: dict[int, list[Any]] = {}
        """By the id of a decoded part: that part, and what other members made of the same JSON."""
        self.tie: tuple[Any, Any] | None = None
        """Two values that are written as the same JSON, and of which neither is plain data."""


class _Fit(NamedTuple):
    """A member of a union that accepts the JSON, and what it makes of it."""

    value: Any
    inner: Choices
    validate: Validate


_choices: ContextVar[Choices] = ContextVar("choices")


@contextmanager
def noting_choices() -> Iterator[Choices]:
    token = _choices.set(choices := Choices({}))
    try:
        yield choices
    finally:
        _choices.reset(token)


def are_told_apart(members: Sequence[Schema], definitions: dict[str, Schema]) -> bool:
    """Whether no value of one member fits another, so that pydantic's own choice is right."""
    cores = [_core(member, definitions) for member in members]
    return all(_differ(one, other) for one, other in combinations(cores, 2))


def _core(schema: Schema, definitions: dict[str, Schema]) -> Schema:
    """Return the schema that reads the JSON."""
    if schema["type"] == "definition-ref":
        return _core(definitions.get(schema["schema_ref"], {"type": "any"}), definitions)
    if schema["type"] in ("model", "dataclass", "function-after", "default"):
        return _core(schema["schema"], definitions)
    return schema


def _differ(one: Schema, other: Schema) -> bool:
    kinds = _JSON_KINDS.get(one["type"]), _JSON_KINDS.get(other["type"])
    if None in kinds:
        return False
    if kinds[0] != kinds[1]:
        return True
    ours, theirs = _fields(one), _fields(other)
    if _required(ours) - theirs.keys() and _required(theirs) - ours.keys():
        return True
    return any(
        (tags := _tags(ours[name])) and (others := _tags(theirs[name])) and not tags & others
        for name in ours.keys() & theirs.keys()
    )


def _fields(schema: Schema) -> dict[str, Schema]:
    fields = schema.get("fields", {})
    return fields if isinstance(fields, dict) else {field["name"]: field for field in fields}


def _required(fields: dict[str, Schema]) -> set[str]:
    return {
        name
        for name, field in fields.items()
        if field.get("required", True)
        and field["schema"]["type"] != "default"
        and "validation_alias" not in field
    }


def _tags(field: Schema) -> set[bytes]:
    schema = field["schema"]
    schema = schema["schema"] if schema["type"] == "default" else schema
    is_tag = schema["type"] == "literal" and field.get("required", True)
    return set(map(encoding.write, schema["expected"])) if is_tag else set()


def chooser(members: Sequence[Validate], union: Validate, *, in_order: bool) -> Callable[..., Any]:
    """Return what picks the member whose value would have been written as the given data."""

    def decide(text: bytes, data: Any) -> tuple[_Fit, _Decision]:
        fits = list(_fits(members, text))
        if not fits:
            fits = [_fit(union, text)]  # for its error
        best = fits[:1] if in_order or len(fits) == 1 else _best(fits, data)
        chosen, tie = best[0], None
        if len(best) > 1:
            usual = _fit(union, text).value
            chosen = next((fit for fit in best if _is_same(fit.value, usual)), chosen)
            rivals = [fit.value for fit in best if not _is_same(fit.value, chosen.value)]
            if not _is_same(chosen.value, data):
                tie = next(((chosen.value, one) for one in rivals if not _is_same(one, data)), None)
        return chosen, _Decision(chosen.validate, [fit.value for fit in fits], tie)

    return _deciding_once(decide)


def noting_others(union: Validate, members: Sequence[Validate]) -> Callable[..., Any]:
    """Return what leaves the choice to the union's own discriminator, and notes what else fits."""

    def decide(text: bytes, _data: Any) -> tuple[_Fit, _Decision]:
        chosen = _fit(union, text)
        return chosen, _Decision(union, [fit.value for fit in _fits(members, text)], None)

    return _deciding_once(decide)


def _deciding_once(decide: Callable[[bytes, Any], tuple[_Fit, _Decision]]) -> Callable[..., Any]:
    """Each member reads the unions inside it, so a tree's cost would double with each level."""

    def choose(data: Any) -> Any:
        text, choices = encoding.write(data), _choices.get()
        decision = choices.decisions.get((decide, text))
        if isinstance(decision, ValidationError):
            raise decision
        if decision is not None:
            chosen = _fit(decision.validate, text)  # anew, since equal parts must not be one object
        else:
            try:
                chosen, decision = decide(text, data)
            except ValidationError as error:
                choices.decisions[decide, text] = error
                raise
            choices.decisions[decide, text] = decision
        choices.tie = choices.tie or decision.tie or chosen.inner.tie
        choices.others |= chosen.inner.others
        if len(decision.values) > 1:
            choices.others[id(chosen.value)] = [chosen.value, *decision.values]
        return chosen.value

    return choose


def _fit(validate: Validate, text: bytes) -> _Fit:
    token = _choices.set(inner := Choices(_choices.get().decisions))
    try:
        return _Fit(validate(text), inner, validate)
    finally:
        _choices.reset(token)


def _fits(members: Sequence[Validate], text: bytes) -> Iterator[_Fit]:
    for validate in members:
        try:
            yield _fit(validate, text)
        except ValidationError:
            continue


def _best(fits: list[_Fit], data: Any) -> list[_Fit]:
    """Prefer what is written as this very data, and then what uses the most of its keys."""

    def rank(value: Any) -> tuple[bool, int]:
        try:
            again = msgspec.json.decode(encoding.write(encoding.rewritten(value)))
        except encoding.FAILURES:
            return False, 0
        if isinstance(value, set | frozenset):
            return len(again) == len(data), 0
        are_objects = isinstance(again, dict) and isinstance(data, dict)
        return _is_same(again, data), len(again.keys() & data.keys()) if are_objects else 0

    ranks = [rank(fit.value) for fit in fits]
    return [fit for fit, its in zip(fits, ranks, strict=True) if its == max(ranks)]


def _is_same(one: Any, other: Any) -> bool:
    """Equal, and of the same types all the way down."""
    if type(one) is not type(other):
        return False
    ours, theirs = records.parts(one), records.parts(other)
    if ours is None or theirs is None or isinstance(one, set | frozenset):
        return bool(one == other)
    left, right = dict(ours), dict(theirs)
    return left.keys() == right.keys() and all(_is_same(left[at], right[at]) for at in left)
