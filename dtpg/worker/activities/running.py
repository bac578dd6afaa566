"""Runs the activities that a worker holds."""

import asyncio
import contextlib
import contextvars
import inspect
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any

from dtpg.model import tracing
from dtpg.model.failures import decode_failure
from dtpg.model.leases import Lease
from dtpg.store import forks
from dtpg.store.attempts import Stuck, lost_claims
from dtpg.store.session import Session
from dtpg.worker.activities import django_connections
from dtpg.worker.activities.attempts import ActivityContext, Attempt
from dtpg.worker.activities.executors import EventLoop, Threads, offloaded
from dtpg.worker.activities.stale import StaleTransactions
from dtpg.worker.activities.stopping import fail_or_hand_back
from dtpg.worker.activities.stuck import StuckReporter, stuck_activities
from dtpg.worker.activities.transactional import Transactional

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

_UNTRACED = contextlib.nullcontext()


class Activities(ABC):
    def __init__(self) -> None:
        self.held: dict[Attempt, None] = {}
        """Each takes a slot until its code has ended, also if that cannot be stopped."""
        self.in_transactions: set[Attempt] = set()
        """Each takes a connection."""
        self._stale_transactions = StaleTransactions()

    @abstractmethod
    def start(self, attempts: list[Attempt]) -> None: ...

    def after_beat(self, session: Session, lease: Lease) -> None:
        """Called after each heartbeat, with its connection."""
        self._stale_transactions.end_if_due(session, self.in_transactions.copy())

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
        stuck_entities: Callable[[], list[Stuck]],
        may_hand_back: Callable[[], bool],
    ) -> None:
        super().__init__()
        self._threads, self._event_loop = threads, event_loop
        self._transactional, self._resources = transactional, resources
        self._on_finished, self._pid = on_finished, os.getpid()
        self._stuck_entities, self._stuck_reporter = stuck_entities, StuckReporter()
        self._may_hand_back = may_hand_back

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

    def after_beat(self, session: Session, lease: Lease) -> None:
        self._release_stale_connections(session, lease)
        super().after_beat(session, lease)
        stuck = stuck_activities(self.running(), self._event_loop) + self._stuck_entities()
        self._stuck_reporter.report(session, lease, stuck)

    def _release_stale_connections(self, session: Session, lease: Lease) -> None:
        """A cancelled attempt that still has its claim may yet commit, and keeps its connection."""
        if cancelled := [found for found in self.in_transactions.copy() if found.is_cancelled]:
            for place in lost_claims(session, lease, [found.report() for found in cancelled]):
                self._transactional.disconnect(cancelled[place])
                self.in_transactions.discard(cancelled[place])
                self._stale_transactions.expect()

    def _run(self, attempt: Attempt, tracer: "Tracer | None") -> None:
        with _UNTRACED if tracer is None else _traced(attempt, tracer):
            if attempt.hosted.is_transactional:
                django_connections.call(self._transactional.run, attempt, self._call)
            else:
                django_connections.call(self._call, attempt)
        self._finish(attempt)

    async def _run_async(self, attempt: Attempt, tracer: "Tracer | None") -> None:
        with _UNTRACED if tracer is None else _traced(attempt, tracer):
            if attempt.hosted.is_transactional:
                await _with_its_threads(attempt, self._transact_async(attempt))
            else:
                await _with_its_threads(attempt, self._call_async(attempt))
        self._finish(attempt)

    async def _transact_async(self, attempt: Attempt) -> None:
        await self._transactional.run_async(attempt, self._call_async)
        self.in_transactions.discard(attempt)

    def _call(self, attempt: Attempt) -> None:
        if (arguments := self._arguments(attempt)) is not None:
            try:
                result = attempt.hosted.code(*arguments)
                if inspect.iscoroutine(result):  # an `async def` behind a plain wrapper
                    awaiting = self._await(attempt, lambda: result)
                    self._event_loop.submit(_with_its_threads(attempt, awaiting)).result()
                    return
            except BaseException as error:
                self._exit_if_forked(error)
                for pause in fail_or_hand_back(attempt, error, self._may_hand_back):
                    time.sleep(pause)
            else:
                self._exit_if_forked(None)
                attempt.returned(result)

    async def _call_async(self, attempt: Attempt) -> None:
        if (arguments := self._arguments(attempt)) is not None:
            await self._await(attempt, attempt.hosted.code, *arguments)

    async def _await(self, attempt: Attempt, code: Callable[..., Any], *arguments: object) -> None:
        attempt.enter_task()
        try:
            result = await code(*arguments)
        except asyncio.CancelledError as error:
            # An application that ends cancels every task on its loop. That is no failure.
            if self._event_loop.is_ending():
                attempt.hand_back(error)
            elif attempt.is_cancelled:
                attempt.stopped()
            else:
                attempt.raised(error)
        except BaseException as error:
            self._exit_if_forked(error)
            attempt.task = None
            for pause in fail_or_hand_back(attempt, error, self._may_hand_back):
                with contextlib.suppress(asyncio.CancelledError):  # the application is ending
                    await asyncio.sleep(pause)
        else:
            self._exit_if_forked(None)
            attempt.returned(result)
        finally:
            attempt.task = None

    def _exit_if_forked(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid:
            forks.exit_child(error)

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


async def _with_its_threads(attempt: Attempt, work: Coroutine[Any, Any, None]) -> None:
    """An interrupted attempt keeps its slot until the threads that it was waiting for are done."""
    unfinished: set[Future[Any]] = set()
    offloaded.set(unfinished)
    await (django_connections.call_async(work) if django_connections.is_in_use() else work)
    if unfinished and attempt.is_cancelled:
        with contextlib.suppress(asyncio.CancelledError):  # the worker is ending
            waits = map(asyncio.wrap_future, unfinished.copy())
            await asyncio.gather(*waits, return_exceptions=True)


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
