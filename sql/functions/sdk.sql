-- What Microsoft's SDKs, behind the gateway, need beyond what dtpg's own workers and clients do.

-- What the SDKs are told about these instances and a claim leaves out: `Origin` of
-- dtpg/gateway/events.py, for each key.
create function dtpg.read_origins(p_keys jsonb) returns text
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
create function dtpg.count_sdk_deaths(p_worker_id integer) returns void
language plpgsql security definer as $$
begin
    perform dtpg.enter_lease(p_worker_id, null);
    perform dtpg.take_back(p_worker_id);
end $$;

-- A page of the ended instances that match, in the order in which they ended, after a given one.
create function dtpg.query_ended(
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
