"""An execution's link to its history: it numbers actions, records new ones and checks old ones."""

import sys
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NamedTuple

from dtpg.model import history, limits, payloads
from dtpg.model.errors import LimitExceededError, NonDeterminismError, PayloadError
from dtpg.replay.comparison import Comparison

_HANDLED_AT = "__dtpg_handled_at__"


class Moment(NamedTuple):
    """A point in an execution: the event being handled, and the id of the next action."""

    event: int
    next_id: int


class Journal:
    """An execution's place in its history, and what its code has asked for since the last event."""

    __slots__ = (
        "_patches",
        "_refusals",
        "_rejections",
        "_skips",
        "allows_changes",
        "asked",
        "cancels",
        "comparison",
        "index",
        "is_closed",
        "is_fresh",
        "last_work_id",
        "mismatch",
        "next_id",
        "notes",
        "now",
        "turn_bytes",
    )

    def __init__(self) -> None:
        self.index = 0
        """Where in the history the event stands that is being handled."""
        self.now: datetime = history.UNSTAMPED
        self.next_id = 1
        self.last_work_id = 0
        self.is_fresh = True
        """What the code does now is not in the history yet."""
        self.is_closed = False
        self.asked: dict[int, history.Action] = {}
        """Actions that are neither recorded nor matched yet."""
        self.notes: list[history.Note] = []
        self.cancels: dict[int, bool] = {}
        """Open tasks that the code has cancelled. False where a rewind has undone that."""
        self.turn_bytes = 0
        self.mismatch: str | None = None
        self.comparison: Comparison | None = None
        """Only during a replay."""
        self.allows_changes = False
        """The code is inside `ctx.allow_changed_inputs()`."""
        self._patches: dict[str, bool] = {}
        self._refusals: set[int] = set()
        self._rejections: dict[int, str] = {}
        self._skips: dict[int, int] = {}

    def moment(self) -> Moment:
        return Moment(self.index, self.next_id)

    def new_id(self) -> int:
        action_id = self.next_id
        while action_id in self._skips:
            action_id = self._skips[action_id]
        if action_id > limits.HISTORY_EVENTS:
            raise history_full()
        self.next_id = action_id + 1
        return action_id

    def skip_ids(self, first: int, first_free: int) -> None:
        """Never reuse the ids of actions that a rewind dropped: idempotency keys come from them."""
        if first_free > first:
            self._skips[first] = max(first_free, self._skips.get(first, 0))

    def ask(self, action: history.Action) -> None:
        if not self.is_closed:
            self.asked[action.event_id] = action
            if self.comparison is not None:
                self.comparison.compare(action, may_differ=self.allows_changes)
            # From an `except` or a `finally`: if that error ends the execution, this came after it.
            if (error := sys.exception()) is not None and not hasattr(error, _HANDLED_AT):
                BaseException.__setattr__(error, _HANDLED_AT, Moment(self.index, action.event_id))
            is_work = type(action) is not history.TimerCreatedEvent
            if is_work and action.event_id > self.last_work_id:
                self.last_work_id = action.event_id

    def request_cancel(self, task_id: int) -> None:
        if not self.cancels.get(task_id):
            self.cancels[task_id] = True
            self.note(history.TaskCancelRequestedEvent(task_id))

    def note(self, note: history.Note) -> None:
        if self.is_fresh and not self.is_closed:
            self.notes.append(note)
        elif isinstance(note, history.TaskCancelRequestedEvent) and not self.is_closed:
            self._comparing().cancelled(note.task_scheduled_id, may_differ=self.allows_changes)

    def read_ahead(self, note: history.Note) -> None:
        """A note is recorded after the moment that it describes, and replay needs it before."""
        if isinstance(note, history.PatchedEvent):
            self._patches.setdefault(note.name, True)
        elif isinstance(note, history.PayloadRejectedEvent):
            self._rejections[note.index] = note.message
        elif isinstance(note, history.InputRefusedEvent):
            self._refusals.add(note.next_id)
        elif isinstance(note, history.TaskCancelRequestedEvent):
            self._comparing().expect_cancel(note.task_scheduled_id)

    def expect(self, recorded: history.Action) -> None:
        """An action is recorded after it is asked for, and its input is compared at the call."""
        self._comparing().expect(recorded)

    def expect_again(self, task_ids: Iterable[int]) -> None:
        self._comparing().expect_again(task_ids)

    def _comparing(self) -> Comparison:
        if self.comparison is None:
            self.comparison = Comparison()
        return self.comparison

    def end_replay(self) -> None:
        comparison, self.comparison = self.comparison, None
        if comparison is not None:
            comparison.check_whole()

    def patched(self, name: str) -> bool:
        if name not in self._patches:
            self._patches[name] = self.is_fresh
            self.note(history.PatchedEvent(name))
        return self._patches[name]

    def encode(self, value: object, what: str, annotation: Any = Any) -> str | None:
        """Encode the input of the action that is asked for next."""
        if self.comparison is not None:
            self.comparison.value = value
        try:
            payload = payloads.encode_input(value, what, annotation)
        except PayloadError as error:
            payload = self._encode_refused(value, what, error)
        if payload is not None:
            total = self.turn_bytes + limits.byte_size(payload)
            if total > limits.TURN_BYTES:
                advice = " Use ctx.map, which schedules a few at a time."
                limits.check_size("input scheduled in one turn", total, limits.TURN_BYTES, advice)
            self.turn_bytes = total
        return payload

    def encode_unrecorded(self, value: object, what: str, annotation: Any = Any) -> str | None:
        """Encode what is stored with the instance, and not in its history."""
        try:
            return payloads.encode_input(value, what, annotation)
        except PayloadError as error:
            return self._encode_refused(value, what, error)

    def _encode_refused(self, value: object, what: str, error: PayloadError) -> str | None:
        """Replay accepts what was accepted the first time, by an older release or annotation."""
        if self.is_fresh or self.next_id in self._refusals:
            self.note(history.InputRefusedEvent(self.next_id))
            raise error
        return payloads.encode_input(value, what, payloads.UNCHECKED)

    def decode(self, decoder: payloads.Decoder, payload: str | None, what: str, index: int) -> Any:
        """Decode an event's payload. It fails in replay exactly when it did the first time."""
        if (message := self._rejections.get(index)) is None:
            try:
                if self.is_fresh:
                    return decoder(payload, what)
                return payloads.decode_accepted(decoder, payload, what)
            except PayloadError as error:
                message = limits.storable_text(str(error))
            if self.is_fresh:
                self.note(history.PayloadRejectedEvent(index, message, self.index))
            else:
                self.mismatch = self.mismatch or f"The code cannot read its history. {message}"
        raise PayloadError(message)

    def match(self, recorded: history.Action, otherwise: str) -> None:
        """Check that the code asked for the action that the history records."""
        asked = self.asked.pop(recorded.event_id, None)
        if asked is None or asked.step() != recorded.step():
            raise differs(recorded.event_id, recorded.step(), asked.step() if asked else otherwise)
        if self.comparison is not None:
            self.comparison.check_step(recorded.event_id)
        if type(recorded) is history.TimerCreatedEvent and isinstance(asked, type(recorded)):
            asked.fire_at = recorded.fire_at  # changed code does not move a timer that is set

    def check_nothing_asked(self) -> None:
        for asked in self.asked.values():
            raise differs(asked.event_id, "nothing at this point", asked.step())


def handled_at(error: BaseException) -> Moment | None:
    """When the code first scheduled something while it was handling this error."""
    return vars(error).get(_HANDLED_AT)


def differs(step: int, expected: str, actual: str) -> NonDeterminismError:
    return NonDeterminismError(
        f"The code does not match its history at step {step}. Expected (history): {expected}. "
        f"Actual (code): {actual}. Roll the change back, or guard it with ctx.patched()."
    )


def history_full() -> LimitExceededError:
    return LimitExceededError(
        f"The history has reached its limit of {limits.HISTORY_EVENTS} events or "
        f"{limits.HISTORY_BYTES} bytes. Use continue_as_new or sub-orchestrations to keep it short."
    )
