-- An eager activity is one that the worker which schedules it runs at once. If it is the only thing
-- that a sticky turn asks for, it gets no work item. It is noted on the instance's row, in the same
-- commit, and the next turn usually brings its result. Anything else that concerns it, or that ends
-- the worker's claim on the instance, first spills it into a work item. The view dtpg.items shows both.

-- Only a claim can check a limit.
create function dtpg.may_run_eagerly(p_worker dtpg._workers, p_name text, p_version text, p_require jsonb)
returns boolean language sql stable as $$
    select dtpg.may_take(p_worker, 'activity', p_name, p_version, 'none', p_require)
       and not ((p_worker).has_limits and dtpg.is_counted('activity', p_name))
$$;

-- A timeout, a requirement or a tenant of its own needs a work item, and so does an input of a kilobyte, which
-- would crowd the instance's row. The worker that holds the instance has the labels that the call inherits.
create function dtpg.needs_no_item(p_worker dtpg._workers, p_call dtpg.call) returns boolean language sql stable as $$
    select (p_call).eager and dtpg.size((p_call).input) < 1000
       and ((p_call).options ?| '{timeout, require, pin, tenant}') is not true
       and dtpg.may_run_eagerly(p_worker, (p_call).name, (p_call).version, '{}')
$$;

-- A step is a sticky turn that only takes in the noted activity's result and calls the next. The
-- note is its fence, since it is gone once the worker's claim is. So one update locks, checks and
-- moves the instance. Returns what is left: the steps that must be committed as any other turn.
create function dtpg.commit_steps(p_worker dtpg._workers, p_token bigint, p_bulk dtpg.bulk)
returns dtpg.bulk language plpgsql as $$
declare
    v_count integer;
    v_left dtpg.bulk;
begin
    with moved as (
        update dtpg._instances i
        set turns = step.number + 1, eager = step.call, eager_token = p_token, updated_at = dtpg.now()
        from (select (turn).key, (turn).number, (turn).events, (turn).calls[1] as call, (folded).task, (folded).token
              from (select unnest(p_bulk.turns) as turn, unnest(p_bulk.folded) as folded) s offset 0) step
        where i.key between step.key and step.key  -- unlike `=`, this can only be planned as a probe
          and i.turns = step.number and i.eager_worker_id = p_worker.worker_id
          and (i.eager).task = step.task and i.eager_token = step.token
          -- Any other turn would clear these, or be sent the mail.
          and num_nonnulls(i.awaited_events, i.unread_events, i.stalled_reason) = 0
          and not exists (select from dtpg.inbox where key = i.key and id > i.read_to offset 0)
          and dtpg.needs_no_item(p_worker, step.call)
        returning i.key, step.number, step.events)
    insert into dtpg.history (key, turn, events) select * from moved;
    get diagnostics v_count = row_count;

    if v_count < cardinality(p_bulk.turns) then
        select array_agg((turn).key), array_agg(turn), array_agg(folded) into v_left.keys, v_left.turns, v_left.folded
        from (select unnest(p_bulk.turns) as turn, unnest(p_bulk.folded) as folded) step
        where (select eager_token from dtpg._instances where key = (turn).key) is distinct from p_token;
    end if;
    return v_left;
end $$;

-- The caller has locked these instances.
create function dtpg.spill_eager(p_keys bigint[]) returns void language plpgsql as $$
begin
    insert into dtpg.work_items
        (key, execution, task, queue_id, tenant, position, input, bytes, options, created_at, ready_at, worker_id, token)
    select key, execution, (eager).task, queue_id, tenant,
           coalesce(dtpg.front_of(queue_id, tenant), nextval('dtpg.positions')),
           (eager).input, dtpg.size((eager).input), (eager).options, updated_at, updated_at, eager_worker_id, eager_token
    from dtpg._instances,
    dtpg.queue_for('activity', (eager).name, (eager).version, coalesce((eager).priority, priority), require) queue_id
    where key = any (p_keys) and eager_token is not null;
    if found then
        update dtpg._instances set eager = null, eager_token = null, eager_worker_id = null
        where key = any (p_keys) and eager_token is not null;
    end if;
end $$;
