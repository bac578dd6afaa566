import signal
import subprocess
from datetime import timedelta

import pytest

from dtpg.cli.target import load_worker
from tests.support.postgres import ordinary_role
from tests.support.programs import DTPG

ORDER = """
from datetime import timedelta

@worker.orchestrator(version={version!r})
async def order(ctx, _):
    await {step}
"""
SLEEP = "ctx.create_timer(timedelta(days=1))"


@pytest.fixture
def sleeping_order(cli, hub):
    """A live instance with no work item, whose worker "shop" has scaled to zero."""
    worker = hub.host(load_worker(str(cli.target(ORDER.format(version="1", step=SLEEP)))))
    hub.waiting_for(hub.start("order", instance_id="a", version="1"), "timer")
    worker.stop()


def test_doctor_fails_if_and_only_if_it_finds_something(cli, hub, direct):
    direct.worker(orchestration=["order"])
    assert cli("doctor").stdout == "No problems found.\n"
    hub.start("ordr")
    assert 'Did you mean "order"?\n  Fix: ' in cli("doctor", code=1).stdout


def test_a_missing_schema_is_a_finding(cli, empty_url):
    [finding] = cli.json("doctor", "--database-url", empty_url, code=1)
    assert finding["code"] == "schema_mismatch"


def test_a_server_that_is_not_there_is_reported_without_retries(cli, closed_port):
    message = cli.error("list", "--database-url", f"postgresql://127.0.0.1:{closed_port}/shop")
    assert "Cannot reach" in message
    assert "Gave up" not in message


@pytest.mark.usefixtures("sleeping_order")
def test_a_deploy_that_drops_the_last_host_of_live_work_is_found(cli, direct):
    for version in ("1", None):
        assert cli.json("doctor", cli.target(ORDER.format(version=version, step=SLEEP))) == []
    dropping = cli.target(ORDER.format(version="2", step=SLEEP))
    [finding] = cli.json("doctor", dropping, code=1)
    assert (finding["code"], finding["name"], finding["version"]) == ("would_strand", "order", "1")
    direct.worker("legacy", orchestration={"order": ["1"]})
    assert cli.json("doctor", dropping) == []


def test_a_deploy_under_a_new_name_is_not_called_safe(cli):
    assert "has ever connected" in cli("doctor", cli.target("")).stdout


@pytest.mark.usefixtures("sleeping_order")
def test_replay_names_the_instances_that_new_code_would_stall(cli):
    same = cli.target(ORDER.format(version="1", step=SLEEP))
    assert cli.json("replay", same) == {"checked": 1, "problems": []}
    changed = cli.target(ORDER.format(version="1", step="ctx.call_activity('screen')"))
    assert 'call activity "screen"' in cli("replay", changed, code=1).stdout
    assert "No orchestration" in cli.error("replay", same, "absent", code=3)


def test_replay_names_the_field_of_an_input_that_has_changed(cli, hub):
    def billing(count):
        step = f"ctx.call_activity('bill', input=dict(count={count}))"
        return cli.target(ORDER.format(version="1", step=step))

    hub.host(load_worker(str(billing(1))))
    hub.waiting_for(hub.start("order", version="1"), "activity")
    [problem] = cli.json("replay", billing(22), code=1)["problems"]
    assert "`input.count` differs. Expected (history): 1. Actual (code): 22." in problem["message"]


def test_health_follows_the_heartbeat(cli, hub, direct):
    worker = direct.worker("shop", activity=["a"])
    worker.beat()
    probe = ("health", "shop", "--host", "host")
    assert cli.json(*probe)["status"] == "healthy"
    assert cli.json("health", "shop", code=1)["status"] == "unhealthy"  # it is on another host
    cli("health", "--any-host")
    cli("health", "other", "--any-host", code=1)

    worker.beat(polling=True)
    assert cli.json(*probe)["status"] == "degraded"
    cli(*probe, "--strict", code=1)
    assert "polling" in cli("workers").stdout
    assert "DTPG_LISTEN_URL" in cli("doctor", code=1).stdout

    direct.silence(worker, timedelta(seconds=6))
    assert cli.json(*probe, code=1)["status"] == "unhealthy"
    worker.beat()
    assert cli.json(*probe, "--strict")["status"] == "healthy"


def test_health_finds_a_real_worker_on_this_host_and_shows_an_outage(cli, hub, closed_port):
    hub.serve(name="shop")
    assert cli("health", "shop").stdout.startswith("healthy")
    away = f"postgresql://127.0.0.1:{closed_port}/shop"
    assert cli("health", "--database-url", away, code=1).stdout.startswith("unhealthy")


def test_a_monitor_can_read_everything_and_a_worker_its_health(cli, hub):
    hub.start("order", instance_id="a")
    with ordinary_role(hub.url) as (monitor, url), ordinary_role(hub.url) as (worker, workers_url):
        hub.rows("select dtpg.grant_access(%s, 'monitor')", monitor)
        hub.rows("select dtpg.grant_access(%s, 'worker')", worker)
        assert cli.json("doctor", "--database-url", url, code=1)[0]["name"] == "order"
        for command in ("list", "backlog", "workers", "entities", "limits", "schedules"):
            cli(command, "--database-url", url)
        cli("show", "a", "--database-url", url)
        cli("doctor", cli.target(""), "--database-url", url)
        assert "refused" in cli.error("terminate", "a", "--database-url", url)
        assert "No worker" in cli("health", "--database-url", workers_url, code=1).stdout


def test_a_watched_backlog_follows_changes_until_ctrl_c(cli, hub):
    with subprocess.Popen(
        [*DTPG, "backlog", "--watch"], stdout=subprocess.PIPE, text=True
    ) as watch:
        try:
            assert "No work" in watch.stdout.readline()
            hub.start("order")
            assert any("order" in line for line in watch.stdout)
        finally:
            watch.send_signal(signal.SIGINT)
            watch.communicate()
    assert watch.returncode == 0
