"""OpenTelemetry spans, once the application has set a tracer provider. Otherwise nothing.

A start's span is stored with its instance, and children inherit it. Turns and activities are its
children on whichever worker they run. A turn's span is sent when it commits, so replay adds none.
"""

import contextlib
import hashlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer


class Subject(NamedTuple):
    """What a span is about."""

    type: str
    name: str
    version: str
    instance_id: str
    parent: str | None = None
    """The W3C traceparent of the instance's start."""
    seed: str | None = None
    """For an instance that was started with no trace, what its trace id is made from."""
    task_id: int | None = None


def tracer() -> "Tracer | None":
    # An application that traces has imported it, and one that does not is spared the import.
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    return provider.get_tracer("dtpg")


def begin(using: "Tracer", subject: Subject, start_ns: int | None = None) -> "Span":
    from opentelemetry.trace import SpanKind

    attributes: dict[str, str | int] = {
        "durabletask.type": subject.type,
        "durabletask.task.name": subject.name,
        "durabletask.task.instance_id": subject.instance_id,
    }
    if subject.version:
        attributes["durabletask.task.version"] = subject.version
    if subject.task_id is not None:
        attributes["durabletask.task.task_id"] = subject.task_id
    is_start = subject.type == "create_orchestration"
    return using.start_span(
        f"{subject.type}:{subject.name}" + (f"@({subject.version})" if subject.version else ""),
        context=None if subject.seed is None else context_of(parent_of(using, subject)),
        kind=SpanKind.PRODUCER if is_start else SpanKind.CONSUMER,
        attributes=attributes,
        start_time=start_ns,
    )


def current(using: "Tracer", subject: Subject) -> contextlib.AbstractContextManager["Span"]:
    return using_span(begin(using, subject))


def using_span(span: "Span") -> contextlib.AbstractContextManager["Span"]:
    """Have the user's own spans nest under it, and then end it."""
    from opentelemetry.trace import use_span

    return use_span(span, end_on_exit=True)


@contextlib.contextmanager
def batch(using: "Tracer", name: str, items: list["Span"]) -> Iterator[None]:
    """The current span of a batch. It serves many traces, so it has its own and links to them."""
    from opentelemetry.trace import Link

    with using.start_as_current_span(
        f"batch:{name}",
        context_of(""),
        attributes={"durabletask.task.name": name, "durabletask.batch.size": len(items)},
        links=[Link(item.get_span_context()) for item in items],
    ):
        yield


def mark_failed(span: "Span", message: str) -> None:
    from opentelemetry.trace import StatusCode

    span.set_status(StatusCode.ERROR, message)


def traceparent(span: "Span") -> str | None:
    context = span.get_span_context()
    return (
        _formatted(context.trace_id, context.span_id, context.trace_flags)
        if context.is_valid
        else None
    )


def _formatted(trace_id: int, span_id: int, flags: int) -> str:
    return f"00-{trace_id:032x}-{span_id:016x}-{flags:02x}"


def parent_of(using: "Tracer", subject: Subject) -> str:
    """The traceparent of the instance's start. For want of one, every worker makes up the same."""
    if subject.parent is not None:
        return subject.parent
    digest = hashlib.sha256(f"{subject.seed} {subject.instance_id}".encode()).digest()
    trace_id = int.from_bytes(digest[:16])
    sampler = getattr(using, "sampler", None)  # the SDK's tracers have one
    is_sampled = (
        sampler is None
        or sampler.should_sample(context_of(""), trace_id, subject.name).decision.is_sampled()
    )
    return _formatted(trace_id, int.from_bytes(digest[16:24]), is_sampled)


def context_of(parent: str) -> "Context":
    from opentelemetry.context import Context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    return TraceContextTextMapPropagator().extract({"traceparent": parent}, Context())
