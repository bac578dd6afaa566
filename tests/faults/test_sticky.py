import random
import time

import dtpg
from dtpg.store.connect import connect


def test_held_instances_lose_and_repeat_nothing_under_locks_suspensions_and_cuts(hub):
    def account(ctx, amount):
        ctx.set_state(ctx.get_state(int, 0) + amount)

    def own(ctx, i):
        return i

    def other(ctx, i):
        return i

    async def child(ctx, i):
        return await ctx.call_activity("other", input=i)

    async def flow(ctx, n):
        entity, total = dtpg.EntityInstanceId("account", str(n % 5)), 0
        for i in range(25):
            ctx.signal_entity(entity, "add", 1)
            total += sum(
                await dtpg.when_all(
                    [
                        ctx.call_activity("own", input=i),
                        ctx.call_activity("other", input=i),
                        ctx.call_sub_orchestrator("child", input=i),
                    ]
                )
            )
            await ctx.call_entity(entity, "add", 1)
        return total

    for _ in range(2):
        hub.serve(flow, child, activities=[own])
    hub.serve(activities=[other], entities=[account])
    ids, chance = hub.client.schedule_many(flow, range(50)), random.Random(1)
    ends = time.monotonic() + 3
    with connect(hub.url) as operator:
        while time.monotonic() < ends:
            for _ in range(10):
                hub.client.suspend_orchestration(chosen := chance.choice(ids))
                hub.client.resume_orchestration(chosen)
            with operator.transaction():
                query = "select from dtpg._instances where instance_id = %s for update"
                operator.execute(query, [chance.choice(ids)], prepare=False)
                time.sleep(chance.choice([0.05, 0.05, 1.3]))
                if chance.random() < 0.4:
                    hub.rows(
                        "select pg_terminate_backend(pid) from (select pid from pg_stat_activity "
                        "where application_name = 'dtpg worker' and datname = current_database() "
                        "order by random() limit 1) p"
                    )
    assert {state.get_output() for state in hub.client.wait_for_many(ids, timeout=90)} == {900}
    balances = [hub.client.get_entity(dtpg.EntityInstanceId("account", str(n))) for n in range(5)]
    assert [found.get_state(int) for found in balances] == [500] * 5
    hub.settle()
    assert (hub.count("work_items"), hub.count("inbox"), hub.count("sends")) == (0, 0, 0)
