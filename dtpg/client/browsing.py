"""The dashboard's reads, each bounded in cost and size. See sql/functions/browsing.sql."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TypeVar

import msgspec

from dtpg.client.states import TurnRow, not_found
from dtpg.client.steps import Open, Plan, Query
from dtpg.model.entities import entity_name
from dtpg.model.envelopes import SEALED, TRACE, reference_in, unavailable, why_unavailable
from dtpg.model.failures import FailureDetails, decode_failure
from dtpg.model.limits import byte_size
from dtpg.model.states import RouteBacklog
from dtpg.store.scheduler import as_json

T = TypeVar("T")

CAP = 10_000
"""Where counting stops."""
SCAN = 25_000
"""How many instances one search reads."""
EXCERPT_CHARACTERS = 8000
_MOST_DOWNLOADED = 4 * 1024 * 1024
_TOO_LONG = "It is encrypted, and too long to be decrypted for an excerpt."


class Hub(msgspec.Struct):
    """The database's name and clock."""

    now: datetime
    database: str


class Excerpt(msgspec.Struct):
    """The beginning of a payload."""

    text: str
    size: int
    """Of the whole payload, in bytes."""
    is_described: bool = False
    """The payload could not be read, and `text` is a JSON string that says why."""

    @property
    def is_cut(self) -> bool:
        return not self.is_described and len(self.text.encode()) < self.size


@dataclass(frozen=True, slots=True, kw_only=True)
class Route(RouteBacklog):
    """A route's backlog, and who hosts it."""

    hosts: list[str]
    """The worker names that have declared it."""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.kind, self.name, self.version or ""

    @property
    def is_capped(self) -> bool:
        """Whether there may be more than `pending`."""
        return self.pending >= CAP

    @property
    def unhosted(self) -> int:
        """Pending work that no live worker can take."""
        return self.other_engine + self.unmet if self.live_workers else self.pending


class RoutingMap(msgspec.Struct):
    """Every route and worker at one moment."""

    now: datetime
    routes: list[Route]
    workers: dict[str, int]
    """Live replicas, by worker name."""
    stalled: dict[str, int]
    """Instances, by orchestration name."""


class InstanceRow(msgspec.Struct):
    """An instance in a list."""

    instance_id: str
    name: str
    version: str
    status: str
    created_at: datetime
    updated_at: datetime
    parent_id: str | None
    is_stalled: bool


class InstancePage(msgspec.Struct):
    """One page of a search for instances."""

    rows: list[InstanceRow]
    older: int | None
    """The `before` of the next page."""
    gave_up: bool
    """The search read its share of instances before it had filled the page."""


class InstanceDetail(msgspec.Struct):
    """An instance's payloads, and a stretch of its history."""

    turns: int
    execution: int
    is_cancelled: bool
    input: Excerpt | None
    output: Excerpt | None
    custom_status: Excerpt | None
    first_turn: int
    stretch: list[str]
    """Consecutive turns of the history, as they are stored."""

    @property
    def next_turn(self) -> int:
        return self.first_turn + len(self.stretch)


class OpenTask(msgspec.Struct):
    """The work item of an activity that has not finished."""

    task: int
    attempt: int
    ready_at: datetime
    is_claimed: bool
    is_delayed: bool
    is_hosted: bool
    worker: str | None


class EntityRow(msgspec.Struct):
    """An entity in a list."""

    entity_id: str
    name: str
    updated_at: datetime
    state: Excerpt | None
    locked_by: str | None
    backlog: int


class DeadLetterRow(msgspec.Struct):
    """A dead letter in a list."""

    id: int
    type: str
    target_id: str
    name: str
    version: str
    sender_id: str | None
    created_at: datetime
    awaits_operation: bool
    payload: Excerpt | None
    failure: str

    @property
    def failure_details(self) -> FailureDetails:
        return decode_failure(self.failure)


def _read(call: str, answer: type[T], *parameters: object) -> Plan[T]:
    [(row,)] = yield Query(f"select dtpg.{call}", parameters)
    return msgspec.json.decode(row, type=answer)


def hub() -> Plan[Hub]:
    return _read("browse_hub()", Hub)


def routing_map() -> Plan[RoutingMap]:
    return _read("browse_routes($1)", RoutingMap, CAP)


def instances(conditions: Mapping[str, object], before: int, limit: int) -> Plan[InstancePage]:
    """`conditions` are those of `dtpg.matches`, and `parent` and `activity`."""
    given = as_json({name: value for name, value in conditions.items() if value})
    return _read("browse_instances($1, $2, $3, $4)", InstancePage, given, before, limit, SCAN)


class _Payload(msgspec.Struct):
    """Holds one text while it is opened."""

    payload: str | None


def _open_excerpts(excerpts: list[Excerpt | None], characters: int) -> Plan[None]:
    """`dtpg.excerpt` gives an envelope whole, unless it is long."""
    sealed = [found for found in excerpts if found and found.text.startswith(SEALED)]
    held = [_Payload(unavailable(_TOO_LONG) if one.is_cut else one.text) for one in sealed]
    if held:
        # A list of short excerpts downloads nothing.
        most = max(characters, _MOST_DOWNLOADED) if characters >= EXCERPT_CHARACTERS else 0
        yield Open(held, most_bytes=most)
    for excerpt, opened in zip(sealed, held, strict=True):
        text, stored = opened.payload or "", reference_in(excerpt.text)
        if (why := why_unavailable(text)) is None:
            excerpt.text, excerpt.size = text[:characters], byte_size(text)
        else:
            excerpt.text, excerpt.is_described = as_json(f"({why})"), True
            excerpt.size = stored.size if stored else excerpt.size


def instance(instance_id: str, turn: int, *, backwards: bool) -> Plan[InstanceDetail]:
    [(row,)] = yield Query(
        "select dtpg.browse_instance($1, $2, $3, $4)",
        (instance_id, turn, backwards, EXCERPT_CHARACTERS),
    )
    if row is None:
        raise not_found(instance_id)
    detail = msgspec.json.decode(row, type=InstanceDetail)
    if TRACE in row:
        excerpts = [detail.input, detail.output, detail.custom_status]
        yield from _open_excerpts(excerpts, EXCERPT_CHARACTERS)
        yield Open(turns := [TurnRow(events) for events in detail.stretch], most_bytes=0)
        detail.stretch = [turn.events for turn in turns]
        detail.input = _unless_absent(detail.input)
    return detail


def _unless_absent(excerpt: Excerpt | None) -> Excerpt | None:
    """That an input is absent is encrypted too."""
    return excerpt if excerpt and excerpt.text else None


def open_tasks(instance_id: str, tasks: Sequence[int]) -> Plan[list[OpenTask]]:
    return _read("browse_tasks($1, $2)", list[OpenTask], instance_id, as_json(tasks))


def entity_prefix(typed: str | None) -> str:
    """The beginning of an entity's id, as it is stored."""
    name, at, key = (typed or "").removeprefix("@").partition("@")
    return f"@{entity_name(name) if name.strip() else name}{at}{key}"


def entities(
    prefix: str, after: str, limit: int, characters: int, cap: int | None = CAP
) -> Plan[list[EntityRow]]:
    call = "browse_entities($1, $2, $3, $4, $5)"
    rows = yield from _read(call, list[EntityRow], prefix, after, limit, characters, cap)
    yield from _open_excerpts([row.state for row in rows], characters)
    return rows


def dead_letters(after: int, limit: int, characters: int) -> Plan[list[DeadLetterRow]]:
    call = "browse_dead_letters($1, $2, $3)"
    rows = yield from _read(call, list[DeadLetterRow], after, limit, characters)
    yield from _open_excerpts([row.payload for row in rows], characters)
    yield Open(rows, most_bytes=0)
    for row in rows:
        row.payload = _unless_absent(row.payload)
    return rows
