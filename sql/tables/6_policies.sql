-- What operators set. A hub that sets nothing has no rows here, and pays for none of it.

create table dtpg._limits (
    kind dtpg.kind,
    name text collate "C",
    concurrency integer,
    rate integer,
    per interval not null,
    -- The claims of the last `per`, in at most a hundred groups: [[time of its last, count], ...]
    recent jsonb not null default '[]',
    primary key (kind, name)
) with (fillfactor = 20);

-- Instances that may be taking a slot of their name's limit. Whether one does is always read from
-- the instance itself, so a row that is left behind leaks nothing.
create table dtpg.admitted (
    name text collate "C",
    key bigint,
    reserved_by bigint,                    -- a rewound ancestor, which is about to reopen it
    tenant text collate "C",               -- set while the name has limits for tenants
    primary key (name, key)
);

create index admitted_by_tenant on dtpg.admitted (name, tenant) where tenant is not null;

create table dtpg._schedules (
    schedule_id text collate "C" primary key,
    next_at timestamptz,                   -- null while paused, and after the last tick
    paused boolean not null default false,
    name text collate "C" not null,
    version text collate "C" not null,
    input text,
    priority smallint not null,
    tags jsonb,
    cron text,
    fields jsonb,                          -- the parsed expression: see dtpg/model/schedules.py
    timezone text not null,
    every interval,
    anchor timestamptz not null,           -- one of an interval's ticks
    start_at timestamptz,
    end_at timestamptz,
    overlap text not null,
    catch_up text not null,
    last_at timestamptz,
    last_id text,
    last_started_at timestamptz,
    live_ids text[] not null default '{}', -- of its runs that had not ended when the last one began
    seed uuid not null default gen_random_uuid(), -- its ticks' request ids are derived from this
    require jsonb not null default '{}',
    tenant text collate "C"
);

create index _schedules_due on dtpg._schedules (next_at) where next_at is not null;

create table dtpg._retention (
    status dtpg.status primary key,
    age interval not null
);

-- How far the purging of old instances has got. It has one row while any age is set.
create table dtpg.retention_scan (
    singleton boolean primary key default true check (singleton),
    after_key bigint not null,
    began_at timestamptz not null,
    due_at timestamptz not null
);
