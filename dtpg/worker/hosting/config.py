"""A worker's configuration, fixed for one run."""

from typing import NamedTuple

from dtpg.model.leases import Declared
from dtpg.settings import Settings
from dtpg.worker.hosting.registry import Registry
from dtpg.worker.ledger import Capacity


class Config(NamedTuple):
    """All that a Worker was told."""

    settings: Settings
    name: str
    registry: Registry
    filtered: bool
    declared: Declared
    capacity: Capacity
    lifespan: object
