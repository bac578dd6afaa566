"""The pages that list things."""

from collections import Counter
from typing import get_args

from starlette.responses import Response

from dtpg.client import browsing
from dtpg.dashboard import inputs
from dtpg.dashboard.visit import PATIENCE, ROWS, Visit
from dtpg.model.entities import EntityInstanceId
from dtpg.model.errors import InvalidArgumentError
from dtpg.model.filters import Kind
from dtpg.model.schedules import CatchUp, Overlap

STATUSES = ("pending", "running", "suspended", "stalled", "completed", "failed", "terminated")
_KINDS = get_args(Kind)


def routing_map(visit: Visit) -> Response:
    routing, findings = visit.readings.routing.get(PATIENCE), visit.findings()
    text = (inputs.typed(visit.query, "q") or "").casefold()
    routes = sorted(
        (route for route in routing.routes if text in route.name.casefold()),
        key=lambda r: (not r.unhosted, _KINDS.index(r.kind), r.name.casefold(), r.key),
    )
    shown = visit.rows_of(routes)
    return visit.page(
        "routes",
        routing=routing,
        routes=shown,
        trends=visit.readings.trends(shown.rows),
        findings=findings,
    )


def instances(visit: Visit) -> Response:
    query = visit.query
    status = inputs.typed(query, "status")
    if status is not None and status not in STATUSES:
        raise InvalidArgumentError(f"The status must be one of {', '.join(STATUSES)}.")
    tag, _, tag_value = (inputs.typed(query, "tag") or "").partition("=")
    if tag and "=" not in query["tag"]:
        raise InvalidArgumentError(f'Write the tag with its value, as in "{tag}=value".')
    conditions = {
        "prefix": inputs.typed(query, "q"),
        "name": inputs.typed(query, "name"),
        "version": inputs.typed(query, "version"),
        "statuses": status != "stalled" and status and [status],
        "stalled": status == "stalled",
        "tags": tag and {tag.strip(): tag_value.strip()},
        "created_from": inputs.moment(query, "from"),
        "created_to": inputs.moment(query, "to"),
        "parent": query.get("parent") and inputs.linked(query, "parent"),
        "activity": query.get("activity") and inputs.linked(query, "activity"),
    }
    before = inputs.integer(query, "before", 1, inputs.LAST_KEY) or inputs.LAST_KEY
    return visit.page(
        "instances",
        found=visit.client.run(browsing.instances(conditions, before, ROWS)),
        is_filtered=any(conditions.values()),
        names=declared_names(visit, "orchestration"),
        STATUSES=STATUSES,
    )


def declared_names(visit: Visit, kind: str) -> list[str]:
    """Suggestions for a field."""
    routing = visit.readings.routing.peek(0)
    routes = routing.routes if routing else []
    return sorted({route.name for route in routes if route.kind == kind and route.hosts})[:200]


def workers(visit: Visit) -> Response:
    connected = visit.client.workers()
    names = {worker.name for worker in connected}
    away: dict[str, list[browsing.Route]] = {}
    for route in visit.readings.routing.get(PATIENCE).routes:
        for host in set(route.hosts) - names:
            away.setdefault(host, []).append(route)
    return visit.page(
        "workers",
        workers=visit.rows_of(connected),
        away=visit.rows_of(sorted(away.items()), "away"),
    )


def entities(visit: Visit) -> Response:
    prefix = browsing.entity_prefix(inputs.typed(visit.query, "q"))
    after = inputs.linked(visit.query, "after") if "after" in visit.query else ""
    rows = visit.client.run(browsing.entities(prefix, after, ROWS + 1, 120))
    return visit.page("entities", rows=rows[:ROWS], has_more=len(rows) > ROWS)


def entity(visit: Visit) -> Response:
    entity_id = str(EntityInstanceId.parse(inputs.linked(visit.query, "id")))
    rows = visit.client.run(browsing.entities(entity_id, "", 1, browsing.EXCERPT_CHARACTERS))
    found = next((row for row in rows if row.entity_id == entity_id), None)
    return visit.page("entity", entity_id=entity_id, entity=found)


def schedules(visit: Visit) -> Response:
    return visit.page(
        "schedules",
        schedules=visit.rows_of(visit.client.schedules()),
        names=declared_names(visit, "orchestration"),
        overlaps=get_args(Overlap),
        catch_ups=get_args(CatchUp),
    )


def limits(visit: Visit) -> Response:
    routes = visit.readings.routing.get(PATIENCE).routes
    held: Counter[tuple[str, str]] = Counter()
    for route in routes:
        held[route.kind, route.name] += route.limited
    return visit.page(
        "limits",
        limits=visit.rows_of(visit.client.limits()),
        held=held,
        capped={(route.kind, route.name) for route in routes if route.is_capped},
        names=[name for kind in _KINDS for name in declared_names(visit, kind)],
    )
