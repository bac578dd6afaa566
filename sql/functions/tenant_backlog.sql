-- What waits for each tenant, and how much of it the tenants' limits allow.

-- Of a name's waiting work that limits apply to, how much its tenants have room for. It reads up to p_cap
-- items, or all for null. A null p_label_sets counts the work of every requirement.
create function dtpg.count_within_tenant_limits(
    p_kind dtpg.kind, p_name text, p_versions jsonb, p_cap bigint, p_label_sets jsonb[] default null
) returns bigint language plpgsql stable as $$
declare
    -- Only these can have room for held work.
    v_due text[] := array(select distinct tenant from (
        select tenant from dtpg.promotions where due_at <= dtpg.now() and name = p_name and kind = p_kind
        limit p_cap) p);
    v_room jsonb := dtpg.room_by_tenant(p_kind, p_name, v_due);
    v_waiting jsonb;
begin
    select jsonb_object_agg(tenant, count) into v_waiting from (
        select tenant, count(*) from (
            select tenant from (
                select version, require, coalesce(tenant, '') as tenant from dtpg.work
                where kind = p_kind and name = p_name and worker_id is null and dtpg.is_gated(history)
                union all
                select q.version, q.require, t.tenant from dtpg.queues q, unnest(v_due) t (tenant),
                lateral (select from dtpg.held_items(q.id, t.tenant) limit (v_room -> t.tenant)::integer) h
                where q.name = p_name and q.kind = p_kind) w
            where dtpg.covers(p_versions, version)
              and (require = '{}' or p_label_sets is null or dtpg.any_meets(p_label_sets, require))
            limit p_cap) w
        group by tenant) t;
    v_room := dtpg.room_by_tenant(p_kind, p_name, array(select jsonb_object_keys(v_waiting)));
    return (select coalesce(sum(least(value::bigint, (v_room -> key)::bigint)), 0) from jsonb_each(v_waiting));
end $$;

create function dtpg.is_tenant_full(p_kind dtpg.kind, p_name text, p_tenant text) returns boolean
language plpgsql stable as $$
begin
    if not dtpg.has_tenant_limits(p_kind, p_name) then
        return false;
    end if;
    p_tenant := coalesce(p_tenant, '');
    return coalesce(dtpg.room_by_tenant(p_kind, p_name, array[p_tenant]) -> p_tenant = '0', false);
end $$;

create function dtpg.read_tenant_backlog() returns table (
    tenant text, kind text, name text, pending bigint, running bigint, limited bigint, oldest_pending_at timestamptz
) language sql stable security definer as $$
    with counted as materialized (
        select kind, name, coalesce(tenant, '') as tenant, count(*) filter (where not is_running) as pending,
               count(*) filter (where is_running) as running,
               count(*) filter (where not is_running and dtpg.is_gated(history)) as gated,
               min(since) filter (where not is_running) as since
        from (select kind, name, tenant, history, since, coalesce(worker_id = any (array(
                         select worker_id from dtpg._workers where dtpg.is_live(seen_at))), false) as is_running
              from dtpg.work where kind <> 'entity'
              union all
              select q.kind, q.name, w.tenant, q.history, w.ready_at, false
              from dtpg.queues q, lateral (select * from dtpg.all_held_items(q.id) offset 0) w) w
        group by 1, 2, 3),
    rooms as materialized (
        select kind, name, array_agg(c) as tenants, case when dtpg.has_tenant_limits(kind, name)
                   then dtpg.room_by_tenant(kind, name, array_agg(tenant)) end as room
        from (select kind, name, tenant, jsonb_build_object(
                  'tenant', tenant, 'pending', pending, 'running', running, 'gated', gated, 'since', since) as c
              from counted) c
        group by kind, name)
    select nullif(c.tenant, ''), r.kind::text, r.name, c.pending, c.running,
           greatest(0, c.gated - (r.room -> c.tenant)::bigint), c.since
    from (select kind, name, tenants, room || '{}' as room from rooms offset 0) r, unnest(r.tenants) one,
    jsonb_to_record(one) c (tenant text, pending bigint, running bigint, gated bigint, since timestamptz)
$$;

-- For `dtpg doctor`: the limits of 0 that hold work back.
create function dtpg.paused_tenants() returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(p), '[]') from (
            select l.kind, l.name, '' as version, case when not l.is_default then l.tenant end as tenant, w.*
            from dtpg._tenant_limits l, lateral (
                select count(*) as pending, min(ready_at) as since from (
                    select w.ready_at from unnest(dtpg.queues_with_held_items(l.kind, l.name)) id, lateral (
                        (select ready_at from dtpg.work_items where not l.is_default and queue_id = id
                           and tenant = l.tenant and worker_id is null and position < 0 order by position)
                        union all
                        select ready_at from (select * from dtpg.all_held_items(id) limit dtpg.diagnosis_cap()) h
                        where l.is_default and (select is_default from dtpg.limit_for(l.kind, l.name, h.tenant))) w
                    limit dtpg.diagnosis_cap()) w) w
            where l.concurrency = 0 and w.pending > 0 limit 100) p);
end $$;

-- As dtpg.limit_deadlocks, for the slots of one tenant.
create function dtpg.tenant_deadlocks(p_before timestamptz) returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(d), '[]') from (
            select a.name, a.tenant
            from (select * from dtpg.admitted where tenant is not null limit dtpg.diagnosis_cap()) a,
            dtpg.limit_for('orchestration', a.name, a.tenant) l, lateral (
                select bool_or(status = 'pending' and created_at <= p_before) as is_held_back from (
                    select name, tenant, status, created_at from dtpg._instances where parent_key = a.key limit 100) c
                where name = a.name and coalesce(tenant, '') = a.tenant and not dtpg.has_ended(status)) c
            where dtpg.is_unfinished(a.key) and c.is_held_back is not null
            group by a.name, a.tenant, l.concurrency
            having l.concurrency > 0 and count(*) >= l.concurrency and bool_or(c.is_held_back)
            limit 20) d);
end $$;
