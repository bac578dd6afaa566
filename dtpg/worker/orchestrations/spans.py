"""The trace span of an orchestration's turn."""

import time
from typing import TYPE_CHECKING

from dtpg.model import tracing
from dtpg.model.exchange import ClaimedTurn, Turn
from dtpg.model.failures import decode_failure
from dtpg.replay.execution import Identity

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer


class TurnSpan:
    """Times a turn, and is sent only if that commits."""

    def __init__(self, tracer: "Tracer", identity: Identity, claim: ClaimedTurn) -> None:
        self._tracer = tracer
        self._subject = tracing.Subject(
            "orchestration",
            identity.name,
            identity.version,
            claim.instance_id,
            claim.trace,
            claim.request_id,
        )
        self._began = self._ended = time.time_ns()

    def end(self, turn: Turn) -> None:
        self._ended = time.time_ns()
        # The scheduler hands a stored trace down to children, but knows of no made-up one.
        if self._subject.parent is None and turn.actions is not None:
            for start in turn.actions.starts:
                start.trace = tracing.parent_of(self._tracer, self._subject)

    def send(self, turn: Turn) -> None:
        if turn.events is None and turn.actions is None:
            return
        span = tracing.begin(self._tracer, self._subject, self._began)
        span.set_attribute("durabletask.task.status", turn.status or "running")
        if turn.failure is not None:
            tracing.mark_failed(span, decode_failure(turn.failure).message)
        span.end(self._ended)
