create view dtpg.instances as
select instance_id, name, nullif(version, '') as version, status::text, created_at,
       updated_at as last_updated_at,
       case when dtpg.has_ended(status) then updated_at end as completed_at,
       input::json, output::json, custom_status::json, failure::json, tags, priority,
       parent_id as parent_instance_id, stalled_reason, suspended_reason,
       case when dtpg.has_ended(status) then unread_events end as unread_events, cancelled_at, require, tenant
from dtpg._instances where kind = 'orchestration' and former_id is null;
comment on view dtpg.instances is 'Every orchestration instance.';

create view dtpg.history_events as
select o.instance_id, h.turn, e.ordinality::integer as position,
       t.at as "timestamp",
       e.event ->> 'type' as type, (e.event ->> 'id')::integer as task_id, e.event ->> 'name' as name,
       case e.event ->> 'type' when 'ExecutionStarted' then o.input
            when 'ExecutionTerminated' then o.output
            when 'ExecutionCompleted' then case when e.event ->> 'failure' is null then o.output end
            else coalesce(e.event ->> 'input', e.event ->> 'result') end::json as payload,
       (e.event ->> 'failure')::json as failure, e.event ->> 'worker' as worker, e.event
from dtpg._instances o
join dtpg.history h using (key),
lateral (select events, (events -> 0 ->> 'timestamp')::timestamptz as at
         from dtpg.expand_events(h.events) events offset 0) t,
json_array_elements(t.events) with ordinality e (event, ordinality);
comment on view dtpg.history_events is 'The history of each instance''s current execution.';

create view dtpg.entities as
select e.name, split_part(e.instance_id, '@', 3) as key, e.instance_id as entity_id,
       e.output::json as state, e.updated_at as last_modified,
       (select instance_id from dtpg._instances where key = e.locked_by) as locked_by,
       (select count(*) from dtpg.inbox i where i.key = e.key and i.type = 'operation') as backlog
from dtpg._instances e where e.kind = 'entity';
comment on view dtpg.entities is 'Every entity that has a state, mail or a holder.';

create view dtpg.dead_letters as
select id, type, target_id, name, nullif(version, '') as version, payload::json, failure::json,
       sender_id, created_at, awaits_operation
from dtpg._dead_letters;
comment on view dtpg.dead_letters is 'Failed signals, undeliverable events and refused starts.';
