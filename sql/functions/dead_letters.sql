-- Failed signals, undeliverable events and refused starts. Nobody waits for their outcome, so they
-- are kept with their error.

-- Gives a turn to the entities that have signals waiting for one of this worker's operations.
-- Whichever worker has the operation finds them at the head of the entity's mail.
create function dtpg.wake_for_waiting_signals(p_lease dtpg.leases) returns void language plpgsql as $$
declare
    v_keys bigint[];
begin
    v_keys := array(
        select distinct o.key
        from jsonb_each(p_lease.operations) e, jsonb_array_elements_text(e.value) p (operation),
        lateral (select distinct target_id from dtpg.undelivered
                 where awaits_operation and split_part(target_id, '@', 2) = e.key and name = p.operation
                 order by target_id limit 1000) u,
        lateral (select key from dtpg.orchestrations where instance_id = u.target_id and locked_by is null
                 for no key update skip locked) o
        where dtpg.declares(p_lease.filters, 'entity', e.key, ''));
    if v_keys <> '{}' then
        perform dtpg.announce(dtpg.wake(v_keys));
    end if;
end $$;
