-- The rows of dtpg.backlog, with each queue counted up to p_cap, or to its end for null. A queue's
-- oldest items are at its head.
create function dtpg.count_routes(p_cap integer) returns table (
    kind text, name text, version text, pending bigint, running bigint,
    oldest_pending_at timestamptz, live_workers bigint, last_worker_seen_at timestamptz,
    limited bigint, other_engine bigint, stuck bigint, stuck_since timestamptz,
    unmet bigint, unmet_requirements jsonb
) language plpgsql stable as $$
#variable_conflict use_column
declare
    v_live integer[] := array(select worker_id from dtpg._workers where dtpg.is_live(seen_at));
begin
    return query
    with parts as (
        select q.kind, q.name collate "C", q.version collate "C", q.history collate "C", w.pending, 0 as running, w.since,
               null::timestamptz as stuck_since, q.require
        from dtpg.queues_at(dtpg.all_cursors()) q, lateral (
            select count(*) as pending, min(ready_at) as since
            from (select ready_at from dtpg.ready_items(q.id, q.position) limit p_cap) w) w
        union all
        select q.kind, q.name, q.version, q.history, w.pending, 0, w.since, null, q.require
        from (select * from dtpg.queues where exists (select from dtpg.all_held_items(id) offset 0) offset 0) q, lateral (
            select count(*) as pending, min(ready_at) as since
            from (select ready_at from dtpg.all_held_items(q.id) order by position limit p_cap) w) w
        union all
        -- What a dead worker holds is waiting, although nobody has taken it back yet.
        select kind, name, version, history, (not is_running)::integer, is_running::integer,
               case when not is_running then since end, null, require
        from (select *, coalesce(worker_id = any (v_live), false) as is_running
              from dtpg.work where not is_queued) w
        union all
        select kind, name, version, null, 0, 0, null, since, '{}' from dtpg.stuck_work where worker_id = any (v_live)
        union all
        select r.kind, r.name, coalesce(v.version, ''), null, 0, 0, null, null, '{}'
        from dtpg.routes r left join jsonb_array_elements_text(r.versions) v (version) on true),
    by_requirement as materialized (
        select *, case when pending > 0 then dtpg.missing_label(kind, name, version, require) end as missing_label,
               case when native + sdk = 0 or not dtpg.is_hosted(kind, name, version, 'none', require) then 0
                    when not dtpg.is_hosted(kind, name, version, 'sdk', require) then sdk
                    when not dtpg.is_hosted(kind, name, version, 'native', require) then native
                    else 0 end as other_engine
        from (select kind, name, version, dtpg.unpinned(require) as require, sum(pending) as pending,
                     sum(running) as running, min(since) as since,
                     count(stuck_since) as stuck, min(stuck_since) as stuck_since,
                     coalesce(sum(pending) filter (where history = 'none'), 0) as gated,
                     coalesce(sum(pending) filter (where history = 'native'), 0) as native,
                     coalesce(sum(pending) filter (where history = 'sdk'), 0) as sdk
              from parts group by 1, 2, 3, 4) p),
    counted as (
        select kind, name, version, sum(pending)::bigint as pending, sum(running)::bigint as running,
               min(since) as oldest_pending_at, sum(stuck)::bigint as stuck, min(stuck_since) as stuck_since,
               sum(gated)::bigint as gated, sum(other_engine)::bigint as other_engine,
               coalesce(sum(pending) filter (where missing_label is not null), 0)::bigint as unmet,
               array_agg(jsonb_build_object('require', require, 'pending', pending, 'missing_label', missing_label)
                         order by since) filter (where missing_label is not null) as unmet_requirements
        from by_requirement group by kind, name, version)
    select c.kind::text, c.name, nullif(c.version, ''), c.pending, c.running,
           c.oldest_pending_at, l.live_workers,
           greatest(l.seen_at, (select max(r.last_seen_at) from dtpg.routes r
                                where r.kind = c.kind and r.name = c.name
                                  and dtpg.covers(r.versions, c.version))),
           greatest(0, c.gated - least(dtpg.room_for(c.kind, c.name), case
               when c.gated > 0 and dtpg.has_tenant_limits(c.kind, c.name)
               then dtpg.count_within_tenant_limits(c.kind, c.name, jsonb_build_array(c.version), p_cap) end)),
           c.other_engine, c.stuck, c.stuck_since, c.unmet, coalesce(to_jsonb(c.unmet_requirements[:100]), '[]')
    from counted c, lateral (
        select count(*) filter (where l.worker_id = any (v_live)) as live_workers,
               max(l.seen_at) as seen_at
        from dtpg._workers l where dtpg.hosts(l.filters, l.refused, c.kind, c.name, c.version)) l;
end $$;
