"""Starts, events and signals inside a caller's transaction, through each real library."""

import asyncio
import inspect
import random
from contextlib import asynccontextmanager, contextmanager
from functools import partial

import asyncpg
import psycopg
import psycopg2.extras
import pytest
import sqlalchemy
import sqlalchemy.ext.asyncio
import sqlalchemy.orm
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row, scalar_row

import dtpg
from tests.client.flows import HOSTILE, await_go, collect, echo, together
from tests.support.programs import eventually

ENTITY = dtpg.EntityInstanceId("log", HOSTILE)

# Each gives a connection in a transaction, and how to run a statement on it.


@contextmanager
def with_psycopg(url, **options):
    with psycopg.connect(url, **options) as connection:
        yield connection, connection.execute


@asynccontextmanager
async def with_async_psycopg(url, **options):
    async with await psycopg.AsyncConnection.connect(url, **options) as connection:
        yield connection, connection.execute


@contextmanager
def with_psycopg2(url):
    connection = psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
    try:
        with connection, connection.cursor() as cursor:
            yield connection, cursor.execute
    finally:
        connection.close()


@asynccontextmanager
async def with_asyncpg(url):
    connection = await asyncpg.connect(url)
    try:
        async with connection.transaction():
            yield connection, connection.execute
    finally:
        await connection.close()


def engine_url(url, driver):
    return sqlalchemy.make_url(url).set(drivername=f"postgresql+{driver}")


@contextmanager
def with_sqlalchemy(url, driver, as_session):
    engine = sqlalchemy.create_engine(engine_url(url, driver), poolclass=sqlalchemy.NullPool)
    with (sqlalchemy.orm.sessionmaker(engine) if as_session else engine).begin() as connection:
        yield connection, lambda query: connection.execute(sqlalchemy.text(query))


@asynccontextmanager
async def with_async_sqlalchemy(url, driver, as_session):
    library = sqlalchemy.ext.asyncio
    engine = library.create_async_engine(engine_url(url, driver), poolclass=sqlalchemy.NullPool)
    async with (library.async_sessionmaker(engine) if as_session else engine).begin() as connection:
        yield connection, lambda query: connection.execute(sqlalchemy.text(query))


@contextmanager
def with_django(url):
    import django
    from django.conf import settings
    from django.db import connection, transaction

    if not settings.configured:
        settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql"}})
        django.setup()
    options = conninfo_to_dict(url)
    connection.settings_dict.update(NAME=options.pop("dbname"), OPTIONS=options)
    try:
        with transaction.atomic(), connection.cursor() as cursor:
            yield connection, cursor.execute
    finally:
        connection.close()


BLOCKING = {
    "psycopg": with_psycopg,
    "psycopg-dict-raw": partial(
        with_psycopg, row_factory=dict_row, cursor_factory=psycopg.RawCursor
    ),
    "psycopg2": with_psycopg2,
    "django": with_django,
}
ASYNC = {
    "psycopg-async": partial(with_async_psycopg, row_factory=scalar_row),
    "asyncpg": with_asyncpg,
}
for as_session, noun in enumerate(("connection", "session")):
    for driver in ("psycopg", "psycopg2"):
        BLOCKING[f"sqlalchemy-{driver}-{noun}"] = partial(
            with_sqlalchemy, driver=driver, as_session=as_session
        )
    for driver in ("psycopg", "asyncpg"):
        ASYNC[f"sqlalchemy-async-{driver}-{noun}"] = partial(
            with_async_sqlalchemy, driver=driver, as_session=as_session
        )


class RollBackError(Exception):
    pass


def in_transaction(library, url, hub_url, steps):
    """Run a generator that yields each call's result, to be awaited where that is needed."""
    if library in BLOCKING:
        with dtpg.Client(hub_url) as client, BLOCKING[library](url) as opened:
            list(steps(client, *opened))
        return

    async def main():
        async with dtpg.AsyncClient(hub_url) as client, ASYNC[library](url) as opened:
            for step in (plan := steps(client, *opened)):
                try:
                    assert inspect.isawaitable(step)
                    await step
                except dtpg.DtpgError as error:
                    await plan.throw(error)

    asyncio.run(main())


def log(ctx, entry):
    ctx.set_state([*ctx.get_state(default=[]), entry])


@pytest.mark.parametrize("library", BLOCKING | ASYNC)
def test_requests_commit_or_roll_back_with_the_caller_and_a_refusal_spoils_nothing(hub, library):
    hub.rows("create table orders (name text)")

    def steps(name, client, connection, execute):
        start = partial(client.schedule_new_orchestration, await_go, connection=connection)
        event = partial(client.raise_orchestration_event, event_name="go", connection=connection)
        yield execute(f"insert into orders values ('{name}')")
        yield start(instance_id=name)
        with pytest.raises(dtpg.OrchestrationAlreadyExistsError):
            yield client.schedule_many(
                echo, [1, 2], instance_ids=["other", name], connection=connection
            )
        yield event(name, data=HOSTILE)
        with pytest.raises(dtpg.OrchestrationNotFoundError):
            yield event("absent")
        for _ in range(2):
            yield client.signal_entity(
                ENTITY, "add", name, idempotency_key="once", connection=connection
            )
        assert hub.count("_instances") == hub.count("sends") == 0
        if name == "undone":
            raise RollBackError

    with pytest.raises(RollBackError):
        in_transaction(library, hub.url, hub.url, partial(steps, "undone"))
    in_transaction(library, hub.url, hub.url, partial(steps, "done"))

    hub.serve(await_go, entities=[log])
    assert hub.output("done") == HOSTILE
    assert eventually(lambda: hub.client.get_entity(ENTITY)).get_typed_state() == ["done"]
    assert hub.rows("table orders") == hub.rows("select instance_id from dtpg.instances")


def test_a_connection_to_a_database_without_the_schema_names_the_fix(empty_url):
    def steps(client, connection, _):
        yield client.schedule_new_orchestration(echo, connection=connection)

    for library in BLOCKING | ASYNC:
        with pytest.raises(dtpg.SchemaMismatchError, match="dtpg migrate"):
            in_transaction(library, empty_url, empty_url, steps)


def test_what_cannot_join_a_transaction_is_refused(hub):
    async def main():
        async with (
            dtpg.AsyncClient(hub.url) as client,
            with_async_psycopg(hub.url) as (connection, _),
            asyncpg.create_pool(hub.url, min_size=0) as pool,
        ):
            with pytest.raises(dtpg.InvalidArgumentError, match="Use AsyncClient"):
                hub.start(echo, connection=connection)
            with pytest.raises(dtpg.InvalidArgumentError, match="Use Client"):
                await client.schedule_new_orchestration(echo, connection=hub.db)
            with pytest.raises(dtpg.InvalidArgumentError, match="not Pool"):
                await client.schedule_new_orchestration(echo, connection=pool)

    asyncio.run(main())
    with pytest.raises(dtpg.InvalidArgumentError, match="not Engine"):
        hub.start(echo, connection=sqlalchemy.create_engine(engine_url(hub.url, "psycopg")))


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_an_open_transaction_stalls_nobody(hub, isolation):
    hub.serve(collect, echo, entities=[log])
    kept, purged = hub.client.schedule_many(collect, [1, 2])
    with psycopg.connect(hub.url) as connection:
        connection.execute(f"set transaction isolation level {isolation}")
        late = hub.start(echo, "late", connection=connection)
        for instance_id in (kept, purged):
            hub.client.raise_orchestration_event(
                instance_id, "item", data="late", connection=connection
            )
        hub.client.signal_entity(ENTITY, "add", "late", connection=connection)

        hub.client.raise_orchestration_event(kept, "item", data="early")
        hub.client.signal_entity(ENTITY, "add", "early")
        hub.client.terminate_orchestration(purged)
        assert hub.client.purge_orchestration(purged).deleted_instance_count == 1
        assert hub.output(hub.start(echo, 1)) == 1
        eventually(lambda: hub.events(kept, dtpg.EventRaisedEvent))
        eventually(lambda: hub.client.get_entity(ENTITY))
    hub.client.raise_orchestration_event(kept, "item")
    assert (hub.output(kept), hub.output(late)) == (["early", "late"], "late")
    eventually(lambda: hub.client.get_entity(ENTITY).get_typed_state() == ["early", "late"])
    eventually(lambda: hub.count("sends") == 0)


def test_every_event_wakes_its_instance_however_commits_and_turns_interleave(hub, monkeypatch):
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "60")
    for _ in range(2):
        hub.serve(await_go)

    def send(seed):
        jitter, ids = random.Random(seed), []
        with psycopg.connect(hub.url) as connection:
            for n in range(60):
                ids.append(hub.start(await_go))
                hub.client.raise_orchestration_event(ids[-1], "go", data=n, connection=connection)
                connection.execute("select pg_sleep(%s)", [jitter.uniform(0, 0.008)])
                connection.commit()
        return [state.get_output() for state in hub.client.wait_for_many(ids, timeout=20)]

    assert together(*(partial(send, seed) for seed in range(5))) == [list(range(60))] * 5
