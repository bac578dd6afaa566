"""Reading entities, the backlog and the workers."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TypeVar

import msgspec
from msgspec.structs import astuple

from dtpg.client.states import checked_count, checked_prefix, checked_query
from dtpg.client.steps import Plan, Query, read_opened
from dtpg.model import limits
from dtpg.model.entities import (
    EntityInstanceId,
    EntityMetadata,
    EntityQuery,
    entity_id_text,
    entity_name,
    stored_entity_id,
)
from dtpg.model.states import RouteBacklog, TenantBacklog, WorkerInfo
from dtpg.store.scheduler import as_json

T = TypeVar("T")


class EntityRow(msgspec.Struct, array_like=True):
    """An entity as `dtpg.query_entities` gives it."""

    entity_id: str
    modified: datetime
    payload: str | None
    """Its state."""
    locked_by: str | None
    backlog: int


_decode_entity = msgspec.json.Decoder(EntityRow).decode


def query_entities(conditions: str, after: str, limit: int) -> Plan[list[EntityRow]]:
    query = Query("select * from dtpg.query_entities($1, $2, $3)", (conditions, after, limit))
    return read_opened(query, lambda rows: [_decode_entity(row) for (row,) in rows])


def get_entity(
    entity_instance_id: EntityInstanceId, include_state: bool = True
) -> Plan[EntityMetadata | None]:
    """Return the entity, or None if it has no state."""
    fields = {"prefix": entity_id_text(entity_instance_id), "exact": True}
    found = yield from _read_entities(fields, include_state, 2)
    return found[0] if found else None


def get_all_entities(entity_query: EntityQuery | None = None) -> Plan[list[EntityMetadata]]:
    """Return the entities that match, in id order."""
    query = checked_query(entity_query, EntityQuery)
    name, at, key = (
        (checked_prefix(query.instance_id_starts_with) or "").removeprefix("@").partition("@")
    )
    fields = {
        "prefix": f"@{entity_name(name) if name.strip() else name}{at}{key}",
        "modified_from": limits.optional_time("last_modified_from", query.last_modified_from),
        "modified_to": limits.optional_time("last_modified_to", query.last_modified_to),
        "include_transient": query.include_transient,
    }
    page_size = min(checked_count("page_size", query.page_size, 1) or 1000, 1000)
    return (yield from _read_entities(fields, query.include_state, page_size))


def _read_entities(
    fields: Mapping[str, object], include_state: bool, page_size: int
) -> Plan[list[EntityMetadata]]:
    fields = {**fields, "include_state": include_state}
    conditions = as_json({name: value for name, value in fields.items() if value})
    entities: list[EntityMetadata] = []
    while True:
        after = str(entities[-1].id) if entities else ""
        rows = yield from query_entities(conditions, after, page_size)
        for entity_id, modified, state, locked_by, backlog_size in map(astuple, rows):
            entities.append(
                EntityMetadata(
                    stored_entity_id(entity_id),
                    modified.astimezone(UTC),
                    backlog_size,
                    include_state,
                    state,
                    locked_by,
                )
            )
        if len(rows) < page_size:
            return entities


def backlog() -> Plan[list[RouteBacklog]]:
    """Return, for each route, its pending and running work and its live workers."""
    return (yield from _read_view("backlog", "kind, name, version nulls first", RouteBacklog))


def tenant_backlog(
    tenant: str | None = None, *, limit: int | None = None
) -> Plan[list[TenantBacklog]]:
    """Return the pending and running work of each tenant and name, the most pending first."""
    rows = yield Query(
        "select to_json(v)::text from dtpg.tenant_backlog v where tenant = $1 or $1 is null "
        "order by pending desc, tenant nulls first, kind, name limit $2",
        (limits.checked_tenant(tenant), checked_count("limit", limit, 0)),
    )
    return [msgspec.json.decode(row, type=TenantBacklog) for (row,) in rows]


def workers() -> Plan[list[WorkerInfo]]:
    """Return the connected workers, and what each has declared."""
    return (yield from _read_view("workers", "name, worker_id", WorkerInfo))


def _read_view(view: str, order: str, row_type: type[T]) -> Plan[list[T]]:
    rows = yield Query(f"select to_json(v)::text from dtpg.{view} v order by {order}")
    return [msgspec.json.decode(row, type=row_type) for (row,) in rows]
