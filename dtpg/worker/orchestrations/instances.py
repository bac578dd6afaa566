"""The orchestrations that a worker keeps in memory, so that a step costs the same at any length."""

import enum
import logging
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence, Sized
from operator import attrgetter, countOf
from typing import Any, Generic, Protocol, TypeVar

from dtpg.model import limits
from dtpg.model.exchange import ClaimedTurn, Message, Report, Turn, execution_id
from dtpg.model.history import OrchestratorStartedEvent
from dtpg.model.spools import Spooled
from dtpg.replay.execution import Identity
from dtpg.worker.activities.attempts import Attempt, Ending
from dtpg.worker.hosting.registry import Hosted
from dtpg.worker.ledger import SMALL_BYTES, Ledger
from dtpg.worker.orchestrations.cache import Cache
from dtpg.worker.orchestrations.failure_log import StallLog, log_failure
from dtpg.worker.orchestrations.spans import TurnSpan
from dtpg.worker.scheduler.outbox import Notice, Outbox, OutcomeEntry, TurnEntry
from dtpg.worker.scheduler.planner import SlotPlanner

logger = logging.getLogger("dtpg.orchestration")

_MOST_FOLDED_BYTES = limits.PAYLOAD_BYTES
"""A turn takes in all the results that were folded into it, and must fit one call."""
_STICKY_SECONDS = 0.25
_FIRMEST = 8
_MOST_NAMES = 10_000
_LOADED = 50
_TURNS_OF = attrgetter("turns")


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


class State(enum.Enum):
    """Where an instance is in its worker. In the first six, the worker has its work item."""

    BEHIND = enum.auto()
    """It needs more of its history before it can run."""
    OPENING = enum.auto()
    """A thread is downloading or decoding its payloads."""
    RUNNABLE = enum.auto()
    RUNNING = enum.auto()
    UNCOMMITTED = enum.auto()
    STICKY = enum.auto()
    """It waits a moment for an answer to its last turn."""
    CACHED = enum.auto()
    ABANDONED = enum.auto()
    """It was dropped while its code ran, and is unloaded when that turn ends."""
    UNLOADED = enum.auto()


class Instance(Generic[P]):
    """An execution that has got exactly as far as `turns` turns of its stored history."""

    spooled: frozenset[Spooled] = frozenset()
    """The payloads of its history that wait in files, which last as long as it does."""
    spooled_size = 0
    """Their part of `size`. It counts against the worker's budget, but not the history's limit."""
    envelopes: dict[str | None, str | None] | None = None
    """Those in which its mail came, by their payloads. Its turn stores them again as they are."""

    def __init__(self, execution: P, claim: ClaimedTurn) -> None:
        self.execution, self.claim, self.state = execution, claim, State.BEHIND
        self.turns = 0 if claim.turns == 0 else -1  # -1: its input has yet to be read
        self.size = len(claim.payload or "")
        self.token = self.read_to = self.mail_size = 0
        self.mail: list[Message] = []
        self.folded: list[Attempt] = []
        """The results in `mail` that the scheduler has yet to hear of."""
        self.folding: Sequence[Attempt] = ()
        """Those that the running turn has taken."""
        self.unreplayed: list[str] = []
        self.awaits: str | None = None
        self.awaits_since: float | None = None
        self.turn_began = 0.0
        self.span: TurnSpan | None = None
        self.error: Exception | None = None
        """What kept the worker itself from taking the turn."""
        self.is_known_small = False
        """It was claimed when only small items were."""
        self.was_warned_of_length = False

    def keep_spooled(self, payloads: list[Spooled]) -> None:
        added = sum(map(len, set(payloads) - self.spooled))
        self.spooled = self.spooled.union(payloads)
        self.size, self.spooled_size = self.size + added, self.spooled_size + added

    def begin_turn(self, now: float) -> list[Message]:
        """Returns the mail for the turn."""
        mail, self.folding, self.mail, self.folded = self.mail, self.folded, [], []
        self.state, self.turn_began = State.RUNNING, now
        return mail

    def leave_unread(self, unread: list[Message]) -> None:
        """Keep for the next turn what the running one has not got to."""
        if self.state is State.RUNNING:
            tasks = {message.task for message in unread if not message.id}
            self.mail[:0] = unread
            self.folded[:0] = [one for one in self.folding if one.invocation.task in tasks]
            self.folding = [one for one in self.folding if one.invocation.task not in tasks]


class InstanceTurn(TurnEntry):
    """An orchestration's turn."""

    def __init__(self, turn: Turn, instance: Instance[Any]) -> None:
        TurnEntry.__init__(self, turn, instance.folding)
        self.instance = instance
        self.ending = instance.execution.ending
        """For the log, which may want it after the instance is unloaded."""


class TurnExecutor(Protocol[P]):
    """Runs orchestrators: in this process, or in an SDK's worker."""

    def load(self, hosted: Hosted, identity: Identity, claim: ClaimedTurn) -> P:
        """Make an execution that has no history yet."""

    def unload(self, execution: P) -> None:
        """Let go of an execution whose code is not running."""

    def run(
        self, instances: "Instances[P]", started: OrchestratorStartedEvent, until: float, most: int
    ) -> None:
        """Begin the turns of some runnable instances. Each must end in `instances.turned`."""


class Instances(Generic[P]):
    """Moves each instance from its claim, through its turns, to the cache."""

    def __init__(
        self, executor: TurnExecutor[P], outbox: Outbox, ledger: Ledger, planner: SlotPlanner
    ) -> None:
        self._executor, self._outbox = executor, outbox
        self.has_room_for_turns = outbox.has_room_for_turns
        self._ledger, self._slots, self._planner = ledger, ledger.orchestrations, planner
        self.stalls = StallLog()
        self.held: dict[int, Instance[P]] = {}
        """By key, those whose work item this worker has."""
        self.behind: dict[Instance[P], None] = {}
        self.runnable: deque[Instance[P]] = deque()
        self._sticky: OrderedDict[Instance[P], float] = OrderedDict()
        """With the end of each one's wait, in that order."""
        self.cache: Cache[Instance[P]] = Cache(self._unload)
        self.with_mail: set[int] = set()
        """The keys of those whose mail was announced."""
        self.sealed: set[int] = set()
        """The keys of those that may have payloads which are yet to be opened."""
        self._stickiness, self._hears_of_mail = Stickiness(), False
        self._sticky_after = 0
        """Only an instance whose claim has a later token may be sticky."""

    def claimed(
        self, hosted: Hosted, version: str, claim: ClaimedTurn, token: int, is_small: bool
    ) -> None:
        key = claim.key
        if key in self.held:  # its item was taken away and made anew
            self._drop(self.held[key])
        instance = self.cache.take(key)
        # History is append-only, so a cached execution can catch up with other workers' turns.
        if instance is not None and not (
            instance.claim.execution == claim.execution
            and instance.claim.rewinds == claim.rewinds
            and 0 < instance.turns <= claim.turns
        ):
            self._unload(instance)
            instance = None
        if instance is None:
            run = execution_id(claim.request_id, key, claim.execution)
            identity = Identity(
                claim.instance_id, run, hosted.name, version, claim.parent_id, claim.tenant
            )
            instance = Instance(self._executor.load(hosted, identity, claim), claim)
        instance.claim, instance.token, instance.is_known_small = claim, token, is_small
        instance.read_to = instance.mail_size = 0
        self.held[key] = instance
        self.loaded(instance)

    def loaded(self, instance: Instance[P]) -> None:
        """It has been claimed, or more of its history has been read."""
        self._slots.hold(instance, instance.size + instance.mail_size)
        if instance.turns == instance.claim.turns:
            self.behind.pop(instance, None)
            self._queue(instance)
        else:
            instance.state, self.behind[instance] = State.BEHIND, None

    def set_opening(self, instance: Instance[P], coming_bytes: int) -> None:
        self.runnable.remove(instance)
        instance.state = State.OPENING
        self._slots.hold(instance, instance.size + instance.mail_size + coming_bytes)

    def opened(self, instance: Instance[P]) -> None:
        self._slots.hold(instance, instance.size + instance.mail_size)
        self._queue(instance)

    def receive(self, message: Message) -> None:
        instance = self.held.get(message.key)
        # Mail that came while a turn ran is sent again when that turn commits.
        if instance is not None and message.id > instance.read_to:
            instance.read_to = message.id
            instance.mail.append(message)
            instance.mail_size += len(message.payload or "")
            if (size := instance.size + instance.mail_size) > SMALL_BYTES:
                self._slots.hold(instance, size)
            if self._sticky.pop(instance, None):
                self._queue(instance)

    def take_outcome(self, attempt: Attempt, worker_id: int, worker: str) -> None:
        """Fold a result straight into its instance's next turn, or else have it reported."""
        invocation, outcome = attempt.invocation, attempt.outcome
        if (instance := self.held.get(invocation.key)) is None:
            self._outbox.add(OutcomeEntry(attempt))
            return
        mail_size = instance.mail_size + len(outcome.payload or "")
        if (
            outcome.ending is not Ending.RETURNED
            or mail_size > _MOST_FOLDED_BYTES
            or instance.claim.execution != invocation.execution
        ):
            self._outbox.add(OutcomeEntry(attempt))
            self.with_mail.add(invocation.key)
            return
        instance.mail_size = mail_size
        instance.folded.append(attempt)
        instance.mail.append(
            Message(
                key=invocation.key,
                id=0,
                type="completed",
                execution=invocation.execution,
                task=invocation.task,
                name=None,
                payload=outcome.payload,
                sender_key=None,
                worker_id=worker_id,
                worker=worker,
                attempt=invocation.attempt,
                started_at=attempt.claimed_at,
            )
        )
        if self._sticky.pop(instance, None):
            self._queue(instance)

    def count_unbegun(self) -> int:
        """How many await their first turn."""
        return countOf(map(_TURNS_OF, self.runnable), 0)

    def note_listening(self, is_listening: bool) -> None:
        self._hears_of_mail = is_listening

    def end_sticky_claims_if_full(self) -> None:
        """If every slot is taken, let each instance go after its next turn, so that others run."""
        if self.held and self._ledger.free(0, [], (), now=0).orchestrations <= 0:
            self._sticky_after = max(instance.token for instance in self.held.values())

    def expect_mail(self, keys: Iterable[int]) -> None:
        self.with_mail.update(key for key in keys if key in self.held)

    def take_mail_keys(self) -> list[int]:
        """Whose mail to ask for. A turn that is yet to commit brings its own."""
        held, keys = self.held, self.with_mail
        self.with_mail = set()
        return [key for key in keys if key in held and held[key].state is State.STICKY]

    def _queue(self, instance: Instance[P]) -> None:
        instance.state = State.RUNNABLE
        self.runnable.append(instance)

    def end_sticky_waits(self, now: float) -> float | None:
        """Queue an empty turn for each wait that has run out. Returns when the next one does."""
        while self._sticky:
            instance = next(iter(self._sticky))
            if (until := self._sticky[instance]) > now:
                return until
            del self._sticky[instance]
            self._queue(instance)
        return None

    def turned(self, instance: Instance[P], outcome: Turn | str | None) -> None:
        """A turn has run. A string says why the instance must stall, and None hands it back."""
        if instance.state is State.ABANDONED:
            self._outbox.add_outcomes(instance.folding)
            self._slots.release(instance)
            self._unload(instance)
            return
        instance.state = State.UNCOMMITTED
        if not isinstance(outcome, Turn):
            self.give_back(instance, instance.folding, stall=outcome)
            return
        turn, execution = outcome, instance.execution
        turn.key, turn.token, turn.number = instance.claim.key, instance.token, instance.turns
        instance.size += len(turn.events or "")
        mail = instance.mail
        instance.mail_size = sum(len(message.payload or "") for message in mail) if mail else 0
        if instance.size > SMALL_BYTES:
            self._slots.hold(instance, instance.size + instance.mail_size)
        turn.sticky = self._is_sticky(instance, turn)
        is_long = (
            instance.size - instance.spooled_size > limits.HISTORY_BYTES // 4
            or execution.length > limits.HISTORY_EVENTS // 4
        )
        if is_long and not instance.was_warned_of_length:
            instance.was_warned_of_length = True
            logger.warning(
                "The history of %r has passed a quarter of its limit. Use continue_as_new.",
                instance.claim.instance_id,
            )
        if instance.turns == 0:
            self._planner.began(turn)
        self._outbox.add(InstanceTurn(turn, instance))
        instance.folding = ()

    def _is_sticky(self, instance: Instance[P], turn: Turn) -> bool:
        """Note what the instance now waits for, and decide whether to keep it for the answer."""
        if instance.awaits is not None and instance.awaits_since is not None:
            self._stickiness.learn(instance.awaits, instance.turn_began - instance.awaits_since)
        if (awaits := _awaited_name(turn)) is None:
            # Unless this worker's own results are coming in, one open task may be only a timeout.
            fewest_open = 1 if instance.folding else 2
            is_gathering = len(instance.execution.open_tasks) >= fewest_open
            awaits = instance.awaits if is_gathering and turn.events is not None else None
        instance.awaits = awaits
        if awaits is None or instance.execution.ending is not None or not self._planner.is_open:
            return False
        if instance.token <= self._sticky_after:
            return False
        is_own = self._planner.hosts_name(awaits)
        if not (is_own or self._hears_of_mail) or instance.claim.is_suspect:
            return False
        if instance.size > SMALL_BYTES and self._ledger.is_full_of_instances():
            return False
        # Under load, stickiness itself keeps the queues short, and so the answers quick.
        is_loaded = len(self.held) >= _LOADED
        return self._stickiness.is_worthwhile(awaits, if_unknown=is_own or is_loaded)

    def committed(self, entry: InstanceTurn, now: float) -> None:
        instance, turn = entry.instance, entry.turn
        if turn.failure is not None:
            log_failure(instance.execution.identity, turn.failure, entry.ending)
        if instance.state is State.UNLOADED:
            return
        instance.turns += turn.events is not None
        if instance.span is not None:
            instance.span.send(turn)
            instance.span = None
        instance.awaits_since = now
        if turn.sticky and instance.mail:
            self._queue(instance)
        elif turn.sticky:
            instance.state, self._sticky[instance] = State.STICKY, now + _STICKY_SECONDS
        else:
            self._let_go(instance)
            self._slots.release(instance)
            if turn.status is None and entry.ending is None:
                instance.state = State.CACHED
                self.cache.put(turn.key, instance, instance.size, now)
            else:
                self._unload(instance)

    def give_back(
        self,
        instance: Instance[P],
        folded: Iterable[Attempt] = (),
        stall: str | None = None,
        unread: str | None = None,
    ) -> None:
        """Its turn does not count, so the results that were folded into it go by themselves."""
        self._outbox.add_outcomes(folded)
        if instance.state is State.UNLOADED:
            return
        report = Report(instance.claim.key, 0, 0, instance.token, unread)
        if stall is not None:
            subject = f"The orchestration {instance.claim.instance_id!r}"
            self.stalls.log(report.key, subject, stall, instance.error)
            report.payload = limits.storable_text(stall)
        self._outbox.add(Notice("releases" if stall is None else "stalls", report))
        self._drop(instance)

    def drop_all(self) -> None:
        """After a lost reply or a failover, nothing in memory is known to match the database."""
        for instance in [*self.runnable, *self.held.values()]:  # the queue from its front
            if instance.state is not State.UNLOADED:
                self._drop(instance)
        self.cache.clear()
        self._sticky_after = 0  # a restored hub gives out tokens again

    def _drop(self, instance: Instance[P]) -> None:
        self._let_go(instance)
        if instance.state is State.RUNNING:
            instance.state = State.ABANDONED
            return
        if instance.state is State.RUNNABLE:
            self.runnable.remove(instance)
        self._sticky.pop(instance, None)
        self.behind.pop(instance, None)
        self._slots.release(instance)
        self._unload(instance)

    def _let_go(self, instance: Instance[P]) -> None:
        del self.held[instance.claim.key]
        if instance.mail:
            self._outbox.add_outcomes(instance.folded)
            instance.mail, instance.folded = [], []

    def _unload(self, instance: Instance[P]) -> None:
        instance.state = State.UNLOADED
        self._executor.unload(instance.execution)


def _awaited_name(turn: Turn) -> str | None:
    """The first activity, child or entity that the turn asks for an answer."""
    if turn.calls:
        return turn.calls[0].name
    if turn.actions is None:
        return None
    if turn.actions.starts:
        return turn.actions.starts[0].name
    asking = (send for send in turn.actions.sends if send.task is not None)
    return next((f"@{send.name}" for send in asking), None)


class Stickiness:
    """Learns which names answer soon enough to keep an instance for.

    A sticky instance needs no new work item and no claim for its next turn. But if the answer is
    slow, letting go costs an empty turn.
    """

    def __init__(self) -> None:
        self._quickness: dict[str, int] = {}

    def is_worthwhile(self, name: str, *, if_unknown: bool) -> bool:
        return self._quickness.get(name, 0) + if_unknown > 0

    def learn(self, name: str, waited: float) -> None:
        before = self._quickness.get(name, 0)
        after = before + (1 if waited < _STICKY_SECONDS else -1)
        if abs(after) <= _FIRMEST:
            if len(self._quickness) >= _MOST_NAMES:
                self._quickness.clear()
            self._quickness[name] = after
