-- The unread messages of instances whose turn the worker holds. Each gets a prefix of its inbox,
-- possibly an empty one: what does not fit is left for its next turn.
create function dtpg.read_mail(p_lease dtpg.leases, p_keys bigint[]) returns json language plpgsql as $$
begin
    return (
        select json_agg(json_build_array(
                   m.key, m.id, m.type, m.execution, m.task, m.name, m.payload, m.sender_key,
                   m.worker_id, m.worker, m.attempt, m.started_at))
        from (select i.*, sum(dtpg.size(i.payload)) over (rows unbounded preceding)
                              - dtpg.size(i.payload) as before
              from unnest(p_keys) k (key),
              lateral (select kind, read_to, locked_by, one_by_one_to
                       from dtpg.orchestrations where key = k.key offset 0) o,
              lateral (select * from dtpg.inbox i
                       where i.key = k.key and i.id > o.read_to
                         and i.id < case when o.kind = 'entity'
                                         then dtpg.next_lock_change(k.key, o.read_to, o.locked_by)
                                         else 9223372036854775807 end
                         and dtpg.is_admitted(i.sender_key, o.locked_by)
                       order by i.id
                       limit case when o.read_to < o.one_by_one_to then 1 else 1000 end) i
              limit 20000) m
        where m.before < dtpg.batch_bytes());
end $$;
