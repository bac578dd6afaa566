-- A table that a public view shows is named after that view, and so are its constraints,
-- indexes and sequences.
do $$
declare
    v_table record;
    v_statement text;
begin
    for v_table in
        select * from (values ('orchestrations', '_instances'), ('leases', '_workers'), ('fleet_limits', '_limits'),
                              ('timetable', '_schedules'), ('retention_ages', '_retention')) t (old, new)
    loop
        execute format('alter table dtpg.%I rename to %I', v_table.old, v_table.new);
        for v_statement in
            select format('alter table dtpg.%I rename constraint %I to %I',
                          v_table.new, conname, replace(conname, v_table.old, v_table.new))
            from pg_constraint
            where connamespace = 'dtpg'::regnamespace and contype not in ('p', 'u')
              and starts_with(conname, v_table.old || '_')
            union all
            select format('alter table dtpg.%I rename to %I', relname, replace(relname, v_table.old, v_table.new))
            from pg_class where relnamespace = 'dtpg'::regnamespace and starts_with(relname, v_table.old || '_')
        loop
            execute v_statement;
        end loop;
    end loop;
end $$;
