alter table dtpg.receipts add column answer text;

create table dtpg.saved_events (
    key bigint,
    id bigint,
    casefolded_name text collate "C",
    name text not null,
    payload text,
    primary key (key, casefolded_name, id)
);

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
    failure text not null
);

create index _dead_letters_waiting_by_target on dtpg._dead_letters (target_id, id) where awaits_operation;
create index _dead_letters_waiting on dtpg._dead_letters (split_part(target_id, '@', 2), name, target_id)
    where awaits_operation;
