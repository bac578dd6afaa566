-- Schema 1 kept an item's route and priority in its row, and the rest in its rank, the top byte of its
-- position: three ranks for each priority, by who had written the history, and the suspects from 57 on.
-- The other bytes come from one sequence, so they alone keep the order within a queue. They now
-- count rounds, each of 65536 positions.
create table dtpg.queues (
    id integer generated always as identity primary key,
    kind dtpg.kind not null,
    priority smallint not null,
    is_suspect boolean not null,
    name text collate "C" not null,
    version text collate "C" not null,
    history text collate "C" not null check (history in ('none', 'native', 'sdk')),
    require jsonb not null default '{}'
);
create index queues_by_route on dtpg.queues (name, kind, version, priority, require);
create index queues_pinned on dtpg.queues (id) where require ? '@worker';

drop view dtpg.work;
drop index dtpg.work_items_ready;
alter table dtpg.work_items add column queue_id integer, set (fillfactor = 50);

do $$
declare
    v_queue_ids jsonb;  -- by route, priority and rank
begin
    -- A parked item has no rank, and gets its queue anew when it becomes ready.
    with ranks as (
        select *, coalesce(rank >= 57, false) as is_suspect,
               coalesce(case when kind = 'orchestration' then (array['native', 'sdk'])[rank % 3 + 1] end, 'none') as history
        from (select distinct kind, name, version, priority, position >> 56 as rank from dtpg.work_items) w),
    added as (
        insert into dtpg.queues (kind, name, version, priority, is_suspect, history)
        select distinct kind, name, version, priority, is_suspect, history from ranks
        returning *)
    select jsonb_object_agg((kind, name, version, priority, rank)::text, id) into v_queue_ids
    from ranks join added using (kind, name, version, priority, is_suspect, history);

    -- Changing a type writes the table once, where an update would leave a dead copy of each row.
    -- It allows no subquery, so the ids go in as a constant.
    execute format('
        alter table dtpg.work_items
            alter column queue_id type integer
                using (%L::jsonb -> (kind, name, version, priority, position >> 56)::text)::integer,
            alter column queue_id set not null,
            alter column position type bigint using (position & ((1::bigint << 56) - 1)) << 16', v_queue_ids);
end $$;

alter table dtpg.work_items drop column kind, drop column priority, drop column name, drop column version;
create index work_items_ready on dtpg.work_items (queue_id, position)
    where worker_id is null and position is not null;

create sequence dtpg.flushes;
alter sequence dtpg.positions start 65536 increment 65536;
select setval('dtpg.positions', last_value << 16) from dtpg.positions;
