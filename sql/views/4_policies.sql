create view dtpg.limits as
select kind::text, name, concurrency, rate, per, dtpg.limit_use(kind, name) as in_use,
       false as per_tenant, null collate "C" as tenant
from dtpg._limits
union all
select kind, name, concurrency, rate, per, in_use, true, tenant from dtpg.read_tenant_limits();
comment on view dtpg.limits is 'The fleet-wide limits, and how many slots of each are in use.';

create view dtpg.schedules as
select schedule_id, name, nullif(version, '') as version, cron, every as "interval", timezone,
       input::json, priority, tags, overlap, catch_up, start_at, end_at, paused,
       next_at as next_run_at, last_at as last_run_at, last_id as last_instance_id, require, tenant
from dtpg._schedules;
comment on view dtpg.schedules is 'The schedules, with their next and last runs.';

create view dtpg.retention as select status::text, age from dtpg._retention;
comment on view dtpg.retention is 'How long ended instances are kept. A status with no row is kept for ever.';
