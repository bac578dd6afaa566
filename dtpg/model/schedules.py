"""Schedules and fleet-wide limits, as a client sets and reads them."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Literal

import msgspec
from cronsim import CronSim, CronSimError

from dtpg.model.errors import InvalidArgumentError
from dtpg.model.filters import Kind

Overlap = Literal["skip", "allow", "terminate"]
CatchUp = Literal["latest", "all", "none"]

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_SPECIAL_DAYS = {CronSim.LAST: "L", CronSim.LAST_WEEKDAY: "LW"}


@dataclass(frozen=True, slots=True)
class Limit:
    """A row of the view `dtpg.limits`."""

    kind: Kind
    name: str
    concurrency: int | None
    rate: int | None
    per: timedelta
    in_use: int
    """For the default of a name's tenants, by the busiest of them."""
    per_tenant: bool = False
    tenant: str | None = None
    """Whose own it is. None for the default, and `""` for the work that has no tenant."""


@dataclass(frozen=True, slots=True)
class Schedule:
    """A row of the view `dtpg.schedules`."""

    schedule_id: str
    name: str
    version: str | None
    cron: str | None
    interval: timedelta | None
    timezone: str
    serialized_input: str | None
    priority: int
    tags: dict[str, str] | None
    overlap: Overlap
    catch_up: CatchUp
    start_at: datetime | None
    end_at: datetime | None
    paused: bool
    next_run_at: datetime | None
    """None while it is paused, and after its last tick."""
    last_run_at: datetime | None
    last_instance_id: str | None
    require: dict[str, list[str]] = field(default_factory=dict, hash=False)
    tenant: str | None = None


class CronFields(msgspec.Struct):
    """An expression as sql/functions/ticks.sql reads it."""

    minutes: list[int]
    hours: list[int]
    days: list[str]
    months: list[int]
    weekdays: list[str]
    needs_both: bool
    """Else the day of the month or the day of the week is enough."""
    is_fixed: bool
    """It names times of day, and so ticks once a day also when the clocks change."""


def parse_cron(expression: str) -> CronFields:
    parts = _SHORTHANDS.get(expression.strip().lower(), expression).split()
    if len(parts) != 5:
        raise InvalidArgumentError(
            f'The cron expression "{expression}" has {len(parts)} fields, and needs five: minute, '
            "hour, day of month, month, day of week. For less than a minute, use interval=."
        )
    try:
        parsed = CronSim(" ".join(parts), datetime.min.replace(tzinfo=UTC))
    except CronSimError as error:
        raise InvalidArgumentError(
            f'The cron expression "{expression}" is wrong: {error}.'
        ) from None
    return CronFields(
        sorted(parsed.minutes),
        sorted(parsed.hours),
        sorted(_SPECIAL_DAYS.get(day, str(day)) for day in parsed.days),
        sorted(parsed.months),
        sorted(map(_weekday, parsed.weekdays)),
        parsed.day_and,
        not (parts[0].startswith("*") or parts[1].startswith("*")),
    )


def _weekday(item: int | tuple[int, int]) -> str:
    if isinstance(item, int):
        return str(item % 7)  # Sunday is both 0 and 7
    weekday, nth = item
    return f"{weekday % 7}{'L' if nth == CronSim.LAST else f'#{nth}'}"
