-- Work that belongs to no route: timers, retries, deadlines, sends, schedules and retention.
-- Any worker does it.

-- Seconds until maintenance is next due, at most a minute.
create function dtpg.next_maintenance_in() returns float8 language plpgsql stable as $$
begin
    return extract(epoch from greatest(dtpg.now(), least(
        (select due_at from dtpg.timers order by due_at limit 1),
        (select due_at from dtpg.work_items where due_at is not null order by due_at limit 1),
        dtpg.next_send_at(),
        (select due_at from dtpg.start_requests where id > 0 order by due_at limit 1),
        (select due_at from dtpg.promotions order by due_at limit 1),
        (select next_at from dtpg._schedules where next_at is not null order by next_at limit 1),
        (select due_at from dtpg.retention_scan),
        dtpg.now() + interval '1 minute')) - dtpg.now());
end $$;

-- Does a bounded share of what is due. One worker of a fleet does so at a time.
-- After a refusal a worker asks for one job, so that the one at fault does not stop the others.
create function dtpg.maintain(
    p_only text default null, p_refusals integer default 0, out ready dtpg.queue_cursor[], out progressed boolean
) language plpgsql as $$
declare
    -- The most deadlines, and the most timers. Each refusal leaves a tenth, down to one.
    v_share integer := ceil(1000 / 10 ^ least(p_refusals, 9));
    v_messages dtpg.message[] := '{}';
    v_due tid[] := '{}';
    v_step record;
begin
    ready := '{}';
    progressed := false;
    if not pg_try_advisory_xact_lock(hashtext('dtpg maintenance'), 0) then
        return;
    end if;

    if coalesce(p_only = 'deadlines', true) then
        v_due := array(
            select w.ctid
            from (select key, execution, task from dtpg.work_items where due_at <= dtpg.now()
                  order by due_at offset 0) d,
            lateral (select from dtpg._instances where key = d.key for no key update skip locked) o,
            lateral (select ctid, due_at from dtpg.work_items
                     where key = d.key and execution = d.execution and task = d.task
                     for update skip locked) w
            where w.due_at <= dtpg.now()  -- again, now that nobody can change it
            limit v_share);
    end if;
    if coalesce(p_only = 'timers', true) then
        v_messages := dtpg.fire_timers(v_share);
    end if;
    if v_due <> '{}' then
        v_messages := v_messages || dtpg.time_out(v_due);
        ready := dtpg.unpark(v_due);
    end if;
    ready := ready || dtpg.deliver(v_messages);
    progressed := v_due <> '{}' or v_messages <> '{}';

    if coalesce(p_only = 'retention', true) then
        progressed := dtpg.apply_retention() or progressed;
    end if;
    if coalesce(p_only = 'schedules', true) then
        v_step := dtpg.fire_schedules();
        ready := ready || v_step.ready;
        progressed := progressed or v_step.progressed;
    end if;
    if coalesce(p_only = 'sends', true) then
        v_step := dtpg.relay();
        ready := ready || v_step.ready;
        progressed := dtpg.retry_start_requests() or progressed or v_step.progressed;
    end if;
end $$;

create function dtpg.fire_timers(p_share integer) returns dtpg.message[] language plpgsql as $$
declare
    v_messages dtpg.message[];
begin
    with fired as (
        delete from dtpg.timers where ctid = any (array(
            select t.ctid
            from (select ctid, key from dtpg.timers where due_at <= dtpg.now() order by due_at offset 0) t,
            lateral (select instance_id from dtpg._instances where key = t.key
                     for no key update skip locked) o
            where not exists (select from dtpg.sends where target_id = o.instance_id offset 0)
            limit p_share))
        returning key, execution, task, due_at)
    select array(select dtpg.new_message(key, 'timer', execution, task) from fired order by due_at, task)
    into v_messages;
    return v_messages;
end $$;

-- Of these due items, fails the attempts that ran too long and the waits that went unanswered.
create function dtpg.time_out(p_items tid[]) returns dtpg.message[] language plpgsql as $$
declare
    v_item record;
    v_messages dtpg.message[] := '{}';
begin
    for v_item in
        select * from (select ctid, position, worker_id, options, (select name from dtpg.queues where id = queue_id)
                       from dtpg.work_items where ctid = any (p_items) offset 0) w
        where position is not null
    loop
        v_messages := v_messages || dtpg.fail_attempt(v_item.ctid, 'timed_out',
            dtpg.failure('TaskTimeoutError', case
                when v_item.worker_id is null then format('No worker took activity "%s" within %s s.',
                                                          v_item.name, (v_item.options -> 'start_timeout')::float8)
                else format('Activity "%s" did not finish within %s s.',
                            v_item.name, (v_item.options -> 'timeout')::float8) end),
            p_retryable => v_item.worker_id is not null);
    end loop;
    return v_messages;
end $$;

-- Of these items, makes the parked ones ready.
create function dtpg.unpark(p_items tid[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_ready dtpg.queue_cursor[];
begin
    with readied as (
        update dtpg.work_items w
        set (queue_id, tenant, position) = (
                select * from dtpg.requeue(w.queue_id, w.key, p_is_suspect => false) id, dtpg.place_in(id, w.tenant)),
            ready_at = least(w.due_at, dtpg.now()),
            due_at = dtpg.after(w.options -> 'start_timeout')
        from unnest(p_items) i (item) where w.ctid = i.item and w.position is null
        returning w.queue_id, w.position)
    select array(select (queue_id, position)::dtpg.queue_cursor from readied where position >= 0) into v_ready;
    return dtpg.earliest(v_ready);
end $$;
