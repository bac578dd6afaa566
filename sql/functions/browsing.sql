-- What the dashboard and its metrics read. The cost of each read, and the size of its answer, are
-- bounded however large the hub is. dtpg/client/browsing.py has the shape of each answer.

-- The beginning of a payload, and its whole size. Only a whole envelope can be decrypted.
create function dtpg.excerpt(p_payload text, p_characters integer) returns json
language sql stable as $$
    select case when p_payload is not null then
        json_build_object('size', octet_length(p_payload), 'text', case
            when octet_length(p_payload) < greatest(2 * p_characters, 400000) and dtpg.is_sealed(p_payload) then p_payload
            else substr(p_payload, 1, p_characters) end) end
$$;

create function dtpg.browse_hub() returns text
language sql stable security definer set timezone = 'UTC' as $$
    select json_build_object('now', dtpg.now(), 'database', current_database())::text
$$;

create function dtpg.browse_routes(p_cap integer) returns text
language plpgsql stable security definer set timezone = 'UTC' as $$
begin
    return json_build_object(
        'now', dtpg.now(),
        'routes', (select coalesce(json_agg(c), '[]') from (
            select c.*, array(select worker_name from dtpg.routes r
                              where r.kind = c.kind::dtpg.kind and r.name = c.name
                                and dtpg.covers(r.versions, coalesce(c.version, ''))
                              group by worker_name order by max(r.last_seen_at) desc) as hosts
            from dtpg.count_routes(p_cap) c) c),
        'workers', (select coalesce(json_object_agg(name, live), '{}') from (
            select name, count(*) as live from dtpg._workers where dtpg.is_live(seen_at) group by name) l),
        'stalled', (select coalesce(json_object_agg(name, stalled), '{}') from (
            select name, count(*) as stalled from (
                select name from dtpg._instances where stalled_reason is not null
                order by name limit p_cap) o group by name) s));
end $$;

-- Whether the instance has a pending or running activity of that name.
create function dtpg.awaits_activity(p_key bigint, p_name text) returns boolean language plpgsql stable as $$
begin
    return exists (select from (select kind, name, position, due_at from dtpg.items
                                where key = p_key offset 0) w
                   where kind = 'activity' and name = p_name and (position is not null or due_at <= dtpg.now()));
end $$;

-- The keys of all that may match, where an index can tell. Null if there are p_most or more.
create function dtpg.candidates(p_filter jsonb, p_most integer) returns bigint[]
language plpgsql stable as $$
declare
    v_prefix text := p_filter ->> 'prefix';
    v_keys bigint[];
begin
    if p_filter ? 'parent' then
        v_keys := array(
            select key from dtpg._instances
            where parent_key = (select key from dtpg._instances where instance_id = p_filter ->> 'parent')
            limit p_most);
    elsif p_filter ? 'tenant' then
        v_keys := array(select key from dtpg.instances_after(0, p_filter ->> 'tenant') limit p_most);
    elsif p_filter ? 'stalled' then
        v_keys := array(select key from dtpg._instances where stalled_reason is not null
                        order by name limit p_most);
    elsif p_filter ? 'activity' then
        v_keys := array(
            (select w.key from dtpg.queues q, lateral (select key from dtpg.ready_items(q.id, dtpg.lowest_position())) w
             where q.name = p_filter ->> 'activity' and q.kind = 'activity' limit p_most)
            union all
            (select key from dtpg.claimed_items where name = p_filter ->> 'activity')
            union all
            (select key from dtpg.work_items where due_at <= dtpg.now() order by due_at limit p_most));
    elsif v_prefix is not null then
        v_keys := array(select key from dtpg._instances
                        where instance_id >= v_prefix and instance_id <= v_prefix || chr(1114111)
                        order by instance_id limit p_most);
    end if;
    return case when cardinality(v_keys) < p_most then v_keys end;
end $$;

-- A page of the instances that match, newest first, below the key p_before. An index on status
-- would slow every turn, so a search reads at most p_scan instances and says where it stopped.
create function dtpg.browse_instances(p_filter jsonb, p_before bigint, p_limit integer, p_scan integer)
returns text language plpgsql stable security definer set timezone = 'UTC' as $$
declare
    v_candidates bigint[] := dtpg.candidates(p_filter, p_scan / 5);
    v_parent text := p_filter ->> 'parent';
    v_activity text := p_filter ->> 'activity';
    v_keys bigint[];
    v_stopped_at bigint;
begin
    v_keys := array(
        select key from (
            (select key, parent_id, dtpg.matches(o, p_filter) as is_match from dtpg._instances o
             where v_candidates is null and key < p_before order by key desc limit p_scan)
            union all
            (select key, parent_id, dtpg.matches(o, p_filter) from dtpg._instances o
             where key = any (v_candidates) and key < p_before order by key desc)) o
        where is_match and (v_parent is null or parent_id = v_parent)
          and (v_activity is null or dtpg.awaits_activity(key, v_activity))
        limit p_limit + 1);
    if v_candidates is null and cardinality(v_keys) <= p_limit then
        select key + 1 into v_stopped_at from dtpg._instances
        where key < p_before order by key desc offset p_scan limit 1;
    end if;
    return json_build_object(
        'older', case when cardinality(v_keys) > p_limit then v_keys[p_limit] else v_stopped_at end,
        'gave_up', v_stopped_at is not null,
        'rows', (select coalesce(json_agg(o order by o.key desc), '[]') from (
            select key, instance_id, name, version, status, created_at, updated_at, parent_id,
                   stalled_reason is not null as is_stalled
            from dtpg._instances where key = any (v_keys[:p_limit])) o));
end $$;

-- What dtpg.read_states leaves out or gives whole, and a stretch of the history: from the turn
-- p_turn on, or up to it. A stretch is at most 1000 turns, and 1 MiB beyond its first.
create function dtpg.browse_instance(p_instance_id text, p_turn integer, p_backwards boolean, p_characters integer)
returns text language plpgsql stable security definer set timezone = 'UTC' as $$
begin
    return (
        select json_build_object(
            'turns', o.turns, 'execution', o.execution, 'is_cancelled', o.cancelled,
            'input', dtpg.excerpt(o.input, p_characters), 'output', dtpg.excerpt(o.output, p_characters),
            'custom_status', dtpg.excerpt(o.custom_status, p_characters),
            'first_turn', coalesce(h.first_turn, 0), 'stretch', coalesce(h.events, '[]'))
        from dtpg._instances o, lateral (
            select min(turn) as first_turn, json_agg(events order by turn) as events from (
                select turn, events, sum(octet_length(events)) over (
                           order by case when p_backwards then -turn else turn end)
                       - octet_length(events) as bytes_before
                from dtpg.history
                where key = o.key and turn between
                    case when p_backwards then least(p_turn, o.turns - 1) - 999 else p_turn end
                    and case when p_backwards then p_turn else p_turn + 999 end) t
            where bytes_before < 1024 * 1024) h
        where o.instance_id = p_instance_id and o.kind = 'orchestration');
end $$;

-- The work items of some of an instance's unfinished activities.
create function dtpg.browse_tasks(p_instance_id text, p_tasks jsonb) returns text
language plpgsql stable security definer set timezone = 'UTC' as $$
begin
    return (
        select coalesce(json_agg(w), '[]')
        from dtpg._instances o, jsonb_array_elements_text(p_tasks) t (task), lateral (
            select task, attempt, ready_at, worker_id is not null as is_claimed,
                   position is null as is_delayed,
                   (select name from dtpg._workers l where l.worker_id = w.worker_id) as worker,
                   dtpg.is_hosted(kind, name, version, 'none', require) as is_hosted
            from dtpg.items w
            where key = o.key and execution = o.execution and task = t.task::integer offset 0) w
        where o.instance_id = p_instance_id);
end $$;

-- A page of the entities whose ids begin with p_prefix, in id order, after the id p_after.
create function dtpg.browse_entities(p_prefix text, p_after text, p_limit integer, p_characters integer, p_cap integer)
returns text language plpgsql stable security definer set timezone = 'UTC' as $$
begin
    return (
        select coalesce(json_agg(e), '[]') from (
            select instance_id as entity_id, name, updated_at, dtpg.excerpt(output, p_characters) as state,
                   (select instance_id from dtpg._instances where key = o.locked_by) as locked_by,
                   (select count(*) from (
                       select from dtpg.inbox where key = o.key and type = 'operation' limit p_cap) i) as backlog
            from dtpg._instances o
            where instance_id >= p_prefix and instance_id <= p_prefix || chr(1114111)
              and instance_id > p_after and kind = 'entity'
            order by instance_id limit p_limit) e);
end $$;

create function dtpg.browse_dead_letters(p_after bigint, p_limit integer, p_characters integer)
returns text language plpgsql stable security definer set timezone = 'UTC' as $$
begin
    return (
        select coalesce(json_agg(d), '[]') from (
            select id, type, target_id, name, version, sender_id, created_at, awaits_operation,
                   dtpg.excerpt(payload, p_characters) as payload, failure
            from dtpg._dead_letters where id > p_after order by id limit p_limit) d);
end $$;
