"""Gathers the attempts of a batch activity, and runs them together.

Each slot that the name holds is a runner: a thread that waits until a batch is full or due, runs
it, and goes on to the next if there is one. So neither the end of `max_wait` nor the start of the
next batch waits for the loop, which may be busy with turns or with the database.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from dtpg.worker.activities.attempts import HANDED_BACK, Attempt, Outcome
from dtpg.worker.activities.batch_calls import BatchAttempt, batch_of, left_out
from dtpg.worker.activities.executors import Executor, Finish
from dtpg.worker.hosting.registry import Batching, Hosted
from dtpg.worker.pools import Threads

_AHEAD_SECONDS = 0.05
"""The next batch is claimed when the running one is this near to its expected end."""
_PATIENCE_SECONDS = 0.25
"""Items that have had no slot for this long are handed back, since others may have one."""


class _Waiting(NamedTuple):
    """An item that is in no batch yet."""

    attempt: Attempt
    due_at: float
    finish: Finish


class Batcher:
    """The executor of one batch activity's name. Any thread may call it."""

    def __init__(
        self,
        batching: Batching,
        threads: Threads,
        executor_for: Callable[[Hosted], Executor],
        on_change: Callable[[], object],
    ) -> None:
        """`on_change` hears when there may be room for more."""
        self.size = batching.max_size
        self._threads, self._executor_for, self._on_change = threads, executor_for, on_change
        self._lock = threading.Condition()
        self._waiting: deque[_Waiting] = deque()
        self._suspects: deque[_Waiting] = deque()
        """Each makes a batch of its own, so that the innocent finish."""
        self._runners = 0
        self._running: dict[BatchAttempt, float] = {}
        """With the time at which each began."""
        self._last_duration = self._hand_back_at = math.inf
        self._is_draining = False

    def start(self, attempts: list[Attempt], finish: Finish) -> None:
        """They wait until `add_runners` gives them a runner, unless one has room."""
        batching = attempts[0].hosted.batching
        assert batching is not None
        due_at = time.monotonic() + batching.max_wait
        with self._lock:
            for attempt in attempts:
                queue = self._suspects if attempt.is_suspect else self._waiting
                queue.append(_Waiting(attempt, due_at, finish))
            self._lock.notify_all()

    def add_runners(self, free: int, is_draining: bool, now: float) -> None:
        """Start runners on up to so many more slots, and hand back what has none for too long."""
        with self._lock:
            lacking = math.ceil(-self._places(self._runners) / self.size)
            held_without_runner = self._slots() - self._runners
            if (count := min(lacking, max(free, 0) + held_without_runner)) > 0:
                self._runners += count
                self._threads.submit([self._serve] * count)
            if is_draining and not self._is_draining:
                self._is_draining = True
                self._lock.notify_all()
            if self._places(self._runners) >= 0:
                self._hand_back_at = math.inf
            elif is_draining or now >= self._hand_back_at:
                self._hand_back()
            else:
                self._hand_back_at = min(self._hand_back_at, now + _PATIENCE_SECONDS)

    def room(self, now: float) -> tuple[int, int, int]:
        """Its slots, and the items that they can take: now, and with the batches about to end."""
        with self._lock:
            ends = [began + self._last_duration for began in self._running.values()]
            ending = sum(abs(end - now) <= _AHEAD_SECONDS for end in ends)
            places = self._places(slots := self._slots())
        return slots, max(places, 0), max(places + ending * self.size, 0)

    def next_change(self, now: float) -> float:
        """When it would hand items back, or have room for more, with nothing else happening."""
        with self._lock:
            ahead = (t + self._last_duration - _AHEAD_SECONDS for t in self._running.values())
            return min([self._hand_back_at, *(moment for moment in ahead if moment > now)])

    def running(self) -> list[BatchAttempt]:
        with self._lock:
            return list(self._running)

    def heed_cancellations(self) -> None:
        """Let go of the cancelled items that wait, and stop each batch that has no others."""
        with self._lock:
            for queue in (self._waiting, self._suspects):
                for _ in range(len(queue)):
                    if (found := queue.popleft()).attempt.is_cancelled:
                        found.finish(found.attempt, left_out(found.attempt))
                        self._hand_back_at = math.inf
                        self._lock.notify_all()
                    else:
                        queue.append(found)
            for batch in self._running:
                batch.cancel_if_unwanted()

    def _slots(self) -> int:
        """Items that were claimed for a runner that has since ended keep its slot."""
        return self._runners or int(bool(self._waiting or self._suspects))

    def _places(self, runners: int) -> int:
        """What the batches that gather have left. It is negative if some items have no runner."""
        gathering = runners - len(self._running)
        return (gathering - len(self._suspects)) * self.size - len(self._waiting)

    def _hand_back(self) -> None:
        while self._places(self._runners) < 0:
            found = (self._waiting or self._suspects).pop()
            found.finish(found.attempt, HANDED_BACK)
        self._hand_back_at = math.inf

    def _serve(self) -> None:
        while self._run_next():
            pass
        self._on_change()

    def _run_next(self) -> bool:
        with self._lock:
            if (batch := self._gather()) is None:
                self._runners -= 1
                return False
            self._running[batch], self._hand_back_at = time.monotonic(), math.inf
        self._on_change()
        self._run(batch)
        with self._lock:
            self._last_duration = time.monotonic() - self._running.pop(batch)
        return True

    def _gather(self) -> BatchAttempt | None:
        """Wait for a batch. Returns None if the name's other runners suffice."""
        while self._places(self._runners - 1) < 0:
            if self._suspects:
                return _batch_of([self._suspects.popleft()])
            wait = self._waiting[0].due_at - time.monotonic()
            if wait <= 0 or len(self._waiting) >= self.size or self._is_draining:
                return _batch_of(self._take())
            self._lock.wait(wait)
        return None

    def _take(self) -> list[_Waiting]:
        """The oldest items, of those that are for the same version's code as the very oldest."""
        waiting, hosted = self._waiting, self._waiting[0].attempt.hosted
        taken: list[_Waiting] = []
        others: list[_Waiting] = []
        while waiting and len(taken) < self.size:
            found = waiting.popleft()
            (taken if found.attempt.hosted is hosted else others).append(found)
        waiting.extendleft(reversed(others))
        return taken

    def _run(self, batch: BatchAttempt) -> None:
        ended: Future[Outcome] = Future()
        try:
            self._executor_for(batch.hosted).start([batch], lambda _, it: ended.set_result(it))
            outcome = ended.result()
        except Exception as error:  # an item that never finished would keep its claim for ever
            outcome = batch.failure(error)
        batch.finish_rest(outcome)


def _batch_of(taken: list[_Waiting]) -> BatchAttempt:
    return batch_of([found.attempt for found in taken], taken[0].finish)
