-- Only a worker can know which of its slots are held by code that it cannot stop, so it reports them.

-- Replaces the worker's last report. p_stuck is a list of `Stuck` of dtpg/store/attempts.py.
create function dtpg.report_stuck(p_worker_id integer, p_stuck jsonb) returns void
language plpgsql security definer as $$
begin
    delete from dtpg.stuck_work where worker_id = p_worker_id;
    insert into dtpg.stuck_work (worker_id, kind, since, name, version, instance_id, reason)
    select l.worker_id, s.kind, dtpg.now() - make_interval(secs => s.seconds), s.name, s.version,
           s.instance_id, s.reason
    from (select worker_id from dtpg._workers where worker_id = p_worker_id for key share) l,
         jsonb_to_recordset(p_stuck)
             s (kind dtpg.kind, name text, version text, instance_id text, reason text, seconds float8);
end $$;

-- For `dtpg doctor`: the hundred oldest groups of stuck code, each with its oldest instance.
create function dtpg.stuck_routes() returns json language plpgsql stable as $$
begin
    return (
        select coalesce(json_agg(g), '[]') from (
            select s.kind, s.name, s.version, s.reason, l.name as worker, count(*) as count,
                   min(s.since) as since, (array_agg(s.instance_id order by s.since))[1] as instance_id
            from dtpg.stuck_work s join dtpg._workers l using (worker_id)
            where dtpg.is_live(l.seen_at)
            group by s.kind, s.name, s.version, s.reason, l.name
            order by min(s.since) limit 100) g);
end $$;
