-- Why work that has a requirement waits. The backlog, an instance's waits and the doctor all ask here.

-- From 0 to 1: the share of their letters, and of their pairs of letters, that two words have in common.
create function dtpg.likeness(p_one text, p_other text) returns float8 language plpgsql immutable strict as $$
begin
    return (select avg((words = 2)::integer) from (
        select count(distinct place) as words
        from unnest(array[p_one, p_other]) with ordinality w (word, place),
             generate_series(1, length(word) + 1) at, generate_series(1, 2) width
        group by substr(lower(' ' || word || ' '), at, width)) parts);
end $$;

-- `MissingLabel` of dtpg/model/labels.py: what the route's live host that comes closest to the
-- requirement lacks. Null if one lacks nothing. A pin is left out, since it ends with its worker.
create function dtpg.missing_label(p_kind dtpg.kind, p_name text, p_version text, p_require jsonb) returns jsonb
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
create function dtpg.past_hosts(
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
create function dtpg.unhosted_routes() returns json language plpgsql stable as $$
begin
    return (select json_agg(json_build_array(kind, name, version, dtpg.missing_label(kind, name, version, require)))
            from (select *, row_number() over (partition by kind, name, version order by require) as place
                  from (select distinct kind, name, version, dtpg.unpinned(require) as require
                        from dtpg.queues_at(dtpg.all_cursors())) q
                  where not exists (select from dtpg._workers l
                                    where dtpg.may_take(l, q.kind, q.name, q.version, 'none', q.require))) u
            where place <= 3);
end $$;
