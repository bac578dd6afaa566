"""Keeps a worker's child processes running, and gives each attempt to an idle one."""

import logging
import threading
from collections.abc import Callable

from dtpg.model.errors import ConfigurationError
from dtpg.worker.activities.attempts import HANDED_BACK, Attempt, Outcome
from dtpg.worker.activities.batch_calls import BatchAttempt, batch_of
from dtpg.worker.hosting.registry import Hosted
from dtpg.worker.processes import protocol
from dtpg.worker.processes.handle import ChildHandle

logger = logging.getLogger("dtpg.worker")

_GLANCE_SECONDS = 0.02
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 30.0


class ProcessPool:
    """Has a thread for each child, which listens to it and replaces it when it has gone.

    No new attempt waits for a child. The worker has as many slots as children are ready, and
    `resize` hears of each change.
    """

    def __init__(
        self,
        activities: list[Hosted],
        setup: protocol.Setup,
        size: int,
        may_hand_back: Callable[[], bool],
        resize: Callable[[int], object],
    ) -> None:
        self._may_hand_back, self._resize = may_hand_back, resize
        self._places = {hosted: place for place, hosted in enumerate(activities)}
        self._setup = setup
        self._lock = threading.Lock()
        self._children: set[ChildHandle] = set()
        self._ready: set[ChildHandle] = set()
        self._idle: list[ChildHandle] = []
        self._has_started = False
        self._start_error: Exception | None = None
        """Why a child is missing."""
        self._is_closed = threading.Event()
        self._threads = [
            threading.Thread(target=self._keep_one, name="dtpg-child", daemon=True)
            for _ in range(size)
        ]

    def start(self, is_given_up: Callable[[], bool]) -> None:
        """Wait until all are ready, or raise why one cannot be."""
        for thread in self._threads:
            thread.start()
        while len(self._ready) < len(self._threads) and not is_given_up():
            if self._start_error is not None:
                raise self._start_error
            self._is_closed.wait(_GLANCE_SECONDS)
            self.kill_overdue()
        self._has_started = True

    async def call(self, attempt: Attempt) -> Outcome:
        """It blocks, like every call in a thread."""
        with self._lock:
            if not self._idle:  # one has died since the claim
                return HANDED_BACK
            child = self._idle.pop()
        try:
            return child.run(attempt, self._places[attempt.hosted])
        finally:
            with self._lock:
                if child.was_killed:  # just as its code had stopped
                    self._withdraw(child)
                elif child in self._ready:
                    self._idle.append(child)

    async def call_batch(self, batch: Attempt) -> Outcome:
        """A child splits a batch that raises. One that has killed its child is split here."""
        assert isinstance(batch, BatchAttempt)
        outcome = await self.call(batch)
        for items in batch.halves_to_run(outcome):
            self._wait_for_a_child()
            half = batch_of(items, batch.finish)
            half.finish_rest(await self.call_batch(half))
        return outcome

    def _wait_for_a_child(self) -> None:
        """Handed back, the halves would be gathered into the same batch again."""
        while not (self._idle or self._start_error or self._may_hand_back()):
            if self._is_closed.wait(_GLANCE_SECONDS):
                return

    def kill_overdue(self) -> None:
        """Kill the children whose code has not stopped when it was told to."""
        for child in self._children.copy():
            child.kill_if_overdue()

    def close(self) -> None:
        """Returns when every child has gone."""
        with self._lock:
            self._is_closed.set()
            self._idle.clear()
            self._ready.clear()
        for thread in self._threads:
            while thread.is_alive():
                for child in self._children.copy():
                    child.leave()
                thread.join(_GLANCE_SECONDS)
                self.kill_overdue()

    def _keep_one(self) -> None:
        pause = 0.0
        while not self._is_closed.wait(pause):
            try:
                self._run_child()
                pause = 0.0
            except (ConfigurationError, OSError) as error:
                pause = min(2 * pause or _FIRST_PAUSE, _LONGEST_PAUSE)
                self._start_error = error
                if self._has_started:
                    logger.error(
                        "A child process is missing, and is tried again in %g s",
                        pause,
                        exc_info=error,
                    )

    def _run_child(self) -> None:
        with self._lock:
            if self._is_closed.is_set():
                return
            self._children.add(child := ChildHandle(self._setup, self._may_hand_back))
        try:
            child.listen(lambda: self._offer(child))
        finally:
            with self._lock:  # before its attempt ends, or the worker would claim for that slot
                was_idle = child in self._idle
                self._withdraw(child)
            child.close()
            self._children.discard(child)
        if self._is_closed.is_set():
            return
        if (error := child.start_error()) is not None:
            raise error
        if was_idle:
            logger.warning("The idle child process %s, and is replaced", child.describe_exit())

    def _offer(self, child: ChildHandle) -> None:
        with self._lock:
            if self._is_closed.is_set():
                return
            if self._has_started:
                self._start_error = None
            self._ready.add(child)
            self._idle.append(child)
            self._resize(len(self._ready))

    def _withdraw(self, child: ChildHandle) -> None:
        self._ready.discard(child)
        if child in self._idle:
            self._idle.remove(child)
        self._resize(len(self._ready))
