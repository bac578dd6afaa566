"""Refuses a value that would arrive changed, by decoding it as its receiver will.

That is done only where the annotation or the value has something that could change it.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from dtpg.model import decoding, encoding, records
from dtpg.model.differences import Comparison
from dtpg.model.errors import PayloadError
from dtpg.model.scanning import Scan
from dtpg.model.schemas import Reader

_SPECIAL = (deque, defaultdict, OrderedDict)
_undecodable: dict[int, Any] = {}


def receiver(annotation: Any, value: object) -> decoding.Typed | None:
    """Return the annotation's decoder, unless the value is of another kind, to be converted."""
    typed = None if decoding.takes_anything(annotation) else _typed(annotation)
    return typed if typed is not None and isinstance(value, typed.outer_classes) else None


def _typed(annotation: Any) -> decoding.Typed | None:
    if id(annotation) in _undecodable:
        return None
    try:
        return decoding.typed(annotation)
    except PayloadError:  # whoever decodes by it reports that
        _undecodable[id(annotation)] = annotation
        return None


def check_arrival(
    value: object,
    payload: str,
    what: str,
    typed: decoding.Typed,
    found: Scan,
    *,
    is_state: bool = False,
) -> None:
    """Raise unless the value arrives as it is. A state must also be readable at all."""
    reader = typed.reader
    must_compare = _has_hidden_risk(reader, found) or (is_state and found.has_other_keys)
    if must_compare or _may_change(reader, found):
        got, choices = typed.decode_noting_choices(payload, what)
        if choices.tie is not None:
            typed.decode(payload, what)
        if must_compare or choices.others or not _is_surely_equal(value, got, found):
            _compare(value, got, what, Comparison(choices.others))
    elif is_state:
        typed.decode(payload, what)


def check_plain_state(value: object, payload: str, what: str, found: Scan) -> None:
    """Raise unless a state that is read without a type is found again under its own keys."""
    if found.has_other_keys:
        _compare(value, decoding.decode(payload, what), what, Comparison({}))


def check_records(value: object, what: str, found: Scan, unset: encoding.Unset) -> None:
    """With no annotation at hand, check each outermost record against its own class."""
    suspects: dict[type, list[Any]] = {}
    for kind in found.kinds:
        typed = _typed_list(kind)
        if typed and (_has_hidden_risk(typed.reader, found) or _may_change(typed.reader, found)):
            suspects[kind] = []
    if not suspects:
        return
    _gather([value], suspects)
    for kind, sent in suspects.items():
        typed = _typed_list(kind)
        assert typed is not None
        text = encoding.write(encoding.rewritten(sent) if found.needs_rewriting else sent, unset)
        try:
            got, choices = typed.decode_noting_choices(text.decode(), what)
        except PayloadError:  # a receiver of that type says so, and one of plain data is content
            continue
        if (
            choices.others
            or _has_hidden_risk(typed.reader, found)
            or not _is_surely_equal(sent, got, found)
        ):
            comparison = Comparison(choices.others)
            for one, arrived in zip(sent, got, strict=True):
                if difference := comparison.find(one, arrived):
                    raise refusal(
                        what, f"{records.path_to(one, value)}{difference[0]}", difference[1]
                    )


@lru_cache(maxsize=4096)
def _typed_list(kind: Any) -> decoding.Typed | None:
    return None if records.field_names(kind) is None else _typed(list[kind])


def _gather(values: Iterable[Any], suspects: dict[type, list[Any]]) -> None:
    for value in values:
        if (kind := type(value)) in suspects:
            suspects[kind].append(value)
        elif kind is list:
            _gather(value, suspects)
        elif (kind is dict or kind not in records.PLAIN) and (parts := records.parts(value)):
            _gather([part for _, part in parts], suspects)


def _may_change(reader: Reader, found: Scan) -> bool:
    if reader.runs_own_code or reader.has_alike_members:
        return True
    if not reader.classes:
        return False
    return not all(map(reader.classes.isdisjoint, map(_base_classes, found.kinds)))


@lru_cache(maxsize=4096)
def _base_classes(kind: type) -> tuple[type, ...]:
    return kind.__mro__[1:]


def _has_hidden_risk(reader: Reader, found: Scan) -> bool:
    """Whether the value could change in a way that `==` may not show."""
    return (
        (found.has_other_keys and reader.has_any)
        or (found.has_big_int and reader.has_float)
        or (reader.has_special_collection and any(issubclass(k, _SPECIAL) for k in found.kinds))
    )


def _is_surely_equal(sent: object, got: object, found: Scan) -> bool:
    if any(map(records.has_own_equality, found.kinds)):
        return False
    try:
        return (sent == got) is True
    except Exception:  # from the type's own code
        return False


def _compare(sent: object, got: object, what: str, comparison: Comparison) -> None:
    if difference := comparison.find(sent, got):
        raise refusal(what, *difference)


def refusal(what: str, path: str, problem: str) -> PayloadError:
    return PayloadError(f"The {what} cannot be encoded as JSON: {records.place(path)} {problem}.")
