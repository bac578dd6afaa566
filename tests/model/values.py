"""Generates annotations with values of them, and compares values by their types too."""

import dataclasses
import enum
import typing
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, NewType, TypeVar
from uuid import UUID

import attrs
import pydantic
from hypothesis import strategies as st

T = TypeVar("T")


class Generated(NamedTuple):
    annotation: Any
    values: st.SearchStrategy
    is_clear: bool = True
    """JSON can tell every value of it, so none may be refused."""


class Level(enum.Enum):
    LOW = 1
    HIGH = "high"
    HALF = 0.5


class Rank(enum.IntEnum):
    FIRST = 1
    SECOND = 2


class Mode(enum.Flag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass
class Holder(Generic[T]):
    held: T


ZONES = st.sampled_from([None, UTC, timezone(timedelta(hours=-3, minutes=-30))])
LEAVES = [
    Generated(int, st.integers() | st.just(2**80)),
    Generated(float, st.floats(allow_nan=False, allow_infinity=False)),
    Generated(str, st.text('a1é\0"', max_size=3) | st.just("2030-01-01")),
    Generated(bool, st.booleans()),
    Generated(bytes, st.binary(max_size=4)),
    Generated(Decimal, st.decimals(-99, 99, places=2)),
    Generated(UUID, st.uuids()),
    Generated(date, st.dates()),
    Generated(datetime, st.datetimes(timezones=ZONES)),
    Generated(time, st.times()),
    Generated(timedelta, st.timedeltas()),
    Generated(Path, st.sampled_from(["a", "/a/b"]).map(Path)),
    Generated(Level, st.sampled_from(Level)),
    Generated(Rank, st.sampled_from(Rank)),
    Generated(Mode, st.integers(0, 3).map(Mode)),
    Generated(Literal["a", 1], st.sampled_from(["a", 1])),
    Generated(NewType("Count", int), st.integers()),
]


def few(values):
    return st.lists(values, max_size=3)


def sequence(form, item):
    annotation = tuple[item.annotation, ...] if form is tuple else form[item.annotation]
    return Generated(annotation, few(item.values).map(form), item.is_clear)


def mapping(form, key, item):
    values = few(st.tuples(key.values, item.values)).map(lambda pairs: form(dict(pairs)))
    return Generated(form[key.annotation, item.annotation], values, item.is_clear)


def counter(key):
    return Generated(Counter[key.annotation], few(key.values).map(Counter))


def optional(item):
    return Generated(typing.Optional[item.annotation], st.none() | item.values, item.is_clear)  # noqa: UP045


def union(one, other):
    annotation = typing.Union[one.annotation, other.annotation]  # noqa: UP007
    return Generated(annotation, one.values | other.values, is_clear=False)


def generic(item):
    return Generated(Holder[item.annotation], item.values.map(Holder), item.is_clear)


def generic_subclass(item):
    cls = dataclasses.make_dataclass("Bound", [], bases=(Holder[item.annotation],))
    return Generated(cls, item.values.map(cls), item.is_clear)


def with_subclass(item):
    base = dataclasses.make_dataclass("Base", [("a", item.annotation)])
    derived = dataclasses.make_dataclass("Derived", [], bases=(base,))
    return Generated(base, item.values.map(base) | item.values.map(derived), is_clear=False)


def record(form, fields):
    types = {name: found.annotation for name, found in fields.items()}
    cls = form(types)
    values = st.fixed_dictionaries({name: found.values for name, found in fields.items()})
    is_clear = all(found.is_clear for found in fields.values())
    return Generated(cls, values.map(lambda given: cls(**given)), is_clear)


def model(is_aliased, fields):
    declared = {
        name: (found.annotation, pydantic.Field(alias=name.upper() if is_aliased else None))
        for name, found in fields.items()
    }
    cls = pydantic.create_model("Model", **declared)
    values = st.fixed_dictionaries({name: found.values for name, found in fields.items()})
    is_clear = all(found.is_clear for found in fields.values())
    return Generated(cls, values.map(lambda given: cls.model_construct(**given)), is_clear)


RECORDS = [
    lambda types: dataclasses.make_dataclass("Data", types.items()),
    lambda types: NamedTuple("Row", list(types.items())),
    lambda types: typing.TypedDict("Keys", types),
    lambda types: attrs.define(type("Attrs", (), {"__annotations__": types})),
]


def around(inner, *, in_model):
    """A pydantic model can hold only what pydantic itself takes."""
    leaves = st.sampled_from(LEAVES)
    fields = st.dictionaries(st.sampled_from("abc"), inner, min_size=1, max_size=2)
    return st.one_of(
        st.builds(sequence, st.sampled_from([list, tuple, deque]), inner),
        st.builds(sequence, st.sampled_from([set, frozenset]), leaves),
        st.builds(mapping, st.sampled_from([dict, OrderedDict]), leaves, inner),
        st.builds(counter, leaves),
        st.builds(optional, inner),
        st.builds(union, inner, inner),
        st.builds(generic, inner),
        st.builds(generic_subclass, inner),
        st.builds(with_subclass, inner),
        st.builds(record, st.sampled_from(RECORDS[:2] if in_model else RECORDS), fields),
        *([st.builds(model, st.booleans(), fields)] if in_model else []),
    )


def generated():
    level = st.sampled_from(LEAVES)
    for in_model in (True, True, False):
        level = st.tuples(level, around(level, in_model=in_model), st.integers(0, 2)).map(
            lambda drawn: drawn[min(drawn[2], 1)]
        )
    return level


def typed_form(value):
    """Return what is equal for two values only if they are equal and of the same types."""
    if isinstance(value, pydantic.BaseModel):
        parts = list(value)
    elif dataclasses.is_dataclass(value):
        parts = list(vars(value).items())
    elif attrs.has(type(value)):
        parts = list(attrs.asdict(value, recurse=False).items())
    elif isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, set | frozenset):
        return type(value), frozenset(map(typed_form, value))
    elif isinstance(value, list | tuple | deque):
        return type(value), [typed_form(part) for part in value]
    else:
        return type(value), value, value.utcoffset() if isinstance(value, datetime) else None
    found = [(typed_form(key), typed_form(part)) for key, part in parts]
    return type(value), found if isinstance(value, OrderedDict) else dict(found)
