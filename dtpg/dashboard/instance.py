"""The page of one instance."""

from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

from starlette.responses import Response

from dtpg.client import browsing, timeline
from dtpg.client.states import not_found
from dtpg.dashboard import inputs
from dtpg.dashboard.axis import Axis
from dtpg.dashboard.visit import Visit
from dtpg.model import history
from dtpg.model.entities import EntityInstanceId
from dtpg.model.errors import InvalidArgumentError
from dtpg.model.states import OrchestrationState

_ROWS = 100
_CHILDREN = 10
_LAST_TURN = 10**9
_ENDED = ("completed", "failed", "terminated")


class HistoryRow(NamedTuple):
    """One event, as the history's table shows it."""

    at: datetime
    type: str
    task: int | None
    subject: str | None
    worker: str | None
    detail: str | None


def _row(event: history.AnyHistoryEvent) -> HistoryRow:
    fields = event.to_dict()

    def first_of(*names: str) -> str | None:
        return next((fields[name] for name in names if fields.get(name)), None)

    failure = getattr(event, "failure_details", None)
    return HistoryRow(
        event.timestamp,
        fields["type"],
        fields.get("event_id", fields.get("task_scheduled_id")),
        first_of("name", "operation", "status"),
        fields.get("worker"),
        f"{failure.error_type}: {failure.message}"
        if failure
        else first_of("input", "result", "reason", "message"),
    )


def _state_of(visit: Visit, *, fetch_payloads: bool) -> OrchestrationState:
    instance_id = inputs.linked(visit.query, "id")
    state = visit.client.get_orchestration_state(instance_id, fetch_payloads=fetch_payloads)
    if state is None:
        raise not_found(instance_id)
    return state


def page(visit: Visit) -> Response:
    """A long history is shown a stretch of turns at a time, by default the latest."""
    state = _state_of(visit, fetch_payloads=False)
    first, last = inputs.integer(visit.query, "from"), inputs.integer(visit.query, "to")
    turn = next(given for given in (first, last, _LAST_TURN) if given is not None)
    detail = visit.client.run(browsing.instance(state.instance_id, turn, backwards=first is None))
    events = timeline.stamped(detail.stretch)
    steps = timeline.steps_of(events)
    status = state.runtime_status.name.lower()
    has_ended, reaches_end = status in _ENDED, detail.next_turn >= detail.turns

    axis = Axis(state.created_at, state.last_updated_at if has_ended else visit.hub.now)
    if events and not reaches_end:
        axis = axis._replace(end=events[-1].timestamp)
    if events and (detail.first_turn or detail.execution > 1):
        axis = axis._replace(start=events[0].timestamp)
    else:
        steps.insert(0, _start(state, events))

    shown = visit.rows_of(steps, "steps", _ROWS)
    shown_events = visit.rows_of(events, "events", _ROWS)
    for step in shown.rows:
        if step.ended_at is None and (has_ended or not reaches_end):
            step.state = "abandoned" if reaches_end else "continues"
    if not has_ended:
        _follow_work_items(visit, state.instance_id, shown.rows)
    children = browsing.instances({"parent": state.instance_id}, inputs.LAST_KEY, _CHILDREN)
    return visit.page(
        "instance",
        state=state,
        status=status,
        has_ended=has_ended,
        detail=detail,
        waits=sorted(state.waiting_on, key=lambda wait: wait.live_workers != 0),
        findings={(f.kind, f.name, f.version): f for f in visit.findings()},
        axis=axis,
        steps=shown,
        events=shown_events,
        event_rows=[_row(event) for event in shown_events.rows],
        children=visit.client.run(children),
    )


def _start(state: OrchestrationState, events: list[history.AnyHistoryEvent]) -> timeline.Step:
    """The wait for the first turn."""
    step = timeline.Step("start", state.name, state.created_at)
    match events:
        case [history.OrchestratorStartedEvent() as turn, *_]:
            return replace(step, ended_at=turn.timestamp, state="completed", worker=turn.worker)
    return step


def _follow_work_items(visit: Visit, instance_id: str, steps: list[timeline.Step]) -> None:
    unfinished = {
        step.task: step
        for step in steps
        if step.kind == "activity" and step.task is not None and step.ended_at is None
    }
    for step in unfinished.values():
        if step.state == "waiting":
            step.state = "finished"  # unless it has an item: its outcome waits for the next turn
    for item in visit.client.run(browsing.open_tasks(instance_id, list(unfinished))):
        unfinished[item.task].follow(item)


def download(visit: Visit) -> Response:
    """A whole payload, as a file."""
    part = visit.query.get("part")
    if part == "state":
        entity = visit.client.get_entity(EntityInstanceId.parse(inputs.linked(visit.query, "id")))
        text = entity and entity.serialized_state
    elif part in ("input", "output", "custom_status"):
        text = getattr(_state_of(visit, fetch_payloads=True), f"serialized_{part}")
    else:
        raise InvalidArgumentError("The part must be input, output, custom_status or state.")
    disposition = {"Content-Disposition": f'attachment; filename="{part}.json"'}
    return Response(text or "null", media_type="application/json", headers=disposition)
