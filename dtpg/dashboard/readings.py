"""The reads that all visitors and scrapers share, and the recent trend of each route."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from dtpg.client import browsing, diagnosis
from dtpg.client.admin import DashboardClient
from dtpg.model.errors import DtpgError

T = TypeVar("T")

logger = logging.getLogger("dtpg.dashboard")

SAMPLE_SECONDS = 5.0
TREND_SAMPLES = 120
_UNWATCHED_SECONDS = 900.0
_REST_FACTOR = 9
_USELESS_AFTER_SECONDS = 120.0


class Shared(Generic[T]):
    """A read that rests nine times as long as it took, so it uses a tenth of one connection."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._read = read
        self._lock = threading.Lock()
        self._refresh: threading.Thread | None = None
        self._rests_until = 0.0
        self._outcome: T | Exception | None = None

    def get(self, patience: float) -> T:
        """Wait that long for a new value, then settle for the last one, if there is one."""
        refresh = self._refreshing()
        refresh.join(patience if self._outcome is not None else None)
        if isinstance(outcome := self._outcome, Exception):
            raise outcome.with_traceback(None)
        assert outcome is not None
        return outcome

    def peek(self, patience: float) -> T | None:
        """The same for what a page can do without."""
        self._refreshing().join(patience)
        return None if isinstance(outcome := self._outcome, Exception) else outcome

    def finish(self) -> None:
        """Give a read that is under way a moment to end."""
        if self._refresh is not None:
            self._refresh.join(1)

    def _refreshing(self) -> threading.Thread:
        with self._lock:
            overdue = time.monotonic() - self._rests_until
            if self._refresh is None or (overdue >= 0 and not self._refresh.is_alive()):
                if overdue > _USELESS_AFTER_SECONDS and not isinstance(self._outcome, Exception):
                    self._outcome = None
                self._refresh = threading.Thread(target=self._take, name="dtpg read", daemon=True)
                self._refresh.start()
            return self._refresh

    def _take(self) -> None:
        began = time.monotonic()
        try:
            self._outcome = self._read()
        except Exception as error:
            if not isinstance(self._outcome, Exception):
                logger.warning("The dashboard cannot read the hub. %s", error)
            self._outcome = error
        else:
            ended = time.monotonic()
            self._rests_until = ended + min(_REST_FACTOR * (ended - began), 60)


class Readings:
    """Keeps the routing map, the findings and the trends that all visitors see."""

    def __init__(self, client: DashboardClient) -> None:
        self._client = client
        self.routing = Shared(lambda: client.run(browsing.routing_map()))
        self.findings = Shared(lambda: client.run(diagnosis.diagnose()))
        self._samples: deque[dict[tuple[str, str, str], int]] = deque(maxlen=TREND_SAMPLES)
        self._lock = threading.Lock()
        self._sampler: threading.Thread | None = None
        self._samples_until = 0.0
        self._stopping = threading.Event()

    def trends(self, routes: list[browsing.Route]) -> list[list[int]]:
        """For each route, its pending count at each sample and now."""
        samples = self._samples.copy()
        return [[*(sample.get(r.key, 0) for sample in samples), r.pending] for r in routes]

    def keep_sampling(self, seconds: float = _UNWATCHED_SECONDS) -> None:
        """A mounted app is never told to stop, so sampling ends a while after the last visit."""
        with self._lock:
            self._samples_until = max(self._samples_until, time.monotonic() + seconds)
            if self._sampler is None or not self._sampler.is_alive():
                self._samples.clear()
                self._sampler = threading.Thread(target=self._sample, name="dtpg", daemon=True)
                self._sampler.start()

    def close(self) -> None:
        self._stopping.set()
        if self._sampler is not None:
            self._sampler.join(1)
        self.routing.finish()
        self.findings.finish()
        self._client.close()

    def _sample(self) -> None:
        while time.monotonic() < self._samples_until:
            with contextlib.suppress(DtpgError):  # logged where it was read
                routes = self.routing.get(SAMPLE_SECONDS).routes
                self._samples.append({r.key: r.pending for r in routes if r.pending})
            if self._stopping.wait(SAMPLE_SECONDS):
                return
