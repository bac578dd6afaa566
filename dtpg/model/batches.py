"""The types of a batch activity. Its code takes and returns lists, and a call is one element."""

import collections.abc
import types
import typing
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated, Any, Protocol, TypeVar, Union, get_args, get_origin

from dtpg.model.annotations import class_of, named_by, type_name
from dtpg.model.errors import PayloadError


class HasItems(Protocol):
    """Tells a type checker a BatchContext from an ActivityContext, below the layer of both."""

    @property
    def items(self) -> Sequence[object]: ...


Context = TypeVar("Context", bound=HasItems)
In = TypeVar("In")
Out = TypeVar("Out")

BatchCode = (
    Callable[[Context, list[In]], Sequence[Out | BaseException]]
    | Callable[[Context, list[In]], Awaitable[Sequence[Out | BaseException]]]
)

_LISTS = (list, collections.abc.Sequence, collections.abc.Collection, collections.abc.Iterable)


def is_batch_context(annotation: object) -> bool:
    """It is not resolved, since the class may be imported only for type checkers."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if isinstance(annotation, str):
        return annotation.strip("'\"").rpartition(".")[2] == "BatchContext"
    is_own = isinstance(annotation, type) and annotation.__module__.startswith("dtpg.")
    return is_own and getattr(annotation, "__name__", "") == "BatchContext"


def input_type(annotation: Any) -> Any:
    """Return `In` for `list[In]`."""
    return _element(annotation, "inputs", "list[In]")


def result_type(annotation: Any) -> Any:
    """Return `Out` for `list[Out | Exception]`."""
    results = [
        member
        for listed in _members(annotation)
        for member in _members(_element(listed, "result", "list[Out | Exception]"))
        if not (isinstance(cls := class_of(member), type) and issubclass(cls, BaseException))
    ]
    return Union[tuple(results)] if results and results != [type(None)] else Any  # noqa: UP007


def _element(annotation: Any, what: str, wanted: str) -> Any:
    if get_origin(annotation) is Annotated:
        return _element(get_args(annotation)[0], what, wanted)
    if (named := named_by(annotation)) is not None:
        return _element(named, what, wanted)
    if annotation is Any or annotation is object or class_of(annotation) in _LISTS:
        return next(iter(get_args(annotation)), Any)
    raise PayloadError(
        f"A batch activity's {what} must be annotated as {wanted}, not {type_name(annotation)}."
    )


def _members(annotation: Any) -> list[Any]:
    named = named_by(annotation)
    if class_of(union := annotation if named is None else named) in (Union, types.UnionType):
        return [found for member in get_args(union) for found in _members(member)]
    return [annotation]
