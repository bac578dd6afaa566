-- A function, so that it has the entry points' settings. The planner's guess at its cost is so
-- high that it would otherwise spend far longer compiling the query than running it.
create function dtpg.read_backlog() returns table (
    kind text, name text, version text, pending bigint, running bigint,
    oldest_pending_at timestamptz, live_workers bigint, last_worker_seen_at timestamptz,
    limited bigint, other_engine bigint, stuck bigint, stuck_since timestamptz,
    unmet bigint, unmet_requirements jsonb
) language sql stable security definer as 'select * from dtpg.count_routes(null)';

create view dtpg.backlog as
select kind, name collate "C" as name, version collate "C" as version, pending, running,
       oldest_pending_at, live_workers, last_worker_seen_at, limited, other_engine, stuck, stuck_since,
       unmet, unmet_requirements
from dtpg.read_backlog();
comment on view dtpg.backlog is 'Pending and running work, and live workers, for each route.';

create view dtpg.workers as
select l.worker_id, l.name, l.host, l.pid, l.started_at, l.seen_at as last_seen_at,
       dtpg.is_live(l.seen_at) as live, l.filtered,
       (select coalesce(jsonb_agg(f order by f.kind, f.name), '[]') from dtpg.filters_of(l.filters) f)
           as filters,
       (select count(*) from dtpg.claimed_items w where w.worker_id = l.worker_id) as running,
       l.listening, l.sdk,
       (select coalesce(jsonb_agg(s order by s.since, s.instance_id), '[]') from (
            select kind, name, nullif(version, '') as version, instance_id, reason, since
            from dtpg.stuck_work where worker_id = l.worker_id) s) as stuck,
       l.busy_since as unresponsive_since,
       (select coalesce(jsonb_object_agg(key, value -> 0), '{}') from jsonb_each(l.labels)) as labels
from dtpg._workers l;
comment on view dtpg.workers is 'The connected workers, and what each has declared.';

create view dtpg.tenant_backlog as
select tenant collate "C" as tenant, kind, name collate "C" as name, pending, running, limited, oldest_pending_at
from dtpg.read_tenant_backlog();
comment on view dtpg.tenant_backlog is 'Pending and running work, for each tenant and name.';
