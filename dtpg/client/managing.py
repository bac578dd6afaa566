"""Changing an instance's course. None of it needs a worker."""

import time
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from dtpg.client.starting import new_ids
from dtpg.client.states import status_names
from dtpg.client.steps import Collect, Pause, Plan, Query, request
from dtpg.client.waiting import seconds_in
from dtpg.model import limits, payloads
from dtpg.model.envelopes import as_plain
from dtpg.model.limits import checked_instance_id
from dtpg.model.states import OrchestrationStatus, PurgeInstancesResult

_CASCADE_SECONDS = 30.0


def terminate_orchestration(
    instance_id: str, *, output: object = None, recursive: bool = True
) -> Plan[None]:
    """End the instance at once, and its descendants. No orchestrator code runs.

    Work that has not begun never does, and running activities see `ctx.cancelled`. That includes
    what an ended instance, or an earlier run of the id, has left running.
    """
    has_more = yield from request(
        "terminate",
        instance_id=checked_instance_id(instance_id),
        payload=payloads.encode(output, "output"),
        recursive=bool(recursive),
    )
    deadline = time.monotonic() + _CASCADE_SECONDS  # after which any worker finishes it
    while has_more and time.monotonic() < deadline:
        yield Pause(0.005)
        has_more = yield from request("continue_termination")


def cancel_orchestration(instance_id: str, *, reason: str | None = None) -> Plan[None]:
    """Raise OrchestrationCancelledError at the instance's current await, so that it can compensate.

    Its activities and children are cancelled first. Each request raises the error again.
    """
    yield from request("cancel", instance_id=checked_instance_id(instance_id), reason=_text(reason))


def suspend_orchestration(instance_id: str, *, reason: str | None = None) -> Plan[None]:
    """Give the instance no more turns. Activities that it has scheduled go on."""
    yield from request(
        "suspend", instance_id=checked_instance_id(instance_id), reason=_text(reason)
    )


def resume_orchestration(instance_id: str, *, reason: str | None = None) -> Plan[None]:
    """Undo `suspend_orchestration`. It does nothing to an instance that is not suspended."""
    yield from request("resume", instance_id=checked_instance_id(instance_id))


def rewind_orchestration(
    instance_id: str, *, reason: str | None = None, force: bool = False
) -> Plan[None]:
    """Reopen a failed instance, and run again the tasks whose failure it did not handle.

    It needs `force` if the instance did anything after that failure, such as a refund.
    """
    yield from request(
        "rewind",
        instance_id=checked_instance_id(instance_id),
        reason=_text(reason),
        force=bool(force),
    )


def restart_orchestration(
    instance_id: str, *, restart_with_new_instance_id: bool = False
) -> Plan[str]:
    """Run an ended instance again from its input, and return the id that it runs under."""
    old_id = checked_instance_id(instance_id)
    new_id = new_ids(1)[0] if restart_with_new_instance_id else old_id
    yield from request("restart", instance_id=old_id, new_id=new_id)
    return new_id


def purge_orchestration(instance_id: str, recursive: bool = True) -> Plan[PurgeInstancesResult]:
    """Delete an ended instance, and its ended descendants. A live or missing one counts as 0."""
    fields = {"instance_id": checked_instance_id(instance_id), "recursive": bool(recursive)}
    return (yield from _purge("purge", fields, None))


def purge_orchestrations_by(
    created_time_from: datetime | None = None,
    created_time_to: datetime | None = None,
    runtime_status: Iterable[OrchestrationStatus] | None = None,
    recursive: bool = False,
    timeout: float | timedelta | None = None,
    *,
    tenant: str | None = None,
    tags: Mapping[str, str] | None = None,
) -> Plan[PurgeInstancesResult]:
    """Delete the ended instances that match, in steps that each commit by themselves."""
    fields = {
        "created_from": limits.optional_time("created_time_from", created_time_from),
        "created_to": limits.optional_time("created_time_to", created_time_to),
        "statuses": status_names(runtime_status),
        "tenant": limits.checked_tenant(tenant),
        "tags": limits.checked_tags(tags),
        "recursive": bool(recursive),
    }
    return (yield from _purge("purge_matching", fields, timeout))


def erase_tenant(
    tenant: str, *, timeout: float | timedelta | None = None
) -> Plan[PurgeInstancesResult]:
    """Terminate and delete all that the tenant has, in steps that each commit by themselves.

    An activity that another instance has called for it fails. Entities belong to no tenant, and
    keep their state. The result is incomplete while objects that nothing refers to remain in a
    payload store that this client does not reach.
    """
    fields = {"tenant": limits.checked_name("tenant", tenant)}
    return (yield from _purge("erase_tenant", fields, timeout))


def _purge(
    operation: str, fields: Mapping[str, object], timeout: float | timedelta | None
) -> Plan[PurgeInstancesResult]:
    deadline = time.monotonic() + seconds_in(timeout)
    total, after = 0, 0
    while True:
        deleted, after = yield from request(operation, after=after, **fields)
        total += deleted
        if after is None or time.monotonic() >= deadline:
            break
    collected = yield Collect(deletes=True)
    is_complete = after is None
    if is_complete and operation == "erase_tenant":
        [(has_leftovers,)] = yield Query("select dtpg.has_undeleted_payloads($1)", (collected,))
        is_complete = not has_leftovers
    return PurgeInstancesResult(total, is_complete)


def _text(reason: str | None) -> str | None:
    return None if reason is None else as_plain(limits.storable_text(str(reason)))
