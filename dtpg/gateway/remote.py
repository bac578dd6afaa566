"""The executors that run code in an SDK's worker, at the far end of a stream."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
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
from dtpg.worker.messages import Answered, EntityTurnEnded, InboundQueue, Post, Request
from dtpg.worker.orchestrations.entities import EntityWork
from dtpg.worker.orchestrations.instances import Instance, Instances

_NO_CONTEXT = CallContext()
_Answer = pb.OrchestratorResponse | pb.ActivityResponse | pb.EntityBatchResult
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

    def answer_to(self, request: Request) -> Callable[[object], object]:
        return lambda answer: self.post(Answered(request, answer))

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
        self.sdk.stream.offer([_ActivityRequest(self.sdk, one, finish).offer() for one in attempts])


class _ActivityRequest(NamedTuple):
    """An attempt that awaits its answer."""

    sdk: _Sdk
    attempt: Attempt
    finish: Finish

    def offer(self) -> Offer:
        invocation = self.attempt.invocation
        context = invocation.context or _NO_CONTEXT
        run = execution_id(invocation.request_id, invocation.key, invocation.execution)
        trace = wire.trace_context(context.trace or invocation.trace, context.trace_state)
        request = pb.ActivityRequest(
            name=self.attempt.hosted.name,
            version=wire.text(self.attempt.version),
            input=wire.payload(invocation.input),
            orchestrationInstance=instance_of(invocation.instance_id, run),
            taskId=events.action_of(invocation.task),
            parentTraceContext=trace,
            tags=context.tags,
        )
        invocation.input = None
        subject = (invocation.instance_id, request.taskId)
        return Offer(subject, pb.WorkItem(activityRequest=request), self.sdk.answer_to(self))

    def on_answer(self, answer: pb.ActivityResponse | Unanswered) -> None:
        name = self.attempt.hosted.name
        response = self.sdk.accepted(Route("activity", name, self.attempt.version), answer)
        outcome = HANDED_BACK if response is None else _outcome_of(response, name)
        self.finish(self.attempt, outcome)


def _outcome_of(response: pb.ActivityResponse, name: str) -> Outcome:
    if (failure := _failure_in(response)) is not None:
        ending = Ending.FAILED_FOR_GOOD if failure.isNonRetriable else Ending.FAILED
        return Outcome(ending, wire.stored_failure(failure))
    try:
        return Outcome(Ending.RETURNED, wire.stored_payload(response.result, f'result of "{name}"'))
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
                    request = _TurnRequest(self.sdk, instances, instance, turn)
                    offers.append(request.offer(self.streams_history))
                    continue
            except Exception as error:
                outcome = _stalled(instance, error)
            instances.turned(instance, outcome)
        self.sdk.stream.offer(offers)


class _TurnRequest(NamedTuple):
    """An orchestration's turn that awaits its answer."""

    sdk: _Sdk
    instances: Instances[SdkHistory]
    instance: Instance[SdkHistory]
    turn: SdkTurn

    def offer(self, streams_history: bool) -> Offer:
        is_long = self.instance.size > wire.PAGE_BYTES
        item = self.turn.request(streams_history=streams_history and is_long)
        return Offer((self.instance.claim.instance_id, None), item, self.sdk.answer_to(self))

    def on_answer(self, answer: pb.OrchestratorResponse | Unanswered) -> None:
        instance, identity = self.instance, self.instance.execution.identity
        if isinstance(answer, pb.OrchestratorResponse) and answer.requiresHistory:
            answer = Unanswered.ABANDONED  # it has decided nothing
        route = Route("orchestration", identity.name, identity.version)
        outcome: Turn | str | None = None
        if (response := self.sdk.accepted(route, answer)) is not None:
            try:
                outcome = self.turn.answered(response)
            except Exception as error:
                outcome = _stalled(instance, error)
            if self.turn.unread:
                instance.leave_unread(self.turn.unread)
        self.instances.turned(instance, outcome)


def _stalled(instance: Instance[SdkHistory], error: Exception) -> str:
    instance.error = error
    return f"The gateway could not take a turn: {error!r}"


class _RemoteEntities(NamedTuple):
    """Runs entities in the SDK's worker."""

    sdk: _Sdk

    def start(self, works: list[EntityWork]) -> None:
        offers, callers = [], self.sdk.connection.origins
        for work in works:
            first_batch = work._replace(mail=operations.batch_from(work.mail))
            request = _EntityRequest(self.sdk, first_batch, callers)
            if work.mail:
                offers.append(request.offer())
            else:
                request.end(Turn(output=work.claim.payload))
        self.sdk.stream.offer(offers)


class _EntityRequest(NamedTuple):
    """A batch of an entity's operations that awaits its answer."""

    sdk: _Sdk
    work: EntityWork
    callers: dict[int, events.Origin]

    def offer(self) -> Offer:
        claim = self.work.claim
        item = operations.request(claim, self.work.mail, self.callers, datetime.now(UTC))
        return Offer((claim.instance_id, None), item, self.sdk.answer_to(self))

    def on_answer(self, answer: pb.EntityBatchResult | Unanswered) -> None:
        hosted, claim, _, mail = self.work
        if (result := self.sdk.accepted(Route("entity", hosted.name, ""), answer)) is None:
            self.end(None)
            return
        if result.HasField("failureDetails") or not result.results:
            self.end(f"It ran no operation. {result.failureDetails.errorMessage}")
            return
        try:
            self.end(operations.answered(claim, mail, result))
        except (InvalidArgumentError, LimitExceededError) as error:
            if len(mail) == 1:
                self.end(operations.rolled_back(claim, mail[0], error))
            else:  # the operation to blame comes to stand alone
                half = self.work._replace(mail=mail[: len(mail) // 2])
                self.sdk.stream.offer([self._replace(work=half).offer()])

    def end(self, outcome: Turn | str | None) -> None:
        self.sdk.post(EntityTurnEnded(self.work.claim, self.work.token, outcome))
