"""Under which names this process has registered which code, so that a call can name the code."""

import contextlib
import inspect
import weakref
from typing import Any, NamedTuple


class Target(NamedTuple):
    name: str
    version: str | None
    """The one version under which a function is registered, if there is just one."""


_Identity = tuple[int, int]
"""Of a function and of the object that it is bound to. A method is a new object at each look-up."""


class _Holder(NamedTuple):
    """The code that was last registered under a name."""

    identity: _Identity
    own_name: str | None
    wrapped: list[_Identity]


# Nothing is noted on the function itself: wrappers copy its attributes, and objects share it.
_targets: dict[int, dict[int, set[tuple[str, Target]]]] = {}
_holders: dict[tuple[str, str], _Holder] = {}
_kept: list[object] = []
"""What has no weak references is kept alive, or other code could get its id."""


def remember(kind: str, code: object, target: Target) -> None:
    identity = function, owner = _identity(code)
    for part in (code.__func__, code.__self__) if inspect.ismethod(code) else (code,):
        try:
            weakref.finalize(part, _forget, identity).atexit = False
        except TypeError:
            _kept.append(part)
    _targets.setdefault(function, {}).setdefault(owner, set()).add((kind, target))
    wrapped = [_identity(inner) for inner in _wrapped_by(code)]
    _holders[kind, target.name] = _Holder(identity, getattr(code, "__name__", None), wrapped)


def _forget(identity: _Identity) -> None:
    function, owner = identity
    owners = _targets.get(function, {})
    for kind, target in owners.pop(owner, ()):
        holder = _holders.get((kind, target.name))
        if holder is not None and holder.identity == identity:
            _holders.pop((kind, target.name), None)
    if not owners:
        _targets.pop(function, None)


def targets_of(kind: str | None, code: object) -> set[Target]:
    """Return what the code is registered as. A method of a class stands for any object."""
    function, owner = _identity(code)
    owners = _targets.get(function, {})
    found = owners.get(owner) or (set().union(*owners.values()) if not owner else ())
    return {target for its_kind, target in found if kind is None or its_kind == kind}


def mix_up(kind: str, code: object, name: str) -> str | None:
    """Say why the own name of unregistered code would lead to other code, if it would."""
    holder = _holders.get((kind, name))
    if holder is not None and _identity(code) in holder.wrapped:
        return None
    if any(targets_of(kind, inner) for inner in _wrapped_by(code)):
        return "the function that it wraps is, and would run without it. Register the wrapper"
    if targets_of(kind, getattr(code, "__func__", None)):
        return "the same method of another object or class is. Register this one too"
    # Code that was given this name, and has another of its own, stands in on purpose.
    if holder is not None and holder.own_name == name:
        return "other code of that name is. Register this under another name"
    return None


def _identity(code: object) -> _Identity:
    return (id(code.__func__), id(code.__self__)) if inspect.ismethod(code) else (id(code), 0)


def _wrapped_by(code: Any) -> list[object]:
    layers: list[object] = []
    with contextlib.suppress(ValueError):  # it wraps itself
        layers.append(inspect.unwrap(code, stop=layers.append))
    return layers[1:]
