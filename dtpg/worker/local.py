"""Puts together the loop of a worker whose code runs in its own process."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from dtpg.model.leases import Lease
from dtpg.store.session import Session
from dtpg.store.transactions import Transactions
from dtpg.worker.activities.executors import (
    Activities,
    Caller,
    EventLoopExecutor,
    Executor,
    ThreadExecutor,
)
from dtpg.worker.activities.pools import EventLoop, Threads
from dtpg.worker.activities.stuck import StuckReporter, stuck_activities
from dtpg.worker.activities.transactional import Transactional
from dtpg.worker.hosting.config import Config
from dtpg.worker.hosting.registry import Hosted
from dtpg.worker.loop import Loop
from dtpg.worker.messages import InboundQueue, Signal
from dtpg.worker.orchestrations.entities import LocalEntities
from dtpg.worker.orchestrations.turns import LocalTurns
from dtpg.worker.scheduler.connection import SchedulerConnection
from dtpg.worker.scheduler.heartbeat import Heartbeat


class Parts(NamedTuple):
    """What a supervisor runs and watches."""

    loop: Loop
    turns: LocalTurns
    heartbeat: Heartbeat


def assemble(
    config: Config,
    connection: SchedulerConnection,
    threads: Threads,
    event_loop: EventLoop,
    transactions: Transactions,
    resources: Mapping[int, object],
    is_stopping: Callable[[], bool],
) -> Parts:
    inbound = InboundQueue()

    def may_hand_back() -> bool:
        if stopping := is_stopping():
            inbound.put(Signal.STOP_CLAIMING)  # first, or this worker could claim the item again
        return stopping

    caller = Caller(event_loop, resources, may_hand_back)
    transactional = Transactional(
        caller, transactions, lambda: connection.lease.worker_id, inbound.put
    )

    @cache
    def executor_for(hosted: Hosted) -> Executor:
        """The one place that decides where an activity runs."""
        calls = transactional if hosted.is_transactional else caller
        if hosted.is_async:
            return EventLoopExecutor(event_loop, calls.call_async)
        return ThreadExecutor(threads, calls.call)

    turns = LocalTurns(inbound.put, config.settings.turn_warning)
    activities = Activities(executor_for, inbound.put)
    entities, stuck_reporter = LocalEntities(threads, inbound.put), StuckReporter()

    def after_beat(session: Session, lease: Lease) -> None:
        transactional.end_stale(session, lease)
        stuck = stuck_activities(activities.running(), event_loop) + entities.stuck()
        stuck_reporter.report(session, lease, stuck)

    capacity = replace(config.capacity, transactions=config.settings.transaction_pool_size)
    loop = Loop(
        connection, config.registry, config.declared, capacity, inbound, turns, activities, entities
    )
    return Parts(loop, turns, Heartbeat(connection, loop, after_beat))
