"""One run of a worker, from connecting to signing off."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any

from dtpg.model.errors import ConfigurationError, DatabaseUnavailableError, SchemaMismatchError
from dtpg.model.labels import describe
from dtpg.model.leases import Declared
from dtpg.settings import note_hub
from dtpg.store import forks
from dtpg.store.errors import LeaseLostError
from dtpg.worker.hosting.config import Config
from dtpg.worker.local import LocalParts
from dtpg.worker.loop import Loop
from dtpg.worker.messages import Signal
from dtpg.worker.orchestrations.turns import DeposedError
from dtpg.worker.pools import EventLoop
from dtpg.worker.processes.setup import child_setup
from dtpg.worker.scheduler.connection import SchedulerConnection
from dtpg.worker.scheduler.heartbeat import Heartbeat
from dtpg.worker.scheduler.renewer import Renewer
from dtpg.worker.sealing.collector import collecting
from dtpg.worker.signals import default_signals_in_children

logger = logging.getLogger("dtpg.worker")

_TICK_SECONDS = 0.2


class Startup:
    """Gets a worker, or the gateway's stand-in for one, a lease with a heartbeat.

    Each method returns False if `is_given_up` says so first, and raises an outage that lasts.
    """

    def __init__(
        self,
        connection: SchedulerConnection,
        timeout: float,
        is_given_up: Callable[[], bool],
        sleep: Callable[[float], object] = time.sleep,
    ) -> None:
        self._connection, self._is_given_up, self._sleep = connection, is_given_up, sleep
        self._time_left = timeout
        """Counts only the time in these methods, so that a slow lifespan uses none."""

    def connect(self) -> bool:
        began = time.monotonic()
        is_connected = self._keep_trying(lambda: self._connection.session, began + self._time_left)
        self._time_left -= time.monotonic() - began
        return is_connected

    def join(self, heartbeat: Heartbeat, cleanup: ExitStack) -> bool:
        """Register, and await the first beat. `cleanup` stops the heartbeat and signs off."""
        connection, until = self._connection, time.monotonic() + self._time_left
        cleanup.callback(connection.sealer.close)
        cleanup.callback(connection.leave)
        if not self._keep_trying(connection.register, until):
            return False
        heartbeat.thread.start()
        cleanup.callback(heartbeat.stop)
        if connection.sealer.store is not None:
            cleanup.enter_context(collecting(connection.sealer.store))
        refused_lease = None
        # Work taken with no heartbeat would be taken back while it runs.
        while not heartbeat.is_beating.wait(0.05):
            if self._is_given_up():
                return False
            error, lease = heartbeat.error, connection.lease
            if isinstance(error, LeaseLostError | ConfigurationError):
                # Either may mean that the worker was frozen or cut off just after it registered.
                if not self._keep_trying(lambda: connection.reconcile([]), until):
                    return False
                # Only a lease's second refusal counts, since the first may be its predecessor's.
                if isinstance(error, ConfigurationError) and connection.lease is refused_lease:
                    raise error
                refused_lease, heartbeat.error = lease, None
            elif isinstance(error, DatabaseUnavailableError) and time.monotonic() < until:
                continue
            elif error is not None:
                raise error
        return True

    def _keep_trying(self, call: Callable[[], object], until: float) -> bool:
        while not self._is_given_up():
            try:
                call()
            except DatabaseUnavailableError as error:
                self._connection.disconnect()
                if time.monotonic() >= until:
                    raise
                self._sleep(self._connection.outage.pause_after(error))
            else:
                self._connection.outage.end()
                return True
        return False


class Supervisor:
    """Supervises a worker's threads: the loop, the heartbeat, and those of the activities."""

    def __init__(
        self,
        config: Config,
        *,
        serving: asyncio.Task[Any] | None = None,
        is_patient: bool = True,
        idle_timeout: float = math.inf,
        max_runtime: float = math.inf,
    ) -> None:
        """One that is patient waits for the database for as long as it takes."""
        self._config, self.serving = config, serving
        self._child_setup = child_setup(config)
        self._renewer = Renewer(config.settings.conninfo, config.settings.hub_schema, config.name)
        self._connection = SchedulerConnection(
            config.settings,
            config.name,
            config.filtered,
            config.declared,
            config.registry.operations(),
            self._renewer.postpone,
            config.labels,
        )
        self._connect_timeout = math.inf if is_patient else config.settings.start_timeout
        self._idle_timeout = idle_timeout
        self._claim_until = time.monotonic() + max_runtime
        self._drain_by = math.inf
        self._is_nudged = threading.Event()
        self._has_loop_ended = threading.Event()
        self.is_settled = threading.Event()
        """It is serving, or has ended without getting that far."""
        self.has_ended = False
        self.ended_on_loop = asyncio.Event()
        """For the task that is `serving`."""
        self._error: BaseException | None = None
        self.thread = threading.Thread(target=self._run, name="dtpg-worker", daemon=True)
        forks.reset_in_children(self, Supervisor._disown)

    def _disown(self) -> None:
        """A forked child has none of its threads, and may start the worker for itself."""
        self.has_ended, self._is_nudged = True, threading.Event()

    def stop(self, drain_timeout: float) -> None:
        self._drain_by = min(self._drain_by, time.monotonic() + drain_timeout)
        self._is_nudged.set()

    def raise_error(self) -> None:
        if self._error is not None:
            self.thread.join()
            raise self._error

    def is_stopping(self) -> bool:
        return self._drain_by < math.inf

    def _must_not_claim(self) -> bool:
        return self.is_stopping() or time.monotonic() > self._claim_until

    def _run(self) -> None:
        try:
            with default_signals_in_children(), ExitStack() as cleanup:
                self._serve(cleanup)
        except BaseException as error:
            self._error = self._error or error
        finally:
            if self._error is not None and self.is_settled.is_set():
                logger.error('Worker "%s" has ended: %s', self._config.name, self._error)
            self.has_ended = True
            self.is_settled.set()
            if self.serving is not None:
                with suppress(RuntimeError):  # the loop has closed
                    self.serving.get_loop().call_soon_threadsafe(self.ended_on_loop.set)

    def _serve(self, cleanup: ExitStack) -> None:
        config, connection = self._config, self._connection
        cleanup.enter_context(config.registry.running())
        cleanup.callback(note_hub(self, config.settings.hub_schema))
        cleanup.callback(connection.disconnect)
        startup = Startup(
            connection, self._connect_timeout, self._must_not_claim, self._is_nudged.wait
        )
        # Before the lifespan, so that a wrong URL is not found only after a model has loaded.
        if not startup.connect():
            return
        event_loop = cleanup.enter_context(closing(EventLoop(self.serving)))
        parts = LocalParts(
            config,
            self._child_setup,
            connection,
            event_loop,
            self.is_stopping,
            self._run_loop,
            cleanup,
        )
        if parts.processes is not None:
            parts.processes.start(self._must_not_claim)
        cleanup.callback(self._renewer.close)
        self._renewer.keep_running()
        if not startup.join(parts.heartbeat, cleanup):
            return
        labels = f" ({describe(config.labels)})" if config.labels else ""
        logger.info('Worker "%s"%s is serving: %s', config.name, labels, _summary(config.declared))
        parts.lead()
        self.is_settled.set()
        cleanup.callback(self._abandon, parts)
        self._supervise(parts)

    def _run_loop(self, loop: Loop) -> None:
        try:
            loop.run()
        except DeposedError:
            return
        except BaseException as error:
            self._error = error
        self._has_loop_ended.set()
        self._is_nudged.set()

    def _supervise(self, parts: LocalParts) -> None:
        loop, heartbeat = parts.loop, parts.heartbeat
        is_claiming, was_quiet, began = True, False, time.monotonic()
        while not self._has_loop_ended.is_set() and (now := time.monotonic()) < self._drain_by:
            is_quiet = loop.is_idle() and not heartbeat.sees_orphans
            # At two ticks in a row, since news of work that it has just made may be on its way.
            is_idle = is_quiet and was_quiet and now > max(began, loop.busy_at) + self._idle_timeout
            was_quiet = is_quiet
            if is_claiming and (self._must_not_claim() or (is_idle and heartbeat.pins.may_leave())):
                is_claiming, heartbeat.is_draining = False, True
                loop.post(Signal.STOP_CLAIMING)
                logger.info('Worker "%s" is finishing what it holds', self._config.name)
            if parts.turns.depose_if_stuck():
                parts.lead()
            parts.threads.summon()
            parts.pool.close_idle()
            if parts.processes is not None:
                parts.processes.kill_overdue()
            self._renewer.keep_running()
            if isinstance(heartbeat.error, SchemaMismatchError):
                raise heartbeat.error
            if not heartbeat.thread.is_alive():
                raise RuntimeError("The worker's heartbeat has crashed.")
            self._is_nudged.wait(min(_TICK_SECONDS, self._drain_by - now))
            self._is_nudged.clear()

    def _abandon(self, parts: LocalParts) -> None:
        """What still runs goes to another worker when this one signs off, with no attempt spent."""
        parts.loop.post(Signal.ABANDON)
        if self._has_loop_ended.wait(1):
            parts.loop.close()
            parts.turns.unloader.finish()
        else:
            self._connection.interrupt()
            self._has_loop_ended.wait(0.2)
            self._connection.disconnect()
        for attempt in (running := parts.loop.running_attempts()):
            attempt.control.cancel()
        if running:
            logger.warning("Handing back %d activities that did not finish in time", len(running))


def _summary(declared: Declared) -> str:
    parts = [
        f"{kind} {', '.join(list(names)[:10])}{', ...' if len(names) > 10 else ''}"
        for kind, names in declared.items()
        if names
    ]
    return "; ".join(parts) or "nothing"
