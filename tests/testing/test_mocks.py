"""A mock runs, and the real activity never does."""

import asyncio
import threading
from dataclasses import dataclass
from datetime import timedelta
from unittest.mock import AsyncMock, Mock, create_autospec

import pytest

import dtpg
from dtpg.testing import activity_context


@dataclass
class Order:
    total: int


CHARGE = dtpg.ActivityRef[Order, str]("Charge")


def charge(ctx, order: "Order") -> str:
    return "real"


async def checkout(ctx, _):
    versions = [None, "2", "3"] * 3
    return await dtpg.when_all(
        ctx.call_activity(CHARGE, input=Order(5), version=v) for v in versions
    )


def shop(url=None):
    worker = dtpg.Worker(url)
    worker.add_orchestrator(checkout)
    worker.add_activity(charge, name="Charge")
    worker.add_activity(charge, name="Charge", version="2")
    return worker


async def async_fake(ctx, order):
    await asyncio.sleep(0)
    return f"fake {order.total}"


def fake(ctx, order):
    return f"fake {order.total}"


@pytest.mark.parametrize(
    ("activity", "code", "is_first"),
    [
        ("Charge", fake, True),
        ("Charge", AsyncMock(side_effect=fake), False),
        (charge, async_fake, True),
        (charge, Mock(side_effect=fake), False),
        (CHARGE, async_fake, False),
        (charge, Mock(spec=charge, side_effect=fake), False),
        (charge, create_autospec(charge, side_effect=fake), False),
        (charge, create_autospec(async_fake, side_effect=fake), False),
    ],
)
def test_the_mock_gets_every_call_with_the_real_input_type(hub, activity, code, is_first):
    if is_first:
        hub.mock(activity, code)
    hub.host(shop())
    if not is_first:
        hub.mock(activity, code)
    assert hub.run(checkout) == ["fake 5"] * 9


def test_workers_that_the_hub_did_not_start_lose_the_activity_too(hub):
    with shop(hub.url) as earlier, shop(hub.url) as later:
        earlier.start()
        hub.mock(CHARGE, fake)
        later.start()
        assert hub.run(checkout) == ["fake 5"] * 9


def test_a_later_mock_replaces_an_earlier_one_and_lets_it_finish(hub):
    has_begun, may_end = threading.Event(), threading.Event()

    def first(ctx, _):
        has_begun.set()
        return may_end.wait(20) and "first"

    async def flow(ctx, _):
        return [await ctx.call_activity("unhosted"), await ctx.call_activity("unhosted")]

    hub.serve(flow)
    hub.mock("unhosted", first)
    instance_id = hub.start(flow)
    assert has_begun.wait(20)
    hub.mock("unhosted", lambda ctx, _: "second")
    may_end.set()
    assert hub.output(instance_id) == ["first", "second"]


def test_a_mock_is_retried_and_may_be_transactional(hub):
    def flaky(ctx, _):
        if ctx.attempt == 1:
            raise ConnectionError
        return ctx.connection.execute("select 7").fetchone()[0]

    async def flow(ctx, _):
        policy = dtpg.RetryPolicy(first_retry_interval=timedelta(days=1), max_number_of_attempts=2)
        return await ctx.call_activity("write", retry_policy=policy)

    hub.serve(flow)
    hub.mock("write", flaky, transactional=True)
    assert hub.run(flow) == 7
    assert dtpg.get_name(flaky) == "flaky"


def test_an_activity_runs_on_a_made_up_context_with_no_database():
    def copy(ctx, rows):
        for row in range(ctx.last_heartbeat or 0, rows):
            if ctx.cancelled:
                break
            ctx.resources(ctx, row)
            ctx.heartbeat(row + 1)
        return ctx.orchestration_id, ctx.attempt

    ctx = activity_context(
        orchestration_id="o",
        attempt=2,
        last_heartbeat=3,
        resources=lambda ctx, row: row == 5 and ctx.cancel(),
    )
    assert (copy(ctx, 10), ctx.heartbeats) == (("o", 2), [4, 5, 6])
    assert ctx.idempotency_key == activity_context(orchestration_id="o").idempotency_key
    assert ctx.idempotency_key != activity_context(orchestration_id="o", task_id=2).idempotency_key
    assert activity_context(idempotency_key="key").idempotency_key == "key"
    with pytest.raises(dtpg.TransactionError):
        _ = ctx.connection


def test_a_mock_without_a_return_value_is_told_to_get_one(hub):
    hub.host(shop())
    hub.mock(charge, Mock())
    with pytest.raises(dtpg.OrchestrationFailedError, match="Give it a return_value"):
        hub.run(checkout)


def test_a_name_that_mocks_nothing_fails_the_test_with_the_registered_name(hub):
    async def notify(ctx, _):
        await ctx.call_activity("email")

    worker = dtpg.Worker()
    worker.add_orchestrator(notify)
    worker.add_activity(charge, name="TakePayment")
    hub.host(worker)
    for activity in ("email", "TakePayment", dtpg.ActivityRef("refund")):
        hub.mock(activity, Mock(return_value=None))
    hub.run(notify)
    hub._check_after_test()
    hub.mock("charge", fake)
    with pytest.raises(dtpg.InvalidArgumentError, match='Did you mean "TakePayment"'):
        hub._check_after_test()


def test_a_mock_gets_the_real_default_when_no_input_is_given(hub):
    def ship(ctx, days: int = 3): ...

    async def order(ctx, _):
        return [await ctx.call_activity(ship), await ctx.call_activity(ship, input=None)]

    worker = dtpg.Worker()
    worker.add_orchestrator(order)
    worker.add_activity(ship)
    hub.host(worker)
    hub.mock(ship, lambda ctx, days: days)
    assert hub.run(order) == [3, None]
