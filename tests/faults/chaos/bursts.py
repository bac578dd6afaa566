"""Senders that use `raise_or_start` and `debounce`, just as their instances end and begin."""

from collections import Counter
from datetime import timedelta

WAIT = timedelta(milliseconds=30)
MUST_BE_EMPTY = {
    "a start request that was never carried out": "select target_id from dtpg.start_requests",
    "a promised event that outlived its instance": "select key from dtpg.promised_events",
}
DEBOUNCE_WRONG = "a debounce did not start with its burst's last input"


async def webhooks(ctx, _):
    """It ends without a look at what else has come."""
    await ctx.call_activity("handle", input=[await ctx.wait_for_external_event("number")])


async def debounced(ctx, value):
    return value


def wrong_debounces(db, last_inputs):
    """`last_inputs` has, for each id that a call returned, the input of the last such call."""
    rows = db.execute("select instance_id, output from dtpg.instances where name = 'debounced'")
    found, wanted = Counter(rows.fetchall()), Counter(last_inputs.items())
    return sorted((found - wanted) + (wanted - found), key=str)
