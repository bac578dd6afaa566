-- What makes a request apply once.
--
-- A client gives each call an id and may send it again, as after a lost reply. Its receipt belongs
-- to no instance, so that neither a purge nor a successor under the same id can make it apply again.
-- A start needs no receipt while its instances exist, since they carry its id.

create function dtpg.request_lifetime() returns interval language sql immutable as $$ select interval '1 hour' $$;

-- Whether this is the first time that the request arrives.
create function dtpg.is_new_request(p_request_id uuid) returns boolean language plpgsql as $$
begin
    insert into dtpg.receipts (target_id, request, expires_at)
    values ('', p_request_id::text, dtpg.now() + dtpg.request_lifetime()) on conflict do nothing;
    return found;
end $$;

create function dtpg.has_receipt(p_request_id uuid) returns boolean language plpgsql as $$
begin
    return exists (select from dtpg.receipts where target_id = '' and request = p_request_id::text);
end $$;

-- Whether the caller's own key is new to this target. It is remembered for 30 days.
create function dtpg.is_new_key(p_target_id text, p_idempotency_key text) returns boolean
language plpgsql as $$
begin
    if p_idempotency_key is null then
        return true;
    end if;
    perform dtpg.check_name('idempotency key', p_idempotency_key);
    insert into dtpg.receipts (target_id, request, expires_at)
    values (p_target_id, p_idempotency_key, dtpg.now() + interval '30 days') on conflict do nothing;
    return found;
end $$;

-- For instances that are being deleted: their callers' keys go, and their starts get a receipt.
create function dtpg.settle_receipts(p_keys bigint[]) returns void language plpgsql as $$
begin
    with leaving as materialized (
        select instance_id, request_id, created_at, parent_key from dtpg._instances where key = any (p_keys)),
    forgotten as (
        delete from dtpg.receipts where ctid = any (array(
            select r.ctid from leaving l, lateral (
                select ctid from dtpg.receipts where target_id = l.instance_id for update skip locked) r)))
    insert into dtpg.receipts (target_id, request, expires_at)
    select distinct '', request_id::text, dtpg.now() + dtpg.request_lifetime() from leaving
    where parent_key is null and created_at > dtpg.now() - dtpg.request_lifetime()
    order by 2  -- so that two purges cannot deadlock
    on conflict do nothing;
end $$;

-- The request id of a start that would be made again after a restore from a backup. Idempotency
-- keys come from it, so it must then be the same. Its version, 8, marks it as derived.
create function dtpg.derived_request_id(p_origin text) returns uuid language sql stable as $$
    select overlay(encode(substr(sha256(convert_to(p_origin, 'UTF8')), 1, 16), 'hex') placing '8' from 13)::uuid
$$;

-- As `execution_id` in dtpg/model/exchange.py, which is where idempotency keys are made.
create function dtpg.execution_id(p_request_id uuid, p_key bigint, p_execution integer) returns text
language sql stable as $$
    select concat_ws('.', p_request_id, case when substr(p_request_id::text, 15, 1) <> '8' then p_key end, p_execution)
$$;
