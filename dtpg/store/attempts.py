"""A worker's calls about attempts that outlive their claims, and code that cannot be stopped."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dtpg.model.exchange import Report
from dtpg.model.filters import Kind
from dtpg.model.leases import Lease
from dtpg.model.stuck import StuckReason
from dtpg.store.scheduler import as_json
from dtpg.store.session import Session


class Stuck(NamedTuple):
    """A `StuckWork`, as its worker knows it."""

    kind: Kind
    name: str
    version: str
    instance_id: str
    reason: StuckReason
    since: float
    """By the monotonic clock. The scheduler is told `seconds`, since it has its own."""


def report_stuck(session: Session, lease: Lease, stuck: Iterable[Stuck]) -> None:
    now = time.monotonic()
    rows = [found._asdict() | {"seconds": now - found.since} for found in stuck]
    session.rows("select dtpg.report_stuck($1, $2)", [lease.worker_id, as_json(rows)])


def lost_claims(session: Session, lease: Lease, claims: Sequence[Report]) -> list[int]:
    """Return the places in `claims` of those that are no longer the worker's."""
    rows = session.rows("select dtpg.lost_claims($1, $2)", [lease.worker_id, as_json(claims)])
    return [place for (place,) in rows]


def end_stale_transactions(session: Session) -> set[int]:
    """Return the process ids of the backends that this role had no right to end."""
    # Behind a pooler the session's own level may not hold, and an old snapshot misses new claims.
    rows = session.rows(
        "set transaction isolation level read committed; select dtpg.end_stale_transactions()"
    )
    return {pid for (pid,) in rows}
