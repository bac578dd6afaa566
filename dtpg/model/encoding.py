"""Writes a value as JSON by its own types, with no checks."""

import enum
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from functools import lru_cache, partial
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
import pydantic_core
from pydantic import RootModel, TypeAdapter
from pydantic_core import CoreConfig, SchemaSerializer, core_schema

from dtpg.model import records
from dtpg.model.core_schemas import (
    CLASSES,
    Schema,
    is_base_model,
    is_pydantic_class,
    stand_in,
    with_parts,
)

CONFIG = CoreConfig(val_json_bytes="base64", ser_json_bytes="base64", ser_json_inf_nan="constants")
FAILURES = (TypeError, ValueError, OverflowError, RuntimeError)
"""What `write` raises for a value that JSON cannot hold."""
_AS_TEXT = (PurePath, Fraction, ZoneInfo, IPv4Address, IPv6Address, IPv4Network, IPv6Network)


class Unset(enum.IntEnum):
    """Which of a model's unset fields are left out, so that they arrive unset."""

    KEPT = 0
    NONE_LEFT_OUT = 1
    """Other defaults are written, since the reader's model may have different ones."""


def write(value: object, unset: Unset = Unset.NONE_LEFT_OUT) -> bytes:
    return _ENCODERS[unset](value)


def is_secret(value: object) -> bool:
    """By its class, since an object with __getattr__ may claim to have any attribute."""
    return hasattr(value.__class__, "get_secret_value")


def _encode_other(unset: Unset, value: Any) -> object:
    if (to_json := _model_writer(value.__class__, unset)) is not None:
        return msgspec.Raw(to_json(value))
    if is_secret(value) or isinstance(value, Iterator):
        raise TypeError(f"a {type(value).__name__} cannot be stored")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, _AS_TEXT):
        return str(value)
    return pydantic_core.to_jsonable_python(value, fallback=_by_own_schema)  # URLs and their like


def _by_own_schema(value: Any) -> object:
    if isinstance(value, type) or not hasattr(value.__class__, "__get_pydantic_core_schema__"):
        raise TypeError(f"a {type(value).__name__} cannot be stored")
    return _adapter(value.__class__).dump_python(value, mode="json")


@lru_cache(maxsize=4096)
def _adapter(kind: Any) -> Any:
    return TypeAdapter(kind)


_ENCODERS = [msgspec.json.Encoder(enc_hook=partial(_encode_other, unset)).encode for unset in Unset]


def rewritten(value: Any) -> Any:
    """Return a copy that msgspec writes rightly.

    It would reorder an OrderedDict, drop attrs' private fields, and refuse True or None as a key.
    """
    if isinstance(value, records.COLLECTIONS):
        return [rewritten(part) for part in value]
    if isinstance(value, Mapping):
        return {_key(key): rewritten(part) for key, part in value.items()}
    if isinstance(value, msgspec.Struct | enum.Enum) or records.is_model(type(value)):
        return value
    if records.is_record(value):
        found = records.fields(value).items()
        return {name: rewritten(part) for name, part in found if part is not msgspec.UNSET}
    return value


def _key(key: object) -> object:
    return write(key).decode() if key is None or type(key) is bool else key


def key_text(key: object) -> bytes | None:
    """Return an object with this key alone, or None if it cannot be one."""
    try:
        return write({_key(key): None})
    except FAILURES:
        return None


def clashing_keys(mapping: Mapping[Any, Any]) -> tuple[object, object] | None:
    """Return two keys that are written as the same text."""
    keys: dict[bytes, object] = {}
    for key in mapping:
        if (text := key_text(key)) is not None and keys.setdefault(text, key) is not key:
            return keys[text], key
    return None


@lru_cache(maxsize=4096)
def _model_writer(model: Any, unset: Unset) -> Callable[[Any], bytes] | None:
    if not hasattr(model, "__pydantic_core_schema__"):
        return None
    original = model.__pydantic_core_schema__
    is_outermost = original.get("type") == "model" and "serialization" not in original
    # `exclude` is several times quicker than the serializer function that inner models need.
    find_unset = _unset_finder(model, unset) if is_outermost else None

    def configured(schema: Schema, by_alias: bool = False) -> Schema:
        if is_base_model(schema):  # pydantic would write an empty object
            return dict(core_schema.any_schema(ref=schema.get("ref")))
        kind = schema.get("type")
        if kind in CLASSES:
            by_alias = schema.get("config", {}).get("serialize_by_alias", False)
        copy = with_parts(schema, partial(configured, by_alias=by_alias))
        if not by_alias:
            copy.pop("serialization_alias", None)
        if kind in CLASSES:
            copy["config"] = {**schema.get("config", {}), **CONFIG}
        if is_pydantic_class(schema):
            copy["cls"] = stand_in(schema["cls"])
        if kind == "model" and "serialization" not in schema and schema is not original:
            _leave_out_unset(copy, schema["cls"], unset)
        return copy

    serializer: Any = SchemaSerializer(configured(original), CONFIG)
    to_json = serializer.to_json
    if find_unset is None:
        return partial(to_json, round_trip=True, warnings=False)
    return lambda value: to_json(
        value, round_trip=True, warnings=False, exclude=find_unset(value) or None
    )


def _leave_out_unset(schema: Schema, model: Any, unset: Unset) -> None:
    if (find_unset := _unset_finder(model, unset)) is None:
        return
    keys = written_keys(model)

    def serialize(value: Any, serialize_all: Callable[[Any], Any]) -> Any:
        data = serialize_all(value)
        if isinstance(value, model):
            for name in find_unset(value):
                data.pop(keys[name], None)
        return data

    schema["serialization"] = core_schema.wrap_serializer_function_ser_schema(serialize)


def _unset_finder(model: Any, unset: Unset) -> Callable[[Any], set[str]] | None:
    """Return what names the fields to leave out of an instance, if the model has any."""
    names = {name for name, field in model.model_fields.items() if field.default is None}
    if unset is Unset.KEPT or not names or issubclass(model, RootModel):
        return None

    def find_unset(value: Any) -> set[str]:
        found: set[str] = names - value.model_fields_set
        held = value.__dict__
        for name in found:
            if held.get(name) is not None:  # the model's own code has filled it in
                return {name for name in found if held.get(name) is None}
        return found

    return find_unset


@lru_cache(maxsize=4096)
def written_keys(kind: Any) -> dict[str, str]:
    """Return the key under which each field of a record is written."""
    if issubclass(kind, msgspec.Struct):
        return {field.name: field.encode_name for field in msgspec.structs.fields(kind)}
    if records.is_model(kind) and kind.model_config.get("serialize_by_alias"):
        return {name: one.serialization_alias or name for name, one in kind.model_fields.items()}
    return {name: name for name in records.field_names(kind) or ()}
