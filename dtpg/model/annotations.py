"""Reads annotations, and marks the classes in them that pydantic would refuse or misread."""

import dataclasses
import functools
import inspect
import sys
import types
import typing
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import msgspec
from pydantic_core import core_schema

from dtpg.model import records

if sys.version_info >= (3, 14):
    import annotationlib

    # An annotation may name what is imported only for type checkers.
    signature = functools.partial(
        inspect.signature, annotation_format=annotationlib.Format.FORWARDREF
    )
else:
    signature = inspect.signature

MARK = "dtpg_annotation"
_BUILTINS = (list, dict, set, frozenset, tuple, str, int, float, bytes)
_LIBRARIES = ("builtins", "collections", "typing", "pydantic")


@dataclasses.dataclass(frozen=True, eq=False)
class _Marked:
    """Makes pydantic leave a class's schema to `schemas`."""

    annotation: Any

    def __get_pydantic_core_schema__(self, _source: Any, _handler: Any) -> Any:
        return core_schema.is_instance_schema(object, metadata={MARK: self.annotation})


def marked(annotation: Any, visiting: frozenset[Any] = frozenset()) -> Any:
    """Return the annotation for pydantic: the same object, if no class in it needs a mark."""
    cls, arguments = class_of(annotation), get_args(annotation)
    if get_origin(annotation) is Annotated:
        inner = marked(arguments[0], visiting)
        return annotation if inner is arguments[0] else Annotated[inner, *arguments[1:]]
    if get_origin(annotation) is typing.Literal:
        return annotation
    if (named := named_by(annotation)) is not None and annotation not in visiting:
        inner = marked(named, visiting | {annotation})
        return annotation if inner is named else inner
    if isinstance(cls, type) and cls not in visiting and _needs_mark(annotation, visiting | {cls}):
        return Annotated[object, _Marked(annotation)]
    inner = tuple(marked(argument, visiting) for argument in arguments)
    if all(new is old for new, old in zip(inner, arguments, strict=True)):
        return annotation
    return Union[inner] if cls is types.UnionType else cls[inner]  # noqa: UP007


def named_by(annotation: Any) -> Any:
    """Return what a NewType or a `type` statement stands for."""
    if isinstance(annotation, typing.NewType):
        return annotation.__supertype__
    return annotation.__value__ if type(annotation).__name__ == "TypeAliasType" else None


def _needs_mark(annotation: Any, visiting: frozenset[Any]) -> bool:
    cls = class_of(annotation)
    if hasattr(cls, "__get_pydantic_core_schema__") or records.is_pydantic_record(cls):
        return False
    if is_unknown_to_pydantic(cls) or builtin_base(annotation) is not None:
        return True
    if not (dataclasses.is_dataclass(cls) or _is_typed_dict(cls) or is_named_tuple(cls)):
        return False
    # Before Python 3.12, pydantic takes only the TypedDict of typing_extensions.
    if typing.is_typeddict(cls) and not hasattr(typing, "TypeAliasType"):
        return True
    try:
        parts = field_types(annotation).values()
    except NameError:  # pydantic may resolve it, or else names it
        return False
    return is_misread(cls) or any(marked(part, visiting) is not part for part in parts)


def is_unknown_to_pydantic(cls: Any) -> bool:
    is_struct = isinstance(cls, type) and issubclass(cls, msgspec.Struct)
    return is_struct or hasattr(cls, "__attrs_attrs__")


def is_misread(cls: Any) -> bool:
    """pydantic drops a field that `__init__` does not take, and the arguments of a generic base."""
    if dataclasses.is_dataclass(cls) and not all(field.init for field in dataclasses.fields(cls)):
        return True
    bases = getattr(cls, "__orig_bases__", ())
    return any(get_origin(base) not in (None, typing.Generic) for base in bases)


def is_named_tuple(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def _is_typed_dict(cls: Any) -> bool:
    return hasattr(cls, "__required_keys__")


def class_of(annotation: Any) -> Any:
    return get_origin(annotation) or annotation


def builtin_base(annotation: Any) -> Any:
    """Return `list[str]` for a user's `class Tags(list[str])`, and None for other classes."""
    cls = class_of(annotation)
    if not issubclass(cls, _BUILTINS) or cls.__module__.partition(".")[0] in _LIBRARIES:
        return None
    if _is_typed_dict(cls) or is_named_tuple(cls) or hasattr(cls, "__members__"):
        return None
    base = next(base for base in _bases(annotation) if issubclass(class_of(base), _BUILTINS))
    return builtin_base(base) or base


def field_types(annotation: Any) -> dict[str, Any]:
    """Return the annotation of each field, with the type arguments of the class and its bases."""
    cls = class_of(annotation)
    hints, bound = _hints(cls), _type_arguments(annotation)
    found = {name: _substituted(hint, bound) for name, hint in hints.items()}
    own = () if _is_typed_dict(cls) else inspect.get_annotations(cls)
    for base in reversed(_bases(annotation)):
        parent = class_of(base)
        if _is_typed_dict(parent) or records.field_names(parent) is not None:
            declared = _hints(parent)
            found |= {
                name: hint
                for name, hint in field_types(base).items()
                if name not in own and hints.get(name) == declared[name]
            }
    return found


def _hints(cls: type) -> dict[str, Any]:
    try:
        hints = typing.get_type_hints(cls, include_extras=True)
    except NameError:  # a class inside a function may name itself
        hints = typing.get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    names = records.field_names(cls)
    return {name: _unqualified(hints[name]) for name in hints if names is None or name in names}


def optional_keys(typed_dict: Any) -> set[str]:
    """Postponed annotations hide `Required` and `NotRequired` from the class itself."""
    hints = typing.get_type_hints(
        typed_dict, localns={typed_dict.__name__: typed_dict}, include_extras=True
    )
    said = {name: get_origin(hint) for name, hint in hints.items()}
    optional = {name for name in typed_dict.__optional_keys__ if said[name] is not typing.Required}
    return optional | {name for name in said if said[name] is typing.NotRequired}


def _unqualified(hint: Any) -> Any:
    if getattr(get_origin(hint), "__name__", "") in (
        "Required",
        "NotRequired",
        "ReadOnly",
        "Final",
    ):
        return _unqualified(get_args(hint)[0])
    return hint


def _bases(annotation: Any) -> list[Any]:
    cls, bound = class_of(annotation), _type_arguments(annotation)
    bases = cls.__dict__.get("__orig_bases__", cls.__bases__)
    usable = (
        b for b in bases if isinstance(class_of(b), type) and class_of(b) is not typing.Generic
    )
    return [_substituted(base, bound) for base in usable]


def _type_arguments(annotation: Any) -> dict[Any, Any]:
    cls = class_of(annotation)
    inherited = (getattr(base, "__parameters__", ()) for base in getattr(cls, "__orig_bases__", ()))
    variables = getattr(cls, "__parameters__", None) or dict.fromkeys(sum(inherited, ()))
    return dict(zip(variables, get_args(annotation), strict=False))


def _substituted(hint: Any, bound: dict[Any, Any]) -> Any:
    if isinstance(hint, TypeVar):
        return bound.get(hint, hint)
    variables = getattr(hint, "__parameters__", ()) if get_origin(hint) else ()
    if not bound or not variables:
        return hint
    return hint[tuple(bound.get(variable, variable) for variable in variables)]


def outer_classes(annotation: Any) -> tuple[type, ...]:
    """Return the classes of which a value under this annotation is an instance."""
    cls, arguments = class_of(annotation), get_args(annotation)
    if cls is Annotated:
        return outer_classes(arguments[0])
    if cls is Union or cls is types.UnionType:
        return tuple(found for member in arguments for found in outer_classes(member))
    if not isinstance(cls, type) or cls is Any or typing.Protocol in cls.__bases__:
        return (object,)
    if _is_typed_dict(cls):
        return (dict,)
    if cls in records.COLLECTIONS:  # one is converted to another, and its items must still arrive
        return records.COLLECTIONS
    return (float, int) if cls is float else (records.origin(cls),)


def type_name(annotation: Any) -> str:
    is_plain = isinstance(annotation, type) and get_origin(annotation) is None
    return annotation.__qualname__ if is_plain else str(annotation)
