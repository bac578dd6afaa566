import asyncio
import inspect
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

import dtpg
from dtpg import OrchestrationStatus as Status
from dtpg.store import pools
from tests.client.flows import echo, sessions
from tests.support.hub import Hub
from tests.support.postgres import apply_source
from tests.support.programs import eventually, run


def test_both_clients_have_the_same_methods():
    def methods(cls):
        return {n: inspect.signature(m) for n, m in vars(cls).items() if not n.startswith("_")}

    assert methods(dtpg.Client) == methods(dtpg.AsyncClient)


def test_calls_and_waits_survive_a_server_restart(own_server, client_for, background, monkeypatch):
    apply_source(own_server.url)
    with client_for(own_server.url) as client:
        client.schedule_new_orchestration(echo, instance_id="before")
        own_server.stop()
        own_server.start()
        client.schedule_new_orchestration(echo, instance_id="after")

        monkeypatch.setenv("DTPG_CALL_TIMEOUT", "0.3")
        with client_for(own_server.url) as hasty:
            own_server.stop()
            ended = background(hasty.wait_for_orchestration_completion, "before", timeout=60)
            for _ in range(2):  # so the wait has lasted longer than any call may
                with pytest.raises(dtpg.DatabaseUnavailableError, match=r"Gave up after 0\.3 s"):
                    hasty.backlog()
            own_server.start()
            client.terminate_orchestration("before")
            assert ended.result(10).runtime_status is Status.TERMINATED
        assert len(client.get_all_orchestration_states()) == 2


def test_a_restart_whose_reply_is_lost_applies_once(hub, proxy, client_for):
    hub.client.terminate_orchestration(hub.start(echo, instance_id="a"))
    with client_for(proxy.url) as client:
        for with_new_id in (True, False):
            lost = proxy.lose_reply("restart")
            new_id = client.restart_orchestration("a", restart_with_new_instance_id=with_new_id)
            assert lost.is_set()
            assert hub.state(new_id).runtime_status is Status.PENDING
    assert hub.count("instances") == hub.count("work_items") == 2


def test_a_database_without_the_schema_names_the_fix(empty_url, client_for):
    with client_for(empty_url) as client:
        for call in (client.backlog, lambda: client.wait_for_orchestration_completion("a")):
            with pytest.raises(dtpg.SchemaMismatchError, match="dtpg migrate"):
                call()
        apply_source(empty_url)
        assert client.backlog() == []


def test_an_async_client_can_be_used_from_one_loop_after_another(hub):
    client = dtpg.AsyncClient(hub.url)

    async def last():
        async with client:
            return await client.get_orchestration_state(instance_id)

    instance_id = asyncio.run(client.schedule_new_orchestration(echo))
    assert asyncio.run(last()).name == "echo"


FORKING = """
import os, dtpg
client = dtpg.Client()
def use():
    for _ in range(20):
        instance_id = client.schedule_new_orchestration("echo", input=os.getpid())
        assert client.wait_for_orchestration_completion(instance_id).get_output() == os.getpid()
use()
child = os.fork()
use()
if child:
    assert os.wait()[1] == 0
    use()
"""


def test_a_client_that_is_forked_and_never_closed_works_and_exits_quietly(hub):
    hub.serve(echo)
    program = (sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING)
    result = run(*program, env={"DATABASE_URL": hub.url, "DTPG_POLL_INTERVAL": "60"})
    assert (result.returncode, result.stderr) == (0, "")


def test_a_servers_own_defaults_change_nothing(hub, client_for):
    name = hub.value("select current_database()")
    for setting in (
        "timezone = 'Pacific/Kiritimati'",
        "datestyle = 'German'",
        "default_transaction_isolation = 'serializable'",
    ):
        hub.rows(f"alter database {name} set {setting}")
    never = datetime.max.replace(tzinfo=UTC)
    with client_for(hub.url) as client:
        instance_id = client.schedule_new_orchestration(echo, start_at=never)
        assert client.get_orchestration_state(instance_id).waiting_on[0].until == never
        assert client.get_all_orchestration_states()[0].waiting_on[0].until == never


def test_a_client_has_at_most_ten_connections_and_closes_those_it_no_longer_needs(hub, monkeypatch):
    instance_id, own = hub.start(echo), "application_name = 'counted'"
    monkeypatch.setattr(pools, "_APPLICATION", "counted")
    with dtpg.Client(hub.url) as client, ThreadPoolExecutor(15) as threads, Hub(hub.url) as other:
        with other.db.transaction():
            other.rows("select from dtpg._instances for update")
            calls = [threads.submit(client.resume_orchestration, instance_id) for _ in range(15)]
            eventually(lambda: sessions(hub, f"{own} and wait_event_type = 'Lock'") == 10)
        for call in calls:
            call.result(20)
        assert sessions(hub, own) == 10
        monkeypatch.setattr(pools, "_IDLE_SECONDS", 0)
        eventually(lambda: client.backlog() and sessions(hub, own) == 1)
