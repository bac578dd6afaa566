alter table dtpg.orchestrations
    add column former_id text collate "C",
    add column all_at_once_to bigint,
    add column unread_events jsonb,
    add column cancelled_at timestamptz,
    add column first_execution integer;

create table dtpg.saved_events (
    key bigint,
    id bigint,
    folded_name text collate "C",
    name text not null,
    payload text,
    primary key (key, folded_name, id)
);
