"""An entity's state during one operation. It is written back by the type that it was read by."""

from dataclasses import dataclass
from typing import Any

from dtpg.model import checks, encoding, limits, payloads, records, spools
from dtpg.model.errors import PayloadError
from dtpg.model.unknown_fields import UnknownFields

_WHAT = "entity's state"


@dataclass(slots=True)
class _Reading:
    """How the code has read the state once."""

    annotation: Any
    unknown: UnknownFields | None
    as_dict: dict[str, Any] | None
    """The state that the code was given, if that is a dict."""


class EntityState:
    """Reads and writes an entity's stored state for one operation."""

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
        annotation = Any if decode is payloads.decode else annotation
        self._readings.append(_Reading(annotation, unknown, value if type(value) is dict else None))
        return value

    def set(self, value: object) -> None:
        if value is None:
            for earlier in self._readings:
                earlier.unknown = earlier.as_dict = None
        reading = None if value is None else self._reading_of(value)
        if reading is None:
            annotation, payload = type(value), spools.in_memory(payloads.encode(value, _WHAT))
            unknown = self._left_behind(value, payload)
        else:
            annotation, unknown = reading.annotation, reading.unknown
            payload = spools.in_memory(payloads.encode_state(value, _WHAT, annotation))
        if unknown and payload is not None:
            payload = _completed(value, payload, unknown, annotation)
            limits.check_size(_WHAT, limits.byte_size(payload), spools.limit())
        self.payload = payload

    def _left_behind(self, value: Any, payload: str | None) -> UnknownFields | None:
        """Return the other keys of a state that was read as a dict and made into this record."""
        read = self._readings[-1].as_dict if self._readings else None
        if not read or not records.is_record(value) or checks.receiver(type(value), value) is None:
            return None
        fields = records.fields(value)
        given = set(getattr(value, "model_fields_set", fields))
        data, stored = payloads.decode(payload, _WHAT), payloads.decode(self.payload, _WHAT)
        # With a field that was not stored, the code may be renaming one.
        if not (given and given <= read.keys() and type(data) is type(stored) is dict):
            return None
        others = {key: part for key, part in stored.items() if key in read and key not in fields}
        return _unknown_fields(value, encoding.write(others | data).decode()) if others else None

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
