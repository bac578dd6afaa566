"""Compares the steps that code asks for with the recorded ones, beyond their kind and name.

An answer goes to the step with its id. A step that now asks for something else would get an answer
that was meant for another.
"""

import graphlib
import re
from collections.abc import Iterable
from datetime import UTC
from typing import Any, NamedTuple

from dtpg.model import history
from dtpg.model.errors import NonDeterminismError
from dtpg.model.labels import Requirement, describe
from dtpg.replay.contradictions import Contradiction, find_contradiction, fingerprint

ADVICE = (
    "Orchestrator code must give the same values each time: use sorted() on a set, ctx.new_uuid() "
    "and ctx.current_utc_datetime. A field's default_factory, such as uuid4 or now, runs again in "
    "each replay: have the sender or the orchestrator give that field a value. If the change is "
    "deliberate, or the recorded value cannot be made again, put the call in "
    "`with ctx.allow_changed_inputs():`."
)

_DEFAULT_CHILD_ID = re.compile(r":[0-9a-f]{16}:[0-9a-f]{4,}\Z")
_TARGETS = ("instance_id", "target_instance_id")
_COMPARED = ("input", "version", "fire_at", *_TARGETS)


class Change(NamedTuple):
    """A step that differs from its record as it may after a deploy, with what identifies each."""

    step: str
    recorded: str
    asked: str


class Comparison:
    """Lasts for one replay."""

    def __init__(self) -> None:
        self.value: object = None
        """What the input of the step that is being asked for was encoded from."""
        self.changes: dict[int, Change] = {}
        self._recorded: dict[int, history.Action] = {}
        self._contradictions: dict[int, NonDeterminismError] = {}
        self._recorded_cancels: set[int] = set()
        self._cancels: set[int] = set()

    def expect(self, recorded: history.Action) -> None:
        self._recorded[recorded.event_id] = recorded

    def expect_again(self, task_ids: Iterable[int]) -> None:
        """A rewind has dropped these tasks' failures, so fixed code may give them other inputs."""
        for task_id in task_ids:
            self._recorded.pop(task_id, None)

    def expect_cancel(self, task_id: int) -> None:
        self._recorded_cancels.add(task_id)

    def cancelled(self, task_id: int, *, may_differ: bool) -> None:
        self._cancels.add(task_id)
        if may_differ:
            self._recorded_cancels.add(task_id)

    def compare(self, asked: history.Action, *, may_differ: bool) -> None:
        """At the call, since the code may change the value afterwards."""
        recorded = self._recorded.pop(asked.event_id, None)
        if recorded is None or type(recorded) is not type(asked):
            return
        if _compared(recorded) == _compared(asked):
            return
        if may_differ:
            for name in filter(asked.__struct_fields__.__contains__, _TARGETS):
                setattr(asked, name, getattr(recorded, name))
        elif recorded.step() != asked.step():
            return  # the journal reports that
        elif error := self._contradiction(recorded, asked):
            self._contradictions[asked.event_id] = error
        elif (before := _request(recorded)) != (now := _request(asked)):
            self.changes[asked.event_id] = Change(asked.step(), before, now)

    def _contradiction(self, recorded: Any, asked: Any) -> NonDeterminismError | None:
        subject = f"step {asked.event_id}, {asked.step()}"
        if (
            isinstance(asked, history.SubOrchestrationInstanceCreatedEvent)
            and asked.instance_id != recorded.instance_id
            and not _DEFAULT_CHILD_ID.search(asked.instance_id)
        ):
            found = Contradiction("", recorded.instance_id, asked.instance_id)
            return contradicts(subject, "instance_id", found)
        if getattr(asked, "input", None) == getattr(recorded, "input", None):
            return None
        if contradiction := find_contradiction(recorded.input, asked.input, self.value):
            is_event = isinstance(asked, history.EventSentEvent)
            return contradicts(subject, "data" if is_event else "input", contradiction)
        return None

    def check_step(self, step_id: int) -> None:
        """In the history's order, so that the first step that differs is the one that is named."""
        if self._contradictions and step_id in self._contradictions:
            raise self._contradictions[step_id]

    def check_whole(self) -> None:
        self._check_order()
        missing = self._recorded_cancels - self._cancels
        if missing and (extra := self._cancels - self._recorded_cancels):
            raise NonDeterminismError(
                f"The code does not match its history. Expected (history): cancel step "
                f"{min(missing)}. Actual (code): cancel step {min(extra)}. {ADVICE}"
            )

    def _check_order(self) -> None:
        """Each change alone could be a deploy's. Those that form a cycle are steps that swapped."""
        graph: graphlib.TopologicalSorter[tuple[str, str]] = graphlib.TopologicalSorter()
        for change in self.changes.values():
            graph.add((change.step, change.asked), (change.step, change.recorded))
        try:
            graph.prepare()
        except graphlib.CycleError as error:
            cycle = set(error.args[1])
            step_id, change = next(
                (step_id, change)
                for step_id, change in self.changes.items()
                if {(change.step, change.asked), (change.step, change.recorded)} <= cycle
            )
            raise NonDeterminismError(
                f"The code does not match its history at step {step_id}, {change.step}: it has "
                f"changed places with another. Expected (history): {change.recorded:.200}. "
                f"Actual (code): {change.asked:.200}. {ADVICE}"
            ) from None


def contradicts(subject: str, payload: str, found: Contradiction) -> NonDeterminismError:
    expected, actual = found.shown()
    return NonDeterminismError(
        f"The code does not match its history at {subject}: `{payload}{found.field}` differs. "
        f"Expected (history): {expected}. Actual (code): {actual}. {ADVICE}"
    )


def _compared(action: history.Action) -> list[object]:
    return [getattr(action, name, None) for name in _COMPARED] + [_placement(action)]


def _placement(action: history.Action) -> tuple[Requirement | None, int | None]:
    """Its requirement and its pin. Like a version, they choose who answers, and so the result."""
    holder = getattr(action, "options", action)
    return getattr(holder, "require", None), getattr(holder, "pin", None)


def _request(action: history.Action) -> str:
    """Return what tells the action from others of its kind and name."""
    if isinstance(action, history.TimerCreatedEvent):
        return f"`fire_at` {action.fire_at.astimezone(UTC).isoformat()}"
    version = getattr(action, "version", "")
    given = f"`input` {fingerprint(getattr(action, 'input', None))}"
    require, pin = _placement(action)
    if require is not None:
        given = f"`require` {describe(require)}, {given}"
    if pin is not None:
        given = f"`same_worker_as` worker {pin}, {given}"
    return f'`version` "{version}", {given}' if version else given
