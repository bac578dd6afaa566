"""Reads the parts of values. A record is a dataclass, a model, an attrs class or a Struct."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from pydantic import BaseModel, RootModel
from pydantic.dataclasses import is_pydantic_dataclass

COLLECTIONS = (list, tuple, set, frozenset, deque)
PLAIN = frozenset({str, int, float, bool, type(None), list, dict})
"""The types that JSON is decoded to when no annotation says otherwise."""


def is_model(kind: object) -> bool:
    return BaseModel in getattr(kind, "__mro__", ())


def is_pydantic_record(kind: Any) -> bool:
    """Whether it is a model, a pydantic dataclass or a subclass of one."""
    return is_model(kind) or any(map(is_pydantic_dataclass, getattr(kind, "__mro__", ())))


def unwrapped(value: Any) -> Any:
    """Return what a root model stands for, and any other value as it is."""
    return value.root if RootModel in type(value).__mro__ else value


def extra_fields(record: Any) -> dict[str, Any]:
    return (record.model_extra if is_model(record.__class__) else None) or {}


@lru_cache(maxsize=4096)
def field_names(kind: Any) -> tuple[str, ...] | None:
    """Return a record's fields, or None for any other class."""
    if is_model(kind):
        return tuple(kind.model_fields)
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    return getattr(kind, "__struct_fields__", None)


def origin(kind: type) -> type:
    """Return the class, without a generic model's arguments."""
    generic = getattr(kind, "__pydantic_generic_metadata__", None)
    return (generic and generic["origin"]) or kind


@lru_cache(maxsize=4096)
def has_own_equality(kind: Any) -> bool:
    """Whether two such records may be equal though a field or their class differs."""
    if field_names(kind) is None:
        return False
    if dataclasses.is_dataclass(kind) and not all(one.compare for one in dataclasses.fields(kind)):
        return True
    if not all(one.eq and not one.eq_key for one in getattr(kind, "__attrs_attrs__", ())):
        return True
    compare: Any = kind.__eq__
    is_handwritten = hasattr(compare, "__code__") and compare.__code__.co_filename[0] != "<"
    return is_handwritten and compare.__module__ != "pydantic.main"


def is_record(value: Any) -> bool:
    return field_names(value.__class__) is not None


def fields(record: Any) -> dict[str, Any]:
    """Return the fields that have a value, with a model's extra ones."""
    names = field_names(record.__class__) or ()
    found = {name: getattr(record, name) for name in names if hasattr(record, name)}
    return found | extra_fields(record)


def parts(value: Any) -> Iterable[tuple[object, Any]] | None:
    """Return each part under its index, key or field name, or None for a value without parts."""
    if isinstance(value, COLLECTIONS):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    return fields(value).items() if is_record(value) else None


def path_to(wanted: object, value: object, path: str = "") -> str | None:
    if value is wanted:
        return path
    for name, part in parts(value) or ():
        if (found := path_to(wanted, part, step(path, name))) is not None:
            return found
    return None


def step(path: str, name: object) -> str:
    return f"{path}[{name}]" if type(name) is int else f"{path}.{name}"


def place(path: str) -> str:
    """Return how an error names that part of a value."""
    return f"`{path.removeprefix('.')}`" if path else "it"
