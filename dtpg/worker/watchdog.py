"""The one way into orchestrators' code, which may be slow and must hold up no other instance."""

import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from dtpg.replay.execution import Identity

logger = logging.getLogger("dtpg.orchestration")

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_TAKEOVER_SECONDS = 0.2
_REMINDER_SECONDS = 60.0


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
        self.overrunning: dict[tuple[Identity, float], float] = {}
        """The calls that have kept a thread, and when each is next named in the log."""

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
            self.overrunning.pop(call, None)
            return result, True

    def depose_if_stuck(self) -> bool:
        """From another thread. Returns True if the work now needs a new one."""
        now, is_stuck = time.monotonic(), False
        with self._lock:
            if (call := self._current) is not None and now > call[1] + _TAKEOVER_SECONDS:
                self.overrunning[call] = call[1] + self._warn_after
                self._current, is_stuck = None, True
            overdue = [found for found, at in self.overrunning.items() if at < now]
            self.overrunning |= dict.fromkeys(overdue, now + _REMINDER_SECONDS)
        for identity, began in overdue:
            logger.warning(self._warning, identity.name, identity.instance_id, now - began)
        return is_stuck
