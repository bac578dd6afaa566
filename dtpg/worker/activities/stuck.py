"""Finds and reports code that holds a slot and cannot be stopped.

Such code keeps its slot, since it also keeps its memory: `max_activities` is a real bound.
"""

import logging
import time

from dtpg.model.leases import Lease
from dtpg.model.stuck import FIXES, PROBLEMS, StuckReason
from dtpg.store.attempts import Stuck, report_stuck
from dtpg.store.session import Session
from dtpg.worker.activities.attempts import Attempt
from dtpg.worker.pools import EventLoop

logger = logging.getLogger("dtpg.worker")

_GRACE_SECONDS = 3.0


def stuck_activities(running: list[Attempt], event_loop: EventLoop) -> list[Stuck]:
    overdue = time.monotonic() - _GRACE_SECONDS
    stuck: list[Stuck] = []
    local = [found for found in running if not found.hosted.is_process]
    on_loop = [found for found in local if found.hosted.is_async or found.control.task]
    if on_loop and (since := event_loop.probe()) is not None and since < overdue:
        # The task that blocks may be one that an activity made, and then it could be any one's.
        task = event_loop.running_task()
        blocking = [found for found in on_loop if task is not None and found.control.task is task]
        stuck += [_stuck(found, "blocking_loop", since) for found in blocking or on_loop]
        running = list(set(running) - set(on_loop))
    return stuck + [
        _stuck(found, "not_stopping", since)
        for found in running
        if (since := found.control.cancelled_at) is not None and since < overdue
    ]


def _stuck(attempt: Attempt, reason: StuckReason, since: float) -> Stuck:
    hosted, instance_id = attempt.hosted, attempt.invocation.instance_id
    return Stuck("activity", hosted.name, hosted.version or "", instance_id, reason, since)


class StuckReporter:
    """Tells the scheduler and the log, whenever the list changes."""

    def __init__(self) -> None:
        self._logged: set[Stuck] = set()
        self._stored: list[tuple[int, Stuck]] | None = []
        """What the scheduler has, with the lease's id. None after a call that got no reply."""

    def report(self, session: Session, lease: Lease, stuck: list[Stuck]) -> None:
        for found in set(stuck) - self._logged:
            logger.warning(
                'The %s "%s" of %r %s. %s',
                *(found.kind, found.name, found.instance_id),
                *(PROBLEMS[found.reason], FIXES[found.reason]),
            )
        self._logged = set(stuck)
        if (rows := [(lease.worker_id, found) for found in sorted(stuck)]) != self._stored:
            self._stored = None
            report_stuck(session, lease, stuck)
            self._stored = rows
