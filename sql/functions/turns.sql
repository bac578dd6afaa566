-- Commits turns of orchestrations and entities, whose instances the caller has locked.
--
-- A turn counts only if the worker still holds its item and every result that it folded in, which
-- is an activity's result that went straight into the turn and never through the inbox. Nor
-- does it count if it has missed an event: see events.sql.
create function dtpg.commit_turns(
    p_lease dtpg._workers, p_token bigint, p_turns jsonb, p_folded jsonb, p_has_limits boolean,
    out heads dtpg.head[],
    out rejected json,       -- [key, token] of the turns that did not count
    out refused json,        -- [key, task] of activities that the worker asked to keep and may not
    out held bigint[],       -- instances that stay with the worker, and have mail
    out has_chores boolean
) language plpgsql as $$
declare
    v_limited text[] := '{}';
    v_folded_items tid[];
    v_own_items tid[];
    v_stale bigint[] := '{}';
    v_started bigint[];
    v_ended bigint[];
    v_with_mail bigint[];
    v_entities bigint[];
    v_actions dtpg.turn_actions[];
    v_has_sends boolean := false;
begin
    if p_has_limits then
        v_limited := array(select name from dtpg._limits where kind = 'activity');
    end if;
    if p_folded is not null then
        v_folded_items := array(select c.item from dtpg.valid_claims(p_lease.worker_id, p_folded) c);
        if cardinality(v_folded_items) < jsonb_array_length(p_folded) then
            v_stale := array(
                select (f -> 'key')::bigint from jsonb_array_elements(p_folded) f
                except all
                select c.key from dtpg.valid_claims(p_lease.worker_id, p_folded) c);
        end if;
    end if;

    if p_turns @? '$[*].looked' then
        v_stale := v_stale || dtpg.turns_that_missed_events(p_lease.worker_id, p_turns);
    end if;

    -- Rows are found by a probe of their own and changed by ctid. A plain join would leave the
    -- planner free to scan a table that was empty when the plan was made.
    with reported as materialized (
        select t.*, o.*, w.ctid as item,
               coalesce(w.token = t.token and w.worker_id = p_lease.worker_id, false)
                   and coalesce(t.number = o.turns, true) and t.key <> all (v_stale) as valid,
               -- It came while the turn ran, and whoever delivered it found the item taken.
               t.status is null and exists (
                   select from dtpg.inbox where key = t.key and id > greatest(t.read_to, o.old_read_to)
                   offset 0) as has_mail
        from jsonb_to_recordset(p_turns) t (
            key bigint, token bigint, number integer, read_to bigint, events text, keep boolean,
            status dtpg.status, output text, failure text, rewind jsonb, custom_status text,
            awaited_events jsonb, unread_events jsonb, calls jsonb, actions jsonb)
        left join lateral (select ctid, worker_id, token from dtpg.work_items
                           where key = t.key and execution = 0 and task = 0 offset 0) w on true
        left join lateral (select ctid as instance, kind, instance_id, execution, turns, priority,
                                  locked_by, status as old_status, read_to as old_read_to
                           from dtpg._instances where key = t.key offset 0) o on true),
    turn as not materialized (select * from reported where valid),
    recorded as (
        insert into dtpg.history (key, turn, events)
        select key, turns, events from turn where events is not null),
    consumed as (
        delete from dtpg.inbox where ctid = any (array(
            select i.ctid from turn t, lateral (
                select ctid from dtpg.inbox
                where key = t.key and id > t.old_read_to and id <= t.read_to
                  and dtpg.is_admitted(sender_key, t.locked_by) offset 0) i
            where t.read_to > t.old_read_to))),
    moved as (
        update dtpg._instances o
        set status = coalesce(t.status, 'running'), sdk = p_lease.sdk,
            turns = o.turns + (t.events is not null)::integer,
            -- A locked entity skips other senders' messages, and must come back to them.
            read_to = greatest(o.read_to, case when o.locked_by is null then t.read_to end),
            output = t.output, failure = t.failure, rewind = t.rewind,
            custom_status = case when t.custom_status is null then o.custom_status
                                 else nullif(t.custom_status, 'null') end,
            awaited_events = t.awaited_events, unread_events = t.unread_events,
            rejected_endings = null, senders_wait_until = null,
            stalled_reason = null, updated_at = dtpg.now()
        from turn t where o.ctid = t.instance),
    asked as materialized (
        select t.key, t.execution, c.task, c.name, c.version, c.input, c.options,
               coalesce(c.priority, t.priority) as priority, c.mine,
               c.mine and dtpg.declares(p_lease.filters, 'activity', c.name, c.version)
                   and c.name <> all (v_limited) as kept
        from turn t, jsonb_to_recordset(t.calls) c (
            task integer, name text, version text, input text, priority smallint, options jsonb,
            mine boolean)),
    scheduled as (
        insert into dtpg.work_items
            (key, execution, task, kind, name, version, priority, position, input, bytes, options,
             created_at, ready_at, worker_id, token, due_at)
        select key, execution, task, 'activity', name, version, priority,
               dtpg.next_position(priority, 0), input, dtpg.size(input), options,
               dtpg.now(), dtpg.now(),
               case when kept then p_lease.worker_id end, case when kept then p_token end,
               dtpg.after(options -> case when kept then 'timeout' else 'start_timeout' end)
        from asked
        returning kind, name, version, position, worker_id)
    select dtpg.earliest(array(select (kind, name, version, position)::dtpg.head from scheduled
                               where worker_id is null)),
           (select json_agg(json_build_array(key, task)) from asked where mine and not kept),
           exists (select from asked where options ?| array['timeout', 'start_timeout']),
           json_agg(json_build_array(key, token)) filter (where not valid),
           coalesce(array_agg(key) filter (where not valid), '{}'),
           coalesce(array_agg(key) filter (where valid and keep and (has_mail or actions is not null)), '{}'),
           array_agg(item) filter (where valid and keep is not true),
           array_agg(key) filter (where valid and old_status = 'pending'),
           array_agg(key) filter (where valid and status is not null),
           array_agg(key) filter (
               where valid and keep is not true and has_mail and kind = 'orchestration'),
           array_agg(key) filter (where valid and kind = 'entity'),
           array_agg((key, execution, kind, instance_id, priority, actions)::dtpg.turn_actions)
               filter (where valid and actions is not null)
    into heads, refused, has_chores, rejected, v_stale, held, v_own_items, v_started, v_ended,
         v_with_mail, v_entities, v_actions
    from reported;

    if v_own_items is not null or v_folded_items is not null then
        -- A result that was folded into a rejected turn stays, to be reported by itself.
        delete from dtpg.work_items
        where ctid = any (v_own_items || v_folded_items) and (task = 0 or key <> all (v_stale));
    end if;
    if v_started is not null then
        perform dtpg.announce_instances('dtpg_started', v_started);
    end if;
    if v_actions is not null then
        heads := heads || dtpg.apply_actions(v_actions);
    end if;
    if v_ended is not null then
        v_has_sends := dtpg.end_instances(v_ended);
    end if;
    if v_with_mail is not null then
        heads := heads || dtpg.wake(v_with_mail);
    end if;
    if v_entities is not null then
        heads := heads || dtpg.wake_entities(v_entities);
    end if;
    if v_has_sends or v_actions is not null or v_entities is not null then
        heads := heads || (dtpg.relay()).heads;
        has_chores := true;
    end if;
end $$;

-- Parks instances whose code no longer matches their history. They stay Running, and are tried
-- again with backoff and whenever a worker for their name registers.
create function dtpg.record_stalls(p_worker_id integer, p_stalls jsonb) returns void
language plpgsql as $$
declare
    v_claim record;
begin
    for v_claim in select * from dtpg.valid_claims(p_worker_id, p_stalls) c where c.task = 0 loop
        update dtpg.work_items
        set worker_id = null, token = null, position = null, attempt = attempt + 1,
            due_at = dtpg.now() + make_interval(secs => least(2 ^ least(attempt, 9), 300))
        where ctid = v_claim.item;
        update dtpg._instances set stalled_reason = v_claim.payload, updated_at = dtpg.now()
        where key = v_claim.key;
    end loop;
end $$;
