"""The one way into orchestrators' code, which may be slow and must hold up no other instance."""

import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from dtpg.replay.execution import Identity
from dtpg.worker.log_limit import LogLimit

logger = logging.getLogger("dtpg.orchestration")

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_TAKEOVER_SECONDS = 0.2


class Watchdog:
    """Watches a thread that runs one instance's code after another's.

    When some code runs long, the thread is deposed: it stays with that code, and a new one does
    the rest of its work.
    """

    def __init__(self, warning: str, warn_after: float) -> None:
        """`warning` is formatted with the orchestrator's name, the id, and the seconds."""
        self._warning, self._warn_after = warning, warn_after
        self._lock = threading.Lock()
        self._current: tuple[Identity, float] | None = None
        self.overrunning: set[tuple[Identity, float]] = set()
        """The calls that have kept a thread."""
        self._log_limit = LogLimit()

    def run(
        self, identity: Identity, now: float, code: Callable[[*Arguments], T], *given: *Arguments
    ) -> tuple[T, bool]:
        """Return the result of code that never raises, and whether this thread was deposed."""
        self._current = call = (identity, now)
        result = code(*given)
        with self._lock:
            if self._current is call:
                self._current = None
                return result, False
            self.overrunning.discard(call)
            return result, True

    def depose_if_stuck(self) -> bool:
        """From another thread. Returns True if the work now needs a new one."""
        now, is_stuck = time.monotonic(), False
        with self._lock:
            if (call := self._current) is not None and now > call[1] + _TAKEOVER_SECONDS:
                self.overrunning.add(call)
                self._current, is_stuck = None, True
            overdue = [
                found
                for found in self.overrunning
                if now > found[1] + self._warn_after and self._log_limit.allows(found)
            ]
        for identity, began in overdue:
            logger.warning(self._warning, identity.name, identity.instance_id, now - began)
        return is_stuck
