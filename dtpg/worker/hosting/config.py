"""A worker's configuration, fixed for one run."""

from typing import NamedTuple

from dtpg.model.filters import Kind
from dtpg.model.leases import Declared
from dtpg.settings import Settings
from dtpg.worker.hosting.registry import Hosted, Registry


class Config(NamedTuple):
    """All that a Worker was told."""

    settings: Settings
    name: str
    registry: Registry
    filtered: bool
    declared: Declared
    slots: dict[Kind, int]
    lifespan: object
    labels: dict[str, str]

    def process_activities(self) -> list[Hosted]:
        """Those that run in child processes, and that the filters let this worker take."""
        taken = self.declared["activity"]
        return [hosted for hosted in self.registry if hosted.is_process and hosted.name in taken]

    def lifespan_of(self, hosted: Hosted) -> object:
        """An included worker without one shares this worker's."""
        return self.lifespan if hosted.lifespan is None else hosted.lifespan
