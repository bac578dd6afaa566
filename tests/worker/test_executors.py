import json

from dtpg.worker.activities.attempts import HANDED_BACK, Ending, Outcome
from dtpg.worker.local import LocalParts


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
