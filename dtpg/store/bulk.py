"""Writes a batch's turns and results as a `dtpg.bulk`, in PostgreSQL's binary form.

Reading them as JSON takes a quarter of the server's instructions for a turn, and psycopg's own
dumpers take three times as long as this. The fields are those of sql/tables/1_types.sql, in order.
"""

from functools import lru_cache
from operator import attrgetter
from struct import Struct

import msgspec

from dtpg.model.exchange import Batch, Call, Report, Turn

_ANY = 2**31 - 1
"""Stands for each type's id. The server checks only the ids of its built-in types."""
_FIELD = Struct("!ii")
_NULL = _FIELD.pack(_ANY, -1)
_JSONB_VERSION = b"\x01"
_NULLS = _NULL * 8
_ARRAY = Struct("!ii iiiii")
_BULK = Struct("!i ii?")
_KEY = Struct("!i q")
_REPORT = Struct("!i i iiq iii iii iiq")
_CALL = Struct("!i i iii ii?")
_TURN = Struct("!i i iiq iiq iii iiq ii?")
_SMALLINT = Struct("!iih")
"""A record is its number of fields, and then each one's type, length and value. An element of an
array has its length before that."""

_encode = msgspec.json.Encoder().encode
_key_of = attrgetter("key")
_TEXTS = ("status", "output", "failure", "custom_status")
_details_of = attrgetter(*_TEXTS, "rewind", "awaited_events", "unread_events", "actions")
_NO_DETAILS = (None,) * 8


def encode_bulk(batch: Batch) -> bytes | None:
    """Return None for a batch that reports on no instance."""
    reports = (*batch.results, *batch.failures, *batch.heartbeats, *batch.stalls, *batch.releases)
    if not (batch.turns or reports):
        return None
    turns = sorted(batch.turns, key=_key_of)
    are_steps = not (reports or batch.refusals or batch.impatient) and all(map(_is_step, turns))
    keys = {*map(_key_of, turns), *map(_key_of, reports)}
    parts = (
        _BULK.pack(5, _ANY, 1, are_steps),
        _array([_KEY.pack(8, key) for key in keys]),
        _array([_turn(turn) for turn in turns]),
        _array([_report(report) for turn in turns for report in turn.folded]),
        _array([_report(report) for report in batch.results]),
    )
    return b"".join(parts)


def _is_step(turn: Turn) -> bool:
    """Whether it only takes in one result and calls one eager activity."""
    return (
        len(turn.folded) == len(turn.calls) == 1
        and turn.calls[0].eager
        and not turn.read_to
        and turn.is_plain()
    )


def _turn(turn: Turn) -> bytes:
    if (details := _details_of(turn)) == _NO_DETAILS:
        tail = _NULLS
    else:
        tail = b"".join([*map(_text, details[:4]), *map(_jsonb, details[4:])])
    calls = _array([_call(call) for call in turn.calls]) if turn.calls else _NULL
    rest = _text(turn.events) + calls + tail
    size, number = _TURN.size - 4 + len(rest), -1 if turn.number is None else turn.number
    # fmt: off
    return _TURN.pack(
        size, 15, _ANY, 8, turn.key, _ANY, 8, turn.token, _ANY, 4, number,
        _ANY, 8, turn.read_to, _ANY, 1, turn.sticky,
    ) + rest
    # fmt: on


def _call(call: Call) -> bytes:
    options = _NULL if call.options is None else _jsonb(call.options)
    rest = _route(call.name, call.version, call.priority) + _text(call.input) + options
    size = _CALL.size - 4 + len(rest)
    return _CALL.pack(size, 7, _ANY, 4, call.task, _ANY, 1, call.eager) + rest


@lru_cache(1000)
def _route(name: str, version: str, priority: int | None) -> bytes:
    last = _NULL if priority is None else _SMALLINT.pack(_ANY, 2, priority)
    return _text(name) + _text(version) + last


def _report(report: Report) -> bytes:
    rest = _NULL if report.payload is None else _text(report.payload)
    size = _REPORT.size - 4 + len(rest)
    # fmt: off
    return _REPORT.pack(
        size, 5, _ANY, 8, report.key, _ANY, 4, report.execution, _ANY, 4, report.task,
        _ANY, 8, report.token,
    ) + rest
    # fmt: on


def _text(text: str | None) -> bytes:
    return _NULL if text is None else _FIELD.pack(_ANY, len(data := text.encode())) + data


def _jsonb(value: object) -> bytes:
    if value is None:
        return _NULL
    return _FIELD.pack(_ANY, len(data := _JSONB_VERSION + _encode(value))) + data


def _array(elements: list[bytes]) -> bytes:
    """An empty one is null."""
    if not elements:
        return _NULL
    data = b"".join(elements)
    size = _ARRAY.size - _FIELD.size + len(data)
    # One dimension, no nulls, counted from 1.
    return _ARRAY.pack(_ANY, size, 1, 0, _ANY, len(elements), 1) + data
