-- A queue is the ready items of one route (kind, name, version) and one rank. The rank is the top
-- byte of an item's position, so a queue is a single range of the index and lower goes first.
-- Each priority has three ranks, its lanes:
--   0  activities, entities, and instances that dtpg's own workers have begun
--   1  instances that Microsoft's SDKs have begun
--   2  new instances, which any may begin
-- After the lowest priority come the suspects: items that may be what kills their workers.

create function dtpg.next_position(p_priority integer, p_lane integer) returns bigint
language sql as $$ select (((9 - p_priority) * 3 + p_lane)::bigint << 56) | nextval('dtpg.positions') $$;

create function dtpg.suspects_priority() returns integer language sql immutable as 'select -10';

create function dtpg.lane(p_position bigint) returns integer
language sql immutable as 'select ((p_position >> 56) % 3)::integer';

create function dtpg.is_new(p_position bigint) returns boolean
language sql immutable as 'select dtpg.lane(p_position) = 2';

create function dtpg.lane_for(p_kind dtpg.kind, p_sdk boolean) returns integer language sql immutable as $$
    select case when p_kind = 'orchestration' then coalesce(p_sdk::integer, 2) else 0 end
$$;

create function dtpg.lane_of(p_kind dtpg.kind, p_key bigint) returns integer language plpgsql stable as $$
begin
    return dtpg.lane_for(p_kind, case when p_kind = 'orchestration'
                                      then (select sdk from dtpg._instances where key = p_key) end);
end $$;

create function dtpg.queue_end(p_position bigint) returns bigint
language sql immutable as 'select ((p_position >> 56) + 1) << 56';

-- Of these places, the first in each queue.
create function dtpg.earliest(p_places dtpg.head[]) returns dtpg.head[] language plpgsql immutable as $$
begin
    if cardinality(p_places) <= 1 then
        return p_places;
    end if;
    return array(select (kind, name, version, min(position))::dtpg.head from unnest(p_places)
                 group by kind, name, version, dtpg.queue_end(position));
end $$;

-- The head of every queue that has work, or only of one name's. It hops from queue to queue, so
-- its cost follows their number, not the backlog or the names declared.
create function dtpg.queue_heads(p_kind dtpg.kind default null, p_name text default null)
returns setof dtpg.head language plpgsql stable as $$
declare
    v_head dtpg.head := (coalesce(p_kind, 'orchestration'), coalesce(p_name, ''), '', 0);
begin
    loop
        if p_name is null then
            select w.kind, w.name, w.version, w.position into v_head from dtpg.work_items w
            where w.worker_id is null and w.position is not null
              and (w.kind, w.name, w.version, w.position)
                  >= (v_head.kind, v_head.name, v_head.version, v_head.position)
            order by w.kind, w.name, w.version, w.position limit 1;
        else  -- by equality, or it would run on through the dead rows of other names
            select w.kind, w.name, w.version, w.position into v_head from dtpg.work_items w
            where w.worker_id is null and w.position is not null and w.kind = p_kind and w.name = p_name
              and (w.version, w.position) >= (v_head.version, v_head.position)
            order by w.version, w.position limit 1;
        end if;
        exit when not found;
        return next v_head;
        v_head.position := dtpg.queue_end(v_head.position);
    end loop;
end $$;

-- Gives each of these locked instances its own work item, unless it cannot run. If it has one that
-- a worker holds, that worker is told to come for the mail.
create function dtpg.wake(p_keys bigint[]) returns dtpg.head[] language plpgsql as $$
declare
    v_holder record;
    v_heads dtpg.head[] := '{}';
begin
    for v_holder in  -- null: they have no item; 0: it is waiting for a worker
        select (select coalesce(worker_id, 0) from dtpg.work_items
                where key = k.key and execution = 0 and task = 0) as worker_id,
               array_agg(k.key order by k.place) as keys
        from unnest(p_keys) with ordinality k (key, place) group by 1
    loop
        if v_holder.worker_id is null then
            v_heads := dtpg.enqueue(v_holder.keys);
        elsif v_holder.worker_id <> 0 then
            perform dtpg.announce_instances('dtpg_worker_' || v_holder.worker_id, v_holder.keys);
        end if;
    end loop;
    return v_heads;
end $$;

-- The same for instances that are known to have no work item.
create function dtpg.enqueue(p_keys bigint[]) returns dtpg.head[] language plpgsql as $$
declare
    v_heads dtpg.head[];
begin
    with made as (
        insert into dtpg.work_items
            (key, execution, task, kind, name, version, priority, bytes, created_at, ready_at,
             position, due_at)
        select k.key, 0, 0, o.kind, o.name, o.version, o.priority, o.bytes, dtpg.now(), dtpg.now(),
               case when o.later is null then dtpg.next_position(o.priority, dtpg.lane_for(o.kind, o.sdk)) end,
               o.later
        from unnest(p_keys) k (key), lateral (
            select kind, name, version, priority, sdk,
                   dtpg.size(case when kind = 'entity' then output when turns = 0 then input end) as bytes,
                   case when start_at > dtpg.now() then start_at end as later
            from dtpg._instances where key = k.key and status in ('pending', 'running') offset 0) o
        returning kind, name, version, position)
    select array(select (kind, name, version, position)::dtpg.head from made where position is not null)
    into v_heads;
    return dtpg.earliest(v_heads);
end $$;
