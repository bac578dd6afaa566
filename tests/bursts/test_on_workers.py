"""Real code, real workers and real drivers."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest

import dtpg
from dtpg.model import limits
from dtpg.store.connect import connect
from tests.client.test_transactions import ASYNC, BLOCKING, RollBackError, in_transaction
from tests.support.programs import eventually

IDS, SENDERS, CALLS = 3, 6, 25


async def session(ctx, style):
    """Each style leaves events unread in another place: the inbox, the history, or set aside."""
    for _ in range(3):
        await ctx.call_activity("handle", input=await ctx.wait_for_external_event("HOOK"))
        if style == "drain" and not (wait := ctx.wait_for_external_event("hook")).is_complete:
            return
        if style == "drain":
            await ctx.call_activity("handle", input=wait.result)
    if style == "continue":
        ctx.continue_as_new("fail")
    elif style == "fail":
        raise ValueError("on purpose")


async def index(ctx, value):
    return value


async def deaf(ctx, _):
    await ctx.call_activity("handle", input="ran")


@pytest.fixture
def handled(hub):
    seen = {}

    def handle(ctx, value):
        seen[ctx.idempotency_key] = (ctx.orchestration_id, value)

    for _ in range(2):
        hub.serve(session, index, deaf, activities=[handle])
    return seen.values()


def test_a_burst_of_webhooks_is_read_once_and_in_each_senders_order(hub, handled):
    def send(sender):
        choices, debounced = random.Random(sender), set()
        with connect(hub.url) as db:
            db.prepare_threshold = None
            for number in range(CALLS):
                instance_id = f"id-{choices.randrange(IDS)}"
                with db.transaction():
                    options = {"connection": db if sender % 2 else None}
                    hub.client.raise_or_start(
                        session,
                        instance_id,
                        "hook",
                        data=[sender, number],
                        input=choices.choice(["return", "drain", "continue", "fail"]),
                        **options,
                    )
                    wait = timedelta(milliseconds=20)
                    debounced.add(
                        hub.client.debounce(index, f"{sender}", input=number, wait=wait, **options)
                    )
                    time.sleep(choices.uniform(0, 0.01))
                if choices.random() < 0.1:
                    hub.client.purge_orchestration(instance_id)
        return min(debounced).rpartition(":")[0]

    with ThreadPoolExecutor(SENDERS) as threads:
        prefixes = list(threads.map(send, range(SENDERS)))
    eventually(lambda: hub.is_empty("start_requests", "work_items", "inbox"))

    assert sorted(value for _, value in handled) == [
        [sender, number] for sender in range(SENDERS) for number in range(CALLS)
    ]
    last = {}
    for instance_id, (sender, number) in handled:
        assert number > last.get((instance_id, sender), -1)
        last[instance_id, sender] = number
    assert hub.is_empty("_dead_letters")
    for prefix in prefixes:
        query = "select output from dtpg.instances where instance_id ^@ %s order by instance_id"
        outputs = [output for (output,) in hub.rows(query, prefix)]
        assert (outputs, outputs[-1]) == (sorted(set(outputs)), CALLS - 1)


def test_code_that_never_reads_the_name_runs_once(hub, handled):
    hub.client.raise_or_start(deaf, "a", "hook", data=1)
    assert hub.wait("a").unread_events == {"hook": 1}
    [letter] = hub.client.dead_letters()
    assert "ended without reading it" in letter.failure_details.message
    assert list(handled) == [("a", "ran")]
    assert hub.is_empty("start_requests", "work_items", "promised_events")


def test_an_instance_whose_history_is_full_passes_on_what_it_had_buffered(hub, monkeypatch):
    async def gate(ctx, is_first):
        if is_first:
            await ctx.wait_for_external_event("open")
            await dtpg.when_all([ctx.create_timer(timedelta(0)) for _ in range(30)])
        return await ctx.wait_for_external_event("hook")

    monkeypatch.setattr(limits, "HISTORY_EVENTS", 20)
    hub.serve(gate)
    hub.start(gate, True, instance_id="a")
    hub.client.raise_or_start(gate, "a", "hook", data="kept", input=False)
    eventually(lambda: hub.events("a", dtpg.EventRaisedEvent))
    hub.client.raise_orchestration_event("a", "open")
    assert hub.output("a") == "kept"


def test_buffered_events_are_passed_on_however_their_name_is_spelled(hub):
    async def gate(ctx, is_first):
        if is_first:
            return await ctx.wait_for_external_event("open")
        return [await ctx.wait_for_external_event("änderung") for _ in range(2)]

    hub.start(gate, True, instance_id="a")
    for name in ("Änderung", "änderung"):
        hub.client.raise_or_start(gate, "a", name, data=name, input=False)
    hub.client.raise_orchestration_event("a", "open")
    hub.serve(gate)
    assert hub.output("a") == ["Änderung", "änderung"]


def test_a_child_keeps_the_event_for_its_retry_and_then_passes_it_on(hub):
    async def child(ctx, is_child):
        if not is_child:
            return await ctx.wait_for_external_event("hook")
        if await ctx.wait_for_external_event("go") == "fail":
            raise ValueError("on purpose")
        return "second attempt"

    async def parent(ctx, _):
        retry = dtpg.RetryPolicy(first_retry_interval=timedelta(0), max_number_of_attempts=2)
        return await ctx.call_sub_orchestrator(
            "child", input=True, instance_id="c", retry_policy=retry
        )

    hub.serve(parent, child)
    parent_id = hub.start(parent)
    eventually(lambda: hub.state("c"))
    hub.client.raise_or_start(child, "c", "hook", data="kept", input=False)
    for word in ("fail", "finish"):
        hub.client.raise_orchestration_event("c", "go", data=word)
    assert (hub.output(parent_id), hub.output("c")) == ("second attempt", "kept")


@pytest.mark.parametrize("library", BLOCKING | ASYNC)
def test_both_commit_or_roll_back_with_the_caller(hub, library):
    answers = []

    async def noted(call):
        answers.append(await call)

    def steps(value, client, connection, _):
        yield client.raise_or_start("cart", "a", "hook", input=value, connection=connection)
        call = client.debounce("index", "k", input=value, wait=timedelta(1), connection=connection)
        yield noted(call) if library in ASYNC else answers.append(call)
        assert hub.is_empty("_instances")
        if value == "undone":
            raise RollBackError

    with pytest.raises(RollBackError):
        in_transaction(library, hub.url, hub.url, partial(steps, "undone"))
    in_transaction(library, hub.url, hub.url, partial(steps, "done"))
    assert hub.rows("select instance_id, input from dtpg.instances order by 1") == [
        ("a", "done"),
        (answers[-1], "done"),
    ]


def test_an_event_that_a_failed_instance_had_buffered_applies_once_after_a_rewind(hub):
    errors = [ValueError("first"), ValueError("second")]

    def prepare(ctx, _):
        if errors:
            raise errors.pop()

    async def flow(ctx, _):
        await ctx.call_activity(prepare)
        return await ctx.wait_for_external_event("hook")

    hub.serve(flow, activities=[prepare])
    hub.client.raise_or_start(flow, "a", "hook", data=1)
    for _ in range(2):
        assert hub.wait("a").failure_details is not None
        assert len(hub.client.dead_letters()) == 1
        hub.client.rewind_orchestration("a")
    assert hub.output("a") == 1
    assert hub.is_empty("_dead_letters", "promised_events")


def test_a_buffered_event_is_a_dead_letter_again_if_its_rewind_is_terminated(hub):
    async def flow(ctx, _):
        await ctx.create_timer(timedelta(0))
        raise ValueError("before the event")

    with hub.serve(flow):
        hub.client.raise_or_start(flow, "a", "hook", data=1)
        hub.wait("a")
    hub.client.rewind_orchestration("a")
    assert hub.client.dead_letters() == []
    hub.client.raise_or_start(flow, "a", "hook", data=2)
    hub.client.terminate_orchestration("a")
    assert [letter.serialized_payload for letter in hub.client.dead_letters()] == ["1", "2"]
