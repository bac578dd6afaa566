"""The connection that the gateway keeps for one SDK worker."""

import logging
import time
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from dtpg.gateway.events import Origin
from dtpg.model.errors import DatabaseError, DatabaseUnavailableError
from dtpg.model.exchange import Batch, Reply, decode_claimed_turns
from dtpg.model.filters import Kind
from dtpg.model.leases import Registration
from dtpg.settings import Settings
from dtpg.store import sdk_workers
from dtpg.worker.scheduler.connection import SchedulerConnection

logger = logging.getLogger("dtpg.gateway")

_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 10.0

_decode_origins = msgspec.json.Decoder(dict[int, Origin]).decode


class Route(NamedTuple):
    """The kind, name and version of a work item."""

    kind: Kind
    name: str
    version: str


class SdkConnection(SchedulerConnection):
    """A scheduler connection that learns which routes its worker refuses or abandons."""

    runs_own_code = False

    def __init__(self, settings: Settings, registration: Registration) -> None:
        super().__init__(settings, registration.name, registration.filtered, registration.filters)
        self._registration = registration
        self.is_filtered = registration.filtered
        self.origins: dict[int, Origin] = {}
        """Of the last reply's new instances, and of the callers of its entities."""
        self._refused: set[Route] = set()
        self._unsaved: set[Route] = set()
        self._paused: dict[Route, tuple[float, float]] = {}
        """Until when, and for how long."""
        self._routes: dict[int, Route] = {}
        """Of the queues that it has claimed from."""

    def refuse(self, route: Route) -> None:
        """The worker has no code for this, and is not offered it again."""
        if route not in self._refused:
            logger.info('Worker "%s" does not host %s "%s"', self.name, route.kind, route.name)
            self._refused.add(route)
            self._unsaved.add(route)

    def pause(self, route: Route) -> None:
        """The worker has abandoned an item. Others get a go before it is asked again."""
        now = time.monotonic()
        until, seconds = self._paused.get(route, (0.0, _FIRST_PAUSE / 2))
        if now >= until:
            seconds = min(2 * seconds, _LONGEST_PAUSE)
            self._paused[route] = (now + seconds, seconds)

    def unpause(self, route: Route) -> None:
        self._paused.pop(route, None)

    def register(self) -> None:
        super().register()
        self._unsaved = set(self._refused)

    def send(self, batch: Batch) -> None:
        for route in list(self._unsaved):
            sdk_workers.refuse_route(self.session, self.lease, route)
            self._unsaved.remove(route)
        if self._paused:
            if batch.releases and batch.slots is not None:  # one call would claim them again
                super().send(Batch(releases=batch.releases))
                super().receive()
                batch = replace(batch, releases=[])
            now = time.monotonic()
            paused = {route for route, (until, _) in self._paused.items() if until > now}
            wanted = [c for c in batch.wanted if self._routes.get(c.queue) not in paused]
            batch = replace(batch, wanted=wanted)
        super().send(batch)

    def receive(self) -> Reply:
        reply = super().receive()
        keys = {
            message.sender_key
            for message in reply.mail or ()
            if message.type == "operation" and message.task is not None
        }
        for claims in reply.claims or ():
            cursor = claims.cursor
            self._routes[cursor.queue] = Route(cursor.kind, cursor.name, claims.version)
            if cursor.kind == "orchestration":
                # One turn may be only the events that the previous execution passed on.
                keys.update(c.key for c in decode_claimed_turns(claims.items) if c.turns <= 1)
        try:
            self.origins = (
                _decode_origins(sdk_workers.read_origins(self.session, keys)) if keys else {}
            )
        except DatabaseError as error:  # the batch has committed, and must not look refused
            raise DatabaseUnavailableError(str(error)) from None
        return reply

    def count_deaths(self) -> None:
        sdk_workers.count_deaths(self.session, self.lease)
