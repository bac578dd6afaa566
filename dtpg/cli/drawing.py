"""Draws one instance: its facts, its steps on a timeline, and what it waits for."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from rich.console import RenderableType
from rich.text import Text

from dtpg.cli import output
from dtpg.cli.options import status_of
from dtpg.client.findings import in_words
from dtpg.client.timeline import Step, steps_of
from dtpg.model import history
from dtpg.model.failures import FailureDetails
from dtpg.model.labels import describe
from dtpg.model.states import OrchestrationState, Wait

_STEPS_SHOWN = 40
_BAR_WIDTH = 12


def draw(
    state: OrchestrationState, events: Sequence[history.AnyHistoryEvent], everything: bool
) -> Iterator[RenderableType]:
    yield output.table(("", ""), (fact for fact in _facts(state, everything) if fact[1]))
    if steps := steps_of(events):
        yield ""
        yield output.table(
            ("step", "status", "timeline", ">took", "worker", "result"),
            _step_rows(state, steps, everything),
        )
    if state.waiting_on:
        yield Text("\nWaiting for", "bold")
        for words, count in Counter(map(_wait_in_words, state.waiting_on)).items():
            yield output.cell(f"  {words}" + (f" ({count} of them)" if count > 1 else ""))


def summary_of(state: OrchestrationState) -> Text:
    """Say in a few words why the instance has not completed."""
    if state.failure_details or state.stalled_reason:
        cause = state.failure_details.message if state.failure_details else state.stalled_reason
        return output.cell(output.shortened(cause, 60))
    if state.suspended_reason or not state.waiting_on:
        return output.cell(output.shortened(state.suspended_reason, 60))
    if unhosted := next(filter(_is_unhosted, state.waiting_on), None):
        label = f" with {unhosted.missing_label.wanted}" if unhosted.missing_label else ""
        return output.cell(
            f"no worker{label} for {output.routed(unhosted.name, unhosted.version)}", "red"
        )
    more = f" and {len(state.waiting_on) - 1} more" if state.waiting_on[1:] else ""
    return output.cell(f"waits for {_subject(state.waiting_on[0])}{more}")


def _facts(state: OrchestrationState, everything: bool) -> Iterator[tuple[str, object]]:
    def payload(text: str | None) -> str | None:
        text = output.readable(text)
        return text if everything else output.shortened(text, 400)

    yield "instance", output.cell(state.instance_id, "bold")
    yield "name", output.routed(state.name, state.version)
    yield "status", output.status(status_of(state))
    yield "reason", state.suspended_reason
    yield "created", output.stamp(state.created_at)
    yield "updated", output.stamp(state.last_updated_at)
    yield "priority", state.priority
    yield "tenant", state.tenant
    yield "requires", describe(state.require)
    yield "parent", state.parent_instance_id
    yield "tags", ", ".join(f"{name}={value}" for name, value in state.tags.items())
    yield "input", payload(state.serialized_input)
    yield "custom status", payload(state.serialized_custom_status)
    yield "output", payload(state.serialized_output)
    unread = ", ".join(f"{name} ({count:,})" for name, count in state.unread_events.items())
    yield "unread events", output.cell(unread, "yellow")
    yield "stalled", output.paragraph(state.stalled_reason or "", "red")
    label, failure = "failure", state.failure_details
    while failure is not None:
        yield label, output.paragraph(payload(_in_one(failure)) or "", "red")
        if everything or failure.inner_failure is None:
            yield "", output.paragraph((failure.stack_trace or "").rstrip(), "dim")
        label, failure = "caused by", failure.inner_failure


def _in_one(failure: FailureDetails) -> str:
    return f"{failure.error_type.rpartition('.')[2]}: {failure.message}"


def _label(step: Step) -> str:
    if step.kind not in ("activity", "child"):
        return f"{step.kind} {step.name}"
    name = output.routed(step.name, step.version)
    return name if step.instance_id is None else f"{name} as {step.instance_id}"


def _step_rows(
    state: OrchestrationState, steps: list[Step], everything: bool
) -> Iterator[tuple[object, ...]]:
    has_ended = status_of(state) in ("completed", "failed", "terminated")
    first = steps[0].began_at
    last = state.last_updated_at if has_ended else datetime.now(UTC)
    whole = max((last - first).total_seconds(), 1e-3)

    def column(time: datetime) -> int:
        return min(max(int((time - first).total_seconds() / whole * _BAR_WIDTH), 0), _BAR_WIDTH - 1)

    if not everything and len(steps) > _STEPS_SHOWN:
        yield (output.cell(f"{len(steps) - _STEPS_SHOWN:,} earlier: see --all", "dim"),)
        steps = steps[-_STEPS_SHOWN:]
    for step in steps:
        word = "abandoned" if has_ended and not step.ended_at else step.state
        status, ended = output.status(word), step.ended_at or last
        mark = "━" if step.ended_at else "┄"
        bar = " " * column(step.began_at) + mark * (column(ended) - column(step.began_at) + 1)
        detail = _in_one(step.failure) if step.failure else output.readable(step.detail)
        yield (
            _label(step),
            status,
            Text(bar, status.style),
            in_words(ended - step.began_at) if ended > step.began_at else None,
            step.worker,
            detail if everything else output.shortened(detail, 40),
        )


def _is_unhosted(wait: Wait) -> bool:
    return wait.live_workers == 0 and wait.state == "pending"


def _is_own_turn(wait: Wait) -> bool:
    return wait.kind == "orchestration" and wait.instance_id is None


def _subject(wait: Wait) -> str:
    if _is_own_turn(wait):
        return "its next turn"
    return f"{wait.kind} {wait.instance_id or output.routed(wait.name, wait.version)}".rstrip()


def _wait_in_words(wait: Wait) -> str:
    state = "held back by a limit" if wait.state == "limited" else wait.state
    if _is_own_turn(wait) and state == "running":
        state = "with a worker"  # which may only be keeping it for a result that is about to come
    parts = [f"{state} for {output.age(wait.since)}"]
    if wait.attempt and wait.attempt > 1:
        parts.append(f"attempt {wait.attempt}")
    if wait.until:
        parts.append(
            f"{'due' if wait.state == 'delayed' else 'times out'} {output.when(wait.until)}"
        )
    if wait.live_workers is not None:
        count = wait.live_workers
        labels = wait.missing_label or describe(wait.require)
        having = f" with {labels}" if labels else ""
        parts.append(f"{count or 'no'} live worker{'s' if count > 1 else ''}{having}")
    if wait.pinned_to is not None:
        parts.append(f"pinned to worker {wait.pinned_to}")
    if wait.last_failure:
        parts.append(f"last failed with {output.shortened(_in_one(wait.last_failure), 200)}")
    return f"{_subject(wait)}: {', '.join(parts)}"
