"""The loop of a worker whose code runs in its own process."""

from collections.abc import Callable, Mapping

from dtpg.model.leases import Declared
from dtpg.replay.execution import Execution
from dtpg.worker.activities.executors import EventLoop, Threads
from dtpg.worker.activities.running import LocalActivities
from dtpg.worker.activities.transactional import Transactional
from dtpg.worker.hosting.registry import Registry
from dtpg.worker.loop import Loop
from dtpg.worker.orchestrations.entities import LocalEntities
from dtpg.worker.orchestrations.instances import Instances
from dtpg.worker.orchestrations.turns import LocalTurns
from dtpg.worker.orchestrations.unloading import Unloader
from dtpg.worker.scheduler.connection import SchedulerConnection
from dtpg.worker.scheduler.planner import Capacity


class LocalLoop(Loop):
    turns: LocalTurns

    def __init__(
        self,
        connection: SchedulerConnection,
        registry: Registry,
        declared: Declared,
        capacity: Capacity,
        threads: Threads,
        event_loop: EventLoop,
        transactional: Transactional,
        resources: Mapping[int, object],
        turn_warning: float,
        is_stopping: Callable[[], bool],
    ) -> None:
        super().__init__(connection, registry, declared, capacity)
        self._unloader = Unloader(turn_warning)
        self._instances = Instances(
            self._outbox,
            self._budget,
            lambda hosted, identity, claim: Execution(hosted.orchestrate, identity, claim.payload),
            self._unloader.unload,
        )
        self._entities = entities = LocalEntities(threads, self._outbox, self._post)

        def may_hand_back() -> bool:
            if not is_stopping():
                return False
            self.stop_claiming()  # first, or this worker could claim the activity again
            return True

        self.activities = LocalActivities(
            threads, event_loop, transactional, resources, self._post, entities.stuck, may_hand_back
        )
        self.turns = LocalTurns(
            self._instances, self._planner, self._post, self._unloader, turn_warning
        )

    def close(self) -> None:
        super().close()
        self._unloader.finish()
