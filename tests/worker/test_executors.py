import json
import logging
import subprocess
import sys
from dataclasses import dataclass

import pytest

import dtpg
from dtpg.worker.activities.attempts import HANDED_BACK, Ending, Outcome
from dtpg.worker.local import LocalParts
from tests.support.programs import eventually


async def flow(ctx, value):
    return await ctx.call_activity("double", input=value)


def double(ctx, value):
    raise AssertionError("Only the executor may answer.")


def test_an_executor_needs_only_invocations_and_outcomes(hub, monkeypatch):
    seen = []

    class Doubling:
        def start(self, attempts, finish):
            for attempt in attempts:
                invocation = attempt.invocation
                seen.append((attempt.hosted.name, invocation.attempt))
                result = Outcome(Ending.RETURNED, json.dumps(2 * json.loads(invocation.input)))
                finish(attempt, HANDED_BACK if len(seen) == 1 else result)

    monkeypatch.setattr(LocalParts, "_executor_for", lambda self, hosted: Doubling())
    hub.serve(flow, activities=[double])
    assert hub.output(hub.start(flow, 21)) == 42
    assert seen == [("double", 1), ("double", 1)]  # handing back spent no attempt


class ApiError(Exception):
    """Printing its traceback raises KeyError, since that asks for `__notes__`."""

    def __getattr__(self, name):
        return {}[name]


class UnprintableError(Exception):
    def __str__(self):
        raise SystemExit


@dataclass
class Exits:
    value: int

    def __post_init__(self):
        sys.exit("bad value")


def exits_in_its_input(ctx, value: Exits): ...


async def exits_in_its_input_async(ctx, value: Exits): ...


def raises(ctx, value):
    odd_status = subprocess.CalledProcessError([1], "command")
    raise [ApiError(), UnprintableError(), odd_status][value["value"]]


@pytest.mark.parametrize(
    ("code", "value"),
    [(exits_in_its_input, 0), (exits_in_its_input_async, 0), (raises, 0), (raises, 1), (raises, 2)],
)
def test_whatever_is_raised_around_an_activity_fails_its_task(hub, code, value):
    worker = dtpg.Worker()
    worker.add_orchestrator(flow)
    worker.add_activity(code, name="double")
    hub.host(worker)
    state = hub.wait(hub.start(flow, {"value": value}))
    assert state.failure_details.is_caused_by(dtpg.TaskFailedError)


def test_a_signal_whose_error_cannot_be_logged_is_kept_as_a_dead_letter(hub):
    def cart(ctx, value):
        raise ApiError

    hub.serve(entities=[cart])
    hub.client.signal_entity(dtpg.EntityInstanceId("cart", "1"), "add")
    eventually(lambda: hub.count("dead_letters"))


def test_an_orchestrator_that_raises_an_odd_error_fails_without_stalling(hub, monkeypatch):
    async def order(ctx, _):
        raise ApiError

    # Unlike logging's own handlers, pytest's raises what it cannot print.
    monkeypatch.setattr(logging.getLogger("dtpg.orchestration"), "disabled", True)
    hub.serve(order)
    assert hub.wait(hub.start(order)).failure_details.is_caused_by(ApiError)
