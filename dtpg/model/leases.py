"""What a worker and sql/functions/leases.sql say to each other."""

import msgspec

from dtpg.model.exchange import Cursor, Report
from dtpg.model.filters import Kind
from dtpg.model.labels import MissingLabel

Declared = dict[Kind, dict[str, list[str]]]
"""A worker's filters: each name's versions, or an empty list for all."""
Unhosted = tuple[Kind, str, str, MissingLabel | None]
"""A route whose work no worker may take, and the label that it waits for, if any."""


class Registration(msgspec.Struct):
    """What a worker says of itself to get a lease."""

    request_id: str
    name: str
    host: str
    pid: int | None
    filtered: bool
    filters: Declared
    sdk: bool = False
    """A worker of Microsoft's SDKs, behind the gateway."""
    lacks_entities: bool = False
    """An unfiltered one of those, whose SDK would drop an entity's work item."""
    operations: dict[str, list[str]] = {}
    """Those of each entity class."""
    labels: dict[str, str] = {}
    backend_pid: int | None = None
    """As in a beat."""
    succeeds: str | None = None
    """The request id of the lease that this worker has lost."""


class Lease(msgspec.Struct):
    """A worker's right to hold work, and the channels on which its work is announced."""

    worker_id: int
    epoch: int
    request_id: str
    channels: dict[str, tuple[Kind, str]]


class Beat(msgspec.Struct, omit_defaults=True):
    """One heartbeat: it renews the lease, and may ask for a look for work."""

    request_id: str
    backend_pid: int
    """As the connection reports it. A pooler reports one of its own."""
    first: bool = False
    look: bool = False
    polling: bool = False
    find_unhosted: bool = False
    """Asks for the routes that have work and no worker."""
    running: list[Report] = []
    draining: bool = False
    """The worker claims no more, so what waits for it alone must fail."""


class BeatReply(msgspec.Struct):
    """The scheduler's answer to a heartbeat or a poll."""

    due_in: float
    ready: list[tuple[Cursor, str]] | None
    """After a look: each queue that has work for this worker, and its channel."""
    unhosted: list[Unhosted] | None = None
    busy_for: float = 0.0
    """For how many seconds only the worker's renewer had kept the lease."""
    orphans: bool = False
    """A worker that seems dead holds work, or has it pinned, that counts as this one's demand."""
    tenants_wait: bool = False
    """Instances wait for this worker in a queue that has tenants."""
    unwanted: list[Report] | None = None
    """Those of the running activities that were cancelled, timed out or taken away."""
