"""The exchange loop: report all that has finished, claim for the free slots, and again.

A batch is whatever gathered while the last call ran, so an idle worker answers at once. A busy one
takes turns while the server works on the last batch. The loop listens on the connection that it
calls on, so a notification crosses no thread.

One thread at a time runs the loop, and owns it and all that it makes. Only this crosses threads:

- In: the messages of messages.py, by `post`.
- Out, to executors: attempts and entities' work. An attempt's `Control` stays shared. A turn that
  runs long keeps its instance's execution until it posts `TurnEnded`.
- Out, to the heartbeat and the supervisor: `running_attempts`, `is_idle` and `busy_at`, which only
  read.
"""

import math
import time
from collections import deque
from collections.abc import Container, Mapping
from datetime import timedelta
from typing import Any, assert_never

from dtpg.model import history, limits
from dtpg.model.errors import DatabaseError, DatabaseUnavailableError
from dtpg.model.exchange import (
    Batch,
    Call,
    ClaimedTurn,
    Cursor,
    Invocation,
    Reply,
    Report,
    SdkOptions,
    Turn,
    decode_activities,
    decode_claimed_turns,
)
from dtpg.model.filters import Kind
from dtpg.model.leases import Declared
from dtpg.store.errors import LeaseLostError
from dtpg.worker import messages
from dtpg.worker.activities.attempts import Attempt
from dtpg.worker.activities.batcher import Batcher
from dtpg.worker.activities.executors import Activities
from dtpg.worker.hosting.registry import Registry
from dtpg.worker.hosting.slot_groups import CONNECTIONS
from dtpg.worker.ledger import SMALL_BYTES, Capacity, Ledger
from dtpg.worker.messages import InboundQueue, Signal
from dtpg.worker.orchestrations.entities import EntityExecutor, EntityWork
from dtpg.worker.orchestrations.failure_log import log_unconfirmed_failure
from dtpg.worker.orchestrations.history_loader import HistoryLoader
from dtpg.worker.orchestrations.instances import Instances, InstanceTurn, State, TurnExecutor
from dtpg.worker.pools import Threads
from dtpg.worker.scheduler.connection import SchedulerConnection
from dtpg.worker.scheduler.cursors import Cursors
from dtpg.worker.scheduler.listener import Listener
from dtpg.worker.scheduler.maintenance import Maintenance
from dtpg.worker.scheduler.outbox import EntityTurn, Entry, InFlight, Notice, TurnEntry
from dtpg.worker.scheduler.planner import SlotPlanner
from dtpg.worker.scheduler.recovery import Recovery
from dtpg.worker.sealing.inbound import Opener
from dtpg.worker.sealing.outbound import outbox_for
from dtpg.worker.standby import Standby

_LONGEST_WAIT = 60.0
_SLICE_SECONDS = 0.025
"""How long the loop takes turns before it looks at its messages again."""
_GLANCE_SECONDS = 0.001
"""How often a busy worker looks whether the reply has come."""
_WORTH_SPLITTING = 40
"""So many turns make two batches: the worker prepares one while the server commits the other."""


class Loop:
    """Moves work between the scheduler and the executors that it is given."""

    def __init__(
        self,
        connection: SchedulerConnection,
        registry: Registry,
        declared: Declared,
        capacity: Capacity,
        inbound: InboundQueue,
        turns: TurnExecutor[Any],
        activities: Activities,
        entities: EntityExecutor,
        standby: Standby | None = None,
        batchers: Mapping[str, Batcher] | None = None,
    ) -> None:
        self._standby = standby
        self._connection, self._registry = connection, registry
        self._turns, self._activities, self._entities = turns, activities, entities
        self._inbound, self.post = inbound, inbound.put
        budget = connection.settings.payload_budget_mib * 1024 * 1024
        self._ledger = Ledger(capacity, budget, batchers or {})
        self._sealing_threads = Threads()
        self._outbox = outbox_for(connection, self._sealing_threads, self.post)
        self._cursors, self._maintenance = Cursors(), Maintenance()
        transactional = sorted({hosted.name for hosted in registry if hosted.is_transactional})
        self._planner = SlotPlanner(declared, self._cursors, transactional)
        self._instances = Instances(turns, self._outbox, self._ledger, self._planner)
        self._opener = Opener(
            connection,
            self._instances,
            activities,
            entities,
            self._outbox,
            self._ledger,
            self._sealing_threads,
            self.post,
        )
        self._recovery = Recovery(connection, self._outbox, self._settle, self._stall)
        self._histories = HistoryLoader(
            self._instances, self._ledger, self._recovery.read_histories
        )
        self._listener = Listener(self._handle, connection.looks.put)
        self._ended: deque[object] = deque()
        """Instances that are freed one by one as others are claimed. Made and freed in batches
        instead, they set off the cycle collector, which took a tenth of a busy worker's time."""
        self._borrow: messages.Borrow | None = None
        self._clock = (history.UNSTAMPED, 0.0)
        """The database's time at a monotonic one."""
        self._is_abandoned = self._is_idle = False
        self.busy_at = time.monotonic()
        """When it last held or reported anything."""

    def is_idle(self) -> bool:
        """From any thread: whether it holds nothing, and has asked for all that it has heard of."""
        return self._is_idle and not self._inbound.messages

    def running_attempts(self) -> list[Attempt]:
        """From any thread: a snapshot."""
        return [one for one in self._ledger.activities.holders.copy() if one.is_running]

    def run(self) -> None:
        """Serve until claiming has stopped and nothing is held."""
        wait = 0.0
        while not self._is_done():
            try:
                self._receive(wait)
                if self._is_abandoned:
                    return
                if self._outbox.in_flight is None:
                    wait = self._round()
                    self._start_jobs(wait)
                else:
                    wait = self._await_reply(self._outbox.in_flight)
            except (DatabaseUnavailableError, LeaseLostError, DatabaseError) as error:
                self._recovery.lose_touch(error)
                self._forget_turns()
                wait = 0.0

    def close(self) -> None:
        """Once `run` has ended, unload the instances."""
        if self._outbox.in_flight is not None:
            self._connection.disconnect()
        self._forget_turns()
        self._outbox.close()
        self._sealing_threads.close()
        self._inbound.close()

    def _is_done(self) -> bool:
        return not (self._planner.is_open or self._outbox.in_flight) and self._is_empty_handed()

    def _is_empty_handed(self) -> bool:
        return self._ledger.is_empty() and not self._outbox

    # Messages

    def _receive(self, wait: float) -> None:
        """The loop's only idle wait: up to that long for a message, and then take in all."""
        inbound, session = self._inbound, self._connection.open_session
        must_wait = (
            wait > 0 and not inbound.messages and not (session and session.has_notifications)
        )
        is_readable = must_wait and inbound.wait(wait, session)
        self._is_idle = False
        while inbound.messages:
            self._handle(inbound.messages.popleft())
        if session is not None:
            if is_readable:
                session.read()
            for channel, payload in session.heard():
                self._listener.hear(channel, payload)

    def _handle(self, message: messages.Inbound) -> None:
        match message:
            case Attempt():
                self._ledger.finished(message)
                connection = self._connection
                self._instances.take_outcome(message, connection.lease.worker_id, connection.name)
            case Cursor():
                self._cursors.add(message)
            case messages.MailAnnounced():
                self._instances.expect_mail(message.keys)
            case messages.EntityTurnEnded():
                self._end_entity_turn(message)
            case messages.Answered():
                message.on_answer(message.answer)
            case messages.BeatAnswered():
                self._take_in_beat(message)
            case messages.TransactionEnded():
                self._ledger.groups[CONNECTIONS].discard(message.attempt)
            case messages.GroupResized():
                self._ledger.resize(message.key, message.slots)
            case messages.TurnEnded():
                self._instances.turned(message.instance, message.outcome)
            case messages.Borrow():
                self._borrow = message
            case Signal():
                self._obey(message)
            case _:
                assert_never(message)

    def _obey(self, signal: Signal) -> None:
        match signal:
            case Signal.STOP_CLAIMING:
                self._planner.is_open = False
            case Signal.ABANDON:
                self._is_abandoned = True
            case Signal.LEASE_LOST:
                self._recovery.rejoin_at = self._recovery.rejoin_at or time.monotonic()
            case Signal.MAINTENANCE_DUE:
                self._maintenance.expect(0)
            case Signal.BATCH_MOVED:
                pass  # the round that follows counts the slots
            case _:
                assert_never(signal)

    def _take_in_beat(self, beat: messages.BeatAnswered) -> None:
        if beat.cursors is not None:
            self._cursors.saw(beat.cursors)
        self._maintenance.notice(beat.due_in)
        self._ended.clear()
        self._instances.note_listening(beat.is_listening)
        if beat.tenants_wait:
            self._instances.end_sticky_claims_if_full()
        self._instances.cache.expire(time.monotonic())
        for report in filter(None, map(Attempt.unsaved_progress, self.running_attempts())):
            self._outbox.add(Notice("heartbeats", report))

    def _end_entity_turn(self, ended: messages.EntityTurnEnded) -> None:
        key, token, outcome = ended.claim.key, ended.token, ended.outcome
        if isinstance(outcome, Turn):
            outcome.key, outcome.token = key, token
            self._outbox.add(EntityTurn(outcome))
            return
        self._ledger.entities.release((key, token))
        if outcome is None:
            self._outbox.add(Notice("releases", Report(key, 0, 0, token)))
        else:
            self._stall_entity(key, token, f"The entity {ended.claim.instance_id}", outcome)

    # Sending

    def _round(self) -> float:
        """Do what can be done now, and return how long there will be nothing more."""
        connection, recovery, instances = self._connection, self._recovery, self._instances
        planner, outbox, now = self._planner, self._outbox, time.monotonic()
        if self._ledger.batches:
            self._ledger.give_slots_to_batches(not planner.is_open, now)
        if recovery.rejoin_at is not None and now >= recovery.rejoin_at:
            self._forget_turns()
            recovery.rejoin([attempt.report() for attempt in self._ledger.activities.holders])
        elif connection.open_session is None:
            return 0.0 if self._is_done() else (recovery.rejoin_at or 0) - now
        if connection.is_direct:
            self._listener.follow(connection.session, connection.lease)
        if (borrow := self._borrow) is not None:
            self._borrow = None
            connection.lend(borrow.beat)
        if (put_off := outbox.next_due()) is not None and put_off <= now:
            self._start_jobs()
            recovery.report_apart([outbox.take_put_off()])

        sticky_until = instances.end_sticky_waits(now if planner.is_open else math.inf)
        if (instances.runnable or instances.behind) and outbox.has_room_for_turns():
            if instances.behind:
                self._start_jobs()
                self._histories.load()
            # Of many, half are left for while the server is busy with the other half.
            waiting, ready = len(instances.runnable), len(outbox)
            most = waiting if waiting + ready < _WORTH_SPLITTING else (waiting - ready + 1) // 2
            if most > 0:
                self._take_turns(_SLICE_SECONDS, most)
            now = time.monotonic()

        maintain_at = self._maintenance.due_at if planner.is_open else math.inf
        is_maintenance_due = now >= maintain_at
        if is_maintenance_due and not outbox.may_maintain:
            self._maintenance.maintained(0, progressed=False)  # in case every job is resting
            self._start_jobs()
            recovery.maintain_apart(now)
            is_maintenance_due, now = False, time.monotonic()
        knows_of_work = instances.with_mail or self._cursors or planner.passed_over
        if outbox or is_maintenance_due or knows_of_work:
            if recovery.throttle.wants_lone_claim and self._send([], Batch(), now):
                return 0.0
            if self._call(is_maintenance_due, now) or outbox.has_ready():
                return 0.0
        if instances.runnable:  # none was taken above if put-off entries outnumber them
            self._take_turns(_SLICE_SECONDS, len(instances.runnable))
            return 0.0
        if instances.behind or self._is_done():
            return 0.0
        connection.ping_if_quiet(now)
        return self._idle_time(now, sticky_until)

    def _idle_time(self, now: float, sticky_until: float | None) -> float:
        ask_at = self._planner.next_change(now)
        wake_at = self._maintenance.due_at if self._planner.is_open else math.inf
        for moment in (sticky_until, ask_at, self._outbox.next_due(), self._recovery.rejoin_at):
            if moment is not None and moment < wake_at:
                wake_at = moment
        for account in self._ledger.batches.values():
            wake_at = min(wake_at, account.batcher.next_change(now))
        self._is_idle = ask_at is None and wake_at > now and self._is_empty_handed()
        return min(wake_at - now, _LONGEST_WAIT)

    def _take_turns(self, seconds: float, most: int) -> None:
        self._start_jobs()
        if self._instances.sealed:
            self._opener.open_instances()
        (then, read_at), connection, now = self._clock, self._connection, time.monotonic()
        started = history.OrchestratorStartedEvent(
            connection.name,
            connection.lease.worker_id,
            timestamp=then + timedelta(0, now - read_at),
        )
        self._turns.run(self._instances, started, now + seconds, most)

    def _call(self, is_maintenance_due: bool, now: float) -> bool:
        entries = self._outbox.take()
        if self._ledger.entities.holders:
            self._release_entities(entries)
        if self._recovery.risky:
            entries = self._recovery.without_risky(entries)
        batch = self._outbox.batch_of(entries)
        batch.maintain |= is_maintenance_due
        if self._instances.with_mail:
            batch.mail = self._instances.take_mail_keys()
        return self._send(entries, batch, now)

    def _send(self, entries: list[Entry], batch: Batch, now: float) -> bool:
        """Add the claims and send the batch, unless there is nothing to report or to ask for."""
        leaving_instances = 0
        leaving: list[Attempt] = []
        for entry in entries:
            leaving += entry.finished
            if type(entry) is InstanceTurn and not entry.turn.sticky:
                leaving_instances += entry.instance.state is State.UNCOMMITTED
        ledger, runnable = self._ledger, self._instances.runnable
        free = ledger.free(leaving_instances, leaving, self._outbox.refused_outcomes(), now)
        unbegun = self._instances.count_unbegun() if runnable else 0
        is_empty_handed = not entries and self._is_empty_handed()
        self._planner.ask(batch, free, ledger.room(), unbegun, is_empty_handed, now)
        self._recovery.throttle.apply(batch, now)
        if not (entries or batch.wanted or batch.mail or batch.maintain):
            return False
        self._cursors.asked(batch.wanted)
        self._outbox.send(entries, batch)
        return True

    def _release_entities(self, entries: list[Entry]) -> None:
        for entry in entries:
            if type(entry) is EntityTurn:
                self._ledger.entities.release((entry.turn.key, entry.turn.token))

    # Replies

    def _await_reply(self, call: InFlight) -> float:
        """Take turns until the reply has come, if there are any to take."""
        instances, session = self._instances, self._connection.session
        self._eager_attempts(call)  # now, while the server is busy
        if instances.runnable:
            if self._outbox.has_room_for_turns() and not session.has_answer():
                self._take_turns(_GLANCE_SECONDS, len(instances.runnable))
                return 0.0
        elif instances.held and len(self._ledger.activities.holders) >= _WORTH_SPLITTING:
            # Many activities are running, so a result may well bring a turn before the reply comes.
            has_reply = self._inbound.wait(_SLICE_SECONDS, session)
            if self._inbound.messages and not has_reply:
                return 0.0
        try:
            self._settle(*self._outbox.receive())
        except DatabaseError as error:
            self._recovery.refused(error)
        return 0.0

    def _settle(self, call: InFlight, reply: Reply | None) -> None:
        entries, batch = call.entries, call.batch
        self._cursors.answered(batch.wanted, None if reply is None else reply.claims or [])
        if reply is None:
            if batch.maintain:
                self._maintenance.maintained(0, progressed=False)
            return
        now = time.monotonic()
        self._clock = (reply.now, now)
        self._recovery.committed(entries)
        attempts, has_reported = self._granted(call, reply), bool(entries)
        self._take_commits(entries, reply, now)
        entries.clear()  # so that only `_ended` keeps the ended instances
        if self._instances.stalls.reasons:
            self._instances.stalls.forget(turn.key for turn in batch.turns)
        if reply.claims or reply.mail:
            attempts += self._take_claims(reply, batch.slots.largest if batch.slots else (), now)
        if attempts:
            self._ledger.started(attempts)
            start = self._opener.start_activities if reply.has_envelopes else self._activities.start
            start(attempts)
        if batch.maintain:
            self._maintenance.maintained(reply.due_in or 0, bool(reply.progressed))
        if reply.due_in is not None and (has_reported or not batch.maintain):
            self._maintenance.expect(reply.due_in)
        if reply.limited_for is not None:
            self._maintenance.expect(reply.limited_for)  # maintenance offers limited queues again
        if has_reported or not self._is_empty_handed():
            self.busy_at = now

    def _start_jobs(self, idle_for: float = 0.0) -> None:
        """Start the threaded activities: after a round, and before any slow part of one."""
        if self._standby is not None and self._standby.jobs:
            self._standby.start_jobs(idle_for, self._connection.open_session)

    def _take_commits(self, entries: list[Entry], reply: Reply, now: float) -> None:
        """Let go of what has committed."""
        rejected = set(reply.rejected) if reply.rejected else None
        for entry in entries:
            if type(entry) is InstanceTurn:
                if rejected and (entry.turn.key, entry.turn.token) in rejected:
                    self._instances.give_back(entry.instance, entry.finished)
                    continue
                self._instances.committed(entry, now)
                if entry.turn.status and entry.instance.size <= SMALL_BYTES:
                    self._ended.append(entry.instance)
            for attempt in entry.finished:
                self._ledger.recorded(attempt)

    def _eager_attempts(self, call: InFlight) -> list[Attempt]:
        """Those that the batch's turns ask for. They have no token until the reply has come."""
        if call.eager is None:
            call.eager = [
                self._attempt_at(asked, entry.instance.claim)
                for entry in call.entries
                if type(entry) is InstanceTurn
                for asked in entry.turn.calls
                if asked.eager
            ]
        return call.eager

    def _attempt_at(self, call: Call, claim: ClaimedTurn) -> Attempt:
        invocation = Invocation(
            claim.key,
            claim.execution,
            call.task,
            claim.instance_id,
            claim.request_id,
            claim.trace,
            call.input,
        )
        invocation.tenant = claim.tenant
        if (options := call.options) is not None:
            invocation.tenant = options.tenant or claim.tenant
            if type(options) is SdkOptions:
                invocation.context = options.context
        hosted = self._registry.find("activity", call.name, call.version)
        return Attempt(invocation, hosted, call.version, token=0)

    def _granted(self, call: InFlight, reply: Reply) -> list[Attempt]:
        """The eager attempts that the scheduler has allowed."""
        attempts = self._eager_attempts(call)
        if reply.rejected or reply.refused:
            keys, tasks = {key for key, _ in reply.rejected or ()}, set(reply.refused or ())
            attempts = [
                one
                for one in attempts
                if (key := one.invocation.key) not in keys
                and (key, one.invocation.task) not in tasks
            ]
        for attempt in attempts:
            attempt.token = reply.token
        return attempts

    def _take_claims(self, reply: Reply, small_only: Container[Kind], now: float) -> list[Attempt]:
        """Hand out the claimed turns and the mail. Returns the claimed activities."""
        attempts: list[Attempt] = []
        entities: dict[int, EntityWork] = {}
        for claims in reply.claims or ():
            if is_small := claims.cursor.kind in small_only:
                self._planner.pass_over(claims.cursor)
            if len(claims.items) <= len("[]"):
                continue
            self._planner.claimed(claims, now)
            hosted = self._registry.find(claims.cursor.kind, claims.cursor.name, claims.version)
            if claims.cursor.kind == "activity":
                version, is_suspect = claims.version, claims.cursor.is_suspect
                for invocation in decode_activities(claims.items):
                    attempts.append(
                        Attempt(invocation, hosted, version, reply.token, reply.now, is_suspect)
                    )
                    if invocation.was_cancelled:
                        attempts[-1].control.cancel()
                continue
            claimed = decode_claimed_turns(claims.items)
            if reply.has_envelopes:
                self._instances.sealed.update([claim.key for claim in claimed])
            for claim in claimed:
                claim.is_suspect = claims.cursor.is_suspect
                if claims.cursor.kind == "entity":
                    entities[claim.key] = EntityWork(hosted, claim, reply.token, [])
                    continue
                if self._ended:
                    self._ended.popleft()
                self._instances.claimed(hosted, claims.version, claim, reply.token, is_small)
        if reply.has_envelopes and reply.mail:
            self._instances.sealed.update([message.key for message in reply.mail])
        for message in reply.mail or ():
            if message.key in entities:
                entities[message.key].mail.append(message)
            else:
                self._instances.receive(message)
        if entities:
            for key, work in entities.items():
                size = len(work.claim.payload or "") + sum(len(m.payload or "") for m in work.mail)
                self._ledger.entities.hold((key, work.token), size)
            self._instances.sealed -= entities.keys()
            start = self._opener.start_entities if reply.has_envelopes else self._entities.start
            start(list(entities.values()))
        return attempts

    # Faults

    def _stall(self, entry: TurnEntry, reason: str) -> None:
        if isinstance(entry, InstanceTurn):
            self._instances.give_back(entry.instance, entry.finished, stall=reason)
        else:
            key = entry.turn.key
            self._stall_entity(key, entry.turn.token, f"The entity with key {key}", reason)

    def _stall_entity(self, key: int, token: int, subject: str, reason: str) -> None:
        self._instances.stalls.log(key, subject, reason)
        self._outbox.add(Notice("stalls", Report(key, 0, 0, token, limits.storable_text(reason))))

    def _forget_turns(self) -> None:
        """Whatever did not commit is claimed and taken again."""
        if (call := self._outbox.in_flight) is not None:
            self._cursors.answered(call.batch.wanted, None)
        for entry in call.entries if call else ():
            if isinstance(entry, InstanceTurn) and entry.turn.failure:
                identity = entry.instance.execution.identity
                log_unconfirmed_failure(identity, entry.turn.failure, entry.ending)
        self._instances.drop_all()
        self._release_entities(self._outbox.keep_only_outcomes())
