"""Finds where a payload contradicts a recorded one.

Fields may have been added or removed, and sets and mappings may be in any order.
"""

import re
import sys
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from dtpg.model import payloads, records

_SHOWN_CHARACTERS = 100
_STACK_FRAME = re.compile(r' {0,40}File "[^"\n]+", line \d+.*(\n[ \t].*)*\n?')
"""With the indented lines after it, which are source code and further frames."""
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")


class Contradiction(NamedTuple):
    """A field whose value is not the recorded one."""

    field: str
    """Its path, such as `.lines[2].sku`. Empty for the whole payload."""
    recorded: object
    given: object

    def within(self, step: str) -> "Contradiction":
        return self._replace(field=step + self.field)

    def shown(self) -> tuple[str, str]:
        """Return both values as JSON, cut short around the place where they begin to differ."""
        first, second = (msgspec.json.encode(part).decode() for part in (self.recorded, self.given))
        same = next((at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), 0)
        start = same - 20 if same > _SHOWN_CHARACTERS - 20 else 0
        return _excerpt(first, start), _excerpt(second, start)


def _excerpt(text: str, start: int) -> str:
    end = start + _SHOWN_CHARACTERS
    return f"{'...' if start else ''}{text[start:end]}{'...' if len(text) > end else ''}"


def find_contradiction(
    recorded: str | None, given: str | None, value: object
) -> Contradiction | None:
    """`value` is what `given` was encoded from. JSON alone cannot tell a set from a list."""
    old, new = payloads.decode(recorded, "recorded payload"), payloads.decode(given, "payload")
    if None in (recorded, given) and isinstance(new if recorded is None else old, dict):
        return None  # every field was added, or removed
    return _compare(old, new, value)


def fingerprint(payload: str | None) -> str:
    """Return a text that is the same for payloads that differ only in order."""
    return _unordered_text(payloads.decode(payload, "payload"), None)


def _compare(old: Any, new: Any, value: Any) -> Contradiction | None:
    value = records.unwrapped(value)
    if isinstance(old, dict) and isinstance(new, dict):
        return _compare_objects(old, new, value)
    if isinstance(old, list) and isinstance(new, list):
        if isinstance(value, set | frozenset):
            is_same = len(old) == len(new) and _has_same_members(old, new, value)
            return None if is_same else Contradiction("", old, new)
        return _compare_lists(old, new, value)
    if old == new and isinstance(old, bool) == isinstance(new, bool):
        return None
    if isinstance(old, str) and isinstance(new, str) and _is_same_failure_text(old, new):
        return None
    return Contradiction("", old, new)


def _compare_objects(old: dict[str, Any], new: dict[str, Any], value: Any) -> Contradiction | None:
    # A class may have all its fields renamed, but such a mapping has data for keys.
    if isinstance(value, Mapping) and old and new and old.keys().isdisjoint(new):
        return Contradiction("", old, new)
    for (key, part), source in zip(new.items(), _sources(new, value), strict=True):
        if key in old and (found := _compare(old[key], part, source)):
            return found.within(f".{key:.60}")
    return None


def _compare_lists(old: list[Any], new: list[Any], value: Any) -> Contradiction | None:
    if _has_stack_frame(old) and _has_stack_frame(new):
        old, new = _without_frames(old), _without_frames(new)
        value = _without_frames(value) if isinstance(value, list | tuple) else None
    has_fields = isinstance(value, msgspec.Struct) or hasattr(value, "_fields")
    if len(old) != len(new) and not has_fields:
        return Contradiction("", old, new)
    for place, parts in enumerate(zip(old, new, _sources(new, value), strict=False)):
        if found := _compare(*parts):
            return found.within(f"[{place}]")
    return None


def _sources(data: dict[str, Any] | list[Any], value: Any) -> Iterable[object]:
    """Return what each of the data's parts was encoded from, or None where that is unknown."""
    if isinstance(value, msgspec.Struct):
        fields = dict(
            zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
        )
        if isinstance(data, dict):
            return map(fields.get, data)
        has_tag = value.__struct_config__.tag is not None
        return [*[None] * has_tag, *fields.values()]
    if isinstance(data, list):
        is_parallel = isinstance(value, list | tuple | deque | set | frozenset)
        return value if is_parallel and len(value) == len(data) else [None] * len(data)
    if isinstance(value, Mapping):
        if len(value) == len(data) and not all(type(key) is str for key in value):
            return value.values()  # its keys have been turned into text
        return map(value.get, data)
    declared = getattr(type(value), "__pydantic_fields__", {})
    aliases = {field.serialization_alias: name for name, field in declared.items()}
    return [getattr(value, key if key in declared else aliases.get(key, key), None) for key in data]


def _has_same_members(old: list[Any], new: list[Any], value: Any) -> bool:
    # Trying every pair would be quadratic, so a member is first sought among those that look alike.
    shared = {*_keys_in(old)} & {*_keys_in(new)}
    alike: defaultdict[str, list[Any]] = defaultdict(list)
    for member in old:
        alike[_unordered_text(member, shared)].append(member)
    unpaired = [
        (member, source)
        for member, source in zip(new, _sources(new, value), strict=True)
        if not _take_match(alike[_unordered_text(member, shared)], member, source)
    ]
    rest = [member for members in alike.values() for member in members]
    return all(_take_match(rest, member, source) for member, source in unpaired)


def _take_match(candidates: list[Any], member: object, source: object) -> bool:
    for place, candidate in enumerate(candidates):
        if _compare(candidate, member, source) is None:
            del candidates[place]
            return True
    return False


def _keys_in(data: object) -> Iterator[str]:
    if isinstance(data, dict):
        yield from data
        data = list(data.values())
    if isinstance(data, list):
        for part in data:
            yield from _keys_in(part)


def _unordered_text(data: object, keys: Container[str] | None) -> str:
    if isinstance(data, dict):
        kept = [key for key in sorted(data) if keys is None or key in keys]
        return "{" + ",".join([f"{key!r}:{_unordered_text(data[key], keys)}" for key in kept]) + "}"
    if isinstance(data, list):
        return "[" + ",".join(sorted([_unordered_text(part, keys) for part in data])) + "]"
    return repr(_ADDRESS.sub(">", data) if isinstance(data, str) else data)


def _has_stack_frame(parts: list[object]) -> bool:
    return any(isinstance(part, str) and _STACK_FRAME.search(part) for part in parts)


def _without_frames(parts: Iterable[object]) -> list[object]:
    """Drop the indented lines of a stack trace."""
    return [part for part in parts if not (isinstance(part, str) and part.startswith("  "))]


def _is_same_failure_text(old: str, new: str) -> bool:
    """Paths, line numbers, addresses and the wording of errors change with any deploy."""
    if _STACK_FRAME.search(old) and _STACK_FRAME.search(new):
        old, new = (_STACK_FRAME.sub("", text) for text in (old, new))
    if _ADDRESS.sub(">", old) == _ADDRESS.sub(">", new):
        return True
    if (error := sys.exception()) is None:
        return False
    return any(_differs_only_in(text, old, new) for text in (repr(error), str(error)) if text)


def _differs_only_in(text: str, old: str, new: str) -> bool:
    before, found, after = new.partition(text)
    return bool(found) and old.startswith(before) and old.endswith(after)
