"""How a function, or a reference to one, becomes a name and a result type."""

import collections.abc
import contextlib
import functools
import inspect
import typing
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Generic, NamedTuple, TypeVar

from dtpg.model import payloads
from dtpg.model.errors import InvalidArgumentError, PayloadError
from dtpg.model.limits import checked_name, optional_seconds
from dtpg.model.retry import RetryPolicy, stored_retry

In = TypeVar("In")
Out = TypeVar("Out")

_REGISTERED = "__dtpg_registered__"


class ActivityRef(Generic[In, Out]):
    """A typed name for an activity whose code lives in another deployment.

    `call_activity` and `add_activity` take `ActivityRef[Order, Shipment]("ShipOrder")`.
    """

    def __init__(
        self,
        name: str,
        *,
        retry_policy: RetryPolicy | None = None,
        timeout: timedelta | None = None,
    ) -> None:
        stored_retry(retry_policy)
        optional_seconds("timeout", timeout)
        self.name = checked_name("activity name", name)
        self.retry_policy = retry_policy
        self.timeout = timeout

    def __repr__(self) -> str:
        return f"ActivityRef({self.name!r})"

    @property
    def types(self) -> tuple[Any, Any]:
        """The input's and the result's."""
        given = typing.get_args(getattr(self, "__orig_class__", None))
        return (given[0], given[1]) if given else (Any, Any)


class Target(NamedTuple):
    name: str
    version: str | None
    """The one version under which a function is registered, if there is just one."""


def remember_registration(fn: object, name: str, version: str | None) -> None:
    """Note it on the function, so that a call by function finds the name anywhere."""
    holder = getattr(fn, "__func__", fn)
    with contextlib.suppress(AttributeError, TypeError):
        setattr(holder, _REGISTERED, {*_registrations(holder), Target(name, version)})


def _registrations(fn: object) -> set[Target]:
    found: set[Target] = getattr(fn, "__dict__", {}).get(_REGISTERED, set())
    return found


def own_name(what: str, fn: object) -> str:
    name = getattr(fn, "__name__", None)
    if name is None or name == "<lambda>":
        raise InvalidArgumentError(f"This {what} has no name of its own. Give it one with name=.")
    return checked_name(f"{what} name", name)


@functools.lru_cache(maxsize=4096)
def _named(what: str, name: str) -> Target:
    return Target(checked_name(f"{what} name", name), None)


def target_of(what: str, target: object) -> Target:
    """Resolve what a call names: a string, or a function."""
    if type(target) is str:
        return _named(what, target)
    if not callable(target) or isinstance(target, str):
        return Target(checked_name(f"{what} name", target), None)
    registered = _registrations(getattr(target, "__func__", target))
    if len(registered) == 1:
        return next(iter(registered))
    own = {found for found in registered if found.name == getattr(target, "__name__", None)}
    if len(own) == 1:
        return own.pop()
    names = sorted({found.name for found in own or registered})
    if len(names) > 1:
        raise InvalidArgumentError(
            f"This function is registered as {' and '.join(names)}. Call it by one of the names."
        )
    return Target(names[0] if names else own_name(what, target), None)


def get_name(fn: Callable[..., object]) -> str:
    """Return the name under which a call by this function is routed."""
    return target_of("function", fn).name


def input_decoder(fn: Callable[..., object], position: int = 1) -> payloads.Decoder:
    """Return the decoder of a parameter. An absent input is None, whatever the annotation."""
    return lenient_about_absence(_parameter_annotation(fn, position))


def _parameter_annotation(fn: Callable[..., object], position: int) -> Any:
    parameters = list(inspect.signature(fn).parameters.values())[position : position + 1]
    return _resolved(fn, parameters[0].annotation) if parameters else Any


def input_annotation(target: object) -> Any:
    """Return the annotation by which a call's input will be decoded, or Any if it is unknown."""
    if isinstance(target, ActivityRef):
        return target.types[0]
    return _input_annotation(target) if callable(target) else Any


@functools.lru_cache(maxsize=4096)
def _input_annotation(fn: Callable[..., object]) -> Any:
    try:
        return _parameter_annotation(fn, 1)
    except (PayloadError, ValueError):  # the worker that hosts it reports that
        return Any


def lenient_about_absence(annotation: Any) -> payloads.Decoder:
    decode = payloads.decoder(annotation)
    if decode is payloads.decode:
        return decode
    return lambda payload, what: None if payload in (None, "null") else decode(payload, what)


@functools.lru_cache(maxsize=4096)
def result_decoder(fn: Callable[..., object]) -> payloads.Decoder:
    annotation = _resolved(fn, inspect.signature(fn).return_annotation)
    match typing.get_origin(annotation), typing.get_args(annotation):
        case (collections.abc.Generator | collections.abc.Coroutine, (_, _, returned)):
            annotation = returned
        case (collections.abc.Awaitable, (returned,)):
            annotation = returned
        case _ if inspect.isgeneratorfunction(fn):
            annotation = Any
    return payloads.decoder(annotation)


def _resolved(fn: Any, annotation: Any) -> Any:
    """Evaluate one annotation, so that another, imported only for type checkers, does no harm."""
    if annotation is inspect.Parameter.empty:
        return Any
    while isinstance(fn, functools.partial):
        fn = fn.func
    fn = inspect.unwrap(fn if inspect.isroutine(fn) else type(fn).__call__)

    def holder() -> None: ...

    holder.__annotations__ = {"value": annotation}
    try:
        enclosing = inspect.getclosurevars(fn).nonlocals
    except (TypeError, ValueError):
        enclosing = {}
    try:
        hints = typing.get_type_hints(
            holder, getattr(fn, "__globals__", {}), enclosing, include_extras=True
        )
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise PayloadError(
            f"The annotation {annotation!r} of {fn.__qualname__} cannot be resolved: {error}. "
            "Payloads are decoded by it, so import it at the top of the module."
        ) from None
    return Any if hints["value"] is type(None) else hints["value"]
