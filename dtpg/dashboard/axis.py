"""Lays a timeline's steps out along the time axis."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from dtpg.client.timeline import Step


class Bar(NamedTuple):
    """The part of the axis in which a step waited, or ran."""

    phase: str
    left: float
    width: float
    """In percent of the axis, like `left`."""


class Axis(NamedTuple):
    """The span of time that a timeline shows."""

    start: datetime
    end: datetime

    def bars(self, step: Step) -> Iterator[Bar]:
        end = step.ended_at or self.end
        started = end if step.started_at is None else min(max(step.started_at, step.began_at), end)
        yield self._bar("wait", step.began_at, started)
        if step.started_at is not None:
            yield self._bar("run", started, end)

    def _bar(self, phase: str, start: datetime, end: datetime) -> Bar:
        whole = max((self.end - self.start).total_seconds(), 1e-6)
        width = min(max(100 * (end - start).total_seconds() / whole, 0.6), 100)
        left = min(max(100 * (start - self.start).total_seconds() / whole, 0), 100 - width)
        return Bar(phase, round(left, 2), round(width, 2))
