-- An entity is an instance with a state and no history. Its row exists while it has a state, mail
-- or a holder. Locks are granted here, in the order of the inbox, and need no worker.

-- An id that begins with "@@" is that of a retired orchestration.
create function dtpg.is_entity_id(p_id text) returns boolean
language sql immutable as $$ select p_id like '@%' and p_id not like '@@%' $$;

-- A locked entity serves only its holder.
create function dtpg.is_admitted(p_sender_key bigint, p_locked_by bigint) returns boolean
language sql immutable as 'select p_locked_by is null or p_sender_key = p_locked_by';

-- A turn reads operations up to here, so that the holder never changes during one.
create function dtpg.next_lock_change(p_key bigint, p_read_to bigint, p_locked_by bigint)
returns bigint language plpgsql stable as $$
begin
    return coalesce(
        (select id from dtpg.inbox
         where key = p_key and id > p_read_to and type in ('lock', 'unlock')
           and dtpg.is_admitted(sender_key, p_locked_by)
         order by id limit 1),
        9223372036854775807);
end $$;

-- Two inserts of one id would wait for each other while holding other instances, and could
-- deadlock. So creators take a try-lock first, and what is skipped is left to the next relay.
create function dtpg.create_entities(p_ids text[]) returns void language plpgsql as $$
declare
    v_missing text[] := array(
        select t.id from unnest(p_ids) t (id)
        where case when dtpg.is_entity_id(t.id)
                    and not exists (select from dtpg._instances where instance_id = t.id offset 0)
                   then pg_try_advisory_xact_lock(hashtext('dtpg entities'), hashtext(t.id) & 15) end);
begin
    if v_missing <> '{}' then
        insert into dtpg._instances (kind, status, instance_id, name, request_id, created_at, updated_at)
        select 'entity', 'running', t.id, split_part(t.id, '@', 2), gen_random_uuid(), dtpg.now(), dtpg.now()
        from unnest(v_missing) t (id)
        where not exists (select from dtpg._instances where instance_id = t.id offset 0)
          and exists (select from dtpg.sends where target_id = t.id and due_at <= dtpg.now() offset 0);
    end if;
end $$;

-- Looks at what each of these locked entities should do next, unless a turn of it is under way.
create function dtpg.wake_entities(p_keys bigint[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_entity record;
    v_has_operations boolean;
    v_busy bigint[] := '{}';
begin
    for v_entity in
        select k.key, o.is_empty, i.type as next_type
        from unnest(p_keys) k (key)
        cross join lateral (select read_to, locked_by, output is null and locked_by is null as is_empty
                            from dtpg._instances where key = k.key offset 0) o
        left join lateral (select type from dtpg.inbox
                           where key = k.key and id > o.read_to and dtpg.is_admitted(sender_key, o.locked_by)
                           order by id limit 1) i on true
        where not exists (select from dtpg.work_items where key = k.key and execution = 0 and task = 0 offset 0)
    loop
        if v_entity.next_type = 'operation' then
            v_busy := v_busy || v_entity.key;
        elsif v_entity.next_type is not null or v_entity.is_empty then
            v_has_operations := dtpg.change_locks(v_entity.key);
            if v_has_operations then
                v_busy := v_busy || v_entity.key;
            end if;
        end if;
    end loop;
    return case when v_busy <> '{}' then dtpg.enqueue(v_busy) end;
end $$;

-- Serves lock and unlock messages until an operation is next, and says whether one is.
create function dtpg.change_locks(p_key bigint) returns boolean language plpgsql as $$
declare
    v_entity record;
    v_next record;
begin
    select instance_id, read_to, locked_by, output is not null as has_state into v_entity
    from dtpg._instances where key = p_key;
    loop
        select id, type, sender_key, execution, task into v_next from dtpg.inbox
        where key = p_key and id > v_entity.read_to and dtpg.is_admitted(sender_key, v_entity.locked_by)
        order by id limit 1;
        exit when not found or v_next.type = 'operation';

        delete from dtpg.inbox where key = p_key and id = v_next.id;
        if v_next.type = 'unlock' then
            v_entity.locked_by := null;
        elsif dtpg.pass_lock_on(v_entity.instance_id, v_next.sender_key, v_next.execution, v_next.task) then
            v_entity.locked_by := v_next.sender_key;
        end if;
    end loop;

    if v_next.id is null and v_entity.locked_by is null and not v_entity.has_state and not exists (
        select from dtpg._dead_letters where target_id = v_entity.instance_id and awaits_operation)
    then
        delete from dtpg._instances where key = p_key;
    else
        update dtpg._instances set locked_by = v_entity.locked_by where key = p_key;
    end if;
    return v_next.id is not null;
end $$;

-- Asks the section's next entity or, after the last, tells the orchestration. Every section goes
-- in id order, so sections cannot deadlock. Returns false for a section that has been given up;
-- one that is being given up just now has an unlock on its way.
create function dtpg.pass_lock_on(p_entity_id text, p_key bigint, p_execution integer, p_task integer)
returns boolean language plpgsql as $$
begin
    insert into dtpg.sends (target_id, target_key, type, execution, task, sender_key)
    select coalesce(n.id, (select instance_id from dtpg._instances where key = p_key)),
           case when n.id is null then p_key end,
           case when n.id is null then 'completed' else 'lock' end::dtpg.message_type,
           p_execution, p_task, p_key
    from dtpg.critical_sections c, lateral (
        select min(e collate "C") as id from unnest(c.entities) e where e collate "C" > p_entity_id) n
    where c.key = p_key and c.execution = p_execution and c.task = p_task;
    return found;
end $$;

create function dtpg.record_sections(p_turns dtpg.committed_turn[]) returns void language plpgsql as $$
begin
    delete from dtpg.critical_sections
    where key = any (array(select t.key from unnest(p_turns) t where t.actions ? 'section'));
    insert into dtpg.critical_sections (key, execution, task, created_at, entities)
    select t.key, t.execution, s.task, dtpg.now(), s.entities
    from unnest(p_turns) t, jsonb_to_record(t.actions -> 'section') s (task integer, entities text[])
    where s.entities <> '{}';
end $$;

-- However a holder ends, this frees its entities and voids its requests. Says whether it had any.
create function dtpg.leave_sections(p_keys bigint[]) returns boolean language plpgsql as $$
begin
    with ended as (delete from dtpg.critical_sections where key = any (p_keys) returning key, entities)
    insert into dtpg.sends (target_id, type, sender_key)
    select unnest(entities), 'unlock', key from ended;
    return found;
end $$;

-- Gives up on the operation that keeps killing this entity's workers.
create function dtpg.fail_next_operation(p_key bigint, p_failure text) returns void
language plpgsql as $$
declare
    v_entity record;
    v_operation record;
begin
    select instance_id, locked_by into v_entity from dtpg._instances where key = p_key;
    -- A worker that has its operation is given a waiting signal first.
    update dtpg._dead_letters set awaits_operation = false, failure = p_failure
    where id = (select min(s.id) from dtpg._workers l,
                dtpg.waiting_signals(l.operations, v_entity.instance_id, v_entity.locked_by) s);
    if found then
        return;
    end if;

    delete from dtpg.inbox where ctid = (
        select i.ctid from dtpg.inbox i
        where i.key = p_key and dtpg.is_admitted(i.sender_key, v_entity.locked_by)
        order by i.id limit 1)
    returning sender_key, execution, task, name, payload, tenant into v_operation;
    if not found then
        return;
    end if;
    raise warning 'Operation "%" of an entity failed: %', v_operation.name, p_failure::json ->> 'message';

    if v_operation.task is null then
        insert into dtpg._dead_letters (type, target_id, name, sender_id, payload, failure, tenant)
        values ('signal', v_entity.instance_id, v_operation.name, dtpg.id_of(v_operation.sender_key),
                v_operation.payload, p_failure, v_operation.tenant);
    else
        insert into dtpg.sends (target_id, target_key, type, execution, task, payload)
        select instance_id, key, 'failed', v_operation.execution, v_operation.task, p_failure
        from dtpg._instances where key = v_operation.sender_key;
    end if;
end $$;
