"""`dtpg show` and the dashboard tell the same story of an instance's steps."""

import re
import threading
from datetime import timedelta

from typer.testing import CliRunner

from dtpg.cli import app
from tests.dashboard.conftest import words
from tests.support.programs import eventually

STATES = "completed|failed|cancelled|abandoned|received|sent|waiting|running"


def test_both_timelines_call_a_task_cancelled_only_once_it_has_been_dropped(hub, visitor):
    has_begun, may_end = threading.Event(), threading.Event()

    def stubborn(ctx, _):
        has_begun.set()
        may_end.wait()

    def declined(ctx, _):
        raise ValueError

    async def flow(ctx, _):
        tasks = [ctx.call_activity(name) for name in ("stubborn", "unhosted", "declined")]
        timer = ctx.create_timer(timedelta(days=1))
        await ctx.wait_for_external_event("cancel")
        for task in (*tasks[:2], timer):
            task.cancel()
        await ctx.wait_for_external_event("never")

    def states_in(text):
        names = ("stubborn", "unhosted", "declined", "timer")
        return [re.search(rf"{name} .*?\b({STATES})\b(?!\.)", text.lower())[1] for name in names]

    def shown():
        return states_in(CliRunner().invoke(app, ["show", "a", "--database-url", hub.url]).stdout)

    def on_the_page():
        return states_in(words(visitor.page("/instance", id="a"), "timeline"))

    hub.serve(flow, activities=[stubborn, declined])
    hub.start(flow, instance_id="a")
    try:
        eventually(has_begun.is_set)
        hub.client.raise_orchestration_event("a", "cancel")
        eventually(lambda: shown()[1:] == ["cancelled", "failed", "cancelled"])
        # Only the dashboard reads the work item, which tells running from waiting.
        assert shown()[0] == "waiting"
        assert on_the_page() == ["running", "cancelled", "failed", "cancelled"]
    finally:
        may_end.set()
    eventually(lambda: shown()[0] == "completed")
    assert shown() == on_the_page() == ["completed", "cancelled", "failed", "cancelled"]
