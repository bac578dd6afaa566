import re
import sys
from pathlib import Path

from tests.support.programs import run

ROOT = Path(__file__).parents[2]
PROGRAM = """
from collections.abc import Generator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, assert_type

import dtpg

@dataclass
class Order:
    sku: str

worker = dtpg.Worker()
Ship = dtpg.ActivityRef[Order, bytes]("Ship")

@worker.activity
def price(ctx: dtpg.ActivityContext, order: Order) -> int:
    return 1

@worker.activity(name="Label")
async def label(ctx: dtpg.ActivityContext, order: Order) -> str:
    return order.sku

@worker.batch_activity(max_size=8, max_wait=timedelta(milliseconds=5))
def weigh(ctx: dtpg.BatchContext, orders: list[Order]) -> list[float | Exception]:
    assert_type(ctx.items[0], dtpg.ActivityContext)
    return [1.0]

async def pack(ctx: dtpg.BatchContext, orders: list[Order]) -> list[bytes]:
    return [b""]

def total(ctx: dtpg.ActivityContext, orders: list[Order]) -> list[int]:
    return [1]

def loose(ctx: dtpg.ActivityContext, fields: dict[str, Any]) -> int:
    return 1

@worker.orchestrator
async def child(ctx: dtpg.OrchestrationContext, order: Order) -> float:
    return 1.0

def ported(ctx: dtpg.OrchestrationContext, order: Order) -> Generator[dtpg.Task[int], int, bool]:
    task: dtpg.CompletableTask[int] = ctx.call_activity(price, input=order)
    return bool((yield task))

@worker.orchestrator(name="Process")
async def process(ctx: dtpg.OrchestrationContext, order: Order) -> None:
    assert_type(await ctx.call_activity(price, input=order), int)
    assert_type(await ctx.call_activity(label, input=order, timeout=timedelta(1)), str)
    assert_type(await ctx.call_activity(weigh, input=order), float)
    assert_type(await ctx.call_activity(pack, input=order), bytes)
    assert_type(await ctx.map(weigh, [order], max_concurrency=2), list[float])
    assert_type(await ctx.call_activity(total, input=[order]), list[int])
    assert_type(await ctx.call_activity(loose, input={}), int)
    assert_type(await ctx.call_activity(Ship, input=order), bytes)
    assert_type(await ctx.call_activity("Other", return_type=list[Order]), list[Order])
    assert_type(await ctx.call_sub_orchestrator(child, input=order), float)
    assert_type(await ctx.call_sub_orchestrator(ported, input=order), bool)
    assert_type(await ctx.map(label, [order], max_concurrency=2), list[str])
    assert_type(await dtpg.when_all([ctx.call_activity(price, input=order)]), list[int])
    approval = ctx.wait_for_external_event("approval", data_type=Order)
    if await dtpg.when_any([approval, ctx.create_timer(timedelta(1))]) is approval:
        assert_type(approval.result, Order)

    await ctx.call_activity(price, input="sku")  # wrong
    await ctx.call_activity(label, input="sku")  # wrong
    await ctx.call_activity(weigh, input="sku")  # wrong
    await ctx.call_activity(total, input=order)  # wrong
    await ctx.call_activity(Ship, input="sku")  # wrong
    await ctx.call_activity(price, input=order, timeout=5)  # wrong
    await ctx.call_sub_orchestrator(child, input="sku")  # wrong
    await ctx.map(price, ["sku"], max_concurrency=2)  # wrong

worker.add_activity(price, name=Ship)  # wrong
worker.add_batch_activity(pack, name=Ship)
worker.add_batch_activity(weigh, name=Ship)  # wrong
"""


def test_strict_mypy_knows_each_result_and_refuses_only_the_wrong_calls(tmp_path, pytestconfig):
    (tmp_path / "program.py").write_text(PROGRAM)
    cache = pytestconfig.cache.mkdir("mypy")
    options = ("--strict", "--follow-imports=silent", f"--cache-dir={cache}")
    done = run(sys.executable, "-m", "mypy", *options, "program.py", env={"MYPYPATH": str(ROOT)})
    refused = {int(line) for line in re.findall(r"program.py:(\d+): error", done.stdout)}
    wrong = {at for at, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert refused == wrong, done.stdout + done.stderr
