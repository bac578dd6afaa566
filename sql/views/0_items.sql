-- Private. Every work item with its route, and every eager activity as if it had one.
create view dtpg.items as
select w.key, w.execution, w.task, q.kind, q.name, q.version, q.history, q.priority, w.position,
       w.worker_id, w.token, w.created_at, w.ready_at, w.due_at, w.attempt, w.deaths, w.cancelled, w.last_failure,
       q.require, nullif(w.tenant, '') as tenant
from dtpg.work_items w, lateral (select * from dtpg.queues where id = w.queue_id offset 0) q
union all
select key, execution, (eager).task, 'activity', (eager).name, (eager).version, 'none',
       coalesce((eager).priority, priority), 0::bigint,
       eager_worker_id, eager_token, updated_at, updated_at, null, 1, 0::smallint, false, null, require, tenant
from dtpg._instances where eager_token is not null;

-- Private. Those that workers hold, for a search with no key. No index leads to an eager activity, so
-- it is found through its instance's own item.
create view dtpg.claimed_items as
select w.worker_id, w.key, i.* from dtpg.work_items w, lateral (
    select w.execution, w.task, w.token, w.ready_at, kind, name, version, history, require,
           nullif(w.tenant, '') as tenant
    from dtpg.queues where id = w.queue_id
    union all
    select execution, (eager).task, eager_token, updated_at, 'activity', (eager).name, (eager).version, 'none', require,
           tenant
    from dtpg._instances where w.task = 0 and key = w.key and eager_token is not null
    offset 0) i
where w.worker_id is not null;
