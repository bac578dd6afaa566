import threading
from itertools import product

import msgspec
import pytest

import dtpg
from dtpg.model.exchange import Batch, BatchRoom, Call, Cursor, SlotGroup, Slots, Turn
from dtpg.worker.ledger import Capacity, Room
from dtpg.worker.scheduler.cursors import Cursors
from dtpg.worker.scheduler.planner import SlotPlanner
from tests.support.programs import eventually


async def fan(ctx, calls):
    return await dtpg.when_all([ctx.call_activity(name, input=i) for i, name in enumerate(calls)])


def echo(ctx, value):
    return value


@pytest.mark.parametrize("together", [False, True])
def test_a_worker_claims_no_more_of_a_name_than_its_slots_and_runs_the_others(hub, together):
    release, running, most = threading.Event(), set(), []

    def scarce(ctx, i):
        running.add(i)
        most.append(len(running))
        release.wait()
        running.remove(i)
        return i

    worker = dtpg.Worker()
    worker.add_activity(scarce, max_concurrency=2)
    worker.add_activity(echo)
    if together:
        worker.add_orchestrator(fan)
    else:
        hub.serve(fan)
    hub.host(worker)
    instance_id = hub.start(fan, ["scarce"] * 30)
    eventually(lambda: len(running) == 2)

    assert hub.run(fan, ["echo"] * 200) == list(range(200))
    route = hub.route("activity", "scarce")
    release.set()
    assert (route.running, route.pending) == (2, 28)
    assert hub.output(instance_id) == list(range(30))
    assert max(most) == 2


def test_a_claim_keeps_within_every_group_of_a_name(direct, hub):
    names = ["a", "b", "c", "free"]
    for name in names:
        direct.schedule(name, 2)
        direct.schedule(name, 20, priority=1)
    worker = direct.worker(activity=names)
    wanted = [cursor for name in names for cursor in worker.cursors("activity", name)]
    groups = [SlotGroup(["a", "b", "c"], 5), SlotGroup(["a"], 2)]
    worker.claim(wanted, Slots(activity=20, groups=groups))
    assert [hub.route("activity", name).running for name in names] == [2, 3, 0, 15]


def test_the_worker_counts_slots_as_the_scheduler_does(hub):
    query = """
        select dtpg.items_that_fit(given, 'activity', 'a', 4), used,
               (slots #> '{groups,0,slots}')::int, (slots #> '{batches,a,spare}')::int
        from cast(%s as jsonb) given, dtpg.use_slots(given, 'activity', 'a', %s)"""
    for names, in_group, spare, items in product((["a"], ["b"]), (0, 2, 9), (None, 0, 2), (1, 6)):
        batches = {} if spare is None else {"a": BatchRoom(size=3, spare=spare, most=13)}
        slots = Slots(activity=4, groups=[SlotGroup(names, in_group)], batches=batches)
        given, fitting = msgspec.json.encode(slots).decode(), slots.items_that_fit("a", 4)
        for _ in range(items):
            slots.use("a")
        spare_left = batches["a"].spare if batches else None
        counted = (fitting, 4 - slots.activity, slots.groups[0].slots, spare_left)
        assert hub.rows(query, given, items) == [counted]


def test_the_backlog_of_full_names_costs_the_others_neither_eagerness_nor_their_turn():
    full = [f"full {i}" for i in range(50)]
    cursors = Cursors()
    planner = SlotPlanner({"activity": {name: [] for name in [*full, "free"]}}, cursors, [])
    for queue, name in enumerate(full):
        cursors.add(Cursor(queue, 0, "activity", name, False, False))

    def ask():
        batch = Batch(turns=[Turn(calls=[Call(1, "full 0", ""), Call(2, "free", "")])])
        free = Capacity(9, 9, 9, {"scarce": SlotGroup(full, 0)})
        planner.ask(batch, free, Room([], 1, {}), 0, False, 0.0)
        return [call.eager for call in batch.turns[0].calls], [c.name for c in batch.wanted]

    assert ask() == ([False, True], [])
    cursors.add(Cursor(99, 0, "activity", "free", False, False))
    assert ask() == ([False, False], ["free"])


@pytest.mark.parametrize("slots", [0, -1, 1.5, "2", True])
def test_a_bad_number_of_slots_is_refused(slots):
    with pytest.raises(dtpg.ConfigurationError, match=r"max_concurrency is .* from 1 to"):
        dtpg.Worker().add_activity(echo, max_concurrency=slots)


def test_the_versions_of_a_name_must_agree_on_its_slots():
    worker = dtpg.Worker()
    worker.add_activity(lambda ctx, _: 1, name="work", version="1", max_concurrency=2)
    with pytest.raises(dtpg.ConfigurationError, match="same max_concurrency, not 2 and None"):
        worker.add_activity(lambda ctx, _: 2, name="work", version="2")
