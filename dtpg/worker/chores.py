"""When a worker next sweeps: fires timers, readies retries, enforces deadlines, relays sends."""

import math
import time
from typing import NamedTuple, get_args

from dtpg.model.exchange import Chore, ChoreName

_USUAL_SHARE = 1000
_CALM_SECONDS = 60.0


class _Refused(NamedTuple):
    share: int
    retry_at: float


class Chores:
    """A worker whose sweeps find nothing to do backs off, which leaves them to one of a fleet.

    After a refused sweep it does each chore in a call of its own, so that the others go on, and
    takes smaller shares of the one at fault.
    """

    def __init__(self) -> None:
        self.due_at = math.inf
        self._pause = 0.0
        self.are_apart = False
        self._left: list[ChoreName] = []
        """The chores still to do in this sweep, while they are apart."""
        self._has_progressed = False
        self._refused: dict[ChoreName, _Refused] = {}

    def expect(self, due_in: float) -> None:
        """For chores that are this worker's own, or were announced."""
        self._pause = 0.0
        self.due_at = min(self.due_at, time.monotonic() + due_in)

    def notice(self, due_in: float) -> None:
        """For chores that every worker knows of."""
        self.due_at = min(self.due_at, time.monotonic() + due_in)

    def swept(self, due_in: float, progressed: bool) -> None:
        now = time.monotonic()
        if self.are_apart:
            self._has_progressed |= progressed
            if self._left:
                return
            progressed, self._has_progressed = self._has_progressed, False
            self._refused = {
                name: found
                for name, found in self._refused.items()
                if now < found.retry_at + _CALM_SECONDS
            }
            self.are_apart = bool(self._refused)
        self._pause = 0.0 if progressed else min(2 * self._pause or 0.002, 1.0)
        self.due_at = now + max(due_in, self._pause)

    def refused(self, chore: Chore | None, rest: float) -> None:
        """None stands for a whole sweep. A single chore is left alone for `rest` seconds."""
        self.are_apart = True
        if chore is None:
            self._left = list(get_args(ChoreName))
        else:
            self._refused[chore.name] = _Refused(max(chore.share // 10, 1), time.monotonic() + rest)

    def next_apart(self, now: float) -> Chore | None:
        usual = _Refused(_USUAL_SHARE, now)
        self._left = self._left or [
            name for name in get_args(ChoreName) if self._refused.get(name, usual).retry_at <= now
        ]
        if not self._left:
            self.swept(0, progressed=False)
            return None
        name = self._left.pop(0)
        return Chore(name, self._refused.get(name, usual).share)
