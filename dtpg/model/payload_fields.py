"""Finds the payloads in what a worker and the scheduler say to each other.

`payloads` turns values into JSON text on the thread of the code that owns them, and replay compares
that text. Whatever concerns all of the text on its way in or out, such as its size, starts here.
"""

from functools import cache
from types import UnionType
from typing import NamedTuple, get_args, get_origin, get_type_hints

from msgspec import Struct

_NAMES = ("input", "output", "payload", "failure", "custom_status", "last_heartbeat", "events")
"""A text field with one of these names holds users' data. `events` is one turn of a history."""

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
