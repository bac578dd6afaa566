"""The code of a frozen hub, and how each of its instances must end.

`make freeze-release` copies this file beside the hub, so it uses only dtpg's public names.
"""

from datetime import timedelta

import dtpg

DAY = timedelta(days=1)
ACCOUNT = dtpg.EntityInstanceId("account", "a")
VAULT = dtpg.EntityInstanceId("vault", "v")
TALLY = dtpg.EntityInstanceId("account", "tally")

OUTPUTS = {
    "pending": "first",
    "delayed": "first",
    "awaiting-activity": ["first", "unhosted"],
    "awaiting-retry": ["first", 2],
    "awaiting-timer": ["first", None],
    "awaiting-event": ["first", "late"],
    "awaiting-child": ["first", ["first", "late"]],
    "awaiting-entity": ["first", 7],
    "holding-lock": ["first", 11],
    "awaiting-lock": ["first", 111],
    "suspended": ["first", "early"],
    "stalled": ["first", "early"],
    "failed": ["first", "repaired"],
    "continued": ["first", "late"],
    "claimed": ["first", "abandoned"],
    "unrelayed": ["first", "unrelayed"],
    "completed": "first",
}


def echo(ctx, value):
    return value


def flaky(ctx, _):
    if ctx.attempt == 1:
        raise ConnectionError("the first attempt fails")
    return ctx.attempt


def counter(ctx, amount):
    ctx.set_state(ctx.get_state(int, 0) + amount)
    return ctx.get_state(int)


async def workflow(ctx, then):
    first = await ctx.call_activity("echo", input="first")
    match then:
        case None:
            return first
        case "unhosted" | "abandoned" | "repaired":
            second = await ctx.call_activity(then, input=then)
        case "retry":
            policy = dtpg.RetryPolicy(first_retry_interval=DAY, max_number_of_attempts=2)
            second = await ctx.call_activity("flaky", retry_policy=policy)
        case "timer":
            second = await ctx.create_timer(DAY)
        case "event":
            second = await ctx.wait_for_external_event("go")
        case "child":
            second = await ctx.call_sub_orchestrator("workflow", input="event", instance_id="child")
        case "entity":
            second = await ctx.call_entity(VAULT, "add", 7)
        case "hold":
            with await ctx.lock_entities([ACCOUNT]):
                await ctx.call_entity(ACCOUNT, "add", 1)
                await ctx.wait_for_external_event("go")
                second = await ctx.call_entity(ACCOUNT, "add", 10)
        case "lock":
            with await ctx.lock_entities([ACCOUNT]):
                second = await ctx.call_entity(ACCOUNT, "add", 100)
        case "continue":
            return ctx.continue_as_new("event")
    return [first, second]


def finish(hub):
    """Run the hub to its end, and check every outcome."""
    worker = dtpg.Worker()
    worker.add_orchestrator(workflow)
    worker.add_activity(flaky)
    for name in ("echo", "unhosted", "abandoned", "repaired"):
        worker.add_activity(echo, name=name)
    for name in ("account", "vault"):
        worker.add_entity(counter, name)
    hub.host(worker)

    for instance_id in ("awaiting-event", "child", "holding-lock", "continued"):
        hub.client.raise_orchestration_event(instance_id, "go", data="late")
    hub.client.resume_orchestration("suspended")
    hub.client.rewind_orchestration("failed")

    assert {name: hub.finish(name).get_output() for name in OUTPUTS} == OUTPUTS
    hub.advance(DAY)
    states = [hub.client.get_entity(entity).get_state(int) for entity in (ACCOUNT, VAULT, TALLY)]
    assert states == [111, 7, 3]
