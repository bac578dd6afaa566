"""A worker's calls into sql/."""

from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from dtpg.model.envelopes import TRACE
from dtpg.model.exchange import Batch, Reply, Report
from dtpg.model.leases import Beat, BeatReply, Lease, Registration
from dtpg.store.bulk import encode_bulk
from dtpg.store.errors import check_schema
from dtpg.store.session import Session

_encode = msgspec.json.Encoder().encode
_decode_reply = msgspec.json.Decoder(Reply).decode
_TRACE = TRACE.encode()

MAINTENANCE_CHANNEL = "dtpg_maintenance"
READ_HISTORIES = "select key, turn, events from dtpg.read_histories($1)"


def as_json(value: object) -> str:
    return _encode(value).decode()


def register(session: Session, registration: Registration) -> Lease:
    [(reply,)] = session.rows("select dtpg.register_worker($1)", [as_json(registration)])
    return msgspec.json.decode(reply, type=Lease)


def send_batch(session: Session, lease: Lease, batch: Batch) -> None:
    session.send(
        b"call dtpg.exchange($1, $2, $3, null, $4)", batch_parameters(lease, batch), (0, 0, 0, 1)
    )


def batch_parameters(lease: Lease, batch: Batch) -> tuple[bytes, bytes, bytes, bytes | None]:
    """The last is binary."""
    looked: list[dict[str, object]] = [
        {
            "key": turn.key,
            "token": turn.token,
            "is_ending": bool(turn.status),
            "looked": turn.looked,
        }
        for turn in batch.turns
        if turn.looked is not None
    ]
    rest = replace(batch, turns=[], results=[], looked=looked)
    return b"%d" % lease.worker_id, b"%d" % lease.epoch, _encode(rest), encode_bulk(batch)


def receive_reply(session: Session) -> Reply:
    reply = _decode_reply(text := session.receive())
    reply.has_envelopes = _TRACE in text
    return reply


def exchange(session: Session, lease: Lease, batch: Batch) -> Reply:
    send_batch(session, lease, batch)
    return receive_reply(session)


def mail_channel(lease: Lease) -> str:
    return f"dtpg_worker_{lease.worker_id}"


def heartbeat(session: Session, lease: Lease, beat: Beat) -> BeatReply:
    [(reply, *versions)] = session.rows(
        "select dtpg.heartbeat($1, $2), version, oldest_supported from dtpg.schema_version()",
        [lease.worker_id, as_json(beat)],
    )
    check_schema(session.schema, *versions)  # a migration may have dropped this release
    return msgspec.json.decode(reply, type=BeatReply)


def poll(session: Session, lease: Lease) -> BeatReply:
    [(reply,)] = session.rows("select dtpg.poll($1)", [lease.worker_id])
    return msgspec.json.decode(reply, type=BeatReply)


def reconcile(session: Session, lease: Lease, kept: Sequence[Report]) -> list[Report]:
    """Move the lease to a new epoch. Returns the claims that could not be given back yet."""
    arguments = [lease.worker_id, lease.request_id, as_json(kept), session.backend_pid]
    [(reply,)] = session.rows("select dtpg.reconcile($1, $2, $3, $4)", arguments)
    lease.epoch, skipped = msgspec.json.decode(reply, type=tuple[int, list[Report]])
    return skipped


def is_needed(session: Session, lease: Lease) -> bool:
    [(reply,)] = session.rows("select dtpg.is_needed($1)::text", [lease.worker_id])
    return msgspec.json.decode(reply, type=bool)


def unregister(session: Session, lease: Lease) -> bool:
    [(reply,)] = session.rows("select dtpg.unregister_worker($1)", [lease.worker_id])
    return msgspec.json.decode(reply, type=bool)


def history_request(wanted: Sequence[tuple[int, int, int]]) -> str:
    """Each is a key, an execution, and the first turn to read. Turn -1 is the input."""
    return as_json([{"key": key, "execution": run, "turn": turn} for key, run, turn in wanted])


def read_histories(
    session: Session, wanted: Sequence[tuple[int, int, int]]
) -> list[tuple[int, int, str | None]]:
    """Return (key, turn, events) in order, as many as fit one reply."""
    return session.rows(READ_HISTORIES, [history_request(wanted)])
