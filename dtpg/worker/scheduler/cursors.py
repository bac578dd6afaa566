"""Where a worker believes that ready work begins. It probes nothing else."""

from collections.abc import Iterable

from msgspec.structs import replace

from dtpg.model.exchange import Claims, Cursor, Slots
from dtpg.model.filters import Kind

_NAMES_A_CALL = 32
_MOST_DENIED = 10_000
"""Each pin has queues of its own, so the denied ones would pile up for ever."""


class Cursors:
    """A cursor for each queue that may have work.

    One too many costs an empty probe. One too few waits for the next full look.
    """

    def __init__(self) -> None:
        # Each kind's names stand in the order in which they are served next.
        self._names: dict[Kind, dict[str, dict[int, Cursor]]] = {
            "orchestration": {},
            "activity": {},
            "entity": {},
        }
        self.activities = self._names["activity"]
        self._suspects: dict[int, Cursor] = {}
        self._denied: set[int] = set()
        """Queues of this worker's names that it may not take from, such as of another region."""

    def __bool__(self) -> bool:
        return any(self._names.values()) or bool(self._suspects)

    def add(self, cursor: Cursor) -> None:
        if cursor.queue not in self._denied:
            queues = self._queues_beside(cursor)
            if (known := queues.get(cursor.queue)) is None or cursor.position < known.position:
                queues[cursor.queue] = cursor

    def _queues_beside(self, cursor: Cursor) -> dict[int, Cursor]:
        if cursor.is_suspect:
            return self._suspects
        return self._names[cursor.kind].setdefault(cursor.name, {})

    def saw(self, cursors: Iterable[Cursor]) -> None:
        """Take in a full look. Suspects that it did not find have been run elsewhere."""
        self._suspects = {}
        if len(self._denied) > _MOST_DENIED:
            self._denied = set()
        for cursor in cursors:
            self._denied.discard(cursor.queue)
            self.add(cursor)

    def suspect(self) -> Cursor | None:
        return next(iter(self._suspects.values()), None)

    def wanted(self, slots: Slots) -> list[Cursor]:
        wanted: list[Cursor] = []
        for names in self._names.values():
            count = 0
            for queues in names.values():
                # A name with no room is not counted, or enough of them would hide all the others.
                if with_room := [cursor for cursor in queues.values() if has_room(slots, cursor)]:
                    wanted += with_room
                    if (count := count + 1) == _NAMES_A_CALL:
                        break
        return wanted

    def has_new_instances(self) -> bool:
        names = self._names["orchestration"]
        return any(cursor.is_new for queues in names.values() for cursor in queues.values())

    def asked(self, wanted: list[Cursor]) -> None:
        """The reply says what is left of these, so that nothing heard meanwhile is lost."""
        for cursor in wanted:
            del self._queues_beside(cursor)[cursor.queue]

    def answered(self, wanted: list[Cursor], claims: list[Claims] | None) -> None:
        """With no claims, the call failed, and everything is still wanted."""
        for cursor in wanted if claims is None else ():
            self.add(cursor)
        for found in _served_last(claims or []):
            cursor = found.cursor
            if found.resume_at is not None:
                self.add(replace(cursor, position=found.resume_at))
            names = self._names[cursor.kind]
            if cursor.name in names and (found.resume_at != cursor.position or _has_items(found)):
                names[cursor.name] = names.pop(cursor.name)  # it has been served
        if claims is not None and len(claims) < len(wanted):
            self._denied |= {c.queue for c in wanted} - {found.cursor.queue for found in claims}
        for cursor in wanted:
            if self._names[cursor.kind].get(cursor.name) == {}:
                del self._names[cursor.kind][cursor.name]


def _has_items(claims: Claims) -> bool:
    return len(claims.items) > len("[]")


def _served_last(claims: list[Claims]) -> list[Claims]:
    """Where a name has tenants, its queues are served in the order in which they are asked for."""
    return claims if len(claims) < 2 else sorted(claims, key=_has_items)


def has_room(slots: Slots, cursor: Cursor) -> bool:
    """Whether a claim with these slots could take anything from that queue."""
    if cursor.kind == "orchestration":
        return slots.orchestration > 0 and not (cursor.is_new and slots.starts == 0)
    if cursor.kind == "entity":
        return slots.entity > 0
    if slots.groups or slots.batches:
        return slots.items_that_fit(cursor.name, slots.activity) > 0
    return slots.activity > 0
