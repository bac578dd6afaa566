"""The command line's searches: instances from the newest down, and entities."""

import math
from collections.abc import Mapping

import msgspec

from dtpg.client import browsing
from dtpg.client.states import as_conditions, decode_states, not_found, read_states
from dtpg.client.steps import Plan, Query, read_opened
from dtpg.model.limits import STORED_BYTES
from dtpg.model.states import OrchestrationState

_PAGE = 500
_SCANNED_AT_ONCE = 50_000


class _Found(msgspec.Struct):
    """An instance that matches."""

    instance_id: str


class _Page(msgspec.Struct):
    """What one scan has found, and where the next begins."""

    rows: list[_Found]
    older: int | None


def newest_states(
    filters: Mapping[str, object], *, after: str | None, limit: int | None, with_payloads: bool
) -> Plan[list[OrchestrationState]]:
    """The filters are those of `dtpg.matches`, and a None is left out."""
    conditions = as_conditions(**filters)
    before: int | None = 2**63 - 1
    if after is not None:
        if not (rows := (yield read_states([after], False))):
            raise not_found(after)
        before = rows[0][1]
    states: list[OrchestrationState] = []
    while before is not None and (wanted := min(_PAGE, (limit or math.inf) - len(states))):
        [(row,)] = yield Query(
            "select dtpg.browse_instances($1, $2, $3, $4)",
            (conditions, before, wanted, _SCANNED_AT_ONCE),
        )
        page = msgspec.json.decode(row, type=_Page)
        query = read_states([found.instance_id for found in page.rows], with_payloads)
        states += [state.public() for state in (yield from read_opened(query, decode_states))]
        before = page.older
    return states


def entities_after(
    prefix: str, after: str, *, limit: int | None, with_payloads: bool
) -> Plan[list[browsing.EntityRow]]:
    """A large state is read by itself, so that no page outgrows what a reply can hold."""
    found: list[browsing.EntityRow] = []
    while wanted := int(min(_PAGE, (limit or math.inf) - len(found))):
        page = yield from browsing.entities(
            prefix, after, wanted, browsing.EXCERPT_CHARACTERS, cap=None
        )
        for row in page:
            if with_payloads and row.state and (row.state.is_cut or row.state.is_described):
                whole = yield from browsing.entities(row.entity_id, "", 1, STORED_BYTES, cap=None)
                found += [one for one in whole if one.entity_id == row.entity_id]
            else:
                found.append(row)
        if len(page) < wanted:
            break
        after = page[-1].entity_id
    return found
