-- Fleet-wide limits. A slot is no record of its own but a claimed item, or an instance that has
-- begun and not ended, so nothing that ends one can leak it.

-- An orchestration's limit holds back only the first turn.
create function dtpg.is_gated(p_history text) returns boolean
language sql immutable as $$ select p_history = 'none' $$;

create function dtpg.is_limited(p_kind dtpg.kind, p_name text) returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg._limits where kind = p_kind and name = p_name);
end $$;

-- Whether any limit needs to know what this name has running.
create function dtpg.is_counted(p_kind dtpg.kind, p_name text) returns boolean language sql stable as $$
    select dtpg.is_limited(p_kind, p_name) or dtpg.has_tenant_limits(p_kind, p_name)
$$;

create function dtpg.is_unfinished(p_key bigint) returns boolean language plpgsql stable strict as $$
begin
    return exists (select from dtpg._instances where key = p_key and not dtpg.has_ended(status));
end $$;

create function dtpg.is_turn_claimed(p_key bigint) returns boolean language plpgsql stable as $$
begin
    return (select worker_id from dtpg.work_items where key = p_key and execution = 0 and task = 0) is not null;
end $$;

-- For a row of dtpg.admitted and its instance.
create function dtpg.takes_slot(p_key bigint, p_reserved_by bigint, p_status dtpg.status, p_sdk boolean)
returns boolean language sql stable as $$
    select case when dtpg.has_ended(p_status) then dtpg.is_unfinished(p_reserved_by)
                else p_sdk is not null or dtpg.is_turn_claimed(p_key) end
$$;

create function dtpg.slots_in_use(p_limit dtpg._limits) returns bigint language plpgsql stable as $$
begin
    if p_limit.kind <> 'orchestration' then
        return (select count(*) from (select queue_id from dtpg.work_items where worker_id is not null offset 0) w
                where w.queue_id = any (array(select id from dtpg.queues
                                              where name = p_limit.name and kind = p_limit.kind)));
    end if;
    return (select count(*) from dtpg.admitted a, lateral (
                select status, sdk from dtpg._instances where key = a.key offset 0) o
            where a.name = p_limit.name and dtpg.takes_slot(a.key, a.reserved_by, o.status, o.sdk));
end $$;

create function dtpg.recent_claims(p_limit dtpg._limits) returns table (at float8, count integer)
language sql stable as $$
    select (c -> 0)::float8, (c -> 1)::integer from jsonb_array_elements((p_limit).recent) c
    where (c -> 0)::float8 > date_part('epoch', dtpg.now() - (p_limit).per)
$$;

-- How many more claims the limit allows now.
create function dtpg.room_in(p_limit dtpg._limits) returns integer language plpgsql stable as $$
begin
    return greatest(0, least(
        case when p_limit.concurrency > 0 then p_limit.concurrency - dtpg.slots_in_use(p_limit)
             else p_limit.concurrency end,
        p_limit.rate - (select coalesce(sum(count), 0) from dtpg.recent_claims(p_limit))));
end $$;

-- The same by name, and null where there is no limit.
create function dtpg.room_for(p_kind dtpg.kind, p_name text) returns integer
language plpgsql stable security definer as $$
begin
    return (select dtpg.room_in(l) from dtpg._limits l where l.kind = p_kind and l.name = p_name);
end $$;

-- Takes the limit for the rest of the transaction, and only then counts. Returns null if another
-- claim has it just now.
create function dtpg.enter_limit(p_kind dtpg.kind, p_name text) returns integer language plpgsql as $$
declare
    v_limit dtpg._limits;
begin
    select * into v_limit from dtpg._limits where kind = p_kind and name = p_name
    for update skip locked;
    if not found then
        return null;
    elsif p_kind = 'orchestration' then
        delete from dtpg.admitted a where a.name = p_name and coalesce(
            (select dtpg.has_ended(status) from dtpg._instances where key = a.key), true)
            and dtpg.is_unfinished(a.reserved_by) is not true;
    end if;
    return dtpg.room_in(v_limit);
end $$;

-- A queue that its limit holds back is reported as having no more: see dtpg.limited_cursors.
create function dtpg.claim_within_limit(
    p_worker_id integer, p_token bigint, p_queue dtpg.queues, p_cursor dtpg.queue_cursor,
    p_slots integer, p_bytes bigint, p_largest integer
) returns dtpg.claimed language plpgsql as $$
declare
    v_is_gated boolean := dtpg.is_gated(p_queue.history) and dtpg.is_limited(p_queue.kind, p_queue.name);
    v_room integer := case when v_is_gated then dtpg.enter_limit(p_queue.kind, p_queue.name) else p_slots end;
    v_claim dtpg.claimed := dtpg.nothing_claimed(p_cursor.position);
begin
    if v_room is null then
        return v_claim;  -- to be asked for again: the other claim cannot see a slot that this call frees
    elsif v_room > 0 and dtpg.is_gated(p_queue.history) and dtpg.has_tenant_limits(p_queue.kind, p_queue.name) then
        v_claim := dtpg.claim_within_tenant_limits(
            p_worker_id, p_token, p_queue, p_cursor, least(p_slots, v_room), p_bytes, p_largest);
    elsif v_room > 0 then
        v_claim := dtpg.claim_from(p_worker_id, p_token, p_cursor, least(p_slots, v_room), p_bytes, p_largest);
    end if;
    if p_queue.kind = 'orchestration' then
        perform dtpg.admit(p_queue.name, v_claim.keys);
    end if;
    if v_is_gated then
        v_claim.limited_for := dtpg.charge_limit(p_queue.kind, p_queue.name, v_claim.keys);
        if cardinality(v_claim.keys) = v_room then
            v_claim.resume_at := null;
            -- One more look, soon: a call that is freeing a slot just now may not have seen this work.
            v_claim.limited_for := coalesce(v_claim.limited_for, 0.05);
        end if;
    end if;
    return v_claim;
end $$;

-- Notes that these instances run. Any turn does, so that a rewound instance counts again.
create function dtpg.admit(p_name text, p_keys bigint[]) returns void language plpgsql as $$
begin
    if dtpg.is_counted('orchestration', p_name) then
        insert into dtpg.admitted (name, key, tenant)
        select p_name, key, dtpg.admitted_tenant(p_name, key) from unnest(p_keys) key on conflict do nothing;
    end if;
end $$;

-- Null unless the name has limits for tenants, so that no other name's rows enter that index.
create function dtpg.admitted_tenant(p_name text, p_key bigint) returns text language sql stable as $$
    select case when dtpg.has_tenant_limits('orchestration', p_name) then coalesce(dtpg.tenant_of(p_key), '') end
$$;

-- A rewound instance's turns are not held back, so the rewind itself needs a slot for each that it
-- reopens. Takes their limits for the rest of the transaction, and returns a name that has too few.
create function dtpg.name_without_slots(p_names text[]) returns text language plpgsql as $$
begin
    perform dtpg.hold_limits_steady();
    perform from dtpg._limits where kind = 'orchestration' and name = any (p_names)
    order by name for update;
    return (select min(l.name) from dtpg._limits l
            where l.kind = 'orchestration' and l.name = any (p_names)
              and dtpg.slots_in_use(l) + cardinality(array_positions(p_names, l.name)) > l.concurrency);
end $$;

-- A rewound instance reopens its failed children only in its next turn. Until then their slots are
-- kept for them, unless it ends first.
create function dtpg.reserve_slots(p_rewound_key bigint, p_names text[], p_keys bigint[]) returns void
language plpgsql as $$
begin
    insert into dtpg.admitted (name, key, reserved_by, tenant)
    select r.name, r.key, nullif(p_rewound_key, r.key), dtpg.admitted_tenant(r.name, r.key)
    from unnest(p_names, p_keys) r (name, key) where dtpg.is_counted('orchestration', r.name)
    on conflict (name, key) do update set reserved_by = excluded.reserved_by;
end $$;

-- Seconds until a rate that is used up allows more, and otherwise null.
create function dtpg.rate_wait(p_limit dtpg._limits) returns float8 language plpgsql stable as $$
begin
    return (select min(at) - date_part('epoch', dtpg.now() - p_limit.per)
            from dtpg.recent_claims(p_limit) having sum(count) >= p_limit.rate);
end $$;

-- When a claim counts against a rate. The statement's time may be long past, after a wait for a lock.
create function dtpg.time_of_claim() returns timestamptz
language sql as 'select dtpg.now() + (clock_timestamp() - statement_timestamp())';

-- Charges these claims to the limit. Returns dtpg.rate_wait.
create function dtpg.charge_limit(p_kind dtpg.kind, p_name text, p_keys bigint[]) returns float8
language plpgsql as $$
declare
    v_limit dtpg._limits;
    v_now float8 := date_part('epoch', dtpg.time_of_claim());
    v_per float8;
begin
    select * into v_limit from dtpg._limits where kind = p_kind and name = p_name;
    if v_limit.rate is null then
        return null;
    end if;

    v_per := date_part('epoch', v_limit.per);
    if cardinality(p_keys) > 0 then
        -- A group expires with its last claim, so no window of that length ever holds too many.
        update dtpg._limits set recent = (
            select jsonb_agg(jsonb_build_array(at, count)) from (
                select max(at) as at, sum(count) as count
                from (select * from dtpg.recent_claims(v_limit)
                      union all select v_now, cardinality(p_keys)) c
                group by floor(at / v_per * 100)) g)
        where kind = p_kind and name = p_name returning * into v_limit;
    end if;
    return dtpg.rate_wait(v_limit);
end $$;

-- The queues that limits may be holding back. A worker forgets such a queue, so whatever may have
-- freed a slot must offer them again. With p_filters, only the names in those. A caller that has
-- already done its freeing leaves out the limits that are still full.
create function dtpg.limited_cursors(p_filters jsonb default null, p_unless_full boolean default false)
returns dtpg.queue_cursor[] language plpgsql as $$
begin
    return array(
        select unnest(q.cursors) from dtpg._limits l, lateral (
            select array(select (id, position)::dtpg.queue_cursor from dtpg.queues_at(dtpg.cursors_of(l.kind, l.name))
                         where dtpg.is_gated(history)) as cursors offset 0) q
        where coalesce(p_filters -> l.kind::text ? l.name, p_filters is null)
          and l.concurrency is distinct from 0
          and case when q.cursors = '{}' then false
                   when p_unless_full and l.concurrency > 0 then dtpg.slots_in_use(l) < l.concurrency
                   else true end);
end $$;

-- Waits for a limit that is being set or removed, and keeps the next out until this commits.
create function dtpg.hold_limits_steady() returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock_shared(hashtext('dtpg limits'), 0);
end $$;

create function dtpg.set_limit(p_limit dtpg._limits) returns void language plpgsql as $$
begin
    perform dtpg.begin_counting(p_limit.kind, p_limit.name);
    insert into dtpg._limits (kind, name, concurrency, rate, per)
    values (p_limit.kind, p_limit.name, p_limit.concurrency, p_limit.rate, p_limit.per)
    on conflict (kind, name) do update
    set concurrency = excluded.concurrency, rate = excluded.rate, per = excluded.per;
    perform dtpg.announce(dtpg.cursors_of(p_limit.kind, p_limit.name));
end $$;

-- Makes all that a name has running count against the limit that the caller is about to add.
-- A try holds up every worker, so it is rolled back if it must wait for someone's open transaction.
create function dtpg.begin_counting(p_kind dtpg.kind, p_name text) returns void language plpgsql as $$
begin
    loop
        begin
            perform dtpg.try_to_begin_counting(p_kind, p_name);
            return;
        exception when lock_not_available then
            perform pg_sleep(0.5);
        end;
    end loop;
end $$;

create function dtpg.try_to_begin_counting(p_kind dtpg.kind, p_name text) returns void language plpgsql as $$
declare
    -- A start that has its key may commit only after the first search, so a second one covers the
    -- latest keys. An older straggler is counted from its next turn.
    v_recent_keys constant integer := 100000;
    v_recent bigint := coalesce((select key from dtpg._instances order by key desc limit 1), 0) - v_recent_keys;
    v_live bigint[];
begin
    perform dtpg.check_name(p_kind || ' name', p_name);
    perform pg_advisory_xact_lock(hashtext('dtpg limits'), 0);
    if p_kind = 'orchestration' and not dtpg.is_counted(p_kind, p_name) then
        -- The long search comes before the workers are held up.
        v_live := array(select key from dtpg._instances
                        where key > 0 and name = p_name and not dtpg.has_ended(status));
    end if;

    -- Waits for the claims under way, which did not know of it. Every later one does.
    perform pg_advisory_xact_lock(hashtext('dtpg lease'), worker_id) from dtpg._workers;
    perform set_config('lock_timeout', '50ms', true);
    perform dtpg.spill_eager(array(
        select key from dtpg._instances
        where key = any (array(select key from dtpg.claimed_items where name = p_name))
          and eager_token is not null
        order by key for no key update));
    update dtpg._workers set has_limits = true where worker_id > 0 and not has_limits;

    if v_live is not null then
        insert into dtpg.admitted (name, key)
        select o.name, o.key
        from (select * from dtpg._instances where key = any (v_live)
              union all select * from dtpg._instances where key > v_recent) o
        where o.kind = 'orchestration' and o.name = p_name and not dtpg.has_ended(o.status)
          and dtpg.takes_slot(o.key, null, o.status, o.sdk)
        on conflict do nothing;
    end if;
end $$;

create function dtpg.remove_limit(p_kind dtpg.kind, p_name text) returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock(hashtext('dtpg limits'), 0);
    delete from dtpg._limits where kind = p_kind and name = p_name;
    perform dtpg.stop_counting(p_kind, p_name);
    perform dtpg.announce(dtpg.cursors_of(p_kind, p_name));
end $$;

create function dtpg.has_any_limit() returns boolean language sql stable as $$
    select exists (select from dtpg._limits) or exists (select from dtpg._tenant_limits)
$$;

-- Drops what only the limit that has just been deleted needed.
create function dtpg.stop_counting(p_kind dtpg.kind, p_name text) returns void language plpgsql as $$
begin
    update dtpg._workers set has_limits = false where worker_id > 0 and not dtpg.has_any_limit();
    delete from dtpg.admitted where p_kind = 'orchestration' and name = p_name and not dtpg.is_counted(p_kind, p_name);
end $$;

create function dtpg.limit_use(p_kind dtpg.kind, p_name text) returns bigint
language plpgsql stable security definer as $$
begin
    return (select dtpg.slots_in_use(l) from dtpg._limits l where l.kind = p_kind and l.name = p_name);
end $$;
