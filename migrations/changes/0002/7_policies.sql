alter table dtpg.admitted add column reserved_by bigint;

alter table dtpg._schedules
    add column live_ids text[] not null default '{}',
    add column seed uuid not null default gen_random_uuid();

-- A schedule now lists its runs that have not ended.
update dtpg._schedules t set live_ids = r.ids
from (select tags ->> 'schedule' as schedule_id, array_agg(instance_id) as ids from dtpg._instances
      where status in ('pending', 'running', 'suspended') and parent_key is null
        and starts_with(instance_id, (tags ->> 'schedule') || ':')
        and exists (select from dtpg._schedules)  -- a hub without any is spared the scan
      group by 1) r
where t.schedule_id = r.schedule_id;
