"""Stored events as the protocol has them."""

import uuid
from datetime import datetime
from typing import Any

from dtpg.gateway import events, wire
from dtpg.gateway.stubs import pb
from dtpg.model import history
from dtpg.model.exchange import CallContext, execution_id
from dtpg.replay.execution import Identity

_NO_CONTEXT = CallContext()
_Fields = dict[str, Any]


class HistoryToProto:
    """Is given one execution's events in order. It serves a native history too."""

    def __init__(self, identity: Identity, input_payload: str | None) -> None:
        self.identity = identity
        self.input = input_payload
        self.output: str | None = None
        self._stamp = wire.timestamp(history.UNSTAMPED)
        self._request_ids: dict[int, str] = {}
        self._fire_times: dict[int, datetime] = {}

    def to_proto(self, event: history.HistoryEvent) -> pb.HistoryEvent | None:
        """None for an event that the protocol lacks."""
        if event.timestamp != history.UNSTAMPED:
            self._stamp = wire.timestamp(event.timestamp)
        number = -1
        if isinstance(event, history.Outcome):
            fields = self._outcome(event)
        elif isinstance(event, history.Action):
            fields, number = self._action(event), event.event_id
        else:
            fields = self._other(event)
        return pb.HistoryEvent(eventId=number, timestamp=self._stamp, **fields) if fields else None

    def _other(self, event: history.HistoryEvent) -> _Fields:
        match event:
            case history.OrchestratorStartedEvent():
                return {"orchestratorStarted": {}}
            case events.Started():
                return {"executionStarted": self._started(event.origin or events.Origin())}
            case history.EventRaisedEvent():
                return {"eventRaised": {"name": event.name, "input": wire.payload(event.input)}}
            case history.ExecutionCompletedEvent():
                completed = pb.ExecutionCompletedEvent(
                    orchestrationStatus=wire.STATUSES[event.status],
                    result=None if event.failure else wire.payload(self.output),
                    failureDetails=wire.failure(event.failure),
                )
                return {"executionCompleted": completed}
            case history.ExecutionTerminatedEvent():
                return {"executionTerminated": {"input": wire.payload(self.output)}}
            case history.ExecutionRewoundEvent():
                return {"executionRewound": {"reason": wire.text(event.reason)}}
        return {}

    def _started(self, origin: events.Origin) -> pb.ExecutionStartedEvent:
        identity, parent = self.identity, None
        if identity.parent_instance_id is not None:
            run = execution_id(origin.parent_request_id, origin.parent_key, origin.parent_execution)
            parent = pb.ParentInstanceInfo(
                taskScheduledId=events.action_of(origin.parent_task),
                # .NET reads the name without checking that it is there.
                name={"value": origin.parent_name or ""},
                version=wire.text(origin.parent_version),
                orchestrationInstance=instance_of(identity.parent_instance_id, run),
            )
        return pb.ExecutionStartedEvent(
            name=identity.name,
            version=wire.text(identity.version),
            input=wire.payload(self.input),
            orchestrationInstance=instance_of(identity.instance_id, identity.execution_id),
            parentInstance=parent,
            scheduledStartTimestamp=wire.timestamp(origin.start_at),
            parentTraceContext=wire.trace_context(origin.trace),
            tags=origin.tags,
        )

    def _action(self, event: history.Action) -> _Fields:
        match event:
            case events.TaskScheduled():
                context = event.context or _NO_CONTEXT
                scheduled = pb.TaskScheduledEvent(
                    name=event.name,
                    version=wire.text(event.version),
                    input=wire.payload(event.input),
                    parentTraceContext=wire.trace_context(context.trace, context.trace_state),
                    tags=event.tags,
                )
                return {"taskScheduled": scheduled}
            case events.ChildCreated():
                created = pb.SubOrchestrationInstanceCreatedEvent(
                    instanceId=event.instance_id,
                    name=event.name,
                    version=wire.text(event.version),
                    input=wire.payload(event.input),
                    parentTraceContext=wire.trace_context(event.trace),
                    tags=event.tags,
                )
                return {"subOrchestrationInstanceCreated": created}
            case history.TimerCreatedEvent():
                self._fire_times[event.event_id] = event.fire_at
                return {"timerCreated": {"fireAt": wire.timestamp(event.fire_at)}}
            case history.EventSentEvent():
                sent = pb.EventSentEvent(
                    instanceId=event.instance_id, name=event.name, input=wire.payload(event.input)
                )
                return {"eventSent": sent}
        return self._entity_message(event)

    def _entity_message(self, event: history.Action) -> _Fields:
        identity = self.identity
        request_id = getattr(event, "request_id", "") or str(
            uuid.uuid5(uuid.NAMESPACE_OID, f"{identity.execution_id}.{event.event_id}")
        )
        sender = {"parentInstanceId": wire.text(identity.instance_id)}
        if isinstance(event, events.EntityCalled | events.LockRequested):
            self._request_ids[event.event_id] = request_id
        match event:
            case events.EntityCalled() | events.EntitySignaled():
                operation = {
                    "requestId": request_id,
                    "operation": event.operation,
                    "scheduledTime": wire.timestamp(event.scheduled_time),
                    "input": wire.payload(event.input),
                    "targetInstanceId": wire.text(event.target_instance_id),
                }
                if isinstance(event, events.EntitySignaled):
                    return {"entityOperationSignaled": operation}
                sender["parentExecutionId"] = wire.text(identity.execution_id)
                return {"entityOperationCalled": operation | sender}
            case events.LockRequested():
                section = {"criticalSectionId": request_id, "lockSet": event.lock_set}
                return {"entityLockRequested": section | sender}
            case events.UnlockSent():
                target = wire.text(event.lock_set[0])
                unlock = {"criticalSectionId": request_id, "targetInstanceId": target}
                return {"entityUnlockSent": unlock | sender}
        return {}

    def _outcome(self, event: history.Outcome) -> _Fields:
        number = event.task_scheduled_id
        if isinstance(event, history.Failure):
            details = wire.failure(event.failure)
            if isinstance(event, history.EntityOperationFailedEvent):
                request_id = self._request_ids.get(number)
                return {
                    "entityOperationFailed": {"requestId": request_id, "failureDetails": details}
                }
            is_task = isinstance(event, history.TaskFailedEvent)
            field = "taskFailed" if is_task else "subOrchestrationInstanceFailed"
            return {field: {"taskScheduledId": number, "failureDetails": details}}

        assert isinstance(event, history.Success)
        result = wire.payload(event.result)
        match event:
            case history.TaskCompletedEvent():
                return {"taskCompleted": {"taskScheduledId": number, "result": result}}
            case history.TimerFiredEvent():
                fire_at = wire.timestamp(self._fire_times.get(number))
                return {"timerFired": {"timerId": number, "fireAt": fire_at}}
            case history.EntityOperationCompletedEvent():
                request_id = self._request_ids.get(number)
                return {"entityOperationCompleted": {"requestId": request_id, "output": result}}
            case history.EntityLockGrantedEvent():
                return {"entityLockGranted": {"criticalSectionId": self._request_ids.get(number)}}
        return {"subOrchestrationInstanceCompleted": {"taskScheduledId": number, "result": result}}


def instance_of(instance_id: str, run: str) -> pb.OrchestrationInstance:
    return pb.OrchestrationInstance(instanceId=instance_id, executionId={"value": run})
