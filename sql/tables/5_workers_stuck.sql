-- Code that holds a slot of its worker, and that the worker cannot stop. Its work item may be gone.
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
