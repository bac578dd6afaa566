"""One turn of an SDK's entity: a batch of operations, and what their results commit."""

import logging
import uuid
from collections.abc import Mapping
from datetime import datetime

from dtpg.gateway import wire
from dtpg.gateway.actions import operation
from dtpg.gateway.events import Origin
from dtpg.gateway.stubs import pb
from dtpg.model import limits
from dtpg.model.errors import InvalidArgumentError, LimitExceededError
from dtpg.model.exchange import (
    Actions,
    ClaimedTurn,
    FailedSignal,
    Message,
    Send,
    Start,
    Turn,
    execution_id,
)
from dtpg.model.failures import encode_failure

logger = logging.getLogger("dtpg.entity")

_MOST_OPERATIONS = 100
"""No caller has its answer until the whole batch has run."""


def batch_from(mail: list[Message]) -> list[Message]:
    size = 0
    for count, message in enumerate(mail[:_MOST_OPERATIONS]):
        size += len(message.payload or "")
        if count and size > wire.PAGE_BYTES:
            return mail[:count]
    return mail[:_MOST_OPERATIONS]


def request(
    claim: ClaimedTurn, batch: list[Message], callers: Mapping[int, Origin], now: datetime
) -> pb.WorkItem:
    item, stamp = pb.WorkItem(), wire.timestamp(now)
    item.entityRequestV2.CopyFrom(
        pb.EntityRequest(
            instanceId=claim.instance_id,
            executionId=execution_id(claim.request_id, claim.key, claim.execution),
            entityState=wire.payload(claim.payload),
        )
    )
    add = item.entityRequestV2.operationRequests.add
    for message in batch:
        fields = {
            # .NET parses it as a GUID. Results are paired by their place.
            "requestId": str(uuid.uuid5(uuid.UUID(claim.request_id), str(message.id))),
            "operation": message.name,
            "input": wire.payload(message.payload),
        }
        if message.task is None:
            add(eventId=-1, timestamp=stamp, entityOperationSignaled=fields)
            continue
        key = message.sender_key or 0
        caller = callers.get(key) or Origin("(purged)")
        run = execution_id(caller.request_id, key, message.execution or 0)
        fields |= {
            "parentInstanceId": wire.text(caller.instance_id),
            "parentExecutionId": wire.text(run),
        }
        add(eventId=-1, timestamp=stamp, entityOperationCalled=fields)
    return item


def answered(claim: ClaimedTurn, batch: list[Message], result: pb.EntityBatchResult) -> Turn:
    """The worker may have run only the first few.

    Raises if the state or an action cannot be stored, since no one operation is known to blame.
    """
    turn, actions = Turn(output=wire.stored_payload(result.entityState, "state")), Actions()
    for action in result.actions:
        if action.HasField("sendSignal"):
            signal = action.sendSignal
            actions.sends.append(operation(signal.instanceId, signal.name, signal))
        else:
            actions.starts.append(_start(action.startNewOrchestration))
    for message, outcome in zip(batch, result.results, strict=False):
        turn.read_to = message.id
        if outcome.HasField("failure"):
            _fail(claim, message, wire.stored_failure(outcome.failure.failureDetails), actions)
        elif message.task is not None:
            output = wire.stored_payload(outcome.success.result, f'result of "{message.name}"')
            actions.sends.append(_answer(message, output))
    turn.actions = None if actions == Actions() else actions
    return turn


def rolled_back(
    claim: ClaimedTurn, message: Message, error: InvalidArgumentError | LimitExceededError
) -> Turn:
    """Fail an operation that ran alone, and whose effects cannot be stored."""
    actions = Actions()
    _fail(claim, message, encode_failure(error), actions)
    return Turn(read_to=message.id, output=claim.payload, actions=actions)


def _start(asked: pb.StartNewOrchestrationAction) -> Start:
    name = limits.checked_name("orchestration name", asked.name)
    return Start(
        limits.checked_instance_id(asked.instanceId or uuid.uuid4().hex),
        name,
        limits.checked_version(asked.version.value),
        wire.stored_payload(asked.input, f'input of "{name}"'),
        trace=wire.stored_trace(asked.parentTraceContext),
        start_at=wire.optional_time(asked, "scheduledTime"),
        replaces=True,
    )


def _fail(claim: ClaimedTurn, message: Message, failure: str, actions: Actions) -> None:
    if message.task is None:
        logger.error('Signal "%s" to %s failed: %.500s', message.name, claim.instance_id, failure)
        signal = FailedSignal(
            message.name or "", failure, message.payload, message.sender_key, message.tenant
        )
        actions.failed_signals.append(signal)
    else:
        actions.sends.append(answer := _answer(message, failure))
        answer.type = "failed"


def _answer(to: Message, payload: str | None) -> Send:
    return Send(
        type="completed",
        target_key=to.sender_key,
        execution=to.execution,
        task=to.task,
        payload=payload,
    )
