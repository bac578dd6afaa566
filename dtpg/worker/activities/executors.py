"""Hands each activity to its executor, and calls its code there.

To add an executor, write a class with `Executor`'s one method, and return it from `_executor_for`
in dtpg/worker/local.py.

What surrounds the code is written once, as coroutines, for `def` and `async def` alike. For a `def`
activity they block instead of suspending, so its thread runs them with no event loop.
"""

import asyncio
import contextlib
import operator
import os
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from dtpg.model import tracing
from dtpg.model.at_rest import NOTHING, AtRest
from dtpg.model.failures import decode_failure
from dtpg.settings import workers_schema
from dtpg.store import forks
from dtpg.worker import django_connections
from dtpg.worker.activities.attempts import HANDED_BACK, Attempt, Ending, Outcome
from dtpg.worker.activities.stopping import is_caused_by_stop
from dtpg.worker.hosting.registry import Hosted
from dtpg.worker.pools import EventLoop, offloaded

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

Finish = Callable[[Attempt, Outcome], None]
Call = Callable[[Attempt], Coroutine[Any, Any, Outcome]]


class Executor(Protocol):
    """Runs activities somewhere: in threads, on an event loop, or in an SDK's worker."""

    def start(self, attempts: list[Attempt], finish: Finish) -> None:
        """Set them going, without blocking. Call `finish` once for each, from any thread."""


class Activities(NamedTuple):
    """Starts attempts on their executors, and posts each to the loop once it has its outcome."""

    executor_for: Callable[[Hosted], Executor]
    post: Callable[[Attempt], object]

    def start(self, attempts: list[Attempt]) -> None:
        by_code: dict[Hosted, list[Attempt]] = {}
        for attempt in attempts:
            by_code.setdefault(attempt.hosted, []).append(attempt)
        for hosted, group in by_code.items():
            self.executor_for(hosted).start(group, self.finish)

    def finish(self, attempt: Attempt, outcome: Outcome) -> None:
        attempt.invocation.input, attempt.outcome, attempt.is_running = None, outcome, False
        self.post(attempt)


def with_tracing(call: Call) -> Call:
    """Only while the application traces, so that it costs the others nothing."""
    if (tracer := tracing.tracer()) is None:
        return call

    async def traced(attempt: Attempt) -> Outcome:
        with tracing.using_span(begin_span(tracer, attempt)) as span:
            outcome = await call(attempt)
            mark_outcome(span, outcome)
            return outcome

    return traced


def begin_span(tracer: "Tracer", attempt: Attempt) -> "Span":
    invocation, hosted = attempt.invocation, attempt.hosted
    subject = tracing.Subject(
        "activity",
        hosted.name,
        hosted.version or "",
        invocation.instance_id,
        invocation.trace,
        invocation.request_id,
        invocation.task,
    )
    span = tracing.begin(tracer, subject)
    span.set_attribute("durabletask.task.attempt", invocation.attempt)
    return span


def mark_outcome(span: "Span", outcome: Outcome) -> None:
    if outcome.ending is Ending.HANDED_BACK:
        tracing.mark_failed(span, "The attempt was handed back, and will run again.")
    elif outcome.ending not in (Ending.RETURNED, Ending.COMMITTED):
        tracing.mark_failed(span, decode_failure(outcome.payload or "").message)


class ThreadExecutor(NamedTuple):
    """Runs `def` activities, each in a thread."""

    submit: Callable[[list[Callable[[], object]]], object]
    call: Call
    trace: Callable[[Call], Call] = with_tracing

    def start(self, attempts: list[Attempt], finish: Finish) -> None:
        call = self.trace(self.call)
        enter = django_connections.call if django_connections.is_in_use() else operator.call
        self.submit([partial(_in_thread, enter, call, one, finish) for one in attempts])


def _in_thread(enter: Callable[..., object], call: Call, attempt: Attempt, finish: Finish) -> None:
    try:  # in a context of its own, or it would see what its thread's last job had set
        Context().run(enter, call(attempt).send, None)
    except StopIteration as done:
        finish(attempt, done.value)
    except Exception as error:  # an attempt that never finished would keep its claim for ever
        finish(attempt, attempt.failure(error))
    else:
        raise AssertionError("A call in a thread must block, and never suspend.")


class EventLoopExecutor(NamedTuple):
    """Runs `async def` activities, each in a task."""

    event_loop: EventLoop
    call: Call
    trace: Callable[[Call], Call] = with_tracing

    def start(self, attempts: list[Attempt], finish: Finish) -> None:
        call = _with_django(self.trace(self.call))

        async def run(attempt: Attempt) -> None:
            finish(attempt, await _in_task(call, attempt))

        self.event_loop.spawn([run(attempt) for attempt in attempts])


async def _in_task(call: Call, attempt: Attempt) -> Outcome:
    """An interrupted attempt keeps its slot until the threads that it was waiting for are done."""
    unfinished: set[Future[Any]] = set()
    offloaded.set(unfinished)
    try:
        outcome = await call(attempt)
    except Exception as error:
        outcome = attempt.failure(error)
    if unfinished and attempt.is_cancelled:
        with contextlib.suppress(asyncio.CancelledError):  # the worker is ending
            waits = map(asyncio.wrap_future, unfinished.copy())
            await asyncio.gather(*waits, return_exceptions=True)
    return outcome


def _with_django(call: Call) -> Call:
    return partial(django_connections.call_async, call) if django_connections.is_in_use() else call


class Caller:
    """Calls an activity's code in this process, and makes an outcome of whatever it does."""

    def __init__(
        self,
        event_loop: EventLoop,
        resources: Mapping[int, object],
        may_hand_back: Callable[[], bool],
        schema: str,
        at_rest: AtRest = NOTHING,
    ) -> None:
        """`resources` are the lifespans' values, by the ids of the lifespans."""
        self._event_loop, self._resources, self._schema = event_loop, resources, schema
        self._may_hand_back, self._pid = may_hand_back, os.getpid()
        self._at_rest = at_rest or None

    async def call(self, attempt: Attempt, made: Any = None) -> Outcome:
        """`made` is the coroutine that a `def` has returned, to be awaited in the code's place."""
        hosted, control = attempt.hosted, attempt.control
        workers_schema.set(self._schema)
        if self._at_rest is not None:
            self._at_rest.enter()
        if made is None:
            try:
                ctx, value = attempt.arguments(self._resources.get(id(hosted.lifespan)))
            except BaseException as error:
                return attempt.failure(error, retryable=False)
        is_on_loop = hosted.is_async or made is not None
        try:
            result = made or hosted.code(ctx, value)
            if is_on_loop:
                control.enter_task()
                try:
                    result = await result
                finally:
                    control.task = None
            elif type(result) is CoroutineType:  # an `async def` behind a plain wrapper
                call = _with_django(partial(self.call, made=result))
                return self._event_loop.submit(_in_task(call, attempt)).result()
        except BaseException as error:
            return await self._raised(attempt, error, is_on_loop)
        if os.getpid() != self._pid:
            forks.exit_child(None)
        return attempt.returned(result)

    async def _raised(self, attempt: Attempt, error: BaseException, is_on_loop: bool) -> Outcome:
        if os.getpid() != self._pid:
            forks.exit_child(error)
        if not (is_on_loop and isinstance(error, asyncio.CancelledError)):
            is_innocent = await is_caused_by_stop(attempt, error, self._may_hand_back, is_on_loop)
            return HANDED_BACK if is_innocent else attempt.failure(error)
        if self._event_loop.is_ending():  # an application that ends cancels all of its tasks
            return HANDED_BACK
        return attempt.cancellation() if attempt.is_cancelled else attempt.failure(error)
