"""An event that was accepted is read by the code, or is shown to have gone unread."""

import threading
import time
from datetime import timedelta
from random import Random

import pytest

import dtpg
from dtpg.model.exchange import Actions, Continuation, Looked, Turn, Unread, UnreadEvent
from dtpg.replay.events import NO_EVENT
from dtpg.store.connect import connect
from tests.support.programs import eventually

HOUR = timedelta(hours=1)


def step(ctx, _):
    pass


def drain(ctx, name="hook"):
    found = []
    while (wait := ctx.wait_for_external_event(name)).is_complete:
        found.append(wait.result)
    return found


async def step_then_drain(ctx, name):
    await ctx.call_activity("step")
    return drain(ctx, name or "hook")


def raise_many(hub, instance_id, names):
    hub.rows(
        "select dtpg.raise_event(%s, name, to_json(n - 1))"
        " from unnest(%s::text[]) with ordinality e (name, n)",
        instance_id,
        list(names),
    )


def raised(hub, instance_id):
    return [(e.name, e.input) for e in hub.events(instance_id, dtpg.EventRaisedEvent)]


def with_its_result_waiting(hub, orchestrator, input=None):
    """Start it, and leave its activity's result in the inbox with no worker to take the turn."""
    with hub.serve(orchestrator):
        instance_id = hub.start(orchestrator, input, instance_id="drain")
        hub.waiting_for(instance_id, "activity")
    with hub.serve(activities=[step]):
        eventually(lambda: hub.count("inbox"))
    return instance_id


@pytest.mark.parametrize(("name", "count"), [("hook", 1), ("Straße", 2), ("hook", 2500)])
def test_a_drain_reads_the_events_that_came_after_the_result_which_woke_it(hub, name, count):
    instance_id = with_its_result_waiting(hub, step_then_drain, name.upper())
    raise_many(hub, instance_id, ["other"] + [name] * count)
    worker = hub.serve(step_then_drain)
    assert hub.output(instance_id) == list(range(1, count + 1))
    assert hub.state(instance_id).unread_events == {"other": 1}
    assert len(raised(hub, instance_id)) == count + 1
    worker.check_replay([hub.events(instance_id)])


@pytest.mark.parametrize("style", ["timeout", "race"])
def test_a_drain_by_timers_of_no_length_reads_an_event_that_came_after_one_was_due(hub, style):
    has_set_timer, is_raised = threading.Event(), threading.Event()

    async def next_hook(ctx):
        if style == "timeout":
            wait = ctx.wait_for_external_event("hook", timeout=timedelta(0))
            return None if (await dtpg.when_any([wait])).is_failed else wait
        wait = ctx.wait_for_external_event("hook")
        return wait if await dtpg.when_any([wait, ctx.create_timer(timedelta(0))]) is wait else None

    async def draining(ctx, _):
        has_set_timer.set()
        is_raised.wait(20)
        found = []
        while wait := await next_hook(ctx):
            found.append(wait.result)
        return found

    worker = hub.serve(draining)
    instance_id = hub.start(draining)
    assert has_set_timer.wait(20)
    with connect(hub.url) as caller, caller.transaction():
        hub.client.raise_orchestration_event(instance_id, "hook", data=1, connection=caller)
        is_raised.set()
        eventually(lambda: hub.rows("select from dtpg.inbox where type = 'timer'"))
    assert hub.output(instance_id) == [1]
    worker.check_replay([hub.events(instance_id)])


def test_a_drain_in_the_first_turn_reads_what_was_raised_to_the_pending_instance(hub):
    def at_once(ctx, _):
        return drain(ctx)

    instance_id = hub.start(at_once)
    raise_many(hub, instance_id, ["hook"] * 3)
    hub.serve(at_once)
    assert hub.output(instance_id) == [0, 1, 2]


def test_a_turn_does_not_end_past_an_event_that_was_accepted_while_it_ran(hub):
    has_looked, is_raised = threading.Event(), threading.Event()

    def slow(ctx, _):
        found = drain(ctx)
        has_looked.set()
        is_raised.wait(20)
        return found

    hub.serve(slow)
    instance_id = hub.start(slow)
    assert has_looked.wait(20)
    hub.client.raise_orchestration_event(instance_id, "hook", data="just in time")
    is_raised.set()
    assert hub.output(instance_id) == ["just in time"]


def test_a_drain_waits_for_an_event_in_a_callers_open_transaction_and_holds_up_nobody(hub):
    instance_id = with_its_result_waiting(hub, step_then_drain)
    with connect(hub.url) as caller, caller.transaction():
        hub.client.raise_orchestration_event(instance_id, "hook", data=1, connection=caller)
        hub.serve(step_then_drain, activities=[step])
        assert hub.output(hub.start(step_then_drain, instance_id="other")) == []
        assert hub.state(instance_id).runtime_status.name == "RUNNING"
    assert hub.output(instance_id) == [1]


def test_no_event_is_lost_to_a_sender_that_races_with_the_end(hub):
    seen = []

    def handle(ctx, found):
        seen.extend(found)

    async def batch(ctx, _):
        found = [await ctx.wait_for_external_event("hook")]
        while found:
            await ctx.call_activity(handle, input=found)
            found = drain(ctx)

    hub.serve(batch, activities=[handle])
    for number in range(150):
        while True:
            try:
                hub.client.raise_orchestration_event("k", "hook", data=number)
                break
            except (dtpg.OrchestrationFinishedError, dtpg.OrchestrationNotFoundError):
                hub.start(batch, instance_id="k", reuse_id_policy="if_finished")
    hub.wait("k")
    assert seen == list(range(150))


def test_an_event_after_the_deadline_does_not_overturn_it_and_is_shown_as_unread(hub):
    async def approval(ctx, _):
        approved = ctx.wait_for_external_event("approve")
        await dtpg.when_any([approved, ctx.create_timer(HOUR)])
        return approved.is_complete

    with hub.serve(approval):
        instance_id = hub.start(approval)
        hub.waiting_for(instance_id, "timer")
    hub._clock.advance(2 * HOUR)
    hub.client.raise_orchestration_event(instance_id, "approve")
    hub.serve(approval)
    assert hub.output(instance_id) is False
    assert hub.state(instance_id).unread_events == {"approve": 1}
    assert raised(hub, instance_id) == [("approve", None)]


@pytest.mark.parametrize("ending", ["return", "raise", "terminate"])
def test_events_that_the_code_never_asks_for_are_counted_however_it_ends(hub, ending):
    async def deaf(ctx, _):
        if await ctx.wait_for_external_event("go") == "raise":
            raise ValueError

    with hub.serve(deaf):
        instance_id = hub.start(deaf)
        hub.client.raise_orchestration_event(instance_id, "typo", data="read into the history")
        eventually(lambda: raised(hub, instance_id))
        assert hub.state(instance_id).unread_events == {}
    if ending != "terminate":
        hub.client.raise_orchestration_event(instance_id, "go", data=ending)
    raise_many(hub, instance_id, ["typo"] * 1200)
    hub.rows("select dtpg.relay() from generate_series(1, 2)")
    if ending == "terminate":
        hub.client.terminate_orchestration(instance_id)
    worker = hub.serve(deaf)
    assert hub.wait(instance_id).unread_events == {"typo": 1201}
    kept = [name for name, _ in raised(hub, instance_id)].count("typo") + hub.count("inbox")
    assert (kept, hub.count("inbox") > 0) == (1201, ending == "raise")
    worker.check_replay([hub.events(instance_id)])


def test_a_retried_child_gets_the_events_that_its_failed_attempt_left_unread(hub):
    attempts = []

    def flaky(ctx, _):
        attempts.append(None)
        if len(attempts) == 1:
            raise ValueError

    async def child(ctx, _):
        await ctx.call_activity(flaky)
        return await ctx.wait_for_external_event("hook")

    async def parent(ctx, _):
        retry = dtpg.RetryPolicy(first_retry_interval=timedelta(0), max_number_of_attempts=2)
        return await ctx.call_sub_orchestrator(child, instance_id="child", retry_policy=retry)

    hub.serve(parent, child)
    instance_id = hub.start(parent)
    eventually(lambda: hub.state("child"))
    hub.client.raise_orchestration_event("child", "hook", data="kept")
    eventually(lambda: raised(hub, "child"))
    hub.serve(activities=[flaky])
    assert hub.output(instance_id) == "kept"


async def actor(ctx, state):
    """Takes a few events in each execution, in one of several ways, until it has had them all."""
    seen, count = state
    chance = Random(len(seen))
    for _ in range(min(chance.choice([1, 1, 2, 30]), count - len(seen))):
        if chance.random() < 0.3:
            await ctx.call_activity(step)
        first = await dtpg.when_any([ctx.wait_for_external_event(name) for name in "ab"])
        seen.append(first.result)
    if len(seen) < count:
        ctx.continue_as_new([seen, count])
    return seen


@pytest.mark.parametrize("seed", range(3))
def test_a_backlog_is_read_in_the_order_in_which_it_came_across_executions(hub, seed):
    chance = Random(seed)
    names = [name for _ in range(25) for name in [chance.choice("aAbc")] * chance.choice([1, 20])]
    wanted = [number for number, name in enumerate(names) if name != "c"]
    instance_id = hub.start(actor, [[], len(wanted)])
    raise_many(hub, instance_id, names)
    hub.serve(actor, activities=[step])
    assert hub.output(instance_id) == wanted
    assert sum(hub.state(instance_id).unread_events.values()) == names.count("c")
    assert hub.is_empty("inbox", "saved_events")


def test_a_saved_event_beats_a_deadline_and_is_seen_by_a_drain(hub):
    async def later(ctx, is_second):
        if not is_second:
            await ctx.wait_for_external_event("go")
            ctx.continue_as_new(True)
            return None
        return [await ctx.wait_for_external_event("one", timeout=timedelta(0)), drain(ctx)]

    instance_id = hub.start(later)
    raise_many(hub, instance_id, ["one", *["hook"] * 100, "go"])
    hub.serve(later)
    assert hub.output(instance_id) == [0, list(range(1, 101))]


@pytest.mark.parametrize("backlog", ["e", "never asked for"])
def test_an_execution_moves_only_a_few_events_however_many_are_unread(hub, backlog):
    async def eternal(ctx, left):
        await ctx.call_activity(step)
        await ctx.wait_for_external_event("e")
        await (ctx.wait_for_external_event("stop") if left == 0 else ctx.create_timer(timedelta()))
        ctx.continue_as_new(left - 1)

    hub.rows("""
        create sequence saved;
        create function count_saved() returns trigger language plpgsql
            as 'begin perform nextval(''public.saved''); return null; end';
        create trigger counted after insert on dtpg.saved_events
            for each row execute function count_saved()""")
    instance_id = hub.start(eternal, 40)
    raise_many(hub, instance_id, [backlog] * 900 + ["e"] * 41)
    hub.serve(eternal, activities=[step])
    hub.waiting_for(instance_id, "event", "stop")
    assert hub.value("select last_value from saved") < 941 + 40 * 10
    assert len(raised(hub, instance_id)) <= 10


@pytest.mark.parametrize("course", ["drain", "continue"])
@pytest.mark.parametrize("first_executions", [0, 2])
def test_a_rewind_gives_the_fixed_code_the_whole_backlog(hub, course, first_executions):
    is_broken = [True]

    async def reading(ctx, seen):
        seen.append(await ctx.wait_for_external_event("hook"))
        if len(seen) > first_executions:
            if is_broken:
                raise KeyError
            if course == "drain":
                seen += drain(ctx)
        if len(seen) < 30:
            ctx.continue_as_new(seen)
        return seen

    instance_id = hub.start(reading, [])
    raise_many(hub, instance_id, ["hook"] * 30)
    worker = hub.serve(reading)
    assert hub.wait(instance_id).unread_events == {"hook": 29 - first_executions}
    is_broken.clear()
    hub.client.rewind_orchestration(instance_id)
    assert hub.output(instance_id) == list(range(30))
    assert hub.state(instance_id).unread_events == {}
    worker.check_replay([hub.events(instance_id)])


def test_a_terminated_child_that_starts_over_gets_the_events_that_it_had_not_read(hub):
    async def child(ctx, left):
        if left:
            await ctx.wait_for_external_event("hook")
            ctx.continue_as_new(left - 1)
            return None
        await ctx.call_activity("step")
        return drain(ctx)

    async def parent(ctx, _):
        return await ctx.call_sub_orchestrator(child, input=2, instance_id="child")

    hub.serve(parent)
    instance_id = hub.start(parent)
    eventually(lambda: hub.state("child"))
    raise_many(hub, "child", ["hook"] * 30)
    hub.serve(child)
    hub.waiting_for("child", "activity")
    hub.client.terminate_orchestration("child")
    hub.wait(instance_id)
    hub.client.rewind_orchestration(instance_id, force=True)
    hub.serve(activities=[step])
    assert hub.output(instance_id) == list(range(2, 30))


def test_a_stale_turn_does_not_bring_back_saved_events_under_its_successor(hub, direct):
    hub.start("actor", instance_id="a")
    stale = direct.worker(orchestration=["actor"])
    [claim] = stale.ask("orchestration", "actor")
    unread = Unread([UnreadEvent(1, "hook")])
    stale.turn(claim, actions=Actions(continuation=Continuation(unread=unread)))
    [claim] = stale.ask("orchestration", "actor")
    hub.client.suspend_orchestration("a")
    assert stale.turn(claim, looked=Looked({"hook": NO_EVENT}, 0, 8)).rejected
    assert (hub.count("saved_events"), hub.count("inbox")) == (1, 0)


def test_a_turn_reads_no_more_pages_behind_a_long_backlog(hub, direct):
    worker, pages = direct.worker(orchestration=["actor"]), []
    for backlog in (100, 100, 50_000):  # the first only loads the plans
        instance_id = hub.start("actor")
        [claim] = worker.ask("orchestration", "actor")
        unread = Unread([UnreadEvent(n + 1, "hook") for n in range(backlog)], names=["hook"])
        worker.turn(claim, actions=Actions(continuation=Continuation(unread=unread)))
        [claim] = worker.ask("orchestration", "actor")
        again = Actions(continuation=Continuation(unread=Unread(names=["hook"])))
        looked = Looked({"hook": 8}, 8, 8)
        turn = Turn(claim.key, claim.token, read_to=8, looked=looked, actions=again)
        pages.append(worker.buffers(turns=[turn]))
        assert hub.count("inbox") == 8
        hub.client.suspend_orchestration(instance_id)
        hub.rows("delete from dtpg.inbox")
    assert pages[2] < pages[1] + 100


def test_a_steady_sender_cannot_keep_a_slow_drain_from_ending(hub):
    accepted, has_begun = [], threading.Event()

    def slow(ctx, _):
        found = drain(ctx)
        has_begun.set()
        time.sleep(0.2)  # stands for a long replay
        return found

    hub.serve(slow)
    instance_id = hub.start(slow)
    assert has_begun.wait(20)
    with pytest.raises(dtpg.OrchestrationFinishedError):  # noqa: PT012
        for number in range(5000):
            hub.client.raise_orchestration_event(instance_id, "hook", data=number)
            accepted.append(number)
    assert hub.output(instance_id) == accepted


def test_an_open_transaction_with_many_events_holds_up_only_the_drains_that_it_is_for(hub):
    def at_once(ctx, _):
        return drain(ctx)

    targets = hub.client.schedule_many(
        at_once, [None] * 12, instance_ids=[f"target {number}" for number in range(12)]
    )
    hub.client.schedule_many("unhosted", [None] * 2000, instance_ids=map(str, range(2000)))
    with connect(hub.url) as caller, caller.transaction():
        for instance_id in targets:
            caller.execute("select dtpg.raise_event(%s, 'hook', '1')", [instance_id])
        caller.execute("select dtpg.raise_event(n::text, 'hook') from generate_series(0, 1999) n")
        hub.serve(at_once)
        assert hub.output(hub.start(at_once, instance_id="stranger")) == []
    assert [hub.output(instance_id) for instance_id in targets] == [[1]] * 12


def test_names_that_match_in_python_match_in_the_scheduler(hub):
    letters = [letter for letter in map(chr, range(1, 0x1F000)) if letter != letter.casefold()]
    differing = """select a from unnest(%s::text[], %s::text[]) n (a, b)
        where dtpg.casefolded(a) <> dtpg.casefolded(b)"""
    assert hub.rows(differing, letters, [letter.casefold() for letter in letters]) == []
    assert hub.value("select dtpg.casefolded('Geändert')") == "geandert"


def test_without_save_events_only_those_that_the_execution_was_given_are_dropped(hub):
    async def one_each(ctx, seen):
        seen.append(await ctx.wait_for_external_event("hook"))
        if len(seen) < 20:
            ctx.continue_as_new(seen, save_events=False)
        return seen

    instance_id = hub.start(one_each, [])
    raise_many(hub, instance_id, ["other"] + ["hook"] * 20)
    hub.serve(one_each)
    assert hub.output(instance_id) == list(range(1, 21))
    assert hub.state(instance_id).unread_events == {}
