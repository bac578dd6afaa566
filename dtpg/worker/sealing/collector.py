"""A worker's share in deleting the stored payloads that nothing refers to any more."""

import logging
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from dtpg.model.errors import DtpgError
from dtpg.sealing.payload_store import PayloadStore
from dtpg.store.errors import is_contention
from dtpg.worker.log_limit import LogLimit

logger = logging.getLogger("dtpg.payloads")

_INTERVAL_SECONDS = 2.0


@contextmanager
def collecting(store: PayloadStore) -> Iterator[None]:
    """In a thread of its own, since the store may be slow."""
    is_over = threading.Event()
    threading.Thread(
        target=_collect, args=(store, is_over), name="dtpg-collector", daemon=True
    ).start()
    try:
        yield
    finally:
        is_over.set()


def _collect(store: PayloadStore, is_over: threading.Event) -> None:
    log_limit, pause = LogLimit(), 0.0
    while not is_over.wait(pause):
        try:
            store.prepare()
            store.collect()
        except DtpgError as error:
            if not (is_over.is_set() or is_contention(error)) and log_limit.allows():
                logger.warning("Stored payloads wait to be deleted. %s", error)
        pause = _INTERVAL_SECONDS * random.uniform(0.5, 1)
