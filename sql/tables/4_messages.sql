-- Messages that no turn has consumed. They are written under the instance's lock, so that one
-- instance's ids commit in order and a turn can consume them up to an id.
create table dtpg.inbox (
    key bigint,
    id bigint generated always as identity,
    type dtpg.message_type not null,
    execution integer,
    task integer,
    worker_id integer,
    sender_key bigint,
    started_at timestamptz,
    attempt integer,
    name text,
    payload text,
    worker text,
    tenant text collate "C",               -- of an operation's sender, which may be purged before it runs
    primary key (key, id)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

create index inbox_lock_changes on dtpg.inbox (key, id) where type in ('lock', 'unlock');
create index inbox_awaited_requests on dtpg.inbox (sender_key)
    where type in ('operation', 'lock') and task is not null;

-- Messages between instances, and from outside. They are written with no lock at all, so that a
-- caller's open transaction stalls nobody and two senders cannot deadlock. The relay delivers them.
create table dtpg.sends (
    id bigint generated always as identity,
    due_at timestamptz not null default '-infinity',
    created_at timestamptz not null default dtpg.now(),
    target_key bigint,                     -- where set, a later instance of that id is not meant
    sender_key bigint,
    type dtpg.message_type not null,
    execution integer,
    task integer,
    target_id text collate "C" not null,
    name text,
    payload text,
    worker text,
    worker_id integer,
    attempt integer,
    started_at timestamptz,
    tenant text collate "C",               -- of an event's or an operation's sender, or of a client's target
    primary key (target_id, due_at, id)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

-- The predicate is always true. It keeps a search for one target from choosing this index.
create index sends_due on dtpg.sends (due_at, id) where id > 0;
create index sends_terminating on dtpg.sends (id) where type = 'terminate';
create index sends_by_tenant on dtpg.sends (tenant) where tenant is not null;

-- Requests that were applied, so that repeating one does nothing. See functions/receipts.sql.
create table dtpg.receipts (
    expires_at timestamptz not null,
    target_id text collate "C",
    request text collate "C",
    answer text,
    primary key (target_id, request)
);

create index receipts_expiry on dtpg.receipts (expires_at);
create index receipts_by_answer on dtpg.receipts using hash (answer) where answer is not null;

-- The unread events of an instance that has continued as new, beyond the first few of each name.
-- They keep the ids that they had in the inbox. See functions/events.sql.
create table dtpg.saved_events (
    key bigint,
    id bigint,
    casefolded_name text collate "C",
    name text not null,
    payload text,
    primary key (key, casefolded_name, id)
);

-- What was accepted and could not be carried out. It stays until someone resends or drops it.
create table dtpg._dead_letters (
    id bigint generated always as identity primary key,
    created_at timestamptz not null default dtpg.now(),
    awaits_operation boolean not null default false,  -- a signal that its worker had no code for
    type text not null check (type in ('signal', 'event', 'start')),
    target_id text collate "C" not null,
    name text collate "C" not null,
    version text collate "C" not null default '',
    sender_id text collate "C",
    payload text,
    failure text not null,
    require jsonb,                         -- of a start
    tenant text collate "C",               -- of a start, of the sender, or else of the target
    options jsonb,                         -- of the raise_or_start that sent the event
    input text,                            -- likewise
    held_by bigint,                        -- the failed instance that still has the event, for a rewind
    inbox_id bigint                        -- the event's id there
);

create index _dead_letters_by_holder on dtpg._dead_letters (held_by) where held_by is not null;
create index _dead_letters_by_tenant on dtpg._dead_letters (tenant) where tenant is not null;
create index _dead_letters_waiting_by_target on dtpg._dead_letters (target_id, id) where awaits_operation;
create index _dead_letters_waiting on dtpg._dead_letters (split_part(target_id, '@', 2), name, target_id)
    where awaits_operation;
