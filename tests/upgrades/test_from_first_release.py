"""What an installation of 0.1 has around the schema: roles, its own SQL, and running programs."""

from contextlib import ExitStack

import pytest

from dtpg.store.connect import connect
from dtpg.store.migrate import migrate
from tests.support.catalog import assert_same_schema
from tests.support.postgres import ordinary_role

VIEWS = "backlog workers instances history_events entities limits schedules retention"
APPLICATION = """
create function shop.place(id text) returns void begin atomic
    select dtpg.start_orchestration('order', instance_id => id);
    select dtpg.raise_event(id, 'paid');
    select dtpg.signal_entity('account', id, 'add', '1');
end;
create view shop.demand as
    select dtpg.demand('orchestration', 'order') as orders, dtpg.worker_demand('shop') as workers;
create table shop.orders (id text);
create function shop.on_order() returns trigger language plpgsql
    as $$ begin perform shop.place(new.id); return new; end $$;
create trigger placed after insert on shop.orders for each row
    when (dtpg.demand('orchestration', 'order') < 100) execute function shop.on_order();
"""
SCHEDULED = """
import psycopg
client = dtpg.Client()
client.create_schedule("yearly", "report", cron="0 0 1 1 *", overlap="allow")
runs = [client.trigger_schedule("yearly") for _ in range(2)]
client.terminate_orchestration(runs[0])
for run in runs:
    note(run)

client.schedule_new_orchestration("report", instance_id="cancelled", tags={"schedule": "yearly"})
with psycopg.connect(os.environ["DATABASE_URL"]) as connection:  # as after its first turn
    connection.execute("update dtpg.orchestrations set turns = 1 where instance_id = 'cancelled'")
client.cancel_orchestration("cancelled")
"""


def execute(url, sql):
    with connect(url) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else None


@pytest.mark.parametrize("migrator", ["owner", "superuser"])
def test_roles_grants_and_an_applications_own_sql_survive(migrator, empty_url, direct_url):
    with ExitStack() as stack:
        owner, owner_url = stack.enter_context(ordinary_role(empty_url))
        roles = {
            access: stack.enter_context(ordinary_role(empty_url))
            for access in ("worker", "client", "monitor")
        }
        client, client_url = roles["client"]
        execute(empty_url, f"create schema dtpg authorization {owner}")
        execute(empty_url, f"create schema shop authorization {client}")
        migrate(owner_url, until="0001")
        grants = [f"select dtpg.grant_access('{role}', '{to}');" for to, (role, _) in roles.items()]
        grants += [f"grant select on dtpg.history, dtpg.backlog to {roles['worker'][0]};"]
        for url in (owner_url, direct_url):
            execute(url, "".join(grants))
        everyone = ", ".join(role for role, _ in roles.values())
        stack.callback(execute, direct_url, f"drop owned by {everyone}")
        execute(client_url, APPLICATION)
        for view in VIEWS.split():
            execute(client_url, f"create view shop.{view} as select * from dtpg.{view}")

        migrate(owner_url if migrator == "owner" else empty_url)

        owners = """select proowner::regrole::text from pg_proc
            where pronamespace = 'dtpg'::regnamespace
            union select relowner::regrole::text from pg_class
            where relnamespace = 'dtpg'::regnamespace"""
        assert execute(empty_url, owners) == [(owner,)]
        execute(client_url, "insert into shop.orders values ('o-1')")
        assert execute(client_url, "select instance_id from shop.instances") == [("o-1",)]
        assert execute(client_url, "select * from shop.demand") == [(1, 0)]
        for view in VIEWS.split():
            execute(client_url, f"select * from shop.{view}")

        # What the migrator could not bind anew keeps a function of 0.1, which follows access.
        query = "select proname::text from pg_proc where proname ~ '^former_' order by 1"
        kept = [name for (name,) in execute(empty_url, query)]
        others = ["former_start_orchestration", "former_worker_demand"] * (migrator == "owner")
        assert kept == ["former_demand", *others]
        call = "select dtpg.former_demand('orchestration', 'order')"
        monitor, monitor_url = roles["monitor"]
        execute(owner_url, f"select dtpg.revoke_access('{monitor}', 'monitor')")
        may_call = (
            f"select has_function_privilege('{monitor}', 'dtpg.former_demand'::regproc, 'execute')"
        )
        assert execute(empty_url, may_call) == [(False,)]
        execute(owner_url, f"select dtpg.grant_access('{monitor}', 'monitor')")
        assert execute(monitor_url, call) == [(1,)]

        execute(empty_url, "".join(f"drop function dtpg.{name} cascade;" for name in kept))
        assert_same_schema(empty_url, direct_url)


def test_a_schedule_knows_its_live_runs_and_a_cancellation_its_time(former, first_fleet):
    assert first_fleet.start(SCHEDULED, run="", env=former, wait=False).wait(30) == 0
    _, live = first_fleet.ledger()
    migrate(first_fleet.url)
    assert execute(first_fleet.url, "select live_ids from dtpg._schedules") == [([live],)]
    cancelled = "select instance_id from dtpg.instances where cancelled_at is not null"
    assert execute(first_fleet.url, cancelled) == [("cancelled",)]
