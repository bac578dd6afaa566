"""What a parameter gets when an input is absent, None or falsy, or would arrive changed."""

from dataclasses import dataclass

import pytest

import dtpg
from dtpg import EntityInstanceId

FALSY = [None, 0, False, "", [], {}]
MARKER = object()


def size(ctx, value=100):
    return value


def test_a_default_applies_only_when_no_input_is_given(hub):
    class Methods(dtpg.DurableEntity):
        def get(self, value=100):
            return value

    async def child(ctx, value=100):
        return value

    async def flow(ctx, days: int = 7):
        calls = [
            lambda **given: ctx.call_activity(size, **given),
            lambda **given: ctx.call_sub_orchestrator(child, **given),
            lambda **given: ctx.call_entity(EntityInstanceId("size", "k"), "get", **given),
            lambda **given: ctx.call_entity(EntityInstanceId("methods", "k"), "get", **given),
        ]
        tasks = [task for call in calls for task in (call(), *(call(input=v) for v in FALSY))]
        return [days, repr(await dtpg.when_all(tasks))]

    hub.serve(flow, child, activities=[size], entities=[size, Methods])
    start = hub.client.schedule_new_orchestration
    assert hub.output(start(flow)) == [7, repr([100, *FALSY] * 4)]
    assert hub.output(start(flow, input=None))[0] is None
    from_sql = "select dtpg.start_orchestration('child', input => %s::json)"
    assert [hub.output(hub.value(from_sql, given)) for given in (None, " null")] == [100, None]


def test_a_mutable_default_is_new_each_time_and_a_marker_is_itself(hub):
    def collect(ctx, seen={"runs": []}):  # noqa: B006
        seen["runs"].append(1)
        return seen["runs"]

    def is_marked(ctx, value=MARKER):
        return value is MARKER

    async def flow(ctx, steps=[]):  # noqa: B006
        for activity in (collect, collect, is_marked):
            steps.append(await ctx.call_activity(activity))
        return steps

    hub.serve(flow, activities=[collect, is_marked])
    for _ in range(2):
        assert hub.output(hub.client.schedule_new_orchestration(flow)) == [[1], [1], True]


@dataclass
class Animal:
    name: str


class Dog(Animal):
    pass


def test_every_sender_that_knows_the_annotation_refuses_what_would_change(hub):
    def fetch(ctx, animal: Animal) -> Animal:
        return Dog("Rex")

    async def flow(ctx, how: str | Animal) -> Animal:
        if how == "input":
            await ctx.call_activity(fetch, input=Dog("Rex"))
        elif how == "result":
            await ctx.call_activity("fetch")
        elif how == "operation":
            await ctx.call_entity(EntityInstanceId("fetch", "k"), "get")
        elif how == "continuation":
            ctx.continue_as_new(Dog("Rex"))
        return Dog("Rex")

    hub.serve(flow, activities=[fetch], entities=[fetch])
    refused = {"input": "input", "result": 'result of "fetch"', "operation": 'result of "get"'}
    for how, what in {**refused, "continuation": "new input", "output": "output"}.items():
        message = hub.wait(hub.start(flow, how)).failure_details.message
        assert f"The {what}" in message
        assert "would arrive as its base class Animal" in message
    with pytest.raises(dtpg.PayloadError, match="base class"):
        hub.start(flow, Dog("Rex"))
