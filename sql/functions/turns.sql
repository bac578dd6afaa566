-- Commits turns of orchestrations and entities, whose instances the caller has locked.
--
-- A turn counts only if the worker still holds its item and every result that it folded in, which
-- is an activity's result that went straight into the turn and never through the inbox. Nor
-- does it count if it has missed an event: see events.sql.
create function dtpg.commit_turns(p_worker dtpg._workers, p_token bigint, p_turns jsonb, p_has_limits boolean)
returns dtpg.turns_outcome language plpgsql as $$
declare
    v_limited text[];
    v_stale bigint[];
    v_row record;
    v_turn dtpg.committed_turn;
    v_committed bigint[];
    v_spent_items tid[];
    v_started bigint[];
    v_ended bigint[];
    v_to_wake bigint[];
    v_entities bigint[];
    v_readers dtpg.committed_turn[];
    v_callers dtpg.committed_turn[];
    v_actors dtpg.committed_turn[];
    v_has_sends boolean;
    v_outcome dtpg.turns_outcome;
begin
    if p_has_limits then
        v_limited := array(select name from dtpg._limits where kind = 'activity');
    end if;
    if p_turns @? '$[*].looked' then
        v_stale := dtpg.turns_that_missed_events(p_worker.worker_id, p_turns);
    end if;

    -- Rows are found by a probe of their own and changed by ctid. A plain join would leave the
    -- planner free to scan a table that was empty when the plan was made.
    for v_row in
        with moved as (
            update dtpg._instances i
            set status = coalesce(t.status, 'running'), sdk = p_worker.sdk,
                turns = i.turns + (t.events is not null)::integer,
                -- A locked entity skips other senders' messages, and must come back to them.
                read_to = greatest(i.read_to, case when i.locked_by is null then t.read_to end),
                output = t.output, failure = t.failure, rewind = t.rewind,
                custom_status = case when t.custom_status is null then i.custom_status
                                     else nullif(t.custom_status, 'null') end,
                awaited_events = t.awaited_events, unread_events = t.unread_events,
                eager = case when t.sticky and t.actions is null and t.calls @? '$[0].eager'
                             then dtpg.eager_note(p_worker, p_token, v_limited, t.calls) end,
                rejected_endings = null, senders_wait_until = null, stalled_reason = null, updated_at = dtpg.now()
            from jsonb_to_recordset(p_turns) t (
                key bigint, token bigint, number integer, read_to bigint, events text, sticky boolean,
                status dtpg.status, output text, failure text, rewind jsonb, custom_status text,
                awaited_events jsonb, unread_events jsonb, folded jsonb, calls jsonb, actions jsonb),
            lateral (select ctid, worker_id, token from dtpg.work_items
                     where key = t.key and execution = 0 and task = 0 offset 0) own,
            lateral (select ctid, turns, status, read_to, eager, updated_at,
                            case when t.folded is null or t.folded <@ eager then '{}'
                                 else dtpg.folded_items(p_worker.worker_id, key, execution, t.folded, eager)
                            end as folded_items
                     from dtpg._instances where key = t.key offset 0) was
            where i.ctid = was.ctid and own.token = t.token and own.worker_id = p_worker.worker_id
              and coalesce(t.number = was.turns, true) and was.folded_items is not null
              and coalesce(t.key <> all (v_stale), true)
            returning i.key, was.turns as number, t.events, t.sticky, t.status, t.folded, own.ctid as own_item,
                      was.status as old_status, was.eager as old_eager, was.updated_at as since, was.folded_items,
                      (i.key, i.execution, i.kind, i.instance_id, i.priority, i.locked_by, was.read_to, t.read_to,
                       case when i.eager is null then t.calls end, t.actions)::dtpg.committed_turn as turn,
                      -- It came while the turn ran, and whoever delivered it found the item taken.
                      t.status is null and exists (
                          select from dtpg.inbox where key = t.key and id > greatest(t.read_to, was.read_to)
                          offset 0) as has_mail),
        recorded as (
            insert into dtpg.history (key, turn, events) select key, number, events from moved where events is not null)
        select key, turn, sticky, status, old_status, own_item, folded, folded_items, old_eager, since, has_mail from moved
    loop
        v_committed := v_committed || v_row.key;
        v_turn := v_row.turn;
        if v_row.old_eager is not null and (v_row.folded <@ v_row.old_eager) is not true then
            perform dtpg.add_eager_item(v_turn.key, v_turn.execution, v_turn.priority, v_row.old_eager, v_row.since)
            where not exists (select from jsonb_array_elements(v_row.folded) f where v_row.old_eager -> 0 @> f);
        end if;
        if v_row.folded_items <> '{}' then
            v_spent_items := v_spent_items || v_row.folded_items;
        end if;
        if v_turn.read_to > v_turn.read_from then
            v_readers := v_readers || v_turn;
        end if;
        if v_turn.calls is not null then
            v_callers := v_callers || v_turn;
        end if;
        if v_turn.actions is not null then
            v_actors := v_actors || v_turn;
        end if;
        if v_row.old_status = 'pending' then
            v_started := v_started || v_row.key;
        end if;
        if v_row.sticky then
            if v_row.has_mail or v_turn.actions is not null then
                v_outcome.with_mail := v_outcome.with_mail || v_row.key;
            end if;
            continue;
        end if;
        v_spent_items := v_spent_items || v_row.own_item;
        if v_row.status is not null then
            v_ended := v_ended || v_row.key;
        elsif v_turn.kind = 'entity' then
            v_entities := v_entities || v_row.key;
        elsif v_row.has_mail then
            v_to_wake := v_to_wake || v_row.key;
        end if;
    end loop;

    if cardinality(v_committed) is distinct from jsonb_array_length(p_turns) then
        v_outcome.rejected := (select json_agg(json_build_array(key, token))
                               from jsonb_to_recordset(p_turns) t (key bigint, token bigint)
                               where coalesce(key <> all (v_committed), true));
    end if;
    if v_spent_items is not null then
        delete from dtpg.work_items where ctid = any (v_spent_items);
    end if;
    if v_readers is not null then
        perform dtpg.delete_read_mail(v_readers);
    end if;
    if v_callers is not null then
        v_outcome := dtpg.schedule_activities(p_worker, p_token, v_limited, v_callers, v_outcome);
    end if;
    if v_started is not null then
        perform dtpg.announce_instances('dtpg_started', v_started);
    end if;
    if v_actors is not null then
        v_outcome.ready := v_outcome.ready || dtpg.apply_actions(v_actors);
    end if;
    if v_ended is not null then
        v_has_sends := dtpg.end_instances(v_ended);
    end if;
    if v_to_wake is not null then
        v_outcome.ready := v_outcome.ready || dtpg.wake(v_to_wake);
    end if;
    if v_entities is not null then
        v_outcome.ready := v_outcome.ready || dtpg.wake_entities(v_entities);
    end if;
    if v_has_sends or v_actors is not null or v_entities is not null then
        v_outcome.ready := v_outcome.ready || (dtpg.relay()).ready;
        v_outcome.needs_maintenance := true;
    end if;
    return v_outcome;
end $$;

-- The work items of a turn's folded results, or null if the worker has lost any of them.
create function dtpg.folded_items(p_worker_id integer, p_key bigint, p_execution integer, p_folded jsonb, p_eager jsonb)
returns tid[] language plpgsql stable as $$
begin
    return (select case when count(w.ctid) = count(*) then coalesce(array_agg(w.ctid), '{}') end
            from jsonb_to_recordset(p_folded) f (task integer, token bigint)
            left join lateral (select ctid, worker_id, token from dtpg.work_items
                               where key = p_key and execution = p_execution and task = f.task offset 0) w
                on w.token = f.token and w.worker_id = p_worker_id
            where (f.task, f.token) is distinct from ((p_eager #> '{0,task}')::integer, (p_eager #> '{0,token}')::bigint));
end $$;

-- Makes the work items of the activities that these turns call, and adds that to the outcome.
create function dtpg.schedule_activities(
    p_worker dtpg._workers, p_token bigint, p_limited text[], p_turns dtpg.committed_turn[],
    inout outcome dtpg.turns_outcome
) language plpgsql as $$
begin
    with asked as materialized (
        select t.key, t.execution, c.task, c.name, c.version, c.input, c.options,
               coalesce(c.priority, t.priority) as priority, c.eager as wants_eager,
               c.eager and dtpg.may_run_eagerly(p_worker, p_limited, c.name, c.version) as is_eager
        from unnest(p_turns) t, jsonb_to_recordset(t.calls) c (
            task integer, name text, version text, input text, priority smallint, options jsonb, eager boolean)),
    made as (
        insert into dtpg.work_items
            (key, execution, task, queue_id, position, input, bytes, options, created_at, ready_at,
             worker_id, token, due_at)
        select key, execution, task,
               coalesce((select * from dtpg.find_queue('activity', name, version, priority)),
                        dtpg.queue_for('activity', name, version, priority)),
               nextval('dtpg.positions'), input, dtpg.size(input), options, dtpg.now(), dtpg.now(),
               case when is_eager then p_worker.worker_id end, case when is_eager then p_token end,
               dtpg.after(options -> case when is_eager then 'timeout' else 'start_timeout' end)
        from asked
        returning queue_id, position, worker_id, due_at)
    select dtpg.earliest(array_agg((queue_id, position)::dtpg.queue_cursor) filter (where worker_id is null)),
           count(due_at) > 0,
           (select json_agg(json_build_array(key, task)) from asked where wants_eager and not is_eager)
    into outcome.ready, outcome.needs_maintenance, outcome.refused from made;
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
