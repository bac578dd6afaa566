"""A worker's loop whose code runs at the far end of a stream."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple, TypeVar

from dtpg.gateway import events, operations, wire
from dtpg.gateway.connection import Route, SdkConnection
from dtpg.gateway.history_to_proto import instance_of
from dtpg.gateway.refusals import is_not_registered
from dtpg.gateway.sdk_history import SdkHistory
from dtpg.gateway.stream import Offer, Stream, Unanswered
from dtpg.gateway.stubs import pb
from dtpg.gateway.turns import SdkTurn
from dtpg.model.errors import InvalidArgumentError, LimitExceededError
from dtpg.model.exchange import CallContext, ClaimedTurn, Message, Report, Turn, execution_id
from dtpg.model.history import OrchestratorStartedEvent
from dtpg.model.leases import Declared
from dtpg.model.limits import storable_text
from dtpg.worker.activities.attempts import Attempt
from dtpg.worker.activities.running import Activities
from dtpg.worker.hosting.registry import Hosted, Registry
from dtpg.worker.loop import Loop
from dtpg.worker.orchestrations.entities import Entities
from dtpg.worker.orchestrations.failure_log import StallLog
from dtpg.worker.orchestrations.instances import Instance, Instances
from dtpg.worker.orchestrations.turns import Turns
from dtpg.worker.scheduler.outbox import Entry, Notice, Outbox, Outcome, TurnEntry
from dtpg.worker.scheduler.planner import Capacity, SlotPlanner

_NO_CONTEXT = CallContext()
_Answer = pb.OrchestratorResponse | pb.ActivityResponse | pb.EntityBatchResult
A = TypeVar("A", bound=_Answer)


class _Far(NamedTuple):
    """What the three executors share."""

    connection: SdkConnection
    stream: Stream
    outbox: Outbox
    post: Callable[[Any], object]

    def in_loop(self, handle: Callable[..., object], *known: object) -> Callable[[Any], object]:
        return lambda answer: self.post(partial(handle, *known, answer))

    def accepted(self, route: Route, answer: A | Unanswered) -> A | None:
        """None if the item goes back to its queue, with no attempt spent."""
        if isinstance(answer, Unanswered):
            if answer is Unanswered.ABANDONED:
                self.connection.pause(route)
            return None
        failure = None if self.connection.is_filtered else _failure_in(answer)
        if failure is not None and is_not_registered(route.kind, route.name, failure):
            self.connection.refuse(route)
            return None
        self.connection.unpause(route)
        return answer


def _failure_in(answer: _Answer) -> pb.TaskFailureDetails | None:
    holder: Any = answer
    if isinstance(answer, pb.OrchestratorResponse):
        if not answer.actions:
            return None
        holder = answer.actions[-1].completeOrchestration
    elif isinstance(answer, pb.EntityBatchResult) and answer.results:
        holder = answer.results[0].failure
    return holder.failureDetails if holder.HasField("failureDetails") else None


class RemoteLoop(Loop):
    def __init__(
        self,
        connection: SdkConnection,
        stream: Stream,
        declared: Declared,
        capacity: Capacity,
        streams_history: bool,
    ) -> None:
        super().__init__(connection, Registry(), declared, capacity)
        far = _Far(connection, stream, self._outbox, self._post)
        self._instances = Instances(
            self._outbox,
            self._budget,
            lambda _, identity, claim: SdkHistory(
                identity, claim.payload, connection.origins.get(claim.key)
            ),
            SdkHistory.close,
        )
        self._entities = _RemoteEntities(far, self._instances.stalls)
        self.activities = _RemoteActivities(far)
        self.turns = _RemoteTurns(self._instances, self._planner, far, streams_history)
        self._unanswered = self.turns.unanswered

    def _free(self, entries: list[Entry]) -> Capacity:
        """A turn that was dropped here, as with a lost lease, still runs over there."""
        free = super()._free(entries)
        dropped = sum(instance.is_dropped for instance in self._unanswered)
        return free._replace(orchestrations=max(free.orchestrations - dropped, 0))


class _RemoteActivities(Activities):
    def __init__(self, far: _Far) -> None:
        super().__init__()
        self._far = far

    def start(self, attempts: list[Attempt]) -> None:
        self.held |= dict.fromkeys(attempts)
        self._far.stream.offer([self._offer(attempt) for attempt in attempts])

    def _offer(self, attempt: Attempt) -> Offer:
        item, context = attempt.item, attempt.item.context or _NO_CONTEXT
        run = execution_id(item.request_id, item.key, item.execution)
        request = pb.ActivityRequest(
            name=attempt.hosted.name,
            version=wire.text(attempt.hosted.version),
            input=wire.payload(item.input),
            orchestrationInstance=instance_of(item.instance_id, run),
            taskId=events.action_of(item.task),
            parentTraceContext=wire.trace_context(context.trace or item.trace, context.trace_state),
            tags=context.tags,
        )
        item.input = None
        return Offer(
            (item.instance_id, request.taskId),
            pb.WorkItem(activityRequest=request),
            self._far.in_loop(self._answered, attempt),
        )

    def _answered(self, attempt: Attempt, given: pb.ActivityResponse | Unanswered) -> None:
        name, attempt.is_finished = attempt.hosted.name, True
        route = Route("activity", name, attempt.hosted.version or "")
        if (answer := self._far.accepted(route, given)) is None:
            attempt.is_handed_back = True
            self._far.outbox.add(Outcome(attempt))
            return
        if (failure := _failure_in(answer)) is not None:
            attempt.is_failed, attempt.is_retryable = True, not failure.isNonRetriable
            attempt.outcome = wire.stored_failure(failure)
        else:
            try:
                attempt.outcome = wire.stored_payload(answer.result, f'result of "{name}"')
            except LimitExceededError as error:
                attempt.fail(error, retryable=False)
        self._far.post(attempt)


class _RemoteTurns(Turns[SdkHistory]):
    def __init__(
        self,
        instances: Instances[SdkHistory],
        planner: SlotPlanner,
        far: _Far,
        streams_history: bool,
    ) -> None:
        super().__init__(instances, planner)
        self._far, self._streams_history = far, streams_history
        self.unanswered: set[Instance[SdkHistory]] = set()

    def run_slice(self, started: OrchestratorStartedEvent, seconds: float, most: int) -> None:
        """All go at once, since it is another process that runs them."""
        runnable, offers = self._instances.runnable, []
        self._began = time.monotonic()
        while runnable:
            instance = runnable.popleft()
            if not instance.is_dropped and (offer := self._open(instance, started)) is not None:
                offers.append(offer)
                self.unanswered.add(instance)
        self._far.stream.offer(offers)

    def _open(
        self, instance: Instance[SdkHistory], started: OrchestratorStartedEvent
    ) -> Offer | None:
        mail, folded = instance.mail, instance.folded
        instance.mail, instance.folded = [], []
        outcome: Turn | str | None
        try:
            if instance.unreplayed:
                instance.execution.catch_up(instance.unreplayed)
                instance.unreplayed = []
            turn = SdkTurn(instance.execution, started, mail)
            if (outcome := turn.without_worker(instance.size)) is None:
                is_long = self._streams_history and instance.size > wire.PAGE_BYTES
                return Offer(
                    (instance.claim.instance_id, None),
                    turn.request(streams_history=is_long),
                    self._far.in_loop(self._answered, instance, turn, folded, self._began),
                )
        except Exception as error:
            outcome = _stalled(instance, error)
        self._turned(instance, outcome, folded)
        return None

    def _answered(
        self,
        instance: Instance[SdkHistory],
        turn: SdkTurn,
        folded: list[Attempt],
        began: float,
        given: pb.OrchestratorResponse | Unanswered,
    ) -> None:
        self.unanswered.discard(instance)
        identity = instance.execution.identity
        if isinstance(given, pb.OrchestratorResponse) and given.requiresHistory:
            given = Unanswered.ABANDONED  # it has decided nothing
        route = Route("orchestration", identity.name, identity.version)
        if (answer := self._far.accepted(route, given)) is None:
            self._instances.give_back(instance)
            for attempt in folded:
                self._far.outbox.add(Outcome(attempt))
            return
        outcome: Turn | str
        try:
            outcome = turn.answered(answer)
        except Exception as error:
            outcome = _stalled(instance, error)
        if turn.unread and not instance.is_dropped:
            unread = {message.task for message in turn.unread if not message.id}
            instance.mail[:0] = turn.unread
            instance.folded[:0] = [found for found in folded if found.item.task in unread]
            folded = [found for found in folded if found.item.task not in unread]
        self._began = began
        self._turned(instance, outcome, folded)


def _stalled(instance: Instance[SdkHistory], error: Exception) -> str:
    instance.error = error
    return f"The gateway could not take a turn: {error!r}"


class _Batch(NamedTuple):
    name: str
    claim: ClaimedTurn
    token: int
    mail: list[Message]
    callers: dict[int, events.Origin]


class _RemoteEntities(Entities):
    def __init__(self, far: _Far, stalls: StallLog) -> None:
        self._far, self._stalls = far, stalls

    def start(self, turns: list[tuple[Hosted, ClaimedTurn, list[Message]]], token: int) -> None:
        self.running += len(turns)
        offers, callers = [], self._far.connection.origins
        for hosted, claim, mail in turns:
            batch = _Batch(hosted.name, claim, token, operations.batch_from(mail), callers)
            if mail:
                offers.append(self._offer(batch))
            else:
                self._commit(batch, Turn(output=claim.payload))
        self._far.stream.offer(offers)

    def _offer(self, batch: _Batch) -> Offer:
        return Offer(
            (batch.claim.instance_id, None),
            operations.request(batch.claim, batch.mail, batch.callers, datetime.now(UTC)),
            self._far.in_loop(self._answered, batch),
        )

    def _answered(self, batch: _Batch, given: pb.EntityBatchResult | Unanswered) -> None:
        claim, mail = batch.claim, batch.mail
        if (answer := self._far.accepted(Route("entity", batch.name, ""), given)) is None:
            self._end(Notice("releases", Report(claim.key, 0, 0, batch.token)))
            return
        if answer.HasField("failureDetails") or not answer.results:
            reason = storable_text(f"It ran no operation. {answer.failureDetails.errorMessage}")
            self._stalls.log(claim.key, f"The entity {claim.instance_id}", reason)
            self._end(Notice("stalls", Report(claim.key, 0, 0, batch.token, reason)))
            return
        try:
            self._commit(batch, operations.answered(claim, mail, answer))
        except (InvalidArgumentError, LimitExceededError) as error:
            if len(mail) == 1:
                self._commit(batch, operations.rolled_back(claim, mail[0], error))
            else:  # the operation to blame comes to stand alone
                self._far.stream.offer([self._offer(batch._replace(mail=mail[: len(mail) // 2]))])

    def _commit(self, batch: _Batch, turn: Turn) -> None:
        turn.key, turn.token = batch.claim.key, batch.token
        self._end(TurnEntry(turn, None, []))

    def _end(self, entry: Entry) -> None:
        self.running -= 1
        self._far.outbox.add(entry)
