import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import dtpg
from dtpg.model.exchange import Batch, Call, Slots, Turn
from dtpg.store import scheduler
from dtpg.store.connect import connect
from tests.support.fleet import expire
from tests.support.programs import eventually

MINUTE = timedelta(minutes=1)


@pytest.fixture(autouse=True)
def _no_polling(monkeypatch):
    """A freed slot must be taken at once."""
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "600")


class Gauge:
    """An activity, or an entity, that notes how many of it run at once."""

    def __init__(self, awaited=1):
        """No run ends until that many have run at once."""
        self.running, self.most, self.lock = 0, 0, threading.Lock()
        self.awaited = awaited

    def measure(self, ctx, _):
        with self.lock:
            self.running += 1
            self.most = max(self.most, self.running)
        eventually(lambda: self.most >= self.awaited)
        time.sleep(0.005)  # so that runs overlap
        with self.lock:
            self.running -= 1


async def calling(ctx, timeout):
    return await ctx.call_activity("measure", timeout=timeout and timedelta(seconds=timeout))


async def waiting(ctx, _):
    if await ctx.wait_for_external_event("go") == "fail":
        await ctx.call_activity("fail_once")
        await ctx.wait_for_external_event("go")


def statuses(hub, ids):
    return [hub.state(instance_id).runtime_status.name for instance_id in ids]


def in_use(hub):
    [limit] = hub.client.limits()
    return limit.in_use


@pytest.mark.parametrize("kind", ["activity", "orchestration", "entity"])
def test_racing_workers_never_pass_a_concurrency(hub, kind):
    async def flow(ctx, key):
        if kind == "entity":
            await ctx.call_entity(dtpg.EntityInstanceId("measure", str(key)), "any")
        else:
            await ctx.call_activity("measure")

    gauge = Gauge(awaited=2)
    for _ in range(4):
        hub.serve(flow, activities=[gauge.measure], entities=[gauge.measure])
    hub.client.set_limit(kind, flow if kind == "orchestration" else "measure", concurrency=3)
    states = hub.client.wait_for_many(hub.client.schedule_many(flow, range(60)), timeout=20)
    assert {state.runtime_status.name for state in states} == {"COMPLETED"}
    assert 2 <= gauge.most <= 3
    assert in_use(hub) == 0


def test_racing_claims_never_pass_a_rate_in_any_window(hub, direct):
    direct.schedule("measure", 50)
    hub.client.set_limit("activity", "measure", rate=10, per=timedelta(milliseconds=150))

    def race(worker):
        while hub.count("work_items where worker_id is null"):
            worker.ask("activity", "measure", 3)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(race, [direct.worker(activity=["measure"]) for _ in range(4)]))
    times = [at for (at,) in hub.rows("select ready_at from dtpg.work_items order by 1")]
    assert len(times) == 50
    shortest = min(last - first for first, last in zip(times, times[10:], strict=False))
    assert shortest >= timedelta(milliseconds=150)


@pytest.mark.parametrize(("kind", "name"), [("activity", "measure"), ("orchestration", "calling")])
def test_advance_steps_through_the_waits_of_a_rate(hub, kind, name):
    hub.client.set_limit(kind, name, rate=2, per=MINUTE)
    hub.serve(calling, activities=[Gauge().measure])
    ids = hub.client.schedule_many(calling, [None] * 9)
    hub.advance(2.5 * MINUTE)
    assert statuses(hub, ids).count("COMPLETED") == 6
    assert {hub.finish(found).runtime_status.name for found in ids} == {"COMPLETED"}


def test_a_worker_wakes_by_itself_when_a_rate_allows_more(hub):
    hub.client.set_limit("activity", "measure", rate=2, per=timedelta(milliseconds=80))
    hub.serve(calling)
    hub.serve(activities=[Gauge().measure])
    ids = hub.client.schedule_many(calling, [None] * 8)
    assert [hub.output(found) for found in ids] == [None] * 8


def test_a_limit_changes_live_and_zero_pauses(hub):
    hub.serve(waiting)
    ids = [hub.start(waiting)]
    hub.waiting_for(ids[0], "event")
    hub.client.set_limit("orchestration", waiting, concurrency=0)
    ids += hub.client.schedule_many(waiting, [None] * 5)
    for concurrency, running in [(0, 1), (3, 3), (1, 3), (4, 4)]:
        hub.client.set_limit("orchestration", waiting, concurrency=concurrency)
        hub.settle()
        assert statuses(hub, ids).count("RUNNING") == in_use(hub) == running
    hub.client.remove_limit("orchestration", waiting)
    eventually(lambda: statuses(hub, ids) == ["RUNNING"] * 6)
    assert (hub.client.limits(), hub.count("admitted")) == ([], 0)


@pytest.mark.parametrize("ending", ["terminate", "purge", "timeout", "replace"])
def test_no_ending_leaks_an_activitys_slot(hub, ending):
    began, may_end = [], threading.Event()

    def measure(ctx, _):
        began.append(ctx.orchestration_id)
        if len(began) == 1:
            may_end.wait(20)

    async def careless(ctx, _):
        ctx.call_activity("measure")
        await ctx.create_timer(timedelta(0))

    hub.client.set_limit("activity", "measure", concurrency=1)
    hub.serve(calling, careless, waiting)
    hub.serve(activities=[measure])
    holder = hub.start(careless if ending == "purge" else calling, 60)
    eventually(lambda: began)
    following = hub.start(calling)
    assert hub.waiting_for(following, "activity").state == "limited"
    if ending == "terminate":
        hub.client.terminate_orchestration(holder)
    elif ending == "purge":
        hub.wait(holder)
        assert hub.client.purge_orchestration(holder).deleted_instance_count == 1
        # A purge leaves the activity running, so the slot is free only once that has ended.
        assert in_use(hub) == 1
        assert hub.waiting_for(following, "activity").state == "limited"
        may_end.set()
    elif ending == "replace":
        hub.start(waiting, instance_id=holder, reuse_id_policy="terminate")
    else:
        hub._clock.advance(2 * MINUTE)
    hub.output(following)
    assert (began, in_use(hub)) == ([holder, following], 0)
    may_end.set()


def test_a_kill_leaks_no_slot(hub, fleet):
    hub.client.set_limit("activity", "measure", concurrency=1)
    process = fleet.start("""
        @worker.activity
        def measure(ctx, _):
            note("began")
            wait_for_file("never")
    """)
    hub.serve(calling)
    ids = hub.client.schedule_many(calling, [None] * 3)
    eventually(fleet.ledger)
    hub.serve(activities=[Gauge().measure])
    process.kill()
    expire(hub, process)
    assert [hub.output(found) for found in ids] == [None] * 3
    assert fleet.ledger() == ["began"]


def test_an_instance_takes_a_slot_while_suspended_and_again_once_rewound(hub):
    runs = []

    def fail_once(ctx, _):
        runs.append(1)
        assert len(runs) > 1

    hub.client.set_limit("orchestration", waiting, concurrency=1)
    hub.serve(waiting, activities=[fail_once])
    first, second, third = ids = hub.client.schedule_many(waiting, [None] * 3)

    def becomes(*expected):
        hub.settle()
        assert statuses(hub, ids) == list(expected)

    becomes("RUNNING", "PENDING", "PENDING")
    hub.client.suspend_orchestration(first)
    becomes("SUSPENDED", "PENDING", "PENDING")
    hub.client.resume_orchestration(first)
    hub.client.raise_orchestration_event(first, "go", data="fail")
    becomes("FAILED", "RUNNING", "PENDING")
    hub.client.rewind_orchestration(first, force=True)
    becomes("RUNNING", "RUNNING", "PENDING")
    hub.client.terminate_orchestration(second)
    becomes("RUNNING", "TERMINATED", "PENDING")
    hub.client.raise_orchestration_event(first, "go")
    becomes("COMPLETED", "TERMINATED", "RUNNING")
    hub.client.terminate_orchestration(third)
    assert in_use(hub) == 0


async def doomed(ctx, _):
    await ctx.call_activity("refuse")


def refuse(ctx, _):
    raise ValueError("no")


def test_racing_rewinds_never_pass_a_concurrency(hub):
    worker = hub.serve(doomed, activities=[refuse])
    ids = hub.client.schedule_many(doomed, [None] * 6)
    hub.client.wait_for_many(ids)
    worker.stop()
    hub.client.set_limit("orchestration", doomed, concurrency=2)
    with ThreadPoolExecutor(6) as threads:
        errors = [threads.submit(hub.client.rewind_orchestration, found) for found in ids]
    refusals = [error for future in errors if (error := future.exception())]
    assert [type(error) for error in refusals] == [dtpg.OrchestrationStateError] * 4
    assert 'concurrency limit of "doomed"' in str(refusals[0])
    assert statuses(hub, ids).count("RUNNING") == in_use(hub) == 2


def test_a_rewind_is_refused_if_its_failed_child_has_no_slot(hub):
    async def parent(ctx, _):
        await ctx.call_sub_orchestrator(doomed)

    hub.serve(parent, doomed, activities=[refuse])
    hub.wait(instance_id := hub.start(parent))
    hub.client.set_limit("orchestration", doomed, concurrency=0)
    with pytest.raises(dtpg.OrchestrationStateError, match='limit of "doomed"'):
        hub.client.rewind_orchestration(instance_id)
    hub.client.set_limit("orchestration", doomed, concurrency=1)
    hub.client.rewind_orchestration(instance_id)


def test_work_that_arrives_while_a_slot_is_being_freed_is_not_forgotten(hub, direct, direct_url):
    hub.client.set_limit("activity", "measure", concurrency=1)
    direct.schedule("measure")
    holder = direct.worker(activity=["measure"])
    [claim] = holder.ask("activity", "measure")
    other = direct.worker(orchestration=["calling"], activity=["measure"])
    hub.start(calling)
    [turn] = other.ask("orchestration", "calling")
    turns = [Turn(turn.key, turn.token, calls=[Call(1, "measure", "")])]
    with connect(direct_url) as freeing, freeing.transaction():
        parameters = scheduler.batch_parameters(holder.lease, Batch(results=[claim]))
        query = b"select dtpg.apply_batch($1, $2, $3, $4)"
        assert freeing.pgconn.exec_params(query, parameters, None, (0, 0, 0, 1)).ntuples == 1
        reply = other.exchange(turns=turns, slots=Slots(activity=1))
    assert reply.limited_for < 1
    other.exchange(maintain=True, slots=Slots(activity=1))
    assert in_use(hub) == 1


@pytest.mark.parametrize("limit", [{"concurrency": 0}, {"concurrency": 1}, {"rate": 1}])
def test_held_back_work_causes_no_exchanges(hub, limit):
    hub.client.set_limit("orchestration", waiting, **limit, per=MINUTE)
    hub.serve(waiting)
    hub.serve(waiting)
    hub.serve(calling)
    hub.client.schedule_many(waiting, [None] * 5)
    hub.rows("select dtpg.announce_maintenance()")
    counts = []

    def is_quiet():
        counts.append(hub.value("select last_value from dtpg.tokens"))
        return len(counts) > 12 and counts[-1] == counts[-12]

    eventually(is_quiet, timeout=5)
    assert counts[-1] < 40


def test_held_back_work_says_so_and_is_no_demand(hub, direct):
    instance_id = direct.schedule("measure", 10)
    hub.client.schedule_many(waiting, [None] * 10)
    for kind, name in [("activity", "measure"), ("orchestration", "waiting")]:

        def seen(kind=kind, name=name):
            route = hub.route(kind, name)
            return route.pending, route.limited, hub.value("select dtpg.demand(%s, %s)", kind, name)

        assert seen() == (10, 0, 10)
        hub.client.set_limit(kind, name, concurrency=0)
        assert seen() == (10, 10, 0)
        hub.client.set_limit(kind, name, concurrency=3)
        assert seen() == (10, 7, 3)
        assert len(direct.worker(name, **{kind: [name]}).ask(kind, name, 10)) == 3
        assert seen() == (7, 7, 3)
        assert hub.value("select dtpg.worker_demand(%s)", name) == 3
    waits = sorted(wait.state for wait in hub.state(instance_id).waiting_on)
    assert waits == ["limited"] * 7 + ["running"] * 3


@pytest.mark.parametrize(
    "options",
    [{}, {"concurrency": -1}, {"concurrency": True}, {"rate": 0}, {"rate": 1, "per": 1}],
)
def test_a_bad_limit_is_refused(hub, options):
    with pytest.raises(dtpg.InvalidArgumentError):
        hub.client.set_limit("activity", "measure", **options)
    assert hub.client.limits() == []
