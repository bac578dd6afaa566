"""Reading, resending and dropping dead letters."""

import msgspec

from dtpg.client.states import checked_count
from dtpg.client.steps import Plan, Query, request
from dtpg.model import limits
from dtpg.model.dead_letters import DeadLetter
from dtpg.model.entities import EntityInstanceId
from dtpg.model.errors import InvalidArgumentError

_READ = """
    select to_json(d)::text from (
        select id, type, target_id, name, version, payload::text as serialized_payload,
               failure as failure_details, sender_id, created_at, awaits_operation
        from dtpg.dead_letters where id > $1 and ($2::text is null or target_id = $2)
        order by id limit $3) d"""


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
    rows = yield Query(_READ, (start, _target(target_id), checked_count("limit", limit, 0)))
    return [msgspec.json.decode(row, type=DeadLetter) for (row,) in rows]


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
