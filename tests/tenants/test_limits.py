"""A tenant's limit holds back that tenant alone, and no slot of it can leak."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import dtpg
from dtpg.model.exchange import Report, Slots
from dtpg.model.failures import encode_failure
from dtpg.store.connect import connect
from tests.sql.test_eager import Held
from tests.support.programs import eventually
from tests.tenants.support import call_for, tenants_of


@pytest.fixture
def worker(direct):
    return direct.worker(activity=["Ship"], orchestration=["Order"])


def take(worker, slots=100):
    """As a worker does: maintenance if it is due, and then only what a look finds."""
    if worker.beat().due_in == 0:
        worker.exchange(maintain=True)
    return worker.claim(worker.look(), Slots(activity=slots, orchestration=slots))


def taken(hub, worker, slots=100):
    return Counter(tenants_of(hub, take(worker, slots)))


def advance(hub, by):
    """Claims are stamped by the clock, so this ages them."""
    hub.rows("update dtpg.tenant_claims set at = at - %s", by)
    hub.rows("update dtpg.promotions set due_at = due_at - %s", by)


@pytest.mark.parametrize("is_set_late", [False, True])
def test_each_tenant_gets_the_default_or_its_own_in_order(direct, hub, worker, is_set_late):
    def limit():
        hub.client.set_tenant_limit("activity", "Ship", concurrency=2)
        hub.client.set_tenant_limit("activity", "Ship", tenant="gold", concurrency=4)

    if not is_set_late:
        limit()
    for tenant in (None, "a", "gold"):
        call_for(direct, tenant, 9)
    if is_set_late:
        limit()
    assert hub.value("select dtpg.demand('activity', 'Ship')") == 8
    claims = take(worker)
    assert Counter(tenants_of(hub, claims)) == {None: 2, "a": 2, "gold": 4}
    assert (worker.look(), take(worker)) == ([], [])

    route = hub.route("activity", "Ship")
    assert (route.pending, route.limited, route.running) == (19, 19, 8)
    assert hub.value("select dtpg.demand('activity', 'Ship')") == 8
    assert [
        (one.tenant, one.pending, one.limited, one.running) for one in hub.client.tenant_backlog()
    ] == [(None, 7, 7, 2), ("a", 7, 7, 2), ("gold", 5, 5, 4)]
    assert [(one.per_tenant, one.tenant, one.in_use) for one in hub.client.limits()] == [
        (True, None, 2),
        (True, "gold", 4),
    ]

    claim = claims[tenants_of(hub, claims).index("a")]
    for task in range(3, 10):
        worker.complete(claim, None)
        [claim] = worker.claim(worker.look(), Slots(activity=9))  # with no maintenance between
        assert (claim.task, tenants_of(hub, [claim])) == (task, ["a"])


def test_it_holds_beside_the_limit_of_the_name_and_across_queues(direct, hub, worker):
    hub.client.set_limit("activity", "Ship", concurrency=3)
    hub.client.set_tenant_limit("activity", "Ship", concurrency=2)
    direct.hub.client.set_tenant_limit("activity", "Ship", tenant="", concurrency=0)
    for version in ("", "2"):
        for tenant in ("a", "b", None):
            call_for(direct, tenant, 3, version=version)
    assert sorted(taken(hub, worker).values()) == [1, 2]
    hub.client.remove_limit("activity", "Ship")
    assert sum(taken(hub, worker).values()) == 1
    assert {one.tenant: one.running for one in hub.client.tenant_backlog()} == {
        "a": 2,
        "b": 2,
        None: 0,
    }


ENDINGS = ["terminated", "replaced", "failed", "timed_out", "killed", "transactional", "unnoticed"]


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_activitys_slot_is_free_however_it_ends(direct, hub, worker, ending):
    hub.client.set_tenant_limit("activity", "Ship", concurrency=1)
    first = call_for(direct, "a", timeout=60)
    [claim] = take(worker)
    waiting = call_for(direct, "a", 2)
    other = direct.worker("other", activity=["Ship"])
    assert take(other) == []
    assert hub.waiting_for(waiting, "activity").state == "limited"

    match ending:
        case "terminated":
            hub.client.terminate_orchestration(first)
            hub.client.purge_orchestration(first)
        case "replaced":
            hub.start("Else", instance_id=first, reuse_id_policy="terminate")
        case "failed":
            failure = encode_failure(RuntimeError())
            worker.exchange(failures=[Report(claim.key, 1, 1, claim.token, failure)])
        case "timed_out":
            hub.rows("update dtpg.work_items set due_at = dtpg.now() where due_at is not null")
            worker.exchange(maintain=True)
        case "killed":
            direct.silence(worker)
            direct.reap()
        case "transactional":
            report = f'{{"key": {claim.key}, "execution": 1, "task": 1, "token": {claim.token}}}'
            hub.rows("select dtpg.complete_in_transaction(%s, %s)", worker.lease.worker_id, report)
        case "unnoticed":
            hub.rows("delete from dtpg.work_items where worker_id is not null")
            other.beat(), other.beat()
    if ending != "unnoticed":
        assert hub.value("select dtpg.demand('activity', 'Ship')") == 1
        other.exchange(maintain=True)
    cursors = other.cursors("activity", "Ship")  # no heartbeat, which would find it anyway
    assert len(other.claim(cursors, Slots(activity=9))) == 1


@pytest.mark.parametrize("ending", ["completed", "terminated"])
def test_an_instance_keeps_its_slot_until_it_ends(hub, worker, ending):
    ids = hub.client.schedule_many("Order", range(3), tenant="a")
    [first] = worker.ask("orchestration", "Order")
    worker.turn(first, sticky=True)
    hub.client.set_tenant_limit("orchestration", "Order", concurrency=1)
    hub.start("Order", tenant="b")
    assert taken(hub, worker) == {"b": 1}
    if ending == "completed":
        worker.turn(first, status="completed")
    else:
        hub.client.terminate_orchestration(ids[0])
        worker.exchange(maintain=True)
    assert tenants_of(hub, worker.ask("orchestration", "Order", 9)) == ["a"]
    assert hub.count("admitted") == 2


def test_the_next_moves_up_when_a_ready_item_is_dropped(hub, worker):
    hub.client.set_tenant_limit("orchestration", "Order", concurrency=1)
    ids = hub.client.schedule_many("Order", range(3), tenant="a")
    worker.exchange(maintain=True)
    hub.client.suspend_orchestration(ids[0])
    worker.exchange(maintain=True)
    assert len(worker.ask("orchestration", "Order", 9)) == 1


def test_a_rewind_needs_a_slot_of_its_tenant(hub, worker):
    hub.client.set_tenant_limit("orchestration", "Order", concurrency=1)
    failed, _ = hub.client.schedule_many("Order", range(2), tenant="a")
    worker.turn(take(worker)[0], status="failed", failure=encode_failure(RuntimeError()))
    assert taken(hub, worker) == {"a": 1}
    with pytest.raises(dtpg.OrchestrationStateError, match="concurrency limit"):
        hub.client.rewind_orchestration(failed)


def test_a_rate_counts_each_tenants_claims_in_any_window(direct, hub, worker):
    hub.client.set_tenant_limit("activity", "Ship", rate=3, per=timedelta(hours=1))
    call_for(direct, "a", 8)
    assert taken(hub, worker, 2) == {"a": 2}
    advance(hub, timedelta(minutes=40))
    call_for(direct, "b", 4)
    assert taken(hub, worker) == {"a": 1, "b": 3}
    assert hub.value("select dtpg.next_promotion_in()") == pytest.approx(1200, abs=30)
    advance(hub, timedelta(minutes=21))
    assert taken(hub, worker) == {"a": 2}
    advance(hub, timedelta(minutes=40))
    assert taken(hub, worker) == {"a": 1, "b": 1}


def test_a_paused_tenant_is_reported_and_goes_on_when_its_limit_is_lifted(direct, hub, worker, cli):
    cli("limits", "set", "activity", "Ship", "--tenant", "a", "--concurrency", 0)
    call_for(direct, "a", 3), call_for(direct, "b", 3)
    assert taken(hub, worker) == {"b": 3}
    [finding] = hub.client.diagnose(grace=timedelta(0))
    assert (finding.code, 'tenant "a" (3 pending' in finding.message) == ("tenant_paused", True)
    assert "3 (3 limited)" in cli("tenants", "--tenant", "a").stdout
    assert "no limit" in cli.error("limits", "remove", "activity", "Ship", "--each-tenant")
    cli(*finding.fix.split("`")[1].split()[1:])
    assert taken(hub, worker) == {"a": 3}
    assert hub.is_empty("_tenant_limits", "promotions")


@pytest.mark.parametrize("tenant", [None, "a"])
def test_work_is_demand_once_its_limit_is_removed_with_no_worker_alive(direct, hub, worker, tenant):
    hub.client.set_tenant_limit("activity", "Ship", tenant=tenant, concurrency=0)
    call_for(direct, "a", 3)
    assert take(worker) == []
    hub.client.remove_tenant_limit("activity", "Ship", tenant=tenant)
    assert hub.value("select dtpg.demand('activity', 'Ship')") == 3


@pytest.mark.parametrize("change", ["remove_tenant_limit", "set_tenant_limit"])
def test_a_claim_that_holds_work_back_as_its_limit_changes_strands_none(
    direct, hub, worker, change
):
    call_for(direct, "a", 3)
    hub.client.set_tenant_limit("activity", "Ship", concurrency=0)
    options = {"concurrency": 3} if change == "set_tenant_limit" else {}
    claim = (
        "select dtpg.claim_within_tenant_limits(%s, 1, q, (q.id, 0), 9, 9999, null) "
        "from dtpg.queues q where name = 'Ship'"
    )
    with ThreadPoolExecutor() as threads, connect(hub.url) as db, db.transaction():
        db.execute(claim, [worker.lease.worker_id])
        changed = threads.submit(getattr(hub.client, change), "activity", "Ship", **options)
        waits = "select count(*) from pg_locks where %s = any (pg_blocking_pids(pid))"
        [pid] = db.execute("select pg_backend_pid()").fetchone()
        eventually(lambda: changed.done() or hub.value(waits, pid))
    changed.result()
    assert hub.value("select dtpg.demand('activity', 'Ship')") == 3
    assert taken(hub, worker) == {"a": 3}


def test_held_work_times_out_like_any_that_waits(direct, hub, worker):
    hub.client.set_tenant_limit("activity", "Ship", concurrency=0)
    call_for(direct, "a", start_timeout=1)
    hub.rows("update dtpg.work_items set due_at = dtpg.now() where due_at is not null")
    worker.exchange(maintain=True)
    assert hub.value("select type::text from dtpg.inbox") == "timed_out"


def test_work_held_in_an_open_transaction_stalls_nobody_and_is_not_forgotten(hub, worker):
    hub.client.set_tenant_limit("orchestration", "Order", concurrency=5)
    hub.start("Order", tenant="a")
    with connect(hub.url) as caller, caller.transaction():
        hub.client.schedule_many("Order", range(3), tenant="a", connection=caller)
        hub.client.schedule_many("Order", range(2), tenant="a")
        assert taken(hub, worker) == {"a": 3}
        hub.client.remove_tenant_limit("orchestration", "Order")
        assert take(worker) == []
    assert taken(hub, worker) == {"a": 3}


def test_doctor_finds_a_tenant_whose_slots_all_wait_for_children(hub):
    async def tree(ctx, depth):
        return await ctx.call_sub_orchestrator(tree, input=depth + 1)

    hub.client.set_tenant_limit("orchestration", tree, concurrency=1)
    hub.serve(tree)
    hub.start(tree, 0, tenant="a")
    [finding] = eventually(
        lambda: [f for f in hub.client.diagnose(grace=timedelta(0)) if f.code == "limit_deadlock"]
    )
    assert 'tenant "a"' in finding.message


def test_the_dashboard_changes_a_tenants_limit_and_not_the_names(hub, visitor):
    hub.client.set_limit("activity", "Ship", concurrency=9)
    form = {"kind": "activity", "name": "Ship", "concurrency": "2"}
    visitor.submit("/limits", "save", whom="one tenant", tenant="acme", **form)
    assert [(one.tenant, one.concurrency) for one in hub.client.limits()] == [
        (None, 9),
        ("acme", 2),
    ]
    assert "tenant acme" in visitor.page("/limits")
    link = {"kind": "activity", "name": "Ship", "whom": "one tenant", "tenant": "acme"}
    visitor.submit("/limits", "delete", link)
    assert [one.concurrency for one in hub.client.limits()] == [9]


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("entity", {"rate": 1}, "belongs to no tenant"),
        ("activity", {}, "remove_tenant_limit"),
        ("activity", {"concurrency": 1, "tenant": " "}, "tenant"),
    ],
)
def test_a_bad_limit_is_refused(kind, options, message):
    with pytest.raises(dtpg.InvalidArgumentError, match=message):
        dtpg.Client("postgresql:///unused").set_tenant_limit(kind, "x", **options)


def test_workers_that_could_run_it_eagerly_keep_the_limit_and_use_all_of_it(hub):
    lock, running, most = threading.Lock(), Counter(), Counter()
    pairs = {tenant: threading.Barrier(2) for tenant in "abc"}

    def fetch(ctx, _):
        with lock:
            running[ctx.tenant] += 1
            most[ctx.tenant] = max(most[ctx.tenant], running[ctx.tenant])
        pairs[ctx.tenant].wait(10)
        with lock:
            running[ctx.tenant] -= 1

    async def crawl(ctx, _):
        await ctx.call_activity(fetch)

    hub.client.set_tenant_limit("activity", fetch, concurrency=2)
    hub.client.set_tenant_limit("orchestration", crawl, concurrency=6)
    for _ in range(2):
        hub.serve(crawl, activities=[fetch])
    ids = [one for t in pairs for one in hub.client.schedule_many(crawl, range(30), tenant=t)]
    assert {s.runtime_status.name for s in hub.client.wait_for_many(ids, timeout=20)} == {
        "COMPLETED"
    }
    assert most == dict.fromkeys(pairs, 2)


def test_a_worker_registers_while_a_first_limit_waits_for_a_locked_instance(direct, hub):
    Held(direct)
    sleeping = "select from pg_stat_activity where wait_event = 'PgSleep' and datname = %s"
    with ThreadPoolExecutor() as threads, connect(hub.url) as db, db.transaction():
        db.execute("select from dtpg._instances for update")
        setting = threads.submit(hub.client.set_tenant_limit, "activity", "Ship", concurrency=1)
        eventually(lambda: hub.rows(sleeping, hub.value("select current_database()")))
        threads.submit(direct.worker, activity=["Ship"]).result(timeout=10)
        assert not setting.done()
    setting.result()
