-- An autoscaler's metric: pending plus running work. It stops counting at `cap`, to stay cheap.
create function dtpg.demand(kind text, name text, version text default null, cap integer default 10000)
returns bigint language plpgsql stable security definer as $$
begin
    if kind is null or kind <> all (enum_range(null::dtpg.kind)::text[]) then
        raise exception 'The kind is "%", and must be orchestration, activity or entity.', kind
            using errcode = 'DT400';
    end if;
    return dtpg.count_work(
        kind::dtpg.kind, case when kind = 'entity' then lower(name collate "C") else name end,
        case when version is null then '[]' else jsonb_build_array(version) end, cap);
end $$;
comment on function dtpg.demand is 'Pending plus running work items of one name, up to a cap.';

create function dtpg.count_work(p_kind dtpg.kind, p_name text, p_versions jsonb, p_cap bigint)
returns bigint language plpgsql stable as $$
declare
    v_room integer := dtpg.room_for(p_kind, p_name);
begin
    if p_cap < 0 then
        raise exception 'The cap is %, and must be 0 or more.', p_cap using errcode = 'DT400';
    end if;
    if v_room is null then
        return (select count(*) from (
            select from dtpg.work w
            where w.kind = p_kind and w.name = p_name and dtpg.covers(p_versions, w.version)
            limit p_cap) w);
    end if;
    -- More workers would not help with what a limit holds back.
    return least(p_cap, (
        select sum(items) from (values (false, p_cap), (true, least(p_cap, v_room))) part (is_gated, cap),
        lateral (select count(*) as items from (
            select from dtpg.work w
            where w.kind = p_kind and w.name = p_name and dtpg.covers(p_versions, w.version)
              and (w.worker_id is null and dtpg.is_gated(w.history)) = part.is_gated
              -- Spares a pass over a backlog that is all held back.
              and (part.is_gated or not w.is_queued or p_kind = 'orchestration')
            limit part.cap) w) w));
end $$;
