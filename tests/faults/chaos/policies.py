"""The run's limits and its schedule, and the witnesses that watch them from inside the database."""

from datetime import UTC, datetime, timedelta

import dtpg
from dtpg.store.connect import connect

BOOKINGS_AT_ONCE = 2
PAYMENTS_AT_ONCE = 10
BOOKINGS_A_PERIOD, PERIOD = 3, timedelta(milliseconds=100)
TICK = timedelta(milliseconds=250)

# The triggers count for themselves, in the claiming transaction, and use nothing of limits.sql.
_WITNESSES = """
create table bookings (instance_id text, nonce text);
create table claims (name text, at timestamptz, in_use bigint);
create table begun (key bigint primary key);

create function note_claim() returns trigger language plpgsql as $$
declare
    v_queue dtpg.queues := (select q from dtpg.queues q where id = new.queue_id);
begin
    if v_queue.name = 'pay' and v_queue.history = 'none' then
        delete from public.begun b where ctid = any (array(
            select ctid from public.begun b
            where (select status from dtpg._instances where key = b.key)
                  is distinct from 'running'
            for update skip locked));
        insert into public.claims select 'pay', clock_timestamp(), count(*) from (
            select key from dtpg.claimed_items where name = 'pay'
            union
            select key from public.begun b
            where (select status from dtpg._instances where key = b.key) = 'running') live;
    elsif v_queue.name in ('book', 'book_async') then
        insert into public.claims select v_queue.name, clock_timestamp(), count(*)
        from dtpg.claimed_items where name = v_queue.name;
    end if;
    return null;
end $$;

create trigger claimed after update of worker_id on dtpg.work_items for each row
when (new.worker_id is not null) execute function note_claim();

create function note_beginning() returns trigger language plpgsql as $$
begin
    insert into public.begun values (new.key);
    return null;
end $$;

create trigger began after update of status on dtpg._instances for each row
when (new.name = 'pay' and old.status = 'pending') execute function note_beginning();

create table eager_endings (writer text);

create function note_eager_ending() returns trigger language plpgsql as $$
declare
    v_stack text;
begin
    get diagnostics v_stack = pg_context;
    insert into public.eager_endings
    values (substring(v_stack from 'commit_steps|commit_turns|spill_eager'));
    return null;
end $$;

create trigger eager_ended after update of eager_token on dtpg._instances for each row
when (old.eager_token is not null) execute function note_eager_ending();
"""

MUST_BE_EMPTY = {
    "a concurrency that was passed": f"""
        select * from claims
        where in_use > case name when 'book' then {BOOKINGS_AT_ONCE}
                                 when 'pay' then {PAYMENTS_AT_ONCE} end""",
    "a rate that was passed": f"""
        select at from (select at, lag(at, {BOOKINGS_A_PERIOD}) over (order by at) as earlier
                        from claims where name = 'book_async') c
        where at - earlier < interval '{PERIOD}'""",
    "a limit that no witness saw": """
        select unnest(array['book', 'book_async', 'pay']) except select name from claims""",
    "an end of an eager activity that never came about": """
        select unnest(array['commit_steps', 'commit_turns', 'spill_eager'])
        except select writer from eager_endings""",
    "a tick lost or repeated": """
        select *
        from (select generate_series(start_at, end_at, "interval") as at from dtpg.schedules) due
        full join (select substr(instance_id, length('tick:') + 1)::timestamptz as at,
                          count(*) as runs
                   from dtpg.instances where name = 'tick' group by 1) ran on ran.at = due.at
        where due.at is null or runs is distinct from 1""",
}


def set_up(url):
    with connect(url) as db, dtpg.Client(url) as client:
        db.execute(_WITNESSES)
        client.set_limit("activity", "book", concurrency=BOOKINGS_AT_ONCE)
        client.set_limit("activity", "book_async", rate=BOOKINGS_A_PERIOD, per=PERIOD)
        client.set_limit("orchestration", "pay", concurrency=PAYMENTS_AT_ONCE)
        _schedule(client, start_at=datetime.now(UTC))


def end_schedule(url):
    with dtpg.Client(url) as client:
        [schedule] = client.schedules()
        ends = datetime.now(UTC) + timedelta(seconds=2)  # ahead, so that no later tick has started
        _schedule(client, start_at=schedule.start_at, end_at=ends)


def _schedule(client, **bounds):
    client.create_schedule("tick", "tick", interval=TICK, overlap="allow", catch_up="all", **bounds)
