"""How much a worker asks for. What it may have is the scheduler's to decide."""

from dtpg.model.exchange import Batch, Call, Claims, Cursor, SlotGroup, Slots, Turn
from dtpg.model.leases import Declared
from dtpg.worker.ledger import SMALL_BYTES, Capacity, Room
from dtpg.worker.scheduler.cursors import Cursors, has_room
from dtpg.worker.scheduler.quarantine import Quarantine

_TURNS_A_CALL = 500
_STARTS_A_PACE = 100
_PACE_SECONDS = 0.05


class SlotPlanner:
    """Spends the free slots: on eager activities first, and then on claims."""

    def __init__(self, declared: Declared, cursors: Cursors, transactional: list[str]) -> None:
        self._transactional = transactional
        self._activities = declared["activity"]
        self._cursors = cursors
        self.is_open = True
        """False once the worker has stopped claiming."""
        self._quarantine = Quarantine()
        self._starts_need_slots = bool(self._activities)
        self._started_at = 0.0
        self.passed_over: dict[int, Cursor] = {}
        """Where to look again for large items, once their kind has room."""

    def hosts(self, call: Call) -> bool:
        versions = self._activities.get(call.name)
        is_declared = versions is not None and (not versions or call.version in versions)
        # A transactional activity's result commits by itself, so there is nothing to fold.
        return is_declared and call.name not in self._transactional

    def hosts_name(self, name: str) -> bool:
        return name in self._activities and name not in self._transactional

    def ask(
        self,
        batch: Batch,
        free: Capacity,
        room: Room,
        unbegun: int,
        is_empty_handed: bool,
        now: float,
    ) -> None:
        """Fill in what the batch claims. `unbegun` instances are held and await a first turn."""
        cursors = self._cursors
        if not self.is_open:
            return
        if self.passed_over:
            for cursor in [c for c in self.passed_over.values() if c.kind not in room.full]:
                cursors.add(self.passed_over.pop(cursor.queue))
        suspect = cursors.suspect()
        if self._quarantine.is_on(suspect is not None, is_empty_handed, now):
            if suspect is not None and is_empty_handed:
                batch.wanted, batch.slots = [suspect], Slots()
                setattr(batch.slots, suspect.kind, 1)
            return

        slots = batch.slots = Slots(
            min(free.orchestrations, _TURNS_A_CALL), free.activities, free.entities
        )
        has_backlog = bool(cursors.activities)
        if names_differ := bool(free.groups or free.batches or room.by_name):
            self._limit_names(slots, free, room)
            # What waits for a slot of its own group is not overtaken by giving the others away.
            has_backlog = any(slots.items_that_fit(name, 1) > 0 for name in cursors.activities)
        if self._activities and not has_backlog:
            self._mark_eager(batch.turns, slots, room, names_differ)
        activities = slots.activity
        for name in slots.batches:
            activities = max(activities, slots.items_that_fit(name, slots.activity))
        slots.starts = self._starts(0 if has_backlog else activities - unbegun, now)
        if room.full:
            slots.largest = dict.fromkeys(room.full, SMALL_BYTES)
        batch.wanted = cursors.wanted(slots)
        if suspect is not None and has_room(slots, suspect):
            batch.wanted.append(suspect)

    def _limit_names(self, slots: Slots, free: Capacity, room: Room) -> None:
        """Add what holds for some names only: groups, batches and room for large results."""
        slots.groups, slots.batches = list(free.groups.values()), free.batches
        for name, fitting in room.by_name.items():
            if name in slots.batches:
                slots.batches[name].most = min(slots.batches[name].most, fitting)
            else:
                slots.groups.append(SlotGroup([name], fitting))
        for name, spare in free.spare_ahead.items():
            if self._may_claim_ahead(slots, name):
                slots.batches[name].spare = spare

    def _may_claim_ahead(self, slots: Slots, name: str) -> bool:
        """Whether no other name waits for the slot, which an early claim would keep from it."""
        full = [group for group in slots.groups if group.slots <= 0]
        own = [group for group in full if name in group.names]
        if slots.activity > 0 and not own:  # the next batch gets a slot of its own
            return False
        for other in self._cursors.activities.keys() - {name}:
            theirs = [group for group in full if other in group.names]
            lacks_slot = bool(theirs) or slots.activity <= 0
            could_use_this_one = all(group in own for group in theirs)
            if lacks_slot and could_use_this_one:
                return False
        return True

    def _mark_eager(self, turns: list[Turn], slots: Slots, room: Room, names_differ: bool) -> None:
        """Ask for new activities already claimed, and take their slots.

        Unless `names_differ`, each takes just one of `slots.activity`, which spares two calls.
        """
        bytes_left = room.activity_bytes
        for turn in turns:
            cancelled = set(turn.actions.cancels) if turn.actions is not None else ()
            for call in turn.calls:
                if slots.activity <= 0 and not names_differ:
                    return
                if not self.hosts(call) or call.task in cancelled:
                    continue
                if names_differ and slots.items_that_fit(call.name, slots.activity) <= 0:
                    continue
                if (size := len(call.input or "")) > SMALL_BYTES:
                    if bytes_left <= 0:
                        continue
                    bytes_left -= size
                call.eager = True
                if names_differ:
                    slots.use(call.name)
                else:
                    slots.activity -= 1
        if bytes_left <= 0 and "activity" not in room.full:
            room.full.append("activity")

    def _starts(self, free_activities: int, now: float) -> int | None:
        """Begin instances no faster than their activities can run here, so that none queues.

        With no slot free some still begin, since they may need none.
        """
        if not self._starts_need_slots:
            return None
        starts = max(free_activities, 0)
        return max(starts, _STARTS_A_PACE) if now >= self._started_at + _PACE_SECONDS else starts

    def began(self, turn: Turn) -> None:
        """Learn from a first turn whether new instances need this worker's activity slots."""
        self._starts_need_slots = bool(self._activities) and any(map(self.hosts, turn.calls))

    def claimed(self, claims: Claims, now: float) -> None:
        if claims.cursor.is_suspect:
            self._quarantine.claimed(claims.deaths, now)
        elif claims.cursor.is_new:
            self._started_at = now

    def pass_over(self, cursor: Cursor) -> None:
        """Only small items were claimed from this cursor on."""
        if cursor.position <= self.passed_over.get(cursor.queue, cursor).position:
            self.passed_over[cursor.queue] = cursor

    def next_change(self, now: float) -> float | None:
        """When it would ask for something that it holds back now."""
        if not self.is_open:
            return None
        if now < self._quarantine.ends:
            return min(self._quarantine.ends, now + _PACE_SECONDS)
        if now < (ends := self._started_at + _PACE_SECONDS) and self._cursors.has_new_instances():
            return ends
        return None
