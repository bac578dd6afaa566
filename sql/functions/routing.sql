-- Who may take what.

-- Whether a filter's list of versions covers this one. An empty list covers all.
create function dtpg.covers(p_versions jsonb, p_version text) returns boolean
language sql immutable as $$ select coalesce(p_versions = '[]' or p_versions ? p_version, false) $$;

create function dtpg.declares(p_filters jsonb, p_kind dtpg.kind, p_name text, p_version text)
returns boolean language sql stable as $$
    select dtpg.covers(p_filters #> array[p_kind::text, p_name], p_version)
$$;

create function dtpg.hosts(p_filters jsonb, p_refused jsonb, p_kind dtpg.kind, p_name text, p_version text)
returns boolean language sql stable as $$
    select dtpg.declares(p_filters, p_kind, p_name, p_version)
        or coalesce(p_refused ? p_kind::text, false) and not dtpg.declares(p_refused, p_kind, p_name, p_version)
$$;

-- The routing rule: every claim, and every eager activity, passes here. An instance that has begun
-- goes only to the kind of worker that can replay its history.
create function dtpg.may_take(
    p_worker dtpg._workers, p_kind dtpg.kind, p_name text, p_version text, p_history text, p_require jsonb
) returns boolean language sql stable as $$
    select (p_history = 'none' or (p_history = 'sdk') = (p_worker).sdk)
       and (dtpg.declares((p_worker).filters, p_kind, p_name, p_version)
            or not (p_worker).filtered and dtpg.takes_undeclared(p_worker, p_kind, p_name, p_version))
       and (p_require = '{}' or dtpg.has_labels(p_worker, p_require))
$$;

-- With filtering off, an SDK's worker is offered what it has not refused, and one of dtpg's own
-- what nobody has ever declared.
create function dtpg.takes_undeclared(p_worker dtpg._workers, p_kind dtpg.kind, p_name text, p_version text)
returns boolean language plpgsql stable as $$
begin
    return case when p_worker.sdk then dtpg.hosts(p_worker.filters, p_worker.refused, p_kind, p_name, p_version)
                else not exists (select from dtpg.routes where kind = p_kind and name = p_name) end;
end $$;

-- An unfiltered SDK worker has answered that it has no code for this. It is not offered it again.
create function dtpg.refuse_route(p_worker_id integer, p_kind text, p_name text, p_version text)
returns void language plpgsql security definer as $$
begin
    update dtpg._workers
    set refused = jsonb_set(refused, array[p_kind, p_name],
                            coalesce(refused #> array[p_kind, p_name], '[]') || to_jsonb(p_version))
    where worker_id = p_worker_id and not dtpg.declares(refused, p_kind::dtpg.kind, p_name, p_version);
end $$;

-- A lease's filters, a row each.
create function dtpg.filters_of(p_filters jsonb)
returns table (kind dtpg.kind, name text, versions jsonb) language sql stable as $$
    select k.key::dtpg.kind, n.key, n.value from jsonb_each(p_filters) k, jsonb_each(k.value) n
$$;

create function dtpg.live_hosts(p_kind dtpg.kind, p_name text, p_version text, p_require jsonb)
returns setof integer language sql stable as $$
    select worker_id from dtpg._workers l
    where dtpg.is_live(seen_at) and dtpg.hosts(filters, refused, p_kind, p_name, p_version)
      and (p_require = '{}' or dtpg.has_labels(l, p_require))
$$;
