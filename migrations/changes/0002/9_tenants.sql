alter type dtpg.start add attribute tenant text;
alter table dtpg._instances add column tenant text collate "C";
alter table dtpg._schedules add column tenant text collate "C";
alter table dtpg._dead_letters add column tenant text collate "C";
alter table dtpg.sends add column tenant text collate "C";
alter table dtpg.work_items add column tenant text collate "C";
alter table dtpg.queues add column tenants_since bigint;

create index _instances_by_tenant on dtpg._instances (tenant, key) where tenant is not null;
create index _dead_letters_by_tenant on dtpg._dead_letters (tenant) where tenant is not null;
create index sends_by_tenant on dtpg.sends (tenant) where tenant is not null;
create index work_items_by_tenant on dtpg.work_items (queue_id, tenant, position)
    where tenant is not null and worker_id is null;

create table dtpg.rounds (
    queue_id integer,
    id bigint generated always as identity,
    served_to bigint not null,
    furthest bigint not null,
    primary key (queue_id, id)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);
