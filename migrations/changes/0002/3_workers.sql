alter table dtpg._workers
    add column operations jsonb not null default '{}',
    add column busy_since timestamptz,
    add column has_limits boolean not null default false;

-- A worker of 0.1 would go on until its next heartbeat. A new epoch refuses its very next exchange,
-- so it reconnects, finds the new schema and ends.
update dtpg._workers set epoch = epoch + 1, has_limits = exists (select from dtpg._limits);

create table dtpg.lost_leases (
    request_id uuid not null,
    lost_at timestamptz not null,
    items jsonb not null
);
create index lost_leases_by_request on dtpg.lost_leases (request_id);
create index lost_leases_by_time on dtpg.lost_leases (lost_at);

create table dtpg.stuck_work (
    worker_id integer not null references dtpg._workers on delete cascade,
    kind dtpg.kind not null,
    since timestamptz not null,
    name text collate "C" not null,
    version text collate "C" not null,
    instance_id text not null,
    reason text not null                   -- see `StuckWork` in dtpg/model/states.py
);

create index stuck_work_by_worker on dtpg.stuck_work (worker_id);
