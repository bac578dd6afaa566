"""When a worker next sweeps: fires timers, readies retries, enforces deadlines, relays sends."""

import math
import time


class Maintenance:
    """A worker whose sweeps find nothing to do backs off, which leaves them to one of a fleet."""

    def __init__(self) -> None:
        self.due_at = math.inf
        self._pause = 0.0

    def expect(self, due_in: float) -> None:
        """For maintenance that are this worker's own, or were announced."""
        self._pause = 0.0
        self.due_at = min(self.due_at, time.monotonic() + due_in)

    def notice(self, due_in: float) -> None:
        """For maintenance that every worker knows of."""
        self.due_at = min(self.due_at, time.monotonic() + due_in)

    def swept(self, due_in: float, progressed: bool) -> None:
        self._pause = 0.0 if progressed else min(2 * self._pause or 0.002, 1.0)
        self.due_at = time.monotonic() + max(due_in, self._pause)
