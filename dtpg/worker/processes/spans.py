"""Nests the spans that a child makes under the attempt's, and passes them to the worker's exporter.

Nothing here imports OpenTelemetry unless the worker traces.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from dtpg.model import tracing


def current_traceparent() -> str | None:
    if tracing.tracer() is None:
        return None
    from opentelemetry.trace import get_current_span

    return tracing.traceparent(get_current_span())


@contextlib.contextmanager
def under(traceparent: str) -> Iterator[None]:
    from opentelemetry import context

    token = context.attach(tracing.context_of(traceparent))
    try:
        yield
    finally:
        context.detach(token)


def forward_to(send: Callable[[dict[str, Any]], object]) -> None:
    """For a child with no provider, as when the worker's was set under the script's guard."""
    try:
        from opentelemetry import trace
        from opentelemetry.sdk.trace import ReadableSpan, SpanProcessor, TracerProvider, sampling
    except ImportError:  # the worker's provider is not the SDK's
        return

    class Forwarder(SpanProcessor):
        """Sends a child's ended spans to the worker."""

        def on_end(self, span: ReadableSpan) -> None:
            # The SDK's containers hold locks, which cannot be pickled.
            scope = span.instrumentation_scope
            same = ("name", "context", "parent", "kind", "status", "start_time", "end_time")
            parts = {
                "attributes": dict(span.attributes or {}),
                "events": [(e.name, dict(e.attributes or {}), e.timestamp) for e in span.events],
                "links": [(link.context, dict(link.attributes or {})) for link in span.links],
                "scope": (scope.name, scope.version) if scope else ("", None),
            }
            send(parts | {name: getattr(span, name) for name in same})

    provider = TracerProvider(sampler=sampling.DEFAULT_ON)  # it follows the worker's decision
    provider.add_span_processor(Forwarder())
    trace.set_tracer_provider(provider)


def export(parts: dict[str, Any]) -> None:
    """In the worker."""
    from opentelemetry.sdk.trace import Event, ReadableSpan, Tracer
    from opentelemetry.sdk.util.instrumentation import InstrumentationScope
    from opentelemetry.trace import Link

    if isinstance(tracer := tracing.tracer(), Tracer):
        span = ReadableSpan(
            resource=tracer.resource,
            events=[Event(*event) for event in parts.pop("events")],
            links=[Link(*link) for link in parts.pop("links")],
            instrumentation_scope=InstrumentationScope(*parts.pop("scope")),
            **parts,
        )
        tracer.span_processor.on_end(span)
