"""Reading instances: their state, their history, and queries."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from itertools import compress
from typing import TypeVar

import msgspec

from dtpg.client.steps import Plan, Query, read_opened
from dtpg.model import exchange, history, limits
from dtpg.model.errors import InvalidArgumentError, OrchestrationNotFoundError
from dtpg.model.failures import decode_failure
from dtpg.model.labels import MissingLabel
from dtpg.model.states import OrchestrationQuery, OrchestrationState, OrchestrationStatus, Wait
from dtpg.store.scheduler import READ_HISTORIES, as_json, history_request
from dtpg.store.session import Row

T = TypeVar("T")

_STATUSES = {status.name.lower(): status for status in OrchestrationStatus}
_PAYLOADS = ("input", "output", "custom status")


class _WaitRow(msgspec.Struct):
    """One thing that an instance waits for, as sql/ gives it."""

    kind: str
    name: str | None
    version: str | None
    since: datetime
    state: str
    until: datetime | None
    attempt: int | None
    last_failure: str | None
    instance_id: str | None
    live_workers: int | None
    require: dict[str, list[str]]
    pinned_to: int | None
    missing_label: MissingLabel | None

    def public(self) -> Wait:
        return Wait(
            self.kind,
            self.name,
            self.version,
            self.since.astimezone(UTC),
            self.state,
            self.until and self.until.astimezone(UTC),
            self.attempt,
            decode_failure(self.last_failure) if self.last_failure else None,
            self.instance_id,
            self.live_workers,
            self.require,
            self.pinned_to,
            self.missing_label,
        )


class StateRow(msgspec.Struct, array_like=True, gc=False):
    """What `dtpg.state_of` gives."""

    instance_id: str
    key: int
    execution: int
    turns: int
    request_id: str
    name: str
    version: str | None
    status: str
    created_at: datetime
    updated_at: datetime
    input: str | None
    output: str | None
    custom_status: str | None
    failure: str | None
    tags: dict[str, str] | None
    parent_id: str | None
    stalled_reason: str | None
    waiting_on: list[_WaitRow] | None
    suspended_reason: str | None
    priority: int
    start_at: datetime | None
    unread_events: dict[str, int] | None
    unfetched: tuple[bool, bool, bool] | None
    """Whether it has an input, an output and a custom status, if they were not read."""
    require: dict[str, list[str]]
    tenant: str | None

    @property
    def execution_id(self) -> str:
        return exchange.execution_id(self.request_id, self.key, self.execution)

    def public(self) -> OrchestrationState:
        return OrchestrationState(
            self.instance_id,
            self.name,
            self.version,
            _STATUSES[self.status],
            self.created_at.astimezone(UTC),
            self.updated_at.astimezone(UTC),
            self.input,
            self.output,
            self.custom_status,
            decode_failure(self.failure) if self.failure else None,
            self.tags or {},
            self.parent_id,
            self.stalled_reason,
            [wait.public() for wait in self.waiting_on] if self.waiting_on else [],
            self.suspended_reason,
            self.priority,
            self.unread_events or {},
            self.require,
            self.tenant,
            tuple(compress(_PAYLOADS, self.unfetched)) if self.unfetched else (),
        )


class TurnRow(msgspec.Struct):
    """One turn of a history, as it is stored."""

    events: str


decode_state = msgspec.json.Decoder(StateRow).decode


def read_states(
    ids: Sequence[str],
    fetch_payloads: bool,
    until: str | None = None,
    patience: float | None = None,
) -> Query:
    """Its rows are an id, its key, and its state if that has reached `until`."""
    return Query(
        "select instance_id, key, state from dtpg.read_states($1, $2, $3)",
        (as_json(ids), bool(fetch_payloads), until),
        patience,
        is_frequent=True,
    )


def decode_states(rows: list[Row]) -> list[StateRow]:
    """Of rows that end in a state."""
    return [decode_state(row[-1]) for row in rows]


def as_conditions(**fields: object) -> str:
    """Return a query's conditions as the functions of sql/ take them. A None is left out."""
    return as_json({name: value for name, value in fields.items() if value is not None})


def query_states(conditions: str, fetch_payloads: bool, after: int, limit: int) -> Query:
    """Each of its rows is one state, in the order of their keys."""
    parameters = (conditions, fetch_payloads, after, limit)
    return Query("select * from dtpg.query_states($1, $2, $3, $4)", parameters)


def query_ended(conditions: str, after: tuple[datetime | None, int | None], limit: int) -> Query:
    """Its rows are an id, the time of its end and its key. `after` is the last two of a row."""
    return Query("select * from dtpg.query_ended($1, $2, $3, $4)", (conditions, *after, limit))


def not_found(instance_id: str) -> OrchestrationNotFoundError:
    return OrchestrationNotFoundError(f'No orchestration has the id "{instance_id}".')


def read_row(instance_id: str, fetch_payloads: bool) -> Plan[StateRow | None]:
    query = read_states([limits.checked_name("instance id", instance_id)], fetch_payloads)
    found = yield from read_opened(query, decode_states)
    return found[0] if found else None


def get_orchestration_state(
    instance_id: str, *, fetch_payloads: bool = True
) -> Plan[OrchestrationState | None]:
    """Return the instance's state, or None if there is no such instance."""
    row = yield from read_row(instance_id, fetch_payloads)
    return None if row is None else row.public()


def status_names(statuses: Iterable[OrchestrationStatus] | None) -> list[str] | None:
    if statuses is None:
        return None
    is_list = isinstance(statuses, Iterable) and not isinstance(statuses, str)
    given: list[object] = list(statuses) if is_list else [statuses]
    if not all(isinstance(status, OrchestrationStatus) for status in given):
        raise InvalidArgumentError("runtime_status must be a list of OrchestrationStatus.")
    return [str(status).lower() for status in given]


def checked_count(what: str, count: int | None, least: int) -> int | None:
    if count is not None and (not isinstance(count, int) or count < least):
        raise InvalidArgumentError(f"{what} is {count!r}, and must be {least} or more.")
    return count


def checked_prefix(prefix: str | None) -> str | None:
    is_blank = prefix is None or (isinstance(prefix, str) and not prefix.strip())
    return prefix if is_blank else limits.checked_name("id prefix", prefix)


def checked_query(query: T | None, query_type: type[T]) -> T:
    if query is not None and not isinstance(query, query_type):
        raise InvalidArgumentError(
            f"The query must be an {query_type.__name__}, not {type(query).__name__}."
        )
    return query or query_type()


def get_all_orchestration_states(
    orchestration_query: OrchestrationQuery | None = None,
) -> Plan[list[OrchestrationState]]:
    """Return the instances that match, oldest first. Page with the query's `limit` and `after`."""
    query = checked_query(orchestration_query, OrchestrationQuery)
    fields = {
        "name": None if query.name is None else limits.checked_name("name", query.name),
        "version": None if query.version is None else limits.checked_version(query.version),
        "statuses": status_names(query.runtime_status) or None,
        "created_from": limits.optional_time("created_time_from", query.created_time_from),
        "created_to": limits.optional_time("created_time_to", query.created_time_to),
        "prefix": checked_prefix(query.instance_id_prefix),
        "tags": limits.checked_tags(query.tags),
        "tenant": limits.checked_tenant(query.tenant),
        "stalled": None if query.stalled is None else bool(query.stalled),
    }
    conditions = as_conditions(**fields)
    page_size = min(checked_count("max_instance_count", query.max_instance_count, 1) or 1000, 1000)
    limit = checked_count("limit", query.limit, 0)

    after = 0
    if query.after is not None:
        if (last := (yield from read_row(query.after, False))) is None:
            raise not_found(query.after)
        after = last.key
    states: list[OrchestrationState] = []
    while wanted := page_size if limit is None else min(page_size, limit - len(states)):
        read = query_states(conditions, bool(query.fetch_inputs_and_outputs), after, wanted)
        page = yield from read_opened(read, decode_states)
        states += [row.public() for row in page]
        if len(page) < wanted:
            break
        after = page[-1].key
    return states


def get_orchestration_history(
    instance_id: str, *, execution_id: str | None = None
) -> Plan[list[history.AnyHistoryEvent]]:
    """Return the events of the instance's current execution, which is the only one kept."""
    while True:
        if (row := (yield from read_row(instance_id, True))) is None:
            raise not_found(instance_id)
        if execution_id not in (None, row.execution_id):
            raise OrchestrationNotFoundError(
                f'The orchestration "{instance_id}" is not in the execution {execution_id!r}, '
                "and only the current one has a history."
            )
        if (turns := (yield from read_turns(row))) is not None:
            return _filled_in(history.decode_turns(turns), row)


def read_turns(row: StateRow) -> Plan[list[str] | None]:
    """Return the turns that this state counts, or None if it has since continued or been purged."""
    turns: list[str] = []
    while len(turns) < row.turns:
        wanted = history_request([(row.key, row.execution, len(turns))])
        if not (page := (yield from read_opened(Query(READ_HISTORIES, [wanted]), _turn_rows))):
            return None
        turns += [turn.events for turn in page]
    return turns[: row.turns]


def _turn_rows(rows: list[Row]) -> list[TurnRow]:
    return [TurnRow(events) for _, _, events in rows]


def _filled_in(
    events: list[history.AnyHistoryEvent], row: StateRow
) -> list[history.AnyHistoryEvent]:
    now = row.created_at
    for event in events:
        if event.timestamp != history.UNSTAMPED:
            now = event.timestamp.astimezone(UTC)
        event.timestamp = now
        if isinstance(event, history.ExecutionStartedEvent):
            event.name, event.version, event.input = row.name, row.version, row.input
            event.instance_id, event.parent_instance_id = row.instance_id, row.parent_id
            event.execution_id, event.tenant = row.execution_id, row.tenant
        elif isinstance(event, history.ExecutionCompletedEvent) and event.status == "completed":
            event.result = row.output
        elif isinstance(event, history.ExecutionTerminatedEvent):
            event.input = row.output
    return events
