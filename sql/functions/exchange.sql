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

create function dtpg.apply_batch(p_worker_id integer, p_epoch integer, p_batch jsonb)
returns text language plpgsql security definer as $$
declare
    v_lease dtpg._workers := dtpg.enter_lease(p_worker_id, p_epoch);
    v_token bigint := nextval('dtpg.tokens');
    v_ready dtpg.head[] := '{}';  -- the work that this call has made ready
    v_committed record;
    v_rejected json;
    v_refused json;
    v_held bigint[] := '{}';
    v_has_chores boolean := p_batch ? 'sweep';
    v_swept record;
    v_progressed boolean;
    v_allowed dtpg.head[];
    v_claimed record;
    v_claims json[];
    v_mail json;
    v_has_limits boolean := exists (select from dtpg._limits);
    v_limited_for float8;
begin
    if p_batch ?| array['turns', 'results', 'failures', 'heartbeats', 'stalls', 'releases'] then
        if p_batch ? 'impatient' then
            -- The worker is finding out which item of a failed batch is blocked.
            perform set_config('lock_timeout', '20ms', true);
        end if;
        -- The only place where a call waits for instances: once, in key order, so that calls cannot
        -- deadlock. Each later lock on an instance is SKIP LOCKED.
        perform from dtpg._instances
        where key = any (array(select jsonb_path_query(p_batch, '$.*[*].key')::bigint))
        order by key for no key update;
    end if;

    if p_batch ? 'turns' then
        v_committed := dtpg.commit_turns(
            v_lease, v_token, p_batch -> 'turns', p_batch -> 'folded', v_has_limits);
        v_ready := v_committed.heads;
        v_rejected := v_committed.rejected;
        v_refused := v_committed.refused;
        v_held := v_committed.held;
        v_has_chores := v_has_chores or v_committed.has_chores;
    end if;
    if p_batch ? 'heartbeats' then
        perform dtpg.record_heartbeats(p_worker_id, p_batch -> 'heartbeats');
    end if;
    if p_batch ? 'results' then
        v_ready := v_ready || dtpg.record_results(v_lease, p_batch -> 'results');
    end if;
    if p_batch ? 'failures' then
        v_ready := v_ready || dtpg.record_failures(v_lease, p_batch -> 'failures');
    end if;
    if p_batch ? 'stalls' then
        perform dtpg.record_stalls(p_worker_id, p_batch -> 'stalls');
    end if;
    if p_batch ? 'refusals' then
        perform dtpg.record_refusals(v_lease, p_batch -> 'refusals');
    end if;
    if p_batch ? 'releases' then
        v_ready := v_ready || dtpg.unclaim(array(
            select c.item from dtpg.valid_claims(p_worker_id, p_batch -> 'releases') c));
    end if;
    if p_batch ? 'sweep' then
        v_swept := dtpg.sweep(p_batch #>> '{chore,name}', coalesce((p_batch #> '{chore,refusals}')::integer, 0));
        v_ready := v_ready || v_swept.heads;
        v_progressed := v_swept.progressed;
    end if;

    if v_has_limits and p_batch ?| array['turns', 'results', 'failures', 'stalls', 'sweep'] then
        -- A report frees slots of this worker's own names. Its chores may free any.
        v_ready := v_ready || dtpg.limited_heads(
            case when v_lease.filtered and not v_has_chores then v_lease.filters end, p_unless_full => true);
    end if;

    -- Last, because from here on nothing waits for a lock.
    if p_batch ? 'slots' and (p_batch ? 'wanted' or cardinality(v_ready) > 0) then
        v_allowed := dtpg.claimable(v_lease, p_batch -> 'wanted', v_ready);
    end if;
    if v_allowed is not null then
        v_claimed := dtpg.claim(v_lease, v_token, v_allowed, p_batch -> 'slots', v_has_limits);
        v_limited_for := v_claimed.limited_for;
        v_claims := v_claimed.claims;
        v_held := v_held || v_claimed.turn_keys;
        v_has_chores := v_has_chores or v_claimed.has_deadlines;
        if cardinality(v_ready) > 0 then
            v_ready := dtpg.left_for_others(v_lease, v_ready, v_claimed.unfinished);
        end if;
    end if;
    if cardinality(v_ready) > 0 then
        perform dtpg.announce(v_ready);
    end if;
    if p_batch ? 'mail' then
        v_held := v_held || array(
            select k.key::bigint from jsonb_array_elements(p_batch -> 'mail') k (key)
            where p_worker_id = (select worker_id from dtpg.work_items
                                 where key = k.key::bigint and execution = 0 and task = 0));
    end if;
    if cardinality(v_held) > 0 then
        v_mail := dtpg.read_mail(v_lease, v_held);
    end if;

    return json_build_object(
        'token', v_token, 'now', dtpg.now(), 'rejected', v_rejected, 'refused', v_refused,
        'claims', v_claims, 'mail', v_mail, 'progressed', v_progressed,
        'limited_for', v_limited_for,
        'due_in', case when v_has_chores or p_batch ?| array['failures', 'stalls', 'refusals']
                       then dtpg.next_maintenance_in() end);
end $$;

-- Of the queues that the worker asks for and those that it has just filled, the ones that its
-- filters allow, and null if there are none. No other is ever probed.
create function dtpg.claimable(p_lease dtpg._workers, p_wanted jsonb, p_ready dtpg.head[])
returns dtpg.head[] language plpgsql as $$
declare
    v_heads dtpg.head[];
    v_head dtpg.head;
    v_allowed dtpg.head[];
begin
    for v_place in 0 .. coalesce(jsonb_array_length(p_wanted), 0) - 1 loop
        v_heads := v_heads || jsonb_populate_record(null::dtpg.head, p_wanted -> v_place);
    end loop;
    foreach v_head in array v_heads || p_ready loop
        if dtpg.may_claim(p_lease, v_head) then
            v_allowed := v_allowed || v_head;
        end if;
    end loop;
    return v_allowed;
end $$;

-- What the worker has just taken for itself is not announced.
create function dtpg.left_for_others(p_lease dtpg._workers, p_ready dtpg.head[], p_unfinished dtpg.head[])
returns dtpg.head[] language plpgsql as $$
begin
    return array(
        select r from unnest(p_ready) r
        where not dtpg.may_claim(p_lease, r)
           or exists (select from unnest(p_unfinished) u
                      where (u.kind, u.name, u.version) = (r.kind, r.name, r.version)));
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
