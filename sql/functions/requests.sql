-- The planner puts its value in place of the call, which it does not do for a record's field.
create function dtpg.oldest_supported() returns integer
language sql immutable as 'select oldest_supported from dtpg.schema_version()';

-- The one door for a client's writes. p_request is a JSON object, and the answer is JSON or null.
create function dtpg.request(p_operation text, p_request jsonb) returns text
language plpgsql security definer as $$
declare
    v_request_id uuid := p_request ->> 'request_id';
    v_answer text;
begin
    -- A client, which always sends an id, checks the schema only when it connects. This code makes it
    -- connect again.
    if v_request_id is not null and coalesce((p_request -> 'schema')::integer, 1) < dtpg.oldest_supported() then
        raise exception 'The database''s dtpg schema is too new for this client: upgrade the dtpg package.'
            using errcode = 'protocol_violation';
    end if;

    -- In a caller's transaction nothing is retried, so there is nothing to remember.
    if p_request ? 'in_transaction' or v_request_id is null or p_operation = 'continue_termination' then
        return dtpg.apply_request(p_operation, p_request);
    elsif p_operation = 'start' then
        if not dtpg.has_receipt(v_request_id) then
            perform dtpg.start_many(p_request);
            if dtpg.has_receipt(v_request_id) then  -- the client tries again, and finds the receipt
                raise exception 'The first try''s instance was purged just now.' using errcode = '40001';
            end if;
        end if;
    elsif dtpg.is_new_request(v_request_id) then
        v_answer := dtpg.apply_request(p_operation, p_request);
        if v_answer is not null then
            update dtpg.receipts set answer = v_answer where target_id = '' and request = v_request_id::text;
        end if;
    else
        select answer into v_answer from dtpg.receipts where target_id = '' and request = v_request_id::text;
    end if;
    return v_answer;
end $$;

create function dtpg.apply_request(p_operation text, p_request jsonb) returns text language plpgsql as $$
declare
    v_id text := p_request ->> 'instance_id';
    v_request_id uuid := p_request ->> 'request_id';
    v_instance dtpg._instances;
    v_step record;
begin
    if p_operation in ('cancel', 'suspend', 'resume', 'rewind', 'restart') then
        v_instance := dtpg.find_orchestration(v_id, p_lock => true);
    end if;

    if p_operation in ('terminate', 'continue_termination', 'suspend', 'purge', 'purge_matching', 'erase_tenant') then
        perform dtpg.announce(dtpg.limited_cursors());  -- heard after the commit, which may free a slot
    end if;

    case p_operation
        when 'start' then
            perform dtpg.start_many(p_request);
        when 'event' then
            perform dtpg.send_event(v_id, p_request ->> 'name', p_request ->> 'payload',
                                    p_request ->> 'idempotency_key', not p_request ? 'never_refused');
        when 'signal' then
            perform dtpg.send_signal(v_id, p_request ->> 'name', p_request ->> 'payload',
                (p_request ->> 'due_at')::timestamptz, p_request ->> 'idempotency_key');
        when 'raise_or_start' then
            perform dtpg.request_raise_or_start(p_request);
        when 'debounce' then
            return to_json(dtpg.request_debounce(p_request));
        when 'cancel' then
            -- Events that were raised earlier come first.
            perform dtpg.announce((dtpg.relay_to(array[v_id])).ready);
            perform dtpg.cancel_instance(v_instance.key, p_request ->> 'reason');
        when 'terminate' then
            return to_json(nullif(dtpg.terminate(v_id, p_request ->> 'payload', p_request ? 'recursive'), false));
        when 'continue_termination' then
            return to_json(dtpg.continue_termination());
        when 'suspend' then
            perform dtpg.suspend(v_instance, p_request ->> 'reason');
        when 'resume' then
            perform dtpg.resume(v_instance);
        when 'rewind' then
            perform dtpg.rewind(v_instance, p_request ->> 'reason', p_request ? 'force');
        when 'restart' then
            perform dtpg.restart(v_instance, p_request ->> 'new_id', v_request_id);
        when 'purge' then
            v_step := dtpg.purge_step(dtpg.ended_runs(v_id), p_request ? 'recursive');
            return json_build_array(v_step.deleted, case when not v_step.is_done then 0 end);
        when 'purge_matching' then
            return dtpg.purge_matching(p_request);
        when 'resend_dead_letter' then
            return to_json(dtpg.resend_dead_letter((p_request -> 'id')::bigint, v_id));
        when 'drop_dead_letter' then
            return to_json((dtpg.take_dead_letter((p_request -> 'id')::bigint)).id is not null);
        when 'set_limit' then
            perform dtpg.set_limit(jsonb_populate_record(null::dtpg._limits, p_request));
        when 'remove_limit' then
            perform dtpg.remove_limit((p_request ->> 'kind')::dtpg.kind, p_request ->> 'name');
        when 'set_tenant_limit' then
            perform dtpg.set_tenant_limit(jsonb_populate_record(null::dtpg._tenant_limits, p_request));
        when 'remove_tenant_limit' then
            perform dtpg.remove_tenant_limit(
                (p_request ->> 'kind')::dtpg.kind, p_request ->> 'name', p_request ->> 'tenant');
        when 'erase_tenant' then
            return dtpg.erase_step(p_request ->> 'tenant', p_request -> 'after');
        when 'set_schedule' then
            perform dtpg.set_schedule(jsonb_populate_record(null::dtpg._schedules, p_request));
        when 'change_schedule' then
            return dtpg.change_schedule(p_request ->> 'schedule_id', p_request ->> 'change', v_request_id);
        when 'set_retention' then
            perform dtpg.set_retention(
                array(select jsonb_array_elements_text(p_request -> 'statuses'))::dtpg.status[],
                make_interval(secs => (p_request -> 'age')::float8));
    end case;

    if p_operation in ('event', 'signal', 'cancel') then
        if p_request ? 'in_transaction' then
            perform dtpg.announce_maintenance();  -- relaying would lock the target until the caller commits
        else
            perform dtpg.relay_now(v_id);
        end if;
    end if;
    return null;
end $$;

-- The same inside a caller's transaction, through any driver. A refusal comes back as
-- [code, message], so that the transaction stays usable. Success is null, or a JSON string.
create function dtpg.request_in_transaction(p_operation text, p_request text) returns text
language plpgsql as $$
begin
    return dtpg.request(p_operation, p_request::jsonb || '{"in_transaction": true}');
exception when sqlstate 'DT000' then
    return json_build_array(sqlstate, sqlerrm);
end $$;

-- How a client calls `dtpg.request`.
create procedure dtpg.submit(p_operation text, p_request jsonb, inout reply text default null)
language plpgsql as $$
declare
    v_notifications pg_catalog.text;
    v_quiet_until pg_catalog.timestamptz;
begin
    if pg_catalog.current_setting('transaction_isolation') operator(pg_catalog.<>) 'read committed' then
        commit;
        set transaction isolation level read committed;
    end if;
    v_notifications := pg_catalog.set_config('dtpg.notifications', ';', true);
    reply := dtpg.request(p_operation, p_request);
    if p_operation operator(pg_catalog.=) any ('{start,event,signal,raise_or_start,debounce}') then
        v_quiet_until := dtpg.join_flood();
    end if;
    v_notifications := pg_catalog.current_setting('dtpg.notifications');
    if v_quiet_until is null and p_request operator(pg_catalog.?) 'notify_first' then
        set local synchronous_commit = off;
    end if;
    commit;
    if coalesce(pg_catalog.clock_timestamp() operator(pg_catalog.>) v_quiet_until, true) then
        perform dtpg.send_notifications(v_notifications);
        commit;
    end if;
    if v_quiet_until is null and p_request operator(pg_catalog.?) 'notify_first' then
        perform dtpg.flush_on_commit();
        commit;
    end if;
end $$;
