"""Writes a batch's turns and results as a `dtpg.bulk`, in PostgreSQL's binary form.

Reading them as JSON takes a quarter of the server's instructions for a turn, and psycopg's own
dumpers take three times as long as this. The fields are those of sql/tables/1_types.sql, in order.
"""

from operator import attrgetter
from struct import Struct

import msgspec

from dtpg.model.exchange import Batch, Call, Report, Turn

_ANY = 2**31 - 1
"""Stands for each type's id. The server checks only the ids of its built-in types."""
_FIELD = Struct("!ii")
_NULL = _FIELD.pack(_ANY, -1)
_JSONB_VERSION = b"\x01"
_ARRAY = Struct("!iiiii")
_LENGTH = Struct("!i")
_KEY = Struct("!q")
_BULK = Struct("!i ii?")
_REPORT = Struct("!i iiq iii iii iiq")
_CALL = Struct("!i iii ii?")
_TURN = Struct("!i iiq iiq iii iiq ii?")
_SMALLINT = Struct("!iih")
"""A record is its number of fields, and then each one's type, length and value."""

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
        _array(list(map(_KEY.pack, keys))),
        _array([_turn(turn) for turn in turns]),
        _array([_report(report) for turn in turns for report in turn.folded]),
        _array([_report(report) for report in batch.results]),
    )
    return b"".join(parts)


def _is_step(turn: Turn) -> bool:
    """Whether it only takes in one result and calls one eager activity."""
    return (
        turn.sticky
        and len(turn.folded) == len(turn.calls) == 1
        and turn.calls[0].eager
        and not turn.read_to
        and turn.looked is None
        and _details_of(turn) == _NO_DETAILS
    )


def _turn(turn: Turn) -> bytes:
    number = -1 if turn.number is None else turn.number
    head = _TURN.pack(
        *(15, _ANY, 8, turn.key, _ANY, 8, turn.token, _ANY, 4, number),
        *(_ANY, 8, turn.read_to, _ANY, 1, turn.sticky),
    )
    if (details := _details_of(turn)) == _NO_DETAILS:
        tail = _NULL * 8
    else:
        tail = b"".join([*map(_text, details[:4]), *map(_jsonb, details[4:])])
    return b"".join((head, _text(turn.events), _array([_call(call) for call in turn.calls]), tail))


def _call(call: Call) -> bytes:
    head = _CALL.pack(7, _ANY, 4, call.task, _ANY, 1, call.eager)
    priority = _NULL if call.priority is None else _SMALLINT.pack(_ANY, 2, call.priority)
    texts = _text(call.name), _text(call.version), _text(call.input)
    return b"".join((head, *texts, priority, _jsonb(call.options)))


def _report(report: Report) -> bytes:
    key, execution, task, token = report.key, report.execution, report.task, report.token
    head = _REPORT.pack(5, _ANY, 8, key, _ANY, 4, execution, _ANY, 4, task, _ANY, 8, token)
    return head + _text(report.payload)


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
    data = b"".join([_LENGTH.pack(len(element)) + element for element in elements])
    header = _ARRAY.pack(1, 0, _ANY, len(elements), 1)  # one dimension, no nulls, counted from 1
    return _FIELD.pack(_ANY, _ARRAY.size + len(data)) + header + data
