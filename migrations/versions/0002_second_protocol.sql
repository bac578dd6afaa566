-- Generated from migrations/changes/0002/ and sql/ by `make migration`. Do not edit.

-- migrations/set_aside.sql.in

-- Makes way for the routines that cannot be replaced in place. These three tables note what
-- carry_over.sql needs, and it drops them.
create table dtpg.former_entry_points as select access, name from dtpg.entry_points;

create table dtpg.former_routines as
select oid as routine, proname as name, proowner as owner, proacl as rights
from pg_proc
where pronamespace = 'dtpg'::regnamespace and proname = any (array[
        'announce',
        'announce_chores',
        'apply_actions',
        'apply_batch',
        'begin_execution',
        'can_replay',
        'cancel_tasks',
        'claim',
        'claim_from',
        'claim_within_limit',
        'claimable',
        'commit_turns',
        'count_routes',
        'count_work',
        'current_routes',
        'deliver',
        'demand',
        'diagnose',
        'earliest',
        'end_lease',
        'enqueue',
        'enter_lease',
        'exchange',
        'find_orchestration',
        'fire_schedules',
        'fire_timers',
        'is_gated',
        'is_hosted',
        'is_new',
        'is_new_request',
        'lane',
        'lane_for',
        'lane_of',
        'left_for_others',
        'limited_heads',
        'live_hosts',
        'make_way_for_sdk',
        'matches',
        'may_claim',
        'may_take',
        'next_chore_in',
        'next_position',
        'next_tick',
        'obstacle',
        'queue_end',
        'queue_heads',
        'rate_wait',
        'read_backlog',
        'read_mail',
        'recent_claims',
        'reconcile',
        'record_failures',
        'record_results',
        'record_sections',
        'relay',
        'relay_to',
        'resolve_taken_id',
        'restart',
        'resume',
        'rewind',
        'room_in',
        'send_event',
        'send_from_turns',
        'send_signal',
        'serving_order',
        'set_limit',
        'set_schedule',
        'settle_overlap',
        'sightings',
        'slots_in_use',
        'start_from_turns',
        'start_orchestration',
        'start_scheduled',
        'state_of',
        'stranded_by',
        'suspects_priority',
        'suspend',
        'sweep',
        'tick_from',
        'timer_fired',
        'unclaim',
        'unpark',
        'valid_claims',
        'version_tag',
        'wake',
        'wake_entities',
        'was_ever_declared',
        'worker_demand'
    ]::name[]);

-- An application's views and SQL-body functions are bound to a routine itself, not to its name.
-- So is a former function that an earlier migration has kept.
create table dtpg.former_callers as
select distinct pg_describe_object(d.classid, d.objid, 0) as caller, pg_get_functiondef(p.oid) as definition
from dtpg.former_routines f
join pg_depend d on d.refclassid = 'pg_proc'::regclass and d.refobjid = f.routine
join pg_proc p on d.classid = 'pg_proc'::regclass and p.oid = d.objid
where p.prosqlbody is not null and (p.pronamespace <> 'dtpg'::regnamespace or starts_with(p.proname, 'former_'))
union
select pg_describe_object('pg_class'::regclass, c.oid, 0),
       format('create or replace view %s %s as %s', c.oid::regclass,
              'with (' || array_to_string(c.reloptions, ', ') || ')', pg_get_viewdef(c.oid))
from dtpg.former_routines f
join pg_depend d on d.refclassid = 'pg_proc'::regclass and d.refobjid = f.routine
join pg_rewrite r on d.classid = 'pg_rewrite'::regclass and r.oid = d.objid
join pg_class c on c.oid = r.ev_class
where c.relnamespace <> 'dtpg'::regnamespace and c.relkind = 'v';

do $$
declare
    v_former record;
begin
    for v_former in select routine::regprocedure, name from dtpg.former_routines loop
        begin
            execute format('drop routine %s', v_former.routine);
        exception when dependent_objects_still_exist then
            -- It stays under another name until its callers are bound to its successor.
            execute format('alter routine %s rename to %I', v_former.routine, 'former_' || v_former.name);
        end;
    end loop;
end $$;

-- What the revision creates must belong to dtpg's owner, also when a superuser migrates.
do $$
declare
    v_owner text := (select pg_get_userbyid(proowner) from pg_proc where oid = 'dtpg.worker_access'::regproc);
begin
    perform set_config('dtpg.migrating_role', current_setting('role'), true);
    if v_owner <> current_user then
        perform set_config('role', v_owner, true);
    end if;
end $$;

-- migrations/changes/0002/1_table_names.sql

-- A table that a public view shows is named after that view, and so are its constraints,
-- indexes and sequences.
do $$
declare
    v_table record;
    v_statement text;
begin
    for v_table in
        select * from (values ('orchestrations', '_instances'), ('leases', '_workers'), ('fleet_limits', '_limits'),
                              ('timetable', '_schedules'), ('retention_ages', '_retention')) t (old, new)
    loop
        execute format('alter table dtpg.%I rename to %I', v_table.old, v_table.new);
        for v_statement in
            select format('alter table dtpg.%I rename constraint %I to %I',
                          v_table.new, conname, replace(conname, v_table.old, v_table.new))
            from pg_constraint
            where connamespace = 'dtpg'::regnamespace and contype not in ('p', 'u')
              and starts_with(conname, v_table.old || '_')
            union all
            select format('alter table dtpg.%I rename to %I', relname, replace(relname, v_table.old, v_table.new))
            from pg_class where relnamespace = 'dtpg'::regnamespace and starts_with(relname, v_table.old || '_')
        loop
            execute v_statement;
        end loop;
    end loop;
end $$;

-- migrations/changes/0002/2_types.sql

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

-- migrations/changes/0002/3_workers.sql

alter table dtpg._workers
    add column operations jsonb not null default '{}',
    add column busy_since timestamptz,
    add column has_limits boolean not null default false;

-- A worker of 0.1 would go on until its next heartbeat. A new epoch refuses its very next exchange,
-- so it reconnects, finds the new schema and ends.
update dtpg._workers set epoch = epoch + 1, has_limits = exists (select from dtpg._limits);

create table dtpg.lost_leases (
    request_id uuid not null,
    lost_at timestamptz not null,
    items jsonb not null
);
create index lost_leases_by_request on dtpg.lost_leases (request_id);
create index lost_leases_by_time on dtpg.lost_leases (lost_at);

create table dtpg.stuck_work (
    worker_id integer not null references dtpg._workers on delete cascade,
    kind dtpg.kind not null,
    since timestamptz not null,
    name text collate "C" not null,
    version text collate "C" not null,
    instance_id text not null,
    reason text not null                   -- see `StuckWork` in dtpg/model/states.py
);

create index stuck_work_by_worker on dtpg.stuck_work (worker_id);

-- migrations/changes/0002/4_routes.sql

alter table dtpg.routes
    add column declaration uuid,
    add column superseded boolean not null default false;

-- The rows that one registration wrote share its time.
update dtpg.routes r
set declaration = encode(substr(sha256(timestamptz_send(declared_at)), 1, 16), 'hex')::uuid,
    superseded = declared_at < (select max(declared_at) from dtpg.routes where worker_name = r.worker_name);

alter table dtpg.routes
    drop constraint routes_pkey,
    add primary key (kind, name, worker_name, declaration);

-- migrations/changes/0002/5_instances.sql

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

-- migrations/changes/0002/6_messages.sql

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

-- migrations/changes/0002/7_policies.sql

alter table dtpg.admitted add column reserved_by bigint;

alter table dtpg._schedules
    add column live_ids text[] not null default '{}',
    add column seed uuid not null default gen_random_uuid();

-- A schedule now lists its runs that have not ended.
update dtpg._schedules t set live_ids = r.ids
from (select tags ->> 'schedule' as schedule_id, array_agg(instance_id) as ids from dtpg._instances
      where status in ('pending', 'running', 'suspended') and parent_key is null
        and starts_with(instance_id, (tags ->> 'schedule') || ':')
        and exists (select from dtpg._schedules)  -- a hub without any is spared the scan
      group by 1) r
where t.schedule_id = r.schedule_id;

-- migrations/changes/0002/8_absent_inputs.sql

-- Schema 1 stored an input of None as no input, and the code got None for both. No input now means
-- the parameter's default, so what may still run or replay is given the None that it was promised.
-- Microsoft's SDKs keep their own rule.
update dtpg._instances
   set input = coalesce(input, 'null'),
       retry = case when retry -> 'input' = 'null' then retry || '{"input": "null"}' else retry end
 where kind = 'orchestration' and status not in ('completed', 'terminated') and sdk is not true
   and (input is null or retry -> 'input' = 'null');

update dtpg.work_items w
   set input = 'null'
  from dtpg._instances o
 where w.kind = 'activity' and w.input is null and o.key = w.key and o.sdk is not true;

-- migrations/changes/0002/9_queues.sql

-- Schema 1 kept an item's route and priority in its row, and the rest in its rank, the top byte of its
-- position: three ranks for each priority, by who had written the history, and the suspects from 57 on.
-- The other bytes come from one sequence, so they alone keep the order within a queue. They now
-- count rounds, each of 65536 positions.
create table dtpg.queues (
    id integer generated always as identity primary key,
    kind dtpg.kind not null,
    priority smallint not null,
    is_suspect boolean not null,
    name text collate "C" not null,
    version text collate "C" not null,
    history text collate "C" not null check (history in ('none', 'native', 'sdk')),
    require jsonb not null default '{}'
);
create index queues_by_route on dtpg.queues (name, kind, version, priority, require);
create index queues_pinned on dtpg.queues (id) where require ? '@worker';

drop view dtpg.work;
drop index dtpg.work_items_ready;
alter table dtpg.work_items add column queue_id integer, set (fillfactor = 50);

do $$
declare
    v_queue_ids jsonb;  -- by route, priority and rank
begin
    -- A parked item has no rank, and gets its queue anew when it becomes ready.
    with ranks as (
        select *, coalesce(rank >= 57, false) as is_suspect,
               coalesce(case when kind = 'orchestration' then (array['native', 'sdk'])[rank % 3 + 1] end, 'none') as history
        from (select distinct kind, name, version, priority, position >> 56 as rank from dtpg.work_items) w),
    added as (
        insert into dtpg.queues (kind, name, version, priority, is_suspect, history)
        select distinct kind, name, version, priority, is_suspect, history from ranks
        returning *)
    select jsonb_object_agg((kind, name, version, priority, rank)::text, id) into v_queue_ids
    from ranks join added using (kind, name, version, priority, is_suspect, history);

    -- Changing a type writes the table once, where an update would leave a dead copy of each row.
    -- It allows no subquery, so the ids go in as a constant.
    execute format('
        alter table dtpg.work_items
            alter column queue_id type integer
                using (%L::jsonb -> (kind, name, version, priority, position >> 56)::text)::integer,
            alter column queue_id set not null,
            alter column position type bigint using (position & ((1::bigint << 56) - 1)) << 16', v_queue_ids);
end $$;

alter table dtpg.work_items drop column kind, drop column priority, drop column name, drop column version;
create index work_items_ready on dtpg.work_items (queue_id, position)
    where worker_id is null and position is not null;

create sequence dtpg.flushes;
alter sequence dtpg.positions start 65536 increment 65536;
select setval('dtpg.positions', last_value << 16) from dtpg.positions;

-- migrations/changes/0002/9_requirements.sql

alter type dtpg.start add attribute require jsonb;
alter table dtpg._instances add column require jsonb not null default '{}';
alter table dtpg._schedules add column require jsonb not null default '{}';
alter table dtpg._dead_letters add column require jsonb;
alter table dtpg._workers add column labels jsonb not null default '{}';

create table dtpg.known_labels (
    last_seen_at timestamptz not null,
    worker_name text collate "C",
    labels jsonb,
    primary key (worker_name, labels)
);
insert into dtpg.known_labels (last_seen_at, worker_name, labels)
select max(last_seen_at), worker_name, '{}' from dtpg.routes group by worker_name;

create table dtpg.pins (
    worker_id integer,
    key bigint,
    execution integer,
    task integer,
    primary key (worker_id, key, execution, task)
);

create table dtpg.pinning_names (name text collate "C" not null);
create index pinning_names_by_name on dtpg.pinning_names (name);

-- migrations/changes/0002/9_start_requests.sql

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

-- migrations/changes/0002/9_stored_payloads.sql

-- The objects in the payload store. See functions/stored_payloads.sql.
create table dtpg.stored_payloads (
    created_at timestamptz not null default dtpg.now(),
    delete_at timestamptz,                 -- once set, nothing can refer to it again
    reference_count bigint not null default 0,  -- without what is still in reference_changes
    is_uploaded boolean not null default false,
    name text collate "C" primary key,     -- random, so a late deletion cannot hit a later upload
    digest text collate "C" not null,
    location text not null                 -- the store's URL, as its writer had it
);

create index stored_payloads_by_digest on dtpg.stored_payloads (digest) where delete_at is null;
create index stored_payloads_unreferenced on dtpg.stored_payloads (created_at)
    where reference_count <= 0 and delete_at is null;
create index stored_payloads_unwanted on dtpg.stored_payloads (delete_at) where delete_at is not null;

-- Keeps an object while a writer uploads it, or has yet to commit its reference.
create table dtpg.payload_leases (
    ends bigint not null,                  -- in microseconds since 1970, which also tells leases apart
    name text collate "C" not null
);

create index payload_leases_by_name on dtpg.payload_leases (name, ends);

-- References that have come and gone. Writers only add rows, so they never wait for each other.
create table dtpg.reference_changes (
    lease bigint not null,
    change smallint not null,
    name text collate "C" not null
);

create index reference_changes_by_name on dtpg.reference_changes (name);

-- migrations/changes/0002/9_tenants.sql

alter type dtpg.start add attribute tenant text;
alter type dtpg.message add attribute tenant text;
alter table dtpg.inbox add column tenant text collate "C";
alter table dtpg._instances add column tenant text collate "C";
alter table dtpg._schedules add column tenant text collate "C";
alter table dtpg._dead_letters add column tenant text collate "C";
alter table dtpg.sends add column tenant text collate "C";
alter table dtpg.work_items add column tenant text collate "C";
alter table dtpg.queues add column tenants_since bigint;

create index _instances_by_tenant on dtpg._instances (tenant, key) where tenant is not null;
create index _dead_letters_by_tenant on dtpg._dead_letters (tenant) where tenant is not null;
create index sends_by_tenant on dtpg.sends (tenant) where tenant is not null;
create index work_items_by_tenant on dtpg.work_items (queue_id, tenant, position)
    where tenant is not null and worker_id is null;

create table dtpg.rounds (
    queue_id integer,
    id bigint generated always as identity,
    served_to bigint not null,
    furthest bigint not null,
    next_round bigint not null,
    tenants_since bigint,
    has_limits boolean not null,
    primary key (queue_id, id)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

create type dtpg.tenant_of_name as (kind dtpg.kind, name text collate "C", tenant text collate "C");
alter table dtpg.admitted add column tenant text collate "C";
create index admitted_by_tenant on dtpg.admitted (name, tenant) where tenant is not null;

create table dtpg._tenant_limits (
    kind dtpg.kind,
    name text collate "C",
    is_default boolean,
    tenant text collate "C",
    concurrency integer,
    rate integer,
    per interval not null,
    primary key (name, kind, is_default, tenant)
);

create table dtpg.tenant_claims (
    at timestamptz,
    expires_at timestamptz not null,
    total_before bigint not null,
    total bigint not null,
    kind dtpg.kind,
    name text collate "C",
    tenant text collate "C",
    primary key (tenant, name, kind, at)
);

create index tenant_claims_expiry on dtpg.tenant_claims (expires_at);

create table dtpg.promotions (
    due_at timestamptz not null,
    asked_by xid8 default pg_current_xact_id(),
    kind dtpg.kind,
    name text collate "C",
    tenant text collate "C",
    primary key (tenant, name, kind, asked_by)
) with (autovacuum_vacuum_scale_factor = 0.02, autovacuum_vacuum_threshold = 10000);

create index promotions_due on dtpg.promotions (due_at);

create table dtpg.promotion_scan (
    queue_id integer primary key,
    tenant text collate "C" not null
);

create index receipts_by_answer on dtpg.receipts using hash (answer) where answer is not null;

alter table dtpg._dead_letters add column options jsonb, add column input text, add column held_by bigint,
    add column inbox_id bigint;
create index _dead_letters_by_holder on dtpg._dead_letters (held_by) where held_by is not null;

-- sql/tables/0_clock.sql

-- The only clock. Tests move it by replacing this function, so reading it costs nothing.
create or replace function dtpg.now() returns timestamptz
language sql stable as 'select statement_timestamp()';

-- sql/functions/actions.sql

-- What turns ask for besides activities. Only the statements that the batch needs are run.
create or replace function dtpg.apply_actions(p_turns dtpg.committed_turn[]) returns dtpg.queue_cursor[]
language plpgsql as $$
declare
    v_present text[] := array(select distinct jsonb_object_keys(t.actions) from unnest(p_turns) t);
    v_ready dtpg.queue_cursor[] := '{}';
    v_turn record;
begin
    if 'timers' = any (v_present) then
        insert into dtpg.timers (key, execution, task, created_at, due_at)
        select t.key, t.execution, a.task, dtpg.now(), a.due_at
        from unnest(p_turns) t, jsonb_to_recordset(t.actions -> 'timers') a (task integer, due_at timestamptz);
    end if;
    if 'starts' = any (v_present) then
        v_ready := v_ready || dtpg.start_from_turns(p_turns);
    end if;
    if 'section' = any (v_present) then
        perform dtpg.record_sections(p_turns);
    end if;
    if 'sends' = any (v_present) then
        perform dtpg.send_from_turns(p_turns);
    end if;
    if 'cancels' = any (v_present) then
        v_ready := v_ready || dtpg.cancel_tasks(p_turns);
    end if;
    if v_present && '{failed_signals, resumed_signals}' then
        perform dtpg.record_signals(p_turns);
    end if;
    if 'continuation' = any (v_present) then
        for v_turn in
            select t.key, a.* from unnest(p_turns) t,
                jsonb_to_record(t.actions -> 'continuation') a (input text, version text, events text, unread jsonb)
            where t.actions ? 'continuation'
        loop
            if v_turn.unread is not null then
                perform dtpg.carry_events(v_turn.key, v_turn.unread);
            end if;
            v_ready := v_ready
                || dtpg.begin_execution(v_turn.key, v_turn.input, v_turn.version, v_turn.events);
        end loop;
    end if;
    return v_ready;
end $$;

create or replace function dtpg.send_from_turns(p_turns dtpg.committed_turn[]) returns void language plpgsql as $$
begin
    insert into dtpg.sends
        (target_id, target_key, type, execution, task, name, payload, sender_key, due_at, tenant)
    select * from (
        select coalesce(
                   s.target_id,
                   (select instance_id from dtpg._instances where key = s.target_key),
                   (select min(e collate "C") from unnest(s.entities) e)) as target_id,
               s.target_key, s.type,
               coalesce(s.execution, case when s.task is not null then t.execution end), s.task,
               s.name, s.payload, t.key, coalesce(s.due_at, '-infinity'),
               case when s.type in ('event', 'operation') then t.tenant end
        from unnest(p_turns) t, jsonb_to_recordset(t.actions -> 'sends') s (
            target_id text, target_key bigint, entities text[], type dtpg.message_type,
            execution integer, task integer, name text, payload text, due_at timestamptz)
        offset 0) s
    where s.target_id is not null;  -- else the caller that an entity answers has been purged
end $$;

-- Starts an orchestration's children, and the orchestrations that an entity asks for.
create or replace function dtpg.start_from_turns(p_turns dtpg.committed_turn[]) returns dtpg.queue_cursor[]
language plpgsql as $$
declare
    v_starts dtpg.start[] := array(
        select dtpg.new_start(
                   s.instance_id, s.name,
                   case when p.key is null then gen_random_uuid()
                        else dtpg.derived_request_id(p.origin || '.' || s.task) end,
                   version => s.version, input => s.input, priority => coalesce(s.priority, t.priority), tags => s.tags,
                   start_at => s.start_at,
                   retry => s.retry || jsonb_build_object('input', s.input, 'version', s.version),
                   -- An entity is no parent. Its id serves only to say who asked, if the start is refused.
                   parent_key => p.key, parent_execution => p.execution, parent_task => s.task,
                   parent_id => t.instance_id, trace => coalesce(s.trace, p.trace),
                   require => dtpg.narrowed(t.require, s.require), tenant => coalesce(s.tenant, t.tenant))
        from unnest(p_turns) t
        left join lateral (
            select key, t.execution, trace,
                   dtpg.execution_id(request_id, key, t.execution) || '.' || rewinds as origin
            from dtpg._instances where key = t.key and kind = 'orchestration' offset 0) p on true,
        jsonb_to_recordset(t.actions -> 'starts') s (
            task integer, instance_id text, name text, version text, input text, priority smallint,
            tags jsonb, retry jsonb, trace text, start_at timestamptz, require jsonb, tenant text)
        where s.require is null or dtpg.may_start_child(t, s.task, s.require));
    v_keys bigint[] := dtpg.create_instances(v_starts);
    v_start dtpg.start;
begin
    if cardinality(v_keys) < cardinality(v_starts) and dtpg.free_child_ids(p_turns) then
        v_keys := v_keys || dtpg.create_instances(v_starts);
    end if;
    if cardinality(v_keys) < cardinality(v_starts) then
        foreach v_start in array v_starts loop
            perform dtpg.resolve_taken_id(v_start, v_keys);
        end loop;
    end if;
    return dtpg.enqueue(v_keys);
end $$;

-- Fails the task instead, if the child's own requirement conflicts with its parent's.
create or replace function dtpg.may_start_child(p_turn dtpg.committed_turn, p_task integer, p_require jsonb) returns boolean
language plpgsql as $$
declare
    v_failure text := dtpg.conflict_between(p_turn.require, p_require);
begin
    if v_failure is not null then
        insert into dtpg.sends (target_id, target_key, type, execution, task, payload)
        values (p_turn.instance_id, p_turn.key, 'failed', p_turn.execution, p_task, v_failure);
    end if;
    return v_failure is null;
end $$;

-- An instance and its ancestors, each with the execution through which the line descends from it.
create or replace function dtpg.lineage(p_key bigint)
returns table (key bigint, instance_id text, first_execution integer, through integer) language sql stable as $$
    with recursive line as (
        select key, coalesce(former_id, instance_id) as instance_id, first_execution, null::integer as through,
               parent_key, parent_execution
        from dtpg._instances where key = p_key
        union all
        select p.key, coalesce(p.former_id, p.instance_id), p.first_execution, l.parent_execution,
               p.parent_key, p.parent_execution
        from line l, lateral (select * from dtpg._instances where key = l.parent_key offset 0) p)
    select key, instance_id, first_execution, through from line
$$;

-- Whether the first instance descends from a run of the second's, or of one of its ancestors, that
-- has since been restarted, replaced or retried.
create or replace function dtpg.is_of_earlier_run(p_key bigint, p_asker_key bigint) returns boolean
language plpgsql stable as $$
begin
    return exists (
        select from dtpg.lineage(p_key) old join dtpg.lineage(p_asker_key) new using (instance_id)
        where old.through is not null and (old.key <> new.key or old.through < new.first_execution));
end $$;

-- An ended instance gives up its id when a later run of its ancestor asks for it again. Microsoft's
-- SDKs also use a child's id again for each retry and generation. Says whether any did.
create or replace function dtpg.free_child_ids(p_turns dtpg.committed_turn[]) returns boolean language plpgsql as $$
declare
    v_keys bigint[] := array(
        select o.key
        from unnest(p_turns) t, jsonb_to_recordset(t.actions -> 'starts') s (instance_id text, replaces boolean),
        lateral (select key from dtpg._instances
                 where instance_id = s.instance_id and case
                     when not dtpg.has_ended(status) then false
                     -- One that this very call has ended has yet to tell its parent.
                     when s.replaces and updated_at <> dtpg.now() then true
                     else dtpg.is_of_earlier_run(key, t.key) end
                 -- Waiting could deadlock, and skipping would fail the task. The worker tries again.
                 for update nowait) o);
begin
    perform dtpg.delete_instances(v_keys);
    return v_keys <> '{}';
end $$;

create or replace function dtpg.resolve_taken_id(p_start dtpg.start, p_created bigint[]) returns void
language plpgsql as $$
declare
    v_found record;
    v_is_of_earlier_run boolean;
    v_failure text;
begin
    select key, request_id,  (parent_key, parent_execution, parent_task)
               = (p_start.parent_key, p_start.parent_execution, p_start.parent_task) as is_own
    into v_found from dtpg._instances where instance_id = p_start.instance_id;
    if v_found.request_id = p_start.request_id and v_found.key = any (p_created) then
        return;
    end if;

    v_is_of_earlier_run := dtpg.is_of_earlier_run(v_found.key, p_start.parent_key);
    if v_is_of_earlier_run and exists (select from dtpg.sends where type = 'terminate') then
        -- The earlier run's termination may be on its way to this one. The worker tries again.
        raise exception 'The id "%" is not free yet.', p_start.instance_id using errcode = 'lock_not_available';
    end if;
    v_failure := dtpg.failure('OrchestrationAlreadyExistsError',
        format('An orchestration with the id "%s" already exists.', p_start.instance_id) || case
            when v_is_of_earlier_run then ' An earlier run started it. Let it end or terminate it, then restart.'
            else '' end);
    if p_start.parent_key is null then
        insert into dtpg._dead_letters (type, target_id, name, version, sender_id, payload, failure, require, tenant)
        values ('start', p_start.instance_id, p_start.name, p_start.version, p_start.parent_id, p_start.input, v_failure,
                p_start.require, p_start.tenant);
        raise warning 'An entity did not start "%": that instance id is taken. It is kept as a dead letter.',
            p_start.instance_id;
    elsif v_found.is_own then
        -- The task's own earlier attempt, so its parent has been rewound.
        insert into dtpg.sends (target_id, target_key, type)
        values (p_start.instance_id, v_found.key, 'rewind');
    else
        insert into dtpg.sends (target_id, target_key, type, execution, task, payload)
        values (p_start.parent_id, p_start.parent_key, 'failed', p_start.parent_execution,
                p_start.parent_task, v_failure);
    end if;
end $$;

-- A task is a timer, an activity or a child: whichever it is, cancels it.
create or replace function dtpg.cancel_tasks(p_turns dtpg.committed_turn[]) returns dtpg.queue_cursor[]
language plpgsql as $$
declare
    v_task record;
    v_messages dtpg.message[] := '{}';
begin
    for v_task in
        select t.key, t.execution, c.task::integer
        from unnest(p_turns) t, jsonb_array_elements(t.actions -> 'cancels') c (task)
    loop
        delete from dtpg.timers where key = v_task.key and task = v_task.task;
        continue when found;
        v_messages := v_messages || dtpg.cancel_activity(v_task.key, v_task.execution, v_task.task);
        insert into dtpg.sends (target_id, target_key, type, sender_key)
        select instance_id, key, 'cancel', v_task.key from dtpg._instances
        where parent_key = v_task.key and parent_task = v_task.task
          and parent_execution = v_task.execution;
    end loop;
    return dtpg.deliver(v_messages);
end $$;

-- sql/functions/activities.sql

-- What becomes of an activity. The caller holds its instance's lock.

create or replace function dtpg.record_results(p_worker dtpg._workers, p_results dtpg.report[]) returns dtpg.queue_cursor[]
language plpgsql as $$
declare
    v_messages dtpg.message[];
begin
    with finished as (
        delete from dtpg.work_items w using dtpg.valid_claims(p_worker.worker_id, p_results) c
        where w.ctid = c.item and c.task <> 0
        returning c.key, c.execution, c.task, c.payload, w.attempt, w.ready_at)
    select array_agg(dtpg.new_message(
               key, 'completed', execution, task, payload => payload,
               worker_id => p_worker.worker_id, worker => p_worker.name, attempt => attempt, started_at => ready_at))
    into v_messages from finished;
    return dtpg.deliver(v_messages);
end $$;

create or replace function dtpg.record_failures(p_worker dtpg._workers, p_failures jsonb) returns dtpg.queue_cursor[]
language plpgsql as $$
declare
    v_claim record;
    v_messages dtpg.message[] := '{}';
begin
    for v_claim in
        -- An activity that stopped because it was asked to is cancelled, and has not failed.
        select c.*, f -> 'retryable' = 'true' as retryable,
               case when f -> 'is_cancelled' = 'true' then 'dropped' else 'failed' end as type
        from jsonb_array_elements(p_failures) f, dtpg.valid_claims(p_worker.worker_id, dtpg.read_reports(f)) c
        where c.task <> 0
    loop
        v_messages := v_messages || dtpg.fail_attempt(
            v_claim.item, v_claim.type::dtpg.message_type, v_claim.payload, v_claim.retryable, p_worker.name);
    end loop;
    return dtpg.deliver(v_messages);
end $$;

create or replace function dtpg.record_heartbeats(p_worker_id integer, p_heartbeats jsonb) returns void
language plpgsql as $$
begin
    update dtpg.work_items w
    set heartbeat = c.payload, bytes = dtpg.size(w.input) + dtpg.size(c.payload)
    from dtpg.valid_claims(p_worker_id, dtpg.read_reports(p_heartbeats)) c where w.ctid = c.item;
end $$;

-- When the attempt after p_attempt is due under this policy, or null if there is none.
create or replace function dtpg.retry_at(p_policy jsonb, p_attempt integer, p_first_at timestamptz)
returns timestamptz language plpgsql stable as $$
declare
    -- Through logarithms, since the power itself overflows after a few hundred attempts.
    v_growth float8 := exp(least(ln((p_policy -> 'backoff')::float8) * (p_attempt - 1), 50));
    v_at timestamptz := dtpg.now() + make_interval(secs => least(
        (p_policy -> 'first')::float8 * v_growth, (p_policy -> 'longest')::float8, 3e9));
begin
    if p_attempt < (p_policy -> 'attempts')::numeric and coalesce(
        v_at <= p_first_at + make_interval(secs => (p_policy -> 'timeout')::float8), true)
    then
        return v_at;
    end if;
    return null;
end $$;

-- Parks the item for its next attempt or, if it has none, returns the message that fails its task.
create or replace function dtpg.fail_attempt(
    p_item tid, p_type dtpg.message_type, p_failure text, p_retryable boolean, p_worker text default null
) returns dtpg.message[] language plpgsql as $$
declare
    v_item record;
    v_retry_at timestamptz;
begin
    select key, execution, task, worker_id, options, attempt, created_at, ready_at, cancelled into v_item
    from dtpg.work_items where ctid = p_item;
    perform dtpg.note_leaving_items(v_item.key, v_item.execution, v_item.task);
    if p_retryable is true and not v_item.cancelled and v_item.options ? 'retry' then
        v_retry_at := dtpg.retry_at(v_item.options -> 'retry', v_item.attempt, v_item.created_at);
    end if;

    if v_retry_at is not null then
        update dtpg.work_items
        set worker_id = null, token = null, position = null, due_at = v_retry_at,
            attempt = attempt + 1, deaths = 0, lone_deaths = 0, last_failure = p_failure
        where ctid = p_item;
        return '{}';
    end if;
    delete from dtpg.work_items where ctid = p_item;
    return array[dtpg.new_message(
        v_item.key, p_type, v_item.execution, v_item.task, payload => p_failure,
        worker_id => v_item.worker_id, worker => p_worker, attempt => v_item.attempt,
        started_at => case when v_item.worker_id is not null then v_item.ready_at end)];
end $$;

-- Drops an activity that no worker holds. One that is running is only told, and is not retried.
create or replace function dtpg.cancel_activity(p_key bigint, p_execution integer, p_task integer)
returns dtpg.message[] language plpgsql as $$
declare
    v_item record;
begin
    update dtpg.work_items set cancelled = true
    where key = p_key and execution = p_execution and task = p_task
    returning ctid, worker_id into v_item;
    if not found or v_item.worker_id is not null then
        return '{}';
    end if;
    return dtpg.fail_attempt(v_item.ctid, 'dropped',
        dtpg.failure('TaskCancelledError', 'The task was cancelled while it waited for a worker.'), false);
end $$;

-- Puts claimed items back where they stood in their queues. No attempt is spent.
create or replace function dtpg.unclaim(p_items tid[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_ready dtpg.queue_cursor[];
begin
    with freed as (
        update dtpg.work_items
        set worker_id = null, token = null, ready_at = dtpg.now(), due_at = dtpg.after(options -> 'start_timeout'),
            (queue_id, position) = (
                select id, coalesce(case when id <> queue_id then dtpg.front_of(id, tenant) end, position)
                from (select case when task = 0 then dtpg.requeue(queue_id, key) else queue_id end as id offset 0) q)
        where ctid = any (p_items)
        returning queue_id, position)
    select array(select (queue_id, position)::dtpg.queue_cursor from freed) into v_ready;
    return dtpg.earliest(v_ready);
end $$;

-- sql/functions/backlog.sql

-- The rows of dtpg.backlog, with each queue counted up to p_cap, or to its end for null. A queue's
-- oldest items are at its head.
create or replace function dtpg.count_routes(p_cap integer) returns table (
    kind text, name text, version text, pending bigint, running bigint,
    oldest_pending_at timestamptz, live_workers bigint, last_worker_seen_at timestamptz,
    limited bigint, other_engine bigint, stuck bigint, stuck_since timestamptz,
    unmet bigint, unmet_requirements jsonb
) language plpgsql stable as $$
#variable_conflict use_column
declare
    v_live integer[] := array(select worker_id from dtpg._workers where dtpg.is_live(seen_at));
begin
    return query
    with parts as (
        select q.kind, q.name collate "C", q.version collate "C", q.history collate "C", w.pending, 0 as running, w.since,
               null::timestamptz as stuck_since, q.require
        from dtpg.queues_at(dtpg.all_cursors()) q, lateral (
            select count(*) as pending, min(ready_at) as since
            from (select ready_at from dtpg.ready_items(q.id, q.position) limit p_cap) w) w
        union all
        select q.kind, q.name, q.version, q.history, w.pending, 0, w.since, null, q.require
        from (select * from dtpg.queues where exists (select from dtpg.all_held_items(id) offset 0) offset 0) q, lateral (
            select count(*) as pending, min(ready_at) as since
            from (select ready_at from dtpg.all_held_items(q.id) order by position limit p_cap) w) w
        union all
        -- What a dead worker holds is waiting, although nobody has taken it back yet.
        select kind, name, version, history, (not is_running)::integer, is_running::integer,
               case when not is_running then since end, null, require
        from (select *, coalesce(worker_id = any (v_live), false) as is_running
              from dtpg.work where not is_queued) w
        union all
        select kind, name, version, null, 0, 0, null, since, '{}' from dtpg.stuck_work where worker_id = any (v_live)
        union all
        select r.kind, r.name, coalesce(v.version, ''), null, 0, 0, null, null, '{}'
        from dtpg.routes r left join jsonb_array_elements_text(r.versions) v (version) on true),
    by_requirement as materialized (
        select *, case when pending > 0 then dtpg.missing_label(kind, name, version, require) end as missing_label,
               case when native + sdk = 0 or not dtpg.is_hosted(kind, name, version, 'none', require) then 0
                    when not dtpg.is_hosted(kind, name, version, 'sdk', require) then sdk
                    when not dtpg.is_hosted(kind, name, version, 'native', require) then native
                    else 0 end as other_engine
        from (select kind, name, version, dtpg.unpinned(require) as require, sum(pending) as pending,
                     sum(running) as running, min(since) as since,
                     count(stuck_since) as stuck, min(stuck_since) as stuck_since,
                     coalesce(sum(pending) filter (where history = 'none'), 0) as gated,
                     coalesce(sum(pending) filter (where history = 'native'), 0) as native,
                     coalesce(sum(pending) filter (where history = 'sdk'), 0) as sdk
              from parts group by 1, 2, 3, 4) p),
    counted as (
        select kind, name, version, sum(pending)::bigint as pending, sum(running)::bigint as running,
               min(since) as oldest_pending_at, sum(stuck)::bigint as stuck, min(stuck_since) as stuck_since,
               sum(gated)::bigint as gated, sum(other_engine)::bigint as other_engine,
               coalesce(sum(pending) filter (where missing_label is not null), 0)::bigint as unmet,
               array_agg(jsonb_build_object('require', require, 'pending', pending, 'missing_label', missing_label)
                         order by since) filter (where missing_label is not null) as unmet_requirements
        from by_requirement group by kind, name, version)
    select c.kind::text, c.name, nullif(c.version, ''), c.pending, c.running,
           c.oldest_pending_at, l.live_workers,
           greatest(l.seen_at, (select max(r.last_seen_at) from dtpg.routes r
                                where r.kind = c.kind and r.name = c.name
                                  and dtpg.covers(r.versions, c.version))),
           greatest(0, c.gated - least(dtpg.room_for(c.kind, c.name), case
               when c.gated > 0 and dtpg.has_tenant_limits(c.kind, c.name)
               then dtpg.count_within_tenant_limits(c.kind, c.name, jsonb_build_array(c.version), p_cap) end)),
           c.other_engine, c.stuck, c.stuck_since, c.unmet, coalesce(to_jsonb(c.unmet_requirements[:100]), '[]')
    from counted c, lateral (
        select count(*) filter (where l.worker_id = any (v_live)) as live_workers,
               max(l.seen_at) as seen_at
        from dtpg._workers l where dtpg.hosts(l.filters, l.refused, c.kind, c.name, c.version)) l;
end $$;

-- sql/functions/basics.sql

-- `version` is this schema's. A release that needs `oldest_supported` or later can use it.
create or replace function dtpg.schema_version(out version integer, out oldest_supported integer)
language sql immutable as 'select 2, 2';

-- The moment that many seconds from now, or null for null.
create or replace function dtpg.after(p_seconds jsonb) returns timestamptz
language sql stable as 'select dtpg.now() + make_interval(secs => p_seconds::float8)';

create or replace function dtpg.has_ended(p_status dtpg.status) returns boolean
language sql immutable as $$ select p_status in ('completed', 'failed', 'terminated') $$;

-- Failure details, as workers write them, for a failure that the scheduler itself decides.
create or replace function dtpg.failure(p_error text, p_message text) returns text
language sql stable as $$
    select json_build_object('error_type', 'dtpg.' || p_error, 'message', p_message)::text
$$;

-- The most payload that one call reads or moves, beyond its first item.
create or replace function dtpg.batch_bytes() returns integer
language sql immutable as 'select 8 * 1024 * 1024';

create or replace function dtpg.size(p_payload text) returns integer
language sql immutable as 'select coalesce(octet_length(p_payload), 0)';

-- A turn of dtpg.history as JSON. See `ABBREVIATED` in dtpg/model/history.py.
create or replace function dtpg.expand_events(p_events text) returns json language plpgsql immutable strict as $$
declare
    v_phrases constant text[] := array[
        '[{"type":"OrchestratorStarted","worker":"', '","worker_id":', ',"timestamp":"20',
        '"},{"type":"ExecutionStarted"', '"},{"type":"TaskCompleted","id":', '},{"type":"TaskScheduled","id":',
        '},{"type":"ExecutionCompleted","status":"completed"}]', ',"name":"', '","input":"', ',"result":"',
        '","worker":"', ',"started_at":"20', e'\\":\\"', e'\\":', e',\\"', e'{\\"', e'\\"}'];
begin
    if starts_with(p_events, chr(1)) then
        for v_code in 1 .. cardinality(v_phrases) loop
            p_events := replace(p_events, chr(v_code), v_phrases[v_code]);
        end loop;
    end if;
    return p_events::json;
end $$;

-- sql/functions/browsing.sql

-- What the dashboard and its metrics read. The cost of each read, and the size of its answer, are
-- bounded however large the hub is. dtpg/client/browsing.py has the shape of each answer.

-- The beginning of a payload, and its whole size. Only a whole envelope can be decrypted.
create or replace function dtpg.excerpt(p_payload text, p_characters integer) returns json
language sql stable as $$
    select case when p_payload is not null then
        json_build_object('size', octet_length(p_payload), 'text', case
            when octet_length(p_payload) < greatest(2 * p_characters, 400000) and dtpg.is_sealed(p_payload) then p_payload
            else substr(p_payload, 1, p_characters) end) end
$$;

create or replace function dtpg.browse_hub() returns text
language sql stable security definer set timezone = 'UTC' as $$
    select json_build_object('now', dtpg.now(), 'database', current_database())::text
$$;

create or replace function dtpg.browse_routes(p_cap integer) returns text
language plpgsql stable security definer set timezone = 'UTC' as $$
begin
    return json_build_object(
        'now', dtpg.now(),
        'routes', (select coalesce(json_agg(c), '[]') from (
            select c.*, array(select worker_name from dtpg.routes r
                              where r.kind = c.kind::dtpg.kind and r.name = c.name
                                and dtpg.covers(r.versions, coalesce(c.version, ''))
                              group by worker_name order by max(r.last_seen_at) desc) as hosts
            from dtpg.count_routes(p_cap) c) c),
        'workers', (select coalesce(json_object_agg(name, live), '{}') from (
            select name, count(*) as live from dtpg._workers where dtpg.is_live(seen_at) group by name) l),
        'stalled', (select coalesce(json_object_agg(name, stalled), '{}') from (
            select name, count(*) as stalled from (
                select name from dtpg._instances where stalled_reason is not null
                order by name limit p_cap) o group by name) s));
end $$;

-- Whether the instance has a pending or running activity of that name.
create or replace function dtpg.awaits_activity(p_key bigint, p_name text) returns boolean language plpgsql stable as $$
begin
    return exists (select from (select kind, name, position, due_at from dtpg.items
                                where key = p_key offset 0) w
                   where kind = 'activity' and name = p_name and (position is not null or due_at <= dtpg.now()));
end $$;

-- The keys of all that may match, where an index can tell. Null if there are p_most or more.
create or replace function dtpg.candidates(p_filter jsonb, p_most integer) returns bigint[]
language plpgsql stable as $$
declare
    v_prefix text := p_filter ->> 'prefix';
    v_keys bigint[];
begin
    if p_filter ? 'parent' then
        v_keys := array(
            select key from dtpg._instances
            where parent_key = (select key from dtpg._instances where instance_id = p_filter ->> 'parent')
            limit p_most);
    elsif p_filter ? 'tenant' then
        v_keys := array(select key from dtpg.instances_after(0, p_filter ->> 'tenant') limit p_most);
    elsif p_filter ? 'stalled' then
        v_keys := array(select key from dtpg._instances where stalled_reason is not null
                        order by name limit p_most);
    elsif p_filter ? 'activity' then
        v_keys := array(
            (select w.key from dtpg.queues q, lateral (select key from dtpg.ready_items(q.id, dtpg.lowest_position())) w
             where q.name = p_filter ->> 'activity' and q.kind = 'activity' limit p_most)
            union all
            (select key from dtpg.claimed_items where name = p_filter ->> 'activity')
            union all
            (select key from dtpg.work_items where due_at <= dtpg.now() order by due_at limit p_most));
    elsif v_prefix is not null then
        v_keys := array(select key from dtpg._instances
                        where instance_id >= v_prefix and instance_id <= v_prefix || chr(1114111)
                        order by instance_id limit p_most);
    end if;
    return case when cardinality(v_keys) < p_most then v_keys end;
end $$;

-- A page of the instances that match, newest first, below the key p_before. An index on status
-- would slow every turn, so a search reads at most p_scan instances and says where it stopped.
create or replace function dtpg.browse_instances(p_filter jsonb, p_before bigint, p_limit integer, p_scan integer)
returns text language plpgsql stable security definer set timezone = 'UTC' as $$
declare
    v_candidates bigint[] := dtpg.candidates(p_filter, p_scan / 5);
    v_parent text := p_filter ->> 'parent';
    v_activity text := p_filter ->> 'activity';
    v_keys bigint[];
    v_stopped_at bigint;
begin
    v_keys := array(
        select key from (
            (select key, parent_id, dtpg.matches(o, p_filter) as is_match from dtpg._instances o
             where v_candidates is null and key < p_before order by key desc limit p_scan)
            union all
            (select key, parent_id, dtpg.matches(o, p_filter) from dtpg._instances o
             where key = any (v_candidates) and key < p_before order by key desc)) o
        where is_match and (v_parent is null or parent_id = v_parent)
          and (v_activity is null or dtpg.awaits_activity(key, v_activity))
        limit p_limit + 1);
    if v_candidates is null and cardinality(v_keys) <= p_limit then
        select key + 1 into v_stopped_at from dtpg._instances
        where key < p_before order by key desc offset p_scan limit 1;
    end if;
    return json_build_object(
        'older', case when cardinality(v_keys) > p_limit then v_keys[p_limit] else v_stopped_at end,
        'gave_up', v_stopped_at is not null,
        'rows', (select coalesce(json_agg(o order by o.key desc), '[]') from (
            select key, instance_id, name, version, status, created_at, updated_at, parent_id,
                   stalled_reason is not null as is_stalled
            from dtpg._instances where key = any (v_keys[:p_limit])) o));
end $$;

-- What dtpg.read_states leaves out or gives whole, and a stretch of the history: from the turn
-- p_turn on, or up to it. A stretch is at most 1000 turns, and 1 MiB beyond its first.
create or replace function dtpg.browse_instance(p_instance_id text, p_turn integer, p_backwards boolean, p_characters integer)
returns text language plpgsql stable security definer set timezone = 'UTC' as $$
begin
    return (
        select json_build_object(
            'turns', o.turns, 'execution', o.execution, 'is_cancelled', o.cancelled,
            'input', dtpg.excerpt(o.input, p_characters), 'output', dtpg.excerpt(o.output, p_characters),
            'custom_status', dtpg.excerpt(o.custom_status, p_characters),
            'first_turn', coalesce(h.first_turn, 0), 'stretch', coalesce(h.events, '[]'))
        from dtpg._instances o, lateral (
            select min(turn) as first_turn, json_agg(events order by turn) as events from (
                select turn, events, sum(octet_length(events)) over (
                           order by case when p_backwards then -turn else turn end)
                       - octet_length(events) as bytes_before
                from dtpg.history
                where key = o.key and turn between
                    case when p_backwards then least(p_turn, o.turns - 1) - 999 else p_turn end
                    and case when p_backwards then p_turn else p_turn + 999 end) t
            where bytes_before < 1024 * 1024) h
        where o.instance_id = p_instance_id and o.kind = 'orchestration');
end $$;

-- The work items of some of an instance's unfinished activities.
create or replace function dtpg.browse_tasks(p_instance_id text, p_tasks jsonb) returns text
language plpgsql stable security definer set timezone = 'UTC' as $$
begin
    return (
        select coalesce(json_agg(w), '[]')
        from dtpg._instances o, jsonb_array_elements_text(p_tasks) t (task), lateral (
            select task, attempt, ready_at, worker_id is not null as is_claimed,
                   position is null as is_delayed,
                   (select name from dtpg._workers l where l.worker_id = w.worker_id) as worker,
                   dtpg.is_hosted(kind, name, version, 'none', require) as is_hosted
            from dtpg.items w
            where key = o.key and execution = o.execution and task = t.task::integer offset 0) w
        where o.instance_id = p_instance_id);
end $$;

-- A page of the entities whose ids begin with p_prefix, in id order, after the id p_after.
create or replace function dtpg.browse_entities(p_prefix text, p_after text, p_limit integer, p_characters integer, p_cap integer)
returns text language plpgsql stable security definer set timezone = 'UTC' as $$
begin
    return (
        select coalesce(json_agg(e), '[]') from (
            select instance_id as entity_id, name, updated_at, dtpg.excerpt(output, p_characters) as state,
                   (select instance_id from dtpg._instances where key = o.locked_by) as locked_by,
                   (select count(*) from (
                       select from dtpg.inbox where key = o.key and type = 'operation' limit p_cap) i) as backlog
            from dtpg._instances o
            where instance_id >= p_prefix and instance_id <= p_prefix || chr(1114111)
              and instance_id > p_after and kind = 'entity'
            order by instance_id limit p_limit) e);
end $$;

create or replace function dtpg.browse_dead_letters(p_after bigint, p_limit integer, p_characters integer)
returns text language plpgsql stable security definer set timezone = 'UTC' as $$
begin
    return (
        select coalesce(json_agg(d), '[]') from (
            select id, type, target_id, name, version, sender_id, created_at, awaits_operation,
                   dtpg.excerpt(payload, p_characters) as payload, failure
            from dtpg._dead_letters where id > p_after order by id limit p_limit) d);
end $$;

-- sql/functions/checks.sql

-- Checks on what enters from outside. Error codes:
--   DT400 a bad argument   DT404 no such instance   DT406 no such schedule   DT409 the id is taken   DT410 it has ended
--   DT412 the wrong status for this   DT413 past a limit   DT419 the worker's lease is gone
--   DT423 a stored payload was collected before its reference came
--   DT425 a transactional activity committed by itself

create or replace function dtpg.check_name(p_what text, p_value text) returns void language plpgsql as $$
begin
    if p_value is null or p_value !~ '\S' then
        raise exception 'The % is empty.', p_what using errcode = 'DT400';
    elsif octet_length(p_value) > 512 then
        raise exception 'The % is % bytes long, and the limit is 512.', p_what, octet_length(p_value)
            using errcode = 'DT413';
    end if;
end $$;

create or replace function dtpg.check_instance_id(p_id text) returns void language plpgsql as $$
begin
    perform dtpg.check_name('instance id', p_id);
    if p_id like '@%' then
        raise exception 'The instance id "%" begins with @, which marks an entity.', p_id
            using errcode = 'DT400';
    end if;
end $$;

-- Every client must be able to hold it, in any time zone.
create or replace function dtpg.check_time(p_what text, p_value timestamptz) returns void language plpgsql strict as $$
begin
    if extract(year from p_value) not between 2 and 9998 then
        raise exception '% is %, which is no usable time.', p_what, p_value using errcode = 'DT400';
    end if;
end $$;

create or replace function dtpg.check_tags(p_tags jsonb) returns void language plpgsql strict as $$
declare
    v_count integer;
begin
    if jsonb_typeof(p_tags) <> 'object' or p_tags @? 'strict $.* ? (@.type() != "string")' then
        raise exception 'The tags must be an object of strings.' using errcode = 'DT400';
    end if;
    v_count := (select count(*) from jsonb_object_keys(p_tags));
    if v_count > 100 then
        raise exception 'There are % tags, and the limit is 100.', v_count using errcode = 'DT413';
    end if;
    perform dtpg.check_name('tag name', t.key),
            case when t.value <> '' then dtpg.check_name('tag ' || t.key, t.value) end
    from jsonb_each_text(p_tags) t;
end $$;

-- Works on the text: as jsonb, a legal payload of tiny arrays would take hundreds of megabytes.
create or replace function dtpg.depth(p_json text) returns integer language plpgsql immutable as $$
declare
    -- The brackets outside strings, all made square.
    v_brackets text collate "C" := translate(regexp_replace(
        translate(replace(replace(p_json, chr(92) || chr(92), ''), chr(92) || '"', ''), ',: ', ''),
        '"[^"]*"|[^][{}"]+', '', 'g'), '{}', '[]');
    v_width integer;
begin
    -- Filling a valley, such as ]][[, leaves the highest peak as high as it was.
    while strpos(v_brackets, '][') > 0 loop
        foreach v_width in array '{64, 16, 4, 1}'::integer[] loop
            v_brackets := replace(v_brackets, repeat(']', v_width) || repeat('[', v_width), '');
        end loop;
    end loop;
    return octet_length(v_brackets) / 2;
end $$;

-- Returns the payload as it is stored. JSON's null is None, and SQL's null is no payload.
create or replace function dtpg.checked_payload(p_what text, p_value json) returns text language plpgsql as $$
declare
    v_text text := p_value::text;
begin
    if octet_length(v_text) > 16777216 then
        raise exception 'The % is % bytes long, and the limit is 16777216.',
            p_what, octet_length(v_text) using errcode = 'DT413';
    end if;
    if octet_length(v_text) > 400 and dtpg.depth(v_text) > 200 then
        raise exception 'The % is nested more than 200 levels deep, which is the limit.', p_what
            using errcode = 'DT413';
    end if;
    return case when json_typeof(p_value) = 'null' then 'null'
                when dtpg.is_sealed(v_text) then ' ' || v_text  -- so that it is not taken for an envelope
                else v_text end;
end $$;

create or replace function dtpg.entity_id(p_name text, p_key text) returns text language plpgsql as $$
begin
    perform dtpg.check_name('entity name', p_name), dtpg.check_name('entity key', p_key);
    if p_name || p_key like '%@%' then
        raise exception 'An entity''s name and key cannot contain @.' using errcode = 'DT400';
    end if;
    perform dtpg.check_name('entity id', '@' || p_name || '@' || p_key);
    -- ASCII letters only, so that neither the server's locale nor the caller's language matters.
    return '@' || lower(p_name collate "C") || '@' || p_key;
end $$;

-- sql/functions/claim.sql

-- Claims up to p_slots items of one queue, from the cursor on. Starting there, and not at the queue's
-- first index entry, steps over the dead rows that an old snapshot keeps from vacuum.
-- With p_largest, it passes over items that would bring the worker more bytes than that.
-- With p_only, it takes no other items.
create or replace function dtpg.claim_from(
    p_worker_id integer, p_token bigint, p_cursor dtpg.queue_cursor, p_slots integer, p_bytes bigint,
    p_largest integer, p_only tid[] default null
) returns dtpg.claimed language plpgsql as $$
declare
    v_claim dtpg.claimed;
    v_items tid[];
    v_sizes integer[];
    v_count integer;
begin
    select array_agg(w.ctid), array_agg(w.bytes), sum(w.bytes) into v_items, v_sizes, v_claim.bytes
    from (select ctid, bytes from dtpg.work_items
          where queue_id = p_cursor.queue_id and worker_id is null and position >= p_cursor.position
            and dtpg.is_claimable(key, task, due_at, bytes, p_largest) and (p_only is null or ctid = any (p_only)) is true
          order by position limit p_slots
          for update skip locked) w;
    if v_items is null then
        return dtpg.nothing_claimed();
    end if;
    -- Items are taken until the bytes are used up, so the last may go past them.
    v_count := cardinality(v_items);
    while v_claim.bytes - v_sizes[v_count] >= p_bytes loop
        v_claim.bytes := v_claim.bytes - v_sizes[v_count];
        v_count := v_count - 1;
    end loop;

    with taken as (
        update dtpg.work_items w
        set worker_id = p_worker_id, token = p_token, ready_at = dtpg.now(),
            due_at = dtpg.after(w.options -> 'timeout')
        where w.ctid = any (v_items[:v_count])
        returning w.key, w.position, w.due_at, w.deaths,
                  w.task = 0 and exists (select from dtpg.inbox where key = w.key offset 0) as has_mail, (
            select case  -- `Invocation` and `ClaimedTurn` of dtpg/model/exchange.py
                when w.task <> 0 then json_build_array(
                    w.key, w.execution, w.task, coalesce(i.former_id, i.instance_id),
                    i.request_id, i.trace, w.input, w.attempt, w.heartbeat, w.cancelled, w.options -> 'context',
                    nullif(w.tenant, ''))
                else json_build_array(
                    w.key, i.execution, i.turns, i.rewinds, i.instance_id, i.request_id, i.trace, i.parent_id,
                    case when i.kind = 'entity' then i.output when i.turns = 0 then i.input end, i.tenant)
            end from dtpg._instances i where i.key = w.key) as item)
    select coalesce(json_agg(item) filter (where item is not null), '[]'), array_agg(key),
           count(due_at) > 0, max(deaths), array_agg(key) filter (where has_mail),
           case when v_count = p_slots or v_count < cardinality(v_items) then max(position) + 1 end, max(position)
    into v_claim.items, v_claim.keys, v_claim.has_deadlines, v_claim.deaths, v_claim.with_mail, v_claim.resume_at,
         v_claim.last_position
    from taken;
    return v_claim;
end $$;

create or replace function dtpg.is_claimable(p_key bigint, p_task integer, p_due_at timestamptz, p_bytes integer, p_largest integer)
returns boolean language sql stable as $$
    select coalesce(p_due_at > dtpg.now(), true)  -- else its wait for a worker has timed out
       and (p_largest is null or p_bytes <= p_largest and (p_task <> 0 or dtpg.has_little_to_read(p_key, p_largest)))
$$;

create or replace function dtpg.nothing_claimed(p_resume_at bigint default null) returns dtpg.claimed
language sql immutable as $$ select ('[]', '{}', 0, false, p_resume_at, null, 0, null, null)::dtpg.claimed $$;

-- Whether an instance's input, history and mail are that small. No large payload is read to find out.
create or replace function dtpg.has_little_to_read(p_key bigint, p_bytes integer) returns boolean
language plpgsql stable as $$
begin
    return not exists (
        select from (
            select sum(bytes) over (rows unbounded preceding) as total
            from (select dtpg.full_size(input) as bytes from dtpg._instances where key = p_key
                  union all
                  (select dtpg.full_size(payload) from dtpg.inbox where key = p_key order by id limit 1000)
                  union all
                  select case when dtpg.size(events) > p_bytes then dtpg.size(events)
                              when dtpg.references_in(events) = '{}' then dtpg.size(events)
                              else p_bytes + 1 end
                  from dtpg.history where key = p_key) parts) running
        where total > p_bytes);
end $$;

-- Of these queues, those that the worker may take from, in the order in which they are served: by
-- kind, by name as asked, by priority, and running instances before new ones. Suspects come last.
-- `names_left` counts, for each, its own name and the later ones of its kind.
create or replace function dtpg.serving_order(
    p_worker dtpg._workers, inout cursors dtpg.queue_cursor[], out names_left integer[]
) language plpgsql as $$
declare
    v_ordered dtpg.queue_cursor[];
    v_has_tenants boolean;
begin
    select coalesce(array_agg((id, position)::dtpg.queue_cursor), '{}'), array_agg(names), count(tenants_since) > 0
    into v_ordered, names_left, v_has_tenants
    from (select id, position, tenants_since, dense_rank() over (partition by kind order by name_place desc) as names
          from (select distinct on (id) *, min(place) over (partition by kind, name) as name_place
                from dtpg.queues_at(cursors) where dtpg.may_take(p_worker, kind, name, version, history, require)
                order by id, position) q
          order by kind, name_place, is_suspect, priority desc, history = 'none', position) ordered;
    cursors := case when v_has_tenants then dtpg.take_turns_among_queues(v_ordered, cursors) else v_ordered end;
end $$;

-- How many items a name may claim with its share of the slots. It gets no more slots than any of
-- its groups has left, and a batch activity puts many items in each.
create or replace function dtpg.items_that_fit(p_slots jsonb, p_kind dtpg.kind, p_name text, p_share integer)
returns integer language plpgsql immutable as $$
declare
    v_batch jsonb := p_slots -> 'batches' -> p_name;
begin
    if p_kind <> 'activity' then
        return p_share;
    end if;
    select greatest(least(p_share, min((g -> 'slots')::integer)), 0) into p_share
    from jsonb_array_elements(p_slots -> 'groups') g where g -> 'names' ? p_name;
    return coalesce(
        least(p_share * (v_batch -> 'size')::bigint + (v_batch -> 'spare')::bigint, (v_batch -> 'most')::bigint),
        p_share);
end $$;

-- The slots that so many items of a name have used, and what that leaves.
create or replace function dtpg.use_slots(
    inout slots jsonb, p_kind dtpg.kind, p_name text, p_items integer, out used integer
) language plpgsql immutable as $$
declare
    v_size integer := slots -> 'batches' -> p_name -> 'size';
    v_spare integer := slots -> 'batches' -> p_name -> 'spare';
begin
    used := p_items;
    if p_kind <> 'activity' then
        return;
    elsif v_size is not null then
        used := ceil(greatest(p_items - v_spare, 0)::float8 / v_size);
        slots := jsonb_set(slots, array['batches', p_name, 'spare'], to_jsonb(v_spare + used * v_size - p_items));
    end if;
    slots := jsonb_set(slots, '{groups}', (
        select coalesce(jsonb_agg(case when g -> 'names' ? p_name
            then jsonb_set(g, '{slots}', to_jsonb((g -> 'slots')::integer - used)) else g end), '[]')
        from jsonb_array_elements(slots -> 'groups') g));
end $$;

-- Shares a worker's free slots among the names of these queues. p_slots is `Slots` of
-- dtpg/model/exchange.py.
create or replace function dtpg.claim(
    p_worker dtpg._workers, p_token bigint, p_cursors dtpg.queue_cursor[], p_slots jsonb
) returns dtpg.claims_outcome language plpgsql as $$
declare
    v_outcome dtpg.claims_outcome;
    v_names_left integer[];
    v_queue dtpg.queues;
    v_cursor dtpg.queue_cursor;
    v_claim dtpg.claimed;
    v_kind dtpg.kind;
    v_name text;
    v_free integer;
    v_share integer;
    v_slots integer;
    v_taken integer;
    v_is_new boolean;
    v_starts integer := p_slots -> 'starts';
    v_bytes bigint;
    v_largest integer;
    v_is_checked boolean := cardinality(p_cursors) > 1;  -- by dtpg.serving_order, which one queue is spared
begin
    if v_is_checked then
        select * into p_cursors, v_names_left from dtpg.serving_order(p_worker, p_cursors);
    end if;
    for v_place in 1 .. cardinality(p_cursors) loop
        v_cursor := p_cursors[v_place];
        select * into v_queue from dtpg.queues
        where id = v_cursor.queue_id
          and (v_is_checked or dtpg.may_take(p_worker, kind, name, version, history, require));
        continue when not found;
        if v_queue.kind is distinct from v_kind then
            v_kind := v_queue.kind;
            v_free := coalesce((p_slots -> v_kind::text)::integer, 0);
            v_name := null;
            -- For each kind anew, or large inputs of new instances would keep activities waiting.
            v_bytes := least(dtpg.batch_bytes(), (p_slots -> 'bytes')::bigint);
            v_largest := p_slots -> 'largest' -> v_kind::text;
        end if;
        if v_queue.name is distinct from v_name then
            v_name := v_queue.name;
            v_share := ceil(v_free::float8 / coalesce(v_names_left[v_place], 1));
            if p_slots ?| '{groups, batches}' then
                v_share := dtpg.items_that_fit(p_slots, v_kind, v_name, v_share);
            end if;
        end if;
        v_is_new := dtpg.is_new(v_kind, v_queue.history);
        v_slots := least(v_share, case when v_is_new then v_starts end);

        if v_slots <= 0 or v_bytes <= 0 then
            v_claim := dtpg.nothing_claimed(v_cursor.position);
        elsif p_worker.has_limits then
            v_claim := dtpg.claim_within_limit(
                p_worker.worker_id, p_token, v_queue, v_cursor, v_slots, v_bytes, v_largest);
        else
            v_claim := dtpg.claim_from(p_worker.worker_id, p_token, v_cursor, v_slots, v_bytes, v_largest);
        end if;
        if v_queue.tenants_since is not null and v_claim.last_position is not null then
            v_claim := dtpg.note_served(v_queue.id, v_claim);
        end if;
        v_outcome.claims := v_outcome.claims || json_build_array(
            dtpg.describe_cursor(v_queue.id, v_cursor.position, v_kind, v_name, v_is_new, v_queue.is_suspect),
            v_queue.version, v_claim.resume_at, v_claim.items, v_claim.deaths);
        v_outcome.limited_for := least(v_outcome.limited_for, v_claim.limited_for);
        if v_claim.resume_at is null and v_largest is null then  -- else large items may be left
            v_outcome.drained := v_outcome.drained || v_queue.id;
        end if;

        v_taken := cardinality(v_claim.keys);
        continue when v_taken = 0;
        v_outcome.has_deadlines := v_outcome.has_deadlines or v_claim.has_deadlines;
        -- Their code runs on through a crash, after which a lost claim's token could be given out again.
        v_outcome.must_be_durable := v_outcome.must_be_durable or v_kind in ('activity', 'entity');
        if v_kind <> 'activity' then
            -- An entity may have signals that waited for this worker, which are not in its inbox.
            v_outcome.with_mail := v_outcome.with_mail
                || case when v_kind = 'entity' then v_claim.keys else v_claim.with_mail end;
        end if;
        exit when v_place = cardinality(p_cursors);  -- spares the last queue these sums
        v_share := v_share - v_taken;
        v_bytes := v_bytes - v_claim.bytes;
        v_starts := v_starts - v_taken * v_is_new::integer;
        if p_slots ?| '{groups, batches}' then
            select * into p_slots, v_taken from dtpg.use_slots(p_slots, v_kind, v_name, v_taken);
        end if;
        v_free := v_free - v_taken;
    end loop;
    return v_outcome;
end $$;

-- `Cursor` of dtpg/model/exchange.py.
create or replace function dtpg.describe_cursor(
    p_queue_id integer, p_position bigint, p_kind dtpg.kind, p_name text, p_is_new boolean, p_is_suspect boolean
) returns json language sql stable as $$
    select json_build_array(p_queue_id, p_position, p_kind, p_name, p_is_new, p_is_suspect)
$$;

-- sql/functions/dead_letters.sql

-- Failed signals, undeliverable events and refused starts. Nobody waits for their outcome, so they
-- are kept with their error.

create or replace function dtpg.id_of(p_key bigint) returns text language plpgsql stable strict as $$
begin
    return (select coalesce(former_id, instance_id) from dtpg._instances where key = p_key);
end $$;

-- Keeps the signals that failed in these entities' turns, and forgets the waiting ones that ran.
create or replace function dtpg.record_signals(p_turns dtpg.committed_turn[]) returns void language plpgsql as $$
begin
    delete from dtpg._dead_letters where id = any (array(
        select s.id::bigint from unnest(p_turns) t, jsonb_array_elements(t.actions -> 'resumed_signals') s (id)));
    insert into dtpg._dead_letters (type, target_id, name, sender_id, payload, failure, awaits_operation, tenant)
    select 'signal', t.instance_id, s.name, dtpg.id_of(s.sender_key), s.payload, s.failure,
           s.awaits_operation is true, s.tenant
    from unnest(p_turns) t, jsonb_to_recordset(t.actions -> 'failed_signals') s (
        name text, sender_key bigint, payload text, failure text, awaits_operation boolean, tenant text);
end $$;

-- The signals to this entity that wait for one of these operations, oldest first. A locked entity
-- serves only its holder.
create or replace function dtpg.waiting_signals(p_operations jsonb, p_entity_id text, p_locked_by bigint)
returns setof dtpg._dead_letters language sql stable as $$
    select * from (select * from dtpg._dead_letters where target_id = p_entity_id and awaits_operation
                   order by id offset 0) u
    where p_operations -> split_part(p_entity_id, '@', 2) ? name
      and (p_locked_by is null or sender_id = dtpg.id_of(p_locked_by))
$$;

create or replace function dtpg.has_waiting_signals(p_operations jsonb, p_entity_id text, p_locked_by bigint)
returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg.waiting_signals(p_operations, p_entity_id, p_locked_by));
end $$;

-- Gives a turn to the entities that have signals waiting for one of this worker's operations.
-- Whichever worker has the operation finds them at the head of the entity's mail.
create or replace function dtpg.wake_for_waiting_signals(p_worker dtpg._workers) returns void language plpgsql as $$
declare
    v_keys bigint[];
begin
    v_keys := array(
        select distinct o.key
        from jsonb_each(p_worker.operations) e, jsonb_array_elements_text(e.value) p (operation),
        lateral (select distinct target_id from dtpg._dead_letters
                 where awaits_operation and split_part(target_id, '@', 2) = e.key and name = p.operation
                 order by target_id limit 1000) u,
        lateral (select key from dtpg._instances where instance_id = u.target_id and locked_by is null
                 for no key update skip locked) o
        where dtpg.declares(p_worker.filters, 'entity', e.key, ''));
    if v_keys <> '{}' then
        perform dtpg.announce(dtpg.wake(v_keys));
    end if;
end $$;

-- Removes a dead letter, and returns it. Its fields are null if there is none.
create or replace function dtpg.take_dead_letter(p_id bigint) returns dtpg._dead_letters language plpgsql as $$
declare
    v_letter dtpg._dead_letters;
    v_entity_key bigint;
begin
    select key into v_entity_key from dtpg._instances
    where instance_id = (select target_id from dtpg._dead_letters where id = p_id and awaits_operation)
    for no key update;
    delete from dtpg._dead_letters where id = p_id returning * into v_letter;
    if v_entity_key is not null then
        -- A turn that is under way may have been given this signal, and must not count.
        delete from dtpg.work_items where key = v_entity_key and execution = 0 and task = 0;
        perform dtpg.announce(dtpg.wake_entities(array[v_entity_key]));
    end if;
    return v_letter;
end $$;

-- Sends it again as a client would, by default to the same target. If that is refused, the letter
-- stays. Returns false if there is none.
create or replace function dtpg.resend_dead_letter(p_id bigint, p_target_id text) returns boolean language plpgsql as $$
declare
    v_letter dtpg._dead_letters;
    v_target_id text;
begin
    -- Before the letter, as a rewind locks them.
    perform from dtpg._instances where key = (select held_by from dtpg._dead_letters where id = p_id) for no key update;
    v_letter := dtpg.take_dead_letter(p_id);
    v_target_id := coalesce(p_target_id, v_letter.target_id);
    if v_letter.id is null then
        return false;
    elsif dtpg.is_entity_id(v_target_id) <> (v_letter.type = 'signal') then
        raise exception 'The dead letter % is a %, which cannot go to "%".', p_id, v_letter.type, v_target_id
            using errcode = 'DT400';
    end if;
    case v_letter.type
        when 'signal' then
            perform dtpg.send_signal(v_target_id, v_letter.name, v_letter.payload, null, null);
        when 'event' then
            perform dtpg.send_event(v_target_id, v_letter.name, v_letter.payload, null);
            perform dtpg.check_tenant_of(v_target_id, v_letter.options ->> 'tenant');
            -- A rewind would apply the event a second time.
            update dtpg._instances set rewind = coalesce(rewind, '{}') || '{"obstacle": "resent"}'
            where key = v_letter.held_by and coalesce(rewind ->> 'obstacle', 'work') = 'work';
        when 'start' then
            perform dtpg.start_many(jsonb_build_object(
                'request_id', gen_random_uuid(), 'name', v_letter.name, 'version', v_letter.version,
                'require', v_letter.require, 'tenant', v_letter.tenant,
                'instances', jsonb_build_array(jsonb_build_array(v_target_id, v_letter.payload))));
    end case;
    perform dtpg.relay_now(v_target_id);
    return true;
end $$;

-- Deletes some of those that are older than p_age, and says whether there may be more. A signal
-- that waits for its operation has not failed, and stays.
create or replace function dtpg.expire_dead_letters(p_age interval) returns boolean language plpgsql strict as $$
declare
    v_ids bigint[] := array(
        select u.id
        from (select id, created_at from dtpg._dead_letters where not awaits_operation order by id limit 1000) u,
        lateral (select from dtpg._dead_letters where id = u.id and u.created_at < dtpg.now() - p_age
                 for update skip locked) locked);
begin
    delete from dtpg._dead_letters where id = any (v_ids);
    return cardinality(v_ids) = 1000;
end $$;

-- sql/functions/debouncing.sql

-- One start for a burst of calls. The first makes an instance with a delayed start, and each later one
-- replaces its input and moves its start. That ends when its time comes, which is before a worker can
-- claim it, so no input changes under a turn.
--
-- A key's instances are numbered in their ids. So a key needs no row of its own, and callers that
-- cannot see each other's transactions still name the same instance.

-- "@@", which no instance id can begin with, and then how the ids of this key's instances begin.
create or replace function dtpg.debounce_target(p_options jsonb, p_key text) returns text language sql stable as $$
    select concat('@@debounce:', left(p_key, 64), ':', left(encode(sha256(convert_to(
        jsonb_build_array(p_options ->> 'name', p_options ->> 'tenant', p_key)::text, 'UTF8')), 'hex'), 24), ':')
$$;

create or replace function dtpg.is_debounce_target(p_target_id text) returns boolean
language sql immutable as $$ select p_target_id like '@@debounce:%' $$;

-- The id of the key's instance that is still waiting, or else the id for a new one.
create or replace function dtpg.debounced_id(p_target_id text) returns text language plpgsql stable as $$
declare
    v_prefix text := substr(p_target_id, 3);
    v_last record;
begin
    select key, instance_id into v_last from dtpg._instances
    where instance_id between v_prefix || '0000000000' and v_prefix || '9999999999'
      and substr(instance_id, length(v_prefix) + 1) ~ '^[0-9]{10}$'
    order by instance_id desc limit 1;
    if found and dtpg.awaits_its_start(v_last.key) then
        return v_last.instance_id;
    end if;
    return v_prefix || lpad((coalesce(right(v_last.instance_id, 10)::bigint, 0) + 1)::text, 10, '0');
end $$;

-- The time is that of the statement's beginning, and maintenance may have readied the item since.
create or replace function dtpg.awaits_its_start(p_key bigint) returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg._instances where key = p_key and start_at > dtpg.now()
                     and status in ('pending', 'suspended') and execution = 1 and turns = 0)
       and not exists (select from dtpg.work_items where key = p_key and position is not null);
end $$;

-- p_request is {key, wait, max_wait, options, input}, with the durations in seconds. Returns the instance id.
create or replace function dtpg.request_debounce(p_request jsonb) returns text language plpgsql as $$
declare
    v_target_id text := dtpg.debounce_target(p_request -> 'options', p_request ->> 'key');
    v_wait numeric := p_request ->> 'wait';
    v_max_wait numeric := p_request ->> 'max_wait';
    v_id text;
begin
    perform dtpg.check_name('debounce key', p_request ->> 'key'), dtpg.check_start_options(p_request -> 'options');
    if v_wait is null or least(v_wait, v_max_wait) < 0 or greatest(v_wait, v_max_wait) > 365000 * 86400.0 then
        raise exception 'wait and max_wait must be from zero to 1000 years, and only max_wait may be null.'
            using errcode = 'DT400';
    end if;
    insert into dtpg.start_requests (target_id, wait, max_wait, options, input)
    values (v_target_id, make_interval(secs => v_wait), make_interval(secs => v_max_wait),
            p_request -> 'options', p_request ->> 'input');
    if not p_request ? 'in_transaction' then
        v_id := dtpg.finish_start_request(v_target_id);
    end if;
    return coalesce(v_id, dtpg.debounced_id(v_target_id));
end $$;

-- Carries out the last of a key's requests, which outdates the others. Returns the instance id.
create or replace function dtpg.apply_debounces(p_target_id text) returns text language plpgsql as $$
declare
    v_id text := dtpg.debounced_id(p_target_id);
    v_key bigint;
    v_last dtpg.start_requests;
begin
    select key into v_key from dtpg._instances where instance_id = v_id for no key update;
    if found and not dtpg.awaits_its_start(v_key) then
        raise exception 'The instance has just begun.' using errcode = 'DT409';
    end if;
    with taken as (delete from dtpg.start_requests where target_id = p_target_id returning *)
    select * into v_last from taken order by id desc limit 1;
    if not found then
        return v_id;
    elsif v_key is null then
        perform dtpg.start_many(v_last.options || jsonb_build_object(
            'request_id', gen_random_uuid(), 'start_at', dtpg.now() + least(v_last.wait, v_last.max_wait),
            'instances', jsonb_build_array(jsonb_build_array(v_id, v_last.input))));
    else
        perform dtpg.postpone_start(v_key, v_last);
    end if;
    return v_id;
end $$;

-- Gives a locked instance that awaits its start the input, the options and the wait of a later call.
create or replace function dtpg.postpone_start(p_key bigint, p_request dtpg.start_requests) returns void language plpgsql as $$
declare
    v_was_due_at timestamptz := (select start_at from dtpg._instances where key = p_key);
    v_due_at timestamptz;
begin
    update dtpg._instances
    set start_at = least(dtpg.now() + p_request.wait, created_at + p_request.max_wait), updated_at = dtpg.now(),
        input = p_request.input, version = coalesce(o.version, ''), priority = coalesce(o.priority, 0),
        tags = o.tags, trace = o.trace, require = coalesce(dtpg.checked_requirement(o.require), '{}')
    from jsonb_to_record(p_request.options) o (version text, priority smallint, tags jsonb, trace text, require jsonb)
    where key = p_key returning start_at into v_due_at;
    -- The options decide its queue.
    delete from dtpg.work_items where key = p_key and execution = 0 and task = 0;
    perform dtpg.announce(dtpg.enqueue(array[p_key]));
    if v_due_at < v_was_due_at then  -- workers learn of a later time when they wake for the earlier
        perform dtpg.announce_maintenance();
    end if;
end $$;

create or replace function dtpg.debounce(
    name text, key text, wait interval, input json default null, max_wait interval default null,
    version text default null, tags jsonb default null, priority integer default 0, require jsonb default null,
    tenant text default null
) returns text language plpgsql security definer as $$
begin
    return dtpg.request_debounce(jsonb_build_object(
        'in_transaction', true, 'key', key, 'wait', extract(epoch from wait), 'max_wait', extract(epoch from max_wait),
        'input', dtpg.checked_payload('input', input),
        'options', dtpg.start_options(name, version, tags, priority, require, tenant)));
end $$;
comment on function dtpg.debounce is 'Starts an orchestration once, when the calls with this key have paused.';

-- sql/functions/demand.sql

-- An autoscaler's metric: pending plus running work. It stops counting at `cap`, to stay cheap.
-- With `labels`, it counts only what a worker that has those may take.
create or replace function dtpg.demand(
    kind text, name text, version text default null, cap integer default 10000, labels jsonb default null
) returns bigint language plpgsql stable security definer as $$
begin
    if kind is null or kind <> all (enum_range(null::dtpg.kind)::text[]) then
        raise exception 'The kind is "%", and must be orchestration, activity or entity.', kind
            using errcode = 'DT400';
    end if;
    return dtpg.count_work(
        kind::dtpg.kind, case when kind = 'entity' then lower(name collate "C") else name end,
        case when version is null then '[]' else jsonb_build_array(version) end, cap,
        case when labels is not null then array[dtpg.checked_labels(labels)] end);
end $$;
comment on function dtpg.demand is 'Pending plus running work items of one name, up to a cap.';

-- A pinned item counts for every worker with its labels, so that its own is not scaled to zero.
create or replace function dtpg.any_meets(p_label_sets jsonb[], p_require jsonb) returns boolean language plpgsql immutable as $$
begin
    return exists (select from unnest(p_label_sets) labels
                   where dtpg.meets(labels, dtpg.without_needs(dtpg.unpinned(p_require))));
end $$;

-- A null p_label_sets counts the work of every requirement.
create or replace function dtpg.count_work(
    p_kind dtpg.kind, p_name text, p_versions jsonb, p_cap bigint, p_label_sets jsonb[] default null
) returns bigint language plpgsql stable as $$
declare
    v_room integer := dtpg.room_for(p_kind, p_name);
    v_allowed bigint;  -- of the waiting work, by its tenants' limits
begin
    if p_cap < 0 then
        raise exception 'The cap is %, and must be 0 or more.', p_cap using errcode = 'DT400';
    end if;
    -- What a limit held back stays held after its removal, until a worker promotes it.
    if dtpg.has_tenant_limits(p_kind, p_name)
       or exists (select from dtpg.promotions where due_at <= dtpg.now() and name = p_name and kind = p_kind) then
        v_allowed := dtpg.count_within_tenant_limits(
            p_kind, p_name, p_versions, case when p_cap < 10000 then 10000 else p_cap end, p_label_sets);
    elsif v_room is null then
        return (select count(*) from (
            select from dtpg.work w
            where w.kind = p_kind and w.name = p_name and dtpg.covers(p_versions, w.version)
              and (w.require = '{}' or p_label_sets is null or dtpg.any_meets(p_label_sets, w.require))
            limit p_cap) w);
    end if;
    -- More workers would not help with what a limit holds back.
    return least(p_cap, (
        select sum(items) + least(coalesce(v_allowed, 0), v_room)
        from (values (false, p_cap), (true, case when v_allowed is null then least(p_cap, v_room) else 0 end))
            part (is_gated, cap),
        lateral (select count(*) as items from (
            select from dtpg.work w
            where w.kind = p_kind and w.name = p_name and dtpg.covers(p_versions, w.version)
              and (w.require = '{}' or p_label_sets is null or dtpg.any_meets(p_label_sets, w.require))
              and (w.worker_id is null and dtpg.is_gated(w.history)) = part.is_gated
              -- Spares a pass over a backlog that is all held back.
              and (part.is_gated or not w.is_queued or p_kind = 'orchestration')
            limit part.cap) w) w));
end $$;

-- sql/functions/diagnosis.sql

-- The facts behind `dtpg doctor`. dtpg/client/diagnosis.py puts them into words.
-- Every count stops at a cap, so that a diagnosis costs the same however large the hub is.

create or replace function dtpg.diagnosis_cap() returns integer language sql immutable as 'select 10000';

create or replace function dtpg.is_hosted(
    p_kind dtpg.kind, p_name text, p_version text, p_history text default 'none', p_require jsonb default '{}'
) returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg._workers l
                   where dtpg.is_live(l.seen_at) and dtpg.may_take(l, p_kind, p_name, p_version, p_history, p_require));
end $$;

-- Why nobody will take work from such a queue, or null if somebody may.
create or replace function dtpg.obstacle(p_kind dtpg.kind, p_name text, p_version text, p_history text, p_require jsonb)
returns text language plpgsql stable as $$
begin
    return case
        when not dtpg.is_hosted(p_kind, p_name, p_version, 'none', p_require) then 'unhosted'
        when not dtpg.is_hosted(p_kind, p_name, p_version, p_history, p_require) then 'other_engine'
        when dtpg.is_gated(p_history) and (select concurrency = 0 from dtpg._limits where kind = p_kind and name = p_name)
            then 'paused' end;
end $$;

-- The first hundred routes whose work nobody will take. The cursors find them behind any backlog.
-- The rest is due but not queued yet, which piles up only while no worker at all is alive.
create or replace function dtpg.blocked_routes() returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(u), '[]') from (
            select c.kind, c.name, c.version, c.obstacle, c.pending, c.since, c.require,
                   dtpg.missing_label(c.kind, c.name, c.version, c.require),
                   case when c.require <> '{}' then dtpg.past_hosts(c.kind, c.name, c.version, c.require) end
                       as past_hosts,
                   not dtpg.is_counted(c.kind, c.name)
                       or dtpg.count_work(c.kind, c.name, jsonb_build_array(c.version), 1) > 0 as is_demand,
                   (select concurrency = 0 from dtpg._limits
                    where kind = c.kind and name = c.name) is true as is_paused,
                   greatest((select max(r.last_seen_at) from dtpg.routes r
                             where r.kind = c.kind and r.name = c.name and dtpg.covers(r.versions, c.version)),
                            (select max(l.seen_at) from dtpg._workers l
                             where dtpg.declares(l.filters, c.kind, c.name, c.version))) as last_seen_at
            from (select kind, name, version, require, obstacle, sum(pending) as pending, min(since) as since from (
                      select kind, name, version, require, 'unhosted' as obstacle, count(*) as pending, min(since) as since
                      from (select kind, name, version, dtpg.unpinned(require) as require, since
                            from dtpg.work where not is_queued limit dtpg.diagnosis_cap()) w
                      group by kind, name, version, require
                      having not dtpg.is_hosted(kind, name, version, 'none', require)
                      union all
                      select h.kind, h.name, h.version, dtpg.unpinned(h.require), h.obstacle, w.pending, w.since
                      from (select * from (select *, dtpg.obstacle(kind, name, version, history, dtpg.unpinned(require))
                                           from dtpg.queues_at(dtpg.all_cursors()) offset 0) h
                            where obstacle is not null limit 100) h,
                      lateral (select count(*) as pending, min(ready_at) as since from (
                          select ready_at from dtpg.ready_items(h.id, h.position) limit dtpg.diagnosis_cap()) w) w) c
                  group by kind, name, version, require, obstacle) c
            order by c.since limit 100) u);
end $$;

-- About how many instances there are, if they are many and most of the oldest ended a month ago
-- with no retention to remove them. Otherwise null.
create or replace function dtpg.hoard() returns bigint language plpgsql stable as $$
begin
    return (
        select reltuples::bigint from pg_class
        where oid = 'dtpg._instances'::regclass and reltuples >= 100000 and 500 < (
            select count(*) from (select status, updated_at from dtpg._instances order by key limit 1000) o
            where dtpg.has_ended(status) and updated_at < dtpg.now() - interval '30 days'
              and status not in (select status from dtpg._retention)));
end $$;

create or replace function dtpg.stalled_routes() returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(s), '[]') from (
            select distinct on (name, version) name, version, instance_id, stalled_reason as reason,
                   count(*) over (partition by name, version) as count
            from (select key, name, version, instance_id, stalled_reason from dtpg._instances
                  where stalled_reason is not null order by name limit dtpg.diagnosis_cap()) o
            order by name, version, key) s);
end $$;

-- What keeps vacuum from removing finished work items. A write in another database does so too.
-- Where the server hides a session's times from the schema's owner, transactions are the measure.
create or replace function dtpg.old_snapshots(p_age interval) returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(s), '[]') from (
            select holder, id, owner, application, transactions,
                   extract(epoch from statement_timestamp() - since) as seconds
            from (select case when datid is null then 'standby' else 'session' end as holder,
                         pid::text as id, usename::text as owner, application_name as application,
                         xact_start as since, greatest(age(backend_xmin), age(backend_xid)) as transactions
                  from pg_stat_activity
                  where pid <> pg_backend_pid() and usesysid is not null
                    and (datname = current_database() or datid is null or backend_xid is not null)
                  union all
                  select 'slot', slot_name, null, null, null, age(xmin) from pg_replication_slots
                  union all
                  select 'prepared', gid, owner, null, prepared, age(transaction) from pg_prepared_xacts) h
            where transactions is not null
              and coalesce(since < statement_timestamp() - p_age, transactions > 100000)
            order by transactions desc limit 5) s);
end $$;

create or replace function dtpg.diagnose(p_snapshot_seconds float8, p_grace_seconds float8) returns text
language plpgsql stable security definer set timezone = 'UTC' as $$
declare
    v_before timestamptz := dtpg.now() - make_interval(secs => p_grace_seconds);
begin
    return json_build_object(
        'now', dtpg.now(), 'cap', dtpg.diagnosis_cap(),
        'blocked', dtpg.blocked_routes(),
        'declared', (select coalesce(json_agg(r), '[]') from dtpg.current_routes() r),
        'stalled', dtpg.stalled_routes(),
        'polling', array(select distinct name from dtpg._workers where dtpg.is_live(seen_at) and not listening),
        'dead_letters', dtpg.dead_letter_groups(),
        'cancelled', dtpg.outlived_cancellations(v_before),
        'lock_deadlocks', dtpg.lock_deadlocks(v_before),
        'limit_deadlocks', dtpg.limit_deadlocks(v_before),
        'tenant_deadlocks', dtpg.tenant_deadlocks(v_before),
        'paused_tenants', dtpg.paused_tenants(),
        'stuck', dtpg.stuck_routes(),
        'unended', dtpg.unended_transactions(),
        'unresponsive', (select coalesce(json_object_agg(name, since), '{}') from (
            select name, min(busy_since) as since from dtpg._workers
            where dtpg.is_live(seen_at) and busy_since is not null group by name) l),
        'hoard', dtpg.hoard(),
        'snapshots', dtpg.old_snapshots(make_interval(secs => p_snapshot_seconds)));
end $$;

-- The routes with live work that would lose their last host if the workers of this name declared
-- p_filters from now on, and p_labels took the place of the sets of labels that conflict with it least.
-- It reads every instance, but only if something would be dropped.
create or replace function dtpg.stranded_by(p_worker_name text, p_filters jsonb, p_labels jsonb) returns text
language plpgsql stable security definer as $$
declare
    v_labels jsonb := dtpg.checked_labels(p_labels);
    v_before jsonb[];
    v_after jsonb[];
begin
    if not exists (select from dtpg.routes where worker_name = p_worker_name) then
        return null;
    end if;
    select array_agg(labels), array_agg(labels) filter (where nearness > 1) || array[v_labels] into v_before, v_after
    from (select labels, rank() over (order by dtpg.label_conflicts(labels, v_labels)) as nearness
          from dtpg.current_labels() where worker_name = p_worker_name) k;
    return (
        with hosts as materialized (select * from dtpg.current_routes() where is_certain),
        labelled as materialized (select * from dtpg.current_labels()),
        narrowed as materialized (
            select * from hosts where worker_name = p_worker_name
              and (not v_before <@ v_after
                   or p_filters #> array[kind::text, name] is distinct from '[]'
                      and p_filters #> array[kind::text, name] is distinct from versions)),
        live as (
            select kind, name, version, dtpg.unpinned(require) as require, count(*),
                   dtpg.declares(p_filters, kind, name, version) as is_declared
            from (select kind, name, version, require from dtpg._instances where not dtpg.has_ended(status)
                  union all
                  select kind, name, version, require from dtpg.items where task <> 0) w
            where exists (select from narrowed) group by 1, 2, 3, 4)
        select coalesce(json_agg(s order by s.kind, s.name, s.version, s.require), '[]') from (
            select kind, name, version, case when is_declared then require end as require, sum(count) as count
            from live w
            where exists (select from narrowed n
                          where n.kind = w.kind and n.name = w.name and dtpg.covers(n.versions, w.version))
              and (w.require = '{}' or dtpg.any_meets(v_before, w.require))
              and not (is_declared and dtpg.any_meets(v_after, w.require))
              and not exists (select from hosts h left join labelled l using (worker_name)
                              where h.worker_name <> p_worker_name and h.kind = w.kind and h.name = w.name
                                and dtpg.covers(h.versions, w.version)
                                and dtpg.meets(coalesce(l.labels, '{}'), w.require))
            group by 1, 2, 3, 4) s);
end $$;

-- For a probe in a worker's container, which has only that worker's role. A null matches any.
create or replace function dtpg.worker_health(p_name text, p_host text, out live bigint, out polling bigint)
language plpgsql stable security definer as $$
begin
    select count(*), count(*) filter (where not listening) into live, polling from dtpg._workers
    where dtpg.is_live(seen_at) and (p_name is null or name = p_name) and (p_host is null or host = p_host);
end $$;

-- sql/functions/eager.sql

-- An eager activity is one that the worker which schedules it runs at once. If it is the only thing
-- that a sticky turn asks for, it gets no work item. It is noted on the instance's row, in the same
-- commit, and the next turn usually brings its result. Anything else that concerns it, or that ends
-- the worker's claim on the instance, first spills it into a work item. The view dtpg.items shows both.

-- Only a claim can check a limit.
create or replace function dtpg.may_run_eagerly(p_worker dtpg._workers, p_name text, p_version text, p_require jsonb)
returns boolean language sql stable as $$
    select dtpg.may_take(p_worker, 'activity', p_name, p_version, 'none', p_require)
       and not ((p_worker).has_limits and dtpg.is_counted('activity', p_name))
$$;

-- A timeout, a requirement or a tenant of its own needs a work item, and so does an input of a kilobyte, which
-- would crowd the instance's row. The worker that holds the instance has the labels that the call inherits.
create or replace function dtpg.needs_no_item(p_worker dtpg._workers, p_call dtpg.call) returns boolean language sql stable as $$
    select (p_call).eager and dtpg.size((p_call).input) < 1000
       and ((p_call).options ?| '{timeout, require, pin, tenant}') is not true
       and dtpg.may_run_eagerly(p_worker, (p_call).name, (p_call).version, '{}')
$$;

-- A step is a sticky turn that only takes in the noted activity's result and calls the next. The
-- note is its fence, since it is gone once the worker's claim is. So one update locks, checks and
-- moves the instance. Returns what is left: the steps that must be committed as any other turn.
create or replace function dtpg.commit_steps(p_worker dtpg._workers, p_token bigint, p_bulk dtpg.bulk)
returns dtpg.bulk language plpgsql as $$
declare
    v_count integer;
    v_left dtpg.bulk;
begin
    with moved as (
        update dtpg._instances i
        set turns = step.number + 1, eager = step.call, eager_token = p_token, updated_at = dtpg.now()
        from (select (turn).key, (turn).number, (turn).events, (turn).calls[1] as call, (folded).task, (folded).token
              from (select unnest(p_bulk.turns) as turn, unnest(p_bulk.folded) as folded) s offset 0) step
        where i.key between step.key and step.key  -- unlike `=`, this can only be planned as a probe
          and i.turns = step.number and i.eager_worker_id = p_worker.worker_id
          and (i.eager).task = step.task and i.eager_token = step.token
          -- Any other turn would clear these, or be sent the mail.
          and num_nonnulls(i.awaited_events, i.unread_events, i.stalled_reason) = 0
          and not exists (select from dtpg.inbox where key = i.key and id > i.read_to offset 0)
          and dtpg.needs_no_item(p_worker, step.call)
        returning i.key, step.number, step.events)
    insert into dtpg.history (key, turn, events) select * from moved;
    get diagnostics v_count = row_count;

    if v_count < cardinality(p_bulk.turns) then
        select array_agg((turn).key), array_agg(turn), array_agg(folded) into v_left.keys, v_left.turns, v_left.folded
        from (select unnest(p_bulk.turns) as turn, unnest(p_bulk.folded) as folded) step
        where (select eager_token from dtpg._instances where key = (turn).key) is distinct from p_token;
    end if;
    return v_left;
end $$;

-- The caller has locked these instances.
create or replace function dtpg.spill_eager(p_keys bigint[]) returns void language plpgsql as $$
begin
    insert into dtpg.work_items
        (key, execution, task, queue_id, tenant, position, input, bytes, options, created_at, ready_at, worker_id, token)
    select key, execution, (eager).task, queue_id, tenant,
           coalesce(dtpg.front_of(queue_id, tenant), nextval('dtpg.positions')),
           (eager).input, dtpg.size((eager).input), (eager).options, updated_at, updated_at, eager_worker_id, eager_token
    from dtpg._instances,
    dtpg.queue_for('activity', (eager).name, (eager).version, coalesce((eager).priority, priority), require) queue_id
    where key = any (p_keys) and eager_token is not null;
    if found then
        update dtpg._instances set eager = null, eager_token = null, eager_worker_id = null
        where key = any (p_keys) and eager_token is not null;
    end if;
end $$;

-- sql/functions/entities.sql

-- An entity is an instance with a state and no history. Its row exists while it has a state, mail
-- or a holder. Locks are granted here, in the order of the inbox, and need no worker.

-- An id that begins with "@@" is that of a retired orchestration.
create or replace function dtpg.is_entity_id(p_id text) returns boolean
language sql immutable as $$ select p_id like '@%' and p_id not like '@@%' $$;

-- A locked entity serves only its holder.
create or replace function dtpg.is_admitted(p_sender_key bigint, p_locked_by bigint) returns boolean
language sql immutable as 'select p_locked_by is null or p_sender_key = p_locked_by';

-- A turn reads operations up to here, so that the holder never changes during one.
create or replace function dtpg.next_lock_change(p_key bigint, p_read_to bigint, p_locked_by bigint)
returns bigint language plpgsql stable as $$
begin
    return coalesce(
        (select id from dtpg.inbox
         where key = p_key and id > p_read_to and type in ('lock', 'unlock')
           and dtpg.is_admitted(sender_key, p_locked_by)
         order by id limit 1),
        9223372036854775807);
end $$;

-- Two inserts of one id would wait for each other while holding other instances, and could
-- deadlock. So creators take a try-lock first, and what is skipped is left to the next relay.
create or replace function dtpg.create_entities(p_ids text[]) returns void language plpgsql as $$
declare
    v_missing text[] := array(
        select t.id from unnest(p_ids) t (id)
        where case when dtpg.is_entity_id(t.id)
                    and not exists (select from dtpg._instances where instance_id = t.id offset 0)
                   then pg_try_advisory_xact_lock(hashtext('dtpg entities'), hashtext(t.id) & 15) end);
begin
    if v_missing <> '{}' then
        insert into dtpg._instances (kind, status, instance_id, name, request_id, created_at, updated_at)
        select 'entity', 'running', t.id, split_part(t.id, '@', 2), gen_random_uuid(), dtpg.now(), dtpg.now()
        from unnest(v_missing) t (id)
        where not exists (select from dtpg._instances where instance_id = t.id offset 0)
          and exists (select from dtpg.sends where target_id = t.id and due_at <= dtpg.now() offset 0);
    end if;
end $$;

-- Looks at what each of these locked entities should do next, unless a turn of it is under way.
create or replace function dtpg.wake_entities(p_keys bigint[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_entity record;
    v_has_operations boolean;
    v_busy bigint[] := '{}';
begin
    for v_entity in
        select k.key, o.is_empty, i.type as next_type
        from unnest(p_keys) k (key)
        cross join lateral (select read_to, locked_by, output is null and locked_by is null as is_empty
                            from dtpg._instances where key = k.key offset 0) o
        left join lateral (select type from dtpg.inbox
                           where key = k.key and id > o.read_to and dtpg.is_admitted(sender_key, o.locked_by)
                           order by id limit 1) i on true
        where not exists (select from dtpg.work_items where key = k.key and execution = 0 and task = 0 offset 0)
    loop
        if v_entity.next_type = 'operation' then
            v_busy := v_busy || v_entity.key;
        elsif v_entity.next_type is not null or v_entity.is_empty then
            v_has_operations := dtpg.change_locks(v_entity.key);
            if v_has_operations then
                v_busy := v_busy || v_entity.key;
            end if;
        end if;
    end loop;
    return case when v_busy <> '{}' then dtpg.enqueue(v_busy) end;
end $$;

-- Serves lock and unlock messages until an operation is next, and says whether one is.
create or replace function dtpg.change_locks(p_key bigint) returns boolean language plpgsql as $$
declare
    v_entity record;
    v_next record;
begin
    select instance_id, read_to, locked_by, output is not null as has_state into v_entity
    from dtpg._instances where key = p_key;
    loop
        select id, type, sender_key, execution, task into v_next from dtpg.inbox
        where key = p_key and id > v_entity.read_to and dtpg.is_admitted(sender_key, v_entity.locked_by)
        order by id limit 1;
        exit when not found or v_next.type = 'operation';

        delete from dtpg.inbox where key = p_key and id = v_next.id;
        if v_next.type = 'unlock' then
            v_entity.locked_by := null;
        elsif dtpg.pass_lock_on(v_entity.instance_id, v_next.sender_key, v_next.execution, v_next.task) then
            v_entity.locked_by := v_next.sender_key;
        end if;
    end loop;

    if v_next.id is null and v_entity.locked_by is null and not v_entity.has_state and not exists (
        select from dtpg._dead_letters where target_id = v_entity.instance_id and awaits_operation)
    then
        delete from dtpg._instances where key = p_key;
    else
        update dtpg._instances set locked_by = v_entity.locked_by where key = p_key;
    end if;
    return v_next.id is not null;
end $$;

-- Asks the section's next entity or, after the last, tells the orchestration. Every section goes
-- in id order, so sections cannot deadlock. Returns false for a section that has been given up;
-- one that is being given up just now has an unlock on its way.
create or replace function dtpg.pass_lock_on(p_entity_id text, p_key bigint, p_execution integer, p_task integer)
returns boolean language plpgsql as $$
begin
    insert into dtpg.sends (target_id, target_key, type, execution, task, sender_key)
    select coalesce(n.id, (select instance_id from dtpg._instances where key = p_key)),
           case when n.id is null then p_key end,
           case when n.id is null then 'completed' else 'lock' end::dtpg.message_type,
           p_execution, p_task, p_key
    from dtpg.critical_sections c, lateral (
        select min(e collate "C") as id from unnest(c.entities) e where e collate "C" > p_entity_id) n
    where c.key = p_key and c.execution = p_execution and c.task = p_task;
    return found;
end $$;

create or replace function dtpg.record_sections(p_turns dtpg.committed_turn[]) returns void language plpgsql as $$
begin
    delete from dtpg.critical_sections
    where key = any (array(select t.key from unnest(p_turns) t where t.actions ? 'section'));
    insert into dtpg.critical_sections (key, execution, task, created_at, entities)
    select t.key, t.execution, s.task, dtpg.now(), s.entities
    from unnest(p_turns) t, jsonb_to_record(t.actions -> 'section') s (task integer, entities text[])
    where s.entities <> '{}';
end $$;

-- However a holder ends, this frees its entities and voids its requests. Says whether it had any.
create or replace function dtpg.leave_sections(p_keys bigint[]) returns boolean language plpgsql as $$
begin
    with ended as (delete from dtpg.critical_sections where key = any (p_keys) returning key, entities)
    insert into dtpg.sends (target_id, type, sender_key)
    select unnest(entities), 'unlock', key from ended;
    return found;
end $$;

-- Gives up on the operation that keeps killing this entity's workers.
create or replace function dtpg.fail_next_operation(p_key bigint, p_failure text) returns void
language plpgsql as $$
declare
    v_entity record;
    v_operation record;
begin
    select instance_id, locked_by into v_entity from dtpg._instances where key = p_key;
    -- A worker that has its operation is given a waiting signal first.
    update dtpg._dead_letters set awaits_operation = false, failure = p_failure
    where id = (select min(s.id) from dtpg._workers l,
                dtpg.waiting_signals(l.operations, v_entity.instance_id, v_entity.locked_by) s);
    if found then
        return;
    end if;

    delete from dtpg.inbox where ctid = (
        select i.ctid from dtpg.inbox i
        where i.key = p_key and dtpg.is_admitted(i.sender_key, v_entity.locked_by)
        order by i.id limit 1)
    returning sender_key, execution, task, name, payload, tenant into v_operation;
    if not found then
        return;
    end if;
    raise warning 'Operation "%" of an entity failed: %', v_operation.name, p_failure::json ->> 'message';

    if v_operation.task is null then
        insert into dtpg._dead_letters (type, target_id, name, sender_id, payload, failure, tenant)
        values ('signal', v_entity.instance_id, v_operation.name, dtpg.id_of(v_operation.sender_key),
                v_operation.payload, p_failure, v_operation.tenant);
    else
        insert into dtpg.sends (target_id, target_key, type, execution, task, payload)
        select instance_id, key, 'failed', v_operation.execution, v_operation.task, p_failure
        from dtpg._instances where key = v_operation.sender_key;
    end if;
end $$;

-- sql/functions/erasing.sql

-- Erasing a tenant goes in bounded steps, each its own transaction, so an interrupted one keeps its progress.
-- A step waits for instances once, in key order. Each stage returns the key to go on after, or null at its end.
-- One that needs no key returns 0 while it has more.

-- p_after is [stage, key], or 0 at first. Returns [instances deleted, the next p_after or null].
create or replace function dtpg.erase_step(p_tenant text, p_after jsonb) returns json language plpgsql as $$
declare
    -- What makes work goes first.
    v_stages constant text[] := '{schedules, starts, running, calls, sends, mail, instances, letters, limits, claims}';
    v_stage text := coalesce(p_after #>> '{0}', v_stages[1]);
    v_key bigint := coalesce((p_after -> 1)::bigint, 0);
    v_deleted integer := 0;
begin
    perform dtpg.check_name('tenant', p_tenant);
    case v_stage
        when 'schedules' then v_key := dtpg.erase_schedules(p_tenant);
        when 'starts' then v_key := dtpg.erase_start_requests(p_tenant);
        when 'running' then v_key := dtpg.terminate_for_tenant(p_tenant, v_key);
        when 'calls' then v_key := dtpg.erase_calls(p_tenant);
        when 'sends' then v_key := dtpg.erase_sends(p_tenant);
        when 'mail' then v_key := dtpg.erase_entity_mail(p_tenant, v_key);
        when 'instances' then select * into v_key, v_deleted from dtpg.erase_instances(p_tenant, v_key);
        when 'letters' then v_key := dtpg.erase_dead_letters(p_tenant);
        when 'limits' then v_key := dtpg.erase_limit(p_tenant);
        when 'claims' then v_key := dtpg.erase_claims(p_tenant);
    end case;
    if v_key is null then
        v_stage := v_stages[array_position(v_stages, v_stage) + 1];
        if v_stage is null and dtpg.tenant_has_data(p_tenant) then  -- made since their stage
            v_stage := v_stages[1];
        end if;
    end if;
    return json_build_array(v_deleted, case when v_stage is not null then json_build_array(v_stage, coalesce(v_key, 0)) end);
end $$;

create or replace function dtpg.tenant_has_data(p_tenant text) returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg._instances where tenant = p_tenant)
        or exists (select from dtpg.start_requests where options ->> 'tenant' = p_tenant)
        or exists (select from dtpg.sends where tenant = p_tenant)
        or exists (select from dtpg._dead_letters where tenant = p_tenant)
        or exists (select from dtpg.calls_for(p_tenant));
end $$;

create or replace function dtpg.erase_schedules(p_tenant text) returns bigint language plpgsql as $$
begin
    delete from dtpg._schedules where schedule_id = any (array(
        select schedule_id from dtpg._schedules where tenant = p_tenant order by schedule_id limit 1000 for update));
    return case when found then 0 end;
end $$;

-- The starts that are yet to be made, those that an unread event would cause, and the keys of raise_or_start.
create or replace function dtpg.erase_start_requests(p_tenant text) returns bigint language plpgsql as $$
begin
    delete from dtpg.start_requests where ctid = any (array(
        select ctid from dtpg.start_requests where options ->> 'tenant' = p_tenant limit 1000 for update skip locked));
    if not found then
        delete from dtpg.promised_events where ctid = any (array(
            select ctid from dtpg.promised_events where options ->> 'tenant' = p_tenant limit 1000
            for update skip locked));
    end if;
    if not found then
        delete from dtpg.receipts where ctid = any (array(
            -- The prefix ends in a colon, and a semicolon is the next character.
            select ctid from dtpg.receipts
            where target_id > dtpg.lasting_keys_of(p_tenant) and target_id < left(dtpg.lasting_keys_of(p_tenant), -1) || ';'
            limit 1000 for update skip locked));
    end if;
    return case when found then 0 end;
end $$;

-- Locks the tenant's next instances, and terminates those that are live. A step is bounded in history too.
create or replace function dtpg.stop_next_instances(p_tenant text, p_after bigint) returns bigint[] language plpgsql as $$
declare
    v_keys bigint[] := array(
        select key from (
            select key, coalesce(sum(turns) over (order by key rows between unbounded preceding and 1 preceding), 0)
                            as turns_before
            from (select key, turns from dtpg.instances_after(p_after, p_tenant) limit 200) o) o
        where turns_before < 20000);
begin
    perform from dtpg._instances where key = any (v_keys) order by key for update;
    -- Its descendants are found by their own tenant, since those of another go on.
    perform dtpg.terminate_instance(key, null, false) from dtpg._instances o
    where key = any (v_keys) and (not dtpg.has_ended(status) or exists (select from dtpg.work_items where key = o.key offset 0));
    return v_keys;
end $$;

create or replace function dtpg.terminate_for_tenant(p_tenant text, p_after bigint) returns bigint language plpgsql as $$
declare
    v_keys bigint[] := dtpg.stop_next_instances(p_tenant, p_after);
begin
    perform dtpg.announce((dtpg.relay()).ready);  -- tells parents, and frees entities
    return v_keys[cardinality(v_keys)];
end $$;

-- The tenant's activities, claimed or not.
create or replace function dtpg.calls_for(p_tenant text) returns table (key bigint, execution integer, task integer)
language sql stable as $$
    select key, execution, task from (select * from dtpg.work_items where worker_id is not null offset 0) w
    where tenant = p_tenant and task <> 0
    union all
    select w.* from dtpg.queues q, lateral (
        select key, execution, task from dtpg.work_items
        where queue_id = q.id and tenant = p_tenant and worker_id is null offset 0) w
    where q.kind = 'activity'
$$;

-- Fails the activities that other instances have called for this tenant.
create or replace function dtpg.erase_calls(p_tenant text) returns bigint language plpgsql as $$
declare
    v_calls dtpg.report[] := array(
        select (key, execution, task, null, null)::dtpg.report from dtpg.calls_for(p_tenant) limit 1000);
    v_item tid;
    v_messages dtpg.message[];
begin
    perform from dtpg._instances where key = any (array(select key from unnest(v_calls))) order by key for no key update;
    for v_item in
        select w.ctid from unnest(v_calls) c, lateral (
            select ctid from dtpg.work_items
            where key = c.key and execution = c.execution and task = c.task and tenant = p_tenant
            for update skip locked) w
    loop
        v_messages := v_messages || dtpg.fail_attempt(
            v_item, 'failed', dtpg.failure('TenantErasedError', 'The tenant of this call was erased.'), false);
    end loop;
    perform dtpg.announce(dtpg.deliver(v_messages));
    return case when v_calls <> '{}' then 0 end;
end $$;

create or replace function dtpg.erase_sends(p_tenant text) returns bigint language plpgsql as $$
begin
    delete from dtpg.sends where ctid = any (array(
        select ctid from dtpg.sends where tenant = p_tenant limit 1000 for update skip locked));
    -- One that is being relayed must have reached its inbox before the next stage looks there.
    return case when exists (select from dtpg.sends where tenant = p_tenant) then 0 end;
end $$;

-- Withdraws the operations that the tenant's instances have sent, and that no entity has run yet.
create or replace function dtpg.erase_entity_mail(p_tenant text, p_after bigint) returns bigint language plpgsql as $$
declare
    -- It ends with a whole inbox, so that a key can say where to go on.
    v_last bigint := (select max(key) from (select key from dtpg.inbox where key > p_after order by key limit 10000) i);
    v_mail tid[];
    v_keys bigint[];
begin
    select array_agg(ctid), array_agg(distinct key) into v_mail, v_keys from dtpg.inbox
    where key > p_after and key <= v_last and tenant = p_tenant;
    if v_keys is not null then
        v_keys := array(select key from dtpg._instances where key = any (v_keys) order by key for no key update);
        delete from dtpg.inbox where ctid = any (v_mail) and tenant = p_tenant;
        -- A turn that is under way may have been given them, and must not count.
        perform dtpg.drop_own_item(key) from unnest(v_keys) key;
        perform dtpg.announce(dtpg.wake_entities(v_keys));
    end if;
    return v_last;
end $$;

-- Deletes the tenant's next instances, with the mail and the receipts that name them.
create or replace function dtpg.erase_instances(p_tenant text, p_after bigint, out last_key bigint, out deleted integer)
language plpgsql as $$
declare
    v_keys bigint[] := dtpg.stop_next_instances(p_tenant, p_after);
    v_ids text[];
    v_parent_ids text[];
begin
    last_key := v_keys[cardinality(v_keys)];
    select array_agg(instance_id), array_agg(distinct parent_id) filter (where parent_id is not null),
           count(*) filter (where former_id is null)
    into v_ids, v_parent_ids, deleted from dtpg._instances where key = any (v_keys);
    -- Another tenant's child goes on by itself. One that is locked keeps its parent for the next pass.
    update dtpg._instances set parent_key = null, parent_execution = null, parent_task = null
    where ctid = any (array(
        select c.ctid from unnest(v_keys) k (key), lateral (
            select ctid from dtpg._instances where parent_key = k.key and tenant is distinct from p_tenant
            for no key update skip locked) c));
    delete from dtpg.sends where ctid = any (array(
        select s.ctid from unnest(v_ids) t (id), lateral (
            select ctid from dtpg.sends where target_id = t.id for update skip locked) s));
    delete from dtpg.receipts where ctid = any (array(  -- those that answer with the instance's id
        select r.ctid from unnest(v_ids) t (id), lateral (
            select ctid from dtpg.receipts where answer = to_json(t.id)::text for update skip locked) r));
    perform dtpg.delete_instances(v_keys);
    if v_parent_ids is not null then  -- the news of a termination reaches the parent, or is dropped
        perform dtpg.announce((dtpg.relay_to(v_parent_ids)).ready);
    end if;
end $$;

create or replace function dtpg.erase_dead_letters(p_tenant text) returns bigint language plpgsql as $$
declare
    v_ids bigint[] := array(select id from dtpg._dead_letters where tenant = p_tenant limit 200);
begin
    perform from dtpg._instances
    where key = any (array(select (select key from dtpg._instances where instance_id = d.target_id)
                           from dtpg._dead_letters d where id = any (v_ids) and awaits_operation))
    order by key for no key update;
    perform dtpg.take_dead_letter(id) from (select unnest(v_ids) order by 1) d (id);
    return case when v_ids <> '{}' then 0 end;
end $$;

create or replace function dtpg.erase_limit(p_tenant text) returns bigint language plpgsql as $$
begin
    perform dtpg.remove_tenant_limit(kind, name, tenant)
    from (select * from dtpg._tenant_limits where tenant = p_tenant limit 1) l;
    return case when found then 0 end;
end $$;

-- What the limits have noted about the tenant.
create or replace function dtpg.erase_claims(p_tenant text) returns bigint language plpgsql as $$
begin
    delete from dtpg.tenant_claims where ctid = any (array(
        select ctid from dtpg.tenant_claims where tenant = p_tenant limit 10000 for update skip locked));
    if found then
        return 0;
    end if;
    delete from dtpg.admitted where ctid = any (array(
        select ctid from dtpg.admitted where tenant = p_tenant and not dtpg.is_unfinished(key) for update skip locked));
    -- Work that has been started for it since then may need its promotion.
    if not dtpg.tenant_has_data(p_tenant) then
        delete from dtpg.promotions where ctid = any (array(
            select ctid from dtpg.promotions where tenant = p_tenant for update skip locked));
    end if;
    delete from dtpg.promotion_scan where tenant = p_tenant;
    return null;
end $$;

-- sql/functions/events.sql

-- External events that an orchestration has not read. None may vanish, and the code must get them
-- in the order in which they came. The caller holds the instance's lock.
--
-- An instance that continues as new leaves its unread events in `saved_events`, and its next
-- execution is given only a few of the names that the last one asked for. So a backlog costs the
-- same to work off however long it is. A turn says which names its code asked for, and is taken
-- again if it should have been given more.

-- Names match by Python's casefold, which SQL lacks. This is the same for any two names that match,
-- and for a few that do not, for which at worst a turn is taken again in vain. It keeps what
-- decomposes to ASCII, with both forms of the sharp s as "ss".
create or replace function dtpg.casefolded(p_name text) returns text language sql immutable as $$
    select lower(case when octet_length(p_name) = length(p_name) then p_name else regexp_replace(
        replace(replace(normalize(p_name, nfkd), chr(223), 'ss'), chr(7838), 'ss') collate "C",
        '[^[:ascii:]]+', '', 'g') end collate "C")
$$;

-- Ids share these advisory locks, since the server has room for only a few thousand.
create or replace function dtpg.event_lock(p_instance_id text) returns integer
language sql immutable as 'select hashtext(p_instance_id collate "C") & 1023';

-- A sender calls this before it reads the instance's status. Until the sender commits, no turn can
-- then end the instance because it found no event.
create or replace function dtpg.hold_off_ending(p_instance_id text) returns void language plpgsql as $$
declare
    v_sent integer := coalesce(nullif(current_setting('dtpg.events_sent', true), '')::integer, 0);
begin
    while (select senders_wait_until from dtpg._instances where instance_id = p_instance_id)
          > clock_timestamp()
    loop
        perform pg_sleep(0.005);
    end loop;
    -- An advisory lock holds up no purge, and a row's lock no other instance. So a transaction
    -- takes the first for a few events, and the second for the rest.
    if v_sent < 8 then
        perform set_config('dtpg.events_sent', (v_sent + 1)::text, true),
                pg_advisory_xact_lock_shared(hashtext('dtpg events'), dtpg.event_lock(p_instance_id));
    else
        perform from dtpg._instances where instance_id = p_instance_id for key share;
    end if;
end $$;

-- Waits for the senders that have seen these instances live, and makes later ones see the outcome.
-- The wait is only as long as a commit, since the whole batch shares it. After that the worker
-- reports the turn by itself, until the sender's transaction has ended.
create or replace function dtpg.shut_out_senders(p_keys bigint[]) returns void
language plpgsql set lock_timeout = '50ms' as $$
begin
    perform pg_advisory_xact_lock(hashtext('dtpg events'), l.id) from (
        select distinct dtpg.event_lock(dtpg.id_of(key)) as id from unnest(p_keys) key
        order by 1) l;  -- so that two workers cannot deadlock
    perform from dtpg._instances where key = any (p_keys) for update;
end $$;

-- Of the turns whose code has looked for events, the keys of those that must be taken again.
create or replace function dtpg.turns_that_missed_events(p_worker_id integer, p_turns jsonb) returns bigint[]
language plpgsql as $$
begin
    if p_turns @? '$[*].looked.polled' then
        perform dtpg.shut_out_senders(array(
            select (t -> 'key')::bigint from jsonb_array_elements(p_turns) t
            where t -> 'is_ending' = 'true' and t -> 'looked' ? 'polled'));
    end if;
    return array(
        select t.key from jsonb_to_recordset(p_turns) t (key bigint, token bigint, is_ending boolean, looked jsonb)
        -- A stale turn must not rearrange the mail under the one that has replaced it.
        where case when (select token = t.token and worker_id = p_worker_id from dtpg.work_items
                         where key = t.key and execution = 0 and task = 0)
                   then dtpg.has_missed_events(t.key, t.looked, t.is_ending) end);
end $$;

-- p_looked is `Looked` of dtpg/model/exchange.py. What was missed is made ready for the next try.
create or replace function dtpg.has_missed_events(p_key bigint, p_looked jsonb, p_is_ending boolean) returns boolean
language plpgsql as $$
declare
    v_instance record;
    v_names text[];
begin
    select execution, read_to, all_at_once_to into v_instance from dtpg._instances where key = p_key;
    if v_instance.execution > 1 then
        if v_instance.all_at_once_to > greatest(v_instance.read_to, (p_looked -> 'seen_to')::bigint) then
            return true;  -- the reply had no room for its mail
        end if;
        v_names := array(
            select n.key from jsonb_each(p_looked -> 'before') n
            where (select id from dtpg.saved_events where key = p_key and casefolded_name = dtpg.casefolded(n.key)
                   order by id limit 1) < n.value::bigint);
        if v_names <> '{}' then
            perform dtpg.restore_events(p_key, v_names, (p_looked -> 'more')::integer);
            return true;
        end if;
    end if;
    return p_is_ending and p_looked ? 'polled' and dtpg.would_end_past_events(p_key, p_looked);
end $$;

-- A steady sender could have every try rejected. So clients then wait for the next try, for about as
-- long as its replay may take. Instances that send cannot wait, and get ten tries: what they send
-- after that goes unread.
create or replace function dtpg.would_end_past_events(p_key bigint, p_looked jsonb) returns boolean
language plpgsql as $$
declare
    v_names text[] := array(select dtpg.casefolded(jsonb_array_elements_text(p_looked -> 'polled')));
    v_instance record;
    v_last_missed bigint;
    v_has_sends boolean;
begin
    select instance_id, coalesce(rejected_endings, 0) < 10 as counts_any_sender into v_instance
    from dtpg._instances where key = p_key;
    select max(id) into v_last_missed from dtpg.inbox
    where key = p_key and id > (p_looked -> 'seen_to')::bigint and type = 'event'
      and dtpg.casefolded(name) = any (v_names) and (sender_key is null or v_instance.counts_any_sender);
    v_has_sends := exists (
        select from dtpg.sends where target_id = v_instance.instance_id and type = 'event'
          and dtpg.casefolded(name) = any (v_names) and (sender_key is null or v_instance.counts_any_sender));
    if v_last_missed is null and not v_has_sends then
        return false;
    end if;

    update dtpg._instances
    set all_at_once_to = coalesce(v_last_missed, all_at_once_to),
        rejected_endings = coalesce(rejected_endings, 0) + 1,
        senders_wait_until = clock_timestamp() + make_interval(secs => least(1 + (p_looked -> 'more')::float8 / 5000, 20))
    where key = p_key;
    if v_has_sends then
        perform dtpg.relay_now(v_instance.instance_id);
    end if;
    return true;
end $$;

-- Moves up to p_count saved events of each of these names back to the inbox, for the next turn.
create or replace function dtpg.restore_events(p_key bigint, p_names text[], p_count integer) returns void
language plpgsql as $$
begin
    with taken as (
        delete from dtpg.saved_events where ctid = any (array(
            select e.ctid from (select distinct dtpg.casefolded(unnest(p_names))) n (name), lateral (
                select ctid, sum(dtpg.size(payload)) over (order by id) - dtpg.size(payload) as before
                from dtpg.saved_events where key = p_key and casefolded_name = n.name order by id limit p_count) e
            where e.before < dtpg.batch_bytes()))
        returning id, name, payload),
    restored as (
        insert into dtpg.inbox (key, id, type, name, payload) overriding system value
        select p_key, id, 'event', name, payload from taken)
    update dtpg._instances
    set read_to = least(read_to, r.first_id - 1),
        all_at_once_to = greatest(r.last_id, case when all_at_once_to > read_to then all_at_once_to end)
    from (select min(id) as first_id, max(id) as last_id from taken) r
    where key = p_key and r.first_id is not null;
end $$;

-- At a continue-as-new. p_unread is `Unread` of dtpg/model/exchange.py.
create or replace function dtpg.carry_events(p_key bigint, p_unread jsonb) returns void language plpgsql as $$
declare
    v_last_left bigint;
    v_names_left text[];
    v_names text[];
begin
    if not (p_unread ? 'events' or exists (select from dtpg.inbox where key = p_key)
            or exists (select from dtpg.saved_events where key = p_key)) then
        update dtpg._instances set all_at_once_to = null where key = p_key and all_at_once_to is not null;
        return;
    end if;
    delete from dtpg.inbox where key = p_key and id = any (array(
        select jsonb_array_elements(p_unread -> 'taken')::bigint));
    if p_unread ? 'is_dropped' then
        delete from dtpg.saved_events where key = p_key;
        delete from dtpg.inbox where key = p_key and type = 'event'
          and id <= (select all_at_once_to from dtpg._instances where key = p_key);
    end if;
    if p_unread ? 'is_dropped' then
        -- What no execution has been given yet stays in the inbox.
        update dtpg._instances set all_at_once_to = null where key = p_key;
        return;
    end if;

    -- A few are left in the inbox, so that working off a backlog moves each event only once.
    with waiting as (
        delete from dtpg.inbox where key = p_key and type = 'event' and (p_unread ? 'events' or exists (
            select from dtpg.inbox where key = p_key and type = 'event' offset 32))
        returning id, name, payload)
    insert into dtpg.saved_events (key, id, casefolded_name, name, payload)
    select p_key, id, dtpg.casefolded(name), name, payload from (
        select * from jsonb_to_recordset(p_unread -> 'events') e (id bigint, name text, payload text)
        union all
        select * from waiting) e;
    select max(id), array_agg(dtpg.casefolded(name)) into v_last_left, v_names_left
    from dtpg.inbox where key = p_key and type = 'event';
    update dtpg._instances set all_at_once_to = v_last_left where key = p_key;

    v_names := array(select n from jsonb_array_elements_text(p_unread -> 'names') n
                     where dtpg.casefolded(n) <> all (coalesce(v_names_left, '{}')));
    if v_names <> '{}' then
        perform dtpg.restore_events(p_key, v_names, 8);
    end if;
end $$;

-- An ended child's history is about to go. The events in it that went unread are saved for its next attempt.
create or replace function dtpg.save_unread_history(p_key bigint) returns void language plpgsql as $$
begin
    insert into dtpg.saved_events (key, id, casefolded_name, name, payload)
    -- Release 0.1 recorded no sequence.
    select p_key, coalesce(id, nextval('dtpg.inbox_id_seq')), dtpg.casefolded(name), name, payload
    from dtpg.unread_history(p_key);
end $$;

-- The events in an ended instance's history that went unread, which are the last of their names.
create or replace function dtpg.unread_history(p_key bigint) returns table (id bigint, name text, payload text)
language sql stable as $$
    with unread as (
        select lower(name collate "C") as name, sum(count) as count from (
            select key as name, value::bigint as count
            from jsonb_each((select unread_events from dtpg._instances where key = p_key))
            union all
            select name, -1 from dtpg.inbox where key = p_key and type = 'event'
            union all
            select name, -1 from dtpg.saved_events where key = p_key) n
        group by 1 having sum(count) > 0),
    raised as (
        select e.*, h.turn, row_number() over (
                   partition by lower(e.name collate "C")
                   order by e.sequence desc nulls last, h.turn desc, e.place desc) as from_last
        from dtpg.history h,
        rows from (json_to_recordset(dtpg.expand_events(h.events)) as (type text, sequence bigint, name text, input text))
            with ordinality e (type, sequence, name, input, place)
        where exists (select from unread) and h.key = p_key and e.type = 'EventRaised')
    select r.sequence, r.name, r.input
    from raised r where r.from_last <= (select count from unread u where u.name = lower(r.name collate "C"))
    order by r.turn, r.place
$$;

create or replace function dtpg.count_unread(p_key bigint, p_names text[]) returns void language plpgsql as $$
begin
    update dtpg._instances set unread_events = (
        select jsonb_object_agg(name, count) from (
            select name, sum(count) as count from (
                select key as name, value::bigint as count from jsonb_each(unread_events)
                union all
                select unnest(p_names), 1) n
            group by name) n)
    where key = p_key and p_names <> '{}';
end $$;

-- Counts the events that these ended instances never got to, and adds them to their histories.
-- A failed one keeps them where they are, for a rewind.
create or replace function dtpg.record_unread(p_keys bigint[]) returns void language plpgsql as $$
declare
    v_instance record;
begin
    for v_instance in
        select key, status, turns from dtpg._instances o where key = any (p_keys)
          and (exists (select from dtpg.inbox where key = o.key and type = 'event' offset 0)
               or exists (select from dtpg.saved_events where key = o.key offset 0))
    loop
        perform dtpg.count_unread(v_instance.key, array(
            select name from dtpg.inbox where key = v_instance.key and type = 'event'
            union all
            select name from dtpg.saved_events where key = v_instance.key));
        continue when v_instance.status = 'failed';

        with waiting as (
            delete from dtpg.inbox where key = v_instance.key and type = 'event' returning id, name, payload),
        saved as (delete from dtpg.saved_events where key = v_instance.key returning id, name, payload),
        recorded as (
            insert into dtpg.history (key, turn, events)
            select v_instance.key, v_instance.turns - 1 + row_number() over (order by part),
                   json_strip_nulls(json_agg(json_build_object(
                       'type', 'EventRaised', 'timestamp', dtpg.now(), 'name', name, 'input', payload,
                       'sequence', id) order by id))
            from (select *, sum(dtpg.size(payload) + 1000) over (order by id) / dtpg.batch_bytes() as part
                  from (select * from waiting union all select * from saved) e) e
            group by part
            returning turn)
        update dtpg._instances set turns = (select max(turn) + 1 from recorded) where key = v_instance.key;
    end loop;
end $$;

-- For events whose target has ended, is gone or has been replaced. One that was sent before the end
-- went unread, and a failed instance may yet be rewound. The others are dead letters.
create or replace function dtpg.keep_late_events(p_sends dtpg.sends[]) returns void language plpgsql as $$
declare
    v_target record;
begin
    for v_target in
        with late as materialized (
            select s.*, o.key, o.status, coalesce(o.status = 'failed' or s.created_at <= o.updated_at, false) as is_kept
            from unnest(p_sends) s left join lateral (
                select key, status, updated_at from dtpg._instances
                where instance_id = s.target_id and coalesce(key = s.target_key, true) and dtpg.has_ended(status)
                for no key update skip locked) o on true),
        kept as (
            insert into dtpg.inbox (key, type, name, payload) select key, type, name, payload from late where is_kept),
        lost as (
            insert into dtpg._dead_letters (type, target_id, name, sender_id, payload, tenant, failure)
            select 'event', target_id, name, dtpg.id_of(sender_key), payload,
                   coalesce(tenant, dtpg.tenant_of(key)), case
                when key is not null then dtpg.failure('OrchestrationFinishedError',
                    format('The orchestration "%s" is %s, and takes no more events.', target_id, status))
                when target_key is not null then dtpg.failure('OrchestrationNotFoundError',
                    format('The orchestration "%s" was purged or replaced before the event reached it.', target_id))
                else dtpg.failure('OrchestrationNotFoundError',
                    format('No orchestration has the id "%s".', target_id)) end
            from late where not is_kept)
        select key, status, array_agg(name) as names from late where is_kept group by key, status
    loop
        if v_target.status = 'failed' then
            perform dtpg.count_unread(v_target.key, v_target.names);
        else
            perform dtpg.record_unread(array[v_target.key]);
        end if;
    end loop;
end $$;

-- sql/functions/exchange.sql

-- The one call of a working worker: it reports all that has finished, then claims for the free
-- slots, in one transaction. dtpg/model/exchange.py describes the batch and the reply.

-- It commits before it answers. Were the reply sent first, a worker that stopped reading would
-- keep the transaction open, with its locks, past every timeout.
create or replace procedure dtpg.exchange(
    p_worker_id integer, p_epoch integer, p_batch jsonb, inout reply text default null, p_bulk dtpg.bulk default null
) language plpgsql as $$
declare
    -- A procedure that commits cannot fix its search_path, so every name in it has its schema.
    v_notifications pg_catalog.text;
begin
    -- The scheduler reads in a later statement than it locks, which needs a fresh snapshot.
    if pg_catalog.current_setting('transaction_isolation') operator(pg_catalog.<>) 'read committed' then
        commit;
        set transaction isolation level read committed;
    end if;
    v_notifications := pg_catalog.set_config('dtpg.notifications', ';', true);
    reply := dtpg.apply_batch(p_worker_id, p_epoch, p_batch, p_bulk);
    v_notifications := pg_catalog.current_setting('dtpg.notifications');
    if v_notifications operator(pg_catalog.=) ';' or p_batch operator(pg_catalog.?) 'quiet' then
        commit;
        return;
    elsif p_batch operator(pg_catalog.?) 'notify_first' then
        set local synchronous_commit = off;
    end if;
    commit;
    perform dtpg.send_notifications(v_notifications);
    commit;
    if p_batch operator(pg_catalog.?) 'notify_first' then
        perform dtpg.flush_on_commit();
        commit;
    end if;
end $$;

-- Each statement runs only if its part of the batch is there, so one path serves one item and a thousand.
create or replace function dtpg.apply_batch(p_worker_id integer, p_epoch integer, p_batch jsonb, p_bulk dtpg.bulk)
returns text language plpgsql security definer as $$
declare
    v_worker dtpg._workers := dtpg.enter_lease(p_worker_id, p_epoch);
    v_token bigint := nextval('dtpg.tokens');
    v_has_reports boolean := p_bulk.keys is not null;
    v_folded dtpg.report[];
    v_ready dtpg.queue_cursor[];  -- the work that this call has made ready
    v_committed dtpg.turns_outcome;
    v_maintained record;
    v_progressed boolean;
    v_claimed dtpg.claims_outcome;
    v_mail json;
    v_freed dtpg.tenant_of_name[];
    v_promoted dtpg.queue_cursor[];
begin
    if p_bulk.are_steps then
        p_bulk := dtpg.commit_steps(v_worker, v_token, p_bulk);
        if p_bulk.keys is null and not p_batch ?| '{wanted, mail, maintain}' then
            return json_build_array(v_token, dtpg.now());
        end if;
        p_batch := p_batch || '{"impatient": true}';  -- it holds locks now, so a long wait could deadlock
    end if;

    if v_worker.has_limits then
        v_freed := dtpg.slots_reported(p_bulk);
    end if;
    if p_bulk.keys is not null then
        if p_batch ? 'impatient' then
            perform set_config('lock_timeout', '20ms', true);
        end if;
        v_folded := dtpg.lock_and_spill(p_bulk.keys, p_bulk.folded);
        if p_bulk.turns is not null then
            v_committed := dtpg.commit_turns(v_worker, v_token, p_bulk.turns, v_folded, p_batch -> 'looked');
            v_ready := v_committed.ready;
        end if;
        if p_bulk.results is not null then
            v_ready := v_ready || dtpg.record_results(v_worker, p_bulk.results);
        end if;
    end if;
    if p_batch ?| '{failures, heartbeats, stalls, refusals, releases}' then
        v_ready := v_ready || dtpg.record_reports(v_worker, p_batch);
    end if;
    if p_batch ? 'maintain' then
        v_maintained := dtpg.maintain(p_batch #>> '{job,name}', coalesce((p_batch #> '{job,refusals}')::integer, 0));
        v_ready := v_ready || v_maintained.ready;
        v_progressed := v_maintained.progressed;
    end if;
    if v_worker.has_limits then
        -- Maintenance may free a slot of any name, and a report one of this worker's own.
        v_ready := v_ready || case
            when p_batch ? 'maintain' or v_committed.needs_maintenance then dtpg.limited_cursors(p_unless_full => true)
            when v_has_reports then dtpg.limited_cursors(
                case when v_worker.filtered then v_worker.filters end, p_unless_full => true) end;
    end if;

    -- Last, because from here on nothing waits for a lock.
    if v_worker.has_limits or v_progressed is not null then
        v_promoted := dtpg.promote(v_freed);
        v_ready := v_ready || v_promoted;
        v_progressed := v_progressed or v_promoted is not null;
    end if;
    if p_batch ? 'slots' and (p_batch ? 'wanted' or v_ready <> '{}') then
        v_claimed := dtpg.claim(
            v_worker, v_token, dtpg.read_cursors(p_batch -> 'wanted') || v_ready, p_batch -> 'slots');
        -- A worker forgets its orchestrations when it loses the server, so a call that only claims
        -- some need not outlast a crash. Under a limit it must, since the claims are counted.
        if not (v_has_reports or p_batch ?| '{maintain, refusals}' or v_worker.has_limits
                or v_claimed.must_be_durable is true) then
            perform set_config('synchronous_commit', 'off', true);
        end if;
    end if;
    if v_freed is not null and not p_batch ? 'maintain' then
        -- The pause lets whoever has a name's lock commit.
        v_claimed.limited_for := least(v_claimed.limited_for, dtpg.next_promotion_in() + 0.002);
    end if;
    if v_ready <> '{}' then
        perform dtpg.announce(v_ready, p_except => v_claimed.drained);
    end if;
    if p_batch ? 'mail' or v_committed.with_mail is not null or v_claimed.with_mail is not null then
        v_mail := dtpg.read_mail(v_worker, v_committed.with_mail || v_claimed.with_mail, p_batch -> 'mail');
    end if;

    return json_build_array(  -- `Reply`
        v_token, dtpg.now(), v_committed.rejected, v_committed.refused, v_claimed.claims, v_mail, v_progressed,
        case when v_committed.needs_maintenance or v_claimed.has_deadlines
                  or p_batch ?| '{maintain, failures, stalls, refusals}' then dtpg.next_maintenance_in() end,
        v_claimed.limited_for);
end $$;

-- The only place where a call waits for instances, unless it is all steps: once, in key order, so
-- that calls cannot deadlock. Each later lock on an instance is SKIP LOCKED.
-- It spills each eager activity that is not in p_folded, and returns the rest of p_folded.
create or replace function dtpg.lock_and_spill(p_keys bigint[], p_folded dtpg.report[]) returns dtpg.report[]
language plpgsql as $$
declare
    v_noted dtpg.report[];
begin
    v_noted := array_remove(array(
        select case when eager_token is not null then (key, execution, (eager).task, eager_token, null)::dtpg.report end
        from dtpg._instances where key = any (p_keys) order by key for no key update), null);
    if v_noted = '{}' then
        return p_folded;
    elsif v_noted = p_folded then  -- as usual, which spares two statements
        return null;
    end if;
    perform dtpg.spill_eager(array(
        select key from (select * from unnest(v_noted) except select * from unnest(p_folded)) n));
    return nullif(array(select unnest(p_folded) except select unnest(v_noted)), '{}');
end $$;

-- The reports that are too rare to be in the bulk.
create or replace function dtpg.record_reports(p_worker dtpg._workers, p_batch jsonb) returns dtpg.queue_cursor[]
language plpgsql as $$
declare
    v_ready dtpg.queue_cursor[];
begin
    if p_batch ? 'heartbeats' then
        perform dtpg.record_heartbeats(p_worker.worker_id, p_batch -> 'heartbeats');
    end if;
    if p_batch ? 'failures' then
        v_ready := dtpg.record_failures(p_worker, p_batch -> 'failures');
    end if;
    if p_batch ? 'stalls' then
        perform dtpg.record_stalls(p_worker.worker_id, p_batch -> 'stalls');
    end if;
    if p_batch ? 'refusals' then
        perform dtpg.record_refusals(p_worker, p_batch -> 'refusals');
    end if;
    if p_batch @? '$.releases[*].payload' then
        perform dtpg.set_aside_unread(p_worker.worker_id, p_batch -> 'releases');
    end if;
    if p_batch ? 'releases' then
        v_ready := v_ready || dtpg.unclaim(array(
            select item from dtpg.valid_claims(p_worker.worker_id, dtpg.read_reports(p_batch -> 'releases'))));
    end if;
    return v_ready;
end $$;

-- From a JSON list of reports, or from one.
create or replace function dtpg.read_reports(p_reports jsonb) returns dtpg.report[] language plpgsql stable as $$
begin
    return array(select r from jsonb_populate_recordset(null::dtpg.report, '[]' || p_reports) r);
end $$;

create or replace function dtpg.read_cursors(p_cursors jsonb) returns dtpg.queue_cursor[] language plpgsql immutable as $$
declare
    v_cursors dtpg.queue_cursor[];
begin
    for v_place in 0 .. coalesce(jsonb_array_length(p_cursors), 0) - 1 loop
        v_cursors := v_cursors || (p_cursors -> v_place -> 0, p_cursors -> v_place -> 1)::dtpg.queue_cursor;
    end loop;
    return v_cursors;
end $$;

-- Fencing: of the reports, those whose claims are still this worker's.
create or replace function dtpg.valid_claims(p_worker_id integer, p_reports dtpg.report[])
returns table (item tid, key bigint, execution integer, task integer, payload text) language sql stable as $$
    select w.ctid, r.key, r.execution, r.task, r.payload from unnest(p_reports) r,
    lateral (select ctid, worker_id, token from dtpg.work_items
             where key = r.key and execution = r.execution and task = r.task offset 0) w
    where w.token = r.token and w.worker_id = p_worker_id
$$;

-- sql/functions/fairness.sql

-- Tenants are served round-robin. The order is decided when an item is queued, so a claim still reads one
-- range of one index.
--
-- A position is a round and an offset in it, the seat. Each tenant has its seat, from a hash, and each of its
-- items takes that seat in the first round that is past both the queue's last claim and the tenant's own last
-- item. A queue that has never had a tenant skips all this: each item takes seat 0 of a new round.

create or replace function dtpg.round_length() returns bigint language sql immutable as 'select 65536::bigint';

-- Tenants that share a seat have equal positions, and are served one after the other.
create or replace function dtpg.seat_of(p_tenant text) returns bigint language sql immutable as $$
    select case when p_tenant = '' then 0
                else 1 + (hashtext(p_tenant collate "C") & 2147483647) % (dtpg.round_length() - 1) end
$$;

create or replace function dtpg.round_of(p_position bigint) returns bigint
language sql immutable as 'select p_position - p_position % dtpg.round_length()';

create or replace function dtpg.latest_round(p_queue_id integer) returns setof dtpg.rounds language sql stable as $$
    select * from dtpg.rounds where queue_id = p_queue_id order by id desc limit 1
$$;

-- A tenant's items in one queue, between two positions. The caller orders them.
create or replace function dtpg.items_of_tenant(p_queue_id integer, p_tenant text, p_from bigint, p_to bigint default null)
returns table (item tid, "position" bigint) language sql stable as $$
    select ctid, position from dtpg.work_items
    where queue_id = p_queue_id and tenant = p_tenant and worker_id is null
      and position between p_from and coalesce(p_to, 9223372036854775807)
$$;

-- Empty rounds are skipped, or the tenant that goes there would have them all to itself.
create or replace function dtpg.round_after(p_queue_id integer, p_position bigint) returns bigint language plpgsql stable as $$
declare
    v_next bigint := dtpg.round_of(p_position) + dtpg.round_length();
begin
    return coalesce((select dtpg.round_of(position) from dtpg.ready_items(p_queue_id, v_next) limit 1), v_next);
end $$;

-- The position of a tenant's next item. It sees the rows that the calling statement has made so far.
create or replace function dtpg.next_position(p_queue_id integer, p_tenant text, p_may_hold boolean default true) returns bigint
language plpgsql as $$
declare
    v_round dtpg.rounds;
    v_last bigint;
    v_position bigint;
begin
    select * into v_round from dtpg.latest_round(p_queue_id);
    if v_round.tenants_since is null then
        v_round := dtpg.begin_rounds(p_queue_id, v_round);
    end if;
    select position into v_last from dtpg.items_of_tenant(p_queue_id, p_tenant, v_round.served_to)
    order by position desc limit 1;
    if v_round.has_limits and p_may_hold then
        -- Counting slots for each item would be slow. So it is held behind any other, and a promotion counts for all.
        if v_last is null then
            perform from dtpg.held_items(p_queue_id, p_tenant) order by position desc limit 1;
        end if;
        if found then
            v_position := dtpg.held_position(p_queue_id, p_tenant);
        end if;
        if v_position is not null then
            return v_position;
        end if;
    end if;

    if p_tenant = '' and v_round.tenants_since > v_round.served_to then
        v_last := greatest(v_last, v_round.tenants_since);  -- the earlier items with no tenant are not in that index
    end if;
    v_position := dtpg.round_of(coalesce(v_last, v_round.served_to)) + dtpg.seat_of(p_tenant);
    return case when v_position > coalesce(v_last, v_round.served_to) then v_position
                when v_last is null then v_round.next_round + dtpg.seat_of(p_tenant)
                else dtpg.round_after(p_queue_id, v_last) + dtpg.seat_of(p_tenant) end;
end $$;

-- Records how far a queue has been served, with what dtpg.next_position would otherwise look up for each item.
create or replace function dtpg.add_round(p_queue_id integer, p_served_to bigint, p_furthest bigint, out added dtpg.rounds)
language plpgsql as $$
begin
    insert into dtpg.rounds (queue_id, served_to, furthest, next_round, tenants_since, has_limits)
    select id, p_served_to, p_furthest, dtpg.round_after(id, p_served_to), tenants_since,
           dtpg.is_gated(history) and exists (select from dtpg.tenant_limits_of(kind, name))
    from dtpg.queues where id = p_queue_id
    returning * into added;
end $$;

-- For a queue's first tenant. The rounds begin just ahead of the work that is there.
create or replace function dtpg.begin_rounds(p_queue_id integer, p_latest dtpg.rounds) returns dtpg.rounds language plpgsql as $$
begin
    perform dtpg.mark_queue(p_queue_id);
    if p_latest.id is null then
        p_latest.served_to := coalesce(
            (select greatest(position - dtpg.round_length(), 0) from dtpg.ready_items(p_queue_id) limit 1),
            nextval('dtpg.positions'));
        p_latest.furthest := p_latest.served_to;
    elsif (select tenants_since is null from dtpg.queues where id = p_queue_id) then
        return p_latest;
    end if;
    return dtpg.add_round(p_queue_id, p_latest.served_to, p_latest.furthest);
end $$;

-- Notes that a queue has tenants. It waits for nobody: if another transaction is doing so and rolls back, the
-- queue's next item does it.
create or replace function dtpg.mark_queue(p_queue_id integer) returns void language plpgsql as $$
begin
    update dtpg.queues
    set tenants_since = coalesce((select position from dtpg.work_items
                                  where queue_id = p_queue_id and worker_id is null and position >= 0
                                  order by position desc limit 1), 0)
    where ctid = (select ctid from dtpg.queues where id = p_queue_id and tenants_since is null for update skip locked);
exception when serialization_failure then
    null;  -- it was marked after a caller's transaction took its snapshot
end $$;

-- The position of an item that should be next if it is given back, and whose own would mean nothing in
-- this queue. Null if neither the queue nor the item has a tenant.
create or replace function dtpg.front_of(p_queue_id integer, p_tenant text) returns bigint language plpgsql stable as $$
begin
    return coalesce((select served_to from dtpg.latest_round(p_queue_id)), case when p_tenant is not null then 0 end);
end $$;

-- The position of a parked item that becomes ready, and its tenant as that queue writes it.
create or replace function dtpg.place_in(p_queue_id integer, inout tenant text, out "position" bigint) language plpgsql as $$
begin
    tenant := coalesce(tenant, (select '' from dtpg.queues where id = p_queue_id and tenants_since is not null));
    position := case when tenant is null then nextval('dtpg.positions') else dtpg.next_position(p_queue_id, tenant) end;
end $$;

-- Moves the queue's round to the claim's last item. That may be backwards, if the item committed late. Once the
-- queue is empty, the round moves to the furthest position ever served, so new items come after the dead rows.
create or replace function dtpg.note_served(p_queue_id integer, inout claim dtpg.claimed) language plpgsql as $$
declare
    v_furthest bigint := greatest(claim.last_position, (select furthest from dtpg.latest_round(p_queue_id)));
begin
    perform dtpg.add_round(
        p_queue_id, case when claim.resume_at is null then v_furthest else claim.last_position end, v_furthest);
    if claim.resume_at is not null then
        claim.resume_at := claim.last_position;  -- another item may have the same
    end if;
end $$;

-- A heartbeat's share. Keeps only the newest row of each queue that exists.
create or replace function dtpg.forget_rounds() returns void language plpgsql as $$
begin
    delete from dtpg.rounds where ctid = any (array(
        select ctid from dtpg.rounds r
        where queue_id > 0 and (id < (select id from dtpg.latest_round(r.queue_id))
                                or not exists (select from dtpg.queues where id = r.queue_id offset 0))
        limit 10000 for update skip locked));
end $$;

-- Reorders the queues of each name that has tenants, since their positions say nothing about each other.
-- Those of one priority go as the worker asked, and it asks last for what it was last served from.
-- One claim in eight puts new instances level with running ones, so that a busy tenant shuts out no other.
create or replace function dtpg.take_turns_among_queues(p_ordered dtpg.queue_cursor[], p_asked dtpg.queue_cursor[])
returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_running_first boolean := random() >= 0.125;
begin
    return array(
        select (id, position)::dtpg.queue_cursor
        from (select *, min(place) over name as name_place, count(tenants_since) over name > 0 as has_tenants
              from dtpg.queues_at(p_ordered) window name as (partition by kind, name)) q
        order by name_place, case when not has_tenants then place end, is_suspect, priority desc,
                 v_running_first and history = 'none',
                 (select min(ordinality) from unnest(p_asked) with ordinality where queue_id = q.id));
end $$;

create or replace function dtpg.tenant_of(p_key bigint) returns text language plpgsql stable strict as $$
begin
    return (select tenant from dtpg._instances where key = p_key);
end $$;

-- Whether tenants' instances are waiting for this worker. If it is full, it then ends its sticky claims.
create or replace function dtpg.do_tenants_wait_for(p_worker dtpg._workers) returns boolean language plpgsql stable as $$
begin
    return exists (
        select from (select distinct on (queue_id) queue_id, served_to from dtpg.rounds
                     order by queue_id desc, id desc) r,
        lateral (select from dtpg.queues
                 where id = r.queue_id and kind = 'orchestration'
                   and dtpg.may_take(p_worker, kind, name, version, history, require) offset 0) q,
        lateral (select from dtpg.ready_items(r.queue_id, r.served_to) limit 1) w);
end $$;

-- sql/functions/labels.sql

-- A requirement says which workers may take a piece of work: {label: [value, ...]}, with the values
-- sorted so that equal requirements share a queue. It is '{}' for work that any worker may take.
-- Labels say what a worker is. They are stored in the same shape, with one value in each list.

-- Whether these labels satisfy the requirement. It uses no query, since a claim may ask it of hundreds
-- of queues. Of two objects' values for a key, `||` keeps the second's.
create or replace function dtpg.meets(p_labels jsonb, p_require jsonb) returns boolean language sql immutable as $$
    select (p_require || p_labels) = p_labels    -- it has each label that is required
       and (p_labels || p_require) @> p_labels   -- with a value that is listed
$$;

-- Each worker also has a label of its own, which no user can write. To require it is to pin work there.
create or replace function dtpg.labels_of(p_worker dtpg._workers) returns jsonb language sql stable as $$
    select (p_worker).labels || jsonb_build_object('@worker', array[(p_worker).worker_id::text])
$$;

create or replace function dtpg.unpinned(p_require jsonb) returns jsonb
language sql immutable as $$ select p_require - '@worker' $$;

create or replace function dtpg.pin_in(p_require jsonb) returns integer
language sql immutable as $$ select (p_require #>> '{@worker,0}')::integer $$;

create or replace function dtpg.has_labels(p_worker dtpg._workers, p_require jsonb) returns boolean
language plpgsql stable as $$
begin
    return dtpg.meets(dtpg.labels_of(p_worker), p_require);
end $$;

-- What an index entry can hold beside the longest name and version.
create or replace function dtpg.requirement_bytes() returns integer language sql immutable as 'select 1000';

-- What satisfies both. A label for which they have no value in common is left with none.
create or replace function dtpg.narrowed(p_inherited jsonb, p_own jsonb) returns jsonb language plpgsql immutable as $$
begin
    if p_own is null or p_inherited = '{}' or p_inherited = p_own then
        return coalesce(p_own, p_inherited);
    end if;
    return p_inherited || p_own || coalesce((
        select jsonb_object_agg(o.key, to_jsonb(array(
            select value from jsonb_array_elements_text(o.value) where p_inherited -> o.key ? value)))
        from jsonb_each(p_own) o where p_inherited ? o.key), '{}');
end $$;

-- As in "gpu=a100|h100,region=eu".
create or replace function dtpg.describe_requirement(p_require jsonb) returns text language plpgsql immutable as $$
begin
    return (select string_agg(key || '=' || array_to_string(array(select jsonb_array_elements_text(value)), '|'),
                              ',' order by key collate "C")
            from jsonb_each(p_require));
end $$;

-- The failure of a call or a child whose own requirement cannot be added to the one that it inherits,
-- or null if it can.
create or replace function dtpg.conflict_between(p_inherited jsonb, p_own jsonb) returns text language plpgsql stable as $$
declare
    v_both jsonb;
begin
    if p_own is null or p_inherited = '{}' or p_inherited = p_own then  -- the usual cases, which need no query
        return null;
    end if;
    v_both := dtpg.narrowed(p_inherited, p_own);
    if v_both @? 'strict $.* ? (@.size() == 0)' then
        return dtpg.failure('InvalidArgumentError', format(
            'No worker can have both %s, which this call requires, and %s, which its orchestration requires. '
            'A call can only narrow what it inherits: require less of the orchestration.',
            dtpg.describe_requirement(p_own), dtpg.describe_requirement(p_inherited)));
    elsif pg_column_size(v_both) > dtpg.requirement_bytes() * 1.5 then
        return dtpg.failure('LimitExceededError',
            'Together with what it inherits, this call''s requirement is too long. Require fewer labels or values.');
    end if;
    return null;
end $$;

create or replace function dtpg.check_label(p_label text, p_value jsonb) returns void language plpgsql immutable as $$
begin
    if p_label collate "C" !~ '^[A-Za-z0-9][A-Za-z0-9._/-]{0,62}$' then
        raise exception 'The label "%" must be 1 to 63 letters, digits and . _ / -, and begin with a letter or a digit.',
            left(p_label, 80) using errcode = 'DT400';
    elsif jsonb_typeof(p_value) <> 'string' then
        raise exception 'The label "%" has the value %, which must be a string.', p_label, left(p_value::text, 80)
            using errcode = 'DT400';
    elsif (p_value #>> '{}') collate "C" !~ '^[A-Za-z0-9._/:+-]{1,253}$' then
        raise exception 'The label "%" has the value %, which must be 1 to 253 letters, digits and . _ / : + -.',
            p_label, left(p_value::text, 80) using errcode = 'DT400';
    end if;
end $$;

-- Counts as dtpg/model/labels.py does. Each label and each value also takes some bytes to store.
create or replace function dtpg.check_labels_size(p_what text, p_labels jsonb) returns void language plpgsql immutable as $$
declare
    v_bytes integer := (
        select sum(length(key) + 16 + (select sum(length(v) + 4) from jsonb_array_elements_text(value) v))
        from jsonb_each(p_labels));
begin
    if v_bytes > dtpg.requirement_bytes() then
        raise exception 'The % is % bytes long, and the limit is %. Use fewer or shorter labels.',
            p_what, v_bytes, dtpg.requirement_bytes() using errcode = 'DT413';
    end if;
end $$;

-- Takes {label: value}, and returns it as it is stored.
create or replace function dtpg.checked_labels(p_labels jsonb) returns jsonb language plpgsql immutable strict as $$
begin
    if jsonb_typeof(p_labels) <> 'object' then
        raise exception 'The labels must be an object of strings, such as {"region": "eu"}.' using errcode = 'DT400';
    end if;
    perform dtpg.check_label(key, value) from jsonb_each(p_labels);
    p_labels := coalesce((select jsonb_object_agg(key, jsonb_build_array(value)) from jsonb_each(p_labels)), '{}');
    perform dtpg.check_labels_size('set of labels', p_labels);
    return p_labels;
end $$;

-- Returns it as it is stored. A caller may give one value in place of a list.
create or replace function dtpg.checked_requirement(p_require jsonb) returns jsonb language plpgsql immutable strict as $$
declare
    v_label record;
    v_stored jsonb := '{}';
begin
    if jsonb_typeof(p_require) <> 'object' then
        raise exception 'The requirement must be an object, such as {"region": "eu", "gpu": ["a100", "h100"]}.'
            using errcode = 'DT400';
    end if;
    for v_label in select key, '[]' || value as allowed from jsonb_each(p_require) loop
        if v_label.allowed = '[]' then
            raise exception 'The label "%" is required with no value, which no worker has. List one, or leave it out.',
                left(v_label.key, 80) using errcode = 'DT400';
        end if;
        perform dtpg.check_label(v_label.key, value) from jsonb_array_elements(v_label.allowed);
        v_stored := v_stored || jsonb_build_object(v_label.key, array(
            select distinct value collate "C" from jsonb_array_elements_text(v_label.allowed) order by 1));
    end loop;
    perform dtpg.check_labels_size('requirement', v_stored);
    return v_stored;
end $$;

-- Labels that differ for each process, such as its host, would pile up, so a name keeps its latest hundred sets.
-- The caller holds the lock of that name's routes.
create or replace function dtpg.record_labels(p_worker dtpg._workers) returns void language plpgsql as $$
begin
    insert into dtpg.known_labels (worker_name, labels, last_seen_at)
    values (p_worker.name, p_worker.labels, dtpg.now())
    on conflict (worker_name, labels) do update set last_seen_at = excluded.last_seen_at;
    delete from dtpg.known_labels where ctid = any (array(
        select ctid from dtpg.known_labels where worker_name = p_worker.name order by last_seen_at desc offset 100));
end $$;

-- sql/functions/leases.sql

-- A worker's life: it registers, keeps a heartbeat, and leaves or is reaped.

-- Heartbeats come every second.
create or replace function dtpg.is_live(p_seen_at timestamptz) returns boolean
language sql stable as $$ select p_seen_at > dtpg.now() - interval '5 seconds' $$;

-- p_worker is `Registration` of dtpg/model/leases.py. Returns its `Lease`.
create or replace function dtpg.register_worker(p_worker jsonb) returns text
language plpgsql security definer as $$
declare
    v_worker dtpg._workers;
begin
    perform dtpg.check_name('worker name', p_worker ->> 'name');
    perform dtpg.check_name(f.kind || ' name', f.name) from dtpg.filters_of(p_worker -> 'filters') f;
    perform dtpg.hold_limits_steady();  -- a limit that is being set knows nothing of this worker
    insert into dtpg._workers
        (request_id, name, host, pid, filtered, filters, operations, sdk, refused,
         started_at, seen_at, steady_since, has_limits, labels)
    select w.request_id, w.name, w.host, w.pid, w.filtered, w.filters,
           coalesce(p_worker -> 'operations', '{}'), w.sdk is true,
           case when w.sdk and not w.filtered then jsonb_strip_nulls(jsonb_build_object(
               'orchestration', '{}'::jsonb, 'activity', '{}'::jsonb,
               'entity', case when p_worker -> 'lacks_entities' is distinct from 'true' then '{}'::jsonb end)) end,
           dtpg.now(), dtpg.now(), dtpg.now(), dtpg.has_any_limit(),
           coalesce(dtpg.checked_labels(p_worker -> 'labels'), '{}')
    from jsonb_to_record(p_worker)
        w (request_id uuid, name text, host text, pid integer, filtered boolean, filters jsonb, sdk boolean)
    on conflict (request_id) do update set seen_at = excluded.seen_at
    returning * into v_worker;

    perform dtpg.hold_alive_lock(v_worker.worker_id, (p_worker ->> 'backend_pid')::bigint);
    perform dtpg.record_routes(v_worker);
    perform dtpg.record_labels(v_worker);
    perform dtpg.undo_deaths((p_worker ->> 'succeeds')::uuid) where p_worker ->> 'succeeds' is not null;

    -- New code may replay what the last could not.
    perform dtpg.announce(dtpg.unpark(array(
        select w.ctid from (
            select key from dtpg._instances
            where stalled_reason is not null and dtpg.hosts(v_worker.filters, v_worker.refused, kind, name, version)
            for no key update skip locked) o,
        lateral (select ctid from dtpg.work_items
                 where key = o.key and execution = 0 and task = 0 offset 0) w)));

    return json_build_object(
        'worker_id', v_worker.worker_id, 'epoch', v_worker.epoch, 'request_id', v_worker.request_id,
        'channels', (select coalesce(json_object_agg(dtpg.channel(f.kind, f.name),
                                                     json_build_array(f.kind, f.name)), '{}')
                     from dtpg.filters_of(v_worker.filters) f));
end $$;

-- A worker's connections share a lock, so that the reaper can tell when all of them have closed.
-- Only a connection that is the worker's own can: a pooler reports a process id that it has made
-- up. Returns whether this one is.
create or replace function dtpg.hold_alive_lock(p_worker_id integer, p_backend_pid bigint) returns boolean
language plpgsql as $$
begin
    if p_backend_pid is distinct from pg_backend_pid() then
        return false;
    end if;
    perform pg_advisory_lock_shared(hashtext('dtpg alive'), p_worker_id);
    return true;
end $$;

-- Keeps the reaper and the worker's other calls out for the rest of the transaction.
-- A null epoch accepts any.
create or replace function dtpg.enter_lease(p_worker_id integer, p_epoch integer) returns dtpg._workers
language plpgsql as $$
declare
    v_locked text := pg_advisory_xact_lock(hashtext('dtpg lease'), p_worker_id);  -- cheaper than `perform`
    v_worker dtpg._workers;
begin
    select * into v_worker from dtpg._workers where worker_id = p_worker_id;
    if not found or v_worker.epoch <> p_epoch then
        raise exception 'The lease of worker % has ended.', p_worker_id using errcode = 'DT419';
    end if;
    v_worker.filters := v_worker.filters || '{}';  -- unpacks a long list once, not at every use
    return v_worker;
end $$;

create or replace function dtpg.extend_lease(
    p_worker_id integer, p_request_id uuid, p_backend_pid bigint,
    p_is_first boolean, p_is_busy boolean, p_is_listening boolean
) returns dtpg._workers language plpgsql as $$
declare
    v_worker dtpg._workers;
begin
    update dtpg._workers
    set seen_at = greatest(seen_at, dtpg.now()),
        direct = dtpg.hold_alive_lock(worker_id, p_backend_pid)
                 -- A renewer may go through a pooler while the worker's own connection has the lock.
                 or (p_is_busy and direct and not pg_try_advisory_xact_lock(hashtext('dtpg alive'), worker_id)),
        listening = coalesce(p_is_listening, listening),
        busy_since = case when p_is_busy then coalesce(busy_since, seen_at) end,
        steady_since = case when p_is_first or seen_at < dtpg.now() - interval '3 seconds'
                            then dtpg.now() else steady_since end
    -- The request_id keeps a listen URL for the wrong database from renewing a stranger's lease.
    where worker_id = p_worker_id and request_id = p_request_id
    returning * into v_worker;
    if not found then
        raise exception 'The lease of worker % has ended.', p_worker_id using errcode = 'DT419';
    end if;
    return v_worker;
end $$;

-- A worker's renewer calls this while the worker is running but too busy to beat. Returns for how
-- many seconds it has been.
create or replace function dtpg.renew_lease(p_worker_id integer, p_request_id uuid, p_backend_pid bigint)
returns float8 language plpgsql security definer as $$
declare
    v_worker dtpg._workers := dtpg.extend_lease(
        p_worker_id, p_request_id, p_backend_pid,
        p_is_first => false, p_is_busy => true, p_is_listening => null);
begin
    return extract(epoch from dtpg.now() - v_worker.busy_since);
end $$;

-- Renews the lease, and does the worker's share of reaping. See `Beat` and `BeatReply` in
-- dtpg/model/leases.py.
create or replace function dtpg.heartbeat(p_worker_id integer, p_beat jsonb) returns text
language plpgsql security definer as $$
declare
    v_worker dtpg._workers;
    v_busy_since timestamptz := (select busy_since from dtpg._workers where worker_id = p_worker_id);
begin
    v_worker := dtpg.extend_lease(
        p_worker_id, (p_beat ->> 'request_id')::uuid, (p_beat -> 'backend_pid')::bigint,
        p_is_first => p_beat ? 'first', p_is_busy => false, p_is_listening => not p_beat ? 'polling');

    -- After an outage every heartbeat is stale. The others get time to come back.
    if v_worker.steady_since < dtpg.now() - interval '5 seconds' then
        perform dtpg.reap();
    end if;
    perform dtpg.tend_pins(v_worker, p_is_draining => p_beat ? 'draining');
    perform dtpg.forget_rounds();
    delete from dtpg.receipts where ctid = any (array(
        select ctid from dtpg.receipts where expires_at < dtpg.now()
        order by expires_at limit 10000 for update skip locked));
    if v_worker.operations <> '{}' and exists (select from dtpg._dead_letters where awaits_operation) then
        perform dtpg.wake_for_waiting_signals(v_worker);
    end if;
    perform dtpg.tend_tenant_limits();

    return json_build_object(
        'due_in', dtpg.next_maintenance_in(),
        'busy_for', coalesce(extract(epoch from dtpg.now() - v_busy_since), 0),
        'ready', case when p_beat ? 'look' then dtpg.ready_for(v_worker) end,
        'unhosted', case when p_beat ? 'find_unhosted' then dtpg.unhosted_routes() end,
        'tenants_wait', dtpg.do_tenants_wait_for(v_worker),
        -- What is pinned to a dead worker counts as demand for this one, which must stay until it may reap.
        'orphans', exists (
            select from dtpg._workers l, lateral (
                select kind, name, version, require from dtpg.claimed_items where worker_id = l.worker_id
                union all
                select w.* from dtpg.pins p, lateral (
                    select kind, name, version, require from dtpg.items
                    where key = p.key and execution = p.execution and task = p.task offset 0) w
                where p.worker_id = l.worker_id
                offset 0) w
            where l.seen_at < dtpg.now() - interval '2 seconds'
              and dtpg.may_take(v_worker, w.kind, w.name, w.version, 'none', dtpg.unpinned(w.require))),
        'unwanted', (
            select json_agg(r) from jsonb_to_recordset(p_beat -> 'running')
                r (key bigint, execution integer, task integer, token bigint)
            where not exists (
                select from dtpg.items w
                where w.key = r.key and w.execution = r.execution and w.task = r.task
                  and w.token = r.token and not w.cancelled offset 0)));
end $$;

-- A look between heartbeats. It writes nothing.
create or replace function dtpg.poll(p_worker_id integer) returns text language plpgsql security definer as $$
begin
    return json_build_object(
        'due_in', dtpg.next_maintenance_in(),
        'ready', (select dtpg.ready_for(l) from dtpg._workers l where l.worker_id = p_worker_id));
end $$;

-- A cursor, and its channel, for each queue that has work which this worker may take.
create or replace function dtpg.ready_for(p_worker dtpg._workers) returns json language plpgsql as $$
declare
    -- Then it is cheaper to look at each name than at every queue of the hub.
    v_has_few_names boolean := p_worker.filtered and pg_column_size(p_worker.filters || '{}') < 2000;
begin
    return (select coalesce(json_agg(json_build_array(
                dtpg.describe_cursor(id, position, kind, name, dtpg.is_new(kind, history), is_suspect),
                dtpg.channel(kind, name))), '[]')
            from dtpg.queues_at(case when v_has_few_names then array(
                     select unnest(dtpg.cursors_of(f.kind, f.name)) from dtpg.filters_of(p_worker.filters) f)
                 else dtpg.all_cursors() end)
            where dtpg.may_take(p_worker, kind, name, version, history, require));
end $$;

-- The items that a worker holds, other than p_kept, once their instances are locked.
-- `skipped` names those that someone else has locked, and is null if there are none.
create or replace function dtpg.lock_held_items(p_worker_id integer, p_kept jsonb, out items tid[], out skipped json)
language plpgsql as $$
begin
    perform dtpg.spill_eager(array(
        select i.key from dtpg.work_items w, lateral (
            select key from dtpg._instances where key = w.key and eager_token is not null for no key update skip locked) i
        where w.worker_id = p_worker_id and w.task = 0));
    select coalesce(array_agg(w.ctid) filter (where w.ctid is not null), '{}'),
           json_agg(h) filter (where w.ctid is null)
    into items, skipped
    from (select key, execution, task, token from dtpg.claimed_items where worker_id = p_worker_id
          except
          select * from jsonb_to_recordset(p_kept) k (key bigint, execution integer, task integer, token bigint)) h
    left join lateral (
        select w.ctid
        from (select key, eager_token is not null as has_eager from dtpg._instances where key = h.key
              for no key update skip locked) o,
        lateral (select ctid, worker_id from dtpg.work_items
                 where key = o.key and execution = h.execution and task = h.task
                 offset 0 for update skip locked) w
        -- An instance that was locked a moment ago has kept its eager activity.
        where w.worker_id = p_worker_id and (h.task <> 0 or not o.has_eager) offset 0) w on true;
end $$;

-- After a lost reply a worker cannot know what it holds. It names the activities that it is
-- running or has results for, and gives back the rest. Returns [its new epoch, the claims that it
-- must release later].
create or replace function dtpg.reconcile(p_worker_id integer, p_request_id uuid, p_kept jsonb, p_backend_pid bigint)
returns text language plpgsql security definer as $$
declare
    v_worker dtpg._workers := dtpg.enter_lease(p_worker_id, null);
    v_held record := dtpg.lock_held_items(p_worker_id, p_kept);
begin
    -- A restored backup can give the same id to another worker.
    update dtpg._workers set epoch = epoch + 1 where worker_id = p_worker_id and request_id = p_request_id;
    if not found then
        raise exception 'The lease of worker % has ended.', p_worker_id using errcode = 'DT419';
    end if;
    perform dtpg.hold_alive_lock(p_worker_id, p_backend_pid);
    perform dtpg.announce(dtpg.unclaim(v_held.items));
    return json_build_array(v_worker.epoch + 1, coalesce(v_held.skipped, '[]'));
end $$;

-- Gives back all that the worker holds. Returns false if it should be called again.
create or replace function dtpg.unregister_worker(p_worker_id integer) returns text
language plpgsql security definer as $$
declare
    v_worker dtpg._workers := dtpg.enter_lease(p_worker_id, null);
    v_held record := dtpg.lock_held_items(p_worker_id, null);
begin
    perform dtpg.announce(dtpg.unclaim(v_held.items));
    if v_held.skipped is null then
        perform dtpg.end_lease(v_worker);
    end if;
    return to_json(v_held.skipped is null);
end $$;

create or replace function dtpg.end_lease(p_worker dtpg._workers) returns void language plpgsql as $$
begin
    delete from dtpg._workers where worker_id = p_worker.worker_id;
    perform dtpg.touch_routes(p_worker);
    perform dtpg.break_pins(p_worker.worker_id);
end $$;

-- sql/functions/lifecycle.sql

-- How orchestrations begin and end. Except in creating one, the caller holds its lock.

-- Returns the keys of those that were created, in the order given. A taken id is left out.
create or replace function dtpg.create_instances(p_starts dtpg.start[]) returns bigint[] language plpgsql as $$
declare
    v_keys bigint[];
begin
    with numbered as materialized (
        -- Looking first spares a wait for whoever is updating an instance of that id.
        select nextval('dtpg.keys') as key, s.* from unnest(p_starts) s
        where not exists (select from dtpg._instances where instance_id = s.instance_id offset 0)),
    made as (
        insert into dtpg._instances
            (key, kind, status, created_at, updated_at, instance_id, name, version, input, priority,
             tags, start_at, retry, request_id, parent_key, parent_execution, parent_task, parent_id,
             trace, require, tenant)
        select key, 'orchestration', 'pending', dtpg.now(), dtpg.now(), instance_id, name, version,
               input, priority, tags, start_at, retry, request_id,
               parent_key, parent_execution, parent_task,
               case when parent_key is not null then parent_id end, trace, require, tenant
        from numbered
        order by instance_id  -- so that two creators of the same ids cannot deadlock
        on conflict (instance_id) do nothing
        returning key)
    select array(select key from made order by key) into v_keys;
    return v_keys;
end $$;

-- Starts the instance over, under the same id. p_events are those that it carries over.
create or replace function dtpg.begin_execution(p_key bigint, p_input text, p_version text, p_events text)
returns dtpg.queue_cursor[] language plpgsql as $$
begin
    perform dtpg.leave_sections(array[p_key]);
    delete from dtpg.history where key = p_key;
    delete from dtpg.timers where key = p_key;
    delete from dtpg.inbox where key = p_key and execution is not null;
    delete from dtpg.work_items where key = p_key and execution = 0 and task = 0;
    insert into dtpg.history (key, turn, events) select p_key, 0, p_events where p_events is not null;
    update dtpg._instances
    set status = 'running', execution = execution + 1, turns = (p_events is not null)::integer,
        input = p_input, version = coalesce(p_version, version), output = null, failure = null,
        rewind = null, awaited_events = null, unread_events = null, updated_at = dtpg.now(),
        cancelled = cancelled and exists (select from dtpg.inbox where key = p_key and type = 'cancel')
    where key = p_key;
    return dtpg.wake(array[p_key]);
end $$;

-- Starts a child over from its input, for a retry or for its rewound parent.
create or replace function dtpg.start_over(p_key bigint, p_input text, p_version text) returns void language plpgsql as $$
begin
    perform dtpg.save_unread_history(p_key);
    update dtpg._instances set first_execution = execution + 1, all_at_once_to = null where key = p_key;
    perform dtpg.announce(dtpg.begin_execution(p_key, p_input, p_version, null));
end $$;

-- Everything that follows from instances having been given a final status.
-- Returns whether that left something in `sends` or parked.
create or replace function dtpg.end_instances(p_keys bigint[]) returns boolean language plpgsql as $$
declare
    v_children bigint[];
    v_has_leftovers bigint[];
    v_not_failed bigint[];
    v_promised bigint[];
    v_had_sections boolean := false;
begin
    select array_agg(k.key) filter (where o.parent_key is not null),
           array_agg(k.key) filter (where o.cancelled_at is not null or o.has_promised_events
               or o.execution > 1 and exists (select from dtpg.saved_events where key = k.key offset 0)
               or exists (select from dtpg.inbox where key = k.key offset 0)
               or exists (select from dtpg.timers where key = k.key offset 0)
               or exists (select from dtpg.critical_sections where key = k.key offset 0))
    into v_children, v_has_leftovers
    from unnest(p_keys) k (key),
    lateral (select parent_key, execution, cancelled_at, has_promised_events
             from dtpg._instances where key = k.key offset 0) o;

    if v_has_leftovers is not null then
        v_had_sections := dtpg.leave_sections(v_has_leftovers);
        update dtpg._instances set cancelled_at = null
        where key = any (v_has_leftovers) and cancelled_at is not null;
        perform dtpg.record_unread(v_has_leftovers);
        -- A failed instance keeps its timers and mail, which a rewind needs.
        select array_agg(key) filter (where status <> 'failed'), array_agg(key) filter (where has_promised_events)
        into v_not_failed, v_promised from dtpg._instances where key = any (v_has_leftovers);
        delete from dtpg.inbox where key = any (v_not_failed);
        delete from dtpg.timers where key = any (v_not_failed);
    end if;
    if v_children is not null then
        perform dtpg.retry_children(v_children);
        perform dtpg.tell_parents(v_children);
    end if;
    perform dtpg.announce_instances('dtpg_ended', p_keys);
    if v_promised is not null then  -- last, since it may replace them
        perform dtpg.pass_on_events(v_promised);
    end if;
    return v_had_sections or v_children is not null;
end $$;

-- Starts over those of the ended children that failed and have an attempt left.
create or replace function dtpg.retry_children(p_keys bigint[]) returns void language plpgsql as $$
declare
    v_child record;
begin
    for v_child in
        select key, retry, dtpg.retry_at(retry, attempt, created_at) as retry_at from dtpg._instances
        where key = any (p_keys) and status = 'failed' and retry is not null and not cancelled
          and (rewind -> 'retryable')::boolean
    loop
        continue when v_child.retry_at is null;
        update dtpg._instances set attempt = attempt + 1, start_at = v_child.retry_at
        where key = v_child.key;
        perform dtpg.start_over(v_child.key, v_child.retry ->> 'input', v_child.retry ->> 'version');
    end loop;
end $$;

create or replace function dtpg.tell_parents(p_keys bigint[]) returns void language plpgsql as $$
begin
    insert into dtpg.sends (target_id, target_key, execution, task, type, payload)
    select parent_id, parent_key, parent_execution, parent_task,
           case when status = 'completed' then 'completed'
                when cancelled and turns = 0 then 'dropped'
                else 'failed' end::dtpg.message_type,
           case status when 'completed' then output when 'failed' then failure
                else dtpg.failure('OrchestrationTerminatedError',
                                  format('The orchestration "%s" was terminated.', instance_id)) end
    from dtpg._instances where key = any (p_keys) and dtpg.has_ended(status);
end $$;

-- Adds a turn to the history for something that the scheduler itself has done.
create or replace function dtpg.record_event(p_key bigint, p_type text, p_reason text) returns void
language plpgsql as $$
begin
    with moved as (update dtpg._instances set turns = turns + 1 where key = p_key returning turns)
    insert into dtpg.history (key, turn, events)
    select p_key, turns - 1, json_strip_nulls(json_build_array(json_build_object(
        'type', p_type, 'timestamp', dtpg.now(), 'reason', p_reason)))::text
    from moved;
end $$;

-- Ends an instance without a turn. One that is under way loses its item, and is rejected.
create or replace function dtpg.force_end(p_key bigint, p_status dtpg.status, p_output text, p_failure text)
returns void language plpgsql as $$
begin
    perform dtpg.drop_own_item(p_key);
    perform dtpg.announce_instances('dtpg_started', array[key])  -- a wait for its start is over too
    from dtpg._instances where key = p_key and status = 'pending';
    update dtpg._instances
    set status = p_status, output = p_output, failure = p_failure, awaited_events = null,
        stalled_reason = null, suspended_reason = null, updated_at = dtpg.now()
    where key = p_key;
    perform dtpg.end_instances(array[p_key]);
end $$;

-- The cascade goes through `sends`, so it proceeds in bounded steps that anyone can finish.
create or replace function dtpg.terminate_instance(p_key bigint, p_output text, p_recursive boolean)
returns void language plpgsql as $$
begin
    perform dtpg.spill_eager(array[p_key]);
    perform dtpg.note_leaving_items(p_key);
    delete from dtpg.work_items where key = p_key;
    if found then  -- a rewind would wait for these activities for ever
        update dtpg._instances set rewind = coalesce(rewind, '{}') || '{"obstacle": "terminated"}'
        where key = p_key and status = 'failed';
    end if;
    if not dtpg.has_ended((select status from dtpg._instances where key = p_key)) then
        perform dtpg.force_end(p_key, 'terminated', p_output, null);
        perform dtpg.record_event(p_key, 'ExecutionTerminated', null);
    end if;
    insert into dtpg.sends (target_id, target_key, type)
    select c.instance_id, c.key, 'terminate' from dtpg._instances c
    where p_recursive and c.parent_key = p_key and (
        not dtpg.has_ended(c.status)
        or exists (select from dtpg._instances where parent_key = c.key offset 0)
        or exists (select from dtpg.work_items where key = c.key offset 0));
    perform dtpg.delete_retired(array[p_key]);
end $$;

-- Each request is raised in the code, which may have swallowed an earlier one.
create or replace function dtpg.cancel_instance(p_key bigint, p_reason text) returns void language plpgsql as $$
declare
    v_instance record;
begin
    update dtpg._instances set cancelled = true, cancelled_at = dtpg.now(), start_at = null
    where key = p_key and not dtpg.has_ended(status)
    returning execution = 1 and turns = 0 as has_not_begun into v_instance;
    if not found then
        return;
    elsif v_instance.has_not_begun then  -- so there is nothing to compensate, and no worker is needed
        update dtpg._instances set rewind = '{"obstacle": "cancelled"}' where key = p_key;
        perform dtpg.force_end(p_key, 'failed', null, dtpg.failure_with_reason(
            'OrchestrationCancelledError', 'The orchestration was cancelled', p_reason));
    else
        -- A child that is waiting for its next attempt must not sit the wait out.
        delete from dtpg.work_items where key = p_key and execution = 0 and task = 0 and position is null;
        perform dtpg.announce(dtpg.deliver(array[dtpg.new_message(p_key, 'cancel', payload => p_reason)]));
    end if;
end $$;

-- Reopens a failed instance. The worker that replays it finds the marker, and reruns what failed.
create or replace function dtpg.rewind_instance(p_key bigint, p_reason text) returns void language plpgsql as $$
begin
    update dtpg._instances
    set status = 'running', failure = null, rewind = null, rewinds = rewinds + 1, updated_at = dtpg.now(),
        -- The next turn counts them again, but a promised one must be found even if that never comes.
        unread_events = case when has_promised_events then (
            select jsonb_object_agg(name, count)
            from (select name, count(*) from dtpg.unread_history(p_key) group by name) u) end
    where key = p_key;
    perform dtpg.take_back_dead_letters(p_key);
    perform dtpg.record_event(p_key, 'ExecutionRewound', p_reason);
    perform dtpg.announce(dtpg.wake(array[p_key]));
end $$;

-- A rewound parent waits for this child again.
create or replace function dtpg.rewind_child(p_key bigint) returns void language plpgsql as $$
declare
    v_child record;
begin
    select name, status, input, rewind ->> 'obstacle' as obstacle into v_child
    from dtpg._instances where key = p_key;
    update dtpg.admitted set reserved_by = null where name = v_child.name and key = p_key;
    if v_child.status = 'completed' then
        perform dtpg.tell_parents(array[p_key]);
    elsif v_child.status = 'failed' and coalesce(v_child.obstacle, 'work') = 'work' then
        perform dtpg.rewind_instance(p_key, 'Its parent was rewound.');
    elsif dtpg.has_ended(v_child.status) then
        delete from dtpg.inbox where key = p_key and type = 'cancel';
        perform dtpg.take_back_dead_letters(p_key);
        perform dtpg.start_over(p_key, v_child.input, null);
    end if;
end $$;

-- sql/functions/limits.sql

-- Fleet-wide limits. A slot is no record of its own but a claimed item, or an instance that has
-- begun and not ended, so nothing that ends one can leak it.

-- An orchestration's limit holds back only the first turn.
create or replace function dtpg.is_gated(p_history text) returns boolean
language sql immutable as $$ select p_history = 'none' $$;

create or replace function dtpg.is_limited(p_kind dtpg.kind, p_name text) returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg._limits where kind = p_kind and name = p_name);
end $$;

-- Whether any limit needs to know what this name has running.
create or replace function dtpg.is_counted(p_kind dtpg.kind, p_name text) returns boolean language sql stable as $$
    select dtpg.is_limited(p_kind, p_name) or dtpg.has_tenant_limits(p_kind, p_name)
$$;

create or replace function dtpg.is_unfinished(p_key bigint) returns boolean language plpgsql stable strict as $$
begin
    return exists (select from dtpg._instances where key = p_key and not dtpg.has_ended(status));
end $$;

create or replace function dtpg.is_turn_claimed(p_key bigint) returns boolean language plpgsql stable as $$
begin
    return (select worker_id from dtpg.work_items where key = p_key and execution = 0 and task = 0) is not null;
end $$;

-- For a row of dtpg.admitted and its instance.
create or replace function dtpg.takes_slot(p_key bigint, p_reserved_by bigint, p_status dtpg.status, p_sdk boolean)
returns boolean language sql stable as $$
    select case when dtpg.has_ended(p_status) then dtpg.is_unfinished(p_reserved_by)
                else p_sdk is not null or dtpg.is_turn_claimed(p_key) end
$$;

create or replace function dtpg.slots_in_use(p_limit dtpg._limits) returns bigint language plpgsql stable as $$
begin
    if p_limit.kind <> 'orchestration' then
        return (select count(*) from (select queue_id from dtpg.work_items where worker_id is not null offset 0) w
                where w.queue_id = any (array(select id from dtpg.queues
                                              where name = p_limit.name and kind = p_limit.kind)));
    end if;
    return (select count(*) from dtpg.admitted a, lateral (
                select status, sdk from dtpg._instances where key = a.key offset 0) o
            where a.name = p_limit.name and dtpg.takes_slot(a.key, a.reserved_by, o.status, o.sdk));
end $$;

create or replace function dtpg.recent_claims(p_limit dtpg._limits) returns table (at float8, count integer)
language sql stable as $$
    select (c -> 0)::float8, (c -> 1)::integer from jsonb_array_elements((p_limit).recent) c
    where (c -> 0)::float8 > date_part('epoch', dtpg.now() - (p_limit).per)
$$;

-- How many more claims the limit allows now.
create or replace function dtpg.room_in(p_limit dtpg._limits) returns integer language plpgsql stable as $$
begin
    return greatest(0, least(
        case when p_limit.concurrency > 0 then p_limit.concurrency - dtpg.slots_in_use(p_limit)
             else p_limit.concurrency end,
        p_limit.rate - (select coalesce(sum(count), 0) from dtpg.recent_claims(p_limit))));
end $$;

-- The same by name, and null where there is no limit.
create or replace function dtpg.room_for(p_kind dtpg.kind, p_name text) returns integer
language plpgsql stable security definer as $$
begin
    return (select dtpg.room_in(l) from dtpg._limits l where l.kind = p_kind and l.name = p_name);
end $$;

-- Takes the limit for the rest of the transaction, and only then counts. Returns null if another
-- claim has it just now.
create or replace function dtpg.enter_limit(p_kind dtpg.kind, p_name text) returns integer language plpgsql as $$
declare
    v_limit dtpg._limits;
begin
    select * into v_limit from dtpg._limits where kind = p_kind and name = p_name
    for update skip locked;
    if not found then
        return null;
    elsif p_kind = 'orchestration' then
        delete from dtpg.admitted a where a.name = p_name and coalesce(
            (select dtpg.has_ended(status) from dtpg._instances where key = a.key), true)
            and dtpg.is_unfinished(a.reserved_by) is not true;
    end if;
    return dtpg.room_in(v_limit);
end $$;

-- A queue that its limit holds back is reported as having no more: see dtpg.limited_cursors.
create or replace function dtpg.claim_within_limit(
    p_worker_id integer, p_token bigint, p_queue dtpg.queues, p_cursor dtpg.queue_cursor,
    p_slots integer, p_bytes bigint, p_largest integer
) returns dtpg.claimed language plpgsql as $$
declare
    v_is_gated boolean := dtpg.is_gated(p_queue.history) and dtpg.is_limited(p_queue.kind, p_queue.name);
    v_room integer := case when v_is_gated then dtpg.enter_limit(p_queue.kind, p_queue.name) else p_slots end;
    v_claim dtpg.claimed := dtpg.nothing_claimed(p_cursor.position);
begin
    if v_room is null then
        return v_claim;  -- to be asked for again: the other claim cannot see a slot that this call frees
    elsif v_room > 0 and dtpg.is_gated(p_queue.history) and dtpg.has_tenant_limits(p_queue.kind, p_queue.name) then
        v_claim := dtpg.claim_within_tenant_limits(
            p_worker_id, p_token, p_queue, p_cursor, least(p_slots, v_room), p_bytes, p_largest);
    elsif v_room > 0 then
        v_claim := dtpg.claim_from(p_worker_id, p_token, p_cursor, least(p_slots, v_room), p_bytes, p_largest);
    end if;
    if p_queue.kind = 'orchestration' then
        perform dtpg.admit(p_queue.name, v_claim.keys);
    end if;
    if v_is_gated then
        v_claim.limited_for := dtpg.charge_limit(p_queue.kind, p_queue.name, v_claim.keys);
        if cardinality(v_claim.keys) = v_room then
            v_claim.resume_at := null;
            -- One more look, soon: a call that is freeing a slot just now may not have seen this work.
            v_claim.limited_for := coalesce(v_claim.limited_for, 0.05);
        end if;
    end if;
    return v_claim;
end $$;

-- Notes that these instances run. Any turn does, so that a rewound instance counts again.
create or replace function dtpg.admit(p_name text, p_keys bigint[]) returns void language plpgsql as $$
begin
    if dtpg.is_counted('orchestration', p_name) then
        insert into dtpg.admitted (name, key, tenant)
        select p_name, key, dtpg.admitted_tenant(p_name, key) from unnest(p_keys) key on conflict do nothing;
    end if;
end $$;

-- Null unless the name has limits for tenants, so that no other name's rows enter that index.
create or replace function dtpg.admitted_tenant(p_name text, p_key bigint) returns text language sql stable as $$
    select case when dtpg.has_tenant_limits('orchestration', p_name) then coalesce(dtpg.tenant_of(p_key), '') end
$$;

-- A rewound instance's turns are not held back, so the rewind itself needs a slot for each that it
-- reopens. Takes their limits for the rest of the transaction, and returns a name that has too few.
create or replace function dtpg.name_without_slots(p_names text[]) returns text language plpgsql as $$
begin
    perform dtpg.hold_limits_steady();
    perform from dtpg._limits where kind = 'orchestration' and name = any (p_names)
    order by name for update;
    return (select min(l.name) from dtpg._limits l
            where l.kind = 'orchestration' and l.name = any (p_names)
              and dtpg.slots_in_use(l) + cardinality(array_positions(p_names, l.name)) > l.concurrency);
end $$;

-- A rewound instance reopens its failed children only in its next turn. Until then their slots are
-- kept for them, unless it ends first.
create or replace function dtpg.reserve_slots(p_rewound_key bigint, p_names text[], p_keys bigint[]) returns void
language plpgsql as $$
begin
    insert into dtpg.admitted (name, key, reserved_by, tenant)
    select r.name, r.key, nullif(p_rewound_key, r.key), dtpg.admitted_tenant(r.name, r.key)
    from unnest(p_names, p_keys) r (name, key) where dtpg.is_counted('orchestration', r.name)
    on conflict (name, key) do update set reserved_by = excluded.reserved_by;
end $$;

-- Seconds until a rate that is used up allows more, and otherwise null.
create or replace function dtpg.rate_wait(p_limit dtpg._limits) returns float8 language plpgsql stable as $$
begin
    return (select min(at) - date_part('epoch', dtpg.now() - p_limit.per)
            from dtpg.recent_claims(p_limit) having sum(count) >= p_limit.rate);
end $$;

-- When a claim counts against a rate. The statement's time may be long past, after a wait for a lock.
create or replace function dtpg.time_of_claim() returns timestamptz
language sql as 'select dtpg.now() + (clock_timestamp() - statement_timestamp())';

-- Charges these claims to the limit. Returns dtpg.rate_wait.
create or replace function dtpg.charge_limit(p_kind dtpg.kind, p_name text, p_keys bigint[]) returns float8
language plpgsql as $$
declare
    v_limit dtpg._limits;
    v_now float8 := date_part('epoch', dtpg.time_of_claim());
    v_per float8;
begin
    select * into v_limit from dtpg._limits where kind = p_kind and name = p_name;
    if v_limit.rate is null then
        return null;
    end if;

    v_per := date_part('epoch', v_limit.per);
    if cardinality(p_keys) > 0 then
        -- A group expires with its last claim, so no window of that length ever holds too many.
        update dtpg._limits set recent = (
            select jsonb_agg(jsonb_build_array(at, count)) from (
                select max(at) as at, sum(count) as count
                from (select * from dtpg.recent_claims(v_limit)
                      union all select v_now, cardinality(p_keys)) c
                group by floor(at / v_per * 100)) g)
        where kind = p_kind and name = p_name returning * into v_limit;
    end if;
    return dtpg.rate_wait(v_limit);
end $$;

-- The queues that limits may be holding back. A worker forgets such a queue, so whatever may have
-- freed a slot must offer them again. With p_filters, only the names in those. A caller that has
-- already done its freeing leaves out the limits that are still full.
create or replace function dtpg.limited_cursors(p_filters jsonb default null, p_unless_full boolean default false)
returns dtpg.queue_cursor[] language plpgsql as $$
begin
    return array(
        select unnest(q.cursors) from dtpg._limits l, lateral (
            select array(select (id, position)::dtpg.queue_cursor from dtpg.queues_at(dtpg.cursors_of(l.kind, l.name))
                         where dtpg.is_gated(history)) as cursors offset 0) q
        where coalesce(p_filters -> l.kind::text ? l.name, p_filters is null)
          and l.concurrency is distinct from 0
          and case when q.cursors = '{}' then false
                   when p_unless_full and l.concurrency > 0 then dtpg.slots_in_use(l) < l.concurrency
                   else true end);
end $$;

-- Waits for a limit that is being set or removed, and keeps the next out until this commits.
create or replace function dtpg.hold_limits_steady() returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock_shared(hashtext('dtpg limits'), 0);
end $$;

create or replace function dtpg.set_limit(p_limit dtpg._limits) returns void language plpgsql as $$
begin
    perform dtpg.begin_counting(p_limit.kind, p_limit.name);
    insert into dtpg._limits (kind, name, concurrency, rate, per)
    values (p_limit.kind, p_limit.name, p_limit.concurrency, p_limit.rate, p_limit.per)
    on conflict (kind, name) do update
    set concurrency = excluded.concurrency, rate = excluded.rate, per = excluded.per;
    perform dtpg.announce(dtpg.cursors_of(p_limit.kind, p_limit.name));
end $$;

-- Makes all that a name has running count against the limit that the caller is about to add.
-- A try holds up every worker, so it is rolled back if it must wait for someone's open transaction.
create or replace function dtpg.begin_counting(p_kind dtpg.kind, p_name text) returns void language plpgsql as $$
begin
    loop
        begin
            perform dtpg.try_to_begin_counting(p_kind, p_name);
            return;
        exception when lock_not_available then
            perform pg_sleep(0.5);
        end;
    end loop;
end $$;

create or replace function dtpg.try_to_begin_counting(p_kind dtpg.kind, p_name text) returns void language plpgsql as $$
declare
    -- A start that has its key may commit only after the first search, so a second one covers the
    -- latest keys. An older straggler is counted from its next turn.
    v_recent_keys constant integer := 100000;
    v_recent bigint := coalesce((select key from dtpg._instances order by key desc limit 1), 0) - v_recent_keys;
    v_live bigint[];
begin
    perform dtpg.check_name(p_kind || ' name', p_name);
    perform pg_advisory_xact_lock(hashtext('dtpg limits'), 0);
    if p_kind = 'orchestration' and not dtpg.is_counted(p_kind, p_name) then
        -- The long search comes before the workers are held up.
        v_live := array(select key from dtpg._instances
                        where key > 0 and name = p_name and not dtpg.has_ended(status));
    end if;

    -- Waits for the claims under way, which did not know of it. Every later one does.
    perform pg_advisory_xact_lock(hashtext('dtpg lease'), worker_id) from dtpg._workers;
    perform set_config('lock_timeout', '50ms', true);
    perform dtpg.spill_eager(array(
        select key from dtpg._instances
        where key = any (array(select key from dtpg.claimed_items where name = p_name))
          and eager_token is not null
        order by key for no key update));
    update dtpg._workers set has_limits = true where worker_id > 0 and not has_limits;

    if v_live is not null then
        insert into dtpg.admitted (name, key)
        select o.name, o.key
        from (select * from dtpg._instances where key = any (v_live)
              union all select * from dtpg._instances where key > v_recent) o
        where o.kind = 'orchestration' and o.name = p_name and not dtpg.has_ended(o.status)
          and dtpg.takes_slot(o.key, null, o.status, o.sdk)
        on conflict do nothing;
    end if;
end $$;

create or replace function dtpg.remove_limit(p_kind dtpg.kind, p_name text) returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock(hashtext('dtpg limits'), 0);
    delete from dtpg._limits where kind = p_kind and name = p_name;
    perform dtpg.stop_counting(p_kind, p_name);
    perform dtpg.announce(dtpg.cursors_of(p_kind, p_name));
end $$;

create or replace function dtpg.has_any_limit() returns boolean language sql stable as $$
    select exists (select from dtpg._limits) or exists (select from dtpg._tenant_limits)
$$;

-- Drops what only the limit that has just been deleted needed.
create or replace function dtpg.stop_counting(p_kind dtpg.kind, p_name text) returns void language plpgsql as $$
begin
    update dtpg._workers set has_limits = false where worker_id > 0 and not dtpg.has_any_limit();
    delete from dtpg.admitted where p_kind = 'orchestration' and name = p_name and not dtpg.is_counted(p_kind, p_name);
end $$;

create or replace function dtpg.limit_use(p_kind dtpg.kind, p_name text) returns bigint
language plpgsql stable security definer as $$
begin
    return (select dtpg.slots_in_use(l) from dtpg._limits l where l.kind = p_kind and l.name = p_name);
end $$;

-- sql/functions/mail.sql

-- What a turn is given to read. Each row is a `Message` of dtpg/model/exchange.py.

create or replace function dtpg.as_mail(p_message dtpg.inbox) returns json language sql stable as $$
    select json_build_array(
        (p_message).key, (p_message).id, (p_message).type, (p_message).execution, (p_message).task,
        (p_message).name, (p_message).payload, (p_message).sender_key, (p_message).worker_id,
        (p_message).worker, (p_message).attempt, (p_message).started_at, (p_message).tenant)
$$;

-- The unread messages of instances whose turn the worker holds: p_keys, and those of p_asked that it
-- does hold. Each gets a prefix of its inbox, possibly an empty one. The rest is left for its next turn.
create or replace function dtpg.read_mail(p_worker dtpg._workers, p_keys bigint[], p_asked jsonb) returns json
language plpgsql as $$
declare
    v_message dtpg.inbox;
    v_bytes bigint := 0;
    v_mail json[];
    v_has_mail_ahead boolean;
begin
    if p_asked is not null then
        p_keys := p_keys || array(
            select k.key::bigint from jsonb_array_elements(p_asked) k (key)
            where p_worker.worker_id = (select worker_id from dtpg.work_items
                                        where key = k.key::bigint and execution = 0 and task = 0));
    end if;
    for v_message in
        select i.* from unnest(p_keys) k (key)
        cross join lateral (
            select kind, read_to, locked_by, one_by_one_to,
                   case when kind = 'orchestration' then all_at_once_to > read_to
                        when p_worker.operations ? name
                            then dtpg.has_waiting_signals(p_worker.operations, instance_id, locked_by)
                   end as has_mail_ahead
            from dtpg._instances where key = k.key offset 0) o
        left join lateral (
            select * from dtpg.inbox
            where o.has_mail_ahead is not true and key = k.key and id > o.read_to
              and id < case when o.kind = 'entity' then dtpg.next_lock_change(k.key, o.read_to, o.locked_by)
                            else 9223372036854775807 end  -- no bound
              and dtpg.is_admitted(sender_key, o.locked_by)
            order by id limit case when o.read_to < o.one_by_one_to then 1 else 1000 end) i on true
        where o.has_mail_ahead or i.id is not null
        limit 20000
    loop
        if v_message.id is null then  -- the empty row of an instance that has mail ahead
            v_has_mail_ahead := true;
        elsif v_bytes < dtpg.batch_bytes() then
            v_mail := v_mail || dtpg.as_mail(v_message);
            v_bytes := v_bytes + dtpg.full_size(v_message.payload);
        end if;
    end loop;
    if v_has_mail_ahead then
        v_mail := v_mail || dtpg.read_mail_ahead(p_worker, p_keys);
    end if;
    return to_json(v_mail);
end $$;

create or replace function dtpg.delete_read_mail(p_turns dtpg.committed_turn[]) returns void language plpgsql as $$
begin
    delete from dtpg.inbox where ctid = any (array(
        select i.ctid from unnest(p_turns) t, lateral (
            select ctid from dtpg.inbox
            where key = t.key and id > t.read_from and id <= t.read_to
              and dtpg.is_admitted(sender_key, t.locked_by) offset 0) i));
end $$;

-- What must come before any other mail: an entity's signals that have waited for this worker's
-- operations, and the messages that an orchestration's turn must see together.
create or replace function dtpg.read_mail_ahead(p_worker dtpg._workers, p_keys bigint[]) returns json[]
language plpgsql as $$
begin
    return array(
        select dtpg.as_mail(i.message) from unnest(p_keys) k (key),
        lateral (select read_to, all_at_once_to from dtpg._instances where key = k.key offset 0) o,
        lateral (select i as message from dtpg.inbox i
                 where key = k.key and id > o.read_to and id <= o.all_at_once_to order by id) i
    ) || array(
        -- The fields of dtpg.as_mail. A waiting signal is a dead letter, and is in no inbox.
        select json_build_array(key, id, 'waiting_signal', null, null, name, payload, null, null, null, null, null, tenant)
        from (select k.key, s.id, s.name, s.payload, s.tenant,
                     sum(dtpg.size(s.payload)) over (rows unbounded preceding) - dtpg.size(s.payload) as before
              from unnest(p_keys) k (key),
              lateral (select instance_id, locked_by from dtpg._instances where key = k.key offset 0) o,
              lateral (select * from dtpg.waiting_signals(p_worker.operations, o.instance_id, o.locked_by)
                       limit 100) s) s
        where before < dtpg.batch_bytes());
end $$;

-- sql/functions/maintenance.sql

-- Work that belongs to no route: timers, retries, deadlines, sends, schedules and retention.
-- Any worker does it.

-- Seconds until maintenance is next due, at most a minute.
create or replace function dtpg.next_maintenance_in() returns float8 language plpgsql stable as $$
begin
    return extract(epoch from greatest(dtpg.now(), least(
        (select due_at from dtpg.timers order by due_at limit 1),
        (select due_at from dtpg.work_items where due_at is not null order by due_at limit 1),
        dtpg.next_send_at(),
        (select due_at from dtpg.start_requests where id > 0 order by due_at limit 1),
        (select due_at from dtpg.promotions order by due_at limit 1),
        (select next_at from dtpg._schedules where next_at is not null order by next_at limit 1),
        (select due_at from dtpg.retention_scan),
        dtpg.now() + interval '1 minute')) - dtpg.now());
end $$;

-- Does a bounded share of what is due. One worker of a fleet does so at a time.
-- After a refusal a worker asks for one job, so that the one at fault does not stop the others.
create or replace function dtpg.maintain(
    p_only text default null, p_refusals integer default 0, out ready dtpg.queue_cursor[], out progressed boolean
) language plpgsql as $$
declare
    -- The most deadlines, and the most timers. Each refusal leaves a tenth, down to one.
    v_share integer := ceil(1000 / 10 ^ least(p_refusals, 9));
    v_messages dtpg.message[] := '{}';
    v_due tid[] := '{}';
    v_step record;
begin
    ready := '{}';
    progressed := false;
    if not pg_try_advisory_xact_lock(hashtext('dtpg maintenance'), 0) then
        return;
    end if;

    if coalesce(p_only = 'deadlines', true) then
        v_due := array(
            select w.ctid
            from (select key, execution, task from dtpg.work_items where due_at <= dtpg.now()
                  order by due_at offset 0) d,
            lateral (select from dtpg._instances where key = d.key for no key update skip locked) o,
            lateral (select ctid, due_at from dtpg.work_items
                     where key = d.key and execution = d.execution and task = d.task
                     for update skip locked) w
            where w.due_at <= dtpg.now()  -- again, now that nobody can change it
            limit v_share);
    end if;
    if coalesce(p_only = 'timers', true) then
        v_messages := dtpg.fire_timers(v_share);
    end if;
    if v_due <> '{}' then
        v_messages := v_messages || dtpg.time_out(v_due);
        ready := dtpg.unpark(v_due);
    end if;
    ready := ready || dtpg.deliver(v_messages);
    progressed := v_due <> '{}' or v_messages <> '{}';

    if coalesce(p_only = 'retention', true) then
        progressed := dtpg.apply_retention() or progressed;
    end if;
    if coalesce(p_only = 'schedules', true) then
        v_step := dtpg.fire_schedules();
        ready := ready || v_step.ready;
        progressed := progressed or v_step.progressed;
    end if;
    if coalesce(p_only = 'sends', true) then
        v_step := dtpg.relay();
        ready := ready || v_step.ready;
        progressed := dtpg.retry_start_requests() or progressed or v_step.progressed;
    end if;
end $$;

create or replace function dtpg.fire_timers(p_share integer) returns dtpg.message[] language plpgsql as $$
declare
    v_messages dtpg.message[];
begin
    with fired as (
        delete from dtpg.timers where ctid = any (array(
            select t.ctid
            from (select ctid, key from dtpg.timers where due_at <= dtpg.now() order by due_at offset 0) t,
            lateral (select instance_id from dtpg._instances where key = t.key
                     for no key update skip locked) o
            where not exists (select from dtpg.sends where target_id = o.instance_id offset 0)
            limit p_share))
        returning key, execution, task, due_at)
    select array(select dtpg.new_message(key, 'timer', execution, task) from fired order by due_at, task)
    into v_messages;
    return v_messages;
end $$;

-- Of these due items, fails the attempts that ran too long and the waits that went unanswered.
create or replace function dtpg.time_out(p_items tid[]) returns dtpg.message[] language plpgsql as $$
declare
    v_item record;
    v_messages dtpg.message[] := '{}';
begin
    for v_item in
        select * from (select ctid, position, worker_id, options, (select name from dtpg.queues where id = queue_id)
                       from dtpg.work_items where ctid = any (p_items) offset 0) w
        where position is not null
    loop
        v_messages := v_messages || dtpg.fail_attempt(v_item.ctid, 'timed_out',
            dtpg.failure('TaskTimeoutError', case
                when v_item.worker_id is null then format('No worker took activity "%s" within %s s.',
                                                          v_item.name, (v_item.options -> 'start_timeout')::float8)
                else format('Activity "%s" did not finish within %s s.',
                            v_item.name, (v_item.options -> 'timeout')::float8) end),
            p_retryable => v_item.worker_id is not null);
    end loop;
    return v_messages;
end $$;

-- Of these items, makes the parked ones ready.
create or replace function dtpg.unpark(p_items tid[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_ready dtpg.queue_cursor[];
begin
    with readied as (
        update dtpg.work_items w
        set (queue_id, tenant, position) = (
                select * from dtpg.requeue(w.queue_id, w.key, p_is_suspect => false) id, dtpg.place_in(id, w.tenant)),
            ready_at = least(w.due_at, dtpg.now()),
            due_at = dtpg.after(w.options -> 'start_timeout')
        from unnest(p_items) i (item) where w.ctid = i.item and w.position is null
        returning w.queue_id, w.position)
    select array(select (queue_id, position)::dtpg.queue_cursor from readied where position >= 0) into v_ready;
    return dtpg.earliest(v_ready);
end $$;

-- sql/functions/managing.sql

-- What a client does to an instance. None of it needs a worker, and all of it is safe to repeat.

create or replace function dtpg.find_orchestration(p_instance_id text, p_lock boolean default false)
returns dtpg._instances language plpgsql as $$
declare
    v_instance dtpg._instances;
begin
    loop
        select * into v_instance from dtpg._instances where instance_id = p_instance_id;
        exit when not found or not p_lock;
        select * into v_instance from dtpg._instances where key = v_instance.key for no key update;
        exit when found;  -- else it was deleted during the wait, perhaps to make way for a successor
    end loop;
    if v_instance.kind is distinct from 'orchestration' or v_instance.former_id is not null then
        raise exception 'No orchestration has the id "%".', left(p_instance_id, 512) using errcode = 'DT404';
    end if;
    -- Returning them would read them whole, and each may be 16 MiB.
    v_instance.input := null; v_instance.output := null; v_instance.custom_status := null;
    return v_instance;
end $$;

-- Stops all that this id has set going, also in runs that have ended or been replaced. Says whether
-- there is more to do.
create or replace function dtpg.terminate(p_instance_id text, p_output text, p_recursive boolean) returns boolean
language plpgsql as $$
declare
    v_has_more boolean := false;
    v_key bigint;
begin
    if p_recursive then
        insert into dtpg.sends (target_id, target_key, type)
        select instance_id, key, 'terminate' from dtpg._instances where former_id = p_instance_id;
        v_has_more := found;
    end if;
    if not v_has_more or exists (select from dtpg._instances where instance_id = p_instance_id) then
        v_key := (dtpg.find_orchestration(p_instance_id, p_lock => true)).key;
        perform dtpg.terminate_instance(v_key, p_output, p_recursive);
        v_has_more := v_has_more or p_recursive and exists (select from dtpg._instances where parent_key = v_key);
    end if;
    -- Without children, whatever remains is someone else's cascade.
    return dtpg.continue_termination() and v_has_more;
end $$;

-- Carries a termination on through the descendants, and says whether there is more to do.
create or replace function dtpg.continue_termination() returns boolean language plpgsql as $$
begin
    perform dtpg.announce((dtpg.relay()).ready);
    if dtpg.next_send_at() <= dtpg.now() then
        perform dtpg.announce_maintenance();
    end if;
    return exists (select from dtpg.sends where type = 'terminate');
end $$;

-- Activities that are scheduled go on, and their results wait in the inbox.
create or replace function dtpg.suspend(p_instance dtpg._instances, p_reason text) returns void language plpgsql as $$
begin
    if p_instance.status in ('pending', 'running') then
        perform dtpg.drop_own_item(p_instance.key);
        update dtpg._instances set status = 'suspended', suspended_reason = p_reason, updated_at = dtpg.now()
        where key = p_instance.key;
        perform dtpg.announce_instances('dtpg_started', array[p_instance.key]);
    end if;
end $$;

create or replace function dtpg.resume(p_instance dtpg._instances) returns void language plpgsql as $$
begin
    if p_instance.status = 'suspended' then
        update dtpg._instances
        set status = case when execution = 1 and turns = 0 then 'pending' else 'running' end::dtpg.status,
            suspended_reason = null, updated_at = dtpg.now()
        where key = p_instance.key;
        perform dtpg.announce(dtpg.wake(array[p_instance.key]));
    end if;
end $$;

create or replace function dtpg.rewind(p_instance dtpg._instances, p_reason text, p_force boolean)
returns void language plpgsql as $$
declare
    v_obstacle text := p_instance.rewind ->> 'obstacle';
    v_risky_id text;
    v_reopened text[];
    v_reopened_keys bigint[];
    v_full_name text;
begin
    if p_instance.status <> 'failed' then
        raise exception 'The orchestration "%" is %. Only a failed one can be rewound.',
            p_instance.instance_id, p_instance.status using errcode = 'DT412';
    elsif exists (select from dtpg.start_requests where target_id = p_instance.instance_id and is_passed_on) then
        raise exception 'The orchestration "%" cannot be rewound: a new instance is about to get its unread events.',
            p_instance.instance_id using errcode = 'DT412';
    elsif v_obstacle <> 'work' then
        raise exception 'The orchestration "%" cannot be rewound: %. Restart it instead.',
            p_instance.instance_id,
            case v_obstacle when 'cancelled' then 'it was cancelled'
                            when 'terminated' then 'its unfinished activities were terminated'
                            when 'section' then 'it failed in a critical section, whose locks are gone'
                            when 'pin' then 'the worker that its activity is pinned to is gone'
                            when 'resent' then 'an event that it would read has been resent as a dead letter'
                            else 'its history is full' end
            using errcode = 'DT412';
    end if;

    with recursive failed as (
        select p_instance.key, p_instance.execution, p_instance.instance_id collate "C" as instance_id,
               p_instance.name collate "C" as name, p_instance.status, p_instance.rewind
        union all
        select c.* from failed f, jsonb_array_elements(f.rewind -> 'tasks') t (task), lateral (
            select key, execution, instance_id, name, status, rewind from dtpg._instances
            where parent_key = f.key and parent_task = t.task::integer
              and parent_execution = f.execution offset 0) c)
    select (array_agg(instance_id) filter (where status = 'terminated' or rewind ? 'obstacle'))[1],
           array_agg(name) filter (where status in ('failed', 'terminated')),
           array_agg(key) filter (where status in ('failed', 'terminated'))
    into v_risky_id, v_reopened, v_reopened_keys from failed;
    if v_risky_id is not null and not p_force then
        raise exception 'Rewinding would repeat or ignore work that "%" has done, such as a compensation. Pass force=True if that is safe.',
            v_risky_id using errcode = 'DT412';
    end if;
    v_full_name := coalesce(dtpg.name_without_slots(v_reopened),
                            dtpg.name_without_tenant_slots(v_reopened, v_reopened_keys));
    if v_full_name is not null and not p_force then
        raise exception 'Rewinding "%" would pass the concurrency limit of "%". Wait for a free slot, or pass force=True to go over it.',
            p_instance.instance_id, v_full_name using errcode = 'DT412';
    end if;
    perform dtpg.reserve_slots(p_instance.key, v_reopened, v_reopened_keys);
    perform dtpg.rewind_instance(p_instance.key, p_reason);
end $$;

create or replace function dtpg.restart(p_instance dtpg._instances, p_new_id text, p_request_id uuid)
returns void language plpgsql as $$
begin
    if not dtpg.has_ended(p_instance.status) then
        raise exception 'The orchestration "%" is %. Terminate it before restarting it.',
            p_instance.instance_id, p_instance.status using errcode = 'DT412';
    end if;
    perform dtpg.start_many(jsonb_build_object(
        'request_id', p_request_id, 'name', p_instance.name, 'version', p_instance.version,
        'priority', p_instance.priority, 'tags', p_instance.tags, 'require', p_instance.require,
        'tenant', p_instance.tenant, 'reuse_id_policy', 'if_finished',
        'instances', jsonb_build_array(jsonb_build_array(
            p_new_id, (select input from dtpg._instances where key = p_instance.key)))));
end $$;

-- sql/functions/messages.sql

create or replace function dtpg.new_message(
    key bigint, type dtpg.message_type, execution integer default null, task integer default null,
    name text default null, payload text default null, sender_key bigint default null,
    worker_id integer default null, worker text default null, attempt integer default null,
    started_at timestamptz default null, tenant text default null
) returns dtpg.message language sql immutable as $$
    select (key, type, execution, task, name, payload, sender_key, worker_id, worker, attempt, started_at,
            tenant)::dtpg.message
$$;

-- Puts messages in the inboxes of locked instances, in order, and wakes those.
-- A failed instance keeps its mail for a rewind. An answer to an earlier execution is dropped.
create or replace function dtpg.deliver(p_messages dtpg.message[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_orchestrations bigint[];
    v_entities bigint[];
    v_retired bigint[];
begin
    if coalesce(cardinality(p_messages), 0) = 0 then
        return '{}';
    end if;
    with accepted as materialized (
        select m.*, o.kind, o.former_id is not null as is_retired from unnest(p_messages) m, lateral (
            select kind, status, execution, former_id from dtpg._instances where key = m.key offset 0) o
        where o.kind = 'entity' or o.former_id is not null
           or o.status not in ('completed', 'terminated') and coalesce(m.execution = o.execution, true)),
    stored as (
        insert into dtpg.inbox
            (key, type, execution, task, name, payload, sender_key, worker_id, worker, attempt, started_at, tenant)
        select key, type, execution, task, name, payload, sender_key, worker_id, worker, attempt, started_at, tenant
        from accepted where not is_retired)
    select array_agg(distinct key) filter (where kind = 'orchestration' and not is_retired),
           array_agg(distinct key) filter (where kind = 'entity'),
           array_agg(key) filter (where is_retired)
    into v_orchestrations, v_entities, v_retired from accepted;

    if v_retired is not null then  -- this may be the outcome of its last activity
        perform dtpg.delete_retired(v_retired);
    end if;
    return case when v_orchestrations is not null then dtpg.wake(v_orchestrations) end
        || case when v_entities is not null then dtpg.wake_entities(v_entities) end;
end $$;

-- Delivers the oldest sends whose targets are not locked by someone else. Delivering one may
-- cause another, as when a lock passes from entity to entity, so it goes a few rounds.
create or replace function dtpg.relay(out ready dtpg.queue_cursor[], out progressed boolean) language plpgsql as $$
declare
    v_targets text[];
    v_round record;
    v_total integer := 0;
begin
    ready := '{}';
    for v_rounds in 1 .. 4 loop
        v_targets := array(
            select distinct target_id from (
                select s.target_id
                from (select target_id from dtpg.sends where id > 0 and due_at <= dtpg.now()
                      order by due_at, id offset 0) s
                where coalesce(
                    (select true from dtpg._instances where instance_id = s.target_id
                     for no key update skip locked),
                    not exists (select from dtpg._instances where instance_id = s.target_id offset 0))
                limit 1000) s);
        exit when v_targets = '{}';
        v_round := dtpg.relay_to(v_targets);
        ready := ready || v_round.ready;
        v_total := v_total + v_round.moved;
        exit when v_round.moved = 0 or v_total >= 1000;
    end loop;
    progressed := v_total > 0;
end $$;

-- Delivers a prefix of each target's due sends. Ids commit out of order, so the rows that were
-- seen are deleted, never a range. Order holds for each sender.
create or replace function dtpg.relay_to(p_targets text[], out ready dtpg.queue_cursor[], out moved integer)
language plpgsql as $$
declare
    v_ids text[];
    v_keys bigint[];
    v_ended boolean[];
    v_late dtpg.sends[];
    v_messages dtpg.message[];
    v_sent_at timestamptz[];
    v_commands dtpg.message[];
    v_command dtpg.message;
begin
    perform dtpg.create_entities(p_targets);
    select array_agg(t.id), array_agg(o.key), array_agg(dtpg.has_ended(o.status)) into v_ids, v_keys, v_ended
    from unnest(p_targets) t (id), lateral (
        select key, status from dtpg._instances where instance_id = t.id for no key update skip locked) o;

    with due as (
        select t.key, t.has_ended, s.item,
               sum(s.bytes) over (rows unbounded preceding) - s.bytes as before
        from unnest(v_ids, v_keys, v_ended) t (id, key, has_ended), lateral (
            select ctid as item, dtpg.size(payload) as bytes from dtpg.sends
            where target_id = t.id and due_at <= dtpg.now() order by due_at, id limit 1000) s
        limit 5000),
    taken as (
        delete from dtpg.sends s using due d where s.ctid = d.item and d.before < dtpg.batch_bytes()
        returning s as send, s.due_at, s.id, s.created_at,
                  coalesce(s.target_key = d.key, true) and not (s.type = 'event' and d.has_ended) as is_meant,
                  s.type in ('cancel', 'terminate', 'rewind') as is_command,
                  dtpg.new_message(d.key, s.type, s.execution, s.task, s.name, s.payload, s.sender_key,
                                   s.worker_id, s.worker, s.attempt, s.started_at,
                                   case when s.type = 'operation' then s.tenant end) as message)
    select count(*),
           array_agg(message order by due_at, id) filter (where is_meant and not is_command),
           array_agg(created_at order by due_at, id) filter (where is_meant and not is_command),
           array_agg(message order by due_at, id) filter (where is_meant and is_command),
           array_agg(send order by id) filter (where not is_meant and (send).type = 'event')
    into moved, v_messages, v_sent_at, v_commands, v_late from taken;
    if v_messages is not null and (select due_at from dtpg.timers order by due_at limit 1) <= dtpg.now() then
        v_messages := dtpg.with_earlier_timers(v_messages, v_sent_at);
    end if;

    ready := dtpg.deliver(v_messages);
    foreach v_command in array coalesce(v_commands, '{}') loop
        case v_command.type
            when 'cancel' then perform dtpg.cancel_instance(v_command.key, v_command.payload);
            when 'terminate' then perform dtpg.terminate_instance(v_command.key, v_command.payload, true);
            when 'rewind' then perform dtpg.rewind_child(v_command.key);
        end case;
    end loop;

    if coalesce(cardinality(v_ids), 0) < cardinality(p_targets) then
        with unaddressed as (
            delete from dtpg.sends d where ctid = any (array(
                select s.ctid from unnest(p_targets) t (id), lateral (
                    select ctid from dtpg.sends where target_id = t.id for update skip locked) s
                where not dtpg.is_entity_id(t.id)
                  and not exists (select from dtpg._instances where instance_id = t.id offset 0)))
            returning d as send)
        select moved + count(*), v_late || array_agg(send) filter (where (send).type = 'event')
        into moved, v_late from unaddressed;
    end if;
    if v_late is not null then
        perform dtpg.keep_late_events(v_late);
    end if;
end $$;

-- Whether an event has beaten its deadline must not depend on when a worker ran maintenance.
-- So timers that fell due before a message was sent are fired ahead of it, and dtpg.fire_timers
-- leaves an instance alone while it has sends.
create or replace function dtpg.with_earlier_timers(p_messages dtpg.message[], p_sent_at timestamptz[])
returns dtpg.message[] language plpgsql as $$
declare
    v_merged dtpg.message[];
begin
    with sent as (
        -- A running maximum, so that the messages keep their order.
        select place, (p_messages[place]).key, p_messages[place] as message,
               max(at) over (partition by (p_messages[place]).key order by place) as at
        from unnest(p_sent_at) with ordinality s (at, place)),
    fired as (
        delete from dtpg.timers where ctid = any (array(
            select t.ctid from (select key, max(at) as at from sent group by key) s,
            lateral (select ctid, due_at from dtpg.timers where key = s.key offset 0) t
            where t.due_at <= s.at))
        returning key, execution, task, due_at)
    select array_agg(message order by at, is_sent, place) into v_merged from (
        select message, at, true as is_sent, place from sent
        union all
        select dtpg.new_message(key, 'timer', execution, task), due_at, false, task from fired) m;
    return v_merged;
end $$;

-- For a caller that commits at once: it delivers what it can itself, and leaves the rest to workers.
create or replace function dtpg.relay_now(p_target_id text) returns void language plpgsql as $$
begin
    perform dtpg.announce((dtpg.relay_to(array[p_target_id])).ready);
    if dtpg.next_send_at() <= dtpg.now() + interval '2 seconds' then
        perform dtpg.announce_maintenance();
    end if;
end $$;

create or replace function dtpg.next_send_at() returns timestamptz language plpgsql stable as $$
begin
    return (select due_at from dtpg.sends where id > 0 order by due_at, id limit 1);
end $$;

-- sql/functions/missing_labels.sql

-- Why work that has a requirement waits. The backlog, an instance's waits and the doctor all ask here.

-- From 0 to 1: the share of their letters, and of their pairs of letters, that two words have in common.
create or replace function dtpg.likeness(p_one text, p_other text) returns float8 language plpgsql immutable strict as $$
begin
    return (select avg((words = 2)::integer) from (
        select count(distinct place) as words
        from unnest(array[p_one, p_other]) with ordinality w (word, place),
             generate_series(1, length(word) + 1) at, generate_series(1, 2) width
        group by substr(lower(' ' || word || ' '), at, width)) parts);
end $$;

-- `MissingLabel` of dtpg/model/labels.py: what the route's live host that comes closest to the
-- requirement lacks. Null if one lacks nothing. A pin is left out, since it ends with its worker.
create or replace function dtpg.missing_label(p_kind dtpg.kind, p_name text, p_version text, p_require jsonb) returns jsonb
language plpgsql stable as $$
declare
    v_require jsonb := dtpg.unpinned(p_require);
    v_label text;
    v_nearest_label text;
    v_nearest_value text;
begin
    if v_require = '{}' or exists (select from dtpg.live_hosts(p_kind, p_name, p_version, v_require)) then
        return null;
    end if;
    -- A label that no host has comes before one that is only missing from a combination.
    select lacked.key, nearest.key, nearest.value into v_label, v_nearest_label, v_nearest_value
    from (select r.key, r.value, l.labels, count(*) over (partition by l.labels) as lacked_by_host,
                 count(*) over (partition by r.key) as hosts_lacking
          from (select distinct labels from dtpg._workers
                where worker_id = any (array(select dtpg.live_hosts(p_kind, p_name, p_version, '{}')))) l,
               jsonb_each(v_require) r
          where not dtpg.meets(l.labels, jsonb_build_object(r.key, r.value))) lacked
    left join lateral (
        select has.key, has.value,
               (select max(dtpg.likeness(wanted, has.value)) from jsonb_array_elements_text(lacked.value) wanted)
        from (select key, value ->> 0 as value from jsonb_each(lacked.labels)) has
        where case when lacked.labels ? lacked.key then has.key = lacked.key
                   else not v_require ? has.key and dtpg.likeness(has.key, lacked.key) >= 0.5 end
    ) nearest (key, value, likeness) on true
    order by lacked_by_host, hosts_lacking desc, lacked.key, likeness desc nulls last, nearest.value
    limit 1;
    v_label := coalesce(v_label, (select min(key) from jsonb_object_keys(v_require) key));
    return jsonb_build_object('label', v_label, 'values', v_require -> v_label,
                              'nearest_label', v_nearest_label, 'nearest_value', v_nearest_value);
end $$;

-- The worker names that host this route and have had such labels, and when one of them was last seen.
create or replace function dtpg.past_hosts(
    p_kind dtpg.kind, p_name text, p_version text, p_require jsonb, out names text[], out last_seen_at timestamptz
) language plpgsql stable as $$
begin
    select coalesce(array_agg(distinct k.worker_name), '{}'),
           max(greatest(k.last_seen_at, (select max(seen_at) from dtpg._workers
                                         where name = k.worker_name and labels = k.labels)))
    into names, last_seen_at
    from dtpg.known_labels k
    where k.worker_name = any (array(select worker_name from dtpg.routes
                                     where kind = p_kind and name = p_name and dtpg.covers(versions, p_version)))
      and dtpg.meets(k.labels, p_require);
end $$;

-- The routes that have queued work and no worker for it: `Unhosted` of dtpg/model/leases.py.
-- Explaining a requirement costs far more than finding it, so each route has only its first three.
create or replace function dtpg.unhosted_routes() returns json language plpgsql stable as $$
begin
    return (select json_agg(json_build_array(kind, name, version, dtpg.missing_label(kind, name, version, require)))
            from (select *, row_number() over (partition by kind, name, version order by require) as place
                  from (select distinct kind, name, version, dtpg.unpinned(require) as require
                        from dtpg.queues_at(dtpg.all_cursors())) q
                  where not exists (select from dtpg._workers l
                                    where dtpg.may_take(l, q.kind, q.name, q.version, 'none', q.require))) u
            where place <= 3);
end $$;

-- sql/functions/notifying.sql

-- Notifications are hints: polling alone would be correct. Any role may listen, so they carry
-- hashes and keys, never a user's text.
--
-- A notifying transaction holds one lock of the whole cluster until its commit is flushed and
-- replicated, so such commits go one at a time. Workers and clients therefore collect theirs, and
-- send them just after the commit, in a transaction that has nothing to flush.
--
-- With `notify_first`, a call commits without a flush, notifies, and then waits for the flush before
-- it answers. So the next worker wakes while the disk is busy. It can do nothing with what it sees
-- until a commit of its own is flushed, which comes later in the log. A client acts on what it reads
-- with no such commit, so this is only for calls that change nothing which a client acts on.

create or replace function dtpg.notify(p_channel text, p_payload text) returns void language plpgsql as $$
declare
    v_collected text := current_setting('dtpg.notifications', true);
begin
    if v_collected <> '' then
        v_collected := set_config('dtpg.notifications', concat(v_collected, p_channel, ':', p_payload, ';'), true);
    else
        perform pg_notify(p_channel, p_payload);
    end if;
end $$;

create or replace function dtpg.send_notifications(p_collected text) returns void language plpgsql
set search_path = pg_catalog, pg_temp as $$
declare
    -- Merely reading the catalog can write to the log, and the commit would then wait with that lock.
    v_one text := set_config('synchronous_commit', 'off', true);
begin
    foreach v_one in array string_to_array(btrim(p_collected, ';'), ';') loop
        v_one := pg_notify(split_part(v_one, ':', 1), split_part(v_one, ':', 2));  -- cheaper than `perform`
    end loop;
end $$;

-- Makes this transaction's commit wait until all earlier ones are flushed and replicated. A commit waits
-- only if its transaction has written something, hence the write.
create or replace function dtpg.flush_on_commit() returns void language plpgsql security definer as $$
begin
    perform setval('dtpg.flushes', 1);
end $$;

create or replace function dtpg.channel(p_kind dtpg.kind, p_name text) returns text language sql stable as $$
    select 'dtpg_' || to_hex(hashtextextended(p_kind::text || ':' || p_name, 0))
$$;

-- Tells the hosts of these queues where their new work begins: the queue, the position, and whether
-- it is of new instances and of suspects.
create or replace function dtpg.announce(p_cursors dtpg.queue_cursor[], p_except integer[] default null) returns void
language plpgsql as $$
declare
    v_cursor dtpg.queue_cursor;
    v_queue dtpg.queues;
begin
    foreach v_cursor in array coalesce(p_cursors, '{}') loop
        continue when v_cursor.queue_id = any (p_except);
        select * into v_queue from dtpg.queues where id = v_cursor.queue_id;
        continue when not found;  -- the queues of a pinned worker are deleted once it has gone
        perform dtpg.notify(dtpg.channel(v_queue.kind, v_queue.name), concat_ws(
            ' ', v_queue.id, v_cursor.position, dtpg.is_new(v_queue.kind, v_queue.history), v_queue.is_suspect));
    end loop;
end $$;

-- Tells every worker that maintenance has something to do, or will soon.
create or replace function dtpg.announce_maintenance() returns void language plpgsql as $$
begin
    perform dtpg.notify('dtpg_maintenance', '');
end $$;

-- Tells waiting clients which instances have started or ended, or a worker which have mail.
create or replace function dtpg.announce_instances(p_channel text, p_keys bigint[]) returns void
language plpgsql as $$
begin
    for v_from in 1 .. cardinality(p_keys) by 350 loop  -- a payload must be under 8000 bytes
        perform dtpg.notify(p_channel, array_to_string(p_keys[v_from : v_from + 349], ' '));
    end loop;
end $$;

-- Few clients wait for a start, and a notification wakes every listener of the database. So a
-- client that listens for starts shares this lock, and cannot have it while one goes unannounced.
create or replace function dtpg.is_start_awaited() returns boolean language sql as $$
    select not pg_try_advisory_xact_lock(hashtext('dtpg started'), 0)
$$;

-- A flood of single starts would wake every listener for each. So in any 50 ms only the first 25
-- announce themselves, the next tells the workers to look when that time is up, and the rest
-- stay quiet. Returns until when this request may stay quiet, or null.
create or replace function dtpg.join_flood() returns timestamptz language plpgsql security definer as $$
declare
    -- The sequence holds the number of the period above its lowest 20 bits, and the count in them.
    v_period bigint := floor(date_part('epoch', clock_timestamp()) * 20);
    v_place bigint := nextval('dtpg.flood') - (v_period << 20);
begin
    if v_place < 0 or v_place >= 2 << 20 then  -- a new period, or the clock was set back
        v_place := setval('dtpg.flood', v_period << 20);
    elsif v_place = 25 then
        perform dtpg.notify('dtpg_maintenance', 'flood');
    elsif v_place between 26 and (1 << 20) - 1 then
        return to_timestamp((v_period + 1) / 20.0);
    end if;
    return null;
end $$;

-- sql/functions/pinning.sql

-- An activity's call may add to its instance's requirement: `require` in its options has labels, and
-- `pin` the id of the one worker that may run it. A pin holds for as long as that worker's lease.

create or replace function dtpg.has_own_requirement(p_options jsonb) returns boolean
language sql immutable as $$ select p_options ?| '{require, pin}' $$;

-- The requirement of the queue that such a call goes into.
create or replace function dtpg.requirement_of_call(p_inherited jsonb, p_options jsonb) returns jsonb
language plpgsql stable as $$
begin
    if p_inherited = '{}' then  -- the usual case, which is spared two calls
        p_inherited := coalesce(p_options -> 'require', p_inherited);
    elsif p_options ? 'require' then
        if dtpg.conflict_between(p_inherited, p_options -> 'require') is not null then
            return '{"@worker": ["0"]}';  -- nobody has that id, and dtpg.place_calls is about to fail the task
        end if;
        p_inherited := dtpg.narrowed(p_inherited, p_options -> 'require');
    end if;
    if p_options ? 'pin' then
        return p_inherited || jsonb_build_object('@worker', array[p_options ->> 'pin']);
    end if;
    return p_inherited;
end $$;

-- The failure of an activity that its pinned worker will never take, or null if it may.
create or replace function dtpg.pin_failure(p_worker_id integer, p_queue_id integer) returns text
language plpgsql stable as $$
declare
    v_worker dtpg._workers;
    v_queue dtpg.queues;
begin
    select * into v_worker from dtpg._workers where worker_id = p_worker_id;
    if not found then
        return dtpg.failure('WorkerLostError', format(
            'The activity is pinned to worker %s, which is gone. Run the earlier activity again.', p_worker_id));
    end if;
    select * into v_queue from dtpg.queues where id = p_queue_id;
    return case
        when not dtpg.may_take(v_worker, 'activity', v_queue.name, v_queue.version, 'none', '{}')
            then dtpg.failure('NotRegisteredError', format(
                'Activity "%s" is pinned to the worker "%s", which does not host it. Host both activities there.',
                v_queue.name, v_worker.name))
        when not dtpg.has_labels(v_worker, v_queue.require)
            then dtpg.failure('InvalidArgumentError', format(
                'Activity "%s" requires %s, and is pinned to the worker "%s", which lacks that. '
                'Require it of the earlier activity too.',
                v_queue.name, dtpg.describe_requirement(dtpg.unpinned(v_queue.require)), v_worker.name)) end;
end $$;

-- These new items have requirements of their own. Notes their pins, and fails those that no worker can take.
create or replace function dtpg.place_calls(p_items tid[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_item record;
    v_messages dtpg.message[];
begin
    for v_item in
        select * from (
            select w.ctid as item, w.key, w.execution, w.task, w.queue_id, (w.options -> 'pin')::integer as pin, i.name,
                   case when i.require <> '{}' then dtpg.conflict_between(i.require, w.options -> 'require') end as failure
            from dtpg.work_items w, lateral (select name, require from dtpg._instances where key = w.key offset 0) i
            where w.ctid = any (p_items) offset 0) w
        where pin is not null or failure is not null
    loop
        if v_item.failure is null then
            v_item.failure := dtpg.pin_failure(v_item.pin, v_item.queue_id);
            insert into dtpg.pinning_names select v_item.name
            where not exists (select from dtpg.pinning_names where name = v_item.name);
        end if;
        if v_item.failure is not null then
            v_messages := v_messages || dtpg.fail_attempt(v_item.item, 'failed', v_item.failure, false);
        else
            -- A rewind calls a task again, perhaps before its first row has gone. The update keeps that row.
            insert into dtpg.pins values (v_item.pin, v_item.key, v_item.execution, v_item.task)
            on conflict (worker_id, key, execution, task) do update set task = excluded.task;
        end if;
    end loop;
    return dtpg.deliver(v_messages);
end $$;

-- Forgets some of this worker's pins whose activities have ended.
create or replace function dtpg.forget_pins(p_worker_id integer) returns void language plpgsql as $$
begin
    delete from dtpg.pins where ctid = any (array(
        select ctid from dtpg.pins p
        where worker_id = p_worker_id and not exists (
            select from dtpg.work_items where key = p.key and execution = p.execution and task = p.task offset 0)
        limit 10000 for update skip locked));
end $$;

-- Fails some of the activities that are pinned to this worker, and that it will never take. Those of
-- a locked instance are left for the next heartbeat.
create or replace function dtpg.break_pins(p_worker_id integer, p_is_draining boolean default false) returns void
language plpgsql as $$
declare
    v_failure text := case when p_is_draining then dtpg.failure('WorkerLostError', format(
        'The activity is pinned to worker %s, which is stopping. Run the earlier activity again.', p_worker_id)) end;
    v_item record;
    v_messages dtpg.message[];
begin
    for v_item in
        select w.ctid as item, p.failure
        from (select p.*, coalesce(v_failure, dtpg.pin_failure(p_worker_id, w.queue_id)) as failure from dtpg.pins p,
              lateral (select queue_id from dtpg.work_items
                       where key = p.key and execution = p.execution and task = p.task offset 0) w
              where p.worker_id = p_worker_id offset 0) p,
        lateral (select from dtpg._instances where key = p.key and p.failure is not null
                 for no key update skip locked) i,
        lateral (select ctid from dtpg.work_items
                 where key = p.key and execution = p.execution and task = p.task and worker_id is null
                   and p.failure is not null and options -> 'pin' = to_jsonb(p_worker_id)
                 for update skip locked) w
        limit 2000
    loop
        v_messages := v_messages || dtpg.fail_attempt(v_item.item, 'failed', v_item.failure, false);
    end loop;
    perform dtpg.announce(dtpg.deliver(v_messages));
    perform dtpg.forget_pins(p_worker_id);
end $$;

-- A heartbeat's share. It goes by what is there, and not by the end of a lease, since a pin can commit
-- just after that.
create or replace function dtpg.tend_pins(p_worker dtpg._workers, p_is_draining boolean) returns void language plpgsql as $$
declare
    v_worker_id integer := 0;
begin
    loop
        select worker_id into v_worker_id from dtpg.pins where worker_id > v_worker_id order by worker_id limit 1;
        exit when not found;
        if v_worker_id = p_worker.worker_id and p_is_draining then  -- it claims no more, and may stay for long
            perform dtpg.break_pins(v_worker_id, p_is_draining);
        elsif v_worker_id = p_worker.worker_id and p_worker.filtered then
            perform dtpg.forget_pins(v_worker_id);
        elsif v_worker_id = p_worker.worker_id  -- what an unfiltered worker may take can shrink
              or not exists (select from dtpg._workers where worker_id = v_worker_id) then
            perform dtpg.break_pins(v_worker_id);
        end if;
    end loop;

    delete from dtpg.queues where ctid = any (array(
        select ctid from dtpg.queues q
        where require ? '@worker'
          and not exists (select from dtpg._workers where worker_id = dtpg.pin_in(q.require) offset 0)
          and not exists (select from dtpg.pins where worker_id = dtpg.pin_in(q.require) offset 0)
        for update skip locked));
end $$;

-- Whether an idle worker should stay: work is pinned to it, or may be by a turn that is about to read
-- one of its results. It waits for such a turn with no live host only if that orchestration is known to pin.
create or replace function dtpg.is_needed(p_worker_id integer) returns boolean language plpgsql stable security definer as $$
begin
    return exists (
        select from dtpg.pins p where worker_id = p_worker_id and exists (
            select from dtpg.work_items where key = p.key and execution = p.execution and task = p.task offset 0)
    ) or exists (
        select from (
            select key, name, version, history, require from dtpg.claimed_items where kind = 'orchestration'
            union all
            -- No index leads from a worker to its results, so it looks at the turns that come next.
            select w.key, q.name, q.version, q.history, q.require from dtpg.queues_at(dtpg.all_cursors()) q,
            lateral (select key from dtpg.ready_items(q.id, q.position) limit 10000) w where q.history = 'native'
            offset 0) turn,
        lateral (select from (select worker_id from dtpg.inbox where key = turn.key order by id limit 1000) mail
                 where worker_id = p_worker_id limit 1) result,
        lateral (select where exists (select from dtpg.pinning_names where name = turn.name)
                           or dtpg.is_hosted('orchestration', name, version, history, require) offset 0) reader);
end $$;

-- sql/functions/promotion.sql

-- Work that a tenant's limit holds back has a negative position, where no claim looks. Promotion makes it
-- ready, oldest first, as far as the tenant has room. Promoting too much does no harm, since a claim checks again.
--
-- None is forgotten: whoever holds an item or frees a slot either has the name's lock and promotes, or leaves
-- a row in dtpg.promotions for whoever has it next. Heartbeats also go through all tenants, slowly.

-- An item that is held as it is queued counts its position from here.
create or replace function dtpg.held_band() returns bigint language sql immutable as 'select -(1::bigint << 62)';

-- One that a claim has turned away counts from here, so it is promoted before those.
create or replace function dtpg.lowest_position() returns bigint language sql immutable as 'select 2 * dtpg.held_band()';

create or replace function dtpg.held_items(p_queue_id integer, p_tenant text) returns table (item tid, "position" bigint)
language sql stable as $$
    select item, position from dtpg.items_of_tenant(p_queue_id, p_tenant, dtpg.lowest_position(), -1)
$$;

create or replace function dtpg.all_held_items(p_queue_id integer) returns setof dtpg.work_items language sql stable as $$
    select * from dtpg.work_items where queue_id = p_queue_id and worker_id is null and position < 0
$$;

create or replace function dtpg.queues_with_held_items(p_kind dtpg.kind, p_name text) returns integer[]
language plpgsql stable as $$
begin
    return array(select id from dtpg.queues q where name = p_name and kind = p_kind
                   and exists (select from dtpg.all_held_items(q.id) order by position desc offset 0));
end $$;

create or replace function dtpg.hold_items(p_items tid[]) returns void language plpgsql as $$
begin
    update dtpg.work_items set position = dtpg.lowest_position() + position, tenant = coalesce(tenant, '')
    where ctid = any (p_items);
end $$;

-- The position at which to hold a new item, or null if its tenant has no limit.
create or replace function dtpg.held_position(p_queue_id integer, p_tenant text) returns bigint language plpgsql as $$
declare
    v_whose dtpg.tenant_of_name;
begin
    select q.kind, q.name, p_tenant into v_whose from dtpg.queues q, dtpg.limit_for(q.kind, q.name, p_tenant)
    where q.id = p_queue_id;
    if not found then
        return null;
    end if;
    perform dtpg.ask_for_promotion(array[v_whose]);
    return dtpg.held_band() + nextval('dtpg.positions');
end $$;

-- Wakes a worker for it, unless `dtpg.will_promote` says that this transaction is one that promotes.
create or replace function dtpg.ask_for_promotion(p_whose dtpg.tenant_of_name[]) returns void language plpgsql as $$
begin
    insert into dtpg.promotions as p (kind, name, tenant, due_at)
    select distinct kind, name, tenant, dtpg.now() from unnest(p_whose)
    on conflict (tenant, name, kind, asked_by) do update set due_at = excluded.due_at where p.due_at > excluded.due_at;
    if found and current_setting('dtpg.will_promote', true) is distinct from 'on' then
        perform dtpg.announce_maintenance();
    end if;
end $$;

-- Asks for a promotion of each of these tenants when a claim next leaves its rate's window.
create or replace function dtpg.await_windows(p_kind dtpg.kind, p_name text, p_tenants text[]) returns void
language plpgsql as $$
begin
    insert into dtpg.promotions (kind, name, tenant, due_at)
    select p_kind, p_name, t.tenant, w.opens_at
    from unnest(p_tenants) t (tenant), dtpg.limit_for(p_kind, p_name, t.tenant) l, dtpg.window_of(l, t.tenant) w
    on conflict do nothing;
end $$;

-- For a changed limit: asks for the promotion of one tenant, or for null of all that have held work.
create or replace function dtpg.reconsider(p_kind dtpg.kind, p_name text, p_tenant text) returns void language plpgsql as $$
begin
    perform dtpg.ask_for_promotion(case when p_tenant is not null then array[(p_kind, p_name, p_tenant)::dtpg.tenant_of_name]
        else array(select (p_kind, p_name, t.tenant)::dtpg.tenant_of_name
                   from unnest(dtpg.queues_with_held_items(p_kind, p_name)) id, dtpg.tenants_in(id, null) t) end);
end $$;

-- The tenants that have unclaimed items in a queue, in order, after p_after. It hops from one to the next.
create or replace function dtpg.tenants_in(p_queue_id integer, p_after text) returns table (tenant text)
language sql stable as $$
    with recursive hop as (
        (select tenant from dtpg.work_items
         where queue_id = p_queue_id and worker_id is null and tenant >= coalesce(p_after || chr(1), '')
         order by tenant limit 1)
        union all
        select w.tenant from hop, lateral (
            select tenant from dtpg.work_items where queue_id = p_queue_id and worker_id is null and tenant > hop.tenant
            order by tenant limit 1) w)
    select tenant from hop
$$;

-- Call these before an activity's item goes or is parked, and before an instance gives up its slot or its turn.
-- A null p_task stands for all of the instance's.
create or replace function dtpg.note_leaving_items(p_key bigint, p_execution integer default null, p_task integer default null)
returns void language plpgsql as $$
begin
    if exists (select from dtpg._tenant_limits) then
        perform dtpg.ask_for_promotion(array(
            select (kind, name, coalesce(tenant, ''))::dtpg.tenant_of_name
            from (select * from dtpg.items where key = p_key and execution = p_execution and task = p_task
                  union all
                  select * from dtpg.items where key = p_key and p_task is null offset 0) w
            where dtpg.has_tenant_limits(kind, name)));
    end if;
end $$;

create or replace function dtpg.note_leaving_instance(p_key bigint) returns void language plpgsql as $$
begin
    if exists (select from dtpg._tenant_limits) then
        perform dtpg.ask_for_promotion(array(
            select (kind, name, coalesce(tenant, ''))::dtpg.tenant_of_name from dtpg._instances
            where key = p_key and dtpg.has_tenant_limits(kind, name)));
    end if;
end $$;

-- The same for an exchange, which promotes at its end: whose slots its results and endings are about to free.
create or replace function dtpg.slots_reported(p_bulk dtpg.bulk) returns dtpg.tenant_of_name[] language plpgsql as $$
begin
    if not exists (select from dtpg._tenant_limits) then
        return null;
    end if;
    perform set_config('dtpg.will_promote', 'on', true);
    return array(
        select (q.kind, q.name, coalesce(w.tenant, ''))::dtpg.tenant_of_name
        from unnest(p_bulk.results || p_bulk.folded) r,
        lateral (select queue_id, tenant from dtpg.work_items
                 where key = r.key and execution = r.execution and task = r.task offset 0) w,
        lateral (select kind, name from dtpg.queues where id = w.queue_id offset 0) q
        union all
        select (o.kind, o.name, coalesce(o.tenant, ''))::dtpg.tenant_of_name from unnest(p_bulk.turns) t,
        lateral (select kind, name, tenant from dtpg._instances where key = t.key offset 0) o
        where t.status is not null);
end $$;

-- Promotes for these tenants, and for a share of those that are due. It waits for no lock, and its caller
-- must wait for none afterwards.
create or replace function dtpg.promote(p_freed dtpg.tenant_of_name[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_name record;
    v_ready dtpg.queue_cursor[];
begin
    if p_freed is null and dtpg.next_promotion_in() is distinct from 0 then
        return null;
    end if;
    perform set_config('dtpg.will_promote', 'on', true);
    for v_name in
        select kind, name, array_agg(distinct tenant) as tenants, bool_or(is_due) as has_due,
               array_agg((kind, name, tenant)::dtpg.tenant_of_name) filter (where not is_due) as freed
        from (select kind, name, tenant, false as is_due from unnest(p_freed)
              union all
              (select kind, name, tenant, true from dtpg.promotions where due_at <= dtpg.now()
               order by due_at limit 1000)) p
        group by kind, name
    loop
        continue when not (v_name.has_due or dtpg.has_tenant_limits(v_name.kind, v_name.name));
        if dtpg.try_to_lock_tenants(v_name.kind, v_name.name) then
            v_ready := v_ready || dtpg.promote_tenants(v_name.kind, v_name.name, v_name.tenants);
        elsif v_name.freed is not null then
            perform dtpg.ask_for_promotion(v_name.freed);
        end if;
    end loop;
    return dtpg.earliest(v_ready);
end $$;

-- The caller has the name's lock. Each queue gets all of a tenant's room, since it may have no worker.
create or replace function dtpg.promote_tenants(p_kind dtpg.kind, p_name text, p_tenants text[]) returns dtpg.queue_cursor[]
language plpgsql as $$
declare
    v_no_limit constant integer := 2e9;
    v_budget integer := 2000;  -- how many more items this call may promote
    v_queues integer[];
    v_room jsonb;
    v_share record;
    v_most integer;
    v_moved record;
    v_ready dtpg.queue_cursor[];
begin
    delete from dtpg.promotions where ctid = any (array(
        select p.ctid from unnest(p_tenants) t (tenant), lateral (
            select ctid from dtpg.promotions where tenant = t.tenant and name = p_name and kind = p_kind
            for update skip locked) p));
    if p_kind = 'orchestration' then  -- so that the count below does not read the instances that have ended
        delete from dtpg.admitted where ctid = any (array(
            select a.ctid from unnest(p_tenants) t (tenant), lateral (
                select ctid from dtpg.admitted where name = p_name and tenant = t.tenant
                  and not dtpg.is_unfinished(key) and dtpg.is_unfinished(reserved_by) is not true
                for update skip locked) a));
    end if;
    v_queues := dtpg.queues_with_held_items(p_kind, p_name);
    p_tenants := array(select distinct t.tenant from unnest(v_queues) q (id), unnest(p_tenants) t (tenant)
                       where exists (select from dtpg.held_items(q.id, t.tenant) order by position desc offset 0));
    if p_tenants = '{}' then
        return null;
    end if;

    v_room := dtpg.room_by_tenant(p_kind, p_name, p_tenants);
    for v_share in  -- what a tenant already has ready uses up its room
        select q.id, t.tenant, r.room - (
                   select count(*) from (
                       select from dtpg.items_of_tenant(q.id, t.tenant, coalesce(dtpg.front_of(q.id, null), 0))
                       limit least(r.room, 10000)) w) as room
        from unnest(v_queues) q (id), unnest(p_tenants) t (tenant),
        coalesce((v_room -> t.tenant)::integer, v_no_limit) r (room)
        where r.room > 0
    loop
        continue when v_share.room <= 0;
        v_most := least(v_share.room, v_budget);
        with promoted as (
            update dtpg.work_items w set position = dtpg.next_position(v_share.id, v_share.tenant, p_may_hold => false)
            from unnest(array(select ctid from dtpg.work_items
                              where queue_id = v_share.id and tenant = v_share.tenant and worker_id is null and position < 0
                              order by position limit v_most for update skip locked)) h (item)
            where w.ctid = h.item
            returning position)
        select count(*), min(position) into v_moved from promoted;
        if v_moved.count > 0 then
            v_ready := v_ready || (v_share.id, v_moved.min)::dtpg.queue_cursor;
        end if;
        if v_moved.count = v_budget then
            perform dtpg.ask_for_promotion(array[(p_kind, p_name, v_share.tenant)::dtpg.tenant_of_name]);
        end if;
        v_budget := v_budget - v_moved.count;
    end loop;
    perform dtpg.await_windows(p_kind, p_name, p_tenants);
    return v_ready;
end $$;

-- Seconds until a promotion is due, or null if none is asked for.
create or replace function dtpg.next_promotion_in() returns float8 language plpgsql stable as $$
begin
    return (select greatest(0, date_part('epoch', due_at - dtpg.now())) from dtpg.promotions order by due_at limit 1);
end $$;

-- A heartbeat's share: it forgets old claims, and promotes for the next few tenants of one queue.
create or replace function dtpg.tend_tenant_limits() returns void language plpgsql as $$
declare
    v_most constant integer := 100;
    v_scan dtpg.promotion_scan;
    v_queue dtpg.queues;
    v_tenants text[];
begin
    delete from dtpg.tenant_claims where ctid = any (array(
        select ctid from dtpg.tenant_claims where expires_at < dtpg.now() - interval '1 second'
        order by expires_at limit 10000 for update skip locked));
    if not exists (select from dtpg._tenant_limits)
       or not pg_try_advisory_xact_lock(hashtext('dtpg promotion scan'), 0) then
        return;
    end if;
    delete from dtpg.promotion_scan returning * into v_scan;
    select * into v_queue from dtpg.queues q
    where id >= coalesce(v_scan.queue_id, 0) and exists (select from dtpg.all_held_items(q.id) offset 0)
    order by id limit 1;
    if not found then
        return;
    end if;
    v_tenants := array(select tenant from dtpg.tenants_in(
        v_queue.id, case when v_queue.id = v_scan.queue_id then nullif(v_scan.tenant, '') end) limit v_most);
    insert into dtpg.promotion_scan  -- after a queue's last tenant, it goes on with the next queue
    values (v_queue.id + (cardinality(v_tenants) < v_most)::integer, coalesce(v_tenants[v_most], ''));
    perform dtpg.announce(dtpg.promote(array(
        select (v_queue.kind, v_queue.name, tenant)::dtpg.tenant_of_name from unnest(v_tenants) tenant)));
end $$;

-- sql/functions/purging.sql

-- Purging goes in bounded steps, each its own transaction, so an interrupted one keeps its progress.
--
-- An ended instance may still have activities that it did not wait for, and children. Deleting it
-- would lose the first and orphan the second. So it is retired instead: its payloads and history
-- go, it is hidden, and it gives up its id for "@@" and its key. The row goes with the last of them.

-- Deletes or retires these ended instances, which the caller has locked.
create or replace function dtpg.delete_instances(p_keys bigint[]) returns void language plpgsql as $$
declare
    v_parents bigint[];
begin
    if p_keys = '{}' then
        return;
    end if;
    perform dtpg.settle_receipts(p_keys);
    delete from dtpg.timers where key = any (p_keys);
    delete from dtpg.inbox where key = any (p_keys);
    delete from dtpg.saved_events where key = any (p_keys);
    delete from dtpg.history where key = any (p_keys);
    with deleted as (
        delete from dtpg._instances o where key = any (p_keys) and not dtpg.is_referred_to(o.key)
        returning parent_key)
    select array(select distinct parent_key from deleted where parent_key is not null) into v_parents;

    -- A termination that is on its way must still reach the descendants.
    update dtpg.sends set target_id = '@@' || target_key where ctid = any (array(
        select s.ctid from dtpg._instances o, lateral (
            select ctid from dtpg.sends
            where target_id = o.instance_id and target_key = o.key and type = 'terminate' offset 0) s
        where o.key = any (p_keys)));
    update dtpg._instances
    set former_id = instance_id, instance_id = '@@' || key, status = 'completed', parent_task = null,
        input = null, output = null, failure = null, custom_status = null, unread_events = null,
        rewind = null, retry = null, tags = null
    where key = any (p_keys) and former_id is null;
    perform dtpg.delete_retired(v_parents);
end $$;

create or replace function dtpg.is_referred_to(p_key bigint) returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg.work_items where key = p_key)
        or exists (select from dtpg._instances where parent_key = p_key);
end $$;

-- Of these instances and their ancestors, deletes the retired that nothing refers to any more.
create or replace function dtpg.delete_retired(p_keys bigint[]) returns void language plpgsql as $$
begin
    while p_keys <> '{}' loop
        with deleted as (
            delete from dtpg._instances where key = any (array(
                select o.key from unnest(p_keys) k (key), lateral (
                    select key from dtpg._instances
                    where key = k.key and case when former_id is not null then not dtpg.is_referred_to(key) end
                    for update skip locked) o))
            returning parent_key)
        select array(select distinct parent_key from deleted where parent_key is not null) into p_keys;
    end loop;
end $$;

-- The instance of this id and its retired predecessors, unless it is live.
create or replace function dtpg.ended_runs(p_instance_id text) returns bigint[] language plpgsql as $$
begin
    return (select case when bool_and(dtpg.has_ended(status)) then array_agg(key) end from (
        select key, status from dtpg._instances where instance_id = p_instance_id
        union all
        select key, status from dtpg._instances where former_id = p_instance_id) r);
end $$;

-- Deletes up to 1000 of these ended instances and, if asked, of their ended descendants. The
-- deepest go first, so that the rest can still be found from the roots.
create or replace function dtpg.purge_step(p_roots bigint[], p_recursive boolean, out deleted integer, out is_done boolean)
language plpgsql as $$
declare
    v_candidates bigint[];
    v_keys bigint[];
begin
    with recursive tree as (
        select key, former_id, 0 as depth from dtpg._instances
        where key = any (p_roots) and dtpg.has_ended(status)
        union all
        select c.key, c.former_id, t.depth + 1 from tree t, lateral (
            -- A step's worth of children is enough: they fill it, and keep their parent out of it.
            (select key, former_id from dtpg._instances
             where parent_key = t.key and parent_task is not null and dtpg.has_ended(status) limit 1000)
            union all
            select key, former_id from dtpg._instances where parent_key = t.key and parent_task is null) c
        where p_recursive)
    select array(select key from tree where former_id is null
                 group by key order by max(depth) desc, key limit 1000)
    into v_candidates;

    v_keys := array(select key from dtpg._instances
                    where key = any (v_candidates) and dtpg.has_ended(status) and former_id is null
                    order by key for update);
    perform dtpg.delete_instances(v_keys);
    deleted := cardinality(v_keys);
    is_done := cardinality(v_candidates) < 1000;
end $$;

-- Goes through the instances after the key p_filter.after. Returns [deleted, the next `after` or null].
create or replace function dtpg.purge_matching(p_filter jsonb) returns json language plpgsql as $$
declare
    v_after bigint := p_filter -> 'after';
    v_roots bigint[];
    v_retired bigint[];
    v_last bigint;
    v_step record;
begin
    select max(o.key), array_agg(o.key) filter (where dtpg.matches(o.instance, p_filter)),
           array_agg(o.key) filter (where (o.instance).former_id is not null)
    into v_last, v_roots, v_retired
    from (select key, o as instance from dtpg.instances_after(v_after, p_filter ->> 'tenant') o limit 900) o;
    if p_filter ? 'recursive' then
        v_roots := array(select distinct unnest(dtpg.ended_runs(instance_id))
                         from dtpg._instances where key = any (v_roots));
    end if;
    v_step := dtpg.purge_step(v_roots, p_filter ? 'recursive');
    perform dtpg.delete_retired(v_retired);  -- one may be left if two calls each took a last reference
    return json_build_array(v_step.deleted, case when v_step.is_done then v_last else v_after end);
end $$;

-- sql/functions/queues.sql

-- Finding queues, and putting instances in theirs.

create or replace function dtpg.history_of(p_kind dtpg.kind, p_sdk boolean) returns text language sql immutable as $$
    select case when p_kind <> 'orchestration' or p_sdk is null then 'none' when p_sdk then 'sdk' else 'native' end
$$;

-- Whether this is a queue of instances that have had no turn.
create or replace function dtpg.is_new(p_kind dtpg.kind, p_history text) returns boolean
language sql immutable as $$ select p_kind = 'orchestration' and p_history = 'none' $$;

-- It is inlined, so a statement on many rows tries it before it calls dtpg.queue_for.
-- `no_tenant` is the tenant of its items that have none.
create or replace function dtpg.find_queue(
    p_kind dtpg.kind, p_name text, p_version text, p_priority smallint, p_require jsonb,
    p_history text default 'none', p_is_suspect boolean default false
) returns table (id integer, no_tenant text) language sql stable as $$
    select id, case when tenants_since is not null then '' end from dtpg.queues
    where name = p_name and kind = p_kind and version = p_version and priority = p_priority
      and require = p_require and history = p_history and is_suspect = p_is_suspect
    limit 1
$$;

-- The id of that queue, which is added if there is none.
create or replace function dtpg.queue_for(
    p_kind dtpg.kind, p_name text, p_version text, p_priority smallint, p_require jsonb,
    p_history text default 'none', p_is_suspect boolean default false
) returns integer language plpgsql as $$
declare
    v_id integer := (
        select id from dtpg.find_queue(p_kind, p_name, p_version, p_priority, p_require, p_history, p_is_suspect));
begin
    if v_id is null then
        insert into dtpg.queues (kind, name, version, priority, require, history, is_suspect)
        values (p_kind, p_name, p_version, p_priority, p_require, p_history, p_is_suspect) returning id into v_id;
    end if;
    return v_id;
end $$;

-- The queue that an item goes back to, since its instance may have begun meanwhile.
-- With a null p_is_suspect, it stays what it was.
create or replace function dtpg.requeue(p_queue_id integer, p_key bigint, p_is_suspect boolean default null)
returns integer language plpgsql as $$
begin
    return (select dtpg.queue_for(kind, name, version, priority, require,
                                  dtpg.history_of(kind, (select sdk from dtpg._instances where key = p_key)),
                                  coalesce(p_is_suspect, is_suspect))
            from dtpg.queues where id = p_queue_id);
end $$;

-- The ready items of a queue, from a position on.
create or replace function dtpg.ready_items(p_queue_id integer, p_position bigint default 0)
returns setof dtpg.work_items language sql stable as $$
    select * from dtpg.work_items
    where queue_id = p_queue_id and worker_id is null and position >= p_position order by position
$$;

-- Of these cursors, the first in each queue.
create or replace function dtpg.earliest(p_cursors dtpg.queue_cursor[]) returns dtpg.queue_cursor[]
language plpgsql immutable as $$
begin
    if cardinality(p_cursors) > 1 then
        return array(select (queue_id, min(position))::dtpg.queue_cursor from unnest(p_cursors) group by queue_id);
    end if;
    return p_cursors;
end $$;

-- Where each queue of one name begins, if it has work.
create or replace function dtpg.cursors_of(p_kind dtpg.kind, p_name text) returns dtpg.queue_cursor[]
language plpgsql stable as $$
begin
    -- Each version that was ever called leaves its queues behind, and then it is cheaper to hop.
    if exists (select from dtpg.queues where name = p_name and kind = p_kind offset 32) then
        return array(select (id, position)::dtpg.queue_cursor from dtpg.queues_at(dtpg.all_cursors())
                     where name = p_name and kind = p_kind);
    end if;
    return array(select (q.id, w.position)::dtpg.queue_cursor
                 from dtpg.queues q, lateral (select position from dtpg.ready_items(q.id) limit 1) w
                 where q.name = p_name and q.kind = p_kind);
end $$;

-- The same for every name. It hops from one queue that has work to the next, so its cost follows
-- neither the backlog nor the names declared.
create or replace function dtpg.all_cursors() returns dtpg.queue_cursor[] language plpgsql stable as $$
declare
    v_cursor dtpg.queue_cursor := (0, 0);
    v_cursors dtpg.queue_cursor[] := '{}';
begin
    loop
        select queue_id, position into v_cursor from dtpg.work_items
        where worker_id is null and position is not null and queue_id > v_cursor.queue_id
        order by queue_id, position limit 1;
        exit when not found;
        if v_cursor.position < 0 then  -- held: see promotion.sql
            v_cursor.position := (select position from dtpg.ready_items(v_cursor.queue_id) limit 1);
            continue when v_cursor.position is null;
        end if;
        v_cursors := v_cursors || v_cursor;
    end loop;
    return v_cursors;
end $$;

-- Each cursor with its queue.
create or replace function dtpg.queues_at(p_cursors dtpg.queue_cursor[]) returns table (
    id integer, kind dtpg.kind, priority smallint, is_suspect boolean, name text, version text, history text,
    require jsonb, tenants_since bigint, "position" bigint, place bigint
) language sql stable as $$
    select q.*, c.position, c.ordinality from unnest(p_cursors) with ordinality c,
    lateral (select * from dtpg.queues where id = c.queue_id offset 0) q
$$;

-- Gives each of these locked instances its own work item, unless it cannot run. If it has one that
-- a worker holds, that worker is told to come for the mail.
create or replace function dtpg.wake(p_keys bigint[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_holder record;
    v_ready dtpg.queue_cursor[] := '{}';
begin
    for v_holder in  -- null: they have no item; 0: it is waiting for a worker
        select (select coalesce(worker_id, 0) from dtpg.work_items
                where key = k.key and execution = 0 and task = 0) as worker_id,
               array_agg(k.key order by k.place) as keys
        from unnest(p_keys) with ordinality k (key, place) group by 1
    loop
        if v_holder.worker_id is null then
            v_ready := dtpg.enqueue(v_holder.keys);
        elsif v_holder.worker_id <> 0 then
            perform dtpg.announce_instances('dtpg_worker_' || v_holder.worker_id, v_holder.keys);
        end if;
    end loop;
    return v_ready;
end $$;

-- The same for instances that are known to have no work item.
create or replace function dtpg.enqueue(p_keys bigint[]) returns dtpg.queue_cursor[] language plpgsql as $$
declare
    v_ready dtpg.queue_cursor[];
begin
    with made as (
        insert into dtpg.work_items
            (key, execution, task, queue_id, tenant, bytes, created_at, ready_at, position, due_at)
        select k.key, 0, 0, i.queue_id, i.tenant, i.bytes, dtpg.now(), dtpg.now(),
               case when i.later is not null then null
                    when i.tenant is null then nextval('dtpg.positions')
                    else dtpg.next_position(i.queue_id, i.tenant) end, i.later
        from unnest(p_keys) k (key), lateral (
            select coalesce(q.id, dtpg.queue_for(kind, name, version, priority, require, dtpg.history_of(kind, sdk)))
                       as queue_id,
                   coalesce(tenant, q.no_tenant) as tenant,
                   dtpg.size(case when kind = 'entity' then output when turns = 0 then input end) as bytes,
                   case when start_at > dtpg.now() then start_at end as later
            from dtpg._instances
            left join dtpg.find_queue(kind, name, version, priority, require, dtpg.history_of(kind, sdk)) q on true
            where key = k.key and status in ('pending', 'running') offset 0) i
        returning queue_id, position)
    select array(select (queue_id, position)::dtpg.queue_cursor from made where position >= 0) into v_ready;
    return dtpg.earliest(v_ready);
end $$;

-- Takes a locked instance's own item away. A turn that is under way is then rejected.
create or replace function dtpg.drop_own_item(p_key bigint) returns void language plpgsql as $$
begin
    perform dtpg.spill_eager(array[p_key]), dtpg.note_leaving_instance(p_key);
    delete from dtpg.work_items where key = p_key and execution = 0 and task = 0;
end $$;

-- sql/functions/raise_or_start.sql

-- Raising an event to an id, whose instance is started if it has no live one.
--
-- Such an event is promised a reader. If its instance completes or fails without having read it, it
-- goes back to `start_requests` in that same transaction, as if it had been raised just after the end.
-- That cannot go on for ever: an instance must read at least one of the events that it was started
-- for, or they all become dead letters.
--
-- An event whose call names a tenant goes only to an instance of that tenant.

-- p_request is {instance_id, name, payload, idempotency_key, options, input}.
create or replace function dtpg.request_raise_or_start(p_request jsonb) returns void language plpgsql as $$
declare
    v_id text := p_request ->> 'instance_id';
    v_tenant text := p_request #>> '{options, tenant}';
    v_is_repeat boolean := false;
begin
    perform dtpg.check_instance_id(v_id), dtpg.check_name('event name', p_request ->> 'name'),
            dtpg.check_start_options(p_request -> 'options');
    if p_request ->> 'idempotency_key' is not null then
        perform dtpg.check_name('idempotency key', p_request ->> 'idempotency_key');
        if v_tenant is not null then
            v_is_repeat := exists (select from dtpg.receipts where target_id = dtpg.lasting_keys_of(v_tenant) || v_id
                                   and request = p_request ->> 'idempotency_key');
        end if;
    end if;
    insert into dtpg.start_requests (target_id, event_name, payload, idempotency_key, options, input)
    values (v_id, p_request ->> 'name', p_request ->> 'payload', p_request ->> 'idempotency_key',
            p_request -> 'options', p_request ->> 'input');
    if not p_request ? 'in_transaction' then
        perform dtpg.finish_start_request(v_id);
    end if;
    -- Last, so that a client's own call looks while it holds the instance's lock.
    if v_tenant is not null and not v_is_repeat then
        perform dtpg.check_tenant_of(v_id, v_tenant);
    end if;
end $$;

-- It does not say whose the instance is, since the message may reach the tenant that was refused.
create or replace function dtpg.other_tenant_message(p_instance_id text, p_tenant text) returns text language sql stable as $$
    select format('The live orchestration "%s" does not belong to the tenant "%s", and cannot get its event. '
                  'All tenants share one set of instance ids, so put the tenant in the id.', p_instance_id, p_tenant)
$$;

create or replace function dtpg.check_tenant_of(p_instance_id text, p_tenant text) returns void language plpgsql strict as $$
begin
    if exists (select from dtpg._instances
               where instance_id = p_instance_id and not dtpg.has_ended(status) and tenant is distinct from p_tenant) then
        raise exception '%', dtpg.other_tenant_message(p_instance_id, p_tenant) using errcode = 'DT412';
    end if;
end $$;

-- Gives the requested events to the id's live instance, or to one that the first of them starts.
create or replace function dtpg.apply_promised_events(p_instance_id text) returns void language plpgsql as $$
declare
    v_key bigint;
    v_ids bigint[];
    v_first record;
    v_is_new boolean;
begin
    perform from dtpg._instances where instance_id = p_instance_id for no key update;
    if exists (select from dtpg.sends where target_id = p_instance_id) then  -- they were sent earlier
        perform dtpg.announce((dtpg.relay_to(array[p_instance_id])).ready);
    end if;
    select key into v_key from dtpg._instances where instance_id = p_instance_id and not dtpg.has_ended(status)
    for no key update;
    v_ids := dtpg.lock_new_requests(p_instance_id);
    if v_ids = '{}' then
        return;
    end if;

    select options, input, created_at into v_first from dtpg.start_requests
    where target_id = p_instance_id and id = v_ids[1];
    v_is_new := v_key is null;
    if v_is_new then
        v_key := dtpg.start_requested(p_instance_id, v_first.options, v_first.input);
    elsif exists (select from dtpg.timers where key = v_key) then
        -- A deadline that passed before the call wins, as it does against any event.
        perform dtpg.announce(dtpg.deliver(array(
            select m from unnest(dtpg.with_earlier_timers(
                array[dtpg.new_message(v_key, 'event')], array[v_first.created_at])) m
            where m.type = 'timer')));
    end if;
    v_ids := dtpg.refuse_other_tenants(p_instance_id, dtpg.tenant_of(v_key), v_ids);
    if v_ids <> '{}' then
        perform dtpg.deliver_promised(v_key, p_instance_id, v_ids, case when v_is_new then cardinality(v_ids) end);
    end if;
end $$;

-- Makes a dead letter of each of these requests that names another tenant than the instance's, and
-- returns the rest in order. The id has changed hands since their calls, which can no longer be refused.
create or replace function dtpg.refuse_other_tenants(p_instance_id text, p_tenant text, p_ids bigint[]) returns bigint[]
language plpgsql as $$
declare
    v_rest bigint[];
begin
    with refused as (
        delete from dtpg.start_requests
        where target_id = p_instance_id and id = any (p_ids) and options ->> 'tenant' <> coalesce(p_tenant, '')
        returning id, event_name, payload, options, options ->> 'tenant' as tenant),
    kept as (
        insert into dtpg._dead_letters (type, target_id, name, payload, tenant, options, failure)
        select 'event', p_instance_id, event_name, payload, tenant, options,
               dtpg.failure('OrchestrationStateError', dtpg.other_tenant_message(p_instance_id, tenant))
        from refused order by array_position(p_ids, id))
    select array(select id from unnest(p_ids) with ordinality i (id, place)
                 where id not in (select id from refused) order by place) into v_rest;
    return v_rest;
end $$;

-- Comes before the id in the receipt of an idempotency key. Under the plain id, the key would be
-- forgotten when its instance is replaced.
create or replace function dtpg.lasting_keys_of(p_tenant text) returns text
language sql stable as $$ select concat('@@', octet_length(p_tenant), ':', p_tenant, ':') $$;

-- Locks an id's requests, drops those that repeat an idempotency key, and returns the rest in order.
create or replace function dtpg.lock_new_requests(p_instance_id text) returns bigint[] language plpgsql as $$
declare
    v_request record;
    v_ids bigint[] := '{}';
begin
    for v_request in
        select id, idempotency_key, options ->> 'tenant' as tenant from dtpg.start_requests where target_id = p_instance_id
        order by is_passed_on desc, id for update
    loop
        if dtpg.is_new_key(dtpg.lasting_keys_of(v_request.tenant) || p_instance_id, v_request.idempotency_key) then
            v_ids := v_ids || v_request.id;
        else
            delete from dtpg.start_requests where target_id = p_instance_id and id = v_request.id;
        end if;
    end loop;
    return v_ids;
end $$;

-- Moves these requests' events to the inbox of a locked, live instance.
create or replace function dtpg.deliver_promised(p_key bigint, p_instance_id text, p_ids bigint[], p_started_with integer)
returns void language plpgsql as $$
declare
    v_names text[];
begin
    with numbered as materialized (
        select nextval('dtpg.inbox_id_seq') as inbox_id, r.item from unnest(p_ids) i (id), lateral (
            select ctid as item from dtpg.start_requests where target_id = p_instance_id and id = i.id offset 0) r),
    taken as (
        delete from dtpg.start_requests r using numbered n where r.ctid = n.item
        returning n.inbox_id, r.event_name, dtpg.casefolded(r.event_name) as casefolded_name, r.payload,
                  r.options, r.input),
    promised as (
        insert into dtpg.promised_events (key, id, started_with, follows_cancel, casefolded_name, options, input)
        select p_key, inbox_id, p_started_with, (select cancelled from dtpg._instances where key = p_key),
               casefolded_name, options, input from taken),
    delivered as (
        -- With a sender, a steady stream cannot keep the instance from ending: see dtpg.would_end_past_events.
        insert into dtpg.inbox (key, id, type, name, payload, sender_key) overriding system value
        select p_key, inbox_id, 'event', event_name, payload, p_key from taken)
    select array_agg(distinct casefolded_name) into v_names from taken;

    update dtpg._instances set has_promised_events = true where key = p_key and has_promised_events is null;
    if p_started_with is null then
        perform dtpg.forget_read_events(p_key, name) from unnest(v_names) name;
        perform dtpg.announce(dtpg.wake(array[p_key]));
    end if;
end $$;

-- Keeps `promised_events` small for an instance that lives for ever.
create or replace function dtpg.forget_read_events(p_key bigint, p_casefolded_name text) returns void language plpgsql as $$
declare
    v_instance record;
begin
    select read_to, unread_events into v_instance from dtpg._instances where key = p_key;
    -- The history may hold an unread one. A live instance counts only its first hundred names.
    if exists (select from jsonb_object_keys(v_instance.unread_events) with ordinality u (name, place)
               where dtpg.casefolded(name) = p_casefolded_name or place = 100) then
        return;
    end if;
    delete from dtpg.promised_events where key = p_key and casefolded_name = p_casefolded_name and id < least(
        (select id from dtpg.inbox where key = p_key and id > v_instance.read_to order by id limit 1),
        (select id from dtpg.saved_events where key = p_key and casefolded_name = p_casefolded_name
         order by id limit 1));
end $$;

-- Settles the promised events of those of these locked instances that have ended.
create or replace function dtpg.pass_on_events(p_keys bigint[]) returns void language plpgsql as $$
declare
    v_instance record;
begin
    for v_instance in
        select key, instance_id from dtpg._instances
        where key = any (p_keys) and has_promised_events and dtpg.has_ended(status)
    loop
        if dtpg.release_unread(v_instance.key, v_instance.instance_id) then
            perform dtpg.try_start_requests(v_instance.instance_id, '20ms');
        end if;
    end loop;
end $$;

-- Makes a request or a dead letter of each promised event that went unread. Says whether it made a request.
-- An instance that someone has stopped must not come back by itself, so what it had by then is not passed on.
create or replace function dtpg.release_unread(p_key bigint, p_instance_id text) returns boolean
language plpgsql as $$
declare
    v_has_requests boolean;
begin
    with unread as materialized (
        select e.*, p.options, p.input, case when o.status = 'failed' then p_key end as held_by,
               case when o.status = 'terminated' or o.cancelled and not p.follows_cancel
                        then 'was terminated or cancelled before it read the event'
                    when p.started_with = count(p.started_with) over ()
                        then 'was started for the event, and ended without reading it' end as obstacle
        from (select status, cancelled from dtpg._instances where key = p_key offset 0) o,
             (select id, name, payload from dtpg.unread_history(p_key)
              union all
              select id, name, payload from dtpg.inbox where key = p_key and type = 'event'
              union all
              select id, name, payload from dtpg.saved_events where key = p_key) e,
        lateral (select * from dtpg.promised_events
                 where key = p_key and casefolded_name = dtpg.casefolded(e.name) and id = e.id offset 0) p),
    kept as (
        insert into dtpg._dead_letters (type, target_id, name, payload, tenant, options, input, held_by, inbox_id,
                                        failure)
        select 'event', p_instance_id, name, payload, coalesce(options ->> 'tenant', dtpg.tenant_of(p_key)), options,
               input, held_by, id,
               dtpg.failure('OrchestrationFinishedError', format('The orchestration "%s" %s.', p_instance_id, obstacle))
        from unread where obstacle is not null order by id),
    requested as (
        insert into dtpg.start_requests (target_id, is_passed_on, event_name, payload, options, input)
        select p_instance_id, true, name, payload, options, input from unread where obstacle is null order by id)
    select exists (select from unread where obstacle is null) into v_has_requests;
    delete from dtpg.promised_events where key = p_key;
    return v_has_requests;
end $$;

-- A failed instance still has the events that became dead letters, and can read them once it runs again.
-- So the letters turn back into promises, and return if it ends without reading them once more.
create or replace function dtpg.take_back_dead_letters(p_key bigint) returns void language plpgsql as $$
begin
    with taken as (delete from dtpg._dead_letters where held_by = p_key returning inbox_id, name, options, input)
    insert into dtpg.promised_events (key, id, started_with, follows_cancel, casefolded_name, options, input)
    select p_key, inbox_id, count(*) over (), false, dtpg.casefolded(name), options, input from taken;
end $$;

create or replace function dtpg.raise_or_start(
    name text, instance_id text, event_name text, data json default null, input json default null,
    idempotency_key text default null, version text default null, tags jsonb default null,
    priority integer default 0, require jsonb default null, tenant text default null
) returns text language plpgsql security definer as $$
begin
    perform dtpg.request_raise_or_start(jsonb_build_object(
        'in_transaction', true, 'instance_id', instance_id, 'name', event_name, 'idempotency_key', idempotency_key,
        'payload', dtpg.checked_payload('event data', data), 'input', dtpg.checked_payload('input', input),
        'options', dtpg.start_options(name, version, tags, priority, require, tenant)));
    return instance_id;
end $$;
comment on function dtpg.raise_or_start is 'Raises an event to a live orchestration, or starts one that gets it.';

-- sql/functions/reading.sql

-- What clients read, and histories. Times are in UTC: further east, a distant timer would fall in the year 10000.

-- What a live instance waits for: its first hundred of each sort. It is inlined, so that a page of
-- instances starts its large plan once.
create or replace function dtpg.waits_of(p_key bigint, p_execution integer, p_events jsonb, p_updated_at timestamptz)
returns table (waits json) language sql stable as $$
    select json_agg(w order by w.since) from (
        (select kind::text, name, nullif(version, '') as version,
                -- A sticky instance keeps one claimed item through many turns.
                case when task = 0 and worker_id is not null then greatest(created_at, p_updated_at)
                     else created_at end as since,
                case when worker_id is not null then 'running'
                     when position is null then 'delayed'
                     when exists (select from dtpg._limits) and dtpg.is_gated(history)
                          and dtpg.room_for(kind, name) = 0 then 'limited'
                     when position < 0 or dtpg.is_gated(history) and dtpg.is_tenant_full(kind, name, tenant)
                         then 'limited'
                     else 'pending' end as state,
                due_at as until, attempt, last_failure, null as instance_id,
                (select count(*) from dtpg.live_hosts(kind, name, version, require)) as live_workers,
                dtpg.unpinned(require) as require, dtpg.pin_in(require) as pinned_to,
                case when worker_id is null and require <> '{}' then dtpg.missing_label(kind, name, version, require)
                end as missing_label
         from dtpg.items where key = p_key and execution in (0, p_execution) limit 100)
        union all
        (select 'timer', null, null, created_at, 'delayed', due_at, null, null, null, null, '{}', null, null
         from dtpg.timers where key = p_key order by task limit 100)
        union all
        (select 'event', e.key, null, e.value::timestamptz, 'pending', null, null, null, null, null, '{}', null, null
         from jsonb_each_text(p_events) e limit 100)
        union all
        (select 'orchestration', name, nullif(version, ''), created_at, status::text, start_at,
                attempt, null, instance_id, (select count(*) from dtpg.live_hosts(kind, name, version, require)),
                require, null, case when require <> '{}' then dtpg.missing_label(kind, name, version, require) end
         from dtpg._instances
         where parent_key = p_key and parent_execution = p_execution and not dtpg.has_ended(status)
         limit 100)
        union all
        (select case when i.type = 'lock' then 'lock' else 'entity' end, e.name, null,
                p_updated_at, 'pending', null, null, null, e.instance_id,
                (select count(*) from dtpg.live_hosts('entity', e.name, '', '{}')), '{}', null, null
         from (select key, type from dtpg.inbox
               where sender_key = p_key and type in ('operation', 'lock')
                 and task is not null and execution = p_execution
                 and (type = 'operation'  -- a withdrawn lock request stays until its turn comes
                      or task = (select task from dtpg.critical_sections where key = p_key))
               limit 100) i,
         lateral (select name, instance_id from dtpg._instances where key = i.key offset 0) e)
    ) w
$$;

-- An instance's state, in the order of `StateRow` in dtpg/client/states.py.
create or replace function dtpg.state_of(p_instance dtpg._instances, p_payloads boolean, p_waits json)
returns text language sql stable as $$
    select json_build_array(
        (p_instance).instance_id, (p_instance).key, (p_instance).execution, (p_instance).turns,
        (p_instance).request_id,
        (p_instance).name, nullif((p_instance).version, ''), (p_instance).status,
        (p_instance).created_at, (p_instance).updated_at,
        case when p_payloads then (p_instance).input end,
        case when p_payloads then (p_instance).output end,
        case when p_payloads then (p_instance).custom_status end,
        (p_instance).failure, (p_instance).tags, (p_instance).parent_id, (p_instance).stalled_reason,
        case when not dtpg.has_ended((p_instance).status) then p_waits end,
        (p_instance).suspended_reason, (p_instance).priority, (p_instance).start_at,
        case when dtpg.has_ended((p_instance).status) then (p_instance).unread_events end,
        case when not p_payloads then json_build_array(
            (p_instance).input is not null, (p_instance).output is not null,
            (p_instance).custom_status is not null) end,
        (p_instance).require, (p_instance).tenant)::text
$$;

-- A row for each of p_ids that exists. Its state is null until it has reached p_until, which is
-- 'started', 'ended', or null for any.
create or replace function dtpg.read_states(p_ids jsonb, p_payloads boolean, p_until text)
returns table (instance_id text, key bigint, state text)
language plpgsql stable security definer set timezone = 'UTC' as $$
begin
    if p_until = 'ended' then  -- such a state has no waits, and is spared starting their plan
        return query
        select i.id, o.key, o.state from jsonb_array_elements_text(p_ids) i (id), lateral (
            select o.key, case when dtpg.has_ended(o.status) then dtpg.state_of(o, p_payloads, null) end as state
            from dtpg._instances o where o.instance_id = i.id and o.kind = 'orchestration' offset 0) o;
        return;
    end if;
    return query
    select i.id, o.key, o.state from jsonb_array_elements_text(p_ids) i (id), lateral (
        select o.key, case when p_until is null or o.status <> 'pending' then dtpg.state_of(o, p_payloads, (
                   select waits from dtpg.waits_of(o.key, o.execution, o.awaited_events, o.updated_at)))
               end as state
        from dtpg._instances o where o.instance_id = i.id and o.kind = 'orchestration' offset 0) o;
end $$;

create or replace function dtpg.matches(p_instance dtpg._instances, p_filter jsonb) returns boolean
language sql stable as $$
    select (p_instance).kind = 'orchestration' and (p_instance).former_id is null
       and coalesce((p_instance).name = p_filter ->> 'name', true)
       and coalesce((p_instance).version = p_filter ->> 'version', true)
       and coalesce(coalesce((p_instance).tenant, '') = p_filter ->> 'tenant', true)
       and coalesce(p_filter -> 'statuses' ? (p_instance).status::text, true)
       and coalesce((p_instance).created_at >= (p_filter ->> 'created_from')::timestamptz, true)
       and coalesce((p_instance).created_at < (p_filter ->> 'created_to')::timestamptz, true)
       and coalesce(starts_with((p_instance).instance_id, p_filter ->> 'prefix'), true)
       and coalesce(coalesce((p_instance).tags, '{}') @> (p_filter -> 'tags'), true)
       and coalesce(((p_instance).stalled_reason is not null) = (p_filter -> 'stalled')::boolean, true)
$$;

-- The instances after a key, in order: one tenant's, or all for null.
create or replace function dtpg.instances_after(p_key bigint, p_tenant text) returns setof dtpg._instances
language sql stable as $$
    (select * from dtpg._instances where p_tenant is null and key > p_key order by key offset 0)
    union all
    (select * from dtpg._instances where p_tenant is not null and tenant = p_tenant and key > p_key
     order by key offset 0)
$$;

-- A page of the instances that match, oldest first, after the key p_after.
create or replace function dtpg.query_states(p_filter jsonb, p_payloads boolean, p_after bigint, p_limit integer)
returns setof text language plpgsql stable security definer set timezone = 'UTC' as $$
begin
    return query
    select dtpg.state_of(o, p_payloads, (
        select waits from dtpg.waits_of(o.key, o.execution, o.awaited_events, o.updated_at)))
    from dtpg.instances_after(p_after, p_filter ->> 'tenant') o
    where dtpg.matches(o, p_filter) limit p_limit;
end $$;

-- A page of the entities whose ids begin with p_filter.prefix, in id order, after the id p_after.
create or replace function dtpg.query_entities(p_filter jsonb, p_after text, p_limit integer)
returns setof text language plpgsql stable security definer as $$
declare
    v_prefix text := p_filter ->> 'prefix';
    v_last text := case when p_filter ? 'exact' then v_prefix else v_prefix || chr(1114111) end;
begin
    return query
    select json_build_array(
               o.instance_id, o.updated_at, case when p_filter ? 'include_state' then o.output end,
               (select instance_id from dtpg._instances where key = o.locked_by),
               (select count(*) from dtpg.inbox where key = o.key and type = 'operation'))::text
    from dtpg._instances o
    where o.instance_id >= v_prefix and o.instance_id <= v_last and o.instance_id > p_after
      and o.kind = 'entity' and (o.output is not null or p_filter ? 'include_transient')
      and coalesce(o.updated_at >= (p_filter ->> 'modified_from')::timestamptz, true)
      and coalesce(o.updated_at < (p_filter ->> 'modified_to')::timestamptz, true)
    order by o.instance_id limit p_limit;
end $$;

-- History from a given turn on, for each {key, execution, turn}, as much as fits one reply.
-- Turn -1 is the input. It takes no lock, so a slow reader holds up nobody.
create or replace function dtpg.read_histories(p_wanted jsonb)
returns table (key bigint, turn integer, events text) language plpgsql security definer as $$
begin
    return query
    select h.key, h.turn, h.events from (
        select w.key, h.turn, h.events,
               sum(dtpg.size(h.events)) over (rows unbounded preceding) - dtpg.size(h.events) as before
        from jsonb_to_recordset(p_wanted) w (key bigint, execution integer, turn integer),
        lateral (select o.input from dtpg._instances o
                 where o.key = w.key and o.execution = w.execution offset 0) o,
        lateral (select -1 as turn, o.input as events where w.turn < 0
                 union all
                 (select h.turn, h.events from dtpg.history h
                  where h.key = w.key and h.turn >= w.turn order by h.turn)
                 offset 0) h
        limit 20000) h
    where h.before < dtpg.batch_bytes();
end $$;

-- sql/functions/reaping.sql

-- Takes the work of dead workers back. A lease lasts four seconds once the worker's own connections
-- have closed, as after kill -9, and a minute otherwise: it may be frozen, or behind a pooler.
create or replace function dtpg.reap() returns void language plpgsql as $$
declare
    v_worker dtpg._workers;
    v_held record;
begin
    for v_worker in
        select * from dtpg._workers where seen_at < dtpg.now() - interval '4 seconds'
        for update skip locked
    loop
        continue when v_worker.seen_at >= dtpg.now() - interval '1 minute' and not (
            v_worker.direct and pg_try_advisory_xact_lock(hashtext('dtpg alive'), v_worker.worker_id));
        continue when not pg_try_advisory_xact_lock(hashtext('dtpg lease'), v_worker.worker_id);

        v_held := dtpg.take_back(v_worker.worker_id);
        if v_held.is_all then
            perform dtpg.end_lease(v_worker);
        end if;
        raise warning 'Worker "%" (% on %) stopped answering. Work items taken back: %.',
            v_worker.name, coalesce(v_worker.pid::text, 'a process'), v_worker.host, v_held.taken;
    end loop;
end $$;

-- Puts a dead worker's items back in their queues, other than those that are locked just now.
create or replace function dtpg.take_back(p_worker_id integer, out taken integer, out is_all boolean)
language plpgsql as $$
declare
    v_held record := dtpg.lock_held_items(p_worker_id, null);
begin
    taken := cardinality(v_held.items);
    is_all := v_held.skipped is null;
    perform dtpg.note_deaths(p_worker_id, v_held.items, is_all and taken = 1) where taken > 0;
    perform dtpg.announce(dtpg.unclaim(dtpg.count_deaths(v_held.items, is_all and taken = 1)));
    perform dtpg.announce(dtpg.limited_cursors());
end $$;

-- A worker that is frozen or cut off looks dead. For a day it can come back and show that it was not.
create or replace function dtpg.note_deaths(p_worker_id integer, p_items tid[], p_was_alone boolean) returns void
language plpgsql as $$
begin
    delete from dtpg.lost_leases where ctid = any (array(
        select ctid from dtpg.lost_leases where lost_at < dtpg.now() - interval '1 day'
        order by lost_at limit 100 for update skip locked));
    insert into dtpg.lost_leases (request_id, lost_at, items)
    select request_id, dtpg.now(), (
        select jsonb_agg(w) from (
            select key, execution, task, attempt, dtpg.is_lone_death(deaths, p_was_alone) as is_lone
            from dtpg.work_items where ctid = any (p_items)) w)
    from dtpg._workers where worker_id = p_worker_id;
end $$;

-- The worker that lost this lease is alive, so none of its items has killed it.
create or replace function dtpg.undo_deaths(p_request_id uuid) returns void language plpgsql as $$
begin
    with lost as (delete from dtpg.lost_leases where request_id = p_request_id returning items),
    counted as materialized (
        select w.ctid as item, d.is_lone
        from lost, jsonb_to_recordset(lost.items)
            d (key bigint, execution integer, task integer, attempt integer, is_lone boolean),
        lateral (select key from dtpg._instances where key = d.key for no key update skip locked) o,
        lateral (select ctid from dtpg.work_items
                 where key = o.key and execution = d.execution and task = d.task
                   and attempt = d.attempt and deaths > 0
                 for update skip locked) w)
    update dtpg.work_items w
    set deaths = w.deaths - 1, lone_deaths = greatest(w.lone_deaths - c.is_lone::integer, 0)
    from counted c where w.ctid = c.item;
end $$;

create or replace function dtpg.is_lone_death(p_earlier_deaths smallint, p_was_alone boolean) returns boolean
language sql immutable return p_earlier_deaths >= 2 and p_was_alone;

-- Deaths are counted apart from attempts. After two an item is a suspect, which workers run alone;
-- three more while alone make it poison. Returns the items that live on.
create or replace function dtpg.count_deaths(p_items tid[], p_was_alone boolean) returns tid[]
language plpgsql as $$
declare
    v_item record;
    v_queue dtpg.queues;
    v_survivors tid[] := '{}';
begin
    for v_item in
        update dtpg.work_items
        set deaths = least(deaths + 1, 1000),
            lone_deaths = lone_deaths + dtpg.is_lone_death(deaths, p_was_alone)::integer,
            queue_id = case when deaths >= 1 then dtpg.requeue(queue_id, key, p_is_suspect => true) else queue_id end,
            position = case when deaths >= 1 then nextval('dtpg.positions') else position end
        where ctid = any (p_items)
        returning ctid, key, deaths, lone_deaths, queue_id
    loop
        -- The update itself cannot see a queue that it has added.
        select * into v_queue from dtpg.queues where id = v_item.queue_id;
        if v_item.lone_deaths >= 3 then
            perform dtpg.fail_as_poison(v_item.ctid, v_item.key, v_queue.kind, dtpg.failure('PoisonError',
                format('%s workers died while running %s "%s", three of them running nothing else.',
                       v_item.deaths, v_queue.kind, v_queue.name)));
            continue;
        end if;
        v_survivors := v_survivors || v_item.ctid;
        if v_queue.kind = 'entity' and v_item.deaths >= 2 then
            -- Any operation of its batch may be the cause.
            update dtpg._instances set one_by_one_to = (
                select max(id) from (select id from dtpg.inbox where key = v_item.key order by id limit 1000) i)
            where key = v_item.key;
        end if;
    end loop;
    return v_survivors;
end $$;

create or replace function dtpg.fail_as_poison(p_item tid, p_key bigint, p_kind dtpg.kind, p_failure text)
returns void language plpgsql as $$
begin
    case p_kind
        when 'activity' then
            perform dtpg.announce(dtpg.deliver(dtpg.fail_attempt(p_item, 'failed', p_failure, false)));
        when 'orchestration' then
            perform dtpg.force_end(p_key, 'failed', null, p_failure);
        when 'entity' then
            delete from dtpg.work_items where ctid = p_item;
            perform dtpg.fail_next_operation(p_key, p_failure);
            perform dtpg.announce(dtpg.wake_entities(array[p_key]));
    end case;
end $$;

-- sql/functions/receipts.sql

-- What makes a request apply once.
--
-- A client gives each call an id and may send it again, as after a lost reply. Its receipt belongs
-- to no instance, so that neither a purge nor a successor under the same id can make it apply again.
-- A start needs no receipt while its instances exist, since they carry its id.

create or replace function dtpg.request_lifetime() returns interval language sql immutable as $$ select interval '1 hour' $$;

-- Whether this is the first time that the request arrives.
create or replace function dtpg.is_new_request(p_request_id uuid) returns boolean language plpgsql as $$
begin
    insert into dtpg.receipts (target_id, request, expires_at)
    values ('', p_request_id::text, dtpg.now() + dtpg.request_lifetime()) on conflict do nothing;
    return found;
end $$;

create or replace function dtpg.has_receipt(p_request_id uuid) returns boolean language plpgsql as $$
begin
    return exists (select from dtpg.receipts where target_id = '' and request = p_request_id::text);
end $$;

-- Whether the caller's own key is new to this target. It is remembered for 30 days.
create or replace function dtpg.is_new_key(p_target_id text, p_idempotency_key text) returns boolean
language plpgsql as $$
begin
    if p_idempotency_key is null then
        return true;
    end if;
    perform dtpg.check_name('idempotency key', p_idempotency_key);
    insert into dtpg.receipts (target_id, request, expires_at)
    values (p_target_id, p_idempotency_key, dtpg.now() + interval '30 days') on conflict do nothing;
    return found;
end $$;

-- For instances that are being deleted: their callers' keys go, and their starts get a receipt.
create or replace function dtpg.settle_receipts(p_keys bigint[]) returns void language plpgsql as $$
begin
    with leaving as materialized (
        select instance_id, request_id, created_at, parent_key from dtpg._instances where key = any (p_keys)),
    forgotten as (
        delete from dtpg.receipts where ctid = any (array(
            select r.ctid from leaving l, lateral (
                select ctid from dtpg.receipts where target_id = l.instance_id for update skip locked) r)))
    insert into dtpg.receipts (target_id, request, expires_at)
    select distinct '', request_id::text, dtpg.now() + dtpg.request_lifetime() from leaving
    where parent_key is null and created_at > dtpg.now() - dtpg.request_lifetime()
    order by 2  -- so that two purges cannot deadlock
    on conflict do nothing;
end $$;

-- The request id of a start that would be made again after a restore from a backup. Idempotency
-- keys come from it, so it must then be the same. Its version, 8, marks it as derived.
create or replace function dtpg.derived_request_id(p_origin text) returns uuid language sql stable as $$
    select overlay(encode(substr(sha256(convert_to(p_origin, 'UTF8')), 1, 16), 'hex') placing '8' from 13)::uuid
$$;

-- As `execution_id` in dtpg/model/exchange.py, which is where idempotency keys are made.
create or replace function dtpg.execution_id(p_request_id uuid, p_key bigint, p_execution integer) returns text
language sql stable as $$
    select concat_ws('.', p_request_id, case when substr(p_request_id::text, 15, 1) <> '8' then p_key end, p_execution)
$$;

-- sql/functions/refusals.sql

-- Shows what the database keeps refusing a worker, as the stall of the instance that it belongs to.
-- Each refusal names a claim whose outcome the worker still has, or a queue whose first item it
-- cannot claim. A locked instance is skipped, since the worker will say it again.
create or replace function dtpg.record_refusals(p_worker dtpg._workers, p_refusals jsonb) returns void
language plpgsql as $$
declare
    v_refusal record;
    v_key bigint;
begin
    for v_refusal in
        select * from jsonb_to_recordset(p_refusals) r (reason text, claim jsonb, queue jsonb, pause float8)
    loop
        if v_refusal.claim is not null then
            v_key := (select key from dtpg.valid_claims(p_worker.worker_id, dtpg.read_reports(v_refusal.claim)));
        else
            v_key := dtpg.park_first(
                p_worker, (dtpg.read_cursors(jsonb_build_array(v_refusal.queue)))[1], v_refusal.pause);
        end if;
        update dtpg._instances set stalled_reason = v_refusal.reason, updated_at = dtpg.now()
        where ctid = (select ctid from dtpg._instances
                      where key = v_key and not dtpg.has_ended(status) for no key update skip locked);
    end loop;
end $$;

-- Sets a queue's first item aside, so that those behind it can run. Returns its instance's key.
create or replace function dtpg.park_first(p_worker dtpg._workers, p_cursor dtpg.queue_cursor, p_seconds float8)
returns bigint language plpgsql as $$
declare
    v_key bigint;
begin
    update dtpg.work_items
    set position = null, due_at = dtpg.now() + make_interval(secs => p_seconds),
        attempt = attempt + (task = 0)::integer  -- an activity spends none
    where ctid = (
        select w.ctid
        from (select ctid, key from dtpg.work_items
              where queue_id = p_cursor.queue_id and worker_id is null and position >= p_cursor.position
              order by position limit 1 for update skip locked) w,
        lateral (select from dtpg._instances where key = w.key for no key update skip locked) o
        where (select dtpg.may_take(p_worker, kind, name, version, history, require)
               from dtpg.queues where id = p_cursor.queue_id))
    returning key into v_key;
    return v_key;
end $$;

-- sql/functions/requests.sql

-- The planner puts its value in place of the call, which it does not do for a record's field.
create or replace function dtpg.oldest_supported() returns integer
language sql immutable as 'select oldest_supported from dtpg.schema_version()';

-- The one door for a client's writes. p_request is a JSON object, and the answer is JSON or null.
create or replace function dtpg.request(p_operation text, p_request jsonb) returns text
language plpgsql security definer as $$
declare
    v_request_id uuid := p_request ->> 'request_id';
    v_answer text;
begin
    -- A client, which always sends an id, checks the schema only when it connects. This code makes it
    -- connect again.
    if v_request_id is not null and coalesce((p_request -> 'schema')::integer, 1) < dtpg.oldest_supported() then
        raise exception 'The database''s dtpg schema is too new for this client: upgrade the dtpg package.'
            using errcode = 'protocol_violation';
    end if;

    -- In a caller's transaction nothing is retried, so there is nothing to remember.
    if p_request ? 'in_transaction' or v_request_id is null or p_operation = 'continue_termination' then
        return dtpg.apply_request(p_operation, p_request);
    elsif p_operation = 'start' then
        if not dtpg.has_receipt(v_request_id) then
            perform dtpg.start_many(p_request);
            if dtpg.has_receipt(v_request_id) then  -- the client tries again, and finds the receipt
                raise exception 'The first try''s instance was purged just now.' using errcode = '40001';
            end if;
        end if;
    elsif dtpg.is_new_request(v_request_id) then
        v_answer := dtpg.apply_request(p_operation, p_request);
        if v_answer is not null then
            update dtpg.receipts set answer = v_answer where target_id = '' and request = v_request_id::text;
        end if;
    else
        select answer into v_answer from dtpg.receipts where target_id = '' and request = v_request_id::text;
    end if;
    return v_answer;
end $$;

create or replace function dtpg.apply_request(p_operation text, p_request jsonb) returns text language plpgsql as $$
declare
    v_id text := p_request ->> 'instance_id';
    v_request_id uuid := p_request ->> 'request_id';
    v_instance dtpg._instances;
    v_step record;
begin
    if p_operation in ('cancel', 'suspend', 'resume', 'rewind', 'restart') then
        v_instance := dtpg.find_orchestration(v_id, p_lock => true);
    end if;

    if p_operation in ('terminate', 'continue_termination', 'suspend', 'purge', 'purge_matching', 'erase_tenant') then
        perform dtpg.announce(dtpg.limited_cursors());  -- heard after the commit, which may free a slot
    end if;

    case p_operation
        when 'start' then
            perform dtpg.start_many(p_request);
        when 'event' then
            perform dtpg.send_event(v_id, p_request ->> 'name', p_request ->> 'payload',
                                    p_request ->> 'idempotency_key', not p_request ? 'never_refused');
        when 'signal' then
            perform dtpg.send_signal(v_id, p_request ->> 'name', p_request ->> 'payload',
                (p_request ->> 'due_at')::timestamptz, p_request ->> 'idempotency_key');
        when 'raise_or_start' then
            perform dtpg.request_raise_or_start(p_request);
        when 'debounce' then
            return to_json(dtpg.request_debounce(p_request));
        when 'cancel' then
            -- Events that were raised earlier come first.
            perform dtpg.announce((dtpg.relay_to(array[v_id])).ready);
            perform dtpg.cancel_instance(v_instance.key, p_request ->> 'reason');
        when 'terminate' then
            return to_json(nullif(dtpg.terminate(v_id, p_request ->> 'payload', p_request ? 'recursive'), false));
        when 'continue_termination' then
            return to_json(dtpg.continue_termination());
        when 'suspend' then
            perform dtpg.suspend(v_instance, p_request ->> 'reason');
        when 'resume' then
            perform dtpg.resume(v_instance);
        when 'rewind' then
            perform dtpg.rewind(v_instance, p_request ->> 'reason', p_request ? 'force');
        when 'restart' then
            perform dtpg.restart(v_instance, p_request ->> 'new_id', v_request_id);
        when 'purge' then
            v_step := dtpg.purge_step(dtpg.ended_runs(v_id), p_request ? 'recursive');
            return json_build_array(v_step.deleted, case when not v_step.is_done then 0 end);
        when 'purge_matching' then
            return dtpg.purge_matching(p_request);
        when 'resend_dead_letter' then
            return to_json(dtpg.resend_dead_letter((p_request -> 'id')::bigint, v_id));
        when 'drop_dead_letter' then
            return to_json((dtpg.take_dead_letter((p_request -> 'id')::bigint)).id is not null);
        when 'set_limit' then
            perform dtpg.set_limit(jsonb_populate_record(null::dtpg._limits, p_request));
        when 'remove_limit' then
            perform dtpg.remove_limit((p_request ->> 'kind')::dtpg.kind, p_request ->> 'name');
        when 'set_tenant_limit' then
            perform dtpg.set_tenant_limit(jsonb_populate_record(null::dtpg._tenant_limits, p_request));
        when 'remove_tenant_limit' then
            perform dtpg.remove_tenant_limit(
                (p_request ->> 'kind')::dtpg.kind, p_request ->> 'name', p_request ->> 'tenant');
        when 'erase_tenant' then
            return dtpg.erase_step(p_request ->> 'tenant', p_request -> 'after');
        when 'set_schedule' then
            perform dtpg.set_schedule(jsonb_populate_record(null::dtpg._schedules, p_request));
        when 'change_schedule' then
            return dtpg.change_schedule(p_request ->> 'schedule_id', p_request ->> 'change', v_request_id);
        when 'set_retention' then
            perform dtpg.set_retention(
                array(select jsonb_array_elements_text(p_request -> 'statuses'))::dtpg.status[],
                make_interval(secs => (p_request -> 'age')::float8));
    end case;

    if p_operation in ('event', 'signal', 'cancel') then
        if p_request ? 'in_transaction' then
            perform dtpg.announce_maintenance();  -- relaying would lock the target until the caller commits
        else
            perform dtpg.relay_now(v_id);
        end if;
    end if;
    return null;
end $$;

-- The same inside a caller's transaction, through any driver. A refusal comes back as
-- [code, message], so that the transaction stays usable. Success is null, or a JSON string.
create or replace function dtpg.request_in_transaction(p_operation text, p_request text) returns text
language plpgsql as $$
begin
    return dtpg.request(p_operation, p_request::jsonb || '{"in_transaction": true}');
exception when sqlstate 'DT000' then
    return json_build_array(sqlstate, sqlerrm);
end $$;

-- How a client calls `dtpg.request`.
create or replace procedure dtpg.submit(p_operation text, p_request jsonb, inout reply text default null)
language plpgsql as $$
declare
    v_notifications pg_catalog.text;
    v_quiet_until pg_catalog.timestamptz;
begin
    if pg_catalog.current_setting('transaction_isolation') operator(pg_catalog.<>) 'read committed' then
        commit;
        set transaction isolation level read committed;
    end if;
    v_notifications := pg_catalog.set_config('dtpg.notifications', ';', true);
    reply := dtpg.request(p_operation, p_request);
    if p_operation operator(pg_catalog.=) any ('{start,event,signal,raise_or_start,debounce}') then
        v_quiet_until := dtpg.join_flood();
    end if;
    v_notifications := pg_catalog.current_setting('dtpg.notifications');
    if v_quiet_until is null and p_request operator(pg_catalog.?) 'notify_first' then
        set local synchronous_commit = off;
    end if;
    commit;
    if coalesce(pg_catalog.clock_timestamp() operator(pg_catalog.>) v_quiet_until, true) then
        perform dtpg.send_notifications(v_notifications);
        commit;
    end if;
    if v_quiet_until is null and p_request operator(pg_catalog.?) 'notify_first' then
        perform dtpg.flush_on_commit();
        commit;
    end if;
end $$;

-- sql/functions/retention.sql

-- Purges ended instances once they are old enough, a step with each run of maintenance.
--
-- An index on when instances ended would make every turn's update dearer. Keys follow the order of
-- creation, so a scan from the lowest can stop at the first instance that is too young to matter.

create or replace function dtpg.set_retention(p_statuses dtpg.status[], p_age interval) returns void
language plpgsql as $$
begin
    perform pg_advisory_xact_lock(hashtext('dtpg retention'), 0);
    delete from dtpg._retention where status = any (p_statuses);
    insert into dtpg._retention select distinct unnest(p_statuses), p_age where p_age is not null;
    delete from dtpg.retention_scan;
    insert into dtpg.retention_scan (after_key, began_at, due_at)
    select 0, dtpg.now(), dtpg.now() where exists (select from dtpg._retention);
    perform dtpg.announce_maintenance();
end $$;

-- Says whether it did anything.
create or replace function dtpg.apply_retention() returns boolean language plpgsql as $$
declare
    v_scan dtpg.retention_scan;
    v_youngest interval;
    v_step record;
    v_has_more_letters boolean;
begin
    select * into v_scan from dtpg.retention_scan where due_at <= dtpg.now() for update skip locked;
    if not found then
        return false;
    end if;
    v_youngest := (select min(age) from dtpg._retention);
    if v_scan.after_key = 0 then
        v_scan.began_at := dtpg.now();
    end if;

    -- A step is bounded in history too, since a worker's exchange waits for it.
    select max(key) filter (where fits) as last_key,
           not bool_and(fits) or count(*) = 1000 and max(created_at) < dtpg.now() - v_youngest as has_more,
           array_agg(key) filter (where is_old and fits) as keys
    into v_step
    from (select *, coalesce(sum(turns) filter (where is_old) over earlier, 0) < 20000 as fits
          from (select key, created_at, turns, dtpg.is_past_retention(status, updated_at) as is_old
                from dtpg._instances where key > v_scan.after_key order by key limit 1000) o
          window earlier as (order by key rows between unbounded preceding and 1 preceding)) o;

    perform dtpg.delete_instances(array(
        select key from dtpg._instances o
        where key = any (v_step.keys) and dtpg.is_past_retention(status, updated_at)
          -- So that an activity which it did not wait for can still be looked up.
          and not exists (select from dtpg.work_items where key = o.key offset 0)
        for update skip locked));
    v_has_more_letters := dtpg.expire_dead_letters((select age from dtpg._retention where status = 'failed'));

    -- Between passes it rests for longer than a pass took, but not for long beside the age.
    update dtpg.retention_scan
    set after_key = case when v_step.has_more then v_step.last_key else 0 end,
        began_at = v_scan.began_at,
        due_at = dtpg.now() + case when v_step.has_more or v_has_more_letters then interval '0' else greatest(
            interval '1 second', least(v_youngest / 10, interval '10 minutes'),
            least(dtpg.now() - v_scan.began_at, v_youngest)) end;
    return true;
end $$;

create or replace function dtpg.is_past_retention(p_status dtpg.status, p_ended_at timestamptz) returns boolean
language plpgsql stable as $$
begin
    return dtpg.has_ended(p_status)
       and p_ended_at < dtpg.now() - (select age from dtpg._retention where status = p_status);
end $$;

-- sql/functions/routes.sql

-- What each worker name hosts, remembered also while none of its workers is alive.
--
-- Workers of one name may differ, as when a region comes from the environment, so a name can have
-- several declarations. One that is new to the hub is a deploy, and supersedes those that no live
-- worker has. One that the hub knows supersedes nothing.

create or replace function dtpg.declaration_of(p_filters jsonb) returns uuid
language sql immutable as $$ select encode(substr(sha256(jsonb_send(p_filters)), 1, 16), 'hex')::uuid $$;

create or replace function dtpg.record_routes(p_worker dtpg._workers) returns void language plpgsql as $$
declare
    v_declaration uuid := dtpg.declaration_of(p_worker.filters);
    v_live uuid[];
begin
    perform pg_advisory_xact_lock(hashtext('dtpg routes'), hashtext(p_worker.name));
    if not exists (select from dtpg.routes where worker_name = p_worker.name and declaration = v_declaration) then
        v_live := array(select dtpg.declaration_of(filters) from dtpg._workers
                        where name = p_worker.name and dtpg.is_live(seen_at));
        -- What is declared again in the same way needs no second row.
        delete from dtpg.routes
        where worker_name = p_worker.name and declaration <> all (v_live)
          and versions = p_worker.filters #> array[kind::text, name];
        update dtpg.routes set superseded = true
        where worker_name = p_worker.name and declaration <> all (v_live) and not superseded;
    end if;

    insert into dtpg.routes (kind, name, worker_name, declaration, versions, last_seen_at, declared_at)
    select f.kind, f.name, p_worker.name, v_declaration, f.versions, dtpg.now(), dtpg.now()
    from dtpg.filters_of(p_worker.filters) f
    on conflict (kind, name, worker_name, declaration) do update
    set last_seen_at = excluded.last_seen_at, superseded = false,
        declared_at = greatest(routes.declared_at, excluded.declared_at);
end $$;

-- Notes when a worker that is leaving was last seen.
create or replace function dtpg.touch_routes(p_worker dtpg._workers) returns void language plpgsql as $$
declare
    v_declaration uuid := dtpg.declaration_of(p_worker.filters);
begin
    update dtpg.routes set last_seen_at = greatest(last_seen_at, p_worker.seen_at)
    where ctid = any (array(
        select r.ctid from dtpg.filters_of(p_worker.filters) f, lateral (
            select ctid from dtpg.routes
            where kind = f.kind and name = f.name and worker_name = p_worker.name
              and declaration = v_declaration
            for update skip locked) r));
    update dtpg.known_labels set last_seen_at = greatest(last_seen_at, p_worker.seen_at)
    where ctid = (select ctid from dtpg.known_labels where worker_name = p_worker.name and labels = p_worker.labels
                  for update skip locked);
end $$;

-- What each worker name hosts today. `is_certain` is false for a declaration that a later one has
-- overlapped and outlived: it is either a deploy's old code, or a variant that has scaled to zero.
create or replace function dtpg.current_routes()
returns table (worker_name text, kind dtpg.kind, name text, versions jsonb, is_certain boolean)
language sql stable as $$
    select r.worker_name, r.kind, r.name, r.versions, bool_or(r.is_certain) from (
        select worker_name, kind, name, versions,
               declared_at = max(declared_at) over (partition by worker_name) as is_certain
        from dtpg.routes where not superseded
        union all
        select l.name, f.kind, f.name, f.versions, true
        from dtpg._workers l, dtpg.filters_of(l.filters) f where dtpg.is_live(l.seen_at)) r
    group by r.worker_name, r.kind, r.name, r.versions
$$;

-- How many labels these two sets give different values, as two regions of one worker do.
create or replace function dtpg.label_conflicts(p_one jsonb, p_other jsonb) returns bigint language sql immutable as $$
    select count(*) from jsonb_each(p_one) where value <> p_other -> key
$$;

-- The sets of labels that each worker name has today, also at zero replicas. A set is superseded by
-- one that has outlived it and does not conflict with it, as when a deploy has removed a label.
create or replace function dtpg.current_labels() returns table (worker_name text, labels jsonb) language sql stable as $$
    with seen as (
        select worker_name, labels, max(at) as at from (
            select worker_name, labels, last_seen_at as at from dtpg.known_labels
            union all
            select name, labels, 'infinity' from dtpg._workers where dtpg.is_live(seen_at)) k
        group by worker_name, labels)
    select worker_name, labels from seen s where not exists (
        select from seen later
        where later.worker_name = s.worker_name and later.at > s.at and dtpg.label_conflicts(later.labels, s.labels) = 0)
$$;

-- sql/functions/routing.sql

-- Who may take what.

-- Whether a filter's list of versions covers this one. An empty list covers all.
create or replace function dtpg.covers(p_versions jsonb, p_version text) returns boolean
language sql immutable as $$ select coalesce(p_versions = '[]' or p_versions ? p_version, false) $$;

create or replace function dtpg.declares(p_filters jsonb, p_kind dtpg.kind, p_name text, p_version text)
returns boolean language sql stable as $$
    select dtpg.covers(p_filters #> array[p_kind::text, p_name], p_version)
$$;

create or replace function dtpg.hosts(p_filters jsonb, p_refused jsonb, p_kind dtpg.kind, p_name text, p_version text)
returns boolean language sql stable as $$
    select dtpg.declares(p_filters, p_kind, p_name, p_version)
        or coalesce(p_refused ? p_kind::text, false) and not dtpg.declares(p_refused, p_kind, p_name, p_version)
$$;

-- The routing rule: every claim, and every eager activity, passes here. An instance that has begun
-- goes only to the kind of worker that can replay its history.
create or replace function dtpg.may_take(
    p_worker dtpg._workers, p_kind dtpg.kind, p_name text, p_version text, p_history text, p_require jsonb
) returns boolean language sql stable as $$
    select (p_history = 'none' or (p_history = 'sdk') = (p_worker).sdk)
       and (dtpg.declares((p_worker).filters, p_kind, p_name, p_version)
            or not (p_worker).filtered and dtpg.takes_undeclared(p_worker, p_kind, p_name, p_version))
       and (p_require = '{}' or dtpg.has_labels(p_worker, p_require))
$$;

-- With filtering off, an SDK's worker is offered what it has not refused, and one of dtpg's own
-- what nobody has ever declared.
create or replace function dtpg.takes_undeclared(p_worker dtpg._workers, p_kind dtpg.kind, p_name text, p_version text)
returns boolean language plpgsql stable as $$
begin
    return case when p_worker.sdk then dtpg.hosts(p_worker.filters, p_worker.refused, p_kind, p_name, p_version)
                else not exists (select from dtpg.routes where kind = p_kind and name = p_name) end;
end $$;

-- An unfiltered SDK worker has answered that it has no code for this. It is not offered it again.
create or replace function dtpg.refuse_route(p_worker_id integer, p_kind text, p_name text, p_version text)
returns void language plpgsql security definer as $$
begin
    update dtpg._workers
    set refused = jsonb_set(refused, array[p_kind, p_name],
                            coalesce(refused #> array[p_kind, p_name], '[]') || to_jsonb(p_version))
    where worker_id = p_worker_id and not dtpg.declares(refused, p_kind::dtpg.kind, p_name, p_version);
end $$;

-- A lease's filters, a row each.
create or replace function dtpg.filters_of(p_filters jsonb)
returns table (kind dtpg.kind, name text, versions jsonb) language sql stable as $$
    select k.key::dtpg.kind, n.key, n.value from jsonb_each(p_filters) k, jsonb_each(k.value) n
$$;

create or replace function dtpg.live_hosts(p_kind dtpg.kind, p_name text, p_version text, p_require jsonb)
returns setof integer language sql stable as $$
    select worker_id from dtpg._workers l
    where dtpg.is_live(seen_at) and dtpg.hosts(filters, refused, p_kind, p_name, p_version)
      and (p_require = '{}' or dtpg.has_labels(l, p_require))
$$;

-- sql/functions/schedules.sql

-- Schedules. A tick's start and the move to the next tick commit together, under the schedule's
-- row lock, so each starts once however many workers run maintenance.

create or replace function dtpg.fire_schedules(out ready dtpg.queue_cursor[], out progressed boolean) language plpgsql as $$
declare
    v_schedule dtpg._schedules;
    v_ticks timestamptz[];
    v_next timestamptz;
begin
    ready := '{}';
    progressed := false;
    for v_schedule in
        select * from dtpg._schedules where next_at <= dtpg.now() order by next_at limit 100
        for update skip locked
    loop
        progressed := true;
        v_next := v_schedule.next_at;
        if v_schedule.catch_up <> 'all' then
            v_next := greatest(v_next, dtpg.tick_from(v_schedule, least(dtpg.now(), v_schedule.end_at), -1));
        end if;
        v_ticks := '{}';
        while v_next <= dtpg.now() and cardinality(v_ticks) < 100 loop
            if v_schedule.catch_up <> 'none' or v_next > dtpg.now() - interval '1 minute' then
                v_ticks := v_ticks || v_next;
            end if;
            v_next := dtpg.next_tick(v_schedule, v_next);
        end loop;
        update dtpg._schedules set next_at = v_next where schedule_id = v_schedule.schedule_id;
        if v_ticks <> '{}' and dtpg.settle_overlap(v_schedule, v_ticks[1]) then
            ready := ready || dtpg.start_scheduled(v_schedule, v_ticks[cardinality(v_ticks)], array(
                select v_schedule.schedule_id || ':' || replace(
                    to_char(t at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"'), '.000000', '')
                from unnest(v_ticks) t));
        end if;
    end loop;
end $$;

-- The runs that a tick could overlap, triggered ones included.
create or replace function dtpg.live_runs(p_schedule dtpg._schedules) returns table (instance_id text, key bigint)
language sql stable as $$
    select r.id, o.key from unnest((p_schedule).live_ids) r (id), lateral (
        select key, status from dtpg._instances where instance_id = r.id offset 0) o
    where not dtpg.has_ended(o.status)
$$;

-- Says whether a tick may start. Ticks that are made up for together do not overlap each other.
create or replace function dtpg.settle_overlap(p_schedule dtpg._schedules, p_tick timestamptz) returns boolean
language plpgsql as $$
begin
    if p_schedule.overlap = 'allow' or p_schedule.catch_up = 'all' and p_schedule.last_started_at > p_tick then
        return true;
    elsif p_schedule.overlap = 'terminate' then
        insert into dtpg.sends (target_id, target_key, type)
        select instance_id, key, 'terminate' from dtpg.live_runs(p_schedule);
        return true;
    end if;
    return not exists (select from dtpg.live_runs(p_schedule));
end $$;

create or replace function dtpg.start_scheduled(p_schedule dtpg._schedules, p_at timestamptz, p_ids text[])
returns dtpg.queue_cursor[] language plpgsql as $$
begin
    update dtpg._schedules
    set last_at = p_at, last_id = p_ids[cardinality(p_ids)], last_started_at = dtpg.now(),
        live_ids = p_ids || array(select instance_id from dtpg.live_runs(p_schedule) limit 1000)
    where schedule_id = p_schedule.schedule_id;
    return dtpg.enqueue(dtpg.create_instances(array(
        select dtpg.new_start(
                   id, p_schedule.name, dtpg.derived_request_id(p_schedule.seed || id),
                   version => p_schedule.version, input => p_schedule.input, priority => p_schedule.priority,
                   require => p_schedule.require, tenant => p_schedule.tenant,
                   tags => coalesce(p_schedule.tags, '{}') || jsonb_build_object('schedule', p_schedule.schedule_id))
        from unnest(p_ids) id)));
end $$;

-- Creates or updates. With its timing unchanged a schedule keeps its next tick, and one that is
-- paused stays so: every deploy may call this.
create or replace function dtpg.set_schedule(p_new dtpg._schedules) returns void language plpgsql as $$
begin
    if p_new.timezone <> 'UTC' and not exists (
        -- Not an abbreviation or an offset, which PostgreSQL would read without daylight saving.
        select from pg_timezone_names where lower(name) = lower(p_new.timezone) and name like '%/%'
    ) then
        raise exception 'There is no time zone "%". Give UTC or a name such as Europe/Paris.', p_new.timezone
            using errcode = 'DT400';
    end if;
    p_new.anchor := coalesce(p_new.start_at, dtpg.now());
    if p_new.cron is not null and dtpg.tick_from(p_new, dtpg.now(), 1) is null then
        raise exception 'The cron expression "%" matches no date.', p_new.cron using errcode = 'DT400';
    end if;
    p_new.require := coalesce(dtpg.checked_requirement(p_new.require), '{}');
    p_new.paused := false;
    p_new.live_ids := '{}';
    p_new.seed := gen_random_uuid();
    p_new.next_at := coalesce(case when p_new.every is not null then p_new.start_at end,
                              dtpg.next_tick(p_new, dtpg.now()));

    insert into dtpg._schedules as old select (p_new).*
    on conflict (schedule_id) do update
    set name = excluded.name, version = excluded.version, input = excluded.input,
        priority = excluded.priority, tags = excluded.tags, overlap = excluded.overlap,
        catch_up = excluded.catch_up, require = excluded.require, tenant = excluded.tenant;
    update dtpg._schedules
    set cron = p_new.cron, fields = p_new.fields, timezone = p_new.timezone, every = p_new.every,
        anchor = p_new.anchor, start_at = p_new.start_at, end_at = p_new.end_at,
        next_at = case when not paused then dtpg.next_tick(p_new, dtpg.now()) end
    where schedule_id = p_new.schedule_id
      and (cron, timezone, every, start_at) is distinct from
          (p_new.cron, p_new.timezone, p_new.every, p_new.start_at);
    -- A new end alone moves no tick.
    p_new.anchor := (select anchor from dtpg._schedules where schedule_id = p_new.schedule_id);
    update dtpg._schedules
    set end_at = p_new.end_at,
        next_at = case when paused or next_at > p_new.end_at then null
                       else coalesce(next_at, dtpg.next_tick(p_new, dtpg.now())) end
    where schedule_id = p_new.schedule_id and end_at is distinct from p_new.end_at;
    perform dtpg.announce_maintenance();
end $$;

create or replace function dtpg.change_schedule(p_schedule_id text, p_change text, p_request_id uuid) returns text
language plpgsql as $$
declare
    v_schedule dtpg._schedules;
    v_id text := p_schedule_id || ':' || replace(p_request_id::text, '-', '');
begin
    select * into v_schedule from dtpg._schedules where schedule_id = p_schedule_id for update;
    if not found and p_change <> 'delete' then
        raise exception 'No schedule has the id "%".', p_schedule_id using errcode = 'DT406';
    end if;
    case p_change
        when 'delete' then
            delete from dtpg._schedules where schedule_id = p_schedule_id;
        when 'pause' then
            update dtpg._schedules set paused = true, next_at = null where schedule_id = p_schedule_id;
        when 'resume' then  -- the ticks of the pause are not made up for
            update dtpg._schedules set paused = false, next_at = dtpg.next_tick(v_schedule, dtpg.now())
            where schedule_id = p_schedule_id and paused;
            perform dtpg.announce_maintenance();
        when 'trigger' then
            perform dtpg.announce(dtpg.start_scheduled(v_schedule, dtpg.now(), array[v_id]));
            return to_json(v_id);
    end case;
    return null;
end $$;

-- sql/functions/sdk.sql

-- What Microsoft's SDKs, behind the gateway, need beyond what dtpg's own workers and clients do.

-- What the SDKs are told about these instances and a claim leaves out: `Origin` of
-- dtpg/gateway/events.py, for each key.
create or replace function dtpg.read_origins(p_keys jsonb) returns text
language plpgsql stable security definer set timezone = 'UTC' as $$
begin
    return (
        select coalesce(json_object_agg(o.key, json_strip_nulls(json_build_object(
                   'instance_id', o.instance_id, 'request_id', o.request_id, 'trace', o.trace,
                   'tags', o.tags, 'start_at', o.start_at, 'parent_task', o.parent_task,
                   'parent_key', o.parent_key, 'parent_execution', o.parent_execution,
                   'parent_request_id', p.request_id, 'parent_name', p.name,
                   'parent_version', p.version))), '{}')
        from jsonb_array_elements(p_keys) k (key)
        cross join lateral (select * from dtpg._instances where key = k.key::bigint offset 0) o
        left join lateral (select request_id, name, version from dtpg._instances
                           where key = o.parent_key offset 0) p on true);
end $$;

-- An SDK's worker has gone with work in its hands. Its gateway lives on, so no reaper would notice.
create or replace function dtpg.count_sdk_deaths(p_worker_id integer) returns void
language plpgsql security definer as $$
begin
    perform dtpg.enter_lease(p_worker_id, null);
    perform dtpg.take_back(p_worker_id);
end $$;

-- A page of the ended instances that match, in the order in which they ended, after a given one.
create or replace function dtpg.query_ended(
    p_filter jsonb, p_after_at timestamptz, p_after_key bigint, p_limit integer
) returns table (instance_id text, ended_at timestamptz, key bigint)
language plpgsql stable security definer as $$
begin
    return query
    select o.instance_id::text collate "default", o.updated_at, o.key from dtpg._instances o
    where o.key > 0 and dtpg.has_ended(o.status) and dtpg.matches(o, p_filter)
      and coalesce(o.updated_at >= (p_filter ->> 'ended_from')::timestamptz, true)
      and coalesce(o.updated_at < (p_filter ->> 'ended_to')::timestamptz, true)
      and coalesce((o.updated_at, o.key) > (p_after_at, p_after_key), true)
    order by o.updated_at, o.key limit p_limit;
end $$;

-- sql/functions/sealing.sql

-- What the scheduler knows of encrypted and stored payloads. dtpg/model/envelopes.py has the format.

create or replace function dtpg.is_sealed(p_text text) returns boolean
language sql immutable as $$ select starts_with(p_text, '{"$sealed" ') $$;

-- The payload if it refers to an object of the payload store. No large payload is read to find out.
create or replace function dtpg.if_reference(p_payload text) returns text language sql immutable as $$
    select case when octet_length(p_payload) < 200 and starts_with(p_payload, '{"$sealed" :"store') then p_payload end
$$;

-- Of a reference, 1 is the object's name, 2 its writer's lease and 3 the payload's size.
create or replace function dtpg.part_of_reference(p_reference text, p_part integer) returns text
language sql immutable as $$ select split_part(split_part(p_reference, '"', 8), '/', p_part) $$;

-- Like dtpg.size, but a stored payload counts as it will in a worker's memory.
create or replace function dtpg.full_size(p_payload text) returns integer language sql immutable as $$
    select coalesce(dtpg.part_of_reference(dtpg.if_reference(p_payload), 3)::integer, dtpg.size(p_payload))
$$;

-- The references in a turn of a history.
create or replace function dtpg.references_in(p_events text) returns text[] language plpgsql immutable as $$
begin
    if strpos(p_events, '"store') = 0 then
        return '{}';
    end if;
    return array(
        select field from json_array_elements(dtpg.expand_events(p_events)) e,
                          unnest(array[e ->> 'input', e ->> 'result', e ->> 'failure']) field
        where dtpg.if_reference(field) is not null);
end $$;

-- A failure whose message ends in a client's reason. Only a reader can add one that is encrypted.
create or replace function dtpg.failure_with_reason(p_error text, p_message text, p_reason text) returns text
language sql stable as $$
    select case when dtpg.is_sealed(p_reason)
                then left(p_reason, -1) || ',"failure":' || dtpg.failure(p_error, p_message) || '}'
                else dtpg.failure(p_error, concat_ws(': ', p_message, p_reason)) end
$$;

-- A requirement without what dtpg.set_aside_unread has added, which no autoscaler is told of.
create or replace function dtpg.without_needs(p_require jsonb) returns jsonb language plpgsql immutable as $$
begin
    return p_require - array(select key from jsonb_object_keys(p_require) key where starts_with(key, 'payloads/'));
end $$;

-- Deals with the releases of work whose payloads the worker could not read. Each carries `unread_for` of
-- dtpg/model/exchange.py. No attempt is spent.
--
-- If the worker lacks a key, the codec or the store, the item requires that from now on, as a label,
-- so it comes to no such worker again. Anything else may pass, and the item is parked for a while.
create or replace function dtpg.set_aside_unread(p_worker_id integer, p_releases jsonb) returns void language plpgsql as $$
declare
    v_claim record;
begin
    for v_claim in
        select item, key, payload::jsonb as unread
        from dtpg.valid_claims(p_worker_id, dtpg.read_reports(p_releases)) where payload is not null
    loop
        if v_claim.unread ? 'require' then
            update dtpg.work_items
            set (queue_id, position) = (
                select id, coalesce(dtpg.front_of(id, tenant), position) from (
                    select dtpg.queue_for(kind, name, version, priority, require || (v_claim.unread -> 'require'),
                                          history, is_suspect) as id
                    from dtpg.queues where id = queue_id offset 0) q)
            where ctid = v_claim.item;
        else
            update dtpg.work_items
            set worker_id = null, token = null, position = null,
                due_at = dtpg.now() + least(interval '1 second' + (dtpg.now() - created_at) / 4, interval '30 seconds')
            where ctid = v_claim.item;
            update dtpg._instances set stalled_reason = v_claim.unread ->> 'reason'
            where key = v_claim.key and not dtpg.has_ended(status);
        end if;
    end loop;
end $$;

-- sql/functions/sending.sql

-- Events and signals from outside. They only add to `sends`, and hold up no turn but one that would
-- end past the event, so a caller may keep its transaction open for as long as it likes.

-- A sender that cannot be told of a refusal has its event kept as a dead letter.
create or replace function dtpg.send_event(
    p_instance_id text, p_name text, p_payload text, p_idempotency_key text, p_is_refusable boolean default true
) returns void language plpgsql as $$
declare
    v_instance dtpg._instances;
begin
    perform dtpg.check_name('event name', p_name);
    perform dtpg.hold_off_ending(p_instance_id);
    v_instance := dtpg.find_orchestration(p_instance_id);
    -- Before the status: repeating the event that ended the instance is no error.
    if not dtpg.is_new_key(p_instance_id, p_idempotency_key) then
        return;
    end if;
    if dtpg.has_ended(v_instance.status) and p_is_refusable then
        raise exception 'The orchestration "%" is %, and takes no more events.',
            p_instance_id, v_instance.status using errcode = 'DT410';
    end if;
    insert into dtpg.sends (target_id, target_key, type, name, payload, tenant)
    values (p_instance_id, v_instance.key, 'event', p_name, p_payload, v_instance.tenant);
end $$;

create or replace function dtpg.send_signal(
    p_entity_id text, p_operation text, p_payload text, p_due_at timestamptz, p_idempotency_key text
) returns void language plpgsql as $$
begin
    perform dtpg.check_name('operation name', p_operation);
    if dtpg.is_new_key(p_entity_id, p_idempotency_key) then
        insert into dtpg.sends (target_id, type, name, payload, due_at)
        values (p_entity_id, 'operation', p_operation, p_payload, coalesce(p_due_at, '-infinity'));
    end if;
end $$;

create or replace function dtpg.raise_event(
    instance_id text, event_name text, data json default null, idempotency_key text default null
) returns void language plpgsql security definer as $$
begin
    perform dtpg.check_instance_id(instance_id);
    perform dtpg.send_event(instance_id, event_name, dtpg.checked_payload('event data', data), idempotency_key);
    perform dtpg.announce_maintenance();
end $$;
comment on function dtpg.raise_event is 'Raises an event to a live orchestration.';

create or replace function dtpg.signal_entity(
    entity_name text, entity_key text, operation text, input json default null,
    signal_time timestamptz default null, idempotency_key text default null
) returns void language plpgsql security definer as $$
begin
    perform dtpg.check_time('signal_time', signal_time);
    perform dtpg.send_signal(dtpg.entity_id(entity_name, entity_key), operation,
        dtpg.checked_payload('input', input), signal_time, idempotency_key);
    perform dtpg.announce_maintenance();
end $$;
comment on function dtpg.signal_entity is 'Sends an entity an operation, with no answer.';

-- sql/functions/stale_transactions.sql

-- A transactional activity's transaction is stale once its claim is gone. It can no longer commit,
-- but it keeps its locks, and its worker may be hung or frozen. So any worker ends its backend.

create or replace function dtpg.claim_hash(p_key bigint, p_execution integer, p_task integer, p_token bigint)
returns integer language sql immutable
return hashtext(p_key::text || ' ' || p_execution::text || ' ' || p_task::text || ' ' || p_token::text);

-- Says whose the transaction is, by locks that nobody waits for. Unlike a process id or a setting,
-- they end with it, also behind a pooler, and the activity's code cannot drop them.
create or replace function dtpg.mark_transaction(
    p_worker_id integer, p_key bigint, p_execution integer, p_task integer, p_token bigint
) returns void language plpgsql security definer as $$
begin
    perform pg_advisory_xact_lock_shared(hashtext('dtpg transaction'), p_worker_id),
            pg_advisory_xact_lock_shared(hashtext('dtpg claim'), dtpg.claim_hash(p_key, p_execution, p_task, p_token));
end $$;

create or replace function dtpg.marked_transactions() returns table (pid integer, worker_id integer, claim integer)
language sql as $$
    select pid, max(objid::integer) filter (where classid = hashtext('dtpg transaction')::oid),
           max(objid::integer) filter (where classid = hashtext('dtpg claim')::oid)
    from pg_locks
    where locktype = 'advisory' and objsubid = 2 and granted and pid is not null
      and classid in (hashtext('dtpg transaction')::oid, hashtext('dtpg claim')::oid)
      and database = (select oid from pg_database where datname = current_database())
    group by pid having count(distinct classid) = 2
$$;

-- The backends of the stale transactions. None can go on to other work until the caller commits:
-- the message that ends such a transaction then waits for the lock 'dtpg ending'.
create or replace function dtpg.lock_stale_transactions() returns setof integer language plpgsql as $$
declare
    v_marked record;
begin
    for v_marked in select * from dtpg.marked_transactions() loop
        -- A statement of its own, so that its snapshot has every claim that was marked by then.
        continue when exists (
            select from dtpg.work_items
            where worker_id = v_marked.worker_id
              and dtpg.claim_hash(key, execution, task, token) = v_marked.claim);
        continue when not pg_try_advisory_xact_lock(hashtext('dtpg ending'), v_marked.pid);
        if exists (select from dtpg.marked_transactions() m
                   where m.pid = v_marked.pid and m.claim = v_marked.claim) then
            return next v_marked.pid;
        end if;
    end loop;
end $$;

-- Returns the backends that the schema's owner has no right to end.
create or replace function dtpg.end_stale_as_owner() returns setof integer language plpgsql security definer as $$
declare
    v_pid integer;
begin
    for v_pid in select dtpg.lock_stale_transactions() loop
        begin
            perform pg_terminate_backend(v_pid);
        exception when insufficient_privilege then
            return next v_pid;
        end;
    end loop;
end $$;

-- Runs with the worker's own rights, since a role may always end its own backends. Returns those
-- that neither role may end.
create or replace function dtpg.end_stale_transactions() returns setof integer language plpgsql as $$
declare
    v_pid integer;
begin
    for v_pid in select dtpg.end_stale_as_owner() loop
        begin
            perform pg_terminate_backend(v_pid);
        exception when insufficient_privilege then
            return next v_pid;
        end;
    end loop;
end $$;

-- Of these claims, the places in the list, from 0, of those that are no longer the worker's.
create or replace function dtpg.lost_claims(p_worker_id integer, p_claims jsonb) returns setof integer
language plpgsql security definer as $$
begin
    return query
    select c.place::integer - 1 from jsonb_array_elements(p_claims) with ordinality c (claim, place)
    where not exists (select from dtpg.valid_claims(p_worker_id, dtpg.read_reports(c.claim)));
end $$;

-- For `dtpg doctor`: open transactions whose worker's lease has ended.
create or replace function dtpg.unended_transactions() returns json language plpgsql as $$
begin
    return (
        select coalesce(json_agg(json_build_object('pid', m.pid, 'role', a.usename) order by m.pid), '[]')
        from dtpg.marked_transactions() m join pg_stat_activity a using (pid)
        where not exists (select from dtpg._workers l where l.worker_id = m.worker_id));
end $$;

-- sql/functions/standstills.sql

-- More facts for `dtpg doctor`: what has a worker, and will not move without an operator.

-- Dead letters, by what they were and why they failed.
create or replace function dtpg.dead_letter_groups() returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(g), '[]') from (
            select type, name, entity, awaits_operation, count(*), min(created_at) as since,
                   (select failure from dtpg._dead_letters where id = min(u.id)) as failure
            from (select id, type, name, awaits_operation, created_at,
                         case when type = 'signal' then split_part(target_id, '@', 2) end as entity
                  from dtpg._dead_letters order by id limit dtpg.diagnosis_cap()) u
            group by type, name, entity, awaits_operation order by min(id) limit 20) g);
end $$;

-- Instances that go on although they were last asked to cancel before p_before.
create or replace function dtpg.outlived_cancellations(p_before timestamptz) returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(c), '[]') from (
            select distinct on (name, version) name, version, instance_id, cancelled_at as since,
                   count(*) over (partition by name, version) as count
            from (select name, version, instance_id, cancelled_at from dtpg._instances
                  where cancelled_at <= p_before order by cancelled_at limit dtpg.diagnosis_cap()) o
            order by name, version, cancelled_at) c);
end $$;

-- Instances that have held an entity since before p_before, while a descendant waits for it.
create or replace function dtpg.lock_deadlocks(p_before timestamptz) returns json language plpgsql stable as $$
begin
    return (
        with recursive family as (
            select key as holder_key, key from dtpg.critical_sections where created_at <= p_before
            union all
            select f.holder_key, c.key from family f, lateral (
                select key from dtpg._instances
                where parent_key = f.key and not dtpg.has_ended(status) offset 0) c)
        select coalesce(json_agg(d), '[]') from (
            select distinct on (f.holder_key) dtpg.id_of(f.holder_key) as holder_id,
                   dtpg.id_of(f.key) as waiter_id, e.instance_id as entity_id
            from (select * from family limit dtpg.diagnosis_cap()) f,
            lateral (select key from dtpg.inbox
                     where sender_key = f.key and type in ('operation', 'lock') and task is not null offset 0) i,
            lateral (select instance_id, locked_by from dtpg._instances where key = i.key offset 0) e
            where f.key <> f.holder_key and e.locked_by = f.holder_key
            order by f.holder_key limit 20) d);
end $$;

-- The limits of orchestrations whose every slot is held by an instance with a live child of the same
-- name, and that have held such a child back since before p_before.
create or replace function dtpg.limit_deadlocks(p_before timestamptz) returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(l.name), '[]') from dtpg._limits l, lateral (
            select count(*) filter (where dtpg.is_unfinished(a.key) and c.is_held_back is not null) as parents,
                   bool_or(c.is_held_back) as is_held_back
            from (select key from dtpg.admitted where name = l.name limit dtpg.diagnosis_cap()) a, lateral (
                select bool_or(status = 'pending' and created_at <= p_before) as is_held_back from (
                    select name, status, created_at from dtpg._instances where parent_key = a.key
                    limit dtpg.diagnosis_cap()) c
                where name = l.name and not dtpg.has_ended(status)) c) s
        where l.kind = 'orchestration' and l.concurrency > 0 and s.parents >= l.concurrency and s.is_held_back);
end $$;

-- sql/functions/start_requests.sql

-- What raise_or_start and debounce share. Each must look at an instance and then change or start it,
-- which takes its lock. A caller's open transaction must not hold that, or it would stall workers.
--
-- So a call only adds a row to `start_requests`, and a trigger carries it out as the transaction
-- commits. No lock is waited for long, so nothing can deadlock. What could not be locked is left for
-- the next call with that target, or for maintenance.

-- A SQL caller's options, as a request keeps them.
create or replace function dtpg.start_options(
    p_name text, p_version text, p_tags jsonb, p_priority integer, p_require jsonb, p_tenant text
) returns jsonb language plpgsql as $$
begin
    perform dtpg.check_tags(p_tags);
    return jsonb_build_object('name', p_name, 'version', p_version, 'tags', p_tags, 'priority', p_priority,
                              'require', p_require, 'tenant', p_tenant);
end $$;

-- Everything is checked at the call, since an error at the commit would roll the caller's work back.
create or replace function dtpg.check_start_options(p_options jsonb) returns void language plpgsql as $$
begin
    perform dtpg.start_many(p_options || '{"instances": []}');
end $$;

-- Starts an instance in the place of an ended one, and returns its key. It raises DT409 if a live one has the id.
create or replace function dtpg.start_requested(p_instance_id text, p_options jsonb, p_input text) returns bigint
language plpgsql as $$
begin
    perform dtpg.start_many(p_options || jsonb_build_object(
        'request_id', gen_random_uuid(), 'reuse_id_policy', 'if_finished',
        'instances', jsonb_build_array(jsonb_build_array(p_instance_id, p_input))));
    return (select key from dtpg._instances where instance_id = p_instance_id);
end $$;

-- Carries out all of one target's requests, or puts them off if a lock takes longer than p_patience.
-- Returns the id of the instance that they went to, or else null.
create or replace function dtpg.try_start_requests(p_target_id text, p_patience text) returns text
language plpgsql set lock_timeout = '1ms' as $$  -- the clause makes the setting below end with the function
begin
    perform set_config('lock_timeout', p_patience, true);
    for v_try in 1 .. 10 loop
        begin
            if dtpg.is_debounce_target(p_target_id) then
                return dtpg.apply_debounces(p_target_id);
            end if;
            perform dtpg.apply_promised_events(p_target_id);
            return p_target_id;
        exception
            when sqlstate 'DT409' then
                null;  -- someone has just started the instance, and the next try finds it
            when lock_not_available or deadlock_detected then
                exit;
        end;
    end loop;
    update dtpg.start_requests set due_at = dtpg.now() + interval '50 milliseconds'
    where ctid = any (array(select ctid from dtpg.start_requests where target_id = p_target_id for update skip locked));
    return null;
end $$;

-- For a client's own call, which holds no other instance and commits at once. It waits for less than
-- PostgreSQL does before it looks for a deadlock.
create or replace function dtpg.finish_start_request(p_target_id text) returns text
language sql as $$ select dtpg.try_start_requests(p_target_id, '500ms') $$;

-- Carries out a request as its transaction commits, or leaves it to maintenance.
create or replace function dtpg.start_at_commit() returns trigger language plpgsql security definer as $$
declare
    v_was_put_off boolean := true;
begin
    -- An older snapshot could miss what the lock's last holder wrote. At SERIALIZABLE, even reading the
    -- request could make another caller's transaction fail.
    if current_setting('transaction_isolation') = 'read committed' then
        select due_at <> new.due_at into v_was_put_off from dtpg.start_requests
        where target_id = new.target_id and id = new.id;
        if not found then  -- it was carried out with an earlier one
            return null;
        end if;
    end if;
    -- It is too late to collect notifications for after the commit.
    perform set_config('dtpg.notifications', '', true);
    if v_was_put_off then
        perform dtpg.announce_maintenance();
    elsif dtpg.try_start_requests(new.target_id, '20ms') is null then
        perform dtpg.announce_maintenance();
    end if;
    return null;
end $$;

-- A constraint trigger is the only kind that can wait for the commit. It has no `or replace`.
do $$
begin
    if not exists (select from pg_trigger where tgrelid = 'dtpg.start_requests'::regclass and tgname = 'at_commit') then
        create constraint trigger at_commit after insert on dtpg.start_requests
            initially deferred for each row execute function dtpg.start_at_commit();
    end if;
end $$;

-- Maintenance's share of the requests that were left. Says whether it carried any out.
create or replace function dtpg.retry_start_requests() returns boolean language plpgsql as $$
declare
    v_target_id text;
    v_progressed boolean := false;
begin
    for v_target_id in
        select distinct target_id from (
            select target_id from dtpg.start_requests where id > 0 and due_at <= dtpg.now()
            order by due_at limit 50) r
    loop
        v_progressed := dtpg.try_start_requests(v_target_id, '1ms') is not null or v_progressed;
    end loop;
    return v_progressed;
end $$;

-- sql/functions/starting.sql

-- Makes a `dtpg.start` by name. It is inlined, and so costs nothing.
create or replace function dtpg.new_start(
    instance_id text, name text, request_id uuid, version text default null, input text default null,
    priority integer default null, tags jsonb default null, start_at timestamptz default null,
    retry jsonb default null, parent_key bigint default null, parent_execution integer default null,
    parent_task integer default null, parent_id text default null, trace text default null,
    require jsonb default null, tenant text default null
) returns dtpg.start language sql immutable as $$
    select (instance_id, name, coalesce(version, ''), input, coalesce(priority, 0), tags, start_at, retry,
            request_id, parent_key, parent_execution, parent_task, parent_id, trace, coalesce(require, '{}'),
            tenant)::dtpg.start
$$;

-- Starts orchestrations of one name, all or none. p_request is {request_id, name, version,
-- priority, require, tenant or tenants, tags, start_at, reuse_id_policy, instances: [[instance_id, input], ...]}.
create or replace function dtpg.start_many(p_request jsonb) returns void language plpgsql as $$
declare
    v_request record;
    v_starts dtpg.start[];
    v_keys bigint[];
begin
    select * into v_request from jsonb_to_record(p_request) r (
        request_id uuid, name text, version text, priority integer, tags jsonb, start_at timestamptz,
        reuse_id_policy text, trace text, require jsonb, tenant text, tenants jsonb);
    perform dtpg.check_name('orchestration name', v_request.name);
    if v_request.version <> '' then
        perform dtpg.check_name('version', v_request.version);
    end if;
    if v_request.tenant is not null then
        perform dtpg.check_name('tenant', v_request.tenant);
    end if;
    if v_request.priority not between -9 and 9 then
        raise exception 'The priority is %, and must be from -9 to 9.', v_request.priority
            using errcode = 'DT400';
    end if;
    if v_request.reuse_id_policy not in ('error', 'use_existing', 'if_finished', 'terminate') then
        raise exception 'The reuse_id_policy is "%", and must be error, use_existing, if_finished or terminate.',
            v_request.reuse_id_policy using errcode = 'DT400';
    end if;
    v_request.require := dtpg.checked_requirement(v_request.require);

    v_starts := array(
        select dtpg.new_start(
            instance_id => i ->> 0, input => i ->> 1, name => v_request.name, version => v_request.version,
            request_id => v_request.request_id, priority => v_request.priority, tags => v_request.tags,
            start_at => v_request.start_at, trace => v_request.trace, require => v_request.require,
            tenant => coalesce(v_request.tenant, v_request.tenants ->> (place::integer - 1)))
        from jsonb_array_elements(p_request -> 'instances') with ordinality s (i, place));
    if p_request ? 'replaceable' then  -- how Microsoft's SDKs say it: a list of statuses
        perform dtpg.free_ids(array(select s.instance_id from unnest(v_starts) s), v_request.request_id,
            array(select jsonb_array_elements_text(p_request -> 'replaceable'))::dtpg.status[]);
    end if;
    if v_request.reuse_id_policy = 'terminate' then
        v_keys := dtpg.take_ids_by_force(v_starts);
    else
        v_keys := dtpg.take_ids(v_starts, v_request.reuse_id_policy);
    end if;

    perform dtpg.announce(dtpg.enqueue(v_keys));
    if v_request.start_at <= dtpg.now() + interval '2 seconds' then
        perform dtpg.announce_maintenance();  -- sooner than the next heartbeat would find it
    end if;
end $$;

-- Creates the instances as the policy allows, and returns the keys of those that are new.
create or replace function dtpg.take_ids(p_starts dtpg.start[], p_policy text) returns bigint[]
language plpgsql as $$
declare
    v_keys bigint[];
    v_taken text;
begin
    if p_policy in ('if_finished', 'terminate') then
        perform dtpg.free_ids(array(select s.instance_id from unnest(p_starts) s), p_starts[1].request_id,
            array(select s from unnest(enum_range(null::dtpg.status)) s
                  where p_policy = 'terminate' or dtpg.has_ended(s)));
    end if;
    v_keys := dtpg.create_instances(p_starts);
    if cardinality(v_keys) = cardinality(p_starts) then
        return v_keys;
    end if;
    perform dtpg.flush_on_commit();  -- the start that took the id may not have been flushed yet
    if p_policy is distinct from 'use_existing' then
        -- The same request_id means that this is a retry, and the first try got through.
        select s.instance_id into v_taken from unnest(p_starts) s
        where (select request_id from dtpg._instances where instance_id = s.instance_id)
              is distinct from s.request_id
        limit 1;
        if found then
            raise exception 'An orchestration with the id "%" already exists. Choose another id, or a reuse_id_policy.',
                v_taken using errcode = 'DT409';
        end if;
    end if;
    return v_keys;
end $$;

-- Another start may take an id just after it was found free, and is then replaced in its turn.
-- The failed try is rolled back first: waiting again with its locks held could deadlock.
create or replace function dtpg.take_ids_by_force(p_starts dtpg.start[]) returns bigint[] language plpgsql as $$
begin
    loop
        begin
            return dtpg.take_ids(p_starts, 'terminate');
        exception when sqlstate 'DT409' then
            null;
        end;
    end loop;
end $$;

-- Deletes the instances that have these ids and one of these statuses. A live one is terminated first.
create or replace function dtpg.free_ids(p_ids text[], p_request_id uuid, p_statuses dtpg.status[]) returns void
language plpgsql as $$
declare
    v_old record;
    v_keys bigint[] := '{}';
begin
    perform dtpg.announce(dtpg.limited_cursors());  -- heard after the commit, which may free a slot
    for v_old in
        select key, status from dtpg._instances
        where key = any (array(select key from dtpg._instances where instance_id = any (p_ids)))
          and request_id <> p_request_id and status = any (p_statuses)
        order by key for update
    loop
        if not dtpg.has_ended(v_old.status) then
            perform dtpg.terminate_instance(v_old.key, null, true), dtpg.announce_maintenance();
        end if;
        v_keys := v_keys || v_old.key;
    end loop;
    perform dtpg.delete_instances(v_keys);
end $$;

create or replace function dtpg.start_orchestration(
    name text, input json default null, instance_id text default null, version text default null,
    start_at timestamptz default null, tags jsonb default null, priority integer default 0,
    reuse_id_policy text default 'error', require jsonb default null, tenant text default null
) returns text language plpgsql security definer as $$
begin
    instance_id := coalesce(instance_id, replace(gen_random_uuid()::text, '-', ''));
    perform dtpg.check_instance_id(instance_id), dtpg.check_tags(tags), dtpg.check_time('start_at', start_at);
    perform dtpg.start_many(jsonb_build_object(
        'request_id', gen_random_uuid(), 'name', name, 'version', version, 'priority', priority,
        'tags', tags, 'start_at', start_at, 'reuse_id_policy', reuse_id_policy, 'require', require, 'tenant', tenant,
        'instances', jsonb_build_array(jsonb_build_array(instance_id, dtpg.checked_payload('input', input)))));
    return instance_id;
end $$;
comment on function dtpg.start_orchestration is 'Starts an orchestration, and returns its instance id.';

-- sql/functions/stored_payloads.sql

-- Knows which objects of the payload store are still needed.
--
-- The scheduler copies payloads without looking at them, so triggers count the references in every
-- column that can hold one. A hub gets them when it first uses a store, and no other pays for them.

create or replace function dtpg.payload_columns() returns table (table_name text, columns text[]) language sql immutable as $$
    values ('_instances', array['input', 'output', 'failure', 'custom_status', 'eager.input', 'retry ->> ''input''']),
           ('work_items', '{input, last_failure, heartbeat}'),
           ('history', '{events}'),
           ('inbox', '{payload}'),
           ('sends', '{payload}'),
           ('saved_events', '{payload}'),
           ('start_requests', '{payload, input}'),
           ('promised_events', '{input}'),
           ('_dead_letters', '{payload, failure, input}'),
           ('_schedules', '{input}')
$$;

-- The SQL for the references in a row of that table, as an array that may have nulls.
create or replace function dtpg.references_of(p_table text, p_row text) returns text language sql immutable as $$
    select case when p_table = 'history' then format('dtpg.references_in(%s.events)', p_row)
                else format('array[%s]', string_agg(format('dtpg.if_reference(%s)', case
                    when c = 'eager.input' then format('(%s.eager).input', p_row) else p_row || '.' || c end), ', ')) end
    from dtpg.payload_columns(), unnest(columns) c where table_name = p_table
$$;

-- Adds the triggers of one table, and says whether all have them. With one table to a transaction, it
-- cannot deadlock. Whoever waits behind its lock does so only briefly.
create or replace function dtpg.count_references() returns boolean
language plpgsql security definer as $$
declare
    v_table text := (
        select min(table_name) from dtpg.payload_columns()
        where not exists (select from pg_trigger
                          where tgrelid = format('dtpg.%I', table_name)::regclass and tgname = 'references_on_insert'));
    v_old text := dtpg.references_of(v_table, 'old');
    v_new text := dtpg.references_of(v_table, 'new');
    v_trigger record;
begin
    if v_table is null then
        return true;
    end if;
    perform set_config('lock_timeout', '200ms', true);
    for v_trigger in
        select * from (values ('insert', format('array_remove(%s, null) <> ''{}''', v_new)),
                              ('delete', format('array_remove(%s, null) <> ''{}''', v_old)),
                              ('update', format('%s <> %s', v_old, v_new))) t (event, condition)
    loop
        execute format(
            'create or replace trigger references_on_%1$s after %1$s on dtpg.%2$I for each row when (%3$s) '
            'execute function dtpg.note_references()', v_trigger.event, v_table, v_trigger.condition);
    end loop;
    if v_table = 'work_items' then
        create or replace trigger full_size before insert or update of bytes on dtpg.work_items
        -- An instance's item has no payload of its own, only a size. This is the range of a reference's.
        for each row when (new.task = 0 and new.bytes between 50 and 200
                           or coalesce(dtpg.if_reference(new.input), dtpg.if_reference(new.heartbeat)) is not null)
        execute function dtpg.count_full_size();
    end if;
    return false;
end $$;

-- So that a claim counts a stored payload against the worker's budget.
create or replace function dtpg.count_full_size() returns trigger language plpgsql as $$
begin
    new.bytes := case when new.task <> 0 then dtpg.full_size(new.input) + dtpg.full_size(new.heartbeat) else (
        select dtpg.full_size(case when kind = 'entity' then output else input end)
        from dtpg._instances where key = new.key) end;
    return new;
end $$;

-- Records the references that a changed row has gained and lost.
create or replace function dtpg.note_references() returns trigger language plpgsql as $$
declare
    v_old text[];
    v_new text[];
    v_change record;
begin
    execute format('select case when $3 <> ''INSERT'' then %s end, case when $3 <> ''DELETE'' then %s end',
                   dtpg.references_of(tg_table_name, '($1)'), dtpg.references_of(tg_table_name, '($2)'))
    into v_old, v_new using old, new, tg_op;
    for v_change in
        select dtpg.part_of_reference(reference, 1) as name, dtpg.part_of_reference(reference, 2)::bigint as lease,
               sum(change) as change
        from (select unnest(v_old), -1 union all select unnest(v_new), 1) r (reference, change)
        where reference is not null group by reference having sum(change) <> 0
    loop
        if v_change.change > 0 then
            perform dtpg.hold_payload(v_change.name, v_change.lease);
        end if;
        insert into dtpg.reference_changes (name, lease, change) values (v_change.name, v_change.lease, v_change.change);
    end loop;
    return null;
end $$;

-- Names share these advisory locks, since the server has room for only a few thousand.
create or replace function dtpg.payload_lock(p_name text) returns integer
language sql immutable as 'select hashtext(p_name collate "C") & 255';

create or replace function dtpg.microseconds(p_moment timestamptz) returns bigint
language sql stable as 'select (extract(epoch from p_moment) * 1000000)::bigint';

-- Keeps the object until this transaction ends, however long that takes, or refuses the reference.
create or replace function dtpg.hold_payload(p_name text, p_lease bigint) returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock_shared(hashtext('dtpg payloads'), dtpg.payload_lock(p_name));
    -- A caller's snapshot may be older than the object, and then its lease must vouch for it.
    if current_setting('transaction_isolation') <> 'read committed' and p_lease > dtpg.microseconds(dtpg.now()) then
        return;
    end if;
    if not exists (select from dtpg.stored_payloads where name = p_name and delete_at is null) then
        raise exception 'The payload was uploaded so long ago that it has been collected. Send it again.'
            using errcode = 'DT423';
    end if;
end $$;

create or replace function dtpg.lease_payload(p_name text) returns bigint language sql as $$
    insert into dtpg.payload_leases (name, ends)
    values (p_name, dtpg.microseconds(dtpg.now() + interval '1 hour')) returning ends
$$;

-- Returns the object that has this digest, with a lease. If there is none, returns the name to upload to.
-- The store lacks the object p_lost, which is therefore offered to no other writer.
create or replace function dtpg.reserve_payload(p_digest text, p_location text, p_lost text, out name text, out lease bigint)
language plpgsql security definer as $$
begin
    update dtpg.stored_payloads s set digest = '' where s.name = p_lost;
    select s.name into name from dtpg.stored_payloads s
    where digest = p_digest and delete_at is null and is_uploaded and location = p_location
    limit 1 for key share skip locked;
    if found then
        lease := dtpg.lease_payload(name);
        return;
    end if;
    name := replace(gen_random_uuid()::text, '-', '');
    insert into dtpg.stored_payloads (name, digest, location) values (name, p_digest, p_location);
    perform dtpg.lease_payload(name);
end $$;

-- If so, a missing folder is a volume that is away, and must not be made anew.
create or replace function dtpg.has_payloads_in(p_location text) returns boolean language plpgsql stable security definer as $$
begin
    return exists (select from dtpg.stored_payloads where location = p_location and is_uploaded and delete_at is null);
end $$;

-- After an upload. Returns the lease for its reference, or null if the upload was given up on.
create or replace function dtpg.confirm_payload(p_name text) returns bigint language plpgsql security definer as $$
begin
    update dtpg.stored_payloads set is_uploaded = true where name = p_name and delete_at is null;
    if not found then
        return null;
    end if;
    delete from dtpg.payload_leases where name = p_name;
    return dtpg.lease_payload(p_name);
end $$;

-- Ends the leases of references that have committed or never will: [[name, lease], ...].
create or replace function dtpg.release_payloads(p_references jsonb) returns void language plpgsql security definer as $$
begin
    delete from dtpg.payload_leases where ctid = any (array(
        select l.ctid from jsonb_array_elements(p_references) r, lateral (
            select ctid from dtpg.payload_leases where name = r ->> 0 and ends = (r -> 1)::bigint
            for update skip locked) l));
end $$;

-- Adds changes to the counts. A reference that has committed no longer needs its lease.
create or replace function dtpg.apply_reference_changes() returns void language plpgsql as $$
declare
    v_references jsonb;
begin
    with applied as (
        delete from dtpg.reference_changes where ctid = any (array(select ctid from dtpg.reference_changes limit 100000))
        returning name, lease, change),
    counted as (
        update dtpg.stored_payloads s set reference_count = reference_count + a.change
        from (select name, sum(change) as change from applied group by name) a
        where s.name between a.name and a.name)  -- unlike `=`, this can only be planned as a probe
    select jsonb_agg(distinct jsonb_build_array(name, lease)) into v_references from applied;
    perform dtpg.release_payloads(v_references);
end $$;

-- Whether something that its count does not show yet may refer to the object.
create or replace function dtpg.may_be_needed(p_name text) returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg.reference_changes where name = p_name)
        or exists (select from dtpg.payload_leases where name = p_name and ends > dtpg.microseconds(dtpg.now()));
end $$;

-- Some objects for the caller to delete. It then calls dtpg.forget_payloads.
create or replace function dtpg.unwanted_payloads() returns table (object_name text, object_location text)
language plpgsql security definer as $$
declare
    v_names text[];
begin
    perform pg_advisory_xact_lock(hashtext('dtpg collecting'), 0);
    perform dtpg.apply_reference_changes();
    v_names := array(
        select name from dtpg.stored_payloads
        where reference_count <= 0 and delete_at is null and case when not dtpg.may_be_needed(name)
            then pg_try_advisory_xact_lock(hashtext('dtpg payloads'), dtpg.payload_lock(name)) end
        order by created_at limit 100 for update skip locked);
    -- Again, now that no writer is under way.
    update dtpg.stored_payloads set delete_at = dtpg.now() where name = any (v_names) and not dtpg.may_be_needed(name);
    return query
    select name::text collate "default", location from dtpg.stored_payloads
    where delete_at <= dtpg.now() order by delete_at limit 100;
end $$;

-- p_elsewhere were not in the caller's store, and are left to another. An upload that was never
-- confirmed may yet arrive, so its object is deleted again each hour for two days.
create or replace function dtpg.forget_payloads(p_deleted jsonb, p_elsewhere jsonb) returns void
language plpgsql security definer as $$
declare
    v_names text[] := array(select jsonb_array_elements_text(p_deleted || p_elsewhere));
begin
    perform pg_advisory_xact_lock(hashtext('dtpg collecting'), 0);
    delete from dtpg.payload_leases where name = any (v_names);
    delete from dtpg.stored_payloads
    where name = any (v_names) and delete_at is not null and p_deleted ? name
      and (is_uploaded or created_at < dtpg.now() - interval '2 days');
    update dtpg.stored_payloads set delete_at = dtpg.now() + interval '1 hour'
    where name = any (v_names) and delete_at is not null;
end $$;

-- Objects that were left to the store at p_location need not wait their hour for a caller that has it.
create or replace function dtpg.resume_deletions(p_location text) returns void language plpgsql security definer as $$
begin
    update dtpg.stored_payloads set delete_at = dtpg.now() where ctid = any (array(
        select ctid from dtpg.stored_payloads where delete_at > dtpg.now() and is_uploaded and location = p_location
        for update skip locked));
end $$;

-- Whether objects that nothing refers to are left to another process. p_collected is the store that
-- the caller has just cleared of them, if any. Those that have become unwanted since then do not count.
create or replace function dtpg.has_undeleted_payloads(p_collected text) returns boolean language plpgsql security definer as $$
begin
    if p_collected is null and exists (select from dtpg.stored_payloads) then
        perform pg_advisory_xact_lock(hashtext('dtpg collecting'), 0);
        perform dtpg.apply_reference_changes();
        if exists (select from dtpg.stored_payloads
                   where reference_count <= 0 and delete_at is null and is_uploaded and not dtpg.may_be_needed(name)) then
            return true;
        end if;
    end if;
    return exists (select from dtpg.stored_payloads
                   where delete_at is not null and is_uploaded and location is distinct from p_collected);
end $$;

-- sql/functions/stuck.sql

-- Only a worker can know which of its slots are held by code that it cannot stop, so it reports them.

-- Replaces the worker's last report. p_stuck is a list of `Stuck` of dtpg/store/attempts.py.
create or replace function dtpg.report_stuck(p_worker_id integer, p_stuck jsonb) returns void
language plpgsql security definer as $$
begin
    delete from dtpg.stuck_work where worker_id = p_worker_id;
    insert into dtpg.stuck_work (worker_id, kind, since, name, version, instance_id, reason)
    select l.worker_id, s.kind, dtpg.now() - make_interval(secs => s.seconds), s.name, s.version,
           s.instance_id, s.reason
    from (select worker_id from dtpg._workers where worker_id = p_worker_id for key share) l,
         jsonb_to_recordset(p_stuck)
             s (kind dtpg.kind, name text, version text, instance_id text, reason text, seconds float8);
end $$;

-- For `dtpg doctor`: the hundred oldest groups of stuck code, each with its oldest instance.
create or replace function dtpg.stuck_routes() returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(g), '[]') from (
            select s.kind, s.name, s.version, s.reason, l.name as worker, count(*) as count,
                   min(s.since) as since, (array_agg(s.instance_id order by s.since))[1] as instance_id
            from dtpg.stuck_work s join dtpg._workers l using (worker_id)
            where dtpg.is_live(l.seen_at)
            group by s.kind, s.name, s.version, s.reason, l.name
            order by min(s.since) limit 100) g);
end $$;

-- sql/functions/tenant_backlog.sql

-- What waits for each tenant, and how much of it the tenants' limits allow.

-- Of a name's waiting work that limits apply to, how much its tenants have room for. It reads up to p_cap
-- items, or all for null. A null p_label_sets counts the work of every requirement.
create or replace function dtpg.count_within_tenant_limits(
    p_kind dtpg.kind, p_name text, p_versions jsonb, p_cap bigint, p_label_sets jsonb[] default null
) returns bigint language plpgsql stable as $$
declare
    -- Only these can have room for held work.
    v_due text[] := array(select distinct tenant from (
        select tenant from dtpg.promotions where due_at <= dtpg.now() and name = p_name and kind = p_kind
        limit p_cap) p);
    v_room jsonb := dtpg.room_by_tenant(p_kind, p_name, v_due);
    v_waiting jsonb;
begin
    select jsonb_object_agg(tenant, count) into v_waiting from (
        select tenant, count(*) from (
            select tenant from (
                select version, require, coalesce(tenant, '') as tenant from dtpg.work
                where kind = p_kind and name = p_name and worker_id is null and dtpg.is_gated(history)
                union all
                select q.version, q.require, t.tenant from dtpg.queues q, unnest(v_due) t (tenant),
                lateral (select from dtpg.held_items(q.id, t.tenant) limit (v_room -> t.tenant)::integer) h
                where q.name = p_name and q.kind = p_kind) w
            where dtpg.covers(p_versions, version)
              and (require = '{}' or p_label_sets is null or dtpg.any_meets(p_label_sets, require))
            limit p_cap) w
        group by tenant) t;
    v_room := dtpg.room_by_tenant(p_kind, p_name, array(select jsonb_object_keys(v_waiting)));
    return (select coalesce(sum(least(value::bigint, (v_room -> key)::bigint)), 0) from jsonb_each(v_waiting));
end $$;

create or replace function dtpg.is_tenant_full(p_kind dtpg.kind, p_name text, p_tenant text) returns boolean
language plpgsql stable as $$
begin
    if not dtpg.has_tenant_limits(p_kind, p_name) then
        return false;
    end if;
    p_tenant := coalesce(p_tenant, '');
    return coalesce(dtpg.room_by_tenant(p_kind, p_name, array[p_tenant]) -> p_tenant = '0', false);
end $$;

create or replace function dtpg.read_tenant_backlog() returns table (
    tenant text, kind text, name text, pending bigint, running bigint, limited bigint, oldest_pending_at timestamptz
) language sql stable security definer as $$
    with counted as materialized (
        select kind, name, coalesce(tenant, '') as tenant, count(*) filter (where not is_running) as pending,
               count(*) filter (where is_running) as running,
               count(*) filter (where not is_running and dtpg.is_gated(history)) as gated,
               min(since) filter (where not is_running) as since
        from (select kind, name, tenant, history, since, coalesce(worker_id = any (array(
                         select worker_id from dtpg._workers where dtpg.is_live(seen_at))), false) as is_running
              from dtpg.work where kind <> 'entity'
              union all
              select q.kind, q.name, w.tenant, q.history, w.ready_at, false
              from dtpg.queues q, lateral (select * from dtpg.all_held_items(q.id) offset 0) w) w
        group by 1, 2, 3),
    rooms as materialized (
        select kind, name, array_agg(c) as tenants, case when dtpg.has_tenant_limits(kind, name)
                   then dtpg.room_by_tenant(kind, name, array_agg(tenant)) end as room
        from (select kind, name, tenant, jsonb_build_object(
                  'tenant', tenant, 'pending', pending, 'running', running, 'gated', gated, 'since', since) as c
              from counted) c
        group by kind, name)
    select nullif(c.tenant, ''), r.kind::text, r.name, c.pending, c.running,
           greatest(0, c.gated - (r.room -> c.tenant)::bigint), c.since
    from (select kind, name, tenants, room || '{}' as room from rooms offset 0) r, unnest(r.tenants) one,
    jsonb_to_record(one) c (tenant text, pending bigint, running bigint, gated bigint, since timestamptz)
$$;

-- For `dtpg doctor`: the limits of 0 that hold work back.
create or replace function dtpg.paused_tenants() returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(p), '[]') from (
            select l.kind, l.name, '' as version, case when not l.is_default then l.tenant end as tenant, w.*
            from dtpg._tenant_limits l, lateral (
                select count(*) as pending, min(ready_at) as since from (
                    select w.ready_at from unnest(dtpg.queues_with_held_items(l.kind, l.name)) id, lateral (
                        (select ready_at from dtpg.work_items where not l.is_default and queue_id = id
                           and tenant = l.tenant and worker_id is null and position < 0 order by position)
                        union all
                        select ready_at from (select * from dtpg.all_held_items(id) limit dtpg.diagnosis_cap()) h
                        where l.is_default and (select is_default from dtpg.limit_for(l.kind, l.name, h.tenant))) w
                    limit dtpg.diagnosis_cap()) w) w
            where l.concurrency = 0 and w.pending > 0 limit 100) p);
end $$;

-- As dtpg.limit_deadlocks, for the slots of one tenant.
create or replace function dtpg.tenant_deadlocks(p_before timestamptz) returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(d), '[]') from (
            select a.name, a.tenant
            from (select * from dtpg.admitted where tenant is not null limit dtpg.diagnosis_cap()) a,
            dtpg.limit_for('orchestration', a.name, a.tenant) l, lateral (
                select bool_or(status = 'pending' and created_at <= p_before) as is_held_back from (
                    select name, tenant, status, created_at from dtpg._instances where parent_key = a.key limit 100) c
                where name = a.name and coalesce(tenant, '') = a.tenant and not dtpg.has_ended(status)) c
            where dtpg.is_unfinished(a.key) and c.is_held_back is not null
            group by a.name, a.tenant, l.concurrency
            having l.concurrency > 0 and count(*) >= l.concurrency and bool_or(c.is_held_back)
            limit 20) d);
end $$;

-- sql/functions/tenant_limits.sql

-- Limits for each tenant of a name. As in limits.sql, a slot is a claimed item or a live instance. Only the
-- claim enforces them, under the name's lock. promotion.sql keeps what they hold back out of its way.
-- Here '' stands for the work that has no tenant.

create or replace function dtpg.tenant_limits_of(p_kind dtpg.kind, p_name text) returns setof dtpg._tenant_limits
language sql stable as $$ select * from dtpg._tenant_limits where name = p_name and kind = p_kind $$;

create or replace function dtpg.has_tenant_limits(p_kind dtpg.kind, p_name text) returns boolean language plpgsql stable as $$
begin
    return exists (select from dtpg.tenant_limits_of(p_kind, p_name));
end $$;

-- A tenant's own, or else the default.
create or replace function dtpg.limit_for(p_kind dtpg.kind, p_name text, p_tenant text) returns setof dtpg._tenant_limits
language sql stable as $$
    (select * from dtpg.tenant_limits_of(p_kind, p_name) where is_default = false and tenant = p_tenant)
    union all
    (select * from dtpg.tenant_limits_of(p_kind, p_name) where is_default = true and tenant = '')
    limit 1
$$;

create or replace function dtpg.tenant_lock_of(p_kind dtpg.kind, p_name text) returns integer
language sql stable as $$ select hashtext(p_kind::text || ':' || p_name collate "C") $$;

-- One lock covers all tenants of a name, for the rest of the transaction. False if another has it.
create or replace function dtpg.try_to_lock_tenants(p_kind dtpg.kind, p_name text) returns boolean language sql as $$
    select pg_try_advisory_xact_lock(hashtext('dtpg tenants'), dtpg.tenant_lock_of(p_kind, p_name))
$$;

-- For a change of a limit. It waits for a claim under way, since the change must see what that one holds back.
create or replace function dtpg.lock_tenant_limits(p_kind dtpg.kind, p_name text) returns void language plpgsql as $$
begin
    perform pg_advisory_xact_lock(hashtext('dtpg limits'), 0);
    perform pg_advisory_xact_lock(hashtext('dtpg tenants'), dtpg.tenant_lock_of(p_kind, p_name));
end $$;

-- {tenant: slots in use} for at least these tenants, or for all if that is null.
create or replace function dtpg.slots_by_tenant(p_kind dtpg.kind, p_name text, p_tenants text[]) returns jsonb
language plpgsql stable as $$
begin
    if p_kind <> 'orchestration' then
        return (select jsonb_object_agg(tenant, count) from (
            select coalesce(tenant, '') as tenant, count(*) from dtpg.work_items
            where worker_id is not null and queue_id = any (array(
                select id from dtpg.queues where name = p_name and kind = p_kind))
            group by 1) t);
    end if;
    return (select jsonb_object_agg(tenant, count) from (
        select a.tenant, count(*)
        from (select a.* from (select distinct unnest(p_tenants)) t (tenant),
              lateral (select * from dtpg.admitted where name = p_name and tenant = t.tenant offset 0) a
              union all
              select * from dtpg.admitted where p_tenants is null and name = p_name and tenant is not null) a,
        lateral (select status, sdk from dtpg._instances where key = a.key offset 0) o
        where dtpg.takes_slot(a.key, a.reserved_by, o.status, o.sdk) group by 1) t);
end $$;

-- How many claims the limit's last window holds, and when the first of them leaves it.
create or replace function dtpg.window_of(p_limit dtpg._tenant_limits, p_tenant text)
returns table (claims bigint, opens_at timestamptz) language sql stable as $$
    select (select total from dtpg.tenant_claims
            where tenant = p_tenant and name = c.name and kind = c.kind order by at desc limit 1) - c.total_before,
           c.at + (p_limit).per
    from dtpg.tenant_claims c
    where (p_limit).rate is not null and tenant = p_tenant and name = (p_limit).name and kind = (p_limit).kind
      and at > dtpg.now() - (p_limit).per
    order by at limit 1
$$;

-- {tenant: how many more claims it may have now}. Those with no limit are left out.
create or replace function dtpg.room_by_tenant(p_kind dtpg.kind, p_name text, p_tenants text[]) returns jsonb
language plpgsql stable as $$
declare
    v_in_use jsonb := dtpg.slots_by_tenant(p_kind, p_name, p_tenants);
begin
    return (select coalesce(jsonb_object_agg(t.tenant, greatest(0, least(
                l.concurrency - coalesce((v_in_use -> t.tenant)::integer, 0), l.rate - coalesce(w.claims, 0)))), '{}')
            from (select distinct unnest(p_tenants)) t (tenant), dtpg.limit_for(p_kind, p_name, t.tenant) l
            left join dtpg.window_of(l, t.tenant) w on true);
end $$;

-- As dtpg.claim_from. What it meets of a tenant that has no room is held, so that no claim meets it again.
create or replace function dtpg.claim_within_tenant_limits(
    p_worker_id integer, p_token bigint, p_queue dtpg.queues, p_cursor dtpg.queue_cursor,
    p_slots integer, p_bytes bigint, p_largest integer
) returns dtpg.claimed language plpgsql as $$
declare
    v_widest_search constant integer := 1000;
    v_most integer := p_slots;  -- how many items to look at
    v_items tid[];
    v_tenants text[];
    v_seen_to bigint;
    v_may_have_more boolean;
    v_room jsonb;
    v_split record;
    v_claim dtpg.claimed := dtpg.nothing_claimed(p_cursor.position);
    v_turned_away text[];
begin
    if not dtpg.try_to_lock_tenants(p_queue.kind, p_queue.name) then
        return v_claim;  -- to be asked for again
    end if;
    loop
        select array_agg(ctid), array_agg(coalesce(tenant, '')), max(position) into v_items, v_tenants, v_seen_to
        from (select ctid, tenant, position from dtpg.work_items
              where queue_id = p_queue.id and worker_id is null and position >= p_cursor.position
                and dtpg.is_claimable(key, task, due_at, bytes, p_largest)
              order by position limit v_most
              for update skip locked) w;
        if v_items is null then
            v_claim.resume_at := null;
            exit;
        end if;
        v_room := dtpg.room_by_tenant(p_queue.kind, p_queue.name, v_tenants);
        select coalesce(array_agg(item order by place) filter (where has_room), '{}') as allowed,
               array_agg(tenant order by place) filter (where has_room) as allowed_tenants,
               array_agg(item) filter (where not has_room) as refused,
               array_agg(tenant) filter (where not has_room) as refused_tenants
        into v_split
        from (select *, coalesce(row_number() over (partition by tenant collate "C" order by place)
                                 <= (v_room -> tenant)::integer, true) as has_room
              from unnest(v_items, v_tenants) with ordinality w (item, tenant, place)) w;
        if v_split.refused is not null then
            perform dtpg.hold_items(v_split.refused);
            v_turned_away := v_turned_away || v_split.refused_tenants;
        end if;

        v_may_have_more := cardinality(v_items) = v_most;
        if cardinality(v_split.allowed) < p_slots and v_may_have_more and v_most < v_widest_search then
            v_most := v_most * 4;
            continue;
        end if;
        v_claim := dtpg.claim_from(p_worker_id, p_token, p_cursor, least(p_slots, cardinality(v_split.allowed)),
                                   p_bytes, p_largest, p_only => v_split.allowed);
        if cardinality(v_claim.keys) = cardinality(v_split.allowed) then
            v_claim.resume_at := case when v_may_have_more then v_seen_to end;
        elsif v_claim.last_position is not null then
            v_claim.resume_at := v_claim.last_position;
        end if;
        v_tenants := v_split.allowed_tenants[:cardinality(v_claim.keys)];
        exit;
    end loop;
    perform dtpg.charge_tenants(p_queue, v_tenants, v_turned_away);
    return v_claim;
end $$;

-- Charges a claim to the rate of each tenant in p_claimed. A tenant with a rate and held work gets another
-- look when its window next has more room.
create or replace function dtpg.charge_tenants(p_queue dtpg.queues, p_claimed text[], p_turned_away text[]) returns void
language plpgsql as $$
declare
    v_now timestamptz := dtpg.time_of_claim();
    v_charged text[];
begin
    with charged as (
        insert into dtpg.tenant_claims (kind, name, tenant, at, expires_at, total_before, total)
        select l.kind, l.name, t.tenant, greatest(v_now, c.at + interval '1 microsecond'), v_now + l.per,
               coalesce(c.total, 0), coalesce(c.total, 0) + t.count
        from (select tenant, count(*) from unnest(p_claimed) tenant group by 1) t,
        dtpg.limit_for(p_queue.kind, p_queue.name, t.tenant) l
        left join lateral (select at, total from dtpg.tenant_claims
                           where l.rate is not null and tenant = t.tenant and name = l.name and kind = l.kind
                           order by at desc limit 1) c on true
        where l.rate is not null
        returning tenant)
    select array_agg(tenant) into v_charged from charged;
    if v_charged is not null or p_turned_away is not null then
        perform dtpg.await_windows(p_queue.kind, p_queue.name, array(
            select tenant from (select distinct unnest(v_charged || p_turned_away)) t (tenant)
            where exists (select from dtpg.held_items(p_queue.id, t.tenant) offset 0)));
    end if;
end $$;

-- A null p_limit.tenant sets the default.
create or replace function dtpg.set_tenant_limit(p_limit dtpg._tenant_limits) returns void language plpgsql as $$
declare
    v_is_first boolean := not dtpg.has_tenant_limits(p_limit.kind, p_limit.name);
begin
    -- Only the first holds up the workers. That may take several tries, so it comes before the lock.
    if v_is_first then
        perform dtpg.begin_counting(p_limit.kind, p_limit.name);
    end if;
    perform dtpg.lock_tenant_limits(p_limit.kind, p_limit.name);
    if not dtpg.has_tenant_limits(p_limit.kind, p_limit.name) then
        perform dtpg.begin_counting(p_limit.kind, p_limit.name) where not v_is_first;  -- the last has just gone
        update dtpg.admitted set tenant = coalesce(dtpg.tenant_of(key), '')
        where p_limit.kind = 'orchestration' and name = p_limit.name;
    end if;
    insert into dtpg._tenant_limits (kind, name, is_default, tenant, concurrency, rate, per)
    values (p_limit.kind, p_limit.name, p_limit.tenant is null, coalesce(p_limit.tenant, ''),
            p_limit.concurrency, p_limit.rate, p_limit.per)
    on conflict (name, kind, is_default, tenant) do update
    set concurrency = excluded.concurrency, rate = excluded.rate, per = excluded.per;
    perform dtpg.add_round(q.id, r.served_to, r.furthest) from dtpg.queues q, dtpg.latest_round(q.id) r
    where q.name = p_limit.name and q.kind = p_limit.kind and not r.has_limits;
    perform dtpg.reconsider(p_limit.kind, p_limit.name, p_limit.tenant);
end $$;

create or replace function dtpg.remove_tenant_limit(p_kind dtpg.kind, p_name text, p_tenant text) returns void
language plpgsql as $$
begin
    perform dtpg.lock_tenant_limits(p_kind, p_name);
    delete from dtpg._tenant_limits
    where name = p_name and kind = p_kind and is_default = (p_tenant is null) and tenant = coalesce(p_tenant, '');
    perform dtpg.stop_counting(p_kind, p_name);
    perform dtpg.reconsider(p_kind, p_name, p_tenant);
end $$;

-- For a rewind, as dtpg.name_without_slots. Returns the name in which a tenant has too few.
create or replace function dtpg.name_without_tenant_slots(p_names text[], p_keys bigint[]) returns text
language plpgsql as $$
begin
    perform pg_advisory_xact_lock(hashtext('dtpg tenants'), lock) from (
        select distinct dtpg.tenant_lock_of('orchestration', name) as lock from unnest(p_names) name
        where dtpg.has_tenant_limits('orchestration', name) order by 1) l;
    return (select min(r.name)
            from (select name, coalesce(dtpg.tenant_of(key), '') as tenant, count(*)
                  from unnest(p_names, p_keys) r (name, key) group by 1, 2) r,
            dtpg.limit_for('orchestration', r.name, r.tenant) l
            where r.count + coalesce((dtpg.slots_by_tenant(l.kind, l.name, array[r.tenant]) -> r.tenant)::integer, 0)
                  > l.concurrency);
end $$;

-- For the view `limits`. A default's slots in use are those of the busiest tenant that it applies to.
create or replace function dtpg.read_tenant_limits() returns table (
    kind text, name text, concurrency integer, rate integer, per interval, in_use bigint, tenant text
) language sql stable security definer as $$
    select l.kind::text, l.name, l.concurrency, l.rate, l.per, coalesce(case
               when l.is_default then (select max(u.value::bigint) from jsonb_each(n.in_use) u
                                       where (select is_default from dtpg.limit_for(l.kind, l.name, u.key)))
               else (n.in_use -> l.tenant)::bigint end, 0),
           case when not l.is_default then l.tenant end
    from (select kind, name, dtpg.slots_by_tenant(kind, name, null) as in_use
          from dtpg._tenant_limits group by name, kind offset 0) n,
    lateral (select * from dtpg.tenant_limits_of(n.kind, n.name) offset 0) l
$$;

-- sql/functions/ticks.sql

-- When a schedule ticks. Cron expressions arrive parsed, and follow Debian's cron.

create or replace function dtpg.is_cron_day(p_fields jsonb, p_day date) returns boolean language plpgsql immutable as $$
declare
    v_day integer := date_part('day', p_day);
    v_weekday integer := date_part('dow', p_day);
    v_days_left integer := (date_trunc('month', p_day::timestamp) + interval '1 month')::date - p_day - 1;
    v_by_day boolean := p_fields -> 'days' ?| array[
        v_day::text,
        case when v_days_left = 0 then 'L' end,
        case when v_weekday between 1 and 5 and (v_days_left = 0 or v_weekday = 5 and v_days_left <= 2)
             then 'LW' end];
    v_by_weekday boolean := p_fields -> 'weekdays' ?| array[
        v_weekday::text, v_weekday || '#' || (v_day + 6) / 7,
        case when v_days_left < 7 then v_weekday || 'L' end];
begin
    return p_fields -> 'months' @> to_jsonb(date_part('month', p_day)::integer)
       and case when (p_fields -> 'needs_both')::boolean then v_by_day and v_by_weekday
                else v_by_day or v_by_weekday end;
end $$;

-- The moments at which a wall-clock time ticks. A fixed time ticks once on every day: the first
-- time if the clocks repeat it, and at the change if they skip it. Others follow real time.
create or replace function dtpg.moments_of(p_wall timestamp, p_zone text, p_is_fixed boolean)
returns setof timestamptz language plpgsql stable as $$
declare
    v_usual timestamptz := p_wall at time zone p_zone;  -- of two, the second
    v_day_before timestamptz := v_usual - interval '24 hours';
    v_first timestamptz := v_day_before + make_interval(
        secs => date_part('epoch', p_wall - (v_day_before at time zone p_zone)));
begin
    if v_first < v_usual and v_first at time zone p_zone = p_wall then
        return next v_first;
        if not p_is_fixed then
            return next v_usual;
        end if;
    elsif v_usual at time zone p_zone = p_wall then
        return next v_usual;
    elsif p_is_fixed then
        return next (select min(t) from generate_series(v_day_before, v_usual, interval '1 minute') t
                     where t at time zone p_zone >= p_wall);
    end if;
end $$;

-- With p_step 1, the first tick after p_from. With -1, the last one up to it.
create or replace function dtpg.tick_from(p_schedule dtpg._schedules, p_from timestamptz, p_step integer)
returns timestamptz language plpgsql stable as $$
declare
    -- Near a change of the clocks, wall time and real time may be out of order by this much.
    v_slack interval := make_interval(secs => abs(date_part('epoch',
        ((p_from + interval '12 hours') at time zone p_schedule.timezone)
        - ((p_from - interval '12 hours') at time zone p_schedule.timezone)) - 86400));
    v_wall timestamp := (p_from at time zone p_schedule.timezone) - v_slack * p_step;
    v_first_hour timestamp;
    v_every numeric := extract(epoch from p_schedule.every);
    v_day date;
    v_hour integer;
    v_tick timestamptz;
begin
    if v_every is not null then
        return p_schedule.anchor + make_interval(secs => v_every
            * (floor(extract(epoch from p_from - p_schedule.anchor) / v_every) + (p_step > 0)::integer));
    end if;
    for v_days in 0 .. 366 * 41 loop  -- by then, any date has fallen on any weekday
        v_day := v_wall::date + v_days * p_step;
        continue when not dtpg.is_cron_day(p_schedule.fields, v_day);
        for v_hour in
            select h::integer from jsonb_array_elements(p_schedule.fields -> 'hours') h
            where v_days > 0 or (h::integer - date_part('hour', v_wall)) * p_step >= 0
            order by h::integer * p_step
        loop
            if (v_day + make_time(v_hour, 0, 0) - v_first_hour) * p_step > v_slack then
                return v_tick;
            end if;
            select case when p_step > 0 then least(v_tick, min(t)) else greatest(v_tick, max(t)) end
            into v_tick
            from jsonb_array_elements(p_schedule.fields -> 'minutes') m,
            dtpg.moments_of(v_day + make_time(v_hour, m::integer, 0), p_schedule.timezone,
                            (p_schedule.fields -> 'is_fixed')::boolean) t
            where (t > p_from) = (p_step > 0);
            if v_tick is not null and v_slack = '0' then
                return v_tick;
            elsif v_tick is not null then
                v_first_hour := coalesce(v_first_hour, v_day + make_time(v_hour, 0, 0));
            end if;
        end loop;
    end loop;
    return v_tick;
end $$;

-- The first tick after that moment that lies within the schedule's own start and end.
create or replace function dtpg.next_tick(p_schedule dtpg._schedules, p_after timestamptz) returns timestamptz
language plpgsql stable as $$
declare
    v_tick timestamptz := dtpg.tick_from(
        p_schedule, greatest(p_after, p_schedule.start_at - interval '1 microsecond'), 1);
begin
    return case when coalesce(v_tick <= p_schedule.end_at, true) then v_tick end;
end $$;

-- sql/functions/transactional.sql

-- A transactional activity runs in a transaction of its own, which holds nothing of dtpg's until
-- its last statement. That records the result, so the two commit together or not at all.

-- The transaction opens a cursor WITH HOLD on this, which a commit must run. So user code that
-- commits by itself fails instead, and nothing that it wrote stays. The last statement closes it.
create or replace function dtpg.refuse_commit() returns boolean language plpgsql security definer as $$
begin
    raise exception 'A transactional activity must not commit: dtpg commits its writes with its result.'
        using errcode = 'DT425';
end $$;

create or replace function dtpg.complete_in_transaction(p_worker_id integer, p_report jsonb) returns void
language plpgsql security definer as $$
begin
    perform set_config('dtpg.will_promote', 'on', true);  -- the worker's next call relays the result, and does
    perform dtpg.note_leaving_items(
        (p_report -> 'key')::bigint, (p_report -> 'execution')::integer, (p_report -> 'task')::integer);
    with finished as (
        delete from dtpg.work_items w
        where w.key = (p_report -> 'key')::bigint and w.execution = (p_report -> 'execution')::integer
          and w.task = (p_report -> 'task')::integer and w.task <> 0
          and w.token = (p_report -> 'token')::bigint and w.worker_id is not distinct from p_worker_id
        returning key, execution, task, attempt, ready_at)
    insert into dtpg.sends
        (target_id, target_key, type, execution, task, payload, worker_id, worker, attempt, started_at)
    select (select instance_id from dtpg._instances where key = f.key), f.key, 'completed',
           f.execution, f.task, p_report ->> 'payload', p_worker_id,
           (select name from dtpg._workers where worker_id = p_worker_id), f.attempt, f.ready_at
    from finished f;
    if not found then
        raise exception 'The activity is no longer this worker''s.' using errcode = 'DT419';
    end if;
end $$;

-- sql/functions/turns.sql

-- Commits turns of orchestrations and entities, whose instances the caller has locked.
--
-- A turn counts only if the worker still holds its item and every result that it folded in, which
-- is an activity's result that went straight into the turn and never through the inbox. p_folded
-- has those that have work items. Nor does a turn count if it has missed an event: see events.sql.
create or replace function dtpg.commit_turns(
    p_worker dtpg._workers, p_token bigint, p_turns dtpg.turn[], p_folded dtpg.report[], p_looked jsonb
) returns dtpg.turns_outcome language plpgsql as $$
declare
    v_stale bigint[] := '{}';
    v_folded_items tid[];
    v_done record;
    v_has_sends boolean;
    v_outcome dtpg.turns_outcome;
begin
    if p_folded is not null then
        v_folded_items := array(select item from dtpg.valid_claims(p_worker.worker_id, p_folded));
        if cardinality(v_folded_items) < cardinality(p_folded) then
            v_stale := array(select key from unnest(p_folded)
                             except all select key from dtpg.valid_claims(p_worker.worker_id, p_folded));
        end if;
    end if;
    if p_looked is not null then
        v_stale := v_stale || dtpg.turns_that_missed_events(p_worker.worker_id, p_looked);
    end if;

    -- Rows are found by a probe of their own and changed by ctid. A plain join would leave the
    -- planner free to scan a table that was empty when the plan was made.
    with moved as (
        update dtpg._instances i
        set status = coalesce(t.status, 'running'), sdk = p_worker.sdk,
            turns = i.turns + (t.events is not null)::integer,
            -- A locked entity skips other senders' messages, and must come back to them.
            read_to = greatest(i.read_to, case when i.locked_by is null then t.read_to end),
            output = t.output, failure = t.failure, rewind = t.rewind,
            custom_status = nullif(coalesce(t.custom_status, i.custom_status), 'null'),
            awaited_events = t.awaited_events, unread_events = t.unread_events,
            eager = was.next_eager, eager_token = case when (was.next_eager).eager then p_token end,
            eager_worker_id = case when (was.next_eager).eager then p_worker.worker_id end,
            rejected_endings = null, senders_wait_until = null, stalled_reason = null, updated_at = dtpg.now()
        from unnest(p_turns) t,
        lateral (select ctid, worker_id, token from dtpg.work_items
                 where key = t.key and execution = 0 and task = 0 offset 0) own,
        lateral (select ctid, turns, status, read_to,
                        case when t.sticky and t.actions is null and cardinality(t.calls) = 1
                                  and dtpg.needs_no_item(p_worker, t.calls[1]) then t.calls[1] end as next_eager
                 from dtpg._instances where key = t.key offset 0) was
        where i.ctid = was.ctid and own.worker_id = p_worker.worker_id and own.token = t.token
          and t.number in (was.turns, -1) and t.key <> all (v_stale)
        returning i.key, was.turns as number, t.events, t.sticky, own.ctid as own_item,
                  was.status = 'pending' as has_started, t.status is not null as has_ended,
                  -- It came while the turn ran, and whoever delivered it found the item taken.
                  t.status is null and exists (
                      select from dtpg.inbox where key = t.key and id > greatest(t.read_to, i.read_to) offset 0
                  ) as has_mail,
                  (i.key, i.execution, i.kind, i.instance_id, i.priority, i.locked_by, was.read_to, t.read_to,
                   case when i.eager_token is null then t.calls end, t.actions, i.require, i.tenant
                  )::dtpg.committed_turn as turn),
    recorded as (
        insert into dtpg.history (key, turn, events) select key, number, events from moved where events is not null)
    select array_agg(key) as keys,
           array_agg(own_item) filter (where not sticky) as own_items,
           array_agg(key) filter (where has_started) as started,
           array_agg(key) filter (where has_ended) as ended,
           array_agg(turn) filter (where (turn).read_to > (turn).read_from) as readers,
           array_agg(turn) filter (where (turn).calls is not null) as callers,
           array_agg(turn) filter (where (turn).actions is not null) as actors,
           array_agg(key) filter (where (turn).kind = 'entity') as entities,
           -- An action may be answered within this very call.
           array_agg(key) filter (where sticky and (has_mail or (turn).actions is not null)) as sticky_with_mail,
           array_agg(key) filter (where has_mail and not sticky and (turn).kind = 'orchestration') as to_wake
    into v_done from moved;

    if cardinality(v_done.keys) is distinct from cardinality(p_turns) then
        v_stale := array(select key from unnest(p_turns) except select unnest(v_done.keys));
        v_outcome.rejected := (select json_agg(json_build_array(key, token)) from unnest(p_turns)
                               where key = any (v_stale));
    end if;
    if v_done.own_items is not null or v_folded_items is not null then
        -- A result that was folded into a rejected turn stays, to be reported by itself.
        delete from dtpg.work_items where ctid = any (v_done.own_items || v_folded_items) and key <> all (v_stale);
    end if;
    if v_done.readers is not null then
        perform dtpg.delete_read_mail(v_done.readers);
    end if;
    if v_done.callers is not null then
        v_outcome := dtpg.schedule_activities(p_worker, p_token, v_done.callers, v_outcome);
    end if;
    if v_done.started is not null and dtpg.is_start_awaited() then
        perform dtpg.announce_instances('dtpg_started', v_done.started);
    end if;
    if v_done.actors is not null then
        v_outcome.ready := v_outcome.ready || dtpg.apply_actions(v_done.actors);
    end if;
    if v_done.ended is not null then
        v_has_sends := dtpg.end_instances(v_done.ended);
    end if;
    if v_done.to_wake is not null then
        v_outcome.ready := v_outcome.ready || dtpg.wake(v_done.to_wake);
    end if;
    if v_done.entities is not null then
        v_outcome.ready := v_outcome.ready || dtpg.wake_entities(v_done.entities);
    end if;
    if v_has_sends or v_done.actors is not null or v_done.entities is not null then
        v_outcome.ready := v_outcome.ready || (dtpg.relay()).ready;
        v_outcome.needs_maintenance := true;
    end if;
    v_outcome.with_mail := v_done.sticky_with_mail;
    return v_outcome;
end $$;

-- Makes the work items of the activities that these turns call, and adds that to the outcome.
create or replace function dtpg.schedule_activities(
    p_worker dtpg._workers, p_token bigint, p_turns dtpg.committed_turn[], inout outcome dtpg.turns_outcome
) language plpgsql as $$
declare
    v_placed tid[];
begin
    with made as (
        insert into dtpg.work_items
            (key, execution, task, queue_id, tenant, position, input, bytes, options, created_at, ready_at,
             worker_id, token, due_at)
        select key, execution, task, queue_id, tenant,
               case when tenant is null then nextval('dtpg.positions')
                    when worker_id is null then dtpg.next_position(queue_id, tenant)
                    else dtpg.front_of(queue_id, tenant) end,
               input, dtpg.size(input), options, dtpg.now(), dtpg.now(),
               worker_id, case when eager then p_token end,
               dtpg.after(options -> case when worker_id is null then 'start_timeout' else 'timeout' end)
        from (select t.key, t.execution, c.task, c.input, c.options, c.eager,
                     coalesce(q.id, dtpg.queue_for('activity', c.name, c.version, r.priority, r.require)) as queue_id,
                     coalesce(c.options ->> 'tenant', t.tenant, q.no_tenant) as tenant,
                     case when c.eager and dtpg.may_run_eagerly(p_worker, c.name, c.version, r.require)
                          then p_worker.worker_id end as worker_id
              from unnest(p_turns) t, unnest(t.calls) c, lateral (
                  select case when dtpg.has_own_requirement(c.options) then dtpg.requirement_of_call(t.require, c.options)
                              else t.require end as require,
                         coalesce(c.priority, t.priority) as priority) r
              left join dtpg.find_queue('activity', c.name, c.version, r.priority, r.require) q on true
              offset 0) asked
        returning ctid, key, task, queue_id, position, worker_id, token, due_at, options)
    select dtpg.earliest(array_agg((queue_id, position)::dtpg.queue_cursor)
                         filter (where worker_id is null and position >= 0)),
           count(due_at) > 0,
           -- A token without a worker marks a call that asked to be eager and may not be.
           json_agg(array[key, task]) filter (where worker_id is null and token is not null),
           array_agg(ctid) filter (where dtpg.has_own_requirement(options))
    into outcome.ready, outcome.needs_maintenance, outcome.refused, v_placed from made;
    if v_placed is not null then
        outcome.ready := outcome.ready || dtpg.place_calls(v_placed);
    end if;
end $$;

-- Parks instances whose code no longer matches their history. They stay Running, and are tried
-- again with backoff and whenever a worker for their name registers.
create or replace function dtpg.record_stalls(p_worker_id integer, p_stalls jsonb) returns void
language plpgsql as $$
declare
    v_claim record;
begin
    for v_claim in select * from dtpg.valid_claims(p_worker_id, dtpg.read_reports(p_stalls)) c where c.task = 0 loop
        perform dtpg.note_leaving_instance(v_claim.key);
        update dtpg.work_items
        set worker_id = null, token = null, position = null, attempt = attempt + 1,
            due_at = dtpg.now() + make_interval(secs => least(2 ^ least(attempt, 9), 300))
        where ctid = v_claim.item;
        update dtpg._instances set stalled_reason = v_claim.payload, updated_at = dtpg.now()
        where key = v_claim.key;
    end loop;
end $$;

-- sql/functions/worker_demand.sql

-- dtpg.demand for all that the workers of one name host, also while none of them is alive.
-- Without `labels`, it counts what any of the sets of labels that they have had would allow.
create or replace function dtpg.worker_demand(worker_name text, cap integer default 10000, labels jsonb default null)
returns bigint language plpgsql stable security definer as $$
declare
    v_route record;
    v_total bigint := 0;
    v_label_sets jsonb[] := case when labels is not null then array[dtpg.checked_labels(labels)] else array(
        select k.labels from dtpg.known_labels k where k.worker_name = worker_demand.worker_name) end;
begin
    for v_route in
        select r.kind, r.name,
               case when bool_or(r.versions = '[]') then '[]' else jsonb_agg(v.version) end as versions
        from dtpg.current_routes() r left join jsonb_array_elements(r.versions) v (version) on true
        where r.worker_name = worker_demand.worker_name group by r.kind, r.name
    loop
        v_total := v_total + dtpg.count_work(
            v_route.kind, v_route.name, v_route.versions, cap - v_total, v_label_sets);
    end loop;
    return v_total;
end $$;
comment on function dtpg.worker_demand is 'Pending plus running work items of one worker name, up to a cap.';

-- sql/views/0_items.sql

-- Private. Every work item with its route, and every eager activity as if it had one.
create or replace view dtpg.items as
select w.key, w.execution, w.task, q.kind, q.name, q.version, q.history, q.priority, w.position,
       w.worker_id, w.token, w.created_at, w.ready_at, w.due_at, w.attempt, w.deaths, w.cancelled, w.last_failure,
       q.require, nullif(w.tenant, '') as tenant
from dtpg.work_items w, lateral (select * from dtpg.queues where id = w.queue_id offset 0) q
union all
select key, execution, (eager).task, 'activity', (eager).name, (eager).version, 'none',
       coalesce((eager).priority, priority), 0::bigint,
       eager_worker_id, eager_token, updated_at, updated_at, null, 1, 0::smallint, false, null, require, tenant
from dtpg._instances where eager_token is not null;

-- Private. Those that workers hold, for a search with no key. No index leads to an eager activity, so
-- it is found through its instance's own item.
create or replace view dtpg.claimed_items as
select w.worker_id, w.key, i.* from dtpg.work_items w, lateral (
    select w.execution, w.task, w.token, w.ready_at, kind, name, version, history, require,
           nullif(w.tenant, '') as tenant
    from dtpg.queues where id = w.queue_id
    union all
    select execution, (eager).task, eager_token, updated_at, 'activity', (eager).name, (eager).version, 'none', require,
           tenant
    from dtpg._instances where w.task = 0 and key = w.key and eager_token is not null
    offset 0) i
where w.worker_id is not null;

-- sql/views/1_work.sql

-- Private. A row for each work item that needs a worker now, counting those that maintenance would
-- make: with no worker alive nobody runs it, and that is when an autoscaler must see them.
create or replace view dtpg.work as
select q.kind, q.name, q.version, w.ready_at as since, null::integer as worker_id, q.history, true as is_queued,
       q.require, nullif(w.tenant, '') as tenant
from dtpg.queues q, lateral (select ready_at, tenant from dtpg.ready_items(q.id)) w
union all
select kind, name, version, ready_at, worker_id, history, false, require, tenant from dtpg.claimed_items
union all
select w.kind, w.name, w.version, w.due_at, null,
       dtpg.history_of(w.kind, (select sdk from dtpg._instances where key = w.key)), false, w.require, w.tenant
from (select * from dtpg.items where due_at <= dtpg.now() and position is null offset 0) w
-- A stalled instance's own item is no demand, once a turn or a claim of it has failed.
-- Each such failure raises `attempt`, so at 1 the stall is another item's, such as a refused result.
where w.task <> 0 or w.attempt = 1 or (select stalled_reason is null from dtpg._instances where key = w.key)
union all
select o.kind, o.name, o.version, d.since, null, dtpg.history_of(o.kind, o.sdk), false, o.require, o.tenant
from (select key, min(since) as since from (
          select key, greatest(due_at, created_at) as since from dtpg.timers where due_at <= dtpg.now()
          union all
          select key, due_at from dtpg.work_items where due_at <= dtpg.now() and position is not null
          union all
          select (select key from dtpg._instances where instance_id = s.target_id),
                 greatest(s.due_at, s.created_at)
          from dtpg.sends s where s.id > 0 and s.due_at <= dtpg.now()) d
      group by key) d,
lateral (select kind, name, version, status, sdk, require, tenant from dtpg._instances where key = d.key offset 0) o
where o.status = 'running'
  and not exists (select from dtpg.work_items where key = d.key and execution = 0 and task = 0 offset 0)
union all
select 'entity', split_part(s.target_id, '@', 2), '', min(greatest(s.due_at, s.created_at)), null, 'none', false, '{}',
       null
from dtpg.sends s
where s.id > 0 and s.due_at <= dtpg.now() and dtpg.is_entity_id(s.target_id)
  and not exists (select from dtpg._instances where instance_id = s.target_id offset 0)
group by s.target_id
union all
select 'orchestration', options ->> 'name', coalesce(options ->> 'version', ''), created_at, null, 'none', false,
       coalesce(dtpg.checked_requirement(nullif(options -> 'require', 'null')), '{}'), options ->> 'tenant'
from (select distinct on (target_id) options, created_at from dtpg.start_requests order by target_id, id) r
union all
select 'orchestration', name, version, next_at, null, 'none', false, require, tenant
from dtpg._schedules where next_at <= dtpg.now();

-- sql/views/2_backlog.sql

-- A function, so that it has the entry points' settings. The planner's guess at its cost is so
-- high that it would otherwise spend far longer compiling the query than running it.
create or replace function dtpg.read_backlog() returns table (
    kind text, name text, version text, pending bigint, running bigint,
    oldest_pending_at timestamptz, live_workers bigint, last_worker_seen_at timestamptz,
    limited bigint, other_engine bigint, stuck bigint, stuck_since timestamptz,
    unmet bigint, unmet_requirements jsonb
) language sql stable security definer as 'select * from dtpg.count_routes(null)';

create or replace view dtpg.backlog as
select kind, name collate "C" as name, version collate "C" as version, pending, running,
       oldest_pending_at, live_workers, last_worker_seen_at, limited, other_engine, stuck, stuck_since,
       unmet, unmet_requirements
from dtpg.read_backlog();
comment on view dtpg.backlog is 'Pending and running work, and live workers, for each route.';

create or replace view dtpg.workers as
select l.worker_id, l.name, l.host, l.pid, l.started_at, l.seen_at as last_seen_at,
       dtpg.is_live(l.seen_at) as live, l.filtered,
       (select coalesce(jsonb_agg(f order by f.kind, f.name), '[]') from dtpg.filters_of(l.filters) f)
           as filters,
       (select count(*) from dtpg.claimed_items w where w.worker_id = l.worker_id) as running,
       l.listening, l.sdk,
       (select coalesce(jsonb_agg(s order by s.since, s.instance_id), '[]') from (
            select kind, name, nullif(version, '') as version, instance_id, reason, since
            from dtpg.stuck_work where worker_id = l.worker_id) s) as stuck,
       l.busy_since as unresponsive_since,
       (select coalesce(jsonb_object_agg(key, value -> 0), '{}') from jsonb_each(l.labels)) as labels
from dtpg._workers l;
comment on view dtpg.workers is 'The connected workers, and what each has declared.';

create or replace view dtpg.tenant_backlog as
select tenant collate "C" as tenant, kind, name collate "C" as name, pending, running, limited, oldest_pending_at
from dtpg.read_tenant_backlog();
comment on view dtpg.tenant_backlog is 'Pending and running work, for each tenant and name.';

-- sql/views/3_instances.sql

create or replace view dtpg.instances as
select instance_id, name, nullif(version, '') as version, status::text, created_at,
       updated_at as last_updated_at,
       case when dtpg.has_ended(status) then updated_at end as completed_at,
       input::json, output::json, custom_status::json, failure::json, tags, priority,
       parent_id as parent_instance_id, stalled_reason, suspended_reason,
       case when dtpg.has_ended(status) then unread_events end as unread_events, cancelled_at, require, tenant
from dtpg._instances where kind = 'orchestration' and former_id is null;
comment on view dtpg.instances is 'Every orchestration instance.';

create or replace view dtpg.history_events as
select o.instance_id, h.turn, e.ordinality::integer as position,
       t.at as "timestamp",
       e.event ->> 'type' as type, (e.event ->> 'id')::integer as task_id, e.event ->> 'name' as name,
       case e.event ->> 'type' when 'ExecutionStarted' then o.input
            when 'ExecutionTerminated' then o.output
            when 'ExecutionCompleted' then case when e.event ->> 'failure' is null then o.output end
            else coalesce(e.event ->> 'input', e.event ->> 'result') end::json as payload,
       (e.event ->> 'failure')::json as failure, e.event ->> 'worker' as worker, e.event
from dtpg._instances o
join dtpg.history h using (key),
lateral (select events, (events -> 0 ->> 'timestamp')::timestamptz as at
         from dtpg.expand_events(h.events) events offset 0) t,
json_array_elements(t.events) with ordinality e (event, ordinality);
comment on view dtpg.history_events is 'The history of each instance''s current execution.';

create or replace view dtpg.entities as
select e.name, split_part(e.instance_id, '@', 3) as key, e.instance_id as entity_id,
       e.output::json as state, e.updated_at as last_modified,
       (select instance_id from dtpg._instances where key = e.locked_by) as locked_by,
       (select count(*) from dtpg.inbox i where i.key = e.key and i.type = 'operation') as backlog
from dtpg._instances e where e.kind = 'entity';
comment on view dtpg.entities is 'Every entity that has a state, mail or a holder.';

create or replace view dtpg.dead_letters as
select id, type, target_id, name, nullif(version, '') as version, payload::json, failure::json,
       sender_id, created_at, awaits_operation
from dtpg._dead_letters;
comment on view dtpg.dead_letters is 'Failed signals, undeliverable events and refused starts.';

-- sql/views/4_policies.sql

create or replace view dtpg.limits as
select kind::text, name, concurrency, rate, per, dtpg.limit_use(kind, name) as in_use,
       false as per_tenant, null collate "C" as tenant
from dtpg._limits
union all
select kind, name, concurrency, rate, per, in_use, true, tenant from dtpg.read_tenant_limits();
comment on view dtpg.limits is 'The fleet-wide limits, and how many slots of each are in use.';

create or replace view dtpg.schedules as
select schedule_id, name, nullif(version, '') as version, cron, every as "interval", timezone,
       input::json, priority, tags, overlap, catch_up, start_at, end_at, paused,
       next_at as next_run_at, last_at as last_run_at, last_id as last_instance_id, require, tenant
from dtpg._schedules;
comment on view dtpg.schedules is 'The schedules, with their next and last runs.';

create or replace view dtpg.retention as select status::text, age from dtpg._retention;
comment on view dtpg.retention is 'How long ended instances are kept. A status with no row is kept for ever.';

-- sql/views/5_former_names.sql

-- A call that was waiting for a migration's locks goes on with the function that it had entered, and
-- schema 1's functions name this table. Without the view they would fail for good, with "does not
-- exist". With it they get the code that means "try again", and the next try runs the new function.
create or replace function dtpg.refuse_outdated_call() returns boolean language plpgsql stable as $$
begin
    raise exception 'dtpg''s schema was migrated while this call waited. Try it again.'
        using errcode = 'serialization_failure', hint = 'If you query dtpg.orchestrations yourself, use dtpg.instances.';
end $$;

create or replace view dtpg.orchestrations as
select * from dtpg._instances where dtpg.refuse_outdated_call() with check option;

-- sql/access/1_entry_points.sql

-- Every function and view that a role other than the schema's owner may use, and who may.
create or replace view dtpg.entry_points as
select unnest(access) as access, name
from (values
    ('{worker, client, monitor}'::text[], '{schema_version, read_histories}'::text[]),
    ('{worker}', '{register_worker, heartbeat, renew_lease, poll, reconcile, is_needed, unregister_worker}'),
    ('{worker}', '{exchange, apply_batch}'),
    ('{worker}', '{refuse_commit, complete_in_transaction, refuse_route}'),
    ('{worker}', '{mark_transaction, lost_claims, end_stale_transactions, end_stale_as_owner, report_stuck}'),
    ('{worker}', '{read_origins, count_sdk_deaths}'),
    ('{client, monitor}', '{query_ended}'),
    ('{client, monitor}', '{limits, limit_use, room_for, schedules, retention}'),
    ('{client, monitor}', '{tenant_backlog, read_tenant_backlog, read_tenant_limits}'),
    ('{worker, client}', '{send_notifications, flush_on_commit}'),
    ('{worker, client}', '{count_references, reserve_payload, confirm_payload, release_payloads}'),
    ('{worker, client}', '{has_payloads_in, unwanted_payloads, forget_payloads}'),
    ('{client}', '{resume_deletions, has_undeleted_payloads}'),
    ('{client}', '{submit, request, request_in_transaction, join_flood}'),
    ('{client}', '{start_orchestration, raise_event, signal_entity}'),
    ('{client}', '{raise_or_start, debounce}'),
    ('{client, monitor}', '{read_states, query_states, query_entities, read_backlog}'),
    ('{client, monitor}', '{demand, worker_demand}'),
    ('{client, monitor}', '{diagnose, stranded_by}'),
    ('{worker, client, monitor}', '{worker_health}'),
    ('{client, monitor}', '{backlog, workers, instances, history_events, entities, dead_letters}'),
    ('{client, monitor}', '{browse_hub, browse_routes, browse_entities, browse_dead_letters}'),
    ('{client, monitor}', '{browse_instances, browse_instance, browse_tasks}'),
    -- A view reads tables with its owner's rights, but calls functions with its reader's.
    ('{client, monitor}', '{now, has_ended, is_live, covers, declares, filters_of, expand_events}'),
    ('{worker}', '{worker_access}'),
    ('{client}', '{client_access}'),
    ('{monitor}', '{monitor_access}')
) listed (access, names), unnest(names) name;

-- The right to call one of these is the record that a role has that access. Unlike a row in a
-- table, it follows the role through a rename, `drop owned`, a dump and a restore.
create or replace function dtpg.worker_access() returns boolean language sql immutable return true;
create or replace function dtpg.client_access() returns boolean language sql immutable return true;
create or replace function dtpg.monitor_access() returns boolean language sql immutable return true;

-- sql/access/2_settings.sql

-- Makes the entry points independent of their caller's settings. It runs after every revision,
-- because replacing a function drops its settings.
create or replace function dtpg.pin_settings() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    v_function record;
begin
    for v_function in
        select p.oid::regprocedure as signature, p.prosecdef, p.prosrc, l.lanname
        from pg_proc p join pg_language l on l.oid = p.prolang
        where p.pronamespace = 'dtpg'::regnamespace
          -- A procedure that commits can have no settings, so it qualifies every name instead.
          and p.prokind = 'f'
          and (p.prosecdef or p.prosqlbody is null and p.proname in (select name from dtpg.entry_points))
    loop
        if v_function.prosecdef then
            -- These run with the schema owner's rights, so that no other role needs a table, and
            -- what they call inherits their settings.
            -- The queues are empty most of the time and huge when it matters, so statistics mislead.
            -- Each statement is written for one plan, nested loops over indexes, and made to keep it.
            execute format($alter$
                alter function %s
                    set search_path = pg_catalog, pg_temp
                    set plan_cache_mode = force_generic_plan
                    set enable_seqscan = off
                    set enable_bitmapscan = off
                    set enable_hashjoin = off
                    set enable_mergejoin = off
                    set enable_memoize = off
                    set max_parallel_workers_per_gather = 0
                    set jit = off
                $alter$, v_function.signature);
        elsif v_function.lanname = 'sql' then
            -- A setting would keep it from being inlined. An atomic body binds its names now.
            execute format(e'%s begin atomic %s\n; end',
                split_part(pg_get_functiondef(v_function.signature), e'\nAS $', 1), v_function.prosrc);
        else
            execute format('alter function %s set search_path = pg_catalog, pg_temp', v_function.signature);
        end if;
    end loop;

    -- A worker does not wait long for an instance that someone's open transaction has locked.
    alter function dtpg.apply_batch set lock_timeout = '1s';
end $$;

-- sql/access/3_grants.sql

-- Gives roles their rights. Only the schema's owner can call these.

create or replace function dtpg.grant_access(role_name text, access text) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
begin
    perform dtpg.begin_access_change(role_name, access);
    execute format('grant execute on function dtpg.%I to %I', access || '_access', role_name);
    perform dtpg.apply_grants();
end $$;
comment on function dtpg.grant_access is 'Lets a role be a worker, a client or a monitor.';

create or replace function dtpg.revoke_access(role_name text, access text) returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    v_right text;
begin
    perform dtpg.begin_access_change(role_name, access);
    for v_right in select dtpg.rights_of(access) loop
        execute format('revoke %s from %I', v_right, role_name);
    end loop;
    perform dtpg.apply_grants();  -- gives back what the role's other access shares with this one
end $$;
comment on function dtpg.revoke_access is 'Undoes dtpg.grant_access.';

create or replace function dtpg.begin_access_change(p_role text, p_access text) returns void language plpgsql as $$
declare
    v_role oid := (select oid from pg_roles where rolname::text = p_role);
begin
    if not exists (select from dtpg.entry_points where access = p_access) then
        raise exception 'The access is "%", and must be one of %.', p_access,
            (select string_agg(distinct access, ', ') from dtpg.entry_points) using errcode = 'DT400';
    elsif v_role is null then
        raise exception 'No role is named "%". Create it first, and give its name without quotes.', p_role
            using errcode = 'DT400';
    elsif v_role = (select proowner from pg_proc where oid = 'dtpg.grant_access'::regproc) then
        raise exception 'The role "%" owns dtpg, and always has every access. Name another.', p_role
            using errcode = 'DT400';
    end if;
    -- The migrations' lock: of two transactions that grant on one object, the second would fail.
    perform pg_advisory_xact_lock(x'647470676d696772'::bigint);
end $$;

-- Each is what stands between `grant` and `to`.
create or replace function dtpg.rights_of(p_access text) returns setof text language sql stable as $$
    select 'usage on schema dtpg'
    union all
    select format('execute on routine %s', p.oid::regprocedure)
    -- A migration may have left a former function for an application's sake: see migrations/carry_over.sql.
    from dtpg.entry_points e join pg_proc p on p.proname in (e.name, 'former_' || e.name)
    where e.access = p_access and p.pronamespace = 'dtpg'::regnamespace
    union all
    select format('select on %s', c.oid::regclass)
    from dtpg.entry_points e join pg_class c on c.relname = e.name
    where e.access = p_access and c.relnamespace = 'dtpg'::regnamespace and c.relkind = 'v'
$$;

-- Runs after every revision, so that roles get the entry points that it has added or made anew.
create or replace function dtpg.apply_grants() returns void
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    v_statement text;
begin
    -- PostgreSQL lets every role use a new function or type.
    revoke all on schema dtpg from public;
    revoke all on all tables in schema dtpg from public;
    revoke all on all sequences in schema dtpg from public;
    revoke all on all routines in schema dtpg from public;
    for v_statement in
        select format('revoke all on type %s from public', t.oid::regtype)
        from pg_type t left join pg_class c on c.oid = t.typrelid
        where t.typnamespace = 'dtpg'::regnamespace and (t.typtype in ('e', 'd') or c.relkind = 'c')
        union all
        select format('grant %s to %s', dtpg.rights_of(e.access), holder.grantee::regrole)
        from dtpg.entry_points e join pg_proc p on p.proname = e.name, aclexplode(p.proacl) holder
        where e.name = e.access || '_access' and p.pronamespace = 'dtpg'::regnamespace
          and holder.grantee <> p.proowner
    loop
        execute v_statement;
    end loop;
end $$;

-- migrations/carry_over.sql

-- Gives each new routine the callers and the rights of the one that it succeeds.
do $$
declare
    v_caller record;
    v_former record;
    v_routines text;
    v_statement text;
begin
    perform set_config('role', current_setting('dtpg.migrating_role'), true);

    for v_caller in select * from dtpg.former_callers order by caller loop
        begin
            execute v_caller.definition;
        exception when insufficient_privilege then
            null;  -- it is another role's, and stays bound to the former routine
        when undefined_function or undefined_column or ambiguous_function
             or invalid_table_definition or invalid_function_definition or invalid_column_reference then
            raise exception 'The migration changed nothing: % calls a function of dtpg that has changed, and '
                'could not be defined again (%). Drop it, migrate, and create it again.', v_caller.caller, sqlerrm
                using errcode = 'object_not_in_prerequisite_state';
        end;
    end loop;

    -- Some callers cannot be bound anew: a trigger's condition, a materialized view, another role's view.
    -- PostgreSQL would drop them with the former function. So that stays if its successor only adds optional
    -- arguments, and its body becomes a call of the successor, with the caller's rights. That is a SQL
    -- body, so a later migration binds it anew like any other caller, or stops.
    for v_former in
        select old.oid, old.proname, old.pronargs, old.provolatile, f.name
        from dtpg.former_routines f join pg_proc old on old.oid = f.routine
        join pg_proc new on new.pronamespace = old.pronamespace and new.proname = f.name
        where pg_get_function_result(new.oid) = pg_get_function_result(old.oid) and not old.proretset
          -- The successor begins with the same arguments, and needs no others.
          and (new.proargtypes::oid[])[0:old.pronargs - 1] = (old.proargtypes::oid[])[0:old.pronargs - 1]
          and new.pronargs - new.pronargdefaults <= old.pronargs
          -- Something that will stay is still bound to it.
          and exists (select from pg_depend
                      where refclassid = 'pg_proc'::regclass and refobjid = old.oid
                        and not (classid = 'pg_proc'::regclass and objid in (select routine from dtpg.former_routines)))
    loop
        execute format('create or replace function dtpg.%I(%s) returns %s language sql %s begin atomic %s; end',
            v_former.proname, pg_get_function_arguments(v_former.oid), pg_get_function_result(v_former.oid),
            case when v_former.provolatile <> 'v' then 'stable' end,
            format('select dtpg.%I(%s)', v_former.name,
                   (select string_agg('$' || place, ', ' order by place) from generate_series(1, v_former.pronargs) place)));
        execute format('comment on function %s is null', v_former.oid::regprocedure);
        update dtpg.former_routines set routine = null where routine = v_former.oid;  -- so it is not dropped
    end loop;

    select string_agg(p.oid::regprocedure::text, ', ') into v_routines
    from dtpg.former_routines f join pg_proc p on p.oid = f.routine;
    if v_routines is not null then
        execute format('drop routine %s', v_routines);
    end if;

    for v_statement in
        select format('grant execute on routine %s to %s %s', p.oid::regprocedure, r.grantee::regrole,
                      case when r.is_grantable then 'with grant option' end)
        from dtpg.former_routines f
        join pg_proc p on p.pronamespace = 'dtpg'::regnamespace and p.proname = f.name,
        aclexplode(f.rights) r
        where r.grantee not in (0, f.owner)
    loop
        execute v_statement;
    end loop;

    -- A role loses what its access no longer includes.
    for v_statement in
        with holders as (
            select e.access, holder.grantee
            from dtpg.entry_points e join pg_proc p on p.proname = e.name, aclexplode(p.proacl) holder
            where e.name = e.access || '_access' and p.pronamespace = 'dtpg'::regnamespace
              and holder.grantee <> p.proowner),
        lost as (
            select grantee, name from holders join dtpg.former_entry_points using (access)
            except
            select grantee, name from holders join dtpg.entry_points using (access))
        select format('revoke execute on routine %s from %s', p.oid::regprocedure, grantee::regrole)
        from lost join pg_proc p on p.pronamespace = 'dtpg'::regnamespace and p.proname = name
        union all
        select format('revoke select on %s from %s', c.oid::regclass, grantee::regrole)
        from lost join pg_class c on c.relnamespace = 'dtpg'::regnamespace and c.relname = name and c.relkind = 'v'
    loop
        execute v_statement;
    end loop;
end $$;

drop table dtpg.former_entry_points, dtpg.former_routines, dtpg.former_callers;
