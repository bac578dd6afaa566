"""Most tests share one gateway process, since starting one takes a second. Its hub is emptied."""

import pytest

from tests.gateway.support import Gateway
from tests.support.hub import Hub
from tests.support.postgres import scratch_database
from tests.support.programs import eventually

_TABLES = "_instances history critical_sections work_items timers inbox sends routes receipts"


@pytest.fixture(scope="package")
def _shared(server_url, template, tmp_path_factory):
    with (
        scratch_database(server_url, template) as url,
        Gateway(url, tmp_path_factory.mktemp("gateway")) as gateway,
    ):
        yield url, gateway


@pytest.fixture
def native(_shared):
    """dtpg's own client and workers, on the hub of `gateway`."""
    url, gateway = _shared
    logged = len(gateway.log())
    with Hub(url) as hub:
        yield hub
        gateway.disconnect_workers()
        eventually(lambda: not hub.value("select count(*) from dtpg._workers where sdk"))
    with Hub(url) as hub:
        hub.rows(";".join(f"delete from dtpg.{table}" for table in _TABLES.split()))
    print(log := gateway.log()[logged:])
    assert "Traceback" not in log


@pytest.fixture
def gateway(_shared, native):
    return _shared[1]


@pytest.fixture
def own_gateway(url, tmp_path):
    """A gateway on the database of `url` and `hub`, for a test that ends it or moves the clock."""
    with Gateway(url, tmp_path) as gateway:
        yield gateway
