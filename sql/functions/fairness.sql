-- Tenants are served round-robin. The order is decided when an item is queued, so a claim still reads one
-- range of one index.
--
-- A position is a round and an offset in it, the seat. Each tenant has its seat, from a hash, and each of its
-- items takes that seat in the first round that is past both the queue's last claim and the tenant's own last
-- item. A queue that has never had a tenant skips all this: each item takes seat 0 of a new round.

create function dtpg.round_length() returns bigint language sql immutable as 'select 65536::bigint';

-- Tenants that share a seat have equal positions, and are served one after the other.
create function dtpg.seat_of(p_tenant text) returns bigint language sql immutable as $$
    select case when p_tenant = '' then 0
                else 1 + (hashtext(p_tenant collate "C") & 2147483647) % (dtpg.round_length() - 1) end
$$;

create function dtpg.round_of(p_position bigint) returns bigint
language sql immutable as 'select p_position - p_position % dtpg.round_length()';

create function dtpg.latest_round(p_queue_id integer) returns setof dtpg.rounds language sql stable as $$
    select * from dtpg.rounds where queue_id = p_queue_id order by id desc limit 1
$$;

-- A tenant's items in one queue, between two positions. The caller orders them.
create function dtpg.items_of_tenant(p_queue_id integer, p_tenant text, p_from bigint, p_to bigint default null)
returns table (item tid, "position" bigint) language sql stable as $$
    select ctid, position from dtpg.work_items
    where queue_id = p_queue_id and tenant = p_tenant and worker_id is null
      and position between p_from and coalesce(p_to, 9223372036854775807)
$$;

-- Empty rounds are skipped, or the tenant that goes there would have them all to itself.
create function dtpg.round_after(p_queue_id integer, p_position bigint) returns bigint language plpgsql stable as $$
declare
    v_next bigint := dtpg.round_of(p_position) + dtpg.round_length();
begin
    return coalesce((select dtpg.round_of(position) from dtpg.ready_items(p_queue_id, v_next) limit 1), v_next);
end $$;

-- The position of a tenant's next item. It sees the rows that the calling statement has made so far.
create function dtpg.next_position(p_queue_id integer, p_tenant text, p_may_hold boolean default true) returns bigint
language plpgsql as $$
declare
    v_round dtpg.rounds;
    v_last bigint;
    v_position bigint;
begin
    select * into v_round from dtpg.latest_round(p_queue_id);
    if v_round.tenants_since is null then
        v_round := dtpg.begin_rounds(p_queue_id, v_round);
    end if;
    select position into v_last from dtpg.items_of_tenant(p_queue_id, p_tenant, v_round.served_to)
    order by position desc limit 1;
    if v_round.has_limits and p_may_hold then
        -- Counting slots for each item would be slow. So it is held behind any other, and a promotion counts for all.
        if v_last is null then
            perform from dtpg.held_items(p_queue_id, p_tenant) order by position desc limit 1;
        end if;
        if found then
            v_position := dtpg.held_position(p_queue_id, p_tenant);
        end if;
        if v_position is not null then
            return v_position;
        end if;
    end if;

    if p_tenant = '' and v_round.tenants_since > v_round.served_to then
        v_last := greatest(v_last, v_round.tenants_since);  -- the earlier items with no tenant are not in that index
    end if;
    v_position := dtpg.round_of(coalesce(v_last, v_round.served_to)) + dtpg.seat_of(p_tenant);
    return case when v_position > coalesce(v_last, v_round.served_to) then v_position
                when v_last is null then v_round.next_round + dtpg.seat_of(p_tenant)
                else dtpg.round_after(p_queue_id, v_last) + dtpg.seat_of(p_tenant) end;
end $$;

-- Records how far a queue has been served, with what dtpg.next_position would otherwise look up for each item.
create function dtpg.add_round(p_queue_id integer, p_served_to bigint, p_furthest bigint, out added dtpg.rounds)
language plpgsql as $$
begin
    insert into dtpg.rounds (queue_id, served_to, furthest, next_round, tenants_since, has_limits)
    select id, p_served_to, p_furthest, dtpg.round_after(id, p_served_to), tenants_since,
           dtpg.is_gated(history) and exists (select from dtpg.tenant_limits_of(kind, name))
    from dtpg.queues where id = p_queue_id
    returning * into added;
end $$;

-- For a queue's first tenant. The rounds begin just ahead of the work that is there.
create function dtpg.begin_rounds(p_queue_id integer, p_latest dtpg.rounds) returns dtpg.rounds language plpgsql as $$
begin
    perform dtpg.mark_queue(p_queue_id);
    if p_latest.id is null then
        p_latest.served_to := coalesce(
            (select greatest(position - dtpg.round_length(), 0) from dtpg.ready_items(p_queue_id) limit 1),
            nextval('dtpg.positions'));
        p_latest.furthest := p_latest.served_to;
    elsif (select tenants_since is null from dtpg.queues where id = p_queue_id) then
        return p_latest;
    end if;
    return dtpg.add_round(p_queue_id, p_latest.served_to, p_latest.furthest);
end $$;

-- Notes that a queue has tenants. It waits for nobody: if another transaction is doing so and rolls back, the
-- queue's next item does it.
create function dtpg.mark_queue(p_queue_id integer) returns void language plpgsql as $$
begin
    update dtpg.queues
    set tenants_since = coalesce((select position from dtpg.work_items
                                  where queue_id = p_queue_id and worker_id is null and position >= 0
                                  order by position desc limit 1), 0)
    where ctid = (select ctid from dtpg.queues where id = p_queue_id and tenants_since is null for update skip locked);
exception when serialization_failure then
    null;  -- it was marked after a caller's transaction took its snapshot
end $$;

-- The position of an item that should be next if it is given back, and whose own would mean nothing in
-- this queue. Null if neither the queue nor the item has a tenant.
create function dtpg.front_of(p_queue_id integer, p_tenant text) returns bigint language plpgsql stable as $$
begin
    return coalesce((select served_to from dtpg.latest_round(p_queue_id)), case when p_tenant is not null then 0 end);
end $$;

-- The position of a parked item that becomes ready, and its tenant as that queue writes it.
create function dtpg.place_in(p_queue_id integer, inout tenant text, out "position" bigint) language plpgsql as $$
begin
    tenant := coalesce(tenant, (select '' from dtpg.queues where id = p_queue_id and tenants_since is not null));
    position := case when tenant is null then nextval('dtpg.positions') else dtpg.next_position(p_queue_id, tenant) end;
end $$;

-- Moves the queue's round to the claim's last item. That may be backwards, if the item committed late. Once the
-- queue is empty, the round moves to the furthest position ever served, so new items come after the dead rows.
create function dtpg.note_served(p_queue_id integer, inout claim dtpg.claimed) language plpgsql as $$
declare
    v_furthest bigint := greatest(claim.last_position, (select furthest from dtpg.latest_round(p_queue_id)));
begin
    perform dtpg.add_round(
        p_queue_id, case when claim.resume_at is null then v_furthest else claim.last_position end, v_furthest);
    if claim.resume_at is not null then
        claim.resume_at := claim.last_position;  -- another item may have the same
    end if;
end $$;

-- A heartbeat's share. Keeps only the newest row of each queue that exists.
create function dtpg.forget_rounds() returns void language plpgsql as $$
begin
    delete from dtpg.rounds where ctid = any (array(
        select ctid from dtpg.rounds r
        where queue_id > 0 and (id < (select id from dtpg.latest_round(r.queue_id))
                                or not exists (select from dtpg.queues where id = r.queue_id offset 0))
        limit 10000 for update skip locked));
end $$;

-- Reorders the queues of each name that has tenants, since their positions say nothing about each other.
-- Those of one priority go as the worker asked, and it asks last for what it was last served from.
-- One claim in eight puts new instances level with running ones, so that a busy tenant shuts out no other.
create function dtpg.take_turns_among_queues(p_ordered dtpg.queue_cursor[], p_asked dtpg.queue_cursor[])
returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_running_first boolean := random() >= 0.125;
begin
    return array(
        select (id, position)::dtpg.queue_cursor
        from (select *, min(place) over name as name_place, count(tenants_since) over name > 0 as has_tenants
              from dtpg.queues_at(p_ordered) window name as (partition by kind, name)) q
        order by name_place, case when not has_tenants then place end, is_suspect, priority desc,
                 v_running_first and history = 'none',
                 (select min(ordinality) from unnest(p_asked) with ordinality where queue_id = q.id));
end $$;

create function dtpg.tenant_of(p_key bigint) returns text language plpgsql stable strict as $$
begin
    return (select tenant from dtpg._instances where key = p_key);
end $$;

-- Whether tenants' instances are waiting for this worker. If it is full, it then ends its sticky claims.
create function dtpg.do_tenants_wait_for(p_worker dtpg._workers) returns boolean language plpgsql stable as $$
begin
    return exists (
        select from (select distinct on (queue_id) queue_id, served_to from dtpg.rounds
                     order by queue_id desc, id desc) r,
        lateral (select from dtpg.queues
                 where id = r.queue_id and kind = 'orchestration'
                   and dtpg.may_take(p_worker, kind, name, version, history, require) offset 0) q,
        lateral (select from dtpg.ready_items(r.queue_id, r.served_to) limit 1) w);
end $$;
