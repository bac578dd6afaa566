"""The procedures enforce the routing themselves, whatever a caller asks for."""

import pytest

import dtpg
from dtpg.model.exchange import Call, Report, Slots
from dtpg.store.errors import LeaseLostError


def test_a_worker_cannot_claim_a_name_that_it_did_not_declare(direct):
    direct.schedule("ShipOrder")
    validator = direct.worker(activity=["ValidateOrder"])
    assert validator.ask("activity", "ShipOrder") == []
    assert validator.look() == []
    assert len(direct.worker(activity=["ShipOrder"]).ask("activity", "ShipOrder")) == 1


@pytest.mark.parametrize("declared", ["shiporder", "ShipOrder ", "Ship%", "Ship", "ShipOrder,x"])
def test_a_name_must_match_exactly(direct, declared):
    direct.schedule("ShipOrder")
    assert direct.worker(activity=[declared]).ask("activity", "ShipOrder") == []


def test_one_name_in_three_kinds_is_three_routes(direct, hub):
    direct.schedule("job")
    hub.start("job")
    hub.client.signal_entity(dtpg.EntityInstanceId("job", "1"), "poke")
    kinds = ["orchestration", "activity", "entity"]
    for declared in kinds:
        worker = direct.worker(**{declared: ["job"]})
        got = {kind: len(worker.ask(kind, "job")) for kind in kinds}
        assert got == {kind: int(kind == declared) for kind in kinds}


def test_a_versioned_filter_takes_only_its_versions(direct):
    for version in ("", "1", "2"):
        direct.schedule("Ship", version=version)
    worker = direct.worker(activity={"Ship": ["1"]})
    [own] = worker.cursors("activity", "Ship", "1")
    assert [cursor.queue for cursor in worker.look()] == [own.queue]
    assert [len(worker.ask("activity", "Ship", version=v)) for v in ("", "1", "2")] == [0, 1, 0]


def test_a_versionless_filter_takes_every_version(direct):
    for version in ("", "1", "2"):
        direct.schedule("Ship", version=version)
    worker = direct.worker(activity=["Ship"])
    assert len(worker.claim(worker.look(), Slots(activity=9))) == 3


def test_an_unfiltered_worker_takes_only_what_nobody_ever_declared(direct, hub):
    direct.schedule("Declared")
    direct.schedule("Misspelled")
    gone = direct.worker(activity=["Declared"])
    direct.silence(gone)
    direct.reap()
    unfiltered = direct.worker(filtered=False)
    assert unfiltered.ask("activity", "Declared") == []
    assert len(unfiltered.ask("activity", "Misspelled")) == 1


def test_a_worker_cannot_keep_an_activity_that_it_did_not_declare(direct, hub):
    hub.start("Order")
    worker = direct.worker(orchestration=["Order"], activity=["Validate"])
    [claim] = worker.ask("orchestration", "Order")
    calls = [Call(1, "Validate", "", eager=True), Call(2, "Ship", "", eager=True)]
    assert worker.turn(claim, calls=calls).refused == [(claim.key, 2)]
    assert (hub.route("activity", "Validate").running, hub.route("activity", "Ship").pending) == (
        1,
        1,
    )


def test_a_worker_cannot_report_on_another_workers_item(direct):
    direct.schedule("Ship")
    [claim] = direct.worker(activity=["Ship"]).ask("activity", "Ship")
    direct.worker(activity=["Ship"]).complete(claim, "forged")
    assert direct.results() == []


def test_a_worker_cannot_take_a_turn_that_it_does_not_hold(direct, hub):
    instance_id = hub.start("Order")
    hub.client.raise_orchestration_event(instance_id, "secret")
    key = hub.value("select key from dtpg._instances")
    reply = direct.worker(activity=["Ship"]).turn(
        Report(key, 0, 0, 1), sticky=True, status="completed"
    )
    assert (reply.rejected, reply.mail) == ([(key, 1)], None)
    assert hub.state(instance_id).runtime_status is dtpg.OrchestrationStatus.PENDING


def test_an_unregistered_worker_gets_nothing(direct):
    worker = direct.worker(activity=["Ship"])
    worker.lease.worker_id += 100
    with pytest.raises(LeaseLostError):
        worker.ask("activity", "Ship")
