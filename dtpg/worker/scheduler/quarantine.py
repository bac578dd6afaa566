"""Runs suspects alone, so that the item that kills workers is told from those beside it."""

import math

_FIRST_SECONDS = 3.0
_CALM_SECONDS = 10.0


class Quarantine:
    """While it lasts, a worker claims only a suspect, and only when it holds nothing.

    Most suspects are innocent, so it is short, and after it they run like any other item. It is
    four times as long with each further death, and so comes to outlast a slow poison too.
    """

    def __init__(self) -> None:
        self._began = self.ends = self._suspected_at = -math.inf
        self._is_running_one = False

    def is_on(self, has_suspects: bool, is_empty_handed: bool, now: float) -> bool:
        self._is_running_one &= not is_empty_handed
        if has_suspects:
            if now > max(self._suspected_at, self.ends) + _CALM_SECONDS:
                self._began, self.ends = now, now + _FIRST_SECONDS
            self._suspected_at = now
        return now < self.ends and (has_suspects or self._is_running_one)

    def claimed(self, deaths: int, now: float) -> None:
        if now < self.ends:
            self._is_running_one = True
            self.ends = max(self.ends, self._began + _FIRST_SECONDS * 4 ** min(deaths - 2, 8))
