-- What becomes of an activity. The caller holds its instance's lock.

create function dtpg.record_results(p_worker dtpg._workers, p_results dtpg.report[]) returns dtpg.queue_cursor[]
language plpgsql as $$
declare
    v_messages dtpg.message[];
begin
    with finished as (
        delete from dtpg.work_items w using dtpg.valid_claims(p_worker.worker_id, p_results) c
        where w.ctid = c.item and c.task <> 0
        returning c.key, c.execution, c.task, c.payload, w.attempt, w.ready_at)
    select array_agg(dtpg.new_message(
               key, 'completed', execution, task, payload => payload,
               worker_id => p_worker.worker_id, worker => p_worker.name, attempt => attempt, started_at => ready_at))
    into v_messages from finished;
    return dtpg.deliver(v_messages);
end $$;

create function dtpg.record_failures(p_worker dtpg._workers, p_failures jsonb) returns dtpg.queue_cursor[]
language plpgsql as $$
declare
    v_claim record;
    v_messages dtpg.message[] := '{}';
begin
    for v_claim in
        -- An activity that stopped because it was asked to is cancelled, and has not failed.
        select c.*, f -> 'retryable' = 'true' as retryable,
               case when f -> 'is_cancelled' = 'true' then 'dropped' else 'failed' end as type
        from jsonb_array_elements(p_failures) f, dtpg.valid_claims(p_worker.worker_id, dtpg.read_reports(f)) c
        where c.task <> 0
    loop
        v_messages := v_messages || dtpg.fail_attempt(
            v_claim.item, v_claim.type::dtpg.message_type, v_claim.payload, v_claim.retryable, p_worker.name);
    end loop;
    return dtpg.deliver(v_messages);
end $$;

create function dtpg.record_heartbeats(p_worker_id integer, p_heartbeats jsonb) returns void
language plpgsql as $$
begin
    update dtpg.work_items w
    set heartbeat = c.payload, bytes = dtpg.size(w.input) + dtpg.size(c.payload)
    from dtpg.valid_claims(p_worker_id, dtpg.read_reports(p_heartbeats)) c where w.ctid = c.item;
end $$;

-- When the attempt after p_attempt is due under this policy, or null if there is none.
create function dtpg.retry_at(p_policy jsonb, p_attempt integer, p_first_at timestamptz)
returns timestamptz language plpgsql stable as $$
declare
    -- Through logarithms, since the power itself overflows after a few hundred attempts.
    v_growth float8 := exp(least(ln((p_policy -> 'backoff')::float8) * (p_attempt - 1), 50));
    v_at timestamptz := dtpg.now() + make_interval(secs => least(
        (p_policy -> 'first')::float8 * v_growth, (p_policy -> 'longest')::float8, 3e9));
begin
    if p_attempt < (p_policy -> 'attempts')::numeric and coalesce(
        v_at <= p_first_at + make_interval(secs => (p_policy -> 'timeout')::float8), true)
    then
        return v_at;
    end if;
    return null;
end $$;

-- Parks the item for its next attempt or, if it has none, returns the message that fails its task.
create function dtpg.fail_attempt(
    p_item tid, p_type dtpg.message_type, p_failure text, p_retryable boolean, p_worker text default null
) returns dtpg.message[] language plpgsql as $$
declare
    v_item record;
    v_retry_at timestamptz;
begin
    select key, execution, task, worker_id, options, attempt, created_at, ready_at, cancelled into v_item
    from dtpg.work_items where ctid = p_item;
    perform dtpg.note_leaving_items(v_item.key, v_item.execution, v_item.task);
    if p_retryable is true and not v_item.cancelled and v_item.options ? 'retry' then
        v_retry_at := dtpg.retry_at(v_item.options -> 'retry', v_item.attempt, v_item.created_at);
    end if;

    if v_retry_at is not null then
        update dtpg.work_items
        set worker_id = null, token = null, position = null, due_at = v_retry_at,
            attempt = attempt + 1, deaths = 0, lone_deaths = 0, last_failure = p_failure
        where ctid = p_item;
        return '{}';
    end if;
    delete from dtpg.work_items where ctid = p_item;
    return array[dtpg.new_message(
        v_item.key, p_type, v_item.execution, v_item.task, payload => p_failure,
        worker_id => v_item.worker_id, worker => p_worker, attempt => v_item.attempt,
        started_at => case when v_item.worker_id is not null then v_item.ready_at end)];
end $$;

-- Drops an activity that no worker holds. One that is running is only told, and is not retried.
create function dtpg.cancel_activity(p_key bigint, p_execution integer, p_task integer)
returns dtpg.message[] language plpgsql as $$
declare
    v_item record;
begin
    update dtpg.work_items set cancelled = true
    where key = p_key and execution = p_execution and task = p_task
    returning ctid, worker_id into v_item;
    if not found or v_item.worker_id is not null then
        return '{}';
    end if;
    return dtpg.fail_attempt(v_item.ctid, 'dropped',
        dtpg.failure('TaskCancelledError', 'The task was cancelled while it waited for a worker.'), false);
end $$;

-- Puts claimed items back where they stood in their queues. No attempt is spent.
create function dtpg.unclaim(p_items tid[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_ready dtpg.queue_cursor[];
begin
    with freed as (
        update dtpg.work_items
        set worker_id = null, token = null, ready_at = dtpg.now(), due_at = dtpg.after(options -> 'start_timeout'),
            (queue_id, position) = (
                select id, coalesce(case when id <> queue_id then dtpg.front_of(id, tenant) end, position)
                from (select case when task = 0 then dtpg.requeue(queue_id, key) else queue_id end as id offset 0) q)
        where ctid = any (p_items)
        returning queue_id, position)
    select array(select (queue_id, position)::dtpg.queue_cursor from freed) into v_ready;
    return dtpg.earliest(v_ready);
end $$;
