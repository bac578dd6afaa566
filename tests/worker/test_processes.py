import signal

import dtpg
from tests.support import ROOT
from tests.support.programs import eventually

ORDER = {"item": "kettle", "quantity": 1}

SLOW = """
@worker.activity
def work(ctx, name):
    note("began", name, ctx.attempt)
    wait_for_file(name)
    return os.getpid()
"""


async def fan(ctx, names):
    return await dtpg.when_all([ctx.call_activity("work", input=name) for name in names])


def test_an_order_runs_across_three_processes_and_waits_for_the_shipper(hub, fleet):
    orchestrator, validator = (
        fleet.run(ROOT / f"workers/{n}.py") for n in ("orchestrator", "validator")
    )
    order = hub.start("OrderProcessingOrchestration", ORDER)
    assert hub.waiting_for(order, "activity", "ShipOrder").live_workers == 0
    assert hub.state(order).runtime_status is dtpg.OrchestrationStatus.RUNNING

    shipper = fleet.run(ROOT / "workers/shipper.py")
    hub.output(order)
    pids = {found.worker_id: found.pid for found in hub.client.workers()}
    ran = [pids[event.worker_id] for event in hub.events(order, dtpg.TaskCompletedEvent)]
    turned = {pids[event.worker_id] for event in hub.events(order, dtpg.OrchestratorStartedEvent)}
    assert (turned, ran) == ({orchestrator.pid}, [validator.pid, shipper.pid])


def test_an_order_survives_workers_that_are_killed_in_the_middle_of_it(hub, fleet):
    orchestrator = fleet.run(ROOT / "workers/orchestrator.py")
    fleet.run(ROOT / "workers/validator.py")
    stuck = fleet.start("""
        @worker.activity(name="ShipOrder")
        def ship(ctx, order):
            note("shipping")
            wait_for_file("never")
        """)
    order = hub.start("OrderProcessingOrchestration", ORDER)
    eventually(fleet.ledger)
    orchestrator.kill()
    stuck.kill()

    for name in ("orchestrator", "shipper"):
        fleet.run(ROOT / f"workers/{name}.py", wait=False)

    def has_ended():
        # A worker takes over only after five seconds of heartbeats, which tests/faults waits out.
        hub.rows("update dtpg._workers set steady_since = steady_since - interval '5 seconds'")
        return hub.state(order).runtime_status is not dtpg.OrchestrationStatus.RUNNING

    eventually(has_ended)
    hub.output(order)
    assert [event.worker for event in hub.events(order, dtpg.TaskCompletedEvent)] == [
        "validator",
        "shipper",
    ]


def test_sigterm_lets_short_work_finish_and_hands_long_work_on_with_no_attempt_spent(hub, fleet):
    hub.serve(fan)
    leaving = fleet.start(SLOW, options="drain_timeout=1.5")
    instance_id = hub.start(fan, ["short", "long"])
    eventually(lambda: len(fleet.ledger()) == 2)
    leaving.send_signal(signal.SIGTERM)
    eventually(lambda: "is finishing" in leaving.log())
    fleet.touch("short")
    unclaimed = hub.start(fan, ["short"])
    assert leaving.wait(15) == 0
    hub.waiting_for(unclaimed, "activity")
    assert hub.route("activity", "work").pending == 2

    fleet.touch("long")
    successor = fleet.start(SLOW)
    assert hub.output(instance_id) == [leaving.pid, successor.pid]
    assert hub.output(unclaimed) == [successor.pid]
    assert fleet.ledger().count("began long 1") == 2


def test_a_second_signal_ends_the_drain(hub, fleet):
    hub.serve(fan)
    leaving = fleet.start(SLOW, options="drain_timeout=600")
    hub.start(fan, ["long"])
    eventually(fleet.ledger)
    leaving.send_signal(signal.SIGINT)
    eventually(lambda: "is finishing" in leaving.log())
    leaving.send_signal(signal.SIGINT)
    assert leaving.wait(15) == 0
    assert hub.route("activity", "work").pending == 1
