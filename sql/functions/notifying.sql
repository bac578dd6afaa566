-- Notifications are hints: polling alone would be correct. Any role may listen, so they carry
-- hashes and keys, never a user's text.
--
-- A notifying transaction holds one lock of the whole cluster until its commit is flushed and
-- replicated, so such commits go one at a time. Workers and clients therefore collect theirs, and
-- send them just after the commit, in a transaction that has nothing to flush.
--
-- With `notify_first`, a call commits without a flush, notifies, and then waits for the flush before
-- it answers. So the next worker wakes while the disk is busy. It can do nothing with what it sees
-- until a commit of its own is flushed, which comes later in the log. A client acts on what it reads
-- with no such commit, so this is only for calls that change nothing which a client acts on.

create function dtpg.notify(p_channel text, p_payload text) returns void language plpgsql as $$
declare
    v_collected text := current_setting('dtpg.notifications', true);
begin
    if v_collected <> '' then
        v_collected := set_config('dtpg.notifications', concat(v_collected, p_channel, ':', p_payload, ';'), true);
    else
        perform pg_notify(p_channel, p_payload);
    end if;
end $$;

create function dtpg.send_notifications(p_collected text) returns void language plpgsql
set search_path = pg_catalog, pg_temp as $$
declare
    -- Merely reading the catalog can write to the log, and the commit would then wait with that lock.
    v_one text := set_config('synchronous_commit', 'off', true);
begin
    foreach v_one in array string_to_array(btrim(p_collected, ';'), ';') loop
        v_one := pg_notify(split_part(v_one, ':', 1), split_part(v_one, ':', 2));  -- cheaper than `perform`
    end loop;
end $$;

-- Makes this transaction's commit wait until all earlier ones are flushed and replicated. A commit waits
-- only if its transaction has written something, hence the write.
create function dtpg.flush_on_commit() returns void language plpgsql security definer as $$
begin
    perform setval('dtpg.flushes', 1);
end $$;

create function dtpg.channel(p_kind dtpg.kind, p_name text) returns text language sql stable as $$
    select 'dtpg_' || to_hex(hashtextextended(p_kind::text || ':' || p_name, 0))
$$;

-- Tells the hosts of these queues where their new work begins: the queue, the position, and whether
-- it is of new instances and of suspects.
create function dtpg.announce(p_cursors dtpg.queue_cursor[], p_except integer[] default null) returns void
language plpgsql as $$
declare
    v_cursor dtpg.queue_cursor;
    v_queue dtpg.queues;
begin
    foreach v_cursor in array coalesce(p_cursors, '{}') loop
        continue when v_cursor.queue_id = any (p_except);
        select * into v_queue from dtpg.queues where id = v_cursor.queue_id;
        continue when not found;  -- the queues of a pinned worker are deleted once it has gone
        perform dtpg.notify(dtpg.channel(v_queue.kind, v_queue.name), concat_ws(
            ' ', v_queue.id, v_cursor.position, dtpg.is_new(v_queue.kind, v_queue.history), v_queue.is_suspect));
    end loop;
end $$;

-- Tells every worker that maintenance has something to do, or will soon.
create function dtpg.announce_maintenance() returns void language plpgsql as $$
begin
    perform dtpg.notify('dtpg_maintenance', '');
end $$;

-- Tells waiting clients which instances have started or ended, or a worker which have mail.
create function dtpg.announce_instances(p_channel text, p_keys bigint[]) returns void
language plpgsql as $$
begin
    for v_from in 1 .. cardinality(p_keys) by 350 loop  -- a payload must be under 8000 bytes
        perform dtpg.notify(p_channel, array_to_string(p_keys[v_from : v_from + 349], ' '));
    end loop;
end $$;

-- Few clients wait for a start, and a notification wakes every listener of the database. So a
-- client that listens for starts shares this lock, and cannot have it while one goes unannounced.
create function dtpg.is_start_awaited() returns boolean language sql as $$
    select not pg_try_advisory_xact_lock(hashtext('dtpg started'), 0)
$$;

-- A flood of single starts would wake every listener for each. So in any 50 ms only the first 25
-- announce themselves, the next tells the workers to look when that time is up, and the rest
-- stay quiet. Returns until when this request may stay quiet, or null.
create function dtpg.join_flood() returns timestamptz language plpgsql security definer as $$
declare
    -- The sequence holds the number of the period above its lowest 20 bits, and the count in them.
    v_period bigint := floor(date_part('epoch', clock_timestamp()) * 20);
    v_place bigint := nextval('dtpg.flood') - (v_period << 20);
begin
    if v_place < 0 or v_place >= 2 << 20 then  -- a new period, or the clock was set back
        v_place := setval('dtpg.flood', v_period << 20);
    elsif v_place = 25 then
        perform dtpg.notify('dtpg_maintenance', 'flood');
    elsif v_place between 26 and (1 << 20) - 1 then
        return to_timestamp((v_period + 1) / 20.0);
    end if;
    return null;
end $$;
