"""Workers of one name may declare different things, and none hides another's routes."""

from datetime import timedelta

import pytest

from dtpg.store import scheduler

VARIANTS = {
    "versions": ({"ocr": ["eu"]}, {"ocr": ["us"]}),
    "names": ({"ocr": []}, {"translate": []}),
}


def leave(worker):
    assert scheduler.unregister(worker.session, worker.lease)


def demand(hub):
    return hub.value("select dtpg.worker_demand('gpu')")


@pytest.mark.parametrize("differ_in", VARIANTS)
def test_a_variant_that_has_scaled_to_zero_still_counts(hub, direct, differ_in):
    first, second = (direct.worker("gpu", activity=names) for names in VARIANTS[differ_in])
    leave(first)
    leave(second)
    direct.worker("gpu", activity=VARIANTS[differ_in][1])
    direct.schedule("ocr", version="eu")

    assert demand(hub) == 1
    assert hub.route("activity", "ocr", "eu").last_worker_seen_at is not None
    [finding] = hub.client.diagnose(grace=timedelta(0))
    assert (finding.code, 'Start worker "gpu"' in finding.fix) == ("no_live_worker", True)


def test_a_deploy_that_drops_a_name_ends_its_demand_until_it_is_declared_again(hub, direct):
    leave(direct.worker("gpu", activity=["ocr", "translate"]))
    direct.schedule("ocr")
    leave(direct.worker("gpu", activity=["translate"]))
    assert demand(hub) == 0
    assert hub.route("activity", "ocr").last_worker_seen_at is not None
    leave(direct.worker("gpu", activity=["ocr", "translate"]))
    assert demand(hub) == 1


def test_deploys_do_not_pile_up_routes(hub, direct):
    for count in range(1, 6):
        leave(direct.worker("gpu", activity=[f"step {n}" for n in range(count)]))
    assert hub.count("routes") == 5
