import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from psycopg.conninfo import conninfo_to_dict

from dtpg.model.errors import ConfigurationError, PermissionDeniedError, SchemaMismatchError
from dtpg.store.connect import connect
from dtpg.store.migrate import migrate, migration_sql, opening_sql
from dtpg.store.sandbox import changed_url, scratch_database
from migrations.generate import latest_sql, release_of, revision_files
from tests.support import ROOT
from tests.support.catalog import assert_same_schema, describe
from tests.support.postgres import ordinary_role, public_rights
from tests.support.programs import DTPG, eventually, run

ALEMBIC = (sys.executable, "-m", "alembic")
HEAD = revision_files()[-1].name[:4]

APPLICATION_ENV = """
import os
import sqlalchemy as sa
from alembic import context
from dtpg.store.migrate import include_name

metadata = sa.MetaData()
sa.Table("invoices", metadata, sa.Column("id", sa.Integer))
url = os.environ["DATABASE_URL"].replace("postgresql:", "postgresql+psycopg:")
with sa.create_engine(url).connect() as connection:
    context.configure(
        connection=connection,
        target_metadata=metadata,
        include_schemas=True,
        include_name=include_name if os.environ["FILTER"] else None,
    )
    with context.begin_transaction():
        context.run_migrations()
"""


def query(url, sql):
    with connect(url) as connection:
        cursor = connection.execute(sql)
        return sorted(row[0] for row in cursor) if cursor.description else None


def succeed(url, *command, **env):
    result = run(*command, env={"DATABASE_URL": url, **env})
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def by_alembic(url):
    succeed(url, *ALEMBIC, "-c", ROOT / "alembic.ini", "upgrade", "head")


def by_printed_alembic(url):
    query(url, succeed("", *ALEMBIC, "-c", ROOT / "alembic.ini", "upgrade", "head", "--sql"))


def by_command(url):
    succeed(url, *DTPG, "migrate")


def by_printed_sql(url):
    query(url, succeed("", *DTPG, "migrate", "--sql"))


def test_the_command_says_whether_it_migrated(empty_url):
    assert "Migrated the dtpg schema" in succeed(empty_url, *DTPG, "migrate")
    assert "already up to date" in succeed(empty_url, *DTPG, "migrate")


def test_the_unreleased_revision_is_current():
    latest = revision_files()[-1]
    is_current = release_of(latest) or latest.read_text(encoding="utf-8") == latest_sql()
    assert is_current, "The revision is behind sql/: run `make migration`."


@pytest.mark.parametrize("way", [by_alembic, by_printed_alembic, by_command, by_printed_sql])
def test_every_way_arrives_at_sql_for_an_ordinary_role(way, empty_url, direct_url):
    query(empty_url, "create table alembic_version as select 'theirs' as version_num")
    with ordinary_role(empty_url) as (role, role_url):
        name = conninfo_to_dict(empty_url)["dbname"]
        query(empty_url, f"grant create on database {name} to {role}")
        way(role_url)
        migrate(role_url)

        assert_same_schema(empty_url, direct_url)
        assert query(empty_url, "select version_num from dtpg.migration_version") == [HEAD]
        assert query(empty_url, "select version_num from alembic_version") == ["theirs"]


def test_migrating_again_in_any_way_changes_nothing(empty_url):
    objects = "select oid from pg_class union all select oid from pg_proc"
    migrate(empty_url)
    before = query(empty_url, objects)
    migrate(empty_url)
    query(empty_url, migration_sql())
    by_alembic(empty_url)
    assert query(empty_url, objects) == before


def test_eight_racing_processes_all_succeed_whatever_the_default_isolation(empty_url):
    url = changed_url(empty_url, options="-c default_transaction_isolation=serializable")
    waiting = """select count(*) from pg_stat_activity
        where datname = current_database() and wait_event = 'advisory'"""
    with ThreadPoolExecutor(8) as pool, connect(empty_url) as gate:
        with gate.transaction(force_rollback=True):
            gate.execute(opening_sql())
            racers = [pool.submit(way, url) for way in [by_command, by_alembic] * 4]
            eventually(lambda: query(empty_url, waiting) == [len(racers)], timeout=90)
        for racer in racers:
            racer.result()
    assert query(empty_url, "select version_num from dtpg.migration_version") == [HEAD]


def test_a_role_needs_only_a_schema_that_was_made_for_it(empty_url):
    with ordinary_role(empty_url) as (role, role_url):
        with pytest.raises(PermissionDeniedError, match="CREATE on the database"):
            migrate(role_url)
        query(empty_url, f"create schema dtpg authorization {role}")
        migrate(role_url)
        assert query(role_url, "select version_num from dtpg.migration_version") == [HEAD]


def test_nothing_is_granted_to_every_role(empty_url):
    query(empty_url, "alter default privileges grant select on tables to public")
    migrate(empty_url)
    assert public_rights(empty_url) == []
    query(empty_url, "create function dtpg.later() returns integer return 1")
    assert public_rights(empty_url) == ["later"]


def test_a_failed_migration_changes_nothing(url):
    before = describe(url)
    with pytest.raises(SchemaMismatchError, match=r"changed nothing: .* already exists"):
        migrate(url)  # It has the tables, but no record of a migration.
    assert describe(url) == before


def test_a_schema_from_a_later_release_is_left_alone(empty_url):
    migrate(empty_url)
    query(empty_url, "update dtpg.migration_version set version_num = '9999'")
    with pytest.raises(SchemaMismatchError, match=r"schema 9999.*Upgrade dtpg"):
        migrate(empty_url)


def test_a_database_that_is_not_utf8_is_refused(server_url):
    with (
        scratch_database(server_url, options="encoding 'LATIN1' locale 'C'") as url,
        pytest.raises(ConfigurationError, match=r"needs a UTF8 database.*LATIN1"),
    ):
        migrate(url)


def test_a_server_older_than_14_is_refused(empty_url):
    query(
        empty_url,
        """create function public.current_setting(text) returns text language sql
        as $$ select case $1 when 'server_version_num' then '130009' else '13.9' end $$""",
    )
    with pytest.raises(ConfigurationError, match=r"14 or later, and this server is 13\.9"):
        migrate(changed_url(empty_url, options="-c search_path=public,pg_catalog"))


@pytest.mark.parametrize("search_path", ["public", "dtpg,public"])
def test_an_applications_autogenerate_leaves_dtpg_alone(empty_url, search_path):
    migrate(empty_url)
    url = changed_url(empty_url, options=f"-c search_path={search_path}")
    succeed(url, *ALEMBIC, "init", "history")
    Path("history/env.py").write_text(APPLICATION_ENV)

    def proposed(use_filter):
        result = run(*ALEMBIC, "check", env={"DATABASE_URL": url, "FILTER": use_filter})
        return result.stdout + result.stderr

    assert "remove_table" in proposed("")
    filtered = proposed("yes")
    assert "add_table" in filtered
    assert "remove_" not in filtered


def test_an_applications_own_revision_can_apply_it(empty_url):
    succeed(empty_url, *ALEMBIC, "init", "history")
    Path("history/env.py").write_text(APPLICATION_ENV)
    Path("history/versions/theirs.py").write_text(
        "from dtpg.store.migrate import execute_verbatim, migration_sql\n"
        "revision, down_revision = 'theirs', None\n"
        "def upgrade(): execute_verbatim(migration_sql())\n"
    )
    succeed(empty_url, *ALEMBIC, "upgrade", "head", FILTER="yes")
    assert query(empty_url, "select version_num from alembic_version") == ["theirs"]
    assert query(empty_url, "select version_num from dtpg.migration_version") == [HEAD]
