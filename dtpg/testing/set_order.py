"""Runs code as if in a process where sets have another order.

The order of a set of strings is fixed when Python starts, so a replay in the test's own process
would never differ by it. This compiles a copy of the code in which each loop, and each call that
reads a set in order, gets that set reversed. The application's functions that it calls are copied
in turn. The originals are never changed.
"""

import ast
import collections
import dataclasses
import functools
import inspect
import itertools
import linecache
import numbers
import sysconfig
import uuid
import warnings
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from types import BuiltinMethodType, CodeType, FunctionType, MethodType
from typing import Any

import dtpg
from dtpg.model import records
from dtpg.replay.context import OrchestrationContext
from dtpg.replay.tasks import Task

_LIBRARIES = [
    Path(dtpg.__file__).parent,
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
]
_SAME_HASH_EVERYWHERE = (numbers.Number, timedelta, uuid.UUID, Task)
_READ_FIRST_ARGUMENT = (list, tuple, iter, enumerate, sorted, collections.deque, itertools.islice)
_READ_ONLY_ARGUMENT = (min, max)
_READ_EVERY_ARGUMENT = (zip, map, filter, itertools.chain, itertools.product)
_METHODS_THAT_READ = ("join", "extend", "fromkeys")
_DUMPS = ("model_dump", "model_dump_json")


def with_sets_reversed(fn: Any) -> Any:
    """Return what to call in place of `fn`."""
    kind = type(fn)
    if kind is FunctionType:
        return _copy_of(fn)
    if kind is MethodType:
        if fn.__func__ is OrchestrationContext.map:
            return _reversing(fn, 2)
        owner = fn.__self__
        if records.is_model(type(owner)) and getattr(fn, "__name__", None) in _DUMPS:
            owner = _holding_reversed_sets(owner)
        return MethodType(with_sets_reversed(fn.__func__), owner)
    if kind is functools.partial:
        return functools.partial(with_sets_reversed(fn.func), *fn.args, **fn.keywords)
    if _is_among(fn, _READ_FIRST_ARGUMENT) or (
        kind is BuiltinMethodType and fn.__name__ in _METHODS_THAT_READ
    ):
        return _reversing(fn, 1)
    if _is_among(fn, _READ_ONLY_ARGUMENT):
        return lambda *args, **options: _reversing(fn, int(len(args) == 1))(*args, **options)
    if _is_among(fn, _READ_EVERY_ARGUMENT):
        return _reversing(fn, None)
    if type(call := inspect.getattr_static(kind, "__call__", None)) is FunctionType:
        return MethodType(_copy_of(call), fn)
    return fn


def reversed_if_set(value: Any) -> Any:
    is_set = type(value) is set or type(value) is frozenset
    return list(value)[::-1] if is_set and not all(map(_hashes_alike, value)) else value


class _ReversedSet(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(list(super().__iter__())[::-1])


class _ReversedFrozenset(frozenset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(list(super().__iter__())[::-1])


def _holding_reversed_sets(value: Any) -> Any:
    """Return a copy for pydantic to dump, since it reads sets where no loop can be rewritten."""
    kind = type(value)
    if reversed_if_set(value) is not value:
        return _ReversedSet(value) if kind is set else _ReversedFrozenset(value)
    if kind is list or kind is tuple:
        return kind(map(_holding_reversed_sets, value))
    if kind is dict:
        return {key: _holding_reversed_sets(part) for key, part in value.items()}
    if records.is_model(kind):
        value = value.model_copy()
        vars(value).update(_holding_reversed_sets(vars(value)))
    return value


def _hashes_alike(value: Any) -> bool:
    """Whether its hash, and so its place in a set, is the same in every process."""
    if isinstance(value, tuple | frozenset):
        return all(map(_hashes_alike, value))
    if dataclasses.is_dataclass(value) and type(value).__hash__ is not object.__hash__:
        return all(_hashes_alike(getattr(value, found.name)) for found in dataclasses.fields(value))
    return isinstance(value, _SAME_HASH_EVERYWHERE)


def _is_among(fn: object, functions: tuple[object, ...]) -> bool:
    return any(fn is found for found in functions)


def _reversing(fn: Callable[..., object], count: int | None) -> Callable[..., object]:
    """Return `fn` with the sets among its first `count` arguments reversed."""

    def call(*args: object, **options: object) -> object:
        read = args[:count]
        return fn(*map(reversed_if_set, read), *args[len(read) :], **options)

    return call


def _copy_of(fn: FunctionType) -> FunctionType:
    original = fn.__code__
    found = _copies_in(original.co_filename).get(
        (original.co_qualname, original.co_firstlineno), []
    )
    # Two lambdas on one line cannot be told apart.
    if len(found) != 1 or found[0].co_freevars != original.co_freevars:
        return fn
    copy = FunctionType(found[0], fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy


@functools.cache
def _copies_in(filename: str) -> dict[tuple[str, int], list[CodeType]]:
    """Return a file's functions, by name and line. A library has none, nor has missing source."""
    if any(map(Path(filename).is_relative_to, _LIBRARIES)):
        return {}
    with warnings.catch_warnings(action="ignore"):  # importing it has given them already
        try:
            tree = ast.parse("".join(linecache.getlines(filename)))
            _Reversing().visit(tree)
            module = compile(ast.fix_missing_locations(tree), filename, "exec", dont_inherit=True)
        except SyntaxError:  # it is no Python file, such as a page whose examples are run
            return {}
    copies: dict[tuple[str, int], list[CodeType]] = {}
    for code in _code_in(module):
        copies.setdefault((code.co_qualname, code.co_firstlineno), []).append(code)
    return copies


def _code_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _code_in(constant)


class _Reversing(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.For() | ast.comprehension():
                node.iter = _through(reversed_if_set, node.iter)
            case ast.Starred(ctx=ast.Load()) | ast.Assign(targets=[ast.Tuple() | ast.List()]):
                node.value = _through(reversed_if_set, node.value)
            case ast.Call():
                node.func = _through(with_sets_reversed, node.func)
        return node


def _through(fn: Callable[[Any], Any], value: ast.expr) -> ast.expr:
    # An import in place, since the copy shares its globals with the original.
    module = ast.Call(
        ast.Name("__import__", ast.Load()),
        [ast.Constant(__name__)],
        [ast.keyword("fromlist", ast.Constant(("__name__",)))],  # type: ignore[arg-type]
    )
    call = ast.Call(ast.Attribute(module, fn.__name__, ast.Load()), [value], [])
    return ast.copy_location(call, value)
