-- Makes a `dtpg.start` by name. It is inlined, and so costs nothing.
create function dtpg.new_start(
    instance_id text, name text, request_id uuid, version text default null, input text default null,
    priority integer default null, tags jsonb default null, start_at timestamptz default null,
    retry jsonb default null, parent_key bigint default null, parent_execution integer default null,
    parent_task integer default null, parent_id text default null, trace text default null,
    require jsonb default null, tenant text default null
) returns dtpg.start language sql immutable as $$
    select (instance_id, name, coalesce(version, ''), input, coalesce(priority, 0), tags, start_at, retry,
            request_id, parent_key, parent_execution, parent_task, parent_id, trace, coalesce(require, '{}'),
            tenant)::dtpg.start
$$;

-- Starts orchestrations of one name, all or none. p_request is {request_id, name, version,
-- priority, require, tenant or tenants, tags, start_at, reuse_id_policy, instances: [[instance_id, input], ...]}.
create function dtpg.start_many(p_request jsonb) returns void language plpgsql as $$
declare
    v_request record;
    v_starts dtpg.start[];
    v_keys bigint[];
begin
    select * into v_request from jsonb_to_record(p_request) r (
        request_id uuid, name text, version text, priority integer, tags jsonb, start_at timestamptz,
        reuse_id_policy text, trace text, require jsonb, tenant text, tenants jsonb);
    perform dtpg.check_name('orchestration name', v_request.name);
    if v_request.version <> '' then
        perform dtpg.check_name('version', v_request.version);
    end if;
    if v_request.tenant is not null then
        perform dtpg.check_name('tenant', v_request.tenant);
    end if;
    if v_request.priority not between -9 and 9 then
        raise exception 'The priority is %, and must be from -9 to 9.', v_request.priority
            using errcode = 'DT400';
    end if;
    if v_request.reuse_id_policy not in ('error', 'use_existing', 'if_finished', 'terminate') then
        raise exception 'The reuse_id_policy is "%", and must be error, use_existing, if_finished or terminate.',
            v_request.reuse_id_policy using errcode = 'DT400';
    end if;
    v_request.require := dtpg.checked_requirement(v_request.require);

    v_starts := array(
        select dtpg.new_start(
            instance_id => i ->> 0, input => i ->> 1, name => v_request.name, version => v_request.version,
            request_id => v_request.request_id, priority => v_request.priority, tags => v_request.tags,
            start_at => v_request.start_at, trace => v_request.trace, require => v_request.require,
            tenant => coalesce(v_request.tenant, v_request.tenants ->> (place::integer - 1)))
        from jsonb_array_elements(p_request -> 'instances') with ordinality s (i, place));
    if p_request ? 'replaceable' then  -- how Microsoft's SDKs say it: a list of statuses
        perform dtpg.free_ids(array(select s.instance_id from unnest(v_starts) s), v_request.request_id,
            array(select jsonb_array_elements_text(p_request -> 'replaceable'))::dtpg.status[]);
    end if;
    if v_request.reuse_id_policy = 'terminate' then
        v_keys := dtpg.take_ids_by_force(v_starts);
    else
        v_keys := dtpg.take_ids(v_starts, v_request.reuse_id_policy);
    end if;

    perform dtpg.announce(dtpg.enqueue(v_keys));
    if v_request.start_at <= dtpg.now() + interval '2 seconds' then
        perform dtpg.announce_maintenance();  -- sooner than the next heartbeat would find it
    end if;
end $$;

-- Creates the instances as the policy allows, and returns the keys of those that are new.
create function dtpg.take_ids(p_starts dtpg.start[], p_policy text) returns bigint[]
language plpgsql as $$
declare
    v_keys bigint[];
    v_taken text;
begin
    if p_policy in ('if_finished', 'terminate') then
        perform dtpg.free_ids(array(select s.instance_id from unnest(p_starts) s), p_starts[1].request_id,
            array(select s from unnest(enum_range(null::dtpg.status)) s
                  where p_policy = 'terminate' or dtpg.has_ended(s)));
    end if;
    v_keys := dtpg.create_instances(p_starts);
    if cardinality(v_keys) = cardinality(p_starts) then
        return v_keys;
    end if;
    perform dtpg.flush_on_commit();  -- the start that took the id may not have been flushed yet
    if p_policy is distinct from 'use_existing' then
        -- The same request_id means that this is a retry, and the first try got through.
        select s.instance_id into v_taken from unnest(p_starts) s
        where (select request_id from dtpg._instances where instance_id = s.instance_id)
              is distinct from s.request_id
        limit 1;
        if found then
            raise exception 'An orchestration with the id "%" already exists. Choose another id, or a reuse_id_policy.',
                v_taken using errcode = 'DT409';
        end if;
    end if;
    return v_keys;
end $$;

-- Another start may take an id just after it was found free, and is then replaced in its turn.
-- The failed try is rolled back first: waiting again with its locks held could deadlock.
create function dtpg.take_ids_by_force(p_starts dtpg.start[]) returns bigint[] language plpgsql as $$
begin
    loop
        begin
            return dtpg.take_ids(p_starts, 'terminate');
        exception when sqlstate 'DT409' then
            null;
        end;
    end loop;
end $$;

-- Deletes the instances that have these ids and one of these statuses. A live one is terminated first.
create function dtpg.free_ids(p_ids text[], p_request_id uuid, p_statuses dtpg.status[]) returns void
language plpgsql as $$
declare
    v_old record;
    v_keys bigint[] := '{}';
begin
    perform dtpg.announce(dtpg.limited_cursors());  -- heard after the commit, which may free a slot
    for v_old in
        select key, status from dtpg._instances
        where key = any (array(select key from dtpg._instances where instance_id = any (p_ids)))
          and request_id <> p_request_id and status = any (p_statuses)
        order by key for update
    loop
        if not dtpg.has_ended(v_old.status) then
            perform dtpg.terminate_instance(v_old.key, null, true), dtpg.announce_maintenance();
        end if;
        v_keys := v_keys || v_old.key;
    end loop;
    perform dtpg.delete_instances(v_keys);
end $$;

create function dtpg.start_orchestration(
    name text, input json default null, instance_id text default null, version text default null,
    start_at timestamptz default null, tags jsonb default null, priority integer default 0,
    reuse_id_policy text default 'error', require jsonb default null, tenant text default null
) returns text language plpgsql security definer as $$
begin
    instance_id := coalesce(instance_id, replace(gen_random_uuid()::text, '-', ''));
    perform dtpg.check_instance_id(instance_id), dtpg.check_tags(tags), dtpg.check_time('start_at', start_at);
    perform dtpg.start_many(jsonb_build_object(
        'request_id', gen_random_uuid(), 'name', name, 'version', version, 'priority', priority,
        'tags', tags, 'start_at', start_at, 'reuse_id_policy', reuse_id_policy, 'require', require, 'tenant', tenant,
        'instances', jsonb_build_array(jsonb_build_array(instance_id, dtpg.checked_payload('input', input)))));
    return instance_id;
end $$;
comment on function dtpg.start_orchestration is 'Starts an orchestration, and returns its instance id.';
