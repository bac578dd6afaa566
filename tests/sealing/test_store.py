"""Large payloads go to a store, and stay there exactly as long as something refers to them."""

import asyncio
import json
import os
import signal
import tempfile
import threading
from dataclasses import dataclass
from datetime import timedelta

import psycopg
import pytest

import dtpg
from dtpg.model import limits, payloads, spools
from dtpg.sealing import buckets
from dtpg.store.connect import connect
from tests.faults.chaos.sealing import references_query
from tests.sealing.support import (
    KEY,
    LARGE,
    SECRET,
    VAULT,
    Reversing,
    dump,
    echo,
    in_process,
    relay,
    twice,
    unreadable,
    use_every_feature,
    vault,
    waiting,
)
from tests.support.hub import Hub
from tests.support.postgres import apply_source, ordinary_role
from tests.support.programs import eventually

PAST_A_LEASE = timedelta(hours=1, seconds=1)


@pytest.fixture
def client(hub, folder):
    with dtpg.Client(hub.url, payload_store=folder.url) as made:
        yield made


def collect(client):
    """A purge ends with a collection, as a worker makes one every other second."""
    client.purge_orchestration("nothing")


def test_a_hub_that_uses_no_store_has_no_triggers(hub):
    hub.serve(relay, activities=[echo], encryption_keys=[KEY])
    assert hub.run(relay, LARGE) == LARGE
    assert not hub.rows("select from pg_trigger where tgname ~ 'references|full_size'")


def test_every_column_that_can_hold_a_payload_is_counted(hub):
    columns = hub.rows(
        """select table_name::text, column_name::text from information_schema.columns
           join information_schema.tables using (table_schema, table_name)
           where table_schema = 'dtpg' and table_type = 'BASE TABLE' and data_type = 'text'
             and column_name ~ 'input|output|payload|failure|status|heartbeat|events|state|data'"""
    )
    counted = hub.rows("select table_name, unnest(columns) from dtpg.payload_columns()")
    assert set(columns) <= set(counted)


def test_every_feature_stores_its_payloads_encrypted_and_keeps_an_exact_count(
    hub, folder, direct_url, bin_dir
):
    use_every_feature(hub, LARGE, encryption_keys=[KEY], payload_store=folder.url)
    hub.settle()

    text = dump(direct_url, bin_dir)
    assert len(text) < len(LARGE) * 2
    assert not any(b"Lovelace" in found for found in [text.encode(), *folder.contents()])
    [(found, counted)] = hub.rows(
        f"""select (select count(*) from ({references_query(hub.db)}) r),
                   (select sum(reference_count) from dtpg.stored_payloads)
                   + (select coalesce(sum(change), 0) from dtpg.reference_changes)"""
    )
    assert found == counted > 30

    client = hub.client
    client.delete_schedule("yearly")
    client.signal_entity(VAULT, "keep", None)
    for state in client.get_all_orchestration_states():
        client.terminate_orchestration(state.instance_id)
    hub.advance(timedelta(days=366))  # for the delayed signal
    client.signal_entity(VAULT, "keep", None)
    hub.serve(entities=[vault])
    eventually(lambda: hub.is_empty("entities"))
    for letter in client.dead_letters():
        client.drop_dead_letter(letter)
    client.purge_orchestrations_by()
    eventually(lambda: not folder.names() and hub.is_empty("stored_payloads", "payload_leases"))


def test_the_store_begins_at_256_kib_of_json(hub, client, folder):
    for value in ("x" * (256 * 1024 - 3), "é" * (128 * 1024 - 2)):
        client.schedule_new_orchestration("flow", input=value)
    assert folder.names() == []
    value = "é" * (128 * 1024 - 1)
    instance_id = client.schedule_new_orchestration("flow", input=value)
    assert [json.loads(content) for content in folder.contents()] == [value]
    assert client.get_orchestration_state(instance_id).get_input() == value
    with pytest.raises(dtpg.PayloadUnavailableError, match="DTPG_PAYLOAD_STORE"):
        hub.state(instance_id).get_input()


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_a_payload_that_is_passed_along_is_stored_once_and_goes_with_its_last_instance(
    hub, kind, request
):
    store = request.getfixturevalue(kind)

    async def parent(ctx, value):
        return await ctx.call_sub_orchestrator(relay, input=value, instance_id="child")

    hub.serve(parent, relay, activities=[echo], payload_store=store.url, encryption_keys=[KEY])
    assert hub.run(parent, LARGE, instance_id="parent") == LARGE
    [content] = store.contents()
    assert SECRET.encode() not in content

    hub.client.purge_orchestration("parent", recursive=False)
    assert hub.state("child").get_output() == LARGE
    hub.client.purge_orchestration("child")
    assert store.names() == []


@dataclass
class Document:
    text: str


def measure(ctx, document: Document):
    return len(document.text)


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_a_payload_beyond_the_databases_limit_passes_through_and_replays(hub, kind, request):
    text = 'é"\N{GRINNING FACE}\\' + "x" * limits.PAYLOAD_BYTES

    async def flow(ctx, value: str):
        value = await ctx.call_activity(in_process, input=value)
        await ctx.wait_for_external_event("go")
        kept = await ctx.call_entity(VAULT, "keep", value)
        return await ctx.call_activity(measure, input=Document(kept))

    def serve():
        options = {"payload_store": store.url, "encryption_keys": [KEY], "max_processes": 1}
        worker = dtpg.Worker(**options)
        worker.add_orchestrator(flow)
        worker.add_activity(in_process, process=is_first and kind == "folder")
        worker.add_activity(measure)
        worker.add_entity(vault)
        return hub.host(worker)

    store, is_first = request.getfixturevalue(kind), True
    with serve():
        instance_id = hub.start(flow, text)
        eventually(lambda: hub.value("select awaited_events from dtpg._instances"))
    is_first = False
    worker = serve()
    hub.client.raise_orchestration_event(instance_id, "go")

    assert hub.output(instance_id) == len(text)
    assert len(store.names()) == 2
    worker.check_replay([hub.events(instance_id)])


@pytest.mark.parametrize("value", ['\\"\n\N{GRINNING FACE}é\0' * 9, {"a": "b"}, ["a"]])
def test_a_spooled_value_is_the_same_wherever_its_chunks_end(value, monkeypatch):
    for size in range(13, 30):
        monkeypatch.setattr(spools, "CHUNK_BYTES", size)
        assert payloads.decode(spools.spool(json.dumps(value).encode()), "input") == value
        if isinstance(value, str):
            assert spools.read_string(spools.spool_string(value)) == value


def test_a_large_payload_stays_in_memory_where_no_temporary_file_can_be_made(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    data = os.urandom(3 * spools.CHUNK_BYTES + 1)
    assert spools.spool(data).read() == data


def test_a_transactional_activity_that_cannot_upload_rolls_back_and_spends_no_attempt(hub, folder):
    def book(ctx, _):
        ctx.connection.execute("insert into bookings values (%s)", [ctx.attempt])
        return LARGE

    async def flow(ctx, _):
        return await ctx.call_activity(book)

    hub.rows("create table bookings (attempt integer)")
    folder.path.rmdir()
    worker = dtpg.Worker(payload_store=folder.url)
    worker.add_orchestrator(flow)
    worker.add_activity(book, transactional=True)
    hub.host(worker)
    instance_id = hub.start(flow)
    assert "is unavailable" in eventually(lambda: hub.state(instance_id).stalled_reason)
    folder.path.mkdir()
    assert hub.output(instance_id) == LARGE
    assert hub.rows("select * from bookings") == [(1,)]


def test_a_read_follows_an_entity_whose_state_is_replaced_under_it(
    hub, client, folder, monkeypatch
):
    get = buckets._Folder.get

    def late_get(bucket, name, size):
        monkeypatch.setattr(buckets._Folder, "get", get)
        client.signal_entity(VAULT, "keep", "small")
        hub.settle()
        collect(client)
        return get(bucket, name, size)

    hub.serve(entities=[vault], payload_store=folder.url)
    client.signal_entity(VAULT, "keep", LARGE)
    hub.settle()
    monkeypatch.setattr(buckets._Folder, "get", late_get)
    assert client.get_entity(VAULT).get_state(str) == "small"


def test_roles_with_only_their_own_access_use_the_store(hub, folder, direct_url):
    with ordinary_role(direct_url) as (name, url), ordinary_role(direct_url) as (other, other_url):
        hub.rows(
            "select dtpg.grant_access(%s, 'client'), dtpg.grant_access(%s, 'worker')", name, other
        )
        with (
            dtpg.Client(url, payload_store=folder.url) as client,
            dtpg.Worker(other_url, payload_store=folder.url) as worker,
        ):
            instance_id = client.schedule_new_orchestration(relay, input=LARGE)
            worker.add_orchestrator(relay)
            worker.add_activity(echo)
            worker.start()
            assert client.wait_for_orchestration_completion(instance_id).get_output() == LARGE
            client.purge_orchestration(instance_id)
            eventually(lambda: not folder.names())


def test_the_limit_is_256_mib_with_a_store_and_16_without(hub, client, monkeypatch):
    too_large = "x" * limits.PAYLOAD_BYTES
    with pytest.raises(dtpg.LimitExceededError, match="or set DTPG_PAYLOAD_STORE"):
        hub.start("flow", too_large)
    assert limits.STORED_BYTES == 256 * 1024 * 1024
    monkeypatch.setattr(limits, "STORED_BYTES", len(too_large) + 1)
    with pytest.raises(dtpg.LimitExceededError, match=f"limit is {len(too_large) + 1}"):
        client.schedule_new_orchestration("flow", input=too_large)


def test_workers_delete_what_continuing_replacing_retention_and_entities_leave_behind(hub, folder):
    async def counting(ctx, value):
        if value[0] != "3":
            ctx.continue_as_new(str(int(value[0]) + 1) + LARGE)

    hub.serve(counting, waiting, entities=[vault], payload_store=folder.url)
    hub.wait(hub.start(counting, "0" + LARGE))
    for first in "ab":
        hub.start(waiting, first + LARGE, instance_id="reused", reuse_id_policy="terminate")
    for first in "cd":
        hub.client.signal_entity(VAULT, "keep", first + LARGE)
    hub.start(waiting, "e" + LARGE, instance_id="reused", reuse_id_policy="use_existing")
    hub.client.set_retention(timedelta(0))

    eventually(lambda: len(folder.names()) == 2 and hub.count("stored_payloads") == 2)
    assert sorted(content[1:2] for content in folder.contents()) == [b"b", b"d"]


def test_the_orphan_of_a_crash_between_upload_and_commit_is_collected(hub, client, folder, fleet):
    process = fleet.start(
        """
        import os, signal
        from dtpg.worker.sealing.outbound import SealingOutbox
        SealingOutbox._take_back = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

        @worker.activity
        def echo(ctx, value):
            return value * 300_000
        """,
        env={"DTPG_PAYLOAD_STORE": folder.url},
    )
    with hub.serve(relay):
        hub.start(relay, "x")
        assert process.wait(20) == -signal.SIGKILL
    assert not hub.rows("select from dtpg.reference_changes")

    collect(client)
    assert len(folder.names()) == 1  # for all that anyone knows, its writer is only slow
    hub._clock.advance(PAST_A_LEASE)
    collect(client)
    assert folder.names() == []


def test_an_upload_that_outlasts_its_lease_is_made_again(hub, client, folder, monkeypatch):
    put, names = buckets._Folder.put, []

    def slow_put(bucket, name, chunks, size):
        if not names:
            put(bucket, name, [b"the beginning"], size)
            hub._clock.advance(PAST_A_LEASE)
            collect(client)
        names.append(name)
        put(bucket, name, chunks, size)

    monkeypatch.setattr(buckets._Folder, "put", slow_put)
    instance_id = client.schedule_new_orchestration("flow", input=LARGE)
    assert folder.names() == names[1:]
    assert client.get_orchestration_state(instance_id).get_input() == LARGE

    (folder.files()[0].parent / names[0]).write_text("arrived late, and its writer died")
    hub._clock.advance(PAST_A_LEASE)
    collect(client)
    assert folder.names() == names[1:]


def test_a_reference_to_a_collected_object_is_refused(hub, client):
    envelope = client._sealing.sealer.seal(json.dumps(LARGE))
    hub._clock.advance(PAST_A_LEASE)
    collect(client)
    request = json.dumps({"instance_id": "@vault@a", "name": "keep", "payload": envelope})
    with pytest.raises(psycopg.Error, match="has been collected"):
        hub.rows("select dtpg.request('signal', %s)", request)


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
@pytest.mark.parametrize("commits", [True, False])
def test_an_open_transaction_keeps_its_payload_for_any_length_of_time(
    hub, client, folder, isolation, commits
):
    with connect(hub.url) as own, own.transaction(force_rollback=not commits):
        own.execute(f"set transaction isolation level {isolation}; select 1")
        client.schedule_new_orchestration("flow", input=LARGE, instance_id="a", connection=own)
        hub._clock.advance(timedelta(days=3))
        collect(client)
        assert len(folder.names()) == 1
    collect(client)
    assert len(folder.names()) == commits
    if commits:
        assert client.get_orchestration_state("a").get_input() == LARGE


def test_an_outage_delays_work_fails_none_and_lets_small_work_pass(hub, folder):
    calls, away = [], folder.path.with_name("away")

    def produce(ctx, _):
        calls.append(ctx.attempt)
        return "made" + LARGE

    async def producing(ctx, _):
        return len(await ctx.call_activity(produce))

    options = {"payload_store": folder.url, "max_activities": 1}
    hub.serve(producing, relay, twice, activities=[produce], **options)
    hub.run(producing)
    reading = hub.start(relay, LARGE)
    eventually(lambda: hub.value("select count(*) from dtpg.work_items where task <> 0"))
    hub.client.purge_orchestrations_by()
    folder.path.rename(away)
    hub.serve(activities=[echo], **options)
    writing = hub.start(producing)

    stalls = "select count(*) from dtpg._instances where stalled_reason ~ 'store .* is unavailable'"
    eventually(lambda: hub.value(stalls) == 2)
    assert hub.output(hub.start(relay, "small")) == "small"
    away.rename(folder.path)
    assert (hub.output(reading), hub.output(writing)) == (LARGE, len(LARGE) + 4)
    assert calls == [1, 1]
    assert [event.attempt for event in hub.events(reading, dtpg.TaskCompletedEvent)] == [1]


def test_a_hanging_s3_server_holds_up_neither_a_worker_nor_an_event_loop(hub, bucket):
    async def meanwhile():
        async with dtpg.AsyncClient(hub.url, payload_store=bucket.url) as client:
            bucket.server.suspend()
            try:
                start = asyncio.create_task(
                    client.schedule_new_orchestration(relay, input="2" + LARGE)
                )
                await client.raise_orchestration_event(held, "go")
                small = await client.schedule_new_orchestration(relay, input="small")
                await client.wait_for_orchestration_completion(small, timeout=20)
                assert not start.done()
            finally:
                bucket.server.resume()
            return await start

    hub.serve(relay, twice, activities=[echo], payload_store=bucket.url)
    hub.waiting_for(held := hub.start(twice, LARGE), "event")
    assert hub.output(asyncio.run(meanwhile())) == "2" + LARGE
    assert hub.output(held) == [LARGE, None]


def test_an_upload_outlives_a_half_open_connection_within_the_calls_time(
    hub, folder, proxy, monkeypatch
):
    monkeypatch.setenv("DTPG_CALL_TIMEOUT", "6")
    with dtpg.Client(proxy.url, payload_store=folder.url) as client:
        proxy.swallow_from("reserve_payload")
        instance_id = client.schedule_new_orchestration("flow", input=LARGE)
        assert client.get_orchestration_state(instance_id).get_input() == LARGE


def test_a_client_gives_up_on_an_absent_store_with_nothing_started(hub, closed_port, monkeypatch):
    monkeypatch.setenv("DTPG_CALL_TIMEOUT", "0.3")
    options = f"endpoint=http://127.0.0.1:{closed_port}&access_key_id=a&secret_access_key=hunter2"
    with (
        dtpg.Client(hub.url, payload_store=f"s3://payloads?region=x&{options}") as client,
        pytest.raises(dtpg.PayloadUnavailableError, match="s3://payloads is unavailable") as caught,
    ):
        client.schedule_new_orchestration("flow", input=LARGE)
    assert "hunter2" not in str(caught.value)
    assert hub.is_empty("_instances")


@pytest.mark.parametrize("url", ["", "/var/payloads", "ftp://host/a", "s3://", "file://relative"])
def test_a_wrong_store_url_is_refused(url):
    with pytest.raises(dtpg.ConfigurationError, match="s3://bucket/prefix"):
        dtpg.Client("dbname=unused", payload_store=url)


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_object_is_never_taken_for_the_payload(hub, folder, damage):
    with dtpg.Client(
        hub.url, payload_store=folder.path, encryption_keys=KEY, codec=Reversing()
    ) as c:
        instance_id = c.schedule_new_orchestration("flow", input=LARGE)
        [file] = folder.files()
        assert c.get_orchestration_state(instance_id).get_input() == LARGE
        file.write_bytes(damage(file.read_bytes()))
        with pytest.raises(dtpg.PayloadUnavailableError, match="Restore it"):
            c.get_orchestration_state(instance_id).get_input()


def test_a_worker_without_the_store_leaves_the_work_for_one_that_has_it(hub, client, folder):
    instance_id = client.schedule_new_orchestration(relay, input=LARGE)
    hub.serve(relay, activities=[echo])
    [finding] = eventually(lambda: unreadable(hub))
    assert "DTPG_PAYLOAD_STORE" in finding.fix
    hub.serve(relay, activities=[echo], payload_store=folder.url)
    assert hub.output(instance_id) == LARGE


def test_two_hubs_share_a_store_and_delete_only_their_own(hub, client, folder):
    apply_source(hub.url, schema="other")
    client.schedule_new_orchestration("flow", input=LARGE, instance_id="a")
    with Hub(hub.url, "other") as other:
        other.serve(relay, activities=[echo], payload_store=folder.url)
        assert other.run(relay, LARGE, instance_id="a") == LARGE
        assert len(folder.names()) == 2
        other.client.purge_orchestration("a")
    assert len(folder.names()) == 1
    assert client.get_orchestration_state("a").get_input() == LARGE


def test_erasing_a_tenant_leaves_none_of_its_objects_and_touches_no_others(hub, folder):
    async def customer(ctx, value):
        await ctx.call_activity(echo, input=LARGE)  # the same for every tenant
        ctx.send_event("nobody", "lost", data=f"lost {value}")
        await ctx.call_sub_orchestrator(waiting, input=f"child {value}")

    hub.serve(customer, waiting, activities=[echo], payload_store=folder.url)
    for tenant in ("acme", "other"):
        hub.start(customer, f"{tenant} {LARGE}", tenant=tenant, instance_id=tenant)
        given = {"input": f"later {tenant} {LARGE}", "tenant": tenant}
        hub.client.create_schedule(tenant, waiting, cron="@yearly", **given)
    eventually(lambda: hub.count("_dead_letters") == 2 and hub.count("_instances") == 4)
    hub.settle()
    others = [content for content in folder.contents() if b"acme" not in content]
    assert (len(others), len(folder.names())) == (5, 9)

    hub.client.erase_tenant("acme")
    assert folder.contents() == others
    assert hub.state("other").get_input() == f"other {LARGE}"


def test_a_process_with_another_store_forgets_no_object(hub, client, folder, tmp_path, caplog):
    client.terminate_orchestration(client.schedule_new_orchestration("flow", input=LARGE))
    with dtpg.Client(hub.url, payload_store=tmp_path) as wrong:
        wrong.purge_orchestrations_by()
    assert f"not deleted, since they are in {folder.url} " in caplog.text
    hub._clock.advance(PAST_A_LEASE)
    collect(client)
    assert folder.names() == []


def test_a_workers_budget_counts_stored_payloads_at_their_full_size(hub, folder, monkeypatch):
    monkeypatch.setenv("DTPG_PAYLOAD_BUDGET_MIB", "1")
    may_end = threading.Event()

    def hold(ctx, value):
        return may_end.wait(30)

    async def fan_out(ctx, _):
        inputs = [letter * 9 * 1024 * 1024 for letter in "abc"]
        return await dtpg.when_all([ctx.call_activity("hold", input=one) for one in inputs])

    async def small(ctx, _):
        return await ctx.call_activity(echo, input=1)

    hub.serve(fan_out, small, payload_store=folder.url)
    instance_id = hub.start(fan_out)
    eventually(lambda: hub.value("select count(*) from dtpg.work_items where bytes > 9e6") == 3)
    hub.serve(activities=[hold, echo], payload_store=folder.url)
    eventually(lambda: hub.route("activity", "hold").running)
    assert hub.output(hub.start(small)) == 1
    assert hub.route("activity", "hold").running == 1
    may_end.set()
    assert hub.output(instance_id) == [True] * 3


def test_an_unread_event_beyond_the_databases_limit_is_saved_after_a_replay(hub, folder):
    async def flow(ctx, has_continued):
        if has_continued:
            return len(await ctx.wait_for_external_event("large"))
        await ctx.wait_for_external_event("first")
        await ctx.wait_for_external_event("second")
        return ctx.continue_as_new(True, save_events=True)

    with hub.serve(flow, payload_store=folder.url):
        instance_id = hub.start(flow)
        hub.client.raise_orchestration_event(instance_id, "large", data="x" * limits.PAYLOAD_BYTES)
        hub.client.raise_orchestration_event(instance_id, "first")
        hub.waiting_for(instance_id, "event", "second")
    hub.client.raise_orchestration_event(instance_id, "second")
    hub.serve(flow, payload_store=folder.url)
    assert hub.output(instance_id) == limits.PAYLOAD_BYTES


def test_a_hub_that_is_replaced_under_a_live_client_keeps_its_objects(hub, client):
    client.schedule_new_orchestration("flow", input=LARGE)
    hub.rows("drop schema dtpg cascade")  # as a restore from before the store's first use does
    apply_source(hub.url)
    instance_id = client.schedule_new_orchestration("flow", input=LARGE)
    collect(client)
    assert client.get_orchestration_state(instance_id).get_input() == LARGE


def test_new_work_never_shares_an_object_that_the_store_has_lost(client, folder):
    client.schedule_new_orchestration("flow", input=LARGE)
    folder.files()[0].unlink()  # as a restored catalog finds it
    for _ in range(2):
        instance_id = client.schedule_new_orchestration("flow", input=LARGE)
        assert client.get_orchestration_state(instance_id).get_input() == LARGE
    assert len(folder.names()) == 1


def test_a_process_that_starts_while_the_folder_is_away_does_not_make_it_anew(
    hub, client, folder, monkeypatch
):
    client.schedule_new_orchestration("flow", input=LARGE)
    folder.path.rename(folder.path.with_name("away"))
    folder.path.mkdir()  # an empty mount point
    monkeypatch.setenv("DTPG_CALL_TIMEOUT", "0.3")
    with (
        dtpg.Client(hub.url, payload_store=folder.url) as late,
        pytest.raises(dtpg.PayloadUnavailableError, match="There is no folder"),
    ):
        late.schedule_new_orchestration("flow", input="other" + LARGE)
    assert list(folder.path.iterdir()) == []
    assert hub.count("_instances") == 1


def test_a_mistyped_folder_is_refused_and_not_made(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("DTPG_CALL_TIMEOUT", "0.3")
    with (
        dtpg.Client(hub.url, payload_store=tmp_path / "stroe") as client,
        pytest.raises(dtpg.PayloadUnavailableError, match=r"stroe\. Mount or create it"),
    ):
        client.schedule_new_orchestration("flow", input=LARGE)
    assert not (tmp_path / "stroe").exists()
    assert hub.is_empty("_instances")
