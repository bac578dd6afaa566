-- External events that an orchestration has not read. None may vanish, and the code must get them
-- in the order in which they came. The caller holds the instance's lock.
--
-- An instance that continues as new leaves its unread events in `saved_events`, and its next
-- execution is given only a few of the names that the last one asked for. So a backlog costs the
-- same to work off however long it is. A turn says which names its code asked for, and is taken
-- again if it should have been given more.

-- Names match by Python's casefold, which SQL lacks. This is the same for any two names that match,
-- and for a few that do not, for which at worst a turn is taken again in vain. It keeps what
-- decomposes to ASCII, with both forms of the sharp s as "ss".
create function dtpg.casefolded(p_name text) returns text language sql immutable as $$
    select lower(case when octet_length(p_name) = length(p_name) then p_name else regexp_replace(
        replace(replace(normalize(p_name, nfkd), chr(223), 'ss'), chr(7838), 'ss') collate "C",
        '[^[:ascii:]]+', '', 'g') end collate "C")
$$;

-- Ids share these advisory locks, since the server has room for only a few thousand.
create function dtpg.event_lock(p_instance_id text) returns integer
language sql immutable as 'select hashtext(p_instance_id collate "C") & 1023';

-- A sender calls this before it reads the instance's status. Until the sender commits, no turn can
-- then end the instance because it found no event.
create function dtpg.hold_off_ending(p_instance_id text) returns void language plpgsql as $$
declare
    v_sent integer := coalesce(nullif(current_setting('dtpg.events_sent', true), '')::integer, 0);
begin
    while (select senders_wait_until from dtpg._instances where instance_id = p_instance_id)
          > clock_timestamp()
    loop
        perform pg_sleep(0.005);
    end loop;
    -- An advisory lock holds up no purge, and a row's lock no other instance. So a transaction
    -- takes the first for a few events, and the second for the rest.
    if v_sent < 8 then
        perform set_config('dtpg.events_sent', (v_sent + 1)::text, true),
                pg_advisory_xact_lock_shared(hashtext('dtpg events'), dtpg.event_lock(p_instance_id));
    else
        perform from dtpg._instances where instance_id = p_instance_id for key share;
    end if;
end $$;

-- Waits for the senders that have seen these instances live, and makes later ones see the outcome.
-- The wait is only as long as a commit, since the whole batch shares it. After that the worker
-- reports the turn by itself, until the sender's transaction has ended.
create function dtpg.shut_out_senders(p_keys bigint[]) returns void
language plpgsql set lock_timeout = '50ms' as $$
begin
    perform pg_advisory_xact_lock(hashtext('dtpg events'), l.id) from (
        select distinct dtpg.event_lock(dtpg.id_of(key)) as id from unnest(p_keys) key
        order by 1) l;  -- so that two workers cannot deadlock
    perform from dtpg._instances where key = any (p_keys) for update;
end $$;

-- Of the turns whose code has looked for events, the keys of those that must be taken again.
create function dtpg.turns_that_missed_events(p_worker_id integer, p_turns jsonb) returns bigint[]
language plpgsql as $$
begin
    if p_turns @? '$[*].looked.polled' then
        perform dtpg.shut_out_senders(array(
            select (t -> 'key')::bigint from jsonb_array_elements(p_turns) t
            where t -> 'is_ending' = 'true' and t -> 'looked' ? 'polled'));
    end if;
    return array(
        select t.key from jsonb_to_recordset(p_turns) t (key bigint, token bigint, is_ending boolean, looked jsonb)
        -- A stale turn must not rearrange the mail under the one that has replaced it.
        where case when (select token = t.token and worker_id = p_worker_id from dtpg.work_items
                         where key = t.key and execution = 0 and task = 0)
                   then dtpg.has_missed_events(t.key, t.looked, t.is_ending) end);
end $$;

-- p_looked is `Looked` of dtpg/model/exchange.py. What was missed is made ready for the next try.
create function dtpg.has_missed_events(p_key bigint, p_looked jsonb, p_is_ending boolean) returns boolean
language plpgsql as $$
declare
    v_instance record;
    v_names text[];
begin
    select execution, read_to, all_at_once_to into v_instance from dtpg._instances where key = p_key;
    if v_instance.execution > 1 then
        if v_instance.all_at_once_to > greatest(v_instance.read_to, (p_looked -> 'seen_to')::bigint) then
            return true;  -- the reply had no room for its mail
        end if;
        v_names := array(
            select n.key from jsonb_each(p_looked -> 'before') n
            where (select id from dtpg.saved_events where key = p_key and casefolded_name = dtpg.casefolded(n.key)
                   order by id limit 1) < n.value::bigint);
        if v_names <> '{}' then
            perform dtpg.restore_events(p_key, v_names, (p_looked -> 'more')::integer);
            return true;
        end if;
    end if;
    return p_is_ending and p_looked ? 'polled' and dtpg.would_end_past_events(p_key, p_looked);
end $$;

-- A steady sender could have every try rejected. So clients then wait for the next try, for about as
-- long as its replay may take. Instances that send cannot wait, and get ten tries: what they send
-- after that goes unread.
create function dtpg.would_end_past_events(p_key bigint, p_looked jsonb) returns boolean
language plpgsql as $$
declare
    v_names text[] := array(select dtpg.casefolded(jsonb_array_elements_text(p_looked -> 'polled')));
    v_instance record;
    v_last_missed bigint;
    v_has_sends boolean;
begin
    select instance_id, coalesce(rejected_endings, 0) < 10 as counts_any_sender into v_instance
    from dtpg._instances where key = p_key;
    select max(id) into v_last_missed from dtpg.inbox
    where key = p_key and id > (p_looked -> 'seen_to')::bigint and type = 'event'
      and dtpg.casefolded(name) = any (v_names) and (sender_key is null or v_instance.counts_any_sender);
    v_has_sends := exists (
        select from dtpg.sends where target_id = v_instance.instance_id and type = 'event'
          and dtpg.casefolded(name) = any (v_names) and (sender_key is null or v_instance.counts_any_sender));
    if v_last_missed is null and not v_has_sends then
        return false;
    end if;

    update dtpg._instances
    set all_at_once_to = coalesce(v_last_missed, all_at_once_to),
        rejected_endings = coalesce(rejected_endings, 0) + 1,
        senders_wait_until = clock_timestamp() + make_interval(secs => least(1 + (p_looked -> 'more')::float8 / 5000, 20))
    where key = p_key;
    if v_has_sends then
        perform dtpg.relay_now(v_instance.instance_id);
    end if;
    return true;
end $$;

-- Moves up to p_count saved events of each of these names back to the inbox, for the next turn.
create function dtpg.restore_events(p_key bigint, p_names text[], p_count integer) returns void
language plpgsql as $$
begin
    with taken as (
        delete from dtpg.saved_events where ctid = any (array(
            select e.ctid from (select distinct dtpg.casefolded(unnest(p_names))) n (name), lateral (
                select ctid, sum(dtpg.size(payload)) over (order by id) - dtpg.size(payload) as before
                from dtpg.saved_events where key = p_key and casefolded_name = n.name order by id limit p_count) e
            where e.before < dtpg.batch_bytes()))
        returning id, name, payload),
    restored as (
        insert into dtpg.inbox (key, id, type, name, payload) overriding system value
        select p_key, id, 'event', name, payload from taken)
    update dtpg._instances
    set read_to = least(read_to, r.first_id - 1),
        all_at_once_to = greatest(r.last_id, case when all_at_once_to > read_to then all_at_once_to end)
    from (select min(id) as first_id, max(id) as last_id from taken) r
    where key = p_key and r.first_id is not null;
end $$;

-- At a continue-as-new. p_unread is `Unread` of dtpg/model/exchange.py.
create function dtpg.carry_events(p_key bigint, p_unread jsonb) returns void language plpgsql as $$
declare
    v_last_left bigint;
    v_names_left text[];
    v_names text[];
begin
    if not (p_unread ? 'events' or exists (select from dtpg.inbox where key = p_key)
            or exists (select from dtpg.saved_events where key = p_key)) then
        update dtpg._instances set all_at_once_to = null where key = p_key and all_at_once_to is not null;
        return;
    end if;
    delete from dtpg.inbox where key = p_key and id = any (array(
        select jsonb_array_elements(p_unread -> 'taken')::bigint));
    if p_unread ? 'is_dropped' then
        delete from dtpg.saved_events where key = p_key;
        delete from dtpg.inbox where key = p_key and type = 'event'
          and id <= (select all_at_once_to from dtpg._instances where key = p_key);
    end if;
    if p_unread ? 'is_dropped' then
        -- What no execution has been given yet stays in the inbox.
        update dtpg._instances set all_at_once_to = null where key = p_key;
        return;
    end if;

    -- A few are left in the inbox, so that working off a backlog moves each event only once.
    with waiting as (
        delete from dtpg.inbox where key = p_key and type = 'event' and (p_unread ? 'events' or exists (
            select from dtpg.inbox where key = p_key and type = 'event' offset 32))
        returning id, name, payload)
    insert into dtpg.saved_events (key, id, casefolded_name, name, payload)
    select p_key, id, dtpg.casefolded(name), name, payload from (
        select * from jsonb_to_recordset(p_unread -> 'events') e (id bigint, name text, payload text)
        union all
        select * from waiting) e;
    select max(id), array_agg(dtpg.casefolded(name)) into v_last_left, v_names_left
    from dtpg.inbox where key = p_key and type = 'event';
    update dtpg._instances set all_at_once_to = v_last_left where key = p_key;

    v_names := array(select n from jsonb_array_elements_text(p_unread -> 'names') n
                     where dtpg.casefolded(n) <> all (coalesce(v_names_left, '{}')));
    if v_names <> '{}' then
        perform dtpg.restore_events(p_key, v_names, 8);
    end if;
end $$;

-- An ended child's history is about to go. The events in it that went unread are saved for its next attempt.
create function dtpg.save_unread_history(p_key bigint) returns void language plpgsql as $$
begin
    insert into dtpg.saved_events (key, id, casefolded_name, name, payload)
    -- Release 0.1 recorded no sequence.
    select p_key, coalesce(id, nextval('dtpg.inbox_id_seq')), dtpg.casefolded(name), name, payload
    from dtpg.unread_history(p_key);
end $$;

-- The events in an ended instance's history that went unread, which are the last of their names.
create function dtpg.unread_history(p_key bigint) returns table (id bigint, name text, payload text)
language sql stable as $$
    with unread as (
        select lower(name collate "C") as name, sum(count) as count from (
            select key as name, value::bigint as count
            from jsonb_each((select unread_events from dtpg._instances where key = p_key))
            union all
            select name, -1 from dtpg.inbox where key = p_key and type = 'event'
            union all
            select name, -1 from dtpg.saved_events where key = p_key) n
        group by 1 having sum(count) > 0),
    raised as (
        select e.*, h.turn, row_number() over (
                   partition by lower(e.name collate "C")
                   order by e.sequence desc nulls last, h.turn desc, e.place desc) as from_last
        from dtpg.history h,
        rows from (json_to_recordset(dtpg.expand_events(h.events)) as (type text, sequence bigint, name text, input text))
            with ordinality e (type, sequence, name, input, place)
        where exists (select from unread) and h.key = p_key and e.type = 'EventRaised')
    select r.sequence, r.name, r.input
    from raised r where r.from_last <= (select count from unread u where u.name = lower(r.name collate "C"))
    order by r.turn, r.place
$$;

create function dtpg.count_unread(p_key bigint, p_names text[]) returns void language plpgsql as $$
begin
    update dtpg._instances set unread_events = (
        select jsonb_object_agg(name, count) from (
            select name, sum(count) as count from (
                select key as name, value::bigint as count from jsonb_each(unread_events)
                union all
                select unnest(p_names), 1) n
            group by name) n)
    where key = p_key and p_names <> '{}';
end $$;

-- Counts the events that these ended instances never got to, and adds them to their histories.
-- A failed one keeps them where they are, for a rewind.
create function dtpg.record_unread(p_keys bigint[]) returns void language plpgsql as $$
declare
    v_instance record;
begin
    for v_instance in
        select key, status, turns from dtpg._instances o where key = any (p_keys)
          and (exists (select from dtpg.inbox where key = o.key and type = 'event' offset 0)
               or exists (select from dtpg.saved_events where key = o.key offset 0))
    loop
        perform dtpg.count_unread(v_instance.key, array(
            select name from dtpg.inbox where key = v_instance.key and type = 'event'
            union all
            select name from dtpg.saved_events where key = v_instance.key));
        continue when v_instance.status = 'failed';

        with waiting as (
            delete from dtpg.inbox where key = v_instance.key and type = 'event' returning id, name, payload),
        saved as (delete from dtpg.saved_events where key = v_instance.key returning id, name, payload),
        recorded as (
            insert into dtpg.history (key, turn, events)
            select v_instance.key, v_instance.turns - 1 + row_number() over (order by part),
                   json_strip_nulls(json_agg(json_build_object(
                       'type', 'EventRaised', 'timestamp', dtpg.now(), 'name', name, 'input', payload,
                       'sequence', id) order by id))
            from (select *, sum(dtpg.size(payload) + 1000) over (order by id) / dtpg.batch_bytes() as part
                  from (select * from waiting union all select * from saved) e) e
            group by part
            returning turn)
        update dtpg._instances set turns = (select max(turn) + 1 from recorded) where key = v_instance.key;
    end loop;
end $$;

-- For events whose target has ended, is gone or has been replaced. One that was sent before the end
-- went unread, and a failed instance may yet be rewound. The others are dead letters.
create function dtpg.keep_late_events(p_sends dtpg.sends[]) returns void language plpgsql as $$
declare
    v_target record;
begin
    for v_target in
        with late as materialized (
            select s.*, o.key, o.status, coalesce(o.status = 'failed' or s.created_at <= o.updated_at, false) as is_kept
            from unnest(p_sends) s left join lateral (
                select key, status, updated_at from dtpg._instances
                where instance_id = s.target_id and coalesce(key = s.target_key, true) and dtpg.has_ended(status)
                for no key update skip locked) o on true),
        kept as (
            insert into dtpg.inbox (key, type, name, payload) select key, type, name, payload from late where is_kept),
        lost as (
            insert into dtpg._dead_letters (type, target_id, name, sender_id, payload, tenant, failure)
            select 'event', target_id, name, dtpg.id_of(sender_key), payload,
                   coalesce(tenant, dtpg.tenant_of(key)), case
                when key is not null then dtpg.failure('OrchestrationFinishedError',
                    format('The orchestration "%s" is %s, and takes no more events.', target_id, status))
                when target_key is not null then dtpg.failure('OrchestrationNotFoundError',
                    format('The orchestration "%s" was purged or replaced before the event reached it.', target_id))
                else dtpg.failure('OrchestrationNotFoundError',
                    format('No orchestration has the id "%s".', target_id)) end
            from late where not is_kept)
        select key, status, array_agg(name) as names from late where is_kept group by key, status
    loop
        if v_target.status = 'failed' then
            perform dtpg.count_unread(v_target.key, v_target.names);
        else
            perform dtpg.record_unread(array[v_target.key]);
        end if;
    end loop;
end $$;
