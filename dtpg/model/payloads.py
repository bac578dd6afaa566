"""Turns users' values into JSON text and back. None is no payload."""

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import msgspec
import pydantic_core

from dtpg.model import limits, schemas
from dtpg.model.errors import LimitExceededError, PayloadError
from dtpg.model.survey import UnfitError, survey

_ADVICE = " Pass a reference to it instead."

Decoder = Callable[[str | None, str], Any]
"""Takes a payload, and the words that name it in an error."""


class _NoInput:
    def __repr__(self) -> str:
        return "NO_INPUT"


NO_INPUT: Any = _NoInput()
"""The default of every `input` argument. The receiver then gets its parameter's default."""

UNCHECKED: Any = object()
"""In place of an annotation: the value was accepted before, so it is not checked again."""


def _is_model(value: object) -> bool:
    return hasattr(type(value), "__pydantic_core_schema__")


def _encode_other(value: object) -> object:
    if _is_model(value):
        model: Any = type(value)
        return msgspec.Raw(schemas.serializer(model).to_json(value, round_trip=True))
    if hasattr(value, "get_secret_value") or isinstance(value, Iterator):
        raise TypeError(f"a {type(value).__name__} cannot be stored")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, deque):
        return list(value)
    return pydantic_core.to_jsonable_python(value)  # paths, URLs, addresses and their like


_encode = msgspec.json.Encoder(enc_hook=_encode_other).encode
_decode = msgspec.json.Decoder().decode


def encode_input(value: object, what: str, annotation: Any = Any) -> str | None:
    """Like `encode`, but None is stored as "null", since no payload means that none was given."""
    return None if value is NO_INPUT else encode(value, what, annotation) or "null"


def encode(value: object, what: str, annotation: Any = Any) -> str | None:
    """Return the value as JSON, or raise an error that names the field."""
    if value is None or value is NO_INPUT:
        return None
    try:
        least_size = survey(value)
    except (UnfitError, RecursionError):
        _inspect(value, what, "", 0, try_leaves=False)
        least_size = 0
    if least_size > 2 * limits.PAYLOAD_BYTES:  # encoding it could use up the memory
        raise LimitExceededError(
            f"The {what} is over {least_size} bytes long, and the limit is "
            f"{limits.PAYLOAD_BYTES}.{_ADVICE}"
        )
    try:
        data = _encode(value)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        _inspect(value, what, "", 0, try_leaves=True)
        raise PayloadError(f"The {what} cannot be encoded as JSON: {error}") from None
    if len(data) > limits.PAYLOAD_BYTES:
        limits.check_size(what, len(data), limits.PAYLOAD_BYTES, _ADVICE)
    text = data.decode()
    if "**********" in text:  # as pydantic writes a secret
        _inspect(value, what, "", 0, try_leaves=False)
    return text


def _inspect(value: object, what: str, path: str, depth: int, *, try_leaves: bool) -> None:
    """Raise for the first part of the value that JSON would lose or refuse."""
    parts = _parts(value)
    if parts is None:
        if problem := _problem_with(value, try_leaves):
            raise _refusal(what, path, problem) from None
        return
    if depth >= limits.PAYLOAD_DEPTH:
        raise LimitExceededError(
            f"The {what} is nested more than {limits.PAYLOAD_DEPTH} levels deep, which is the "
            "limit, or contains itself."
        ) from None
    for name, part in parts:
        if try_leaves and not _encode_quietly({name: None}):
            raise _refusal(what, path, f"has the key {name!r:.60}, which cannot be text") from None
        if try_leaves or not (part is None or type(part) in (str, int, bool)):
            step = f"[{name}]" if isinstance(name, int) else f".{name}"
            _inspect(part, what, path + step, depth + 1, try_leaves=try_leaves)


def _refusal(what: str, path: str, problem: str) -> PayloadError:
    place = f"`{path.removeprefix('.')}`" if path else "it"
    return PayloadError(f"The {what} cannot be encoded as JSON: {place} {problem}.")


def _parts(value: Any) -> Iterable[tuple[object, object]] | None:
    if isinstance(value, list | tuple | set | frozenset | deque):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value).items()
    if isinstance(value, type):
        return None
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    if hasattr(value, "__attrs_attrs__"):
        return [(field.name, getattr(value, field.name)) for field in value.__attrs_attrs__]
    if _is_model(value):
        # A secret that the model's own serializer reveals is not lost.
        masked = b"**********" in _encode_quietly(value)
        return [item for item in value if masked or not hasattr(item[1], "get_secret_value")]
    return None


def _encode_quietly(value: object) -> bytes:
    try:
        return _encode(value)
    except (TypeError, ValueError, OverflowError, RecursionError):
        return b""


def _problem_with(value: object, try_encoding: bool) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return f"is {value}, which JSON does not have"
    if hasattr(value, "get_secret_value"):
        return "is a secret, which would be stored as asterisks. Pass a reference to it instead"
    if try_encoding and not _encode_quietly(value):
        if isinstance(value, str):
            return "is not valid Unicode"
        return f"is of type {type(value).__qualname__}. Use a dataclass, a model or plain data"
    return None


def decode(payload: str | None, what: str) -> Any:
    """Return plain data."""
    try:
        return None if payload is None else _decode(payload)
    except (msgspec.DecodeError, RecursionError) as error:
        raise PayloadError(f"The {what} cannot be decoded: {error}") from None


def decoder(annotation: Any) -> Decoder:
    """Return what decodes a payload by this annotation. None and Any take anything."""
    if annotation is None or annotation is Any or annotation is object:
        return decode
    try:
        hash(annotation)
    except TypeError:
        return _typed_decoder(annotation)
    # By its text too: `int | float` equals `float | int`, and decodes differently.
    return _cached_decoder(annotation, "" if type(annotation) is type else repr(annotation))


@lru_cache(maxsize=4096)
def _cached_decoder(annotation: Any, _text: str) -> Decoder:
    return _typed_decoder(annotation)


def _typed_decoder(annotation: Any) -> Decoder:
    validate = schemas.validator(annotation).validate_json

    def decode_typed(payload: str | None, what: str) -> Any:
        try:
            return validate("null" if payload is None else payload, by_name=True)
        except pydantic_core.ValidationError as error:
            problems = "; ".join(
                f"`{'.'.join(map(str, found['loc']))}`: {found['msg']}"
                if found["loc"]
                else found["msg"]
                for found in error.errors(include_url=False, include_input=False)[:5]
            )
        except Exception as error:  # from the type's own code
            problems = f"{type(error).__name__}: {error}"
        raise PayloadError(f"The {what} does not fit {schemas.type_name(annotation)}: {problems}")

    return decode_typed
