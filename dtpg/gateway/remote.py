"""The executors that run code in an SDK's worker, at the far end of a stream."""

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
from dtpg.gateway.stream import Offer, Stream, Subject, Unanswered
from dtpg.gateway.stubs import pb
from dtpg.gateway.turns import SdkTurn
from dtpg.model.errors import InvalidArgumentError, LimitExceededError
from dtpg.model.exchange import CallContext, ClaimedTurn, Turn, execution_id
from dtpg.model.failures import encode_failure
from dtpg.model.history import OrchestratorStartedEvent
from dtpg.model.leases import Declared
from dtpg.replay.execution import Identity
from dtpg.worker.activities.attempts import HANDED_BACK, Attempt, Ending, Outcome
from dtpg.worker.activities.executors import Activities, Finish
from dtpg.worker.hosting.registry import Hosted, Registry
from dtpg.worker.ledger import Capacity
from dtpg.worker.loop import Loop
from dtpg.worker.messages import Answered, EntityTurnEnded, InboundQueue, Post
from dtpg.worker.orchestrations.entities import EntityWork
from dtpg.worker.orchestrations.instances import Instance, Instances

_NO_CONTEXT = CallContext()
_Answer = pb.OrchestratorResponse | pb.ActivityResponse | pb.EntityBatchResult
Callers = dict[int, events.Origin]
A = TypeVar("A", bound=_Answer)


def remote_loop(
    connection: SdkConnection,
    stream: Stream,
    declared: Declared,
    capacity: Capacity,
    streams_history: bool,
) -> Loop:
    inbound = InboundQueue()
    sdk = _Sdk(connection, stream, inbound.put)
    executor = _RemoteActivities(sdk)
    turns, entities = _RemoteTurns(sdk, streams_history), _RemoteEntities(sdk)
    activities = Activities(lambda _: executor, inbound.put)
    return Loop(connection, Registry(), declared, capacity, inbound, turns, activities, entities)


class _Sdk(NamedTuple):
    """The way to an SDK's worker and back, which the three executors share."""

    connection: SdkConnection
    stream: Stream
    post: Post

    def offer(
        self, subject: Subject, item: pb.WorkItem, on_answer: Callable[[Any], object]
    ) -> Offer:
        """`on_answer` is called in the loop's thread."""
        return Offer(subject, item, lambda answer: self.post(Answered(on_answer, answer)))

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


class _RemoteActivities(NamedTuple):
    """Runs activities in the SDK's worker."""

    sdk: _Sdk

    def start(self, attempts: list[Attempt], finish: Finish) -> None:
        self.sdk.stream.offer([self._offer(attempt, finish) for attempt in attempts])

    def _offer(self, attempt: Attempt, finish: Finish) -> Offer:
        invocation = attempt.invocation
        context = invocation.context or _NO_CONTEXT
        run = execution_id(invocation.request_id, invocation.key, invocation.execution)
        trace = wire.trace_context(context.trace or invocation.trace, context.trace_state)
        request = pb.ActivityRequest(
            name=attempt.hosted.name,
            version=wire.text(attempt.version),
            input=wire.payload(invocation.input),
            orchestrationInstance=instance_of(invocation.instance_id, run),
            taskId=events.action_of(invocation.task),
            parentTraceContext=trace,
            tags=context.tags,
        )
        invocation.input = None
        subject, item = (
            (invocation.instance_id, request.taskId),
            pb.WorkItem(activityRequest=request),
        )
        return self.sdk.offer(
            subject, item, lambda got: finish(attempt, self._outcome(attempt, got))
        )

    def _outcome(self, attempt: Attempt, answer: pb.ActivityResponse | Unanswered) -> Outcome:
        name = attempt.hosted.name
        if (got := self.sdk.accepted(Route("activity", name, attempt.version), answer)) is None:
            return HANDED_BACK
        if (failure := _failure_in(got)) is not None:
            ending = Ending.FAILED_FOR_GOOD if failure.isNonRetriable else Ending.FAILED
            return Outcome(ending, wire.stored_failure(failure))
        try:
            return Outcome(Ending.RETURNED, wire.stored_payload(got.result, f'result of "{name}"'))
        except LimitExceededError as error:
            return Outcome(Ending.FAILED_FOR_GOOD, encode_failure(error))


class _RemoteTurns(NamedTuple):
    """Runs orchestrators in the SDK's worker."""

    sdk: _Sdk
    streams_history: bool

    def load(self, hosted: Hosted, identity: Identity, claim: ClaimedTurn) -> SdkHistory:
        return SdkHistory(identity, claim.payload, self.sdk.connection.origins.get(claim.key))

    def unload(self, execution: SdkHistory) -> None:
        """No code is suspended here."""

    def run(
        self,
        instances: Instances[SdkHistory],
        started: OrchestratorStartedEvent,
        until: float,
        most: int,
    ) -> None:
        """All go at once, since it is another process that runs them."""
        offers, now = [], time.monotonic()
        while instances.runnable:
            instance = instances.runnable.popleft()
            mail = instance.begin_turn(now)
            outcome: Turn | str | None
            try:
                if instance.unreplayed:
                    instance.execution.catch_up(instance.unreplayed)
                    instance.unreplayed = []
                turn = SdkTurn(instance.execution, started, mail)
                if (outcome := turn.without_worker(instance.size)) is None:
                    is_streamed = self.streams_history and instance.size > wire.PAGE_BYTES
                    item = turn.request(streams_history=is_streamed)
                    end = partial(self._end, instances, instance, turn)
                    offers.append(self.sdk.offer((instance.claim.instance_id, None), item, end))
                    continue
            except Exception as error:
                outcome = _stalled(instance, error)
            instances.turned(instance, outcome)
        self.sdk.stream.offer(offers)

    def _end(
        self,
        instances: Instances[SdkHistory],
        instance: Instance[SdkHistory],
        turn: SdkTurn,
        answer: pb.OrchestratorResponse | Unanswered,
    ) -> None:
        identity = instance.execution.identity
        if isinstance(answer, pb.OrchestratorResponse) and answer.requiresHistory:
            answer = Unanswered.ABANDONED  # it has decided nothing
        route = Route("orchestration", identity.name, identity.version)
        outcome: Turn | str | None = None
        if (response := self.sdk.accepted(route, answer)) is not None:
            try:
                outcome = turn.answered(response)
            except Exception as error:
                outcome = _stalled(instance, error)
            if turn.unread:
                instance.leave_unread(turn.unread)
        instances.turned(instance, outcome)


def _stalled(instance: Instance[SdkHistory], error: Exception) -> str:
    instance.error = error
    return f"The gateway could not take a turn: {error!r}"


class _RemoteEntities(NamedTuple):
    """Runs entities in the SDK's worker."""

    sdk: _Sdk

    def start(self, works: list[EntityWork]) -> None:
        offers, callers = [], self.sdk.connection.origins
        for work in works:
            if work.mail:
                offers.append(
                    self._offer(work._replace(mail=operations.batch_from(work.mail)), callers)
                )
            else:
                self._end(work, Turn(output=work.claim.payload))
        self.sdk.stream.offer(offers)

    def _offer(self, work: EntityWork, callers: Callers) -> Offer:
        item = operations.request(work.claim, work.mail, callers, datetime.now(UTC))
        on_answer = partial(self._answered, work, callers)
        return self.sdk.offer((work.claim.instance_id, None), item, on_answer)

    def _answered(
        self, work: EntityWork, callers: Callers, answer: pb.EntityBatchResult | Unanswered
    ) -> None:
        hosted, claim, _, mail = work
        if (result := self.sdk.accepted(Route("entity", hosted.name, ""), answer)) is None:
            self._end(work, None)
            return
        if result.HasField("failureDetails") or not result.results:
            self._end(work, f"It ran no operation. {result.failureDetails.errorMessage}")
            return
        try:
            self._end(work, operations.answered(claim, mail, result))
        except (InvalidArgumentError, LimitExceededError) as error:
            if len(mail) == 1:
                self._end(work, operations.rolled_back(claim, mail[0], error))
            else:  # the operation to blame comes to stand alone
                half = work._replace(mail=mail[: len(mail) // 2])
                self.sdk.stream.offer([self._offer(half, callers)])

    def _end(self, work: EntityWork, outcome: Turn | str | None) -> None:
        self.sdk.post(EntityTurnEnded(work.claim, work.token, outcome))
