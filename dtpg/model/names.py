"""How a function, or a reference to one, becomes a name and the types of its payloads."""

import collections.abc
import copy
import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Generic, TypeVar

from dtpg.model import batches, payloads, registrations
from dtpg.model.annotations import signature
from dtpg.model.errors import InvalidArgumentError, PayloadError
from dtpg.model.labels import Require, checked_requirement
from dtpg.model.limits import checked_name, optional_seconds
from dtpg.model.registrations import Target
from dtpg.model.retry import RetryPolicy, stored_retry

In = TypeVar("In")
Out = TypeVar("Out")

_BATCH = "batch activity"
_cache_clearers: list[Callable[[], None]] = []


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
        require: Require | None = None,
    ) -> None:
        stored_retry(retry_policy)
        optional_seconds("timeout", timeout)
        self.name = checked_name("activity name", name)
        self.retry_policy = retry_policy
        self.timeout = timeout
        self.require = checked_requirement(require)

    def __repr__(self) -> str:
        return f"ActivityRef({self.name!r})"

    @property
    def types(self) -> tuple[Any, Any]:
        """The input's and the result's."""
        given = typing.get_args(getattr(self, "__orig_class__", None))
        return (given[0], given[1]) if given else (Any, Any)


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
    kind = None if what == "function" else what
    registered = registrations.targets_of(kind, target)
    if len(registered) == 1:
        return registered.pop()
    if not registered:
        name = own_name(what, target)
        if kind is not None and (reason := registrations.mix_up(kind, target, name)):
            raise InvalidArgumentError(
                f'This {what} "{name}" is not registered, but {reason}, or call by the name.'
            )
        return Target(name, None)
    own = {found for found in registered if found.name == getattr(target, "__name__", None)}
    if len(own) == 1:
        return own.pop()
    names = sorted({found.name for found in own or registered})
    if len(names) > 1:
        raise InvalidArgumentError(
            f"This function is registered as {' and '.join(names)}. Call it by one of the names."
        )
    return Target(names[0], None)


def get_name(fn: Callable[..., object]) -> str:
    """Return the name under which a call by this function is routed."""
    return target_of("function", fn).name


def input_decoder(
    fn: Callable[..., object], position: int = 1, otherwise: Any = Any
) -> payloads.Decoder:
    """Return the decoder of a parameter. No input gives its default, or else None."""
    parameter = _parameter(fn, position)
    annotation = parameter_annotation(fn, position)
    if is_batch(fn):  # a default is one for the whole list
        annotation = batches.input_type(annotation)
        parameter = parameter.replace(default=parameter.empty)
    decode = payloads.decoder(otherwise if annotation is Any else annotation)
    default = None if parameter.default is parameter.empty else parameter.default
    is_shared = not _is_mutable_data(default)

    def decode_input(payload: str | None, what: str) -> Any:
        if payload is None:
            return default if is_shared else copy.deepcopy(default)
        try:
            return decode(payload, what)
        except PayloadError:
            if payload == "null":  # None is passed on whatever the annotation
                return None
            raise

    return decode_input


def _is_mutable_data(value: object) -> bool:
    """Anything else, such as a marker or a client, must stay the very object that it is."""
    try:
        hash(value)
    except TypeError:
        return True
    return dataclasses.is_dataclass(type(value))


def _parameter(fn: Callable[..., object], position: int) -> inspect.Parameter:
    parameters = list(signature(fn).parameters.values())
    if position < len(parameters):
        return parameters[position]
    return inspect.Parameter("input", inspect.Parameter.POSITIONAL_ONLY)


def parameter_annotation(fn: Callable[..., object], position: int) -> Any:
    return _resolved(fn, _parameter(fn, position).annotation)


def is_batch(fn: Callable[..., object]) -> bool:
    """Whether it is registered as a batch activity, or is annotated as one."""
    if registrations.targets_of(_BATCH, fn):
        return True
    return batches.is_batch_context(_parameter(fn, _context_position(fn)).annotation)


def remember_batch(fn: Callable[..., object], target: Target) -> None:
    """That changes how its annotations are read, so what was read before is forgotten."""
    registrations.remember(_BATCH, fn, target)
    for clear in _cache_clearers:
        clear()


def _context_position(fn: Callable[..., object]) -> int:
    return int(_parameter(fn, 0).name == "self")


def _per_function(read: Callable[[Any], Out]) -> Callable[[Any], Out]:
    """Remember the answers, except for a callable object that cannot be hashed."""
    cached = functools.lru_cache(maxsize=4096)(read)
    _cache_clearers.append(cached.cache_clear)
    return lambda fn: read(fn) if type(fn).__hash__ is None else cached(fn)


def input_annotation(target: object) -> Any:
    """Return the annotation by which a call's input will be decoded, or Any if it is unknown."""
    if isinstance(target, ActivityRef):
        return target.types[0]
    return _input_annotation(target) if callable(target) else Any


@_per_function
def _input_annotation(fn: Callable[..., object]) -> Any:
    try:
        annotation = parameter_annotation(fn, _context_position(fn) + 1)
        return batches.input_type(annotation) if is_batch(fn) else annotation
    except (PayloadError, ValueError):  # the worker that hosts it reports that
        return Any


def result_annotation(fn: Callable[..., object]) -> Any:
    """Return the annotation by which a result will be decoded, or Any if it is unknown."""
    try:
        return _returned(fn)
    except PayloadError:  # a call by this function reports that
        return Any


@_per_function
def result_decoder(fn: Callable[..., object]) -> payloads.Decoder:
    return payloads.decoder(_returned(fn))


def _returned(fn: Callable[..., object]) -> Any:
    return batches.result_type(_awaited(fn)) if is_batch(fn) else _awaited(fn)


def check_batch_result(fn: Callable[..., object]) -> None:
    """Raise PayloadError if it is annotated to return anything but a list."""
    try:
        annotation = _awaited(fn)
    except PayloadError:  # a call by this function reports that
        return
    batches.result_type(annotation)


def _awaited(fn: Callable[..., object]) -> Any:
    annotation = _resolved(fn, signature(fn).return_annotation)
    match typing.get_origin(annotation), typing.get_args(annotation):
        case (collections.abc.Generator | collections.abc.Coroutine, (_, _, returned)):
            return returned
        case (collections.abc.Awaitable, (returned,)):
            return returned
    return Any if inspect.isgeneratorfunction(fn) else annotation


def _resolved(fn: Any, annotation: Any) -> Any:
    """Evaluate one annotation, so that another, imported only for type checkers, does no harm."""
    if annotation is inspect.Parameter.empty:
        return Any
    while isinstance(fn, functools.partial):
        fn = fn.func
    fn = inspect.unwrap(fn)  # a decorator may be an object, of a class from another module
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
