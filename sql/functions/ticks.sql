-- When a schedule ticks. Cron expressions arrive parsed, and follow Debian's cron.

create function dtpg.is_cron_day(p_fields jsonb, p_day date) returns boolean language plpgsql immutable as $$
declare
    v_day integer := date_part('day', p_day);
    v_weekday integer := date_part('dow', p_day);
    v_days_left integer := (date_trunc('month', p_day::timestamp) + interval '1 month')::date - p_day - 1;
    v_by_day boolean := p_fields -> 'days' ?| array[
        v_day::text,
        case when v_days_left = 0 then 'L' end,
        case when v_weekday between 1 and 5 and (v_days_left = 0 or v_weekday = 5 and v_days_left <= 2)
             then 'LW' end];
    v_by_weekday boolean := p_fields -> 'weekdays' ?| array[
        v_weekday::text, v_weekday || '#' || (v_day + 6) / 7,
        case when v_days_left < 7 then v_weekday || 'L' end];
begin
    return p_fields -> 'months' @> to_jsonb(date_part('month', p_day)::integer)
       and case when (p_fields -> 'needs_both')::boolean then v_by_day and v_by_weekday
                else v_by_day or v_by_weekday end;
end $$;

-- The moments at which a wall-clock time ticks. A fixed time ticks once on every day: the first
-- time if the clocks repeat it, and at the change if they skip it. Others follow real time.
create function dtpg.moments_of(p_wall timestamp, p_zone text, p_is_fixed boolean)
returns setof timestamptz language plpgsql stable as $$
declare
    v_usual timestamptz := p_wall at time zone p_zone;  -- of two, the second
    v_day_before timestamptz := v_usual - interval '24 hours';
    v_first timestamptz := v_day_before + make_interval(
        secs => date_part('epoch', p_wall - (v_day_before at time zone p_zone)));
begin
    if v_first < v_usual and v_first at time zone p_zone = p_wall then
        return next v_first;
        if not p_is_fixed then
            return next v_usual;
        end if;
    elsif v_usual at time zone p_zone = p_wall then
        return next v_usual;
    elsif p_is_fixed then
        return next (select min(t) from generate_series(v_day_before, v_usual, interval '1 minute') t
                     where t at time zone p_zone >= p_wall);
    end if;
end $$;

-- With p_step 1, the first tick after p_from. With -1, the last one up to it.
create function dtpg.tick_from(p_schedule dtpg._schedules, p_from timestamptz, p_step integer)
returns timestamptz language plpgsql stable as $$
declare
    -- Near a change of the clocks, wall time and real time may be out of order by this much.
    v_slack interval := make_interval(secs => abs(date_part('epoch',
        ((p_from + interval '12 hours') at time zone p_schedule.timezone)
        - ((p_from - interval '12 hours') at time zone p_schedule.timezone)) - 86400));
    v_wall timestamp := (p_from at time zone p_schedule.timezone) - v_slack * p_step;
    v_first_hour timestamp;
    v_every numeric := extract(epoch from p_schedule.every);
    v_day date;
    v_hour integer;
    v_tick timestamptz;
begin
    if v_every is not null then
        return p_schedule.anchor + make_interval(secs => v_every
            * (floor(extract(epoch from p_from - p_schedule.anchor) / v_every) + (p_step > 0)::integer));
    end if;
    for v_days in 0 .. 366 * 41 loop  -- by then, any date has fallen on any weekday
        v_day := v_wall::date + v_days * p_step;
        continue when not dtpg.is_cron_day(p_schedule.fields, v_day);
        for v_hour in
            select h::integer from jsonb_array_elements(p_schedule.fields -> 'hours') h
            where v_days > 0 or (h::integer - date_part('hour', v_wall)) * p_step >= 0
            order by h::integer * p_step
        loop
            if (v_day + make_time(v_hour, 0, 0) - v_first_hour) * p_step > v_slack then
                return v_tick;
            end if;
            select case when p_step > 0 then least(v_tick, min(t)) else greatest(v_tick, max(t)) end
            into v_tick
            from jsonb_array_elements(p_schedule.fields -> 'minutes') m,
            dtpg.moments_of(v_day + make_time(v_hour, m::integer, 0), p_schedule.timezone,
                            (p_schedule.fields -> 'is_fixed')::boolean) t
            where (t > p_from) = (p_step > 0);
            if v_tick is not null and v_slack = '0' then
                return v_tick;
            elsif v_tick is not null then
                v_first_hour := coalesce(v_first_hour, v_day + make_time(v_hour, 0, 0));
            end if;
        end loop;
    end loop;
    return v_tick;
end $$;

-- The first tick after that moment that lies within the schedule's own start and end.
create function dtpg.next_tick(p_schedule dtpg._schedules, p_after timestamptz) returns timestamptz
language plpgsql stable as $$
declare
    v_tick timestamptz := dtpg.tick_from(
        p_schedule, greatest(p_after, p_schedule.start_at - interval '1 microsecond'), 1);
begin
    return case when coalesce(v_tick <= p_schedule.end_at, true) then v_tick end;
end $$;
