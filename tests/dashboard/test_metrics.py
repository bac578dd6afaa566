import re
from datetime import timedelta

from prometheus_client.parser import text_string_to_metric_families

from tests.support import ROOT
from tests.support.programs import eventually


def scrape(visitor, **labels):
    """The values of the samples that have these labels."""
    return {
        sample.name: sample.value
        for family in text_string_to_metric_families(visitor.page("/metrics"))
        for sample in family.samples
        if labels.items() <= sample.labels.items()
    }


def test_at_zero_workers_the_metrics_say_what_waits_and_for_how_long(hub, visitor):
    name = 'ship "ordr"\\\n'
    hub.client.schedule_many(name, [None] * 3, version="2")
    hub._clock.advance(timedelta(minutes=4))
    route = {"kind": "orchestration", "name": name, "version": "2"}
    eventually(lambda: scrape(visitor, **route).get("dtpg_oldest_pending_age_seconds", 0) >= 240)
    values = scrape(visitor, **route)
    assert values.pop("dtpg_oldest_pending_age_seconds") < 300
    assert values == {
        "dtpg_pending_work_items": 3,
        "dtpg_pending_capped": 0,
        "dtpg_running_work_items": 0,
        "dtpg_stuck_work_items": 0,
        "dtpg_unhosted_work_items": 3,
        "dtpg_limited_work_items": 0,
        "dtpg_live_workers": 0,
        "dtpg_ever_hosted": 0,
    }
    eventually(lambda: scrape(visitor, code="never_hosted") == {"dtpg_findings": 1})


def test_a_worker_that_has_scaled_to_zero_keeps_its_series(hub, visitor):
    def ship(ctx, _): ...

    worker = hub.serve(activities=[ship], name="shipper")
    eventually(lambda: scrape(visitor, worker="shipper") == {"dtpg_worker_replicas": 1})
    worker.stop()
    eventually(lambda: scrape(visitor, worker="shipper") == {"dtpg_worker_replicas": 0})
    assert scrape(visitor, name="ship")["dtpg_ever_hosted"] == 1


def test_the_alert_rules_and_the_manual_name_the_real_metrics_and_labels(hub, visitor):
    hub.start("order")
    hub.rows("update dtpg._instances set stalled_reason = 'why'")
    eventually(lambda: scrape(visitor, name="order").get("dtpg_stalled_instances") == 1)
    families = list(text_string_to_metric_families(visitor.page("/metrics")))
    real = {family.name for family in families}
    labels = {label for f in families for sample in f.samples for label in sample.labels}

    rules = (ROOT / "docs/alerts.yml").read_text(encoding="utf-8")
    manual = (ROOT / "docs/monitoring.md").read_text(encoding="utf-8")
    assert set() < set(re.findall(r"dtpg_\w+", rules)) <= real
    assert set() < set(re.findall(r"\$labels\.(\w+)", rules)) <= labels
    assert set(re.findall(r"^\| `(dtpg_\w+)`", manual, re.MULTILINE)) == real
