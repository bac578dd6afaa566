"""The calls with which a client changes something, each as a plan of dtpg/client."""

import uuid
from typing import Any

from google.protobuf.unknown_fields import UnknownFieldSet

from dtpg.client import managing, starting
from dtpg.client.states import read_row
from dtpg.client.steps import Plan, request
from dtpg.gateway import wire
from dtpg.gateway.actions import operation
from dtpg.gateway.stubs import pb
from dtpg.model import limits
from dtpg.model.labels import Requirement
from dtpg.model.states import OrchestrationStatus, PurgeInstancesResult

_ENDED = ["completed", "failed", "terminated"]


def start(
    asked: pb.CreateInstanceRequest, require: Requirement | None, tenant: str | None
) -> Plan[pb.CreateInstanceResponse]:
    instance_id = limits.checked_instance_id(asked.instanceId or starting.new_ids(1)[0])
    policy = asked.orchestrationIdReusePolicy
    has_policy = asked.HasField("orchestrationIdReusePolicy")
    replaceable = wire.status_names(policy.replaceableStatus) if has_policy else _ENDED
    if has_policy and _says_ignore(policy):
        found = yield from read_row(instance_id, False)
        if found is not None and found.status in replaceable:
            return pb.CreateInstanceResponse(instanceId=instance_id)
        replaceable = []
    yield from request(
        "start",
        name=limits.checked_name("orchestration name", asked.name),
        version=limits.checked_version(asked.version.value),
        tags=limits.checked_tags(dict(asked.tags)) or None,
        start_at=wire.optional_time(asked, "scheduledStartTimestamp"),
        replaceable=replaceable,
        require=require,
        tenant=limits.checked_tenant(tenant),
        trace=wire.stored_trace(asked.parentTraceContext),
        instances=[(instance_id, wire.stored_payload(asked.input, "input"))],
    )
    return pb.CreateInstanceResponse(instanceId=instance_id)


def _says_ignore(policy: pb.OrchestrationIdReusePolicy) -> bool:
    """Go 0.6 also sends an action, in a field that the protocol has since withdrawn."""
    fields: Any = UnknownFieldSet(policy)
    return any((field.field_number, field.data) == (2, 1) for field in fields)


def raise_event(asked: pb.RaiseEventRequest) -> Plan[pb.RaiseEventResponse]:
    yield from request(
        "event",
        instance_id=limits.checked_instance_id(asked.instanceId),
        name=limits.checked_name("event name", asked.name),
        payload=wire.stored_payload(asked.input, "event data"),
        never_refused=True,  # the SDKs expect no error from an instance that has ended
    )
    return pb.RaiseEventResponse()


def signal_entity(asked: pb.SignalEntityRequest) -> Plan[pb.SignalEntityResponse]:
    send = operation(asked.instanceId, asked.name, asked)
    # With the caller's own id, a call that gRPC has repeated applies once.
    name = f"{send.target_id} {asked.requestId}"
    request_id = uuid.uuid5(uuid.NAMESPACE_OID, name) if asked.requestId else None
    yield from request(
        "signal",
        instance_id=send.target_id,
        name=send.name,
        payload=send.payload,
        due_at=send.due_at,
        request_id=request_id,
    )
    return pb.SignalEntityResponse()


def terminate(asked: pb.TerminateRequest) -> Plan[pb.TerminateResponse]:
    output = wire.stored_payload(asked.output, "output")
    yield from _terminate(asked.instanceId, output, asked.recursive)
    return pb.TerminateResponse()


def _terminate(instance_id: str, output: str | None, recursive: bool) -> Plan[None]:
    instance_id = limits.checked_instance_id(instance_id)
    has_more = yield from request(
        "terminate", instance_id=instance_id, payload=output, recursive=recursive
    )
    if has_more:  # the instance has ended, so this only sees the cascade through
        yield from managing.terminate_orchestration(instance_id)


def terminate_many(
    asked: pb.SkipGracefulOrchestrationTerminationsRequest,
) -> Plan[pb.SkipGracefulOrchestrationTerminationsResponse]:
    """Every termination here is of that kind: it needs no worker."""
    output, missing = wire.stored_payload(asked.reason, "reason"), []
    for instance_id in asked.instanceBatch.instanceIds:
        if (yield from read_row(instance_id, False)) is None:
            missing.append(instance_id)
        else:
            yield from _terminate(instance_id, output, recursive=False)
    return pb.SkipGracefulOrchestrationTerminationsResponse(unterminatedInstanceIds=missing)


def suspend(asked: pb.SuspendRequest) -> Plan[pb.SuspendResponse]:
    yield from managing.suspend_orchestration(asked.instanceId, reason=asked.reason.value or None)
    return pb.SuspendResponse()


def resume(asked: pb.ResumeRequest) -> Plan[pb.ResumeResponse]:
    yield from managing.resume_orchestration(asked.instanceId)
    return pb.ResumeResponse()


def rewind(asked: pb.RewindInstanceRequest) -> Plan[pb.RewindInstanceResponse]:
    yield from managing.rewind_orchestration(asked.instanceId, reason=asked.reason.value or None)
    return pb.RewindInstanceResponse()


def restart(asked: pb.RestartInstanceRequest) -> Plan[pb.RestartInstanceResponse]:
    instance_id = yield from managing.restart_orchestration(
        asked.instanceId, restart_with_new_instance_id=asked.restartWithNewInstanceId
    )
    return pb.RestartInstanceResponse(instanceId=instance_id)


def purge(asked: pb.PurgeInstancesRequest) -> Plan[pb.PurgeInstancesResponse]:
    results: list[PurgeInstancesResult] = []
    if asked.HasField("purgeInstanceFilter"):
        wanted = asked.purgeInstanceFilter
        names = wire.status_names(wanted.runtimeStatus)
        matching = managing.purge_orchestrations_by(
            wire.optional_time(wanted, "createdTimeFrom"),
            wire.optional_time(wanted, "createdTimeTo"),
            [OrchestrationStatus[name.upper()] for name in names] if wanted.runtimeStatus else None,
            asked.recursive,
            wanted.timeout.ToNanoseconds() / 1e9 or None,
        )
        results.append((yield from matching))
    else:
        is_batch = asked.HasField("instanceBatch")
        for instance_id in asked.instanceBatch.instanceIds if is_batch else [asked.instanceId]:
            result = yield from managing.purge_orchestration(instance_id, asked.recursive)
            results.append(result)
    return pb.PurgeInstancesResponse(
        deletedInstanceCount=sum(result.deleted_instance_count for result in results),
        isComplete={"value": all(result.is_complete for result in results)},
    )
