"""Reads JSON text by an annotation."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import msgspec
import pydantic_core

from dtpg.model import spools, unions
from dtpg.model.annotations import outer_classes, type_name
from dtpg.model.differences import TELL_APART
from dtpg.model.envelopes import MARK
from dtpg.model.errors import PayloadError
from dtpg.model.schemas import Reader

Decoder = Callable[[str | None, str], Any]
"""Takes a payload, and the words that name it in an error."""

_decode = msgspec.json.Decoder().decode
_MOST_REMEMBERED = 4096


class _AmbiguousError(PayloadError):
    """The JSON fits two members of a union equally well."""

    usual: Any


def decode(payload: str | None, what: str) -> Any:
    """Return plain data."""
    if payload is None:
        return None
    try:
        if payload.startswith(MARK):
            large = spools.behind(payload, what)
            return spools.read_string(large) or _decode(large.read())
        return _decode(payload)
    except (msgspec.DecodeError, RecursionError) as error:
        raise PayloadError(f"The {what} cannot be decoded: {error}") from None


def decode_accepted(decode_with: Decoder, payload: str | None, what: str) -> Any:
    """Decode a payload that was accepted before. If it fits two members, the first one has it."""
    try:
        return decode_with(payload, what)
    except _AmbiguousError as error:
        return error.usual


def takes_anything(annotation: Any) -> bool:
    return annotation is None or annotation is Any or annotation is object


def decoder(annotation: Any) -> Decoder:
    """Return what decodes a payload by this annotation. None and Any take anything."""
    return decode if takes_anything(annotation) else typed(annotation).decode


class Typed:
    """The decoder of one annotation."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        self.reader = Reader(annotation)
        self.outer_classes = outer_classes(annotation)

    def decode(self, payload: str | None, what: str) -> Any:
        if not self.reader.has_alike_members:
            return self._validate(payload, what)
        value, choices = self.decode_noting_choices(payload, what)
        if choices.tie is None:
            return value
        one, other = (type(found).__qualname__ for found in choices.tie)
        members = f"two kinds of {one}" if one == other else f"both {one} and {other}"
        error = _AmbiguousError(
            f"The {what} cannot be decoded as {type_name(self.annotation)}, because the same JSON "
            f"stands for {members}. {TELL_APART}."
        )
        error.usual = value
        raise error

    def decode_noting_choices(self, payload: str | None, what: str) -> tuple[Any, unions.Choices]:
        with unions.noting_choices() as choices:
            return self._validate(payload, what), choices

    def _validate(self, payload: str | None, what: str) -> Any:
        text: str | bytearray = "null" if payload is None else payload
        if payload is not None and payload.startswith(MARK):
            large = spools.behind(payload, what)
            if self.annotation is str and (string := spools.read_string(large)):
                return string
            text = large.read()
        try:
            return self.reader.validate(text)
        except pydantic_core.ValidationError as error:
            problems = "; ".join(
                f"`{'.'.join(map(str, found['loc']))}`: {found['msg']}"
                if found["loc"]
                else found["msg"]
                for found in error.errors(include_url=False, include_input=False)[:5]
            )
        except Exception as error:  # from the type's own code
            problems = f"{type(error).__name__}: {error}"
        raise PayloadError(f"The {what} does not fit {type_name(self.annotation)}: {problems}")


_by_id: dict[int, tuple[Any, Typed]] = {}


def typed(annotation: Any) -> Typed:
    if (known := _by_id.get(id(annotation))) is not None:
        return known[1]
    try:
        hash(annotation)
    except TypeError:
        found = Typed(annotation)
    else:
        # By its text too: `int | float` equals `float | int`, and decodes differently.
        found = _by_value(annotation, repr(annotation))
    if len(_by_id) >= _MOST_REMEMBERED:
        _by_id.clear()
    _by_id[id(annotation)] = annotation, found  # kept alive, so that its id stays its own
    return found


@lru_cache(maxsize=_MOST_REMEMBERED)
def _by_value(annotation: Any, _text: str) -> Typed:
    return Typed(annotation)
