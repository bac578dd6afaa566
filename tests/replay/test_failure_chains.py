"""A failure that climbs through children keeps its root cause, at a bounded cost for each."""


async def chain(ctx, depth):
    if not depth:
        raise ValueError("y" * 7000 + " the root cause")
    await ctx.call_sub_orchestrator(chain, input=depth - 1)


def test_a_deep_failure_keeps_its_root_cause_and_does_not_repeat_it_at_each_level(hub):
    hub.serve(chain)
    details = hub.wait(hub.start(chain, 30)).failure_details
    assert details.message.endswith("the root cause")
    assert len(repr(details)) < 35_000
    while details.inner_failure is not None:
        details = details.inner_failure
    assert details.is_caused_by(ValueError)
