"""Copies pydantic's core schemas, so that they can be built with dtpg's settings."""

from collections.abc import Callable
from functools import partial
from typing import Any

from dtpg.model.records import is_pydantic_record

Schema = dict[str, Any]

CLASSES = ("model", "dataclass", "typed-dict")
"""The kinds of schema that have a config of their own."""
_NOT_SCHEMAS = frozenset({"default", "expected", "members", "metadata", "config"})
_NAMED = frozenset({"fields", "choices"})
"""These may map names or tags to schemas, and a field may well be called `type` or `default`."""


def with_parts(schema: Schema, convert: Callable[[Schema], Schema]) -> Schema:
    """Return a copy of one schema in which each schema that it holds is converted."""

    def converted(part: Any) -> Any:
        if type(part) is list or type(part) is tuple:
            return type(part)(map(converted, part))
        return convert(part) if type(part) is dict else part

    copy = {}
    for key, part in schema.items():
        if key in _NAMED and type(part) is dict:
            copy[key] = {name: converted(one) for name, one in part.items()}
        else:
            copy[key] = part if key in _NOT_SCHEMAS else converted(part)
    return copy


def stand_in(real: Any) -> type:
    """Return a class that makes and recognizes instances of a pydantic class.

    Given the class itself, pydantic-core ignores the schema and uses what the class has built.
    """
    # With no Python code in between where it can be: object.__new__ ignores the extra argument.
    make: Any = partial(object.__new__, real)
    if real.__new__ is not object.__new__:
        make = lambda _: real.__new__(real)  # noqa: E731

    class StandIn(type):
        """The metaclass that passes checks and calls on to the real class."""

        def __instancecheck__(cls, instance: object) -> bool:
            return type(instance) is real

        def __call__(cls, *arguments: Any, **fields: Any) -> Any:
            return real(*arguments, **fields)

    return StandIn(real.__name__, (), {"__new__": staticmethod(make)})


def is_base_model(schema: Schema) -> bool:
    """Whether the annotation is `BaseModel` itself, which says nothing of the fields."""
    return schema.get("type") == "model" and schema["cls"].__base__ is object


def is_pydantic_class(schema: Schema) -> bool:
    kind = schema.get("type")
    return kind == "model" or (kind == "dataclass" and is_pydantic_record(schema["cls"]))
