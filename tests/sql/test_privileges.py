import json
import re
from contextlib import ExitStack
from datetime import timedelta
from types import SimpleNamespace

import psycopg
import pytest

import dtpg
from dtpg.model.exchange import Slots
from dtpg.store.connect import connect
from dtpg.store.errors import SCHEMA_VERSION
from dtpg.store.migrate import migrate
from tests.support.direct import DirectWorker
from tests.support.postgres import ordinary_role, public_rights
from tests.support.programs import eventually

ACCESS = ("worker", "client", "monitor")
COUNTER = dtpg.EntityInstanceId("counter", "c")
VIEWS = ("backlog", "workers", "instances", "history_events", "entities")
# A trigger's function runs without anyone's right to call it.
UNLISTED = """select proname from pg_proc where pronamespace = 'dtpg'::regnamespace and prosecdef
    and prorettype <> 'trigger'::regtype and proname not in (select name from dtpg.entry_points)"""

# A twin that raises, for each function and operator of pg_catalog that dtpg's code seems to name.
DECOYS = """
create schema decoys;
grant usage on schema decoys to public;
do $$
declare
    v_code text := (select string_agg(pg_get_functiondef(oid), ' ') from pg_proc
                    where pronamespace = 'dtpg'::regnamespace);
    v_twin record;
begin
    for v_twin in
        select distinct on (p.oid) p.proname, oidvectortypes(p.proargtypes) as arguments,
               p.prorettype::regtype as result, o.oprname, o.oprleft::regtype, o.oprright::regtype
        from pg_proc p left join pg_operator o on o.oprcode = p.oid and o.oprkind = 'b'
        where p.pronamespace = 'pg_catalog'::regnamespace and p.prokind = 'f'
          and (o.oid is not null or strpos(v_code, p.proname || '(') > 0)
          and not exists (select from pg_type t where t.typtype = 'p'
                          and t.oid = any (p.proargtypes::oid[] || p.prorettype))
    loop
        execute format('create function decoys.%I(%s) returns %s language plpgsql as %L',
            v_twin.proname, v_twin.arguments, v_twin.result, $b$begin raise 'decoy'; end$b$);
        if v_twin.oprname is not null then
            execute format('create operator decoys.%s (function = decoys.%I, leftarg = %s, '
                'rightarg = %s)', v_twin.oprname, v_twin.proname, v_twin.oprleft, v_twin.oprright);
        end if;
    end loop;
end $$
"""
ASTRAY = """
create temporary table _instances (); create temporary table work_items ();
create temporary table _workers (); create temporary table text (); create temporary table jsonb ();
create temporary table timestamptz ();
set search_path = pg_temp, decoys, pg_catalog
"""


@pytest.fixture
def roles(empty_url):
    """The URL of a role for each access, on a hub that an ordinary role owns."""
    with ExitStack() as cleanup:
        owner, owner_url = cleanup.enter_context(ordinary_role(empty_url))
        execute(empty_url, f"create schema dtpg authorization {owner}")
        migrate(owner_url)
        made = SimpleNamespace(migrator=owner_url, names={"migrator": owner})
        for access in ACCESS:
            made.names[access], role_url = cleanup.enter_context(ordinary_role(empty_url))
            execute(owner_url, "select dtpg.grant_access(%s, %s)", made.names[access], access)
            setattr(made, access, role_url)
        yield made


def execute(url, query, *parameters):
    with connect(url) as connection:
        cursor = connection.execute(query, parameters or None)
        return cursor.fetchall() if cursor.description else []


def is_refused(url, query, *parameters):
    try:
        execute(url, query, *parameters)
    except psycopg.errors.InsufficientPrivilege:
        return True
    return False


def double(ctx, number):
    return 2 * number


def counter(ctx, amount):
    ctx.set_state(ctx.get_state(int, 0) + amount)


async def order(ctx, number):
    await ctx.create_timer(timedelta(milliseconds=1))
    await ctx.call_entity(COUNTER, "add", await ctx.call_activity(double, input=number))
    return await ctx.wait_for_external_event("go")


def worker_as(url):
    worker = dtpg.Worker(url, name="shop")
    worker.add_orchestrator(order)
    worker.add_activity(double)
    worker.add_entity(counter)
    return worker


def test_each_role_can_do_its_job(roles, caplog):
    with dtpg.Client(roles.client) as client, dtpg.Client(roles.monitor) as monitor:
        with worker_as(roles.worker) as worker:
            worker.start()
            client.schedule_new_orchestration(order, input=1, instance_id="a")
            eventually(lambda: monitor.get_entity(COUNTER))
        with worker_as(roles.worker) as worker, connect(roles.client) as application:
            worker.start()  # This one has to read the history.
            client.raise_orchestration_event("a", "go", data="done", connection=application)
            assert monitor.wait_for_orchestration_completion("a").get_output() == "done"
            assert [found.name for found in monitor.workers()] == ["shop"]
            assert monitor.backlog()
            assert monitor.get_orchestration_history("a")
            assert len(monitor.get_all_orchestration_states()) == 1
            for view in VIEWS:
                assert execute(roles.monitor, f"select * from dtpg.{view}"), view

        execute(roles.client, "select dtpg.start_orchestration('order', '2', 'b')")
        execute(roles.client, "select dtpg.raise_event('b', 'go')")
        execute(roles.client, "select dtpg.signal_entity('counter', 'c', 'add', '1')")
        demand = "select dtpg.demand('orchestration', 'order'), dtpg.worker_demand('shop')"
        assert execute(roles.monitor, demand) == [(1, 2)]
        client.terminate_orchestration("b")
        assert client.purge_orchestration("b").deleted_instance_count == 1
        execute(roles.client, "select dtpg.raise_or_start('order', 'c', 'go')")
        [(debounced,)] = execute(roles.client, "select dtpg.debounce('order', 'key', '1 hour')")
        assert all(map(monitor.get_orchestration_state, ["c", debounced]))
    assert caplog.messages == []


def test_no_role_can_do_anothers_job(roles):
    for url in (roles.client, roles.monitor):
        with pytest.raises(dtpg.PermissionDeniedError):
            worker_as(url).start()
        assert is_refused(url, "call dtpg.exchange(1, 1, '{}', null)")
    for url in (roles.worker, roles.monitor):
        with dtpg.Client(url) as client:
            for call in (client.schedule_new_orchestration, client.terminate_orchestration):
                with pytest.raises(dtpg.PermissionDeniedError):
                    call("a")
        assert is_refused(url, "select dtpg.start_orchestration('order')")
        assert is_refused(url, "select dtpg.raise_event('a', 'go')")
        assert is_refused(url, "select dtpg.signal_entity('counter', 'c', 'add')")
    for view in VIEWS:
        assert is_refused(roles.worker, f"select from dtpg.{view}")
    for access in ACCESS:
        url, name = getattr(roles, access), roles.names[access]
        assert is_refused(url, "select dtpg.grant_access(%s, 'client')", name)
        assert is_refused(url, "create table dtpg.eager ()")
        with pytest.raises(dtpg.PermissionDeniedError):
            migrate(url)
        tables = """select relname from pg_class where relnamespace = 'dtpg'::regnamespace
            and (relkind = 'r' and has_table_privilege(oid, 'select')
                 or has_table_privilege(oid, 'insert, update, delete, truncate'))"""
        assert execute(url, tables) == []


def test_a_monitor_has_no_entry_point_that_writes(hub):
    volatile = """select proname from pg_proc join dtpg.entry_points on name = proname
        where pronamespace = 'dtpg'::regnamespace and access = 'monitor' and provolatile = 'v'
          and prosrc ~* '\\m(insert|update|delete|perform|nextval|setval)\\M'"""
    assert hub.rows(volatile) == []
    assert hub.rows(volatile.replace("'monitor'", "'client'")) != []


def test_revoking_one_access_leaves_the_other(roles):
    name = roles.names["client"]
    execute(roles.migrator, "select dtpg.grant_access(%s, 'monitor')", name)
    execute(roles.migrator, "select dtpg.revoke_access(%s, 'client')", name)
    assert is_refused(roles.client, "select dtpg.start_orchestration('order')")
    assert not is_refused(roles.client, "select * from dtpg.backlog")
    execute(roles.migrator, "select dtpg.revoke_access(%s, 'monitor')", name)
    assert is_refused(roles.client, "select dtpg.schema_version()")


def test_a_wrong_grant_is_refused_with_the_reason(roles):
    for name, access, reason in [
        ("public", "monitor", "No role is named"),
        (None, "monitor", "No role is named"),
        (roles.names["client"], "admin", "one of client, monitor, worker"),
        (roles.names["migrator"], "client", "owns dtpg"),
    ]:
        with pytest.raises(psycopg.DatabaseError, match=reason):
            execute(roles.migrator, "select dtpg.grant_access(%s, %s)", name, access)


def test_a_roles_name_is_only_data(hub):
    with ordinary_role(hub.url) as (name, _):
        odd = f'{name} "Odd"; --'
        quoted = psycopg.sql.Identifier(odd).as_string()
        with hub.db.transaction(force_rollback=True):
            hub.rows(f"alter role {name} rename to {quoted}")
            hub.rows("select dtpg.grant_access(%s, 'monitor')", odd)
            assert hub.value("select has_table_privilege(%s, 'dtpg.backlog', 'select')", odd)


def test_nothing_is_granted_to_public_also_after_a_restore_without_privileges(roles):
    assert public_rights(roles.migrator) == []
    execute(roles.migrator, "grant execute on all routines in schema dtpg to public")
    execute(roles.migrator, "select dtpg.grant_access(%s, 'monitor')", roles.names["monitor"])
    assert public_rights(roles.migrator) == []


def test_the_list_of_entry_points_is_complete_and_current(hub):
    assert hub.rows(UNLISTED) == [], "Add these to sql/access/1_entry_points.sql."
    stale = """select name from dtpg.entry_points
        except select proname from pg_proc where pronamespace = 'dtpg'::regnamespace
        except select viewname from pg_views where schemaname = 'dtpg'"""
    assert hub.rows(stale) == []
    hub.rows("create function dtpg.forgotten() returns integer security definer return 1")
    assert hub.rows(UNLISTED) == [("forgotten",)]


def test_every_function_that_a_role_can_call_fixes_or_binds_its_names(hub):
    loose = """select proname from pg_proc
        where pronamespace = 'dtpg'::regnamespace and prosqlbody is null
          and (prosecdef or proname in (select name from dtpg.entry_points))
          and not coalesce('search_path=pg_catalog, pg_temp' = any (proconfig), false)
        order by 1"""
    # These commit, and so can have no setting. The test of a hostile search_path calls them.
    assert hub.rows(loose) == [("exchange",), ("submit",)]


def test_the_functions_in_views_are_inlined_for_a_monitor(roles):
    definers = {
        name for (name,) in execute(roles.monitor, "select proname from pg_proc where prosecdef")
    }
    for view in VIEWS:
        plan = str(execute(roles.monitor, f"explain (verbose) select * from dtpg.{view}"))
        assert set(re.findall(r"dtpg\.(\w+)\(", plan)) <= definers | {"expand_events"}, view


def test_a_hostile_search_path_changes_nothing(roles, empty_url):
    execute(empty_url, DECOYS)
    worker = DirectWorker(roles.worker, orchestration=["order"])
    with worker.session, connect(roles.client) as client, connect(roles.client) as plain:
        worker.session.rows(ASTRAY)
        client.execute(ASTRAY)
        for decoyed in ("select statement_timestamp()", "select 1 = 1"):
            with pytest.raises(psycopg.errors.RaiseException, match="decoy"):
                client.execute(decoyed)

        client.execute("select dtpg.start_orchestration('order', '1', 'a')")
        client.execute("select dtpg.signal_entity('counter', 'c', 'add', '1')")
        event = json.dumps({"instance_id": "a", "name": "go", "schema": SCHEMA_VERSION})
        client.execute(f"call dtpg.submit('event', '{event}', null)")
        reply = client.execute(f"select dtpg.request_in_transaction('event', '{event}')")
        assert reply.fetchone() == (None,)
        worker.beat(look=True)
        [claim] = worker.claim(worker.look(), Slots(orchestration=1))
        assert not worker.turn(claim).rejected

        for source in (*VIEWS, "demand('entity', 'counter')", "schema_version()"):
            query = f"select * from dtpg.{source}"
            assert client.execute(query).fetchall() == plain.execute(query).fetchall()


def test_names_ids_and_payloads_are_only_data(hub):
    odd = "x'); drop schema dtpg cascade; -- $$ %s $1 \\ \" {a,b}"
    worker = dtpg.Worker(name=odd)
    worker.add_activity(lambda ctx, value: value, name=odd)

    @worker.orchestrator(name=odd, version=odd)
    async def relay(ctx, value):
        return [await ctx.call_activity(odd, input=value), await ctx.wait_for_external_event(odd)]

    hub.host(worker)
    hub.start(odd, {odd: odd}, instance_id=odd, version=odd, tags={odd: odd})
    hub.client.raise_orchestration_event(odd, odd, data=odd, idempotency_key=odd)
    assert hub.output(odd) == [{odd: odd}, odd]
    assert hub.rows("select instance_id, name, tags from dtpg.instances") == [
        (odd, odd, {odd: odd})
    ]
