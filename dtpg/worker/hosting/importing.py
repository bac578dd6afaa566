"""Carries code to a child process, which imports it by name, and refuses what it could not."""

import importlib.util
import inspect
import io
import pickle
import sys
import threading
import traceback
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from dtpg.model.errors import ConfigurationError

_GUARD = '`if __name__ == "__main__":`'
_is_unpacking = threading.Event()


class Source(NamedTuple):
    """Where the worker got a module from."""

    file: str
    spec_name: str | None
    """The name under which it is imported, which a script lacks."""


class Packed(NamedTuple):
    """Pickled objects, and the modules that they refer to."""

    pickled: bytes
    sources: dict[str, Source]


class _Pickler(pickle.Pickler):
    """Notes the module of everything that it pickles."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: list[str] = []

    def reducer_override(self, found: object) -> Any:
        self.modules.append(getattr(found, "__module__", ""))
        return NotImplemented


def check_definition(code: object, subject: str) -> None:
    """Refuse what can be told at registration, when a decorated function has no name yet."""
    while isinstance(code, partial):
        code = code.func
    name = getattr(code, "__qualname__", type(code).__qualname__)
    if "<lambda>" in name or "<locals>" in name:
        what = "is a lambda" if "<lambda>" in name else "is defined inside a function"
        raise ConfigurationError(
            f"{subject} {what}, so a child process cannot import it. Define it with `def` at the "
            "top level of a module, and bind any arguments with functools.partial."
        )
    if getattr(code, "__module__", None) == "__main__":
        _check_main(subject)


def pack(objects: object, subject: str) -> Packed:
    pickler = _Pickler(buffer := io.BytesIO())
    try:
        pickler.dump(objects)
    except Exception as error:
        raise ConfigurationError(
            f"{subject} cannot be passed to a child process: {error}. Give a function that is at "
            "the top level of a module under its own name, with dtpg's decorator outermost."
        ) from None
    if "__main__" in pickler.modules:
        _check_main(subject)
    sources = {name: _source_of(name) for name in pickler.modules}
    return Packed(buffer.getvalue(), {name: found for name, found in sources.items() if found})


def _source_of(name: str) -> Source | None:
    module = sys.modules.get(name)
    file, spec = getattr(module, "__file__", None), getattr(module, "__spec__", None)
    return Source(file, spec and spec.name) if file and Path(file).is_file() else None


def _check_main(subject: str) -> None:
    if (source := _source_of("__main__")) is None:
        raise ConfigurationError(
            f"{subject} is defined in a notebook, at a prompt or elsewhere that a child process "
            "cannot import. Move it to a .py file, and import it from there."
        )
    # Found here, the mistake does not make each child do all that the script does.
    if b"__main__" not in Path(source.file).read_bytes():
        raise ConfigurationError(
            f"{subject} is defined in {source.file}, which each child process imports, and so "
            f"would run again. Start the worker, and do the script's other work, under {_GUARD}."
        )


def check_not_imported_by_child() -> None:
    """A worker that a child starts as it imports a module would start children of its own."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        # multiprocessing imports the main module again under this name.
        is_for_child = _is_unpacking.is_set() or frame.f_globals.get("__name__") == "__mp_main__"
        if is_for_child and frame.f_code.co_name == "<module>":
            raise RuntimeError(
                f"A child process imported {frame.f_code.co_filename}, which would "
                f"start another worker. Start the worker under {_GUARD}."
            )


def unpack(packed: Packed) -> Any:
    """In the child: import the modules, and return the objects."""
    _is_unpacking.set()
    try:
        if (main := packed.sources.get("__main__")) is not None:
            _import_main(main)
        for name, source in packed.sources.items():
            if name not in sys.modules and not _is_on_path(name, source):
                import_file(name, Path(source.file))
        return pickle.loads(packed.pickled)
    except AttributeError as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is None:  # from pickle
            error.add_note(f"Define it at the top level of its module, and not under {_GUARD}.")
        raise
    finally:
        _is_unpacking.clear()


def _import_main(source: Source) -> None:
    """Under the name that multiprocessing uses, so that the script's guard keeps its work out."""
    module = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__mp_main__")
    module.__file__ = source.file
    if source.spec_name is not None:  # it was run with `python -m`, and may import from its package
        module.__spec__ = ModuleSpec(source.spec_name, None, origin=source.file)
    exec(compile(Path(source.file).read_bytes(), source.file, "exec"), vars(module))


def _is_on_path(name: str, source: Source) -> bool:
    """One is not if `dtpg worker` or pytest has loaded it from its file."""
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError:
        return False
    # Finding it has imported its package, which may have imported it.
    return name in sys.modules or (spec is not None and spec.origin == source.file)


def import_file(name: str, path: Path) -> ModuleType:
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
