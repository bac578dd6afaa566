import random
from functools import partial
from itertools import pairwise

import dtpg
from tests.client.flows import sessions, together
from tests.entities.kinds import LOG, A, Account, B, state_of, until_state
from tests.entities.test_sections import transfer
from tests.support.fleet import expire
from tests.support.programs import eventually

# Its state counts each sender's entries, and lists those that came twice or out of order.
DYING_LOG = """
@worker.entity
def log(ctx, entry):
    sender, n = entry
    state = ctx.get_state(default=dict(counts=[0] * 4, wrong=[]))
    if n != state["counts"][sender]:
        state["wrong"].append(entry)
    state["counts"][sender] += 1
    ctx.set_state(state)
    if sum(state["counts"]) == {fatal}:
        note("stuck")
        wait_for_file("never")

@worker.entity
def cold(ctx, _):
    ctx.set_state(True)
"""
NOTE_TURNS = """
create table public.turns (id serial, name text, state json);
create function public.note_turn() returns trigger language plpgsql as $$
begin
    insert into public.turns (name, state) values (new.name, new.output::json);
    return null;
end $$;
create trigger turned after update of output on dtpg._instances for each row
when (new.output is not null) execute function public.note_turn();
"""


def test_a_hot_entity_applies_each_signal_once_in_order_and_in_batches_while_workers_are_killed(
    hub, fleet
):
    backlog, total = 2400, 2500

    def send(sender):
        for n in range(backlog, total):
            hub.client.signal_entity(LOG, "add", [sender, n])

    def start_worker(fatal):
        # With one slot, the cold entity runs only if the hot one makes way.
        return fleet.start(DYING_LOG.format(fatal=fatal), options="max_entities=1")

    def kill_workers():
        for deaths, fatal in enumerate((3500, 6500)):
            process = start_worker(fatal)
            eventually(lambda deaths=deaths: len(fleet.ledger()) > deaths)
            process.kill()  # in the middle of a batch
            expire(hub, process)
        start_worker(None)

    hub.rows(NOTE_TURNS)
    hub.rows(
        """select dtpg.signal_entity('log', 'main', 'add', json_build_array(i %% 4, i / 4))
           from generate_series(0, %s) i""",
        4 * backlog - 1,
    )
    hub.client.signal_entity(dtpg.EntityInstanceId("cold", "1"), "touch")
    assert together(kill_workers, *(partial(send, n) for n in range(4))) == [None] * 5
    eventually(lambda: hub.is_empty("inbox", "sends"))
    assert state_of(hub, LOG) == {"counts": [total] * 4, "wrong": []}

    turns = hub.rows("select name, state from public.turns order by id")
    applied = [sum(state["counts"]) for name, state in turns if name == "log"]
    assert max(after - before for before, after in pairwise([0, *applied])) <= 1000
    assert turns.index(("cold", True)) < 3


def test_entities_that_come_and_go_lose_no_signal(hub):
    def fleeting(ctx, _):  # it keeps no state, so its row is made and deleted all the time
        ctx.signal_entity(A, "add", 1)

    def send():
        for n in range(100):
            hub.client.signal_entity(dtpg.EntityInstanceId("fleeting", str(n % 2)), "go")

    for _ in range(2):
        hub.serve(entities=[fleeting, Account])
    assert together(*[send] * 4) == [None] * 4
    until_state(hub, A, 400)
    assert hub.count("entities") == 1


def test_children_entities_terminations_and_purges_at_once_never_deadlock(hub):
    def ping(ctx, hops):
        ctx.set_state(hops or None)
        if hops:
            other = dtpg.EntityInstanceId("ping", str((int(ctx.entity_id.key) + hops) % 5))
            ctx.signal_entity(other, "go", hops - 1)

    async def child(ctx, n):
        await ctx.call_entity(dtpg.EntityInstanceId("ping", str(n % 5)), "go", 3)
        if n % 10 == 0:
            await transfer(ctx, "ab" if n % 20 else "ba")

    async def parent(ctx, _):
        await dtpg.when_all([ctx.call_sub_orchestrator(child, input=n) for n in range(50)])

    def manage(seed):
        rng = random.Random(seed)
        for _ in range(5):
            root = hub.start(parent)
            hub.client.wait_for_orchestration_start(root)
            hub.value("select 1 from pg_sleep(%s)", rng.uniform(0, 0.03))
            if rng.random() < 0.3:
                hub.start(parent, instance_id=root, reuse_id_policy="terminate")
            hub.client.terminate_orchestration(root)
            hub.client.purge_orchestrations_by(recursive=True)

    def next_multixact():
        return hub.value(
            "select mxid_age(datminmxid) from pg_database where datname = current_database()"
        )

    def managed(seed):
        try:
            manage(seed)
        except dtpg.OrchestrationNotFoundError:  # it completed, and another thread purged it
            managed(seed + 100)

    multixacts = next_multixact()
    workers = [hub.serve(parent, child, entities=[ping, Account]) for _ in range(3)]
    assert together(*(partial(managed, seed) for seed in range(4))) == [None] * 4
    eventually(lambda: hub.is_empty("work_items", "inbox", "sends", "critical_sections"))
    assert hub.rows("select from dtpg.instances where completed_at is null") == []
    hub.run(child, 0)  # no lock has leaked
    assert hub.client.get_entity(B) is not None

    for worker in workers:
        worker.stop()
    hub.client.close()
    eventually(lambda: sessions(hub, "backend_type = 'client backend'") <= 1)  # they report on exit
    assert hub.rows(
        "select deadlocks from pg_stat_database where datname = current_database()"
    ) == [(0,)]
    assert next_multixact() - multixacts < 20
