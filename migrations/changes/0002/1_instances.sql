alter table dtpg.orchestrations
    add column former_id text collate "C",
    add column all_at_once_to bigint,
    add column unread_events jsonb,
    add column cancelled_at timestamptz,
    add column first_execution integer,
    add column rejected_endings integer,
    add column senders_wait_until timestamptz;

create table dtpg.saved_events (
    key bigint,
    id bigint,
    casefolded_name text collate "C",
    name text not null,
    payload text,
    primary key (key, casefolded_name, id)
);

update dtpg.orchestrations set cancelled_at = updated_at
where cancelled and status in ('pending', 'running', 'suspended');

create index orchestrations_retired on dtpg.orchestrations (former_id) where former_id is not null;
create index orchestrations_cancelled on dtpg.orchestrations (cancelled_at) where cancelled_at is not null;

alter table dtpg.receipts add column answer text;
