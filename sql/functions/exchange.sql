-- The one call of a working worker: it reports all that has finished, then claims for the free
-- slots, in one transaction. dtpg/model/exchange.py describes the batch and the reply.

-- It commits before it answers. Were the reply sent first, a worker that stopped reading would
-- keep the transaction open, with its locks, past every timeout.
create procedure dtpg.exchange(
    p_worker_id integer, p_epoch integer, p_batch jsonb, inout reply text default null
) language plpgsql as $$
declare
    -- A procedure that commits cannot fix its search_path, so every name in it has its schema.
    v_notifications pg_catalog.text;
begin
    -- The scheduler reads in a later statement than it locks, which needs a fresh snapshot.
    if pg_catalog.current_setting('transaction_isolation') operator(pg_catalog.<>) 'read committed' then
        commit;
        set transaction isolation level read committed;
    end if;
    v_notifications := pg_catalog.set_config('dtpg.notifications', ';', true);
    reply := dtpg.apply_batch(p_worker_id, p_epoch, p_batch);
    v_notifications := pg_catalog.current_setting('dtpg.notifications');
    commit;
    if v_notifications operator(pg_catalog.<>) ';' and not p_batch operator(pg_catalog.?) 'quiet' then
        perform dtpg.send_notifications(v_notifications);
        commit;
    end if;
end $$;

-- Each step runs only if its part of the batch is there, so one path serves one item and a thousand.
create function dtpg.apply_batch(p_worker_id integer, p_epoch integer, p_batch jsonb)
returns text language plpgsql security definer as $$
declare
    v_worker dtpg._workers := dtpg.enter_lease(p_worker_id, p_epoch);
    v_token bigint := nextval('dtpg.tokens');
    v_has_limits boolean := exists (select from dtpg._limits);
    v_has_reports boolean := p_batch ?| '{results, failures, heartbeats, stalls, refusals, releases}';
    v_with_eager bigint[];
    v_ready dtpg.queue_cursor[];  -- the work that this call has made ready
    v_committed dtpg.turns_outcome;
    v_maintained record;
    v_progressed boolean;
    v_claimed dtpg.claims_outcome;
    v_mail json;
begin
    if v_has_reports or p_batch ? 'turns' then
        if p_batch ? 'impatient' then
            -- The worker is finding out which item of a failed batch is blocked.
            perform set_config('lock_timeout', '20ms', true);
        end if;
        -- The only place where a call waits for instances: once, in key order, so that calls cannot
        -- deadlock. Each later lock on an instance is SKIP LOCKED.
        select array_agg(key) filter (where has_eager) into v_with_eager from (
            select key, eager is not null as has_eager from dtpg._instances
            where key = any (array(select jsonb_path_query(p_batch, '$.*[*].key')::bigint))
            order by key for no key update) locked;
    end if;
    if v_has_reports and v_with_eager is not null then
        perform dtpg.spill_eager(array(select jsonb_path_query(p_batch - 'turns', '$.*[*].key')::bigint));
    end if;

    if p_batch ? 'turns' then
        v_committed := dtpg.commit_turns(v_worker, v_token, p_batch -> 'turns', v_has_limits);
        v_ready := v_committed.ready;
    end if;
    if v_has_reports then
        v_ready := v_ready || dtpg.record_reports(v_worker, p_batch);
    end if;
    if p_batch ? 'maintain' then
        v_maintained := dtpg.maintain(p_batch #>> '{job,name}', coalesce((p_batch #> '{job,refusals}')::integer, 0));
        v_ready := v_ready || v_maintained.ready;
        v_progressed := v_maintained.progressed;
    end if;
    if v_has_limits and p_batch ?| '{turns, results, failures, stalls, maintain}' then
        -- A report frees slots of this worker's own names. Maintenance may free any.
        v_ready := v_ready || dtpg.limited_cursors(p_unless_full => true, p_filters => case
            when v_worker.filtered and v_progressed is null and v_committed.needs_maintenance is not true
            then v_worker.filters end);
    end if;

    -- Last, because from here on nothing waits for a lock.
    if p_batch ? 'slots' and (p_batch ? 'wanted' or v_ready <> '{}') then
        v_claimed := dtpg.claim(
            v_worker, v_token, dtpg.read_cursors(p_batch -> 'wanted') || v_ready, p_batch -> 'slots', v_has_limits);
        if not (v_has_limits or v_claimed.has_activities is true or p_batch - '{wanted, slots, mail}'::text[] <> '{}') then
            -- A worker forgets its instances when it loses the server, so their claims need not
            -- outlast a crash, and it need not wait for the flush.
            perform set_config('synchronous_commit', 'off', true);
        end if;
    end if;
    if v_ready <> '{}' then
        perform dtpg.announce(v_ready, p_except => v_claimed.drained);
    end if;
    if p_batch ? 'mail' or v_committed.with_mail is not null or v_claimed.turn_keys is not null then
        v_mail := dtpg.read_mail(v_worker, v_committed.with_mail || v_claimed.turn_keys, p_batch -> 'mail');
    end if;

    return json_build_array(  -- `Reply`
        v_token, dtpg.now(), v_committed.rejected, v_committed.refused, v_claimed.claims, v_mail, v_progressed,
        case when v_committed.needs_maintenance or v_claimed.has_deadlines
                  or p_batch ?| '{maintain, failures, stalls, refusals}' then dtpg.next_maintenance_in() end,
        v_claimed.limited_for);
end $$;

create function dtpg.record_reports(p_worker dtpg._workers, p_batch jsonb) returns dtpg.queue_cursor[]
language plpgsql as $$
declare
    v_ready dtpg.queue_cursor[];
begin
    if p_batch ? 'heartbeats' then
        perform dtpg.record_heartbeats(p_worker.worker_id, p_batch -> 'heartbeats');
    end if;
    if p_batch ? 'results' then
        v_ready := dtpg.record_results(p_worker, p_batch -> 'results');
    end if;
    if p_batch ? 'failures' then
        v_ready := v_ready || dtpg.record_failures(p_worker, p_batch -> 'failures');
    end if;
    if p_batch ? 'stalls' then
        perform dtpg.record_stalls(p_worker.worker_id, p_batch -> 'stalls');
    end if;
    if p_batch ? 'refusals' then
        perform dtpg.record_refusals(p_worker, p_batch -> 'refusals');
    end if;
    if p_batch ? 'releases' then
        v_ready := v_ready || dtpg.unclaim(array(
            select item from dtpg.valid_claims(p_worker.worker_id, p_batch -> 'releases')));
    end if;
    return v_ready;
end $$;

create function dtpg.read_cursors(p_cursors jsonb) returns dtpg.queue_cursor[] language plpgsql immutable as $$
declare
    v_cursors dtpg.queue_cursor[];
begin
    for v_place in 0 .. coalesce(jsonb_array_length(p_cursors), 0) - 1 loop
        v_cursors := v_cursors || (p_cursors -> v_place -> 0, p_cursors -> v_place -> 1)::dtpg.queue_cursor;
    end loop;
    return v_cursors;
end $$;

-- Fencing: of the reported [{key, execution, task, token, ...}], those that are still this worker's.
create function dtpg.valid_claims(p_worker_id integer, p_reports jsonb)
returns table (item tid, key bigint, execution integer, task integer, payload text, retryable boolean)
language sql stable as $$
    select w.ctid, r.key, r.execution, r.task, r.payload, r.retryable
    from jsonb_to_recordset(p_reports)
        r (key bigint, execution integer, task integer, token bigint, payload text, retryable boolean),
    lateral (select ctid, worker_id, token from dtpg.work_items
             where key = r.key and execution = r.execution and task = r.task offset 0) w
    where w.token = r.token and w.worker_id = p_worker_id
$$;
