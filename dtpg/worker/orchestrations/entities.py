"""Runs the entity turns that a worker holds, in threads, since an operation may block."""

import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from dtpg.model import tracing
from dtpg.model.entities import stored_entity_id
from dtpg.model.exchange import ClaimedTurn, Message, Turn
from dtpg.replay.entities import EntityContext, Operate
from dtpg.replay.operations import run_operations
from dtpg.store import forks
from dtpg.store.attempts import Stuck
from dtpg.worker.activities import django_connections
from dtpg.worker.activities.executors import Threads
from dtpg.worker.hosting.registry import Hosted
from dtpg.worker.scheduler.outbox import Outbox, TurnEntry

_TURN_SECONDS = 0.25
"""After that long a turn commits, so that callers get their answers."""
_STUCK_SECONDS = 10.0


class Entities(ABC):
    running = 0

    @abstractmethod
    def start(self, turns: list[tuple[Hosted, ClaimedTurn, list[Message]]], token: int) -> None: ...


class LocalEntities(Entities):
    def __init__(
        self, threads: Threads, outbox: Outbox, post: Callable[[Callable[[], object]], object]
    ) -> None:
        self._threads, self._outbox, self._post = threads, outbox, post
        self._under_way: dict[int, tuple[Hosted, ClaimedTurn, float]] = {}
        """The turns by their threads, and when each began."""

    def stuck(self) -> list[Stuck]:
        """From any thread. An operation has no timeout, so one that hangs can only be shown."""
        now = time.monotonic()
        return [
            Stuck("entity", hosted.name, "", claim.instance_id, "slow_operation", began)
            for hosted, claim, began in self._under_way.copy().values()
            if now - began > _STUCK_SECONDS
        ]

    def start(self, turns: list[tuple[Hosted, ClaimedTurn, list[Message]]], token: int) -> None:
        self.running += len(turns)
        self._threads.submit([partial(self._run, *found, token) for found in turns])

    def _run(self, hosted: Hosted, claim: ClaimedTurn, mail: list[Message], token: int) -> None:
        began, thread = time.monotonic(), threading.get_ident()
        ends = began + _TURN_SECONDS
        self._under_way[thread] = (hosted, claim, began)
        entity_id = stored_entity_id(claim.instance_id)
        operate = partial(_traced, hosted) if tracing.tracer() else hosted.operate
        turn = run_operations(
            partial(_contained, operate),
            hosted.operations,
            entity_id,
            claim.payload,
            mail,
            lambda: time.monotonic() > ends,
        )
        del self._under_way[thread]
        turn.key, turn.token = claim.key, token
        self._post(partial(self._finished, turn))

    def _finished(self, turn: Turn) -> None:
        self.running -= 1
        self._outbox.add(TurnEntry(turn, None, []))


def _contained(operate: Operate, ctx: EntityContext, payload: str | None) -> object:
    """A child that the operation has forked must not go on as a copy of the worker."""
    pid = os.getpid()
    try:
        return django_connections.call(operate, ctx, payload)
    finally:
        if os.getpid() != pid:
            forks.exit_child(sys.exception())


def _traced(hosted: Hosted, ctx: EntityContext, payload: str | None) -> object:
    """A message carries no trace, so each operation begins its own."""
    tracer = tracing.tracer()
    assert tracer is not None
    subject = tracing.Subject("entity", f"{hosted.name}:{ctx.operation}", "", str(ctx.entity_id))
    with tracing.current(tracer, subject):
        return hosted.operate(ctx, payload)
