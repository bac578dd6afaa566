-- Takes every table before a revision changes any, so that it cannot deadlock halfway through.
-- A request for a lock holds up everyone behind it, so this asks only briefly, and tries again.
do $$
declare
    v_patience interval := coalesce(nullif(current_setting('dtpg.migration_wait', true), ''), '1 minute');
    v_give_up_at timestamptz := clock_timestamp() + v_patience;
    v_callers_timeout text := current_setting('lock_timeout');
    -- In the order in which most calls take them. Schema 1 has other names for the first two.
    v_tables regclass[] := array(
        select oid from pg_class
        where relnamespace = 'dtpg'::regnamespace and relkind in ('r', 'p', 'v')
          and relname <> 'migration_version'
        order by relname not in ('_workers', 'leases'), relname not in ('_instances', 'orchestrations'),
                 relkind = 'v', relname);
    v_table regclass;
    v_holders text[];
    v_pids text;
    v_budget interval;
    v_let_go_at timestamptz;
begin
    loop
        -- First outwait the transactions that are open now, which costs nobody anything.
        v_holders := null;
        loop
            select array_agg(virtualtransaction), string_agg(distinct pid::text, ', ')
            into v_holders, v_pids
            from pg_locks
            where database = (select oid from pg_database where datname = current_database())
              and relation = any (v_tables) and granted and pid is distinct from pg_backend_pid()
              and (v_holders is null or virtualtransaction = any (v_holders));
            exit when v_holders is null;
            if clock_timestamp() > v_give_up_at then
                raise exception 'The migration changed nothing: after % dtpg''s tables were still in use, '
                    'by server process %. End long transactions (see pg_stat_activity) and run it again.',
                    v_patience, coalesce(v_pids, 'of a prepared transaction')
                    using errcode = 'lock_not_available';
            end if;
            perform pg_sleep(0.02);
        end loop;

        -- From 10 ms to 250: well short of the second after which a waiting call times out or looks
        -- for a deadlock. Mostly short, since a holder that is waiting for us will never finish.
        v_budget := interval '10 ms' * 25 ^ (random() ^ 2);
        v_let_go_at := clock_timestamp() + v_budget;
        begin
            foreach v_table in array v_tables loop
                perform set_config('lock_timeout', greatest(
                    1, 1000 * extract(epoch from v_let_go_at - clock_timestamp()))::integer::text, true);
                execute format('lock table %s in access exclusive mode', v_table);
            end loop;
            exit;
        exception when lock_not_available or deadlock_detected then
            -- Its holder may have been waiting for an earlier one, so next time it comes first.
            v_tables := v_table || array_remove(v_tables, v_table);
        end;
        perform pg_sleep_for(2 * v_budget);
    end loop;
    perform set_config('lock_timeout', v_callers_timeout, true);
end
$$;
