"""Whatever shows waiting work says which label is missing, and the commands take labels."""

import subprocess
from datetime import timedelta

import yaml

import dtpg
from dtpg.store import scheduler
from dtpg.worker.scheduler.unhosted import UnhostedWork
from tests.dashboard.conftest import words
from tests.dashboard.test_metrics import scrape
from tests.labels.test_rules import EU, US, requiring
from tests.support.programs import DTPG, eventually

ORDER = "worker.add_orchestrator(lambda ctx, _: 1, name='Order')"


def test_the_missing_label_is_that_of_the_host_which_comes_closest(direct, hub):
    def missing(**require):
        [wait] = hub.state(hub.start("Order", require=require)).waiting_on
        return wait.missing_label and str(wait.missing_label)

    direct.worker(labels=EU, orchestration=["Other"])
    assert missing(region="eu") == "region=eu"
    for region, gpu in [("eu-west", "t4"), ("us-east", "a100"), ("apac", "h100")]:
        direct.worker(labels={"region": region, "gpu": gpu}, orchestration=["Order"])

    assert missing(region="apac") is None
    assert missing(region="EU-West") == "region=EU-West (the nearest is region=eu-west)"
    assert missing(region="us-eats") == "region=us-eats (the nearest is region=us-east)"
    assert missing(regoin="apac") == "regoin=apac (the nearest is region=apac)"
    assert missing(disk="ssd") == "disk=ssd"
    assert missing(region="eu-west", gpu="a10") == "gpu=a10 (the nearest is gpu=t4)"
    assert missing(region="eu-west", gpu="a100") == "gpu=a100 (the nearest is gpu=t4)"


def test_every_report_names_the_label_and_the_nearest_value(direct, hub, cli, visitor, caplog):
    worker = direct.worker(labels={"region": "eu-west"}, activity=["Ship"])
    instance_id = direct.schedule("Ship", 2, options=requiring(region="eu"))
    direct.schedule("Ship")
    said = "region=eu (the nearest is region=eu-west)"
    missing = dtpg.MissingLabel("region", ["eu"], "region", "eu-west")

    route = hub.route("activity", "Ship")
    assert (route.pending, route.unmet, route.live_workers) == (3, 2, 1)
    assert route.unmet_requirements == [dtpg.UnmetRequirement({"region": ["eu"]}, 2, missing)]
    assert hub.waiting_for(instance_id, "activity").missing_label == missing
    [finding] = hub.client.diagnose()
    assert (finding.code, finding.name) == ("missing_label", "Ship")
    assert f'{said} hosts activity "Ship" (2 pending' in finding.message
    assert "DTPG_LABELS=region=eu," in finding.fix

    assert said in cli("backlog").stdout
    assert f"no live worker with {said}" in cli("show", instance_id).stdout
    assert "region=eu-west" in cli("workers").stdout
    assert f"2 for a worker with {said}" in words(visitor.sees("2 for a worker", "/"), "routes")
    assert said in words(visitor.page("/instance", id=instance_id), "waits")
    assert "region=eu-west" in words(visitor.page("/workers"))
    series = scrape(visitor, name="Ship", label="region=eu", nearest="region=eu-west")
    assert series == {"dtpg_missing_label_work_items": 2}
    assert scrape(visitor, name="Ship")["dtpg_unhosted_work_items"] == 2

    log = UnhostedWork()
    for now in range(3):
        log.saw(worker.beat(find_unhosted=True).unhosted, now)
    assert [said in message for message in caplog.messages] == [True]


def test_an_instance_is_told_only_of_its_own_requirement(direct, hub, cli):
    direct.worker(labels=EU, orchestration=["Order"])
    hub.start("Order", require={"regoin": "eu"})

    assert cli("start", "Order", "--require", "region=eu", "--id", "right").stderr == ""
    assert cli("start", "Order").stderr == ""
    assert cli.json("show", "right")["findings"] == []

    warning = cli("start", "Order", "--require", "region=EU", "--id", "wrong").stderr
    assert "region=EU" in warning
    assert "regoin" not in warning
    [finding] = cli.json("show", "wrong")["findings"]
    assert finding["require"] == {"region": ["EU"]}


def test_the_fix_for_a_name_with_no_host_has_the_labels_that_it_needs(hub):
    hub.start("Order", require={"region": "eu", "gpu": ["a100", "h100"]})
    [finding] = hub.client.diagnose()
    assert finding.code == "never_hosted"
    assert "DTPG_LABELS=gpu=a100,region=eu," in finding.fix


def test_workers_are_listed_with_the_id_that_a_pin_names(direct, cli):
    worker = direct.worker("media", activity=["Convert"])
    row = cli("workers").stdout.splitlines()[-1]
    assert row.split()[:2] == ["media", str(worker.lease.worker_id)]


def test_labels_with_quotes_or_without_commas_get_the_right_form(cli):
    for text in ('"region=eu"', "region='eu'", "region=eu gpu=a100"):
        error = cli.error("start", "Order", "--require", text)
        assert "no quotes and with commas between labels" in error


def test_a_region_that_has_scaled_to_zero_gets_time_to_start(direct, hub, cli):
    europe = direct.worker("shop", labels=EU, orchestration=["Order"])
    direct.worker("shop", labels=US, orchestration=["Order"])
    scheduler.unregister(europe.session, europe.lease)
    hub.start("Order", require=EU)
    assert hub.client.diagnose() == []
    assert "dtpg doctor --grace 0s" in cli("doctor").stderr

    hub._clock.advance(timedelta(minutes=6))
    [finding] = hub.client.diagnose()
    assert "One was last seen 6 min ago" in finding.message
    assert 'Start worker "shop" with region=eu' in finding.fix
    assert "`dtpg keda TARGET --label region=eu`" in finding.fix


def test_a_scaling_rule_says_which_labels_it_was_made_for(cli):
    target = cli.target(ORDER)
    assert "these labels: none." in cli("keda", target).stderr
    options = ("--label", "region=eu", "--kind", "query")
    assert "these labels: region=eu." in cli("keda", target, *options).stderr


def test_each_region_scales_from_zero_by_itself(hub, cli):
    def rule(region):
        options = ("--label", f"region={region}", "--kind", "scaled-job", "--image", "shop")
        *_, job = yaml.safe_load_all(cli("keda", target, *options).stdout)
        assert job["metadata"]["name"] == f"shop-{region}"
        [container] = job["spec"]["jobTargetRef"]["template"]["spec"]["containers"]
        return job["spec"]["triggers"][0]["metadata"]["query"], container["command"]

    code = "worker.add_orchestrator(lambda ctx, _: 1, name='order')"
    target = cli.target(code, "name='shop', labels={'tier': 'gold', 'region': 'none'}")
    (in_eu, command), (in_us, _) = rule("eu"), rule("us")
    require = ("--require", "region=eu", "--require", "region=uk,tier=gold")
    instance_id = cli("start", "order", *require).stdout.strip()
    assert cli.json("show", instance_id)["require"] == {"region": ["eu", "uk"], "tier": ["gold"]}
    assert (hub.value(in_eu), hub.value(in_us)) == (1, 0)

    with subprocess.Popen([*DTPG, *command[1:]]) as replica:
        try:
            eventually(lambda: hub.value(in_eu) == 0)
        finally:
            replica.terminate()
    assert hub.output(instance_id) == 1

    cli("schedules", "create", "daily", "order", "--cron", "@daily", "--require", "region=eu")
    assert cli.json("schedules")[0]["require"] == {"region": ["eu"]}
    assert "NAME=VALUE" in cli.error("worker", target, "--label", "eu")


def test_a_deploy_that_drops_the_last_label_of_live_work_is_found(direct, hub, cli):
    def stranded(labels):
        found = cli.json("doctor", target, "--label", labels, code=1)
        return [(finding["code"], finding["require"]) for finding in found]

    target, gpu = cli.target(ORDER, "name='shop'"), {"gpu": "a100"}
    europe = direct.worker("shop", labels=EU | gpu, orchestration=["Order"])
    direct.worker("shop", labels=US | {"gpu": "h100"}, orchestration=["Order"])
    scheduler.unregister(europe.session, europe.lease)
    for require in (None, gpu, US, {"region": "nowhere"}):
        hub.start("Order", require=require)

    for labels in ("region=eu,gpu=a100", "region=us"):
        assert cli.json("doctor", target, "--label", labels) == []
    for labels in ("region=eu", "region=eu,gpu=t4"):
        assert stranded(labels) == [("would_strand", {"gpu": ["a100"]})]
    assert len(cli.json("doctor", target, code=1)) == 2

    spare = direct.worker("spare", labels=gpu, orchestration=["Order"])
    scheduler.unregister(spare.session, spare.lease)
    assert cli.json("doctor", target, "--label", "region=eu") == []
    direct.worker("spare", orchestration=["Order"])
    assert stranded("region=eu") == [("would_strand", {"gpu": ["a100"]})]
