-- A transactional activity runs in a transaction of its own, which holds nothing of dtpg's until
-- its last statement. That records the result, so the two commit together or not at all.

-- The transaction opens a cursor WITH HOLD on this, which a commit must run. So user code that
-- commits by itself fails instead, and nothing that it wrote stays. The last statement closes it.
create function dtpg.refuse_commit() returns boolean language plpgsql security definer as $$
begin
    raise exception 'A transactional activity must not commit: dtpg commits its writes with its result.'
        using errcode = 'DT425';
end $$;

create function dtpg.complete_in_transaction(p_worker_id integer, p_report jsonb) returns void
language plpgsql security definer as $$
begin
    perform set_config('dtpg.will_promote', 'on', true);  -- the worker's next call relays the result, and does
    perform dtpg.note_leaving_items(
        (p_report -> 'key')::bigint, (p_report -> 'execution')::integer, (p_report -> 'task')::integer);
    with finished as (
        delete from dtpg.work_items w
        where w.key = (p_report -> 'key')::bigint and w.execution = (p_report -> 'execution')::integer
          and w.task = (p_report -> 'task')::integer and w.task <> 0
          and w.token = (p_report -> 'token')::bigint and w.worker_id is not distinct from p_worker_id
        returning key, execution, task, attempt, ready_at)
    insert into dtpg.sends
        (target_id, target_key, type, execution, task, payload, worker_id, worker, attempt, started_at)
    select (select instance_id from dtpg._instances where key = f.key), f.key, 'completed',
           f.execution, f.task, p_report ->> 'payload', p_worker_id,
           (select name from dtpg._workers where worker_id = p_worker_id), f.attempt, f.ready_at
    from finished f;
    if not found then
        raise exception 'The activity is no longer this worker''s.' using errcode = 'DT419';
    end if;
end $$;
