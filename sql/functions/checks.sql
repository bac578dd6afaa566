-- Checks on what enters from outside. Error codes:
--   DT400 a bad argument   DT404 no such instance   DT406 no such schedule   DT409 the id is taken   DT410 it has ended
--   DT412 the wrong status for this   DT413 past a limit   DT419 the worker's lease is gone
--   DT423 a stored payload was collected before its reference came
--   DT425 a transactional activity committed by itself

create function dtpg.check_name(p_what text, p_value text) returns void language plpgsql as $$
begin
    if p_value is null or p_value !~ '\S' then
        raise exception 'The % is empty.', p_what using errcode = 'DT400';
    elsif octet_length(p_value) > 512 then
        raise exception 'The % is % bytes long, and the limit is 512.', p_what, octet_length(p_value)
            using errcode = 'DT413';
    end if;
end $$;

create function dtpg.check_instance_id(p_id text) returns void language plpgsql as $$
begin
    perform dtpg.check_name('instance id', p_id);
    if p_id like '@%' then
        raise exception 'The instance id "%" begins with @, which marks an entity.', p_id
            using errcode = 'DT400';
    end if;
end $$;

-- Every client must be able to hold it, in any time zone.
create function dtpg.check_time(p_what text, p_value timestamptz) returns void language plpgsql strict as $$
begin
    if extract(year from p_value) not between 2 and 9998 then
        raise exception '% is %, which is no usable time.', p_what, p_value using errcode = 'DT400';
    end if;
end $$;

create function dtpg.check_tags(p_tags jsonb) returns void language plpgsql strict as $$
declare
    v_count integer;
begin
    if jsonb_typeof(p_tags) <> 'object' or p_tags @? 'strict $.* ? (@.type() != "string")' then
        raise exception 'The tags must be an object of strings.' using errcode = 'DT400';
    end if;
    v_count := (select count(*) from jsonb_object_keys(p_tags));
    if v_count > 100 then
        raise exception 'There are % tags, and the limit is 100.', v_count using errcode = 'DT413';
    end if;
    perform dtpg.check_name('tag name', t.key),
            case when t.value <> '' then dtpg.check_name('tag ' || t.key, t.value) end
    from jsonb_each_text(p_tags) t;
end $$;

-- Works on the text: as jsonb, a legal payload of tiny arrays would take hundreds of megabytes.
create function dtpg.depth(p_json text) returns integer language plpgsql immutable as $$
declare
    -- The brackets outside strings, all made square.
    v_brackets text collate "C" := translate(regexp_replace(
        translate(replace(replace(p_json, chr(92) || chr(92), ''), chr(92) || '"', ''), ',: ', ''),
        '"[^"]*"|[^][{}"]+', '', 'g'), '{}', '[]');
    v_width integer;
begin
    -- Filling a valley, such as ]][[, leaves the highest peak as high as it was.
    while strpos(v_brackets, '][') > 0 loop
        foreach v_width in array '{64, 16, 4, 1}'::integer[] loop
            v_brackets := replace(v_brackets, repeat(']', v_width) || repeat('[', v_width), '');
        end loop;
    end loop;
    return octet_length(v_brackets) / 2;
end $$;

-- Returns the payload as it is stored. JSON's null is None, and SQL's null is no payload.
create function dtpg.checked_payload(p_what text, p_value json) returns text language plpgsql as $$
declare
    v_text text := p_value::text;
begin
    if octet_length(v_text) > 16777216 then
        raise exception 'The % is % bytes long, and the limit is 16777216.',
            p_what, octet_length(v_text) using errcode = 'DT413';
    end if;
    if octet_length(v_text) > 400 and dtpg.depth(v_text) > 200 then
        raise exception 'The % is nested more than 200 levels deep, which is the limit.', p_what
            using errcode = 'DT413';
    end if;
    return case when json_typeof(p_value) = 'null' then 'null'
                when dtpg.is_sealed(v_text) then ' ' || v_text  -- so that it is not taken for an envelope
                else v_text end;
end $$;

create function dtpg.entity_id(p_name text, p_key text) returns text language plpgsql as $$
begin
    perform dtpg.check_name('entity name', p_name), dtpg.check_name('entity key', p_key);
    if p_name || p_key like '%@%' then
        raise exception 'An entity''s name and key cannot contain @.' using errcode = 'DT400';
    end if;
    perform dtpg.check_name('entity id', '@' || p_name || '@' || p_key);
    -- ASCII letters only, so that neither the server's locale nor the caller's language matters.
    return '@' || lower(p_name collate "C") || '@' || p_key;
end $$;
