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
