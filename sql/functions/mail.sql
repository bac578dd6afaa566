-- What a turn is given to read. Each row is a `Message` of dtpg/model/exchange.py.

create function dtpg.as_mail(p_message dtpg.inbox) returns json language sql stable as $$
    select json_build_array(
        (p_message).key, (p_message).id, (p_message).type, (p_message).execution, (p_message).task,
        (p_message).name, (p_message).payload, (p_message).sender_key, (p_message).worker_id,
        (p_message).worker, (p_message).attempt, (p_message).started_at, (p_message).tenant)
$$;

-- The unread messages of instances whose turn the worker holds: p_keys, and those of p_asked that it
-- does hold. Each gets a prefix of its inbox, possibly an empty one. The rest is left for its next turn.
create function dtpg.read_mail(p_worker dtpg._workers, p_keys bigint[], p_asked jsonb) returns json
language plpgsql as $$
declare
    v_message dtpg.inbox;
    v_bytes bigint := 0;
    v_mail json[];
    v_has_mail_ahead boolean;
begin
    if p_asked is not null then
        p_keys := p_keys || array(
            select k.key::bigint from jsonb_array_elements(p_asked) k (key)
            where p_worker.worker_id = (select worker_id from dtpg.work_items
                                        where key = k.key::bigint and execution = 0 and task = 0));
    end if;
    for v_message in
        select i.* from unnest(p_keys) k (key)
        cross join lateral (
            select kind, read_to, locked_by, one_by_one_to,
                   case when kind = 'orchestration' then all_at_once_to > read_to
                        when p_worker.operations ? name
                            then dtpg.has_waiting_signals(p_worker.operations, instance_id, locked_by)
                   end as has_mail_ahead
            from dtpg._instances where key = k.key offset 0) o
        left join lateral (
            select * from dtpg.inbox
            where o.has_mail_ahead is not true and key = k.key and id > o.read_to
              and id < case when o.kind = 'entity' then dtpg.next_lock_change(k.key, o.read_to, o.locked_by)
                            else 9223372036854775807 end  -- no bound
              and dtpg.is_admitted(sender_key, o.locked_by)
            order by id limit case when o.read_to < o.one_by_one_to then 1 else 1000 end) i on true
        where o.has_mail_ahead or i.id is not null
        limit 20000
    loop
        if v_message.id is null then  -- the empty row of an instance that has mail ahead
            v_has_mail_ahead := true;
        elsif v_bytes < dtpg.batch_bytes() then
            v_mail := v_mail || dtpg.as_mail(v_message);
            v_bytes := v_bytes + dtpg.full_size(v_message.payload);
        end if;
    end loop;
    if v_has_mail_ahead then
        v_mail := v_mail || dtpg.read_mail_ahead(p_worker, p_keys);
    end if;
    return to_json(v_mail);
end $$;

create function dtpg.delete_read_mail(p_turns dtpg.committed_turn[]) returns void language plpgsql as $$
begin
    delete from dtpg.inbox where ctid = any (array(
        select i.ctid from unnest(p_turns) t, lateral (
            select ctid from dtpg.inbox
            where key = t.key and id > t.read_from and id <= t.read_to
              and dtpg.is_admitted(sender_key, t.locked_by) offset 0) i));
end $$;

-- What must come before any other mail: an entity's signals that have waited for this worker's
-- operations, and the messages that an orchestration's turn must see together.
create function dtpg.read_mail_ahead(p_worker dtpg._workers, p_keys bigint[]) returns json[]
language plpgsql as $$
begin
    return array(
        select dtpg.as_mail(i.message) from unnest(p_keys) k (key),
        lateral (select read_to, all_at_once_to from dtpg._instances where key = k.key offset 0) o,
        lateral (select i as message from dtpg.inbox i
                 where key = k.key and id > o.read_to and id <= o.all_at_once_to order by id) i
    ) || array(
        -- The fields of dtpg.as_mail. A waiting signal is a dead letter, and is in no inbox.
        select json_build_array(key, id, 'waiting_signal', null, null, name, payload, null, null, null, null, null, tenant)
        from (select k.key, s.id, s.name, s.payload, s.tenant,
                     sum(dtpg.size(s.payload)) over (rows unbounded preceding) - dtpg.size(s.payload) as before
              from unnest(p_keys) k (key),
              lateral (select instance_id, locked_by from dtpg._instances where key = k.key offset 0) o,
              lateral (select * from dtpg.waiting_signals(p_worker.operations, o.instance_id, o.locked_by)
                       limit 100) s) s
        where before < dtpg.batch_bytes());
end $$;
