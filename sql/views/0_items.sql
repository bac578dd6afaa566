-- Private. Every work item with its route, and every eager activity as if it had one.
create view dtpg.items as
select w.key, w.execution, w.task, q.kind, q.name, q.version, q.history, q.priority, w.position,
       w.worker_id, w.token, w.created_at, w.ready_at, w.due_at, w.attempt, w.deaths, w.cancelled, w.last_failure
from dtpg.work_items w, lateral (select * from dtpg.queues where id = w.queue_id offset 0) q
union all
select w.key, i.execution, i.task, 'activity', i.name, i.version, 'none', coalesce(i.priority, i.own_priority), w.position,
       w.worker_id, i.eager_token, i.updated_at, i.updated_at, null, 1, 0::smallint, false, null
from dtpg.work_items w, lateral (
    select execution, priority as own_priority, updated_at, eager_token, (eager).*
    from dtpg._instances where key = w.key offset 0) i
where w.execution = 0 and w.task = 0 and w.worker_id is not null and i.task is not null;
