"""Puts together the loop of a worker whose code runs in its own process."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial

from dtpg.model.leases import Lease
from dtpg.store.session import Session
from dtpg.store.transactions import Transactions
from dtpg.worker.activities import executors
from dtpg.worker.activities.batch_calls import BatchCaller, with_batch_tracing
from dtpg.worker.activities.batcher import Batcher
from dtpg.worker.activities.stuck import StuckReporter, stuck_activities
from dtpg.worker.activities.transactional import Transactional
from dtpg.worker.hosting.config import Config
from dtpg.worker.hosting.lifespans import enter_lifespans
from dtpg.worker.hosting.registry import Hosted
from dtpg.worker.hosting.slot_groups import PROCESSES, slot_groups
from dtpg.worker.ledger import Capacity
from dtpg.worker.loop import Loop
from dtpg.worker.messages import GroupResized, InboundQueue, Signal, TransactionEnded
from dtpg.worker.orchestrations.entities import LocalEntities
from dtpg.worker.orchestrations.turns import LocalTurns
from dtpg.worker.pools import EventLoop, Threads
from dtpg.worker.processes.pool import ProcessPool
from dtpg.worker.processes.protocol import Setup
from dtpg.worker.scheduler.connection import SchedulerConnection
from dtpg.worker.scheduler.heartbeat import Heartbeat
from dtpg.worker.standby import Standby


class LocalParts:
    """Makes the executors, the loop and the heartbeat. `cleanup` takes them down."""

    def __init__(
        self,
        config: Config,
        child_setup: Setup | None,
        connection: SchedulerConnection,
        event_loop: EventLoop,
        is_stopping: Callable[[], bool],
        run_loop: Callable[[Loop], object],
        cleanup: ExitStack,
    ) -> None:
        self._run_loop = run_loop
        settings, inbound = config.settings, InboundQueue()
        self._event_loop, self.threads, self._is_stopping = event_loop, Threads(), is_stopping
        resources = enter_lifespans(config, event_loop, cleanup)
        self.pool = Transactions(settings.conninfo, settings.hub_schema, settings.call_timeout)
        cleanup.callback(self.pool.close_idle, all_of_them=True)
        cleanup.callback(event_loop.cancel_spawned)
        cleanup.callback(self.threads.close)
        self._standby = Standby(self.threads, inbound, self.lead)
        cleanup.callback(self._standby.close)

        caller = executors.Caller(
            event_loop, resources, self._may_hand_back, settings.hub_schema, settings.at_rest
        )
        self._call = caller.call
        self._transactional = Transactional(
            self._call,
            self.pool,
            lambda: connection.lease.worker_id,
            lambda attempt: inbound.put(TransactionEnded(attempt)),
            connection.sealer,
        )
        on_change = partial(inbound.put, Signal.BATCH_MOVED)
        self._batchers = {
            hosted.name: Batcher(hosted.batching, self.threads, self._batch_executor, on_change)
            for hosted in config.registry
            if hosted.batching is not None
        }
        self.turns = LocalTurns(inbound.put, settings.turn_warning, settings.at_rest)
        self._entities = LocalEntities(
            self.threads, inbound.put, settings.hub_schema, settings.at_rest
        )
        self._stuck_reporter = StuckReporter()
        slots, groups = config.slots, slot_groups(config)
        self.processes = None
        if child_setup is not None:
            self.processes = ProcessPool(
                config.process_activities(),
                child_setup,
                groups[PROCESSES].slots,
                self._may_hand_back,
                lambda ready: inbound.put(GroupResized(PROCESSES, ready)),
            )
            cleanup.callback(self.processes.close)
        self.loop = Loop(
            connection,
            config.registry,
            config.declared,
            Capacity(slots["orchestration"], slots["activity"], slots["entity"], groups),
            inbound,
            self.turns,
            executors.Activities(cache(self._executor_for), inbound.put),
            self._entities,
            self._standby,
            self._batchers,
        )
        self.heartbeat = Heartbeat(connection, self.loop, self._after_beat, self.pool.interrupt)

    def lead(self) -> None:
        """Have a thread run the loop. It is one of the activities', since it may run one."""
        self.threads.submit([lambda: self._run_loop(self.loop)])

    def _executor_for(self, hosted: Hosted) -> executors.Executor:
        """The one place that decides where an activity runs. It is asked once for each."""
        if hosted.batching is not None:
            return self._batchers[hosted.name]
        if hosted.is_process and self.processes is not None:
            return executors.ThreadExecutor(self._standby.jobs.extend, self.processes.call)
        call = self._transactional.call if hosted.is_transactional else self._call
        if hosted.is_async:
            return executors.EventLoopExecutor(self._event_loop, call)
        return executors.ThreadExecutor(self._standby.jobs.extend, call)

    def _batch_executor(self, hosted: Hosted) -> executors.Executor:
        """Where a batch runs once it is gathered. A `def` stays on the thread that gathered it."""
        if hosted.is_process and self.processes is not None:
            return executors.ThreadExecutor(
                _run_here, self.processes.call_batch, with_batch_tracing
            )
        call = BatchCaller(self._call, self._may_hand_back).call
        if hosted.is_async:
            return executors.EventLoopExecutor(self._event_loop, call, with_batch_tracing)
        return executors.ThreadExecutor(_run_here, call, with_batch_tracing)

    def _may_hand_back(self) -> bool:
        if is_stopping := self._is_stopping():
            self.loop.post(Signal.STOP_CLAIMING)  # first, or it could claim the activity again
        return is_stopping

    def _after_beat(self, session: Session, lease: Lease) -> None:
        self._transactional.end_stale(session, lease)
        # An item cannot leave its batch, so only a batch as a whole can be stuck.
        running = [one for one in self.loop.running_attempts() if one.hosted.batching is None]
        for batcher in self._batchers.values():
            batcher.heed_cancellations()
            running += batcher.running()
        stuck = stuck_activities(running, self._event_loop)
        self._stuck_reporter.report(session, lease, stuck + self._entities.stuck())


def _run_here(jobs: list[Callable[[], object]]) -> None:
    for job in jobs:
        job()
