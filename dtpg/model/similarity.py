"""Tells by their JSON data whether a new object is a changed copy of an old one."""

from typing import Any


def id_of(data: Any) -> str | int | None:
    found = data.get("id") if isinstance(data, dict) else None
    return found if isinstance(found, str | int) else None


def is_successor(new: Any, old: Any, *, has_moved: bool) -> bool:
    """Whether it continues the object whose field or key it has taken."""
    if not (isinstance(new, dict) and isinstance(old, dict)):
        return type(new) is type(old)
    if id_of(new) is not None and id_of(old) is not None:
        return id_of(new) == id_of(old)
    if has_moved:
        return resembles(new, old)
    return not names_in(old) or any(new.get(key) == part for key, part in old.items())


def resembles(new: dict[str, Any], old: dict[str, Any]) -> bool:
    """Whether more of the content is the same than differs."""
    # Unrelated objects share empty and false values too.
    kept = sum(bool(part) and part == old.get(key) for key, part in new.items())
    return kept > sum(new.get(key) != old.get(key) for key in {*new, *old})


def names_in(data: Any) -> dict[str, str | int]:
    """Return the fields that may say which thing an object is: its texts and its ids."""
    return {
        key: part
        for key, part in (data.items() if isinstance(data, dict) else ())
        if isinstance(part, str | int)
        and (part != "" if isinstance(part, str) else key == "id" or key.endswith(("_id", "Id")))
    }
