"""A start through the gateway names its tenant in a header."""

from tests.gateway.raw import RawWorker, call, pb


def test_an_sdks_calls_inherit_the_tenant_of_the_start(gateway, native):
    orchestrator = RawWorker(gateway, [], workItemFilters={"orchestrations": [{"name": "order"}]})
    start = pb.CreateInstanceRequest(name="order", instanceId="a")
    gateway.stub.StartInstance(start, metadata=[("dtpg-tenant", "acme")])
    orchestrator.decide(orchestrator.take(), (0, call("ship")))
    native.waiting_for("a", "activity")
    assert [row.name for row in native.client.tenant_backlog("acme")] == ["ship"]
