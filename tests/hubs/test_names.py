"""What a hub may be called, and that all of its SQL is renamed."""

import re
import sys
from pathlib import Path

import pytest

import dtpg
from dtpg.dashboard import create_app
from dtpg.model.hubs import LONGEST_SCHEMA, checked_schema
from dtpg.store.connect import connect
from dtpg.store.migrate import migrate, migration_sql
from dtpg.store.renaming import renamed
from migrations.generate import revision_files, source_files
from tests.store.test_migrate import ALEMBIC, APPLICATION_ENV, HEAD, query, succeed
from tests.support import ROOT
from tests.support.hub import Hub
from tests.support.postgres import apply_source
from tests.support.programs import DTPG, run

# Where `dtpg` may remain in the SQL of the hub `other`.
_NOT_THE_DEFAULT_HUB = (
    r"--.*",
    r"'dtpg\.other[. ]",  # its own channels, locks and settings
    r"'dtpg\.migration_wait'",
    r"'dtpg\.' \|\||['\"]dtpg\.[A-Z]\w+",  # an error's type
    r"\$dtpg_\w+\$",
    r"(?s)\braise (exception|warning) +('([^']|'')*'\s*)+",  # a message
)


def leftovers(sql):
    for pattern in _NOT_THE_DEFAULT_HUB:
        sql = re.sub(pattern, "", sql)
    # The digits are `dtpg` in the key of the migrations' lock.
    return re.findall(r".*(?:dtpg|64747067).*", sql)


async def flow(ctx, _):
    return await ctx.call_activity("double", input=21)


def double(ctx, number):
    return 2 * number


def test_no_sql_of_another_hub_names_the_default_one():
    source = "".join(path.read_text(encoding="utf-8") for path in source_files(ROOT))
    assert leftovers(renamed(source, "other")) == []
    assert leftovers(migration_sql(schema="other")) == []
    assert len(leftovers("select dtpg.now();\nnotify dtpg_x;\nhashtext('dtpg y')")) == 3


def test_every_advisory_lock_and_channel_is_named_after_its_hub():
    source = "".join(path.read_text(encoding="utf-8") for path in source_files(ROOT))
    locks = re.findall(r"pg_\w*advisory\w*\(\s*(.*)", renamed(source, "other"))
    assert locks
    assert [key for key in locks if not re.match(r"hashtext\w*\('dtpg\.other ", key)] == []
    channels = re.findall(r"(?:notify|announce_instances)\(\s*'(.*?)'", renamed(source, "other"))
    assert channels
    assert [channel for channel in channels if not channel.startswith("dtpg.other.")] == []


def test_the_default_hub_gets_the_revisions_as_they_are_written():
    for revision in revision_files():
        assert revision.read_text(encoding="utf-8") in migration_sql(schema="dtpg")


@pytest.mark.parametrize(
    "name", ["user", "loop", "plpgsql", "o", "_1", "dtpg_worker", "x" * LONGEST_SCHEMA]
)
def test_a_hub_works_under_any_name_that_is_accepted(empty_url, name, monkeypatch):
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "60")  # so that only its own channels can wake it
    assert migrate(empty_url, schema=name)
    assert not migrate(empty_url, schema=name)
    assert query(empty_url, "select to_regnamespace('dtpg') is null") == [True]
    with Hub(empty_url, name) as hub:
        hub.serve(flow, activities=[double])
        assert hub.output(hub.start(flow)) == 42
        assert hub.client.diagnose() == []


@pytest.mark.parametrize(
    ("name", "instead"),
    [
        ("Staging", "staging"),
        ("my-hub", "my_hub"),
        (" my hub", "my_hub"),
        ('"staging"', "staging"),
        ("staging\n", "staging"),
        ("a.b", "a_b"),
        ("größe", "gr_e"),
        ("2027", "dtpg_2027"),
        ("public", "dtpg_public"),
        ("pg_x", "dtpg_pg_x"),
        ("information_schema", "dtpg_information_schema"),
        ("x" * (LONGEST_SCHEMA + 1), "x" * LONGEST_SCHEMA),
    ],
)
def test_any_other_name_is_refused_at_once_with_one_that_works(name, instead):
    makers = [dtpg.Client, dtpg.AsyncClient, dtpg.Worker, create_app, migrate]
    for make in makers:
        with pytest.raises(dtpg.ConfigurationError, match=f"such as {instead}\\.$"):
            make("dbname=unused", schema=name)
    assert checked_schema(instead) == instead


def test_an_empty_name_is_not_taken_for_the_default(monkeypatch):
    with pytest.raises(dtpg.ConfigurationError, match="The schema is empty"):
        dtpg.Worker(schema="")
    Path(".env").write_text("DTPG_SCHEMA=\n")
    with pytest.raises(dtpg.ConfigurationError, match="DTPG_SCHEMA is empty"):
        dtpg.Client("dbname=unused")
    Path(".env").write_text("DTPG_SCHEMA=from_file\n")
    monkeypatch.setenv("DTPG_SCHEMA", "")
    with pytest.raises(dtpg.ConfigurationError, match="DTPG_SCHEMA is empty"):
        dtpg.Client("dbname=unused")


def test_the_argument_beats_the_variable_which_beats_the_file(monkeypatch):
    assert dtpg.Client("dbname=unused").schema == "dtpg"
    Path(".env").write_text("SCHEMA=theirs\nNAME=theirs\nDTPG_SCHEMA=from_file\n")
    assert dtpg.Client("dbname=unused").schema == "from_file"
    monkeypatch.setenv("DTPG_SCHEMA", "from_variable")
    assert dtpg.Client("dbname=unused").schema == "from_variable"
    assert dtpg.Client("dbname=unused", schema="given").schema == "given"


def test_a_missing_hub_is_named_with_the_command_that_makes_it(url):
    fix = r'no dtpg hub in the schema "absent".*`dtpg migrate --schema absent`'
    with dtpg.Client(url, schema="absent") as client, connect(url) as connection:
        for options in ({}, {"connection": connection}):
            with pytest.raises(dtpg.SchemaMismatchError, match=fix):
                client.schedule_new_orchestration("flow", **options)
    worker = dtpg.Worker(url, schema="absent")
    worker.add_orchestrator(flow)
    with pytest.raises(dtpg.SchemaMismatchError, match=fix):
        worker.start()


def test_each_hub_has_its_own_version(empty_url):
    migrate(empty_url, schema="old", until="0001")
    migrate(empty_url)
    query(empty_url, "select old.start_orchestration('flow', instance_id => 'kept')")
    with dtpg.Client(empty_url, schema="old") as client:
        with pytest.raises(dtpg.SchemaMismatchError, match="`dtpg migrate --schema old`"):
            client.backlog()
        with connect(empty_url) as busy, busy.transaction():
            busy.execute("select dtpg.start_orchestration('flow')")  # holds up no other hub
            migrate(empty_url, schema="old")
        with Hub(empty_url, "old") as hub:
            hub.serve(flow, activities=[double])
            assert hub.output("kept") == 42


@pytest.mark.parametrize("schema", ["dtpg", "shop"])
@pytest.mark.parametrize(
    "thing", ["table {}.invoices ()", "function {}.total() returns int return 1"]
)
def test_a_schema_that_holds_an_applications_things_is_left_alone(empty_url, schema, thing):
    query(empty_url, f"create schema {schema}; grant usage on schema {schema} to public")
    query(empty_url, f"create {thing.format(schema)}")
    with pytest.raises(dtpg.SchemaMismatchError, match=f'"{schema}" already holds .* --schema'):
        migrate(empty_url, schema=schema)
    refused = run(
        *(*ALEMBIC, "-c", ROOT / "alembic.ini", "-x", f"schema={schema}", "upgrade", "head"),
        env={"DATABASE_URL": empty_url},
    )
    assert "already holds" in refused.stderr
    assert query(empty_url, f"select has_schema_privilege('public', '{schema}', 'usage')") == [True]
    assert query(empty_url, f"select to_regclass('{schema}.migration_version') is null") == [True]


def test_every_way_to_migrate_takes_a_schema(empty_url):
    alembic = (*ALEMBIC, "-c", ROOT / "alembic.ini")
    succeed(empty_url, *alembic, "-x", "schema=user", "upgrade", "head")
    query(empty_url, succeed("", *alembic, "upgrade", "head", "--sql", DTPG_SCHEMA="b"))
    assert "Migrated the c schema" in succeed(empty_url, *DTPG, "migrate", "--schema", "c")
    query(empty_url, succeed("", *DTPG, "migrate", "--sql", "--schema", "d"))
    for name in ("user", "b", "c", "d"):
        assert query(empty_url, f'select version_num from "{name}".migration_version') == [HEAD]
    assert query(empty_url, "select to_regnamespace('dtpg') is null") == [True]


def test_an_applications_autogenerate_leaves_every_hub_alone(empty_url):
    apply_source(empty_url, schema="staging")
    query(empty_url, "create schema theirs; create table theirs.dropped ()")
    succeed(empty_url, *ALEMBIC, "init", "history")
    Path("history/env.py").write_text(APPLICATION_ENV)
    result = run(*ALEMBIC, "check", env={"DATABASE_URL": empty_url, "FILTER": "yes"})
    assert "schema='theirs'" in result.stdout + result.stderr
    assert "staging" not in result.stdout + result.stderr


def test_the_fixture_follows_the_configured_schema(server_url):
    Path("test_theirs.py").write_text(
        "import dtpg\n"
        "def test(task_hub):\n"
        "    with dtpg.Client(task_hub.url) as client:\n"
        "        client.schedule_new_orchestration('flow', instance_id='i')\n"
        "    assert task_hub.schema == 'staging'\n"
        "    assert task_hub.client.get_orchestration_state('i').name == 'flow'\n"
    )
    settings = {"DTPG_SCHEMA": "staging", "DTPG_TEST_DATABASE_URL": server_url}
    assert "1 passed" in succeed("", sys.executable, "-m", "pytest", "test_theirs.py", **settings)
