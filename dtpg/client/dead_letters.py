"""Reading, resending and dropping dead letters."""

from datetime import datetime

import msgspec

from dtpg.client.states import checked_count
from dtpg.client.steps import Plan, Query, read_opened, request
from dtpg.model import limits
from dtpg.model.dead_letters import DeadLetter
from dtpg.model.entities import EntityInstanceId
from dtpg.model.errors import InvalidArgumentError
from dtpg.model.failures import decode_failure

_READ = """
    select to_json(d)::text from (
        select id, type, target_id, name, version, payload::text, failure::text, sender_id,
               created_at, awaits_operation
        from dtpg.dead_letters where id > $1 and ($2::text is null or target_id = $2)
        order by id limit $3) d"""


class _Row(msgspec.Struct):
    """A dead letter as it is read."""

    id: int
    type: str
    target_id: str
    name: str
    version: str | None
    payload: str | None
    failure: str
    sender_id: str | None
    created_at: datetime
    awaits_operation: bool

    def public(self) -> DeadLetter:
        fields = msgspec.structs.asdict(self)
        payload, details = fields.pop("payload"), decode_failure(fields.pop("failure"))
        return DeadLetter(serialized_payload=payload, failure_details=details, **fields)


def dead_letters(
    target_id: str | EntityInstanceId | None = None,
    *,
    limit: int | None = None,
    after: int | None = None,
) -> Plan[list[DeadLetter]]:
    """Return the failed signals, undeliverable events and refused starts, oldest first.

    For the next page, give the id of the last one as `after`.
    """
    start = checked_count("after", after, 0) or 0
    query = Query(_READ, (start, _target(target_id), checked_count("limit", limit, 0)))
    found = yield from read_opened(
        query, lambda rows: [msgspec.json.decode(row, type=_Row) for (row,) in rows]
    )
    return [row.public() for row in found]


def resend_dead_letter(
    letter: DeadLetter | int, *, to: str | EntityInstanceId | None = None
) -> Plan[bool]:
    """Send it again, by default to the same target. Returns False if it is no longer there.

    If the event or the start is refused again, that error is raised and the letter stays.
    """
    return bool((yield from request("resend_dead_letter", id=_id(letter), instance_id=_target(to))))


def drop_dead_letter(letter: DeadLetter | int) -> Plan[bool]:
    """Delete it. Returns False if it is no longer there."""
    return bool((yield from request("drop_dead_letter", id=_id(letter))))


def _id(letter: DeadLetter | int) -> int:
    if isinstance(letter, DeadLetter):
        return letter.id
    if type(letter) is not int or not 0 <= letter < 2**63:
        raise InvalidArgumentError(f"Give a DeadLetter or its id, not {letter!r:.60}.")
    return letter


def _target(target: str | EntityInstanceId | None) -> str | None:
    if isinstance(target, str) and target.startswith("@"):
        target = EntityInstanceId.parse(target)
    if isinstance(target, EntityInstanceId):
        return str(target)
    return None if target is None else limits.checked_instance_id(target)
