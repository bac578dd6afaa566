-- `version` is this schema's. A release that needs `oldest_supported` or later can use it.
create function dtpg.schema_version(out version integer, out oldest_supported integer)
language sql immutable as 'select 2, 2';

-- The moment that many seconds from now, or null for null.
create function dtpg.after(p_seconds jsonb) returns timestamptz
language sql stable as 'select dtpg.now() + make_interval(secs => p_seconds::float8)';

create function dtpg.has_ended(p_status dtpg.status) returns boolean
language sql immutable as $$ select p_status in ('completed', 'failed', 'terminated') $$;

-- Failure details, as workers write them, for a failure that the scheduler itself decides.
create function dtpg.failure(p_error text, p_message text) returns text
language sql stable as $$
    select json_build_object('error_type', 'dtpg.' || p_error, 'message', p_message)::text
$$;

-- The most payload that one call reads or moves, beyond its first item.
create function dtpg.batch_bytes() returns integer
language sql immutable as 'select 8 * 1024 * 1024';

create function dtpg.size(p_payload text) returns integer
language sql immutable as 'select coalesce(octet_length(p_payload), 0)';

-- A turn of dtpg.history as JSON. See `ABBREVIATED` in dtpg/model/history.py.
create function dtpg.expand_events(p_events text) returns json language plpgsql immutable strict as $$
declare
    v_phrases constant text[] := array[
        '[{"type":"OrchestratorStarted","worker":"', '","worker_id":', ',"timestamp":"20',
        '"},{"type":"ExecutionStarted"', '"},{"type":"TaskCompleted","id":', '},{"type":"TaskScheduled","id":',
        '},{"type":"ExecutionCompleted","status":"completed"}]', ',"name":"', '","input":"', ',"result":"',
        '","worker":"', ',"started_at":"20', e'\\":\\"', e'\\":', e',\\"', e'{\\"', e'\\"}'];
begin
    if starts_with(p_events, chr(1)) then
        for v_code in 1 .. cardinality(v_phrases) loop
            p_events := replace(p_events, chr(v_code), v_phrases[v_code]);
        end loop;
    end if;
    return p_events::json;
end $$;
