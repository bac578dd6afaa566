"""Under which names this process has registered which code, so that a call can name the code."""

import contextlib
import inspect
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple


class Target(NamedTuple):
    """The name and version by which a call is routed."""

    name: str
    version: str | None
    """The one version under which a function is registered, if there is just one."""


_Identity = tuple[int, int]
"""Of a function and of the object that it is bound to. A method is a new object at each look-up."""


CodeNamed = Callable[[str, str], list[object]]
"""Gives the code that one worker hosts under a kind and a name."""

own_worker: ContextVar[CodeNamed] = ContextVar("own_worker")
"""Set for an orchestrator, whose calls must not depend on other workers in the process."""
running_workers: list[CodeNamed] = []

# Nothing is noted on the function itself: wrappers copy its attributes, and objects share it.
_targets: dict[int, dict[int, set[tuple[str, Target]]]] = {}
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


def _forget(identity: _Identity) -> None:
    function, owner = identity
    owners = _targets.get(function, {})
    owners.pop(owner, None)
    if not owners:
        _targets.pop(function, None)


def targets_of(kind: str | None, code: object) -> set[Target]:
    """Return what the code is registered as. A method of a class stands for any object."""
    function, owner = _identity(code)
    owners = _targets.get(function, {})
    found = owners.get(owner, set())
    if not found and not inspect.ismethod(code):
        found = found.union(*list(owners.values()))
    return {target for its_kind, target in found if kind is None or its_kind == kind}


def mix_up(kind: str, code: object, name: str) -> str | None:
    """Say why the own name of unregistered code would lead to other code, if it would."""
    own = own_worker.get(None)
    workers = [own] if own else list(running_workers)
    holders = [found for code_named in workers for found in code_named(kind, name)]
    if any(_identity(code) in map(_identity, _wrapped_by(holder)) for holder in holders):
        return None
    if any(targets_of(kind, inner) for inner in _wrapped_by(code)):
        return "the function that it wraps is, and would run without it. Register the wrapper"
    # Code that was given this name, and has another of its own, stands in on purpose.
    if any(getattr(holder, "__name__", None) == name for holder in holders):
        return "other code of that name is. Register this under another name"
    return None


def _identity(code: object) -> _Identity:
    return (id(code.__func__), id(code.__self__)) if inspect.ismethod(code) else (id(code), 0)


def _wrapped_by(code: Any) -> list[object]:
    layers: list[object] = []
    if not hasattr(code, "__wrapped__"):
        return layers
    with contextlib.suppress(ValueError):  # it wraps itself
        layers.append(inspect.unwrap(code, stop=layers.append))
    return layers[1:]
