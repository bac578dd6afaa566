"""What a client reads about orchestrations, routes and workers."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, TypeVar, overload

from dtpg.model import payloads
from dtpg.model.errors import OrchestrationStateError
from dtpg.model.failures import FailureDetails, OrchestrationFailedError
from dtpg.model.filters import Kind
from dtpg.model.labels import MissingLabel, UnmetRequirement
from dtpg.model.stuck import StuckWork

T = TypeVar("T")


class OrchestrationStatus(enum.Enum):
    """Where an instance stands in its life."""

    RUNNING = 0
    COMPLETED = 1
    CONTINUED_AS_NEW = 2  # never reported: the next execution is Running at once
    FAILED = 3
    TERMINATED = 5
    PENDING = 6
    SUSPENDED = 7

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, slots=True)
class Wait:
    """One thing that an instance waits for."""

    kind: str
    """`activity`, `orchestration`, `entity`, `lock`, `timer` or `event`."""
    name: str | None
    version: str | None
    since: datetime
    state: str
    """`pending`, `running`, `limited`, `delayed` (until its time or next attempt), `suspended`."""
    until: datetime | None
    """When it is due, is tried again, or times out."""
    attempt: int | None
    last_failure: FailureDetails | None
    instance_id: str | None
    """Of a child or an entity. An orchestration with none is this instance's own next turn."""
    live_workers: int | None
    """Those that may take it, by its name, its labels and its pin."""
    require: dict[str, list[str]] = field(default_factory=dict, hash=False)
    pinned_to: int | None = None
    """The id of the worker that `same_worker_as` chose."""
    missing_label: MissingLabel | None = None


@dataclass(frozen=True, slots=True)
class OrchestrationState:
    """An instance as it was when a client read it."""

    instance_id: str
    name: str
    version: str | None
    runtime_status: OrchestrationStatus
    created_at: datetime
    last_updated_at: datetime
    serialized_input: str | None
    serialized_output: str | None
    serialized_custom_status: str | None
    failure_details: FailureDetails | None
    tags: dict[str, str]
    parent_instance_id: str | None
    stalled_reason: str | None
    """Set while the deployed code does not match the instance's history."""
    waiting_on: list[Wait]
    """Oldest first, and at most a hundred of a kind."""
    suspended_reason: str | None = None
    priority: int = 0
    unread_events: dict[str, int] = field(default_factory=dict)
    """Once it has ended: how many events of each name were accepted and never read."""
    require: dict[str, list[str]] = field(default_factory=dict)
    """For each label that its workers need, the values of which they must have one."""
    tenant: str | None = None
    _unfetched: tuple[str, ...] = field(default=(), repr=False, compare=False)

    @overload
    def get_input(self, expected_type: None = None) -> Any: ...
    @overload
    def get_input(self, expected_type: type[T]) -> T | None: ...
    def get_input(self, expected_type: Any = None) -> Any:
        return self._decode(self.serialized_input, expected_type, "input")

    @overload
    def get_output(self, expected_type: None = None) -> Any: ...
    @overload
    def get_output(self, expected_type: type[T]) -> T | None: ...
    def get_output(self, expected_type: Any = None) -> Any:
        return self._decode(self.serialized_output, expected_type, "output")

    @overload
    def get_custom_status(self, expected_type: None = None) -> Any: ...
    @overload
    def get_custom_status(self, expected_type: type[T]) -> T | None: ...
    def get_custom_status(self, expected_type: Any = None) -> Any:
        return self._decode(self.serialized_custom_status, expected_type, "custom status")

    def raise_if_failed(self) -> None:
        if self.failure_details is not None:
            raise OrchestrationFailedError(
                f"Orchestration '{self.instance_id}' failed: {self.failure_details.message}",
                self.failure_details,
            )

    def _decode(self, payload: str | None, expected_type: Any, what: str) -> Any:
        if what in self._unfetched:
            raise OrchestrationStateError(
                f'The {what} of "{self.instance_id}" was not fetched. Pass fetch_payloads=True, '
                "or fetch_inputs_and_outputs=True in a query."
            )
        return None if payload is None else payloads.decoder(expected_type)(payload, what)


@dataclass(frozen=True)
class OrchestrationQuery:
    """Which instances `get_all_orchestration_states` returns. Every given field must match."""

    created_time_from: datetime | None = None
    created_time_to: datetime | None = None
    """Exclusive."""
    runtime_status: Sequence[OrchestrationStatus] | None = None
    max_instance_count: int | None = None
    """The size of the pages in which they are read. To get fewer, use `limit`."""
    fetch_inputs_and_outputs: bool = False
    instance_id_prefix: str | None = None
    name: str | None = None
    version: str | None = None
    """`""` for the unversioned."""
    tags: Mapping[str, str] | None = None
    stalled: bool | None = None
    limit: int | None = None
    after: str | None = None
    """The id of the previous page's last instance."""
    tenant: str | None = None


@dataclass(frozen=True)
class PurgeInstancesResult:
    """How much a purge has deleted, and whether that was all that matched."""

    deleted_instance_count: int
    is_complete: bool


@dataclass(frozen=True, slots=True)
class RouteBacklog:
    """A row of the view `dtpg.backlog`."""

    kind: Kind
    name: str
    version: str | None
    pending: int
    running: int
    oldest_pending_at: datetime | None
    live_workers: int
    last_worker_seen_at: datetime | None
    """None if no worker ever hosted it, so that the name is probably misspelled."""
    limited: int
    """Of the pending, those that a limit holds back."""
    other_engine: int
    """Of the pending, instances whose history is of the other engine, SDK or native."""
    stuck: int = 0
    """Slots held by code that cannot be stopped. See `WorkerInfo.stuck`."""
    stuck_since: datetime | None = None
    unmet: int = 0
    """Of the pending, those whose requirement no live host meets."""
    unmet_requirements: list[UnmetRequirement] = field(default_factory=list, hash=False)
    """The hundred of those that have waited longest."""


@dataclass(frozen=True, slots=True)
class TenantBacklog:
    """A row of the view `dtpg.tenant_backlog`."""

    tenant: str | None
    kind: Kind
    name: str
    pending: int
    running: int
    limited: int
    """Of the pending, those that the tenant's limit holds back."""
    oldest_pending_at: datetime | None


@dataclass(frozen=True, slots=True)
class DeclaredFilter:
    """A name that a worker takes work for."""

    kind: Kind
    name: str
    versions: list[str]
    """Empty for every version."""


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """A row of the view `dtpg.workers`."""

    worker_id: int
    name: str
    host: str | None
    pid: int | None
    started_at: datetime
    last_seen_at: datetime
    live: bool
    filtered: bool
    filters: list[DeclaredFilter]
    running: int
    listening: bool
    """False if it polls, since notifications do not reach it."""
    sdk: bool
    stuck: list[StuckWork] = field(default_factory=list)
    unresponsive_since: datetime | None = None
    """Set while its code holds the GIL, and only its renewer renews its lease."""
    labels: dict[str, str] = field(default_factory=dict)
