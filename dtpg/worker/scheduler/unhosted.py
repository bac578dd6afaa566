"""Says in a worker's log, once for each route, that work is waiting with no worker to take it."""

import logging
import time

from dtpg.model.filters import Kind

logger = logging.getLogger("dtpg.worker")

_SEARCH_SECONDS = 2.5

Route = tuple[Kind, str, str]


class UnhostedWork:
    """Logs a route that two searches in a row have found, which spares a fleet that is starting."""

    def __init__(self) -> None:
        self._due_at = 0.0
        self._last: set[Route] = set()
        self._logged: set[Route] = set()

    def is_due(self, now: float) -> bool:
        return now >= self._due_at

    def saw(self, routes: list[Route], began: float) -> None:
        for kind, name, version in sorted(self._last.intersection(routes) - self._logged):
            self._logged.add((kind, name, version))
            logger.warning(
                "No live worker hosts the %s %r%s, so its work waits. `dtpg doctor` says more.",
                *(kind, name, f" in version {version!r}" if version else ""),
            )
        # An old snapshot makes a search slow, and every worker makes its own.
        self._due_at = began + min(max(_SEARCH_SECONDS, 200 * (time.monotonic() - began)), 60)
        self._last = set(routes)
