-- A transactional activity's transaction is stale once its claim is gone. It can no longer commit,
-- but it keeps its locks, and its worker may be hung or frozen. So any worker ends its backend.

create function dtpg.claim_hash(p_key bigint, p_execution integer, p_task integer, p_token bigint)
returns integer language sql immutable
return hashtext(p_key::text || ' ' || p_execution::text || ' ' || p_task::text || ' ' || p_token::text);

-- Says whose the transaction is, by locks that nobody waits for. Unlike a process id or a setting,
-- they end with it, also behind a pooler, and the activity's code cannot drop them.
create function dtpg.mark_transaction(
    p_worker_id integer, p_key bigint, p_execution integer, p_task integer, p_token bigint
) returns void language plpgsql security definer as $$
begin
    perform pg_advisory_xact_lock_shared(hashtext('dtpg transaction'), p_worker_id),
            pg_advisory_xact_lock_shared(hashtext('dtpg claim'), dtpg.claim_hash(p_key, p_execution, p_task, p_token));
end $$;

create function dtpg.marked_transactions() returns table (pid integer, worker_id integer, claim integer)
language sql as $$
    select pid, max(objid::integer) filter (where classid = hashtext('dtpg transaction')::oid),
           max(objid::integer) filter (where classid = hashtext('dtpg claim')::oid)
    from pg_locks
    where locktype = 'advisory' and objsubid = 2 and granted and pid is not null
      and classid in (hashtext('dtpg transaction')::oid, hashtext('dtpg claim')::oid)
      and database = (select oid from pg_database where datname = current_database())
    group by pid having count(distinct classid) = 2
$$;

-- The backends of the stale transactions. None can go on to other work until the caller commits:
-- the message that ends such a transaction then waits for the lock 'dtpg ending'.
create function dtpg.lock_stale_transactions() returns setof integer language plpgsql as $$
declare
    v_marked record;
begin
    for v_marked in select * from dtpg.marked_transactions() loop
        -- A statement of its own, so that its snapshot has every claim that was marked by then.
        continue when exists (
            select from dtpg.work_items
            where worker_id = v_marked.worker_id
              and dtpg.claim_hash(key, execution, task, token) = v_marked.claim);
        continue when not pg_try_advisory_xact_lock(hashtext('dtpg ending'), v_marked.pid);
        if exists (select from dtpg.marked_transactions() m
                   where m.pid = v_marked.pid and m.claim = v_marked.claim) then
            return next v_marked.pid;
        end if;
    end loop;
end $$;

-- Returns the backends that the schema's owner has no right to end.
create function dtpg.end_stale_as_owner() returns setof integer language plpgsql security definer as $$
declare
    v_pid integer;
begin
    for v_pid in select dtpg.lock_stale_transactions() loop
        begin
            perform pg_terminate_backend(v_pid);
        exception when insufficient_privilege then
            return next v_pid;
        end;
    end loop;
end $$;

-- Runs with the worker's own rights, since a role may always end its own backends. Returns those
-- that neither role may end.
create function dtpg.end_stale_transactions() returns setof integer language plpgsql as $$
declare
    v_pid integer;
begin
    for v_pid in select dtpg.end_stale_as_owner() loop
        begin
            perform pg_terminate_backend(v_pid);
        exception when insufficient_privilege then
            return next v_pid;
        end;
    end loop;
end $$;

-- Of these claims, the places in the list, from 0, of those that are no longer the worker's.
create function dtpg.lost_claims(p_worker_id integer, p_claims jsonb) returns setof integer
language plpgsql security definer as $$
begin
    return query
    select c.place::integer - 1 from jsonb_array_elements(p_claims) with ordinality c (claim, place)
    where not exists (select from dtpg.valid_claims(p_worker_id, dtpg.read_reports(c.claim)));
end $$;

-- For `dtpg doctor`: open transactions whose worker's lease has ended.
create function dtpg.unended_transactions() returns json language plpgsql as $$
begin
    return (
        select coalesce(json_agg(json_build_object('pid', m.pid, 'role', a.usename) order by m.pid), '[]')
        from dtpg.marked_transactions() m join pg_stat_activity a using (pid)
        where not exists (select from dtpg._workers l where l.worker_id = m.worker_id));
end $$;
