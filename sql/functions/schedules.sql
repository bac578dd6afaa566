-- Schedules. A tick's start and the move to the next tick commit together, under the schedule's
-- row lock, so each starts once however many workers run maintenance.

create function dtpg.fire_schedules(out ready dtpg.queue_cursor[], out progressed boolean) language plpgsql as $$
declare
    v_schedule dtpg._schedules;
    v_ticks timestamptz[];
    v_next timestamptz;
begin
    ready := '{}';
    progressed := false;
    for v_schedule in
        select * from dtpg._schedules where next_at <= dtpg.now() order by next_at limit 100
        for update skip locked
    loop
        progressed := true;
        v_next := v_schedule.next_at;
        if v_schedule.catch_up <> 'all' then
            v_next := greatest(v_next, dtpg.tick_from(v_schedule, least(dtpg.now(), v_schedule.end_at), -1));
        end if;
        v_ticks := '{}';
        while v_next <= dtpg.now() and cardinality(v_ticks) < 100 loop
            if v_schedule.catch_up <> 'none' or v_next > dtpg.now() - interval '1 minute' then
                v_ticks := v_ticks || v_next;
            end if;
            v_next := dtpg.next_tick(v_schedule, v_next);
        end loop;
        update dtpg._schedules set next_at = v_next where schedule_id = v_schedule.schedule_id;
        if v_ticks <> '{}' and dtpg.settle_overlap(v_schedule, v_ticks[1]) then
            ready := ready || dtpg.start_scheduled(v_schedule, v_ticks[cardinality(v_ticks)], array(
                select v_schedule.schedule_id || ':' || replace(
                    to_char(t at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'), '.000000', '')
                from unnest(v_ticks) t));
        end if;
    end loop;
end $$;

-- The runs that a tick could overlap, triggered ones included.
create function dtpg.live_runs(p_schedule dtpg._schedules) returns table (instance_id text, key bigint)
language sql stable as $$
    select r.id, o.key from unnest((p_schedule).live_ids) r (id), lateral (
        select key, status from dtpg._instances where instance_id = r.id offset 0) o
    where not dtpg.has_ended(o.status)
$$;

-- Says whether a tick may start. Ticks that are made up for together do not overlap each other.
create function dtpg.settle_overlap(p_schedule dtpg._schedules, p_tick timestamptz) returns boolean
language plpgsql as $$
begin
    if p_schedule.overlap = 'allow' or p_schedule.catch_up = 'all' and p_schedule.last_started_at > p_tick then
        return true;
    elsif p_schedule.overlap = 'terminate' then
        insert into dtpg.sends (target_id, target_key, type)
        select instance_id, key, 'terminate' from dtpg.live_runs(p_schedule);
        return true;
    end if;
    return not exists (select from dtpg.live_runs(p_schedule));
end $$;

create function dtpg.start_scheduled(p_schedule dtpg._schedules, p_at timestamptz, p_ids text[])
returns dtpg.queue_cursor[] language plpgsql as $$
begin
    update dtpg._schedules
    set last_at = p_at, last_id = p_ids[cardinality(p_ids)], last_started_at = dtpg.now(),
        live_ids = p_ids || array(select instance_id from dtpg.live_runs(p_schedule) limit 1000)
    where schedule_id = p_schedule.schedule_id;
    return dtpg.enqueue(dtpg.create_instances(array(
        select dtpg.new_start(
                   id, p_schedule.name, dtpg.derived_request_id(p_schedule.seed || id),
                   version => p_schedule.version, input => p_schedule.input, priority => p_schedule.priority,
                   require => p_schedule.require, tenant => p_schedule.tenant,
                   tags => coalesce(p_schedule.tags, '{}') || jsonb_build_object('schedule', p_schedule.schedule_id))
        from unnest(p_ids) id)));
end $$;

-- Creates or updates. With its timing unchanged a schedule keeps its next tick, and one that is
-- paused stays so: every deploy may call this.
create function dtpg.set_schedule(p_new dtpg._schedules) returns void language plpgsql as $$
begin
    if p_new.timezone <> 'UTC' and not exists (
        -- Not an abbreviation or an offset, which PostgreSQL would read without daylight saving.
        select from pg_timezone_names where lower(name) = lower(p_new.timezone) and name like '%/%'
    ) then
        raise exception 'There is no time zone "%". Give UTC or a name such as Europe/Paris.', p_new.timezone
            using errcode = 'DT400';
    end if;
    p_new.anchor := coalesce(p_new.start_at, dtpg.now());
    if p_new.cron is not null and dtpg.tick_from(p_new, dtpg.now(), 1) is null then
        raise exception 'The cron expression "%" matches no date.', p_new.cron using errcode = 'DT400';
    end if;
    p_new.require := coalesce(dtpg.checked_requirement(p_new.require), '{}');
    p_new.paused := false;
    p_new.live_ids := '{}';
    p_new.seed := gen_random_uuid();
    p_new.next_at := coalesce(case when p_new.every is not null then p_new.start_at end,
                              dtpg.next_tick(p_new, dtpg.now()));

    insert into dtpg._schedules as old select (p_new).*
    on conflict (schedule_id) do update
    set name = excluded.name, version = excluded.version, input = excluded.input,
        priority = excluded.priority, tags = excluded.tags, overlap = excluded.overlap,
        catch_up = excluded.catch_up, require = excluded.require, tenant = excluded.tenant;
    update dtpg._schedules
    set cron = p_new.cron, fields = p_new.fields, timezone = p_new.timezone, every = p_new.every,
        anchor = p_new.anchor, start_at = p_new.start_at, end_at = p_new.end_at,
        next_at = case when not paused then dtpg.next_tick(p_new, dtpg.now()) end
    where schedule_id = p_new.schedule_id
      and (cron, timezone, every, start_at) is distinct from
          (p_new.cron, p_new.timezone, p_new.every, p_new.start_at);
    -- A new end alone moves no tick.
    p_new.anchor := (select anchor from dtpg._schedules where schedule_id = p_new.schedule_id);
    update dtpg._schedules
    set end_at = p_new.end_at,
        next_at = case when paused or next_at > p_new.end_at then null
                       else coalesce(next_at, dtpg.next_tick(p_new, dtpg.now())) end
    where schedule_id = p_new.schedule_id and end_at is distinct from p_new.end_at;
    perform dtpg.announce_maintenance();
end $$;

create function dtpg.change_schedule(p_schedule_id text, p_change text, p_request_id uuid) returns text
language plpgsql as $$
declare
    v_schedule dtpg._schedules;
    v_id text := p_schedule_id || ':' || replace(p_request_id::text, '-', '');
begin
    select * into v_schedule from dtpg._schedules where schedule_id = p_schedule_id for update;
    if not found and p_change <> 'delete' then
        raise exception 'No schedule has the id "%".', p_schedule_id using errcode = 'DT406';
    end if;
    case p_change
        when 'delete' then
            delete from dtpg._schedules where schedule_id = p_schedule_id;
        when 'pause' then
            update dtpg._schedules set paused = true, next_at = null where schedule_id = p_schedule_id;
        when 'resume' then  -- the ticks of the pause are not made up for
            update dtpg._schedules set paused = false, next_at = dtpg.next_tick(v_schedule, dtpg.now())
            where schedule_id = p_schedule_id and paused;
            perform dtpg.announce_maintenance();
        when 'trigger' then
            perform dtpg.announce(dtpg.start_scheduled(v_schedule, dtpg.now(), array[v_id]));
            return to_json(v_id);
    end case;
    return null;
end $$;
