"""How a process keeps payloads at rest: its keys, its codec and its payload store."""

import os
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from dtpg.model import spools
from dtpg.model.errors import ConfigurationError

Keys = str | Sequence[str]
"""A list of keys, or one text with commas between them."""
StoreUrl = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class AtRest:
    """Each is None where it has not been chosen. It has no repr, since all may hold secrets."""

    keys: tuple[str, ...] | None = None
    store: str | None = None
    codec: object = None

    @classmethod
    def of(cls, keys: Keys | None, store: StoreUrl | None, codec: object) -> "AtRest":
        """From a constructor's arguments. A path stands for its `file://` URL."""
        if isinstance(store, os.PathLike):
            store = Path(store).absolute().as_uri()
        if not isinstance(store, str | None):
            raise ConfigurationError(
                f"payload_store must be a URL or a path, not {type(store).__name__}."
            )
        return cls(None if keys is None else _listed(keys), store and store.strip(), codec)

    def __bool__(self) -> bool:
        return not (self.keys is None and self.store is None and self.codec is None)

    def over(self, other: "AtRest") -> "AtRest":
        """Take what has not been chosen from the other."""
        return AtRest(
            other.keys if self.keys is None else self.keys,
            other.store if self.store is None else self.store,
            other.codec if self.codec is None else self.codec,
        )

    def enter(self) -> None:
        """For code that a worker calls, so that its clients and payloads follow the worker."""
        of_worker.set(self)
        spools.are_allowed.set(self.store is not None)


NOTHING = AtRest()
of_worker: ContextVar[AtRest] = ContextVar("of_worker", default=NOTHING)


def _listed(keys: object) -> tuple[str, ...]:
    listed = keys.split(",") if isinstance(keys, str) else keys
    if not isinstance(listed, list | tuple) or not all(isinstance(key, str) for key in listed):
        raise ConfigurationError(
            "encryption_keys must be a list of strings, each as `dtpg keygen` prints it."
        )
    # `docker run --env-file` and cmd.exe keep the quotes around a value.
    return tuple(key.strip().strip("'\"") for key in listed)
