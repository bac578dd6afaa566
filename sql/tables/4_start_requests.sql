-- Calls of raise_or_start and debounce that have not been carried out yet, which is seldom for longer
-- than their own transaction. They are written with no lock. See functions/start_requests.sql.
create table dtpg.start_requests (
    id bigint generated always as identity,
    created_at timestamptz not null default dtpg.now(),
    due_at timestamptz not null default dtpg.now(),  -- when maintenance next tries it
    wait interval,                         -- set for a debounce, and for nothing else
    max_wait interval,
    is_passed_on boolean not null default false,  -- an event that an ended instance left unread
    target_id text collate "C" not null,   -- for a debounce, how the ids of its key's instances begin
    event_name text,
    payload text,
    idempotency_key text,
    options jsonb not null,                -- of the start, as dtpg.start_many takes them
    input text,
    primary key (target_id, id)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

-- The predicate is always true. It keeps a search for one target from choosing this index.
create index start_requests_due on dtpg.start_requests (due_at) where id > 0;

-- The events of raise_or_start that a live instance has been given, each with the start that it
-- causes if it goes unread. They have their ids from the inbox. See functions/raise_or_start.sql.
create table dtpg.promised_events (
    key bigint,
    id bigint,
    started_with integer,                  -- if the instance was started for it: with how many in all
    follows_cancel boolean not null,       -- the instance was already being cancelled
    casefolded_name text collate "C",
    options jsonb not null,
    input text,
    primary key (key, casefolded_name, id)
);
