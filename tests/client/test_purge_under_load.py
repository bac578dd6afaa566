"""Ended instances, however many, slow neither their own purge nor the counts of live work."""

import threading
from datetime import timedelta

import dtpg
from dtpg.store.sandbox import changed_url
from tests.client.flows import await_go, call
from tests.support.programs import eventually

ENDED = 20_000

NOTE_DELETIONS = """
create table public.steps (transaction xid8, deleted bigint);
create function public.note_step() returns trigger language plpgsql as $$
begin
    insert into public.steps select pg_current_xact_id(), count(*) from gone;
    return null;
end $$;
create trigger purged after delete on dtpg._instances referencing old table as gone
execute function public.note_step();
"""


def add_ended(hub):
    """Yesterday's instances: a parent for every nine children, each with a history."""
    hub.rows(
        """with numbered as materialized (
               select nextval('dtpg.keys') as key, i from generate_series(0, %s - 1) i),
           made as (
               insert into dtpg._instances (key, kind, status, instance_id, name, request_id,
                                                created_at, updated_at, turns, parent_key)
               select key, 'orchestration', 'completed', 'old ' || i, 'old', gen_random_uuid(),
                      now() - interval '1 day', now() - interval '1 day', 1,
                      nullif(key - i %% 10, key)
               from numbered returning key)
           insert into dtpg.history select key, 0, '[]' from made""",
        ENDED,
    )


def test_a_purge_goes_in_bounded_steps_beside_live_work_and_keeps_its_progress(hub, direct_url):
    def work(ctx, _):
        return "worked"

    def keep_busy():
        while not is_over.is_set():
            live.extend(hub.client.wait_for_many(hub.client.schedule_many(call, ["work"] * 10)))

    def old_instances():
        return hub.value("select count(*) from dtpg.instances where name = 'old'")

    add_ended(hub)
    hub.rows(NOTE_DELETIONS)
    hub.serve(call, await_go, activities=[work])
    waiting = hub.client.schedule_many(await_go, range(10))
    hub.rows(
        "update dtpg._instances set created_at = now() - interval '1 day' where name = 'await_go'"
    )
    old = {"created_time_to": hub.now - timedelta(hours=1), "recursive": True}
    live, is_over = [], threading.Event()
    load = threading.Thread(target=keep_busy)
    load.start()
    try:
        with dtpg.Client(changed_url(direct_url, options="-c statement_timeout=2s")) as client:
            eventually(lambda: live)
            interrupted = client.purge_orchestrations_by(**old, timeout=0)
            assert not interrupted.is_complete
            assert 0 < interrupted.deleted_instance_count == ENDED - old_instances()
            rest = client.purge_orchestrations_by(**old)
    finally:
        is_over.set()
        load.join()

    assert rest == dtpg.PurgeInstancesResult(ENDED - interrupted.deleted_instance_count, True)
    steps = hub.rows("select sum(deleted) from public.steps group by transaction")
    assert max(steps) <= (1000,)
    assert {state.get_output() for state in live} == {"worked"}
    for instance_id in waiting:
        hub.client.raise_orchestration_event(instance_id, "go", data=1)
    assert [state.get_output() for state in hub.client.wait_for_many(waiting)] == [1] * 10
    kept = len(live) + len(waiting)
    assert hub.count("_instances") == kept
    assert hub.value("select count(distinct key) from dtpg.history") == kept


def test_the_backlog_and_the_demand_read_no_ended_instance(hub):
    rows_read = """select sum(pg_stat_get_xact_tuples_returned(oid)) from pg_class
                   where relnamespace = 'dtpg'::regnamespace"""
    hub.client.schedule_many(await_go, range(10))
    add_ended(hub)
    with hub.db.transaction():
        before = hub.value(rows_read)
        assert hub.rows("select name, pending from dtpg.backlog") == [("await_go", 10)]
        assert hub.value("select dtpg.demand('orchestration', 'await_go')") == 10
        assert hub.value(rows_read) - before < 500
