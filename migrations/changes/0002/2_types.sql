-- The types of the new exchange. sql/tables/1_types.sql explains them.
drop type dtpg.head, dtpg.turn_actions;
alter type dtpg.claimed add attribute with_mail bigint[], add attribute last_position bigint;

create type dtpg.queue_cursor as (queue_id integer, position bigint);
create type dtpg.report as (key bigint, execution integer, task integer, token bigint, payload text);
create type dtpg.call as (
    task integer, eager boolean, name text, version text, priority smallint, input text, options jsonb
);
create type dtpg.turn as (
    key bigint, token bigint, number integer, read_to bigint, sticky boolean, events text, calls dtpg.call[],
    status dtpg.status, output text, failure text, custom_status text,
    rewind jsonb, awaited_events jsonb, unread_events jsonb, actions jsonb
);
create type dtpg.bulk as (
    are_steps boolean,
    keys bigint[],
    turns dtpg.turn[],
    folded dtpg.report[],
    results dtpg.report[]
);
create type dtpg.committed_turn as (
    key bigint, execution integer, kind dtpg.kind, instance_id text, priority smallint,
    locked_by bigint, read_from bigint, read_to bigint, calls dtpg.call[], actions jsonb, require jsonb,
    tenant text
);
create type dtpg.turns_outcome as (
    ready dtpg.queue_cursor[],
    rejected json,
    refused json,
    with_mail bigint[],
    needs_maintenance boolean
);
create type dtpg.claims_outcome as (
    claims json[],
    with_mail bigint[],
    must_be_durable boolean,
    has_deadlines boolean,
    drained integer[],
    limited_for float8
);
