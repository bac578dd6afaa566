"""A worker admits work by its bytes too, and small work goes on beside large."""

import threading

import pytest

import dtpg
from dtpg.worker.orchestrations import cache
from dtpg.worker.scheduler import outbox
from tests.support.programs import eventually

LARGE = "x" * 400_000
"""Three of these use up the budget."""


@pytest.fixture(autouse=True)
def _small_budget(monkeypatch, hub):
    monkeypatch.setenv("DTPG_PAYLOAD_BUDGET_MIB", "1")
    hub.rows("create or replace function dtpg.batch_bytes() returns integer return 100000")


class Gate:
    """Large payloads wait here until it is opened."""

    def __init__(self):
        self.entered, self.opened = [], threading.Event()

    def measure(self, text):
        if len(text) > 1000:
            self.entered.append(len(text))
            self.opened.wait(60)
        return len(text)


@pytest.fixture
def gate():
    yield (made := Gate())
    made.opened.set()


async def spread(ctx, sizes):
    calls = [ctx.call_activity("measure", input="x" * size) for size in sizes]
    return await dtpg.when_all(calls)


@pytest.mark.parametrize("is_one_worker", [True, False], ids=["kept calls", "claims"])
def test_large_inputs_wait_for_room_and_small_ones_pass_them(hub, gate, is_one_worker):
    def measure(ctx, text):
        return gate.measure(text)

    if not is_one_worker:
        hub.serve(spread)
    hub.serve(*[spread] * is_one_worker, activities=[measure])
    large = hub.start(spread, [len(LARGE)] * 10)
    eventually(lambda: len(gate.entered) >= 3)
    assert hub.output(hub.start(spread, [5])) == [5]
    assert len(gate.entered) == 3
    gate.opened.set()
    assert hub.output(large) == [len(LARGE)] * 10


def test_an_input_larger_than_the_budget_still_runs(hub):
    def measure(ctx, text):
        return len(text)

    hub.serve(spread, activities=[measure])
    assert hub.output(hub.start(spread, [2_000_000] * 3)) == [2_000_000] * 3


def test_entities_with_large_mail_wait_for_room(hub, gate):
    def scale(ctx, text):
        ctx.set_state(gate.measure(text))

    def weight(key):
        found = hub.client.get_entity(dtpg.EntityInstanceId("scale", key))
        return found and found.get_state(int)

    for key in "abcdefgh":
        hub.client.signal_entity(dtpg.EntityInstanceId("scale", key), "weigh", LARGE)
    hub.serve(entities=[scale])
    eventually(lambda: len(gate.entered) >= 3)
    hub.client.signal_entity(dtpg.EntityInstanceId("scale", "small"), "weigh", "x")
    eventually(lambda: weight("small") == 1)
    assert len(gate.entered) == 3
    gate.opened.set()
    eventually(lambda: all(weight(key) == len(LARGE) for key in "abcdefgh"))


def test_large_histories_are_loaded_only_as_there_is_room(hub, gate, monkeypatch):
    async def keeper(ctx, text):
        await ctx.wait_for_external_event("go")
        return gate.measure(text)

    monkeypatch.setattr(cache, "_MOST_BYTES", 0)
    first = hub.serve(keeper)
    ids = hub.client.schedule_many(keeper, [LARGE] * 10 + ["x"])
    for instance_id in ids:
        hub.waiting_for(instance_id, "event")
    first.stop()
    for instance_id in ids:
        hub.client.raise_orchestration_event(instance_id, "go")
    hub.serve(keeper)
    assert hub.output(ids.pop()) == 1
    eventually(lambda: len(gate.entered) >= 4)
    assert len(gate.entered) <= 5  # the largest does not count, and one was half read
    gate.opened.set()
    assert [hub.output(instance_id) for instance_id in ids] == [len(LARGE)] * 10


def test_turns_are_taken_no_faster_than_they_are_recorded(hub, monkeypatch):
    ahead = []

    async def inflate(ctx, _):
        ahead.append(len(ahead) - hub.count("history"))
        return "x" * 5_000_000

    monkeypatch.setattr(outbox, "MOST_TURN_BYTES", 1)
    # So that bytes alone end a run of turns, however fast or slow the machine is.
    monkeypatch.setattr("dtpg.worker.loop._SLICE_SECONDS", 60)
    monkeypatch.setattr("dtpg.worker.orchestrations.turns._TAKEOVER_SECONDS", 60)
    ids = hub.client.schedule_many(inflate, range(12))
    hub.serve(inflate)
    hub.client.wait_for_many(ids, timeout=60, fetch_payloads=False)
    assert max(ahead) <= 1  # the one that is being recorded


def test_large_results_of_one_instance_are_spread_over_turns(hub, monkeypatch):
    everyone = threading.Barrier(4)

    def make(ctx, size):
        if size > 1:
            everyone.wait(20)
        return "x" * size

    async def gather(ctx, _):
        await ctx.call_activity("make", input=1)
        calls = [ctx.call_activity("make", input=len(LARGE)) for _ in range(4)]
        return sum(map(len, await dtpg.when_all(calls)))

    monkeypatch.setattr("dtpg.worker.orchestrations.instances._MOST_FOLDED_BYTES", len(LARGE))
    hub.serve(gather, activities=[make])
    assert hub.output(hub.start(gather)) == 4 * len(LARGE)
    assert hub.value("select max(length(events)) from dtpg.history") < 2 * len(LARGE)


def test_more_large_results_than_the_budget_holds_all_arrive(hub):
    def make(ctx, _):
        return LARGE

    async def gather(ctx, count):
        return sum(map(len, await dtpg.when_all(ctx.call_activity("make") for _ in range(count))))

    hub.serve(gather, activities=[make], max_activities=8)
    assert hub.output(hub.start(gather, 30)) == 30 * len(LARGE)


@pytest.mark.parametrize("is_one_worker", [True, False], ids=["kept calls", "claims"])
def test_unrecorded_results_do_not_pile_up_beyond_the_budget(hub, is_one_worker):
    made = []

    def make(ctx, _):
        made.append(len(LARGE))
        return LARGE

    def measure(ctx, text):
        return len(text)

    async def fetch(ctx, _):
        return len(await ctx.call_activity("make"))

    hub.rows("""
        create function public.refuse() returns trigger language plpgsql as
            $$ begin raise exception 'no space left' using errcode = 'disk_full'; end $$;
        create trigger refuse before insert on dtpg.inbox for each row
            when (length(new.payload) > 100000) execute function public.refuse();
        create trigger refuse before insert on dtpg.history for each row
            when (length(new.events) > 100000) execute function public.refuse()""")
    orchestrating = hub.serve(fetch, spread)
    ids = hub.client.schedule_many(fetch, range(3))
    eventually(lambda: hub.count("items where name = 'make'") == 3)
    if is_one_worker:
        orchestrating.stop()
    hub.serve(*[fetch, spread] * is_one_worker, activities=[make, measure])
    eventually(lambda: hub.count("_instances where stalled_reason is not null") == 3)

    ids += hub.client.schedule_many(fetch, range(7))
    eventually(lambda: hub.count("items where name = 'make'") == 10)
    assert hub.output(hub.start(spread, [5])) == [5]
    assert len(made) == 3  # none of them is recorded yet
    hub.rows(
        "create or replace function public.refuse() returns trigger language plpgsql as "
        "$$ begin return new; end $$"
    )
    assert [hub.output(instance_id) for instance_id in ids] == [len(LARGE)] * 10
