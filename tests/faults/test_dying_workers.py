import signal
import threading
from datetime import timedelta

import pytest

import dtpg
from dtpg.model.exchange import Batch, Slots
from dtpg.store.scheduler import as_json
from tests.support.fleet import expire
from tests.support.programs import eventually

# The process that has SLOW set stops in the middle of each kind of work until it is told to go on.
EVERY_KIND = """
def pause(kind):
    if os.environ.get("SLOW") == kind:
        note("paused")
        wait_for_file("go on")
        note("went on")
    return os.environ["WHO"]

@worker.activity
def activity(ctx, _):
    return pause("activity")

@worker.entity
def entity(ctx, _):
    ctx.set_state([*ctx.get_state(list, []), pause("entity")])
    return ctx.get_state()[-1]

@worker.orchestrator
async def flow(ctx, kind):
    if kind == "activity":
        who = await ctx.call_activity(activity)
    elif kind == "entity":
        who = await ctx.call_entity(dtpg.EntityInstanceId("entity", "1"), "add")
    else:
        who = pause("orchestration")
    ctx.set_custom_status(who)
    await ctx.wait_for_external_event("end")
    return who
"""


@pytest.mark.parametrize("kind", ["activity", "orchestration", "entity"])
def test_a_frozen_worker_loses_its_lease_and_its_late_result_is_discarded(hub, fleet, kind):
    frozen = fleet.start(EVERY_KIND, env={"SLOW": kind, "WHO": "late"})
    instance_id = hub.start("flow", kind)
    eventually(fleet.ledger)
    frozen.send_signal(signal.SIGSTOP)
    expire(hub, frozen)
    successor = fleet.start(EVERY_KIND, env={"WHO": "successor"})
    hub.waiting_for(instance_id, "event")
    recorded = hub.events(instance_id)

    fleet.touch("go on")
    frozen.send_signal(signal.SIGCONT)
    eventually(lambda: "went on" in fleet.ledger() and "registers anew" in frozen.log())
    frozen.terminate()  # so that all that it has to report is reported
    assert frozen.wait(20) == 0
    assert successor.poll() is None
    assert hub.events(instance_id) == recorded
    assert hub.state(instance_id).get_custom_status() == "successor"
    assert hub.rows("select state::text from dtpg.entities") == [('["successor"]',)] * (
        kind == "entity"
    )


def test_a_worker_frozen_while_its_reply_is_sent_holds_no_lock(hub, direct):
    direct.schedule("Ship", input=f'"{"x" * 8_000_000}"')
    frozen = direct.worker(activity=["Ship"])
    batch = as_json(Batch(wanted=frozen.look(), slots=Slots(activity=1)))
    # Sent, and its reply never read: far more than a socket holds.
    frozen.session._connection.pgconn.send_query(
        f"call dtpg.exchange({frozen.lease.worker_id}, 1, '{batch}', null)".encode()
    )
    eventually(lambda: hub.route("activity", "Ship").running)
    direct.silence(frozen)
    direct.reap()
    assert len(direct.worker(activity=["Ship"]).ask("activity", "Ship")) == 1


def test_a_killed_workers_item_moves_to_one_that_has_only_just_started(hub, fleet):
    killed = fleet.start(
        EVERY_KIND, env={"SLOW": "activity", "WHO": "killed"}, options="name='same'"
    )
    instance_id = hub.start("flow", "activity")
    eventually(fleet.ledger)
    killed.kill()
    fleet.start(EVERY_KIND, env={"WHO": "successor"}, options="name='same'")
    hub.client.raise_orchestration_event(instance_id, "end")
    assert hub.output(instance_id) == "successor"  # long before the minute of a silent host


def test_activities_that_block_their_threads_and_their_event_loop_keep_their_lease(hub):
    release, began = threading.Event(), []

    def blocking(ctx, _):
        began.append("thread")
        release.wait()

    async def blocking_the_loop(ctx, _):
        began.append("loop")
        release.wait()

    async def flow(ctx, _):
        await dtpg.when_all([ctx.call_activity(blocking), ctx.call_activity(blocking_the_loop)])

    hub.serve(flow, activities=[blocking, blocking_the_loop], max_activities=2)
    instance_id = hub.start(flow)
    eventually(lambda: len(began) == 2)
    for _ in range(3):  # each time, only a new heartbeat saves it from a lease that is nearly over
        hub.rows("update dtpg._workers set seen_at = seen_at - %s", timedelta(seconds=50))
        eventually(lambda: hub.client.workers()[0].live)
        hub.rows("select dtpg.reap()")
    release.set()
    hub.output(instance_id)
    assert sorted(began) == ["loop", "thread"]


def test_an_item_that_kills_its_workers_fails_as_poison_and_those_beside_it_complete(hub, fleet):
    code = """
        @worker.activity
        def work(ctx, i):
            note(i)
            time.sleep(0.1 if i == 2 else 0.2)
            if i == 2:
                os._exit(9)
            return ctx.attempt
        """

    async def flow(ctx, i):
        retry = dtpg.RetryPolicy(first_retry_interval=timedelta(0), max_number_of_attempts=9)
        return await ctx.call_activity("work", input=i, retry_policy=retry)

    hub.serve(flow)
    ids = hub.client.schedule_many(flow, range(4))
    eventually(lambda: hub.value("select dtpg.demand('activity', 'work')") == 4)
    for _ in range(5):
        process = fleet.start(code, wait=False)
        assert process.wait(30) == 9
        expire(hub, process)
    fleet.start(code)

    states = hub.client.wait_for_many(ids)
    assert states.pop(2).failure_details.inner_failure.is_caused_by(dtpg.PoisonError)
    assert [state.get_output() for state in states] == [1, 1, 1]
    assert fleet.ledger().count("2") == 5
