"""The exchange loop: report all that has finished, claim for the free slots, and again.

One thread runs it and owns all its state. Other threads reach it through its queue. A batch is
whatever gathered while the last call ran, so an idle worker answers at once. A busy one takes
turns while the server works on the last batch.
"""

import math
import time
from collections.abc import Callable, Container
from datetime import timedelta
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from dtpg.model import history
from dtpg.model.errors import DatabaseError, DatabaseUnavailableError
from dtpg.model.exchange import (
    Batch,
    ClaimedActivity,
    ClaimedTurn,
    Head,
    Message,
    Reply,
    Report,
    SdkOptions,
    decode_activities,
    decode_claimed_turns,
)
from dtpg.model.filters import Kind
from dtpg.model.leases import Declared
from dtpg.store.errors import LeaseLostError
from dtpg.worker.activities.attempts import Attempt
from dtpg.worker.activities.running import Activities
from dtpg.worker.hosting.registry import Hosted, Registry
from dtpg.worker.ledger import Budget
from dtpg.worker.orchestrations.entities import Entities
from dtpg.worker.orchestrations.failure_log import log_unconfirmed_failure
from dtpg.worker.orchestrations.history_loader import HistoryLoader
from dtpg.worker.orchestrations.instances import Instances
from dtpg.worker.orchestrations.turns import Turns
from dtpg.worker.scheduler.connection import SchedulerConnection
from dtpg.worker.scheduler.cursors import Cursors
from dtpg.worker.scheduler.maintenance import Maintenance
from dtpg.worker.scheduler.outbox import Entry, Notice, Outbox, Outcome, TurnEntry
from dtpg.worker.scheduler.planner import Capacity, SlotPlanner
from dtpg.worker.scheduler.refusals import Isolated, Refusals
from dtpg.worker.scheduler.sender import BatchSender, InFlight

_LONGEST_WAIT = 60.0
_SLICE_SECONDS = 0.025
_GLANCE_SECONDS = 0.001
"""How often a busy worker looks whether the reply has come."""
_WORTH_SPLITTING = 200


class Loop:
    """A subclass says where the code runs, by setting these four."""

    _instances: Instances[Any]
    _entities: Entities
    activities: Activities
    turns: Turns[Any]

    def __init__(
        self,
        connection: SchedulerConnection,
        registry: Registry,
        declared: Declared,
        capacity: Capacity,
    ) -> None:
        self._connection, self._registry, self._capacity = connection, registry, capacity
        self._inbound: SimpleQueue[Attempt | Head | Callable[[], object]] = SimpleQueue()
        self._post = self._inbound.put
        self._outbox = Outbox()
        self._cursors = Cursors()
        self._maintenance = Maintenance()
        self._planner = SlotPlanner(
            declared, self._cursors, sorted({h.name for h in registry if h.is_transactional})
        )
        self._budget = Budget(connection.settings.payload_budget_mib * 1024 * 1024)
        self._refusals = Refusals(self._outbox, self._maintenance, self._stall)
        self._sender = BatchSender(connection, self._outbox, self._refusals, self._settle)
        self._history_loader = HistoryLoader(self._budget, self._sender.read_histories)
        self._clock = (history.UNSTAMPED, 0.0)
        """The database's time at a monotonic one."""
        self._is_abandoned = self._is_waiting = False
        self.busy_at = time.monotonic()

    # From other threads

    def heard_of_work(self, head: Head) -> None:
        self._post(head)

    def heard_of_mail(self, keys: list[int]) -> None:
        self._post(partial(self._instances.expect_mail, keys))

    def heard_of_listening(self, is_listening: bool) -> None:
        self.turns.hears_of_mail = is_listening

    def heard_of_maintenance(self) -> None:
        self._post(partial(self._maintenance.expect, 0))

    def heard_beat(self, heads: list[Head] | None, due_in: float) -> None:
        self._post(partial(self._take_in_beat, heads, due_in))

    def heard_of_lost_lease(self) -> None:
        self._post(self._rejoin_soon)

    def wake(self) -> None:
        self._post(lambda: None)

    def is_idle(self) -> bool:
        """Whether it holds nothing, and has asked for all the work that it has heard of."""
        return (
            self._is_waiting
            and self._inbound.empty()
            and self._sender.in_flight is None
            and self._planner.next_change(time.monotonic()) is None
            and self.is_empty_handed()
        )

    def stop_claiming(self) -> None:
        self._post(partial(setattr, self._planner, "is_open", False))

    def abandon(self) -> None:
        """End without waiting for what is still running."""
        self._is_abandoned = True
        self.stop_claiming()

    def close(self) -> None:
        """Once the loop has ended, unwind the suspended orchestrators."""
        if self._sender.in_flight is not None:
            self._connection.disconnect()
        self._forget_turns()

    def is_empty_handed(self) -> bool:
        return not (
            self.activities.held or self._instances.held or self._entities.running or self._outbox
        )

    # In the loop's thread

    def run(self) -> None:
        """Serve until claiming has stopped and nothing is held."""
        wait = 0.0
        while not self._is_abandoned and not self._is_done():
            if wait > 0 or not self._inbound.empty():
                self._is_waiting = wait > 0
                self._receive(wait)
                self._is_waiting = False
            try:
                wait = self._round() if self._sender.in_flight is None else self._await_reply()
            except (DatabaseUnavailableError, LeaseLostError, DatabaseError) as error:
                self._sender.lose_touch(error)
                self._forget_turns()
                wait = 0.0

    def _is_done(self) -> bool:
        return (
            not self._planner.is_open and self._sender.in_flight is None and self.is_empty_handed()
        )

    def _receive(self, wait: float) -> None:
        inbound, lease, name = self._inbound, self._connection.lease, self._connection.name
        while True:
            try:
                found = inbound.get(timeout=max(wait, 0))
            except Empty:
                return
            if type(found) is Attempt:
                self._budget.count_result(found)
                self._instances.finish(found, lease.worker_id, name)
            elif type(found) is Head:
                self._cursors.add(found)
            elif callable(found):
                found()
            if inbound.empty():
                return

    def _round(self) -> float:
        """Do what can be done now, and return how long there will be nothing more."""
        sender, instances, planner = self._sender, self._instances, self._planner
        now = time.monotonic()
        if sender.rejoin_at is not None and now >= sender.rejoin_at:
            self._forget_turns()
            sender.rejoin([attempt.report() for attempt in self.activities.held])
        elif not self._connection.is_connected:
            return 0.0 if self._is_done() else (sender.rejoin_at or 0) - now
        if self._connection.pending_call is not None:
            self._connection.run_pending_call()
        if (put_off := self._outbox.next_due()) is not None and put_off <= now:
            sender.report_apart([self._outbox.take_put_off()])

        hold_ends = instances.end_sticky_waits(now if planner.is_open else math.inf)
        if instances.has_work() and self._outbox.has_room_for_turns():
            self._history_loader.load(instances)
            # Of many, half are left for while the server is busy with the other half.
            waiting, ready = len(instances.runnable), len(self._outbox)
            most = waiting if waiting + ready < _WORTH_SPLITTING else (waiting - ready + 1) // 2
            self.turns.run_slice(self._turn_start(), _SLICE_SECONDS, most)
            now = time.monotonic()

        is_sweep_due = now >= self._maintenance.due_at and planner.is_open
        may_claim = self._cursors or planner.passed_over
        may_call = is_sweep_due or self._outbox or may_claim or instances.with_mail
        if may_call:
            isolated = self._refusals.next_isolated(is_sweep_due, self._cursors, now)
            if (isolated and self._call_isolated(isolated, now)) or self._call(is_sweep_due, now):
                return 0.0
        if instances.runnable:  # too few for a share, beside entries that are put off
            self.turns.run_slice(self._turn_start(), _SLICE_SECONDS, len(instances.runnable))
            return 0.0
        if instances.has_work() or self._is_done() or self._outbox.has_ready():
            return 0.0
        sweep = self._maintenance.due_at if planner.is_open else None
        moments = (
            hold_ends,
            self._outbox.next_due(),
            sweep,
            sender.rejoin_at,
            planner.next_change(now),
        )
        return min([_LONGEST_WAIT, *(moment - now for moment in moments if moment is not None)])

    def _call_isolated(self, isolated: Isolated, now: float) -> bool:
        batch = self._sender.batch_of([])
        if isolated != "claim":
            batch.sweep, batch.chore = True, isolated
            self._sender.send([], batch)
        elif not self._send([], batch, now):
            return False
        self._refusals.sent_isolated(isolated)
        return True

    def _call(self, is_sweep_due: bool, now: float) -> bool:
        entries = self._outbox.take()
        if self._budget.entities:
            self._uncount_entities(entries)
        if self._refusals.losses:
            entries = self._refusals.without_suspects(entries)
        batch = self._sender.batch_of(entries)
        batch.sweep |= is_sweep_due and not self._refusals.is_sweep_split
        if self._instances.with_mail:
            batch.mail = self._instances.take_mail_keys()
        return self._send(entries, batch, now)

    def _send(self, entries: list[Entry], batch: Batch, now: float) -> bool:
        """Add the claims and send the batch, unless there is nothing to report or to ask for."""
        instances = self._instances
        unbegun = sum(instance.turns == 0 for instance in instances.runnable)
        is_empty_handed = not entries and self.is_empty_handed()
        room = self._budget.room(instances.large.values())
        self._planner.ask(batch, self._free(entries), room, unbegun, is_empty_handed, now)
        self._refusals.throttle.apply(batch, now)
        if not (entries or batch.wanted or batch.mail or batch.sweep):
            return False
        self._cursors.asked(batch.wanted)
        self._sender.send(entries, batch)
        return True

    def _uncount_entities(self, entries: list[Entry]) -> None:
        for entry in entries:
            self._budget.entities.pop(entry.subject()[0], None)

    def _await_reply(self) -> float:
        instances = self._instances
        may_fold = bool(instances.held) and len(self.activities.held) >= _WORTH_SPLITTING
        may_work = (instances.runnable or may_fold) and self._outbox.has_room_for_turns()
        if may_work and not self._connection.has_reply():
            if not instances.runnable:
                return _GLANCE_SECONDS / 2
            self.turns.run_slice(self._turn_start(), _GLANCE_SECONDS, len(instances.runnable))
        else:
            self._sender.collect()
        return 0.0

    def _turn_start(self) -> history.OrchestratorStartedEvent:
        then, read_at = self._clock
        now = then + timedelta(seconds=time.monotonic() - read_at)
        return history.OrchestratorStartedEvent(
            self._connection.name, self._connection.lease.worker_id, timestamp=now
        )

    def _free(self, entries: list[Entry]) -> Capacity:
        """The slots that are free once these entries have committed."""
        orchestrations, activities, entities, transactions = self._capacity
        if self._outbox.large:  # an entity's slot is free as soon as its turn has run
            entities -= self._outbox.large_entity_turns()
        if self._outbox.next_due() is not None:  # so that refused outcomes leave room for others
            activities += min(self._outbox.refused_outcomes(), activities)
        for entry in entries:
            activities += len(entry.attempts)
            if type(entry) is TurnEntry and entry.instance is not None:
                orchestrations += not (entry.turn.keep or entry.instance.is_dropped)
        return Capacity(
            orchestrations - len(self._instances.held),
            activities - len(self.activities.held),
            entities - self._entities.running,
            transactions - len(self.activities.in_transactions),
        )

    def _stall(self, entry: TurnEntry, reason: str) -> None:
        for attempt in entry.attempts:
            self._outbox.add(Outcome(attempt))
        if entry.instance is not None:
            self._instances.stall(entry.instance, reason)
            self._instances.unload(entry.instance)
        else:
            key = entry.turn.key
            self._instances.stalls.log(key, f"The entity with key {key}", reason)
            self._outbox.add(Notice("stalls", Report(key, 0, 0, entry.turn.token, reason)))

    def _settle(self, in_flight: InFlight, reply: Reply | None) -> None:
        entries, batch = in_flight
        self._cursors.answered(batch.wanted, None if reply is None else reply.claims or [])
        if reply is None:
            if batch.sweep:
                self._refusals.swept(0, progressed=False)
            return
        now = time.monotonic()
        self._clock = (reply.now, now)
        attempts: list[Attempt] = []
        rejected, held = set(reply.rejected or ()), self.activities.held
        for entry in entries:
            if type(entry) is TurnEntry and entry.instance is not None:
                if (entry.turn.key, entry.turn.token) in rejected:
                    for attempt in entry.attempts:
                        self._outbox.add(Outcome(attempt))
                    self._instances.give_back(entry.instance)
                    continue
                if entry.turn.calls:
                    attempts += self._kept_calls(entry.instance.claim, entry, reply)
                self._instances.committed(entry.instance, entry.turn, now)
            for attempt in entry.attempts:
                del held[attempt]

        if self._instances.stalls.reasons:
            self._instances.stalls.forget(turn.key for turn in batch.turns)
        if self._budget.attempts:
            self._budget.keep_only(held)

        attempts += self._take_claims(reply, batch.slots.largest if batch.slots else (), now)
        if attempts:
            self._budget.count_inputs(attempts)
            self.activities.start(attempts)
        if batch.sweep:
            self._refusals.swept(reply.due_in or 0, bool(reply.progressed))
        if reply.due_in is not None and (entries or not batch.sweep):
            self._maintenance.expect(reply.due_in)
        if reply.limited_for is not None:
            self._maintenance.expect(reply.limited_for)  # a sweep offers limited queues again
        if entries or not self.is_empty_handed():
            self.busy_at = now

    def _kept_calls(self, of: ClaimedTurn, entry: TurnEntry, reply: Reply) -> list[Attempt]:
        refused = reply.refused or ()
        return [
            Attempt(
                self._registry.find("activity", call.name, call.version),
                ClaimedActivity(
                    0,
                    of.key,
                    of.execution,
                    call.task,
                    of.instance_id,
                    of.request_id,
                    of.trace,
                    call.input,
                    context=call.options.context if type(call.options) is SdkOptions else None,
                ),
                reply.token,
            )
            for call in entry.turn.calls
            if call.mine and (of.key, call.task) not in refused
        ]

    def _take_claims(self, reply: Reply, small_only: Container[Kind], now: float) -> list[Attempt]:
        attempts: list[Attempt] = []
        entities: dict[int, tuple[Hosted, ClaimedTurn, list[Message]]] = {}
        for claims in reply.claims or ():
            if is_small := claims.kind in small_only:
                self._planner.pass_over(claims)
            if len(claims.items) <= len("[]"):
                continue
            hosted = self._registry.find(claims.kind, claims.name, claims.version)
            self._planner.claimed(claims, now)
            if claims.kind == "activity":
                attempts += [
                    Attempt(hosted, item, reply.token, reply.now)
                    for item in decode_activities(claims.items)
                ]
                continue
            for claim in decode_claimed_turns(claims.items):
                if claims.kind == "entity":
                    entities[claim.key] = (hosted, claim, [])
                else:
                    self._instances.claimed(hosted, claims.version, claim, reply.token, is_small)
        for message in reply.mail or ():
            if message.key in entities:
                entities[message.key][2].append(message)
            else:
                self._instances.receive(message)
        if entities:
            for _, claim, mail in entities.values():
                self._budget.count_entity(claim, mail)
            self._entities.start(list(entities.values()), reply.token)
        return attempts

    def _take_in_beat(self, heads: list[Head] | None, due_in: float) -> None:
        if heads is not None:
            self._cursors.saw(heads)
        self._maintenance.notice(due_in)
        self._instances.cache.expire(time.monotonic())
        for attempt in self.activities.running():
            if (details := attempt.heartbeat) is not attempt.saved_heartbeat:
                attempt.saved_heartbeat = details
                self._outbox.add(Notice("heartbeats", attempt.report(details)))

    def _rejoin_soon(self) -> None:
        self._sender.rejoin_at = self._sender.rejoin_at or time.monotonic()

    def _forget_turns(self) -> None:
        if (in_flight := self._sender.in_flight) is not None:
            self._cursors.answered(in_flight.batch.wanted, None)
        for entry in self._sender.last_call.entries if self._sender.last_call else ():
            if isinstance(entry, TurnEntry) and entry.instance is not None and entry.turn.failure:
                execution = entry.instance.execution
                log_unconfirmed_failure(execution.identity, entry.turn.failure, execution.ending)
        self._instances.drop_all()
        entries = self._sender.take_back()
        self._uncount_entities(entries)
        for entry in entries:
            if isinstance(entry, TurnEntry) and entry.instance is not None:
                self._instances.unload(entry.instance)
