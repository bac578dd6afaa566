-- What each worker name hosts, remembered also while none of its workers is alive.
--
-- Workers of one name may differ, as when a region comes from the environment, so a name can have
-- several declarations. One that is new to the hub is a deploy, and supersedes those that no live
-- worker has. One that the hub knows supersedes nothing.

create function dtpg.declaration_of(p_filters jsonb) returns uuid
language sql immutable as $$ select encode(substr(sha256(jsonb_send(p_filters)), 1, 16), 'hex')::uuid $$;

create function dtpg.record_routes(p_worker dtpg._workers) returns void language plpgsql as $$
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
create function dtpg.touch_routes(p_worker dtpg._workers) returns void language plpgsql as $$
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
create function dtpg.current_routes()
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
create function dtpg.label_conflicts(p_one jsonb, p_other jsonb) returns bigint language sql immutable as $$
    select count(*) from jsonb_each(p_one) where value <> p_other -> key
$$;

-- The sets of labels that each worker name has today, also at zero replicas. A set is superseded by
-- one that has outlived it and does not conflict with it, as when a deploy has removed a label.
create function dtpg.current_labels() returns table (worker_name text, labels jsonb) language sql stable as $$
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
