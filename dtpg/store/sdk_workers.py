"""The calls into sql/ that the gateway makes for an SDK's worker, beside those of any worker."""

from collections.abc import Collection

from dtpg.model.leases import Lease
from dtpg.store.scheduler import as_json
from dtpg.store.session import Session


def refuse_route(session: Session, lease: Lease, route: tuple[str, str, str]) -> None:
    """Record that the worker has no code for this kind, name and version."""
    session.rows("select dtpg.refuse_route($1, $2, $3, $4)", [lease.worker_id, *route])


def read_origins(session: Session, keys: Collection[int | None]) -> str:
    """Return a JSON object that says, for each instance's key, who started it and how."""
    [(origins,)] = session.rows("select dtpg.read_origins($1)", [as_json(keys)])
    return str(origins)


def count_deaths(session: Session, lease: Lease) -> None:
    """Count the worker's death against the items that it holds."""
    session.rows("select dtpg.count_sdk_deaths($1)", [lease.worker_id])
