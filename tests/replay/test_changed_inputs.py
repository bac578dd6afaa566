"""A replayed step gets its recorded outcome only if it asks for what was recorded."""

import traceback
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import msgspec
import pydantic
import pytest

import dtpg
from dtpg.model import history
from dtpg.model.exchange import Message
from dtpg.model.payloads import NO_INPUT
from dtpg.replay.execution import Execution, Identity
from dtpg.replay.turns import take_turn
from tests.replay.simulation import FAILURE
from tests.support.programs import eventually

NOW = datetime(2030, 1, 1, tzinfo=UTC)
HOUR = timedelta(hours=1)
ACCOUNT = dtpg.EntityInstanceId("account", "a")


def execution_of(code):
    def program(execution):
        return code(dtpg.OrchestrationContext(execution))

    return Execution(program, Identity("i", "e", "flow", "", None), None)


def replay(recorded_code, code, *outcomes):
    """Record a turn of one code, and one for each (task, type), and replay them on the other."""
    recording, replaying = execution_of(recorded_code), execution_of(code)
    started = history.OrchestratorStartedEvent(timestamp=NOW)
    turns = [take_turn(recording, started, []).events]
    for task, kind in outcomes:
        payload = FAILURE if kind == "failed" else None
        message = Message(1, task, kind, None, task, None, payload, None, None, None)
        turns.append(take_turn(recording, started, [message]).events)
    try:
        replaying.replay(history.decode_turns(turns))
    finally:
        recording.close()
        replaying.close()


def doing(step, *values):
    async def code(ctx):
        for value in values:
            step(ctx, value)
        await ctx.wait_for_external_event("go")

    return code


def call(ctx, value):
    return ctx.call_activity("a", input=value)


def timer(ctx, hours):
    return ctx.create_timer(hours * HOUR)


def deadline(ctx, hours):
    return ctx.wait_for_external_event("x", timeout=hours * HOUR)


STEPS = {
    "activity": call,
    "map": lambda ctx, value: ctx.map("a", [value], max_concurrency=1),
    "child": lambda ctx, value: ctx.call_sub_orchestrator("a", input=value),
    "child's id": lambda ctx, value: ctx.call_sub_orchestrator("a", instance_id=value),
    "event": lambda ctx, value: ctx.send_event("other", "a", data=value),
    "event's target": lambda ctx, value: ctx.send_event(value, "a"),
    "entity call": lambda ctx, value: ctx.call_entity(ACCOUNT, "a", value),
    "entity": lambda ctx, value: ctx.call_entity(dtpg.EntityInstanceId("account", value), "a"),
    "signal": lambda ctx, value: ctx.signal_entity(ACCOUNT, "a", value),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_every_kind_of_step_is_compared_unless_the_code_allows_the_change(step):
    def allowed(ctx, value):
        with ctx.allow_changed_inputs():
            step(ctx, value)

    replay(doing(step, "ann"), doing(step, "ann"))
    with pytest.raises(dtpg.NonDeterminismError, match=r"Expected .*ann.*Actual .*bob"):
        replay(doing(step, "ann"), doing(step, "bob"))
    replay(doing(step, "ann"), doing(allowed, "bob"))


@dataclass(frozen=True)
class Line:
    sku: int
    count: int = 1

    def __hash__(self):
        return self.sku


@dataclass
class Tagged:
    tags: set[int]
    order: list[int] = field(default_factory=list)


class Model(pydantic.BaseModel):
    tags: frozenset[int] = pydantic.Field(alias="Tags")


class ByAlias(Model):
    model_config = pydantic.ConfigDict(serialize_by_alias=True)


class Renamed(msgspec.Struct, rename="upper"):
    tags: set[int]


class Pair(NamedTuple):
    first: int
    second: int = 0


# Members that collide, so that the order of insertion decides the set's.
UP, DOWN = [0, 8], [8, 0]
FRAME = '  File "a.py", line 1, in f\n    f()\n'


@pytest.mark.parametrize(
    ("recorded", "given"),
    [
        ({"a": 1}, {"a": 1, "b": 2}),
        ({"a": 1, "b": 2}, {"a": 1}),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ([{"a": {"b": 1}}], [{"a": {"b": 1, "c": 2}}]),
        ({"article": 1}, Line(1)),
        ([1], Pair(1)),
        (1, 1.0),
        (NO_INPUT, None),
        (None, NO_INPUT),
        (NO_INPUT, {"a": 1}),
        (UP, set(DOWN)),
        ({"7": [UP]}, {7: (set(DOWN),)}),
        (Tagged(set(UP)), Tagged(set(DOWN))),
        (Model(Tags=frozenset(UP)), Model(Tags=frozenset(DOWN))),
        (pydantic.RootModel[set[int]](set(UP)), pydantic.RootModel[set[int]](set(DOWN))),
        (ByAlias(Tags=frozenset(UP)), ByAlias(Tags=frozenset(DOWN))),
        (Renamed(set(UP)), Renamed(set(DOWN))),
        ([UP], {frozenset(DOWN)}),
        ([{"sku": 0}, {"sku": 8}], {Line(8), Line(0)}),
        ("<Cart object at 0x7f01>", "<Cart object at 0x7f99>"),
    ],
)
def test_fields_and_the_order_of_a_set_or_mapping_are_no_contradiction(recorded, given):
    replay(doing(call, recorded), doing(call, given))


@pytest.mark.parametrize(
    ("recorded", "given", "named"),
    [
        ({"to": [{"id": 1}]}, {"to": [{"id": 2}]}, r"`input.to\[0\].id` differs.*: 1\..*: 2\."),
        (UP, DOWN, r"`input\[0\]`"),
        ([1], [1, 2], r"`input` .*\[1\].*\[1,2\]"),
        (Tagged(set(UP), UP), Tagged(set(DOWN), DOWN), r"`input.order\[0\]`"),
        ({1, 2}, {1, 3}, "`input`"),
        ({Line(1, 1), Line(2, 2)}, {Line(1, 2), Line(2, 1)}, "`input`"),
        ({"ann": 1}, {"bob": 1}, "ann.*bob"),
        (1, True, "1.*true"),
        (f"ann: {FRAME}Error", f"bob: {FRAME}Error", "ann.*bob"),
        (f"{FRAME}KeyError: ann", f"{FRAME}KeyError: bob", "ann.*bob"),
        (["ann", FRAME], ["bob", FRAME], "ann.*bob"),
        ({"coupon": None}, {"coupon": "x"}, "`input.coupon`"),
        (None, "ann", "null.*ann"),
        ("x" * 9999 + "ann" + "y" * 9999, "x" * 9999 + "bob", r"x{20}anny{77}\.\.\..*x{20}bob"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_contradiction_names_the_field_both_values_and_the_way_out(recorded, given, named):
    with pytest.raises(dtpg.NonDeterminismError, match=named) as raised:
        replay(doing(call, recorded), doing(call, given))
    assert "ctx.allow_changed_inputs()" in str(raised.value)
    assert len(str(raised.value)) < 700


def test_an_input_is_compared_as_it_was_at_the_call():
    def call_and_change(ctx, members):
        value = {"members": set(members)}
        call(ctx, value)
        value["members"] = None

    replay(doing(call_and_change, UP), doing(call_and_change, DOWN))


def call_in(ctx, region):
    return ctx.call_activity("a", require=region and {"region": region})


def test_changed_requirements_go_on():
    replay(doing(call_in, "eu", "us", None), doing(call_in, "us", "ap", "ap"))


@pytest.mark.parametrize(
    ("step", "values"),
    [
        (timer, [1, 2, 3]),
        (deadline, [1, 2]),
        (call, [{"kind": 1, "ann": 5}, {"kind": 1, "bob": 5}]),
        (lambda ctx, version: ctx.call_activity("a", version=version), ["1", "2"]),
        (call_in, ["eu", "us"]),
        (lambda ctx, at: ctx.call_sub_orchestrator("a", require={"region": at}), ["eu", "us"]),
    ],
)
def test_steps_that_changed_places_stall_though_each_could_be_a_deploy(step, values):
    with pytest.raises(dtpg.NonDeterminismError, match=r"step 1.*changed places"):
        replay(doing(step, *values), doing(step, *values[1:], values[0]))


@pytest.mark.parametrize("hours", [(2, 4, 8), (2, 2, 2), (9, 2, 4)])
def test_changed_durations_go_on(hours):
    replay(doing(timer, 1, 2, 4), doing(timer, *hours))


def test_cancelling_another_of_two_equal_timers_stalls():
    def cancelling(*places):
        async def code(ctx):
            timers = [timer(ctx, 1), timer(ctx, 1)]
            for place in places:
                timers[place].cancel()
            await ctx.wait_for_external_event("go")

        return code

    with pytest.raises(dtpg.NonDeterminismError, match=r"cancel step 1.*cancel step 2"):
        replay(cancelling(0), cancelling(1))
    replay(cancelling(0), cancelling(1, 0))
    replay(cancelling(0), cancelling())


def test_a_map_keeps_the_allowance_of_the_place_where_it_began():
    def mapping(inputs, *, is_allowed):
        async def code(ctx):
            task = None if is_allowed else ctx.map("a", inputs, max_concurrency=1)
            with ctx.allow_changed_inputs():
                if task is not None:
                    await task
                task = ctx.map("a", inputs, max_concurrency=1)
            await task

        return code

    recorded = mapping([1, 2], is_allowed=True)
    replay(recorded, mapping([1, 3], is_allowed=True), (1, "completed"))
    with pytest.raises(dtpg.NonDeterminismError, match="step 2"):
        replay(recorded, mapping([1, 3], is_allowed=False), (1, "completed"))


def test_failure_text_and_stack_traces_may_change_with_a_deploy():
    def report(ctx, error):
        trace = traceback.format_exception(error)
        return call(ctx, [f"sorry: {error}", "".join(trace), trace, repr(error.__cause__)])

    async def first(ctx):
        return await call(ctx, 1)

    async def before(ctx):
        try:
            try:
                await call(ctx, 1)
            except dtpg.TaskFailedError as error:
                raise ValueError("declined") from error
        except ValueError as error:
            await report(ctx, error)

    async def after(ctx):
        try:
            try:
                await first(ctx)
            except dtpg.TaskFailedError as error:
                raise ValueError("the card was declined") from error
        except ValueError as error:
            await report(ctx, error)

    replay(before, after, (1, "failed"))


@dataclass
class Deposit:
    amount: int


@dataclass
class Withdrawal:
    amount: int


def test_replay_refuses_an_input_only_if_it_was_refused_at_first():
    def booking(activity):
        async def code(ctx):
            try:
                ctx.call_activity(activity, input=Withdrawal(5))
            except dtpg.PayloadError:
                ctx.call_activity("complain")
            await ctx.wait_for_external_event("go")

        return code

    typed = booking(dtpg.ActivityRef[Deposit | Withdrawal, None]("book"))
    replay(booking("book"), typed)
    replay(typed, typed)
    with pytest.raises(dtpg.NonDeterminismError, match=r'Expected .*"complain"'):
        replay(typed, booking("book"))


def test_a_set_of_tasks_has_the_same_order_in_every_replay():
    async def code(ctx):
        tasks = [call(ctx, number) for number in range(20)]
        tasks += [ctx.wait_for_external_event(name) for name in "abc"]
        tasks += [dtpg.when_all(tasks[:2]), dtpg.when_any(tasks[2:4])]
        tasks += [ctx.map("a", [1], max_concurrency=1)]
        await call(ctx, [tasks.index(task) for task in set(tasks)])

    replay(code, code)


def echo(ctx, value):
    if value == "bad":
        raise ValueError(value)
    return value


def release(code):
    worker = dtpg.Worker()
    worker.add_orchestrator(code, name="flow")
    worker.add_activity(echo)
    return worker


def test_a_random_id_stalls_after_a_restart_until_the_code_allows_it(hub):
    async def careless(ctx, _):
        payment = str(uuid.uuid4())
        await ctx.call_activity(echo, input={"payment": payment})
        await ctx.wait_for_external_event("go")
        return payment

    async def repaired(ctx, _):
        with ctx.allow_changed_inputs():
            reserved = await ctx.call_activity(echo, input={"payment": ctx.new_uuid()})
        await ctx.wait_for_external_event("go")
        return reserved["payment"]

    with hub.host(release(careless)):
        instance_id = hub.start("flow")
        hub.waiting_for(instance_id, "event")
    [scheduled] = hub.events(instance_id, dtpg.TaskScheduledEvent)
    payment = msgspec.json.decode(scheduled.input)["payment"]
    with pytest.raises(dtpg.NonDeterminismError, match=r"`input\.payment`"):
        release(careless).check_replay([hub.events(instance_id)])
    with hub.host(release(careless)):
        hub.client.raise_orchestration_event(instance_id, "go")
        assert payment in eventually(lambda: hub.state(instance_id).stalled_reason)

    hub.host(release(repaired))
    assert hub.output(instance_id) == payment


def test_a_rewind_runs_the_failed_step_with_the_input_of_the_fixed_code(hub):
    def sending(value):
        async def flow(ctx, _):
            await ctx.call_activity(echo, input=[ctx.new_uuid(), ctx.current_utc_datetime])
            sent = await ctx.call_activity(echo, input=value)
            await ctx.wait_for_external_event("go")
            return sent

        return flow

    with hub.host(release(sending("bad"))):
        instance_id = hub.start("flow")
        hub.wait(instance_id)
    with hub.host(release(sending("good"))):
        hub.client.rewind_orchestration(instance_id)
        hub.waiting_for(instance_id, "event")
    with pytest.raises(dtpg.NonDeterminismError, match=r'"good".*"other"'):
        release(sending("other")).check_replay([hub.events(instance_id)])

    hub.host(release(sending("good")))
    hub.client.raise_orchestration_event(instance_id, "go")
    assert hub.output(instance_id) == "good"
