-- Limits for each tenant of a name. As in limits.sql, a slot is a claimed item or a live instance. Only the
-- claim enforces them, under the name's lock. promotion.sql keeps what they hold back out of its way.
-- Here '' stands for the work that has no tenant.

create function dtpg.tenant_limits_of(p_kind dtpg.kind, p_name text) returns setof dtpg._tenant_limits
language sql stable as $$ select * from dtpg._tenant_limits where name = p_name and kind = p_kind $$;

create function dtpg.has_tenant_limits(p_kind dtpg.kind, p_name text) returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg.tenant_limits_of(p_kind, p_name));
end $$;

-- A tenant's own, or else the default.
create function dtpg.limit_for(p_kind dtpg.kind, p_name text, p_tenant text) returns setof dtpg._tenant_limits
language sql stable as $$
    (select * from dtpg.tenant_limits_of(p_kind, p_name) where is_default = false and tenant = p_tenant)
    union all
    (select * from dtpg.tenant_limits_of(p_kind, p_name) where is_default = true and tenant = '')
    limit 1
$$;

create function dtpg.tenant_lock_of(p_kind dtpg.kind, p_name text) returns integer
language sql stable as $$ select hashtext(p_kind::text || ':' || p_name collate "C") $$;

-- One lock covers all tenants of a name, for the rest of the transaction. False if another has it.
create function dtpg.try_to_lock_tenants(p_kind dtpg.kind, p_name text) returns boolean language sql as $$
    select pg_try_advisory_xact_lock(hashtext('dtpg tenants'), dtpg.tenant_lock_of(p_kind, p_name))
$$;

-- For a change of a limit. It waits for a claim under way, since the change must see what that one holds back.
create function dtpg.lock_tenant_limits(p_kind dtpg.kind, p_name text) returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock(hashtext('dtpg limits'), 0);
    perform pg_advisory_xact_lock(hashtext('dtpg tenants'), dtpg.tenant_lock_of(p_kind, p_name));
end $$;

-- {tenant: slots in use} for at least these tenants, or for all if that is null.
create function dtpg.slots_by_tenant(p_kind dtpg.kind, p_name text, p_tenants text[]) returns jsonb
language plpgsql stable as $$
begin
    if p_kind <> 'orchestration' then
        return (select jsonb_object_agg(tenant, count) from (
            select coalesce(tenant, '') as tenant, count(*) from dtpg.work_items
            where worker_id is not null and queue_id = any (array(
                select id from dtpg.queues where name = p_name and kind = p_kind))
            group by 1) t);
    end if;
    return (select jsonb_object_agg(tenant, count) from (
        select a.tenant, count(*)
        from (select a.* from (select distinct unnest(p_tenants)) t (tenant),
              lateral (select * from dtpg.admitted where name = p_name and tenant = t.tenant offset 0) a
              union all
              select * from dtpg.admitted where p_tenants is null and name = p_name and tenant is not null) a,
        lateral (select status, sdk from dtpg._instances where key = a.key offset 0) o
        where dtpg.takes_slot(a.key, a.reserved_by, o.status, o.sdk) group by 1) t);
end $$;

-- How many claims the limit's last window holds, and when the first of them leaves it.
create function dtpg.window_of(p_limit dtpg._tenant_limits, p_tenant text)
returns table (claims bigint, opens_at timestamptz) language sql stable as $$
    select (select total from dtpg.tenant_claims
            where tenant = p_tenant and name = c.name and kind = c.kind order by at desc limit 1) - c.total_before,
           c.at + (p_limit).per
    from dtpg.tenant_claims c
    where (p_limit).rate is not null and tenant = p_tenant and name = (p_limit).name and kind = (p_limit).kind
      and at > dtpg.now() - (p_limit).per
    order by at limit 1
$$;

-- {tenant: how many more claims it may have now}. Those with no limit are left out.
create function dtpg.room_by_tenant(p_kind dtpg.kind, p_name text, p_tenants text[]) returns jsonb
language plpgsql stable as $$
declare
    v_in_use jsonb := dtpg.slots_by_tenant(p_kind, p_name, p_tenants);
begin
    return (select coalesce(jsonb_object_agg(t.tenant, greatest(0, least(
                l.concurrency - coalesce((v_in_use -> t.tenant)::integer, 0), l.rate - coalesce(w.claims, 0)))), '{}')
            from (select distinct unnest(p_tenants)) t (tenant), dtpg.limit_for(p_kind, p_name, t.tenant) l
            left join dtpg.window_of(l, t.tenant) w on true);
end $$;

-- As dtpg.claim_from. What it meets of a tenant that has no room is held, so that no claim meets it again.
create function dtpg.claim_within_tenant_limits(
    p_worker_id integer, p_token bigint, p_queue dtpg.queues, p_cursor dtpg.queue_cursor,
    p_slots integer, p_bytes bigint, p_largest integer
) returns dtpg.claimed language plpgsql as $$
declare
    v_widest_search constant integer := 1000;
    v_most integer := p_slots;  -- how many items to look at
    v_items tid[];
    v_tenants text[];
    v_seen_to bigint;
    v_may_have_more boolean;
    v_room jsonb;
    v_split record;
    v_claim dtpg.claimed := dtpg.nothing_claimed(p_cursor.position);
    v_turned_away text[];
begin
    if not dtpg.try_to_lock_tenants(p_queue.kind, p_queue.name) then
        return v_claim;  -- to be asked for again
    end if;
    loop
        select array_agg(ctid), array_agg(coalesce(tenant, '')), max(position) into v_items, v_tenants, v_seen_to
        from (select ctid, tenant, position from dtpg.work_items
              where queue_id = p_queue.id and worker_id is null and position >= p_cursor.position
                and dtpg.is_claimable(key, task, due_at, bytes, p_largest)
              order by position limit v_most
              for update skip locked) w;
        if v_items is null then
            v_claim.resume_at := null;
            exit;
        end if;
        v_room := dtpg.room_by_tenant(p_queue.kind, p_queue.name, v_tenants);
        select coalesce(array_agg(item order by place) filter (where has_room), '{}') as allowed,
               array_agg(tenant order by place) filter (where has_room) as allowed_tenants,
               array_agg(item) filter (where not has_room) as refused,
               array_agg(tenant) filter (where not has_room) as refused_tenants
        into v_split
        from (select *, coalesce(row_number() over (partition by tenant collate "C" order by place)
                                 <= (v_room -> tenant)::integer, true) as has_room
              from unnest(v_items, v_tenants) with ordinality w (item, tenant, place)) w;
        if v_split.refused is not null then
            perform dtpg.hold_items(v_split.refused);
            v_turned_away := v_turned_away || v_split.refused_tenants;
        end if;

        v_may_have_more := cardinality(v_items) = v_most;
        if cardinality(v_split.allowed) < p_slots and v_may_have_more and v_most < v_widest_search then
            v_most := v_most * 4;
            continue;
        end if;
        v_claim := dtpg.claim_from(p_worker_id, p_token, p_cursor, least(p_slots, cardinality(v_split.allowed)),
                                   p_bytes, p_largest, p_only => v_split.allowed);
        if cardinality(v_claim.keys) = cardinality(v_split.allowed) then
            v_claim.resume_at := case when v_may_have_more then v_seen_to end;
        elsif v_claim.last_position is not null then
            v_claim.resume_at := v_claim.last_position;
        end if;
        v_tenants := v_split.allowed_tenants[:cardinality(v_claim.keys)];
        exit;
    end loop;
    perform dtpg.charge_tenants(p_queue, v_tenants, v_turned_away);
    return v_claim;
end $$;

-- Charges a claim to the rate of each tenant in p_claimed. A tenant with a rate and held work gets another
-- look when its window next has more room.
create function dtpg.charge_tenants(p_queue dtpg.queues, p_claimed text[], p_turned_away text[]) returns void
language plpgsql as $$
declare
    v_now timestamptz := dtpg.time_of_claim();
    v_charged text[];
begin
    with charged as (
        insert into dtpg.tenant_claims (kind, name, tenant, at, expires_at, total_before, total)
        select l.kind, l.name, t.tenant, greatest(v_now, c.at + interval '1 microsecond'), v_now + l.per,
               coalesce(c.total, 0), coalesce(c.total, 0) + t.count
        from (select tenant, count(*) from unnest(p_claimed) tenant group by 1) t,
        dtpg.limit_for(p_queue.kind, p_queue.name, t.tenant) l
        left join lateral (select at, total from dtpg.tenant_claims
                           where l.rate is not null and tenant = t.tenant and name = l.name and kind = l.kind
                           order by at desc limit 1) c on true
        where l.rate is not null
        returning tenant)
    select array_agg(tenant) into v_charged from charged;
    if v_charged is not null or p_turned_away is not null then
        perform dtpg.await_windows(p_queue.kind, p_queue.name, array(
            select tenant from (select distinct unnest(v_charged || p_turned_away)) t (tenant)
            where exists (select from dtpg.held_items(p_queue.id, t.tenant) offset 0)));
    end if;
end $$;

-- A null p_limit.tenant sets the default.
create function dtpg.set_tenant_limit(p_limit dtpg._tenant_limits) returns void language plpgsql as $$
declare
    v_is_first boolean := not dtpg.has_tenant_limits(p_limit.kind, p_limit.name);
begin
    -- Only the first holds up the workers. That may take several tries, so it comes before the lock.
    if v_is_first then
        perform dtpg.begin_counting(p_limit.kind, p_limit.name);
    end if;
    perform dtpg.lock_tenant_limits(p_limit.kind, p_limit.name);
    if not dtpg.has_tenant_limits(p_limit.kind, p_limit.name) then
        perform dtpg.begin_counting(p_limit.kind, p_limit.name) where not v_is_first;  -- the last has just gone
        update dtpg.admitted set tenant = coalesce(dtpg.tenant_of(key), '')
        where p_limit.kind = 'orchestration' and name = p_limit.name;
    end if;
    insert into dtpg._tenant_limits (kind, name, is_default, tenant, concurrency, rate, per)
    values (p_limit.kind, p_limit.name, p_limit.tenant is null, coalesce(p_limit.tenant, ''),
            p_limit.concurrency, p_limit.rate, p_limit.per)
    on conflict (name, kind, is_default, tenant) do update
    set concurrency = excluded.concurrency, rate = excluded.rate, per = excluded.per;
    perform dtpg.add_round(q.id, r.served_to, r.furthest) from dtpg.queues q, dtpg.latest_round(q.id) r
    where q.name = p_limit.name and q.kind = p_limit.kind and not r.has_limits;
    perform dtpg.reconsider(p_limit.kind, p_limit.name, p_limit.tenant);
end $$;

create function dtpg.remove_tenant_limit(p_kind dtpg.kind, p_name text, p_tenant text) returns void
language plpgsql as $$
begin
    perform dtpg.lock_tenant_limits(p_kind, p_name);
    delete from dtpg._tenant_limits
    where name = p_name and kind = p_kind and is_default = (p_tenant is null) and tenant = coalesce(p_tenant, '');
    perform dtpg.stop_counting(p_kind, p_name);
    perform dtpg.reconsider(p_kind, p_name, p_tenant);
end $$;

-- For a rewind, as dtpg.name_without_slots. Returns the name in which a tenant has too few.
create function dtpg.name_without_tenant_slots(p_names text[], p_keys bigint[]) returns text
language plpgsql as $$
begin
    perform pg_advisory_xact_lock(hashtext('dtpg tenants'), lock) from (
        select distinct dtpg.tenant_lock_of('orchestration', name) as lock from unnest(p_names) name
        where dtpg.has_tenant_limits('orchestration', name) order by 1) l;
    return (select min(r.name)
            from (select name, coalesce(dtpg.tenant_of(key), '') as tenant, count(*)
                  from unnest(p_names, p_keys) r (name, key) group by 1, 2) r,
            dtpg.limit_for('orchestration', r.name, r.tenant) l
            where r.count + coalesce((dtpg.slots_by_tenant(l.kind, l.name, array[r.tenant]) -> r.tenant)::integer, 0)
                  > l.concurrency);
end $$;

-- For the view `limits`. A default's slots in use are those of the busiest tenant that it applies to.
create function dtpg.read_tenant_limits() returns table (
    kind text, name text, concurrency integer, rate integer, per interval, in_use bigint, tenant text
) language sql stable security definer as $$
    select l.kind::text, l.name, l.concurrency, l.rate, l.per, coalesce(case
               when l.is_default then (select max(u.value::bigint) from jsonb_each(n.in_use) u
                                       where (select is_default from dtpg.limit_for(l.kind, l.name, u.key)))
               else (n.in_use -> l.tenant)::bigint end, 0),
           case when not l.is_default then l.tenant end
    from (select kind, name, dtpg.slots_by_tenant(kind, name, null) as in_use
          from dtpg._tenant_limits group by name, kind offset 0) n,
    lateral (select * from dtpg.tenant_limits_of(n.kind, n.name) offset 0) l
$$;
