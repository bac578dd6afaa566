"""One execution of an orchestrator: its suspended code, and the events that move it on."""

from __future__ import annotations

import contextvars
import inspect
from collections.abc import Callable, Coroutine, Generator, Sequence
from datetime import datetime
from types import CoroutineType, GeneratorType
from typing import Any, NamedTuple

from dtpg.model import history, payloads, spools
from dtpg.model.errors import NonDeterminismError
from dtpg.replay.cancellation import Cancellation
from dtpg.replay.events import Events, Received
from dtpg.replay.guard import ADVICE
from dtpg.replay.journal import Journal, differs
from dtpg.replay.lookahead import HistoryAhead, MailAhead
from dtpg.replay.rewind import Indexed, Reopened, Resumed, as_rewound
from dtpg.replay.scheduled import TaskTable, TimerTask
from dtpg.replay.sections import Sections
from dtpg.replay.tasks import Task, forget_origin, unlink

# Python's complaint about a block that awaits while it is closed has no class of its own.
_STILL_AWAITING = [("coroutine ignored GeneratorExit",), ("generator ignored GeneratorExit",)]


class Identity(NamedTuple):
    """Which instance, and which of its executions."""

    instance_id: str
    execution_id: str
    name: str
    version: str
    parent_instance_id: str | None
    tenant: str | None = None


class Returned(NamedTuple):
    """The ending of code that returned."""

    output: str | None
    value: object = None


class Raised(NamedTuple):
    """The ending of code that raised."""

    error: BaseException


class Continued(NamedTuple):
    """The ending of code that called `continue_as_new`."""

    input: str | None
    version: str | None
    keeps_events: bool


Program = Callable[["Execution"], object]
"""Decodes the input and calls the orchestrator."""


class Execution:
    """Runs an orchestrator's code on events, live or from its history, and keeps it suspended."""

    is_sealed = False
    """Its worker converts the payloads of each turn before that is stored."""

    def __init__(
        self,
        program: Program,
        identity: Identity,
        input_payload: str | None,
        has_store: bool = False,
    ) -> None:
        """With `has_store`, the code's payloads may be as large as a payload store allows."""
        self.identity = identity
        self.input = input_payload
        self.input_annotation: Any = Any
        self.result_annotation: Any = Any
        self.journal = Journal()
        self.tasks = TaskTable(identity.instance_id, self.journal)
        self.open_tasks = self.tasks.open
        self.events = Events()
        self.sections = Sections()
        self.cancellation = Cancellation()
        self.is_replaying = False
        self.has_begun = False
        self.length = 0
        """The number of events in the history."""
        self.custom_status: str | None = None
        """What the code has set since the last turn was recorded."""
        self.continuation: Continued | None = None
        self.ending: Returned | Raised | Continued | None = None
        self._program = program
        self._variables = contextvars.Context()
        """Its own, or instances would share such things as decimal's precision."""
        if has_store:
            self._variables.run(spools.are_allowed.set, True)
        self._code: Generator[Any, Any, Any] | Coroutine[Any, Any, Any] | None = None
        self._awaited: Task[Any] | None = None
        self.repeated: set[int] = set()
        """Tasks that a rewind may have scheduled once more."""
        self._open_rewinds = 0
        self.follows_rewind = False
        """No turn has been recorded since the last rewind."""

    def replay(self, events: Sequence[history.HistoryEvent], mail: MailAhead | None = None) -> None:
        """Catch up with recorded events, or raise NonDeterminismError.

        After a rewind the code takes a new course here, and may poll the next turn's `mail`.
        """
        journal = self.journal
        indexed = as_rewound(enumerate(events, self.length))
        self.length += len(events)
        for _, event in indexed:
            if isinstance(event, history.Note):
                journal.read_ahead(event)
            elif isinstance(event, history.Action):
                journal.expect(event)
            elif isinstance(event, Reopened):
                journal.expect_again(event.plan.tasks)
            elif isinstance(event, Resumed):
                journal.skip_ids(event.plan.first_dropped_id, event.plan.first_free_id)

        self.is_replaying, journal.is_fresh = True, False
        ahead = HistoryAhead(indexed, journal, mail)
        self.events.ahead = ahead
        for found in indexed:
            if ahead.reach(found):
                self._replay_one(found)
            if journal.mismatch is not None:
                raise NonDeterminismError(journal.mismatch)
        if not journal.is_fresh:
            journal.check_nothing_asked()
            has_ended = any(type(event) is history.ExecutionCompletedEvent for _, event in indexed)
            if self.ending is not None and not has_ended:
                raise differs(journal.next_id, "go on waiting", self._doing())
            self.custom_status = None
        journal.end_replay()
        self.is_replaying, journal.is_fresh = False, True
        self.events.ahead = None

    def _replay_one(self, found: Indexed) -> None:
        index, event = found
        journal = self.journal
        if isinstance(event, history.Action):
            if event.event_id in journal.asked or event.event_id not in self.repeated:
                journal.match(event, self._doing())
        elif isinstance(event, history.OrchestratorStartedEvent):
            # What a rewind sets going is recorded by the turn after it.
            if not (self._open_rewinds or self.follows_rewind):
                journal.check_nothing_asked()
            self.follows_rewind = False
            self.begin_turn(event.timestamp)
        elif isinstance(event, Resumed):
            self._resume_rewound(event)
        elif isinstance(event, Reopened):
            self._reopen(event)
        elif isinstance(event, history.ExecutionCompletedEvent):
            if not isinstance(self.ending, Returned if event.status == "completed" else Raised):
                expected = "return" if event.status == "completed" else "raise an error"
                raise differs(journal.next_id, expected, self._doing())
        elif self.ending is None:
            self.handle(event, index)
        elif isinstance(event, history.EventRaisedEvent):
            self.events.buffer(Received(index, event))

    def _resume_rewound(self, resumed: Resumed) -> None:
        self._open_rewinds += 1
        if resumed.is_fresh:
            self.is_replaying, self.journal.is_fresh = False, True
        for task_id in resumed.plan.tasks:
            self.journal.cancels.pop(task_id, None)
        for task_id in resumed.cancelled:
            self.journal.cancels.setdefault(task_id, False)

    def _reopen(self, reopened: Reopened) -> None:
        self._open_rewinds -= 1
        self.follows_rewind = True
        self.repeated.update(reopened.plan.tasks, reopened.cancelled)
        for task_id in reopened.plan.tasks:
            if (task := self.open_tasks.get(task_id)) is not None:
                task._rerun(reopened.timestamp)
        for task_id in reopened.cancelled:
            if isinstance(timer := self.open_tasks.get(task_id), TimerTask):
                self.journal.ask(timer._action)

    def _doing(self) -> str:
        match self.ending:
            case Raised(error):
                return f"raise {error!r:.300}"
            case Returned():
                return "return"
            case Continued():
                return "continue as new"
        return "wait, and schedule nothing"

    def begin_turn(self, now: datetime) -> None:
        journal = self.journal
        journal.turn_bytes = 0
        if now > journal.now:
            journal.now = now
        if not (self._open_rewinds or self.follows_rewind):  # the next turn answers for a rewind
            self.events.begin_turn()

    def handle(self, event: history.HistoryEvent, index: int) -> None:
        """Give the code one inbound event, and run it as far as it can go."""
        self._variables.run(self._handle, event, index)

    def _handle(self, event: history.HistoryEvent, index: int) -> None:
        self.journal.index = index
        if type(event) is history.TimerFiredEvent:
            self._poll_before_instant_timer(event.timer_id, index)
        if isinstance(event, history.Outcome):
            task_id = event.task_scheduled_id
            if self.journal.cancels and self._was_dropped_in_vain(event):
                self.journal.ask(self.open_tasks[task_id]._action)
            elif (task := self.open_tasks.pop(task_id, None)) is not None:
                task._end(event, index)
        elif isinstance(event, history.ExecutionStartedEvent):
            self._begin()
        elif isinstance(event, history.EventRaisedEvent):
            self.events.receive(event, index)
        elif isinstance(event, history.ExecutionCancelledEvent):
            if self.cancellation.was_requested:  # a child may have swallowed the last one too
                cancels = self.journal.cancels.items()
                self.journal.cancels = {task: False for task, asked in cancels if not asked}
            self.cancellation.request(event.reason)
            if (cancelled := self.cancellation.take(self.tasks)) is not None:
                self._run(None, cancelled)

        if (awaited := self._awaited) is not None and awaited._done:
            if awaited._has_event_waits:
                self.events.disarm(by_timer=type(event) is history.TimerFiredEvent)
            self._run(awaited._value, None if awaited._error is None else awaited._raised())

    def _poll_before_instant_timer(self, timer_id: int, index: int) -> None:
        """A race against a timer of no length is a way to poll for events, and no deadline."""
        awaited, timer = self._awaited, self.open_tasks.get(timer_id)
        is_instant = isinstance(timer, TimerTask) and timer._is_instant
        if is_instant and awaited is not None and awaited._has_event_waits:
            self.events.poll_armed(awaited, index)

    def _was_dropped_in_vain(self, outcome: history.Outcome) -> bool:
        """Whether it answers a cancellation that a rewind has undone since."""
        task_id = outcome.task_scheduled_id
        return (
            self.journal.cancels.pop(task_id, None) is False
            and isinstance(outcome, history.Failure)
            and outcome.cause == "dropped"
            and task_id in self.open_tasks
        )

    def _begin(self) -> None:
        self.has_begun = True
        try:
            code = self._program(self)
        except BaseException as error:
            self.ending = Raised(error)
            return
        if isinstance(code, (CoroutineType, GeneratorType)):
            self._code = code
            self._run(None, None)
        elif inspect.isasyncgen(code):
            self.ending = Raised(TypeError("An `async def` orchestrator must await, not yield."))
        else:
            self._return(code)

    def _run(self, value: object, error: BaseException | None) -> None:
        code = self._code
        assert code is not None
        if self._awaited is not None and self._awaited._has_event_waits:
            self.events.disarm()
        self._awaited = None
        while True:
            try:
                task = code.send(value) if error is None else code.throw(error)
            except StopIteration as stop:
                self._return(stop.value)
                return
            except BaseException as raised:
                self.ending = Raised(raised)
                return
            if self.continuation is not None:
                self._continue(self.continuation)
                return
            if self.cancellation.pending and (cancelled := self.cancellation.take(self.tasks)):
                value, error = None, cancelled
                continue
            if not isinstance(task, Task):
                value, error = None, TypeError(f"The orchestrator awaited {task!r:.100}. {ADVICE}")
                continue
            if task._has_event_waits and not task._done:
                self.events.arm(task)
            if not task._done:
                self._awaited = task
                return
            self.events.disarm()
            value, error = task._value, None if task._error is None else task._raised()

    def _continue(self, continuation: Continued) -> None:
        pending = self.cancellation.pending  # which a new execution would know nothing of
        self.ending = continuation if pending is None else Raised(pending)

    def _return(self, value: object) -> None:
        if self.continuation is not None:
            self._continue(self.continuation)
            return
        try:
            if isinstance(value, Task):
                raise TypeError(
                    "The orchestrator returned a task. Await it, and return its result."
                )
            annotation = self.result_annotation if self.journal.is_fresh else payloads.UNCHECKED
            self.ending = Returned(payloads.encode(value, "output", annotation), value)
        except Exception as error:
            self.ending = Raised(error)

    @property
    def is_suspended(self) -> bool:
        """Whether closing it would run the user's code."""
        code = self._code
        if isinstance(code, CoroutineType):
            return code.cr_frame is not None
        return isinstance(code, GeneratorType) and code.gi_frame is not None

    def close(self) -> BaseException | None:
        """Drop the suspended code, and return the first error that its `finally` blocks raise.

        What they ask for is ignored.
        """
        code, self._code = self._code, None
        self.journal.is_closed = self.is_replaying = True
        raised = None
        if code is not None and not isinstance(self.ending, Returned):
            for _ in range(100):  # each block that awaits needs closing again
                try:
                    self._variables.run(code.close)
                    break
                except BaseException as error:
                    if raised is None and error.args not in _STILL_AWAITING:
                        raised = error
        return raised

    def release(self) -> None:
        """Once it is closed, free its payloads now. The cycle collector takes no note of bytes."""
        unlink([*self.open_tasks.values(), *filter(None, [self._awaited])])
        for reference in self.tasks.errors:
            if (error := reference()) is not None:
                error.__traceback__ = None
                forget_origin(error)
        self.open_tasks.clear()
        self.tasks.maps.clear()
        self.events.disarm()
        self.ending = self.input = self._awaited = self.sections.current = self.events.ahead = None
