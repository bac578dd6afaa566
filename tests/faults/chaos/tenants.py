"""The load's tenants, their limits, and a witness that watches those from inside the database."""

import dtpg
from dtpg.store.connect import connect
from tests.faults.chaos.policies import PERIOD

TENANTS = ("big", "big", "big", "small", "other", None)
ERASED = "erased-"
"""How the tenants begin that the load erases while their instances run."""
SHIPMENTS_AT_ONCE, PAYMENTS_AT_ONCE, BOOKINGS_A_PERIOD = 25, 5, 2

# It counts for itself, in the claiming transaction, and uses nothing of tenant_limits.sql.
_WITNESS = """
create table claims_by_tenant (name text, tenant text, at timestamptz, in_use bigint);

create function note_tenants_claim() returns trigger language plpgsql as $$
declare
    v_queue dtpg.queues := (select q from dtpg.queues q where id = new.queue_id);
    v_tenant text := coalesce(new.tenant, '');
begin
    if v_queue.name in ('ship', 'pay', 'book_async') and v_queue.history = 'none' then
        insert into public.claims_by_tenant
        select v_queue.name, v_tenant, clock_timestamp(), count(*) from (
            select key, task from dtpg.claimed_items
            where name = v_queue.name and coalesce(tenant, '') = v_tenant
            union
            select key, 0 from public.begun b
            where v_queue.name = 'pay' and (
                select status = 'running' and coalesce(tenant, '') = v_tenant
                from dtpg._instances where key = b.key)) live;
    end if;
    return null;
end $$;

create trigger claimed_for_tenant after update of worker_id on dtpg.work_items for each row
when (new.worker_id is not null) execute function note_tenants_claim();
"""

MUST_BE_EMPTY = {
    "a tenant's concurrency that was passed": f"""
        select * from claims_by_tenant
        where in_use > case name when 'ship' then {SHIPMENTS_AT_ONCE}
                                 when 'pay' then {PAYMENTS_AT_ONCE} end""",
    "a tenant's rate that was passed": f"""
        select * from (
            select tenant, at,
                   lag(at, {BOOKINGS_A_PERIOD}) over (partition by tenant order by at) as earlier
            from claims_by_tenant where name = 'book_async') c
        where at - earlier < interval '{PERIOD}'""",
    "a tenant's limit that no witness saw": """
        select unnest(array['ship', 'pay', 'book_async'])
        except select name from claims_by_tenant where tenant = 'big'""",
    "a child that lost its tenant": """
        select c.instance_id from dtpg._instances c join dtpg._instances p on p.key = c.parent_key
        where c.tenant is distinct from p.tenant""",
    **{
        f"an erased tenant in {table}": f"select from dtpg.{table} where tenant ^@ '{ERASED}'"
        for table in ("_instances", "admitted", "tenant_claims", "promotions")
    },
}


def set_up(url):
    with connect(url) as db, dtpg.Client(url) as client:
        db.execute(_WITNESS)
        client.set_tenant_limit("activity", "ship", concurrency=SHIPMENTS_AT_ONCE)
        client.set_tenant_limit("activity", "book_async", rate=BOOKINGS_A_PERIOD, per=PERIOD)
        client.set_tenant_limit("orchestration", "pay", concurrency=PAYMENTS_AT_ONCE)
