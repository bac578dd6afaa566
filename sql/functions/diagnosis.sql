-- The facts behind `dtpg doctor`. dtpg/client/diagnosis.py puts them into words.
-- Every count stops at a cap, so that a diagnosis costs the same however large the hub is.

create function dtpg.diagnosis_cap() returns integer language sql immutable as 'select 10000';

create function dtpg.is_hosted(
    p_kind dtpg.kind, p_name text, p_version text, p_history text default 'none', p_require jsonb default '{}'
) returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg._workers l
                   where dtpg.is_live(l.seen_at) and dtpg.may_take(l, p_kind, p_name, p_version, p_history, p_require));
end $$;

-- Why nobody will take work from such a queue, or null if somebody may.
create function dtpg.obstacle(p_kind dtpg.kind, p_name text, p_version text, p_history text, p_require jsonb)
returns text language plpgsql stable as $$
begin
    return case
        when not dtpg.is_hosted(p_kind, p_name, p_version, 'none', p_require) then 'unhosted'
        when not dtpg.is_hosted(p_kind, p_name, p_version, p_history, p_require) then 'other_engine'
        when dtpg.is_gated(p_history) and (select concurrency = 0 from dtpg._limits where kind = p_kind and name = p_name)
            then 'paused' end;
end $$;

-- The first hundred routes whose work nobody will take. The cursors find them behind any backlog.
-- The rest is due but not queued yet, which piles up only while no worker at all is alive.
create function dtpg.blocked_routes() returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(u), '[]') from (
            select c.kind, c.name, c.version, c.obstacle, c.pending, c.since, c.require,
                   dtpg.missing_label(c.kind, c.name, c.version, c.require),
                   case when c.require <> '{}' then dtpg.past_hosts(c.kind, c.name, c.version, c.require) end
                       as past_hosts,
                   not dtpg.is_counted(c.kind, c.name)
                       or dtpg.count_work(c.kind, c.name, jsonb_build_array(c.version), 1) > 0 as is_demand,
                   (select concurrency = 0 from dtpg._limits
                    where kind = c.kind and name = c.name) is true as is_paused,
                   greatest((select max(r.last_seen_at) from dtpg.routes r
                             where r.kind = c.kind and r.name = c.name and dtpg.covers(r.versions, c.version)),
                            (select max(l.seen_at) from dtpg._workers l
                             where dtpg.declares(l.filters, c.kind, c.name, c.version))) as last_seen_at
            from (select kind, name, version, require, obstacle, sum(pending) as pending, min(since) as since from (
                      select kind, name, version, require, 'unhosted' as obstacle, count(*) as pending, min(since) as since
                      from (select kind, name, version, dtpg.unpinned(require) as require, since
                            from dtpg.work where not is_queued limit dtpg.diagnosis_cap()) w
                      group by kind, name, version, require
                      having not dtpg.is_hosted(kind, name, version, 'none', require)
                      union all
                      select h.kind, h.name, h.version, dtpg.unpinned(h.require), h.obstacle, w.pending, w.since
                      from (select * from (select *, dtpg.obstacle(kind, name, version, history, dtpg.unpinned(require))
                                           from dtpg.queues_at(dtpg.all_cursors()) offset 0) h
                            where obstacle is not null limit 100) h,
                      lateral (select count(*) as pending, min(ready_at) as since from (
                          select ready_at from dtpg.ready_items(h.id, h.position) limit dtpg.diagnosis_cap()) w) w) c
                  group by kind, name, version, require, obstacle) c
            order by c.since limit 100) u);
end $$;

-- About how many instances there are, if they are many and most of the oldest ended a month ago
-- with no retention to remove them. Otherwise null.
create function dtpg.hoard() returns bigint language plpgsql stable as $$
begin
    return (
        select reltuples::bigint from pg_class
        where oid = 'dtpg._instances'::regclass and reltuples >= 100000 and 500 < (
            select count(*) from (select status, updated_at from dtpg._instances order by key limit 1000) o
            where dtpg.has_ended(status) and updated_at < dtpg.now() - interval '30 days'
              and status not in (select status from dtpg._retention)));
end $$;

create function dtpg.stalled_routes() returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(s), '[]') from (
            select distinct on (name, version) name, version, instance_id, stalled_reason as reason,
                   count(*) over (partition by name, version) as count
            from (select key, name, version, instance_id, stalled_reason from dtpg._instances
                  where stalled_reason is not null order by name limit dtpg.diagnosis_cap()) o
            order by name, version, key) s);
end $$;

-- What keeps vacuum from removing finished work items. A write in another database does so too.
-- Where the server hides a session's times from the schema's owner, transactions are the measure.
create function dtpg.old_snapshots(p_age interval) returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(s), '[]') from (
            select holder, id, owner, application, transactions,
                   extract(epoch from statement_timestamp() - since) as seconds
            from (select case when datid is null then 'standby' else 'session' end as holder,
                         pid::text as id, usename::text as owner, application_name as application,
                         xact_start as since, greatest(age(backend_xmin), age(backend_xid)) as transactions
                  from pg_stat_activity
                  where pid <> pg_backend_pid() and usesysid is not null
                    and (datname = current_database() or datid is null or backend_xid is not null)
                  union all
                  select 'slot', slot_name, null, null, null, age(xmin) from pg_replication_slots
                  union all
                  select 'prepared', gid, owner, null, prepared, age(transaction) from pg_prepared_xacts) h
            where transactions is not null
              and coalesce(since < statement_timestamp() - p_age, transactions > 100000)
            order by transactions desc limit 5) s);
end $$;

create function dtpg.diagnose(p_snapshot_seconds float8, p_grace_seconds float8) returns text
language plpgsql stable security definer set timezone = 'UTC' as $$
declare
    v_before timestamptz := dtpg.now() - make_interval(secs => p_grace_seconds);
begin
    return json_build_object(
        'now', dtpg.now(), 'cap', dtpg.diagnosis_cap(),
        'blocked', dtpg.blocked_routes(),
        'declared', (select coalesce(json_agg(r), '[]') from dtpg.current_routes() r),
        'stalled', dtpg.stalled_routes(),
        'polling', array(select distinct name from dtpg._workers where dtpg.is_live(seen_at) and not listening),
        'dead_letters', dtpg.dead_letter_groups(),
        'cancelled', dtpg.outlived_cancellations(v_before),
        'lock_deadlocks', dtpg.lock_deadlocks(v_before),
        'limit_deadlocks', dtpg.limit_deadlocks(v_before),
        'tenant_deadlocks', dtpg.tenant_deadlocks(v_before),
        'paused_tenants', dtpg.paused_tenants(),
        'stuck', dtpg.stuck_routes(),
        'unended', dtpg.unended_transactions(),
        'unresponsive', (select coalesce(json_object_agg(name, since), '{}') from (
            select name, min(busy_since) as since from dtpg._workers
            where dtpg.is_live(seen_at) and busy_since is not null group by name) l),
        'hoard', dtpg.hoard(),
        'snapshots', dtpg.old_snapshots(make_interval(secs => p_snapshot_seconds)));
end $$;

-- The routes with live work that would lose their last host if the workers of this name declared
-- p_filters from now on, and p_labels took the place of the sets of labels that conflict with it least.
-- It reads every instance, but only if something would be dropped.
create function dtpg.stranded_by(p_worker_name text, p_filters jsonb, p_labels jsonb) returns text
language plpgsql stable security definer as $$
declare
    v_labels jsonb := dtpg.checked_labels(p_labels);
    v_before jsonb[];
    v_after jsonb[];
begin
    if not exists (select from dtpg.routes where worker_name = p_worker_name) then
        return null;
    end if;
    select array_agg(labels), array_agg(labels) filter (where nearness > 1) || array[v_labels] into v_before, v_after
    from (select labels, rank() over (order by dtpg.label_conflicts(labels, v_labels)) as nearness
          from dtpg.current_labels() where worker_name = p_worker_name) k;
    return (
        with hosts as materialized (select * from dtpg.current_routes() where is_certain),
        labelled as materialized (select * from dtpg.current_labels()),
        narrowed as materialized (
            select * from hosts where worker_name = p_worker_name
              and (not v_before <@ v_after
                   or p_filters #> array[kind::text, name] is distinct from '[]'
                      and p_filters #> array[kind::text, name] is distinct from versions)),
        live as (
            select kind, name, version, dtpg.unpinned(require) as require, count(*),
                   dtpg.declares(p_filters, kind, name, version) as is_declared
            from (select kind, name, version, require from dtpg._instances where not dtpg.has_ended(status)
                  union all
                  select kind, name, version, require from dtpg.items where task <> 0) w
            where exists (select from narrowed) group by 1, 2, 3, 4)
        select coalesce(json_agg(s order by s.kind, s.name, s.version, s.require), '[]') from (
            select kind, name, version, case when is_declared then require end as require, sum(count) as count
            from live w
            where exists (select from narrowed n
                          where n.kind = w.kind and n.name = w.name and dtpg.covers(n.versions, w.version))
              and (w.require = '{}' or dtpg.any_meets(v_before, w.require))
              and not (is_declared and dtpg.any_meets(v_after, w.require))
              and not exists (select from hosts h left join labelled l using (worker_name)
                              where h.worker_name <> p_worker_name and h.kind = w.kind and h.name = w.name
                                and dtpg.covers(h.versions, w.version)
                                and dtpg.meets(coalesce(l.labels, '{}'), w.require))
            group by 1, 2, 3, 4) s);
end $$;

-- For a probe in a worker's container, which has only that worker's role. A null matches any.
create function dtpg.worker_health(p_name text, p_host text, out live bigint, out polling bigint)
language plpgsql stable security definer as $$
begin
    select count(*), count(*) filter (where not listening) into live, polling from dtpg._workers
    where dtpg.is_live(seen_at) and (p_name is null or name = p_name) and (p_host is null or host = p_host);
end $$;
