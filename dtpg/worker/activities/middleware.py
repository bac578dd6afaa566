"""What is wrapped around each attempt: tracing outermost, then Django's care of connections.

Each is applied only while the application uses it, and so costs the others nothing.
"""

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING

from dtpg.model import tracing
from dtpg.model.failures import decode_failure
from dtpg.worker import django_connections
from dtpg.worker.activities.attempts import Attempt, Ending, Outcome

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

Call = Callable[[Attempt], Outcome]
AsyncCall = Callable[[Attempt], Awaitable[Outcome]]


def around(call: Call) -> Call:
    if django_connections.is_in_use():
        call = partial(django_connections.call, call)
    return call if (tracer := tracing.tracer()) is None else partial(_traced, tracer, call)


def around_async(call: AsyncCall) -> AsyncCall:
    call = with_django_async(call)
    return call if (tracer := tracing.tracer()) is None else partial(_traced_async, tracer, call)


def with_django_async(call: AsyncCall) -> AsyncCall:
    return partial(django_connections.call_async, call) if django_connections.is_in_use() else call


def _traced(tracer: "Tracer", call: Call, attempt: Attempt) -> Outcome:
    with _span_of(attempt, tracer) as span:
        return _noted(span, attempt, call(attempt))


async def _traced_async(tracer: "Tracer", call: AsyncCall, attempt: Attempt) -> Outcome:
    with _span_of(attempt, tracer) as span:
        return _noted(span, attempt, await call(attempt))


def _span_of(attempt: Attempt, tracer: "Tracer") -> AbstractContextManager["Span"]:
    invocation = attempt.invocation
    subject = tracing.Subject(
        "activity",
        invocation.name,
        attempt.hosted.version or "",
        invocation.instance_id,
        invocation.trace,
        invocation.request_id,
        invocation.task,
    )
    return tracing.current(tracer, subject)


def _noted(span: "Span", attempt: Attempt, outcome: Outcome) -> Outcome:
    span.set_attribute("durabletask.task.attempt", attempt.invocation.attempt)
    if outcome.ending is Ending.HANDED_BACK:
        tracing.mark_failed(span, "The attempt was handed back, and will run again.")
    elif outcome.ending not in (Ending.RETURNED, Ending.COMMITTED):
        tracing.mark_failed(span, decode_failure(outcome.payload or "").message)
    return outcome
