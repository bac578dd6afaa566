from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile

from msgspec.structs import replace

from dtpg.model.exchange import Report, Slots
from dtpg.store.connect import connect
from tests.support.programs import eventually


def names_held(hub):
    return Counter(name for (name,) in hub.rows("select name from dtpg.items where worker_id > 0"))


def test_racing_workers_never_get_the_same_item(direct):
    direct.schedule("Ship", 600)
    workers = [direct.worker(activity=["Ship"]) for _ in range(4)]

    def drain(worker):
        tasks = []
        while claims := worker.claim(worker.cursors("activity", "Ship"), Slots(activity=7)):
            tasks += [claim.task for claim in claims]
        return tasks

    with ThreadPoolExecutor(4) as threads:
        tasks = [task for found in threads.map(drain, workers) for task in found]
    assert sorted(tasks) == list(range(1, 601))


def test_a_claim_skips_a_locked_item_instead_of_waiting(direct, hub):
    direct.schedule("Ship", 2)
    with connect(hub.url) as other, other.transaction():
        other.execute("select from dtpg.work_items where task = 1 for update")
        assert [
            claim.task for claim in direct.worker(activity=["Ship"]).ask("activity", "Ship", 2)
        ] == [2]


def test_a_claim_planned_on_an_empty_table_takes_no_more_than_its_slots(direct, hub):
    worker = direct.worker(activity=["Ship"])
    hub.rows("vacuum analyze")
    for _ in range(10):
        worker.ask("activity", "Ship")
    direct.schedule("Ship", 1000)
    assert len(worker.ask("activity", "Ship", slots=1)) == 1
    assert names_held(hub) == {"Ship": 1}


def test_slots_are_shared_among_names(direct, hub):
    for name, count in [("a", 100), ("b", 100), ("c", 2)]:
        direct.schedule(name, count)
    worker = direct.worker(activity=["a", "b", "c"])
    worker.claim(worker.look(), Slots(activity=12))
    assert names_held(hub) == {"a": 4, "b": 4, "c": 2}


def test_items_of_a_name_go_by_priority_and_then_by_age(direct, hub):
    for priority in (0, -9, 9, 0, 3):
        direct.schedule("Ship", priority=priority)
    worker = direct.worker(activity=["Ship"])
    keys = [worker.claim(worker.look(), Slots(activity=1))[0].key for _ in range(5)]
    assert [key - min(keys) for key in keys] == [2, 4, 0, 3, 1]


def test_running_instances_go_before_new_ones(direct, hub):
    running = direct.schedule("Ship")
    hub.client.schedule_many("parent", [None] * 50)
    hub.client.raise_orchestration_event(running, "go")
    worker = direct.worker(orchestration=["parent"])
    [claim] = worker.claim(worker.look(), Slots(orchestration=1))
    assert claim.key == hub.value("select key from dtpg._instances where instance_id = %s", running)


def test_a_claim_is_bounded_in_bytes_and_resumes_where_it_stopped(direct):
    direct.schedule("Ship", 5, input=f'"{"x" * 3_000_000}"')
    worker = direct.worker(activity=["Ship"])
    [claims] = worker.exchange(wanted=worker.look(), slots=Slots(activity=100)).claims
    assert len(claims.items) < 10_000_000
    rest = worker.claim([replace(claims.cursor, position=claims.resume_at)], Slots(activity=100))
    assert [claim.task for claim in rest] == [4, 5]


def test_instances_are_queued_oldest_first_although_some_already_are(hub):
    hub.client.schedule_many("Order", range(40))
    hub.rows("delete from dtpg.work_items where key % 3 <> 0")
    hub.rows("select dtpg.wake(array(select key from dtpg._instances order by key))")
    queued = hub.rows("select key from dtpg.work_items where key % 3 <> 0 order by position")
    assert len(queued) == 27
    assert queued == sorted(queued)


def test_an_item_whose_instance_was_deleted_by_hand_spoils_no_claim(direct, hub):
    orphaned, _ = direct.schedule("Ship"), direct.schedule("Ship")
    hub.rows("delete from dtpg._instances where instance_id = %s", orphaned)
    assert len(direct.worker(activity=["Ship"]).ask("activity", "Ship", 2)) == 1


def test_only_work_that_is_left_for_others_is_announced(direct, hub):
    direct.schedule("Ship", 2)
    listener = direct.worker(orchestration=["parent"])
    listener.session.listen([*listener.lease.channels, "marker"])
    shipper = direct.worker(activity=["Ship"], orchestration=["parent"])
    first, _ = shipper.ask("activity", "Ship", 2)

    def heard():
        hub.rows("notify marker")
        channels = []
        for channel, _ in listener.session.notifications(10):
            if channel == "marker":
                return channels
            channels.append(channel)
        raise AssertionError("the marker never came")

    reply = shipper.exchange(results=[first], slots=Slots(orchestration=5))
    assert heard() == []
    shipper.exchange(releases=[Report(first.key, 0, 0, reply.token)])
    assert heard() == list(listener.lease.channels)


def test_queues_that_open_transactions_added_twice_are_all_served(direct, hub):
    with connect(hub.url) as kept, connect(hub.url) as undone:
        for caller in (undone, kept):
            caller.execute("begin; select dtpg.start_orchestration('Order')")
        hub.start("Order")
        kept.execute("commit")
        undone.execute("rollback")
    assert (hub.count("queues"), hub.route("orchestration", "Order").pending) == (2, 2)
    worker = direct.worker(orchestration=["Order"])
    assert len(worker.claim(worker.look(), Slots(orchestration=5))) == 2


def test_a_start_is_announced_only_while_a_client_listens_for_starts(direct, hub):
    listener = direct.worker().session
    listener.listen(["dtpg_started", "marker"])

    def is_announced():
        direct.schedule("Ship")
        hub.rows("notify marker")
        channels = (channel for channel, _ in listener.notifications(10))
        return list(takewhile(lambda channel: channel != "marker", channels)) != []

    assert not is_announced()
    hub.client.wait_for_orchestration_start(direct.schedule("Ship"))
    assert eventually(is_announced)


def test_a_cursor_of_a_deleted_queue_is_announced_to_nobody(hub):
    collected = hub.value(
        """select current_setting('dtpg.notifications')
           from set_config('dtpg.notifications', ';', true) opened,
           lateral dtpg.announce(array[(length(opened), 1)::dtpg.queue_cursor])"""
    )
    assert collected == ";"
