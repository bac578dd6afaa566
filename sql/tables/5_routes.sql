-- What was ever declared, and under which worker name. It outlives the workers, so that work
-- whose host has scaled to zero can be told from a misspelled name.
create table dtpg.routes (
    last_seen_at timestamptz not null,
    declared_at timestamptz not null,
    kind dtpg.kind,
    name text collate "C",
    worker_name text collate "C",
    versions jsonb not null,
    declaration uuid,                      -- a hash of all the filters that were declared with it
    superseded boolean not null default false,
    primary key (kind, name, worker_name, declaration)
);
