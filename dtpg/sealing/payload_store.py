"""Keeps the objects of a bucket and the hub's catalog of them in step.

An object is in the catalog before it is uploaded, and until after it is deleted. So a crash at any
point leaves nothing that a later collection does not find.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from weakref import WeakValueDictionary

from dtpg.model.envelopes import Reference
from dtpg.model.errors import DatabaseError
from dtpg.model.spools import Bytes
from dtpg.sealing.buckets import (
    MissingObjectError,
    StoreOutageError,
    location_of,
    open_bucket,
    translated_errors,
)
from dtpg.settings import Settings
from dtpg.store import forks
from dtpg.store.errors import is_contention
from dtpg.store.stored_payloads import Catalog

logger = logging.getLogger("dtpg.payloads")

_MOST_TRANSFERS = 8
"""In each direction. It bounds the memory that their buffers take."""


class PayloadStore:
    """Uploads, downloads and collects payloads. Its methods block, and any thread may call them."""

    def __init__(self, url: str, settings: Settings) -> None:
        self._bucket = open_bucket(url, settings.hub_schema, settings.call_timeout, self._is_in_use)
        self.location = location_of(url)
        self._catalog = Catalog(settings.conninfo, settings.hub_schema, settings.call_timeout)
        self.close = self._catalog.close
        self._reset()
        forks.reset_in_children(self, PayloadStore._reset)

    def _reset(self) -> None:
        self._uploads = threading.Semaphore(_MOST_TRANSFERS)
        self._downloads = threading.Semaphore(_MOST_TRANSFERS)
        self._by_digest: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()
        """Of equal payloads, one is uploaded and the others wait for it."""
        self._choosing = threading.Lock()
        self._settled: deque[Reference] = deque()
        self._unfinished: dict[str, str] = {}
        """The name of each failed upload by its digest, so that retries pile up no names."""

    def _is_in_use(self) -> bool:
        return self._catalog.has_objects_in(self.location)

    def put(self, digest: str, size: int, content: Callable[[str], Iterable[Bytes]]) -> Reference:
        """Upload what `content` gives for the object's name, unless the store has that digest."""
        with self._choosing:
            own_digest = self._by_digest.setdefault(digest, threading.Lock())
        with own_digest, self._uploads:
            lost = None
            while True:
                name, lease = self._reserve(digest, lost)
                if lease is None:
                    lease = self._upload(digest, name, content(name), size)
                elif not self._still_has(Reference(name, lease, size)):
                    lost, lease = name, None
                if lease is not None:
                    return Reference(name, lease, size)

    def _still_has(self, leased: Reference) -> bool:
        """A catalog that was restored from a backup lists objects which have since been deleted."""
        is_there = False
        try:
            with translated_errors(self.location):
                is_there = self._bucket.has(leased.name)
        finally:
            if not is_there:
                self.settle([leased])
        return is_there

    def _reserve(self, digest: str, lost: str | None) -> tuple[str, int | None]:
        if (name := self._unfinished.pop(digest, None)) is not None:
            return name, None
        try:
            return self._catalog.reserve(digest, self.location, lost)
        except DatabaseError as error:
            if not is_contention(error):
                raise
        raise StoreOutageError(
            "The hub's first use of a payload store waits for the open transactions that have "
            "written to it. End them, or start a worker that has the store beforehand."
        )

    def _upload(self, digest: str, name: str, chunks: Iterable[Bytes], size: int) -> int | None:
        try:
            with translated_errors(self.location):
                self._bucket.put(name, chunks, size)
        except StoreOutageError:
            if len(self._unfinished) > 10_000:  # of callers that have given up
                self._unfinished.clear()
            self._unfinished[digest] = name
            raise
        if (lease := self._catalog.confirm(name)) is None:
            self._delete(name)  # it took so long that it was collected, perhaps before it arrived
        return lease

    def get(self, name: str, size: int) -> Iterator[Bytes]:
        with self._downloads, translated_errors(self.location):
            try:
                yield from self._bucket.get(name, size)
            except FileNotFoundError:
                raise MissingObjectError(
                    f"The payload store {self.location} does not have the object {name}. Check "
                    "that DTPG_PAYLOAD_STORE is the same everywhere, or restore the object."
                ) from None

    def settle(self, references: Iterable[Reference]) -> None:
        """Note that these have committed or never will. It does not block."""
        self._settled.extend(references)

    def release_settled(self) -> None:
        """End their leases, so that what the scheduler has dropped need not wait out the hour."""
        references = []
        with suppress(IndexError):
            while True:
                references.append(self._settled.popleft())
        if references:
            self._catalog.release(references)

    def prepare(self) -> None:
        """Do ahead of time what the hub's first upload would have to."""
        self._catalog.start_counting()

    def resume_deletions(self) -> None:
        """Have the next collection include what a process with another store has put off."""
        self._catalog.resume_deletions(self.location)

    def collect(self) -> None:
        """Delete every object that nothing refers to."""
        self.release_settled()
        while unwanted := self._catalog.unwanted():
            deleted: list[str] = []
            elsewhere: list[str] = []
            for name, location in unwanted:
                # Its store may have another URL here, or this may be the wrong store.
                with translated_errors(self.location):
                    is_here = location == self.location or self._bucket.has(name)
                if is_here:
                    self._delete(name)
                (deleted if is_here else elsewhere).append(name)
            self._catalog.forget(deleted, elsewhere)
            if elsewhere:
                logger.warning(
                    "Stored payloads were not deleted, since they are in %s and this process has "
                    "the store %s. A worker that has their store deletes them after an hour.",
                    ", ".join(sorted({place for name, place in unwanted if name in elsewhere})),
                    self.location,
                )

    def _delete(self, name: str) -> None:
        with translated_errors(self.location), suppress(FileNotFoundError):
            self._bucket.delete(name)
