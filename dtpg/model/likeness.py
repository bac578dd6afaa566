"""Tells by their JSON data whether a new object is a changed copy of an old one."""

import enum
from typing import Any


class Likeness(enum.IntEnum):
    OTHER = 0
    UNCLEAR = 1
    UNNAMED = 2
    """Nothing names either of them, so only their places can tell."""
    SAME = 3


def likeness(new: Any, old: Any) -> Likeness:
    if type(new) is not type(old):
        return Likeness.OTHER
    if not isinstance(new, dict):
        return Likeness.UNNAMED
    if new.get("id") is not None and old.get("id") is not None:
        return Likeness.SAME if new["id"] == old["id"] else Likeness.OTHER
    ours, theirs = names_in(new), names_in(old)
    shared = ours.keys() & theirs.keys()
    if all(ours[key] == theirs[key] for key in shared):
        return Likeness.SAME if shared else Likeness.UNNAMED
    return _by_content(new, old, has_same_name=bool(ours.items() & theirs.items()))


def _by_content(new: dict[str, Any], old: dict[str, Any], *, has_same_name: bool) -> Likeness:
    # Unrelated objects share empty and false values too.
    kept = sum(bool(part) and part == old.get(key) for key, part in new.items())
    changed = sum(new.get(key) != old.get(key) for key in {*new, *old})
    if kept > changed:
        return Likeness.SAME if has_same_name else Likeness.UNCLEAR
    return Likeness.UNCLEAR if kept == changed and has_same_name else Likeness.OTHER


def names_in(data: Any) -> dict[str, str | int]:
    """Return the fields that may say which thing an object is: its texts and its ids."""
    return {
        key: part
        for key, part in (data.items() if isinstance(data, dict) else ())
        if isinstance(part, str | int)
        and (part != "" if isinstance(part, str) else key == "id" or key.endswith(("_id", "Id")))
    }
