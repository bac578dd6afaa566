"""The clients of dtpg's own tools, which also run operations that users' clients do not offer."""

from typing import TypeVar

from dtpg.client.asynchronous import AsyncClient
from dtpg.client.blocking import Client
from dtpg.client.steps import Plan, Query, Retries

T = TypeVar("T")


class AdminClient(Client):
    """The command line's client."""

    @property
    def encrypts(self) -> bool:
        at_rest = self._settings.at_rest
        return bool(at_rest.keys) or at_rest.codec is not None

    def run(self, operation: Plan[T]) -> T:
        return self._run(operation)


class DashboardClient(AdminClient):
    """Gives up on an absent server while a visitor is still looking."""

    _shows_outages = True

    def _retries(self, query: Query) -> Retries:
        return Retries(self._settings.call_timeout, patience=1.0)


class AsyncAdminClient(AsyncClient):
    """The gateway's client."""

    async def run(self, operation: Plan[T]) -> T:
        return await self._run(operation)
