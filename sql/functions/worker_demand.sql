-- dtpg.demand for all that the workers of one name host, also while none of them is alive.
-- Without `labels`, it counts what any of the sets of labels that they have had would allow.
create function dtpg.worker_demand(worker_name text, cap integer default 10000, labels jsonb default null)
returns bigint language plpgsql stable security definer as $$
declare
    v_route record;
    v_total bigint := 0;
    v_label_sets jsonb[] := case when labels is not null then array[dtpg.checked_labels(labels)] else array(
        select k.labels from dtpg.known_labels k where k.worker_name = worker_demand.worker_name) end;
begin
    for v_route in
        select r.kind, r.name,
               case when bool_or(r.versions = '[]') then '[]' else jsonb_agg(v.version) end as versions
        from dtpg.current_routes() r left join jsonb_array_elements(r.versions) v (version) on true
        where r.worker_name = worker_demand.worker_name group by r.kind, r.name
    loop
        v_total := v_total + dtpg.count_work(
            v_route.kind, v_route.name, v_route.versions, cap - v_total, v_label_sets);
    end loop;
    return v_total;
end $$;
comment on function dtpg.worker_demand is 'Pending plus running work items of one worker name, up to a cap.';
