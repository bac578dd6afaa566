-- A name's limit for each of its tenants, and single tenants' own. See functions/tenant_limits.sql.
create table dtpg._tenant_limits (
    kind dtpg.kind,
    name text collate "C",
    is_default boolean,
    tenant text collate "C",               -- '' in the default, and for the work that has no tenant
    concurrency integer,
    rate integer,
    per interval not null,
    primary key (name, kind, is_default, tenant)
);

-- The claims that count against a tenant's rate. The totals run on from row to row, so that two rows
-- tell how many a window holds.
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

-- The tenants whose held work needs another look. Each transaction has rows of its own, so none waits.
create table dtpg.promotions (
    due_at timestamptz not null,
    asked_by xid8 default pg_current_xact_id(),
    kind dtpg.kind,
    name text collate "C",
    tenant text collate "C",
    primary key (tenant, name, kind, asked_by)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

create index promotions_due on dtpg.promotions (due_at);

-- How far the heartbeats have got in going through the tenants. It has no row between passes.
create table dtpg.promotion_scan (
    queue_id integer primary key,
    tenant text collate "C" not null
);
