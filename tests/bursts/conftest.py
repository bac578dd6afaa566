import pytest

from dtpg.store.connect import connect
from tests.cli.conftest import cli
from tests.client.conftest import background, client, client_for
from tests.client.test_repeats import first_try

__all__ = ["background", "cli", "client", "client_for", "first_try"]


@pytest.fixture
def caller(hub):
    """Opens a connection whose transaction stays open until the test commits it."""
    opened = []

    def begin(isolation="read committed"):
        opened.append(connect(hub.url))
        opened[-1].prepare_threshold = None
        opened[-1].execute(f"begin isolation level {isolation}")
        return opened[-1]

    yield begin
    for connection in opened:
        connection.close()
