alter table dtpg.leases add column busy_since timestamptz;

create table dtpg.lost_leases (
    request_id uuid not null,
    lost_at timestamptz not null,
    items jsonb not null
);
create index lost_leases_by_request on dtpg.lost_leases (request_id);
create index lost_leases_by_time on dtpg.lost_leases (lost_at);
