"""A sticky turn's only activity has no work item, and is as safe and as visible as any other."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import dtpg
from dtpg.model.exchange import Call, Report, Turn
from dtpg.store import scheduler
from dtpg.store.connect import connect
from tests.support.programs import eventually


class Held:
    """An instance whose worker has just called its first activity eagerly."""

    def __init__(self, direct, **call):
        self.hub = direct.hub
        self.worker = direct.worker(orchestration=["Order"], activity=["Ship"])
        self.id = self.hub.start("Order")
        [self.claim] = self.worker.ask("orchestration", "Order")
        self.turns, self.running = 0, None
        self.step(**call)

    def next_turn(self, name="Ship", **call):
        calls = [Call(self.turns + 1, name, "", "1", eager=True, **call)]
        folded = [self.running] if self.running else []
        key, token = self.claim.key, self.claim.token
        return Turn(key, token, 0, "[]", self.turns, sticky=True, folded=folded, calls=calls)

    def step(self, **call):
        reply = self.worker.exchange(turns=[self.next_turn(**call)])
        if not reply.rejected:
            self.turns += 1
            self.running = Report(self.claim.key, 1, self.turns, reply.token)
        return reply

    def activity_items(self):
        return self.hub.rows("select task, worker_id, token from dtpg.work_items where task > 0")

    def as_item(self):
        return [(self.running.task, self.worker.lease.worker_id, self.running.token)]


@pytest.fixture
def held(direct):
    return Held(direct)


def test_steps_need_no_work_items_and_show_as_running(held, hub):
    for _ in range(3):
        assert held.step().rejected is None
    assert (held.activity_items(), hub.count("history")) == ([], 4)
    assert hub.route("activity", "Ship").running == 1
    assert hub.value("select dtpg.demand('activity', 'Ship')") == 1
    assert hub.waiting_for(held.id, "activity", "Ship").state == "running"
    assert held.worker.beat(running=[held.running]).unwanted is None


def test_a_step_counts_once(held, hub):
    turn = held.next_turn()
    assert held.worker.exchange(turns=[turn]).rejected is None
    assert held.worker.exchange(turns=[turn]).rejected == [(turn.key, turn.token)]
    assert hub.count("history") == 2


def test_another_worker_cannot_take_the_step(held, direct, hub):
    other = direct.worker(orchestration=["Order"], activity=["Ship"])
    assert other.exchange(turns=[held.next_turn()]).rejected
    assert hub.count("history") == 1


def test_a_step_cannot_run_an_activity_that_its_worker_did_not_declare(held, hub):
    assert held.step(name="Bill").refused == [(held.claim.key, 2)]
    assert (hub.route("activity", "Bill").pending, hub.route("activity", "Ship").running) == (1, 0)


def test_a_step_brings_the_mail_that_has_come(held, hub):
    hub.client.raise_orchestration_event(held.id, "stop")
    reply = held.step()
    assert (reply.rejected, [message.name for message in reply.mail]) == (None, ["stop"])


def test_one_lost_instance_spoils_no_other_step(held, direct, hub):
    hub.start("Order")
    [claim] = held.worker.ask("orchestration", "Order")
    calls = [Call(1, "Ship", "", eager=True)]
    first = Report(claim.key, 1, 1, held.worker.turn(claim, sticky=True, calls=calls).token)
    hub.client.terminate_orchestration(held.id)
    calls = [Call(2, "Ship", "", eager=True)]
    second = Turn(claim.key, claim.token, 0, "[]", 1, sticky=True, folded=[first], calls=calls)
    reply = held.worker.exchange(turns=[second, held.next_turn()])
    assert reply.rejected == [(held.claim.key, held.claim.token)]
    assert hub.rows("select key, task from dtpg.items where task > 0") == [(claim.key, 2)]


SPILLING = {
    "hold ends": lambda held: held.worker.turn(held.claim),
    "instance is released": lambda held: held.worker.exchange(releases=[held.claim]),
    "instance stalls": lambda held: held.worker.exchange(stalls=[held.claim]),
    "progress": lambda held: held.worker.exchange(heartbeats=[held.running]),
    "suspension": lambda held: held.hub.client.suspend_orchestration(held.id),
    "limit": lambda held: held.hub.client.set_limit("activity", "Ship", concurrency=1),
    "lost reply": lambda held: scheduler.reconcile(
        held.worker.session, held.worker.lease, [held.running]
    ),
}


@pytest.mark.parametrize("event", SPILLING)
def test_it_gets_a_work_item_that_keeps_its_claim(held, direct, event):
    SPILLING[event](held)
    assert held.activity_items() == held.as_item()
    held.worker.complete(held.running, "shipped")
    assert (direct.results(), held.hub.route("activity", "Ship").running) == (["shipped"], 0)


def test_its_result_can_still_be_folded_once_it_has_a_work_item(held):
    held.worker.exchange(heartbeats=[held.running])
    assert held.step().rejected is None
    assert held.activity_items() == []


@pytest.mark.parametrize("how", ["dies", "leaves", "never heard of it"])
def test_it_goes_to_another_worker_with_its_input_and_priority(direct, hub, how):
    held = Held(direct, priority=5)
    if how == "dies":
        direct.silence(held.worker)
        direct.reap()
    elif how == "leaves":
        scheduler.unregister(held.worker.session, held.worker.lease)
    else:
        scheduler.reconcile(held.worker.session, held.worker.lease, [])
    [claim] = direct.worker(activity=["Ship"]).ask("activity", "Ship", 5)
    assert claim.task == 1
    query = """select input, priority, deaths from dtpg.work_items
               join dtpg.queues on id = queue_id where task = 1"""
    assert hub.rows(query) == [("1", 5, int(how == "dies"))]


@pytest.mark.parametrize("how", ["dies", "never heard of it"])
def test_it_is_given_back_once_its_locked_instance_is_free(held, direct, hub, how):
    with connect(hub.url) as other, other.transaction():
        other.execute("select from dtpg._instances for update")
        if how == "dies":
            direct.silence(held.worker)
            direct.reap()
        else:
            skipped = scheduler.reconcile(held.worker.session, held.worker.lease, [])
    if how == "dies":
        direct.reap()
    else:
        held.worker.exchange(releases=skipped)
    assert hub.rows("select task, worker_id from dtpg.items order by 1") == [(0, None), (1, None)]


def test_a_new_limit_that_waits_for_its_instance_holds_up_no_worker(held, direct, hub):
    with connect(hub.url) as other, ThreadPoolExecutor(1) as thread:
        with other.transaction():
            other.execute("select from dtpg._instances for update")
            setting = thread.submit(hub.client.set_limit, "activity", "Ship", concurrency=1)
            waiting = """select from pg_stat_activity where datname = current_database()
                         and wait_event in ('transactionid', 'PgSleep')"""
            eventually(lambda: hub.rows(waiting))
            held.worker.exchange(maintain=True)
            direct.worker(activity=["Ship"])
        setting.result()
    assert hub.value("select in_use from dtpg.limits") == 1


def test_a_termination_stops_it(held, hub):
    hub.client.terminate_orchestration(held.id)
    assert held.worker.beat(running=[held.running]).unwanted == [held.running]
    assert held.step().rejected
    assert hub.count("items") == 0
    assert hub.state(held.id).runtime_status is dtpg.OrchestrationStatus.TERMINATED
