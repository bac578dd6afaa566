"""Each database here has two hubs: `hub` in the schema dtpg, and `staging`."""

import pytest

from dtpg.store.sandbox import scratch_database
from tests.support.hub import Hub
from tests.support.postgres import apply_source


@pytest.fixture(scope="package")
def _two_hubs(server_url, template):
    with scratch_database(server_url, template) as url:
        apply_source(url, schema="staging")
        yield url


@pytest.fixture
def direct_url(server_url, _two_hubs):
    with scratch_database(server_url, _two_hubs) as fresh:
        yield fresh


@pytest.fixture
def staging(url):
    with Hub(url, "staging") as fresh:
        yield fresh
