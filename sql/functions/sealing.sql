-- What the scheduler knows of encrypted and stored payloads. dtpg/model/envelopes.py has the format.

create function dtpg.is_sealed(p_text text) returns boolean
language sql immutable as $$ select starts_with(p_text, '{"$sealed" ') $$;

-- The payload if it refers to an object of the payload store. No large payload is read to find out.
create function dtpg.if_reference(p_payload text) returns text language sql immutable as $$
    select case when octet_length(p_payload) < 200 and starts_with(p_payload, '{"$sealed" :"store') then p_payload end
$$;

-- Of a reference, 1 is the object's name, 2 its writer's lease and 3 the payload's size.
create function dtpg.part_of_reference(p_reference text, p_part integer) returns text
language sql immutable as $$ select split_part(split_part(p_reference, '"', 8), '/', p_part) $$;

-- Like dtpg.size, but a stored payload counts as it will in a worker's memory.
create function dtpg.full_size(p_payload text) returns integer language sql immutable as $$
    select coalesce(dtpg.part_of_reference(dtpg.if_reference(p_payload), 3)::integer, dtpg.size(p_payload))
$$;

-- The references in a turn of a history.
create function dtpg.references_in(p_events text) returns text[] language plpgsql immutable as $$
begin
    if strpos(p_events, '"store') = 0 then
        return '{}';
    end if;
    return array(
        select field from json_array_elements(dtpg.expand_events(p_events)) e,
                          unnest(array[e ->> 'input', e ->> 'result', e ->> 'failure']) field
        where dtpg.if_reference(field) is not null);
end $$;

-- A failure whose message ends in a client's reason. Only a reader can add one that is encrypted.
create function dtpg.failure_with_reason(p_error text, p_message text, p_reason text) returns text
language sql stable as $$
    select case when dtpg.is_sealed(p_reason)
                then left(p_reason, -1) || ',"failure":' || dtpg.failure(p_error, p_message) || '}'
                else dtpg.failure(p_error, concat_ws(': ', p_message, p_reason)) end
$$;

-- A requirement without what dtpg.set_aside_unread has added, which no autoscaler is told of.
create function dtpg.without_needs(p_require jsonb) returns jsonb language plpgsql immutable as $$
begin
    return p_require - array(select key from jsonb_object_keys(p_require) key where starts_with(key, 'payloads/'));
end $$;

-- Deals with the releases of work whose payloads the worker could not read. Each carries `unread_for` of
-- dtpg/model/exchange.py. No attempt is spent.
--
-- If the worker lacks a key, the codec or the store, the item requires that from now on, as a label,
-- so it comes to no such worker again. Anything else may pass, and the item is parked for a while.
create function dtpg.set_aside_unread(p_worker_id integer, p_releases jsonb) returns void language plpgsql as $$
declare
    v_claim record;
begin
    for v_claim in
        select item, key, payload::jsonb as unread
        from dtpg.valid_claims(p_worker_id, dtpg.read_reports(p_releases)) where payload is not null
    loop
        if v_claim.unread ? 'require' then
            update dtpg.work_items
            set (queue_id, position) = (
                select id, coalesce(dtpg.front_of(id, tenant), position) from (
                    select dtpg.queue_for(kind, name, version, priority, require || (v_claim.unread -> 'require'),
                                          history, is_suspect) as id
                    from dtpg.queues where id = queue_id offset 0) q)
            where ctid = v_claim.item;
        else
            update dtpg.work_items
            set worker_id = null, token = null, position = null,
                due_at = dtpg.now() + least(interval '1 second' + (dtpg.now() - created_at) / 4, interval '30 seconds')
            where ctid = v_claim.item;
            update dtpg._instances set stalled_reason = v_claim.unread ->> 'reason'
            where key = v_claim.key and not dtpg.has_ended(status);
        end if;
    end loop;
end $$;
