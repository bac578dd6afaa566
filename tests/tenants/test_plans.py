"""What a tenant's item costs must follow neither the tenants nor the backlog, held or ready."""

import pytest

from dtpg.model.exchange import Call, Report, Slots, Turn
from dtpg.model.history import ActivityOptions
from tests.tenants.support import call_for

CROWD = 20_000
_LAST_SEAT = "dtpg.round_of(r.furthest) + (i + 2) * dtpg.round_length() - 1"


def crowd(hub, *, tenant, position):
    hub.rows(
        f"""insert into dtpg.work_items
                (key, execution, task, queue_id, tenant, position, bytes, created_at, ready_at)
            select 1, 9, i, q.id, {tenant}, {position}, 0, now(), now()
            from generate_series(1, {CROWD}) i, dtpg.queues q, dtpg.latest_round(q.id) r
            where q.name = 'Ship'"""
    )


@pytest.mark.parametrize("shape", ["tenants", "backlog", "held tenants", "held backlog"])
def test_queueing_claiming_and_finishing_cost_the_same_in_a_crowd(direct, hub, shape):
    if "held" in shape:
        hub.client.set_tenant_limit("activity", "Ship", concurrency=0)
        hub.client.set_tenant_limit("activity", "Ship", tenant="a", concurrency=1, rate=1000)
    hub.rows("alter table dtpg.work_items set (autovacuum_enabled = off)")
    parent, worker = direct.worker(orchestration=["Order"]), direct.worker(activity=["Ship"])
    call_for(direct, "first")
    worker.exchange(wanted=worker.look(), slots=Slots(activity=1))
    hub.rows("vacuum analyze")

    tasks = (1, 2) if "held" in shape else (1,)  # the second is held, and then promoted

    def pages():
        hub.start("Order", tenant="a")
        [turn] = parent.claim(parent.cursors("orchestration", "Order", history="none"), Slots(1))
        calls = [Call(task, "Ship", "", options=ActivityOptions(tenant="a")) for task in tasks]
        found = [parent.buffers(turns=[Turn(turn.key, turn.token, events="[]", calls=calls)])]
        for _ in calls:
            found.append(worker.buffers(wanted=worker.look(), slots=Slots(activity=2)))
            query = """select key, execution, task, token from dtpg.items
                       where tenant = 'a' and worker_id is not null"""
            found.append(worker.buffers(results=[Report(*claim) for claim in hub.rows(query)]))
        assert hub.count("items where tenant = 'a' and task > 0") == 0
        return found

    small = [pages() for _ in range(3)][-1]
    crowd(
        hub,
        tenant="i::text" if "tenants" in shape else "'big'",
        position="dtpg.held_band() + i" if "held" in shape else _LAST_SEAT,
    )
    large = pages()
    assert all(after < 2.5 * before + 20 for before, after in zip(small, large, strict=True)), (
        small,
        large,
    )
