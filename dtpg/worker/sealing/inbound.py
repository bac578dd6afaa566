"""Opens the sealed payloads of claimed work, before any code sees it.

Work that cannot be opened is released with the reason, and `dtpg.set_aside_unread` decides what
becomes of it. So a worker with no keys needs this too, but runs it only when a reply has envelopes.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from dtpg.model.envelopes import LABEL, SEALED, TRACE, reference_in
from dtpg.model.errors import DtpgError
from dtpg.model.exchange import Invocation, Report, unread_for
from dtpg.model.payload_fields import converted_turn
from dtpg.model.spools import Spooled
from dtpg.sealing.sealer import UnmetNeedError
from dtpg.worker.activities.attempts import Attempt, Ending, Outcome
from dtpg.worker.activities.executors import Activities
from dtpg.worker.ledger import Ledger
from dtpg.worker.log_limit import LogLimit
from dtpg.worker.messages import Answered, Post
from dtpg.worker.orchestrations.entities import EntityExecutor, EntityWork
from dtpg.worker.orchestrations.instances import Instance, Instances, State
from dtpg.worker.pools import Threads
from dtpg.worker.scheduler.connection import SchedulerConnection
from dtpg.worker.scheduler.outbox import Notice, Outbox

logger = logging.getLogger("dtpg.payloads")


class _Envelopes:
    """The sealed parts of one item. Nothing else touches them until they have been opened."""

    __slots__ = ("downloaded", "fields", "growth", "turns")

    def __init__(self, fields: list[tuple[Any, str]], turns: list[str]) -> None:
        self.fields: list[tuple[Any, str, str]] = []
        for holder, name in fields:
            if (text := getattr(holder, name)) and text.startswith(SEALED):
                self.fields.append((holder, name, text))
        self.turns = turns
        self.downloaded: dict[str, str | None] = {}
        """By the object's name, so that a payload which was passed along comes once."""
        self.growth = 0
        """By how many characters opening has lengthened the turns."""

    def stored_bytes(self) -> int:
        return sum(found.size for _, _, text in self.fields if (found := reference_in(text)))


class Opener:
    """Starts claimed work once its payloads are plain. What may block happens in threads."""

    def __init__(
        self,
        connection: SchedulerConnection,
        instances: Instances[Any],
        activities: Activities,
        entities: EntityExecutor,
        outbox: Outbox,
        ledger: Ledger,
        threads: Threads,
        post: Post,
    ) -> None:
        self._sealer, self._name = connection.sealer, connection.name
        self._spools_large = connection.runs_own_code
        self._instances, self._activities, self._entities = instances, activities, entities
        self._outbox, self._ledger, self._threads, self._post = outbox, ledger, threads, post
        self._log_limit = LogLimit()

    def start_activities(self, attempts: list[Attempt]) -> None:
        ready, may_block = [], self._sealer.may_ever_block
        for attempt in attempts:
            invocation = attempt.invocation
            if not may_block and invocation.last_heartbeat is None and self._open_input(invocation):
                ready.append(attempt)
                continue
            parts = _Envelopes([(invocation, "input"), (invocation, "last_heartbeat")], [])
            if self._blocks(parts):
                if size := parts.stored_bytes():
                    self._ledger.activities.hold(attempt, size)
                self._open_apart(parts, self._spools_large, partial(self._start_activity, attempt))
            elif (error := self._open(parts, False)) is None:
                ready.append(attempt)
            else:
                self._start_activity(attempt, error)
        if ready:
            self._activities.start(ready)

    def _open_input(self, invocation: Invocation) -> bool:
        """The usual case, at half the cost. The general one explains a failure."""
        try:
            if (text := invocation.input) and text.startswith(SEALED):
                invocation.input = self._sealer.open(text)
        except DtpgError:
            return False
        return True

    def _start_activity(self, attempt: Attempt, error: Exception | None) -> None:
        if error is None:
            self._activities.start([attempt])
        else:
            unread = self._explain(f'activity "{attempt.hosted.name}"', error)
            self._activities.finish(attempt, Outcome(Ending.HANDED_BACK, unread))

    def start_entities(self, works: list[EntityWork]) -> None:
        for work in works:
            parts = _Envelopes([(holder, "payload") for holder in (work.claim, *work.mail)], [])
            if self._blocks(parts):
                if size := parts.stored_bytes():
                    self._ledger.entities.hold((work.claim.key, work.token), size)
                self._open_apart(parts, False, partial(self._start_entity, work))
            else:
                self._start_entity(work, self._open(parts, False))

    def _start_entity(self, work: EntityWork, error: Exception | None) -> None:
        if error is None:
            self._entities.start([work])
            return
        unread = self._explain(f'entity "{work.hosted.name}"', error)
        self._ledger.entities.release((work.claim.key, work.token))
        self._outbox.add(Notice("releases", Report(work.claim.key, 0, 0, work.token, unread)))

    def open_instances(self) -> None:
        """Before turns are taken, so that every runnable instance is plain."""
        instances = self._instances
        for key in list(instances.sealed):
            if (instance := instances.held.get(key)) is None:
                instances.sealed.remove(key)
            elif instance.state is State.RUNNABLE:
                instances.sealed.remove(key)
                is_usual = not (self._sealer.may_ever_block or instance.unreplayed)
                if not (is_usual and self._open_mail(instance)):
                    self._open_instance(instance)

    def _open_mail(self, instance: Instance[Any]) -> bool:
        """The usual case, in which the turn need not encrypt again what it has been sent."""
        sealer, execution = self._sealer, instance.execution
        envelopes = instance.envelopes = {}
        try:
            if (text := execution.input) and text.startswith(SEALED):
                execution.input = plain = sealer.open(text)
                instance.size += len(plain or "") - len(text)
                if text.startswith(sealer.head):
                    envelopes[plain] = text
            for message in instance.mail:
                if (text := message.payload) and text.startswith(SEALED):
                    message.payload = sealer.open(text)
                    # A failure may come with more than its payload: see `dtpg.failure_with_reason`.
                    if text.startswith(sealer.head) and message.type == "completed":
                        envelopes[message.payload] = text
        except DtpgError:
            return False
        return True

    def _open_instance(self, instance: Instance[Any]) -> None:
        fields = [(instance.execution, "input"), *[(one, "payload") for one in instance.mail]]
        parts = _Envelopes(fields, instance.unreplayed)
        input_size = len(instance.execution.input or "")
        if self._blocks(parts):
            self._instances.set_opening(instance, parts.stored_bytes())
            then = partial(self._resume, instance, parts, input_size)
            self._open_apart(parts, self._spools_large, then)
        elif (error := self._open(parts, False)) is None:
            instance.size += parts.growth + len(instance.execution.input or "") - input_size
        else:
            self._give_back(instance, error)

    def _resume(
        self, instance: Instance[Any], parts: _Envelopes, input_size: int, error: Exception | None
    ) -> None:
        if instance.state is not State.OPENING:
            return
        if error is not None:
            self._give_back(instance, error)
            return
        if not isinstance(given := instance.execution.input, Spooled):
            instance.size += len(given or "") - input_size
        instance.keep_spooled(
            [one for one in parts.downloaded.values() if isinstance(one, Spooled)]
        )
        instance.size += parts.growth
        instance.mail_size = sum(len(message.payload or "") for message in instance.mail)
        self._instances.opened(instance)

    def _give_back(self, instance: Instance[Any], error: Exception) -> None:
        subject = f'orchestration "{instance.execution.identity.name}"'
        self._instances.give_back(instance, unread=self._explain(subject, error))

    def _blocks(self, parts: _Envelopes) -> bool:
        sealer = self._sealer
        return sealer.may_ever_block and (
            any(sealer.blocks_to_open(text) for _, _, text in parts.fields)
            or any(TRACE in text and sealer.blocks_to_open(text) for text in parts.turns)
        )

    def _open_apart(
        self, parts: _Envelopes, spools_large: bool, then: Callable[[Exception | None], object]
    ) -> None:
        self._threads.submit([lambda: self._post(Answered(then, self._open(parts, spools_large)))])

    def _open(self, parts: _Envelopes, spools_large: bool) -> Exception | None:
        open_one: Callable[[str], str | None] = self._sealer.open
        if self._sealer.store is not None:
            open_one = partial(self._open_or_download, parts, spools_large)
        try:
            for holder, name, text in parts.fields:
                setattr(holder, name, open_one(text))
            for place, text in enumerate(parts.turns):
                if TRACE in text:
                    parts.turns[place] = converted_turn(text, partial(_if_sealed, open_one))
                    parts.growth += len(parts.turns[place]) - len(text)
        except Exception as error:
            return error
        return None

    def _open_or_download(self, parts: _Envelopes, spools_large: bool, text: str) -> str | None:
        if (found := reference_in(text)) is None:
            return self._sealer.open(text)
        if found.name not in parts.downloaded:
            parts.downloaded[found.name] = self._sealer.open(text, spools_large=spools_large)
        return parts.downloaded[found.name]

    def _explain(self, subject: str, error: Exception) -> str:
        if isinstance(error, UnmetNeedError):
            if self._log_limit.allows(str(error)):
                logger.warning(
                    'Worker "%s" leaves %s to a worker that can read its payload. %s',
                    *(self._name, subject, error),
                )
            return unread_for(require={LABEL + need: ["yes"] for need in error.needs})
        is_own = isinstance(error, DtpgError)
        reason = (
            f"A payload of {subject} cannot be read. {error if is_own else type(error).__name__}"
        )
        if self._log_limit.allows(subject):
            logger.warning(
                "%s It is tried again.", reason, exc_info=error.__cause__ if is_own else error
            )
        return unread_for(reason)


def _if_sealed(open_one: Callable[[str], str | None], text: str, _field: str) -> str | None:
    return open_one(text) if text.startswith(SEALED) else text
