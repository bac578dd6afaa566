"""One run of a worker, from connecting to signing off."""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dtpg.model.errors import ConfigurationError, DatabaseUnavailableError, SchemaMismatchError
from dtpg.model.leases import Declared
from dtpg.store import forks
from dtpg.store.errors import LeaseLostError
from dtpg.store.transactions import Transactions
from dtpg.worker.activities.pools import EventLoop, Threads
from dtpg.worker.hosting.config import Config
from dtpg.worker.hosting.lifespans import enter_lifespan
from dtpg.worker.local import Parts, assemble
from dtpg.worker.loop import Loop
from dtpg.worker.messages import Signal
from dtpg.worker.orchestrations.turns import DeposedError
from dtpg.worker.scheduler.connection import SchedulerConnection
from dtpg.worker.scheduler.heartbeat import Heartbeat
from dtpg.worker.scheduler.renewer import Renewer
from dtpg.worker.signals import default_signals_in_children

logger = logging.getLogger("dtpg.worker")

_TICK_SECONDS = 0.2


class Supervisor:
    """Its thread supervises the others: the loop, the heartbeat, and those of the activities."""

    def __init__(
        self,
        config: Config,
        *,
        serving: asyncio.Task[Any] | None = None,
        connect_timeout: float = math.inf,
        idle_timeout: float = math.inf,
        max_runtime: float = math.inf,
        on_end: Callable[[], object] = lambda: None,
    ) -> None:
        self._config, self._on_end = config, on_end
        self.serving = serving
        self._connection = SchedulerConnection(
            config.settings,
            config.name,
            config.filtered,
            config.declared,
            config.registry.operations(),
        )
        self._idle_timeout = idle_timeout
        self._connect_by = time.monotonic() + connect_timeout
        self._claim_until = time.monotonic() + max_runtime
        self._drain_by = math.inf
        self._is_nudged = threading.Event()
        self._has_loop_ended = False
        self._leader: threading.Thread | None = None
        self.is_settled = threading.Event()
        """It is serving, or has ended without getting that far."""
        self.has_ended = False
        self.error: BaseException | None = None
        self.thread = threading.Thread(target=self._run, name="dtpg-worker", daemon=True)
        forks.reset_in_children(self, Supervisor._disown)

    def _disown(self) -> None:
        """A forked child has none of its threads, and may start the worker for itself."""
        self.has_ended, self._is_nudged = True, threading.Event()

    def stop(self, drain_timeout: float) -> None:
        self._drain_by = min(self._drain_by, time.monotonic() + drain_timeout)
        self._is_nudged.set()

    @property
    def is_stopping(self) -> bool:
        return self._drain_by < math.inf

    def _run(self) -> None:
        try:
            with default_signals_in_children(), ExitStack() as cleanup:
                self._serve(cleanup)
        except BaseException as error:
            self.error = self.error or error
        finally:
            if self.error is not None and self.is_settled.is_set():
                logger.error('Worker "%s" has ended: %s', self._config.name, self.error)
            self.has_ended = True
            self.is_settled.set()
            self._on_end()

    def _serve(self, cleanup: ExitStack) -> None:
        config, connection = self._config, self._connection
        cleanup.enter_context(config.registry.running())
        cleanup.callback(connection.disconnect)
        # Before the lifespan, so that a wrong URL is not found only after a model has loaded.
        if not self._keep_trying(lambda: connection.session):
            return
        threads, event_loop = Threads(), EventLoop(self.serving)
        cleanup.callback(event_loop.close)
        began = time.monotonic()
        resources = self._enter_lifespans(event_loop, cleanup)
        self._connect_by += time.monotonic() - began
        settings = config.settings
        transactions = Transactions(settings.conninfo, settings.hub_schema, settings.call_timeout)
        cleanup.callback(transactions.close_idle, all_of_them=True)
        cleanup.callback(event_loop.cancel_spawned)
        cleanup.callback(threads.close)
        renewer = Renewer(settings.conninfo, settings.hub_schema, config.name)
        cleanup.callback(renewer.close)
        renewer.keep_running()
        connection.on_renewal_attempt = renewer.postpone
        if not self._keep_trying(connection.register):
            return
        cleanup.callback(connection.leave)

        loop, _, heartbeat = parts = assemble(
            config,
            connection,
            threads,
            event_loop,
            transactions,
            resources,
            lambda: self.is_stopping,
        )
        heartbeat.interrupt_others = transactions.interrupt
        heartbeat.thread.start()
        cleanup.callback(heartbeat.stop)
        # Work taken with no heartbeat would be taken back while it runs.
        if not self._await_heartbeat(heartbeat):
            return
        logger.info('Worker "%s" is serving: %s', config.name, _summary(config.declared))
        self._lead(loop)
        self.is_settled.set()
        cleanup.callback(self._abandon, parts)
        self._supervise(parts, renewer, transactions)

    def _await_heartbeat(self, heartbeat: Heartbeat) -> bool:
        """Returns False if the worker was stopped first."""
        refused_lease = None
        while not heartbeat.is_beating.wait(0.05):
            if self.is_stopping or time.monotonic() > self._claim_until:
                return False
            error, lease = heartbeat.error, self._connection.lease
            if isinstance(error, LeaseLostError | ConfigurationError):
                # Either may mean that the worker was frozen or cut off just after it registered.
                if not self._keep_trying(lambda: self._connection.reconcile([])):
                    return False
                # Only a lease's second refusal counts, since the first may be its predecessor's.
                if (
                    isinstance(error, ConfigurationError)
                    and self._connection.lease is refused_lease
                ):
                    raise error
                refused_lease, heartbeat.error = lease, None
            elif error is not None and (
                time.monotonic() > self._connect_by
                or not isinstance(error, DatabaseUnavailableError)
            ):
                raise error
        return True

    def _keep_trying(self, call: Callable[[], object]) -> bool:
        """Returns False if the worker was stopped first."""
        while not self.is_stopping and time.monotonic() < self._claim_until:
            try:
                call()
            except DatabaseUnavailableError as error:
                self._connection.disconnect()
                if time.monotonic() > self._connect_by:
                    raise
                self._is_nudged.wait(self._connection.outage.pause_after(error))
            else:
                self._connection.outage.end()
                return True
        return False

    def _enter_lifespans(self, event_loop: EventLoop, cleanup: ExitStack) -> dict[int, object]:
        """An included worker's activities get its lifespan's value, or else this worker's."""
        own = self._config.lifespan
        included = [
            hosted.lifespan for hosted in self._config.registry if hosted.kind == "activity"
        ]
        resources: dict[int, object] = {}
        for lifespan in (own, *included):
            if lifespan is not None and id(lifespan) not in resources:
                resources[id(lifespan)] = enter_lifespan(lifespan, event_loop, cleanup)
        resources[id(None)] = resources.get(id(own))
        return resources

    def _lead(self, loop: Loop) -> None:
        def run() -> None:
            try:
                loop.run()
            except DeposedError:
                return
            except BaseException as error:
                self.error = error
            self._has_loop_ended = True
            self._is_nudged.set()

        self._leader = threading.Thread(target=run, name="dtpg-loop", daemon=True)
        self._leader.start()

    def _supervise(self, parts: Parts, renewer: Renewer, transactions: Transactions) -> None:
        loop, turns, heartbeat = parts
        is_claiming, was_quiet, began = True, False, time.monotonic()
        while not self._has_loop_ended and (now := time.monotonic()) < self._drain_by:
            is_quiet = loop.is_idle() and not heartbeat.sees_orphans
            # At two ticks in a row, since news of work that it has just made may be on its way.
            is_idle = is_quiet and was_quiet and now > max(began, loop.busy_at) + self._idle_timeout
            was_quiet = is_quiet
            if is_claiming and (self.is_stopping or is_idle or now > self._claim_until):
                is_claiming = False
                loop.post(Signal.STOP_CLAIMING)
                logger.info('Worker "%s" is finishing what it holds', self._config.name)
            if turns.depose_if_stuck():
                self._lead(loop)
            transactions.close_idle()
            renewer.keep_running()
            if isinstance(heartbeat.error, SchemaMismatchError):
                raise heartbeat.error
            if not heartbeat.thread.is_alive():
                raise RuntimeError("The worker's heartbeat has crashed.")
            self._is_nudged.wait(min(_TICK_SECONDS, self._drain_by - now))
            self._is_nudged.clear()

    def _abandon(self, parts: Parts) -> None:
        """What still runs goes to another worker when this one signs off, with no attempt spent."""
        parts.loop.post(Signal.ABANDON)
        if self._leader is not None:
            self._leader.join(1)
            if self._leader.is_alive():
                self._connection.interrupt()
                self._leader.join(0.2)
                self._connection.disconnect()
            else:
                parts.loop.close()
                parts.turns.unloader.finish()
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
