alter table dtpg._instances add column has_promised_events boolean;

create table dtpg.start_requests (
    id bigint generated always as identity,
    created_at timestamptz not null default dtpg.now(),
    due_at timestamptz not null default dtpg.now(),
    wait interval,
    max_wait interval,
    is_passed_on boolean not null default false,
    target_id text collate "C" not null,
    event_name text,
    payload text,
    idempotency_key text,
    options jsonb not null,
    input text,
    primary key (target_id, id)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

create index start_requests_due on dtpg.start_requests (due_at) where id > 0;

create table dtpg.promised_events (
    key bigint,
    id bigint,
    started_with integer,
    follows_cancel boolean not null,
    casefolded_name text collate "C",
    options jsonb not null,
    input text,
    primary key (key, casefolded_name, id)
);
