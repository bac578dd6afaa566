create sequence dtpg.positions start 65536 increment 65536;  -- a round each: see functions/fairness.sql
create sequence dtpg.tokens;
create sequence dtpg.flushes;  -- something cheap to write: see dtpg.flush_on_commit
create sequence dtpg.flood;  -- a counter that no transaction waits for: see dtpg.join_flood

-- Work that the same workers may take, and that is served in the same order. Whatever decides who may
-- take an item, or which goes first, is a column here.
create table dtpg.queues (
    id integer generated always as identity primary key,
    kind dtpg.kind not null,
    priority smallint not null,
    is_suspect boolean not null,           -- its items may be what kills their workers
    name text collate "C" not null,
    version text collate "C" not null,
    -- Who has written the history of its instances, and so can replay it: dtpg's own workers or
    -- Microsoft's SDKs. New instances, activities and entities have none.
    history text collate "C" not null check (history in ('none', 'native', 'sdk')),
    require jsonb not null default '{}',   -- the labels that a worker needs: see functions/labels.sql
    tenants_since bigint                   -- its last position when the first tenant came, and null until then
);

-- Not unique, or a caller's open transaction that adds a queue would hold up every other start.
-- If two transactions add the same queue, workers serve both.
create index queues_by_route on dtpg.queues (name, kind, version, priority, require);
create index queues_pinned on dtpg.queues (id) where require ? '@worker';

-- An unfinished activity, or an instance that needs a turn. A finished item is deleted.
--
--   state     worker_id  position  due_at is when
--   ready     null       set       the wait for a worker times out
--   held      null       negative  the same: its tenant's limit keeps it from being ready
--   claimed   set        set       the attempt times out
--   parked    null       null      it becomes ready: a retry, a delayed start, a stalled instance
--
-- A claim, a hold and a promotion lock only this row. Every other change needs the instance's lock.
create table dtpg.work_items (
    key bigint,
    -- (0, 0) is the instance's own item. There can be only one, so one turn runs at a time.
    execution integer,
    task integer,
    position bigint,
    token bigint,                          -- fences the claim: a report must bring it back
    created_at timestamptz not null,
    ready_at timestamptz not null,         -- since when it has been ready, or claimed
    due_at timestamptz,
    worker_id integer,
    bytes integer not null,                -- of the payload that a claim carries
    attempt integer not null default 1,
    deaths smallint not null default 0,    -- workers that died holding it
    lone_deaths smallint not null default 0,
    cancelled boolean not null default false,
    input text,
    options jsonb,                         -- {retry, timeout, start_timeout, require, pin, tenant}
    last_failure text,
    heartbeat text,
    queue_id integer not null,
    tenant text collate "C",               -- in a queue that has tenants, '' stands for none
    primary key (key, execution, task)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000,
        fillfactor = 50);                  -- a claim that stays on its page writes less WAL

create index work_items_ready on dtpg.work_items (queue_id, position)
    where worker_id is null and position is not null;
create index work_items_claimed on dtpg.work_items (worker_id) where worker_id is not null;
create index work_items_due on dtpg.work_items (due_at) where due_at is not null;
create index work_items_by_tenant on dtpg.work_items (queue_id, tenant, position)
    where tenant is not null and worker_id is null;

-- How far each queue that has tenants has been served. Its newest row counts. Claims only add rows,
-- so that none waits for another, and an old snapshot leaves no chain of versions to walk.
create table dtpg.rounds (
    queue_id integer,
    id bigint generated always as identity,
    served_to bigint not null,             -- the position after which new items go
    furthest bigint not null,              -- the highest that was ever claimed
    -- These could be looked up, but each new item needs them.
    next_round bigint not null,
    tenants_since bigint,
    has_limits boolean not null,
    primary key (queue_id, id)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

-- The activities that only one worker may run. No index of the work items finds them in every state.
-- A row may outlive its item by a heartbeat. See functions/pinning.sql.
create table dtpg.pins (
    worker_id integer,
    key bigint,
    execution integer,
    task integer,
    primary key (worker_id, key, execution, task)
);

-- The orchestrations that have ever pinned an activity, and so may again.
create table dtpg.pinning_names (name text collate "C" not null);
create index pinning_names_by_name on dtpg.pinning_names (name);

-- Apart from the work items, so that a million future timers cost a claim nothing.
create table dtpg.timers (
    key bigint,
    task integer,
    execution integer not null,
    created_at timestamptz not null,
    due_at timestamptz not null,
    primary key (key, task)
);

create index timers_due on dtpg.timers (due_at);
