-- Events and signals from outside. They only add to `sends`, and hold up no turn but one that would
-- end past the event, so a caller may keep its transaction open for as long as it likes.

-- A sender that cannot be told of a refusal has its event kept as a dead letter.
create function dtpg.send_event(
    p_instance_id text, p_name text, p_payload text, p_idempotency_key text, p_is_refusable boolean default true
) returns void language plpgsql as $$
declare
    v_instance dtpg._instances;
begin
    perform dtpg.check_name('event name', p_name);
    perform dtpg.hold_off_ending(p_instance_id);
    v_instance := dtpg.find_orchestration(p_instance_id);
    -- Before the status: repeating the event that ended the instance is no error.
    if not dtpg.is_new_key(p_instance_id, p_idempotency_key) then
        return;
    end if;
    if dtpg.has_ended(v_instance.status) and p_is_refusable then
        raise exception 'The orchestration "%" is %, and takes no more events.',
            p_instance_id, v_instance.status using errcode = 'DT410';
    end if;
    insert into dtpg.sends (target_id, target_key, type, name, payload, tenant)
    values (p_instance_id, v_instance.key, 'event', p_name, p_payload, v_instance.tenant);
end $$;

create function dtpg.send_signal(
    p_entity_id text, p_operation text, p_payload text, p_due_at timestamptz, p_idempotency_key text
) returns void language plpgsql as $$
begin
    perform dtpg.check_name('operation name', p_operation);
    if dtpg.is_new_key(p_entity_id, p_idempotency_key) then
        insert into dtpg.sends (target_id, type, name, payload, due_at)
        values (p_entity_id, 'operation', p_operation, p_payload, coalesce(p_due_at, '-infinity'));
    end if;
end $$;

create function dtpg.raise_event(
    instance_id text, event_name text, data json default null, idempotency_key text default null
) returns void language plpgsql security definer as $$
begin
    perform dtpg.check_instance_id(instance_id);
    perform dtpg.send_event(instance_id, event_name, dtpg.checked_payload('event data', data), idempotency_key);
    perform dtpg.announce_maintenance();
end $$;
comment on function dtpg.raise_event is 'Raises an event to a live orchestration.';

create function dtpg.signal_entity(
    entity_name text, entity_key text, operation text, input json default null,
    signal_time timestamptz default null, idempotency_key text default null
) returns void language plpgsql security definer as $$
begin
    perform dtpg.check_time('signal_time', signal_time);
    perform dtpg.send_signal(dtpg.entity_id(entity_name, entity_key), operation,
        dtpg.checked_payload('input', input), signal_time, idempotency_key);
    perform dtpg.announce_maintenance();
end $$;
comment on function dtpg.signal_entity is 'Sends an entity an operation, with no answer.';
