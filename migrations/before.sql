do $$
declare
    v_foreign text;
begin
    if current_setting('server_version_num')::integer < 140000 then
        raise exception 'dtpg needs PostgreSQL 14 or later, and this server is %. Upgrade it.',
            current_setting('server_version') using errcode = 'feature_not_supported';
    end if;
    if current_setting('server_encoding') <> 'UTF8' then
        raise exception 'dtpg needs a UTF8 database, and % is in %. Create one with `%`.',
            quote_ident(current_database()), current_setting('server_encoding'),
            'createdb --encoding UTF8 --template template0'
            using errcode = 'feature_not_supported';
    end if;

    -- Racing migrations take turns. The lock ends with the transaction, so a pooler is no obstacle.
    perform pg_advisory_xact_lock(x'647470676d696772'::bigint);  -- "dtpgmigr"

    -- `if not exists` would ask for the right to create schemas even where this one was made for us.
    if not exists (select from pg_namespace where nspname = 'dtpg') then
        create schema dtpg;
    end if;

    -- A migration locks all that is in the schema, and takes PUBLIC's rights on it away.
    if not exists (select from pg_proc where pronamespace = 'dtpg'::regnamespace and proname = 'worker_access') then
        select min(pg_describe_object(classid, objid, 0)) into v_foreign from pg_depend
        where refclassid = 'pg_namespace'::regclass and refobjid = 'dtpg'::regnamespace and deptype = 'n'
          and objid not in (select oid from pg_class where relname = 'migration_version');
        if v_foreign is not null then
            raise exception 'The migration changed nothing: the schema "%" already holds %, and a hub needs one of '
                'its own. Choose another with --schema or DTPG_SCHEMA.', 'dtpg', v_foreign
                using errcode = 'object_not_in_prerequisite_state';
        end if;
    end if;
end
$$;

-- Functions are filed by topic, so one may call another that is created later.
set local check_function_bodies = off;
