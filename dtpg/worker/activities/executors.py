"""Hands each activity to its executor, and calls its code there.

To add an executor, write a class with `Executor`'s one method, and return it from `_executor_for`
in dtpg/worker/local.py.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from types import CoroutineType
from typing import Any, Protocol

from dtpg.model import payloads
from dtpg.model.errors import TaskCancelledError
from dtpg.model.exchange import Report
from dtpg.model.failures import encode_failure
from dtpg.store import forks
from dtpg.worker.activities import middleware
from dtpg.worker.activities.attempts import HANDED_BACK, Attempt, Ending, Finished, Outcome
from dtpg.worker.activities.context import ActivityContext
from dtpg.worker.activities.middleware import AsyncCall, Call
from dtpg.worker.activities.stopping import hand_back_within
from dtpg.worker.hosting.registry import Hosted
from dtpg.worker.pools import EventLoop, Threads, offloaded

Finish = Callable[[Attempt, Outcome], None]


class Executor(Protocol):
    """Runs activities somewhere: in threads, on an event loop, or in an SDK's worker."""

    def start(self, attempts: list[Attempt], finish: Finish) -> None:
        """Set them going, without blocking. Call `finish` once for each, from any thread."""


class Activities:
    """Starts attempts on their executors, and knows which are running."""

    def __init__(
        self, executor_for: Callable[[Hosted], Executor], post: Callable[[Finished], object]
    ) -> None:
        self._executor_for, self._post = executor_for, post
        self._running: dict[Attempt, None] = {}
        """The loop's thread adds, an executor's removes, and all others read only a copy."""
        self._saved_progress: dict[Attempt, str] = {}

    def start(self, attempts: list[Attempt]) -> None:
        by_code: dict[Hosted, list[Attempt]] = {}
        for attempt in attempts:
            self._running[attempt] = None
            by_code.setdefault(attempt.hosted, []).append(attempt)
        for hosted, group in by_code.items():
            self._executor_for(hosted).start(group, self._finish)

    def _finish(self, attempt: Attempt, outcome: Outcome) -> None:
        attempt.invocation.input = None
        del self._running[attempt]
        self._post(Finished(attempt, outcome))

    def running(self) -> list[Attempt]:
        """From any thread: a snapshot."""
        return list(self._running.copy())

    def unsaved_progress(self) -> list[Report]:
        """The heartbeats that the code has made since the last call."""
        saved, self._saved_progress = self._saved_progress, {}
        reports = []
        for attempt in self.running():
            progress, connection = attempt.control.progress, attempt.control.connection
            # Saving changes the work item, which a transaction with an old snapshot cannot delete.
            if progress is not None and not (connection and connection.has_fixed_snapshot):
                self._saved_progress[attempt] = progress
                if progress is not saved.get(attempt):
                    reports.append(attempt.report(progress))
        return reports


class ThreadExecutor:
    """Runs `def` activities, each in a thread."""

    def __init__(self, threads: Threads, call: Call) -> None:
        self._threads, self._call = threads, call

    def start(self, attempts: list[Attempt], finish: Finish) -> None:
        call = middleware.around(self._call)
        self._threads.submit([partial(_run, call, attempt, finish) for attempt in attempts])


def _run(call: Call, attempt: Attempt, finish: Finish) -> None:
    # In a context of its own, or it would see what its thread's last job had set.
    finish(attempt, Context().run(call, attempt))


class EventLoopExecutor:
    """Runs `async def` activities, each in a task."""

    def __init__(self, event_loop: EventLoop, call: AsyncCall) -> None:
        self._event_loop, self._call = event_loop, call

    def start(self, attempts: list[Attempt], finish: Finish) -> None:
        call = middleware.around_async(self._call)
        self._event_loop.spawn([_run_async(call, attempt, finish) for attempt in attempts])


async def _run_async(call: AsyncCall, attempt: Attempt, finish: Finish) -> None:
    finish(attempt, await _with_its_threads(call, attempt))


async def _with_its_threads(call: AsyncCall, attempt: Attempt) -> Outcome:
    """An interrupted attempt keeps its slot until the threads that it was waiting for are done."""
    unfinished: set[Future[Any]] = set()
    offloaded.set(unfinished)
    outcome = await call(attempt)
    if unfinished and attempt.is_cancelled:
        with contextlib.suppress(asyncio.CancelledError):  # the worker is ending
            waits = map(asyncio.wrap_future, unfinished.copy())
            await asyncio.gather(*waits, return_exceptions=True)
    return outcome


class Caller:
    """Calls an activity's code in this process, and makes an outcome of whatever it does."""

    def __init__(
        self,
        event_loop: EventLoop,
        resources: Mapping[int, object],
        may_hand_back: Callable[[], bool],
    ) -> None:
        """`resources` are the lifespans' values, by the ids of the lifespans."""
        self._event_loop, self._resources = event_loop, resources
        self._may_hand_back, self._pid = may_hand_back, os.getpid()

    def call(self, attempt: Attempt) -> Outcome:
        if isinstance(arguments := self._arguments(attempt), Outcome):
            return arguments
        try:
            result = attempt.hosted.code(*arguments)
            if type(result) is CoroutineType:  # an `async def` behind a plain wrapper
                return self._await_from_thread(attempt, result)
        except BaseException as error:
            self._exit_if_forked(error)
            for pause in hand_back_within(attempt, error, self._may_hand_back):
                if pause is None:
                    return HANDED_BACK
                time.sleep(pause)
            return attempt.failure(error)
        return self._returned(attempt, result)

    async def call_async(self, attempt: Attempt) -> Outcome:
        if isinstance(arguments := self._arguments(attempt), Outcome):
            return arguments
        return await self._await(attempt.hosted.code, arguments, attempt)

    def _await_from_thread(self, attempt: Attempt, coroutine: Coroutine[Any, Any, Any]) -> Outcome:
        call = middleware.with_django_async(partial(self._await, lambda: coroutine, ()))
        return self._event_loop.submit(_with_its_threads(call, attempt)).result()

    async def _await(
        self, code: Callable[..., Awaitable[object]], arguments: tuple[Any, ...], attempt: Attempt
    ) -> Outcome:
        attempt.control.enter_task()
        try:
            try:
                result = await code(*arguments)
            finally:
                attempt.control.task = None
        except asyncio.CancelledError as error:
            if self._event_loop.is_ending():  # an application that ends cancels all of its tasks
                return HANDED_BACK
            if not attempt.is_cancelled:
                return attempt.failure(error)
            reason = f'Activity "{attempt.hosted.name}" was cancelled while it ran.'
            return Outcome(Ending.CANCELLED, encode_failure(TaskCancelledError(reason)))
        except BaseException as error:
            self._exit_if_forked(error)
            for pause in hand_back_within(attempt, error, self._may_hand_back):
                if pause is None:
                    return HANDED_BACK
                with contextlib.suppress(asyncio.CancelledError):  # the application is ending
                    await asyncio.sleep(pause)
            return attempt.failure(error)
        return self._returned(attempt, result)

    def _arguments(self, attempt: Attempt) -> tuple[ActivityContext, object] | Outcome:
        invocation, hosted = attempt.invocation, attempt.hosted
        try:
            value = hosted.decode_input(invocation.input, f'input of "{hosted.name}"')
        except Exception as error:
            return attempt.failure(error, retryable=False)
        resources = self._resources.get(id(hosted.lifespan))
        return ActivityContext(invocation, attempt.control, resources), value

    def _returned(self, attempt: Attempt, result: object) -> Outcome:
        self._exit_if_forked(None)
        hosted = attempt.hosted
        try:
            what = f'result of "{hosted.name}"'
            return Outcome(Ending.RETURNED, payloads.encode(result, what, hosted.result_annotation))
        except Exception as error:  # a retry would do the work again, and fail again
            return attempt.failure(error, retryable=False)

    def _exit_if_forked(self, error: BaseException | None) -> None:
        if os.getpid() != self._pid:
            forks.exit_child(error)
