"""What an operation asks of whoever runs it."""

import math
import os
import random
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from dtpg.model.envelopes import TRACE, Reference, references_in
from dtpg.model.errors import DatabaseUnavailableError, DtpgError, PayloadUnavailableError
from dtpg.store.deadlines import responsive_time
from dtpg.store.errors import SCHEMA_VERSION, is_contention
from dtpg.store.scheduler import as_json
from dtpg.store.session import Row
from dtpg.store.watcher import Watch

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)

_MOST_REREADS = 3


class Query(NamedTuple):
    """Run it on the pool, again if need be. Gives the rows."""

    text: str
    parameters: Sequence[object] = ()
    patience: float | None = None
    """For how long to retry, where that is not the timeout of a call."""
    is_frequent: bool = False
    """Worth preparing. Its columns must then be the same in the next release."""


class Join(NamedTuple):
    """Make a request in the caller's transaction. Gives its answer."""

    connection: object
    operation: str
    body: str


class Pause(NamedTuple):
    """Wait before the next step."""

    seconds: float


class Subscribe(NamedTuple):
    """Gives a Watch on the channel, which lasts as long as the operation. An operation has one."""

    channel: str


class AwaitNews(NamedTuple):
    """Wait until the watch has news. Gives False if a poll is due instead."""

    watch: Watch
    at_least: float
    """How long a poll may wait even if the settings ask for less."""
    at_most: float


class Seal(NamedTuple):
    """Gives a request's fields with their payloads as they are stored."""

    operation: str
    fields: dict[str, Any]


class Open(NamedTuple):
    """Make the payloads of these plain. One that cannot be read is described instead."""

    parts: Sequence[msgspec.Struct]
    patience: float | None = None
    most_bytes: int | None = None
    """A stored payload that has more is only described."""
    may_be_stale: bool = False
    """Give False if the store lacks a payload, which may have been replaced since the read."""


class Collect(NamedTuple):
    """Tell the payload store of references that have committed or never will.

    Gives the store's location, or None if the client has no store or could not reach it.
    """

    settled: Sequence[Reference] = ()
    deletes: bool = False
    """Also delete the objects that nothing refers to any more."""


Step = Query | Join | Pause | Subscribe | AwaitNews | Seal | Open | Collect
Plan = Generator[Step, Any, T]


def request(operation: str, connection: object = None, /, **fields: object) -> Plan[Any]:
    """Call `dtpg.request`. Its id makes a retry apply once. A None or False field is left out."""
    sealed = yield Seal(operation, fields)
    given = {
        name: value for name, value in sealed.items() if value is not None and value is not False
    }
    body = as_json({"request_id": _new_request_id(), "schema": SCHEMA_VERSION} | given)
    if connection is not None:
        return (yield Join(connection, operation, body))
    [(answer,)] = yield Query("call dtpg.submit($1, $2, null)", (operation, body), is_frequent=True)
    if sealed is not fields and (references := references_in(body)):
        yield Collect(references)  # the scheduler may have dropped them, as it does a repeat's
    return None if answer is None else msgspec.json.decode(answer)


def read_opened(query: Query, decode: Callable[[list[Row]], list[S]]) -> Plan[list[S]]:
    """Run a query whose rows hold payloads, and return what `decode` makes of them, all plain."""
    rereads = _MOST_REREADS
    while True:
        rows = yield query
        parts = decode(rows)
        is_sealed = any(type(cell) is str and TRACE in cell for row in rows for cell in row)
        if not is_sealed or (yield Open(parts, query.patience, may_be_stale=rereads > 0)):
            return parts
        rereads -= 1


def _new_request_id() -> str:
    """A random UUID, without the cost of `uuid.UUID`. Its version, 4, marks it as not derived."""
    digits = os.urandom(15).hex()
    return f"{digits[:12]}4{digits[12:15]}8{digits[15:]}"


class Retries:
    """Decides whether, and when, a failed query is tried again."""

    def __init__(self, timeout: float, patience: float | None) -> None:
        self._timeout, self._patience = timeout, patience
        self._seconds = timeout if patience is None else patience
        self._tried_at = responsive_time()
        self._deadline = self._tried_at + self._seconds
        self._pause = 0.0
        self._allowance, self._is_first_try = timeout / 6, True

    def seconds_for_a_try(self) -> float:
        """A sixth of the time at first, so that a half-open connection leaves time for another."""
        now = self._tried_at if self._is_first_try else responsive_time()
        if now - self._tried_at >= self._allowance:
            self._allowance = min(2 * self._allowance, self._timeout)
        self._tried_at, self._is_first_try = now, False
        left = math.inf if self._patience is not None else self._deadline - now
        return max(min(self._allowance, left), 0.5)

    def pause_after(self, error: DtpgError) -> float:
        """Return how long to wait before the next try, or raise the error."""
        if not (isinstance(error, ConnectionError) or is_contention(error)):
            raise error
        left = self._deadline - responsive_time()
        if left <= 0:
            is_of_store = isinstance(error, PayloadUnavailableError)
            raise (type(error) if is_of_store else DatabaseUnavailableError)(
                f"{error} (Gave up after {round(self._seconds, 1):g} s.)"
            ) from None
        pause, self._pause = self._pause, min(max(self._pause * 2, 0.05), 1.0)
        return min(pause * random.uniform(0.5, 1), left)
