"""Seals what a worker reports, as the last step before it is sent."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from dtpg.model.envelopes import TRACE, reference_in
from dtpg.model.errors import DatabaseUnavailableError, DtpgError
from dtpg.model.exchange import Batch, Refusal, Reply, Report
from dtpg.model.limits import storable_text
from dtpg.model.payload_fields import converted, converted_live_turn
from dtpg.worker.activities.attempts import Attempt
from dtpg.worker.log_limit import LogLimit
from dtpg.worker.messages import Answered, Post
from dtpg.worker.orchestrations.instances import InstanceTurn
from dtpg.worker.pools import Threads
from dtpg.worker.scheduler.connection import SchedulerConnection
from dtpg.worker.scheduler.outbox import (
    MOST_TURN_BYTES,
    Entry,
    InFlight,
    Notice,
    Outbox,
    OutcomeEntry,
    Subject,
    TurnEntry,
)

logger = logging.getLogger("dtpg.payloads")

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 2.0

Sealed = dict[str | None, str | None]
"""What is stored for each of an entry's payloads."""


class SealingOutbox(Outbox):
    """The outbox of a worker that has keys, a codec or a payload store.

    Entries stay plain, since eager activities and the log read them, and a sealed copy is sent.
    An entry whose sealing may block is sealed in a thread first, for as long as that takes.
    """

    def __init__(self, connection: SchedulerConnection, threads: Threads, post: Post) -> None:
        super().__init__(connection)
        self._sealer, self._threads, self._post = connection.sealer, threads, post
        self._sealing: set[Entry] = set()
        """Those in threads. A thread gives up on one that has left."""
        self._last_heartbeats: dict[Subject, Entry] = {}
        """Those in threads, at most one for each activity."""
        self._next_heartbeats: dict[Subject, Entry] = {}
        """The newest that waits for each of them."""
        self._log_limit = LogLimit()

    def __bool__(self) -> bool:
        return bool(self._sealing) or super().__bool__()

    def add(self, entry: Entry) -> None:
        if not self._sealer.may_ever_block:
            Outbox.add(self, entry)
            return
        subject, may_block = entry.subject(), self._may_block(entry)
        is_heartbeat = isinstance(entry, Notice) and entry.section == "heartbeats"
        if subject in self._last_heartbeats:
            if is_heartbeat and may_block:  # if it replaced the older, none might ever be stored
                self._next_heartbeats[subject] = entry
                return
            self._sealing.discard(self._last_heartbeats.pop(subject))  # or it could overtake this
            self._next_heartbeats.pop(subject, None)
        if not may_block:
            Outbox.add(self, entry)
            return
        if is_heartbeat:
            self._last_heartbeats[subject] = entry
        self._seal_apart(entry, super().add)

    def put_off(self, entry: Entry, rest: float = 0.0) -> None:
        """An outcome is kept for any length of time, which its uploads' leases are not."""
        if isinstance(entry, OutcomeEntry) and self._may_block(entry):
            self._settle(entry)
            self._seal_apart(entry, partial(super().put_off, rest=rest))
        else:
            super().put_off(entry, rest)

    def _may_block(self, entry: Entry) -> bool:
        if isinstance(entry, Notice) and entry.section in ("releases", "refusals"):
            return False
        # A turn's size leaves out the payloads that wait in files.
        return self._sealer.may_block(entry.size) or (
            self._sealer.store is not None
            and isinstance(entry, TurnEntry)
            and TRACE in (entry.turn.events or "")
        )

    def has_room_for_turns(self) -> bool:
        waiting = sum(entry.size for entry in self._sealing if isinstance(entry, TurnEntry))
        return waiting < MOST_TURN_BYTES and super().has_room_for_turns()

    def refused_outcomes(self) -> Sequence[Attempt]:
        delayed = [e.attempt for e in self._sealing if type(e) is OutcomeEntry and e.is_refused]
        return [*delayed, *super().refused_outcomes()]

    def keep_only_outcomes(self) -> list[Entry]:
        """An outcome that is being sealed has not been sent, and simply goes on."""
        dropped = [entry for entry in self._sealing if type(entry) is not OutcomeEntry]
        self._sealing.difference_update(dropped)
        self._last_heartbeats.clear()
        self._next_heartbeats.clear()
        self.untried.append(dropped)
        entries = super().keep_only_outcomes()
        for entry in entries:
            self._settle(entry)
        return entries

    def close(self) -> None:
        self._sealing.clear()

    def receive(self) -> tuple[InFlight, Reply]:
        call, reply = super().receive()
        if self._sealer.store is not None:
            for entry in call.entries:
                self._settle(entry)
        return call, reply

    def _settle(self, entry: Entry) -> None:
        if entry.sealed and self._sealer.store is not None:
            self._sealer.store.settle(filter(None, map(reference_in, entry.sealed.values())))

    def _as_stored(self, entries: list[Entry], batch: Batch) -> Batch:
        if not entries:
            return batch
        ready: dict[Subject, Sealed] = {}
        for entry in entries:
            if entry.sealed is not None:
                ready.setdefault(entry.subject(), {}).update(entry.sealed)
            elif type(entry) is InstanceTurn and (instance := entry.instance).envelopes:
                ready[entry.turn.key, 0], instance.envelopes = instance.envelopes, None
        may_block = self._sealer.may_ever_block
        return _sealed_copy(batch, self._seal_at_once if may_block else self._sealer.seal, ready)

    def _seal_at_once(self, text: str | None) -> str | None:
        if self._sealer.blocks_to_seal(text):
            # The loop must never wait for a codec or the store. Rejoining seals all anew.
            raise DatabaseUnavailableError("A report changed while it was sealed.")
        return self._sealer.seal(text)

    def _seal_apart(self, entry: Entry, then: Callable[[Entry], object]) -> None:
        self._sealing.add(entry)
        entry.add_to(part := Batch())
        self._threads.submit([partial(self._keep_trying, entry, part, then)])

    def _keep_trying(self, entry: Entry, part: Batch, then: Callable[[Entry], object]) -> None:
        sealed: Sealed = {}
        pause = 0.0
        while entry in self._sealing:
            try:
                _sealed_copy(part, self._sealer.seal, {entry.subject(): sealed})
            except Exception as error:  # an entry that never came back would keep its claim
                if self._log_limit.allows():
                    is_own = isinstance(error, DtpgError)
                    cause = error.__cause__ if is_own else error
                    logger.warning("A payload waits to be stored. %s", error, exc_info=cause)
                if not pause:
                    self._post(Answered(partial(self._show_delay, entry), error))
                time.sleep(pause := min(2 * pause or _FIRST_PAUSE, _LONGEST_PAUSE))
            else:
                self._post(Answered(partial(self._take_back, entry, then), sealed))
                return

    def _show_delay(self, entry: Entry, error: Exception) -> None:
        if isinstance(entry, OutcomeEntry):
            claim, entry.is_refused = entry.attempt.report(), True
        elif isinstance(entry, TurnEntry):
            claim = Report(entry.turn.key, 0, 0, entry.turn.token)
        else:
            return
        cause = error if isinstance(error, DtpgError) else type(error).__name__
        reason = storable_text(f"A payload waits to be stored. {cause}")
        Outbox.add(self, Notice("refusals", Refusal(reason, claim=claim)))

    def _take_back(self, entry: Entry, then: Callable[[Entry], object], sealed: Sealed) -> None:
        entry.sealed = sealed
        if entry not in self._sealing:
            self._settle(entry)
            return
        self._sealing.remove(entry)
        then(entry)
        if self._last_heartbeats.get(subject := entry.subject()) is entry:
            del self._last_heartbeats[subject]
            if (newer := self._next_heartbeats.pop(subject, None)) is not None:
                self.add(newer)


def _sealed_copy(
    batch: Batch, seal: Callable[[str | None], str | None], ready: dict[Subject, Sealed]
) -> Batch:
    """Equal payloads share an envelope only within a turn, or anyone could compare them."""
    sealed: Sealed

    def convert(text: str | None, name: str) -> str | None:
        if text == "null" and name == "custom_status":  # the scheduler clears the status
            return text
        if (stored := sealed.get(text)) is None:
            stored = sealed[text] = seal(text)
        return stored

    copy = replace(batch, turns=[], results=[], failures=[], heartbeats=[], stalls=[])
    for turn in batch.turns:
        sealed = ready.get((turn.key, 0), {})
        convert_turn = converted if turn.recorded is None else converted_live_turn
        copy.turns.append(convert_turn(turn, convert))
    for section in ("results", "failures", "heartbeats", "stalls"):
        for report in getattr(batch, section):
            sealed = ready.get((report.key, report.task), {})
            payload = report.payload and convert(report.payload, "payload")
            getattr(copy, section).append(replace(report, payload=payload))
    return copy


def outbox_for(connection: SchedulerConnection, threads: Threads, post: Post) -> Outbox:
    is_on = connection.sealer.is_on
    return SealingOutbox(connection, threads, post) if is_on else Outbox(connection)
