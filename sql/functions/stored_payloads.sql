-- Knows which objects of the payload store are still needed.
--
-- The scheduler copies payloads without looking at them, so triggers count the references in every
-- column that can hold one. A hub gets them when it first uses a store, and no other pays for them.

create function dtpg.payload_columns() returns table (table_name text, columns text[]) language sql immutable as $$
    values ('_instances', array['input', 'output', 'failure', 'custom_status', 'eager.input', 'retry ->> ''input''']),
           ('work_items', '{input, last_failure, heartbeat}'),
           ('history', '{events}'),
           ('inbox', '{payload}'),
           ('sends', '{payload}'),
           ('saved_events', '{payload}'),
           ('start_requests', '{payload, input}'),
           ('promised_events', '{input}'),
           ('_dead_letters', '{payload, failure, input}'),
           ('_schedules', '{input}')
$$;

-- The SQL for the references in a row of that table, as an array that may have nulls.
create function dtpg.references_of(p_table text, p_row text) returns text language sql immutable as $$
    select case when p_table = 'history' then format('dtpg.references_in(%s.events)', p_row)
                else format('array[%s]', string_agg(format('dtpg.if_reference(%s)', case
                    when c = 'eager.input' then format('(%s.eager).input', p_row) else p_row || '.' || c end), ', ')) end
    from dtpg.payload_columns(), unnest(columns) c where table_name = p_table
$$;

-- Adds the triggers of one table, and says whether all have them. With one table to a transaction, it
-- cannot deadlock. Whoever waits behind its lock does so only briefly.
create function dtpg.count_references() returns boolean
language plpgsql security definer as $$
declare
    v_table text := (
        select min(table_name) from dtpg.payload_columns()
        where not exists (select from pg_trigger
                          where tgrelid = format('dtpg.%I', table_name)::regclass and tgname = 'references_on_insert'));
    v_old text := dtpg.references_of(v_table, 'old');
    v_new text := dtpg.references_of(v_table, 'new');
    v_trigger record;
begin
    if v_table is null then
        return true;
    end if;
    perform set_config('lock_timeout', '200ms', true);
    for v_trigger in
        select * from (values ('insert', format('array_remove(%s, null) <> ''{}''', v_new)),
                              ('delete', format('array_remove(%s, null) <> ''{}''', v_old)),
                              ('update', format('%s <> %s', v_old, v_new))) t (event, condition)
    loop
        execute format(
            'create or replace trigger references_on_%1$s after %1$s on dtpg.%2$I for each row when (%3$s) '
            'execute function dtpg.note_references()', v_trigger.event, v_table, v_trigger.condition);
    end loop;
    if v_table = 'work_items' then
        create or replace trigger full_size before insert or update of bytes on dtpg.work_items
        -- An instance's item has no payload of its own, only a size. This is the range of a reference's.
        for each row when (new.task = 0 and new.bytes between 50 and 200
                           or coalesce(dtpg.if_reference(new.input), dtpg.if_reference(new.heartbeat)) is not null)
        execute function dtpg.count_full_size();
    end if;
    return false;
end $$;

-- So that a claim counts a stored payload against the worker's budget.
create function dtpg.count_full_size() returns trigger language plpgsql as $$
begin
    new.bytes := case when new.task <> 0 then dtpg.full_size(new.input) + dtpg.full_size(new.heartbeat) else (
        select dtpg.full_size(case when kind = 'entity' then output else input end)
        from dtpg._instances where key = new.key) end;
    return new;
end $$;

-- Records the references that a changed row has gained and lost.
create function dtpg.note_references() returns trigger language plpgsql as $$
declare
    v_old text[];
    v_new text[];
    v_change record;
begin
    execute format('select case when $3 <> ''INSERT'' then %s end, case when $3 <> ''DELETE'' then %s end',
                   dtpg.references_of(tg_table_name, '($1)'), dtpg.references_of(tg_table_name, '($2)'))
    into v_old, v_new using old, new, tg_op;
    for v_change in
        select dtpg.part_of_reference(reference, 1) as name, dtpg.part_of_reference(reference, 2)::bigint as lease,
               sum(change) as change
        from (select unnest(v_old), -1 union all select unnest(v_new), 1) r (reference, change)
        where reference is not null group by reference having sum(change) <> 0
    loop
        if v_change.change > 0 then
            perform dtpg.hold_payload(v_change.name, v_change.lease);
        end if;
        insert into dtpg.reference_changes (name, lease, change) values (v_change.name, v_change.lease, v_change.change);
    end loop;
    return null;
end $$;

-- Names share these advisory locks, since the server has room for only a few thousand.
create function dtpg.payload_lock(p_name text) returns integer
language sql immutable as 'select hashtext(p_name collate "C") & 255';

create function dtpg.microseconds(p_moment timestamptz) returns bigint
language sql stable as 'select (extract(epoch from p_moment) * 1000000)::bigint';

-- Keeps the object until this transaction ends, however long that takes, or refuses the reference.
create function dtpg.hold_payload(p_name text, p_lease bigint) returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock_shared(hashtext('dtpg payloads'), dtpg.payload_lock(p_name));
    -- A caller's snapshot may be older than the object, and then its lease must vouch for it.
    if current_setting('transaction_isolation') <> 'read committed' and p_lease > dtpg.microseconds(dtpg.now()) then
        return;
    end if;
    if not exists (select from dtpg.stored_payloads where name = p_name and delete_at is null) then
        raise exception 'The payload was uploaded so long ago that it has been collected. Send it again.'
            using errcode = 'DT423';
    end if;
end $$;

create function dtpg.lease_payload(p_name text) returns bigint language sql as $$
    insert into dtpg.payload_leases (name, ends)
    values (p_name, dtpg.microseconds(dtpg.now() + interval '1 hour')) returning ends
$$;

-- Returns the object that has this digest, with a lease. If there is none, returns the name to upload to.
-- The store lacks the object p_lost, which is therefore offered to no other writer.
create function dtpg.reserve_payload(p_digest text, p_location text, p_lost text, out name text, out lease bigint)
language plpgsql security definer as $$
begin
    update dtpg.stored_payloads s set digest = '' where s.name = p_lost;
    select s.name into name from dtpg.stored_payloads s
    where digest = p_digest and delete_at is null and is_uploaded and location = p_location
    limit 1 for key share skip locked;
    if found then
        lease := dtpg.lease_payload(name);
        return;
    end if;
    name := replace(gen_random_uuid()::text, '-', '');
    insert into dtpg.stored_payloads (name, digest, location) values (name, p_digest, p_location);
    perform dtpg.lease_payload(name);
end $$;

-- If so, a missing folder is a volume that is away, and must not be made anew.
create function dtpg.has_payloads_in(p_location text) returns boolean language plpgsql stable security definer as $$
begin
    return exists (select from dtpg.stored_payloads where location = p_location and is_uploaded and delete_at is null);
end $$;

-- After an upload. Returns the lease for its reference, or null if the upload was given up on.
create function dtpg.confirm_payload(p_name text) returns bigint language plpgsql security definer as $$
begin
    update dtpg.stored_payloads set is_uploaded = true where name = p_name and delete_at is null;
    if not found then
        return null;
    end if;
    delete from dtpg.payload_leases where name = p_name;
    return dtpg.lease_payload(p_name);
end $$;

-- Ends the leases of references that have committed or never will: [[name, lease], ...].
create function dtpg.release_payloads(p_references jsonb) returns void language plpgsql security definer as $$
begin
    delete from dtpg.payload_leases where ctid = any (array(
        select l.ctid from jsonb_array_elements(p_references) r, lateral (
            select ctid from dtpg.payload_leases where name = r ->> 0 and ends = (r -> 1)::bigint
            for update skip locked) l));
end $$;

-- Adds changes to the counts. A reference that has committed no longer needs its lease.
create function dtpg.apply_reference_changes() returns void language plpgsql as $$
declare
    v_references jsonb;
begin
    with applied as (
        delete from dtpg.reference_changes where ctid = any (array(select ctid from dtpg.reference_changes limit 100000))
        returning name, lease, change),
    counted as (
        update dtpg.stored_payloads s set reference_count = reference_count + a.change
        from (select name, sum(change) as change from applied group by name) a
        where s.name between a.name and a.name)  -- unlike `=`, this can only be planned as a probe
    select jsonb_agg(distinct jsonb_build_array(name, lease)) into v_references from applied;
    perform dtpg.release_payloads(v_references);
end $$;

-- Whether something that its count does not show yet may refer to the object.
create function dtpg.may_be_needed(p_name text) returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg.reference_changes where name = p_name)
        or exists (select from dtpg.payload_leases where name = p_name and ends > dtpg.microseconds(dtpg.now()));
end $$;

-- Some objects for the caller to delete. It then calls dtpg.forget_payloads.
create function dtpg.unwanted_payloads() returns table (object_name text, object_location text)
language plpgsql security definer as $$
declare
    v_names text[];
begin
    perform pg_advisory_xact_lock(hashtext('dtpg collecting'), 0);
    perform dtpg.apply_reference_changes();
    v_names := array(
        select name from dtpg.stored_payloads
        where reference_count <= 0 and delete_at is null and case when not dtpg.may_be_needed(name)
            then pg_try_advisory_xact_lock(hashtext('dtpg payloads'), dtpg.payload_lock(name)) end
        order by created_at limit 100 for update skip locked);
    -- Again, now that no writer is under way.
    update dtpg.stored_payloads set delete_at = dtpg.now() where name = any (v_names) and not dtpg.may_be_needed(name);
    return query
    select name::text collate "default", location from dtpg.stored_payloads
    where delete_at <= dtpg.now() order by delete_at limit 100;
end $$;

-- p_elsewhere were not in the caller's store, and are left to another. An upload that was never
-- confirmed may yet arrive, so its object is deleted again each hour for two days.
create function dtpg.forget_payloads(p_deleted jsonb, p_elsewhere jsonb) returns void
language plpgsql security definer as $$
declare
    v_names text[] := array(select jsonb_array_elements_text(p_deleted || p_elsewhere));
begin
    perform pg_advisory_xact_lock(hashtext('dtpg collecting'), 0);
    delete from dtpg.payload_leases where name = any (v_names);
    delete from dtpg.stored_payloads
    where name = any (v_names) and delete_at is not null and p_deleted ? name
      and (is_uploaded or created_at < dtpg.now() - interval '2 days');
    update dtpg.stored_payloads set delete_at = dtpg.now() + interval '1 hour'
    where name = any (v_names) and delete_at is not null;
end $$;

-- Objects that were left to the store at p_location need not wait their hour for a caller that has it.
create function dtpg.resume_deletions(p_location text) returns void language plpgsql security definer as $$
begin
    update dtpg.stored_payloads set delete_at = dtpg.now() where ctid = any (array(
        select ctid from dtpg.stored_payloads where delete_at > dtpg.now() and is_uploaded and location = p_location
        for update skip locked));
end $$;

-- Whether objects that nothing refers to are left to another process. p_collected is the store that
-- the caller has just cleared of them, if any. Those that have become unwanted since then do not count.
create function dtpg.has_undeleted_payloads(p_collected text) returns boolean language plpgsql security definer as $$
begin
    if p_collected is null and exists (select from dtpg.stored_payloads) then
        perform pg_advisory_xact_lock(hashtext('dtpg collecting'), 0);
        perform dtpg.apply_reference_changes();
        if exists (select from dtpg.stored_payloads
                   where reference_count <= 0 and delete_at is null and is_uploaded and not dtpg.may_be_needed(name)) then
            return true;
        end if;
    end if;
    return exists (select from dtpg.stored_payloads
                   where delete_at is not null and is_uploaded and location is distinct from p_collected);
end $$;
