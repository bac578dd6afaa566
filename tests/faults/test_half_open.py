"""A connection that a proxy still acknowledges, and no longer forwards, is given up."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import dtpg
from tests.client.conftest import OnALoop
from tests.client.flows import echo
from tests.support.programs import eventually
from tests.support.proxy import Proxy


@pytest.fixture(autouse=True)
def _no_polling(monkeypatch):
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "600")


@pytest.fixture
def proxy(direct_url):
    """Never through a pooler, where nothing listens."""
    with closing(Proxy(direct_url)) as made:
        yield made


@pytest.fixture
def wait_for_pending(hub, proxy, monkeypatch):
    """Begins a wait for an instance that no worker hosts yet. Gives its future, once it listens."""
    monkeypatch.setenv("DTPG_CALL_TIMEOUT", "3")
    with ThreadPoolExecutor() as threads, dtpg.Client(proxy.url) as client:

        def begin(timeout):
            instance_id = hub.start(echo, "done")
            wait = client.wait_for_orchestration_completion
            waiting = threads.submit(wait, instance_id, timeout=timeout)
            eventually(proxy.listeners)
            return waiting

        yield begin


def test_a_worker_replaces_its_listener_and_finds_the_work_of_the_gap(hub, proxy, monkeypatch):
    monkeypatch.setenv("DTPG_CALL_TIMEOUT", "6")  # it also calls on that connection
    monkeypatch.setattr("dtpg.worker.scheduler.connection._PING_SECONDS", 2.0)
    with dtpg.Worker(proxy.url) as worker:
        worker.add_orchestrator(echo)
        worker.start()
        assert eventually(proxy.listeners) == 1
        proxy.swallow_listeners()
        assert hub.output(hub.start(echo, "in the gap")) == "in the gap"
        assert hub.output(hub.start(echo, "woken")) == "woken"
        assert proxy.listeners() == 1


@pytest.mark.parametrize("client_type", [dtpg.Client, OnALoop], ids=["sync", "async"])
def test_a_call_goes_through_although_the_clients_first_connection_is_half_open(
    hub, proxy, monkeypatch, client_type
):
    monkeypatch.setenv("DTPG_CALL_TIMEOUT", "6")
    swallowed = proxy.swallow_from("dtpg.schema_version")
    with client_type(proxy.url) as client:
        client.schedule_new_orchestration(echo)
    assert swallowed.is_set()
    assert hub.count("instances") == 1


def test_a_wait_replaces_its_connections_and_sees_the_ending_of_the_gap(
    hub, proxy, wait_for_pending
):
    waiting = wait_for_pending(timeout=None)
    proxy.swallow()
    proxy.recover()  # for new connections
    hub.serve(echo)
    assert waiting.result(30).get_output() == "done"
    eventually(proxy.listeners)


def test_a_wait_gives_up_on_a_server_that_has_vanished(proxy, wait_for_pending):
    waiting = wait_for_pending(timeout=3)  # the server must vanish before this runs out
    proxy.swallow()
    assert isinstance(waiting.exception(30), dtpg.DatabaseUnavailableError)
