"""The orchestrations that a worker keeps in memory, so that a step costs the same at any length."""

import logging
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sized
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from dtpg.model import history, limits, tracing
from dtpg.model.errors import NonDeterminismError
from dtpg.model.exchange import (
    ClaimedTurn,
    Message,
    Report,
    Turn,
    execution_id,
    is_suspect,
    rank_of,
)
from dtpg.model.failures import decode_failure
from dtpg.replay.execution import Execution, Identity
from dtpg.replay.turns import take_turn
from dtpg.worker.activities.attempts import Attempt
from dtpg.worker.hosting.registry import Hosted
from dtpg.worker.ledger import SMALL_BYTES, Budget
from dtpg.worker.orchestrations.cache import Cache
from dtpg.worker.orchestrations.failure_log import StallLog, log_failure
from dtpg.worker.orchestrations.sticky import STICKY_SECONDS, Stickiness, awaited_name
from dtpg.worker.scheduler.outbox import Notice, Outbox, Outcome, TurnEntry

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer

logger = logging.getLogger("dtpg.orchestration")

_MOST_FOLDED_BYTES = limits.PAYLOAD_BYTES
"""A turn takes in all the results that were folded into it, and must fit one call."""


class Progress(Protocol):
    """How far an execution has got: its running code, or the history for an SDK's worker."""

    identity: Identity
    input: str | None
    length: int

    @property
    def ending(self) -> object: ...
    @property
    def open_tasks(self) -> Sized: ...


P = TypeVar("P", bound=Progress)
Begin = Callable[[Hosted, Identity, ClaimedTurn], P]


class Instance(Generic[P]):
    """An execution that has got exactly as far as `turns` turns of its stored history."""

    __slots__ = (
        "_was_warned",
        "awaits",
        "awaits_since",
        "claim",
        "error",
        "execution",
        "folded",
        "is_busy",
        "is_dropped",
        "is_known_small",
        "is_unloaded",
        "mail",
        "mail_size",
        "read_to",
        "size",
        "span",
        "token",
        "turns",
        "unreplayed",
    )

    def __init__(self, hosted: Hosted, version: str, claim: ClaimedTurn, begin: Begin[P]) -> None:
        identity = Identity(
            claim.instance_id,
            execution_id(claim.request_id, claim.key, claim.execution),
            hosted.name,
            version,
            claim.parent_id,
        )
        self.execution = begin(hosted, identity, claim)
        self.claim = claim
        self.turns = 0 if claim.turns == 0 else -1  # -1: its input has yet to be read
        self.size = len(claim.payload or "")
        self.token = self.read_to = self.mail_size = 0
        self.awaits: str | None = None
        self.awaits_since: float | None = None
        self.span: tuple[Tracer, int, int] | None = None
        """With tracing on, when the uncommitted turn began and ended."""
        self.mail: list[Message] = []
        self.folded: list[Attempt] = []
        self.unreplayed: list[str] = []
        self.is_busy = False
        """A turn of it is queued, running or uncommitted."""
        self.is_dropped = self.is_unloaded = self._was_warned = False
        self.is_known_small = False
        """It was claimed when only small items were."""
        self.error: Exception | None = None
        """What kept the worker itself from taking the turn."""

    def take_turn(
        self: "Instance[Execution]", started: history.OrchestratorStartedEvent, mail: list[Message]
    ) -> Turn | str:
        """Run the user's code. Returns the turn, or why the instance must stall."""
        try:
            unreplayed = history.decode_turns(self.unreplayed) if self.unreplayed else ()
            self.unreplayed = []
            return take_turn(self.execution, started, mail, self.size, unreplayed)
        except NonDeterminismError as error:
            return str(error)
        except Exception as error:
            self.error = error
            return f"The worker could not take a turn: {error!r}"

    def traced(self, tracer: "Tracer", began: int, ended: int, outcome: Turn | str) -> None:
        self.span = (tracer, began, ended)
        # The scheduler hands a stored trace down to children, but knows of no made-up one.
        if self.claim.trace is None and isinstance(outcome, Turn) and outcome.actions is not None:
            for start in outcome.actions.starts:
                start.trace = tracing.parent_of(tracer, self._subject())

    def _subject(self) -> tracing.Subject:
        identity, claim = self.execution.identity, self.claim
        return tracing.Subject(
            "orchestration",
            identity.name,
            identity.version,
            claim.instance_id,
            claim.trace,
            claim.request_id,
        )

    def end_span(self, turn: Turn) -> None:
        assert self.span is not None
        (tracer, began, ended), self.span = self.span, None
        if turn.events is None and turn.actions is None:
            return
        span = tracing.begin(tracer, self._subject(), began)
        span.set_attribute("durabletask.task.status", turn.status or "running")
        if turn.failure is not None:
            tracing.mark_failed(span, decode_failure(turn.failure).message)
        span.end(ended)

    def warn_of_length(self) -> None:
        if not self._was_warned:
            self._was_warned = True
            logger.warning(
                "The history of %r has passed a quarter of its limit. Use continue_as_new.",
                self.claim.instance_id,
            )

    def own_item(self, payload: str | None = None) -> Report:
        return Report(self.claim.key, 0, 0, self.token, payload)


class Instances(Generic[P]):
    def __init__(
        self, outbox: Outbox, budget: Budget, begin: Begin[P], unload: Callable[[P], object]
    ) -> None:
        self._outbox, self._budget, self._begin, self._unload = outbox, budget, begin, unload
        self.stalls = StallLog()
        self.held: dict[int, Instance[P]] = {}
        """Those whose own work item this worker has. Each takes a slot."""
        self.large: dict[Instance[P], int] = {}
        """The size of each held one whose history and mail are not small."""
        self.runnable: deque[Instance[P]] = deque()
        self.with_mail: set[int] = set()
        """The keys of those whose mail was announced."""
        self.holds = Stickiness()
        self.behind: list[Instance[P]] = []
        """Those that need more of their history before they can run."""
        self._resting: OrderedDict[Instance[P], float] = OrderedDict()
        """Held with nothing to do, in the order in which their holds end."""
        self.cache: Cache[Instance[P]] = Cache(self.unload)

    def unload(self, instance: Instance[P]) -> None:
        """Let go of its execution, whose code must not be running."""
        if not instance.is_unloaded:
            instance.is_unloaded = True
            self._unload(instance.execution)

    def weigh(self, instance: Instance[P]) -> None:
        if (size := instance.size + instance.mail_size) > SMALL_BYTES:
            self.large[instance] = size

    def claimed(
        self, hosted: Hosted, version: str, claim: ClaimedTurn, token: int, is_small: bool
    ) -> None:
        if claim.key in self.held:  # its item was taken away and made anew
            self._drop(self.held[claim.key])
        instance = self.cache.take(claim.key)
        # History is append-only, so a cached execution can catch up with other workers' turns.
        if instance is not None and not (
            instance.claim.execution == claim.execution
            and instance.claim.rewinds == claim.rewinds
            and 0 < instance.turns <= claim.turns
        ):
            self.unload(instance)
            instance = None
        if instance is None:
            instance = Instance(hosted, version, claim, self._begin)
        instance.claim, instance.token, instance.is_busy = claim, token, True
        instance.read_to, instance.mail_size, instance.is_known_small = 0, 0, is_small
        self.held[claim.key] = instance
        self.weigh(instance)
        (self.runnable if instance.turns == claim.turns else self.behind).append(instance)

    def receive(self, message: Message) -> None:
        instance = self.held.get(message.key)
        # Mail that came while a turn ran is sent again when that turn commits.
        if instance is not None and message.id > instance.read_to:
            instance.read_to = message.id
            instance.mail.append(message)
            instance.mail_size += len(message.payload or "")
            self.weigh(instance)
            if not instance.is_busy:
                self._queue(instance)

    def finish(self, attempt: Attempt, worker_id: int, worker: str) -> None:
        """Fold a result straight into its instance's next turn, or else have it reported."""
        item = attempt.item
        if (instance := self.held.get(item.key)) is None:
            self._outbox.add(Outcome(attempt))
            return
        mail_size = instance.mail_size + len(attempt.outcome or "")
        is_too_much = mail_size > _MOST_FOLDED_BYTES
        has_own_way = attempt.is_failed or attempt.hosted.is_transactional or is_too_much
        if has_own_way or instance.claim.execution != item.execution:
            self._outbox.add(Outcome(attempt))
            self.with_mail.add(item.key)
            return
        instance.mail_size = mail_size
        instance.folded.append(attempt)
        instance.mail.append(
            Message(
                *(item.key, 0, "completed", item.execution, item.task, None, attempt.outcome),
                *(None, worker_id, worker, item.attempt, attempt.claimed_at),
            )
        )
        if not instance.is_busy:
            self._queue(instance)

    def expect_mail(self, keys: Iterable[int]) -> None:
        self.with_mail.update(key for key in keys if key in self.held)

    def take_mail_keys(self) -> list[int]:
        """Whose mail to ask for. A turn that is yet to commit brings its own."""
        held, keys = self.held, self.with_mail
        self.with_mail = set()
        return [key for key in keys if key in held and not held[key].is_busy]

    def _queue(self, instance: Instance[P]) -> None:
        self._resting.pop(instance, None)
        instance.is_busy = True
        self.runnable.append(instance)

    def end_sticky_waits(self, now: float) -> float | None:
        """Queue an empty turn for each hold that has run out. Returns when the next one does."""
        while self._resting:
            instance, until = next(iter(self._resting.items()))
            if until > now:
                return until
            self._queue(instance)
        return None

    def has_work(self) -> bool:
        return bool(self.runnable or self.behind)

    def turned(
        self,
        instance: Instance[P],
        outcome: Turn | str,
        folded: list[Attempt],
        keeps: Callable[[str], bool],
        now: float,
    ) -> None:
        if instance.is_dropped or isinstance(outcome, str):
            self._unfold(folded)
            if isinstance(outcome, str):
                self.stall(instance, outcome)
            self.unload(instance)
            return
        outcome.key, outcome.token = instance.claim.key, instance.token
        outcome.number, execution = instance.turns, instance.execution
        if instance.awaits is not None and instance.awaits_since is not None:
            self.holds.learn(instance.awaits, now - instance.awaits_since)
        is_gathering = outcome.events is not None and len(execution.open_tasks) > (not folded)
        instance.awaits = awaited_name(outcome) or (instance.awaits if is_gathering else None)
        if instance.awaits is not None and execution.ending is None:
            is_alone = is_suspect(rank_of(instance.claim.position))
            outcome.keep = not is_alone and keeps(instance.awaits)
        instance.size += len(outcome.events or "")
        instance.mail_size = (
            sum(len(m.payload or "") for m in instance.mail) if instance.mail else 0
        )
        if instance.size > SMALL_BYTES:
            self.weigh(instance)
            outcome.keep = outcome.keep and not self._budget.is_full_of(self.large.values())
        if (
            instance.size > limits.HISTORY_BYTES // 4
            or execution.length > limits.HISTORY_EVENTS // 4
        ):
            instance.warn_of_length()
        self._outbox.add(TurnEntry(outcome, instance, folded))

    def committed(self, instance: Instance[P], turn: Turn, now: float) -> None:
        if turn.failure is not None:
            log_failure(instance.execution.identity, turn.failure, instance.execution.ending)
        if instance.is_dropped:
            self.unload(instance)
            return
        instance.turns += turn.events is not None
        if instance.span is not None:
            instance.end_span(turn)
        instance.awaits_since = now
        if turn.keep:
            instance.is_busy = False
            if instance.mail:
                self._queue(instance)
            else:
                self._resting[instance] = now + STICKY_SECONDS
            return
        del self.held[turn.key]
        self.large.pop(instance, None)
        self._unfold(instance.folded)
        instance.mail, instance.folded = [], []
        if turn.status is None and instance.execution.ending is None:
            self.cache.put(turn.key, instance, instance.size, now)
        else:
            self.unload(instance)

    def give_back(self, instance: Instance[P]) -> None:
        """Its turn did not count, so its code has run ahead of its history."""
        if not instance.is_dropped:
            self._outbox.add(Notice("releases", instance.own_item()))
            self._drop(instance)
        self.unload(instance)

    def stall(self, instance: Instance[P], reason: str) -> None:
        if not instance.is_dropped:
            subject = f"The orchestration {instance.claim.instance_id!r}"
            self.stalls.log(instance.claim.key, subject, reason, instance.error)
            self._outbox.add(Notice("stalls", instance.own_item(limits.storable_text(reason))))
            self._drop(instance)

    def drop_all(self) -> None:
        """After a lost reply or a failover, nothing in memory is known to match the database."""
        for instance in list(self.held.values()):
            self._drop(instance)
        self.cache.clear()
        for instance in (*self.runnable, *self.behind):
            self.unload(instance)
        self.runnable.clear()
        self.behind = []

    def _drop(self, instance: Instance[P]) -> None:
        del self.held[instance.claim.key]
        self.large.pop(instance, None)
        self._resting.pop(instance, None)
        instance.is_dropped = True
        self._unfold(instance.folded)
        instance.mail, instance.folded = [], []
        if not instance.is_busy:  # else its code may be running just now
            self.unload(instance)

    def _unfold(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            self._outbox.add(Outcome(attempt))
