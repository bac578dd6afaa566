-- Gives roles their rights. Only the schema's owner can call these.

create function dtpg.grant_access(role_name text, access text) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
    perform dtpg.begin_access_change(role_name, access);
    execute format('grant execute on function dtpg.%I to %I', access || '_access', role_name);
    perform dtpg.apply_grants();
end $$;
comment on function dtpg.grant_access is 'Lets a role be a worker, a client or a monitor.';

create function dtpg.revoke_access(role_name text, access text) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    v_right text;
begin
    perform dtpg.begin_access_change(role_name, access);
    for v_right in select dtpg.rights_of(access) loop
        execute format('revoke %s from %I', v_right, role_name);
    end loop;
    perform dtpg.apply_grants();  -- gives back what the role's other access shares with this one
end $$;
comment on function dtpg.revoke_access is 'Undoes dtpg.grant_access.';

create function dtpg.begin_access_change(p_role text, p_access text) returns void language plpgsql as $$
declare
    v_role oid := (select oid from pg_roles where rolname::text = p_role);
begin
    if not exists (select from dtpg.entry_points where access = p_access) then
        raise exception 'The access is "%", and must be one of %.', p_access,
            (select string_agg(distinct access, ', ') from dtpg.entry_points) using errcode = 'DT400';
    elsif v_role is null then
        raise exception 'No role is named "%". Create it first, and give its name without quotes.', p_role
            using errcode = 'DT400';
    elsif v_role = (select proowner from pg_proc where oid = 'dtpg.grant_access'::regproc) then
        raise exception 'The role "%" owns dtpg, and always has every access. Name another.', p_role
            using errcode = 'DT400';
    end if;
    -- The migrations' lock: of two transactions that grant on one object, the second would fail.
    perform pg_advisory_xact_lock(x'647470676d696772'::bigint);
end $$;

-- Each is what stands between `grant` and `to`.
create function dtpg.rights_of(p_access text) returns setof text language sql stable as $$
    select 'usage on schema dtpg'
    union all
    select format('execute on routine %s', p.oid::regprocedure)
    -- A migration may have left a former function for an application's sake: see migrations/carry_over.sql.
    from dtpg.entry_points e join pg_proc p on p.proname in (e.name, 'former_' || e.name)
    where e.access = p_access and p.pronamespace = 'dtpg'::regnamespace
    union all
    select format('select on %s', c.oid::regclass)
    from dtpg.entry_points e join pg_class c on c.relname = e.name
    where e.access = p_access and c.relnamespace = 'dtpg'::regnamespace and c.relkind = 'v'
$$;

-- Runs after every revision, so that roles get the entry points that it has added or made anew.
create function dtpg.apply_grants() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    v_statement text;
begin
    -- PostgreSQL lets every role use a new function or type.
    revoke all on schema dtpg from public;
    revoke all on all tables in schema dtpg from public;
    revoke all on all sequences in schema dtpg from public;
    revoke all on all routines in schema dtpg from public;
    for v_statement in
        select format('revoke all on type %s from public', t.oid::regtype)
        from pg_type t left join pg_class c on c.oid = t.typrelid
        where t.typnamespace = 'dtpg'::regnamespace and (t.typtype in ('e', 'd') or c.relkind = 'c')
        union all
        select format('grant %s to %s', dtpg.rights_of(e.access), holder.grantee::regrole)
        from dtpg.entry_points e join pg_proc p on p.proname = e.name, aclexplode(p.proacl) holder
        where e.name = e.access || '_access' and p.pronamespace = 'dtpg'::regnamespace
          and holder.grantee <> p.proowner
    loop
        execute v_statement;
    end loop;
end $$;
