-- What a client does to an instance. None of it needs a worker, and all of it is safe to repeat.

create function dtpg.find_orchestration(p_instance_id text, p_lock boolean default false)
returns dtpg._instances language plpgsql as $$
declare
    v_instance dtpg._instances;
begin
    loop
        select * into v_instance from dtpg._instances where instance_id = p_instance_id;
        exit when not found or not p_lock;
        select * into v_instance from dtpg._instances where key = v_instance.key for no key update;
        exit when found;  -- else it was deleted during the wait, perhaps to make way for a successor
    end loop;
    if v_instance.kind is distinct from 'orchestration' or v_instance.former_id is not null then
        raise exception 'No orchestration has the id "%".', left(p_instance_id, 512) using errcode = 'DT404';
    end if;
    -- Returning them would read them whole, and each may be 16 MiB.
    v_instance.input := null; v_instance.output := null; v_instance.custom_status := null;
    return v_instance;
end $$;

-- Stops all that this id has set going, also in runs that have ended or been replaced. Says whether
-- there is more to do.
create function dtpg.terminate(p_instance_id text, p_output text, p_recursive boolean) returns boolean
language plpgsql as $$
declare
    v_has_more boolean := false;
    v_key bigint;
begin
    if p_recursive then
        insert into dtpg.sends (target_id, target_key, type)
        select instance_id, key, 'terminate' from dtpg._instances where former_id = p_instance_id;
        v_has_more := found;
    end if;
    if not v_has_more or exists (select from dtpg._instances where instance_id = p_instance_id) then
        v_key := (dtpg.find_orchestration(p_instance_id, p_lock => true)).key;
        perform dtpg.terminate_instance(v_key, p_output, p_recursive);
        v_has_more := v_has_more or p_recursive and exists (select from dtpg._instances where parent_key = v_key);
    end if;
    -- Without children, whatever remains is someone else's cascade.
    return dtpg.continue_termination() and v_has_more;
end $$;

-- Carries a termination on through the descendants, and says whether there is more to do.
create function dtpg.continue_termination() returns boolean language plpgsql as $$
begin
    perform dtpg.announce((dtpg.relay()).ready);
    if dtpg.next_send_at() <= dtpg.now() then
        perform dtpg.announce_maintenance();
    end if;
    return exists (select from dtpg.sends where type = 'terminate');
end $$;

-- Activities that are scheduled go on, and their results wait in the inbox.
create function dtpg.suspend(p_instance dtpg._instances, p_reason text) returns void language plpgsql as $$
begin
    if p_instance.status in ('pending', 'running') then
        perform dtpg.drop_own_item(p_instance.key);
        update dtpg._instances set status = 'suspended', suspended_reason = p_reason, updated_at = dtpg.now()
        where key = p_instance.key;
        perform dtpg.announce_instances('dtpg_started', array[p_instance.key]);
    end if;
end $$;

create function dtpg.resume(p_instance dtpg._instances) returns void language plpgsql as $$
begin
    if p_instance.status = 'suspended' then
        update dtpg._instances
        set status = case when execution = 1 and turns = 0 then 'pending' else 'running' end::dtpg.status,
            suspended_reason = null, updated_at = dtpg.now()
        where key = p_instance.key;
        perform dtpg.announce(dtpg.wake(array[p_instance.key]));
    end if;
end $$;

create function dtpg.rewind(p_instance dtpg._instances, p_reason text, p_force boolean)
returns void language plpgsql as $$
declare
    v_obstacle text := p_instance.rewind ->> 'obstacle';
    v_risky_id text;
    v_reopened text[];
    v_reopened_keys bigint[];
    v_full_name text;
begin
    if p_instance.status <> 'failed' then
        raise exception 'The orchestration "%" is %. Only a failed one can be rewound.',
            p_instance.instance_id, p_instance.status using errcode = 'DT412';
    elsif exists (select from dtpg.start_requests where target_id = p_instance.instance_id and is_passed_on) then
        raise exception 'The orchestration "%" cannot be rewound: a new instance is about to get its unread events.',
            p_instance.instance_id using errcode = 'DT412';
    elsif v_obstacle <> 'work' then
        raise exception 'The orchestration "%" cannot be rewound: %. Restart it instead.',
            p_instance.instance_id,
            case v_obstacle when 'cancelled' then 'it was cancelled'
                            when 'terminated' then 'its unfinished activities were terminated'
                            when 'section' then 'it failed in a critical section, whose locks are gone'
                            when 'pin' then 'the worker that its activity is pinned to is gone'
                            when 'resent' then 'an event that it would read has been resent as a dead letter'
                            else 'its history is full' end
            using errcode = 'DT412';
    end if;

    with recursive failed as (
        select p_instance.key, p_instance.execution, p_instance.instance_id collate "C" as instance_id,
               p_instance.name collate "C" as name, p_instance.status, p_instance.rewind
        union all
        select c.* from failed f, jsonb_array_elements(f.rewind -> 'tasks') t (task), lateral (
            select key, execution, instance_id, name, status, rewind from dtpg._instances
            where parent_key = f.key and parent_task = t.task::integer
              and parent_execution = f.execution offset 0) c)
    select (array_agg(instance_id) filter (where status = 'terminated' or rewind ? 'obstacle'))[1],
           array_agg(name) filter (where status in ('failed', 'terminated')),
           array_agg(key) filter (where status in ('failed', 'terminated'))
    into v_risky_id, v_reopened, v_reopened_keys from failed;
    if v_risky_id is not null and not p_force then
        raise exception 'Rewinding would repeat or ignore work that "%" has done, such as a compensation. Pass force=True if that is safe.',
            v_risky_id using errcode = 'DT412';
    end if;
    v_full_name := coalesce(dtpg.name_without_slots(v_reopened),
                            dtpg.name_without_tenant_slots(v_reopened, v_reopened_keys));
    if v_full_name is not null and not p_force then
        raise exception 'Rewinding "%" would pass the concurrency limit of "%". Wait for a free slot, or pass force=True to go over it.',
            p_instance.instance_id, v_full_name using errcode = 'DT412';
    end if;
    perform dtpg.reserve_slots(p_instance.key, v_reopened, v_reopened_keys);
    perform dtpg.rewind_instance(p_instance.key, p_reason);
end $$;

create function dtpg.restart(p_instance dtpg._instances, p_new_id text, p_request_id uuid)
returns void language plpgsql as $$
begin
    if not dtpg.has_ended(p_instance.status) then
        raise exception 'The orchestration "%" is %. Terminate it before restarting it.',
            p_instance.instance_id, p_instance.status using errcode = 'DT412';
    end if;
    perform dtpg.start_many(jsonb_build_object(
        'request_id', p_request_id, 'name', p_instance.name, 'version', p_instance.version,
        'priority', p_instance.priority, 'tags', p_instance.tags, 'require', p_instance.require,
        'tenant', p_instance.tenant, 'reuse_id_policy', 'if_finished',
        'instances', jsonb_build_array(jsonb_build_array(
            p_new_id, (select input from dtpg._instances where key = p_instance.key)))));
end $$;
