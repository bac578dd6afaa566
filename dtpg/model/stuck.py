"""Code that holds a slot of its worker and cannot be stopped, and what to do about it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from dtpg.model.filters import Kind

StuckReason = Literal["not_stopping", "blocking_loop", "slow_operation"]

PROBLEMS: dict[StuckReason, str] = {
    "not_stopping": "was cancelled or has timed out, but runs on and keeps its slot",
    "blocking_loop": "is on a blocked event loop, where no async activity can go on",
    "slow_operation": "is in a long operation, and all its other operations wait",
}
FIXES: dict[StuckReason, str] = {
    "not_stopping": "Have it check ctx.cancelled or let CancelledError through, and give its calls "
    "timeouts. With process=True it would be killed.",
    "blocking_loop": "Move the blocking call into asyncio.to_thread, or make the activity a plain "
    "`def`.",
    "slow_operation": "Give its calls timeouts, or move the work into an activity.",
}


@dataclass(frozen=True, slots=True)
class StuckWork:
    """Code that holds a slot of its worker, and that the worker cannot stop."""

    kind: Kind
    name: str
    version: str | None
    instance_id: str
    reason: StuckReason
    since: datetime
