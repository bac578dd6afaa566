-- Purging goes in bounded steps, each its own transaction, so an interrupted one keeps its progress.
--
-- An ended instance may still have activities that it did not wait for, and children. Deleting it
-- would lose the first and orphan the second. So it is retired instead: its payloads and history
-- go, it is hidden, and it gives up its id for "@@" and its key. The row goes with the last of them.

-- Deletes or retires these ended instances, which the caller has locked.
create function dtpg.delete_instances(p_keys bigint[]) returns void language plpgsql as $$
declare
    v_parents bigint[];
begin
    if p_keys = '{}' then
        return;
    end if;
    perform dtpg.settle_receipts(p_keys);
    delete from dtpg.timers where key = any (p_keys);
    delete from dtpg.inbox where key = any (p_keys);
    delete from dtpg.saved_events where key = any (p_keys);
    delete from dtpg.history where key = any (p_keys);
    with deleted as (
        delete from dtpg._instances o where key = any (p_keys) and not dtpg.is_referred_to(o.key)
        returning parent_key)
    select array(select distinct parent_key from deleted where parent_key is not null) into v_parents;

    -- A termination that is on its way must still reach the descendants.
    update dtpg.sends set target_id = '@@' || target_key where ctid = any (array(
        select s.ctid from dtpg._instances o, lateral (
            select ctid from dtpg.sends
            where target_id = o.instance_id and target_key = o.key and type = 'terminate' offset 0) s
        where o.key = any (p_keys)));
    update dtpg._instances
    set former_id = instance_id, instance_id = '@@' || key, status = 'completed', parent_task = null,
        input = null, output = null, failure = null, custom_status = null, unread_events = null,
        rewind = null, retry = null, tags = null
    where key = any (p_keys) and former_id is null;
    perform dtpg.delete_retired(v_parents);
end $$;

create function dtpg.is_referred_to(p_key bigint) returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg.work_items where key = p_key)
        or exists (select from dtpg._instances where parent_key = p_key);
end $$;

-- Of these instances and their ancestors, deletes the retired that nothing refers to any more.
create function dtpg.delete_retired(p_keys bigint[]) returns void language plpgsql as $$
begin
    while p_keys <> '{}' loop
        with deleted as (
            delete from dtpg._instances where key = any (array(
                select o.key from unnest(p_keys) k (key), lateral (
                    select key from dtpg._instances
                    where key = k.key and case when former_id is not null then not dtpg.is_referred_to(key) end
                    for update skip locked) o))
            returning parent_key)
        select array(select distinct parent_key from deleted where parent_key is not null) into p_keys;
    end loop;
end $$;

-- The instance of this id and its retired predecessors, unless it is live.
create function dtpg.ended_runs(p_instance_id text) returns bigint[] language plpgsql as $$
begin
    return (select case when bool_and(dtpg.has_ended(status)) then array_agg(key) end from (
        select key, status from dtpg._instances where instance_id = p_instance_id
        union all
        select key, status from dtpg._instances where former_id = p_instance_id) r);
end $$;

-- Deletes up to 1000 of these ended instances and, if asked, of their ended descendants. The
-- deepest go first, so that the rest can still be found from the roots.
create function dtpg.purge_step(p_roots bigint[], p_recursive boolean, out deleted integer, out is_done boolean)
language plpgsql as $$
declare
    v_candidates bigint[];
    v_keys bigint[];
begin
    with recursive tree as (
        select key, former_id, 0 as depth from dtpg._instances
        where key = any (p_roots) and dtpg.has_ended(status)
        union all
        select c.key, c.former_id, t.depth + 1 from tree t, lateral (
            -- A step's worth of children is enough: they fill it, and keep their parent out of it.
            (select key, former_id from dtpg._instances
             where parent_key = t.key and parent_task is not null and dtpg.has_ended(status) limit 1000)
            union all
            select key, former_id from dtpg._instances where parent_key = t.key and parent_task is null) c
        where p_recursive)
    select array(select key from tree where former_id is null
                 group by key order by max(depth) desc, key limit 1000)
    into v_candidates;

    v_keys := array(select key from dtpg._instances
                    where key = any (v_candidates) and dtpg.has_ended(status) and former_id is null
                    order by key for update);
    perform dtpg.delete_instances(v_keys);
    deleted := cardinality(v_keys);
    is_done := cardinality(v_candidates) < 1000;
end $$;

-- Goes through the instances after the key p_filter.after. Returns [deleted, the next `after` or null].
create function dtpg.purge_matching(p_filter jsonb) returns json language plpgsql as $$
declare
    v_after bigint := p_filter -> 'after';
    v_roots bigint[];
    v_retired bigint[];
    v_last bigint;
    v_step record;
begin
    select max(o.key), array_agg(o.key) filter (where dtpg.matches(o.instance, p_filter)),
           array_agg(o.key) filter (where (o.instance).former_id is not null)
    into v_last, v_roots, v_retired
    from (select key, o as instance from dtpg.instances_after(v_after, p_filter ->> 'tenant') o limit 900) o;
    if p_filter ? 'recursive' then
        v_roots := array(select distinct unnest(dtpg.ended_runs(instance_id))
                         from dtpg._instances where key = any (v_roots));
    end if;
    v_step := dtpg.purge_step(v_roots, p_filter ? 'recursive');
    perform dtpg.delete_retired(v_retired);  -- one may be left if two calls each took a last reference
    return json_build_array(v_step.deleted, case when v_step.is_done then v_last else v_after end);
end $$;
