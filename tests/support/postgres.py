"""A real PostgreSQL server for the run, and a fresh database for each test.

Under pytest-xdist each process has its own template and, unless a URL is given, its own server.
"""

import os
import secrets
from contextlib import contextmanager
from pathlib import Path

import psycopg
import pytest

from dtpg.local import LocalServer
from dtpg.local.programs import find_programs
from dtpg.model.errors import ConfigurationError
from dtpg.settings import load_settings
from dtpg.store.connect import connect
from dtpg.store.migrate import closing_sql, opening_sql
from dtpg.store.renaming import renamed
from dtpg.store.sandbox import changed_url, scratch_database
from migrations.generate import source_files
from tests.support import ROOT, unavailable

pytest_plugins = ["tests.support.pooler"]

# Nothing on the suite's own server has to outlive a power cut.
SERVER_SETTINGS = {"fsync": "off", "max_connections": 300}
# Autovacuum's statistics discard plans at any moment, and some tests count the pages of a call.
_SHARED_SETTINGS = SERVER_SETTINGS | {"autovacuum": "off"}


def pytest_addoption(parser):
    parser.addoption(
        "--postgres",
        default=os.environ.get("DTPG_TEST_DATABASE_URL") or "local",
        metavar="SERVER",
        help="'local', a superuser's URL, 'docker:TAG', or the bin folder of a PostgreSQL "
        "(default: DTPG_TEST_DATABASE_URL if set, else 'local')",
    )


@pytest.fixture(scope="session")
def server_url(pytestconfig, _no_configured_database):
    """A superuser's URL on the server that the whole run shares."""
    choice = pytestconfig.option.postgres
    if "://" in choice or "=" in choice:
        yield load_settings(choice).conninfo
    elif choice.startswith("docker:"):
        with _container(choice.removeprefix("docker:")) as container:
            yield container.get_connection_url()
    else:
        with LocalServer(bin_dir=_bin_dir(pytestconfig), settings=_SHARED_SETTINGS) as server:
            yield server.url


@pytest.fixture(scope="session")
def template(server_url):
    """The URL of a database made straight from sql/, so that an edit there is tested at once."""
    with scratch_database(server_url) as template_url:
        apply_source(template_url)
        yield template_url


@pytest.fixture
def direct_url(server_url, template):
    """The database of `url`, never through a pooler."""
    with scratch_database(server_url, template) as fresh:
        yield fresh


@pytest.fixture
def url(request, direct_url):
    """A fresh database with the dtpg schema."""
    if request.config.option.pooler:
        return request.getfixturevalue("pooled")(direct_url)
    return direct_url


@pytest.fixture
def empty_url(server_url):
    """A fresh database that has not been migrated."""
    with scratch_database(server_url) as fresh:
        yield fresh


@pytest.fixture(scope="session")
def bin_dir(pytestconfig):
    """The folder of the programs that `own_server` runs."""
    try:
        return find_programs(_bin_dir(pytestconfig)).bin_dir
    except ConfigurationError as error:
        unavailable(str(error))


@pytest.fixture
def own_server(pytestconfig, bin_dir):
    """A started `LocalServer` with a port, for a test that stops it or needs password logins."""
    with LocalServer(bin_dir=_bin_dir(pytestconfig), tcp=True, settings=SERVER_SETTINGS) as server:
        yield server


@contextmanager
def ordinary_role(url):
    """Create a role without privileges, give its name and its URL for this database, drop it."""
    name, password = f"dtpg_test_{secrets.token_hex(6)}", secrets.token_hex(12)
    with connect(url) as admin:
        admin.execute(f"create role {name} login password '{password}'")
    try:
        yield name, changed_url(url, user=name, password=password)
    finally:
        with connect(url) as admin:
            admin.execute(f"drop owned by {name} cascade; drop role {name}")


def public_rights(url):
    """Name each thing in the schema on which every role has a right."""
    with connect(url) as connection:
        rows = connection.execute(
            """select name from (
                select nspname, oid, coalesce(nspacl, acldefault('n', nspowner)) from pg_namespace
                union all
                select proname, pronamespace, coalesce(proacl, acldefault('f', proowner))
                from pg_proc
                union all
                select relname, relnamespace, relacl from pg_class
                union all
                select typname, typnamespace, coalesce(typacl, acldefault('T', typowner))
                from pg_type t left join pg_class c on c.oid = typrelid
                where typtype in ('e', 'd') or relkind = 'c'
            ) things (name, namespace, acl), aclexplode(acl)
            where namespace = 'dtpg'::regnamespace and grantee = 0"""
        )
        return [name for (name,) in rows]


def apply_source(url, root=ROOT, schema="dtpg"):
    """Apply sql/ without the migrations' frozen copy."""
    with connect(url) as connection, connection.transaction():
        connection.execute(renamed(opening_sql(), schema))
        for path in source_files(root):
            try:
                connection.execute(renamed(path.read_text(encoding="utf-8"), schema))
            except psycopg.Error as error:
                pytest.fail(f"{path}: {error}", pytrace=False)
        connection.execute(renamed(closing_sql(), schema))


def _bin_dir(config):
    choice = config.option.postgres
    if choice == "local" or ":" in choice or "=" in choice:
        return None
    return config.invocation_params.dir / Path(choice).expanduser()


def _container(tag):
    from testcontainers.community.postgres import PostgresContainer

    options = " ".join(f"-c {name}={value}" for name, value in _SHARED_SETTINGS.items())
    return PostgresContainer(
        f"postgres:{tag}",
        username="postgres",
        password=secrets.token_hex(12),
        dbname="postgres",
        driver=None,
    ).with_command(f"postgres {options}")
