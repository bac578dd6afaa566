"""Pairs a history's actions with their outcomes, for `dtpg show` and the dashboard."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from dtpg.client.browsing import OpenTask
from dtpg.model import history
from dtpg.model.failures import FailureDetails


@dataclass(slots=True)
class Step:
    """One row of a timeline: something that the code asked for, or that reached it."""

    kind: str
    name: str
    began_at: datetime
    task: int | None = None
    started_at: datetime | None = None
    """When the wait ended and the run began, where that is known."""
    ended_at: datetime | None = None
    state: str = "waiting"
    worker: str | None = None
    attempt: int | None = None
    instance_id: str | None = None
    version: str = ""
    detail: str | None = None
    """Its result, an event's data, or an operator's reason."""
    failure: FailureDetails | None = None

    def settle(self, outcome: history.Success | history.Failure, at: datetime) -> None:
        self.ended_at, self.worker, self.attempt = at, outcome.worker, outcome.attempt
        if self.kind == "activity":
            self.started_at = outcome.started_at or (self.began_at if outcome.worker else None)
        if isinstance(outcome, history.Success):
            self.state, self.detail, self.failure = "completed", outcome.result, None
        else:
            self.state = "cancelled" if outcome.cause == "dropped" else "failed"
            self.failure = outcome.failure_details

    def follow(self, item: OpenTask) -> None:
        """Take on the state of its work item."""
        self.worker, self.attempt = item.worker, item.attempt
        self.started_at = item.ready_at if item.is_claimed else None
        if item.is_claimed:
            self.state = "running"
        elif item.is_delayed:
            self.state = "retrying"
        else:
            self.state = "pending" if item.is_hosted else "unhosted"


def stamped(turns: list[str]) -> list[history.AnyHistoryEvent]:
    """Only a turn's first event stores the time."""
    events, now = history.decode_turns(turns), history.UNSTAMPED
    for event in events:
        now = event.timestamp = now if event.timestamp == history.UNSTAMPED else event.timestamp
    return events


def steps_of(events: Iterable[history.AnyHistoryEvent]) -> list[Step]:
    steps: list[Step] = []
    by_task: dict[int, Step] = {}
    for event in events:
        if isinstance(event, history.Success | history.Failure):
            if step := by_task.get(event.task_scheduled_id):
                step.settle(event, event.timestamp)
        elif isinstance(event, history.TaskCancelRequestedEvent):
            # Any other task goes on until its outcome comes.
            if (step := by_task.get(event.task_scheduled_id)) and step.kind == "timer":
                step.ended_at, step.state = event.timestamp, "cancelled"
        elif step := _begun_by(event):
            steps.append(step)
            if step.task is not None:
                by_task[step.task] = step
    return steps


def _begun_by(event: history.AnyHistoryEvent) -> Step | None:
    at = event.timestamp
    match event:
        case history.TaskScheduledEvent():
            return Step("activity", event.name, at, event.event_id, version=event.version)
        case history.SubOrchestrationInstanceCreatedEvent():
            child, version = event.instance_id, event.version
            return Step(
                "child", event.name, at, event.event_id, at, instance_id=child, version=version
            )
        case history.TimerCreatedEvent():
            return Step("timer", f"until {event.fire_at:%Y-%m-%d %H:%M:%S %Z}", at, event.event_id)
        case history.EntityOperationCalledEvent():
            name = f"{event.operation} on {event.target_instance_id}"
            return Step("entity", name, at, event.event_id)
        case history.EntityLockRequestedEvent():
            return Step("lock", ", ".join(event.lock_set), at, event.event_id)
        case history.EntityUnlockSentEvent():
            return Step("unlock", ", ".join(event.lock_set), at, ended_at=at, state="sent")
        case history.EventRaisedEvent():
            return Step("event", event.name, at, ended_at=at, state="received", detail=event.input)
        case history.EventSentEvent():
            name = f"{event.name} to {event.instance_id}"
            return Step("event", name, at, ended_at=at, state="sent")
        case history.EntityOperationSignaledEvent():
            name = f"{event.operation} to {event.target_instance_id}"
            return Step("signal", name, at, ended_at=at, state="sent")
        case history.ExecutionCancelledEvent():
            return Step(
                "operator", "Cancel", at, ended_at=at, state="received", detail=event.reason
            )
        case history.ExecutionRewoundEvent():
            return Step(
                "operator", "Rewind", at, ended_at=at, state="received", detail=event.reason
            )
    return None
