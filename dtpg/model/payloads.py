"""Turns users' values into JSON text and back. A value arrives as it was sent, or is refused."""

import math
from collections.abc import Iterable, Iterator, MappingView
from typing import Any

from dtpg.model import checks, encoding, envelopes, limits, records, spools
from dtpg.model.decoding import Decoder, decode, decode_accepted, decoder
from dtpg.model.encoding import Unset
from dtpg.model.errors import LimitExceededError, PayloadError
from dtpg.model.scanning import Scan, UnfitError

__all__ = [
    "NO_INPUT",
    "UNCHECKED",
    "Decoder",
    "decode",
    "decode_accepted",
    "decoder",
    "encode",
    "encode_input",
    "encode_state",
]

_ADVICE = " Pass a reference to it instead."
_STORE_ADVICE = " Pass a reference to it instead, or set DTPG_PAYLOAD_STORE."
_MASK = b"**********"
"""As pydantic writes a secret."""
_NOTHING = Scan(None)
_NONE_LEFT_OUT = Unset.NONE_LEFT_OUT


class _NoInput:
    """The type of `NO_INPUT`, which gives it a name in signatures."""

    def __repr__(self) -> str:
        return "NO_INPUT"


NO_INPUT: Any = _NoInput()
"""The default of every `input` argument. The receiver then gets its parameter's default."""

UNCHECKED: Any = object()
"""In place of an annotation: the value was accepted before, so it is not checked again."""


def encode(value: object, what: str, annotation: Any = Any) -> str | None:
    """Return the value as JSON, or raise an error that names the field. None is no payload.

    `annotation` is the one that the receiver decodes by, where that is known.
    """
    if value is None or value is NO_INPUT:
        return None
    return _encode(value, what, annotation)


def encode_input(value: object, what: str, annotation: Any = Any) -> str | None:
    """Like `encode`, but None is stored as "null", since no payload means that none was given."""
    if value is None or value is NO_INPUT:
        return "null" if value is None else None
    return _encode(value, what, annotation)


def encode_state(value: object, what: str, annotation: Any) -> str:
    """Encode a value that the same code reads back by this annotation, or as plain data."""
    return _encode(value, what, annotation, is_state=True)


def _encode(value: object, what: str, annotation: Any, *, is_state: bool = False) -> str:
    kind = type(value)
    if (kind is str or kind is int or kind is bool) and (annotation is Any or annotation is kind):
        return _written(value, what, _NOTHING, _NONE_LEFT_OUT)
    found = _scanned(value, what)
    is_plain = not (found.kinds or found.has_other_keys)
    if annotation is UNCHECKED or (is_plain and (annotation is Any or annotation is kind)):
        return _written(value, what, found, _NONE_LEFT_OUT)
    if found.loss is not None:
        raise checks.refusal(what, records.path_to(found.loss[0], value) or "", found.loss[1])

    typed, unset = checks.receiver(annotation, value), _NONE_LEFT_OUT
    while True:
        payload = _written(value, what, found, unset)
        try:
            if typed is not None:
                checks.check_arrival(value, payload, what, typed, found, is_state=is_state)
            elif is_state and annotation is Any:
                checks.check_plain_state(value, payload, what, found)
            else:
                checks.check_records(value, what, found, unset)
        except PayloadError:
            if unset is Unset.KEPT or not any(map(records.is_model, found.kinds)):
                raise
            unset = Unset.KEPT  # an unset field may be all that tells two models apart
        else:
            return payload


def _scanned(value: object, what: str) -> Scan:
    try:
        found = Scan(value)
    except (UnfitError, RecursionError):
        _inspect(value, what, "", 0, try_leaves=False)
        return _NOTHING
    # Encoding it could use up the memory.
    if found.size > 2 * limits.PAYLOAD_BYTES and found.size > 2 * spools.limit():
        raise LimitExceededError(
            f"The {what} is over {found.size} bytes long, and the limit is "
            f"{spools.limit()}.{_advice()}"
        )
    return found


def _advice() -> str:
    return _ADVICE if spools.are_allowed.get() else _STORE_ADVICE


def _written(value: object, what: str, found: Scan, unset: Unset) -> str:
    try:
        if type(value) is str and limits.PAYLOAD_BYTES < len(value) <= spools.limit():
            data: bytes | spools.Spooled = spools.spool_string(value)
        else:
            data = encoding.write(
                encoding.rewritten(value) if found.needs_rewriting else value, unset
            )
    except encoding.FAILURES as error:
        _inspect(value, what, "", 0, try_leaves=True)
        raise PayloadError(f"The {what} cannot be encoded as JSON: {error}") from None
    if len(data) > limits.PAYLOAD_BYTES:
        limits.check_size(what, len(data), spools.limit(), _advice())
    if isinstance(data, str):
        return data
    if found.kinds and _MASK in data:
        _inspect(value, what, "", 0, try_leaves=False)
    if len(data) > limits.PAYLOAD_BYTES:
        return spools.spool(data)
    # Only raw JSON, which is among the kinds, can look like an envelope.
    return envelopes.as_plain(data.decode()) if found.kinds else data.decode()


def _inspect(value: object, what: str, path: str, depth: int, *, try_leaves: bool) -> None:
    """Raise for the first part of the value that JSON would lose or refuse."""
    parts = _parts(value)
    if parts is None:
        if problem := _problem_with(value, try_leaves):
            raise checks.refusal(what, path, problem) from None
        return
    if depth >= limits.PAYLOAD_DEPTH:
        raise LimitExceededError(
            f"The {what} is nested more than {limits.PAYLOAD_DEPTH} levels deep, which is the "
            "limit, or contains itself."
        ) from None
    for name, part in parts:
        if try_leaves and encoding.key_text(name) is None:
            problem = f"has the key {name!r:.60}, which cannot be text. Use a list of pairs"
            raise checks.refusal(what, path, problem) from None
        if try_leaves or not (part is None or type(part) in (str, int, bool)):
            _inspect(part, what, records.step(path, name), depth + 1, try_leaves=try_leaves)


def _parts(value: Any) -> Iterable[tuple[object, object]] | None:
    parts = records.parts(value)
    if parts is None or not records.is_model(type(value)):
        return parts
    # A secret that the model's own serializer reveals is not lost.
    masked = _MASK in _encode_quietly(value)
    return [item for item in parts if masked or not encoding.is_secret(item[1])]


def _encode_quietly(value: object) -> bytes:
    try:
        return encoding.write(value)
    except encoding.FAILURES:
        return b""


def _problem_with(value: object, try_encoding: bool) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return f"is {value}, which JSON does not have"
    if encoding.is_secret(value):
        return "is a secret, which would be stored as asterisks. Pass a reference to it instead"
    if try_encoding and not _encode_quietly(value):
        if isinstance(value, str):
            return "is not valid Unicode"
        return f"is of type {type(value).__qualname__}. {_replacement_for(value)}"
    return None


def _replacement_for(value: object) -> str:
    if isinstance(value, range | MappingView | Iterator):
        return "Use list(...)"
    if type(value).__module__ == "numpy":
        return "Use int(...), float(...) or bool(...), or .tolist() for an array"
    return "Use a dataclass, a model or plain data"
