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
