"""Finds where a value that was decoded again differs from the one that was sent."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from typing import Any

from dtpg.model import encoding, records

TELL_APART = (
    "Give each class a field such as `kind: Literal[...]` with a value of its own, or annotate "
    "with one type"
)

Difference = tuple[str, str]
"""The path of a part, and the words that follow its name in an error."""


@dataclass
class Comparison:
    """A value of another type than is annotated, such as a dict for a dataclass, is converted.

    That is no difference. Nor is it one that a part annotated as Any arrives as plain data.
    """

    others: dict[int, list[Any]]
    """What the other members of a union made of the same JSON: see `unions.Choices`."""

    def find(
        self, sent: Any, got: Any, path: str = "", *, in_record: bool = False
    ) -> Difference | None:
        if type(sent) is type(got) and type(sent) in (str, int, bool) and sent == got:
            return None
        if problem := self._change_of_type(sent, got) or _lost_setting(sent, got):
            return path, problem
        if records.is_record(sent):
            return self._in_fields(sent, got, path) if _origin(sent) is _origin(got) else None
        if isinstance(sent, Mapping) and isinstance(got, Mapping):
            return self._in_mapping(sent, got, path, in_record)
        if isinstance(sent, records.COLLECTIONS) and isinstance(got, records.COLLECTIONS):
            return self._in_items(sent, got, path, in_record)
        # Outside a record no validator has run yet, so what one does on arrival is wanted.
        if in_record and type(sent) is type(got) and not _are_equal(sent, got):
            return path, _CHANGED
        return None

    def _change_of_type(self, sent: Any, got: Any) -> str | None:
        ours, theirs = type(sent).__qualname__, type(got).__qualname__
        is_same = type(sent) is type(got)
        for other in self.others.get(id(got), ()):
            if type(other) is type(sent) and (not is_same or (other == sent and got != sent)):
                return (
                    f"is a {ours} that would arrive as another member of its union, a {theirs}, "
                    f"because both are the same in JSON. {TELL_APART}"
                )
        if is_same:
            return None
        if (
            records.is_record(got)
            and isinstance(sent, type(got))
            and _origin(sent) is not _origin(got)
        ):
            return (
                f"is a {ours}, and would arrive as its base class {theirs}. Annotate it with a "
                "union of the classes that it can be"
            )
        if isinstance(sent, int) and isinstance(got, float) and sent != got:
            return "is an int that a float cannot hold. Annotate it as `int | float`"
        return None

    def _in_fields(self, sent: Any, got: Any, path: str) -> Difference | None:
        ours, theirs = _with_private(sent), _with_private(got)
        declared = type(sent).model_fields if records.is_model(type(sent)) else {}
        for name, part in ours.items():
            found = (
                self.find(part, theirs[name], records.step(path, name), in_record=True)
                if name in theirs
                else (records.step(path, name), _CHANGED)
            )
            is_unwritten = records.is_model(type(sent)) and (
                declared[name].exclude if name in declared else name.startswith("_")
            )
            if is_unwritten and (found or not _are_equal(part, theirs[name])):
                return records.step(path, name), _UNWRITTEN
            if found is None and name in theirs and (part is None) != (theirs[name] is None):
                return records.step(path, name), _CHANGED
            if found:
                is_rewritten = found[1] is _CHANGED and _has_serializer(type(sent), name)
                return (found[0], _SERIALIZED) if is_rewritten else found
        return None

    def _in_mapping(self, sent: Any, got: Any, path: str, in_record: bool) -> Difference | None:
        if len(sent) != len(got):
            return (path, _CHANGED) if in_record else None
        are_ordered = isinstance(sent, OrderedDict) and isinstance(got, OrderedDict)
        if are_ordered and set(sent) == set(got) and list(sent) != list(got):
            return path, "would arrive in another order. Pass a copy of it"
        pairs = []
        for key, arrived in zip(sent, got, strict=True):
            if key not in got and not isinstance(key, str) and isinstance(arrived, str):
                return path, (
                    f"has the key {key!r:.60}, which would arrive as the text {arrived!r:.60}. "
                    f"Annotate it as dict[{type(key).__qualname__}, ...], or use text keys"
                )
            pairs.append((key, sent[key], got[key] if key in got else got[arrived]))
            if key not in got:
                pairs.append((key, key, arrived))
        return self._first(pairs, path, in_record)

    def _in_items(self, sent: Any, got: Any, path: str, in_record: bool) -> Difference | None:
        if len(sent) != len(got):
            return (path, _CHANGED) if in_record and type(sent) is type(got) else None
        if isinstance(got, set | frozenset):
            if not isinstance(sent, set | frozenset) or sent == got:
                return None
            by_text = {encoding.write(item): item for item in got}
            got = [by_text.get(encoding.write(item), next(iter(got - sent), item)) for item in sent]
        return self._first(zip(range(len(sent)), sent, got, strict=True), path, in_record)

    def _first(
        self, pairs: Iterable[tuple[object, Any, Any]], path: str, in_record: bool
    ) -> Difference | None:
        for name, sent, got in pairs:
            if found := self.find(sent, got, records.step(path, name), in_record=in_record):
                return found
        return None


_CHANGED = (
    "would arrive changed by its class's own code, such as a validator or __post_init__, which "
    "runs again there. Make that leave a finished value as it is, or move it to a classmethod"
)
_SERIALIZED = (
    "would arrive changed by its field_serializer. Have that write what reads back as the same "
    "value, or format the value where it is shown"
)
_UNWRITTEN = (
    "is excluded or private, so it is not stored and would arrive with another value. Make it an "
    "ordinary field, or leave it at its default"
)


def _has_serializer(kind: Any, name: str) -> bool:
    found = kind.__pydantic_decorators__.field_serializers if records.is_model(kind) else {}
    return any({name, "*"} & set(one.info.fields) for one in found.values())


def _origin(value: object) -> type:
    return records.origin(type(value))


def _with_private(record: Any) -> dict[str, Any]:
    """One that has a factory is left out, since that makes it anew wherever it is needed."""
    private = getattr(record, "__pydantic_private__", None) or {}
    declared = getattr(type(record), "__private_attributes__", {})
    return records.fields(record) | {
        name: part
        for name, part in private.items()
        if name not in declared or declared[name].default_factory is None
    }


def _are_equal(sent: Any, got: Any) -> bool:
    if isinstance(sent, datetime) and sent.utcoffset() is not None:
        # Times of two zones are never equal in the hour that a zone repeats or skips.
        return isinstance(got, datetime) and sent.isoformat() == got.isoformat()
    compare: object = type(sent).__eq__
    # An object that has only its identity, such as a lock, is made anew wherever it is needed.
    has_no_value = compare is object.__eq__ and not isinstance(sent, Enum)
    return (has_no_value and type(sent) is type(got)) or (sent == got) is not False


def _lost_setting(sent: Any, got: Any) -> str | None:
    if isinstance(sent, deque) and isinstance(got, deque) and sent.maxlen != got.maxlen:
        return "is a deque with a maxlen, which JSON does not hold. Pass a list, and bound it there"
    if isinstance(sent, defaultdict) and isinstance(got, defaultdict):
        ours, theirs = sent.default_factory, got.default_factory
        if ours is not theirs and ours is not None and (theirs is None or ours() != theirs()):
            return (
                "is a defaultdict whose default does not follow from its annotation. Annotate it "
                "as a dict, and make the defaultdict where it is read"
            )
    return None
