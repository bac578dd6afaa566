"""Who an SDK's worker is and what it asks for, from its GetWorkItems call."""

import hashlib
import uuid
from collections.abc import Mapping
from urllib.parse import unquote

import msgspec

from dtpg.gateway.stubs import pb
from dtpg.model import limits
from dtpg.model.entities import entity_name
from dtpg.model.filters import Kind
from dtpg.model.labels import parse_labels
from dtpg.model.leases import Declared, Registration
from dtpg.worker.ledger import Capacity

_DEFAULT_SLOTS = 100
"""For each kind whose concurrency the worker leaves unsaid."""


def capacity_of(request: pb.GetWorkItemsRequest) -> Capacity:
    declared = (
        request.maxConcurrentOrchestrationWorkItems,
        request.maxConcurrentActivityWorkItems,
        request.maxConcurrentEntityWorkItems,
    )
    orchestrations, activities, entities = (n if n > 0 else _DEFAULT_SLOTS for n in declared)
    return Capacity(orchestrations, activities, entities)


def registration_of(
    request: pb.GetWorkItemsRequest, headers: Mapping[str, str], peer: str
) -> Registration:
    declared = _declared(request.workItemFilters)
    is_filtered = any(declared.values())  # .NET sends an empty message when it has no filters
    host, pid = unquote(peer).partition(":")[2].rpartition(":")[0], None
    match headers.get("workerid", "").replace(",", ":").split(":"):
        case [machine, process, _] if process.isdecimal() and len(process) < 10:
            host, pid = limits.storable_text(machine, 255), int(process)
    name = headers.get("dtpg-worker-name") or _default_name(headers, declared, is_filtered)
    # Java and Go declare slots for entities if they can run them, and else never answer one.
    lacks_entities = request.maxConcurrentEntityWorkItems <= 0 and any(
        agent in headers.get("user-agent", "") for agent in ("grpc-java", "grpc-go")
    )
    return Registration(
        str(uuid.uuid4()),
        name,
        host,
        pid,
        is_filtered,
        declared,
        True,
        lacks_entities,
        labels=parse_labels([headers.get("dtpg-labels", "")]),
    )


def _default_name(headers: Mapping[str, str], declared: Declared, is_filtered: bool) -> str:
    """Replicas share a name, and workers that host different things do not."""
    agent = headers.get("x-user-agent", "").partition("/")[0].strip()[:100] or "durabletask"
    if not is_filtered:
        return agent
    digest = hashlib.sha256(msgspec.json.encode(declared, order="sorted")).hexdigest()
    return f"{agent}-{digest[:6]}"


def _declared(filters: pb.WorkItemFilters) -> Declared:
    declared: Declared = {"orchestration": {}, "activity": {}, "entity": {}}
    versioned: list[tuple[Kind, pb.OrchestrationFilter | pb.ActivityFilter]] = [
        *(("orchestration", found) for found in filters.orchestrations),
        *(("activity", found) for found in filters.activities),
    ]
    for kind, found in versioned:
        name = limits.checked_name(f"{kind} name", found.name)
        versions = set(map(limits.checked_version, found.versions))
        earlier = declared[kind].get(name)
        takes_all = not versions or earlier == []
        declared[kind][name] = [] if takes_all else sorted(versions.union(earlier or ()))
    declared["entity"] = {entity_name(found.name): [] for found in filters.entities}
    return declared
