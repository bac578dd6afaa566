-- Erasing a tenant goes in bounded steps, each its own transaction, so an interrupted one keeps its progress.
-- A step waits for instances once, in key order. Each stage returns the key to go on after, or null at its end.
-- One that needs no key returns 0 while it has more.

-- p_after is [stage, key], or 0 at first. Returns [instances deleted, the next p_after or null].
create function dtpg.erase_step(p_tenant text, p_after jsonb) returns json language plpgsql as $$
declare
    -- What makes work goes first.
    v_stages constant text[] := '{schedules, starts, running, calls, sends, mail, instances, letters, limits, claims}';
    v_stage text := coalesce(p_after #>> '{0}', v_stages[1]);
    v_key bigint := coalesce((p_after -> 1)::bigint, 0);
    v_deleted integer := 0;
begin
    perform dtpg.check_name('tenant', p_tenant);
    case v_stage
        when 'schedules' then v_key := dtpg.erase_schedules(p_tenant);
        when 'starts' then v_key := dtpg.erase_start_requests(p_tenant);
        when 'running' then v_key := dtpg.terminate_for_tenant(p_tenant, v_key);
        when 'calls' then v_key := dtpg.erase_calls(p_tenant);
        when 'sends' then v_key := dtpg.erase_sends(p_tenant);
        when 'mail' then v_key := dtpg.erase_entity_mail(p_tenant, v_key);
        when 'instances' then select * into v_key, v_deleted from dtpg.erase_instances(p_tenant, v_key);
        when 'letters' then v_key := dtpg.erase_dead_letters(p_tenant);
        when 'limits' then v_key := dtpg.erase_limit(p_tenant);
        when 'claims' then v_key := dtpg.erase_claims(p_tenant);
    end case;
    if v_key is null then
        v_stage := v_stages[array_position(v_stages, v_stage) + 1];
        if v_stage is null and dtpg.tenant_has_data(p_tenant) then  -- made since their stage
            v_stage := v_stages[1];
        end if;
    end if;
    return json_build_array(v_deleted, case when v_stage is not null then json_build_array(v_stage, coalesce(v_key, 0)) end);
end $$;

create function dtpg.tenant_has_data(p_tenant text) returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg._instances where tenant = p_tenant)
        or exists (select from dtpg.start_requests where options ->> 'tenant' = p_tenant)
        or exists (select from dtpg.sends where tenant = p_tenant)
        or exists (select from dtpg._dead_letters where tenant = p_tenant)
        or exists (select from dtpg.calls_for(p_tenant));
end $$;

create function dtpg.erase_schedules(p_tenant text) returns bigint language plpgsql as $$
begin
    delete from dtpg._schedules where schedule_id = any (array(
        select schedule_id from dtpg._schedules where tenant = p_tenant order by schedule_id limit 1000 for update));
    return case when found then 0 end;
end $$;

-- The starts that are yet to be made, those that an unread event would cause, and the keys of raise_or_start.
create function dtpg.erase_start_requests(p_tenant text) returns bigint language plpgsql as $$
begin
    delete from dtpg.start_requests where ctid = any (array(
        select ctid from dtpg.start_requests where options ->> 'tenant' = p_tenant limit 1000 for update skip locked));
    if not found then
        delete from dtpg.promised_events where ctid = any (array(
            select ctid from dtpg.promised_events where options ->> 'tenant' = p_tenant limit 1000
            for update skip locked));
    end if;
    if not found then
        delete from dtpg.receipts where ctid = any (array(
            -- The prefix ends in a colon, and a semicolon is the next character.
            select ctid from dtpg.receipts
            where target_id > dtpg.lasting_keys_of(p_tenant) and target_id < left(dtpg.lasting_keys_of(p_tenant), -1) || ';'
            limit 1000 for update skip locked));
    end if;
    return case when found then 0 end;
end $$;

-- Locks the tenant's next instances, and terminates those that are live. A step is bounded in history too.
create function dtpg.stop_next_instances(p_tenant text, p_after bigint) returns bigint[] language plpgsql as $$
declare
    v_keys bigint[] := array(
        select key from (
            select key, coalesce(sum(turns) over (order by key rows between unbounded preceding and 1 preceding), 0)
                            as turns_before
            from (select key, turns from dtpg.instances_after(p_after, p_tenant) limit 200) o) o
        where turns_before < 20000);
begin
    perform from dtpg._instances where key = any (v_keys) order by key for update;
    -- Its descendants are found by their own tenant, since those of another go on.
    perform dtpg.terminate_instance(key, null, false) from dtpg._instances o
    where key = any (v_keys) and (not dtpg.has_ended(status) or exists (select from dtpg.work_items where key = o.key offset 0));
    return v_keys;
end $$;

create function dtpg.terminate_for_tenant(p_tenant text, p_after bigint) returns bigint language plpgsql as $$
declare
    v_keys bigint[] := dtpg.stop_next_instances(p_tenant, p_after);
begin
    perform dtpg.announce((dtpg.relay()).ready);  -- tells parents, and frees entities
    return v_keys[cardinality(v_keys)];
end $$;

-- The tenant's activities, claimed or not.
create function dtpg.calls_for(p_tenant text) returns table (key bigint, execution integer, task integer)
language sql stable as $$
    select key, execution, task from (select * from dtpg.work_items where worker_id is not null offset 0) w
    where tenant = p_tenant and task <> 0
    union all
    select w.* from dtpg.queues q, lateral (
        select key, execution, task from dtpg.work_items
        where queue_id = q.id and tenant = p_tenant and worker_id is null offset 0) w
    where q.kind = 'activity'
$$;

-- Fails the activities that other instances have called for this tenant.
create function dtpg.erase_calls(p_tenant text) returns bigint language plpgsql as $$
declare
    v_calls dtpg.report[] := array(
        select (key, execution, task, null, null)::dtpg.report from dtpg.calls_for(p_tenant) limit 1000);
    v_item tid;
    v_messages dtpg.message[];
begin
    perform from dtpg._instances where key = any (array(select key from unnest(v_calls))) order by key for no key update;
    for v_item in
        select w.ctid from unnest(v_calls) c, lateral (
            select ctid from dtpg.work_items
            where key = c.key and execution = c.execution and task = c.task and tenant = p_tenant
            for update skip locked) w
    loop
        v_messages := v_messages || dtpg.fail_attempt(
            v_item, 'failed', dtpg.failure('TenantErasedError', 'The tenant of this call was erased.'), false);
    end loop;
    perform dtpg.announce(dtpg.deliver(v_messages));
    return case when v_calls <> '{}' then 0 end;
end $$;

create function dtpg.erase_sends(p_tenant text) returns bigint language plpgsql as $$
begin
    delete from dtpg.sends where ctid = any (array(
        select ctid from dtpg.sends where tenant = p_tenant limit 1000 for update skip locked));
    -- One that is being relayed must have reached its inbox before the next stage looks there.
    return case when exists (select from dtpg.sends where tenant = p_tenant) then 0 end;
end $$;

-- Withdraws the operations that the tenant's instances have sent, and that no entity has run yet.
create function dtpg.erase_entity_mail(p_tenant text, p_after bigint) returns bigint language plpgsql as $$
declare
    -- It ends with a whole inbox, so that a key can say where to go on.
    v_last bigint := (select max(key) from (select key from dtpg.inbox where key > p_after order by key limit 10000) i);
    v_mail tid[];
    v_keys bigint[];
begin
    select array_agg(ctid), array_agg(distinct key) into v_mail, v_keys from dtpg.inbox
    where key > p_after and key <= v_last and tenant = p_tenant;
    if v_keys is not null then
        v_keys := array(select key from dtpg._instances where key = any (v_keys) order by key for no key update);
        delete from dtpg.inbox where ctid = any (v_mail) and tenant = p_tenant;
        -- A turn that is under way may have been given them, and must not count.
        perform dtpg.drop_own_item(key) from unnest(v_keys) key;
        perform dtpg.announce(dtpg.wake_entities(v_keys));
    end if;
    return v_last;
end $$;

-- Deletes the tenant's next instances, with the mail and the receipts that name them.
create function dtpg.erase_instances(p_tenant text, p_after bigint, out last_key bigint, out deleted integer)
language plpgsql as $$
declare
    v_keys bigint[] := dtpg.stop_next_instances(p_tenant, p_after);
    v_ids text[];
    v_parent_ids text[];
begin
    last_key := v_keys[cardinality(v_keys)];
    select array_agg(instance_id), array_agg(distinct parent_id) filter (where parent_id is not null),
           count(*) filter (where former_id is null)
    into v_ids, v_parent_ids, deleted from dtpg._instances where key = any (v_keys);
    -- Another tenant's child goes on by itself. One that is locked keeps its parent for the next pass.
    update dtpg._instances set parent_key = null, parent_execution = null, parent_task = null
    where ctid = any (array(
        select c.ctid from unnest(v_keys) k (key), lateral (
            select ctid from dtpg._instances where parent_key = k.key and tenant is distinct from p_tenant
            for no key update skip locked) c));
    delete from dtpg.sends where ctid = any (array(
        select s.ctid from unnest(v_ids) t (id), lateral (
            select ctid from dtpg.sends where target_id = t.id for update skip locked) s));
    delete from dtpg.receipts where ctid = any (array(  -- those that answer with the instance's id
        select r.ctid from unnest(v_ids) t (id), lateral (
            select ctid from dtpg.receipts where answer = to_json(t.id)::text for update skip locked) r));
    perform dtpg.delete_instances(v_keys);
    if v_parent_ids is not null then  -- the news of a termination reaches the parent, or is dropped
        perform dtpg.announce((dtpg.relay_to(v_parent_ids)).ready);
    end if;
end $$;

create function dtpg.erase_dead_letters(p_tenant text) returns bigint language plpgsql as $$
declare
    v_ids bigint[] := array(select id from dtpg._dead_letters where tenant = p_tenant limit 200);
begin
    perform from dtpg._instances
    where key = any (array(select (select key from dtpg._instances where instance_id = d.target_id)
                           from dtpg._dead_letters d where id = any (v_ids) and awaits_operation))
    order by key for no key update;
    perform dtpg.take_dead_letter(id) from (select unnest(v_ids) order by 1) d (id);
    return case when v_ids <> '{}' then 0 end;
end $$;

create function dtpg.erase_limit(p_tenant text) returns bigint language plpgsql as $$
begin
    perform dtpg.remove_tenant_limit(kind, name, tenant)
    from (select * from dtpg._tenant_limits where tenant = p_tenant limit 1) l;
    return case when found then 0 end;
end $$;

-- What the limits have noted about the tenant.
create function dtpg.erase_claims(p_tenant text) returns bigint language plpgsql as $$
begin
    delete from dtpg.tenant_claims where ctid = any (array(
        select ctid from dtpg.tenant_claims where tenant = p_tenant limit 10000 for update skip locked));
    if found then
        return 0;
    end if;
    delete from dtpg.admitted where ctid = any (array(
        select ctid from dtpg.admitted where tenant = p_tenant and not dtpg.is_unfinished(key) for update skip locked));
    -- Work that has been started for it since then may need its promotion.
    if not dtpg.tenant_has_data(p_tenant) then
        delete from dtpg.promotions where ctid = any (array(
            select ctid from dtpg.promotions where tenant = p_tenant for update skip locked));
    end if;
    delete from dtpg.promotion_scan where tenant = p_tenant;
    return null;
end $$;
