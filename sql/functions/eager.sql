-- An eager activity is one that the worker which schedules it runs at once. If it is the only thing
-- that a sticky turn asks for, it gets no work item. It is noted on the instance's row, in the same
-- commit, and the next turn usually brings its result. Anything else that concerns it, or that ends
-- the worker's hold on the instance, first spills it into a work item. The view dtpg.items shows both.

-- p_limited names the activities that have a limit, which only a claim can check.
create function dtpg.may_run_eagerly(p_worker dtpg._workers, p_limited text[], p_name text, p_version text)
returns boolean language sql stable as $$
    select dtpg.may_take(p_worker, 'activity', p_name, p_version) and coalesce(p_name <> all (p_limited), true)
$$;

-- The note for these calls, or null if they need work items: a timeout does, and so does an input
-- that would not fit the row. It is the list of one call, with its token.
create function dtpg.eager_note(p_worker dtpg._workers, p_token bigint, p_limited text[], p_calls jsonb)
returns jsonb language plpgsql stable as $$
begin
    return case when pg_column_size(p_calls) < 1000 and jsonb_array_length(p_calls) = 1
                     and p_calls -> 0 -> 'eager' = 'true' and p_calls #> '{0,options,timeout}' is null
                     and dtpg.may_run_eagerly(p_worker, p_limited, p_calls #>> '{0,name}', p_calls #>> '{0,version}')
                then jsonb_set(p_calls, '{0,token}', to_jsonb(p_token)) end;
end $$;

create function dtpg.add_eager_item(
    p_key bigint, p_execution integer, p_priority smallint, p_note jsonb, p_since timestamptz
) returns void language plpgsql as $$
begin
    insert into dtpg.work_items
        (key, execution, task, queue_id, position, input, bytes, options, created_at, ready_at, worker_id, token)
    select p_key, p_execution, e.task, dtpg.queue_for('activity', e.name, e.version, coalesce(e.priority, p_priority)),
           nextval('dtpg.positions'), e.input, dtpg.size(e.input), e.options, p_since, p_since,
           (select worker_id from dtpg.work_items where key = p_key and execution = 0 and task = 0), e.token
    from jsonb_to_recordset(p_note) e (
        task integer, name text, version text, input text, priority smallint, options jsonb, token bigint);
end $$;

-- The caller has locked these instances.
create function dtpg.spill_eager(p_keys bigint[]) returns void language plpgsql as $$
begin
    perform dtpg.add_eager_item(key, execution, priority, eager, updated_at)
    from dtpg._instances where key = any (p_keys) and eager is not null;
    if found then
        update dtpg._instances set eager = null where key = any (p_keys) and eager is not null;
    end if;
end $$;

-- Takes a locked instance's own item away. A turn that is under way is then rejected.
create function dtpg.drop_own_item(p_key bigint) returns void language plpgsql as $$
begin
    perform dtpg.spill_eager(array[p_key]);
    delete from dtpg.work_items where key = p_key and execution = 0 and task = 0;
end $$;
