"""Work that requires labels reaches only the workers that have them, wherever it comes from."""

from contextlib import nullcontext
from datetime import timedelta

import pytest

import dtpg
from dtpg.model.labels import within
from tests.support.programs import eventually

EU = {"region": "eu"}


def locate(ctx, _):
    return ctx.resources


async def step(ctx, require):
    return await ctx.call_activity(locate, require=require)


async def child_step(ctx, require):
    return await ctx.call_sub_orchestrator(step, require=require)


def serve(hub, name, *orchestrators, activities=(locate,), entities=(), **labels):
    return hub.serve(
        *orchestrators,
        activities=activities,
        entities=entities,
        name=name,
        labels=labels,
        lifespan=lambda: nullcontext(name),
    )


def workers_of(hub, instance_id):
    """Of its turns and its activities."""
    return {getattr(event, "worker", None) for event in hub.events(instance_id)} - {None}


def test_turns_activities_retries_children_and_continuations_inherit_the_requirement(hub):
    turns = []

    def flaky(ctx, _):
        turns.append(ctx.resources)
        if ctx.attempt == 1:
            raise RuntimeError("once")
        return ctx.resources

    async def child(ctx, _):
        return await ctx.call_activity(locate)

    async def parent(ctx, seen):
        policy = dtpg.RetryPolicy(first_retry_interval=timedelta(0), max_number_of_attempts=2)
        found = [
            await ctx.call_activity(locate),
            await ctx.call_activity(flaky, retry_policy=policy),
            await ctx.call_sub_orchestrator(child),
            *await ctx.map(locate, range(5), max_concurrency=5),
        ]
        return ctx.continue_as_new(found) if seen is None else seen + found

    for name in ("us", "plain", "eu"):
        labels = {} if name == "plain" else {"region": name}
        serve(hub, name, parent, child, activities=[locate, flaky], **labels)
    ids = hub.client.schedule_many(parent, [None] * 10, require=EU)

    assert {place for one in ids for place in hub.output(one)} | set(turns) == {"eu"}
    assert hub.rows("select distinct worker from dtpg.history_events where worker <> ''") == [
        ("eu",)
    ]
    assert hub.state(ids[0]).require == {"region": ["eu"]}


def test_work_waits_for_its_label_while_the_rest_goes_on(hub):
    serve(hub, "us", step, region="us", gpu="a100")
    waiting = hub.start(step, {"region": "eu", "gpu": ["h100", "a100"]})
    serve(hub, "cpu", region="eu")
    assert hub.waiting_for(waiting, "activity").live_workers == 0
    assert hub.output(hub.start(step, {"gpu": "a100"})) == "us"
    assert hub.output(hub.start(step)) in {"us", "cpu"}

    serve(hub, "both", region="eu", gpu="h100")
    assert hub.output(waiting) == "both"


def test_a_call_or_a_child_only_narrows_what_it_inherits(hub):
    serve(hub, "eu", step, child_step, region="eu")
    serve(hub, "uk", step, child_step, region="uk")
    serve(hub, "us", step, child_step, region="us", gpu="a100")
    for caller in (step, child_step):
        narrowed = hub.client.schedule_many(
            caller, [{"region": ["uk", "us"]}] * 5, require={"region": ["eu", "uk"]}
        )
        assert set(map(hub.output, narrowed)) == {"uk"}

        failure = hub.wait(hub.start(caller, {"region": "us"}, require=EU)).failure_details
        assert "both region=us, which this call requires, and region=eu" in failure.message
        assert failure.inner_failure.is_caused_by(dtpg.InvalidArgumentError)

        long = [{f"{side}{n}": "v" * 200 for n in range(4)} for side in "ab"]
        serve(hub, "long", caller, **long[0])
        failure = hub.wait(hub.start(caller, long[1], require=long[0])).failure_details
        assert failure.inner_failure.is_caused_by(dtpg.LimitExceededError)


def test_a_reference_brings_its_requirement_and_a_call_adds_to_it(hub):
    on_gpu = dtpg.ActivityRef("locate", require={"gpu": "a100"})

    async def infer(ctx, _):
        return await ctx.map(on_gpu, range(6), max_concurrency=6, require=EU)

    serve(hub, "cpu", infer, region="eu")
    serve(hub, "us", region="us", gpu="a100")
    serve(hub, "gpu", region="eu", gpu="a100")
    assert set(hub.output(hub.start(infer))) == {"gpu"}


def test_restarts_rewinds_schedules_entities_and_dead_letters_keep_the_requirement(hub):
    broken = [True]

    def fragile(ctx, _):
        if broken:
            raise RuntimeError("broken")
        return ctx.resources

    async def mend(ctx, _):
        return await ctx.call_activity(fragile)

    class Starter(dtpg.DurableEntity):
        def begin(self, instance_id):
            self.schedule_new_orchestration(step, instance_id=instance_id, require=EU)

    def check(instance_id):
        eventually(lambda: hub.state(instance_id))
        assert hub.output(instance_id) == "eu"
        assert hub.state(instance_id).require == {"region": ["eu"]}
        assert workers_of(hub, instance_id) == {"eu"}

    client, activities = hub.client, [locate, fragile]
    serve(hub, "us", step, mend, activities=activities, entities=[Starter], region="us")
    serve(hub, "eu", step, mend, activities=activities, region="eu")

    hub.wait(failed := hub.start(mend, require=EU))
    broken.clear()
    client.rewind_orchestration(failed)
    check(failed)
    check(client.restart_orchestration(failed, restart_with_new_instance_id=True))

    client.create_schedule("nightly", step, cron="0 0 * * *")
    client.create_schedule("nightly", step, cron="0 0 * * *", require=EU)
    assert client.schedules()[0].require == {"region": ["eu"]}
    check(client.trigger_schedule("nightly"))

    for _ in range(2):  # the second finds the id taken
        client.signal_entity(dtpg.EntityInstanceId("Starter", "1"), "begin", "begun")
    check("begun")
    [letter] = eventually(client.dead_letters)
    client.resend_dead_letter(letter.id, to="resent")
    check("resent")

    check(hub.value("""select dtpg.start_orchestration('step', require => '{"region": "eu"}')"""))


def test_a_changed_requirement_applies_to_later_calls_and_stalls_nothing(hub):
    def flow(require):
        async def changed(ctx, _):
            first = await ctx.call_activity(locate, require=require)
            child = await ctx.call_sub_orchestrator(step, require=require)
            await ctx.wait_for_external_event("go")
            return [first, child, await ctx.call_activity(locate, require=require)]

        return changed

    serve(hub, "eu", step, region="eu")
    serve(hub, "us", step, region="us")
    old = hub.serve(flow({"region": "us"}))
    hub.waiting_for(instance_id := hub.start("changed"), "event")
    old.stop()
    hub.serve(flow(EU))
    hub.client.raise_orchestration_event(instance_id, "go")
    assert hub.output(instance_id) == ["us", "us", "eu"]


def test_a_workers_labels_are_the_environments_and_then_its_own(hub, monkeypatch):
    monkeypatch.setenv("DTPG_LABELS", "region=eu, gpu=t4")
    serve(hub, "w", gpu="a100")
    assert hub.client.workers()[0].labels == {"region": "eu", "gpu": "a100"}

    for text, fix in [("eu", "NAME=VALUE"), ("a=1,a=2", "one value"), ("a=", "1 to 253")]:
        monkeypatch.setenv("DTPG_LABELS", text)
        with pytest.raises(dtpg.ConfigurationError, match=f"DTPG_LABELS.*{fix}"):
            serve(hub, "w")


def test_a_call_can_narrow_what_its_reference_requires_and_never_widen_it():
    either = {"region": ["eu", "uk"]}
    assert within(either, {"region": ["eu"], "gpu": ["t4"]}) == {"region": ["eu"], "gpu": ["t4"]}
    with pytest.raises(dtpg.InvalidArgumentError, match=r"region=us.*allows only region=eu\|uk"):
        within(either, {"region": ["us"]})
