"""Runs the activities that a worker holds."""

import asyncio
import contextlib
import contextvars
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from dtpg.model import tracing
from dtpg.model.failures import decode_failure
from dtpg.model.leases import Lease
from dtpg.store.session import Session
from dtpg.worker.attempts import ActivityContext, Attempt
from dtpg.worker.executors import EventLoop, Threads
from dtpg.worker.transactional import Transactional

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

_UNTRACED = contextlib.nullcontext()


class Activities(ABC):
    def __init__(self) -> None:
        self.held: dict[Attempt, None] = {}
        """Each takes a slot."""
        self.in_transactions: set[Attempt] = set()
        """Each takes a connection."""

    @abstractmethod
    def start(self, attempts: list[Attempt]) -> None: ...

    def after_beat(self, session: Session, lease: Lease) -> None:  # noqa: B027
        """Called from the heartbeat's thread, with its connection."""

    def running(self) -> list[Attempt]:
        """Safe from any thread."""
        return [attempt for attempt in self.held.copy() if not attempt.is_finished]


class LocalActivities(Activities):
    def __init__(
        self,
        threads: Threads,
        event_loop: EventLoop,
        transactional: Transactional,
        resources: Mapping[int, object],
        on_finished: Callable[[Attempt], object],
    ) -> None:
        super().__init__()
        self._threads, self._event_loop = threads, event_loop
        self._transactional, self._resources = transactional, resources
        self._on_finished = on_finished

    def start(self, attempts: list[Attempt]) -> None:
        jobs: list[Callable[[], object]] = []
        coroutines: list[Coroutine[Any, Any, None]] = []
        tracer = tracing.tracer()
        for attempt in attempts:
            self.held[attempt] = None
            if attempt.hosted.is_transactional:
                self.in_transactions.add(attempt)
            if attempt.hosted.is_async:
                coroutines.append(self._run_async(attempt, tracer))
            else:  # in a context of its own, or it would see what its thread's last job had set
                jobs.append(partial(contextvars.Context().run, self._run, attempt, tracer))
        if jobs:
            self._threads.submit(jobs)
        if coroutines:
            self._event_loop.spawn(coroutines)

    def _run(self, attempt: Attempt, tracer: "Tracer | None") -> None:
        with _UNTRACED if tracer is None else _traced(attempt, tracer):
            if attempt.hosted.is_transactional:
                self._transactional.run(attempt, self._call)
            else:
                self._call(attempt)
        self._finish(attempt)

    async def _run_async(self, attempt: Attempt, tracer: "Tracer | None") -> None:
        with _UNTRACED if tracer is None else _traced(attempt, tracer):
            if attempt.hosted.is_transactional:
                await self._transactional.run_async(attempt, self._call_async)
            else:
                await self._call_async(attempt)
        self._finish(attempt)

    def _call(self, attempt: Attempt) -> None:
        if (arguments := self._arguments(attempt)) is not None:
            try:
                result = attempt.hosted.code(*arguments)
                if inspect.iscoroutine(result):  # an `async def` behind a plain wrapper
                    result = self._event_loop.submit(result).result()
            except BaseException as error:
                attempt.raised(error)
            else:
                attempt.returned(result)

    async def _call_async(self, attempt: Attempt) -> None:
        if (arguments := self._arguments(attempt)) is not None:
            try:
                result = await attempt.hosted.code(*arguments)
            except asyncio.CancelledError as error:
                # An application that ends cancels every task on its loop. That is no failure.
                if self._event_loop.is_ending():
                    attempt.is_handed_back = True
                else:
                    attempt.raised(error)
            except BaseException as error:
                attempt.raised(error)
            else:
                attempt.returned(result)

    def _arguments(self, attempt: Attempt) -> tuple[ActivityContext, object] | None:
        hosted = attempt.hosted
        try:
            value = hosted.decode_input(attempt.item.input, f'input of "{hosted.name}"')
        except Exception as error:
            attempt.raised(error, retryable=False)
            return None
        return ActivityContext(attempt, self._resources.get(id(hosted.lifespan))), value

    def _finish(self, attempt: Attempt) -> None:
        attempt.is_finished = True
        attempt.item.input = None
        self.in_transactions.discard(attempt)
        self._on_finished(attempt)


@contextlib.contextmanager
def _traced(attempt: Attempt, tracer: "Tracer") -> Iterator[None]:
    item, hosted = attempt.item, attempt.hosted
    subject = tracing.Subject(
        "activity",
        hosted.name,
        hosted.version or "",
        item.instance_id,
        item.trace,
        item.request_id,
        item.task,
    )
    with tracing.current(tracer, subject) as span:
        span.set_attribute("durabletask.task.attempt", item.attempt)
        yield
        if attempt.is_failed:
            tracing.mark_failed(span, decode_failure(attempt.outcome or "").message)
