-- Purges ended instances once they are old enough, a step with each run of maintenance.
--
-- An index on when instances ended would make every turn's update dearer. Keys follow the order of
-- creation, so a scan from the lowest can stop at the first instance that is too young to matter.

create function dtpg.set_retention(p_statuses dtpg.status[], p_age interval) returns void
language plpgsql as $$
begin
    perform pg_advisory_xact_lock(hashtext('dtpg retention'), 0);
    delete from dtpg._retention where status = any (p_statuses);
    insert into dtpg._retention select distinct unnest(p_statuses), p_age where p_age is not null;
    delete from dtpg.retention_scan;
    insert into dtpg.retention_scan (after_key, began_at, due_at)
    select 0, dtpg.now(), dtpg.now() where exists (select from dtpg._retention);
    perform dtpg.announce_maintenance();
end $$;

-- Says whether it did anything.
create function dtpg.apply_retention() returns boolean language plpgsql as $$
declare
    v_scan dtpg.retention_scan;
    v_youngest interval;
    v_step record;
    v_has_more_letters boolean;
begin
    select * into v_scan from dtpg.retention_scan where due_at <= dtpg.now() for update skip locked;
    if not found then
        return false;
    end if;
    v_youngest := (select min(age) from dtpg._retention);
    if v_scan.after_key = 0 then
        v_scan.began_at := dtpg.now();
    end if;

    -- A step is bounded in history too, since a worker's exchange waits for it.
    select max(key) filter (where fits) as last_key,
           not bool_and(fits) or count(*) = 1000 and max(created_at) < dtpg.now() - v_youngest as has_more,
           array_agg(key) filter (where is_old and fits) as keys
    into v_step
    from (select *, coalesce(sum(turns) filter (where is_old) over earlier, 0) < 20000 as fits
          from (select key, created_at, turns, dtpg.is_past_retention(status, updated_at) as is_old
                from dtpg._instances where key > v_scan.after_key order by key limit 1000) o
          window earlier as (order by key rows between unbounded preceding and 1 preceding)) o;

    perform dtpg.delete_instances(array(
        select key from dtpg._instances o
        where key = any (v_step.keys) and dtpg.is_past_retention(status, updated_at)
          -- So that an activity which it did not wait for can still be looked up.
          and not exists (select from dtpg.work_items where key = o.key offset 0)
        for update skip locked));
    v_has_more_letters := dtpg.expire_dead_letters((select age from dtpg._retention where status = 'failed'));

    -- Between passes it rests for longer than a pass took, but not for long beside the age.
    update dtpg.retention_scan
    set after_key = case when v_step.has_more then v_step.last_key else 0 end,
        began_at = v_scan.began_at,
        due_at = dtpg.now() + case when v_step.has_more or v_has_more_letters then interval '0' else greatest(
            interval '1 second', least(v_youngest / 10, interval '10 minutes'),
            least(dtpg.now() - v_scan.began_at, v_youngest)) end;
    return true;
end $$;

create function dtpg.is_past_retention(p_status dtpg.status, p_ended_at timestamptz) returns boolean
language plpgsql stable as $$
begin
    return dtpg.has_ended(p_status)
       and p_ended_at < dtpg.now() - (select age from dtpg._retention where status = p_status);
end $$;
