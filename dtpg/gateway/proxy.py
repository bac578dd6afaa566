"""The worker that the gateway runs for as long as an SDK's worker is connected."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Awaitable, Callable

from dtpg.gateway.connection import SdkConnection
from dtpg.gateway.registration import capacity_of
from dtpg.gateway.remote import remote_loop
from dtpg.gateway.stream import Stream
from dtpg.gateway.stubs import pb
from dtpg.model.errors import DatabaseUnavailableError, DtpgError
from dtpg.model.leases import Registration
from dtpg.settings import Settings
from dtpg.worker.activities.transactional import StaleTransactions
from dtpg.worker.messages import Signal
from dtpg.worker.scheduler.heartbeat import Heartbeat
from dtpg.worker.supervisor import Startup

logger = logging.getLogger("dtpg.gateway")

_GRACE_SECONDS = 3.0
"""A worker that is stopping ends its stream first, and then answers what it has begun."""
_LINGER_SECONDS = 60.0
"""How long results wait for the database, and activities for a worker that is still connected."""
_UNFILTERED_POLL_SECONDS = 0.1
"""Such a worker hears only of the names that it has already found."""


class Proxy:
    """Works for one SDK worker under a lease of its own, with the loop of any worker."""

    def __init__(
        self,
        settings: Settings,
        registration: Registration,
        request: pb.GetWorkItemsRequest,
        stream: Stream,
    ) -> None:
        if not registration.filtered:
            interval = min(settings.poll_interval, _UNFILTERED_POLL_SECONDS)
            settings = settings.model_copy(update={"poll_interval": interval})
        self.stream = stream
        self._connection = SdkConnection(settings, registration)
        streams_history = pb.WORKER_CAPABILITY_HISTORY_STREAMING in request.capabilities
        self._loop = remote_loop(
            self._connection, stream, registration.filters, capacity_of(request), streams_history
        )
        stale = StaleTransactions()
        self._heartbeat = Heartbeat(
            self._connection, self._loop, lambda session, _: stale.end_if_due(session, set())
        )
        self._has_died = self._is_leaving = False
        self._error: BaseException | None = None
        self._home = asyncio.get_running_loop()
        self.has_ended = asyncio.Event()

    async def serve(self, write: Callable[[bytes], Awaitable[object]]) -> None:
        """Until the worker hangs up, which cancels this, or the proxy ends."""
        threading.Thread(target=self._run, name="dtpg-loop", daemon=True).start()
        await self.stream.pump(write)
        raise self._error or DatabaseUnavailableError("The gateway is shutting down.")

    def stop_claiming(self) -> None:
        self._is_leaving = True
        self._loop.post(Signal.STOP_CLAIMING)

    def abandon(self) -> None:
        self._is_leaving = True
        self._loop.post(Signal.ABANDON)

    async def wind_down(self) -> None:
        """Once the stream has ended, wait for answers for as long as some keep coming."""
        logger.info('Worker "%s" has hung up', self._connection.name)
        self.stop_claiming()
        began, is_lingering = time.monotonic(), False
        while not self.has_ended.is_set():
            quiet_for = time.monotonic() - max(began, self.stream.heard_at)
            is_overdue = quiet_for > (_GRACE_SECONDS if self.stream.out else _LINGER_SECONDS)
            if (
                is_overdue
                and quiet_for < _LINGER_SECONDS
                and self.stream.may_be_running_activities()
            ):
                if not is_lingering:
                    logger.info(
                        'Worker "%s" is still connected, and may finish', self._connection.name
                    )
                is_lingering = True
            elif is_overdue:
                self._has_died = bool(self.stream.out)
                self.abandon()
                await self.has_ended.wait()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.has_ended.wait(), 0.25)
        if self._has_died:
            logger.warning(
                'Worker "%s" has gone. Work items taken back: %d.',
                *(self._connection.name, len(self.stream.out)),
            )
            self.stream.explain_loss()

    def _run(self) -> None:
        try:
            with contextlib.ExitStack() as cleanup:
                self._work(cleanup)
        except BaseException as error:
            self._error = error
            is_expected = isinstance(error, DtpgError)
            logger.error(
                'Worker "%s" cannot be served. %s',
                self._connection.name,
                error,
                exc_info=not is_expected,
            )
        finally:
            with contextlib.suppress(RuntimeError):  # the gateway has not waited for this
                self._home.call_soon_threadsafe(self._ended)

    def _work(self, cleanup: contextlib.ExitStack) -> None:
        connection = self._connection
        # No patience with an outage, since the SDK's worker connects again by itself.
        if not Startup(connection, 0, lambda: self._is_leaving).join(self._heartbeat, cleanup):
            return
        logger.info('Worker "%s" has connected from %s', connection.name, self.stream.peer)
        self._loop.run()
        self._loop.close()
        if self._has_died:
            connection.count_deaths()

    def _ended(self) -> None:
        self.stream.close()
        self.has_ended.set()
