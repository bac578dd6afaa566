create type dtpg.kind as enum ('orchestration', 'activity', 'entity');

create type dtpg.status as enum
    ('pending', 'running', 'suspended', 'completed', 'failed', 'terminated');

create type dtpg.message_type as enum (
    'completed', 'failed', 'timed_out', 'dropped', 'timer',  -- the outcome of a task
    'event', 'cancel',                                       -- for an orchestration, from outside
    'operation', 'lock', 'unlock',                           -- for an entity
    'terminate', 'rewind'                                    -- carried out by the relay itself
);

-- A message on its way into an inbox. `execution` and `task` name the task that it answers or,
-- in a message to an entity, the sender's task that waits for the answer.
create type dtpg.message as (
    key bigint, type dtpg.message_type, execution integer, task integer, name text, payload text,
    sender_key bigint, worker_id integer, worker text, attempt integer, started_at timestamptz, tenant text
);

-- Where ready work begins in one queue.
create type dtpg.queue_cursor as (queue_id integer, position bigint);

-- What a claim on one queue got. `resume_at` is null when the queue has no more.
create type dtpg.claimed as (
    items json, keys bigint[], bytes bigint, has_deadlines boolean, resume_at bigint, limited_for float8,
    deaths smallint, with_mail bigint[], last_position bigint
);

-- What a limit for a tenant applies to.
create type dtpg.tenant_of_name as (kind dtpg.kind, name text collate "C", tenant text collate "C");

-- An orchestration that is about to be created.
create type dtpg.start as (
    instance_id text collate "C", name text, version text, input text, priority smallint,
    tags jsonb, start_at timestamptz, retry jsonb, request_id uuid,
    parent_key bigint, parent_execution integer, parent_task integer, parent_id text, trace text,
    require jsonb, tenant text
);

-- The parts of a batch that grow with the load. They come in PostgreSQL's binary form, which the server
-- reads faster than JSON. dtpg/store/bulk.py writes them, field by field.
create type dtpg.report as (key bigint, execution integer, task integer, token bigint, payload text);
create type dtpg.call as (
    task integer, eager boolean, name text, version text, priority smallint, input text, options jsonb
);
create type dtpg.turn as (                 -- an entity's number is -1, since it has no history
    key bigint, token bigint, number integer, read_to bigint, sticky boolean, events text, calls dtpg.call[],
    status dtpg.status, output text, failure text, custom_status text,
    rewind jsonb, awaited_events jsonb, unread_events jsonb, actions jsonb
);
create type dtpg.bulk as (
    are_steps boolean,                     -- it reports nothing but steps: see functions/eager.sql
    keys bigint[],                         -- of every instance that the batch reports on
    turns dtpg.turn[],                     -- in key order
    folded dtpg.report[],                  -- the results that went straight into those, in their order
    results dtpg.report[]
);

-- A turn that is in the history, and what is left to do for it.
create type dtpg.committed_turn as (
    key bigint, execution integer, kind dtpg.kind, instance_id text, priority smallint,
    locked_by bigint, read_from bigint, read_to bigint, calls dtpg.call[], actions jsonb, require jsonb,
    tenant text
);

create type dtpg.turns_outcome as (
    ready dtpg.queue_cursor[],
    rejected json,                         -- [key, token] of the turns that did not count
    refused json,                          -- [key, task] of the activities that may not be eager
    with_mail bigint[],                    -- instances that stay with the worker, and have mail
    needs_maintenance boolean
);

create type dtpg.claims_outcome as (
    claims json[],                         -- `Claims` of dtpg/model/exchange.py, a queue each
    with_mail bigint[],
    must_be_durable boolean,
    has_deadlines boolean,
    drained integer[],                     -- the queues that have no more
    limited_for float8                     -- seconds until a limit that held something back may allow more
);
