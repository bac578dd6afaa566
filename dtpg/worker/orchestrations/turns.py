"""Runs orchestrators' code in this process, always under a watchdog, since it may be slow.

Turns run on the loop's own thread, which saves two hand-overs a step. When one runs long, another
thread takes the loop over, and this one ends with the turn. A suspended orchestrator is unloaded on
another thread, since its `finally` blocks run then.
"""

import logging
import threading
import time
from collections import deque

from dtpg.model import history, tracing
from dtpg.model.at_rest import AtRest
from dtpg.model.errors import NonDeterminismError
from dtpg.model.exchange import ClaimedTurn, Message, Turn
from dtpg.replay.execution import Execution, Identity
from dtpg.replay.guard import WithoutAsyncio
from dtpg.replay.turns import take_turn
from dtpg.worker.hosting.registry import Hosted
from dtpg.worker.log_limit import LogLimit
from dtpg.worker.messages import Post, TurnEnded
from dtpg.worker.orchestrations.instances import Instance, Instances
from dtpg.worker.orchestrations.spans import TurnSpan

logger = logging.getLogger("dtpg.orchestration")

_TAKEOVER_SECONDS = 0.2
_MOST_STUCK = 200
"""Code that never ends keeps its thread, and the process must not run out of them."""
_STOP_SECONDS = 2.0
_ADVICE = (
    "Python runs an orchestrator's `finally` blocks whenever a worker drops it from memory. "
    "Move their work into an activity."
)


class DeposedError(Exception):
    """Ends a thread that no longer runs the loop."""


class LocalTurns:
    """Runs orchestrators in this process. Their code is entered only under a `Watchdog`."""

    def __init__(self, post: Post, warn_after: float, at_rest: AtRest) -> None:
        self._post, self.unloader = post, Unloader(warn_after)
        self._has_store = at_rest.store is not None
        self._is_sealed = bool(at_rest.keys) or self._has_store or at_rest.codec is not None
        self._watchdog = Watchdog(
            'The orchestrator "%s" of %r has run for %.1f s without awaiting. '
            "Move slow work into an activity.",
            warn_after,
        )

    def load(self, hosted: Hosted, identity: Identity, claim: ClaimedTurn) -> Execution:
        execution = Execution(hosted.orchestrate, identity, claim.payload, self._has_store)
        if self._is_sealed:
            execution.is_sealed = True
        return execution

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
                call = self._watchdog.current = (identity, now)
                outcome = _take_turn(instance, started, mail)
                if self._watchdog.was_deposed(call):
                    self._post(TurnEnded(instance, outcome))
                    raise DeposedError
                instances.turned(instance, outcome)
                most -= 1
                if runnable and (time.monotonic() >= until or not instances.has_room_for_turns()):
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
        size = instance.size - instance.spooled_size
        turn = take_turn(instance.execution, started, mail, size, unreplayed)
    except NonDeterminismError as error:
        return str(error)
    except Exception as error:
        instance.error = error
        return f"The worker could not take a turn: {error!r}"
    if instance.span is not None:
        instance.span.end(turn)
    return turn


class Watchdog:
    """Watches a thread that runs one instance's code after another's.

    When some code runs long, the thread is deposed: it stays with that code, and a new one does
    the rest of its work.
    """

    def __init__(self, warning: str, warn_after: float) -> None:
        """`warning` is formatted with the orchestrator's name, the id, and the seconds."""
        self._warning, self._warn_after = warning, warn_after
        self._lock = threading.Lock()
        self.current: tuple[Identity, float] | None = None
        """The call that is under way, and when it began. The watched thread sets it."""
        self.overrunning: set[tuple[Identity, float]] = set()
        """The calls that have kept a thread."""
        self._log_limit = LogLimit()

    def was_deposed(self, call: tuple[Identity, float]) -> bool:
        """For the watched thread, once its call has ended."""
        with self._lock:
            if self.current is call:
                self.current = None
                return False
            self.overrunning.discard(call)
            return True

    def depose_if_stuck(self) -> bool:
        """From another thread. Returns True if the work now needs a new one."""
        now, is_stuck = time.monotonic(), False
        with self._lock:
            if (call := self.current) is not None and now > call[1] + _TAKEOVER_SECONDS:
                self.overrunning.add(call)
                self.current, is_stuck = None, True
            overdue = [
                found
                for found in self.overrunning
                if now > found[1] + self._warn_after and self._log_limit.allows(found)
            ]
        for identity, began in overdue:
            logger.warning(self._warning, identity.name, identity.instance_id, now - began)
        return is_stuck


class Unloader:
    """Unloads executions. Its thread starts when `supervise` finds work, and ends with it."""

    def __init__(self, warn_after: float) -> None:
        self._watchdog = Watchdog(
            f'The orchestrator "%s" of %r has been unloading for %.1f s. {_ADVICE}', warn_after
        )
        self._waiting: deque[Execution] = deque()
        self._is_working = False

    def unload(self, execution: Execution) -> None:
        if execution.is_suspended:
            self._waiting.append(execution)
        else:
            _close(execution)

    def supervise(self) -> None:
        """Called a few times a second, always by the same thread."""
        if self._watchdog.depose_if_stuck():
            self._is_working = False
        if self._waiting and not self._is_working and len(self._watchdog.overrunning) < _MOST_STUCK:
            self._is_working = True
            threading.Thread(target=self._work, name="dtpg-unloader", daemon=True).start()

    def finish(self) -> None:
        """When the worker stops, give what is left a moment."""
        ends = time.monotonic() + _STOP_SECONDS
        while self._waiting or self._is_working or self._watchdog.overrunning:
            if time.monotonic() > ends:
                logger.warning("The worker stops with orchestrators still unloading. %s", _ADVICE)
                return
            self.supervise()
            time.sleep(0.002)

    def _work(self) -> None:
        with WithoutAsyncio():
            while self._waiting:
                execution = self._waiting.popleft()
                call = self._watchdog.current = (execution.identity, time.monotonic())
                _close(execution)
                if self._watchdog.was_deposed(call):
                    return
        self._is_working = False


def _close(execution: Execution) -> None:
    if (error := execution.close()) is not None:
        logger.warning(
            'The orchestrator "%s" of %r raised an error while it was unloaded, which does not '
            "change its outcome. %s",
            *(execution.identity.name, execution.identity.instance_id, _ADVICE),
            exc_info=error,
        )
    execution.release()
