-- Private. A row for each work item that needs a worker now, counting those that maintenance would
-- make: with no worker alive nobody runs it, and that is when an autoscaler must see them.
create view dtpg.work as
select q.kind, q.name, q.version, w.ready_at as since, null::integer as worker_id, q.history, true as is_queued,
       q.require, nullif(w.tenant, '') as tenant
from dtpg.queues q, lateral (select ready_at, tenant from dtpg.ready_items(q.id)) w
union all
select kind, name, version, ready_at, worker_id, history, false, require, tenant from dtpg.claimed_items
union all
select w.kind, w.name, w.version, w.due_at, null,
       dtpg.history_of(w.kind, (select sdk from dtpg._instances where key = w.key)), false, w.require, w.tenant
from (select * from dtpg.items where due_at <= dtpg.now() and position is null offset 0) w
-- A stalled instance's own item is no demand, once a turn or a claim of it has failed.
-- Each such failure raises `attempt`, so at 1 the stall is another item's, such as a refused result.
where w.task <> 0 or w.attempt = 1 or (select stalled_reason is null from dtpg._instances where key = w.key)
union all
select o.kind, o.name, o.version, d.since, null, dtpg.history_of(o.kind, o.sdk), false, o.require, o.tenant
from (select key, min(since) as since from (
          select key, greatest(due_at, created_at) as since from dtpg.timers where due_at <= dtpg.now()
          union all
          select key, due_at from dtpg.work_items where due_at <= dtpg.now() and position is not null
          union all
          select (select key from dtpg._instances where instance_id = s.target_id),
                 greatest(s.due_at, s.created_at)
          from dtpg.sends s where s.id > 0 and s.due_at <= dtpg.now()) d
      group by key) d,
lateral (select kind, name, version, status, sdk, require, tenant from dtpg._instances where key = d.key offset 0) o
where o.status = 'running'
  and not exists (select from dtpg.work_items where key = d.key and execution = 0 and task = 0 offset 0)
union all
select 'entity', split_part(s.target_id, '@', 2), '', min(greatest(s.due_at, s.created_at)), null, 'none', false, '{}',
       null
from dtpg.sends s
where s.id > 0 and s.due_at <= dtpg.now() and dtpg.is_entity_id(s.target_id)
  and not exists (select from dtpg._instances where instance_id = s.target_id offset 0)
group by s.target_id
union all
select 'orchestration', options ->> 'name', coalesce(options ->> 'version', ''), created_at, null, 'none', false,
       coalesce(dtpg.checked_requirement(nullif(options -> 'require', 'null')), '{}'), options ->> 'tenant'
from (select distinct on (target_id) options, created_at from dtpg.start_requests order by target_id, id) r
union all
select 'orchestration', name, version, next_at, null, 'none', false, require, tenant
from dtpg._schedules where next_at <= dtpg.now();
