"""Rewinding. History is append-only, so a rewind changes how it is read.

A failed execution records a plan: the point at which its code first saw the unhandled failure,
and the tasks that failed. Read after a rewind, the history has no failure of those tasks and
nothing that the code did from that point on. Results and events that came later are kept.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from dtpg.model import history
from dtpg.model.errors import OrchestrationCancelledError
from dtpg.model.exchange import RewindInfo
from dtpg.model.failures import WorkerLostError, is_retryable
from dtpg.replay.cancellation import Cancellation
from dtpg.replay.journal import Journal, handled_at
from dtpg.replay.sections import Sections
from dtpg.replay.tasks import Task, origin_of

Indexed = tuple[int, history.HistoryEvent]


class Resumed(history.HistoryEvent):
    """Never stored. It stands where a rewound execution takes its new course."""

    plan: history.RewindPlan
    cancelled: list[int]
    """Tasks whose cancellation is undone."""
    is_fresh: bool
    """No turn has recorded the new course yet."""


class Reopened(history.HistoryEvent):
    """Never stored. It stands where the rewind was asked for, and tasks are scheduled again."""

    plan: history.RewindPlan
    cancelled: list[int]


def plan_for(
    error: BaseException, journal: Journal, sections: Sections, cancellation: Cancellation
) -> tuple[history.RewindPlan, RewindInfo]:
    """Work out what a rewind must undo of an execution that has failed with this error."""
    chain = _chain(error)
    origin = next(filter(None, map(origin_of, chain)), None)
    failed: list[Task[Any]] = list(origin._failed_leaves()) if origin else []
    moments = [task._seen_at for task in failed] or [handled_at(link) for link in chain]
    seen_at = min([journal.moment(), *filter(None, moments)])
    tasks = sorted({task_id for task in failed if (task_id := task._rerun_id()) is not None})
    info = RewindInfo(is_retryable(error), tasks)
    left_at = sections.left_at
    links = (*chain, cancellation.pending)
    # A fault in the code that handles a failure can be fixed, and a rewind then gets past it.
    has_handler_failed = origin_of(error) is None and error.__cause__ is None
    if any(isinstance(link, OrchestrationCancelledError) for link in links):
        info.obstacle = "cancelled"
    elif sections.current is not None or (left_at is not None and left_at.event >= seen_at.event):
        info.obstacle = "section"
    elif not has_handler_failed and any(isinstance(t._error, WorkerLostError) for t in failed):
        info.obstacle = "pin"
    elif journal.last_work_id >= seen_at.next_id:
        info.obstacle = "work"
    plan = history.RewindPlan(seen_at.event, seen_at.next_id, journal.next_id, tasks)
    return plan, info


def _chain(error: BaseException) -> list[BaseException]:
    chain = [error]
    # `from None` hides a failure from the traceback, and does not handle it.
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and len(chain) < 100:
        chain.append(cause)
    return chain


def as_rewound(events: Iterable[Indexed]) -> list[Indexed]:
    """Return the history as replay reads it, each event still with its stored index."""
    stored = list(events)
    last_turn_at = next((index for index, event in reversed(stored) if not _is_rewind(event)), -1)
    result: list[Indexed] = []
    for index, event in stored:
        if not _is_rewind(event):
            result.append((index, event))
            continue
        ending = result[-1][1] if result else None
        # Otherwise it failed outside its code, as poison, so there is nothing to undo.
        if isinstance(ending, history.ExecutionCompletedEvent) and (plan := ending.rewind):
            result, cancelled = _undo(result[:-1], plan, is_fresh=index > last_turn_at)
            result.append((index, Reopened(plan, cancelled, timestamp=event.timestamp)))
    return result


def _is_rewind(event: history.HistoryEvent) -> bool:
    return type(event) is history.ExecutionRewoundEvent


def _undo(
    events: list[Indexed], plan: history.RewindPlan, *, is_fresh: bool
) -> tuple[list[Indexed], list[int]]:
    """Return what is left of the events, and the tasks whose cancellation is undone."""
    cut = next(place for place, (index, _) in enumerate(events) if index == plan.cut)
    rerun = set(plan.tasks)

    def is_kept(index: int, event: history.HistoryEvent) -> bool:
        match event:
            case history.Outcome(task_scheduled_id=task):
                return task not in rerun and not plan.first_dropped_id <= task < plan.first_free_id
            case history.Action():
                return event.event_id < plan.first_dropped_id
            case history.PayloadRejectedEvent():
                return event.during < plan.cut
            case history.TaskCancelRequestedEvent():
                return index < plan.cut
        return True

    before, after = events[:cut], events[cut:]
    cancelled = [
        event.task_scheduled_id
        for _, event in after
        if isinstance(event, history.TaskCancelRequestedEvent)
    ]
    kept = [
        *(found for found in before if is_kept(*found)),
        (-1, Resumed(plan, cancelled, is_fresh)),
        *(found for found in after if is_kept(*found)),
    ]
    return kept, cancelled
