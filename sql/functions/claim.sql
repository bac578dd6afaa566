-- Claims up to p_slots items of one queue, from the cursor on. Starting there, and not at the queue's
-- first index entry, steps over the dead rows that an old snapshot keeps from vacuum.
-- With p_largest, it passes over items that would bring the worker more bytes than that.
-- With p_only, it takes no other items.
create function dtpg.claim_from(
    p_worker_id integer, p_token bigint, p_cursor dtpg.queue_cursor, p_slots integer, p_bytes bigint,
    p_largest integer, p_only tid[] default null
) returns dtpg.claimed language plpgsql as $$
declare
    v_claim dtpg.claimed;
    v_items tid[];
    v_sizes integer[];
    v_count integer;
begin
    select array_agg(w.ctid), array_agg(w.bytes), sum(w.bytes) into v_items, v_sizes, v_claim.bytes
    from (select ctid, bytes from dtpg.work_items
          where queue_id = p_cursor.queue_id and worker_id is null and position >= p_cursor.position
            and dtpg.is_claimable(key, task, due_at, bytes, p_largest) and (p_only is null or ctid = any (p_only)) is true
          order by position limit p_slots
          for update skip locked) w;
    if v_items is null then
        return dtpg.nothing_claimed();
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
        returning w.key, w.position, w.due_at, w.deaths,
                  w.task = 0 and exists (select from dtpg.inbox where key = w.key offset 0) as has_mail, (
            select case  -- `Invocation` and `ClaimedTurn` of dtpg/model/exchange.py
                when w.task <> 0 then json_build_array(
                    w.key, w.execution, w.task, coalesce(i.former_id, i.instance_id),
                    i.request_id, i.trace, w.input, w.attempt, w.heartbeat, w.cancelled, w.options -> 'context',
                    nullif(w.tenant, ''))
                else json_build_array(
                    w.key, i.execution, i.turns, i.rewinds, i.instance_id, i.request_id, i.trace, i.parent_id,
                    case when i.kind = 'entity' then i.output when i.turns = 0 then i.input end, i.tenant)
            end from dtpg._instances i where i.key = w.key) as item)
    select coalesce(json_agg(item) filter (where item is not null), '[]'), array_agg(key),
           count(due_at) > 0, max(deaths), array_agg(key) filter (where has_mail),
           case when v_count = p_slots or v_count < cardinality(v_items) then max(position) + 1 end, max(position)
    into v_claim.items, v_claim.keys, v_claim.has_deadlines, v_claim.deaths, v_claim.with_mail, v_claim.resume_at,
         v_claim.last_position
    from taken;
    return v_claim;
end $$;

create function dtpg.is_claimable(p_key bigint, p_task integer, p_due_at timestamptz, p_bytes integer, p_largest integer)
returns boolean language sql stable as $$
    select coalesce(p_due_at > dtpg.now(), true)  -- else its wait for a worker has timed out
       and (p_largest is null or p_bytes <= p_largest and (p_task <> 0 or dtpg.has_little_to_read(p_key, p_largest)))
$$;

create function dtpg.nothing_claimed(p_resume_at bigint default null) returns dtpg.claimed
language sql immutable as $$ select ('[]', '{}', 0, false, p_resume_at, null, 0, null, null)::dtpg.claimed $$;

-- Whether an instance's input, history and mail are that small. No large payload is read to find out.
create function dtpg.has_little_to_read(p_key bigint, p_bytes integer) returns boolean
language plpgsql stable as $$
begin
    return not exists (
        select from (
            select sum(bytes) over (rows unbounded preceding) as total
            from (select dtpg.full_size(input) as bytes from dtpg._instances where key = p_key
                  union all
                  (select dtpg.full_size(payload) from dtpg.inbox where key = p_key order by id limit 1000)
                  union all
                  select case when dtpg.size(events) > p_bytes then dtpg.size(events)
                              when dtpg.references_in(events) = '{}' then dtpg.size(events)
                              else p_bytes + 1 end
                  from dtpg.history where key = p_key) parts) running
        where total > p_bytes);
end $$;

-- Of these queues, those that the worker may take from, in the order in which they are served: by
-- kind, by name as asked, by priority, and running instances before new ones. Suspects come last.
-- `names_left` counts, for each, its own name and the later ones of its kind.
create function dtpg.serving_order(
    p_worker dtpg._workers, inout cursors dtpg.queue_cursor[], out names_left integer[]
) language plpgsql as $$
declare
    v_ordered dtpg.queue_cursor[];
    v_has_tenants boolean;
begin
    select coalesce(array_agg((id, position)::dtpg.queue_cursor), '{}'), array_agg(names), count(tenants_since) > 0
    into v_ordered, names_left, v_has_tenants
    from (select id, position, tenants_since, dense_rank() over (partition by kind order by name_place desc) as names
          from (select distinct on (id) *, min(place) over (partition by kind, name) as name_place
                from dtpg.queues_at(cursors) where dtpg.may_take(p_worker, kind, name, version, history, require)
                order by id, position) q
          order by kind, name_place, is_suspect, priority desc, history = 'none', position) ordered;
    cursors := case when v_has_tenants then dtpg.take_turns_among_queues(v_ordered, cursors) else v_ordered end;
end $$;

-- How many items a name may claim with its share of the slots. It gets no more slots than any of
-- its groups has left, and a batch activity puts many items in each.
create function dtpg.items_that_fit(p_slots jsonb, p_kind dtpg.kind, p_name text, p_share integer)
returns integer language plpgsql immutable as $$
declare
    v_batch jsonb := p_slots -> 'batches' -> p_name;
begin
    if p_kind <> 'activity' then
        return p_share;
    end if;
    select greatest(least(p_share, min((g -> 'slots')::integer)), 0) into p_share
    from jsonb_array_elements(p_slots -> 'groups') g where g -> 'names' ? p_name;
    return coalesce(
        least(p_share * (v_batch -> 'size')::bigint + (v_batch -> 'spare')::bigint, (v_batch -> 'most')::bigint),
        p_share);
end $$;

-- The slots that so many items of a name have used, and what that leaves.
create function dtpg.use_slots(
    inout slots jsonb, p_kind dtpg.kind, p_name text, p_items integer, out used integer
) language plpgsql immutable as $$
declare
    v_size integer := slots -> 'batches' -> p_name -> 'size';
    v_spare integer := slots -> 'batches' -> p_name -> 'spare';
begin
    used := p_items;
    if p_kind <> 'activity' then
        return;
    elsif v_size is not null then
        used := ceil(greatest(p_items - v_spare, 0)::float8 / v_size);
        slots := jsonb_set(slots, array['batches', p_name, 'spare'], to_jsonb(v_spare + used * v_size - p_items));
    end if;
    slots := jsonb_set(slots, '{groups}', (
        select coalesce(jsonb_agg(case when g -> 'names' ? p_name
            then jsonb_set(g, '{slots}', to_jsonb((g -> 'slots')::integer - used)) else g end), '[]')
        from jsonb_array_elements(slots -> 'groups') g));
end $$;

-- Shares a worker's free slots among the names of these queues. p_slots is `Slots` of
-- dtpg/model/exchange.py.
create function dtpg.claim(
    p_worker dtpg._workers, p_token bigint, p_cursors dtpg.queue_cursor[], p_slots jsonb
) returns dtpg.claims_outcome language plpgsql as $$
declare
    v_outcome dtpg.claims_outcome;
    v_names_left integer[];
    v_queue dtpg.queues;
    v_cursor dtpg.queue_cursor;
    v_claim dtpg.claimed;
    v_kind dtpg.kind;
    v_name text;
    v_free integer;
    v_share integer;
    v_slots integer;
    v_taken integer;
    v_is_new boolean;
    v_starts integer := p_slots -> 'starts';
    v_bytes bigint;
    v_largest integer;
    v_is_checked boolean := cardinality(p_cursors) > 1;  -- by dtpg.serving_order, which one queue is spared
begin
    if v_is_checked then
        select * into p_cursors, v_names_left from dtpg.serving_order(p_worker, p_cursors);
    end if;
    for v_place in 1 .. cardinality(p_cursors) loop
        v_cursor := p_cursors[v_place];
        select * into v_queue from dtpg.queues
        where id = v_cursor.queue_id
          and (v_is_checked or dtpg.may_take(p_worker, kind, name, version, history, require));
        continue when not found;
        if v_queue.kind is distinct from v_kind then
            v_kind := v_queue.kind;
            v_free := coalesce((p_slots -> v_kind::text)::integer, 0);
            v_name := null;
            -- For each kind anew, or large inputs of new instances would keep activities waiting.
            v_bytes := least(dtpg.batch_bytes(), (p_slots -> 'bytes')::bigint);
            v_largest := p_slots -> 'largest' -> v_kind::text;
        end if;
        if v_queue.name is distinct from v_name then
            v_name := v_queue.name;
            v_share := ceil(v_free::float8 / coalesce(v_names_left[v_place], 1));
            if p_slots ?| '{groups, batches}' then
                v_share := dtpg.items_that_fit(p_slots, v_kind, v_name, v_share);
            end if;
        end if;
        v_is_new := dtpg.is_new(v_kind, v_queue.history);
        v_slots := least(v_share, case when v_is_new then v_starts end);

        if v_slots <= 0 or v_bytes <= 0 then
            v_claim := dtpg.nothing_claimed(v_cursor.position);
        elsif p_worker.has_limits then
            v_claim := dtpg.claim_within_limit(
                p_worker.worker_id, p_token, v_queue, v_cursor, v_slots, v_bytes, v_largest);
        else
            v_claim := dtpg.claim_from(p_worker.worker_id, p_token, v_cursor, v_slots, v_bytes, v_largest);
        end if;
        if v_queue.tenants_since is not null and v_claim.last_position is not null then
            v_claim := dtpg.note_served(v_queue.id, v_claim);
        end if;
        v_outcome.claims := v_outcome.claims || json_build_array(
            dtpg.describe_cursor(v_queue.id, v_cursor.position, v_kind, v_name, v_is_new, v_queue.is_suspect),
            v_queue.version, v_claim.resume_at, v_claim.items, v_claim.deaths);
        v_outcome.limited_for := least(v_outcome.limited_for, v_claim.limited_for);
        if v_claim.resume_at is null and v_largest is null then  -- else large items may be left
            v_outcome.drained := v_outcome.drained || v_queue.id;
        end if;

        v_taken := cardinality(v_claim.keys);
        continue when v_taken = 0;
        v_outcome.has_deadlines := v_outcome.has_deadlines or v_claim.has_deadlines;
        -- Their code runs on through a crash, after which a lost claim's token could be given out again.
        v_outcome.must_be_durable := v_outcome.must_be_durable or v_kind in ('activity', 'entity');
        if v_kind <> 'activity' then
            -- An entity may have signals that waited for this worker, which are not in its inbox.
            v_outcome.with_mail := v_outcome.with_mail
                || case when v_kind = 'entity' then v_claim.keys else v_claim.with_mail end;
        end if;
        exit when v_place = cardinality(p_cursors);  -- spares the last queue these sums
        v_share := v_share - v_taken;
        v_bytes := v_bytes - v_claim.bytes;
        v_starts := v_starts - v_taken * v_is_new::integer;
        if p_slots ?| '{groups, batches}' then
            select * into p_slots, v_taken from dtpg.use_slots(p_slots, v_kind, v_name, v_taken);
        end if;
        v_free := v_free - v_taken;
    end loop;
    return v_outcome;
end $$;

-- `Cursor` of dtpg/model/exchange.py.
create function dtpg.describe_cursor(
    p_queue_id integer, p_position bigint, p_kind dtpg.kind, p_name text, p_is_new boolean, p_is_suspect boolean
) returns json language sql stable as $$
    select json_build_array(p_queue_id, p_position, p_kind, p_name, p_is_new, p_is_suspect)
$$;
