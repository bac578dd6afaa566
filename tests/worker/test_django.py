"""Django's connections are handled as around a request."""

import pytest
from psycopg.conninfo import conninfo_to_dict

import dtpg
from tests.support.programs import eventually

SESSIONS = (
    "from pg_stat_activity where application_name = 'django' and datname = current_database()"
)
PROGRAM = """
import django
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection

settings.configure(DATABASES={{"default": {database!r}}})
django.setup()
dtpg.worker.pools._IDLE_SECONDS = 1.5

def query():
    with connection.cursor() as cursor:
        cursor.execute("select pg_backend_pid()")
        kept.append(cursor.db.connection)  # so that it is not closed by being collected
        return cursor.fetchone()[0]

kept = []

@worker.activity
def plain(ctx, _):
    return query()

@worker.activity
async def sensitive(ctx, _):
    return await sync_to_async(query)()

@worker.activity
async def insensitive(ctx, _):
    return await sync_to_async(query, thread_sensitive=False)()

@worker.batch_activity
def batch(ctx, inputs):
    return [query()]

@worker.batch_activity
async def async_batch(ctx, inputs):
    return [await sync_to_async(query)()]

@worker.entity
def entity(ctx, _):
    return query()
"""


async def call(ctx, name):
    if name == "entity":
        return await ctx.call_entity(dtpg.EntityInstanceId("entity", "a"), "query")
    return await ctx.call_activity(name)


@pytest.mark.parametrize("is_persistent", [False, True])
def test_a_dropped_connection_is_replaced_and_none_is_left(hub, fleet, direct_url, is_persistent):
    options = conninfo_to_dict(direct_url) | {"application_name": "django"}
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": options.pop("dbname")}
    database["OPTIONS"] = options
    if is_persistent:
        database |= {"CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}
    fleet.start(PROGRAM.format(database=database))
    hub.serve(call)
    for name in ("insensitive", "plain", "entity", "sensitive", "batch", "async_batch"):
        first = hub.output(hub.start(call, name))
        hub.rows(f"select pg_terminate_backend(pid, 5000) {SESSIONS}")
        assert hub.output(hub.start(call, name)) != first
    hub.output(hub.start(call, "plain"))
    eventually(lambda: not hub.rows(f"select {SESSIONS}"))


def test_a_worker_does_not_import_django(hub, fleet):
    fleet.start("""
        @worker.activity
        async def imported(ctx, _):
            return await asyncio.to_thread(lambda: sorted({"django", "asgiref"} & set(sys.modules)))
    """)
    hub.serve(call)
    assert hub.output(hub.start(call, "imported")) == []
