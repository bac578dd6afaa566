"""An activity that is pinned to a worker runs there or fails, and never waits unseen."""

import json
from datetime import timedelta

import pytest

import dtpg
from dtpg.model.exchange import Call, Report, Turn
from dtpg.model.history import ActivityOptions
from dtpg.model.retry import stored_retry
from dtpg.store import scheduler
from dtpg.store.connect import connect
from tests.labels.test_requirements import locate, serve
from tests.support.fleet import expire
from tests.support.programs import eventually

HOURLY = dtpg.RetryPolicy(first_retry_interval=timedelta(hours=1), max_number_of_attempts=5)
LOST = "dtpg.WorkerLostError"


def pin_to(direct, worker, count=1, name="Ship", **options):
    options = ActivityOptions(stored_retry(HOURLY), pin=worker.lease.worker_id, **options)
    return direct.schedule(name, count, options=options)


def fail(worker, claim):
    failure = json.dumps({"error_type": "E", "message": "m"})
    report = Report(claim.key, claim.execution, claim.task, claim.token, failure, retryable=True)
    worker.exchange(failures=[report])


def failures(hub, field="error_type"):
    query = "select payload::json ->> %s from dtpg.inbox where type = 'failed' order by id"
    return [found for (found,) in hub.rows(query, field)]


def is_needed(worker):
    return scheduler.is_needed(worker.session, worker.lease)


def test_only_that_worker_takes_a_pinned_activity_and_its_retries(direct, hub):
    worker, twin = direct.worker(activity=["Ship"]), direct.worker(activity=["Ship"])
    wait = hub.waiting_for(pin_to(direct, worker), "activity")
    assert (wait.pinned_to, wait.live_workers, wait.require) == (worker.lease.worker_id, 1, {})
    assert hub.value("select dtpg.worker_demand('direct')") == 1

    assert twin.ask("activity", "Ship") == []
    fail(worker, *worker.ask("activity", "Ship"))
    assert (is_needed(worker), is_needed(twin)) == (True, False)
    hub._clock.advance(timedelta(hours=1))
    twin.exchange(maintain=True)
    assert twin.ask("activity", "Ship") == []
    worker.complete(*worker.ask("activity", "Ship"), "done")
    worker.beat()
    assert (direct.results(), hub.count("pins")) == (["done"], 0)


@pytest.mark.parametrize("ending", ["killed", "left"])
def test_the_end_of_a_lease_fails_what_waits_runs_or_is_due_for_a_retry(direct, hub, ending):
    worker, twin = direct.worker(activity=["Ship"]), direct.worker(activity=["Ship"])
    pin_to(direct, worker, count=3)
    fail(worker, worker.ask("activity", "Ship", slots=2)[0])
    if ending == "killed":
        direct.silence(worker)
        direct.reap()
    else:
        assert scheduler.unregister(worker.session, worker.lease)
    assert failures(hub) == [LOST] * 3

    pin_to(direct, worker)
    assert failures(hub) == [LOST] * 4
    twin.beat()
    assert hub.is_empty("pins", "queues where kind = 'activity'", "work_items where task <> 0")


@pytest.mark.parametrize("claims", [0, 1], ids=["waiting", "running"])
def test_a_worker_that_a_dead_ones_pin_has_woken_stays_to_reap_it(direct, hub, claims):
    worker, twin = direct.worker(activity=["Ship"]), direct.worker(activity=["Ship"])
    pin_to(direct, worker)
    assert len(worker.ask("activity", "Ship", slots=claims)) == claims
    assert not twin.beat().orphans
    direct.silence(worker)
    assert hub.value("select dtpg.demand('activity', 'Ship')") == 1
    assert twin.beat(first=True).orphans
    assert not direct.worker(activity=["Pack"]).beat(first=True).orphans


def test_a_pin_that_commits_just_after_the_lease_has_ended_fails_too(direct, hub):
    worker, parent = direct.worker(activity=["Ship"]), direct.worker(orchestration=["Order"])
    pin_to(direct, worker)  # so that the late one finds a queue, which is then deleted
    hub.start("Order")
    [claim] = parent.ask("orchestration", "Order")
    call = Call(1, "Ship", "", options=ActivityOptions(pin=worker.lease.worker_id))
    parent.session.rows("begin")
    parent.buffers(turns=[Turn(claim.key, claim.token, events="[]", calls=[call])])

    other = direct.worker(activity=["Ship"])
    assert scheduler.unregister(worker.session, worker.lease)
    other.beat()
    assert (failures(hub), hub.count("queues where kind = 'activity'")) == ([LOST], 0)
    parent.session.rows("commit")
    other.beat()
    assert failures(hub) == [LOST] * 2


def test_the_pin_of_a_locked_instance_fails_once_it_is_free(direct, hub):
    worker, other = direct.worker(activity=["Ship"]), direct.worker(activity=["Ship"])
    pin_to(direct, worker)
    with connect(hub.url) as holder, holder.transaction():
        holder.execute("select from dtpg._instances for update")
        assert scheduler.unregister(worker.session, worker.lease)
        other.beat()
        assert failures(hub) == []
    other.beat()
    assert failures(hub) == [LOST]


def test_a_pin_that_its_worker_cannot_take_fails_at_once(direct, hub):
    worker = direct.worker("packer", activity=["Pack"])
    pin_to(direct, worker)
    pin_to(direct, worker, name="Pack", require={"gpu": ["a100"]})
    unhosted, unlabelled = failures(hub, "message")
    assert '"Ship" is pinned to the worker "packer", which does not host it' in unhosted
    assert 'requires gpu=a100, and is pinned to the worker "packer", which lacks' in unlabelled

    unfiltered = direct.worker(filtered=False)
    pin_to(direct, unfiltered)
    direct.worker(activity=["Ship"])  # a declared name is no longer for unfiltered workers
    unfiltered.beat()
    assert failures(hub)[2:] == ["dtpg.NotRegisteredError"]


def test_a_worker_is_needed_until_a_turn_that_may_pin_has_read_its_result(direct, hub):
    worker = direct.worker(activity=["Ship"])
    instance_id = direct.schedule("Ship")
    parent = direct._orchestrator
    assert not is_needed(worker)
    worker.complete(*worker.ask("activity", "Ship"), "done")
    assert is_needed(worker)
    direct.silence(parent)
    assert not is_needed(worker)  # nothing says that this orchestration pins

    parent.beat()
    pin_to(direct, direct.worker(activity=["Ship"]))
    direct.silence(parent)
    assert is_needed(worker)
    hub.client.suspend_orchestration(instance_id)
    assert not is_needed(worker)
    hub.client.resume_orchestration(instance_id)
    [claim] = parent.ask("orchestration", "parent")
    assert is_needed(worker)
    parent.turn(claim, read_to=hub.value("select max(id) from dtpg.inbox"))
    assert not is_needed(worker)


def test_steps_and_maps_stay_with_the_worker_of_a_task_that_succeeded_or_failed(hub):
    def crash(ctx, _):
        raise RuntimeError(ctx.resources)

    async def sequence(ctx, name):
        first = ctx.call_activity(name)
        await dtpg.when_any([first])
        await (second := ctx.call_activity(locate, same_worker_as=first))
        rest = await ctx.map(locate, range(4), max_concurrency=2, same_worker_as=second)
        place = first.get_exception().details.message if first.is_failed else first.result
        return len({place, second.result, *rest})

    for name in "abc":
        serve(hub, name, *[sequence][: name == "a"], activities=[locate, crash])
    hub.client.set_limit("activity", locate, concurrency=4)  # so that none is eager
    ids = hub.client.schedule_many(sequence, ["locate", "crash"] * 10)
    assert set(map(hub.output, ids)) == {1}


def test_same_worker_as_takes_only_an_activity_that_a_worker_has_run(hub):
    async def misuse(ctx, _):
        result = await ctx.call_activity(locate)
        dropped = ctx.call_activity("nobody")
        dropped.cancel()
        await dtpg.when_any([dropped])
        errors = []
        for given in (result, ctx.create_timer(timedelta(0)), ctx.call_activity(locate), dropped):
            try:
                ctx.call_activity(locate, same_worker_as=given)
            except dtpg.InvalidArgumentError as error:
                errors.append(str(error))
        return errors

    serve(hub, "a", misuse)
    fixes = ["not a str", "not a TimerTask", "Await it first", "no worker ran"]
    errors = hub.output(hub.start(misuse))
    assert all(fix in error for fix, error in zip(fixes, errors, strict=True))


HOST = """
@worker.activity
def stage(ctx, _):
    return os.getpid()

@worker.activity
def use(ctx, pid):
    note(pid == os.getpid(), ctx.attempt)
    if not os.path.exists("go"):
        {trouble}
    return os.getpid()
"""


async def redo(ctx, _):
    for lost in range(3):
        staged = ctx.call_activity("stage")
        try:
            pid = await staged
            options = {"same_worker_as": staged, "retry_policy": HOURLY}
            return [await ctx.call_activity("use", input=pid, **options), lost]
        except dtpg.WorkerLostError:
            continue
    return None


def test_the_code_redoes_the_sequence_after_its_host_is_killed(hub, fleet):
    hub.serve(redo)
    code = HOST.format(trouble="time.sleep(60)")
    doomed = fleet.start(code)
    instance_id = hub.start(redo)
    eventually(fleet.ledger)
    fleet.touch("go")
    spare = fleet.start(code)
    doomed.kill()
    doomed.wait()
    expire(hub, doomed)
    assert hub.output(instance_id) == [spare.pid, 1]
    assert fleet.ledger() == ["True 1", "True 1"]


def test_an_idle_worker_stays_for_a_pin_and_leaves_after_it(hub, fleet):
    hub.serve(redo)
    hub.waiting_for(instance_id := hub.start(redo), "activity")
    host = fleet.start(
        HOST.format(trouble="raise RuntimeError")
        + """
from dtpg.store import scheduler
def is_needed(*arguments, ask=scheduler.is_needed):
    note("needed", answer := ask(*arguments))
    return answer
scheduler.is_needed = is_needed
""",
        run="worker.run(idle_timeout=0)",
    )
    eventually(lambda: fleet.ledger()[-2:] == ["needed True"] * 2 and "True 1" in fleet.ledger())
    fleet.touch("go")
    hub.advance(timedelta(hours=1))
    assert hub.output(instance_id) == [host.pid, 0]
    assert host.wait(20) == 0


def test_a_mock_needs_no_labels_and_breaks_no_pin(hub):
    def infer(ctx, _):
        raise AssertionError("The real one ran.")

    async def flow(ctx, _):
        await (real := ctx.call_activity(locate))
        mocked = ctx.call_activity(infer, require={"gpu": "a100"}, same_worker_as=real)
        return [await mocked, await ctx.call_activity(locate, same_worker_as=mocked)]

    serve(hub, "eu", flow, activities=[locate, infer], region="eu")
    hub.mock(infer, lambda ctx, _: "mocked")
    assert hub.run(flow, require={"region": "eu"}) == ["mocked", "eu"]


def test_a_pin_does_not_wait_for_a_worker_that_has_stopped_claiming(hub, fleet):
    async def preview(ctx, _):
        await (staged := ctx.call_activity("stage"))
        ctx.call_activity("use", same_worker_as=staged)  # it runs on, as a server might
        await ctx.wait_for_external_event("stopping")
        with pytest.raises(dtpg.WorkerLostError, match="is stopping"):
            await ctx.call_activity("stage", same_worker_as=staged)

    hub.serve(preview)
    host = fleet.start(HOST.format(trouble="time.sleep(60)"), options="drain_timeout=60")
    instance_id = hub.start(preview)
    eventually(fleet.ledger)
    host.terminate()
    eventually(lambda: "finishing what it holds" in host.log())
    hub.client.raise_orchestration_event(instance_id, "stopping")
    assert hub.output(instance_id) is None
    assert host.poll() is None


def test_a_rewind_is_refused_if_it_could_only_lose_the_worker_again(hub):
    faults = [KeyError()]

    async def flow(ctx, is_handled):
        await (first := ctx.call_activity(locate))
        await ctx.wait_for_external_event("go")
        try:
            return await ctx.call_activity(locate, same_worker_as=first)
        except dtpg.WorkerLostError:
            if not is_handled:
                raise
            if faults:
                raise faults[0] from None
            return "handled"

    hub.serve(flow)
    host = serve(hub, "eu", activities=[locate])
    unhandled, mishandled = ids = [hub.start(flow, is_handled) for is_handled in (False, True)]
    for instance_id in ids:
        hub.waiting_for(instance_id, "event")
    host.stop()
    for instance_id in ids:
        hub.client.raise_orchestration_event(instance_id, "go")
    hub.client.wait_for_many(ids, timeout=20)

    with pytest.raises(dtpg.OrchestrationStateError, match=r"pinned to is gone\. Restart it"):
        hub.client.rewind_orchestration(unhandled, force=True)
    faults.clear()
    hub.client.rewind_orchestration(mishandled)
    assert hub.output(mishandled) == "handled"
