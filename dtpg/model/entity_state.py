"""An entity's state during one operation. It is written back by the type that it was read by."""

from dataclasses import dataclass
from typing import Any

from dtpg.model import checks, encoding, limits, payloads, records
from dtpg.model.errors import PayloadError
from dtpg.model.unknown_fields import UnknownFields

_WHAT = "entity's state"


@dataclass(slots=True)
class _Reading:
    annotation: Any
    unknown: UnknownFields | None


class EntityState:
    def __init__(self, payload: str | None) -> None:
        self.payload = payload
        self._readings: list[_Reading] = []

    def get(self, annotation: Any, default: Any) -> Any:
        value, unknown = default, None
        decode = payloads.decoder(annotation)
        if self.payload is not None:
            value = decode(self.payload, _WHAT)
            if decode is not payloads.decode and "{" in self.payload:
                unknown = _unknown_fields(value, self.payload)
        self._readings.append(_Reading(Any if decode is payloads.decode else annotation, unknown))
        return value

    def set(self, value: object) -> None:
        if value is None:
            for earlier in self._readings:
                earlier.unknown = None
        reading = None if value is None else self._reading_of(value)
        if reading is None:
            self.payload = payloads.encode(value, _WHAT)
            return
        payload = payloads.encode_state(value, _WHAT, reading.annotation)
        if reading.unknown:
            payload = _completed(value, payload, reading.unknown, reading.annotation)
            limits.check_size(_WHAT, limits.byte_size(payload), limits.PAYLOAD_BYTES)
        self.payload = payload

    def _reading_of(self, value: object) -> _Reading | None:
        """Return the last reading that such a value can have come from."""
        untyped: _Reading | None = None
        for reading in reversed(self._readings):
            if reading.annotation is Any:
                untyped = reading
            elif checks.receiver(reading.annotation, value) is not None:
                return reading
        if untyped is None and isinstance(value, dict) and self._readings:
            return self._readings[-1]  # as `asdict` or `model_dump` makes of what was read
        return None if records.is_record(value) else untyped


def _unknown_fields(value: object, stored: str) -> UnknownFields | None:
    try:
        return UnknownFields(value, stored)
    except encoding.FAILURES:  # it cannot be written back, and set_state says why
        return None


def _completed(value: object, payload: str, unknown: UnknownFields, annotation: Any) -> str:
    """A key that a validator renames is not unknown: if kept, it would undo every later change."""
    decode = payloads.decoder(annotation)

    def with_fields(names: set[str]) -> str | None:
        whole = unknown.added_to(value, payload, names)
        return whole if _read_alike(decode, payload, whole) else None

    return (
        with_fields(unknown.names)
        or with_fields({name for name in unknown.names if with_fields({name})})
        or payload
    )


def _read_alike(decode: payloads.Decoder, payload: str, whole: str) -> bool:
    try:
        values = [decode(text, _WHAT) for text in (payload, whole)]
    except PayloadError:
        return False
    one, other = (encoding.write(encoding.rewritten(value)) for value in values)
    return one == other
