"""What a page or an action is given."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from starlette.responses import RedirectResponse, Response

from dtpg.client import browsing
from dtpg.client.admin import DashboardClient
from dtpg.client.findings import Finding
from dtpg.dashboard.inputs import Fields, integer
from dtpg.dashboard.readings import Readings
from dtpg.dashboard.rendering import link, render
from dtpg.model.hubs import DEFAULT_SCHEMA

T = TypeVar("T")

ROWS = 50
PATIENCE = 0.04
"""How long a page waits for a shared read before it shows the previous one."""


@dataclass
class Paged(Generic[T]):
    """The part of a list that is shown. The query's `field` says how many rows to skip."""

    rows: list[T]
    field: str
    skipped: int
    size: int
    total: int


@dataclass
class Visit:
    """One request, with the means to read the hub and to answer."""

    client: DashboardClient
    readings: Readings
    read_only: bool
    query: Fields
    form: Fields

    @cached_property
    def hub(self) -> browsing.Hub:
        return self.client.run(browsing.hub())

    def findings(self) -> list[Finding]:
        return self.readings.findings.peek(PATIENCE) or []

    def rows_of(self, rows: list[T], field: str = "skip", size: int = ROWS) -> Paged[T]:
        skipped = integer(self.query, field) or 0
        return Paged(rows[skipped : skipped + size], field, skipped, size, len(rows))

    def page(self, template: str, /, **values: object) -> Response:
        routing = self.readings.routing.peek(0)
        return render(
            template,
            hub=self.hub,
            schema=None if self.client.schema == DEFAULT_SCHEMA else self.client.schema,
            now=self.hub.now,
            read_only=self.read_only,
            query={name: value for name, value in self.query.items() if name != "done"},
            done=self.query.get("done"),
            unhosted_routes=sum(bool(r.unhosted) for r in routing.routes) if routing else 0,
            **values,
        )

    def go_to(self, page: str, /, **query: object) -> Response:
        """After an action, show its result at an address that is safe to reload."""
        return RedirectResponse(link(page, **query, done=self.form["action"]), 303)
