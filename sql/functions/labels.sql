-- A requirement says which workers may take a piece of work: {label: [value, ...]}, with the values
-- sorted so that equal requirements share a queue. It is '{}' for work that any worker may take.
-- Labels say what a worker is. They are stored in the same shape, with one value in each list.

-- Whether these labels satisfy the requirement. It uses no query, since a claim may ask it of hundreds
-- of queues. Of two objects' values for a key, `||` keeps the second's.
create function dtpg.meets(p_labels jsonb, p_require jsonb) returns boolean language sql immutable as $$
    select (p_require || p_labels) = p_labels    -- it has each label that is required
       and (p_labels || p_require) @> p_labels   -- with a value that is listed
$$;

-- Each worker also has a label of its own, which no user can write. To require it is to pin work there.
create function dtpg.labels_of(p_worker dtpg._workers) returns jsonb language sql stable as $$
    select (p_worker).labels || jsonb_build_object('@worker', array[(p_worker).worker_id::text])
$$;

create function dtpg.unpinned(p_require jsonb) returns jsonb
language sql immutable as $$ select p_require - '@worker' $$;

create function dtpg.pin_in(p_require jsonb) returns integer
language sql immutable as $$ select (p_require #>> '{@worker,0}')::integer $$;

create function dtpg.has_labels(p_worker dtpg._workers, p_require jsonb) returns boolean
language plpgsql stable as $$
begin
    return dtpg.meets(dtpg.labels_of(p_worker), p_require);
end $$;

-- What an index entry can hold beside the longest name and version.
create function dtpg.requirement_bytes() returns integer language sql immutable as 'select 1000';

-- What satisfies both. A label for which they have no value in common is left with none.
create function dtpg.narrowed(p_inherited jsonb, p_own jsonb) returns jsonb language plpgsql immutable as $$
begin
    if p_own is null or p_inherited = '{}' or p_inherited = p_own then
        return coalesce(p_own, p_inherited);
    end if;
    return p_inherited || p_own || coalesce((
        select jsonb_object_agg(o.key, to_jsonb(array(
            select value from jsonb_array_elements_text(o.value) where p_inherited -> o.key ? value)))
        from jsonb_each(p_own) o where p_inherited ? o.key), '{}');
end $$;

-- As in "gpu=a100|h100,region=eu".
create function dtpg.describe_requirement(p_require jsonb) returns text language plpgsql immutable as $$
begin
    return (select string_agg(key || '=' || array_to_string(array(select jsonb_array_elements_text(value)), '|'),
                              ',' order by key collate "C")
            from jsonb_each(p_require));
end $$;

-- The failure of a call or a child whose own requirement cannot be added to the one that it inherits,
-- or null if it can.
create function dtpg.conflict_between(p_inherited jsonb, p_own jsonb) returns text language plpgsql stable as $$
declare
    v_both jsonb;
begin
    if p_own is null or p_inherited = '{}' or p_inherited = p_own then  -- the usual cases, which need no query
        return null;
    end if;
    v_both := dtpg.narrowed(p_inherited, p_own);
    if v_both @? 'strict $.* ? (@.size() == 0)' then
        return dtpg.failure('InvalidArgumentError', format(
            'No worker can have both %s, which this call requires, and %s, which its orchestration requires. '
            'A call can only narrow what it inherits: require less of the orchestration.',
            dtpg.describe_requirement(p_own), dtpg.describe_requirement(p_inherited)));
    elsif pg_column_size(v_both) > dtpg.requirement_bytes() * 1.5 then
        return dtpg.failure('LimitExceededError',
            'Together with what it inherits, this call''s requirement is too long. Require fewer labels or values.');
    end if;
    return null;
end $$;

create function dtpg.check_label(p_label text, p_value jsonb) returns void language plpgsql immutable as $$
begin
    if p_label collate "C" !~ '^[A-Za-z0-9][A-Za-z0-9._/-]{0,62}$' then
        raise exception 'The label "%" must be 1 to 63 letters, digits and . _ / -, and begin with a letter or a digit.',
            left(p_label, 80) using errcode = 'DT400';
    elsif jsonb_typeof(p_value) <> 'string' then
        raise exception 'The label "%" has the value %, which must be a string.', p_label, left(p_value::text, 80)
            using errcode = 'DT400';
    elsif (p_value #>> '{}') collate "C" !~ '^[A-Za-z0-9._/:+-]{1,253}$' then
        raise exception 'The label "%" has the value %, which must be 1 to 253 letters, digits and . _ / : + -.',
            p_label, left(p_value::text, 80) using errcode = 'DT400';
    end if;
end $$;

-- Counts as dtpg/model/labels.py does. Each label and each value also takes some bytes to store.
create function dtpg.check_labels_size(p_what text, p_labels jsonb) returns void language plpgsql immutable as $$
declare
    v_bytes integer := (
        select sum(length(key) + 16 + (select sum(length(v) + 4) from jsonb_array_elements_text(value) v))
        from jsonb_each(p_labels));
begin
    if v_bytes > dtpg.requirement_bytes() then
        raise exception 'The % is % bytes long, and the limit is %. Use fewer or shorter labels.',
            p_what, v_bytes, dtpg.requirement_bytes() using errcode = 'DT413';
    end if;
end $$;

-- Takes {label: value}, and returns it as it is stored.
create function dtpg.checked_labels(p_labels jsonb) returns jsonb language plpgsql immutable strict as $$
begin
    if jsonb_typeof(p_labels) <> 'object' then
        raise exception 'The labels must be an object of strings, such as {"region": "eu"}.' using errcode = 'DT400';
    end if;
    perform dtpg.check_label(key, value) from jsonb_each(p_labels);
    p_labels := coalesce((select jsonb_object_agg(key, jsonb_build_array(value)) from jsonb_each(p_labels)), '{}');
    perform dtpg.check_labels_size('set of labels', p_labels);
    return p_labels;
end $$;

-- Returns it as it is stored. A caller may give one value in place of a list.
create function dtpg.checked_requirement(p_require jsonb) returns jsonb language plpgsql immutable strict as $$
declare
    v_label record;
    v_stored jsonb := '{}';
begin
    if jsonb_typeof(p_require) <> 'object' then
        raise exception 'The requirement must be an object, such as {"region": "eu", "gpu": ["a100", "h100"]}.'
            using errcode = 'DT400';
    end if;
    for v_label in select key, '[]' || value as allowed from jsonb_each(p_require) loop
        if v_label.allowed = '[]' then
            raise exception 'The label "%" is required with no value, which no worker has. List one, or leave it out.',
                left(v_label.key, 80) using errcode = 'DT400';
        end if;
        perform dtpg.check_label(v_label.key, value) from jsonb_array_elements(v_label.allowed);
        v_stored := v_stored || jsonb_build_object(v_label.key, array(
            select distinct value collate "C" from jsonb_array_elements_text(v_label.allowed) order by 1));
    end loop;
    perform dtpg.check_labels_size('requirement', v_stored);
    return v_stored;
end $$;

-- Labels that differ for each process, such as its host, would pile up, so a name keeps its latest hundred sets.
-- The caller holds the lock of that name's routes.
create function dtpg.record_labels(p_worker dtpg._workers) returns void language plpgsql as $$
begin
    insert into dtpg.known_labels (worker_name, labels, last_seen_at)
    values (p_worker.name, p_worker.labels, dtpg.now())
    on conflict (worker_name, labels) do update set last_seen_at = excluded.last_seen_at;
    delete from dtpg.known_labels where ctid = any (array(
        select ctid from dtpg.known_labels where worker_name = p_worker.name order by last_seen_at desc offset 100));
end $$;
