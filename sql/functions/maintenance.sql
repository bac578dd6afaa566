-- Work that belongs to no route: timers, retries, deadlines, sends, schedules and retention.
-- Any worker does it.

-- Seconds until the next chore is due, at most a minute.
create function dtpg.next_maintenance_in() returns float8 language plpgsql stable as $$
begin
    return extract(epoch from greatest(dtpg.now(), least(
        (select due_at from dtpg.timers order by due_at limit 1),
        (select due_at from dtpg.work_items where due_at is not null order by due_at limit 1),
        dtpg.next_send_at(),
        (select next_at from dtpg._schedules where next_at is not null order by next_at limit 1),
        (select due_at from dtpg.retention_scan),
        dtpg.now() + interval '1 minute')) - dtpg.now());
end $$;

-- Does a bounded share of what is due. One worker of a fleet sweeps at a time.
-- After a refusal a worker asks for one chore, so that the one at fault does not stop the others.
create function dtpg.sweep(
    p_only text default null, p_refusals integer default 0, out heads dtpg.head[], out progressed boolean
) language plpgsql as $$
declare
    -- The most deadlines, and the most timers. Each refusal leaves a tenth, down to one.
    v_share integer := ceil(1000 / 10 ^ least(p_refusals, 9));
    v_messages dtpg.message[] := '{}';
    v_due tid[] := '{}';
    v_step record;
begin
    heads := '{}';
    progressed := false;
    if not pg_try_advisory_xact_lock(hashtext('dtpg sweep'), 0) then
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
        heads := dtpg.unpark(v_due);
    end if;
    heads := heads || dtpg.deliver(v_messages);
    progressed := v_due <> '{}' or v_messages <> '{}';

    if coalesce(p_only = 'retention', true) then
        progressed := dtpg.apply_retention() or progressed;
    end if;
    if coalesce(p_only = 'schedules', true) then
        v_step := dtpg.fire_schedules();
        heads := heads || v_step.heads;
        progressed := progressed or v_step.progressed;
    end if;
    if coalesce(p_only = 'sends', true) then
        v_step := dtpg.relay();
        heads := heads || v_step.heads;
        progressed := progressed or v_step.progressed;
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
    select array(select dtpg.timer_fired(key, execution, task)
                 from fired order by due_at, task)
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
        select ctid, name, worker_id, options from dtpg.work_items
        where ctid = any (p_items) and position + 0 is not null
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
create function dtpg.unpark(p_items tid[]) returns dtpg.head[] language plpgsql as $$
declare
    v_heads dtpg.head[];
begin
    with readied as (
        update dtpg.work_items w
        set position = dtpg.next_position(w.priority, dtpg.lane_of(w.kind, w.key)),
            ready_at = least(w.due_at, dtpg.now()),
            due_at = dtpg.after(w.options -> 'start_timeout')
        from unnest(p_items) i (item) where w.ctid = i.item and w.position is null
        returning w.kind, w.name, w.version, w.position)
    select array(select (kind, name, version, position)::dtpg.head from readied) into v_heads;
    return dtpg.earliest(v_heads);
end $$;
