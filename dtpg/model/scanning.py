"""One quick pass over a value, for what the JSON encoder would not stop at.

What it finds also decides whether the value is worth decoding again to see that it arrives whole.
"""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, time
from functools import lru_cache
from operator import attrgetter
from typing import Any
from zoneinfo import ZoneInfo

from dtpg.model import encoding, limits, records

logger = logging.getLogger("dtpg")

_WORTH_REMEMBERING = 1000
_LONG_LIST = 12
_COLUMN_LEVELS = 3
"""Columns skip the check for parts that are held twice, so they must not go deep."""
_EXACT_IN_A_FLOAT = 2**53
_SIZED = (str, bytes, bytearray)
_ODD_ZONE = (
    "has a time zone that is no offset of whole minutes, which is all that ISO 8601 can write. "
    "Convert it to UTC, or pass the zone's name beside it"
)


class UnfitError(Exception):
    """It holds a number that JSON lacks, or is nested too deeply."""


class Scan:
    """What a value holds besides plain data. What it holds twice is walked once."""

    has_other_keys = False
    """Keys that are not text."""
    has_big_int = False
    needs_rewriting = False
    """msgspec would write it wrongly as it is: see `encoding.rewritten`."""
    loss: tuple[object, str] | None = None
    """A part that would change under any annotation, and how."""

    def __init__(self, value: object) -> None:
        self.kinds: set[type] = set()
        self.seen: dict[int, tuple[int, int, object]] = {}
        self.size = _size((value,), 0, self)
        """Its JSON is at least this long."""


def _size(parts: Iterable[Any], depth: int, found: Scan) -> int:
    size, seen = 0, found.seen
    for part in parts:
        kind = type(part)
        if kind is str:
            size += len(part) + 1
        elif kind is int:
            if part.bit_length() > 53:
                found.has_big_int = True
            size += 1
        elif part is None or kind is bool:
            size += 1
        elif kind is float:
            if part - part:  # NaN, for NaN and the infinities
                raise UnfitError
            size += 1
        elif seen and (known := seen.get(id(part))) and depth <= known[1]:
            size += known[0]
        else:
            if kind is dict:
                try:
                    "".join(part)  # the quickest way to see that every key is text
                except TypeError:
                    _note_keys(part, found)
                inner = part.values()
            elif kind is list:
                inner = part
            else:
                kind = part.__class__  # which a lazy proxy gives as that of what it stands for
                found.kinds.add(kind)
                if (read := _reader(kind)) is None:
                    size += 1
                    continue
                if type(inner := read(part, found)) is int:
                    size += inner
                    continue
            if depth >= limits.PAYLOAD_DEPTH:
                raise UnfitError
            if kind is list and len(part) > _LONG_LIST:
                own = _column_size(part, depth + 1, found, _COLUMN_LEVELS) + 2
            else:
                own = _size(inner, depth + 1, found) + 2
            if own > _WORTH_REMEMBERING:
                seen[id(part)] = (own, depth, part)
            size += own
    return size


def _column_size(items: list[Any], depth: int, found: Scan, levels: int) -> int:
    """Scan many values of one class with no Python code for each."""
    kinds = set(map(type, items))
    kind = kinds.pop()
    if kinds or items[0].__class__ is not kind:
        return _size(items, depth, found)
    if kind is str:
        return sum(map(len, items)) + len(items)
    if kind is int:
        found.has_big_int |= max(items) >= _EXACT_IN_A_FLOAT or min(items) <= -_EXACT_IN_A_FLOAT
        return len(items)
    if kind is bool or items[0] is None or (kind is float and math.isfinite(sum(items))):
        return len(items)
    if kind in records.PLAIN:
        return _size(items, depth, found)
    found.kinds.add(kind)
    if _reader(kind) is None:
        return len(items)
    names = _written_fields(kind)
    if not names or not levels or depth >= limits.PAYLOAD_DEPTH or _may_have_extras(kind):
        return _size(items, depth, found)
    try:
        columns = [list(map(attrgetter(name), items)) for name in names]
    except AttributeError:  # a field that was never set
        return _size(items, depth, found)
    found.needs_rewriting |= _has_private_attrs(kind)
    return sum(_column_size(column, depth + 1, found, levels - 1) for column in columns)


def _note_keys(mapping: Mapping[Any, Any], found: Scan) -> None:
    found.has_other_keys = True
    kinds = set(map(type, mapping.keys()))
    found.needs_rewriting |= bool in kinds or type(None) in kinds
    if len(kinds) > 1 and (clash := encoding.clashing_keys(mapping)):
        keys = f"{clash[0]!r:.60} and {clash[1]!r:.60}"
        found.loss = mapping, f"has the keys {keys}, which are one in JSON. Use keys of one type"


@lru_cache(maxsize=4096)
def _reader(kind: Any) -> Callable[[Any, Scan], Any] | None:
    """Return what gives the parts of such a value or, if it has none, its size."""
    if (names := _written_fields(kind)) is not None:
        return _field_reader(kind, names)
    if issubclass(kind, records.COLLECTIONS):
        return lambda value, _: value
    if issubclass(kind, Mapping):
        return _read_mapping
    if issubclass(kind, _SIZED):
        return lambda value, _: len(value)
    if issubclass(kind, float):
        return lambda value, found: _size((float(value),), 0, found)
    return _read_time if issubclass(kind, datetime | time) else None


def _read_mapping(mapping: Mapping[Any, Any], found: Scan) -> Iterable[Any]:
    if not all(isinstance(key, str) for key, _ in mapping.items()):
        _note_keys(mapping, found)
    found.needs_rewriting |= isinstance(mapping, OrderedDict)
    return mapping.values()


def _read_time(moment: datetime | time, found: Scan) -> int:
    if (zone := moment.tzinfo) is not None and zone is not UTC:
        offset = moment.utcoffset()
        if offset is None or offset.seconds % 60 or offset.microseconds:
            found.loss = moment, _ODD_ZONE
        elif isinstance(zone, ZoneInfo):
            _warn_of_daylight_time(zone)
    return 1


@lru_cache(maxsize=4096)
def _warn_of_daylight_time(zone: ZoneInfo) -> None:
    """Once for each zone. Other languages could not read a time that had its zone's name in it."""
    year = datetime.now(UTC).year
    if len({datetime(year, month, 1, tzinfo=zone).utcoffset() for month in range(1, 13)}) > 1:
        logger.warning(
            "A payload has a datetime in %s, which arrives with a fixed UTC offset. Adding days "
            "to it there ignores daylight time. Send it in UTC, with the ZoneInfo beside it if the "
            "receiver needs local time.",
            zone,
        )


def _field_reader(kind: Any, names: tuple[str, ...]) -> Callable[[Any, Scan], Iterable[Any]]:
    needs_rewriting = _has_private_attrs(kind)

    def one_by_one(value: Any, found: Scan) -> Iterable[Any]:
        found.needs_rewriting |= needs_rewriting
        extra = records.extra_fields(value)
        return [*[getattr(value, name, None) for name in names], *extra.values()]

    if len(names) < 2 or needs_rewriting or _may_have_extras(kind):
        return one_by_one
    get_all = attrgetter(*names)

    def at_once(value: Any, found: Scan) -> Iterable[Any]:
        try:
            return get_all(value)
        except AttributeError:  # a field that was never set
            return one_by_one(value, found)

    return at_once


@lru_cache(maxsize=4096)
def _written_fields(kind: Any) -> tuple[str, ...] | None:
    if records.is_model(kind):
        return tuple(name for name, field in kind.model_fields.items() if not field.exclude)
    return records.field_names(kind)


def _may_have_extras(kind: Any) -> bool:
    return records.is_model(kind) and kind.model_config.get("extra") == "allow"


def _has_private_attrs(kind: Any) -> bool:
    return any(field.name.startswith("_") for field in getattr(kind, "__attrs_attrs__", ()))
