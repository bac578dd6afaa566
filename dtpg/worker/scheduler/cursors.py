"""Where a worker believes that ready work begins. It probes nothing else."""

from collections.abc import Iterable

from dtpg.model.exchange import Claims, Head, Slots, is_new, is_suspect, rank_of
from dtpg.model.filters import Kind

_NAMES_A_CALL = 32


class Cursors:
    """A hint too many costs one empty probe. One too few waits for the next full look."""

    def __init__(self) -> None:
        # Each kind's names stand in the order in which they are served next.
        self._queues: dict[Kind, dict[str, dict[tuple[str, int], int]]] = {
            "orchestration": {},
            "activity": {},
            "entity": {},
        }
        self.activities = self._queues["activity"]
        self._suspects: dict[tuple[Kind, str, str, int], Head] = {}

    def __bool__(self) -> bool:
        return any(self._queues.values()) or bool(self._suspects)

    def add(self, head: Head) -> None:
        rank = rank_of(head.position)
        if is_suspect(rank):
            key = (head.kind, head.name, head.version, rank)
            self._suspects[key] = min(self._suspects.get(key, head), head, key=lambda h: h.position)
            return
        queues = self._queues[head.kind].setdefault(head.name, {})
        queue = (head.version, rank)
        queues[queue] = min(queues.get(queue, head.position), head.position)

    def saw(self, heads: Iterable[Head]) -> None:
        """Take in a full look. Suspects that it did not find have been run elsewhere."""
        self._suspects = {}
        for head in heads:
            self.add(head)

    def suspect(self) -> Head | None:
        return next(iter(self._suspects.values()), None)

    def wanted(self, slots: Slots) -> list[Head]:
        heads: list[Head] = []
        for kind, names in self._queues.items():
            if names and getattr(slots, kind) > 0:
                for _, (name, queues) in zip(range(_NAMES_A_CALL), names.items(), strict=False):
                    if kind == "activity" and (
                        (slots.transactions == 0 and name in slots.transactional)
                        or slots.by_name.get(name) == 0
                    ):
                        continue
                    heads += [
                        Head(kind, name, version, position)
                        for (version, rank), position in queues.items()
                        if slots.starts != 0 or not is_new(rank)
                    ]
        return heads

    def has_new_instances(self) -> bool:
        return any(
            is_new(rank) for queues in self._queues["orchestration"].values() for _, rank in queues
        )

    def asked(self, wanted: list[Head]) -> None:
        """The reply says what is left of these, so that nothing heard meanwhile is lost."""
        for head in wanted:
            rank = rank_of(head.position)
            if is_suspect(rank):
                del self._suspects[head.kind, head.name, head.version, rank]
            else:
                del self._queues[head.kind][head.name][head.version, rank]

    def answered(self, wanted: list[Head], claims: list[Claims] | None) -> None:
        """With no claims, the call failed, and everything is still wanted."""
        for head in wanted if claims is None else ():
            self.add(head)
        for found in claims or ():
            if found.resume_at is not None:
                self.add(Head(found.kind, found.name, found.version, found.resume_at))
            names = self._queues[found.kind]
            if found.resume_at != found.position and found.name in names:
                names[found.name] = names.pop(found.name)  # it has been served
        for head in wanted:
            if not self._queues[head.kind].get(head.name, True):
                del self._queues[head.kind][head.name]
