"""Erasing a tenant leaves nothing of it, and touches no other."""

import subprocess
import threading
from datetime import timedelta

import pytest

import dtpg
from tests.sealing.support import Folder
from tests.support import unavailable
from tests.support.programs import eventually

DAY = timedelta(days=1)


def dump(bin_dir, url):
    program = bin_dir / "pg_dump"
    if not program.exists():
        unavailable(f"There is no {program}")
    done = subprocess.run(
        [program, "--data-only", url], capture_output=True, text=True, check=False
    )
    if "version mismatch" in done.stderr:
        unavailable("The installed pg_dump is older than the server")
    assert done.returncode == 0, done.stderr
    return done.stdout


def echo(ctx, value):
    return value


def broken(ctx, value):
    raise RuntimeError(value)


async def quick(ctx, value):
    return await ctx.call_activity(echo, input=value)


async def waiter(ctx, value):
    return await ctx.wait_for_external_event("go")


async def everything(ctx, secret):
    """Leaves its input in every place that can hold one."""
    ctx.set_custom_status(secret)
    await ctx.call_sub_orchestrator(quick, input=secret)
    ctx.signal_entity(dtpg.EntityInstanceId("unhosted", "1"), "add", secret)
    ctx.signal_entity(
        dtpg.EntityInstanceId("unhosted", "1"), "add", secret, ctx.current_utc_datetime + DAY
    )
    ctx.signal_entity(dtpg.EntityInstanceId("broken", "1"), "add", secret)
    ctx.send_event("nobody", "lost", data=secret)
    policy = dtpg.RetryPolicy(first_retry_interval=DAY, max_number_of_attempts=2)
    await dtpg.when_all(
        [
            *(ctx.call_activity("Unhosted", input=secret) for _ in range(3)),
            ctx.call_activity(broken, input=secret, retry_policy=policy),
            ctx.call_sub_orchestrator(waiter, input=secret),
            ctx.create_timer(DAY),
        ]
    )


def test_a_dump_has_nothing_of_an_erased_tenant_and_all_of_another(hub, bin_dir, direct_url, cli):
    client = hub.client
    client.set_tenant_limit("activity", "Unhosted", concurrency=1)
    client.set_tenant_limit("orchestration", waiter, concurrency=9, rate=9, per=DAY)
    worker = hub.serve(everything, quick, waiter, activities=[echo, broken], entities=[broken])
    for tenant in ("marker-gone", "marker-kept"):
        client.set_tenant_limit("activity", echo, tenant=tenant, rate=9, per=DAY)
        client.create_schedule(f"{tenant}-daily", quick, interval=DAY, input=tenant, tenant=tenant)
        hub.wait(client.trigger_schedule(f"{tenant}-daily"))
        hub.start(everything, tenant, instance_id=f"{tenant}-1", tenant=tenant, tags={"t": tenant})
        hub.start("Unhosted", tenant, instance_id=f"{tenant}-2", tenant=tenant)
        client.raise_or_start(
            "Unhosted", f"{tenant}-3", "e", data=tenant, tenant=tenant, idempotency_key="key"
        )
        client.debounce(quick, tenant, input=tenant, wait=DAY, tenant=tenant)
        client.raise_orchestration_event(f"{tenant}-2", "e", data=tenant, idempotency_key=tenant)
    eventually(lambda: len(client.dead_letters()) == 4)
    eventually(lambda: hub.count("items where last_failure is not null") == 2)
    eventually(lambda: hub.count("instances where name = 'waiter' and status = 'running'") == 2)
    worker.stop()

    def lines(text, marker):
        return sorted(line for line in text.splitlines() if marker in line)

    before = dump(bin_dir, direct_url)
    assert len(lines(before, "marker-gone")) == len(lines(before, "marker-kept")) > 20
    assert cli.json("tenants", "erase", "marker-gone", "--yes") == {"deleted": 7}
    after = dump(bin_dir, direct_url)
    assert lines(after, "marker-gone") == []
    assert lines(after, "marker-kept") == lines(before, "marker-kept")
    assert hub.count("timers") == 1
    assert client.erase_tenant("marker-gone") == dtpg.PurgeInstancesResult(0, True)
    assert "Check its spelling" in cli("tenants", "erase", "marker-knept", "--yes").stderr


@pytest.mark.parametrize("fate", ["waits", "fails", "fails once its operation is deployed"])
def test_a_signal_is_erased_also_if_its_sender_was_purged(hub, fate):
    class Old(dtpg.DurableEntity):
        def other(self):
            pass

    async def sender(ctx, secret):
        ctx.signal_entity(dtpg.EntityInstanceId("broken", "1"), "add", secret)

    class New(dtpg.DurableEntity):
        def add(self, value):
            raise RuntimeError(value)

    Old.__name__ = New.__name__ = "broken"
    hub.serve(sender)
    for tenant in ("gone", "kept"):
        hub.wait(hub.start(sender, tenant, tenant=tenant))
    eventually(lambda: hub.count("inbox") == 2)
    assert hub.client.purge_orchestrations_by().deleted_instance_count == 2
    if fate == "fails once its operation is deployed":
        old = hub.serve(entities=[Old])
        eventually(lambda: hub.count("_dead_letters where awaits_operation") == 2)
        old.stop()
    if fate != "waits":
        hub.serve(entities=[New])
        eventually(lambda: hub.count("_dead_letters where not awaits_operation") == 2)
    hub.client.erase_tenant("gone")
    left = "select payload from dtpg.inbox union all select payload from dtpg._dead_letters"
    assert hub.rows(left) == [('"kept"',)]


def test_anothers_calls_for_it_fail_and_its_child_of_another_tenant_goes_on(hub):
    async def caller(ctx, _):
        tasks = [
            ctx.call_activity("Unhosted", tenant="gone"),
            ctx.call_sub_orchestrator(middle, tenant="gone"),
        ]
        errors = []
        for task in tasks:
            try:
                await task
            except dtpg.TaskFailedError as error:
                errors.append(error.details.error_type)
        return errors

    async def middle(ctx, _):
        await ctx.call_sub_orchestrator(waiter, instance_id="grandchild", tenant="kept")

    hub.serve(caller, middle, waiter)
    started = hub.start(caller, tenant="kept")
    eventually(lambda: hub.state("grandchild"))
    assert hub.client.erase_tenant("gone").deleted_instance_count == 1
    assert hub.output(started) == ["dtpg.TenantErasedError", "dtpg.OrchestrationTerminatedError"]
    hub.client.raise_orchestration_event("grandchild", "go", data=7)
    assert (hub.output("grandchild"), hub.count("_instances")) == (7, 2)


def test_under_load_it_stops_a_tenant_that_keeps_growing_and_loses_no_other_work(hub):
    is_busy = threading.Event()

    async def grow(ctx, count):
        await ctx.call_activity(echo, input=count)
        if count > 2:
            is_busy.set()
        await ctx.call_sub_orchestrator(grow, input=count + 1, instance_id=str(ctx.new_uuid()))

    hub.client.set_tenant_limit("activity", echo, concurrency=40)
    for _ in range(2):
        hub.serve(grow, quick, activities=[echo])
    hub.client.schedule_many(grow, [0] * 80, tenant="gone")
    assert is_busy.wait(20)
    kept = hub.client.schedule_many(quick, range(200), tenant="kept")
    assert not hub.client.erase_tenant("gone", timeout=0).is_complete
    assert hub.client.erase_tenant("gone").deleted_instance_count > 240
    assert [s.get_output() for s in hub.client.wait_for_many(kept, timeout=20)] == [*range(200)]
    assert hub.count("_instances") == 200
    assert hub.is_empty("work_items", "inbox", "sends", "_dead_letters")


def test_its_stored_payloads_go_and_one_that_another_tenant_has_too_stays(hub, tmp_path):
    folder, own, shared = Folder(tmp_path / "store"), "o" * 300_000, "s" * 300_000
    with dtpg.Client(hub.url, payload_store=folder.url) as client:
        client.schedule_many("Unhosted", [own, shared], tenant="gone")
        client.create_schedule("daily", "Unhosted", interval=DAY, input=own + "!", tenant="gone")
        kept = client.schedule_new_orchestration("Unhosted", input=shared, tenant="kept")
        client.erase_tenant("gone")
        assert [content[1:2] for content in folder.contents()] == [b"s"]
        assert client.get_orchestration_state(kept).get_input() == shared


@pytest.mark.parametrize("tenant", [None, ""])
def test_it_needs_a_tenant(tenant):
    with pytest.raises(dtpg.InvalidArgumentError, match="tenant"):
        dtpg.Client("postgresql:///unused").erase_tenant(tenant)


@pytest.mark.parametrize("store", ["none", "another", "away"])
def test_the_command_fails_until_the_stored_payloads_are_gone(
    hub, cli, tmp_path, monkeypatch, store
):
    folder = Folder(tmp_path / "store")
    with dtpg.Client(hub.url, payload_store=folder.url) as client:
        client.schedule_new_orchestration("Unhosted", input="o" * 300_000, tenant="gone")
    away = folder.path.rename(tmp_path / "away")
    if store != "none":
        url = folder.url if store == "away" else Folder(tmp_path / "another").url
        monkeypatch.setenv("DTPG_PAYLOAD_STORE", url)
    for _ in range(2):
        assert "objects remain" in cli("tenants", "erase", "gone", "--yes", code=1).stderr
    away.rename(folder.path)
    monkeypatch.setenv("DTPG_PAYLOAD_STORE", folder.url)
    cli("tenants", "erase", "gone", "--yes")
    assert folder.names() == []
