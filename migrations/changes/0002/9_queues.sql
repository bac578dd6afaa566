-- Schema 1 kept an item's route and priority in its row, and the rest in the top byte of its position:
-- three ranks for each priority, by who had written the history, and the suspects from rank 57 on.
create table dtpg.queues (
    id integer generated always as identity primary key,
    kind dtpg.kind not null,
    priority smallint not null,
    is_suspect boolean not null,
    name text collate "C" not null,
    version text collate "C" not null,
    history text collate "C" not null check (history in ('none', 'native', 'sdk'))
);
create index queues_by_route on dtpg.queues (name, kind, version, priority);

drop view dtpg.work;
drop index dtpg.work_items_ready;

-- A parked item has no rank, and gets its queue anew when it becomes ready.
create function dtpg.former_history(p_kind dtpg.kind, p_rank bigint) returns text language sql immutable as $$
    select coalesce(case when p_kind = 'orchestration' then (array['native', 'sdk'])[p_rank % 3 + 1] end, 'none')
$$;

insert into dtpg.queues (kind, priority, is_suspect, name, version, history)
select distinct kind, priority, coalesce(position >> 56 >= 57, false), name, version,
       dtpg.former_history(kind, position >> 56)
from dtpg.work_items;

create function dtpg.former_queue(p_kind dtpg.kind, p_priority smallint, p_name text, p_version text, p_rank bigint)
returns integer language plpgsql stable as $$
begin
    return (select id from dtpg.queues
            where name = p_name and kind = p_kind and version = p_version and priority = p_priority
              and is_suspect = coalesce(p_rank >= 57, false) and history = dtpg.former_history(p_kind, p_rank));
end $$;

-- Changing a type writes the table once, where an update would leave a dead copy of each row.
alter table dtpg.work_items add column queue_id integer, set (fillfactor = 50);
alter table dtpg.work_items
    alter column queue_id type integer using dtpg.former_queue(kind, priority, name, version, position >> 56),
    alter column queue_id set not null,
    alter column position type bigint using position & ((1::bigint << 56) - 1);
alter table dtpg.work_items drop column kind, drop column priority, drop column name, drop column version;
drop function dtpg.former_queue, dtpg.former_history;

create index work_items_ready on dtpg.work_items (queue_id, position)
    where worker_id is null and position is not null;
