"""The worker of `wide`, with an orchestration for each feature."""

import asyncio
import logging
import os
import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pydantic

import dtpg
from tests.benchmarks.dtpg_shared import serve

PAUSE = 0.05
RETRY = dtpg.RetryPolicy(first_retry_interval=timedelta(milliseconds=10), max_number_of_attempts=3)

worker = dtpg.Worker(name="wide")


@dataclass
class Line:
    sku: str
    price: float
    due: datetime
    note: str | None


@dataclass
class Order:
    lines: list[Line]


class LineModel(pydantic.BaseModel):
    sku: str
    price: float
    due: datetime
    note: str | None


class OrderModel(pydantic.BaseModel):
    lines: list[LineModel]


def order_of(kind, size):
    """About `size` bytes of JSON, in lines of 100. Every other line has a null."""
    line, due = Line if kind is Order else LineModel, datetime(2030, 1, 31, tzinfo=UTC)
    lines = [
        line(sku=f"{i:032x}", price=i % 97 + 0.25, due=due, note="né" if i % 2 else None)
        for i in range(size // 100)
    ]
    return kind(lines=lines)


def host_typed(kind):
    def pack(ctx, order: kind) -> kind:
        return order

    async def ship(ctx, order: kind) -> kind:
        return await ctx.call_activity(pack, input=order)

    worker.add_activity(pack, name=kind.__name__)
    worker.add_orchestrator(ship, name=kind.__name__)


def step(**options):
    """Registers an activity, and an orchestration of the same name that calls it."""

    def register(activity):
        async def call(ctx, value):
            return await ctx.call_activity(activity, input=value, retry_policy=retry_policy)

        retry_policy = options.pop("retry_policy", None)
        worker.add_orchestrator(call, name=worker.add_activity(activity, **options))
        return activity

    return register


@step()
def echo(ctx, value):
    return value


@step(retry_policy=RETRY)
def flaky(ctx, value):
    if ctx.attempt < RETRY.max_number_of_attempts:
        raise ConnectionError("not yet")
    return value


@step(transactional=True)
def book(ctx, value):
    ctx.connection.execute("insert into ledger values (%s)", [value["i"]])
    return value


@step()
def pause(ctx, value):
    time.sleep(PAUSE)
    return value


@step()
async def pause_async(ctx, value):
    await asyncio.sleep(PAUSE)
    return value


inside = set()


@step()
async def company(ctx, _):
    """How many of its kind are running."""
    inside.add(ctx.orchestration_id)
    await asyncio.sleep(0)
    count = len(inside)
    inside.remove(ctx.orchestration_id)
    return count


@worker.orchestrator
async def timer(ctx, value):
    await ctx.create_timer(timedelta(milliseconds=10))
    return value


@worker.orchestrator
async def event(ctx, _):
    return await ctx.wait_for_external_event("go")


@worker.orchestrator
async def gather_events(ctx, count):
    return [await ctx.wait_for_external_event("go") for _ in range(count)]


@worker.orchestrator
async def patient(ctx, n):
    await dtpg.when_all([ctx.call_sub_orchestrator(event) for _ in range(n)])


@worker.orchestrator
async def children(ctx, values):
    return await dtpg.when_all([ctx.call_sub_orchestrator("echo", input=each) for each in values])


@worker.orchestrator
async def mapped(ctx, values):
    return await ctx.map(echo, values, max_concurrency=100)


@worker.orchestrator
async def renewed(ctx, counts):
    done, wanted = counts
    if done < wanted:
        ctx.continue_as_new([await ctx.call_activity(echo, input=done + 1), wanted])
    return done


@worker.entity
def counter(ctx, amount):
    ctx.set_state(ctx.get_state(int, 0) + amount)
    return ctx.get_state(int)


@worker.orchestrator
async def count(ctx, key):
    return await ctx.call_entity(dtpg.EntityInstanceId("counter", key), "add", 1)


@worker.orchestrator
async def locked(ctx, keys):
    """Adds one to each of a pair. They stay equal only if nobody comes between."""
    pair = [dtpg.EntityInstanceId("counter", key) for key in keys]
    with await ctx.lock_entities(pair):
        return [await ctx.call_entity(entity, "add", 1) for entity in pair]


if __name__ == "__main__":
    logging.basicConfig(filename=os.devnull)  # failures are formatted, but not shown
    host_typed(Order)
    host_typed(OrderModel)
    serve(worker)
