"""Work that requires a label, and work that is pinned to a worker.

Each role's veteran has the label `site=old`, and the worker that is killed now and then `site=new`.
"""

import os
from datetime import timedelta

import dtpg
from tests.faults.chaos import ledger

SITES = ("old", "new")
ACTIVITIES = {"stage", "consume"}
MUST_BE_EMPTY = {"a pin that outlived its activity": "select * from dtpg.pins"}


def own_site():
    return os.environ.get("DTPG_LABELS", "").removeprefix("site=")


def activity(role, name):
    def run(ctx, wanted):
        place = {"site": own_site(), "pid": os.getpid()}
        ledger.note(ctx, role, name, {"wanted": wanted, "place": place})
        return place

    return run


async def placed(ctx, site):
    """It is started with a requirement for that site."""
    if own_site() not in (site, ""):  # the checker, which has no label, replays it too
        raise AssertionError(f"A turn for {site} ran in {own_site()}.")
    await ctx.call_activity("stage", input={"site": site})
    await ctx.call_sub_orchestrator(pinned, input=site)
    return {"nonces": []}


async def pinned(ctx, site):
    while True:
        place = await (staged := ctx.call_activity("stage", input={"site": site}))
        await ctx.create_timer(timedelta(seconds=1))  # so that faults often strike between the two
        try:
            return await ctx.map("consume", [place] * 2, max_concurrency=1, same_worker_as=staged)
        except dtpg.WorkerLostError:
            continue


def misplaced(runs):
    """Those that ran where their label or their pin did not allow."""
    return [
        run
        for run in runs
        if run.name in ACTIVITIES
        and not run.details["wanted"].items() <= run.details["place"].items()
    ]
