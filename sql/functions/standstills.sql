-- More facts for `dtpg doctor`: what has a worker, and will not move without an operator.

-- Dead letters, by what they were and why they failed.
create function dtpg.dead_letter_groups() returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(g), '[]') from (
            select type, name, entity, awaits_operation, count(*), min(created_at) as since,
                   (select failure from dtpg._dead_letters where id = min(u.id)) as failure
            from (select id, type, name, awaits_operation, created_at,
                         case when type = 'signal' then split_part(target_id, '@', 2) end as entity
                  from dtpg._dead_letters order by id limit dtpg.diagnosis_cap()) u
            group by type, name, entity, awaits_operation order by min(id) limit 20) g);
end $$;

-- Instances that go on although they were last asked to cancel before p_before.
create function dtpg.outlived_cancellations(p_before timestamptz) returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(c), '[]') from (
            select distinct on (name, version) name, version, instance_id, cancelled_at as since,
                   count(*) over (partition by name, version) as count
            from (select name, version, instance_id, cancelled_at from dtpg._instances
                  where cancelled_at <= p_before order by cancelled_at limit dtpg.diagnosis_cap()) o
            order by name, version, cancelled_at) c);
end $$;

-- Instances that have held an entity since before p_before, while a descendant waits for it.
create function dtpg.lock_deadlocks(p_before timestamptz) returns json language plpgsql stable as $$
begin
    return (
        with recursive family as (
            select key as holder_key, key from dtpg.critical_sections where created_at <= p_before
            union all
            select f.holder_key, c.key from family f, lateral (
                select key from dtpg._instances
                where parent_key = f.key and not dtpg.has_ended(status) offset 0) c)
        select coalesce(json_agg(d), '[]') from (
            select distinct on (f.holder_key) dtpg.id_of(f.holder_key) as holder_id,
                   dtpg.id_of(f.key) as waiter_id, e.instance_id as entity_id
            from (select * from family limit dtpg.diagnosis_cap()) f,
            lateral (select key from dtpg.inbox
                     where sender_key = f.key and type in ('operation', 'lock') and task is not null offset 0) i,
            lateral (select instance_id, locked_by from dtpg._instances where key = i.key offset 0) e
            where f.key <> f.holder_key and e.locked_by = f.holder_key
            order by f.holder_key limit 20) d);
end $$;

-- The limits of orchestrations whose every slot is held by an instance with a live child of the same
-- name, and that have held such a child back since before p_before.
create function dtpg.limit_deadlocks(p_before timestamptz) returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(l.name), '[]') from dtpg._limits l, lateral (
            select count(*) filter (where dtpg.is_unfinished(a.key) and c.is_held_back is not null) as parents,
                   bool_or(c.is_held_back) as is_held_back
            from (select key from dtpg.admitted where name = l.name limit dtpg.diagnosis_cap()) a, lateral (
                select bool_or(status = 'pending' and created_at <= p_before) as is_held_back from (
                    select name, status, created_at from dtpg._instances where parent_key = a.key
                    limit dtpg.diagnosis_cap()) c
                where name = l.name and not dtpg.has_ended(status)) c) s
        where l.kind = 'orchestration' and l.concurrency > 0 and s.parents >= l.concurrency and s.is_held_back);
end $$;
