-- Takes the work of dead workers back. A lease lasts four seconds once the worker's own connections
-- have closed, as after kill -9, and a minute otherwise: it may be frozen, or behind a pooler.
create function dtpg.reap() returns void language plpgsql as $$
declare
    v_worker dtpg._workers;
    v_held record;
begin
    for v_worker in
        select * from dtpg._workers where seen_at < dtpg.now() - interval '4 seconds'
        for update skip locked
    loop
        continue when v_worker.seen_at >= dtpg.now() - interval '1 minute' and not (
            v_worker.direct and pg_try_advisory_xact_lock(hashtext('dtpg alive'), v_worker.worker_id));
        continue when not pg_try_advisory_xact_lock(hashtext('dtpg lease'), v_worker.worker_id);

        v_held := dtpg.take_back(v_worker.worker_id);
        if v_held.is_all then
            perform dtpg.end_lease(v_worker);
        end if;
        raise warning 'Worker "%" (% on %) stopped answering. Work items taken back: %.',
            v_worker.name, coalesce(v_worker.pid::text, 'a process'), v_worker.host, v_held.taken;
    end loop;
end $$;

-- Puts a dead worker's items back in their queues, other than those that are locked just now.
create function dtpg.take_back(p_worker_id integer, out taken integer, out is_all boolean)
language plpgsql as $$
declare
    v_held record := dtpg.lock_held_items(p_worker_id, null);
begin
    taken := cardinality(v_held.items);
    is_all := v_held.skipped is null;
    perform dtpg.note_deaths(p_worker_id, v_held.items, is_all and taken = 1) where taken > 0;
    perform dtpg.announce(dtpg.unclaim(dtpg.count_deaths(v_held.items, is_all and taken = 1)));
    perform dtpg.announce(dtpg.limited_cursors());
end $$;

-- A worker that is frozen or cut off looks dead. For a day it can come back and show that it was not.
create function dtpg.note_deaths(p_worker_id integer, p_items tid[], p_was_alone boolean) returns void
language plpgsql as $$
begin
    delete from dtpg.lost_leases where ctid = any (array(
        select ctid from dtpg.lost_leases where lost_at < dtpg.now() - interval '1 day'
        order by lost_at limit 100 for update skip locked));
    insert into dtpg.lost_leases (request_id, lost_at, items)
    select request_id, dtpg.now(), (
        select jsonb_agg(w) from (
            select key, execution, task, attempt, dtpg.is_lone_death(deaths, p_was_alone) as is_lone
            from dtpg.work_items where ctid = any (p_items)) w)
    from dtpg._workers where worker_id = p_worker_id;
end $$;

-- The worker that lost this lease is alive, so none of its items has killed it.
create function dtpg.undo_deaths(p_request_id uuid) returns void language plpgsql as $$
begin
    with lost as (delete from dtpg.lost_leases where request_id = p_request_id returning items),
    counted as materialized (
        select w.ctid as item, d.is_lone
        from lost, jsonb_to_recordset(lost.items)
            d (key bigint, execution integer, task integer, attempt integer, is_lone boolean),
        lateral (select key from dtpg._instances where key = d.key for no key update skip locked) o,
        lateral (select ctid from dtpg.work_items
                 where key = o.key and execution = d.execution and task = d.task
                   and attempt = d.attempt and deaths > 0
                 for update skip locked) w)
    update dtpg.work_items w
    set deaths = w.deaths - 1, lone_deaths = greatest(w.lone_deaths - c.is_lone::integer, 0)
    from counted c where w.ctid = c.item;
end $$;

create function dtpg.is_lone_death(p_earlier_deaths smallint, p_was_alone boolean) returns boolean
language sql immutable return p_earlier_deaths >= 2 and p_was_alone;

-- Deaths are counted apart from attempts. After two an item is a suspect, which workers run alone;
-- three more while alone make it poison. Returns the items that live on.
create function dtpg.count_deaths(p_items tid[], p_was_alone boolean) returns tid[]
language plpgsql as $$
declare
    v_item record;
    v_queue dtpg.queues;
    v_survivors tid[] := '{}';
begin
    for v_item in
        update dtpg.work_items
        set deaths = least(deaths + 1, 1000),
            lone_deaths = lone_deaths + dtpg.is_lone_death(deaths, p_was_alone)::integer,
            queue_id = case when deaths >= 1 then dtpg.requeue(queue_id, key, p_is_suspect => true) else queue_id end,
            position = case when deaths >= 1 then nextval('dtpg.positions') else position end
        where ctid = any (p_items)
        returning ctid, key, deaths, lone_deaths, queue_id
    loop
        -- The update itself cannot see a queue that it has added.
        select * into v_queue from dtpg.queues where id = v_item.queue_id;
        if v_item.lone_deaths >= 3 then
            perform dtpg.fail_as_poison(v_item.ctid, v_item.key, v_queue.kind, dtpg.failure('PoisonError',
                format('%s workers died while running %s "%s", three of them running nothing else.',
                       v_item.deaths, v_queue.kind, v_queue.name)));
            continue;
        end if;
        v_survivors := v_survivors || v_item.ctid;
        if v_queue.kind = 'entity' and v_item.deaths >= 2 then
            -- Any operation of its batch may be the cause.
            update dtpg._instances set one_by_one_to = (
                select max(id) from (select id from dtpg.inbox where key = v_item.key order by id limit 1000) i)
            where key = v_item.key;
        end if;
    end loop;
    return v_survivors;
end $$;

create function dtpg.fail_as_poison(p_item tid, p_key bigint, p_kind dtpg.kind, p_failure text)
returns void language plpgsql as $$
begin
    case p_kind
        when 'activity' then
            perform dtpg.announce(dtpg.deliver(dtpg.fail_attempt(p_item, 'failed', p_failure, false)));
        when 'orchestration' then
            perform dtpg.force_end(p_key, 'failed', null, p_failure);
        when 'entity' then
            delete from dtpg.work_items where ctid = p_item;
            perform dtpg.fail_next_operation(p_key, p_failure);
            perform dtpg.announce(dtpg.wake_entities(array[p_key]));
    end case;
end $$;
