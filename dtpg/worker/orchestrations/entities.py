"""Runs the entity turns that a worker holds, in threads, since an operation may block."""

import os
import sys
import threading
import time
from functools import partial
from typing import NamedTuple, Protocol

from dtpg.model import tracing
from dtpg.model.at_rest import AtRest
from dtpg.model.entities import stored_entity_id
from dtpg.model.exchange import ClaimedTurn, Message
from dtpg.replay.entities import EntityContext, Operate
from dtpg.replay.operations import run_operations
from dtpg.settings import workers_schema
from dtpg.store import forks
from dtpg.store.attempts import Stuck
from dtpg.worker import django_connections
from dtpg.worker.hosting.registry import Hosted
from dtpg.worker.messages import EntityTurnEnded, Post
from dtpg.worker.pools import Threads

_TURN_SECONDS = 0.25
"""After that long a turn commits, so that callers get their answers."""
_STUCK_SECONDS = 10.0


class EntityWork(NamedTuple):
    """A claimed entity, with the operations that wait for it."""

    hosted: Hosted
    claim: ClaimedTurn
    token: int
    mail: list[Message]


class EntityExecutor(Protocol):
    """Runs entities: in this process, or in an SDK's worker."""

    def start(self, works: list[EntityWork]) -> None:
        """Set them going, without blocking. Post an `EntityTurnEnded` for each."""


class LocalEntities:
    """Runs each entity's turn in a thread."""

    def __init__(self, threads: Threads, post: Post, schema: str, at_rest: AtRest) -> None:
        self._threads, self._post, self._schema = threads, post, schema
        self._at_rest = at_rest or None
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

    def start(self, works: list[EntityWork]) -> None:
        self._threads.submit([partial(self._run, *work) for work in works])

    def _run(self, hosted: Hosted, claim: ClaimedTurn, token: int, mail: list[Message]) -> None:
        began, thread = time.monotonic(), threading.get_ident()
        ends = began + _TURN_SECONDS
        self._under_way[thread] = (hosted, claim, began)
        entity_id = stored_entity_id(claim.instance_id)
        operate = partial(_traced, hosted) if tracing.tracer() else hosted.operate
        if self._at_rest is not None:
            self._at_rest.enter()  # for the results, which are encoded outside the operations
            operate = partial(_within, self._at_rest, operate)
        turn = run_operations(
            partial(_contained, self._schema, operate),
            hosted.operations,
            entity_id,
            claim.payload,
            mail,
            lambda: time.monotonic() > ends,
        )
        del self._under_way[thread]
        self._post(EntityTurnEnded(claim, token, turn))


def _contained(schema: str, operate: Operate, ctx: EntityContext, payload: str | None) -> object:
    """A child that the operation has forked must not go on as a copy of the worker."""
    pid = os.getpid()
    workers_schema.set(schema)
    try:
        return django_connections.call(operate, ctx, payload)
    finally:
        if os.getpid() != pid:
            forks.exit_child(sys.exception())


def _within(at_rest: AtRest, operate: Operate, ctx: EntityContext, payload: str | None) -> object:
    at_rest.enter()
    return operate(ctx, payload)


def _traced(hosted: Hosted, ctx: EntityContext, payload: str | None) -> object:
    """A message carries no trace, so each operation begins its own."""
    tracer = tracing.tracer()
    assert tracer is not None
    subject = tracing.Subject("entity", f"{hosted.name}:{ctx.operation}", "", str(ctx.entity_id))
    with tracing.current(tracer, subject):
        return hosted.operate(ctx, payload)
