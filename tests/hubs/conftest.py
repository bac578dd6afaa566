"""Each database here has two hubs: `hub` in the schema dtpg, and `staging`."""

import pytest

from dtpg.store.sandbox import scratch_database
from tests.support.hub import Hub
from tests.support.postgres import apply_source


@pytest.fixture(scope="package")
def template(server_url, template):
    with scratch_database(server_url, template) as url:
        apply_source(url, schema="staging")
        yield url


@pytest.fixture(autouse=True)
def _own_workers(monkeypatch):
    """A worker of another hub that awaits garbage collection would refuse later tests' clients."""
    monkeypatch.setattr("dtpg.settings._hubs_of_workers", {})


@pytest.fixture
def staging(url):
    with Hub(url, "staging") as fresh:
        yield fresh
