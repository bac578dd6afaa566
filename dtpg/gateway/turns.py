"""One turn of an SDK's orchestration: the request for its worker, and what the response commits."""

from msgspec.structs import replace

from dtpg.gateway import events, wire
from dtpg.gateway.actions import Requests
from dtpg.gateway.sdk_history import SdkHistory
from dtpg.gateway.stubs import pb
from dtpg.model import history, limits
from dtpg.model.errors import (
    DtpgError,
    InvalidArgumentError,
    LimitExceededError,
    OrchestrationCancelledError,
)
from dtpg.model.exchange import Actions, Continuation, Message, RewindInfo, Turn
from dtpg.model.failures import encode_failure
from dtpg.replay.turn_rules import is_history_full, last_id, not_before_timers, out_of_room

_OUTCOMES: dict[type, tuple[type[history.Success], type[history.Failure] | None]] = {
    events.TaskScheduled: (history.TaskCompletedEvent, history.TaskFailedEvent),
    events.ChildCreated: (
        history.SubOrchestrationInstanceCompletedEvent,
        history.SubOrchestrationInstanceFailedEvent,
    ),
    events.EntityCalled: (
        history.EntityOperationCompletedEvent,
        history.EntityOperationFailedEvent,
    ),
    events.LockRequested: (history.EntityLockGrantedEvent, None),
    history.TimerCreatedEvent: (history.TimerFiredEvent, None),
}
_NO_ACTIONS = Actions()


class SdkTurn:
    """Makes a request of the mail, and a `Turn` of the response."""

    def __init__(
        self,
        sdk_history: SdkHistory,
        started: history.OrchestratorStartedEvent,
        mail: list[Message],
    ) -> None:
        self._sdk_history, self._mail = sdk_history, mail
        now = max(started.timestamp, sdk_history.now)
        now = not_before_timers(now, mail, sdk_history, _open_action)
        self._started = events.TurnStarted(started.worker, started.worker_id, timestamp=now)
        self._opening: list[history.HistoryEvent] = [self._started]
        if not sdk_history.has_begun:
            origin = replace(sdk_history.origin or events.Origin(), instance_id="", request_id="")
            self._opening.append(events.Started(origin=origin))
        self._news: list[tuple[history.HistoryEvent, Message]] = []
        for message in mail:
            if (event := self._event_for(message)) is not None:
                self._news.append((event, message))
        self._protos: list[pb.HistoryEvent] = []
        self.unread: list[Message] = []
        """What the worker has left for another turn."""

    def _event_for(self, message: Message) -> history.HistoryEvent | None:
        if message.type == "event":
            return history.EventRaisedEvent(message.name or "", message.payload)
        if message.task is None:
            return history.ExecutionCancelledEvent(message.payload)
        number = events.action_of(message.task)
        if (action := self._sdk_history.open_tasks.get(number)) is None:
            return None
        success, failure = _OUTCOMES[type(action)]
        event: history.Success | history.Failure
        if failure is None or message.type == "completed":
            event = success(number, message.payload, message.worker, message.worker_id)
        else:
            event = failure(number, message.payload or "", message.worker, message.worker_id)
        event.started_at = message.started_at
        return event

    def without_worker(self, history_bytes: int) -> Turn | None:
        """The turn, if there is nothing in it for the orchestrator."""
        sdk_history = self._sdk_history
        if is_history_full(sdk_history.length, history_bytes):
            return self._ended_by(out_of_room())
        for event, _ in self._news:
            if isinstance(event, history.ExecutionCancelledEvent):
                return self._cancelled(event)
        if sdk_history.has_begun and not self._news and not sdk_history.follows_rewind:
            return self._new_turn()
        return None

    def _cancelled(self, event: history.ExecutionCancelledEvent) -> Turn:
        """The SDKs have no way to hear of it, so no compensation runs."""
        reason = f": {event.reason}" if event.reason else ""
        error = OrchestrationCancelledError(f"The orchestration was cancelled{reason}")
        self._opening.append(event)
        turn = self._failed(error, RewindInfo(False, [], "cancelled"))
        turn.actions = Actions(cancels=list(map(events.task_of, self._sdk_history.open_tasks)))
        return turn

    def request(self, *, streams_history: bool) -> pb.WorkItem:
        sdk_history, item = self._sdk_history, pb.WorkItem()
        new_events = [*sdk_history.in_order(self._opening), *(event for event, _ in self._news)]
        self._protos = [
            found for found in map(sdk_history.to_proto, new_events) if found is not None
        ]
        request = item.orchestratorRequest
        request.instanceId = sdk_history.identity.instance_id
        request.executionId.value = sdk_history.identity.execution_id
        # Zero says that messages to entities arrive in order. Without it Go allows none.
        request.entityParameters.entityMessageReorderWindow.SetInParent()
        request.newEvents.extend(self._protos)
        if streams_history and sdk_history.has_begun:
            request.requiresHistoryStreaming = True
        else:
            request.pastEvents.extend(sdk_history.past)
        if (span := sdk_history.span) is not None:
            request.orchestrationTraceContext.spanID.value = span.span_id
            request.orchestrationTraceContext.spanStartTime.FromNanoseconds(span.start_ns)
        return item

    def answered(self, response: pb.OrchestratorResponse) -> Turn:
        """What cannot be stored fails the instance, since the code would ask for it again."""
        self._leave_unread(response)
        try:
            return self._decided(response)
        except (InvalidArgumentError, LimitExceededError) as error:
            self._opening += [event for event, _ in self._news]
            return self._failed(error, RewindInfo(retryable=False, tasks=[]))

    def _leave_unread(self, response: pb.OrchestratorResponse) -> None:
        if not response.HasField("numEventsProcessed"):
            return
        # The count leaves out the turn's first event.
        read = response.numEventsProcessed.value + 1 - (len(self._protos) - len(self._news))
        # A turn that had read nothing would come round again for ever.
        if 0 <= read < len(self._news) and (read or not self._sdk_history.has_begun):
            at = next(i for i, found in enumerate(self._mail) if found is self._news[read][1])
            self._mail, self.unread = self._mail[:at], self._mail[at:]
            del self._news[read:]

    def _decided(self, response: pb.OrchestratorResponse) -> Turn:
        sdk_history, turn = self._sdk_history, self._new_turn()
        was_in_section, follows_rewind = sdk_history.is_in_section, sdk_history.follows_rewind
        self._note_span(response.orchestrationTraceContext)
        news = [event for event, _ in self._news]
        for event, proto in zip(
            [*sdk_history.in_order(self._opening), *news], self._protos, strict=False
        ):
            sdk_history.add(event, proto)

        ending, asked = None, []
        for action in response.actions:
            if action.HasField("completeOrchestration"):
                ending = ending or action.completeOrchestration
            elif action.id not in sdk_history.open_tasks:
                asked.append(action)
        if follows_rewind and ending is not None and ending.HasField("failureDetails"):
            asked = []  # the rewound history does not replay, so its tasks must not run again
        requests = Requests(sdk_history)
        for action in asked:
            requests.add(action)
        sdk_history.extend(requests.events)

        status = wire.stored_payload(response.customStatus, "custom status") or "null"
        if status != sdk_history.custom_status:
            turn.custom_status = sdk_history.custom_status = status
        stored = [*self._opening, *news, *requests.events]
        sdk_history.ending = ending
        if ending is None:
            turn.events = history.encode_turn(stored)
        elif ending.orchestrationStatus == pb.ORCHESTRATION_STATUS_CONTINUED_AS_NEW:
            requests.actions.continuation = self._continuation(ending)
        else:
            turn.events = history.encode_turn([*stored, self._end(turn, ending, was_in_section)])
        limits.check_size("turn", len(turn.events or ""), limits.TURN_BYTES)
        turn.calls = requests.calls
        turn.actions = None if requests.actions == _NO_ACTIONS else requests.actions
        return turn

    def _note_span(self, given: pb.OrchestrationTraceContext) -> None:
        if given.spanID.value and self._sdk_history.span is None:
            span_id = limits.storable_text(given.spanID.value, limits.NAME_BYTES)
            self._started.span = events.Span(span_id, given.spanStartTime.ToNanoseconds())

    def _continuation(self, ending: pb.CompleteOrchestrationAction) -> Continuation:
        carried = [
            history.EventRaisedEvent(
                found.eventRaised.name, wire.stored_payload(found.eventRaised.input, "event data")
            )
            for found in ending.carryoverEvents
            if found.HasField("eventRaised")
        ]
        return Continuation(
            wire.stored_payload(ending.result, "input"),
            limits.checked_version(ending.newVersion.value) or None,
            history.encode_turn([self._started, *carried]) if carried else None,
        )

    def _end(
        self, turn: Turn, ending: pb.CompleteOrchestrationAction, was_in_section: bool
    ) -> events.Completed:
        if ending.orchestrationStatus == pb.ORCHESTRATION_STATUS_COMPLETED:
            turn.status, turn.output = "completed", wire.stored_payload(ending.result, "output")
            return events.Completed("completed")
        undo, has_gone_on = self._sdk_history.failures_to_undo()
        turn.status, turn.failure = "failed", wire.stored_failure(ending.failureDetails)
        turn.rewind = RewindInfo(
            not ending.failureDetails.isNonRetriable,
            list(map(events.task_of, undo)),
            "section" if was_in_section else "work" if has_gone_on else None,
        )
        return events.Completed("failed", failure=turn.failure, undo=undo)

    def _failed(self, error: DtpgError, info: RewindInfo) -> Turn:
        if self._sdk_history.is_in_section:
            info.obstacle = info.obstacle or "section"
        return self._ended_by(Turn(status="failed", failure=encode_failure(error), rewind=info))

    def _ended_by(self, turn: Turn) -> Turn:
        turn.read_to = last_id(self._mail)
        ended = events.Completed("failed", failure=turn.failure)
        turn.events = history.encode_turn([*self._opening, ended])
        self._sdk_history.ending = ended
        return turn

    def _new_turn(self) -> Turn:
        return Turn(read_to=last_id(self._mail))


def _open_action(sdk_history: SdkHistory, task: int) -> object:
    return sdk_history.open_tasks.get(events.action_of(task))
