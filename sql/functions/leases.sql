-- A worker's life: it registers, keeps a heartbeat, and leaves or is reaped.

-- Heartbeats come every second.
create function dtpg.is_live(p_seen_at timestamptz) returns boolean
language sql stable as $$ select p_seen_at > dtpg.now() - interval '5 seconds' $$;

-- p_worker is `Registration` of dtpg/model/leases.py. Returns its `Lease`.
create function dtpg.register_worker(p_worker jsonb) returns text
language plpgsql security definer as $$
declare
    v_worker dtpg._workers;
begin
    perform dtpg.check_name('worker name', p_worker ->> 'name');
    perform dtpg.check_name(f.kind || ' name', f.name) from dtpg.filters_of(p_worker -> 'filters') f;
    perform dtpg.hold_limits_steady();  -- a limit that is being set knows nothing of this worker
    insert into dtpg._workers
        (request_id, name, host, pid, filtered, filters, operations, sdk, refused,
         started_at, seen_at, steady_since, has_limits, labels)
    select w.request_id, w.name, w.host, w.pid, w.filtered, w.filters,
           coalesce(p_worker -> 'operations', '{}'), w.sdk is true,
           case when w.sdk and not w.filtered then jsonb_strip_nulls(jsonb_build_object(
               'orchestration', '{}'::jsonb, 'activity', '{}'::jsonb,
               'entity', case when p_worker -> 'lacks_entities' is distinct from 'true' then '{}'::jsonb end)) end,
           dtpg.now(), dtpg.now(), dtpg.now(), dtpg.has_any_limit(),
           coalesce(dtpg.checked_labels(p_worker -> 'labels'), '{}')
    from jsonb_to_record(p_worker)
        w (request_id uuid, name text, host text, pid integer, filtered boolean, filters jsonb, sdk boolean)
    on conflict (request_id) do update set seen_at = excluded.seen_at
    returning * into v_worker;

    perform dtpg.hold_alive_lock(v_worker.worker_id, (p_worker ->> 'backend_pid')::bigint);
    perform dtpg.record_routes(v_worker);
    perform dtpg.record_labels(v_worker);
    perform dtpg.undo_deaths((p_worker ->> 'succeeds')::uuid) where p_worker ->> 'succeeds' is not null;

    -- New code may replay what the last could not.
    perform dtpg.announce(dtpg.unpark(array(
        select w.ctid from (
            select key from dtpg._instances
            where stalled_reason is not null and dtpg.hosts(v_worker.filters, v_worker.refused, kind, name, version)
            for no key update skip locked) o,
        lateral (select ctid from dtpg.work_items
                 where key = o.key and execution = 0 and task = 0 offset 0) w)));

    return json_build_object(
        'worker_id', v_worker.worker_id, 'epoch', v_worker.epoch, 'request_id', v_worker.request_id,
        'channels', (select coalesce(json_object_agg(dtpg.channel(f.kind, f.name),
                                                     json_build_array(f.kind, f.name)), '{}')
                     from dtpg.filters_of(v_worker.filters) f));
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
    v_locked text := pg_advisory_xact_lock(hashtext('dtpg lease'), p_worker_id);  -- cheaper than `perform`
    v_worker dtpg._workers;
begin
    select * into v_worker from dtpg._workers where worker_id = p_worker_id;
    if not found or v_worker.epoch <> p_epoch then
        raise exception 'The lease of worker % has ended.', p_worker_id using errcode = 'DT419';
    end if;
    v_worker.filters := v_worker.filters || '{}';  -- unpacks a long list once, not at every use
    return v_worker;
end $$;

create function dtpg.extend_lease(
    p_worker_id integer, p_request_id uuid, p_backend_pid bigint,
    p_is_first boolean, p_is_busy boolean, p_is_listening boolean
) returns dtpg._workers language plpgsql as $$
declare
    v_worker dtpg._workers;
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
    returning * into v_worker;
    if not found then
        raise exception 'The lease of worker % has ended.', p_worker_id using errcode = 'DT419';
    end if;
    return v_worker;
end $$;

-- A worker's renewer calls this while the worker is running but too busy to beat. Returns for how
-- many seconds it has been.
create function dtpg.renew_lease(p_worker_id integer, p_request_id uuid, p_backend_pid bigint)
returns float8 language plpgsql security definer as $$
declare
    v_worker dtpg._workers := dtpg.extend_lease(
        p_worker_id, p_request_id, p_backend_pid,
        p_is_first => false, p_is_busy => true, p_is_listening => null);
begin
    return extract(epoch from dtpg.now() - v_worker.busy_since);
end $$;

-- Renews the lease, and does the worker's share of reaping. See `Beat` and `BeatReply` in
-- dtpg/model/leases.py.
create function dtpg.heartbeat(p_worker_id integer, p_beat jsonb) returns text
language plpgsql security definer as $$
declare
    v_worker dtpg._workers;
    v_busy_since timestamptz := (select busy_since from dtpg._workers where worker_id = p_worker_id);
begin
    v_worker := dtpg.extend_lease(
        p_worker_id, (p_beat ->> 'request_id')::uuid, (p_beat -> 'backend_pid')::bigint,
        p_is_first => p_beat ? 'first', p_is_busy => false, p_is_listening => not p_beat ? 'polling');

    -- After an outage every heartbeat is stale. The others get time to come back.
    if v_worker.steady_since < dtpg.now() - interval '5 seconds' then
        perform dtpg.reap();
    end if;
    perform dtpg.tend_pins(v_worker, p_is_draining => p_beat ? 'draining');
    perform dtpg.forget_rounds();
    delete from dtpg.receipts where ctid = any (array(
        select ctid from dtpg.receipts where expires_at < dtpg.now()
        order by expires_at limit 10000 for update skip locked));
    if v_worker.operations <> '{}' and exists (select from dtpg._dead_letters where awaits_operation) then
        perform dtpg.wake_for_waiting_signals(v_worker);
    end if;
    perform dtpg.tend_tenant_limits();

    return json_build_object(
        'due_in', dtpg.next_maintenance_in(),
        'busy_for', coalesce(extract(epoch from dtpg.now() - v_busy_since), 0),
        'ready', case when p_beat ? 'look' then dtpg.ready_for(v_worker) end,
        'unhosted', case when p_beat ? 'find_unhosted' then dtpg.unhosted_routes() end,
        'tenants_wait', dtpg.do_tenants_wait_for(v_worker),
        -- What is pinned to a dead worker counts as demand for this one, which must stay until it may reap.
        'orphans', exists (
            select from dtpg._workers l, lateral (
                select kind, name, version, require from dtpg.claimed_items where worker_id = l.worker_id
                union all
                select w.* from dtpg.pins p, lateral (
                    select kind, name, version, require from dtpg.items
                    where key = p.key and execution = p.execution and task = p.task offset 0) w
                where p.worker_id = l.worker_id
                offset 0) w
            where l.seen_at < dtpg.now() - interval '2 seconds'
              and dtpg.may_take(v_worker, w.kind, w.name, w.version, 'none', dtpg.unpinned(w.require))),
        'unwanted', (
            select json_agg(r) from jsonb_to_recordset(p_beat -> 'running')
                r (key bigint, execution integer, task integer, token bigint)
            where not exists (
                select from dtpg.items w
                where w.key = r.key and w.execution = r.execution and w.task = r.task
                  and w.token = r.token and not w.cancelled offset 0)));
end $$;

-- A look between heartbeats. It writes nothing.
create function dtpg.poll(p_worker_id integer) returns text language plpgsql security definer as $$
begin
    return json_build_object(
        'due_in', dtpg.next_maintenance_in(),
        'ready', (select dtpg.ready_for(l) from dtpg._workers l where l.worker_id = p_worker_id));
end $$;

-- A cursor, and its channel, for each queue that has work which this worker may take.
create function dtpg.ready_for(p_worker dtpg._workers) returns json language plpgsql as $$
declare
    -- Then it is cheaper to look at each name than at every queue of the hub.
    v_has_few_names boolean := p_worker.filtered and pg_column_size(p_worker.filters || '{}') < 2000;
begin
    return (select coalesce(json_agg(json_build_array(
                dtpg.describe_cursor(id, position, kind, name, dtpg.is_new(kind, history), is_suspect),
                dtpg.channel(kind, name))), '[]')
            from dtpg.queues_at(case when v_has_few_names then array(
                     select unnest(dtpg.cursors_of(f.kind, f.name)) from dtpg.filters_of(p_worker.filters) f)
                 else dtpg.all_cursors() end)
            where dtpg.may_take(p_worker, kind, name, version, history, require));
end $$;

-- The items that a worker holds, other than p_kept, once their instances are locked.
-- `skipped` names those that someone else has locked, and is null if there are none.
create function dtpg.lock_held_items(p_worker_id integer, p_kept jsonb, out items tid[], out skipped json)
language plpgsql as $$
begin
    perform dtpg.spill_eager(array(
        select i.key from dtpg.work_items w, lateral (
            select key from dtpg._instances where key = w.key and eager_token is not null for no key update skip locked) i
        where w.worker_id = p_worker_id and w.task = 0));
    select coalesce(array_agg(w.ctid) filter (where w.ctid is not null), '{}'),
           json_agg(h) filter (where w.ctid is null)
    into items, skipped
    from (select key, execution, task, token from dtpg.claimed_items where worker_id = p_worker_id
          except
          select * from jsonb_to_recordset(p_kept) k (key bigint, execution integer, task integer, token bigint)) h
    left join lateral (
        select w.ctid
        from (select key, eager_token is not null as has_eager from dtpg._instances where key = h.key
              for no key update skip locked) o,
        lateral (select ctid, worker_id from dtpg.work_items
                 where key = o.key and execution = h.execution and task = h.task
                 offset 0 for update skip locked) w
        -- An instance that was locked a moment ago has kept its eager activity.
        where w.worker_id = p_worker_id and (h.task <> 0 or not o.has_eager) offset 0) w on true;
end $$;

-- After a lost reply a worker cannot know what it holds. It names the activities that it is
-- running or has results for, and gives back the rest. Returns [its new epoch, the claims that it
-- must release later].
create function dtpg.reconcile(p_worker_id integer, p_request_id uuid, p_kept jsonb, p_backend_pid bigint)
returns text language plpgsql security definer as $$
declare
    v_worker dtpg._workers := dtpg.enter_lease(p_worker_id, null);
    v_held record := dtpg.lock_held_items(p_worker_id, p_kept);
begin
    -- A restored backup can give the same id to another worker.
    update dtpg._workers set epoch = epoch + 1 where worker_id = p_worker_id and request_id = p_request_id;
    if not found then
        raise exception 'The lease of worker % has ended.', p_worker_id using errcode = 'DT419';
    end if;
    perform dtpg.hold_alive_lock(p_worker_id, p_backend_pid);
    perform dtpg.announce(dtpg.unclaim(v_held.items));
    return json_build_array(v_worker.epoch + 1, coalesce(v_held.skipped, '[]'));
end $$;

-- Gives back all that the worker holds. Returns false if it should be called again.
create function dtpg.unregister_worker(p_worker_id integer) returns text
language plpgsql security definer as $$
declare
    v_worker dtpg._workers := dtpg.enter_lease(p_worker_id, null);
    v_held record := dtpg.lock_held_items(p_worker_id, null);
begin
    perform dtpg.announce(dtpg.unclaim(v_held.items));
    if v_held.skipped is null then
        perform dtpg.end_lease(v_worker);
    end if;
    return to_json(v_held.skipped is null);
end $$;

create function dtpg.end_lease(p_worker dtpg._workers) returns void language plpgsql as $$
begin
    delete from dtpg._workers where worker_id = p_worker.worker_id;
    perform dtpg.touch_routes(p_worker);
    perform dtpg.break_pins(p_worker.worker_id);
end $$;
