"""A worker's configuration, fixed for one run."""

from typing import NamedTuple

from dtpg.model.filters import Kind
from dtpg.model.leases import Declared
from dtpg.settings import Settings
from dtpg.worker.hosting.registry import Registry


class Config(NamedTuple):
    """All that a Worker was told."""

    settings: Settings
    name: str
    registry: Registry
    filtered: bool
    declared: Declared
    slots: dict[Kind, int]
    lifespan: object
