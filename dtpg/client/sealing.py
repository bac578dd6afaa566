"""Where payloads enter and leave a client. Operations see only plain ones."""

import logging
import time
from collections.abc import Callable
from typing import Any, TypeVar

from dtpg.client.steps import Collect, Open, Plan, Retries, Seal
from dtpg.model import envelopes, spools
from dtpg.model.errors import DtpgError, PayloadUnavailableError
from dtpg.model.payload_fields import TEXT_FIELDS, converted_turn, payload_fields
from dtpg.sealing.buckets import MissingObjectError, StoreOutageError
from dtpg.sealing.sealer import Sealer
from dtpg.settings import Settings

logger = logging.getLogger("dtpg.payloads")

T = TypeVar("T")

_PAYLOADS = ("input", "payload", "reason")
"""The fields of a request that hold users' data. So does the second of each of its `instances`."""
_ALWAYS_SEALED = {"signal": "payload"} | dict.fromkeys(
    ("set_schedule", "raise_or_start", "debounce"), "input"
)
"""Sealed even if absent, so that the work which they begin needs the key. So is a start's input."""
_QUICK_CHARACTERS = 1024 * 1024
"""More than this keeps an event loop busy for milliseconds."""


class ClientSealing:
    """Carries out the steps that concern payloads at rest."""

    def __init__(self, settings: Settings, *, shows_outages: bool = False) -> None:
        """With `shows_outages`, a payload that the store does not give is described at once."""
        self.sealer, self._timeout = Sealer(settings), settings.call_timeout
        self._shows_outages = shows_outages

    def within_limits(self, plan: Plan[T]) -> Plan[T]:
        """Have the plan encode payloads under this client's limit, whoever's code calls it."""
        has_store = self.sealer.store is not None
        return plan if spools.are_allowed.get() == has_store else _allowing(plan, has_store)

    def may_block(self, step: Seal | Open | Collect) -> bool:
        if isinstance(step, Collect):
            return self.sealer.store is not None
        if not self.sealer.is_on:
            return False
        if isinstance(step, Seal):
            texts = [step.fields.get(name) for name in _PAYLOADS]
            texts += [text for _, text in step.fields.get("instances", ())]
        else:
            texts = [getattr(*field) for part in step.parts for field in payload_fields(part)]
            if any(text and self.sealer.blocks_to_open(text) for text in texts):
                return True
        size = sum(100 + len(text or "") for text in texts)
        return size > _QUICK_CHARACTERS or self.sealer.may_block(size)

    def run(self, step: Seal | Open | Collect) -> object:
        if isinstance(step, Seal):
            return self._seal(*step) if self.sealer.is_on else step.fields
        if isinstance(step, Open):
            return self._open(step)
        return self._collect(step)

    def _seal(self, operation: str, fields: dict[str, Any]) -> dict[str, Any]:
        def seal_patiently(text: str | None) -> str | None:
            return self._patiently(lambda: self.sealer.seal(text), None)

        seal = seal_patiently if self.sealer.may_ever_block else self.sealer.seal
        sealed = dict(fields)
        for name in _PAYLOADS:
            if fields.get(name) or _ALWAYS_SEALED.get(operation) == name:
                sealed[name] = seal(fields.get(name))
        if "instances" in fields:
            sealed["instances"] = [(its_id, seal(text)) for its_id, text in fields["instances"]]
        return sealed

    def _open(self, step: Open) -> bool:
        opened: dict[str, str | None] = {}

        def open_one(text: str | None, name: str) -> str | None:
            if text is None or not text.startswith(envelopes.SEALED):
                return text
            if (reference := envelopes.reference_in(text)) is None:
                try:
                    return self.sealer.open(text)
                except PayloadUnavailableError as error:
                    return _described(str(error), name)
            if step.most_bytes is not None and reference.size > step.most_bytes:
                return _described(
                    f"It is in the payload store, and has {reference.size:,} bytes.", name
                )
            try:
                if reference.name not in opened:
                    opened[reference.name] = self._opened(text, step.patience)
            except PayloadUnavailableError as error:
                if isinstance(error, MissingObjectError) and step.may_be_stale:
                    raise
                if isinstance(error, StoreOutageError) and not self._shows_outages:
                    raise
                return _described(str(error), name)
            return opened[reference.name]

        try:
            for holder, name in (field for part in step.parts for field in payload_fields(part)):
                if (text := getattr(holder, name)) and envelopes.TRACE in text:
                    is_turn = name == "events"
                    setattr(
                        holder,
                        name,
                        converted_turn(text, open_one) if is_turn else open_one(text, name),
                    )
        except MissingObjectError:
            return False
        return True

    def _opened(self, envelope: str, patience: float | None) -> str | None:
        patience = 0 if self._shows_outages else patience
        return self._patiently(lambda: self.sealer.open(envelope), patience)

    def _patiently(self, call: Callable[[], T], patience: float | None) -> T:
        retries = None
        while True:
            try:
                return call()
            except DtpgError as error:
                retries = retries or Retries(self._timeout, patience)
                time.sleep(retries.pause_after(error))

    def _collect(self, step: Collect) -> str | None:
        """The request has succeeded, and any worker that has the store finishes what fails here."""
        if (store := self.sealer.store) is None:
            return None
        try:
            store.settle(step.settled)
            if step.deletes:
                store.resume_deletions()
                store.collect()
            else:
                store.release_settled()
        except DtpgError as error:
            logger.warning("Stored payloads are left for a worker to delete. %s", error)
            return None
        return store.location


def _described(message: str, field: str) -> str:
    return f"({message})" if field in TEXT_FIELDS else envelopes.unavailable(message)


def _allowing(plan: Plan[T], has_store: bool) -> Plan[T]:
    answer = None
    while True:
        token = spools.are_allowed.set(has_store)
        try:
            step = plan.send(answer)
        except StopIteration as stop:
            result: T = stop.value
            return result
        finally:
            spools.are_allowed.reset(token)
        answer = yield step
