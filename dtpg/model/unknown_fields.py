"""Keeps the stored fields of an entity's state that the type which read it does not have."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from dtpg.model import encoding, records
from dtpg.model.errors import PayloadError
from dtpg.model.similarity import id_of, is_successor, names_in, resembles


@dataclass(eq=False)
class _Read:
    """A part of the state, as it was when it was read."""

    value: Any
    known: Any
    """Its JSON data, as far as the type has fields for it."""
    unknown: dict[str, Any] = field(default_factory=dict)
    parts: dict[object, "_Read"] = field(default_factory=dict)

    def unknown_names(self) -> set[str]:
        return set(self.unknown).union(*(part.unknown_names() for part in self.parts.values()))


class UnknownFields:
    """They follow their object wherever the code moves it, and go when the code drops it.

    A changed copy gets them too if it is in the same field, under the same key, or has the same id.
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
        root = self._root if _is_of_class(value, self._root) else None
        self._add(value, data, root, set(_ids(value, data)), names)
        return encoding.write(data).decode()

    def _add(
        self, value: Any, data: Any, replaced: _Read | None, present: set[int], names: set[str]
    ) -> None:
        read = self._by_id.get(id(value), replaced)
        parts = dict(_beside(value, data))
        new = {key: part for key, part in parts.items() if id(part) not in self._by_id}
        before = _predecessors(data, new, read, present) if read is not None and new else {}
        for key, part in parts.items():
            self._add(part, data[key], before.get(key), present, names)
        if read is not None and isinstance(data, dict):
            for key, part in read.unknown.items():
                if key in names:
                    data.setdefault(key, part)


def _has_other_keys(value: Any) -> bool:
    """Keys that are not text may be stored in another form, such as "1" for "1.0"."""
    value = records.unwrapped(value)
    return isinstance(value, Mapping) and not all(isinstance(key, str) for key in value)


def _beside(value: Any, data: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each part that has parts itself, with its key or index in the value's JSON data."""
    value = records.unwrapped(value)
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


def _is_set(value: Any) -> bool:
    return isinstance(records.unwrapped(value), set | frozenset)


def _ids(value: Any, data: Any) -> Iterator[int]:
    yield id(value)
    for key, part in _beside(value, data):
        yield from _ids(part, data[key])


def _is_of_class(value: Any, old: _Read) -> bool:
    return not records.is_record(value) or type(value) is type(old.value)


def _predecessors(
    data: Any, new: dict[Any, Any], old: _Read, present: set[int]
) -> dict[Any, _Read]:
    """Return what each new part is a changed copy of."""
    if isinstance(data, list):
        return _earlier_items(data, new, old, present)
    return {
        key: read
        for key, part in new.items()
        if (read := old.parts.get(key)) is not None
        and _is_of_class(part, read)
        and is_successor(data[key], read.known, has_moved=id(read.value) in present)
    }


def _earlier_items(
    data: list[Any], new: dict[int, Any], old: _Read, present: set[int]
) -> dict[int, _Read]:
    """A place in a list says nothing of an object, so only its id or its whole content counts."""
    left = {at: read for at, read in old.parts.items() if id(read.value) not in present}
    is_copied_whole = len(left) == len(old.parts)
    found: dict[int, _Read] = {}
    for mark in (_content, id_of):
        waiting = defaultdict(list)
        for place in reversed(left):
            waiting[mark(left[place].known)].append(place)
        waiting.pop(None, None)
        for at in [at for at in new if at not in found]:
            same = waiting.get(mark(data[at]))
            # Beside items that were kept, an equal one in another place was made anew.
            if same and (mark is id_of or is_copied_whole or same[-1] == at):
                found[at] = left.pop(same.pop())

    places = _places_by_name(old)
    for at in [at for at in new if at not in found]:
        names = names_in(data[at])
        named = [places.get(name) for name in names.items()]
        if isinstance(data[at], list) and at in left:
            found[at] = left.pop(at)  # its own items are matched in turn
        elif isinstance(data[at], dict) and id_of(data[at]) is None:
            for place in [at, *named]:
                read = left.get(place)
                if read and isinstance(read.known, dict) and _is_of_class(new[at], read):
                    has_its_names = place in named and names == names_in(read.known)
                    if has_its_names or resembles(data[at], read.known):
                        _refuse_to_guess(new[at], at, read)
    return found


def _refuse_to_guess(item: object, at: int, removed: _Read) -> None:
    if names := removed.unknown_names():
        raise PayloadError(
            f"The entity's state cannot be written: the new {type(item).__qualname__} at `{at}` "
            "may be a changed copy of a removed item that has stored fields which this code lacks "
            f"({', '.join(sorted(names)):.200}), or another thing. Change the item in place, give "
            "it an `id` field, or drop those fields."
        )


def _content(data: Any) -> bytes:
    """A field that is None may have been left out."""
    if isinstance(data, dict):
        data = {key: part for key, part in data.items() if part is not None}
    return encoding.write(data)


def _places_by_name(old: _Read) -> dict[object, object]:
    """A name that several items have, such as a status, leads to none of them."""
    places: dict[object, object] = {}
    for at, read in old.parts.items():
        for name in names_in(read.known).items():
            places[name] = None if name in places else at
    return places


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
