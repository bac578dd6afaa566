"""Finds the payloads in what a worker and the scheduler say to each other.

`payloads` turns values into JSON text on the thread of the code that owns them, and replay compares
that text. Whatever concerns all of the text on its way in or out, such as its size, starts here.
"""

from functools import cache
from types import UnionType
from typing import Any, NamedTuple, TypeVar, cast, get_args, get_origin, get_type_hints

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from dtpg.model import history
from dtpg.model.envelopes import Convert
from dtpg.model.exchange import Send, Turn

S = TypeVar("S", bound=Struct)

TEXT_FIELDS = ("stalled_reason", "suspended_reason", "reason", "message")
"""These hold sentences, which may quote a payload. All other fields below hold JSON."""
EVENT_FIELDS = frozenset({"input", "result", "failure", "reason", "message"})
"""The fields of a history's events that hold users' data."""
_NAMES = (
    *("input", "output", "payload", "failure", "custom_status", "last_heartbeat", "last_failure"),
    *("stalled_reason", "suspended_reason", "events"),
)
"""A text field with one of these names holds users' data. `events` is one turn of a history."""

_FIELDS_OF = {
    event: tuple(EVENT_FIELDS.intersection(event.__struct_fields__))
    for event in get_args(history.AnyHistoryEvent)
}
_decode_events = msgspec.json.Decoder(list[dict[str, Any]]).decode

_BYTES_AROUND_A_PAYLOAD = 100


def payload_fields(outermost: Struct) -> list[tuple[Struct, str]]:
    """Return the holder and name of each payload field of a batch, a reply or a part of one.

    A field may be None. A reply's claimed items are raw JSON: pass each once it is decoded.
    """
    found, holders = [], [outermost]
    for holder in holders:
        payloads, lists, parts = _layout(type(holder))
        for name in payloads:
            found.append((holder, name))  # noqa: PERF401
        for name in lists:
            holders += getattr(holder, name) or ()
        for name in parts:
            if (part := getattr(holder, name)) is not None:
                holders.append(part)
    return found


def converted(holder: S, convert: Convert) -> S:
    """Return a copy with each payload converted. An input is converted even if it is absent."""
    payloads, lists, parts = _layout(type(holder))
    copy: Any = holder.__copy__()  # type: ignore[attr-defined]
    for name in payloads:
        if (text := getattr(holder, name)) is None:
            if name == "input" or (type(holder) is Send and copy.type == "operation"):
                setattr(copy, name, convert(None, name))
        else:
            is_turn = name == "events"
            setattr(copy, name, converted_turn(text, convert) if is_turn else convert(text, name))
    for name in lists:
        if listed := getattr(holder, name):
            setattr(copy, name, [converted(part, convert) for part in listed])
    for name in parts:
        if (part := getattr(holder, name)) is not None:
            setattr(copy, name, converted(part, convert))
    return cast(S, copy)


def converted_live_turn(turn: Turn, convert: Convert) -> Turn:
    """The same for a turn that has its `recorded` events, in a third of the time."""
    events, copy = turn.recorded.copy(), replace(turn, events=None, calls=[], folded=[])
    for place, event in enumerate(events):
        for name in _FIELDS_OF[type(event)]:
            if (text := getattr(event, name)) is not None:
                events[place] = changed = events[place].__copy__()
                setattr(changed, name, convert(text, name))
    if turn.output or turn.failure or turn.custom_status or turn.actions:
        copy = converted(copy, convert)
    copy.events, copy.folded = history.encode_turn(events, is_sealed=True), turn.folded
    for call in turn.calls:
        copy.calls.append(replace(call, input=convert(call.input, "input")))
    return copy


def converted_turn(text: str, convert: Convert) -> str:
    """The same for a stored turn, read as plain data since an SDK's events have more fields."""
    events = _decode_events(history.expand_turn(text))
    for event in events:
        for name in EVENT_FIELDS.intersection(event):
            event[name] = convert(event[name], name)
    return history.encode_turn(events)


def estimate_size(part: Struct) -> int:
    """Return about how many bytes the part takes in a call."""
    size = 0
    for holder, name in payload_fields(part):
        size += _BYTES_AROUND_A_PAYLOAD + len(getattr(holder, name) or "")
    return size


class _Layout(NamedTuple):
    """The fields of one class that hold a payload, or parts that have one somewhere inside."""

    payloads: list[str]
    lists: list[str]
    parts: list[str]


@cache
def _layout(holder: type) -> _Layout:
    layout = _Layout([], [], [])
    for name, annotation in get_type_hints(holder).items():
        for kind in get_args(annotation) if isinstance(annotation, UnionType) else (annotation,):
            if kind is str and name in _NAMES:
                layout.payloads.append(name)
            elif get_origin(kind) is list and _has_payloads(get_args(kind)[0]):
                layout.lists.append(name)
            elif _has_payloads(kind):
                layout.parts.append(name)
    return layout


def _has_payloads(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Struct) and any(_layout(kind))
