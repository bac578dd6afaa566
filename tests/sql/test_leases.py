import uuid
from contextlib import closing
from datetime import timedelta

import pytest

import dtpg
from dtpg.model.exchange import Batch, Call, Report, Slots
from dtpg.model.leases import Registration
from dtpg.store import scheduler
from dtpg.store.errors import LeaseLostError
from tests.support.programs import eventually


def shipper(direct):
    return direct.worker(activity=["Ship"])


def close(direct, worker):
    pid = worker.session.backend_pid
    worker.session.close()
    eventually(lambda: not direct.hub.rows("select from pg_locks where pid = %s", pid))


def test_a_result_from_an_expired_lease_is_discarded(direct):
    direct.schedule("Ship")
    first, second = shipper(direct), shipper(direct)
    [stale] = first.ask("activity", "Ship")
    direct.silence(first)
    direct.reap()
    second.complete(*second.ask("activity", "Ship"), "second")
    with pytest.raises(LeaseLostError):
        first.complete(stale, "first")
    assert direct.results() == ["second"]


def test_a_result_of_an_earlier_claim_by_the_same_worker_is_discarded(direct):
    direct.schedule("Ship")
    worker = shipper(direct)
    [stale] = worker.ask("activity", "Ship")
    worker.exchange(releases=[stale])
    [fresh] = worker.ask("activity", "Ship")
    worker.complete(stale, "stale")
    worker.complete(fresh, "fresh")
    worker.complete(fresh, "repeated")
    assert direct.results() == ["fresh"]


def test_a_turn_counts_once(direct, hub):
    hub.start("Order")
    worker = direct.worker(orchestration=["Order"])
    [claim] = worker.ask("orchestration", "Order")
    assert worker.turn(claim, calls=[Call(1, "Ship", "")]).rejected is None
    assert worker.turn(claim, calls=[Call(2, "Ship", "")]).rejected == [(claim.key, claim.token)]
    assert (hub.count("history"), hub.route("activity", "Ship").pending) == (1, 1)


def test_a_turn_that_folded_a_stale_result_is_rejected_and_spares_the_valid_one(direct, hub):
    hub.start("Order")
    worker = direct.worker(orchestration=["Order"], activity=["Ship"])
    [claim] = worker.ask("orchestration", "Order")
    calls = [Call(task, "Ship", "", eager=True) for task in (1, 2)]
    token = worker.turn(claim, calls=calls, sticky=True).token
    stale, valid = (Report(claim.key, 1, task, token) for task in (1, 2))
    worker.exchange(releases=[stale])

    assert worker.turn(claim, folded=[stale, valid], status="completed").rejected
    assert hub.count("history") == 1
    worker.complete(valid, "kept")
    assert direct.results() == ["kept"]


def test_reconciling_shuts_out_a_call_in_flight_and_gives_back_unknown_claims(direct, hub):
    direct.schedule("Ship", 2)
    worker = shipper(direct)
    known, _ = worker.ask("activity", "Ship", 2)
    before = scheduler.Lease(worker.lease.worker_id, worker.lease.epoch, "", {})
    assert scheduler.reconcile(worker.session, worker.lease, [known]) == []

    with pytest.raises(LeaseLostError):
        scheduler.exchange(worker.session, before, Batch(results=[known]))
    route = hub.route("activity", "Ship")
    assert (route.pending, route.running) == (1, 1)
    assert hub.rows("select distinct attempt, deaths from dtpg.work_items") == [(1, 0)]


def test_a_silent_worker_keeps_its_lease_for_a_minute_while_its_connection_lives(direct, hub):
    direct.schedule("Ship")
    frozen = shipper(direct)
    frozen.beat(first=True)
    frozen.ask("activity", "Ship")
    direct.silence(frozen, timedelta(seconds=50))
    direct.reap()
    assert shipper(direct).ask("activity", "Ship") == []


@pytest.mark.parametrize(("is_direct", "taken_over"), [(True, 1), (False, 0)])
def test_a_closed_connection_shortens_the_lease_only_if_it_was_direct(
    direct, is_direct, taken_over
):
    direct.schedule("Ship")
    killed = shipper(direct)
    if is_direct:
        killed.beat(first=True)
    killed.ask("activity", "Ship")
    close(direct, killed)
    direct.silence(killed, timedelta(seconds=5))
    direct.reap()
    assert len(shipper(direct).ask("activity", "Ship")) == taken_over


def test_a_worker_reaps_nothing_just_after_a_gap_of_its_own(direct, hub):
    other, returning = shipper(direct), shipper(direct)
    hub.rows("update dtpg._workers set steady_since = steady_since - interval '1 hour'")
    direct.silence(other)
    direct.silence(returning)
    returning.beat()
    assert hub.count("_workers") == 2
    hub.rows("update dtpg._workers set steady_since = steady_since - interval '6 seconds'")
    returning.beat()
    assert hub.count("_workers") == 1


def test_an_item_that_is_taken_back_keeps_its_place_and_its_attempt(direct, hub):
    direct.schedule("Ship", 3)
    dead = shipper(direct)
    dead.ask("activity", "Ship")
    direct.silence(dead)
    direct.reap()
    assert [claim.task for claim in shipper(direct).ask("activity", "Ship")] == [1]
    assert hub.value("select max(attempt) from dtpg.work_items") == 1


def die_holding(direct, kind, name, slots):
    worker = direct.worker(**{kind: [name]})
    claims = worker.ask(kind, name, slots)
    direct.silence(worker)
    direct.reap()
    return len(claims)


def test_deaths_in_company_never_make_an_item_poison(direct, hub):
    direct.schedule("Ship", 2)
    assert [die_holding(direct, "activity", "Ship", 2) for _ in range(7)] == [2] * 7


def test_an_item_whose_workers_were_only_cut_off_never_fails_as_poison(direct, hub):
    direct.schedule("Ship")
    assert [die_holding(direct, "activity", "Ship", 1) for _ in range(3)] == [1] * 3
    for _ in range(6):
        worker = shipper(direct)
        assert worker.ask("activity", "Ship")
        direct.silence(worker)
        direct.reap()
        again = Registration(str(uuid.uuid4()), "direct", "host", 1, True, {})
        again.succeeds = worker.lease.request_id
        for _ in range(2):  # as after a lost reply
            scheduler.register(worker.session, again)
    assert hub.rows("select deaths, lone_deaths from dtpg.work_items") == [(3, 1)]


@pytest.mark.parametrize("is_heartbeat_open", [True, False])
def test_a_renewal_through_a_pooler_leaves_the_lease_direct_while_a_connection_holds_its_lock(
    direct, hub, is_heartbeat_open
):
    worker = shipper(direct)
    worker.beat(first=True)
    if not is_heartbeat_open:
        close(direct, worker)
    hub.rows("select dtpg.renew_lease(%s, %s, 0)", worker.lease.worker_id, worker.lease.request_id)
    assert hub.value("select direct from dtpg._workers") is is_heartbeat_open


def test_an_orchestration_that_kills_five_workers_fails_as_poison(direct, hub):
    instance_id = hub.start("Order")
    assert [die_holding(direct, "orchestration", "Order", 1) for _ in range(6)] == [1] * 5 + [0]
    assert hub.state(instance_id).failure_details.is_caused_by(dtpg.PoisonError)


def test_only_the_poisonous_operation_of_an_entity_is_given_up(direct, hub):
    entity = dtpg.EntityInstanceId("cart", "1")
    for operation in ("poison", "innocent"):
        hub.client.signal_entity(entity, operation)
    for _ in range(5):
        die_holding(direct, "entity", "cart", 1)
    assert hub.rows("select name from dtpg.inbox") == [("innocent",)]
    assert hub.route("entity", "cart").pending == 1


def test_an_entity_that_has_killed_two_workers_gets_its_operations_one_by_one(direct, hub):
    for operation in ("first", "second"):
        hub.client.signal_entity(dtpg.EntityInstanceId("cart", "1"), operation)
    for _ in range(2):
        die_holding(direct, "entity", "cart", 1)
    worker = direct.worker(entity=["cart"])
    reply = worker.exchange(wanted=worker.look(), slots=Slots(entity=1))
    assert [message.name for message in reply.mail] == ["first"]


def test_a_turn_that_keeps_its_instance_counts_once_too(direct, hub):
    hub.start("Order")
    worker = direct.worker(orchestration=["Order"])
    [claim] = worker.ask("orchestration", "Order")
    assert [bool(worker.turn(claim, sticky=True, number=n).rejected) for n in (0, 0, 1)] == [
        False,
        True,
        False,
    ]


def test_mail_for_a_kept_instance_is_announced_and_only_its_holder_can_read_it(direct, hub):
    instance_id = hub.start("Order")
    holder, other = (direct.worker(orchestration=["Order"]) for _ in range(2))
    holder.session.listen([scheduler.mail_channel(holder.lease)])
    [claim] = holder.ask("orchestration", "Order")
    holder.turn(claim, sticky=True)
    hub.client.raise_orchestration_event(instance_id, "paid")

    with closing(holder.session.notifications(10)) as arriving:
        assert next(arriving)[1] == str(claim.key)
    assert other.exchange(mail=[claim.key]).mail is None
    assert [message.name for message in holder.exchange(mail=[claim.key]).mail] == ["paid"]
