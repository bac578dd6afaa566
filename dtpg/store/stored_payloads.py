"""The calls into sql/functions/stored_payloads.sql."""

from collections.abc import Sequence

from dtpg.model.envelopes import Reference
from dtpg.store.pools import Pool
from dtpg.store.scheduler import as_json
from dtpg.store.session import Row

_FIRST_SHARE = 10
"""A first try gets a tenth of the time, so that a half-open connection delays work only briefly."""


class Catalog:
    """The hub's record of its objects in the payload store. It connects on first use."""

    def __init__(self, conninfo: str, schema: str, timeout: float) -> None:
        self._pool, self._timeout = Pool(conninfo, schema), timeout
        self._seconds_for_a_try = timeout / _FIRST_SHARE

    def close(self) -> None:
        self._pool.close()

    def start_counting(self) -> None:
        """Have the hub count references from now on. An open transaction may make this fail.

        The answer is not kept, since the hub may be restored or replaced while this process lives.
        """
        is_counting = False
        while not is_counting:
            [(is_counting,)] = self._rows("select dtpg.count_references()")

    def reserve(self, digest: str, location: str, lost: str | None) -> tuple[str, int | None]:
        """Return an object's name, and a lease on it unless it is yet to be uploaded.

        `lost` is an earlier answer that the store turned out not to have.
        """
        self.start_counting()
        [(name, lease)] = self._rows(
            "select * from dtpg.reserve_payload($1, $2, $3)", digest, location, lost
        )
        return name, lease

    def has_objects_in(self, location: str) -> bool:
        [(has_any,)] = self._rows("select dtpg.has_payloads_in($1)", location)
        return bool(has_any)

    def confirm(self, name: str) -> int | None:
        """Return a lease on an uploaded object, or None if the upload has been given up on."""
        [(lease,)] = self._rows("select dtpg.confirm_payload($1)", name)
        return None if lease is None else int(lease)

    def release(self, references: Sequence[Reference]) -> None:
        self._rows("select dtpg.release_payloads($1)", as_json(references))

    def unwanted(self) -> list[tuple[str, str]]:
        """Return the name and location of some objects that nothing refers to, or can again."""
        # Behind a pooler the session's own level may not hold, and an old snapshot misses writers.
        return self._rows(
            "set transaction isolation level read committed; select * from dtpg.unwanted_payloads()"
        )

    def resume_deletions(self, location: str) -> None:
        self._rows("select dtpg.resume_deletions($1)", location)

    def forget(self, deleted: list[str], elsewhere: list[str]) -> None:
        self._rows("select dtpg.forget_payloads($1, $2)", as_json(deleted), as_json(elsewhere))

    def _rows(self, query: str, *parameters: object) -> list[Row]:
        seconds = self._seconds_for_a_try
        self._seconds_for_a_try = min(2 * seconds, self._timeout)  # unless this try succeeds
        rows = self._pool.rows(query, parameters, False, max(seconds, 0.5))
        self._seconds_for_a_try = self._timeout / _FIRST_SHARE
        return rows
