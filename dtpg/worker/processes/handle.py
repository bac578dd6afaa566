"""The worker's side of one child process."""

import logging
import math
import signal
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue

from dtpg.model.errors import ConfigurationError, ProcessDiedError
from dtpg.worker.activities.attempts import HANDED_BACK, Attempt, Outcome
from dtpg.worker.activities.batch_calls import BatchAttempt
from dtpg.worker.ledger import SMALL_BYTES
from dtpg.worker.processes import logs, protocol, spans
from dtpg.worker.processes.spawning import Process, describe_exit

logger = logging.getLogger("dtpg.worker")

_GLANCE_SECONDS = 0.05
_STOP_SECONDS = 1.0
"""How long cancelled code has to stop by itself, which saves starting another process."""
_LEAVE_SECONDS = 20.0
"""How long an idle child has to leave its lifespans."""
_EXIT_SECONDS = 3.0
"""How long it then has to exit, which a thread that its code has left would keep it from."""


class ChildHandle:
    """One thread listens to the child for all of its life. Each attempt's thread calls `run`."""

    def __init__(self, setup: protocol.Setup, may_hand_back: Callable[[], bool]) -> None:
        self._may_hand_back, self._levels = may_hand_back, setup.levels
        self._setup, self._process = setup, Process()
        self._channel = self._process.channel
        self._outcomes: SimpleQueue[Outcome | None] = SimpleQueue()
        """None says that the child has died."""
        self._attempt: Attempt | None = None
        self._failure: protocol.CannotStart | None = None
        self._kill_at = math.inf
        self._left_unread = self._is_leaving = False
        self._status = 0
        self.is_ready = self.was_killed = False

    # The listening thread

    def listen(self, on_ready: Callable[[], object]) -> None:
        """Returns when the child has gone. Call `close` then."""
        self._channel.send(self._setup)
        while True:
            try:
                message = self._channel.receive()
            except Exception as error:
                self._left_unread = isinstance(error, ConnectionResetError)
                return
            try:
                self._handle(message, on_ready)
            except Exception:  # from the application's log handler or span processor
                logger.exception("A message of process %d was dropped", self._process.pid)

    def _handle(self, message: protocol.ToWorker, on_ready: Callable[[], object]) -> None:
        match message:
            case Outcome():
                self._outcomes.put(message)
            case protocol.Progress() if (attempt := self._attempt) is not None:
                noted = attempt if message.item is None else _items_of(attempt)[message.item]
                noted.control.note_progress(message.details)
            case protocol.ItemEnded() if isinstance(batch := self._attempt, BatchAttempt):
                batch.finish(batch.items[message.item], message.outcome)
            case protocol.MayHandBack():
                self._channel.send(protocol.HandBackAnswer(self._may_hand_back()))
            case protocol.Logged():
                logs.handle(message.record)
            case protocol.SpanEnded():
                spans.export(message.span)
            case protocol.Ready():
                self.is_ready = True
                on_ready()
            case protocol.Left():
                self._kill_at = time.monotonic() + _EXIT_SECONDS
            case protocol.CannotStart():
                self._failure = message

    def close(self) -> None:
        # It gets time to exit, since its socket closes before it has a status.
        self._status = self._process.close(_EXIT_SECONDS)
        self._outcomes.put(None)

    def start_error(self) -> ConfigurationError | None:
        """Why a closed child never got ready, unless a signal to the whole service came first."""
        if self.is_ready or self._status in (-signal.SIGINT, -signal.SIGTERM):
            return None
        subject = "A child process for the activities with process=True"
        if self._failure is None:
            return ConfigurationError(
                f"{subject} {describe_exit(self._status)}, while it imported their code or entered "
                "the lifespan. If memory is short, lower max_processes."
            )
        error = ConfigurationError(f"{subject} could not start. {self._failure.summary}")
        error.add_note(f"In the child:\n{self._failure.traceback}")
        return error

    def describe_exit(self) -> str:
        return f"{self._process.pid} {describe_exit(self._status)}"

    # An attempt's thread

    def run(self, attempt: Attempt, activity: int) -> Outcome:
        """`activity` is the place of its code in the setup."""
        self._attempt, knows_of_cancellation = attempt, attempt.is_cancelled
        levels, known_levels = logs.levels(), self._levels
        self._levels = levels
        items = _items_of(attempt)
        run = protocol.Run(
            activity,
            attempt.version,
            attempt.invocation,
            knows_of_cancellation,
            spans.current_traceparent(),
            None if levels == known_levels else levels,
            [(item.invocation, item.is_cancelled) for item in items],
        )
        wanted = dict(enumerate(items))
        try:
            is_sent = self._channel.send(run)
            while True:
                try:
                    outcome = self._outcomes.get(timeout=_GLANCE_SECONDS)
                except Empty:
                    for place in [place for place, item in wanted.items() if item.is_cancelled]:
                        self._channel.send(protocol.Cancel(place))
                        del wanted[place]
                    if attempt.is_cancelled and not knows_of_cancellation:
                        knows_of_cancellation = self._channel.send(protocol.Cancel())
                else:
                    return outcome or self._outcome_of_death(attempt, is_sent)
        finally:
            self._attempt = None

    def _outcome_of_death(self, attempt: Attempt, is_sent: bool) -> Outcome:
        if attempt.is_cancelled:
            return attempt.cancellation()
        # A large input that the child did not read to its end may be what killed it.
        inputs = (one.invocation.input or "" for one in _items_of(attempt) or [attempt])
        is_small = sum(map(len, inputs)) <= SMALL_BYTES
        never_began = is_small and (self._left_unread or not is_sent)
        if never_began or self.was_killed or self._may_hand_back():
            return HANDED_BACK
        subject = f'The process that ran activity "{attempt.hosted.name}"'
        return attempt.failure(ProcessDiedError(f"{subject} {describe_exit(self._status)}."))

    # The supervisor's thread

    def leave(self) -> None:
        """Have the child exit once it runs nothing. Call this until it has gone."""
        if self._is_leaving or self._attempt is not None:
            return
        if self.is_ready:
            self._is_leaving, self._kill_at = True, time.monotonic() + _LEAVE_SECONDS
            self._channel.send(protocol.Leave())
        else:
            self._kill_at = min(self._kill_at, time.monotonic() + _STOP_SECONDS)

    def kill_if_overdue(self) -> None:
        """Both other threads may be blocked on the socket of a child that is frozen."""
        attempt, kill_at = self._attempt, self._kill_at
        if isinstance(attempt, BatchAttempt):
            attempt.cancel_if_unwanted()
        if attempt is not None and attempt.control.cancelled_at is not None:
            kill_at = attempt.control.cancelled_at + _STOP_SECONDS
        if time.monotonic() >= kill_at:
            if self._is_leaving and not self.was_killed:
                logger.warning(
                    "Killing process %d, which did not exit when its worker stopped",
                    self._process.pid,
                )
            self.was_killed = True
            self._process.kill()
        elif self._process.has_exited():  # a descendant may be keeping its socket open
            self._process.kill()


def _items_of(attempt: Attempt) -> list[Attempt]:
    return attempt.items if isinstance(attempt, BatchAttempt) else []
