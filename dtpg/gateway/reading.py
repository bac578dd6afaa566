"""The calls with which a client reads, each as a plan of dtpg/client."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Any, TypeVar

import msgspec
from google.protobuf.message import Message

from dtpg.client import inspecting, states, waiting
from dtpg.client.states import StateRow, read_row
from dtpg.client.steps import Open, Plan, read_opened
from dtpg.gateway import events, wire
from dtpg.gateway.actions import entity_id
from dtpg.gateway.history_to_proto import HistoryToProto
from dtpg.gateway.sdk_history import SdkHistory
from dtpg.gateway.stubs import pb
from dtpg.model.entities import entity_name
from dtpg.model.errors import InvalidArgumentError, OrchestrationNotFoundError
from dtpg.replay.execution import Identity
from dtpg.store.scheduler import as_json

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_DEFAULT_PAGE = 100
_LARGEST_PAGE = 1000


def _state(row: StateRow) -> pb.OrchestrationState:
    has_ended = row.status in ("completed", "failed", "terminated")
    return pb.OrchestrationState(
        instanceId=row.instance_id,
        name=row.name,
        version=wire.text(row.version),
        orchestrationStatus=wire.STATUSES[row.status],
        scheduledStartTimestamp=wire.timestamp(row.start_at),
        createdTimestamp=wire.timestamp(row.created_at),
        lastUpdatedTimestamp=wire.timestamp(row.updated_at),
        completedTimestamp=wire.timestamp(row.updated_at) if has_ended else None,
        input=wire.payload(row.input),
        output=wire.payload(row.output),
        customStatus=wire.payload(row.custom_status),
        failureDetails=wire.failure(row.failure),
        executionId=wire.text(row.execution_id),
        parentInstanceId=wire.text(row.parent_id),
        tags=row.tags,
    )


def get_instance(asked: pb.GetInstanceRequest) -> Plan[pb.GetInstanceResponse]:
    row = yield from read_row(asked.instanceId, asked.getInputsAndOutputs)
    if row is None:
        return pb.GetInstanceResponse(exists=False)
    return pb.GetInstanceResponse(exists=True, orchestrationState=_state(row))


def wait_for_start(asked: pb.GetInstanceRequest) -> Plan[pb.GetInstanceResponse]:
    return _wait(waiting.wait_for_orchestration_start, asked)


def wait_for_completion(asked: pb.GetInstanceRequest) -> Plan[pb.GetInstanceResponse]:
    return _wait(waiting.wait_for_orchestration_completion, asked)


def _wait(
    wait: Callable[..., Plan[object]], asked: pb.GetInstanceRequest
) -> Plan[pb.GetInstanceResponse]:
    """Follow the client's own wait, and answer from the row that ended it, which says more.

    It is the caller's deadline that cancels it.
    """
    plan = wait(asked.instanceId, fetch_payloads=asked.getInputsAndOutputs, timeout=None)
    answer: Any = None
    opened: Any = None
    while True:
        try:
            step = plan.send(answer)
        except StopIteration:
            [row] = opened or states.decode_states(answer)
            return pb.GetInstanceResponse(exists=True, orchestrationState=_state(row))
        answer = yield step
        opened = step.parts if isinstance(step, Open) else None


def query_instances(asked: pb.QueryInstancesRequest) -> Plan[pb.QueryInstancesResponse]:
    query = asked.query
    conditions = states.as_conditions(
        statuses=wire.status_names(query.runtimeStatus) if query.runtimeStatus else None,
        created_from=wire.optional_time(query, "createdTimeFrom"),
        created_to=wire.optional_time(query, "createdTimeTo"),
        prefix=states.checked_prefix(query.instanceIdPrefix.value),
    )
    after = _position(query.continuationToken.value or "0", int)
    size = _page_size(query.maxInstanceCount)
    read = states.query_states(conditions, query.fetchInputsAndOutputs, after, size + 1)
    rows = yield from read_opened(read, states.decode_states)
    page = next(_pages(map(_state, rows[:size])), [])
    token = str(rows[len(page) - 1].key) if len(page) < len(rows) else None
    return pb.QueryInstancesResponse(orchestrationState=page, continuationToken=wire.text(token))


def list_instance_ids(asked: pb.ListInstanceIdsRequest) -> Plan[pb.ListInstanceIdsResponse]:
    conditions = states.as_conditions(
        statuses=wire.status_names(asked.runtimeStatus) if asked.runtimeStatus else None,
        ended_from=wire.optional_time(asked, "completedTimeFrom"),
        ended_to=wire.optional_time(asked, "completedTimeTo"),
    )
    after: tuple[datetime | None, int | None] = (None, None)
    if asked.lastInstanceKey.value:
        after = _position(asked.lastInstanceKey.value, tuple[str, datetime, int])[1:]
    size = _page_size(asked.pageSize)
    rows = yield states.query_ended(conditions, after, size + 1)
    token = as_json(rows[size - 1]) if len(rows) > size else None
    return pb.ListInstanceIdsResponse(
        instanceIds=[row[0] for row in rows[:size]], lastInstanceKey=wire.text(token)
    )


def get_entity(asked: pb.GetEntityRequest) -> Plan[pb.GetEntityResponse]:
    conditions = states.as_conditions(
        prefix=entity_id(asked.instanceId), exact=True, include_state=asked.includeState or None
    )
    found = yield from _read_entities(conditions, "", 1)
    return pb.GetEntityResponse(exists=bool(found), entity=found[0] if found else None)


def query_entities(asked: pb.QueryEntitiesRequest) -> Plan[pb.QueryEntitiesResponse]:
    query = asked.query
    prefix = states.checked_prefix(query.instanceIdStartsWith.value) or ""
    name, at, key = prefix.removeprefix("@").partition("@")
    conditions = states.as_conditions(
        prefix=f"@{name.strip() and entity_name(name)}{at}{key}",
        modified_from=wire.optional_time(query, "lastModifiedFrom"),
        modified_to=wire.optional_time(query, "lastModifiedTo"),
        include_state=query.includeState or None,
        include_transient=query.includeTransient or None,
    )
    size, after = _page_size(query.pageSize.value), query.continuationToken.value
    found = yield from _read_entities(conditions, after and entity_id(after), size + 1)
    page = next(_pages(found[:size]), [])
    token = page[-1].instanceId if len(page) < len(found) else None
    return pb.QueryEntitiesResponse(entities=page, continuationToken=wire.text(token))


def _read_entities(conditions: str, after: str, most: int) -> Plan[list[pb.EntityMetadata]]:
    rows = yield from inspecting.query_entities(conditions, after, most)
    return [
        pb.EntityMetadata(
            instanceId=instance_id,
            lastModifiedTime=wire.timestamp(modified),
            backlogQueueSize=backlog,
            lockedBy=wire.text(holder),
            serializedState=wire.payload(state),
        )
        for instance_id, modified, state, holder, backlog in map(msgspec.structs.astuple, rows)
    ]


def history(asked: pb.StreamInstanceHistoryRequest) -> Plan[Iterator[pb.HistoryChunk]]:
    """A worker gets what it must replay. A client also gets what a rewind has undone."""
    row, turns = yield from _read_turns(asked.instanceId)
    if asked.executionId.value not in ("", row.execution_id):
        raise OrchestrationNotFoundError(
            f'The orchestration "{row.instance_id}" is in another execution, '
            "and only the current one has a history."
        )
    identity = Identity(
        row.instance_id, row.execution_id, row.name, row.version or "", row.parent_id
    )
    protos: Iterable[pb.HistoryEvent]
    if asked.forWorkItemProcessing:
        sdk_history = SdkHistory(identity, row.input)
        sdk_history.catch_up(turns)
        protos = sdk_history.past
    else:
        converter, stored = HistoryToProto(identity, row.input), events.decode_turns(turns)
        converter.output = row.output
        for event in stored:
            if isinstance(event, events.Started) and event.origin is None:  # a native history
                event.origin = events.Origin(tags=row.tags, start_at=row.start_at)
        protos = (event for event in map(converter.to_proto, stored) if event is not None)
    return (pb.HistoryChunk(events=page) for page in _pages(protos))


def _read_turns(instance_id: str) -> Plan[tuple[StateRow, list[str]]]:
    while (row := (yield from read_row(instance_id, True))) is not None:
        if (turns := (yield from states.read_turns(row))) is not None:
            return row, turns
    raise states.not_found(instance_id)


def _page_size(asked: int) -> int:
    return min(asked, _LARGEST_PAGE) if asked > 0 else _DEFAULT_PAGE


def _position(token: str, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(token, type=shape)
    except msgspec.MsgspecError:
        raise InvalidArgumentError(
            f"The continuation token {token[:100]!r} is none that a gateway has given."
        ) from None


def _pages(messages: Iterable[M]) -> Iterator[list[M]]:
    page: list[M] = []
    size = 0
    for message in messages:
        size += message.ByteSize()
        if page and size > wire.PAGE_BYTES:
            yield page
            page, size = [], message.ByteSize()
        page.append(message)
    if page:
        yield page
