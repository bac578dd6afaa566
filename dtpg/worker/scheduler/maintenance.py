"""When a worker next runs maintenance: timers, retries, deadlines, sends, schedules, retention."""

import math
import time


class Maintenance:
    """Keeps the next due time. A worker that finds nothing to do backs off for the others."""

    def __init__(self) -> None:
        self.due_at = math.inf
        self._pause = 0.0

    def expect(self, due_in: float) -> None:
        """For maintenance that this worker has caused, or that was announced."""
        self._pause = 0.0
        self.notice(due_in)

    def notice(self, due_in: float) -> None:
        """For maintenance that every worker knows of."""
        self.due_at = min(self.due_at, time.monotonic() + due_in)

    def maintained(self, due_in: float, progressed: bool) -> None:
        self._pause = 0.0 if progressed else min(2 * self._pause or 0.002, 1.0)
        self.due_at = time.monotonic() + max(due_in, self._pause)
