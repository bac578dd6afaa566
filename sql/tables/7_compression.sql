-- lz4 stores a large payload several times faster than the default. Not every build has it.
do $$
declare
    v_column record;
begin
    for v_column in
        select attrelid::regclass as table_name, attname from pg_attribute
        where attrelid = any ('{dtpg._instances, dtpg.history, dtpg.work_items, dtpg.inbox, dtpg.sends}'::regclass[])
          and attname in ('input', 'output', 'events', 'payload')
          and exists (select from pg_settings where name = 'default_toast_compression' and 'lz4' = any (enumvals))
    loop
        execute format('alter table %s alter %I set compression lz4', v_column.table_name, v_column.attname);
    end loop;
end $$;
