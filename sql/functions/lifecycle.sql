-- How orchestrations begin and end. Except in creating one, the caller holds its lock.

-- Returns the keys of those that were created, in the order given. A taken id is left out.
create function dtpg.create_instances(p_starts dtpg.start[]) returns bigint[] language plpgsql as $$
declare
    v_keys bigint[];
begin
    with numbered as materialized (
        -- Looking first spares a wait for whoever is updating an instance of that id.
        select nextval('dtpg.keys') as key, s.* from unnest(p_starts) s
        where not exists (select from dtpg._instances where instance_id = s.instance_id offset 0)),
    made as (
        insert into dtpg._instances
            (key, kind, status, created_at, updated_at, instance_id, name, version, input, priority,
             tags, start_at, retry, request_id, parent_key, parent_execution, parent_task, parent_id,
             trace, require, tenant)
        select key, 'orchestration', 'pending', dtpg.now(), dtpg.now(), instance_id, name, version,
               input, priority, tags, start_at, retry, request_id,
               parent_key, parent_execution, parent_task,
               case when parent_key is not null then parent_id end, trace, require, tenant
        from numbered
        order by instance_id  -- so that two creators of the same ids cannot deadlock
        on conflict (instance_id) do nothing
        returning key)
    select array(select key from made order by key) into v_keys;
    return v_keys;
end $$;

-- Starts the instance over, under the same id. p_events are those that it carries over.
create function dtpg.begin_execution(p_key bigint, p_input text, p_version text, p_events text)
returns dtpg.queue_cursor[] language plpgsql as $$
begin
    perform dtpg.leave_sections(array[p_key]);
    delete from dtpg.history where key = p_key;
    delete from dtpg.timers where key = p_key;
    delete from dtpg.inbox where key = p_key and execution is not null;
    delete from dtpg.work_items where key = p_key and execution = 0 and task = 0;
    insert into dtpg.history (key, turn, events) select p_key, 0, p_events where p_events is not null;
    update dtpg._instances
    set status = 'running', execution = execution + 1, turns = (p_events is not null)::integer,
        input = p_input, version = coalesce(p_version, version), output = null, failure = null,
        rewind = null, awaited_events = null, unread_events = null, updated_at = dtpg.now(),
        cancelled = cancelled and exists (select from dtpg.inbox where key = p_key and type = 'cancel')
    where key = p_key;
    return dtpg.wake(array[p_key]);
end $$;

-- Starts a child over from its input, for a retry or for its rewound parent.
create function dtpg.start_over(p_key bigint, p_input text, p_version text) returns void language plpgsql as $$
begin
    perform dtpg.save_unread_history(p_key);
    update dtpg._instances set first_execution = execution + 1, all_at_once_to = null where key = p_key;
    perform dtpg.announce(dtpg.begin_execution(p_key, p_input, p_version, null));
end $$;

-- Everything that follows from instances having been given a final status.
-- Returns whether that left something in `sends` or parked.
create function dtpg.end_instances(p_keys bigint[]) returns boolean language plpgsql as $$
declare
    v_children bigint[];
    v_has_leftovers bigint[];
    v_not_failed bigint[];
    v_promised bigint[];
    v_had_sections boolean := false;
begin
    select array_agg(k.key) filter (where o.parent_key is not null),
           array_agg(k.key) filter (where o.cancelled_at is not null or o.has_promised_events
               or o.execution > 1 and exists (select from dtpg.saved_events where key = k.key offset 0)
               or exists (select from dtpg.inbox where key = k.key offset 0)
               or exists (select from dtpg.timers where key = k.key offset 0)
               or exists (select from dtpg.critical_sections where key = k.key offset 0))
    into v_children, v_has_leftovers
    from unnest(p_keys) k (key),
    lateral (select parent_key, execution, cancelled_at, has_promised_events
             from dtpg._instances where key = k.key offset 0) o;

    if v_has_leftovers is not null then
        v_had_sections := dtpg.leave_sections(v_has_leftovers);
        update dtpg._instances set cancelled_at = null
        where key = any (v_has_leftovers) and cancelled_at is not null;
        perform dtpg.record_unread(v_has_leftovers);
        -- A failed instance keeps its timers and mail, which a rewind needs.
        select array_agg(key) filter (where status <> 'failed'), array_agg(key) filter (where has_promised_events)
        into v_not_failed, v_promised from dtpg._instances where key = any (v_has_leftovers);
        delete from dtpg.inbox where key = any (v_not_failed);
        delete from dtpg.timers where key = any (v_not_failed);
    end if;
    if v_children is not null then
        perform dtpg.retry_children(v_children);
        perform dtpg.tell_parents(v_children);
    end if;
    perform dtpg.announce_instances('dtpg_ended', p_keys);
    if v_promised is not null then  -- last, since it may replace them
        perform dtpg.pass_on_events(v_promised);
    end if;
    return v_had_sections or v_children is not null;
end $$;

-- Starts over those of the ended children that failed and have an attempt left.
create function dtpg.retry_children(p_keys bigint[]) returns void language plpgsql as $$
declare
    v_child record;
begin
    for v_child in
        select key, retry, dtpg.retry_at(retry, attempt, created_at) as retry_at from dtpg._instances
        where key = any (p_keys) and status = 'failed' and retry is not null and not cancelled
          and (rewind -> 'retryable')::boolean
    loop
        continue when v_child.retry_at is null;
        update dtpg._instances set attempt = attempt + 1, start_at = v_child.retry_at
        where key = v_child.key;
        perform dtpg.start_over(v_child.key, v_child.retry ->> 'input', v_child.retry ->> 'version');
    end loop;
end $$;

create function dtpg.tell_parents(p_keys bigint[]) returns void language plpgsql as $$
begin
    insert into dtpg.sends (target_id, target_key, execution, task, type, payload)
    select parent_id, parent_key, parent_execution, parent_task,
           case when status = 'completed' then 'completed'
                when cancelled and turns = 0 then 'dropped'
                else 'failed' end::dtpg.message_type,
           case status when 'completed' then output when 'failed' then failure
                else dtpg.failure('OrchestrationTerminatedError',
                                  format('The orchestration "%s" was terminated.', instance_id)) end
    from dtpg._instances where key = any (p_keys) and dtpg.has_ended(status);
end $$;

-- Adds a turn to the history for something that the scheduler itself has done.
create function dtpg.record_event(p_key bigint, p_type text, p_reason text) returns void
language plpgsql as $$
begin
    with moved as (update dtpg._instances set turns = turns + 1 where key = p_key returning turns)
    insert into dtpg.history (key, turn, events)
    select p_key, turns - 1, json_strip_nulls(json_build_array(json_build_object(
        'type', p_type, 'timestamp', dtpg.now(), 'reason', p_reason)))::text
    from moved;
end $$;

-- Ends an instance without a turn. One that is under way loses its item, and is rejected.
create function dtpg.force_end(p_key bigint, p_status dtpg.status, p_output text, p_failure text)
returns void language plpgsql as $$
begin
    perform dtpg.drop_own_item(p_key);
    perform dtpg.announce_instances('dtpg_started', array[key])  -- a wait for its start is over too
    from dtpg._instances where key = p_key and status = 'pending';
    update dtpg._instances
    set status = p_status, output = p_output, failure = p_failure, awaited_events = null,
        stalled_reason = null, suspended_reason = null, updated_at = dtpg.now()
    where key = p_key;
    perform dtpg.end_instances(array[p_key]);
end $$;

-- The cascade goes through `sends`, so it proceeds in bounded steps that anyone can finish.
create function dtpg.terminate_instance(p_key bigint, p_output text, p_recursive boolean)
returns void language plpgsql as $$
begin
    perform dtpg.spill_eager(array[p_key]);
    perform dtpg.note_leaving_items(p_key);
    delete from dtpg.work_items where key = p_key;
    if found then  -- a rewind would wait for these activities for ever
        update dtpg._instances set rewind = coalesce(rewind, '{}') || '{"obstacle": "terminated"}'
        where key = p_key and status = 'failed';
    end if;
    if not dtpg.has_ended((select status from dtpg._instances where key = p_key)) then
        perform dtpg.force_end(p_key, 'terminated', p_output, null);
        perform dtpg.record_event(p_key, 'ExecutionTerminated', null);
    end if;
    insert into dtpg.sends (target_id, target_key, type)
    select c.instance_id, c.key, 'terminate' from dtpg._instances c
    where p_recursive and c.parent_key = p_key and (
        not dtpg.has_ended(c.status)
        or exists (select from dtpg._instances where parent_key = c.key offset 0)
        or exists (select from dtpg.work_items where key = c.key offset 0));
    perform dtpg.delete_retired(array[p_key]);
end $$;

-- Each request is raised in the code, which may have swallowed an earlier one.
create function dtpg.cancel_instance(p_key bigint, p_reason text) returns void language plpgsql as $$
declare
    v_instance record;
begin
    update dtpg._instances set cancelled = true, cancelled_at = dtpg.now(), start_at = null
    where key = p_key and not dtpg.has_ended(status)
    returning execution = 1 and turns = 0 as has_not_begun into v_instance;
    if not found then
        return;
    elsif v_instance.has_not_begun then  -- so there is nothing to compensate, and no worker is needed
        update dtpg._instances set rewind = '{"obstacle": "cancelled"}' where key = p_key;
        perform dtpg.force_end(p_key, 'failed', null, dtpg.failure_with_reason(
            'OrchestrationCancelledError', 'The orchestration was cancelled', p_reason));
    else
        -- A child that is waiting for its next attempt must not sit the wait out.
        delete from dtpg.work_items where key = p_key and execution = 0 and task = 0 and position is null;
        perform dtpg.announce(dtpg.deliver(array[dtpg.new_message(p_key, 'cancel', payload => p_reason)]));
    end if;
end $$;

-- Reopens a failed instance. The worker that replays it finds the marker, and reruns what failed.
create function dtpg.rewind_instance(p_key bigint, p_reason text) returns void language plpgsql as $$
begin
    update dtpg._instances
    set status = 'running', failure = null, rewind = null, rewinds = rewinds + 1, updated_at = dtpg.now(),
        -- The next turn counts them again, but a promised one must be found even if that never comes.
        unread_events = case when has_promised_events then (
            select jsonb_object_agg(name, count)
            from (select name, count(*) from dtpg.unread_history(p_key) group by name) u) end
    where key = p_key;
    perform dtpg.take_back_dead_letters(p_key);
    perform dtpg.record_event(p_key, 'ExecutionRewound', p_reason);
    perform dtpg.announce(dtpg.wake(array[p_key]));
end $$;

-- A rewound parent waits for this child again.
create function dtpg.rewind_child(p_key bigint) returns void language plpgsql as $$
declare
    v_child record;
begin
    select name, status, input, rewind ->> 'obstacle' as obstacle into v_child
    from dtpg._instances where key = p_key;
    update dtpg.admitted set reserved_by = null where name = v_child.name and key = p_key;
    if v_child.status = 'completed' then
        perform dtpg.tell_parents(array[p_key]);
    elsif v_child.status = 'failed' and coalesce(v_child.obstacle, 'work') = 'work' then
        perform dtpg.rewind_instance(p_key, 'Its parent was rewound.');
    elsif dtpg.has_ended(v_child.status) then
        delete from dtpg.inbox where key = p_key and type = 'cancel';
        perform dtpg.take_back_dead_letters(p_key);
        perform dtpg.start_over(p_key, v_child.input, null);
    end if;
end $$;
