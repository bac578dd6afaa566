"""Checks new code against stored histories, before a deploy."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dtpg.model import history, limits
from dtpg.model.envelopes import check_available
from dtpg.model.errors import InvalidArgumentError, NonDeterminismError
from dtpg.model.payload_fields import EVENT_FIELDS
from dtpg.replay.comparison import Change, Comparison
from dtpg.replay.execution import Execution, Identity
from dtpg.replay.guard import WithoutAsyncio
from dtpg.worker.hosting.registry import Hosted, Registry


class Replayed(NamedTuple):
    """What came of replaying one history."""

    ending: object
    changes: dict[int, Change]
    """The steps that differ from their records without contradicting them."""


def check_replay(registry: Registry, histories: Iterable[Sequence[history.HistoryEvent]]) -> None:
    problems = [problem for events in histories if (problem := _problem_with(registry, events))]
    if problems:
        raise NonDeterminismError("\n".join(problems))


def _problem_with(registry: Registry, events: Sequence[history.HistoryEvent]) -> str | None:
    if isinstance(events, history.HistoryEvent):
        raise InvalidArgumentError(
            "check_replay takes a list of histories. Put this one in a list."
        )
    start = next(
        (found for found in events if isinstance(found, history.ExecutionStartedEvent)), None
    )
    if start is None:
        return None  # its code has not run yet
    version = start.version or ""
    hosted = registry.lookup("orchestration", start.name, version)
    if hosted is None:
        in_version = f' in version "{version}"' if version else ""
        return f'{start.instance_id}: this worker has no orchestrator "{start.name}"{in_version}.'
    identity = Identity(
        start.instance_id,
        start.execution_id,
        start.name,
        version,
        start.parent_instance_id,
        start.tenant,
    )
    try:
        replay(hosted, identity, start.input, events)
    except NonDeterminismError as error:
        return f"{start.instance_id}: {error}"
    return None


def replay(
    hosted: Hosted,
    identity: Identity,
    input: str | None,
    events: Sequence[history.HistoryEvent],
    has_store: bool = False,
) -> Replayed:
    """Run the code through a history, or raise NonDeterminismError."""
    payloads = [input, *(getattr(event, name, None) for event in events for name in EVENT_FIELDS)]
    for payload in payloads:
        check_available(payload, f"history of {identity.instance_id!r}")
    has_store = has_store or any(len(payload or "") > limits.PAYLOAD_BYTES for payload in payloads)
    execution = Execution(hosted.orchestrate, identity, input, has_store)
    comparison = execution.journal.comparison = Comparison()
    try:
        with WithoutAsyncio():
            execution.replay(events)
        return Replayed(execution.ending, comparison.changes)
    finally:
        execution.close()
        execution.release()
