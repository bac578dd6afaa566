from dtpg.model.exchange import Slots


def test_activities_and_children_inherit_a_priority_unless_given_one(hub):
    async def child(ctx, _):
        await ctx.call_activity("of the child")

    async def parent(ctx, _):
        ctx.call_activity("inherited")
        ctx.call_activity("given", priority=0)
        await ctx.call_sub_orchestrator(child)

    hub.serve(parent, child)
    hub.start(parent, priority=7)
    hub.settle()
    priorities = dict(hub.rows("select name, priority from dtpg.items"))
    assert priorities == {"inherited": 7, "given": 0, "of the child": 7}


def test_a_limit_lets_the_highest_priority_through_first(hub):
    order = []

    def note(ctx, priority):
        order.append(priority)

    async def flow(ctx, priority):
        await ctx.call_activity(note, input=priority)

    hub.client.set_limit("activity", note, concurrency=0)
    hub.serve(flow, activities=[note])
    ids = [hub.start(flow, priority, priority=priority) for priority in (0, -9, 9, 3, 0)]
    hub.settle()
    hub.client.set_limit("activity", note, concurrency=1)
    hub.client.wait_for_many(ids)
    assert order == [9, 3, 0, 0, -9]


def test_an_urgent_item_overtakes_a_backlog_at_no_extra_pages(hub, direct):
    worker = direct.worker(activity=["ship"])

    def pages_of_an_urgent_claim():
        urgent = direct.schedule("ship", priority=9)
        pages = worker.buffers(wanted=worker.look(), slots=Slots(activity=1))
        assert [wait.state for wait in hub.state(urgent).waiting_on] == ["running"]
        return pages

    direct.schedule("ship", 10)
    pages_of_an_urgent_claim()  # makes the plans
    few = pages_of_an_urgent_claim()
    direct.schedule("ship", 30_000)
    assert pages_of_an_urgent_claim() <= few + 12  # the indexes are a level or two deeper
