import threading
from datetime import timedelta

import psycopg
import pytest

import dtpg
from dtpg import OrchestrationStatus as Status
from tests.client.flows import await_go, call, collect, echo, fail, together
from tests.support.programs import eventually

WORK = ("work_items", "timers", "inbox", "sends", "critical_sections")


def leftovers(hub, tables=WORK):
    return {table: count for table in tables if (count := hub.count(table))}


async def sleep(ctx, _):
    await ctx.create_timer(timedelta(days=1))


async def tree(ctx, shape):
    """`shape` is the number of children at each level, and last that of the activities."""
    width, *below = shape
    await dtpg.when_all(
        [
            ctx.call_sub_orchestrator(tree, input=below) if below else ctx.call_activity("work")
            for _ in range(width)
        ]
    )


def work(ctx, _):
    pass


def test_terminate_ends_an_instance_in_any_state_without_a_worker(hub):
    worker = hub.serve(sleep, call)
    begun = [hub.start(sleep), hub.start(call, "unhosted"), hub.start(sleep)]
    for instance_id in begun:
        hub.client.wait_for_orchestration_start(instance_id)
    worker.stop()
    unbegun = [hub.start(echo), hub.start(echo, start_at=hub.now + timedelta(hours=1))]
    unbegun.append(hub.start(echo))
    for instance_id in (begun[2], unbegun[2]):
        hub.client.suspend_orchestration(instance_id)

    for instance_id in begun + unbegun:
        hub.client.terminate_orchestration(instance_id, output={"by": "operator"})
        hub.client.terminate_orchestration(instance_id, output="a repeat changes nothing")
        state = hub.state(instance_id)
        assert (state.runtime_status, state.waiting_on) == (Status.TERMINATED, [])
        assert state.get_output() == {"by": "operator"}
    assert leftovers(hub) == {}


def test_terminate_ends_a_stalled_instance(hub):
    worker = hub.serve(await_go, sleep)
    instance_id = hub.start(sleep)
    hub.waiting_for(instance_id, "timer")
    worker.stop()
    changed = dtpg.Worker()
    changed.add_orchestrator(await_go, name="sleep")
    hub.host(changed)
    hub.client.raise_orchestration_event(instance_id, "poke")
    eventually(lambda: hub.state(instance_id).stalled_reason)
    assert hub.client.get_all_orchestration_states(dtpg.OrchestrationQuery(stalled=True))

    hub.client.terminate_orchestration(instance_id)
    assert hub.state(instance_id).stalled_reason is None
    assert leftovers(hub) == {}


def test_a_termination_is_the_last_event_of_the_history(hub):
    worker = hub.serve(sleep)
    instance_id = hub.start(sleep)
    hub.waiting_for(instance_id, "timer")
    hub.client.terminate_orchestration(instance_id, output="why")

    events = hub.events(instance_id)
    assert (type(events[-1]), events[-1].input) == (dtpg.ExecutionTerminatedEvent, '"why"')
    assert events[-1].timestamp == hub.state(instance_id).last_updated_at
    assert hub.rows("select type, payload from dtpg.history_events order by turn desc")[0] == (
        "ExecutionTerminated",
        "why",
    )
    worker.check_replay([events])


def test_terminate_ends_a_whole_tree_and_its_queued_work_without_a_worker(hub):
    worker = hub.serve(tree)
    root = hub.start(tree, [10, 10, 10])
    eventually(lambda: (route := hub.route("activity", "work")) and route.pending == 1000)
    worker.stop()

    hub.client.terminate_orchestration(root)
    assert hub.rows("select status, count(*) from dtpg.instances group by 1") == [
        ("terminated", 111)
    ]
    assert leftovers(hub) == {}


def test_terminate_can_spare_the_children(hub):
    hub.serve(tree)
    root = hub.start(tree, [1, 1])
    eventually(lambda: hub.route("activity", "work"))
    child = hub.value("select instance_id from dtpg.instances where parent_instance_id = %s", root)
    hub.client.terminate_orchestration(root, recursive=False)
    hub.serve(activities=[work])
    assert hub.wait(child).runtime_status is Status.COMPLETED
    assert hub.state(root).runtime_status is Status.TERMINATED


def test_terminating_a_child_fails_its_parents_task(hub):
    async def parent(ctx, _):
        try:
            await ctx.call_sub_orchestrator("unhosted", instance_id="child")
        except dtpg.TaskFailedError as error:
            return error.details.is_caused_by(dtpg.OrchestrationTerminatedError)

    hub.serve(parent)
    instance_id = hub.start(parent)
    eventually(lambda: hub.state("child"))
    hub.client.terminate_orchestration("child")
    assert hub.output(instance_id) is True


@pytest.mark.parametrize("purges", [False, True])
def test_a_running_activity_sees_the_termination_and_its_result_is_dropped(hub, purges):
    runs, saw_it = [], threading.Event()

    def slow(ctx, _):
        runs.append(ctx.attempt)
        eventually(lambda: ctx.cancelled)
        saw_it.set()

    worker = hub.serve(call, activities=[slow])
    instance_id = hub.start(call, "slow")
    eventually(lambda: runs)
    hub.client.terminate_orchestration(instance_id)
    if purges:
        assert hub.client.purge_orchestration(instance_id).deleted_instance_count == 1
    assert saw_it.wait(10)
    hub.advance(timedelta(minutes=3))
    worker.stop()
    assert (runs, leftovers(hub)) == ([1], {})


def test_terminate_does_not_wait_for_someone_elses_cascade(hub):
    worker = hub.serve(tree)
    root = hub.start(tree, [1, 1])
    eventually(lambda: hub.route("activity", "work"))
    worker.stop()
    other = hub.start(echo)
    with psycopg.connect(hub.url) as holder:
        holder.execute("select from dtpg._instances where parent_key is not null for update")
        hub.start(echo, instance_id=root, reuse_id_policy="terminate")
        terminating = threading.Thread(target=hub.client.terminate_orchestration, args=[other])
        terminating.start()
        terminating.join(10)
        assert not terminating.is_alive()
    hub.serve(await_go)  # any worker finishes the cascade
    eventually(lambda: hub.route("activity", "work") is None)


def test_a_suspended_instance_keeps_its_mail_until_it_is_resumed(hub):
    async def steps(ctx, _):
        timer, result = ctx.create_timer(timedelta(hours=1)), ctx.call_activity(echo, input=1)
        await timer
        return [await result, await ctx.wait_for_external_event("go")]

    worker = hub.serve(steps)
    instance_id = hub.start(steps)
    hub.waiting_for(instance_id, "timer")
    worker.stop()
    hub.client.suspend_orchestration(instance_id, reason="an audit")
    hub.client.suspend_orchestration(instance_id)

    hub.serve(steps, activities=[echo])
    hub.client.raise_orchestration_event(instance_id, "go", data=2)
    hub.advance(timedelta(hours=2))
    eventually(lambda: hub.count("inbox") == 3)
    assert hub.state(instance_id).runtime_status is Status.SUSPENDED
    assert hub.value("select dtpg.demand('orchestration', 'steps')") == 0

    hub.client.resume_orchestration(instance_id)
    hub.client.resume_orchestration(instance_id)
    assert hub.output(instance_id) == [1, 2]
    hub.client.suspend_orchestration(instance_id)
    assert hub.state(instance_id).runtime_status is Status.COMPLETED


def test_resuming_keeps_a_delayed_start(hub):
    instance_id = hub.start(echo, start_at=(due := hub.now + timedelta(days=1)))
    hub.client.suspend_orchestration(instance_id)
    hub.client.resume_orchestration(instance_id)
    state = hub.state(instance_id)
    assert (state.runtime_status, state.waiting_on[0].until) == (Status.PENDING, due)


def test_suspending_a_busy_instance_again_and_again_loses_and_repeats_nothing(hub):
    runs = []

    def note(ctx, n):
        runs.append(n)
        return n

    async def chain(ctx, _):
        return [await ctx.call_activity(note, input=n) for n in range(150)]

    hub.serve(chain, activities=[note])
    instance_id = hub.start(chain)
    for _ in range(100):
        hub.client.suspend_orchestration(instance_id)
        hub.client.resume_orchestration(instance_id)
    assert hub.output(instance_id) == runs == list(range(150))


def test_a_restarted_id_gets_the_event_that_was_raised_before_any_worker_ran(hub):
    worker = hub.serve(await_go)
    instance_id = hub.start(await_go, "input", tags={"a": "b"}, version="2")
    with pytest.raises(dtpg.OrchestrationStateError, match="Terminate it"):
        hub.client.restart_orchestration(instance_id)
    hub.client.raise_orchestration_event(instance_id, "go", data=1, idempotency_key="key")
    assert hub.output(instance_id) == 1
    worker.stop()

    copy = hub.client.restart_orchestration(instance_id, restart_with_new_instance_id=True)
    assert hub.output(instance_id) == 1
    assert hub.client.restart_orchestration(instance_id) == instance_id != copy
    for state in map(hub.state, (instance_id, copy)):
        assert (state.get_input(), state.tags, state.version) == ("input", {"a": "b"}, "2")
        assert (state.runtime_status, state.serialized_output) == (Status.PENDING, None)
    hub.client.raise_orchestration_event(instance_id, "go", data=2, idempotency_key="key")
    hub.serve(await_go)
    assert hub.output(instance_id) == 2


def test_of_racing_restarts_one_wins(hub):
    instance_id = hub.start(echo)
    for _ in range(10):
        hub.client.terminate_orchestration(instance_id)
        outcomes = together(*[lambda: hub.client.restart_orchestration(instance_id)] * 4)
        outcomes.remove(instance_id)
        assert {type(found) for found in outcomes} == {dtpg.OrchestrationStateError}


def test_an_event_counts_once_for_each_idempotency_key(hub, client):
    hub.serve(collect)
    instance_id = hub.start(collect)

    def send(data, key):
        client.raise_orchestration_event(instance_id, "item", data=data, idempotency_key=key)

    assert together(*[lambda: send(1, "a")] * 5) == [None] * 5
    send(2, "b")
    send(None, "last")
    assert hub.output(instance_id) == [1, 2]
    send(None, "last")
    with pytest.raises(dtpg.OrchestrationFinishedError, match="completed"):
        send(3, "c")


def test_purge_takes_the_ended_and_all_that_is_theirs_without_a_worker(hub):
    worker = hub.serve(tree, await_go, activities=[work])
    first, second, live = hub.start(tree, [2, 2, 1]), hub.start(tree, [2, 1]), hub.start(await_go)
    hub.client.wait_for_many([first, second])
    worker.stop()

    assert hub.client.purge_orchestration(live).deleted_instance_count == 0
    assert hub.client.purge_orchestration(first) == dtpg.PurgeInstancesResult(7, True)
    assert hub.client.purge_orchestration(second, recursive=False).deleted_instance_count == 1
    assert hub.client.purge_orchestrations_by().deleted_instance_count == 2
    hub.client.raise_orchestration_event(live, "other", idempotency_key="key")
    hub.client.terminate_orchestration(live)
    assert hub.client.purge_orchestration(live).deleted_instance_count == 1
    assert leftovers(hub, (*WORK, "_instances", "history")) == {}
    assert hub.rows("select from dtpg.receipts where target_id <> ''") == []


def test_a_purge_by_filter_takes_only_what_matches(hub):
    hub.serve(echo, fail)
    old, failed = hub.start(echo), hub.start(fail)
    hub.client.wait_for_many([old, failed])
    new = hub.wait(hub.start(echo))

    def purged(**conditions):
        hub.client.purge_orchestrations_by(**conditions)
        return {i for i in (old, failed, new.instance_id) if hub.state(i) is None}

    assert purged(runtime_status=[]) == purged(runtime_status=[Status.RUNNING]) == set()
    assert purged(runtime_status=[Status.COMPLETED], created_time_to=new.created_at) == {old}
    assert purged(created_time_from=new.created_at) == {old, new.instance_id}


def test_a_large_purge_keeps_its_progress_and_leaves_live_work_alone(hub, monkeypatch):
    hub.serve(echo, await_go, tree, activities=[work])
    live = hub.client.schedule_many(await_go, range(10))
    hub.client.wait_for_many(
        [*hub.client.schedule_many(echo, range(2500)), hub.start(tree, [1100, 0])]
    )

    monkeypatch.setenv("PGOPTIONS", "-c statement_timeout=2s")
    with dtpg.Client(hub.url) as client:
        interrupted = client.purge_orchestrations_by(recursive=True, timeout=0)
        assert not interrupted.is_complete
        assert 0 < interrupted.deleted_instance_count == 3611 - hub.count("instances")
        for instance_id in live[:5]:
            client.raise_orchestration_event(instance_id, "other")
        rest = client.purge_orchestrations_by(recursive=True)
    assert rest == dtpg.PurgeInstancesResult(3601 - interrupted.deleted_instance_count, True)
    assert hub.value("select count(distinct key) from dtpg.history") == hub.count("instances") == 10
    for instance_id in live:
        hub.client.raise_orchestration_event(instance_id, "go", data=1)
    assert [state.get_output() for state in hub.client.wait_for_many(live)] == [1] * 10


def test_a_purge_reaches_every_descendant_of_a_wide_tree(hub):
    hub.serve(tree)
    root = hub.start(tree, [1, 1100, 0])
    hub.output(root)
    assert hub.client.purge_orchestration(root) == dtpg.PurgeInstancesResult(1102, True)
