create function dtpg.new_message(
    key bigint, type dtpg.message_type, execution integer default null, task integer default null,
    name text default null, payload text default null, sender_key bigint default null,
    worker_id integer default null, worker text default null, attempt integer default null,
    started_at timestamptz default null, tenant text default null
) returns dtpg.message language sql immutable as $$
    select (key, type, execution, task, name, payload, sender_key, worker_id, worker, attempt, started_at,
            tenant)::dtpg.message
$$;

-- Puts messages in the inboxes of locked instances, in order, and wakes those.
-- A failed instance keeps its mail for a rewind. An answer to an earlier execution is dropped.
create function dtpg.deliver(p_messages dtpg.message[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_orchestrations bigint[];
    v_entities bigint[];
    v_retired bigint[];
begin
    if coalesce(cardinality(p_messages), 0) = 0 then
        return '{}';
    end if;
    with accepted as materialized (
        select m.*, o.kind, o.former_id is not null as is_retired from unnest(p_messages) m, lateral (
            select kind, status, execution, former_id from dtpg._instances where key = m.key offset 0) o
        where o.kind = 'entity' or o.former_id is not null
           or o.status not in ('completed', 'terminated') and coalesce(m.execution = o.execution, true)),
    stored as (
        insert into dtpg.inbox
            (key, type, execution, task, name, payload, sender_key, worker_id, worker, attempt, started_at, tenant)
        select key, type, execution, task, name, payload, sender_key, worker_id, worker, attempt, started_at, tenant
        from accepted where not is_retired)
    select array_agg(distinct key) filter (where kind = 'orchestration' and not is_retired),
           array_agg(distinct key) filter (where kind = 'entity'),
           array_agg(key) filter (where is_retired)
    into v_orchestrations, v_entities, v_retired from accepted;

    if v_retired is not null then  -- this may be the outcome of its last activity
        perform dtpg.delete_retired(v_retired);
    end if;
    return case when v_orchestrations is not null then dtpg.wake(v_orchestrations) end
        || case when v_entities is not null then dtpg.wake_entities(v_entities) end;
end $$;

-- Delivers the oldest sends whose targets are not locked by someone else. Delivering one may
-- cause another, as when a lock passes from entity to entity, so it goes a few rounds.
create function dtpg.relay(out ready dtpg.queue_cursor[], out progressed boolean) language plpgsql as $$
declare
    v_targets text[];
    v_round record;
    v_total integer := 0;
begin
    ready := '{}';
    for v_rounds in 1 .. 4 loop
        v_targets := array(
            select distinct target_id from (
                select s.target_id
                from (select target_id from dtpg.sends where id > 0 and due_at <= dtpg.now()
                      order by due_at, id offset 0) s
                where coalesce(
                    (select true from dtpg._instances where instance_id = s.target_id
                     for no key update skip locked),
                    not exists (select from dtpg._instances where instance_id = s.target_id offset 0))
                limit 1000) s);
        exit when v_targets = '{}';
        v_round := dtpg.relay_to(v_targets);
        ready := ready || v_round.ready;
        v_total := v_total + v_round.moved;
        exit when v_round.moved = 0 or v_total >= 1000;
    end loop;
    progressed := v_total > 0;
end $$;

-- Delivers a prefix of each target's due sends. Ids commit out of order, so the rows that were
-- seen are deleted, never a range. Order holds for each sender.
create function dtpg.relay_to(p_targets text[], out ready dtpg.queue_cursor[], out moved integer)
language plpgsql as $$
declare
    v_ids text[];
    v_keys bigint[];
    v_ended boolean[];
    v_late dtpg.sends[];
    v_messages dtpg.message[];
    v_sent_at timestamptz[];
    v_commands dtpg.message[];
    v_command dtpg.message;
begin
    perform dtpg.create_entities(p_targets);
    select array_agg(t.id), array_agg(o.key), array_agg(dtpg.has_ended(o.status)) into v_ids, v_keys, v_ended
    from unnest(p_targets) t (id), lateral (
        select key, status from dtpg._instances where instance_id = t.id for no key update skip locked) o;

    with due as (
        select t.key, t.has_ended, s.item,
               sum(s.bytes) over (rows unbounded preceding) - s.bytes as before
        from unnest(v_ids, v_keys, v_ended) t (id, key, has_ended), lateral (
            select ctid as item, dtpg.size(payload) as bytes from dtpg.sends
            where target_id = t.id and due_at <= dtpg.now() order by due_at, id limit 1000) s
        limit 5000),
    taken as (
        delete from dtpg.sends s using due d where s.ctid = d.item and d.before < dtpg.batch_bytes()
        returning s as send, s.due_at, s.id, s.created_at,
                  coalesce(s.target_key = d.key, true) and not (s.type = 'event' and d.has_ended) as is_meant,
                  s.type in ('cancel', 'terminate', 'rewind') as is_command,
                  dtpg.new_message(d.key, s.type, s.execution, s.task, s.name, s.payload, s.sender_key,
                                   s.worker_id, s.worker, s.attempt, s.started_at,
                                   case when s.type = 'operation' then s.tenant end) as message)
    select count(*),
           array_agg(message order by due_at, id) filter (where is_meant and not is_command),
           array_agg(created_at order by due_at, id) filter (where is_meant and not is_command),
           array_agg(message order by due_at, id) filter (where is_meant and is_command),
           array_agg(send order by id) filter (where not is_meant and (send).type = 'event')
    into moved, v_messages, v_sent_at, v_commands, v_late from taken;
    if v_messages is not null and (select due_at from dtpg.timers order by due_at limit 1) <= dtpg.now() then
        v_messages := dtpg.with_earlier_timers(v_messages, v_sent_at);
    end if;

    ready := dtpg.deliver(v_messages);
    foreach v_command in array coalesce(v_commands, '{}') loop
        case v_command.type
            when 'cancel' then perform dtpg.cancel_instance(v_command.key, v_command.payload);
            when 'terminate' then perform dtpg.terminate_instance(v_command.key, v_command.payload, true);
            when 'rewind' then perform dtpg.rewind_child(v_command.key);
        end case;
    end loop;

    if coalesce(cardinality(v_ids), 0) < cardinality(p_targets) then
        with unaddressed as (
            delete from dtpg.sends d where ctid = any (array(
                select s.ctid from unnest(p_targets) t (id), lateral (
                    select ctid from dtpg.sends where target_id = t.id for update skip locked) s
                where not dtpg.is_entity_id(t.id)
                  and not exists (select from dtpg._instances where instance_id = t.id offset 0)))
            returning d as send)
        select moved + count(*), v_late || array_agg(send) filter (where (send).type = 'event')
        into moved, v_late from unaddressed;
    end if;
    if v_late is not null then
        perform dtpg.keep_late_events(v_late);
    end if;
end $$;

-- Whether an event has beaten its deadline must not depend on when a worker ran maintenance.
-- So timers that fell due before a message was sent are fired ahead of it, and dtpg.fire_timers
-- leaves an instance alone while it has sends.
create function dtpg.with_earlier_timers(p_messages dtpg.message[], p_sent_at timestamptz[])
returns dtpg.message[] language plpgsql as $$
declare
    v_merged dtpg.message[];
begin
    with sent as (
        -- A running maximum, so that the messages keep their order.
        select place, (p_messages[place]).key, p_messages[place] as message,
               max(at) over (partition by (p_messages[place]).key order by place) as at
        from unnest(p_sent_at) with ordinality s (at, place)),
    fired as (
        delete from dtpg.timers where ctid = any (array(
            select t.ctid from (select key, max(at) as at from sent group by key) s,
            lateral (select ctid, due_at from dtpg.timers where key = s.key offset 0) t
            where t.due_at <= s.at))
        returning key, execution, task, due_at)
    select array_agg(message order by at, is_sent, place) into v_merged from (
        select message, at, true as is_sent, place from sent
        union all
        select dtpg.new_message(key, 'timer', execution, task), due_at, false, task from fired) m;
    return v_merged;
end $$;

-- For a caller that commits at once: it delivers what it can itself, and leaves the rest to workers.
create function dtpg.relay_now(p_target_id text) returns void language plpgsql as $$
begin
    perform dtpg.announce((dtpg.relay_to(array[p_target_id])).ready);
    if dtpg.next_send_at() <= dtpg.now() + interval '2 seconds' then
        perform dtpg.announce_maintenance();
    end if;
end $$;

create function dtpg.next_send_at() returns timestamptz language plpgsql stable as $$
begin
    return (select due_at from dtpg.sends where id > 0 order by due_at, id limit 1);
end $$;
