-- Gives each new routine the callers and the rights of the one that it succeeds.
do $$
declare
    v_caller record;
    v_former record;
    v_routines text;
    v_statement text;
begin
    perform set_config('role', current_setting('dtpg.migrating_role'), true);

    for v_caller in select * from dtpg.former_callers order by caller loop
        begin
            execute v_caller.definition;
        exception when insufficient_privilege then
            null;  -- it is another role's, and stays bound to the former routine
        when undefined_function or undefined_column or ambiguous_function
             or invalid_table_definition or invalid_function_definition or invalid_column_reference then
            raise exception 'The migration changed nothing: % calls a function of dtpg that has changed, and '
                'could not be defined again (%). Drop it, migrate, and create it again.', v_caller.caller, sqlerrm
                using errcode = 'object_not_in_prerequisite_state';
        end;
    end loop;

    -- Some callers cannot be bound anew: a trigger's condition, a materialized view, another role's view.
    -- PostgreSQL would drop them with the former function. So that stays if its successor only adds optional
    -- arguments, and its body becomes a call of the successor, with the caller's rights. That is a SQL
    -- body, so a later migration binds it anew like any other caller, or stops.
    for v_former in
        select old.oid, old.proname, old.pronargs, old.provolatile, f.name
        from dtpg.former_routines f join pg_proc old on old.oid = f.routine
        join pg_proc new on new.pronamespace = old.pronamespace and new.proname = f.name
        where pg_get_function_result(new.oid) = pg_get_function_result(old.oid) and not old.proretset
          -- The successor begins with the same arguments, and needs no others.
          and (new.proargtypes::oid[])[0:old.pronargs - 1] = (old.proargtypes::oid[])[0:old.pronargs - 1]
          and new.pronargs - new.pronargdefaults <= old.pronargs
          -- Something that will stay is still bound to it.
          and exists (select from pg_depend
                      where refclassid = 'pg_proc'::regclass and refobjid = old.oid
                        and not (classid = 'pg_proc'::regclass and objid in (select routine from dtpg.former_routines)))
    loop
        execute format('create or replace function dtpg.%I(%s) returns %s language sql %s begin atomic %s; end',
            v_former.proname, pg_get_function_arguments(v_former.oid), pg_get_function_result(v_former.oid),
            case when v_former.provolatile <> 'v' then 'stable' end,
            format('select dtpg.%I(%s)', v_former.name,
                   (select string_agg('$' || place, ', ' order by place) from generate_series(1, v_former.pronargs) place)));
        execute format('comment on function %s is null', v_former.oid::regprocedure);
        update dtpg.former_routines set routine = null where routine = v_former.oid;  -- so it is not dropped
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
