alter table dtpg.leases add column operations jsonb not null default '{}';

create table dtpg.undelivered (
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

create index undelivered_waiting_by_target on dtpg.undelivered (target_id, id) where awaits_operation;
create index undelivered_waiting on dtpg.undelivered (split_part(target_id, '@', 2), name, target_id)
    where awaits_operation;
