"""Keeps a lasting trouble from filling the log."""

import time
from collections import OrderedDict
from collections.abc import Hashable

_REPEAT_SECONDS = 60.0


class LogLimit:
    """Lets each subject into the log at most once a minute. It is for one thread at a time."""

    def __init__(self) -> None:
        self._logged_at: OrderedDict[Hashable, float] = OrderedDict()

    def allows(self, subject: Hashable = None) -> bool:
        """If so, the subject counts as logged now."""
        now, logged_at = time.monotonic(), self._logged_at
        while logged_at and now >= next(iter(logged_at.values())) + _REPEAT_SECONDS:
            logged_at.popitem(last=False)
        if subject in logged_at:
            return False
        logged_at[subject] = now
        return True
