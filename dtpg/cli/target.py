"""Finds the worker that a command's TARGET names."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

from dtpg import Worker
from dtpg.cli import schema_option
from dtpg.model.errors import ConfigurationError
from dtpg.model.labels import parse_labels
from dtpg.worker.hosting.importing import import_file
from dtpg.worker.worker import add_labels


def split_target(target: str) -> tuple[str, str]:
    """Return the module or file, and the attribute if one is named."""
    source, colon, attribute = target.rpartition(":")
    return (source, attribute) if colon and attribute.isidentifier() else (target, "")


def load_worker(target: str, labels: list[str] | None = None) -> Worker:
    """Import a module or a file, and return the worker named after its colon or its only one."""
    source, attribute = split_target(target)
    is_module = all(source.split(".")) and Path(source).name == source
    if is_module and not source.endswith(".py"):
        module = _import_module(source)
    else:
        module = _import_file(Path(source).expanduser())

    workers = {name: value for name, value in vars(module).items() if isinstance(value, Worker)}
    if not workers:
        raise ConfigurationError(
            f"{source} has no dtpg.Worker. Make one at its top level: worker = dtpg.Worker()"
        )
    if not attribute:
        attribute = next(iter(workers)) if len(workers) == 1 else "worker"
    if attribute not in workers:
        choices = " or ".join(f"{source}:{name}" for name in workers)
        raise ConfigurationError(f'{source} has no dtpg.Worker named "{attribute}". Use {choices}')
    own, asked = workers[attribute]._schema, schema_option.given.get()
    if own and asked and own != asked:
        raise ConfigurationError(
            f'The worker in {source} is made with schema="{own}", and --schema is {asked}. '
            "Remove one of the two."
        )
    add_labels(workers[attribute], parse_labels(labels or ()))
    return workers[attribute]


def _import_module(name: str) -> ModuleType:
    # As `python -m` does. A console script does not see the current folder.
    sys.path.insert(0, str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        # A missing import inside the module is the module's fault, and needs its traceback.
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ConfigurationError(
            f'No module "{name}" is installed or in {Path.cwd()}. '
            "Give a module, module:attribute, or a file's path."
        ) from None


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ConfigurationError(
            f"{path.absolute()} is not a file. Give a module, module:attribute, or a file's path."
        )
    path = path.resolve()
    # As `python FILE` does, so that the file can import its neighbours.
    sys.path.insert(0, str(path.parent))
    # A file such as queue.py must not replace a module that is in use.
    name = f"{path.stem}_worker" if path.stem in sys.modules else path.stem
    return import_file(name, path)
