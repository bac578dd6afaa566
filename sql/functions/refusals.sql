-- Shows what the database keeps refusing a worker, as the stall of the instance that it belongs to.
-- Each refusal names a claim whose outcome the worker still has, or a queue whose first item it
-- cannot claim. A locked instance is skipped, since the worker will say it again.
create function dtpg.record_refusals(p_worker dtpg._workers, p_refusals jsonb) returns void
language plpgsql as $$
declare
    v_refusal record;
    v_key bigint;
begin
    for v_refusal in
        select * from jsonb_to_recordset(p_refusals) r (reason text, claim jsonb, queue jsonb, pause float8)
    loop
        if v_refusal.claim is not null then
            v_key := (select key from dtpg.valid_claims(p_worker.worker_id, dtpg.read_reports(v_refusal.claim)));
        else
            v_key := dtpg.park_first(
                p_worker, (dtpg.read_cursors(jsonb_build_array(v_refusal.queue)))[1], v_refusal.pause);
        end if;
        update dtpg._instances set stalled_reason = v_refusal.reason, updated_at = dtpg.now()
        where ctid = (select ctid from dtpg._instances
                      where key = v_key and not dtpg.has_ended(status) for no key update skip locked);
    end loop;
end $$;

-- Sets a queue's first item aside, so that those behind it can run. Returns its instance's key.
create function dtpg.park_first(p_worker dtpg._workers, p_cursor dtpg.queue_cursor, p_seconds float8)
returns bigint language plpgsql as $$
declare
    v_key bigint;
begin
    update dtpg.work_items
    set position = null, due_at = dtpg.now() + make_interval(secs => p_seconds),
        attempt = attempt + (task = 0)::integer  -- an activity spends none
    where ctid = (
        select w.ctid
        from (select ctid, key from dtpg.work_items
              where queue_id = p_cursor.queue_id and worker_id is null and position >= p_cursor.position
              order by position limit 1 for update skip locked) w,
        lateral (select from dtpg._instances where key = w.key for no key update skip locked) o
        where (select dtpg.may_take(p_worker, kind, name, version, history, require)
               from dtpg.queues where id = p_cursor.queue_id))
    returning key into v_key;
    return v_key;
end $$;
