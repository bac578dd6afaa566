-- What clients read, and histories. Times are in UTC: further east, a distant timer would fall in the year 10000.

-- What a live instance waits for: its first hundred of each sort. It is inlined, so that a page of
-- instances starts its large plan once.
create function dtpg.waits_of(p_key bigint, p_execution integer, p_events jsonb, p_updated_at timestamptz)
returns table (waits json) language sql stable as $$
    select json_agg(w order by w.since) from (
        (select kind::text, name, nullif(version, '') as version,
                -- A sticky instance keeps one claimed item through many turns.
                case when task = 0 and worker_id is not null then greatest(created_at, p_updated_at)
                     else created_at end as since,
                case when worker_id is not null then 'running'
                     when position is null then 'delayed'
                     when exists (select from dtpg._limits) and dtpg.is_gated(history)
                          and dtpg.room_for(kind, name) = 0 then 'limited'
                     when position < 0 or dtpg.is_gated(history) and dtpg.is_tenant_full(kind, name, tenant)
                         then 'limited'
                     else 'pending' end as state,
                due_at as until, attempt, last_failure, null as instance_id,
                (select count(*) from dtpg.live_hosts(kind, name, version, require)) as live_workers,
                dtpg.unpinned(require) as require, dtpg.pin_in(require) as pinned_to,
                case when worker_id is null and require <> '{}' then dtpg.missing_label(kind, name, version, require)
                end as missing_label
         from dtpg.items where key = p_key and execution in (0, p_execution) limit 100)
        union all
        (select 'timer', null, null, created_at, 'delayed', due_at, null, null, null, null, '{}', null, null
         from dtpg.timers where key = p_key order by task limit 100)
        union all
        (select 'event', e.key, null, e.value::timestamptz, 'pending', null, null, null, null, null, '{}', null, null
         from jsonb_each_text(p_events) e limit 100)
        union all
        (select 'orchestration', name, nullif(version, ''), created_at, status::text, start_at,
                attempt, null, instance_id, (select count(*) from dtpg.live_hosts(kind, name, version, require)),
                require, null, case when require <> '{}' then dtpg.missing_label(kind, name, version, require) end
         from dtpg._instances
         where parent_key = p_key and parent_execution = p_execution and not dtpg.has_ended(status)
         limit 100)
        union all
        (select case when i.type = 'lock' then 'lock' else 'entity' end, e.name, null,
                p_updated_at, 'pending', null, null, null, e.instance_id,
                (select count(*) from dtpg.live_hosts('entity', e.name, '', '{}')), '{}', null, null
         from (select key, type from dtpg.inbox
               where sender_key = p_key and type in ('operation', 'lock')
                 and task is not null and execution = p_execution
                 and (type = 'operation'  -- a withdrawn lock request stays until its turn comes
                      or task = (select task from dtpg.critical_sections where key = p_key))
               limit 100) i,
         lateral (select name, instance_id from dtpg._instances where key = i.key offset 0) e)
    ) w
$$;

-- An instance's state, in the order of `StateRow` in dtpg/client/states.py.
create function dtpg.state_of(p_instance dtpg._instances, p_payloads boolean, p_waits json)
returns text language sql stable as $$
    select json_build_array(
        (p_instance).instance_id, (p_instance).key, (p_instance).execution, (p_instance).turns,
        (p_instance).request_id,
        (p_instance).name, nullif((p_instance).version, ''), (p_instance).status,
        (p_instance).created_at, (p_instance).updated_at,
        case when p_payloads then (p_instance).input end,
        case when p_payloads then (p_instance).output end,
        case when p_payloads then (p_instance).custom_status end,
        (p_instance).failure, (p_instance).tags, (p_instance).parent_id, (p_instance).stalled_reason,
        case when not dtpg.has_ended((p_instance).status) then p_waits end,
        (p_instance).suspended_reason, (p_instance).priority, (p_instance).start_at,
        case when dtpg.has_ended((p_instance).status) then (p_instance).unread_events end,
        case when not p_payloads then json_build_array(
            (p_instance).input is not null, (p_instance).output is not null,
            (p_instance).custom_status is not null) end,
        (p_instance).require, (p_instance).tenant)::text
$$;

-- A row for each of p_ids that exists. Its state is null until it has reached p_until, which is
-- 'started', 'ended', or null for any.
create function dtpg.read_states(p_ids jsonb, p_payloads boolean, p_until text)
returns table (instance_id text, key bigint, state text)
language plpgsql stable security definer set timezone = 'UTC' as $$
begin
    if p_until = 'ended' then  -- such a state has no waits, and is spared starting their plan
        return query
        select i.id, o.key, o.state from jsonb_array_elements_text(p_ids) i (id), lateral (
            select o.key, case when dtpg.has_ended(o.status) then dtpg.state_of(o, p_payloads, null) end as state
            from dtpg._instances o where o.instance_id = i.id and o.kind = 'orchestration' offset 0) o;
        return;
    end if;
    return query
    select i.id, o.key, o.state from jsonb_array_elements_text(p_ids) i (id), lateral (
        select o.key, case when p_until is null or o.status <> 'pending' then dtpg.state_of(o, p_payloads, (
                   select waits from dtpg.waits_of(o.key, o.execution, o.awaited_events, o.updated_at)))
               end as state
        from dtpg._instances o where o.instance_id = i.id and o.kind = 'orchestration' offset 0) o;
end $$;

create function dtpg.matches(p_instance dtpg._instances, p_filter jsonb) returns boolean
language sql stable as $$
    select (p_instance).kind = 'orchestration' and (p_instance).former_id is null
       and coalesce((p_instance).name = p_filter ->> 'name', true)
       and coalesce((p_instance).version = p_filter ->> 'version', true)
       and coalesce(coalesce((p_instance).tenant, '') = p_filter ->> 'tenant', true)
       and coalesce(p_filter -> 'statuses' ? (p_instance).status::text, true)
       and coalesce((p_instance).created_at >= (p_filter ->> 'created_from')::timestamptz, true)
       and coalesce((p_instance).created_at < (p_filter ->> 'created_to')::timestamptz, true)
       and coalesce(starts_with((p_instance).instance_id, p_filter ->> 'prefix'), true)
       and coalesce(coalesce((p_instance).tags, '{}') @> (p_filter -> 'tags'), true)
       and coalesce(((p_instance).stalled_reason is not null) = (p_filter -> 'stalled')::boolean, true)
$$;

-- The instances after a key, in order: one tenant's, or all for null.
create function dtpg.instances_after(p_key bigint, p_tenant text) returns setof dtpg._instances
language sql stable as $$
    (select * from dtpg._instances where p_tenant is null and key > p_key order by key offset 0)
    union all
    (select * from dtpg._instances where p_tenant is not null and tenant = p_tenant and key > p_key
     order by key offset 0)
$$;

-- A page of the instances that match, oldest first, after the key p_after.
create function dtpg.query_states(p_filter jsonb, p_payloads boolean, p_after bigint, p_limit integer)
returns setof text language plpgsql stable security definer set timezone = 'UTC' as $$
begin
    return query
    select dtpg.state_of(o, p_payloads, (
        select waits from dtpg.waits_of(o.key, o.execution, o.awaited_events, o.updated_at)))
    from dtpg.instances_after(p_after, p_filter ->> 'tenant') o
    where dtpg.matches(o, p_filter) limit p_limit;
end $$;

-- A page of the entities whose ids begin with p_filter.prefix, in id order, after the id p_after.
create function dtpg.query_entities(p_filter jsonb, p_after text, p_limit integer)
returns setof text language plpgsql stable security definer as $$
declare
    v_prefix text := p_filter ->> 'prefix';
    v_last text := case when p_filter ? 'exact' then v_prefix else v_prefix || chr(1114111) end;
begin
    return query
    select json_build_array(
               o.instance_id, o.updated_at, case when p_filter ? 'include_state' then o.output end,
               (select instance_id from dtpg._instances where key = o.locked_by),
               (select count(*) from dtpg.inbox where key = o.key and type = 'operation'))::text
    from dtpg._instances o
    where o.instance_id >= v_prefix and o.instance_id <= v_last and o.instance_id > p_after
      and o.kind = 'entity' and (o.output is not null or p_filter ? 'include_transient')
      and coalesce(o.updated_at >= (p_filter ->> 'modified_from')::timestamptz, true)
      and coalesce(o.updated_at < (p_filter ->> 'modified_to')::timestamptz, true)
    order by o.instance_id limit p_limit;
end $$;

-- History from a given turn on, for each {key, execution, turn}, as much as fits one reply.
-- Turn -1 is the input. It takes no lock, so a slow reader holds up nobody.
create function dtpg.read_histories(p_wanted jsonb)
returns table (key bigint, turn integer, events text) language plpgsql security definer as $$
begin
    return query
    select h.key, h.turn, h.events from (
        select w.key, h.turn, h.events,
               sum(dtpg.size(h.events)) over (rows unbounded preceding) - dtpg.size(h.events) as before
        from jsonb_to_recordset(p_wanted) w (key bigint, execution integer, turn integer),
        lateral (select o.input from dtpg._instances o
                 where o.key = w.key and o.execution = w.execution offset 0) o,
        lateral (select -1 as turn, o.input as events where w.turn < 0
                 union all
                 (select h.turn, h.events from dtpg.history h
                  where h.key = w.key and h.turn >= w.turn order by h.turn)
                 offset 0) h
        limit 20000) h
    where h.before < dtpg.batch_bytes();
end $$;
