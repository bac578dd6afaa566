"""No event of `raise_or_start` is lost, in any order of the call and the instance's end."""

from datetime import timedelta

import psycopg
import pytest

import dtpg
from dtpg.model.exchange import Slots


@pytest.fixture
def worker(direct):
    return direct.worker(orchestration=["cart"], activity=["step"])


def send(hub, number, instance_id="a", name="item", **options):
    return hub.client.raise_or_start(
        "cart", instance_id, name, data=number, input=f"for {number}", **options
    )


def claim(worker):
    [found] = worker.claim(worker.cursors("orchestration", "cart"), Slots(orchestration=1))
    return found


def last_mail(hub):
    return hub.value("select max(id) from dtpg.inbox")


def mail(hub, instance_id="a"):
    """The instance's status, its input, and the events that wait for it."""
    return hub.rows(
        "select status::text, input::json, array(select payload::integer from dtpg.inbox i "
        "where i.key = o.key order by id) from dtpg._instances o where instance_id = %s",
        instance_id,
    )[0]


def letters(hub):
    return [letter.serialized_payload for letter in hub.client.dead_letters()]


def test_the_first_call_starts_with_its_options_and_the_next_only_raises(hub, client):
    options = {"version": "2", "priority": 3, "tags": {"a": "b"}, "require": {"site": "eu"}}
    assert client.raise_or_start("cart", "a", "item", data=1, input="first", **options) == "a"
    client.raise_or_start("cart", "a", "item", data=2, input="second", priority=-1)
    assert mail(hub) == ("pending", "first", [1, 2])
    assert hub.rows("select version, priority, tags, require from dtpg.instances") == [
        ("2", 3, {"a": "b"}, {"site": ["eu"]})
    ]


@pytest.mark.parametrize("status", ["completed", "failed"])
def test_events_that_come_during_the_last_turn_go_to_a_new_instance(hub, worker, status):
    send(hub, 1, tenant="acme")
    turn, read_to = claim(worker), last_mail(hub)
    send(hub, 2, tenant="acme")
    hub.client.raise_orchestration_event("a", "item", data=0)
    send(hub, 3)
    assert not worker.turn(turn, read_to=read_to, status=status).rejected
    assert mail(hub) == ("pending", "for 2", [2, 3])
    assert hub.is_empty("start_requests", "_dead_letters")
    assert (hub.count("promised_events"), hub.state("a").tenant) == (2, "acme")


@pytest.mark.parametrize("then", ["stays", "is purged"])
def test_an_open_transaction_holds_nothing_up_and_its_event_starts_the_next(
    hub, worker, caller, then
):
    send(hub, 1)
    transaction = caller()
    send(hub, 2, connection=transaction)
    assert not worker.turn(claim(worker), read_to=last_mail(hub), status="completed").rejected
    assert mail(hub)[0] == "completed"
    if then == "is purged":
        assert hub.client.purge_orchestration("a").deleted_instance_count == 1
    transaction.execute("commit")
    assert mail(hub) == ("pending", "for 2", [2])


def test_transactions_that_name_ids_and_keys_in_opposite_orders_do_not_wait(hub, caller):
    first, second = caller(), caller()
    for transaction, instance_id in [(first, "a"), (second, "b"), (first, "b"), (second, "a")]:
        send(hub, 1, instance_id, idempotency_key="key", connection=transaction)
    send(hub, 2)
    first.execute("commit")
    second.execute("commit")
    assert (mail(hub), mail(hub, "b")) == (("pending", "for 2", [2, 1]), ("pending", "for 1", [1]))


@pytest.mark.parametrize("obstacle", ["an open start", "an old snapshot"])
def test_what_a_commit_cannot_carry_out_is_demand_and_maintenance_does_it(
    hub, worker, caller, obstacle
):
    blocker = caller()
    if obstacle == "an open start":
        hub.start("cart", instance_id="a", connection=blocker)
    transaction = caller("repeatable read" if obstacle == "an old snapshot" else "read committed")
    send(hub, 1, connection=transaction)
    send(hub, 2, connection=transaction)
    transaction.execute("commit")
    assert hub.state("a") is None
    assert hub.value("select dtpg.demand('orchestration', 'cart')") == 1
    if obstacle == "an open start":
        assert not worker.exchange(maintain=True).progressed
    blocker.execute("rollback")
    hub._clock.advance(timedelta(seconds=1))
    assert hub.value("select dtpg.next_maintenance_in()") == 0
    worker.exchange(maintain=True)
    assert mail(hub) == ("pending", "for 1", [1, 2])


def test_events_that_could_not_be_passed_on_at_once_stay_ahead_of_later_ones(hub, worker, caller):
    send(hub, 1)
    turn, read_to = claim(worker), last_mail(hub)
    transaction, blocker = caller(), caller()
    send(hub, 3, connection=transaction)
    send(hub, 2)
    blocker.execute("select from dtpg._instances for key share")
    assert not worker.turn(turn, read_to=read_to, status="completed").rejected
    assert mail(hub)[0] == "completed"
    blocker.execute("rollback")
    transaction.execute("commit")
    assert mail(hub) == ("pending", "for 2", [2, 3])


def test_a_rewind_does_not_get_events_that_are_being_passed_on(hub, worker, caller):
    send(hub, 1)
    turn, read_to = claim(worker), last_mail(hub)
    send(hub, 2)
    blocker = caller()
    blocker.execute("select from dtpg._instances for key share")
    assert not worker.turn(turn, read_to=read_to, status="failed").rejected
    blocker.execute("rollback")
    with pytest.raises(dtpg.OrchestrationStateError, match="unread events"):
        hub.client.rewind_orchestration("a")
    send(hub, 3)
    assert mail(hub) == ("pending", "for 2", [2, 3])


def test_it_adds_no_conflict_between_serializable_transactions(hub, caller):
    hub.rows("create table stock as select 1 as count")
    writer, reader = caller("serializable"), caller("serializable")
    reader.execute("select from stock")
    writer.execute("update stock set count = 0")
    for transaction in (writer, reader):
        send(hub, 1, connection=transaction)
        transaction.execute("commit")
    assert hub.count("start_requests") == 2


def test_an_instance_that_reads_none_of_what_it_was_started_for_is_not_started_again(hub, worker):
    send(hub, 1)
    send(hub, 2)
    worker.turn(claim(worker), status="completed")
    assert (mail(hub), letters(hub)) == (("pending", "for 2", [2]), ["1"])
    worker.turn(claim(worker), status="completed")
    assert (mail(hub)[0], letters(hub)) == ("completed", ["1", "2"])
    assert hub.is_empty("promised_events", "start_requests", "work_items")


def test_a_termination_keeps_the_events_as_dead_letters_and_starts_nothing(hub):
    send(hub, 1)
    send(hub, 2)
    hub.client.terminate_orchestration("a")
    assert (mail(hub)[0], letters(hub)) == ("terminated", ["1", "2"])
    send(hub, 3)
    assert mail(hub) == ("pending", "for 3", [3])


def test_a_cancelled_instance_passes_on_only_what_came_after_the_request(hub, worker):
    send(hub, 1)
    worker.turn(claim(worker), read_to=last_mail(hub))
    send(hub, 2)
    hub.client.cancel_orchestration("a")
    send(hub, 3)
    worker.turn(claim(worker), status="failed")
    assert (mail(hub), letters(hub)) == (("pending", "for 3", [3]), ["2"])


def test_a_repeated_key_and_a_retry_do_nothing_even_when_the_instance_is_gone(
    hub, worker, first_try
):
    send(hub, 1, idempotency_key="key")
    retry = first_try("raise_or_start", "cart", "a", "item", data=2)
    retry()
    assert mail(hub)[2] == [1, 2]
    worker.turn(claim(worker), read_to=last_mail(hub), status="completed")
    send(hub, 1, idempotency_key="key")
    assert mail(hub)[0] == "completed"
    hub.client.purge_orchestration("a")
    retry()
    send(hub, 1, idempotency_key="key")
    assert hub.is_empty("_instances", "start_requests")


def test_an_instance_that_lives_on_keeps_no_record_of_what_it_has_read(hub, worker):
    for number in range(5):
        send(hub, number)
        worker.turn(claim(worker), read_to=last_mail(hub))
    assert hub.count("promised_events") == 1


def test_a_deadline_that_passed_before_the_call_comes_first(hub, worker):
    hub.start("cart", instance_id="a")
    worker.turn(claim(worker))
    hub.rows("insert into dtpg.timers select key, 1, 1, now(), now() from dtpg._instances")
    send(hub, 1)
    assert hub.rows("select type::text from dtpg.inbox order by id") == [("timer",), ("event",)]


def test_sql_takes_effect_at_the_commit(hub):
    call = """select dtpg.raise_or_start('cart', 'a', 'item', %s, '"x"', idempotency_key => %s)"""
    assert [hub.value(call, *given) for given in ("1k", "2k", "3l")] == ["a"] * 3
    assert mail(hub) == ("pending", "x", [1, 3])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("'', 'a', 'item'", "orchestration name is empty"),
        ("'cart', null, 'item'", "instance id is empty"),
        ("'cart', '@a', 'item'", "begins with @"),
        ("'cart', 'a', ' '", "event name is empty"),
        ("'cart', 'a', 'item', idempotency_key => ''", "idempotency key is empty"),
        ("'cart', 'a', 'item', priority => 10", "from -9 to 9"),
        ("'cart', 'a', 'item', tenant => ''", "tenant is empty"),
        ("'cart', 'a', 'item', tags => '[]'", "object of strings"),
        ("'cart', 'a', 'item', require => '[]'", "must be an object"),
    ],
)
def test_a_bad_argument_is_refused_at_the_call_and_not_at_the_commit(caller, arguments, message):
    with pytest.raises(psycopg.Error, match=message) as refused:
        caller().execute(f"select dtpg.raise_or_start({arguments})")
    assert refused.value.sqlstate == "DT400"


def test_the_command_passes_on_every_option(cli, hub):
    options = "--data 1 --input 2 --version 2 --priority 3 --tag a=b --tenant t --idempotency-key k"
    for _ in range(2):
        cli("raise-or-start", "cart", "a", "item", *options.split())
    state = hub.state("a")
    assert mail(hub) == ("pending", 2, [1])
    assert (state.version, state.priority, state.tags, state.tenant) == ("2", 3, {"a": "b"}, "t")
    with pytest.raises(dtpg.InvalidArgumentError, match="instance id must be a string"):
        hub.client.raise_or_start("cart", None, "item")


@pytest.mark.parametrize("owner", ["acme", None])
def test_an_id_that_is_live_for_another_tenant_is_refused(hub, client, caller, owner):
    send(hub, 1, tenant=owner)
    transaction = caller()
    with pytest.raises(dtpg.OrchestrationStateError, match='not belong to the tenant "b"'):
        client.raise_or_start("cart", "a", "item", data=2, tenant="b", idempotency_key="key")
    with pytest.raises(dtpg.OrchestrationStateError, match="put the tenant in the id"):
        send(hub, 3, tenant="b", connection=transaction)
    transaction.execute("commit")
    with pytest.raises(psycopg.Error) as refused:
        hub.value("select dtpg.raise_or_start('cart', 'a', 'item', '4', tenant => 'b')")
    assert refused.value.sqlstate == "DT412"
    send(hub, 5)
    assert (mail(hub)[2], letters(hub)) == ([1, 5], [])

    hub.client.terminate_orchestration("a")
    send(hub, 2, tenant="b", idempotency_key="key")
    assert mail(hub) == ("pending", "for 2", [2])
    hub.client.terminate_orchestration("a")
    send(hub, 6, tenant=owner)
    send(hub, 2, tenant="b", idempotency_key="key")  # a repeat is no error
    assert mail(hub) == ("pending", "for 6", [6])


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
@pytest.mark.parametrize("rival", ["outside", "in the same transaction"])
def test_an_event_whose_id_another_tenant_takes_meanwhile_is_a_dead_letter(
    hub, worker, caller, isolation, rival
):
    transaction = caller(isolation)
    if rival != "outside":
        send(hub, 1, tenant="acme", connection=transaction)
    send(hub, 2, tenant="b", connection=transaction)
    if rival == "outside":
        send(hub, 1, tenant="acme")
    transaction.execute("commit")
    worker.exchange(maintain=True)
    assert (mail(hub), letters(hub)) == (("pending", "for 1", [1]), ["2"])
    assert hub.rows("select tenant from dtpg._dead_letters") == [("b",)]

    [letter] = hub.client.dead_letters()
    with pytest.raises(dtpg.OrchestrationStateError, match='not belong to the tenant "b"'):
        hub.client.resend_dead_letter(letter.id)
    hub.start("cart", instance_id="b/a", tenant="b")
    hub.client.resend_dead_letter(letter.id, to="b/a")
    assert (mail(hub)[2], mail(hub, "b/a")[2], letters(hub)) == ([1], [2], [])


def test_a_rewind_takes_back_the_dead_letter_until_the_event_goes_unread_again(hub, worker):
    send(hub, 1)
    for _ in range(2):
        worker.turn(claim(worker), status="failed")
        [letter] = hub.client.dead_letters()
        hub.client.rewind_orchestration("a")
        assert not hub.client.resend_dead_letter(letter)
        assert (mail(hub), letters(hub)) == (("running", "for 1", [1]), [])
    worker.turn(claim(worker), read_to=last_mail(hub), status="completed")
    assert hub.is_empty("_dead_letters", "promised_events", "start_requests")


def test_an_event_that_was_resent_elsewhere_is_not_also_read_by_a_rewind(hub, worker):
    send(hub, 1)
    worker.turn(claim(worker), status="failed")
    hub.start("cart", instance_id="b")
    assert hub.client.resend_dead_letter(hub.client.dead_letters()[0], to="b")
    with pytest.raises(dtpg.OrchestrationStateError, match="has been resent"):
        hub.client.rewind_orchestration("a")
