import asyncio
import threading
import time
from datetime import timedelta

import dtpg
from dtpg.worker.scheduler.heartbeat import Heartbeat
from dtpg.worker.scheduler.listener import Listener
from tests.support.programs import eventually


async def flow(ctx, value):
    return await ctx.call_activity("work", input=value)


def test_an_application_that_ends_its_event_loop_fails_no_activity(hub):
    async def application():
        is_running = asyncio.Event()

        async def work(ctx, value):
            is_running.set()
            await asyncio.sleep(0.5)
            return value

        worker = dtpg.Worker(hub.url)
        worker.add_activity(work)
        application.serving = asyncio.create_task(worker.serve())
        await is_running.wait()
        # It returns, as on Ctrl-C, and asyncio.run cancels every task that is left.

    hub.serve(flow)
    instance_id = hub.start(flow, 7)
    asyncio.run(application())
    replacement = dtpg.Worker()
    replacement.add_activity(lambda ctx, value: value, name="work")
    hub.host(replacement)
    assert hub.output(instance_id) == 7


def test_a_short_lived_worker_stays_to_take_over_a_dead_workers_item(hub, direct, monkeypatch):
    # No notification says that the item is back in the queue, and a heartbeat's news comes late.
    take_in = Heartbeat._take_in
    monkeypatch.setattr(Heartbeat, "_take_in", lambda *beat: time.sleep(0.4) or take_in(*beat))
    monkeypatch.setattr(Listener, "hear", lambda *_: None)
    direct.schedule("work")
    dead = direct.worker(activity=["work"])
    assert dead.ask("activity", "work")
    dead.session.close()
    direct.silence(dead, timedelta(hours=1))
    ran = []
    job = dtpg.Worker(hub.url)
    job.add_activity(lambda ctx, value: ran.append(value), name="work")
    job.run(idle_timeout=0.2)
    assert ran


def test_long_activities_that_outlived_two_workers_do_not_stop_all_other_work(hub, direct):
    direct.schedule("work", 20)
    for _ in range(2):  # killed for some other reason, as a node that is reclaimed
        dead = direct.worker(activity=["work"])
        assert len(dead.ask("activity", "work", slots=20)) == 20
        direct.silence(dead)
        direct.reap()
    running, release = [], threading.Event()

    def work(ctx, _):
        running.append(ctx.task_id)
        release.wait()

    async def other(ctx, _):
        return "done"

    hub.serve(other, activities=[work])
    eventually(lambda: running)
    try:
        assert hub.output(hub.start(other)) == "done"
        eventually(lambda: len(running) == 20)
    finally:
        release.set()
