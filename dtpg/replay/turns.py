"""One live turn of an orchestration: messages in, and out what the scheduler must record and do."""

from collections.abc import Sequence

from msgspec.structs import replace

from dtpg.model import history, limits, spools
from dtpg.model.exchange import (
    Actions,
    Call,
    Continuation,
    Looked,
    Message,
    Section,
    Send,
    Start,
    Timer,
    Turn,
    Unread,
    UnreadEvent,
)
from dtpg.model.failures import encode_failure
from dtpg.replay import rewind
from dtpg.replay.events import Received
from dtpg.replay.execution import Continued, Execution, Raised, Returned
from dtpg.replay.lookahead import MailAhead
from dtpg.replay.scheduled import TimerTask
from dtpg.replay.turn_rules import is_history_full, last_id, not_before_timers, out_of_room

_STARTED = history.ExecutionStartedEvent()


def take_turn(
    execution: Execution,
    started: history.OrchestratorStartedEvent,
    messages: Sequence[Message],
    history_bytes: int = 0,
    unreplayed: Sequence[history.HistoryEvent] = (),
) -> Turn:
    """Catch up with the history, and run the code on the messages.

    Those after a continue-as-new stay unread.
    """
    turn = Turn()
    events: list[history.HistoryEvent] = [started]
    ahead = _events_in(messages, events, execution.length + len(unreplayed))
    if unreplayed:
        execution.replay(unreplayed, ahead)
    now = not_before_timers(started.timestamp, messages, execution, _timer_of)
    if now is not started.timestamp:
        events[0] = started = replace(started, timestamp=now)

    unread_before = execution.events.unread_counts(None)
    if is_history_full(execution.length, history_bytes):
        return out_of_room(unread_before)

    _record(execution, events, turn)  # what a rewind has set going
    clock = execution.journal.now
    execution.begin_turn(started.timestamp)
    execution.events.ahead = ahead
    if not execution.has_begun:
        _handle(execution, _STARTED, events, turn)
    for message in messages:
        if isinstance(execution.ending, Continued):
            break
        turn.read_to = message.id or turn.read_to
        if (event := _event_for(execution, message, ahead)) is None:
            continue
        if execution.repeated and message.type == "timer" and message.task in execution.repeated:
            # It may have fired before a rewind set it again, and then the second is still there.
            _actions_of(turn).cancels.append(message.task)
        if execution.ending is None:
            _handle(execution, event, events, turn)
        elif isinstance(event, history.EventRaisedEvent):
            execution.events.buffer(Received(execution.length + len(events), event))
            events.append(event)
        elif isinstance(execution.ending, Raised):
            events.append(event)  # a rewind will need it

    if execution.length + len(events) > limits.HISTORY_EVENTS:
        return out_of_room(unread_before)
    if execution.ending is not None:
        _end(execution, started, events, turn, ahead)
    else:
        turn.awaited_events = execution.events.end_turn()
    execution.events.ahead = None
    turn.unread_events = execution.events.unread_counts(None if turn.status else 100)
    if execution.events.looked_before:
        turn.looked = _looked(execution, messages)
    turn.custom_status, execution.custom_status = execution.custom_status, None
    # The turn after a rewind is always recorded, which settles the new course.
    follows_rewind, execution.follows_rewind = execution.follows_rewind, False
    if len(events) == 1 and not follows_rewind:
        execution.journal.now = clock  # nothing is recorded, so a replay will not see this turn
    elif not isinstance(execution.ending, Continued):
        if execution.is_sealed:
            turn.events, turn.recorded = history.encode_in_full(events), events
        else:
            turn.events = history.encode_turn(events)
        execution.length += len(events)
    return turn


def _events_in(
    messages: Sequence[Message], events: list[history.HistoryEvent], first_index: int
) -> MailAhead | None:
    for message in messages:
        if message.type == "event":
            return MailAhead(messages, events, first_index)
    return None


def _looked(execution: Execution, messages: Sequence[Message]) -> Looked:
    return Looked(
        execution.events.looked_before,
        seen_to=last_id(messages),
        # Twice as many each time, so that a long drain is taken again only a few times.
        more=8 + execution.length + len(messages),
        polled=list(execution.events.polled),
    )


def _timer_of(execution: Execution, task: int) -> object:
    timer = execution.open_tasks.get(task)
    return timer._action if isinstance(timer, TimerTask) else None


def _event_for(
    execution: Execution, message: Message, ahead: MailAhead | None
) -> history.HistoryEvent | None:
    if message.task is not None:
        task = execution.open_tasks.get(message.task)
        return None if task is None else task._event_for(message)
    if ahead is not None and message.type == "event":
        return ahead.reach(message)
    return history.ExecutionCancelledEvent(message.payload)


def _handle(
    execution: Execution,
    event: history.HistoryEvent,
    events: list[history.HistoryEvent],
    turn: Turn,
) -> None:
    index = execution.length + len(events)
    events.append(event)
    execution.handle(event, index)
    _record(execution, events, turn)


def _record(execution: Execution, events: list[history.HistoryEvent], turn: Turn) -> None:
    journal = execution.journal
    if journal.asked:
        for action in journal.asked.values():
            events.append(action)
            if type(action) is history.TaskScheduledEvent:
                turn.calls.append(
                    Call(
                        action.event_id,
                        action.name,
                        action.version,
                        action.input,
                        action.priority,
                        action.options,
                    )
                )
            else:
                _request(action, _actions_of(turn))
        journal.asked.clear()
    if journal.notes:
        for note in journal.notes:
            events.append(note)
            if isinstance(note, history.TaskCancelRequestedEvent):
                _actions_of(turn).cancels.append(note.task_scheduled_id)
        journal.notes.clear()


def _actions_of(turn: Turn) -> Actions:
    if turn.actions is None:
        turn.actions = Actions()
    return turn.actions


def _request(action: history.Action, actions: Actions) -> None:
    task = action.event_id
    match action:
        case history.TimerCreatedEvent():
            actions.timers.append(Timer(task, action.fire_at))
        case history.SubOrchestrationInstanceCreatedEvent():
            actions.starts.append(
                Start(
                    action.instance_id,
                    action.name,
                    action.version,
                    action.input,
                    task,
                    action.priority,
                    action.tags,
                    action.retry,
                    require=action.require,
                    tenant=action.tenant,
                )
            )
        case history.EventSentEvent():
            actions.sends.append(
                Send(
                    type="event",
                    target_id=action.instance_id,
                    name=action.name,
                    payload=action.input,
                )
            )
        case history.EntityOperationCalledEvent() | history.EntityOperationSignaledEvent():
            send = Send(
                type="operation",
                target_id=action.target_instance_id,
                name=action.operation,
                payload=action.input,
            )
            if isinstance(action, history.EntityOperationCalledEvent):
                send.task = task
            else:
                send.due_at = action.scheduled_time
            actions.sends.append(send)
        case history.EntityLockRequestedEvent():
            actions.section = Section(task, action.lock_set)
            actions.sends.append(Send(type="lock", entities=action.lock_set, task=task))
        case history.EntityUnlockSentEvent():
            actions.section = Section(task, [])
            actions.sends += [Send(type="unlock", target_id=entity) for entity in action.lock_set]


def _end(
    execution: Execution,
    started: history.OrchestratorStartedEvent,
    events: list[history.HistoryEvent],
    turn: Turn,
    ahead: MailAhead | None,
) -> None:
    match execution.ending:
        case Returned(output):
            turn.status, turn.output = "completed", output
            events.append(history.ExecutionCompletedEvent("completed"))
        case Raised(error):
            turn.status, turn.failure = "failed", encode_failure(error)
            plan, turn.rewind = rewind.plan_for(
                error, execution.journal, execution.sections, execution.cancellation
            )
            events.append(history.ExecutionCompletedEvent("failed", None, turn.failure, plan))
        case Continued(new_input, version, keeps_events):
            left = execution.events.unread() if keeps_events else []
            # Those that release 0.1 recorded have no id to be saved under, and are the oldest.
            oldest = [event for event in left if not event.sequence]
            unread = Unread(
                [
                    UnreadEvent(e.sequence, e.name, spools.restored(e.input))
                    for e in left
                    if e.sequence
                ],
                sorted(ahead.taken) if ahead else [],
                list(execution.events.names),
                is_dropped=not keeps_events,
            )
            carried = history.encode_turn([started, *oldest]) if oldest else None
            _actions_of(turn).continuation = Continuation(new_input, version, carried, unread)
