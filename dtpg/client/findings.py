"""What `dtpg doctor` reports, and the words that all its findings share."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import msgspec

from dtpg.model.filters import Kind
from dtpg.model.labels import Requirement


@dataclass(frozen=True, slots=True)
class Finding:
    """Something that needs an operator. `kind`, `name` and `version` are set for a route."""

    code: str
    message: str
    fix: str
    kind: Kind | None = None
    name: str | None = None
    version: str | None = None
    nearest_name: str | None = None
    """The declared name that was probably meant."""
    require: Requirement | None = field(default=None, hash=False)
    """Set if it is only about the route's work of that requirement, which may be empty."""


class Route(msgspec.Struct):
    """The kind, name and version that a finding is about."""

    kind: Kind
    name: str
    version: str

    def __str__(self) -> str:
        version = f' in version "{self.version}"' if self.version else ""
        return f'{self.kind} "{self.name}"{version}'

    def finding(self, code: str, message: str, fix: str, nearest: str | None = None) -> Finding:
        return Finding(code, message, fix, self.kind, self.name, self.version or None, nearest)


class Facts(msgspec.Struct):
    """A part of what `dtpg.diagnose` gives."""

    now: datetime
    cap: int

    def counted(self, count: int) -> str:
        return f"{count:,}+" if count >= self.cap else f"{count:,}"


def in_words(span: timedelta) -> str:
    """Return a duration in its largest fitting unit, such as `4 min`."""
    seconds = max(span.total_seconds(), 0)
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in sorted(set(names)))
