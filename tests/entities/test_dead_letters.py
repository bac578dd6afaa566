"""What was accepted and could not be carried out is kept, shown, and can be resent or dropped."""

from datetime import timedelta

import pytest

import dtpg
from tests.support.programs import eventually

LOG = dtpg.EntityInstanceId("log", "main")


class Old(dtpg.DurableEntity):
    __durable_entity_name__ = "log"

    def add(self, entry):
        self.set_state([*self.get_state(default=[]), entry])

    def refuse(self, entry):
        raise ValueError(f"no {entry}")

    def begin(self, instance_id):
        self.schedule_new_orchestration("approval", "its input", instance_id)


class New(Old):
    def reward(self, entry):
        self.add(entry)


async def approval(ctx, _):
    return await ctx.wait_for_external_event("approve")


async def sender(ctx, target):
    ctx.send_event(target, "approve", data="yes")


def entries(hub):
    entity = hub.client.get_entity(LOG)
    return entity and entity.get_typed_state()


def letters(hub, count):
    eventually(lambda: len(hub.client.dead_letters()) == count)
    return hub.client.dead_letters()


@pytest.mark.parametrize("old_stays", [False, True])
def test_a_signal_that_an_old_replica_lacks_runs_once_a_worker_has_it(hub, old_stays):
    old = hub.serve(entities=[Old])
    for entry in range(3):
        hub.client.signal_entity(LOG, "reward", entry)
    assert [found.awaits_operation for found in letters(hub, 3)] == [True] * 3
    if not old_stays:
        old.stop()
    hub.serve(entities=[New])
    hub.client.signal_entity(LOG, "reward", 3)
    eventually(lambda: len(entries(hub) or ()) >= 4)
    assert entries(hub) == [0, 1, 2, 3]
    assert hub.client.dead_letters() == []


def test_a_critical_section_does_not_overtake_its_own_waiting_signal(hub):
    async def holder(ctx, _):
        ctx.signal_entity(LOG, "reward", "first")
        await ctx.wait_for_external_event("go")
        with await ctx.lock_entities([LOG]):
            await ctx.call_entity(LOG, "add", "second")

    hub.serve(holder)
    with hub.serve(entities=[Old]):
        instance_id = hub.start(holder)
        letters(hub, 1)
    hub.client.raise_orchestration_event(instance_id, "go")
    hub.waiting_for(instance_id, "entity")
    hub.serve(entities=[New])
    hub.output(instance_id)
    assert entries(hub) == ["first", "second"]


def test_a_waiting_signal_holds_up_no_other_and_is_no_demand(hub):
    hub.serve(entities=[Old])
    hub.client.signal_entity(LOG, "tpyo", 1)
    hub.client.signal_entity(LOG, "add", 2)
    assert eventually(lambda: entries(hub)) == [2]
    [letter] = letters(hub, 1)
    assert letter.failure_details.is_caused_by(dtpg.UnknownOperationError)
    assert hub.value("select dtpg.demand('entity', 'log')") == 0


@pytest.mark.parametrize("is_class", [True, False])
def test_code_that_itself_raises_an_unknown_operation_has_failed_and_does_not_wait(hub, is_class):
    def log(ctx, _):
        raise dtpg.UnknownOperationError("no such kind of entry")

    class Raising(Old):
        refuse = log

    hub.serve(entities=[Raising if is_class else log])
    hub.client.signal_entity(LOG, "refuse", 1)
    assert [found.awaits_operation for found in letters(hub, 1)] == [False]


def test_dropping_the_last_waiting_signal_leaves_nothing_of_a_stateless_entity(hub):
    hub.serve(entities=[Old])
    hub.client.signal_entity(LOG, "tpyo")
    [letter] = letters(hub, 1)
    assert [hub.client.drop_dead_letter(letter) for _ in range(2)] == [True, False]
    assert hub.is_empty("_instances", "_dead_letters", "work_items")


def test_a_failed_signal_is_kept_with_its_error_and_runs_when_it_is_resent(hub):
    class Fixed(Old):
        refuse = Old.add

    async def signalling(ctx, _):
        ctx.signal_entity(LOG, "refuse", "tea")

    with hub.serve(signalling, entities=[Old]):
        instance_id = hub.start(signalling)
        [letter] = letters(hub, 1)
    assert (letter.type, letter.target_id, letter.name) == ("signal", str(LOG), "refuse")
    assert (letter.serialized_payload, letter.sender_id) == ('"tea"', instance_id)
    assert (letter.failure_details.message, letter.awaits_operation) == ("no tea", False)
    assert hub.client.dead_letters(LOG) == [letter]
    assert hub.client.dead_letters("other") == hub.client.dead_letters(after=letter.id) == []

    hub.serve(entities=[Fixed])
    assert [hub.client.resend_dead_letter(letter.id) for _ in range(2)] == [True, False]
    assert eventually(lambda: entries(hub)) == ["tea"]


@pytest.mark.parametrize(
    ("target", "error"),
    [("missing", dtpg.OrchestrationNotFoundError), ("ended", dtpg.OrchestrationFinishedError)],
)
def test_an_event_to_an_instance_that_cannot_take_it_is_kept(hub, target, error):
    hub.client.terminate_orchestration(hub.start(approval, instance_id="ended"))
    hub.serve(sender, approval)
    sender_id = hub.start(sender, target)
    [letter] = letters(hub, 1)
    assert (letter.type, letter.target_id, letter.sender_id) == ("event", target, sender_id)
    assert letter.failure_details.is_caused_by(error)
    with pytest.raises(error):
        hub.client.resend_dead_letter(letter)
    with pytest.raises(dtpg.InvalidArgumentError, match="cannot go to"):
        hub.client.resend_dead_letter(letter, to=LOG)
    assert hub.client.resend_dead_letter(letter, to=hub.start(approval, instance_id="live"))
    assert hub.output("live") == "yes"


def test_an_event_for_an_instance_that_is_replaced_before_it_arrives_is_kept(hub):
    hub.start(approval, instance_id="a")
    hub.rows("select dtpg.raise_event('a', 'approve')")
    hub.start(approval, instance_id="a", reuse_id_policy="terminate", connection=hub.db)
    hub.serve(approval)
    [letter] = letters(hub, 1)
    assert "replaced" in letter.failure_details.message
    assert hub.waiting_for("a", "event")


def test_a_start_that_an_entity_is_refused_is_kept(hub):
    hub.start(approval, instance_id="taken")
    hub.serve(entities=[Old])
    hub.client.signal_entity(LOG, "begin", "taken")
    [letter] = letters(hub, 1)
    assert (letter.type, letter.name, letter.sender_id) == ("start", "approval", str(LOG))
    with pytest.raises(dtpg.OrchestrationAlreadyExistsError):
        hub.client.resend_dead_letter(letter)
    hub.client.resend_dead_letter(letter, to="free")
    assert (hub.state("free").get_input(), hub.client.dead_letters()) == ("its input", [])


def test_a_signal_that_keeps_killing_workers_is_kept(hub, direct):
    hub.client.signal_entity(LOG, "add", "poison")
    for _ in range(5):
        dying = direct.worker(entity=["log"])
        assert dying.ask("entity", "log")
        direct.silence(dying)
        direct.reap()
    [letter] = hub.client.dead_letters()
    assert letter.failure_details.is_caused_by(dtpg.PoisonError)
    assert letter.serialized_payload == '"poison"'


def test_retention_of_failed_instances_takes_old_failures_but_no_waiting_signal(hub):
    hub.serve(entities=[Old])
    hub.client.signal_entity(LOG, "refuse", 1)
    hub.client.signal_entity(LOG, "reward", 2)
    letters(hub, 2)
    hub.client.set_retention(timedelta(days=1), status=dtpg.OrchestrationStatus.FAILED)
    hub.settle()
    hub._clock.advance(timedelta(days=2))
    assert [found.name for found in letters(hub, 1)] == ["reward"]
