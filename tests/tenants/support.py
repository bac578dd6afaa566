"""Tenants' work, made and taken through the scheduler's own calls."""

from dtpg.model.exchange import Call, Slots
from dtpg.model.history import ActivityOptions


def call_for(direct, tenant, count=1, name="Ship", version="", **options):
    """Make pending activities for a tenant, or for none. Returns their instance's id."""
    return direct.schedule(name, count, version, options=ActivityOptions(tenant=tenant, **options))


def tenants_of(hub, claims):
    query = "select tenant from dtpg.items where (key, execution, task) = (%s, %s, %s)"
    return [hub.value(query, claim.key, claim.execution, claim.task) for claim in claims]


def serve(hub, worker, count, kind="activity", name="Ship"):
    """Claim so many items one by one, and return their tenants."""
    return [one for _ in range(count) for one in tenants_of(hub, worker.ask(kind, name))]


def fan_out(direct, tenants, name="Ship"):
    """One turn that calls an activity for each of these tenants."""
    parent = direct.worker("fan", orchestration=["fan"])
    instance_id = direct.hub.start("fan")
    [claim] = parent.claim(parent.look(), Slots(orchestration=1))
    options = [ActivityOptions(tenant=tenant) for tenant in tenants]
    parent.turn(claim, calls=[Call(n + 1, name, "", options=o) for n, o in enumerate(options)])
    return instance_id
