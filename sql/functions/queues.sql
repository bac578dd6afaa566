-- Finding queues, and putting instances in theirs.

create function dtpg.history_of(p_kind dtpg.kind, p_sdk boolean) returns text language sql immutable as $$
    select case when p_kind <> 'orchestration' or p_sdk is null then 'none' when p_sdk then 'sdk' else 'native' end
$$;

-- Whether this is a queue of instances that have had no turn.
create function dtpg.is_new(p_kind dtpg.kind, p_history text) returns boolean
language sql immutable as $$ select p_kind = 'orchestration' and p_history = 'none' $$;

-- It is inlined, so a statement on many rows tries it before it calls dtpg.queue_for.
-- `no_tenant` is the tenant of its items that have none.
create function dtpg.find_queue(
    p_kind dtpg.kind, p_name text, p_version text, p_priority smallint, p_require jsonb,
    p_history text default 'none', p_is_suspect boolean default false
) returns table (id integer, no_tenant text) language sql stable as $$
    select id, case when tenants_since is not null then '' end from dtpg.queues
    where name = p_name and kind = p_kind and version = p_version and priority = p_priority
      and require = p_require and history = p_history and is_suspect = p_is_suspect
    limit 1
$$;

-- The id of that queue, which is added if there is none.
create function dtpg.queue_for(
    p_kind dtpg.kind, p_name text, p_version text, p_priority smallint, p_require jsonb,
    p_history text default 'none', p_is_suspect boolean default false
) returns integer language plpgsql as $$
declare
    v_id integer := (
        select id from dtpg.find_queue(p_kind, p_name, p_version, p_priority, p_require, p_history, p_is_suspect));
begin
    if v_id is null then
        insert into dtpg.queues (kind, name, version, priority, require, history, is_suspect)
        values (p_kind, p_name, p_version, p_priority, p_require, p_history, p_is_suspect) returning id into v_id;
    end if;
    return v_id;
end $$;

-- The queue that an item goes back to, since its instance may have begun meanwhile.
-- With a null p_is_suspect, it stays what it was.
create function dtpg.requeue(p_queue_id integer, p_key bigint, p_is_suspect boolean default null)
returns integer language plpgsql as $$
begin
    return (select dtpg.queue_for(kind, name, version, priority, require,
                                  dtpg.history_of(kind, (select sdk from dtpg._instances where key = p_key)),
                                  coalesce(p_is_suspect, is_suspect))
            from dtpg.queues where id = p_queue_id);
end $$;

-- The ready items of a queue, from a position on.
create function dtpg.ready_items(p_queue_id integer, p_position bigint default 0)
returns setof dtpg.work_items language sql stable as $$
    select * from dtpg.work_items
    where queue_id = p_queue_id and worker_id is null and position >= p_position order by position
$$;

-- Of these cursors, the first in each queue.
create function dtpg.earliest(p_cursors dtpg.queue_cursor[]) returns dtpg.queue_cursor[]
language plpgsql immutable as $$
begin
    if cardinality(p_cursors) > 1 then
        return array(select (queue_id, min(position))::dtpg.queue_cursor from unnest(p_cursors) group by queue_id);
    end if;
    return p_cursors;
end $$;

-- Where each queue of one name begins, if it has work.
create function dtpg.cursors_of(p_kind dtpg.kind, p_name text) returns dtpg.queue_cursor[]
language plpgsql stable as $$
begin
    -- Each version that was ever called leaves its queues behind, and then it is cheaper to hop.
    if exists (select from dtpg.queues where name = p_name and kind = p_kind offset 32) then
        return array(select (id, position)::dtpg.queue_cursor from dtpg.queues_at(dtpg.all_cursors())
                     where name = p_name and kind = p_kind);
    end if;
    return array(select (q.id, w.position)::dtpg.queue_cursor
                 from dtpg.queues q, lateral (select position from dtpg.ready_items(q.id) limit 1) w
                 where q.name = p_name and q.kind = p_kind);
end $$;

-- The same for every name. It hops from one queue that has work to the next, so its cost follows
-- neither the backlog nor the names declared.
create function dtpg.all_cursors() returns dtpg.queue_cursor[] language plpgsql stable as $$
declare
    v_cursor dtpg.queue_cursor := (0, 0);
    v_cursors dtpg.queue_cursor[] := '{}';
begin
    loop
        select queue_id, position into v_cursor from dtpg.work_items
        where worker_id is null and position is not null and queue_id > v_cursor.queue_id
        order by queue_id, position limit 1;
        exit when not found;
        if v_cursor.position < 0 then  -- held: see promotion.sql
            v_cursor.position := (select position from dtpg.ready_items(v_cursor.queue_id) limit 1);
            continue when v_cursor.position is null;
        end if;
        v_cursors := v_cursors || v_cursor;
    end loop;
    return v_cursors;
end $$;

-- Each cursor with its queue.
create function dtpg.queues_at(p_cursors dtpg.queue_cursor[]) returns table (
    id integer, kind dtpg.kind, priority smallint, is_suspect boolean, name text, version text, history text,
    require jsonb, tenants_since bigint, "position" bigint, place bigint
) language sql stable as $$
    select q.*, c.position, c.ordinality from unnest(p_cursors) with ordinality c,
    lateral (select * from dtpg.queues where id = c.queue_id offset 0) q
$$;

-- Gives each of these locked instances its own work item, unless it cannot run. If it has one that
-- a worker holds, that worker is told to come for the mail.
create function dtpg.wake(p_keys bigint[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_holder record;
    v_ready dtpg.queue_cursor[] := '{}';
begin
    for v_holder in  -- null: they have no item; 0: it is waiting for a worker
        select (select coalesce(worker_id, 0) from dtpg.work_items
                where key = k.key and execution = 0 and task = 0) as worker_id,
               array_agg(k.key order by k.place) as keys
        from unnest(p_keys) with ordinality k (key, place) group by 1
    loop
        if v_holder.worker_id is null then
            v_ready := dtpg.enqueue(v_holder.keys);
        elsif v_holder.worker_id <> 0 then
            perform dtpg.announce_instances('dtpg_worker_' || v_holder.worker_id, v_holder.keys);
        end if;
    end loop;
    return v_ready;
end $$;

-- The same for instances that are known to have no work item.
create function dtpg.enqueue(p_keys bigint[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_ready dtpg.queue_cursor[];
begin
    with made as (
        insert into dtpg.work_items
            (key, execution, task, queue_id, tenant, bytes, created_at, ready_at, position, due_at)
        select k.key, 0, 0, i.queue_id, i.tenant, i.bytes, dtpg.now(), dtpg.now(),
               case when i.later is not null then null
                    when i.tenant is null then nextval('dtpg.positions')
                    else dtpg.next_position(i.queue_id, i.tenant) end, i.later
        from unnest(p_keys) k (key), lateral (
            select coalesce(q.id, dtpg.queue_for(kind, name, version, priority, require, dtpg.history_of(kind, sdk)))
                       as queue_id,
                   coalesce(tenant, q.no_tenant) as tenant,
                   dtpg.size(case when kind = 'entity' then output when turns = 0 then input end) as bytes,
                   case when start_at > dtpg.now() then start_at end as later
            from dtpg._instances
            left join dtpg.find_queue(kind, name, version, priority, require, dtpg.history_of(kind, sdk)) q on true
            where key = k.key and status in ('pending', 'running') offset 0) i
        returning queue_id, position)
    select array(select (queue_id, position)::dtpg.queue_cursor from made where position >= 0) into v_ready;
    return dtpg.earliest(v_ready);
end $$;

-- Takes a locked instance's own item away. A turn that is under way is then rejected.
create function dtpg.drop_own_item(p_key bigint) returns void language plpgsql as $$
begin
    perform dtpg.spill_eager(array[p_key]), dtpg.note_leaving_instance(p_key);
    delete from dtpg.work_items where key = p_key and execution = 0 and task = 0;
end $$;
