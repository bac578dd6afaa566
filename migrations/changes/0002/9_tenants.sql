alter type dtpg.start add attribute tenant text;
alter type dtpg.message add attribute tenant text;
alter table dtpg.inbox add column tenant text collate "C";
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
    next_round bigint not null,
    tenants_since bigint,
    has_limits boolean not null,
    primary key (queue_id, id)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

create type dtpg.tenant_of_name as (kind dtpg.kind, name text collate "C", tenant text collate "C");
alter table dtpg.admitted add column tenant text collate "C";
create index admitted_by_tenant on dtpg.admitted (name, tenant) where tenant is not null;

create table dtpg._tenant_limits (
    kind dtpg.kind,
    name text collate "C",
    is_default boolean,
    tenant text collate "C",
    concurrency integer,
    rate integer,
    per interval not null,
    primary key (name, kind, is_default, tenant)
);

create table dtpg.tenant_claims (
    at timestamptz,
    expires_at timestamptz not null,
    total_before bigint not null,
    total bigint not null,
    kind dtpg.kind,
    name text collate "C",
    tenant text collate "C",
    primary key (tenant, name, kind, at)
);

create index tenant_claims_expiry on dtpg.tenant_claims (expires_at);

create table dtpg.promotions (
    due_at timestamptz not null,
    asked_by xid8 default pg_current_xact_id(),
    kind dtpg.kind,
    name text collate "C",
    tenant text collate "C",
    primary key (tenant, name, kind, asked_by)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

create index promotions_due on dtpg.promotions (due_at);

create table dtpg.promotion_scan (
    queue_id integer primary key,
    tenant text collate "C" not null
);

create index receipts_by_answer on dtpg.receipts using hash (answer) where answer is not null;

alter table dtpg._dead_letters add column options jsonb, add column input text, add column held_by bigint,
    add column inbox_id bigint;
create index _dead_letters_by_holder on dtpg._dead_letters (held_by) where held_by is not null;
