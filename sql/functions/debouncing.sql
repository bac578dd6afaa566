-- One start for a burst of calls. The first makes an instance with a delayed start, and each later one
-- replaces its input and moves its start. That ends when its time comes, which is before a worker can
-- claim it, so no input changes under a turn.
--
-- A key's instances are numbered in their ids. So a key needs no row of its own, and callers that
-- cannot see each other's transactions still name the same instance.

-- "@@", which no instance id can begin with, and then how the ids of this key's instances begin.
create function dtpg.debounce_target(p_options jsonb, p_key text) returns text language sql stable as $$
    select concat('@@debounce:', left(p_key, 64), ':', left(encode(sha256(convert_to(
        jsonb_build_array(p_options ->> 'name', p_options ->> 'tenant', p_key)::text, 'UTF8')), 'hex'), 24), ':')
$$;

create function dtpg.is_debounce_target(p_target_id text) returns boolean
language sql immutable as $$ select p_target_id like '@@debounce:%' $$;

-- The id of the key's instance that is still waiting, or else the id for a new one.
create function dtpg.debounced_id(p_target_id text) returns text language plpgsql stable as $$
declare
    v_prefix text := substr(p_target_id, 3);
    v_last record;
begin
    select key, instance_id into v_last from dtpg._instances
    where instance_id between v_prefix || '0000000000' and v_prefix || '9999999999'
      and substr(instance_id, length(v_prefix) + 1) ~ '^[0-9]{10}$'
    order by instance_id desc limit 1;
    if found and dtpg.awaits_its_start(v_last.key) then
        return v_last.instance_id;
    end if;
    return v_prefix || lpad((coalesce(right(v_last.instance_id, 10)::bigint, 0) + 1)::text, 10, '0');
end $$;

-- The time is that of the statement's beginning, and maintenance may have readied the item since.
create function dtpg.awaits_its_start(p_key bigint) returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg._instances where key = p_key and start_at > dtpg.now()
                     and status in ('pending', 'suspended') and execution = 1 and turns = 0)
       and not exists (select from dtpg.work_items where key = p_key and position is not null);
end $$;

-- p_request is {key, wait, max_wait, options, input}, with the durations in seconds. Returns the instance id.
create function dtpg.request_debounce(p_request jsonb) returns text language plpgsql as $$
declare
    v_target_id text := dtpg.debounce_target(p_request -> 'options', p_request ->> 'key');
    v_wait numeric := p_request ->> 'wait';
    v_max_wait numeric := p_request ->> 'max_wait';
    v_id text;
begin
    perform dtpg.check_name('debounce key', p_request ->> 'key'), dtpg.check_start_options(p_request -> 'options');
    if v_wait is null or least(v_wait, v_max_wait) < 0 or greatest(v_wait, v_max_wait) > 365000 * 86400.0 then
        raise exception 'wait and max_wait must be from zero to 1000 years, and only max_wait may be null.'
            using errcode = 'DT400';
    end if;
    insert into dtpg.start_requests (target_id, wait, max_wait, options, input)
    values (v_target_id, make_interval(secs => v_wait), make_interval(secs => v_max_wait),
            p_request -> 'options', p_request ->> 'input');
    if not p_request ? 'in_transaction' then
        v_id := dtpg.finish_start_request(v_target_id);
    end if;
    return coalesce(v_id, dtpg.debounced_id(v_target_id));
end $$;

-- Carries out the last of a key's requests, which outdates the others. Returns the instance id.
create function dtpg.apply_debounces(p_target_id text) returns text language plpgsql as $$
declare
    v_id text := dtpg.debounced_id(p_target_id);
    v_key bigint;
    v_last dtpg.start_requests;
begin
    select key into v_key from dtpg._instances where instance_id = v_id for no key update;
    if found and not dtpg.awaits_its_start(v_key) then
        raise exception 'The instance has just begun.' using errcode = 'DT409';
    end if;
    with taken as (delete from dtpg.start_requests where target_id = p_target_id returning *)
    select * into v_last from taken order by id desc limit 1;
    if not found then
        return v_id;
    elsif v_key is null then
        perform dtpg.start_many(v_last.options || jsonb_build_object(
            'request_id', gen_random_uuid(), 'start_at', dtpg.now() + least(v_last.wait, v_last.max_wait),
            'instances', jsonb_build_array(jsonb_build_array(v_id, v_last.input))));
    else
        perform dtpg.postpone_start(v_key, v_last);
    end if;
    return v_id;
end $$;

-- Gives a locked instance that awaits its start the input, the options and the wait of a later call.
create function dtpg.postpone_start(p_key bigint, p_request dtpg.start_requests) returns void language plpgsql as $$
declare
    v_was_due_at timestamptz := (select start_at from dtpg._instances where key = p_key);
    v_due_at timestamptz;
begin
    update dtpg._instances
    set start_at = least(dtpg.now() + p_request.wait, created_at + p_request.max_wait), updated_at = dtpg.now(),
        input = p_request.input, version = coalesce(o.version, ''), priority = coalesce(o.priority, 0),
        tags = o.tags, trace = o.trace, require = coalesce(dtpg.checked_requirement(o.require), '{}')
    from jsonb_to_record(p_request.options) o (version text, priority smallint, tags jsonb, trace text, require jsonb)
    where key = p_key returning start_at into v_due_at;
    -- The options decide its queue.
    delete from dtpg.work_items where key = p_key and execution = 0 and task = 0;
    perform dtpg.announce(dtpg.enqueue(array[p_key]));
    if v_due_at < v_was_due_at then  -- workers learn of a later time when they wake for the earlier
        perform dtpg.announce_maintenance();
    end if;
end $$;

create function dtpg.debounce(
    name text, key text, wait interval, input json default null, max_wait interval default null,
    version text default null, tags jsonb default null, priority integer default 0, require jsonb default null,
    tenant text default null
) returns text language plpgsql security definer as $$
begin
    return dtpg.request_debounce(jsonb_build_object(
        'in_transaction', true, 'key', key, 'wait', extract(epoch from wait), 'max_wait', extract(epoch from max_wait),
        'input', dtpg.checked_payload('input', input),
        'options', dtpg.start_options(name, version, tags, priority, require, tenant)));
end $$;
comment on function dtpg.debounce is 'Starts an orchestration once, when the calls with this key have paused.';
