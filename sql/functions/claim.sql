-- Claims up to p_slots items of one queue, from p_head on. Starting there, and not at the queue's
-- first index entry, steps over the dead rows that an old snapshot keeps from vacuum.
-- With p_largest, it passes over items that would bring the worker more bytes than that.
create function dtpg.claim_from(
    p_worker_id integer, p_token bigint, p_head dtpg.head, p_slots integer, p_bytes bigint,
    p_largest integer
) returns dtpg.claimed language plpgsql as $$
declare
    v_claim dtpg.claimed;
    v_items tid[];
    v_sizes integer[];
    v_count integer;
begin
    select array_agg(w.ctid), array_agg(w.bytes), sum(w.bytes) into v_items, v_sizes, v_claim.bytes
    from (select ctid, bytes from dtpg.work_items
          where kind = p_head.kind and name = p_head.name and version = p_head.version
            and worker_id is null
            and position >= p_head.position and position < dtpg.queue_end(p_head.position)
            and coalesce(due_at > dtpg.now(), true)  -- else its wait for a worker has timed out
            and (p_largest is null
                 or bytes <= p_largest and (task <> 0 or dtpg.has_little_to_read(key, p_largest)))
          order by position limit p_slots
          for update skip locked) w;
    if v_items is null then
        return ('[]', '{}', 0, false, null, null, 0)::dtpg.claimed;
    end if;
    -- Items are taken until the bytes are used up, so the last may go past them.
    v_count := cardinality(v_items);
    while v_claim.bytes - v_sizes[v_count] >= p_bytes loop
        v_claim.bytes := v_claim.bytes - v_sizes[v_count];
        v_count := v_count - 1;
    end loop;

    with taken as (
        update dtpg.work_items w
        set worker_id = p_worker_id, token = p_token, ready_at = dtpg.now(),
            due_at = dtpg.after(w.options -> 'timeout')
        where w.ctid = any (v_items[:v_count])
        returning w.key, w.position, w.due_at, w.deaths, (
            select case
                when w.task <> 0 then json_build_array(
                    w.position, w.key, w.execution, w.task, coalesce(o.former_id, o.instance_id),
                    o.request_id, o.trace, w.input, w.attempt, w.heartbeat, w.cancelled, w.options -> 'context')
                else json_build_array(
                    w.position, w.key, o.execution, o.turns, o.rewinds, o.instance_id, o.request_id,
                    o.trace, o.parent_id,
                    case when o.kind = 'entity' then o.output when o.turns = 0 then o.input end)
            end from dtpg._instances o where o.key = w.key) as item)
    select coalesce(json_agg(item) filter (where item is not null), '[]'), array_agg(key),
           count(due_at) > 0, max(deaths),
           case when v_count = p_slots or v_count < cardinality(v_items) then max(position) + 1 end
    into v_claim.items, v_claim.keys, v_claim.has_deadlines, v_claim.deaths, v_claim.resume_at
    from taken;
    return v_claim;
end $$;

-- Whether an instance's input, history and mail are that small. No payload is read to find out.
create function dtpg.has_little_to_read(p_key bigint, p_bytes integer) returns boolean
language plpgsql stable as $$
begin
    return not exists (
        select from (
            select sum(bytes) over (rows unbounded preceding) as total
            from (select dtpg.size(input) as bytes from dtpg._instances where key = p_key
                  union all
                  (select dtpg.size(payload) from dtpg.inbox where key = p_key order by id limit 1000)
                  union all
                  select dtpg.size(events) from dtpg.history where key = p_key) parts) running
        where total > p_bytes);
end $$;

-- Puts queues in the order in which they are served: by kind, then by name as asked, then the lowest
-- position first. `names_left` counts, for each, its own name and the later ones of its kind.
create function dtpg.serving_order(inout heads dtpg.head[], out names_left integer[])
language plpgsql as $$
begin
    select array_agg(head), array_agg(names) into heads, names_left from (
        select q.head, dense_rank() over (partition by (q.head).kind order by q.turn desc) as names
        from (select (w.kind, w.name, w.version, min(w.position))::dtpg.head as head,
                     min(min(w.ordinality)) over (partition by w.kind, w.name) as turn
              from unnest(heads) with ordinality w
              group by w.kind, w.name, w.version, dtpg.queue_end(w.position)) q
        order by (q.head).kind, q.turn, (q.head).position) ordered;
end $$;

-- Shares a worker's free slots among the names of these queues, which it may claim from.
-- p_slots is `Slots` of dtpg/model/exchange.py.
create function dtpg.claim(
    p_lease dtpg._workers, p_token bigint, p_heads dtpg.head[], p_slots jsonb, p_has_limits boolean,
    out claims json[],           -- a queue each: [kind, name, version, position, resume_at, items, deaths]
    out turn_keys bigint[],
    out has_deadlines boolean,
    out unfinished dtpg.head[],  -- the queues that may have more
    out limited_for float8       -- seconds until a limit that held something back may allow more
) language plpgsql as $$
declare
    v_order record;
    v_names_left integer[];
    v_head dtpg.head;
    v_claim dtpg.claimed;
    v_kind dtpg.kind;
    v_name text;
    v_free integer;
    v_share integer;
    v_slots integer;
    v_taken integer;
    v_starts integer := p_slots -> 'starts';
    v_transactions integer := p_slots -> 'transactions';
    v_is_transactional boolean;
    v_bytes bigint;
    v_largest integer;
begin
    has_deadlines := false;
    if cardinality(p_heads) > 1 then
        v_order := dtpg.serving_order(p_heads);
        p_heads := v_order.heads;
        v_names_left := v_order.names_left;
    end if;
    for v_place in 1 .. cardinality(p_heads) loop
        v_head := p_heads[v_place];
        if v_head.kind is distinct from v_kind then
            v_kind := v_head.kind;
            v_free := coalesce((p_slots -> v_kind::text)::integer, 0);
            v_name := null;
            -- For each kind anew, or large inputs of new instances would keep activities waiting.
            v_bytes := least(dtpg.batch_bytes(), (p_slots -> 'bytes')::bigint);
            v_largest := p_slots -> 'largest' -> v_kind::text;
        end if;
        if v_head.name is distinct from v_name then
            v_name := v_head.name;
            v_share := least(ceil(v_free::float8 / coalesce(v_names_left[v_place], 1)),
                             case when v_kind = 'activity' then (p_slots -> 'by_name' -> v_name)::integer end);
            v_is_transactional := v_kind = 'activity' and p_slots -> 'transactional' ? v_name;
        end if;
        v_slots := least(v_share, case when dtpg.is_new(v_head.position) then v_starts
                                       when v_is_transactional then v_transactions end);
        if v_slots <= 0 or v_bytes <= 0 then
            unfinished := unfinished || v_head;
            claims := claims || json_build_array(
                v_kind, v_name, v_head.version, v_head.position, v_head.position, '[]'::json);
            continue;
        end if;

        if p_has_limits and dtpg.is_gated(v_kind, v_head.position) then
            v_claim := dtpg.claim_within_limit(p_lease.worker_id, p_token, v_head, v_slots, v_bytes, v_largest);
        else
            v_claim := dtpg.claim_from(p_lease.worker_id, p_token, v_head, v_slots, v_bytes, v_largest);
        end if;

        if p_has_limits and v_kind = 'orchestration' then
            perform dtpg.admit(v_name, v_claim.keys);
        end if;

        v_taken := cardinality(v_claim.keys);
        v_free := v_free - v_taken;
        v_share := v_share - v_taken;
        v_bytes := v_bytes - v_claim.bytes;
        limited_for := least(limited_for, v_claim.limited_for);
        has_deadlines := has_deadlines or v_claim.has_deadlines;
        if dtpg.is_new(v_head.position) then
            v_starts := v_starts - v_taken;
        elsif v_is_transactional then
            v_transactions := v_transactions - v_taken;
        end if;
        if v_kind <> 'activity' then
            turn_keys := turn_keys || v_claim.keys;
        end if;
        if v_claim.resume_at is not null or v_largest is not null then
            unfinished := unfinished || v_head;
        end if;
        claims := claims || json_build_array(
            v_kind, v_name, v_head.version, v_head.position, v_claim.resume_at, v_claim.items, v_claim.deaths);
    end loop;
end $$;

-- A queue that its limit holds back is reported as having no more: see dtpg.limited_heads.
create function dtpg.claim_within_limit(
    p_worker_id integer, p_token bigint, p_head dtpg.head, p_slots integer, p_bytes bigint,
    p_largest integer
) returns dtpg.claimed language plpgsql as $$
declare
    v_room integer;
    v_claim dtpg.claimed := ('[]', '{}', 0, false, p_head.position, null, 0);
begin
    if not exists (select from dtpg._limits where kind = p_head.kind and name = p_head.name) then
        return dtpg.claim_from(p_worker_id, p_token, p_head, p_slots, p_bytes, p_largest);
    end if;
    v_room := dtpg.enter_limit(p_head.kind, p_head.name);
    if v_room is null then
        return v_claim;  -- to be asked for again: the other claim cannot see a slot that this call frees
    elsif v_room > 0 then
        v_claim := dtpg.claim_from(p_worker_id, p_token, p_head, least(p_slots, v_room), p_bytes, p_largest);
    end if;
    v_claim.limited_for := dtpg.charge_limit(p_head.kind, p_head.name, v_claim.keys);
    if cardinality(v_claim.keys) = v_room then
        v_claim.resume_at := null;
        -- One more look, soon: a call that is freeing a slot just now may not have seen this work.
        v_claim.limited_for := coalesce(v_claim.limited_for, 0.05);
    end if;
    return v_claim;
end $$;

-- History from a given turn on, for each {key, execution, turn}, as much as fits one reply.
-- Turn -1 is the input. It takes no lock, so a slow reader holds up nobody.
create function dtpg.read_histories(p_wanted jsonb)
returns table (key bigint, turn integer, events text) language plpgsql security definer as $$
begin
    return query
    select h.key, h.turn, h.events from (
        select w.key, h.turn, h.events,
               sum(dtpg.size(h.events)) over (rows unbounded preceding) - dtpg.size(h.events) as before
        from jsonb_to_recordset(p_wanted) w (key bigint, execution integer, turn integer),
        lateral (select o.input from dtpg._instances o
                 where o.key = w.key and o.execution = w.execution offset 0) o,
        lateral (select -1 as turn, o.input as events where w.turn < 0
                 union all
                 (select h.turn, h.events from dtpg.history h
                  where h.key = w.key and h.turn >= w.turn order by h.turn)
                 offset 0) h
        limit 20000) h
    where h.before < dtpg.batch_bytes();
end $$;
