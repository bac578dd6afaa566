-- The one call of a working worker: it reports all that has finished, then claims for the free
-- slots, in one transaction. dtpg/model/exchange.py describes the batch and the reply.

-- It commits before it answers. Were the reply sent first, a worker that stopped reading would
-- keep the transaction open, with its locks, past every timeout.
create procedure dtpg.exchange(
    p_worker_id integer, p_epoch integer, p_batch jsonb, inout reply text default null, p_bulk dtpg.bulk default null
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
    reply := dtpg.apply_batch(p_worker_id, p_epoch, p_batch, p_bulk);
    v_notifications := pg_catalog.current_setting('dtpg.notifications');
    if v_notifications operator(pg_catalog.=) ';' or p_batch operator(pg_catalog.?) 'quiet' then
        commit;
        return;
    elsif p_batch operator(pg_catalog.?) 'notify_first' then
        set local synchronous_commit = off;
    end if;
    commit;
    perform dtpg.send_notifications(v_notifications);
    commit;
    if p_batch operator(pg_catalog.?) 'notify_first' then
        perform dtpg.flush_on_commit();
        commit;
    end if;
end $$;

-- Each statement runs only if its part of the batch is there, so one path serves one item and a thousand.
create function dtpg.apply_batch(p_worker_id integer, p_epoch integer, p_batch jsonb, p_bulk dtpg.bulk)
returns text language plpgsql security definer as $$
declare
    v_worker dtpg._workers := dtpg.enter_lease(p_worker_id, p_epoch);
    v_token bigint := nextval('dtpg.tokens');
    v_has_reports boolean := p_bulk.keys is not null;
    v_folded dtpg.report[];
    v_ready dtpg.queue_cursor[];  -- the work that this call has made ready
    v_committed dtpg.turns_outcome;
    v_maintained record;
    v_progressed boolean;
    v_claimed dtpg.claims_outcome;
    v_mail json;
    v_freed dtpg.tenant_of_name[];
    v_promoted dtpg.queue_cursor[];
begin
    if p_bulk.are_steps then
        p_bulk := dtpg.commit_steps(v_worker, v_token, p_bulk);
        if p_bulk.keys is null and not p_batch ?| '{wanted, mail, maintain}' then
            return json_build_array(v_token, dtpg.now());
        end if;
        p_batch := p_batch || '{"impatient": true}';  -- it holds locks now, so a long wait could deadlock
    end if;

    if v_worker.has_limits then
        v_freed := dtpg.slots_reported(p_bulk);
    end if;
    if p_bulk.keys is not null then
        if p_batch ? 'impatient' then
            perform set_config('lock_timeout', '20ms', true);
        end if;
        v_folded := dtpg.lock_and_spill(p_bulk.keys, p_bulk.folded);
        if p_bulk.turns is not null then
            v_committed := dtpg.commit_turns(v_worker, v_token, p_bulk.turns, v_folded, p_batch -> 'looked');
            v_ready := v_committed.ready;
        end if;
        if p_bulk.results is not null then
            v_ready := v_ready || dtpg.record_results(v_worker, p_bulk.results);
        end if;
    end if;
    if p_batch ?| '{failures, heartbeats, stalls, refusals, releases}' then
        v_ready := v_ready || dtpg.record_reports(v_worker, p_batch);
    end if;
    if p_batch ? 'maintain' then
        v_maintained := dtpg.maintain(p_batch #>> '{job,name}', coalesce((p_batch #> '{job,refusals}')::integer, 0));
        v_ready := v_ready || v_maintained.ready;
        v_progressed := v_maintained.progressed;
    end if;
    if v_worker.has_limits then
        -- Maintenance may free a slot of any name, and a report one of this worker's own.
        v_ready := v_ready || case
            when p_batch ? 'maintain' or v_committed.needs_maintenance then dtpg.limited_cursors(p_unless_full => true)
            when v_has_reports then dtpg.limited_cursors(
                case when v_worker.filtered then v_worker.filters end, p_unless_full => true) end;
    end if;

    -- Last, because from here on nothing waits for a lock.
    if v_worker.has_limits or v_progressed is not null then
        v_promoted := dtpg.promote(v_freed);
        v_ready := v_ready || v_promoted;
        v_progressed := v_progressed or v_promoted is not null;
    end if;
    if p_batch ? 'slots' and (p_batch ? 'wanted' or v_ready <> '{}') then
        v_claimed := dtpg.claim(
            v_worker, v_token, dtpg.read_cursors(p_batch -> 'wanted') || v_ready, p_batch -> 'slots');
        -- A worker forgets its orchestrations when it loses the server, so a call that only claims
        -- some need not outlast a crash. Under a limit it must, since the claims are counted.
        if not (v_has_reports or p_batch ?| '{maintain, refusals}' or v_worker.has_limits
                or v_claimed.must_be_durable is true) then
            perform set_config('synchronous_commit', 'off', true);
        end if;
    end if;
    if v_freed is not null and not p_batch ? 'maintain' then
        -- The pause lets whoever has a name's lock commit.
        v_claimed.limited_for := least(v_claimed.limited_for, dtpg.next_promotion_in() + 0.002);
    end if;
    if v_ready <> '{}' then
        perform dtpg.announce(v_ready, p_except => v_claimed.drained);
    end if;
    if p_batch ? 'mail' or v_committed.with_mail is not null or v_claimed.with_mail is not null then
        v_mail := dtpg.read_mail(v_worker, v_committed.with_mail || v_claimed.with_mail, p_batch -> 'mail');
    end if;

    return json_build_array(  -- `Reply`
        v_token, dtpg.now(), v_committed.rejected, v_committed.refused, v_claimed.claims, v_mail, v_progressed,
        case when v_committed.needs_maintenance or v_claimed.has_deadlines
                  or p_batch ?| '{maintain, failures, stalls, refusals}' then dtpg.next_maintenance_in() end,
        v_claimed.limited_for);
end $$;

-- The only place where a call waits for instances, unless it is all steps: once, in key order, so
-- that calls cannot deadlock. Each later lock on an instance is SKIP LOCKED.
-- It spills each eager activity that is not in p_folded, and returns the rest of p_folded.
create function dtpg.lock_and_spill(p_keys bigint[], p_folded dtpg.report[]) returns dtpg.report[]
language plpgsql as $$
declare
    v_noted dtpg.report[];
begin
    v_noted := array_remove(array(
        select case when eager_token is not null then (key, execution, (eager).task, eager_token, null)::dtpg.report end
        from dtpg._instances where key = any (p_keys) order by key for no key update), null);
    if v_noted = '{}' then
        return p_folded;
    elsif v_noted = p_folded then  -- as usual, which spares two statements
        return null;
    end if;
    perform dtpg.spill_eager(array(
        select key from (select * from unnest(v_noted) except select * from unnest(p_folded)) n));
    return nullif(array(select unnest(p_folded) except select unnest(v_noted)), '{}');
end $$;

-- The reports that are too rare to be in the bulk.
create function dtpg.record_reports(p_worker dtpg._workers, p_batch jsonb) returns dtpg.queue_cursor[]
language plpgsql as $$
declare
    v_ready dtpg.queue_cursor[];
begin
    if p_batch ? 'heartbeats' then
        perform dtpg.record_heartbeats(p_worker.worker_id, p_batch -> 'heartbeats');
    end if;
    if p_batch ? 'failures' then
        v_ready := dtpg.record_failures(p_worker, p_batch -> 'failures');
    end if;
    if p_batch ? 'stalls' then
        perform dtpg.record_stalls(p_worker.worker_id, p_batch -> 'stalls');
    end if;
    if p_batch ? 'refusals' then
        perform dtpg.record_refusals(p_worker, p_batch -> 'refusals');
    end if;
    if p_batch @? '$.releases[*].payload' then
        perform dtpg.set_aside_unread(p_worker.worker_id, p_batch -> 'releases');
    end if;
    if p_batch ? 'releases' then
        v_ready := v_ready || dtpg.unclaim(array(
            select item from dtpg.valid_claims(p_worker.worker_id, dtpg.read_reports(p_batch -> 'releases'))));
    end if;
    return v_ready;
end $$;

-- From a JSON list of reports, or from one.
create function dtpg.read_reports(p_reports jsonb) returns dtpg.report[] language plpgsql stable as $$
begin
    return array(select r from jsonb_populate_recordset(null::dtpg.report, '[]' || p_reports) r);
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

-- Fencing: of the reports, those whose claims are still this worker's.
create function dtpg.valid_claims(p_worker_id integer, p_reports dtpg.report[])
returns table (item tid, key bigint, execution integer, task integer, payload text) language sql stable as $$
    select w.ctid, r.key, r.execution, r.task, r.payload from unnest(p_reports) r,
    lateral (select ctid, worker_id, token from dtpg.work_items
             where key = r.key and execution = r.execution and task = r.task offset 0) w
    where w.token = r.token and w.worker_id = p_worker_id
$$;
