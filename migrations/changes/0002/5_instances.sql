alter table dtpg._instances
    add column former_id text collate "C",
    add column all_at_once_to bigint,
    add column unread_events jsonb,
    add column cancelled_at timestamptz,
    add column first_execution integer,
    add column rejected_endings integer,
    add column senders_wait_until timestamptz,
    add column eager dtpg.call,
    add column eager_token bigint,
    add column eager_worker_id integer;

update dtpg._instances set cancelled_at = updated_at
where cancelled and status in ('pending', 'running', 'suspended');

create index _instances_retired on dtpg._instances (former_id) where former_id is not null;
create index _instances_cancelled on dtpg._instances (cancelled_at) where cancelled_at is not null;
