"""Which work items a worker takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["orchestration", "activity", "entity"]


@dataclass(frozen=True)
class OrchestrationWorkItemFilter:
    """Selects an orchestration by its name and versions."""

    name: str
    versions: Sequence[str] = field(default_factory=list)
    """Empty for every version that the worker has registered. `""` is the unversioned one."""


@dataclass(frozen=True)
class ActivityWorkItemFilter:
    """Selects an activity by its name and versions."""

    name: str
    versions: Sequence[str] = field(default_factory=list)
    """Empty for every version that the worker has registered. `""` is the unversioned one."""


@dataclass(frozen=True)
class EntityWorkItemFilter:
    """Selects an entity by its name."""

    name: str


@dataclass(frozen=True)
class WorkItemFilters:
    """A part of what a worker has registered. An empty list means none of that kind."""

    orchestrations: Sequence[str | OrchestrationWorkItemFilter] = field(default_factory=list)
    activities: Sequence[str | ActivityWorkItemFilter] = field(default_factory=list)
    entities: Sequence[str | EntityWorkItemFilter] = field(default_factory=list)
