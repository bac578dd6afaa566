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

-- The sets of labels that the workers of each name have lately had, for the same purpose.
create table dtpg.known_labels (
    last_seen_at timestamptz not null,
    worker_name text collate "C",
    labels jsonb,
    primary key (worker_name, labels)
);
