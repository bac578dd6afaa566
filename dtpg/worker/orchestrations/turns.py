"""Takes orchestrations' turns on the loop's own thread, which saves two hand-overs a step.

When a turn runs long, another thread takes the loop over, and this one ends with the turn.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Generic

from dtpg.model import tracing
from dtpg.model.exchange import Turn
from dtpg.model.history import OrchestratorStartedEvent
from dtpg.replay.execution import Execution
from dtpg.replay.guard import WithoutAsyncio
from dtpg.worker.activities.attempts import Attempt
from dtpg.worker.orchestrations.instances import Instance, Instances, P
from dtpg.worker.orchestrations.unloading import Unloader
from dtpg.worker.orchestrations.watchdog import Watchdog
from dtpg.worker.scheduler.planner import SlotPlanner

_LOADED = 50


class DeposedError(Exception):
    """Ends a thread that no longer runs the loop."""


class Turns(ABC, Generic[P]):
    def __init__(self, instances: Instances[P], planner: SlotPlanner) -> None:
        self._instances, self._planner = instances, planner
        self.hears_of_mail = False
        self._began = 0.0

    @abstractmethod
    def run_slice(self, started: OrchestratorStartedEvent, seconds: float, most: int) -> None:
        """Set going the turns of some runnable instances. Each ends in `_turned`."""

    def _turned(self, instance: Instance[P], outcome: Turn | str, folded: list[Attempt]) -> None:
        self._instances.turned(instance, outcome, folded, self._keeps, self._began)
        if instance.turns == 0 and isinstance(outcome, Turn):
            self._planner.began(outcome)

    def _keeps(self, awaited: str) -> bool:
        is_own = self._planner.hosts_name(awaited)
        if not self._planner.is_open or not (is_own or self.hears_of_mail):
            return False
        is_loaded = len(self._instances.held) >= _LOADED
        # Under load the holds themselves keep the queues short, and so the answers quick.
        return self._instances.holds.is_worthwhile(awaited, if_unknown=is_own or is_loaded)


class LocalTurns(Turns[Execution]):
    def __init__(
        self,
        instances: Instances[Execution],
        planner: SlotPlanner,
        post: Callable[[Callable[[], object]], object],
        unloader: Unloader,
        warn_after: float,
    ) -> None:
        super().__init__(instances, planner)
        self._post, self._unloader = post, unloader
        self._watchdog = Watchdog(
            'The orchestrator "%s" of %r has run for %.1f s without awaiting. '
            "Move slow work into an activity.",
            warn_after,
        )

    def run_slice(self, started: OrchestratorStartedEvent, seconds: float, most: int) -> None:
        """Take turns for a short while, so that the first are not kept waiting for the last."""
        runnable = self._instances.runnable
        ends, left = time.monotonic() + seconds, len(runnable) - most
        tracer = tracing.tracer()
        with WithoutAsyncio():
            while len(runnable) > max(left, 0) and (now := time.monotonic()) < ends:
                instance = runnable.popleft()
                if instance.is_dropped:
                    self._instances.unload(instance)
                    continue
                mail, folded = instance.mail, instance.folded
                instance.mail, instance.folded = [], []
                self._began = now
                began = time.time_ns() if tracer else 0
                outcome, is_deposed = self._watchdog.run(
                    instance.execution.identity, now, instance.take_turn, started, mail
                )
                if tracer:
                    instance.traced(tracer, began, time.time_ns(), outcome)
                if is_deposed:
                    self._post(partial(self._turned, instance, outcome, folded))
                    raise DeposedError
                self._turned(instance, outcome, folded)

    def depose_if_stuck(self) -> bool:
        """From another thread. Returns True if the loop now needs a new one."""
        self._unloader.supervise()
        return self._watchdog.depose_if_stuck()
