"""Takes orchestrations' turns on the loop's own thread, which saves two hand-overs a step.

When a turn runs long, another thread takes the loop over, and this one ends with the turn.
"""

import time

from dtpg.model import history, tracing
from dtpg.model.errors import NonDeterminismError
from dtpg.model.exchange import ClaimedTurn, Message, Turn
from dtpg.replay.execution import Execution, Identity
from dtpg.replay.guard import WithoutAsyncio
from dtpg.replay.turns import take_turn
from dtpg.worker.hosting.registry import Hosted
from dtpg.worker.messages import Post, TurnEnded
from dtpg.worker.orchestrations.instances import Instance, Instances
from dtpg.worker.orchestrations.spans import TurnSpan
from dtpg.worker.orchestrations.unloading import Unloader
from dtpg.worker.orchestrations.watchdog import Watchdog


class DeposedError(Exception):
    """Ends a thread that no longer runs the loop."""


class LocalTurns:
    """Runs orchestrators in this process. Their code is entered only through a `Watchdog`."""

    def __init__(self, post: Post, warn_after: float) -> None:
        self._post, self.unloader = post, Unloader(warn_after)
        self._watchdog = Watchdog(
            'The orchestrator "%s" of %r has run for %.1f s without awaiting. '
            "Move slow work into an activity.",
            warn_after,
        )

    def load(self, hosted: Hosted, identity: Identity, claim: ClaimedTurn) -> Execution:
        return Execution(hosted.orchestrate, identity, claim.payload)

    def unload(self, execution: Execution) -> None:
        self.unloader.unload(execution)

    def run(
        self,
        instances: Instances[Execution],
        started: history.OrchestratorStartedEvent,
        until: float,
        most: int,
    ) -> None:
        """Take turns for a short while, so that the first are not kept waiting for the last."""
        runnable, tracer = instances.runnable, tracing.tracer()
        with WithoutAsyncio():
            while runnable and most > 0:
                instance, now = runnable.popleft(), time.monotonic()
                identity, mail = instance.execution.identity, instance.begin_turn(now)
                if tracer is not None:
                    instance.span = TurnSpan(tracer, identity, instance.claim)
                outcome, is_deposed = self._watchdog.run(
                    identity, now, _take_turn, instance, started, mail
                )
                if is_deposed:
                    self._post(TurnEnded(instance, outcome))
                    raise DeposedError
                instances.turned(instance, outcome)
                most -= 1
                if runnable and time.monotonic() >= until:
                    return

    def depose_if_stuck(self) -> bool:
        """From the supervisor's thread. Returns True if the loop now needs a new one."""
        self.unloader.supervise()
        return self._watchdog.depose_if_stuck()


def _take_turn(
    instance: Instance[Execution], started: history.OrchestratorStartedEvent, mail: list[Message]
) -> Turn | str:
    """Run the user's code. Returns the turn, or why the instance must stall."""
    try:
        unreplayed = history.decode_turns(instance.unreplayed) if instance.unreplayed else ()
        instance.unreplayed.clear()
        turn = take_turn(instance.execution, started, mail, instance.size, unreplayed)
    except NonDeterminismError as error:
        return str(error)
    except Exception as error:
        instance.error = error
        return f"The worker could not take a turn: {error!r}"
    if instance.span is not None:
        instance.span.end(turn)
    return turn
