import math
import subprocess
from datetime import timedelta

import pytest
import yaml

from dtpg.store import scheduler
from tests.support.programs import DTPG, eventually

SHOP = """
from datetime import timedelta

@worker.orchestrator
async def order(ctx, _):
    await ctx.create_timer(timedelta(hours=1))
    return "done"
"""
NAMES = ["it's", "back\\slash", "'); select 9; --", "100% $1 ${x} {{y}}", "é\n🍵: #"]


def trigger(cli, *arguments):
    *_, scaled = yaml.safe_load_all(cli("keda", *arguments).stdout)
    return scaled["spec"]["triggers"][0]["metadata"]


def test_the_printed_query_scales_real_workers_from_zero_and_back(cli, hub):
    target = cli.target(SHOP, "max_orchestrations=2")
    rule = trigger(cli, target)

    def wanted():
        return math.ceil(hub.value(rule["query"]) / int(rule["targetQueryValue"]))

    def scale_up_then_down(replicas):
        assert wanted() == replicas
        running = [subprocess.Popen([*DTPG, "worker", target]) for _ in range(replicas)]
        try:
            eventually(lambda: len(hub.client.workers()) == replicas and wanted() == 0)
        finally:
            for replica in running:
                replica.terminate()
            assert [replica.wait() for replica in running] == [0] * replicas
        assert wanted() == 0

    assert (wanted(), hub.count("routes")) == (0, 0)
    orders = hub.client.schedule_many("order", [None] * 3)
    scale_up_then_down(2)
    hub.advance(timedelta(hours=2))  # now all that is due is their timers
    scale_up_then_down(2)
    assert [hub.output(order) for order in orders] == ["done"] * 3


def test_every_name_and_version_survives_yaml_and_sql(cli, hub):
    target = cli.target(
        f"for name in {NAMES!r}: worker.add_orchestrator(lambda ctx, _: 1, name=name, version=name)"
    )
    query = trigger(cli, target)["query"]
    for name in NAMES:
        hub.start(name, version=name)
        hub.start(name, version="other")
    for setting in ("on", "off"):
        hub.rows(f"set standard_conforming_strings = {setting}")
        assert hub.value(query) == len(NAMES)


def test_each_kind_of_rule_has_the_query_and_no_secret(cli):
    target = cli.target(SHOP, '"postgresql://app:s3cr3t@db/shop", name="Shop.Orders"')
    metadata = {"query": cli("keda", target, "--kind", "query").stdout.strip()}
    metadata["targetQueryValue"] = "1000"
    login, scaled = cli.json("keda", target)["items"]
    _, job = cli.json("keda", target, "--kind", "scaled-job", "--image", "shop:1")["items"]
    app = cli.json("keda", target, "--kind", "container-app")
    assert "s3cr3t" not in str([login, scaled, job, app])
    assert scaled["spec"]["scaleTargetRef"] == {"name": "shop-orders"}
    assert scaled["spec"]["triggers"] == job["spec"]["triggers"]
    assert scaled["spec"]["triggers"] == [
        {"type": "postgresql", "metadata": metadata, "authenticationRef": login["metadata"]}
    ]
    assert app["scale"]["rules"][0]["custom"]["metadata"] == metadata
    assert "registers nothing" in cli.error("keda", cli.target(""))


@pytest.mark.parametrize("old_leaves_last", [False, True])
def test_a_name_that_a_rolling_deploy_drops_counts_until_the_next(hub, direct, old_leaves_last):
    def demand():
        return hub.value("select dtpg.worker_demand('shop')")

    old = direct.worker("shop", orchestration=["kept", "dropped"])
    new = direct.worker("shop", orchestration=["kept"])
    hub.start("kept")
    hub.start("dropped")
    assert demand() == 2
    for replica in (new, old) if old_leaves_last else (old, new):
        scheduler.unregister(replica.session, replica.lease)
    assert demand() == 2  # the old code could as well be a variant that has scaled to zero
    newer = direct.worker("shop", orchestration=["kept", "added"])
    scheduler.unregister(newer.session, newer.lease)
    assert demand() == 1
    assert hub.route("orchestration", "dropped").last_worker_seen_at is not None
    fixes = {found.name: found.fix for found in hub.client.diagnose(grace=timedelta(0))}
    assert "No worker declares it any more" in fixes["dropped"]


def test_running_work_keeps_its_worker_in_demand(hub, direct):
    shipper = direct.worker("shipper", activity=["ship"])
    direct.schedule("ship")
    [claim] = shipper.ask("activity", "ship")
    assert hub.value("select dtpg.worker_demand('shipper')") == 1
    shipper.complete(claim, None)
    assert hub.value("select dtpg.worker_demand('shipper')") == 0


@pytest.mark.parametrize(
    ("registration", "expected"),
    [
        ("add_activity(work, max_concurrency=2)", "2"),
        ("add_batch_activity(work, max_size=8)", "40"),
        ("add_batch_activity(work, max_size=8, max_concurrency=2)", "16"),
    ],
)
def test_a_replica_counts_for_the_calls_that_it_can_run_at_once(cli, registration, expected):
    target = cli.target(f"def work(ctx, _): ...\nworker.{registration}", "max_activities=5")
    assert trigger(cli, target)["targetQueryValue"] == expected
