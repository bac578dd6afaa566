"""Drops suspended orchestrators from memory on another thread, since their `finally` blocks run."""

import logging
import threading
import time
from collections import deque

from dtpg.replay.execution import Execution
from dtpg.replay.guard import WithoutAsyncio
from dtpg.worker.orchestrations.watchdog import Watchdog

logger = logging.getLogger("dtpg.orchestration")

_MOST_STUCK = 200
"""Code that never ends keeps its thread, and the process must not run out of them."""
_STOP_SECONDS = 2.0
_ADVICE = (
    "Python runs an orchestrator's `finally` blocks whenever a worker drops it from memory. "
    "Move their work into an activity."
)


class Unloader:
    """Unloads executions. Its thread starts when `supervise` finds work, and ends with it."""

    def __init__(self, warn_after: float) -> None:
        self._watchdog = Watchdog(
            f'The orchestrator "%s" of %r has been unloading for %.1f s. {_ADVICE}', warn_after
        )
        self._waiting: deque[Execution] = deque()
        self._is_working = False

    def unload(self, execution: Execution) -> None:
        if execution.is_suspended:
            self._waiting.append(execution)
        else:
            _close(execution)

    def supervise(self) -> None:
        """Called a few times a second, always by the same thread."""
        if self._watchdog.depose_if_stuck():
            self._is_working = False
        if self._waiting and not self._is_working and len(self._watchdog.overrunning) < _MOST_STUCK:
            self._is_working = True
            threading.Thread(target=self._work, name="dtpg-unloader", daemon=True).start()

    def finish(self) -> None:
        """When the worker stops, give what is left a moment."""
        ends = time.monotonic() + _STOP_SECONDS
        while self._waiting or self._is_working or self._watchdog.overrunning:
            if time.monotonic() > ends:
                logger.warning("The worker stops with orchestrators still unloading. %s", _ADVICE)
                return
            self.supervise()
            time.sleep(0.002)

    def _work(self) -> None:
        with WithoutAsyncio():
            while self._waiting:
                execution = self._waiting.popleft()
                _, is_deposed = self._watchdog.run(
                    execution.identity, time.monotonic(), _close, execution
                )
                if is_deposed:
                    return
        self._is_working = False


def _close(execution: Execution) -> None:
    if (error := execution.close()) is not None:
        logger.warning(
            'The orchestrator "%s" of %r raised an error while it was unloaded, which does not '
            "change its outcome. %s",
            *(execution.identity.name, execution.identity.instance_id, _ADVICE),
            exc_info=error,
        )
    execution.release()
