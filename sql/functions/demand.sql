-- An autoscaler's metric: pending plus running work. It stops counting at `cap`, to stay cheap.
-- With `labels`, it counts only what a worker that has those may take.
create function dtpg.demand(
    kind text, name text, version text default null, cap integer default 10000, labels jsonb default null
) returns bigint language plpgsql stable security definer as $$
begin
    if kind is null or kind <> all (enum_range(null::dtpg.kind)::text[]) then
        raise exception 'The kind is "%", and must be orchestration, activity or entity.', kind
            using errcode = 'DT400';
    end if;
    return dtpg.count_work(
        kind::dtpg.kind, case when kind = 'entity' then lower(name collate "C") else name end,
        case when version is null then '[]' else jsonb_build_array(version) end, cap,
        case when labels is not null then array[dtpg.checked_labels(labels)] end);
end $$;
comment on function dtpg.demand is 'Pending plus running work items of one name, up to a cap.';

-- A pinned item counts for every worker with its labels, so that its own is not scaled to zero.
create function dtpg.any_meets(p_label_sets jsonb[], p_require jsonb) returns boolean language plpgsql immutable as $$
begin
    return exists (select from unnest(p_label_sets) labels
                   where dtpg.meets(labels, dtpg.without_needs(dtpg.unpinned(p_require))));
end $$;

-- A null p_label_sets counts the work of every requirement.
create function dtpg.count_work(
    p_kind dtpg.kind, p_name text, p_versions jsonb, p_cap bigint, p_label_sets jsonb[] default null
) returns bigint language plpgsql stable as $$
declare
    v_room integer := dtpg.room_for(p_kind, p_name);
    v_allowed bigint;  -- of the waiting work, by its tenants' limits
begin
    if p_cap < 0 then
        raise exception 'The cap is %, and must be 0 or more.', p_cap using errcode = 'DT400';
    end if;
    -- What a limit held back stays held after its removal, until a worker promotes it.
    if dtpg.has_tenant_limits(p_kind, p_name)
       or exists (select from dtpg.promotions where due_at <= dtpg.now() and name = p_name and kind = p_kind) then
        v_allowed := dtpg.count_within_tenant_limits(
            p_kind, p_name, p_versions, case when p_cap < 10000 then 10000 else p_cap end, p_label_sets);
    elsif v_room is null then
        return (select count(*) from (
            select from dtpg.work w
            where w.kind = p_kind and w.name = p_name and dtpg.covers(p_versions, w.version)
              and (w.require = '{}' or p_label_sets is null or dtpg.any_meets(p_label_sets, w.require))
            limit p_cap) w);
    end if;
    -- More workers would not help with what a limit holds back.
    return least(p_cap, (
        select sum(items) + least(coalesce(v_allowed, 0), v_room)
        from (values (false, p_cap), (true, case when v_allowed is null then least(p_cap, v_room) else 0 end))
            part (is_gated, cap),
        lateral (select count(*) as items from (
            select from dtpg.work w
            where w.kind = p_kind and w.name = p_name and dtpg.covers(p_versions, w.version)
              and (w.require = '{}' or p_label_sets is null or dtpg.any_meets(p_label_sets, w.require))
              and (w.worker_id is null and dtpg.is_gated(w.history)) = part.is_gated
              -- Spares a pass over a backlog that is all held back.
              and (part.is_gated or not w.is_queued or p_kind = 'orchestration')
            limit part.cap) w) w));
end $$;
