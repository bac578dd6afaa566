-- What raise_or_start and debounce share. Each must look at an instance and then change or start it,
-- which takes its lock. A caller's open transaction must not hold that, or it would stall workers.
--
-- So a call only adds a row to `start_requests`, and a trigger carries it out as the transaction
-- commits. No lock is waited for long, so nothing can deadlock. What could not be locked is left for
-- the next call with that target, or for maintenance.

-- A SQL caller's options, as a request keeps them.
create function dtpg.start_options(
    p_name text, p_version text, p_tags jsonb, p_priority integer, p_require jsonb, p_tenant text
) returns jsonb language plpgsql as $$
begin
    perform dtpg.check_tags(p_tags);
    return jsonb_build_object('name', p_name, 'version', p_version, 'tags', p_tags, 'priority', p_priority,
                              'require', p_require, 'tenant', p_tenant);
end $$;

-- Everything is checked at the call, since an error at the commit would roll the caller's work back.
create function dtpg.check_start_options(p_options jsonb) returns void language plpgsql as $$
begin
    perform dtpg.start_many(p_options || '{"instances": []}');
end $$;

-- Starts an instance in the place of an ended one, and returns its key. It raises DT409 if a live one has the id.
create function dtpg.start_requested(p_instance_id text, p_options jsonb, p_input text) returns bigint
language plpgsql as $$
begin
    perform dtpg.start_many(p_options || jsonb_build_object(
        'request_id', gen_random_uuid(), 'reuse_id_policy', 'if_finished',
        'instances', jsonb_build_array(jsonb_build_array(p_instance_id, p_input))));
    return (select key from dtpg._instances where instance_id = p_instance_id);
end $$;

-- Carries out all of one target's requests, or puts them off if a lock takes longer than p_patience.
-- Returns the id of the instance that they went to, or else null.
create function dtpg.try_start_requests(p_target_id text, p_patience text) returns text
language plpgsql set lock_timeout = '1ms' as $$  -- the clause makes the setting below end with the function
begin
    perform set_config('lock_timeout', p_patience, true);
    for v_try in 1 .. 10 loop
        begin
            if dtpg.is_debounce_target(p_target_id) then
                return dtpg.apply_debounces(p_target_id);
            end if;
            perform dtpg.apply_promised_events(p_target_id);
            return p_target_id;
        exception
            when sqlstate 'DT409' then
                null;  -- someone has just started the instance, and the next try finds it
            when lock_not_available or deadlock_detected then
                exit;
        end;
    end loop;
    update dtpg.start_requests set due_at = dtpg.now() + interval '50 milliseconds'
    where ctid = any (array(select ctid from dtpg.start_requests where target_id = p_target_id for update skip locked));
    return null;
end $$;

-- For a client's own call, which holds no other instance and commits at once. It waits for less than
-- PostgreSQL does before it looks for a deadlock.
create function dtpg.finish_start_request(p_target_id text) returns text
language sql as $$ select dtpg.try_start_requests(p_target_id, '500ms') $$;

-- Carries out a request as its transaction commits, or leaves it to maintenance.
create function dtpg.start_at_commit() returns trigger language plpgsql security definer as $$
declare
    v_was_put_off boolean := true;
begin
    -- An older snapshot could miss what the lock's last holder wrote. At SERIALIZABLE, even reading the
    -- request could make another caller's transaction fail.
    if current_setting('transaction_isolation') = 'read committed' then
        select due_at <> new.due_at into v_was_put_off from dtpg.start_requests
        where target_id = new.target_id and id = new.id;
        if not found then  -- it was carried out with an earlier one
            return null;
        end if;
    end if;
    -- It is too late to collect notifications for after the commit.
    perform set_config('dtpg.notifications', '', true);
    if v_was_put_off then
        perform dtpg.announce_maintenance();
    elsif dtpg.try_start_requests(new.target_id, '20ms') is null then
        perform dtpg.announce_maintenance();
    end if;
    return null;
end $$;

-- A constraint trigger is the only kind that can wait for the commit. It has no `or replace`.
do $$
begin
    if not exists (select from pg_trigger where tgrelid = 'dtpg.start_requests'::regclass and tgname = 'at_commit') then
        create constraint trigger at_commit after insert on dtpg.start_requests
            initially deferred for each row execute function dtpg.start_at_commit();
    end if;
end $$;

-- Maintenance's share of the requests that were left. Says whether it carried any out.
create function dtpg.retry_start_requests() returns boolean language plpgsql as $$
declare
    v_target_id text;
    v_progressed boolean := false;
begin
    for v_target_id in
        select distinct target_id from (
            select target_id from dtpg.start_requests where id > 0 and due_at <= dtpg.now()
            order by due_at limit 50) r
    loop
        v_progressed := dtpg.try_start_requests(v_target_id, '1ms') is not null or v_progressed;
    end loop;
    return v_progressed;
end $$;
