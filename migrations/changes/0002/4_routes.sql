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
