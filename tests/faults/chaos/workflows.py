"""The chaos run's workers: `python workflows.py ROLE`."""

import ctypes
import logging
import os
import secrets
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import dtpg
from tests.faults.chaos import bursts, demanding, ledger, placement, sealing

ACCOUNTS = 12
BUSY = "cruncher"
"""The role that no fault is aimed at."""
STEPPER = "stepper"
"""It hosts only `chain` and its activity, since a batch of steps must hold nothing else."""
LINKS = 30
BATCH_SIZE = 8
SCARCE = ("weigh", "stamp")
OVERFULL = "overfull"
HOSTED = {
    STEPPER: {"link"},
    "orchestrator": {"check"},
    "warehouse": {"reserve", "ship", "flaky", "handle", "receipt", "charge", "pool", "terminate"},
    "bank": {"check", *SCARCE},
    BUSY: {"crunch", "hold_gil"},
}
"""Each role's activities that write in the ledger."""
HOSTED["warehouse"] |= placement.ACTIVITIES
IN_CHILDREN = "warehouse"
"""The role that has child processes. It also forks, and no fork may keep one of them alive."""
HOSTED[IN_CHILDREN] |= {"paint", "await_death"}
RETRY = dtpg.RetryPolicy(first_retry_interval=timedelta(milliseconds=20), max_number_of_attempts=3)


def account_id(number):
    return dtpg.EntityInstanceId("account", str(number))


def activity(role, name):
    if name in placement.ACTIVITIES:
        return placement.activity(role, name)

    def run(ctx, value):
        nonce = ledger.note(ctx, role, name, value)
        if name == "flaky" and ctx.attempt == 1:
            raise ConnectionError("on purpose")
        if name in demanding.ACTIVITIES and demanding.ACTIVITIES[name]() == "hung":
            ledger.note(ctx, role, name, "hung")
        return nonce

    async def run_async(ctx, value):
        return run(ctx, value)

    return run_async if name == "ship" else run


def paint(ctx, _):
    nonce = ledger.note(ctx, IN_CHILDREN, "paint")
    time.sleep(0.01)  # so that its worker is often killed while it runs
    return nonce


def await_death(ctx, _):
    """Its first attempt ends only with its process."""
    ledger.note(ctx, IN_CHILDREN, "await_death")
    if ctx.attempt == 1:
        Path(f"{ctx.orchestration_id} {os.getpid()}").touch()
        ctypes.PyDLL(None).sleep(600)  # with the GIL held
    return ctx.attempt


class Slots:
    """Notes in the ledger when more calls or batches run at once than their name may have."""

    def __init__(self, count):
        self.count, self._free = count, threading.Semaphore(count)

    def run(self, ctx, role, name):
        if not self._free.acquire(blocking=False):
            ledger.note(ctx, role, name, OVERFULL)
            return
        time.sleep(0.002)  # so that calls overlap, and faults strike in the middle of a batch
        self._free.release()


def add_scarce_activities(worker, role):
    """`weigh` is a batch activity whose items fail now and then. `stamp` has two slots."""
    device, stamps = Slots(1), Slots(2)

    @worker.batch_activity(max_size=BATCH_SIZE, max_concurrency=device.count)
    def weigh(ctx, ids):
        details = None if len(ids) <= BATCH_SIZE else OVERFULL
        nonces = {
            item.orchestration_id: ledger.note(item, role, "weigh", details) for item in ctx.items
        }
        device.run(ctx.items[0], role, "weigh")
        return [
            ConnectionError("on purpose") if item.attempt == 1 and id_[-1] == "0" else nonces[id_]
            for item, id_ in zip(ctx.items, ids, strict=True)
        ]

    @worker.activity(max_concurrency=stamps.count)
    def stamp(ctx, _):
        stamps.run(ctx, role, "stamp")
        return ledger.note(ctx, role, "stamp")


BOOK = "insert into bookings values (%s, %s)"


def book(ctx, _):
    nonce = secrets.token_hex(6)
    ctx.connection.execute(BOOK, [ctx.orchestration_id, nonce])
    if ctx.attempt == 1 and nonce < "1":
        raise ConnectionError("on purpose, after the write")
    return nonce


async def book_async(ctx, _):
    nonce = secrets.token_hex(6)
    await ctx.connection.execute(BOOK, [ctx.orchestration_id, nonce])
    return nonce


class Account(dtpg.DurableEntity):
    def add(self, amount: int):
        state = self.get_state(dict, {"balance": 0, "operations": 0})
        self.set_state(
            {"balance": state["balance"] + amount, "operations": state["operations"] + 1}
        )

    def read(self):
        return self.get_state(dict, {"balance": 0})["balance"]

    def dawdle(self):
        time.sleep(0.02)  # so that faults often strike in the middle of an entity's turn


async def order(ctx, _):
    reserved = await ctx.call_activity("reserve")
    await ctx.create_timer(timedelta(milliseconds=50))
    packed = await ctx.call_sub_orchestrator("pack")
    paid = await ctx.wait_for_external_event("paid")
    return {"nonces": [reserved, packed, await ctx.call_activity("ship")], "paid": paid}


async def pack(ctx, _):
    return await ctx.call_activity("check")


async def fan(ctx, _):
    calls = [ctx.call_activity(name, retry_policy=RETRY) for name in ("check", "flaky", "ship")]
    return {"nonces": await dtpg.when_all(calls)}


async def render(ctx, _):
    return {"nonces": await dtpg.when_all([ctx.call_activity(paint) for _ in range(2)])}


async def survive(ctx, _):
    attempt = await ctx.call_activity(await_death, retry_policy=RETRY)
    assert attempt == 2


async def parcel(ctx, _):
    weighed = await ctx.call_activity("weigh", input=ctx.instance_id, retry_policy=RETRY)
    return {"nonces": [weighed, await ctx.call_activity("stamp")]}


async def chain(ctx, _):
    nonces = [None]
    for _ in range(LINKS):
        nonces.append(await ctx.call_activity("link", input=nonces[-1]))
    return {"nonces": nonces[1:]}


async def transfer(ctx, spec):
    source, target = account_id(spec["from"]), account_id(spec["to"])
    with await ctx.lock_entities([source, target]):
        before = await ctx.call_entity(source, "read")
        await dtpg.when_all(
            [
                ctx.call_entity(source, "add", -spec["amount"]),
                ctx.call_entity(target, "add", spec["amount"]),
            ]
        )
        is_isolated = await ctx.call_entity(source, "read") == before - spec["amount"]
    return {"nonces": [], "is_isolated": is_isolated}


async def pay(ctx, spec):
    name = "book" if spec["amount"] % 2 else "book_async"
    return {"nonces": [], "booking": await ctx.call_activity(name, retry_policy=RETRY)}


async def tick(ctx, _):
    return {"booking": await ctx.call_activity("book", retry_policy=RETRY)}


async def victim(ctx, spec):
    """Never ends by itself. It is terminated at a random moment, with whatever it holds."""
    children = [ctx.call_sub_orchestrator("order") for _ in range(2)]
    if not ctx.is_replaying:
        time.sleep(0.01)  # noqa: ASYNC251  so that a turn is often under way at that moment
    with await ctx.lock_entities([account_id(spec["from"]), account_id(spec["to"])]):
        await ctx.call_entity(account_id(spec["from"]), "dawdle")
    await dtpg.when_all([*children, ctx.create_timer(timedelta(days=1))])


async def call(ctx, name):
    await ctx.call_activity(name)


async def compute(ctx, _):
    await ctx.call_activity("hold_gil")
    await dtpg.when_all([ctx.call_activity("crunch") for _ in range(100)])


async def drain(ctx, _):
    numbers = [await ctx.wait_for_external_event("number")]
    while numbers:
        await ctx.call_activity("handle", input=numbers)
        numbers = []
        while (wait := ctx.wait_for_external_event("number")).is_complete:
            numbers.append(wait.result)
        wait.cancel()
    if not ctx.is_replaying:
        time.sleep(0.01)  # noqa: ASYNC251  so that an event often comes during the last turn


def mail(ctx, _):
    ctx.call_activity("receipt")


async def family(ctx, mode):
    ctx.call_sub_orchestrator("approval")
    if mode == "stay":
        await ctx.wait_for_external_event("never")
    await ctx.call_sub_orchestrator("pack", instance_id=f"{ctx.instance_id}/pack")


async def approval(ctx, _):
    return await ctx.wait_for_external_event("approve")


OF_THE_LOAD = (
    render,
    order,
    pack,
    fan,
    transfer,
    victim,
    pay,
    parcel,
    placement.placed,
    placement.pinned,
)
OUTSIDE_THE_LOAD = (survive, tick, call, compute, drain, mail, family, approval)
OUTSIDE_THE_LOAD += (sealing.archive, bursts.webhooks, bursts.debounced)


def worker_for(role):
    worker = dtpg.Worker(name=role, drain_timeout=2, max_processes=2)
    for name in HOSTED[role]:
        if name in ("paint", "await_death"):
            worker.add_activity(globals()[name], process=True)
        elif name not in SCARCE:
            worker.add_activity(activity(role, name), name=name)
    if role == "orchestrator":
        for orchestrator in (*OF_THE_LOAD, *OUTSIDE_THE_LOAD):
            worker.add_orchestrator(orchestrator)
    if role == STEPPER:
        worker.add_orchestrator(chain)
    if role == "bank":
        worker.add_entity(Account)
        worker.add_entity(sealing.shelf)
        worker.add_activity(sealing.sign)
        add_scarce_activities(worker, role)
        worker.add_activity(book, transactional=True)
        worker.add_activity(book_async, transactional=True)
    return worker


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("dtpg.activity").setLevel(logging.ERROR)
    worker_for(sys.argv[1]).run()
