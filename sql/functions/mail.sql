-- What a turn is given to read. Each row is a `Message` of dtpg/model/exchange.py.

create function dtpg.as_mail(p_message dtpg.inbox) returns json language sql stable as $$
    select json_build_array(
        (p_message).key, (p_message).id, (p_message).type, (p_message).execution, (p_message).task,
        (p_message).name, (p_message).payload, (p_message).sender_key, (p_message).worker_id,
        (p_message).worker, (p_message).attempt, (p_message).started_at)
$$;

-- The unread messages of instances whose turn the worker holds. Each gets a prefix of its inbox,
-- possibly an empty one: what does not fit is left for its next turn.
create function dtpg.read_mail(p_lease dtpg._workers, p_keys bigint[]) returns json language plpgsql as $$
declare
    v_mail json[];
    v_with_mail_ahead bigint[];
begin
    select array_agg(dtpg.as_mail(m.message)) filter (where m.id is not null),
           array_agg(m.key) filter (where m.has_mail_ahead)
    into v_mail, v_with_mail_ahead
    from (select k.key, o.has_mail_ahead, i.id, i.message,
                 coalesce(sum(i.bytes) over (rows unbounded preceding) - i.bytes, 0) as before
          from unnest(p_keys) k (key)
          cross join lateral (
              select kind, read_to, locked_by, one_by_one_to,
                     case when kind = 'orchestration' then all_at_once_to > read_to
                          when p_lease.operations ? name
                              then dtpg.has_waiting_signals(p_lease.operations, instance_id, locked_by)
                     end as has_mail_ahead
              from dtpg._instances where key = k.key offset 0) o
          left join lateral (
              select i.id, i as message, dtpg.size(i.payload) as bytes from dtpg.inbox i
              where o.has_mail_ahead is not true and i.key = k.key and i.id > o.read_to
                and i.id < case when o.kind = 'entity'
                                then dtpg.next_lock_change(k.key, o.read_to, o.locked_by)
                                else 9223372036854775807 end
                and dtpg.is_admitted(i.sender_key, o.locked_by)
              order by i.id
              limit case when o.read_to < o.one_by_one_to then 1 else 1000 end) i on true
          limit 20000) m
    where m.before < dtpg.batch_bytes();
    if v_with_mail_ahead is not null then
        v_mail := v_mail || dtpg.read_mail_ahead(p_lease, v_with_mail_ahead);
    end if;
    return to_json(v_mail);
end $$;

-- What must come before any other mail: an entity's signals that have waited for this worker's
-- operations, and the messages that an orchestration's turn must see together.
create function dtpg.read_mail_ahead(p_lease dtpg._workers, p_keys bigint[]) returns json[]
language plpgsql as $$
begin
    return array(
        select dtpg.as_mail(i.message) from unnest(p_keys) k (key),
        lateral (select read_to, all_at_once_to from dtpg._instances where key = k.key offset 0) o,
        lateral (select i as message from dtpg.inbox i
                 where key = k.key and id > o.read_to and id <= o.all_at_once_to order by id) i
    ) || array(
        select json_build_array(key, id, 'waiting_signal', null, null, name, payload, null, null, null)
        from (select k.key, s.id, s.name, s.payload,
                     sum(dtpg.size(s.payload)) over (rows unbounded preceding) - dtpg.size(s.payload) as before
              from unnest(p_keys) k (key),
              lateral (select instance_id, locked_by from dtpg._instances where key = k.key offset 0) o,
              lateral (select * from dtpg.waiting_signals(p_lease.operations, o.instance_id, o.locked_by) limit 100) s) s
        where before < dtpg.batch_bytes());
end $$;
