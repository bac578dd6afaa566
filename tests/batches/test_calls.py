"""Each item of a batch has its own types, outcome, retries and cancellation."""

import asyncio
import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any

import pytest

import dtpg
from dtpg.model import names
from dtpg.testing import activity_context
from tests.batches.support import (
    FOR_EVER,
    Device,
    cancellable,
    held,
    many,
    one,
    outcome,
    outputs,
    retried,
    serve,
)
from tests.support.programs import eventually


@dataclass
class Point:
    x: int


@dataclass
class Point3D(Point):
    z: int


def as_async(code):
    @functools.wraps(code)
    async def run(ctx, inputs):
        await asyncio.sleep(0)
        return code(ctx, inputs)

    return run


def behind_a_def(code):
    def run(ctx, inputs):
        return as_async(code)(ctx, inputs)

    return run


@pytest.mark.parametrize("style", [lambda code: code, as_async, behind_a_def])
def test_each_item_has_its_own_outcome_attempts_key_and_heartbeat(hub, style):
    seen = []

    def work(ctx, inputs):
        for item, value in zip(ctx.items, inputs, strict=True):
            seen.append((value, item.attempt, item.last_heartbeat, item.idempotency_key))
            item.heartbeat(value)
        errors = {
            "flaky": ConnectionError("again") if ctx.items[0].attempt == 1 else "recovered",
            "hopeless": dtpg.NonRetryableError("never"),
            "unwritable": object(),
        }
        return [errors.get(value, value) for value in inputs]

    serve(hub, style(work), max_size=4)
    sound, flaky, hopeless, unwritable = hub.run(
        retried, ["sound", "flaky", "hopeless", "unwritable"]
    )
    assert (sound, flaky, hopeless) == ("sound", "recovered", "NonRetryableError: never")
    assert unwritable.startswith("PayloadError")
    assert [entry[1:3] for entry in seen[:4]] == [(1, None)] * 4
    assert len({key for *_, key in seen}) == 4
    assert seen[4:] == [("flaky", 2, "flaky", seen[1][3])]


def test_calls_are_typed_by_the_elements_and_a_bad_input_fails_alone(hub):
    batches = []

    def work(ctx, points: list[Point]) -> list[Point | Exception]:
        batches.append(points)
        return [Point(2 * point.x) if point.x else "no point" for point in points]

    async def flow(ctx, _):
        with pytest.raises(dtpg.PayloadError, match="Point3D"):
            ctx.call_activity(work, input=Point3D(1, 2))
        calls = [
            ctx.call_activity(work, input=Point(1)),
            ctx.call_activity("work", input={"x": "far"}),
            ctx.call_activity(work, input=Point(0)),
        ]
        doubled, *failures = [await outcome(call) for call in calls]
        return [doubled == Point(2), *(failure.partition(":")[0] for failure in failures)]

    serve(hub, work, max_size=3, max_wait=FOR_EVER)
    hub.serve(flow)
    assert hub.run(flow) == [True, "PayloadError", "PayloadError"]
    assert batches == [[Point(1), Point(0)]]


@pytest.mark.parametrize(
    ("inputs", "results", "expected"),
    [
        (list[Point], list[int | ValueError | None], (Point, int | None)),
        (Sequence[list[int]], Sequence[list[int] | Exception], (list[int], list[int])),
        (Annotated[list[int], "ids"], list[str] | list[Exception], (int, str)),
        (list, list[Exception | None], (Any, Any)),
    ],
)
@pytest.mark.parametrize("context", [dtpg.BatchContext, "dtpg.BatchContext"])
def test_a_caller_knows_a_batch_that_only_another_process_registers(
    context, inputs, results, expected
):
    def work(ctx: context, values: inputs) -> results: ...

    assert (names.input_annotation(work), names.result_annotation(work)) == expected


@pytest.mark.parametrize(
    ("answer", "failure"),
    [
        (lambda inputs: 1 / 0, "ZeroDivisionError"),
        (lambda inputs: [*inputs, 0], "ValueError: The batch activity"),
        (lambda inputs: "ab", "TypeError: The batch activity"),
        (lambda inputs: inputs.reverse() or [*inputs], 'ValueError: The batch activity "work" reo'),
    ],
)
def test_a_raise_or_a_wrong_answer_fails_the_attempt_of_every_item(hub, answer, failure):
    attempts = []

    def work(ctx, inputs):
        attempts.extend(item.attempt for item in ctx.items)
        return answer(inputs)

    serve(hub, work, max_size=2, max_wait=FOR_EVER)
    assert [result[: len(failure)] for result in hub.run(retried, [1, 2])] == [failure] * 2
    assert attempts == [1, 1, 2, 2, 3, 3]


def test_inputs_may_be_replaced_in_place_by_their_results(hub):
    def work(ctx, flags):
        flags[:] = [not flag for flag in flags]
        return flags

    serve(hub, work, max_size=2, max_wait=FOR_EVER)
    assert hub.run(many, [True, False]) == [False, True]


@pytest.mark.parametrize("style", [lambda code: code, as_async])
def test_splitting_finds_the_item_at_fault_and_spends_no_attempt_of_the_others(hub, style, caplog):
    sizes = []

    def work(ctx, inputs):
        sizes.append(len(inputs))
        return [value.pop() and 1 // (value.pop() != 5) for value in inputs]

    serve(hub, style(work), max_size=8, max_wait=FOR_EVER, split_on_error=True)
    results = hub.run(many, [[i, 1] for i in range(8)])
    assert results.pop(5).startswith("ZeroDivisionError")
    assert results == [1] * 7
    assert sizes == [8, 4, 4, 2, 1, 1, 2]
    assert caplog.text.count("Traceback") == 1


def test_items_that_are_cancelled_timed_out_or_terminated_as_they_gather_are_left_out(hub):
    async def impatient(ctx, _):
        return await outcome(ctx.call_activity("work", timeout=timedelta(milliseconds=50)))

    device = Device(passes=1)
    worker = serve(hub, device, max_size=5, max_wait=FOR_EVER)
    hub.serve(impatient)
    kept, cancelled, terminated = hub.start(one, 0), hub.start(cancellable), hub.start(one)
    eventually(lambda: held(hub) == 3)
    assert hub.output(hub.start(impatient)).startswith("TaskTimeoutError")
    hub.client.terminate_orchestration(terminated)
    hub.client.raise_orchestration_event(cancelled, "cancel")
    assert hub.output(cancelled) == "cancelled"

    worker.stop()
    assert device.batches == [[0]]
    serve(hub, device)
    assert hub.output(kept) == 0


def test_an_async_batch_is_interrupted_only_when_no_item_is_wanted(hub):
    contexts, interrupted = [], threading.Event()

    async def work(ctx, inputs):
        contexts.append(ctx)
        try:
            await asyncio.Event().wait()
        finally:
            interrupted.set()

    serve(hub, work, max_size=2, max_wait=FOR_EVER)
    first, second = ids = [hub.start(cancellable), hub.start(cancellable)]
    [ctx] = eventually(lambda: contexts)
    hub.client.raise_orchestration_event(first, "cancel")
    eventually(lambda: [item.orchestration_id for item in ctx.items if item.cancelled] == [first])
    assert not ctx.cancelled
    assert not interrupted.is_set()
    hub.client.raise_orchestration_event(second, "cancel")
    assert outputs(hub, ids) == ["cancelled"] * 2
    assert ctx.cancelled
    assert interrupted.is_set()


def test_a_batch_holds_the_code_of_one_version(hub):
    async def flow(ctx, _):
        return await dtpg.when_all([ctx.call_activity("work", version=v) for v in "1212"])

    async def second(ctx, inputs):
        return [2] * len(inputs)

    worker = dtpg.Worker(max_activities=1)
    worker.add_orchestrator(flow)
    worker.add_batch_activity(lambda ctx, inputs: [1] * len(inputs), name="work", version="1")
    worker.add_batch_activity(second, name="work", version="2")
    hub.host(worker)
    assert hub.run(flow) == [1, 2, 1, 2]


def test_a_mock_takes_one_call_or_a_batch(hub):
    def work(ctx, points: list[Point]) -> list[int]:
        raise AssertionError

    def in_bulk(ctx: dtpg.BatchContext, points):
        return [-point.x for point in points]

    serve(hub, work)
    hub.mock(work, lambda ctx, point: point.x)
    assert hub.run(one, {"x": 1}) == 1
    hub.mock(work, in_bulk)
    assert hub.run(one, {"x": 1}) == -1


def test_a_context_can_be_made_with_no_worker():
    ctx = dtpg.BatchContext([activity_context(resources="model", cancelled=c) for c in (0, 1)])
    assert (ctx.resources, ctx.cancelled, len(ctx.items)) == ("model", False, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_size": 0}, "max_size is 0, and must be from 1 to 10000"),
        ({"max_size": 10_001}, "from 1 to 10000"),
        ({"max_wait": -1}, "max_wait is -1, and must be zero or more"),
        ({"max_wait": float("nan")}, "zero or more"),
        ({"max_wait": float("inf")}, "an hour or less"),
        ({"max_concurrency": 0}, "max_concurrency is 0"),
        ({"transactional": True}, "cannot be transactional.*Use add_activity"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, message):
    with pytest.raises(dtpg.ConfigurationError, match=message):
        dtpg.Worker().add_batch_activity(Device(), name="work", **options)


def test_code_of_the_wrong_shape_is_refused_before_it_takes_work():
    def batch(ctx: dtpg.BatchContext, inputs): ...
    def takes_one(ctx, point: Point): ...
    def returns_one(ctx, points) -> Point: ...

    with pytest.raises(dtpg.ConfigurationError, match="Register it with add_batch_activity"):
        dtpg.Worker().add_activity(batch)
    for code in (takes_one, returns_one):
        worker = dtpg.Worker()
        worker.add_batch_activity(code, version="1")
        with pytest.raises(dtpg.ConfigurationError, match=r"annotated as list\[.*not .*Point"):
            worker.start()
    with pytest.raises(dtpg.ConfigurationError, match="the same max_size"):
        worker.add_batch_activity(returns_one, version="2", max_size=2)


def test_a_refused_registration_does_not_make_a_function_a_batch_activity():
    def single(ctx, value):
        return value

    worker = dtpg.Worker()
    worker.add_activity(lambda ctx, _: None, name="taken")
    with pytest.raises(dtpg.ConfigurationError, match="already registered"):
        worker.add_batch_activity(single, name="taken")
    assert worker.add_activity(single) == "single"
