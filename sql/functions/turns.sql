-- Commits turns of orchestrations and entities, whose instances the caller has locked.
--
-- A turn counts only if the worker still holds its item and every result that it folded in, which
-- is an activity's result that went straight into the turn and never through the inbox. p_folded
-- has those that have work items. Nor does a turn count if it has missed an event: see events.sql.
create function dtpg.commit_turns(
    p_worker dtpg._workers, p_token bigint, p_turns dtpg.turn[], p_folded dtpg.report[], p_looked jsonb
) returns dtpg.turns_outcome language plpgsql as $$
declare
    v_stale bigint[] := '{}';
    v_folded_items tid[];
    v_done record;
    v_has_sends boolean;
    v_outcome dtpg.turns_outcome;
begin
    if p_folded is not null then
        v_folded_items := array(select item from dtpg.valid_claims(p_worker.worker_id, p_folded));
        if cardinality(v_folded_items) < cardinality(p_folded) then
            v_stale := array(select key from unnest(p_folded)
                             except all select key from dtpg.valid_claims(p_worker.worker_id, p_folded));
        end if;
    end if;
    if p_looked is not null then
        v_stale := v_stale || dtpg.turns_that_missed_events(p_worker.worker_id, p_looked);
    end if;

    -- Rows are found by a probe of their own and changed by ctid. A plain join would leave the
    -- planner free to scan a table that was empty when the plan was made.
    with moved as (
        update dtpg._instances i
        set status = coalesce(t.status, 'running'), sdk = p_worker.sdk,
            turns = i.turns + (t.events is not null)::integer,
            -- A locked entity skips other senders' messages, and must come back to them.
            read_to = greatest(i.read_to, case when i.locked_by is null then t.read_to end),
            output = t.output, failure = t.failure, rewind = t.rewind,
            custom_status = nullif(coalesce(t.custom_status, i.custom_status), 'null'),
            awaited_events = t.awaited_events, unread_events = t.unread_events,
            eager = was.next_eager, eager_token = case when (was.next_eager).eager then p_token end,
            eager_worker_id = case when (was.next_eager).eager then p_worker.worker_id end,
            rejected_endings = null, senders_wait_until = null, stalled_reason = null, updated_at = dtpg.now()
        from unnest(p_turns) t,
        lateral (select ctid, worker_id, token from dtpg.work_items
                 where key = t.key and execution = 0 and task = 0 offset 0) own,
        lateral (select ctid, turns, status, read_to,
                        case when t.sticky and t.actions is null and cardinality(t.calls) = 1
                                  and dtpg.needs_no_item(p_worker, t.calls[1]) then t.calls[1] end as next_eager
                 from dtpg._instances where key = t.key offset 0) was
        where i.ctid = was.ctid and own.worker_id = p_worker.worker_id and own.token = t.token
          and t.number in (was.turns, -1) and t.key <> all (v_stale)
        returning i.key, was.turns as number, t.events, t.sticky, own.ctid as own_item,
                  was.status = 'pending' as has_started, t.status is not null as has_ended,
                  -- It came while the turn ran, and whoever delivered it found the item taken.
                  t.status is null and exists (
                      select from dtpg.inbox where key = t.key and id > greatest(t.read_to, i.read_to) offset 0
                  ) as has_mail,
                  (i.key, i.execution, i.kind, i.instance_id, i.priority, i.locked_by, was.read_to, t.read_to,
                   case when i.eager_token is null then t.calls end, t.actions, i.require, i.tenant
                  )::dtpg.committed_turn as turn),
    recorded as (
        insert into dtpg.history (key, turn, events) select key, number, events from moved where events is not null)
    select array_agg(key) as keys,
           array_agg(own_item) filter (where not sticky) as own_items,
           array_agg(key) filter (where has_started) as started,
           array_agg(key) filter (where has_ended) as ended,
           array_agg(turn) filter (where (turn).read_to > (turn).read_from) as readers,
           array_agg(turn) filter (where (turn).calls is not null) as callers,
           array_agg(turn) filter (where (turn).actions is not null) as actors,
           array_agg(key) filter (where (turn).kind = 'entity') as entities,
           -- An action may be answered within this very call.
           array_agg(key) filter (where sticky and (has_mail or (turn).actions is not null)) as sticky_with_mail,
           array_agg(key) filter (where has_mail and not sticky and (turn).kind = 'orchestration') as to_wake
    into v_done from moved;

    if cardinality(v_done.keys) is distinct from cardinality(p_turns) then
        v_stale := array(select key from unnest(p_turns) except select unnest(v_done.keys));
        v_outcome.rejected := (select json_agg(json_build_array(key, token)) from unnest(p_turns)
                               where key = any (v_stale));
    end if;
    if v_done.own_items is not null or v_folded_items is not null then
        -- A result that was folded into a rejected turn stays, to be reported by itself.
        delete from dtpg.work_items where ctid = any (v_done.own_items || v_folded_items) and key <> all (v_stale);
    end if;
    if v_done.readers is not null then
        perform dtpg.delete_read_mail(v_done.readers);
    end if;
    if v_done.callers is not null then
        v_outcome := dtpg.schedule_activities(p_worker, p_token, v_done.callers, v_outcome);
    end if;
    if v_done.started is not null and dtpg.is_start_awaited() then
        perform dtpg.announce_instances('dtpg_started', v_done.started);
    end if;
    if v_done.actors is not null then
        v_outcome.ready := v_outcome.ready || dtpg.apply_actions(v_done.actors);
    end if;
    if v_done.ended is not null then
        v_has_sends := dtpg.end_instances(v_done.ended);
    end if;
    if v_done.to_wake is not null then
        v_outcome.ready := v_outcome.ready || dtpg.wake(v_done.to_wake);
    end if;
    if v_done.entities is not null then
        v_outcome.ready := v_outcome.ready || dtpg.wake_entities(v_done.entities);
    end if;
    if v_has_sends or v_done.actors is not null or v_done.entities is not null then
        v_outcome.ready := v_outcome.ready || (dtpg.relay()).ready;
        v_outcome.needs_maintenance := true;
    end if;
    v_outcome.with_mail := v_done.sticky_with_mail;
    return v_outcome;
end $$;

-- Makes the work items of the activities that these turns call, and adds that to the outcome.
create function dtpg.schedule_activities(
    p_worker dtpg._workers, p_token bigint, p_turns dtpg.committed_turn[], inout outcome dtpg.turns_outcome
) language plpgsql as $$
declare
    v_placed tid[];
begin
    with made as (
        insert into dtpg.work_items
            (key, execution, task, queue_id, tenant, position, input, bytes, options, created_at, ready_at,
             worker_id, token, due_at)
        select key, execution, task, queue_id, tenant,
               case when tenant is null then nextval('dtpg.positions')
                    when worker_id is null then dtpg.next_position(queue_id, tenant)
                    else dtpg.front_of(queue_id, tenant) end,
               input, dtpg.size(input), options, dtpg.now(), dtpg.now(),
               worker_id, case when eager then p_token end,
               dtpg.after(options -> case when worker_id is null then 'start_timeout' else 'timeout' end)
        from (select t.key, t.execution, c.task, c.input, c.options, c.eager,
                     coalesce(q.id, dtpg.queue_for('activity', c.name, c.version, r.priority, r.require)) as queue_id,
                     coalesce(c.options ->> 'tenant', t.tenant, q.no_tenant) as tenant,
                     case when c.eager and dtpg.may_run_eagerly(p_worker, c.name, c.version, r.require)
                          then p_worker.worker_id end as worker_id
              from unnest(p_turns) t, unnest(t.calls) c, lateral (
                  select case when dtpg.has_own_requirement(c.options) then dtpg.requirement_of_call(t.require, c.options)
                              else t.require end as require,
                         coalesce(c.priority, t.priority) as priority) r
              left join dtpg.find_queue('activity', c.name, c.version, r.priority, r.require) q on true
              offset 0) asked
        returning ctid, key, task, queue_id, position, worker_id, token, due_at, options)
    select dtpg.earliest(array_agg((queue_id, position)::dtpg.queue_cursor)
                         filter (where worker_id is null and position >= 0)),
           count(due_at) > 0,
           -- A token without a worker marks a call that asked to be eager and may not be.
           json_agg(array[key, task]) filter (where worker_id is null and token is not null),
           array_agg(ctid) filter (where dtpg.has_own_requirement(options))
    into outcome.ready, outcome.needs_maintenance, outcome.refused, v_placed from made;
    if v_placed is not null then
        outcome.ready := outcome.ready || dtpg.place_calls(v_placed);
    end if;
end $$;

-- Parks instances whose code no longer matches their history. They stay Running, and are tried
-- again with backoff and whenever a worker for their name registers.
create function dtpg.record_stalls(p_worker_id integer, p_stalls jsonb) returns void
language plpgsql as $$
declare
    v_claim record;
begin
    for v_claim in select * from dtpg.valid_claims(p_worker_id, dtpg.read_reports(p_stalls)) c where c.task = 0 loop
        perform dtpg.note_leaving_instance(v_claim.key);
        update dtpg.work_items
        set worker_id = null, token = null, position = null, attempt = attempt + 1,
            due_at = dtpg.now() + make_interval(secs => least(2 ^ least(attempt, 9), 300))
        where ctid = v_claim.item;
        update dtpg._instances set stalled_reason = v_claim.payload, updated_at = dtpg.now()
        where key = v_claim.key;
    end loop;
end $$;
