-- Failed signals, undeliverable events and refused starts. Nobody waits for their outcome, so they
-- are kept with their error.

create function dtpg.id_of(p_key bigint) returns text language plpgsql stable strict as $$
begin
    return (select coalesce(former_id, instance_id) from dtpg._instances where key = p_key);
end $$;

-- Keeps the signals that failed in these entities' turns, and forgets the waiting ones that ran.
create function dtpg.record_signals(p_turns dtpg.committed_turn[]) returns void language plpgsql as $$
begin
    delete from dtpg._dead_letters where id = any (array(
        select s.id::bigint from unnest(p_turns) t, jsonb_array_elements(t.actions -> 'resumed_signals') s (id)));
    insert into dtpg._dead_letters (type, target_id, name, sender_id, payload, failure, awaits_operation, tenant)
    select 'signal', t.instance_id, s.name, dtpg.id_of(s.sender_key), s.payload, s.failure,
           s.awaits_operation is true, s.tenant
    from unnest(p_turns) t, jsonb_to_recordset(t.actions -> 'failed_signals') s (
        name text, sender_key bigint, payload text, failure text, awaits_operation boolean, tenant text);
end $$;

-- The signals to this entity that wait for one of these operations, oldest first. A locked entity
-- serves only its holder.
create function dtpg.waiting_signals(p_operations jsonb, p_entity_id text, p_locked_by bigint)
returns setof dtpg._dead_letters language sql stable as $$
    select * from (select * from dtpg._dead_letters where target_id = p_entity_id and awaits_operation
                   order by id offset 0) u
    where p_operations -> split_part(p_entity_id, '@', 2) ? name
      and (p_locked_by is null or sender_id = dtpg.id_of(p_locked_by))
$$;

create function dtpg.has_waiting_signals(p_operations jsonb, p_entity_id text, p_locked_by bigint)
returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg.waiting_signals(p_operations, p_entity_id, p_locked_by));
end $$;

-- Gives a turn to the entities that have signals waiting for one of this worker's operations.
-- Whichever worker has the operation finds them at the head of the entity's mail.
create function dtpg.wake_for_waiting_signals(p_worker dtpg._workers) returns void language plpgsql as $$
declare
    v_keys bigint[];
begin
    v_keys := array(
        select distinct o.key
        from jsonb_each(p_worker.operations) e, jsonb_array_elements_text(e.value) p (operation),
        lateral (select distinct target_id from dtpg._dead_letters
                 where awaits_operation and split_part(target_id, '@', 2) = e.key and name = p.operation
                 order by target_id limit 1000) u,
        lateral (select key from dtpg._instances where instance_id = u.target_id and locked_by is null
                 for no key update skip locked) o
        where dtpg.declares(p_worker.filters, 'entity', e.key, ''));
    if v_keys <> '{}' then
        perform dtpg.announce(dtpg.wake(v_keys));
    end if;
end $$;

-- Removes a dead letter, and returns it. Its fields are null if there is none.
create function dtpg.take_dead_letter(p_id bigint) returns dtpg._dead_letters language plpgsql as $$
declare
    v_letter dtpg._dead_letters;
    v_entity_key bigint;
begin
    select key into v_entity_key from dtpg._instances
    where instance_id = (select target_id from dtpg._dead_letters where id = p_id and awaits_operation)
    for no key update;
    delete from dtpg._dead_letters where id = p_id returning * into v_letter;
    if v_entity_key is not null then
        -- A turn that is under way may have been given this signal, and must not count.
        delete from dtpg.work_items where key = v_entity_key and execution = 0 and task = 0;
        perform dtpg.announce(dtpg.wake_entities(array[v_entity_key]));
    end if;
    return v_letter;
end $$;

-- Sends it again as a client would, by default to the same target. If that is refused, the letter
-- stays. Returns false if there is none.
create function dtpg.resend_dead_letter(p_id bigint, p_target_id text) returns boolean language plpgsql as $$
declare
    v_letter dtpg._dead_letters;
    v_target_id text;
begin
    -- Before the letter, as a rewind locks them.
    perform from dtpg._instances where key = (select held_by from dtpg._dead_letters where id = p_id) for no key update;
    v_letter := dtpg.take_dead_letter(p_id);
    v_target_id := coalesce(p_target_id, v_letter.target_id);
    if v_letter.id is null then
        return false;
    elsif dtpg.is_entity_id(v_target_id) <> (v_letter.type = 'signal') then
        raise exception 'The dead letter % is a %, which cannot go to "%".', p_id, v_letter.type, v_target_id
            using errcode = 'DT400';
    end if;
    case v_letter.type
        when 'signal' then
            perform dtpg.send_signal(v_target_id, v_letter.name, v_letter.payload, null, null);
        when 'event' then
            perform dtpg.send_event(v_target_id, v_letter.name, v_letter.payload, null);
            perform dtpg.check_tenant_of(v_target_id, v_letter.options ->> 'tenant');
            -- A rewind would apply the event a second time.
            update dtpg._instances set rewind = coalesce(rewind, '{}') || '{"obstacle": "resent"}'
            where key = v_letter.held_by and coalesce(rewind ->> 'obstacle', 'work') = 'work';
        when 'start' then
            perform dtpg.start_many(jsonb_build_object(
                'request_id', gen_random_uuid(), 'name', v_letter.name, 'version', v_letter.version,
                'require', v_letter.require, 'tenant', v_letter.tenant,
                'instances', jsonb_build_array(jsonb_build_array(v_target_id, v_letter.payload))));
    end case;
    perform dtpg.relay_now(v_target_id);
    return true;
end $$;

-- Deletes some of those that are older than p_age, and says whether there may be more. A signal
-- that waits for its operation has not failed, and stays.
create function dtpg.expire_dead_letters(p_age interval) returns boolean language plpgsql strict as $$
declare
    v_ids bigint[] := array(
        select u.id
        from (select id, created_at from dtpg._dead_letters where not awaits_operation order by id limit 1000) u,
        lateral (select from dtpg._dead_letters where id = u.id and u.created_at < dtpg.now() - p_age
                 for update skip locked) locked);
begin
    delete from dtpg._dead_letters where id = any (v_ids);
    return cardinality(v_ids) = 1000;
end $$;
