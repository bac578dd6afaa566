"""An instance whose history is too large to load can still be removed."""

import json
import secrets
import uuid

import pytest

import dtpg
from dtpg.store.errors import SCHEMA_VERSION

MEGABYTES = 12
# The pieces of large values that this transaction has read from the history.
CHUNKS_READ = """
    select pg_stat_get_xact_tuples_returned(indexrelid) from pg_index
    where indrelid = (select reltoastrelid from pg_class where oid = 'dtpg.history'::regclass)"""


def produce(ctx, _):
    return secrets.token_urlsafe(750_000)  # a megabyte that does not compress


async def hoard(ctx, _):
    for _ in range(MEGABYTES):
        await ctx.call_activity(produce)
    await ctx.wait_for_external_event("never")


@pytest.fixture
def huge(hub):
    """The id of a running instance that no worker has in memory."""
    with hub.serve(hoard, activities=[produce]):
        instance_id = hub.start(hoard)
        hub.waiting_for(instance_id, "event")
    return instance_id


def test_terminate_and_purge_send_none_of_it_to_a_client_or_a_worker(hub, proxy, huge):
    with dtpg.Worker(proxy.url) as worker, dtpg.Client(proxy.url) as client:
        worker.add_orchestrator(hoard)
        worker.start()
        client.terminate_orchestration(huge)
        state = client.wait_for_orchestration_completion(huge)
        assert state.runtime_status is dtpg.OrchestrationStatus.TERMINATED
        assert client.purge_orchestration(huge).deleted_instance_count == 1
    assert hub.is_empty("_instances", "history")
    assert proxy.reply_bytes < 200_000


def test_the_server_reads_none_of_it_to_terminate_and_no_more_than_it_deletes_to_purge(hub, huge):
    def chunks_read_by(operation):
        request = {
            "request_id": str(uuid.uuid4()),
            "schema": SCHEMA_VERSION,
            "instance_id": huge,
            "recursive": True,
        }
        with hub.db.transaction():
            before = hub.value(CHUNKS_READ)
            hub.rows("select dtpg.request(%s, %s)", operation, json.dumps(request))
            return hub.value(CHUNKS_READ) - before

    toast = hub.value(
        "select reltoastrelid::regclass::text from pg_class where oid = 'dtpg.history'::regclass"
    )
    chunks = hub.value(f"select count(*) from {toast}")
    assert chunks > 400 * MEGABYTES
    assert chunks_read_by("terminate") == 0
    assert hub.state(huge).runtime_status is dtpg.OrchestrationStatus.TERMINATED
    assert chunks_read_by("purge") == chunks
    assert hub.is_empty("_instances", "history")
