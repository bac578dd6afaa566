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
            value = payloads.decode_accepted(decode, self.payload, _WHAT)
            if decode is not payloads.decode and "{" in self.payload:
                unknown = _unknown_fields(value, self.payload)
        self._readings.append(_Reading(Any if decode is payloads.decode else annotation, unknown))
        return value

    def set(self, value: object) -> None:
        reading = None if value is None else self._reading_of(value)
        if reading is None:
            self.payload = payloads.encode(value, _WHAT)
            return
        payload = payloads.encode_state(value, _WHAT, reading.annotation)
        if reading.unknown:
            whole = reading.unknown.added_to(value, payload)
            if _read_alike(payloads.decoder(reading.annotation), payload, whole):
                limits.check_size(_WHAT, limits.byte_size(whole), limits.PAYLOAD_BYTES)
                payload = whole
        self.payload = payload

    def _reading_of(self, value: object) -> _Reading | None:
        """Return the last reading that such a value can have come from."""
        untyped: _Reading | None = None
        for reading in reversed(self._readings):
            if reading.annotation is Any:
                untyped = reading
            elif checks.receiver(reading.annotation, value) is not None:
                return reading
        return None if records.is_record(value) else untyped


def _unknown_fields(value: object, stored: str) -> UnknownFields | None:
    try:
        return UnknownFields(value, stored)
    except encoding.FAILURES:  # it cannot be written back, and set_state says why
        return None


def _read_alike(decode: payloads.Decoder, payload: str, whole: str) -> bool:
    """A key that a validator renames is not unknown: if kept, it would undo every later change."""
    try:
        values = [payloads.decode_accepted(decode, text, _WHAT) for text in (payload, whole)]
    except PayloadError:
        return False
    one, other = (encoding.write(encoding.rewritten(value)) for value in values)
    return one == other
