-- One row per connected worker. Its heartbeat covers every item that it holds.
create table dtpg._workers (
    worker_id integer generated always as identity (cycle) primary key,
    epoch integer not null default 1,      -- raised on reconnecting, to shut out a call in flight
    started_at timestamptz not null,
    seen_at timestamptz not null,
    steady_since timestamptz not null,     -- its heartbeat has had no gap since
    request_id uuid not null unique,
    pid integer,
    direct boolean not null default false, -- its connection holds a lock that ends with the process
    listening boolean not null default true,
    filtered boolean not null,
    sdk boolean not null,                  -- a worker of Microsoft's SDKs, behind the gateway
    name text not null,
    host text,
    -- An unfiltered SDK worker cannot say what it hosts, so it is offered all but what it has
    -- refused. Shaped as the filters are, and null for any other worker. It is offered nothing
    -- of a kind that is absent.
    refused jsonb,
    filters jsonb not null,                -- {kind: {name: [version, ...]}}; [] takes every version
    operations jsonb not null default '{}', -- of its entity classes: {name: [operation, ...]}
    busy_since timestamptz,                -- its last heartbeat, while only its renewer keeps it
    has_limits boolean not null default false, -- whether the hub has any, which spares each call a look
    labels jsonb not null default '{}'     -- {label: [value]}: see functions/labels.sql
) with (fillfactor = 20);

-- The deaths that were counted for a lease, so that they can be undone if its worker comes back.
create table dtpg.lost_leases (
    request_id uuid not null,
    lost_at timestamptz not null,
    items jsonb not null                   -- [{key, execution, task, attempt, is_lone}]
);
create index lost_leases_by_request on dtpg.lost_leases (request_id);
create index lost_leases_by_time on dtpg.lost_leases (lost_at);
