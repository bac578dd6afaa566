-- An activity's call may add to its instance's requirement: `require` in its options has labels, and
-- `pin` the id of the one worker that may run it. A pin holds for as long as that worker's lease.

create function dtpg.has_own_requirement(p_options jsonb) returns boolean
language sql immutable as $$ select p_options ?| '{require, pin}' $$;

-- The requirement of the queue that such a call goes into.
create function dtpg.requirement_of_call(p_inherited jsonb, p_options jsonb) returns jsonb
language plpgsql stable as $$
begin
    if p_inherited = '{}' then  -- the usual case, which is spared two calls
        p_inherited := coalesce(p_options -> 'require', p_inherited);
    elsif p_options ? 'require' then
        if dtpg.conflict_between(p_inherited, p_options -> 'require') is not null then
            return '{"@worker": ["0"]}';  -- nobody has that id, and dtpg.place_calls is about to fail the task
        end if;
        p_inherited := dtpg.narrowed(p_inherited, p_options -> 'require');
    end if;
    if p_options ? 'pin' then
        return p_inherited || jsonb_build_object('@worker', array[p_options ->> 'pin']);
    end if;
    return p_inherited;
end $$;

-- The failure of an activity that its pinned worker will never take, or null if it may.
create function dtpg.pin_failure(p_worker_id integer, p_queue_id integer) returns text
language plpgsql stable as $$
declare
    v_worker dtpg._workers;
    v_queue dtpg.queues;
begin
    select * into v_worker from dtpg._workers where worker_id = p_worker_id;
    if not found then
        return dtpg.failure('WorkerLostError', format(
            'The activity is pinned to worker %s, which is gone. Run the earlier activity again.', p_worker_id));
    end if;
    select * into v_queue from dtpg.queues where id = p_queue_id;
    return case
        when not dtpg.may_take(v_worker, 'activity', v_queue.name, v_queue.version, 'none', '{}')
            then dtpg.failure('NotRegisteredError', format(
                'Activity "%s" is pinned to the worker "%s", which does not host it. Host both activities there.',
                v_queue.name, v_worker.name))
        when not dtpg.has_labels(v_worker, v_queue.require)
            then dtpg.failure('InvalidArgumentError', format(
                'Activity "%s" requires %s, and is pinned to the worker "%s", which lacks that. '
                'Require it of the earlier activity too.',
                v_queue.name, dtpg.describe_requirement(dtpg.unpinned(v_queue.require)), v_worker.name)) end;
end $$;

-- These new items have requirements of their own. Notes their pins, and fails those that no worker can take.
create function dtpg.place_calls(p_items tid[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_item record;
    v_messages dtpg.message[];
begin
    for v_item in
        select * from (
            select w.ctid as item, w.key, w.execution, w.task, w.queue_id, (w.options -> 'pin')::integer as pin, i.name,
                   case when i.require <> '{}' then dtpg.conflict_between(i.require, w.options -> 'require') end as failure
            from dtpg.work_items w, lateral (select name, require from dtpg._instances where key = w.key offset 0) i
            where w.ctid = any (p_items) offset 0) w
        where pin is not null or failure is not null
    loop
        if v_item.failure is null then
            v_item.failure := dtpg.pin_failure(v_item.pin, v_item.queue_id);
            insert into dtpg.pinning_names select v_item.name
            where not exists (select from dtpg.pinning_names where name = v_item.name);
        end if;
        if v_item.failure is not null then
            v_messages := v_messages || dtpg.fail_attempt(v_item.item, 'failed', v_item.failure, false);
        else
            -- A rewind calls a task again, perhaps before its first row has gone. The update keeps that row.
            insert into dtpg.pins values (v_item.pin, v_item.key, v_item.execution, v_item.task)
            on conflict (worker_id, key, execution, task) do update set task = excluded.task;
        end if;
    end loop;
    return dtpg.deliver(v_messages);
end $$;

-- Forgets some of this worker's pins whose activities have ended.
create function dtpg.forget_pins(p_worker_id integer) returns void language plpgsql as $$
begin
    delete from dtpg.pins where ctid = any (array(
        select ctid from dtpg.pins p
        where worker_id = p_worker_id and not exists (
            select from dtpg.work_items where key = p.key and execution = p.execution and task = p.task offset 0)
        limit 10000 for update skip locked));
end $$;

-- Fails some of the activities that are pinned to this worker, and that it will never take. Those of
-- a locked instance are left for the next heartbeat.
create function dtpg.break_pins(p_worker_id integer, p_is_draining boolean default false) returns void
language plpgsql as $$
declare
    v_failure text := case when p_is_draining then dtpg.failure('WorkerLostError', format(
        'The activity is pinned to worker %s, which is stopping. Run the earlier activity again.', p_worker_id)) end;
    v_item record;
    v_messages dtpg.message[];
begin
    for v_item in
        select w.ctid as item, p.failure
        from (select p.*, coalesce(v_failure, dtpg.pin_failure(p_worker_id, w.queue_id)) as failure from dtpg.pins p,
              lateral (select queue_id from dtpg.work_items
                       where key = p.key and execution = p.execution and task = p.task offset 0) w
              where p.worker_id = p_worker_id offset 0) p,
        lateral (select from dtpg._instances where key = p.key and p.failure is not null
                 for no key update skip locked) i,
        lateral (select ctid from dtpg.work_items
                 where key = p.key and execution = p.execution and task = p.task and worker_id is null
                   and p.failure is not null and options -> 'pin' = to_jsonb(p_worker_id)
                 for update skip locked) w
        limit 2000
    loop
        v_messages := v_messages || dtpg.fail_attempt(v_item.item, 'failed', v_item.failure, false);
    end loop;
    perform dtpg.announce(dtpg.deliver(v_messages));
    perform dtpg.forget_pins(p_worker_id);
end $$;

-- A heartbeat's share. It goes by what is there, and not by the end of a lease, since a pin can commit
-- just after that.
create function dtpg.tend_pins(p_worker dtpg._workers, p_is_draining boolean) returns void language plpgsql as $$
declare
    v_worker_id integer := 0;
begin
    loop
        select worker_id into v_worker_id from dtpg.pins where worker_id > v_worker_id order by worker_id limit 1;
        exit when not found;
        if v_worker_id = p_worker.worker_id and p_is_draining then  -- it claims no more, and may stay for long
            perform dtpg.break_pins(v_worker_id, p_is_draining);
        elsif v_worker_id = p_worker.worker_id and p_worker.filtered then
            perform dtpg.forget_pins(v_worker_id);
        elsif v_worker_id = p_worker.worker_id  -- what an unfiltered worker may take can shrink
              or not exists (select from dtpg._workers where worker_id = v_worker_id) then
            perform dtpg.break_pins(v_worker_id);
        end if;
    end loop;

    delete from dtpg.queues where ctid = any (array(
        select ctid from dtpg.queues q
        where require ? '@worker'
          and not exists (select from dtpg._workers where worker_id = dtpg.pin_in(q.require) offset 0)
          and not exists (select from dtpg.pins where worker_id = dtpg.pin_in(q.require) offset 0)
        for update skip locked));
end $$;

-- Whether an idle worker should stay: work is pinned to it, or may be by a turn that is about to read
-- one of its results. It waits for such a turn with no live host only if that orchestration is known to pin.
create function dtpg.is_needed(p_worker_id integer) returns boolean language plpgsql stable security definer as $$
begin
    return exists (
        select from dtpg.pins p where worker_id = p_worker_id and exists (
            select from dtpg.work_items where key = p.key and execution = p.execution and task = p.task offset 0)
    ) or exists (
        select from (
            select key, name, version, history, require from dtpg.claimed_items where kind = 'orchestration'
            union all
            -- No index leads from a worker to its results, so it looks at the turns that come next.
            select w.key, q.name, q.version, q.history, q.require from dtpg.queues_at(dtpg.all_cursors()) q,
            lateral (select key from dtpg.ready_items(q.id, q.position) limit 10000) w where q.history = 'native'
            offset 0) turn,
        lateral (select from (select worker_id from dtpg.inbox where key = turn.key order by id limit 1000) mail
                 where worker_id = p_worker_id limit 1) result,
        lateral (select where exists (select from dtpg.pinning_names where name = turn.name)
                           or dtpg.is_hosted('orchestration', name, version, history, require) offset 0) reader);
end $$;
