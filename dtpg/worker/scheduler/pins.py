"""Keeps an idle worker from leaving while work is pinned to it."""

import math
import time
from collections.abc import Callable

from dtpg.model.leases import Lease
from dtpg.store import scheduler
from dtpg.store.session import Session
from dtpg.worker.messages import LoopHandle

_FRESH_SECONDS = 1.0


class PinCheck:
    """Carries the supervisor's question to the heartbeat's thread, which has a connection."""

    def __init__(self, loop: LoopHandle, wake_heartbeat: Callable[[], object]) -> None:
        self._loop, self._wake_heartbeat = loop, wake_heartbeat
        self._is_asked = False
        self._answer = (-math.inf, -math.inf, True)
        """When the call began and ended, and whether the worker was needed."""

    def may_leave(self) -> bool:
        """Whether the scheduler has just said so. It asks if there is no such answer."""
        began, ended, is_needed = self._answer
        if began > self._loop.busy_at and time.monotonic() < ended + _FRESH_SECONDS:
            return not is_needed
        self._is_asked = True
        self._wake_heartbeat()
        return False

    def answer_if_asked(self, session: Session, lease: Lease) -> None:
        if self._is_asked:
            began = time.monotonic()
            is_needed = scheduler.is_needed(session, lease)
            self._answer, self._is_asked = (began, time.monotonic(), is_needed), False
