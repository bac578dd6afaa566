"""Labels reach an SDK's worker, and a requirement its client's start, by headers."""

import grpc

from tests.gateway.raw import RawWorker, call, complete, pb
from tests.gateway.support import refusal
from tests.support.programs import eventually


def test_an_sdks_calls_inherit_a_requirement_that_only_labelled_workers_meet(gateway, native):
    def worker(labels, **filters):
        named = {kind: [{"name": name}] for kind, name in filters.items()}
        return RawWorker(
            gateway, [("dtpg-labels", label) for label in labels], workItemFilters=named
        )

    outsider = worker(["region=us"], orchestrations="order", activities="ship")
    orchestrator = worker(["region=eu", "gpu=t4"], orchestrations="order")
    eventually(lambda: len(native.client.workers()) == 2)
    assert {"region": "eu", "gpu": "t4"} in [found.labels for found in native.client.workers()]
    start = pb.CreateInstanceRequest(name="order", instanceId="a")
    gateway.stub.StartInstance(start, metadata=[("dtpg-require", "region=eu|uk")])

    orchestrator.decide(orchestrator.take(), (0, call("ship")))
    missing = native.waiting_for("a", "activity").missing_label
    assert str(missing) == "region=eu|uk (the nearest is region=us)"
    shipper = worker(["region=uk"], activities="ship")
    shipper.finish(shipper.take())
    orchestrator.decide(orchestrator.take(), (1, complete()))
    assert native.wait("a").runtime_status.name == "COMPLETED"
    assert not outsider.has()


def test_a_bad_header_is_refused_with_the_fix(gateway):
    start = pb.CreateInstanceRequest(name="order")
    stream = gateway.stub.GetWorkItems(pb.GetWorkItemsRequest(), metadata=[("dtpg-labels", "eu")])
    for code, message in (
        refusal(gateway.stub.StartInstance, start, metadata=[("dtpg-require", "eu")]),
        refusal(next, stream),
    ):
        assert (code, "NAME=VALUE" in message) == (grpc.StatusCode.INVALID_ARGUMENT, True)
