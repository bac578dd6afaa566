"""Within a name and priority, tenants take turns."""

import threading
from collections import Counter
from datetime import timedelta

import psycopg
import pytest
from msgspec.structs import replace

from dtpg.model.exchange import Slots
from dtpg.store.connect import connect
from tests.support.programs import eventually
from tests.tenants.support import call_for, fan_out, serve, tenants_of


@pytest.fixture
def worker(direct):
    return direct.worker(activity=["Ship"], orchestration=["Order"])


@pytest.mark.parametrize("order", [("a", "b", None), (None, "a", "b"), ("a", None, "b")])
def test_each_tenant_and_work_with_none_get_one_turn_a_round(direct, hub, worker, order):
    for tenant in order:
        call_for(direct, tenant, 12)
        hub.rows("select nextval('dtpg.positions') from generate_series(1, 100)")  # other queues
        assert len(serve(hub, worker, 1)) == 1
    served = serve(hub, worker, 24)
    assert all(set(served[at : at + 3]) == set(order) for at in range(22)), served


def test_a_tenant_interleaves_with_an_earlier_backlog_whose_positions_are_sparse(
    direct, hub, worker
):
    for _ in range(6):
        call_for(direct, None)
        call_for(direct, None, 20, name="Other")
    call_for(direct, "a", 10)
    call_for(direct, None, 2)
    assert serve(hub, worker, 20) == ["a", None] * 8 + ["a", "a"]


def test_a_new_tenant_is_next_and_each_tenant_keeps_its_order(direct, hub, worker):
    call_for(direct, "big", 50)
    tasks = []
    for newcomer in "abcdefgh":
        tasks += [claim.task for claim in worker.ask("activity", "Ship", 2)]
        call_for(direct, newcomer)
        assert serve(hub, worker, 1) == [newcomer]
    assert sorted(tasks) == list(range(1, 17))


def test_tenants_that_come_back_at_once_do_not_starve_a_backlog(direct, hub, worker):
    call_for(direct, "big", 20)
    fan_out(direct, "abc")
    served = []
    for _ in range(16):
        served += serve(hub, worker, 1)
        if served[-1] != "big":
            call_for(direct, served[-1])
    assert set(Counter(served).values()) == {4}


def test_priority_goes_before_turns(direct, hub, worker):
    hub.client.schedule_many("Order", [1, 2], tenant="low")
    hub.client.schedule_many("Order", [1, 2], tenant="high", priority=1)
    assert serve(hub, worker, 4, "orchestration", "Order") == ["high", "high", "low", "low"]


def test_a_cursor_misses_neither_of_two_tenants_that_share_a_seat(direct, hub, worker):
    twins = hub.value(
        """select array_agg(n::text) from generate_series(1, 2000) n
           group by dtpg.seat_of(n::text) having count(*) = 2 limit 1"""
    )
    fan_out(direct, twins * 2)
    [cursor], served = worker.look(), []
    while cursor.position is not None:
        [claims] = worker.exchange(wanted=[cursor], slots=Slots(activity=1)).claims
        cursor = replace(cursor, position=claims.resume_at)
        served.append(claims)
    assert hub.route("activity", "Ship").pending == 0


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_an_open_transaction_with_a_queues_first_tenant_stalls_nobody(hub, worker, ending):
    hub.start("Order")
    with connect(hub.url) as caller:
        caller.autocommit = False
        caller.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        hub.client.schedule_many("Order", range(5), tenant="open", connection=caller)
        hub.client.schedule_many("Order", range(9), tenant="b")
        assert Counter(serve(hub, worker, 3, "orchestration", "Order")) == {None: 1, "b": 2}
        getattr(caller, ending)()
    hub.start("Order", tenant="c")
    hub.start("Order")
    served = serve(hub, worker, 1, "orchestration", "Order")
    hub.start("Order", tenant="d")
    assert "d" in served + serve(hub, worker, 4, "orchestration", "Order")
    assert hub.value("select tenants_since from dtpg.queues") is not None


def test_a_delayed_start_takes_its_tenants_next_turn(direct, hub, worker):
    late = hub.start("Order", tenant="late", start_at=hub.now + timedelta(hours=1))
    hub.client.schedule_many("Order", range(20), tenant="big")
    serve(hub, worker, 1, "orchestration", "Order")
    hub.rows("update dtpg.work_items set due_at = dtpg.now() where position is null")
    worker.exchange(maintain=True)
    assert tenants_of(hub, worker.ask("orchestration", "Order")) == [hub.state(late).tenant]


def test_heartbeats_keep_one_row_of_rounds_for_each_queue(direct, hub, worker):
    call_for(direct, "a", 5)
    serve(hub, worker, 5)
    worker.beat()
    assert hub.count("rounds") == 1


@pytest.mark.parametrize("version", ["", "2"])
def test_a_worker_runs_a_small_tenant_soon_also_from_another_queue(hub, version):
    seen, release = [], threading.Event()

    def page(ctx, _):
        release.wait()
        seen.append(ctx.tenant)

    async def document(ctx, pages):
        await ctx.map(page, range(pages), max_concurrency=pages)

    hub.serve(document, activities=[page], max_activities=1)
    big = hub.start(document, 40, tenant="big")
    hub.waiting_for(big, "activity")
    small = hub.start(document, 3, tenant="small", version=version)
    hub.waiting_for(small, "activity")
    release.set()
    hub.wait(big), hub.wait(small)
    assert seen[:8].count("small") == 3


def test_sticky_instances_make_way_for_a_waiting_tenant(hub):
    def tick(ctx, _):
        pass

    async def spin(ctx, _):
        while ctx.tenant == "busy":
            await ctx.call_activity(tick)

    hub.serve(spin, activities=[tick], max_orchestrations=1)
    busy = hub.start(spin, tenant="busy")
    eventually(lambda: hub.count("history") > 5)
    assert hub.output(hub.start(spin, tenant="other")) is None
    hub.client.terminate_orchestration(busy)
