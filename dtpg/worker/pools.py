"""What the loop, activities and entities run on: threads made on demand, and one event loop."""

import asyncio
import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

from dtpg.worker import django_connections
from dtpg.worker.log_limit import LogLimit

logger = logging.getLogger("dtpg.worker")

T = TypeVar("T")

_IDLE_SECONDS = 60.0

offloaded: ContextVar[set[Future[Any]]] = ContextVar("offloaded")
"""The unfinished calls that the current activity has handed to an executor."""


class Threads:
    """Runs each job without waiting for another, on as few threads as that takes.

    A thread that takes a job while others wait summons one more thread, which needs the GIL to
    arrive. So quick jobs are run in a row by one thread, and one that blocks hands over at once.
    The threads are daemons: a job that never returns must not keep the process alive.
    """

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], object]] = deque()
        self._lock = threading.Lock()
        self._idle: list[threading.Lock] = []
        self._is_summoned = self._is_closed = False
        self._log_limit = LogLimit()

    def submit(self, jobs: Sequence[Callable[[], object]]) -> None:
        self._jobs.extend(jobs)
        self.summon()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._jobs.clear()
            while self._idle:
                self._idle.pop().release()

    def summon(self) -> None:
        """Get a thread for the jobs that wait. If the system refuses one, a later call retries."""
        with self._lock:
            if self._is_summoned or not self._jobs:
                return
            self._is_summoned = True
            if self._idle:
                self._idle.pop().release()
                return
        try:
            threading.Thread(target=self._work, name="dtpg-pool", daemon=True).start()
        except RuntimeError as error:
            if self._log_limit.allows():
                logger.warning("Work waits, since the system gives no more threads: %s", error)
            self._is_summoned = False

    def _work(self) -> None:
        bell = threading.Lock()
        bell.acquire()
        while True:
            self._is_summoned = False
            while self._run_next():
                pass
            if not self._rest(bell):
                django_connections.close_all()
                return

    def _run_next(self) -> bool:
        try:
            job = self._jobs.popleft()
        except IndexError:
            return False
        if self._jobs and not self._is_summoned:
            self.summon()
        job()
        return True

    def _rest(self, bell: threading.Lock) -> bool:
        with self._lock:
            if self._is_closed or self._jobs:
                return not self._is_closed
            self._idle.append(bell)
        if bell.acquire(timeout=_IDLE_SECONDS):
            return True
        with self._lock:
            if bell in self._idle:
                self._idle.remove(bell)
                return False
        return bell.acquire()  # it rang just now


class _DefaultExecutor(ThreadPoolExecutor):
    """The default executor of the worker's own loop, which looks after Django's connections."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return super().submit(django_connections.call, partial(fn, *args, **kwargs))


class _Offloading:
    """A loop's `run_in_executor` that notes an activity's calls, and passes all others on.

    Cancelling a task does not stop its thread, and asyncio does not say when that has ended. An
    application's default executor can be replaced but not read, so that cannot be wrapped instead.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._run = loop, loop.run_in_executor

    @classmethod
    def install(cls, loop: asyncio.AbstractEventLoop) -> None:
        if not isinstance(loop.run_in_executor, cls):
            vars(loop)["run_in_executor"] = cls(loop)

    def __call__(
        self, executor: Executor | None, func: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        if (unfinished := offloaded.get(None)) is None:
            return self._run(executor, func, *args)
        call: Future[Any]
        if executor is None:
            call = Future()
            awaited = self._run(None, _run_as, call, func, *args)
            awaited.add_done_callback(lambda _: call.cancel())  # in case it never began
        else:
            call = executor.submit(func, *args)
            awaited = asyncio.wrap_future(call, loop=self._loop)
        unfinished.add(call)
        call.add_done_callback(unfinished.discard)
        return awaited


def _run_as(call: Future[None], func: Callable[..., Any], *args: Any) -> Any:
    """Run the function unless `call` was cancelled, and have `call` end when it does."""
    if not call.set_running_or_notify_cancel():
        return None
    try:
        return func(*args)
    finally:
        call.set_result(None)


class EventLoop:
    """The application's loop or, once something needs one, a loop in a thread of its own."""

    def __init__(self, serving: asyncio.Task[Any] | None) -> None:
        """`serving` is the application's task that runs `Worker.serve`."""
        self._serving = serving
        self._loop = None if serving is None else serving.get_loop()
        if self._loop is not None:
            _Offloading.install(self._loop)
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()
        self._tasks: list[asyncio.Task[Any]] = []
        self._prune_at = 0
        self._probed_at: float | None = None

    def spawn(self, coroutines: Sequence[Coroutine[Any, Any, object]]) -> None:
        loop = self._started()
        loop.call_soon_threadsafe(self._create_tasks, loop, coroutines)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._started())

    def is_ending(self) -> bool:
        return self._serving is not None and self._serving.cancelling() > 0

    def probe(self) -> float | None:
        """Ask the loop for a sign of life. Returns when it was asked, if it has yet to give one."""
        if (probed_at := self._probed_at) is None and self._loop is not None:
            self._probed_at = time.monotonic()
            with contextlib.suppress(RuntimeError):  # the application has closed it
                self._loop.call_soon_threadsafe(setattr, self, "_probed_at", None)
        return probed_at

    def running_task(self) -> asyncio.Task[Any] | None:
        return None if self._loop is None else asyncio.current_task(self._loop)

    def cancel_spawned(self) -> None:
        """Cancel what still runs, and give it a second to unwind."""
        if (
            any(not task.done() for task in self._tasks)
            and self._loop is not None
            and not self._loop.is_closed()
        ):
            unwound = threading.Event()
            self.submit(self._cancel()).add_done_callback(lambda _: unwound.set())
            unwound.wait(1)

    def close(self) -> None:
        if self._thread is not None and self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join(1)

    async def _cancel(self) -> None:
        tasks = list(self._tasks)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _create_tasks(
        self, loop: asyncio.AbstractEventLoop, coroutines: Sequence[Coroutine[Any, Any, object]]
    ) -> None:
        # The loop holds tasks only weakly. A callback on each to let go would double their cost.
        if len(self._tasks) > self._prune_at:
            self._tasks = [task for task in self._tasks if not task.done()]
            self._prune_at = 2 * len(self._tasks) + 100
        self._tasks += map(loop.create_task, coroutines)

    def _started(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                self._loop.set_default_executor(_DefaultExecutor(thread_name_prefix="asyncio"))
                _Offloading.install(self._loop)
                self._thread = threading.Thread(
                    target=_serve, args=[self._loop], name="dtpg-asyncio", daemon=True
                )
                self._thread.start()
            return self._loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        while True:
            try:
                runner.get_loop().run_forever()
            except (SystemExit, KeyboardInterrupt):  # from a task that an activity made
                continue
            return
