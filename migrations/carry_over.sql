-- Gives each new routine the callers and the rights of the one that it succeeds.
do $$
declare
    v_caller record;
    v_routines text;
    v_statement text;
begin
    perform set_config('role', current_setting('dtpg.migrating_role'), true);

    for v_caller in select * from dtpg.former_callers order by caller loop
        begin
            execute v_caller.definition;
        exception when insufficient_privilege or undefined_function or undefined_column or ambiguous_function
                       or invalid_table_definition or invalid_function_definition or invalid_column_reference then
            raise exception 'The migration changed nothing: % calls a function of dtpg that has changed, and '
                'could not be defined again (%). Drop it, migrate, and create it again.', v_caller.caller, sqlerrm
                using errcode = 'object_not_in_prerequisite_state';
        end;
    end loop;

    select string_agg(p.oid::regprocedure::text, ', ') into v_routines
    from dtpg.former_routines f join pg_proc p on p.oid = f.routine;
    if v_routines is not null then
        execute format('drop routine %s', v_routines);
    end if;

    for v_statement in
        select format('grant execute on routine %s to %s %s', p.oid::regprocedure, r.grantee::regrole,
                      case when r.is_grantable then 'with grant option' end)
        from dtpg.former_routines f
        join pg_proc p on p.pronamespace = 'dtpg'::regnamespace and p.proname = f.name,
        aclexplode(f.rights) r
        where r.grantee not in (0, f.owner)
    loop
        execute v_statement;
    end loop;

    -- A role loses what its access no longer includes.
    for v_statement in
        with holders as (
            select e.access, holder.grantee
            from dtpg.entry_points e join pg_proc p on p.proname = e.name, aclexplode(p.proacl) holder
            where e.name = e.access || '_access' and p.pronamespace = 'dtpg'::regnamespace
              and holder.grantee <> p.proowner),
        lost as (
            select grantee, name from holders join dtpg.former_entry_points using (access)
            except
            select grantee, name from holders join dtpg.entry_points using (access))
        select format('revoke execute on routine %s from %s', p.oid::regprocedure, grantee::regrole)
        from lost join pg_proc p on p.pronamespace = 'dtpg'::regnamespace and p.proname = name
        union all
        select format('revoke select on %s from %s', c.oid::regclass, grantee::regrole)
        from lost join pg_class c on c.relnamespace = 'dtpg'::regnamespace and c.relname = name and c.relkind = 'v'
    loop
        execute v_statement;
    end loop;
end $$;

drop table dtpg.former_entry_points, dtpg.former_routines, dtpg.former_callers;
