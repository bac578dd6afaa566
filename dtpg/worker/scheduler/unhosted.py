"""Says in a worker's log, once for each route, that work is waiting with no worker to take it."""

import logging
import time

from dtpg.model.filters import Kind
from dtpg.model.leases import Unhosted

logger = logging.getLogger("dtpg.worker")

_SEARCH_SECONDS = 2.5

Route = tuple[Kind, str, str, str]
"""The last is the label that its work waits for, or empty."""


class UnhostedWork:
    """Logs a route that two searches in a row have found, which spares a fleet that is starting."""

    def __init__(self) -> None:
        self._due_at = 0.0
        self._last: set[Route] = set()
        self._logged: set[Route] = set()

    def is_due(self, now: float) -> bool:
        return now >= self._due_at

    def saw(self, unhosted: list[Unhosted], began: float) -> None:
        routes = {
            (kind, name, version, missing.wanted if missing else ""): missing
            for kind, name, version, missing in unhosted
        }
        for route in sorted(self._last.intersection(routes) - self._logged):
            self._logged.add(route)
            (kind, name, version, _), missing = route, routes[route]
            logger.warning(
                "No live worker%s hosts the %s %r%s, so its work waits. `dtpg doctor` says more.",
                f" with the label {missing}" if missing else "",
                *(kind, name, f" in version {version!r}" if version else ""),
            )
        # An old snapshot makes a search slow, and every worker makes its own.
        self._due_at = began + min(max(_SEARCH_SECONDS, 200 * (time.monotonic() - began)), 60)
        self._last = set(routes)
