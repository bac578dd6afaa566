"""Replays what a test has run. A worker seldom does so in a test, and always after a restart."""

import copy
from collections.abc import Sequence

import msgspec

from dtpg.client.blocking import Client
from dtpg.client.states import TurnRow
from dtpg.client.steps import Open, Plan
from dtpg.model import history, limits
from dtpg.model.errors import NonDeterminismError
from dtpg.model.exchange import execution_id
from dtpg.replay.comparison import Change, contradicts
from dtpg.replay.contradictions import find_contradiction, fingerprint
from dtpg.replay.execution import Identity, Returned
from dtpg.store.executions import StoredExecution, keep_past_executions, read_executions
from dtpg.store.session import Session
from dtpg.testing.set_order import with_sets_reversed
from dtpg.worker.hosting.registry import Hosted, Registry
from dtpg.worker.hosting.replay_check import replay

_OUTPUT = 0
"""Stands for the output among the ids of steps, which begin at 1."""


class Replayer:
    """Replays a test hub's histories, to find code that is not deterministic."""

    def __init__(self, session: Session, client: Client) -> None:
        """The client opens the payloads."""
        self._session, self._client = session, client
        self._checked: set[tuple[int, int, int]] = set()
        self._is_prepared = False

    def prepare(self) -> None:
        """Begin to keep the histories that the scheduler deletes."""
        if not self._is_prepared:
            keep_past_executions(self._session)
            self._is_prepared = True

    def check(
        self, registries: Sequence[Registry], root_id: str | None, *, after_test: bool = False
    ) -> None:
        """Replay an instance and its descendants, or all, unless they are unchanged since.

        `registries` are those of the workers that the test has hosted, oldest first.
        `after_test` passes what differs alike in each replay: a patch may have ended by then.
        """
        self.prepare()
        found = {
            (stored.key, stored.execution, len(stored.turns)): stored
            for stored in read_executions(self._session, root_id)
        }
        unchecked = [stored for progress, stored in found.items() if progress not in self._checked]
        self._checked.update(found)
        for stored in unchecked:
            if (plain := self._client._run(_opened(stored))) is not None:
                _check(plain, registries, after_test)


class _Ends(msgspec.Struct):
    """An execution's input and output, while they are opened."""

    input: str | None
    output: str | None


def _opened(stored: StoredExecution) -> Plan[StoredExecution | None]:
    """Returns None if a payload is gone, as those of a past execution may be from a store."""
    ends, turns = _Ends(stored.input, stored.output), [TurnRow(text) for text in stored.turns]
    if not (yield Open([ends, *turns], may_be_stale=True)):
        return None
    texts = [turn.events for turn in turns]
    return stored._replace(input=ends.input, output=ends.output, turns=texts)


def _check(stored: StoredExecution, registries: Sequence[Registry], after_test: bool) -> None:
    route = (stored.name, stored.version)
    releases = [registry.lookup("orchestration", *route) for registry in reversed(registries)]
    problems = []
    # A test of a deploy hosts several releases, and only one of them need have run this.
    for hosted in {id(found.code): found for found in releases if found}.values():
        if (problem := _problem_with(hosted, stored, after_test)) is None:
            return
        problems.append(problem)
    if problems:
        raise NonDeterminismError(
            f'The orchestrator "{stored.name}" of {stored.instance_id!r} did something else when '
            f"task_hub replayed it. {problems[0]} To test such code on purpose, set "
            "task_hub.replays = False."
        )


def _problem_with(hosted: Hosted, stored: StoredExecution, after_test: bool) -> str | None:
    reordered = copy.copy(hosted)
    reordered.code = with_sets_reversed(hosted.code)
    try:
        changes = _replay(reordered, stored)
    except NonDeterminismError as error:
        if problem := _mismatch(hosted, stored):
            return None if after_test and problem == _mismatch(hosted, stored) else problem
        return f"Its sets were iterated in another order, as they are after a restart. {error}"
    if not changes:
        return None

    # A deploy may change a timer or add a field, but then it does so alike in each replay.
    try:
        again = _replay(hosted, stored)
    except NonDeterminismError as error:
        return str(error)
    for step_id in sorted(changes.keys() | again.keys()):
        if changes.get(step_id) != again.get(step_id):
            change = changes.get(step_id) or again[step_id]
            where = "Its output" if step_id == _OUTPUT else f"Step {step_id}, {change.step},"
            return (
                f"{where} differs from one replay to the next. Expected (history): "
                f"{change.recorded:.200}. Actual (code): {change.asked:.200}. Use sorted() on a "
                "set, ctx.new_uuid() and ctx.current_utc_datetime."
            )
    return None


def _mismatch(hosted: Hosted, stored: StoredExecution) -> str | None:
    try:
        _replay(hosted, stored)
    except NonDeterminismError as error:
        return str(error)
    return None


def _replay(hosted: Hosted, stored: StoredExecution) -> dict[int, Change]:
    """Also compares the output, which no worker does: it never replays an instance that ended."""
    identity = Identity(
        stored.instance_id,
        execution_id(stored.request_id, stored.key, stored.execution),
        stored.name,
        stored.version,
        stored.parent_id,
        stored.tenant,
    )
    events = history.decode_turns(stored.turns)
    is_large = len(stored.output or "") > limits.PAYLOAD_BYTES
    ending, changes = replay(hosted, identity, stored.input, events, has_store=is_large)
    if not isinstance(ending, Returned) or ending.output == stored.output:
        return changes
    if found := find_contradiction(stored.output, ending.output, ending.value):
        raise contradicts("its end", "output", found)
    recorded, given = fingerprint(stored.output), fingerprint(ending.output)
    return changes if recorded == given else {**changes, _OUTPUT: Change("return", recorded, given)}
