-- A worker's life: it registers, keeps a heartbeat, and leaves or is reaped.

-- p_worker is `Registration` of dtpg/model/leases.py. Returns its `Lease`.
create function dtpg.register_worker(p_worker jsonb) returns text
language plpgsql security definer as $$
declare
    v_lease dtpg._workers;
begin
    perform dtpg.check_name('worker name', p_worker ->> 'name');
    perform dtpg.check_name(f.kind || ' name', f.name) from dtpg.filters_of(p_worker -> 'filters') f;
    perform dtpg.hold_limits_steady();  -- a limit that is being set knows nothing of this worker
    insert into dtpg._workers
        (request_id, name, host, pid, filtered, filters, operations, sdk, refused,
         started_at, seen_at, steady_since)
    select w.request_id, w.name, w.host, w.pid, w.filtered, w.filters,
           coalesce(p_worker -> 'operations', '{}'), w.sdk is true,
           case when w.sdk and not w.filtered then jsonb_strip_nulls(jsonb_build_object(
               'orchestration', '{}'::jsonb, 'activity', '{}'::jsonb,
               'entity', case when p_worker -> 'lacks_entities' is distinct from 'true' then '{}'::jsonb end)) end,
           dtpg.now(), dtpg.now(), dtpg.now()
    from jsonb_to_record(p_worker)
        w (request_id uuid, name text, host text, pid integer, filtered boolean, filters jsonb, sdk boolean)
    on conflict (request_id) do update set seen_at = excluded.seen_at
    returning * into v_lease;

    perform dtpg.hold_alive_lock(v_lease.worker_id, (p_worker ->> 'backend_pid')::bigint);
    perform dtpg.record_routes(v_lease);
    perform dtpg.undo_deaths((p_worker ->> 'succeeds')::uuid) where p_worker ->> 'succeeds' is not null;

    -- New code may replay what the last could not.
    perform dtpg.announce(dtpg.unpark(array(
        select w.ctid from (
            select key from dtpg._instances
            where stalled_reason is not null and dtpg.hosts(v_lease.filters, v_lease.refused, kind, name, version)
            for no key update skip locked) o,
        lateral (select ctid from dtpg.work_items
                 where key = o.key and execution = 0 and task = 0 offset 0) w)));

    return json_build_object(
        'worker_id', v_lease.worker_id, 'epoch', v_lease.epoch, 'request_id', v_lease.request_id,
        'versions', (select coalesce(json_object_agg(dtpg.version_tag(v), v), '{}')
                     from dtpg.filters_of(v_lease.filters) f, jsonb_array_elements_text(f.versions) v),
        'channels', (select coalesce(json_object_agg(dtpg.channel(f.kind, f.name),
                                                     json_build_array(f.kind, f.name)), '{}')
                     from dtpg.filters_of(v_lease.filters) f));
end $$;

-- A worker's connections share a lock, so that the reaper can tell when all of them have closed.
-- Only a connection that is the worker's own can: a pooler reports a process id that it has made
-- up. Returns whether this one is.
create function dtpg.hold_alive_lock(p_worker_id integer, p_backend_pid bigint) returns boolean
language plpgsql as $$
begin
    if p_backend_pid is distinct from pg_backend_pid() then
        return false;
    end if;
    perform pg_advisory_lock_shared(hashtext('dtpg alive'), p_worker_id);
    return true;
end $$;

-- Keeps the reaper and the worker's other calls out for the rest of the transaction.
-- A null epoch accepts any.
create function dtpg.enter_lease(p_worker_id integer, p_epoch integer) returns dtpg._workers
language plpgsql as $$
declare
    v_lease dtpg._workers;
begin
    perform pg_advisory_xact_lock(hashtext('dtpg lease'), p_worker_id);
    select * into v_lease from dtpg._workers where worker_id = p_worker_id;
    if not found or v_lease.epoch <> p_epoch then
        raise exception 'The lease of worker % has ended.', p_worker_id using errcode = 'DT419';
    end if;
    v_lease.filters := v_lease.filters || '{}';  -- unpacks a long list once, not at every use
    return v_lease;
end $$;

create function dtpg.extend_lease(
    p_worker_id integer, p_request_id uuid, p_backend_pid bigint,
    p_is_first boolean, p_is_busy boolean, p_is_listening boolean
) returns dtpg._workers language plpgsql as $$
declare
    v_lease dtpg._workers;
begin
    update dtpg._workers
    set seen_at = greatest(seen_at, dtpg.now()),
        direct = dtpg.hold_alive_lock(worker_id, p_backend_pid)
                 -- A renewer may go through a pooler while the worker's own connection has the lock.
                 or (p_is_busy and direct and not pg_try_advisory_xact_lock(hashtext('dtpg alive'), worker_id)),
        listening = coalesce(p_is_listening, listening),
        busy_since = case when p_is_busy then coalesce(busy_since, seen_at) end,
        steady_since = case when p_is_first or seen_at < dtpg.now() - interval '3 seconds'
                            then dtpg.now() else steady_since end
    -- The request_id keeps a listen URL for the wrong database from renewing a stranger's lease.
    where worker_id = p_worker_id and request_id = p_request_id
    returning * into v_lease;
    if not found then
        raise exception 'The lease of worker % has ended.', p_worker_id using errcode = 'DT419';
    end if;
    return v_lease;
end $$;

-- A worker's renewer calls this while the worker is running but too busy to beat. Returns for how
-- many seconds it has been.
create function dtpg.renew_lease(p_worker_id integer, p_request_id uuid, p_backend_pid bigint)
returns float8 language plpgsql security definer as $$
declare
    v_lease dtpg._workers := dtpg.extend_lease(
        p_worker_id, p_request_id, p_backend_pid,
        p_is_first => false, p_is_busy => true, p_is_listening => null);
begin
    return extract(epoch from dtpg.now() - v_lease.busy_since);
end $$;

-- Renews the lease, and does the worker's share of reaping. See `Beat` and `BeatReply` in
-- dtpg/model/leases.py.
create function dtpg.heartbeat(p_worker_id integer, p_beat jsonb) returns text
language plpgsql security definer as $$
declare
    v_lease dtpg._workers;
    v_busy_since timestamptz := (select busy_since from dtpg._workers where worker_id = p_worker_id);
begin
    v_lease := dtpg.extend_lease(
        p_worker_id, (p_beat ->> 'request_id')::uuid, (p_beat -> 'backend_pid')::bigint,
        p_is_first => p_beat ? 'first', p_is_busy => false, p_is_listening => not p_beat ? 'polling');

    -- After an outage every heartbeat is stale. The others get time to come back.
    if v_lease.steady_since < dtpg.now() - interval '5 seconds' then
        perform dtpg.reap();
    end if;
    delete from dtpg.receipts where ctid = any (array(
        select ctid from dtpg.receipts where expires_at < dtpg.now()
        order by expires_at limit 10000 for update skip locked));
    if v_lease.operations <> '{}' and exists (select from dtpg._dead_letters where awaits_operation) then
        perform dtpg.wake_for_waiting_signals(v_lease);
    end if;

    return json_build_object(
        'due_in', dtpg.next_maintenance_in(),
        'busy_for', coalesce(extract(epoch from dtpg.now() - v_busy_since), 0),
        'heads', case when p_beat ? 'look' then dtpg.sightings(v_lease) end,
        'unhosted', case when p_beat ? 'survey' then (
            select json_agg(json_build_array(h.kind, h.name, h.version))
            from (select distinct kind, name, version from dtpg.queue_heads()) h
            where not exists (select from dtpg._workers l where dtpg.may_take(l, h.kind, h.name, h.version))) end,
        'orphans', exists (
            select from dtpg._workers l, lateral (
                select kind, name, version from dtpg.work_items where worker_id = l.worker_id offset 0) w
            where l.seen_at < dtpg.now() - interval '2 seconds'
              and dtpg.may_take(v_lease, w.kind, w.name, w.version)),
        'unwanted', (
            select json_agg(r) from jsonb_to_recordset(p_beat -> 'running')
                r (key bigint, execution integer, task integer, token bigint)
            where not exists (
                select from dtpg.work_items w
                where w.key = r.key and w.execution = r.execution and w.task = r.task
                  and w.token = r.token and not w.cancelled offset 0)));
end $$;

-- A look between heartbeats. It writes nothing.
create function dtpg.poll(p_worker_id integer) returns text language plpgsql security definer as $$
begin
    return json_build_object(
        'due_in', dtpg.next_maintenance_in(),
        'heads', (select dtpg.sightings(l) from dtpg._workers l where l.worker_id = p_worker_id));
end $$;

create function dtpg.sightings(p_lease dtpg._workers) returns json language plpgsql as $$
declare
    -- Then it is cheaper to look at each name than at every queue of the hub.
    v_is_few boolean := p_lease.filtered and pg_column_size(p_lease.filters || '{}') < 2000;
begin
    return (select coalesce(json_agg(json_build_array(
                h.kind, h.name, h.version, h.position, dtpg.version_tag(h.version),
                dtpg.channel(h.kind, h.name))), '[]')
            from unnest(case when v_is_few then array(
                            select h from dtpg.filters_of(p_lease.filters) f, dtpg.queue_heads(f.kind, f.name) h)
                        else array(select h from dtpg.queue_heads() h) end) h
            where dtpg.may_claim(p_lease, h));
end $$;

-- The items that a worker holds, other than p_kept, once their instances are locked.
-- `skipped` names those that someone else has locked, and is null if there are none.
create function dtpg.lock_held_items(p_worker_id integer, p_kept jsonb, out items tid[], out skipped json)
language plpgsql as $$
declare
    v_kept tid[] := array(select c.item from dtpg.valid_claims(p_worker_id, p_kept) c);
begin
    select coalesce(array_agg(w.ctid) filter (where w.ctid is not null), '{}'),
           json_agg(h) filter (where w.ctid is null)
    into items, skipped
    from (select key, execution, task, token from dtpg.work_items
          where worker_id = p_worker_id and ctid <> all (v_kept) offset 0) h
    left join lateral (
        select w.ctid
        from (select key from dtpg._instances where key = h.key for no key update skip locked) o,
        lateral (select ctid, worker_id from dtpg.work_items
                 where key = o.key and execution = h.execution and task = h.task
                 for update skip locked) w
        where w.worker_id + 0 = p_worker_id offset 0) w on true;
end $$;

-- After a lost reply a worker cannot know what it holds. It names the activities that it is
-- running or has results for, and gives back the rest. Returns [its new epoch, the claims that it
-- must release later].
create function dtpg.reconcile(p_worker_id integer, p_request_id uuid, p_kept jsonb, p_backend_pid bigint)
returns text language plpgsql security definer as $$
declare
    v_lease dtpg._workers := dtpg.enter_lease(p_worker_id, null);
    v_held record := dtpg.lock_held_items(p_worker_id, p_kept);
begin
    -- A restored backup can give the same id to another worker.
    update dtpg._workers set epoch = epoch + 1 where worker_id = p_worker_id and request_id = p_request_id;
    if not found then
        raise exception 'The lease of worker % has ended.', p_worker_id using errcode = 'DT419';
    end if;
    perform dtpg.hold_alive_lock(p_worker_id, p_backend_pid);
    perform dtpg.announce(dtpg.unclaim(v_held.items));
    return json_build_array(v_lease.epoch + 1, coalesce(v_held.skipped, '[]'));
end $$;

-- Gives back all that the worker holds. Returns false if it should be called again.
create function dtpg.unregister_worker(p_worker_id integer) returns text
language plpgsql security definer as $$
declare
    v_lease dtpg._workers := dtpg.enter_lease(p_worker_id, null);
    v_held record := dtpg.lock_held_items(p_worker_id, null);
begin
    perform dtpg.announce(dtpg.unclaim(v_held.items));
    if v_held.skipped is null then
        perform dtpg.end_lease(v_lease);
    end if;
    return to_json(v_held.skipped is null);
end $$;

create function dtpg.end_lease(p_lease dtpg._workers) returns void language plpgsql as $$
begin
    delete from dtpg._workers where worker_id = p_lease.worker_id;
    perform dtpg.touch_routes(p_lease);
end $$;
