"""Only the database's clock counts, however far a worker's own is from it."""

import threading
from datetime import datetime, timedelta, timezone

import pytest

from tests.support.programs import eventually

INDIA = timezone(timedelta(hours=5, minutes=30))
DELAY = timedelta(milliseconds=300)


@pytest.fixture(autouse=True, params=[-5, 5], ids=["worker ahead", "worker behind"])
def _skew(request, hub):
    hub.rows(
        "create or replace function dtpg.now() returns timestamptz language sql stable "
        f"as $$ select statement_timestamp() + interval '{request.param} minutes' $$"
    )
    database = hub.value("select current_database()")
    hub.rows(f"alter database {database} set timezone = 'America/St_Johns'")


def test_a_timer_is_neither_early_nor_late_by_the_skew(hub):
    def database_time(ctx, _):
        return hub.value("select dtpg.now()")

    async def sleep_twice(ctx, _) -> list[datetime]:
        times = [ctx.current_utc_datetime]
        for fire_at in ((times[0] + DELAY).astimezone(INDIA), DELAY):
            await ctx.create_timer(fire_at)
            times += [ctx.current_utc_datetime, await ctx.call_activity(database_time)]
        return times

    hub.serve(sleep_twice, activities=[database_time])
    before = hub.now
    began, *woke = map(datetime.fromisoformat, hub.output(hub.start(sleep_twice)))
    assert before <= began
    assert min(woke[:2]) >= began + DELAY
    assert min(woke[2:]) >= began + 2 * DELAY
    assert max(woke) < before + timedelta(minutes=1)


def test_no_live_lease_is_taken_over(hub):
    runs, release = [], threading.Event()

    def work(ctx, _):
        runs.append(ctx.attempt)
        release.wait()

    async def flow(ctx, _):
        await ctx.call_activity(work)

    for _ in range(2):
        hub.serve(flow, activities=[work])
    instance_id = hub.start(flow)
    eventually(lambda: runs)
    leases = hub.rows("select worker_id from dtpg._workers order by 1")

    # A worker reaps only once its own heartbeat has been steady for a while.
    hub.rows("update dtpg._workers set steady_since = steady_since - interval '1 hour'")
    since = hub.now
    eventually(lambda: not hub.rows("select from dtpg._workers where seen_at <= %s", since))
    hub.rows("select dtpg.reap()")
    assert hub.rows("select worker_id from dtpg._workers order by 1") == leases
    assert all(since < found.last_seen_at <= hub.now for found in hub.client.workers())
    release.set()
    hub.output(instance_id)
    assert runs == [1]
