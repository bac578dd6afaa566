"""One execution's history as its SDK replays it, kept in memory between turns."""

from collections.abc import Iterable

from dtpg.gateway import events
from dtpg.gateway.history_to_proto import HistoryToProto
from dtpg.gateway.stubs import pb
from dtpg.model import history
from dtpg.replay.execution import Identity

_AWAITED = (
    events.TaskScheduled,
    events.ChildCreated,
    history.TimerCreatedEvent,
    events.EntityCalled,
    events.LockRequested,
)
_FAILURES = ("taskFailed", "subOrchestrationInstanceFailed")
_CALLS = ("taskScheduled", "subOrchestrationInstanceCreated")


class SdkHistory(HistoryToProto):
    """Keeps an execution's events in the protocol's form, and which tasks are open."""

    def __init__(
        self, identity: Identity, input_payload: str | None, origin: events.Origin | None = None
    ) -> None:
        super().__init__(identity, input_payload)
        self.origin = origin
        # In one message, the events share its memory and are copied in one go.
        self.past = pb.HistoryChunk().events
        self.length = 0
        self.now = history.UNSTAMPED
        self.ending: object = None
        self.has_begun = self.follows_rewind = self.is_in_section = False
        self.open_tasks: dict[int, history.Action] = {}
        self.carried: list[history.HistoryEvent] = []
        """The events that the previous execution passed on. They follow the start."""
        self.failed_children: dict[int, str] = {}
        """The version of each."""
        self.rewound: set[int] = set()
        self.span: events.Span | None = None
        self.custom_status: str | None = None
        """As this gateway last stored it, if it knows."""
        self._undo: list[int] = []

    def catch_up(self, turns: list[str]) -> None:
        """Take in turns that were stored by someone else."""
        self.custom_status = None
        for turn in turns:
            stored = events.decode_turns([turn])
            if self.has_begun or any(isinstance(event, events.Started) for event in stored):
                self.extend(self.in_order(stored))
            else:
                self.carried += [e for e in stored if isinstance(e, history.EventRaisedEvent)]

    def in_order(self, stored: list[history.HistoryEvent]) -> list[history.HistoryEvent]:
        """A turn's events as the SDK sees them."""
        return stored if self.has_begun else [*stored[:2], *self.carried, *stored[2:]]

    def extend(self, stored: Iterable[history.HistoryEvent]) -> None:
        for event in stored:
            self.add(event, self.to_proto(event))

    def add(self, event: history.HistoryEvent, proto: pb.HistoryEvent | None) -> None:
        self.length += 1
        match event:
            case history.Outcome():
                action = self.open_tasks.pop(event.task_scheduled_id, None)
                if isinstance(action, events.ChildCreated) and isinstance(event, history.Failure):
                    self.failed_children[action.event_id] = action.version
            case history.Action():
                if isinstance(event, _AWAITED):
                    self.open_tasks[event.event_id] = event
                if isinstance(event, events.LockRequested | events.UnlockSent):
                    self.is_in_section = isinstance(event, events.LockRequested)
                self.rewound.discard(event.event_id)
            case events.TurnStarted():
                self.now, self.span = event.timestamp, event.span or self.span
                self.follows_rewind = False
            case events.Started():
                self.has_begun, self.carried = True, []
            case events.Completed():
                self._undo = event.undo
                return
            case history.ExecutionRewoundEvent():
                self._rewind()
                return
        if proto is not None:
            self.past.append(proto)

    def failures_to_undo(self) -> tuple[list[int], bool]:
        """The tasks that a rewind would run again, and whether the code went on after them.

        Only the SDK knows which failures the code has handled. Those after which it asked for
        nothing more are taken to be what ended it. If there are none, it is all that failed.
        """
        failed: list[int] = []
        seen: set[int] = set()
        has_gone_on = False
        for event in reversed(self.past):
            if (number := _failed_task(event)) is not None:
                if number not in seen:  # else it was tried again
                    failed.append(number)
            elif event.eventId >= 0 and not event.HasField("entityUnlockSent"):
                if failed and not has_gone_on:
                    break
                has_gone_on = True
                seen.add(event.eventId)
        return failed, has_gone_on and bool(failed)

    def _rewind(self) -> None:
        """Take out each failed task's last attempt, so that the code asks for it again."""
        self.follows_rewind, self.rewound = True, set(self._undo)
        left, self._undo = set(self._undo), []
        kept = []
        for event in reversed(self.past):
            if event.eventId in left and event.WhichOneof("eventType") in _CALLS:
                left.remove(event.eventId)
            elif _failed_task(event) not in left:
                kept.append(event)
        self.past = pb.HistoryChunk(events=reversed(kept)).events


def _failed_task(event: pb.HistoryEvent) -> int | None:
    kind = event.WhichOneof("eventType")
    return int(getattr(event, kind).taskScheduledId) if kind in _FAILURES else None
