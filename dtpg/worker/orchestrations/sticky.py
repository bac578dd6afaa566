"""Whether a worker keeps an instance after a turn, for what the turn has set going.

A sticky instance needs no new work item and no claim for its next turn. But if the answer is slow,
letting go costs an empty turn. So a worker learns which names answer quickly.
"""

from dtpg.model.exchange import Turn

STICKY_SECONDS = 0.25
_FIRMEST = 8
_MOST_NAMES = 10_000


def awaited_name(turn: Turn) -> str | None:
    """The first activity, child or entity that the turn asks for an answer."""
    if turn.calls:
        return turn.calls[0].name
    if turn.actions is None:
        return None
    if turn.actions.starts:
        return turn.actions.starts[0].name
    asking = (send for send in turn.actions.sends if send.task is not None)
    return next((f"@{send.name}" for send in asking), None)


class Stickiness:
    """Learns which names answer soon enough to keep an instance for."""

    def __init__(self) -> None:
        self._quickness: dict[str, int] = {}

    def is_worthwhile(self, name: str, *, if_unknown: bool) -> bool:
        return self._quickness.get(name, 0) + if_unknown > 0

    def learn(self, name: str, waited: float) -> None:
        before = self._quickness.get(name, 0)
        after = before + (1 if waited < STICKY_SECONDS else -1)
        if abs(after) <= _FIRMEST:
            if len(self._quickness) >= _MOST_NAMES:
                self._quickness.clear()
            self._quickness[name] = after
