-- What turns ask for besides activities. Only the statements that the batch needs are run.
create function dtpg.apply_actions(p_turns dtpg.committed_turn[]) returns dtpg.queue_cursor[]
language plpgsql as $$
declare
    v_present text[] := array(select distinct jsonb_object_keys(t.actions) from unnest(p_turns) t);
    v_ready dtpg.queue_cursor[] := '{}';
    v_turn record;
begin
    if 'timers' = any (v_present) then
        insert into dtpg.timers (key, execution, task, created_at, due_at)
        select t.key, t.execution, a.task, dtpg.now(), a.due_at
        from unnest(p_turns) t, jsonb_to_recordset(t.actions -> 'timers') a (task integer, due_at timestamptz);
    end if;
    if 'starts' = any (v_present) then
        v_ready := v_ready || dtpg.start_from_turns(p_turns);
    end if;
    if 'section' = any (v_present) then
        perform dtpg.record_sections(p_turns);
    end if;
    if 'sends' = any (v_present) then
        perform dtpg.send_from_turns(p_turns);
    end if;
    if 'cancels' = any (v_present) then
        v_ready := v_ready || dtpg.cancel_tasks(p_turns);
    end if;
    if v_present && '{failed_signals, resumed_signals}' then
        perform dtpg.record_signals(p_turns);
    end if;
    if 'continuation' = any (v_present) then
        for v_turn in
            select t.key, a.* from unnest(p_turns) t,
                jsonb_to_record(t.actions -> 'continuation') a (input text, version text, events text, unread jsonb)
            where t.actions ? 'continuation'
        loop
            if v_turn.unread is not null then
                perform dtpg.carry_events(v_turn.key, v_turn.unread);
            end if;
            v_ready := v_ready
                || dtpg.begin_execution(v_turn.key, v_turn.input, v_turn.version, v_turn.events);
        end loop;
    end if;
    return v_ready;
end $$;

create function dtpg.send_from_turns(p_turns dtpg.committed_turn[]) returns void language plpgsql as $$
begin
    insert into dtpg.sends
        (target_id, target_key, type, execution, task, name, payload, sender_key, due_at, tenant)
    select * from (
        select coalesce(
                   s.target_id,
                   (select instance_id from dtpg._instances where key = s.target_key),
                   (select min(e collate "C") from unnest(s.entities) e)) as target_id,
               s.target_key, s.type,
               coalesce(s.execution, case when s.task is not null then t.execution end), s.task,
               s.name, s.payload, t.key, coalesce(s.due_at, '-infinity'),
               case when s.type in ('event', 'operation') then t.tenant end
        from unnest(p_turns) t, jsonb_to_recordset(t.actions -> 'sends') s (
            target_id text, target_key bigint, entities text[], type dtpg.message_type,
            execution integer, task integer, name text, payload text, due_at timestamptz)
        offset 0) s
    where s.target_id is not null;  -- else the caller that an entity answers has been purged
end $$;

-- Starts an orchestration's children, and the orchestrations that an entity asks for.
create function dtpg.start_from_turns(p_turns dtpg.committed_turn[]) returns dtpg.queue_cursor[]
language plpgsql as $$
declare
    v_starts dtpg.start[] := array(
        select dtpg.new_start(
                   s.instance_id, s.name,
                   case when p.key is null then gen_random_uuid()
                        else dtpg.derived_request_id(p.origin || '.' || s.task) end,
                   version => s.version, input => s.input, priority => coalesce(s.priority, t.priority), tags => s.tags,
                   start_at => s.start_at,
                   retry => s.retry || jsonb_build_object('input', s.input, 'version', s.version),
                   -- An entity is no parent. Its id serves only to say who asked, if the start is refused.
                   parent_key => p.key, parent_execution => p.execution, parent_task => s.task,
                   parent_id => t.instance_id, trace => coalesce(s.trace, p.trace),
                   require => dtpg.narrowed(t.require, s.require), tenant => coalesce(s.tenant, t.tenant))
        from unnest(p_turns) t
        left join lateral (
            select key, t.execution, trace,
                   dtpg.execution_id(request_id, key, t.execution) || '.' || rewinds as origin
            from dtpg._instances where key = t.key and kind = 'orchestration' offset 0) p on true,
        jsonb_to_recordset(t.actions -> 'starts') s (
            task integer, instance_id text, name text, version text, input text, priority smallint,
            tags jsonb, retry jsonb, trace text, start_at timestamptz, require jsonb, tenant text)
        where s.require is null or dtpg.may_start_child(t, s.task, s.require));
    v_keys bigint[] := dtpg.create_instances(v_starts);
    v_start dtpg.start;
begin
    if cardinality(v_keys) < cardinality(v_starts) and dtpg.free_child_ids(p_turns) then
        v_keys := v_keys || dtpg.create_instances(v_starts);
    end if;
    if cardinality(v_keys) < cardinality(v_starts) then
        foreach v_start in array v_starts loop
            perform dtpg.resolve_taken_id(v_start, v_keys);
        end loop;
    end if;
    return dtpg.enqueue(v_keys);
end $$;

-- Fails the task instead, if the child's own requirement conflicts with its parent's.
create function dtpg.may_start_child(p_turn dtpg.committed_turn, p_task integer, p_require jsonb) returns boolean
language plpgsql as $$
declare
    v_failure text := dtpg.conflict_between(p_turn.require, p_require);
begin
    if v_failure is not null then
        insert into dtpg.sends (target_id, target_key, type, execution, task, payload)
        values (p_turn.instance_id, p_turn.key, 'failed', p_turn.execution, p_task, v_failure);
    end if;
    return v_failure is null;
end $$;

-- An instance and its ancestors, each with the execution through which the line descends from it.
create function dtpg.lineage(p_key bigint)
returns table (key bigint, instance_id text, first_execution integer, through integer) language sql stable as $$
    with recursive line as (
        select key, coalesce(former_id, instance_id) as instance_id, first_execution, null::integer as through,
               parent_key, parent_execution
        from dtpg._instances where key = p_key
        union all
        select p.key, coalesce(p.former_id, p.instance_id), p.first_execution, l.parent_execution,
               p.parent_key, p.parent_execution
        from line l, lateral (select * from dtpg._instances where key = l.parent_key offset 0) p)
    select key, instance_id, first_execution, through from line
$$;

-- Whether the first instance descends from a run of the second's, or of one of its ancestors, that
-- has since been restarted, replaced or retried.
create function dtpg.is_of_earlier_run(p_key bigint, p_asker_key bigint) returns boolean
language plpgsql stable as $$
begin
    return exists (
        select from dtpg.lineage(p_key) old join dtpg.lineage(p_asker_key) new using (instance_id)
        where old.through is not null and (old.key <> new.key or old.through < new.first_execution));
end $$;

-- An ended instance gives up its id when a later run of its ancestor asks for it again. Microsoft's
-- SDKs also use a child's id again for each retry and generation. Says whether any did.
create function dtpg.free_child_ids(p_turns dtpg.committed_turn[]) returns boolean language plpgsql as $$
declare
    v_keys bigint[] := array(
        select o.key
        from unnest(p_turns) t, jsonb_to_recordset(t.actions -> 'starts') s (instance_id text, replaces boolean),
        lateral (select key from dtpg._instances
                 where instance_id = s.instance_id and case
                     when not dtpg.has_ended(status) then false
                     -- One that this very call has ended has yet to tell its parent.
                     when s.replaces and updated_at <> dtpg.now() then true
                     else dtpg.is_of_earlier_run(key, t.key) end
                 -- Waiting could deadlock, and skipping would fail the task. The worker tries again.
                 for update nowait) o);
begin
    perform dtpg.delete_instances(v_keys);
    return v_keys <> '{}';
end $$;

create function dtpg.resolve_taken_id(p_start dtpg.start, p_created bigint[]) returns void
language plpgsql as $$
declare
    v_found record;
    v_is_of_earlier_run boolean;
    v_failure text;
begin
    select key, request_id,  (parent_key, parent_execution, parent_task)
               = (p_start.parent_key, p_start.parent_execution, p_start.parent_task) as is_own
    into v_found from dtpg._instances where instance_id = p_start.instance_id;
    if v_found.request_id = p_start.request_id and v_found.key = any (p_created) then
        return;
    end if;

    v_is_of_earlier_run := dtpg.is_of_earlier_run(v_found.key, p_start.parent_key);
    if v_is_of_earlier_run and exists (select from dtpg.sends where type = 'terminate') then
        -- The earlier run's termination may be on its way to this one. The worker tries again.
        raise exception 'The id "%" is not free yet.', p_start.instance_id using errcode = 'lock_not_available';
    end if;
    v_failure := dtpg.failure('OrchestrationAlreadyExistsError',
        format('An orchestration with the id "%s" already exists.', p_start.instance_id) || case
            when v_is_of_earlier_run then ' An earlier run started it. Let it end or terminate it, then restart.'
            else '' end);
    if p_start.parent_key is null then
        insert into dtpg._dead_letters (type, target_id, name, version, sender_id, payload, failure, require, tenant)
        values ('start', p_start.instance_id, p_start.name, p_start.version, p_start.parent_id, p_start.input, v_failure,
                p_start.require, p_start.tenant);
        raise warning 'An entity did not start "%": that instance id is taken. It is kept as a dead letter.',
            p_start.instance_id;
    elsif v_found.is_own then
        -- The task's own earlier attempt, so its parent has been rewound.
        insert into dtpg.sends (target_id, target_key, type)
        values (p_start.instance_id, v_found.key, 'rewind');
    else
        insert into dtpg.sends (target_id, target_key, type, execution, task, payload)
        values (p_start.parent_id, p_start.parent_key, 'failed', p_start.parent_execution,
                p_start.parent_task, v_failure);
    end if;
end $$;

-- A task is a timer, an activity or a child: whichever it is, cancels it.
create function dtpg.cancel_tasks(p_turns dtpg.committed_turn[]) returns dtpg.queue_cursor[]
language plpgsql as $$
declare
    v_task record;
    v_messages dtpg.message[] := '{}';
begin
    for v_task in
        select t.key, t.execution, c.task::integer
        from unnest(p_turns) t, jsonb_array_elements(t.actions -> 'cancels') c (task)
    loop
        delete from dtpg.timers where key = v_task.key and task = v_task.task;
        continue when found;
        v_messages := v_messages || dtpg.cancel_activity(v_task.key, v_task.execution, v_task.task);
        insert into dtpg.sends (target_id, target_key, type, sender_key)
        select instance_id, key, 'cancel', v_task.key from dtpg._instances
        where parent_key = v_task.key and parent_task = v_task.task
          and parent_execution = v_task.execution;
    end loop;
    return dtpg.deliver(v_messages);
end $$;
