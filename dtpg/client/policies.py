"""What holds for a whole hub: limits, schedules and retention."""

from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

import msgspec

from dtpg.client.states import status_names
from dtpg.client.steps import Plan, Query, read_opened, request
from dtpg.model import limits as checks
from dtpg.model import payloads
from dtpg.model.entities import entity_name
from dtpg.model.errors import InvalidArgumentError
from dtpg.model.filters import Kind
from dtpg.model.labels import Require, checked_requirement
from dtpg.model.names import ActivityRef, input_annotation, own_name, target_of
from dtpg.model.schedules import CatchUp, Limit, Overlap, Schedule, parse_cron
from dtpg.model.states import OrchestrationStatus

_ENDED = ["completed", "failed", "terminated"]
_SHORTEST = timedelta(milliseconds=10)
_SCHEDULE_ID_BYTES = checks.NAME_BYTES - 40  # its instances' ids begin with it

Named = str | Callable[..., object] | ActivityRef[Any, Any]


def set_limit(
    kind: Kind,
    name: Named,
    *,
    concurrency: int | None = None,
    rate: int | None = None,
    per: timedelta = timedelta(seconds=1),
) -> Plan[None]:
    """Limit a name across all workers and versions, replacing any earlier limit of it.

    `concurrency` counts claimed activities or entities, or orchestrations that have begun and not
    ended; 0 pauses the name. `rate` counts claims, or first turns, in any window of length `per`.
    """
    amounts = _amounts(concurrency, rate, per, "remove_limit")
    yield from request("set_limit", **_route(kind, name), **amounts)


def _amounts(
    concurrency: int | None, rate: int | None, per: timedelta, remover: str
) -> dict[str, object]:
    if concurrency is None and rate is None:
        raise InvalidArgumentError(f"Give a concurrency or a rate. To lift a limit, use {remover}.")
    return {
        "concurrency": _checked_number("concurrency", concurrency, 0),
        "rate": _checked_number("rate", rate, 1),
        "per": _period("per", per),
    }


def remove_limit(kind: Kind, name: Named) -> Plan[None]:
    """Lift the limit of a name, if it has one."""
    yield from request("remove_limit", **_route(kind, name))


def set_tenant_limit(
    kind: Kind,
    name: Named,
    *,
    tenant: str | None = None,
    concurrency: int | None = None,
    rate: int | None = None,
    per: timedelta = timedelta(seconds=1),
) -> Plan[None]:
    """Limit each tenant of a name by itself, beside any limit that `set_limit` gives them all.

    With `tenant`, that one gets this limit instead of the default. Work with no tenant counts as
    one tenant, which `""` names.
    """
    amounts = _amounts(concurrency, rate, per, "remove_tenant_limit")
    yield from request("set_tenant_limit", **_tenant_of_route(kind, name, tenant), **amounts)


def remove_tenant_limit(kind: Kind, name: Named, *, tenant: str | None = None) -> Plan[None]:
    """Lift the default of a name's tenants or, with `tenant`, put that one back under it."""
    yield from request("remove_tenant_limit", **_tenant_of_route(kind, name, tenant))


def limits() -> Plan[list[Limit]]:
    """Return the limits of names and of tenants, and how many slots of each are in use."""
    rows = yield Query(
        "select kind, name, concurrency, rate, date_part('epoch', per), in_use, per_tenant, tenant "
        "from dtpg.limits order by kind, name, per_tenant, tenant nulls first"
    )
    return [
        Limit(kind, name, concurrency, rate, timedelta(seconds=per), *rest)
        for kind, name, concurrency, rate, per, *rest in rows
    ]


def _tenant_of_route(kind: Kind, name: Named, tenant: str | None) -> dict[str, str | None]:
    if kind == "entity":
        raise InvalidArgumentError(
            "An entity belongs to no tenant, so it has no limit for tenants. Use set_limit, or "
            "limit the orchestrations that call it."
        )
    return {
        **_route(kind, name),
        "tenant": tenant if tenant == "" else checks.checked_tenant(tenant),
    }


def _route(kind: Kind, name: Any) -> dict[str, str]:
    _checked_choice("kind", kind, Kind)
    if kind == "entity":
        own = getattr(name, "__durable_entity_name__", None)
        resolved = entity_name((own or own_name(kind, name)) if callable(name) else name)
    else:
        resolved = name.name if isinstance(name, ActivityRef) else target_of(kind, name).name
    return {"kind": kind, "name": resolved}


def create_schedule(
    schedule_id: str,
    orchestrator: str | Callable[..., object],
    *,
    cron: str | None = None,
    interval: timedelta | None = None,
    timezone: str = "UTC",
    input: object = payloads.NO_INPUT,
    overlap: Overlap = "skip",
    catch_up: CatchUp = "latest",
    start_at: datetime | None = None,
    end_at: datetime | None = None,
    version: str | None = None,
    priority: int | None = None,
    tags: Mapping[str, str] | None = None,
    require: Require | None = None,
    tenant: str | None = None,
) -> Plan[None]:
    """Start the orchestrator once at each tick. The same id updates it: call this at each deploy.

    `overlap` is what a tick does while the last run is live. `catch_up` is which of the ticks are
    made up for that came while no worker was alive.
    """
    if (cron is None) == (interval is None):
        raise InvalidArgumentError("Give a schedule either cron= or interval=.")
    name, registered = target_of("orchestration", orchestrator)
    start_at, end_at = (
        checks.optional_time("start_at", start_at),
        checks.optional_time("end_at", end_at),
    )
    if start_at and end_at and end_at < start_at:
        raise InvalidArgumentError("The schedule's end_at is before its start_at.")
    yield from request(
        "set_schedule",
        schedule_id=_checked_schedule_id(schedule_id),
        name=name,
        version=checks.checked_version(registered if version is None else version),
        input=payloads.encode_input(input, "input", input_annotation(orchestrator)),
        priority=checks.checked_priority(priority) or 0,
        tags=checks.checked_tags(tags),
        require=checked_requirement(require),
        tenant=checks.checked_tenant(tenant),
        cron=cron,
        fields=None if cron is None else parse_cron(checks.checked_name("cron expression", cron)),
        every=None if interval is None else _period("interval", interval),
        timezone=_zone_name(timezone),
        start_at=start_at,
        end_at=end_at,
        overlap=_checked_choice("overlap", overlap, Overlap),
        catch_up=_checked_choice("catch_up", catch_up, CatchUp),
    )


def pause_schedule(schedule_id: str) -> Plan[None]:
    """Start nothing more until it is resumed."""
    yield from _change(schedule_id, "pause")


def resume_schedule(schedule_id: str) -> Plan[None]:
    """Go on from the next tick. Those of the pause are not made up for."""
    yield from _change(schedule_id, "resume")


def trigger_schedule(schedule_id: str) -> Plan[str]:
    """Start a run now, whatever its timing and overlap say, and return its instance id."""
    instance_id: str = yield from _change(schedule_id, "trigger")
    return instance_id


def delete_schedule(schedule_id: str) -> Plan[None]:
    """Delete it, if it exists. Its runs go on."""
    yield from _change(schedule_id, "delete")


def schedules() -> Plan[list[Schedule]]:
    """Return the schedules, in id order."""
    query = Query(
        """select schedule_id, name, version, cron, date_part('epoch', "interval"), timezone,
                  input::text, priority, tags, overlap, catch_up, date_part('epoch', start_at),
                  date_part('epoch', end_at), paused, date_part('epoch', next_run_at),
                  date_part('epoch', last_run_at), last_instance_id, require, tenant
           from dtpg.schedules order by schedule_id"""
    )
    found = yield from read_opened(query, lambda rows: [_ScheduleRow(one, one[6]) for one in rows])
    return [_schedule(row) for row in found]


class _ScheduleRow(msgspec.Struct):
    """A schedule's columns, with its input apart so that it can be opened."""

    columns: Any
    input: str | None


def _schedule(row: _ScheduleRow) -> Schedule:
    fields = list(row.columns)
    fields[6] = row.input
    fields[4] = fields[4] and timedelta(seconds=fields[4])
    for place in (11, 12, 14, 15):
        fields[place] = (
            None if fields[place] is None else datetime.fromtimestamp(fields[place], UTC)
        )
    return Schedule(*fields)


def _change(schedule_id: str, change: str) -> Plan[Any]:
    checked = _checked_schedule_id(schedule_id)
    return (yield from request("change_schedule", schedule_id=checked, change=change))


def _checked_schedule_id(schedule_id: str) -> str:
    checked = checks.checked_name("schedule id", schedule_id)
    checks.check_size("schedule id", checks.byte_size(checked), _SCHEDULE_ID_BYTES)
    return checks.checked_instance_id(checked)


def _zone_name(zone: object) -> str:
    name = checks.checked_name(
        "time zone", "UTC" if zone is UTC else getattr(zone, "key", zone)
    ).strip()
    return "UTC" if name.upper() == "UTC" else name


def set_retention(
    age: timedelta | None,
    *,
    status: OrchestrationStatus | Iterable[OrchestrationStatus] | None = None,
) -> Plan[None]:
    """Purge instances once they have been ended for that long. None keeps them, as at first.

    It holds for the given status, or for all three: completed, failed and terminated.
    """
    statuses = status_names([status] if isinstance(status, OrchestrationStatus) else status)
    if statuses is not None and not (statuses and set(statuses) <= set(_ENDED)):
        raise InvalidArgumentError(
            "Retention is for the statuses COMPLETED, FAILED and TERMINATED."
        )
    yield from request(
        "set_retention", statuses=statuses or _ENDED, age=checks.optional_seconds("age", age)
    )


def retention() -> Plan[dict[OrchestrationStatus, timedelta]]:
    """Return the age at which instances of each status are purged. The others are kept."""
    rows = yield Query(
        "select upper(status), date_part('epoch', age) from dtpg.retention order by status"
    )
    return {OrchestrationStatus[status]: timedelta(seconds=age) for status, age in rows}


def _checked_choice(what: str, value: str, choices: object) -> str:
    if value not in get_args(choices):
        allowed = ", ".join(map(repr, get_args(choices)))
        raise InvalidArgumentError(f"{what} is {value!r}, and must be one of {allowed}.")
    return value


def _checked_number(what: str, number: int | None, least: int) -> int | None:
    if number is None or (type(number) is int and least <= number <= 10**9):
        return number
    raise InvalidArgumentError(
        f"{what} is {number!r}, and must be a whole number from {least} to 10**9."
    )


def _period(what: str, period: timedelta) -> str:
    """In seconds, so that a day is 24 hours in every time zone."""
    if checks.checked_duration(what, period) < _SHORTEST:
        raise InvalidArgumentError(f"{what} is {period}, and must be at least 10 ms.")
    return f"{period.total_seconds():f} seconds"
