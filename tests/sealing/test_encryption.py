"""Payloads are encrypted at rest, and a missing key loses nothing."""

import asyncio
import itertools
import json
import threading
from typing import get_args

import msgspec
import pytest

import dtpg
from dtpg.model import history, payload_fields
from tests.dashboard.conftest import Visitor, served
from tests.gateway.support import Gateway, refusal
from tests.sealing.support import (
    KEY,
    KEY_ID,
    OTHER_KEY,
    OTHER_KEY_ID,
    SECRET,
    VAULT,
    Reversing,
    dump,
    echo,
    failing,
    relay,
    twice,
    unreadable,
    use_every_feature,
    vault,
)
from tests.support.programs import eventually


def serve(hub, *orchestrators, keys, **options):
    """Unlike `hub.serve`, this shares no key between the worker and the hub's client."""
    worker = dtpg.Worker(hub.url, encryption_keys=keys, **options.pop("worker", {}))
    for code in orchestrators:
        worker.add_orchestrator(code)
    for code in options.get("activities", ()):
        worker.add_activity(code)
    for code in options.get("entities", ()):
        worker.add_entity(code)
    hub._cleanup.enter_context(worker).start()
    return worker


@pytest.fixture
def keyed(hub):
    with dtpg.Client(hub.url, encryption_keys=[KEY]) as client:
        yield client


def output(client, instance_id):
    return client.wait_for_orchestration_completion(instance_id, timeout=20).get_output()


def test_a_dump_holds_no_payload_whatever_features_were_used(hub, direct_url, bin_dir):
    use_every_feature(hub, SECRET, encryption_keys=[KEY])

    text = dump(direct_url, bin_dir)
    assert "everything" in text
    assert "Lovelace" not in text
    assert KEY not in text
    # The views still give JSON, and histories their structure.
    called = "select payload ->> '$sealed' from dtpg.history_events where name = 'in_process'"
    assert hub.value(called) == f"key/{KEY_ID}"
    for view in ("instances", "history_events", "entities", "dead_letters", "schedules"):
        assert hub.rows(f"select * from dtpg.{view}")


def test_every_text_in_a_history_is_known_to_be_sealed_or_readable():
    readable = {
        *("worker", "name", "version", "instance_id", "parent_instance_id", "execution_id"),
        *("target_instance_id", "tenant"),
    }
    texts = {
        field.encode_name
        for event in get_args(history.AnyHistoryEvent)
        for field in msgspec.structs.fields(event)
        if field.type in (str, str | None)
    }
    assert texts - readable == payload_fields.EVENT_FIELDS


def test_an_instance_goes_on_from_plain_data_through_a_rotation(hub):
    async def steps(ctx, value):
        for _ in range(3):
            value = await ctx.call_activity(echo, input={"was": value})
            await ctx.wait_for_external_event("go")
        return value

    instance_id = hub.start(steps, SECRET)
    for done, keys in enumerate([[], [KEY], [OTHER_KEY, KEY]], 1):
        with serve(hub, steps, activities=[echo], keys=keys):  # each replays the history
            query = "select count(*) from dtpg.history_events where type = 'TaskCompleted'"
            if done > 1:
                hub.client.raise_orchestration_event(instance_id, "go")
            eventually(lambda: hub.value(query) == done)  # noqa: B023
    serve(hub, steps, keys=f"{OTHER_KEY},{KEY}")
    hub.client.raise_orchestration_event(instance_id, "go")

    with dtpg.Client(hub.url, encryption_keys=[OTHER_KEY]) as client:
        assert output(client, instance_id) == {"was": {"was": {"was": SECRET}}}
    assert hub.rows(
        "select payload ->> '$sealed' from dtpg.history_events where type = 'TaskScheduled' "
        "order by turn"
    ) == [(None,), (f"key/{KEY_ID}",), (f"key/{OTHER_KEY_ID}",)]


@pytest.mark.parametrize("keys", [[], [OTHER_KEY]], ids=["no key", "another key"])
def test_a_worker_without_the_key_leaves_each_kind_of_work_for_one_that_has_it(
    hub, keyed, keys, caplog
):
    async def no_inputs(ctx, _):
        return await ctx.call_activity("tell")

    def tell(ctx, _):
        return SECRET

    serve(hub, no_inputs, keys=[KEY])
    serve(hub, relay, activities=[tell, echo], entities=[vault], keys=keys, worker={"name": "old"})
    ids = [keyed.schedule_new_orchestration(code) for code in (no_inputs, relay)]
    keyed.signal_entity(VAULT, "keep", SECRET)

    eventually(lambda: len(unreadable(hub)) == 3)
    for finding in unreadable(hub):
        assert f"encrypted with the key {KEY_ID}" in finding.message
    assert f"It is encrypted with the key {KEY_ID}. This process lacks that key" in caplog.text
    assert hub.value("select dtpg.demand('activity', 'tell', labels => '{}')") == 1
    versions = "select array_agg(xmin::text order by key) from dtpg.work_items where task <> 0"
    untouched = hub.value(versions)
    assert json.loads(hub.wait(hub.start(relay, 1)).serialized_output)  # plain work passes it
    assert hub.value(versions) == untouched

    serve(hub, relay, activities=[tell, echo], entities=[vault], keys=[KEY])
    assert [output(keyed, found) for found in ids] == [SECRET, None]
    assert eventually(lambda: keyed.get_entity(VAULT)).get_state(str) == SECRET
    assert [event.attempt for event in hub.events(ids[0], dtpg.TaskCompletedEvent)] == [1]
    assert not hub.rows("select from dtpg.history where events like '%%Lovelace%%'")


def test_a_worker_gives_up_an_instance_when_an_event_needs_a_key_that_it_lacks(hub, keyed):
    serve(hub, twice, activities=[echo], keys=[])
    instance_id = hub.start(twice, "plain")
    hub.waiting_for(instance_id, "event")
    keyed.raise_orchestration_event(instance_id, "go", data=SECRET)
    eventually(lambda: hub.waiting_for(instance_id, "orchestration").missing_label)

    serve(hub, twice, activities=[echo], keys=[KEY])
    assert output(keyed, instance_id) == ["plain", SECRET]


def test_a_client_without_the_key_sees_the_status_and_is_told_of_the_rest(hub, keyed):
    worker = serve(hub, failing, keys=[KEY])
    state = hub.wait(keyed.schedule_new_orchestration(failing, input=SECRET))

    assert state.runtime_status is dtpg.OrchestrationStatus.FAILED
    assert f"encrypted with the key {KEY_ID}" in state.failure_details.message
    for expected_type in (None, str):
        with pytest.raises(dtpg.PayloadUnavailableError, match="DTPG_ENCRYPTION_KEYS"):
            state.get_input(expected_type)
    with pytest.raises(dtpg.PayloadUnavailableError, match=KEY_ID):
        worker.check_replay([hub.events(state.instance_id)])


def test_a_changed_ciphertext_stalls_its_instance_until_it_is_restored(hub, keyed):
    instance_id = keyed.schedule_new_orchestration(relay, input=SECRET)
    sound = hub.value("select input from dtpg._instances")
    changed = sound[:-12] + ("A" if sound[-12] != "A" else "B") + sound[-11:]
    hub.rows("update dtpg._instances set input = %s", changed)
    serve(hub, relay, activities=[echo], keys=[KEY])

    assert "changed after it was" in eventually(lambda: hub.state(instance_id).stalled_reason)
    hub.rows("update dtpg._instances set input = %s", sound)
    assert output(keyed, instance_id) == SECRET


@pytest.mark.parametrize("keys", [[], [KEY]], ids=["plain", "encrypted"])
def test_a_value_that_looks_like_an_envelope_stays_that_value(hub, keyed, keys):
    keyed.schedule_new_orchestration("other", input=SECRET)
    envelope = hub.value("select input from dtpg._instances")
    stored = '{"$sealed" :"store","object":"%s/1/2"}' % ("a" * 32)
    hub.serve(relay, activities=[echo], encryption_keys=keys)

    for text in (envelope, stored):
        by_sql = hub.value("select dtpg.start_orchestration('relay', %s::json)", text)
        given = (json.loads(text), msgspec.Raw(text.encode()))
        for instance_id in (by_sql, *(hub.start(relay, value) for value in given)):
            assert hub.output(instance_id) == json.loads(text)
        assert hub.output(hub.start(relay, text)) == text
    hub.client.suspend_orchestration(idle := hub.start("other"), reason=envelope)
    assert hub.state(idle).suspended_reason.strip() == envelope


@pytest.mark.parametrize(
    "keys",
    ["", KEY[:-3], f"{KEY},", [KEY, "hunter2"], [KEY.encode()], 7],
    ids=lambda keys: type(keys).__name__,
)
def test_a_malformed_key_is_refused_without_being_shown(keys):
    for make in (dtpg.Client, lambda *url, **given: dtpg.Worker(*url, **given).start()):
        with pytest.raises(dtpg.ConfigurationError, match="dtpg keygen") as caught:
            make("dbname=unused", encryption_keys=keys)
        assert KEY[:20] not in str(caught.value)
        assert "hunter2" not in str(caught.value)


def test_a_key_in_the_misnamed_variable_is_not_ignored(monkeypatch):
    monkeypatch.setenv("DTPG_ENCRYPTION_KEY", KEY)
    with pytest.raises(dtpg.ConfigurationError, match="Name it DTPG_ENCRYPTION_KEYS"):
        dtpg.Client("dbname=unused")
    dtpg.Client("dbname=unused", encryption_keys=[KEY]).close()


def test_no_repr_shows_a_key(monkeypatch):
    monkeypatch.setenv("DTPG_ENCRYPTION_KEYS", KEY)
    client, worker = dtpg.Client("dbname=unused"), dtpg.Worker(encryption_keys=[KEY])
    sealer = client._sealing.sealer
    assert KEY not in repr([vars(client), vars(worker), vars(sealer), client._settings.at_rest])


def test_a_client_that_an_activity_makes_has_its_workers_keys(hub):
    def start_another(ctx, value):
        with dtpg.Client(hub.url) as client:
            return client.schedule_new_orchestration("other", input=value)

    async def flow(ctx, value):
        return await ctx.call_activity(start_another, input=value)

    hub.serve(flow, activities=[start_another], encryption_keys=[KEY])
    assert hub.state(hub.run(flow, SECRET)).get_input() == SECRET
    assert not hub.rows("select from dtpg._instances where input like '%%Lovelace%%'")


def test_task_hub_mocks_and_replays_with_the_keys_of_the_worker_that_it_hosts(hub):
    hub.replays = True
    hub.mock(echo, lambda ctx, value: value.upper())
    hub.serve(relay, activities=[echo], encryption_keys=[KEY])
    assert hub.run(relay, SECRET) == SECRET.upper()


def test_a_slow_codec_holds_up_neither_a_worker_nor_an_event_loop(hub):
    codec = Reversing()

    def word(ctx, given):
        return "ho" + given

    async def flow(ctx, given):
        return len(await ctx.call_activity(word, input=given))

    async def start_two():
        async with dtpg.AsyncClient(hub.url, codec=codec) as client:
            held = await client.schedule_new_orchestration(flow, input="ld")
            assert await asyncio.to_thread(codec.is_held.wait, 20)
            other = await client.schedule_new_orchestration(flow, input="tel")
            assert (await client.wait_for_orchestration_completion(other)).get_output() == 5
            return held

    hub.serve(flow, activities=[word], codec=codec)
    held = asyncio.run(start_two())
    assert threading.get_ident() not in codec.threads
    codec.may_go_on.set()
    assert hub.output(held) == 4


def test_a_failing_codec_delays_work_and_fails_none(hub):
    codec, calls = Reversing(), []

    def breaking(ctx, value):
        calls.append(value)
        codec.is_broken = True
        return value

    async def flow(ctx, value):
        return await ctx.call_activity(breaking, input=value)

    hub.serve(flow, activities=[breaking], codec=codec, encryption_keys=[KEY])
    instance_id = hub.start(flow, SECRET)
    reason = eventually(lambda: hub.value("select stalled_reason from dtpg._instances"))
    assert reason == "A payload waits to be stored. The codec's encode raised ConnectionError."
    codec.is_broken = False
    assert hub.output(instance_id) == SECRET
    assert calls == [SECRET]


def test_the_command_line_decrypts_with_the_key_and_otherwise_says_so(hub, cli, monkeypatch):
    key = cli("keygen").stdout.strip()
    monkeypatch.setenv("DTPG_ENCRYPTION_KEYS", key)
    hub.serve(relay, activities=[echo], entities=[vault])
    cli("signal", "@vault@a", "keep", "--input", json.dumps(SECRET))
    cli("signal", "@vault@a", "refuse", "--input", json.dumps(SECRET))
    started = cli("start", "relay", "--id", "a", "--input", json.dumps(SECRET), "--wait")
    assert SECRET in started.stdout
    eventually(lambda: hub.count("_dead_letters"))
    commands = (["show", "a"], ["entities"], ["entities", "--json"], ["dead-letters"])

    for command in commands:
        assert SECRET in cli(*command).stdout
    monkeypatch.delenv("DTPG_ENCRYPTION_KEYS")
    for command in commands:
        assert "encrypted" in (shown := cli(*command).stdout)
        assert SECRET not in shown
        assert "--json" in command or "$sealed" not in shown


def test_a_command_without_the_workers_key_warns_that_it_sends_in_the_clear(hub, cli, monkeypatch):
    commands = (
        ["start", "relay"],
        ["raise-or-start", "other", "a", "changed"],
        ["raise", "a", "changed"],
        ["debounce", "relay", "key", "--wait", "1h"],
        ["signal", "@vault@a", "keep"],
        ["schedules", "create", "nightly", "relay", "--cron", "0 3 * * *"],
    )
    assert "unencrypted" not in cli(*commands[0]).stderr
    serve(hub, relay, activities=[echo], keys=[KEY])
    for command in commands:
        assert "stored unencrypted" in cli(*command).stderr
    monkeypatch.setenv("DTPG_ENCRYPTION_KEYS", KEY)
    assert "unencrypted" not in cli(*commands[0]).stderr


@pytest.mark.parametrize(("keys", "shown"), [([KEY], SECRET), ([], "It is encrypted")])
def test_the_dashboard_decrypts_with_the_key_and_otherwise_says_so(hub, keys, shown):
    from dtpg.dashboard import create_app

    hub.serve(relay, activities=[echo], entities=[vault], encryption_keys=[KEY])
    hub.run(relay, SECRET, instance_id="a")
    for operation in ("keep", "refuse"):
        hub.client.signal_entity(VAULT, operation, SECRET)
    eventually(lambda: hub.count("_dead_letters"))

    with served(create_app(hub.url, encryption_keys=keys)) as address, Visitor(address) as visitor:
        for page in ("/instance?id=a", "/entities", "/entity?id=@vault@a", "/dead-letters"):
            text = visitor.get(page).text
            assert shown in text, page
            assert (SECRET in text) == bool(keys)


def test_the_gateway_seals_for_the_sdks_and_without_the_key_refuses_payloads(
    hub, tmp_path, direct_url, bin_dir
):
    def greet(ctx, name):
        return f"Hello, {name}"

    def flow(ctx, name):
        greeting = yield ctx.call_activity(greet, input=name)
        return [greeting, (yield ctx.wait_for_external_event("go"))]

    with Gateway(hub.url, tmp_path, env={"DTPG_ENCRYPTION_KEYS": KEY}) as gateway:
        gateway.serve(flow, activities=[greet])
        instance_id = gateway.start(flow, SECRET)
        gateway.client.raise_orchestration_event(instance_id, "go", data=SECRET)
        assert gateway.output(instance_id) == [f"Hello, {SECRET}", SECRET]
    assert "Lovelace" not in dump(direct_url, bin_dir)

    with Gateway(hub.url, tmp_path) as gateway:
        code, message = refusal(gateway.state, instance_id)
        assert (code.name, KEY_ID in message) == ("FAILED_PRECONDITION", True)
        state = gateway.client.get_orchestration_state(instance_id, fetch_payloads=False)
        assert state.runtime_status.name == "COMPLETED"


@pytest.mark.parametrize("text", ["", " ", '""'])
def test_an_empty_variable_does_not_turn_encryption_off(text, monkeypatch):
    monkeypatch.setenv("DTPG_ENCRYPTION_KEYS", text)
    with pytest.raises(dtpg.ConfigurationError, match="dtpg keygen"):
        dtpg.Client("dbname=unused")
    dtpg.Client("dbname=unused", encryption_keys=[KEY]).close()


def test_a_heartbeat_is_stored_although_newer_ones_come_while_it_is_sealed(hub):
    may_end, numbers = threading.Event(), itertools.count()
    beats = "select max(seen_at) from dtpg._workers"

    class SlowerThanBeats:
        def encode(self, data):
            for _ in range(2 * (b"step" in data)):
                seen = hub.value(beats)
                eventually(lambda: may_end.is_set() or hub.value(beats) != seen)  # noqa: B023
            return data

        decode = bytes

    def report(ctx, _):
        while not may_end.wait(0.01):
            ctx.heartbeat({"step": next(numbers)})

    async def flow(ctx, _):
        await ctx.call_activity(report)

    hub.serve(flow, activities=[report], codec=SlowerThanBeats())
    hub.start(flow)
    try:
        eventually(lambda: hub.value("select count(heartbeat) from dtpg.work_items"))
    finally:
        may_end.set()


def test_a_heartbeat_after_the_activitys_end_does_not_hold_up_its_failure(hub):
    contexts, numbers = [], itertools.count()

    class Interrupted:
        def encode(self, data):
            for ctx in contexts:
                ctx.heartbeat(next(numbers))  # as a thread that the activity left behind would
            return data

        decode = bytes

    def leave_a_thread(ctx, _):
        ctx.heartbeat("first")
        contexts.append(ctx)
        raise ValueError(SECRET)

    async def flow(ctx, _):
        await ctx.call_activity(leave_a_thread)

    hub.serve(flow, activities=[leave_a_thread], codec=Interrupted())
    assert SECRET in hub.wait(hub.start(flow)).failure_details.message
