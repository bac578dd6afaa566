"""A schedule's `overlap` takes account of every live run, not only of the last."""

from datetime import timedelta

import pytest

HOUR = timedelta(hours=1)


async def nightly(ctx, _):
    await ctx.wait_for_external_event("done")


@pytest.mark.parametrize(
    ("overlap", "statuses"),
    [
        ("skip", ["running", "completed"]),
        ("terminate", ["terminated", "completed", "running"]),
    ],
)
def test_a_triggered_run_does_not_hide_a_live_tick(hub, overlap, statuses):
    hub.serve(nightly)
    hub.client.create_schedule("s", nightly, interval=HOUR, overlap=overlap)
    hub.advance(1.5 * HOUR)
    triggered = hub.client.trigger_schedule("s")
    hub.client.raise_orchestration_event(triggered, "done")
    hub.wait(triggered)
    hub.advance(HOUR)
    found = hub.rows("select status from dtpg.instances order by created_at")
    assert [status for (status,) in found] == statuses
