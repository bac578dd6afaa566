"""Keeps the stored fields of an entity's state that the type which read it does not have."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from dtpg.model import encoding, records


@dataclass(eq=False)
class _Read:
    """A part of the state, as it was when it was read."""

    value: Any
    known: Any
    """Its JSON data, as far as the type has fields for it."""
    unknown: dict[str, Any] = field(default_factory=dict)
    parts: dict[object, "_Read"] = field(default_factory=dict)


class UnknownFields:
    """They follow their object wherever the code moves it, and go when the code drops it.

    A new object of the same class in its place, such as `dataclasses.replace` makes, gets them too.
    """

    def __init__(self, value: object, stored: str) -> None:
        self._by_id: dict[int, _Read] = {}
        self.names: set[str] = set()
        known = encoding.write(value)
        if known != stored.encode():
            known = encoding.write(encoding.rewritten(value), encoding.Unset.KEPT)
            self._root = self._note(value, msgspec.json.decode(known), msgspec.json.decode(stored))

    def __bool__(self) -> bool:
        return bool(self.names)

    def _note(self, value: Any, known: Any, stored: Any) -> _Read:
        read = self._by_id[id(value)] = _Read(value, known)
        if isinstance(known, dict) and isinstance(stored, dict):
            if _has_other_keys(value) and len(known) == len(stored):
                stored = dict(zip(known, stored.values(), strict=True))
            names = {*known, *getattr(type(value), "model_computed_fields", ())}
            read.unknown = {key: part for key, part in stored.items() if key not in names}
            self.names.update(read.unknown)
        elif isinstance(known, list) and isinstance(stored, list):
            stored = _in_order(known, stored) if _is_set(value) else dict(enumerate(stored))
        else:
            stored = {}
        for key, part in _beside(value, known):
            read.parts[key] = self._note(part, known[key], stored.get(key))
        return read

    def added_to(self, value: object, payload: str, names: set[str]) -> str:
        """Return the payload of a value with those unknown fields of its parts."""
        data = msgspec.json.decode(payload)
        self._add(value, data, self._root, set(_ids(value, data)), names)
        return encoding.write(data).decode()

    def _add(
        self, value: Any, data: Any, replaced: _Read | None, present: set[int], names: set[str]
    ) -> None:
        read = self._by_id.get(id(value))
        if read is None and replaced is not None and _succeeds(value, data, replaced, present):
            read = replaced
        parts = list(_beside(value, data))
        before = {} if read is None else read.parts
        if read is not None and isinstance(data, list):
            new = [at for at, part in parts if id(part) not in self._by_id]
            before = _predecessors(data, new, read, present)
        for key, part in parts:
            self._add(part, data[key], before.get(key), present, names)
        if read is not None and isinstance(data, dict):
            for key, part in read.unknown.items():
                if key in names:
                    data.setdefault(key, part)


def _has_other_keys(value: Any) -> bool:
    """Keys that are not text may be stored in another form, such as "1" for "1.0"."""
    value = _unwrapped(value)
    return isinstance(value, Mapping) and not all(isinstance(key, str) for key in value)


def _beside(value: Any, data: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each part that has parts itself, with its key or index in the value's JSON data."""
    value = _unwrapped(value)
    pairs: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, Mapping) and isinstance(data, dict) and len(value) == len(data):
        in_order = zip(value.items(), data, strict=True)
        pairs = ((key if type(key) is str else text, part) for (key, part), text in in_order)
    elif isinstance(value, records.COLLECTIONS) and isinstance(data, list):
        pairs = zip(range(len(data)), value, strict=False)
    elif records.is_record(value) and isinstance(data, dict):
        keys = encoding.written_keys(value.__class__)
        pairs = ((keys.get(name, name), part) for name, part in records.fields(value).items())
    for key, part in pairs:
        if (isinstance(data, list) or key in data) and isinstance(data[key], dict | list):
            yield key, part


def _unwrapped(value: Any) -> Any:
    return value.root if getattr(type(value), "__pydantic_root_model__", False) else value


def _is_set(value: Any) -> bool:
    return isinstance(_unwrapped(value), set | frozenset)


def _ids(value: Any, data: Any) -> Iterator[int]:
    yield id(value)
    for key, part in _beside(value, data):
        yield from _ids(part, data[key])


def _succeeds(value: Any, data: Any, old: _Read, present: set[int]) -> bool:
    """Whether a new object is a changed copy of the one that was in its place."""
    if records.is_record(value) and type(value) is not type(old.value):
        return False
    has_moved = id(old.value) in present
    return type(data) is type(old.known) and (not has_moved or _label(data) == _label(old.known))


def _label(data: Any) -> tuple[str, Any] | None:
    """Return the field that most likely says which thing an object is: `id`, or its first text."""
    if not isinstance(data, dict):
        return None
    if isinstance(data.get("id"), str | int):
        return "id", data["id"]
    return next(((key, part) for key, part in data.items() if isinstance(part, str)), None)


def _predecessors(
    data: list[Any], new: list[int], old: _Read, present: set[int]
) -> dict[Any, _Read]:
    """Pair a list's new items with those that have left it: by content, by label, then by place."""
    gone = {at: read for at, read in old.parts.items() if id(read.value) not in present}
    found: dict[Any, _Read] = {}
    for describe in (encoding.write, _label):
        waiting = defaultdict(list)
        for at in reversed(gone):
            waiting[describe(gone[at].known)].append(at)
        for at in new:
            if at not in found and (mark := describe(data[at])) is not None and waiting[mark]:
                found[at] = gone.pop(waiting[mark].pop())
    if len(data) == len(old.known):
        for at in new:
            if at not in found and at in gone and _is_edited(data[at], gone[at].known):
                found[at] = gone[at]
    return found


def _is_edited(data: Any, before: Any) -> bool:
    """Whether an item without an id differs from the one before it in one field at most."""
    if not isinstance(data, dict) or not isinstance(before, dict):
        return True
    changed = [key for key in data if data[key] != before.get(key)]
    label = _label(data)
    return len(changed) <= 1 and (label is None or label[0] not in changed)


def _in_order(known: list[Any], stored: list[Any]) -> dict[int, Any]:
    """Return a set's stored items by the place that each has now."""
    if not known or not isinstance(known[0], dict):
        return {}

    def plain_fields(item: Any) -> bytes:
        found = item if isinstance(item, dict) else {}
        return encoding.write([found.get(key) for key in names])

    names = [key for key, part in known[0].items() if not isinstance(part, dict | list)]
    by_fields = {plain_fields(item): item for item in stored}
    return {at: by_fields.get(plain_fields(item)) for at, item in enumerate(known)}
