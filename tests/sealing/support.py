"""Keys, stores, and a workflow that puts a payload everywhere that one can be."""

import shutil
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dtpg
from dtpg.sealing.keys import new_key, parse_keys
from tests.support import unavailable
from tests.support.programs import eventually, run

KEY, OTHER_KEY = new_key(), new_key()
KEY_ID, OTHER_KEY_ID = (key.id for key in parse_keys([KEY, OTHER_KEY]))
SECRET = "Ada-Lovelace-1815"
LARGE = SECRET + "x" * 256 * 1024
VAULT = dtpg.EntityInstanceId("vault", "a")
SOON = dtpg.RetryPolicy(first_retry_interval=timedelta(milliseconds=1), max_number_of_attempts=2)
LATER = dtpg.RetryPolicy(first_retry_interval=timedelta(days=9), max_number_of_attempts=2)


class Folder:
    def __init__(self, path):
        self.path, self.url = path, path.as_uri()
        path.mkdir()

    def files(self):
        return sorted(found for found in self.path.rglob("*") if found.is_file())

    def names(self):
        return [found.name for found in self.files()]

    def contents(self):
        return [found.read_bytes() for found in self.files()]


class Reversing:
    """A codec that a test can hold up or break."""

    def __init__(self):
        self.is_broken, self.threads = False, set()
        self.may_go_on, self.is_held = threading.Event(), threading.Event()

    def encode(self, data):
        self.threads.add(threading.get_ident())
        if self.is_broken:
            raise ConnectionError(f"no key service for {data}")
        if b"hold" in data or b"dloh" in data:
            self.is_held.set()
            assert self.may_go_on.wait(30)
        return data[::-1]

    decode = encode


def dump(direct_url, bin_dir):
    """Not through a pooler, whose connection would keep the settings of pg_dump."""
    program = Path(bin_dir, "pg_dump") if bin_dir else shutil.which("pg_dump")
    if program is None or not Path(program).exists():
        unavailable("pg_dump is not installed")
    done = run(program, "--data-only", direct_url)
    assert done.returncode == 0, done.stderr
    return done.stdout


def unreadable(hub):
    return [found for found in hub.client.diagnose() if found.code == "unreadable_payloads"]


def echo(ctx, value):
    return value


async def relay(ctx, value):
    return await ctx.call_activity(echo, input=value)


async def twice(ctx, value):
    first = await ctx.call_activity(echo, input=value)
    return await ctx.call_activity(echo, input=[first, await ctx.wait_for_external_event("go")])


async def waiting(ctx, value):
    await ctx.wait_for_external_event("go")
    return value


def vault(ctx, value):
    if ctx.operation == "refuse":
        raise ValueError(value)
    ctx.set_state(value)
    return value


def resuming(ctx, value):
    if ctx.attempt == 1:
        ctx.heartbeat(value)
        raise ValueError(value)
    return ctx.last_heartbeat


async def in_transaction(ctx, value):
    return value


def in_process(ctx, value):
    return value


def in_batch(ctx, values):
    return values


async def failing(ctx, value):
    raise ValueError(value)


async def continuing(ctx, value):
    if isinstance(value, list):
        return await ctx.wait_for_external_event("go")
    await ctx.wait_for_external_event("go")
    return ctx.continue_as_new([value], save_events=True)


async def everything(ctx, value):
    ctx.set_custom_status(value)
    results = [
        await ctx.call_activity(name, input=value, retry_policy=SOON)
        for name in (echo, resuming, in_transaction, in_process, "in_batch")
    ]
    results.append(await ctx.call_sub_orchestrator(relay, input=value, retry_policy=SOON))
    results.append(await ctx.call_entity(VAULT, "keep", value))
    results.append(await ctx.wait_for_external_event("go"))
    ctx.signal_entity(VAULT, "refuse", value)
    ctx.send_event("nobody", "lost", data=value)
    try:
        await ctx.wait_for_external_event("count", data_type=dict[str, int])
    except dtpg.TaskFailedError as error:
        results.append(SECRET in str(error))
    try:
        await ctx.call_sub_orchestrator(failing, input=value)
    except dtpg.TaskFailedError as error:
        results.append(SECRET in error.details.message)
    return results


async def retrying(ctx, value):
    await ctx.call_activity(resuming, input=value, retry_policy=LATER)


def changing(calls):
    async def changed(ctx, value):
        await ctx.call_activity(echo, input=value + calls)
        await ctx.wait_for_external_event("go")

    return changed


def use_every_feature(hub, value, **options):
    """Leave the value, which has SECRET, in every column that can hold one, and check the reads."""
    worker = dtpg.Worker(max_processes=1, **options)
    for orchestrator in (everything, relay, failing, waiting, continuing, retrying):
        worker.add_orchestrator(orchestrator)
    worker.add_activity(echo)
    worker.add_activity(resuming)
    worker.add_activity(in_transaction, transactional=True)
    worker.add_activity(in_process, process=True)
    worker.add_batch_activity(in_batch)
    worker.add_entity(vault)
    hub.host(worker)
    client, next_year = hub.client, datetime.now(UTC) + timedelta(days=365)

    main = hub.start(everything, value)
    with hub.db.transaction():
        client.raise_orchestration_event(main, "go", data=value, connection=hub.db)
    client.raise_orchestration_event(main, "count", data={SECRET: "many"})
    client.raise_orchestration_event(main, "unread", data=value)
    client.create_schedule("yearly", relay, cron="@yearly", input=value)
    client.signal_entity(VAULT, "keep", value, signal_time=next_year)
    unbegun, suspended = (hub.start("unhosted", value) for _ in range(2))
    client.cancel_orchestration(unbegun, reason=SECRET)
    client.suspend_orchestration(suspended, reason=SECRET)
    client.raise_orchestration_event(suspended, "go", data=value)
    cancelled, terminated, failed, retried, continued = (
        hub.start(code, value) for code in (waiting, waiting, failing, retrying, continuing)
    )
    client.raise_orchestration_event(continued, "saved", data=value)
    client.raise_orchestration_event(continued, "go")
    client.raise_or_start(waiting, "burst", "other", data=value, input=value)
    debounced = client.debounce(relay, "key", input=value, wait=timedelta(days=9))
    hub.waiting_for(cancelled, "event")
    client.cancel_orchestration(cancelled, reason=SECRET)
    client.terminate_orchestration(terminated, output=value)
    hub.wait(failed)
    client.rewind_orchestration(failed, reason=SECRET)

    assert hub.output(main) == [*[value] * 8, True, True]
    assert hub.output(client.trigger_schedule("yearly")) == value
    assert hub.state(main).get_custom_status() == hub.state(debounced).get_input() == value
    assert hub.state(terminated).get_output() == client.get_entity(VAULT).get_state(str) == value
    assert hub.state(suspended).suspended_reason == SECRET
    for ended in (unbegun, cancelled):
        assert hub.wait(ended).failure_details.message.endswith(f"cancelled: {SECRET}")
    assert SECRET in hub.wait(failed).failure_details.message
    assert hub.events(failed, dtpg.ExecutionRewoundEvent)[0].reason == SECRET
    assert SECRET in eventually(lambda: hub.waiting_for(retried, "activity").last_failure).message
    eventually(lambda: hub.state(continued).get_input() == [value])
    eventually(lambda: len(client.dead_letters()) == 2)
    assert {letter.serialized_payload for letter in client.dead_letters()} == {f'"{value}"'}
    assert any(SECRET in letter.failure_details.message for letter in client.dead_letters())
    assert client.schedules()[0].serialized_input == f'"{value}"'
    worker.check_replay([client.get_orchestration_history(main)])
    worker.stop()

    first = hub.serve(changing("a"), activities=[echo], **options)
    stalled = hub.start("changed", value)
    hub.waiting_for(stalled, "event")
    first.stop()
    hub.serve(changing("b"), activities=[echo], **options)
    client.raise_orchestration_event(stalled, "go")
    assert value[-9:] in eventually(lambda: hub.state(stalled).stalled_reason)
    assert any(value[-9:] in finding.message for finding in client.diagnose())
