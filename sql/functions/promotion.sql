-- Work that a tenant's limit holds back has a negative position, where no claim looks. Promotion makes it
-- ready, oldest first, as far as the tenant has room. Promoting too much does no harm, since a claim checks again.
--
-- None is forgotten: whoever holds an item or frees a slot either has the name's lock and promotes, or leaves
-- a row in dtpg.promotions for whoever has it next. Heartbeats also go through all tenants, slowly.

-- An item that is held as it is queued counts its position from here.
create function dtpg.held_band() returns bigint language sql immutable as 'select -(1::bigint << 62)';

-- One that a claim has turned away counts from here, so it is promoted before those.
create function dtpg.lowest_position() returns bigint language sql immutable as 'select 2 * dtpg.held_band()';

create function dtpg.held_items(p_queue_id integer, p_tenant text) returns table (item tid, "position" bigint)
language sql stable as $$
    select item, position from dtpg.items_of_tenant(p_queue_id, p_tenant, dtpg.lowest_position(), -1)
$$;

create function dtpg.all_held_items(p_queue_id integer) returns setof dtpg.work_items language sql stable as $$
    select * from dtpg.work_items where queue_id = p_queue_id and worker_id is null and position < 0
$$;

create function dtpg.queues_with_held_items(p_kind dtpg.kind, p_name text) returns integer[]
language plpgsql stable as $$
begin
    return array(select id from dtpg.queues q where name = p_name and kind = p_kind
                   and exists (select from dtpg.all_held_items(q.id) order by position desc offset 0));
end $$;

create function dtpg.hold_items(p_items tid[]) returns void language plpgsql as $$
begin
    update dtpg.work_items set position = dtpg.lowest_position() + position, tenant = coalesce(tenant, '')
    where ctid = any (p_items);
end $$;

-- The position at which to hold a new item, or null if its tenant has no limit.
create function dtpg.held_position(p_queue_id integer, p_tenant text) returns bigint language plpgsql as $$
declare
    v_whose dtpg.tenant_of_name;
begin
    select q.kind, q.name, p_tenant into v_whose from dtpg.queues q, dtpg.limit_for(q.kind, q.name, p_tenant)
    where q.id = p_queue_id;
    if not found then
        return null;
    end if;
    perform dtpg.ask_for_promotion(array[v_whose]);
    return dtpg.held_band() + nextval('dtpg.positions');
end $$;

-- Wakes a worker for it, unless `dtpg.will_promote` says that this transaction is one that promotes.
create function dtpg.ask_for_promotion(p_whose dtpg.tenant_of_name[]) returns void language plpgsql as $$
begin
    insert into dtpg.promotions as p (kind, name, tenant, due_at)
    select distinct kind, name, tenant, dtpg.now() from unnest(p_whose)
    on conflict (tenant, name, kind, asked_by) do update set due_at = excluded.due_at where p.due_at > excluded.due_at;
    if found and current_setting('dtpg.will_promote', true) is distinct from 'on' then
        perform dtpg.announce_maintenance();
    end if;
end $$;

-- Asks for a promotion of each of these tenants when a claim next leaves its rate's window.
create function dtpg.await_windows(p_kind dtpg.kind, p_name text, p_tenants text[]) returns void
language plpgsql as $$
begin
    insert into dtpg.promotions (kind, name, tenant, due_at)
    select p_kind, p_name, t.tenant, w.opens_at
    from unnest(p_tenants) t (tenant), dtpg.limit_for(p_kind, p_name, t.tenant) l, dtpg.window_of(l, t.tenant) w
    on conflict do nothing;
end $$;

-- For a changed limit: asks for the promotion of one tenant, or for null of all that have held work.
create function dtpg.reconsider(p_kind dtpg.kind, p_name text, p_tenant text) returns void language plpgsql as $$
begin
    perform dtpg.ask_for_promotion(case when p_tenant is not null then array[(p_kind, p_name, p_tenant)::dtpg.tenant_of_name]
        else array(select (p_kind, p_name, t.tenant)::dtpg.tenant_of_name
                   from unnest(dtpg.queues_with_held_items(p_kind, p_name)) id, dtpg.tenants_in(id, null) t) end);
end $$;

-- The tenants that have unclaimed items in a queue, in order, after p_after. It hops from one to the next.
create function dtpg.tenants_in(p_queue_id integer, p_after text) returns table (tenant text)
language sql stable as $$
    with recursive hop as (
        (select tenant from dtpg.work_items
         where queue_id = p_queue_id and worker_id is null and tenant >= coalesce(p_after || chr(1), '')
         order by tenant limit 1)
        union all
        select w.tenant from hop, lateral (
            select tenant from dtpg.work_items where queue_id = p_queue_id and worker_id is null and tenant > hop.tenant
            order by tenant limit 1) w)
    select tenant from hop
$$;

-- Call these before an activity's item goes or is parked, and before an instance gives up its slot or its turn.
-- A null p_task stands for all of the instance's.
create function dtpg.note_leaving_items(p_key bigint, p_execution integer default null, p_task integer default null)
returns void language plpgsql as $$
begin
    if exists (select from dtpg._tenant_limits) then
        perform dtpg.ask_for_promotion(array(
            select (kind, name, coalesce(tenant, ''))::dtpg.tenant_of_name
            from (select * from dtpg.items where key = p_key and execution = p_execution and task = p_task
                  union all
                  select * from dtpg.items where key = p_key and p_task is null offset 0) w
            where dtpg.has_tenant_limits(kind, name)));
    end if;
end $$;

create function dtpg.note_leaving_instance(p_key bigint) returns void language plpgsql as $$
begin
    if exists (select from dtpg._tenant_limits) then
        perform dtpg.ask_for_promotion(array(
            select (kind, name, coalesce(tenant, ''))::dtpg.tenant_of_name from dtpg._instances
            where key = p_key and dtpg.has_tenant_limits(kind, name)));
    end if;
end $$;

-- The same for an exchange, which promotes at its end: whose slots its results and endings are about to free.
create function dtpg.slots_reported(p_bulk dtpg.bulk) returns dtpg.tenant_of_name[] language plpgsql as $$
begin
    if not exists (select from dtpg._tenant_limits) then
        return null;
    end if;
    perform set_config('dtpg.will_promote', 'on', true);
    return array(
        select (q.kind, q.name, coalesce(w.tenant, ''))::dtpg.tenant_of_name
        from unnest(p_bulk.results || p_bulk.folded) r,
        lateral (select queue_id, tenant from dtpg.work_items
                 where key = r.key and execution = r.execution and task = r.task offset 0) w,
        lateral (select kind, name from dtpg.queues where id = w.queue_id offset 0) q
        union all
        select (o.kind, o.name, coalesce(o.tenant, ''))::dtpg.tenant_of_name from unnest(p_bulk.turns) t,
        lateral (select kind, name, tenant from dtpg._instances where key = t.key offset 0) o
        where t.status is not null);
end $$;

-- Promotes for these tenants, and for a share of those that are due. It waits for no lock, and its caller
-- must wait for none afterwards.
create function dtpg.promote(p_freed dtpg.tenant_of_name[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_name record;
    v_ready dtpg.queue_cursor[];
begin
    if p_freed is null and dtpg.next_promotion_in() is distinct from 0 then
        return null;
    end if;
    perform set_config('dtpg.will_promote', 'on', true);
    for v_name in
        select kind, name, array_agg(distinct tenant) as tenants, bool_or(is_due) as has_due,
               array_agg((kind, name, tenant)::dtpg.tenant_of_name) filter (where not is_due) as freed
        from (select kind, name, tenant, false as is_due from unnest(p_freed)
              union all
              (select kind, name, tenant, true from dtpg.promotions where due_at <= dtpg.now()
               order by due_at limit 1000)) p
        group by kind, name
    loop
        continue when not (v_name.has_due or dtpg.has_tenant_limits(v_name.kind, v_name.name));
        if dtpg.try_to_lock_tenants(v_name.kind, v_name.name) then
            v_ready := v_ready || dtpg.promote_tenants(v_name.kind, v_name.name, v_name.tenants);
        elsif v_name.freed is not null then
            perform dtpg.ask_for_promotion(v_name.freed);
        end if;
    end loop;
    return dtpg.earliest(v_ready);
end $$;

-- The caller has the name's lock. Each queue gets all of a tenant's room, since it may have no worker.
create function dtpg.promote_tenants(p_kind dtpg.kind, p_name text, p_tenants text[]) returns dtpg.queue_cursor[]
language plpgsql as $$
declare
    v_no_limit constant integer := 2e9;
    v_budget integer := 2000;  -- how many more items this call may promote
    v_queues integer[];
    v_room jsonb;
    v_share record;
    v_most integer;
    v_moved record;
    v_ready dtpg.queue_cursor[];
begin
    delete from dtpg.promotions where ctid = any (array(
        select p.ctid from unnest(p_tenants) t (tenant), lateral (
            select ctid from dtpg.promotions where tenant = t.tenant and name = p_name and kind = p_kind
            for update skip locked) p));
    if p_kind = 'orchestration' then  -- so that the count below does not read the instances that have ended
        delete from dtpg.admitted where ctid = any (array(
            select a.ctid from unnest(p_tenants) t (tenant), lateral (
                select ctid from dtpg.admitted where name = p_name and tenant = t.tenant
                  and not dtpg.is_unfinished(key) and dtpg.is_unfinished(reserved_by) is not true
                for update skip locked) a));
    end if;
    v_queues := dtpg.queues_with_held_items(p_kind, p_name);
    p_tenants := array(select distinct t.tenant from unnest(v_queues) q (id), unnest(p_tenants) t (tenant)
                       where exists (select from dtpg.held_items(q.id, t.tenant) order by position desc offset 0));
    if p_tenants = '{}' then
        return null;
    end if;

    v_room := dtpg.room_by_tenant(p_kind, p_name, p_tenants);
    for v_share in  -- what a tenant already has ready uses up its room
        select q.id, t.tenant, r.room - (
                   select count(*) from (
                       select from dtpg.items_of_tenant(q.id, t.tenant, coalesce(dtpg.front_of(q.id, null), 0))
                       limit least(r.room, 10000)) w) as room
        from unnest(v_queues) q (id), unnest(p_tenants) t (tenant),
        coalesce((v_room -> t.tenant)::integer, v_no_limit) r (room)
        where r.room > 0
    loop
        continue when v_share.room <= 0;
        v_most := least(v_share.room, v_budget);
        with promoted as (
            update dtpg.work_items w set position = dtpg.next_position(v_share.id, v_share.tenant, p_may_hold => false)
            from unnest(array(select ctid from dtpg.work_items
                              where queue_id = v_share.id and tenant = v_share.tenant and worker_id is null and position < 0
                              order by position limit v_most for update skip locked)) h (item)
            where w.ctid = h.item
            returning position)
        select count(*), min(position) into v_moved from promoted;
        if v_moved.count > 0 then
            v_ready := v_ready || (v_share.id, v_moved.min)::dtpg.queue_cursor;
        end if;
        if v_moved.count = v_budget then
            perform dtpg.ask_for_promotion(array[(p_kind, p_name, v_share.tenant)::dtpg.tenant_of_name]);
        end if;
        v_budget := v_budget - v_moved.count;
    end loop;
    perform dtpg.await_windows(p_kind, p_name, p_tenants);
    return v_ready;
end $$;

-- Seconds until a promotion is due, or null if none is asked for.
create function dtpg.next_promotion_in() returns float8 language plpgsql stable as $$
begin
    return (select greatest(0, date_part('epoch', due_at - dtpg.now())) from dtpg.promotions order by due_at limit 1);
end $$;

-- A heartbeat's share: it forgets old claims, and promotes for the next few tenants of one queue.
create function dtpg.tend_tenant_limits() returns void language plpgsql as $$
declare
    v_most constant integer := 100;
    v_scan dtpg.promotion_scan;
    v_queue dtpg.queues;
    v_tenants text[];
begin
    delete from dtpg.tenant_claims where ctid = any (array(
        select ctid from dtpg.tenant_claims where expires_at < dtpg.now() - interval '1 second'
        order by expires_at limit 10000 for update skip locked));
    if not exists (select from dtpg._tenant_limits)
       or not pg_try_advisory_xact_lock(hashtext('dtpg promotion scan'), 0) then
        return;
    end if;
    delete from dtpg.promotion_scan returning * into v_scan;
    select * into v_queue from dtpg.queues q
    where id >= coalesce(v_scan.queue_id, 0) and exists (select from dtpg.all_held_items(q.id) offset 0)
    order by id limit 1;
    if not found then
        return;
    end if;
    v_tenants := array(select tenant from dtpg.tenants_in(
        v_queue.id, case when v_queue.id = v_scan.queue_id then nullif(v_scan.tenant, '') end) limit v_most);
    insert into dtpg.promotion_scan  -- after a queue's last tenant, it goes on with the next queue
    values (v_queue.id + (cardinality(v_tenants) < v_most)::integer, coalesce(v_tenants[v_most], ''));
    perform dtpg.announce(dtpg.promote(array(
        select (v_queue.kind, v_queue.name, tenant)::dtpg.tenant_of_name from unnest(v_tenants) tenant)));
end $$;
