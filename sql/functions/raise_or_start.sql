-- Raising an event to an id, whose instance is started if it has no live one.
--
-- Such an event is promised a reader. If its instance completes or fails without having read it, it
-- goes back to `start_requests` in that same transaction, as if it had been raised just after the end.
-- That cannot go on for ever: an instance must read at least one of the events that it was started
-- for, or they all become dead letters.
--
-- An event whose call names a tenant goes only to an instance of that tenant.

-- p_request is {instance_id, name, payload, idempotency_key, options, input}.
create function dtpg.request_raise_or_start(p_request jsonb) returns void language plpgsql as $$
declare
    v_id text := p_request ->> 'instance_id';
    v_tenant text := p_request #>> '{options, tenant}';
    v_is_repeat boolean := false;
begin
    perform dtpg.check_instance_id(v_id), dtpg.check_name('event name', p_request ->> 'name'),
            dtpg.check_start_options(p_request -> 'options');
    if p_request ->> 'idempotency_key' is not null then
        perform dtpg.check_name('idempotency key', p_request ->> 'idempotency_key');
        if v_tenant is not null then
            v_is_repeat := exists (select from dtpg.receipts where target_id = dtpg.lasting_keys_of(v_tenant) || v_id
                                   and request = p_request ->> 'idempotency_key');
        end if;
    end if;
    insert into dtpg.start_requests (target_id, event_name, payload, idempotency_key, options, input)
    values (v_id, p_request ->> 'name', p_request ->> 'payload', p_request ->> 'idempotency_key',
            p_request -> 'options', p_request ->> 'input');
    if not p_request ? 'in_transaction' then
        perform dtpg.finish_start_request(v_id);
    end if;
    -- Last, so that a client's own call looks while it holds the instance's lock.
    if v_tenant is not null and not v_is_repeat then
        perform dtpg.check_tenant_of(v_id, v_tenant);
    end if;
end $$;

-- It does not say whose the instance is, since the message may reach the tenant that was refused.
create function dtpg.other_tenant_message(p_instance_id text, p_tenant text) returns text language sql stable as $$
    select format('The live orchestration "%s" does not belong to the tenant "%s", and cannot get its event. '
                  'All tenants share one set of instance ids, so put the tenant in the id.', p_instance_id, p_tenant)
$$;

create function dtpg.check_tenant_of(p_instance_id text, p_tenant text) returns void language plpgsql strict as $$
begin
    if exists (select from dtpg._instances
               where instance_id = p_instance_id and not dtpg.has_ended(status) and tenant is distinct from p_tenant) then
        raise exception '%', dtpg.other_tenant_message(p_instance_id, p_tenant) using errcode = 'DT412';
    end if;
end $$;

-- Gives the requested events to the id's live instance, or to one that the first of them starts.
create function dtpg.apply_promised_events(p_instance_id text) returns void language plpgsql as $$
declare
    v_key bigint;
    v_ids bigint[];
    v_first record;
    v_is_new boolean;
begin
    perform from dtpg._instances where instance_id = p_instance_id for no key update;
    if exists (select from dtpg.sends where target_id = p_instance_id) then  -- they were sent earlier
        perform dtpg.announce((dtpg.relay_to(array[p_instance_id])).ready);
    end if;
    select key into v_key from dtpg._instances where instance_id = p_instance_id and not dtpg.has_ended(status)
    for no key update;
    v_ids := dtpg.lock_new_requests(p_instance_id);
    if v_ids = '{}' then
        return;
    end if;

    select options, input, created_at into v_first from dtpg.start_requests
    where target_id = p_instance_id and id = v_ids[1];
    v_is_new := v_key is null;
    if v_is_new then
        v_key := dtpg.start_requested(p_instance_id, v_first.options, v_first.input);
    elsif exists (select from dtpg.timers where key = v_key) then
        -- A deadline that passed before the call wins, as it does against any event.
        perform dtpg.announce(dtpg.deliver(array(
            select m from unnest(dtpg.with_earlier_timers(
                array[dtpg.new_message(v_key, 'event')], array[v_first.created_at])) m
            where m.type = 'timer')));
    end if;
    v_ids := dtpg.refuse_other_tenants(p_instance_id, dtpg.tenant_of(v_key), v_ids);
    if v_ids <> '{}' then
        perform dtpg.deliver_promised(v_key, p_instance_id, v_ids, case when v_is_new then cardinality(v_ids) end);
    end if;
end $$;

-- Makes a dead letter of each of these requests that names another tenant than the instance's, and
-- returns the rest in order. The id has changed hands since their calls, which can no longer be refused.
create function dtpg.refuse_other_tenants(p_instance_id text, p_tenant text, p_ids bigint[]) returns bigint[]
language plpgsql as $$
declare
    v_rest bigint[];
begin
    with refused as (
        delete from dtpg.start_requests
        where target_id = p_instance_id and id = any (p_ids) and options ->> 'tenant' <> coalesce(p_tenant, '')
        returning id, event_name, payload, options, options ->> 'tenant' as tenant),
    kept as (
        insert into dtpg._dead_letters (type, target_id, name, payload, tenant, options, failure)
        select 'event', p_instance_id, event_name, payload, tenant, options,
               dtpg.failure('OrchestrationStateError', dtpg.other_tenant_message(p_instance_id, tenant))
        from refused order by array_position(p_ids, id))
    select array(select id from unnest(p_ids) with ordinality i (id, place)
                 where id not in (select id from refused) order by place) into v_rest;
    return v_rest;
end $$;

-- Comes before the id in the receipt of an idempotency key. Under the plain id, the key would be
-- forgotten when its instance is replaced.
create function dtpg.lasting_keys_of(p_tenant text) returns text
language sql stable as $$ select concat('@@', octet_length(p_tenant), ':', p_tenant, ':') $$;

-- Locks an id's requests, drops those that repeat an idempotency key, and returns the rest in order.
create function dtpg.lock_new_requests(p_instance_id text) returns bigint[] language plpgsql as $$
declare
    v_request record;
    v_ids bigint[] := '{}';
begin
    for v_request in
        select id, idempotency_key, options ->> 'tenant' as tenant from dtpg.start_requests where target_id = p_instance_id
        order by is_passed_on desc, id for update
    loop
        if dtpg.is_new_key(dtpg.lasting_keys_of(v_request.tenant) || p_instance_id, v_request.idempotency_key) then
            v_ids := v_ids || v_request.id;
        else
            delete from dtpg.start_requests where target_id = p_instance_id and id = v_request.id;
        end if;
    end loop;
    return v_ids;
end $$;

-- Moves these requests' events to the inbox of a locked, live instance.
create function dtpg.deliver_promised(p_key bigint, p_instance_id text, p_ids bigint[], p_started_with integer)
returns void language plpgsql as $$
declare
    v_names text[];
begin
    with numbered as materialized (
        select nextval('dtpg.inbox_id_seq') as inbox_id, r.item from unnest(p_ids) i (id), lateral (
            select ctid as item from dtpg.start_requests where target_id = p_instance_id and id = i.id offset 0) r),
    taken as (
        delete from dtpg.start_requests r using numbered n where r.ctid = n.item
        returning n.inbox_id, r.event_name, dtpg.casefolded(r.event_name) as casefolded_name, r.payload,
                  r.options, r.input),
    promised as (
        insert into dtpg.promised_events (key, id, started_with, follows_cancel, casefolded_name, options, input)
        select p_key, inbox_id, p_started_with, (select cancelled from dtpg._instances where key = p_key),
               casefolded_name, options, input from taken),
    delivered as (
        -- With a sender, a steady stream cannot keep the instance from ending: see dtpg.would_end_past_events.
        insert into dtpg.inbox (key, id, type, name, payload, sender_key) overriding system value
        select p_key, inbox_id, 'event', event_name, payload, p_key from taken)
    select array_agg(distinct casefolded_name) into v_names from taken;

    update dtpg._instances set has_promised_events = true where key = p_key and has_promised_events is null;
    if p_started_with is null then
        perform dtpg.forget_read_events(p_key, name) from unnest(v_names) name;
        perform dtpg.announce(dtpg.wake(array[p_key]));
    end if;
end $$;

-- Keeps `promised_events` small for an instance that lives for ever.
create function dtpg.forget_read_events(p_key bigint, p_casefolded_name text) returns void language plpgsql as $$
declare
    v_instance record;
begin
    select read_to, unread_events into v_instance from dtpg._instances where key = p_key;
    -- The history may hold an unread one. A live instance counts only its first hundred names.
    if exists (select from jsonb_object_keys(v_instance.unread_events) with ordinality u (name, place)
               where dtpg.casefolded(name) = p_casefolded_name or place = 100) then
        return;
    end if;
    delete from dtpg.promised_events where key = p_key and casefolded_name = p_casefolded_name and id < least(
        (select id from dtpg.inbox where key = p_key and id > v_instance.read_to order by id limit 1),
        (select id from dtpg.saved_events where key = p_key and casefolded_name = p_casefolded_name
         order by id limit 1));
end $$;

-- Settles the promised events of those of these locked instances that have ended.
create function dtpg.pass_on_events(p_keys bigint[]) returns void language plpgsql as $$
declare
    v_instance record;
begin
    for v_instance in
        select key, instance_id from dtpg._instances
        where key = any (p_keys) and has_promised_events and dtpg.has_ended(status)
    loop
        if dtpg.release_unread(v_instance.key, v_instance.instance_id) then
            perform dtpg.try_start_requests(v_instance.instance_id, '20ms');
        end if;
    end loop;
end $$;

-- Makes a request or a dead letter of each promised event that went unread. Says whether it made a request.
-- An instance that someone has stopped must not come back by itself, so what it had by then is not passed on.
create function dtpg.release_unread(p_key bigint, p_instance_id text) returns boolean
language plpgsql as $$
declare
    v_has_requests boolean;
begin
    with unread as materialized (
        select e.*, p.options, p.input, case when o.status = 'failed' then p_key end as held_by,
               case when o.status = 'terminated' or o.cancelled and not p.follows_cancel
                        then 'was terminated or cancelled before it read the event'
                    when p.started_with = count(p.started_with) over ()
                        then 'was started for the event, and ended without reading it' end as obstacle
        from (select status, cancelled from dtpg._instances where key = p_key offset 0) o,
             (select id, name, payload from dtpg.unread_history(p_key)
              union all
              select id, name, payload from dtpg.inbox where key = p_key and type = 'event'
              union all
              select id, name, payload from dtpg.saved_events where key = p_key) e,
        lateral (select * from dtpg.promised_events
                 where key = p_key and casefolded_name = dtpg.casefolded(e.name) and id = e.id offset 0) p),
    kept as (
        insert into dtpg._dead_letters (type, target_id, name, payload, tenant, options, input, held_by, inbox_id,
                                        failure)
        select 'event', p_instance_id, name, payload, coalesce(options ->> 'tenant', dtpg.tenant_of(p_key)), options,
               input, held_by, id,
               dtpg.failure('OrchestrationFinishedError', format('The orchestration "%s" %s.', p_instance_id, obstacle))
        from unread where obstacle is not null order by id),
    requested as (
        insert into dtpg.start_requests (target_id, is_passed_on, event_name, payload, options, input)
        select p_instance_id, true, name, payload, options, input from unread where obstacle is null order by id)
    select exists (select from unread where obstacle is null) into v_has_requests;
    delete from dtpg.promised_events where key = p_key;
    return v_has_requests;
end $$;

-- A failed instance still has the events that became dead letters, and can read them once it runs again.
-- So the letters turn back into promises, and return if it ends without reading them once more.
create function dtpg.take_back_dead_letters(p_key bigint) returns void language plpgsql as $$
begin
    with taken as (delete from dtpg._dead_letters where held_by = p_key returning inbox_id, name, options, input)
    insert into dtpg.promised_events (key, id, started_with, follows_cancel, casefolded_name, options, input)
    select p_key, inbox_id, count(*) over (), false, dtpg.casefolded(name), options, input from taken;
end $$;

create function dtpg.raise_or_start(
    name text, instance_id text, event_name text, data json default null, input json default null,
    idempotency_key text default null, version text default null, tags jsonb default null,
    priority integer default 0, require jsonb default null, tenant text default null
) returns text language plpgsql security definer as $$
begin
    perform dtpg.request_raise_or_start(jsonb_build_object(
        'in_transaction', true, 'instance_id', instance_id, 'name', event_name, 'idempotency_key', idempotency_key,
        'payload', dtpg.checked_payload('event data', data), 'input', dtpg.checked_payload('input', input),
        'options', dtpg.start_options(name, version, tags, priority, require, tenant)));
    return instance_id;
end $$;
comment on function dtpg.raise_or_start is 'Raises an event to a live orchestration, or starts one that gets it.';
