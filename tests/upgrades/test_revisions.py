"""`make migration`, tried on a copy of the checkout."""

import json
import shutil

import psycopg
import pytest
from alembic.script import ScriptDirectory

from dtpg.model.errors import SchemaMismatchError
from dtpg.store.connect import connect
from dtpg.store.migrate import migrate
from dtpg.store.sandbox import scratch_database
from migrations.generate import GenerationError, generate, revision_files
from tests.support import ROOT
from tests.support.catalog import assert_same_schema, describe, differences
from tests.support.postgres import apply_source, ordinary_role

BEFORE = """
create function dtpg.price(p_item text) returns integer language sql as 'select 1';
create function dtpg.read_stock() returns table (item text) language sql as $$ select 'tea' $$;
create function dtpg.rounded(p_digits integer default 0) returns integer language sql as 'select 1';
create function dtpg.kept() returns integer language sql as 'select 1';
comment on function dtpg.kept is 'Loses this comment.';
create function dtpg.gone(p_lease dtpg._workers) returns integer language sql as 'select 1';
create view dtpg.stock as select item from dtpg.read_stock();
create view dtpg.gone_view as select dtpg.gone(null);
"""
AFTER = """
create function dtpg.price(p_item text, p_count integer default 1) returns integer
language sql as 'select 2 * p_count';
create function dtpg.read_stock() returns table (item text, count integer)
language sql as $$ select 'coffee', 3 $$;
create function dtpg.rounded(p_digits integer) returns integer language sql as 'select 1';
create function dtpg.kept() returns integer language sql as 'select 2';
create function dtpg.added() returns integer language sql as 'select 1';
create view dtpg.stock as select item, count from dtpg.read_stock();
"""
CALLERS = """
create view shop.priced with (security_barrier) as select dtpg.price('tea') as price;
create view shop.stocked as select item from dtpg.stock;
create function shop.cost() returns integer return dtpg.price('tea') + dtpg.kept();
"""


class Checkout:
    def __init__(self, root):
        self.root = root
        for folder in ("sql", "migrations"):
            shutil.copytree(ROOT / folder, root / folder)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text, encoding="utf-8")

    def release(self):
        digests = {path.name: "" for path in revision_files(self.root)}
        self.write("tests/upgrades/releases/9.0.0/hub.json", json.dumps({"digests": digests}))

    def begin_revision(self):
        self.number = f"{len(revision_files(self.root)) + 1:04}"
        ScriptDirectory(self.root / "migrations").generate_revision(self.number, "Next")

    def migrate(self, url):
        generate(self.root)
        migrate(url, folder=self.root / "migrations")


@pytest.fixture
def checkout(tmp_path):
    copy = Checkout(tmp_path / "checkout")
    copy.begin_revision()
    return copy


@pytest.fixture
def changing(checkout, empty_url):
    """The database has BEFORE, and the checkout has gone on to AFTER."""
    checkout.write("sql/views/9_shop.sql", BEFORE)
    checkout.migrate(empty_url)
    checkout.begin_revision()
    checkout.write("sql/views/9_shop.sql", AFTER)
    return checkout


def rows(url, sql):
    with connect(url) as connection:
        cursor = connection.execute(sql)
        return cursor.fetchall() if cursor.description else None


def test_a_released_revision_is_refused_with_the_way_to_the_next(checkout):
    latest = generate(checkout.root)
    before = latest.read_bytes()
    checkout.release()
    checkout.write("sql/views/9_shop.sql", BEFORE)
    following = f"{int(checkout.number) + 1:04}"
    with pytest.raises(GenerationError, match=rf"9\.0\.0.*alembic revision --rev-id {following}"):
        generate(checkout.root)
    assert latest.read_bytes() == before


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("create type dtpg.pair as (a integer, b integer);", "Move it to sql/tables/"),
        ("create function dtpg.now(p integer) returns integer language sql return 1;", "Two"),
    ],
)
def test_what_cannot_be_generated_is_refused(checkout, sql, message):
    checkout.write("sql/functions/wrong.sql", sql)
    with pytest.raises(GenerationError, match=message):
        generate(checkout.root)


def test_a_column_takes_one_hand_written_line_and_is_named_without_it(
    checkout, server_url, empty_url
):
    column = "alter table dtpg._workers add column note text not null default '';"
    checkout.write("sql/tables/9_note.sql", column)
    with scratch_database(server_url) as source, scratch_database(server_url) as forgotten:
        apply_source(source, checkout.root)
        checkout.migrate(forgotten)
        assert "column note of dtpg._workers is only in sql/" in differences(forgotten, source)
        checkout.write(f"migrations/changes/{checkout.number}/note.sql", column)
        checkout.migrate(empty_url)
        assert_same_schema(empty_url, source)


def test_the_comparison_names_each_kind_of_difference(direct_url, template):
    changes = {
        "alter table dtpg.history alter turn set default 7": "default 7",
        "alter table dtpg.history alter events set storage external": "storage 'e'",
        "alter table dtpg.history set (fillfactor = 51)": "fillfactor=51",
        "alter table dtpg.history add constraint odd check (turn > 0)": "constraint odd",
        "alter sequence dtpg.keys cache 9": "sequence dtpg.keys",
        "drop index dtpg._instances_stalled": "_instances_stalled is only in sql/",
        "alter function dtpg.demand set work_mem = '9MB'": "9MB",
        "comment on view dtpg.instances is 'Another'": "Another",
        "alter type dtpg.status add value 'lost'": "lost",
        "grant select on dtpg.history to pg_monitor": "SELECT on dtpg.history for pg_monitor",
    }
    rows(direct_url, ";".join(changes))
    found = "\n".join(differences(direct_url, template))
    assert [words for words in changes.values() if words not in found] == []


def test_changed_functions_keep_their_callers_and_grants(changing, server_url, empty_url):
    with ordinary_role(empty_url) as (role, role_url):
        rows(empty_url, f"create schema shop authorization {role}")
        rows(empty_url, f"grant usage on schema dtpg to {role}")
        rows(empty_url, f"grant select on dtpg.stock to {role}")
        functions = "function dtpg.price, dtpg.kept, dtpg.read_stock"
        rows(empty_url, f"grant execute on {functions} to {role} with grant option")
        rows(role_url, CALLERS)
        changing.migrate(empty_url)

        everything = "select price, item, shop.cost() from shop.priced, shop.stocked"
        assert rows(role_url, everything) == [(2, "coffee", 4)]
        kept = """select reloptions, relowner::regrole::text,
            has_function_privilege('dtpg.price'::regproc::oid, 'execute with grant option')
            from pg_class where relname = 'priced'"""
        assert rows(role_url, kept) == [(["security_barrier=true"], role, True)]
    with scratch_database(server_url) as source:
        apply_source(source, changing.root)
        assert_same_schema(empty_url, source)


@pytest.mark.parametrize(
    "caller",
    [
        "view report as select dtpg.gone(null)",
        "materialized view report as select * from dtpg.read_stock()",
        "view report as select * from dtpg.gone_view",
    ],
)
def test_a_caller_that_cannot_be_kept_stops_the_migration_by_name(changing, empty_url, caller):
    rows(empty_url, f"create {caller}")
    before = describe(empty_url)
    with pytest.raises(SchemaMismatchError, match=r"changed nothing.*view report.*Drop"):
        changing.migrate(empty_url)
    assert describe(empty_url) == before


def test_a_caller_that_cannot_be_bound_anew_reaches_a_successor_with_more_arguments(
    changing, empty_url
):
    rows(empty_url, "create materialized view report as select dtpg.price('tea')")
    changing.migrate(empty_url)
    rows(empty_url, "refresh materialized view report")
    assert rows(empty_url, "select * from report") == [(2,)]

    changing.begin_revision()
    changing.write("sql/views/9_shop.sql", AFTER.replace("p_item text", "p_item integer"))
    with pytest.raises(SchemaMismatchError, match=r"changed nothing.*former_price"):
        changing.migrate(empty_url)

    changing.write("sql/views/9_shop.sql", AFTER.replace("default 1", "default 3, p date = null"))
    changing.migrate(empty_url)
    rows(empty_url, "refresh materialized view report")
    assert rows(empty_url, "select * from report") == [(6,)]
    assert rows(empty_url, "select count(*) from pg_proc where proname = 'former_price'") == [(1,)]


def test_a_role_loses_what_its_access_no_longer_includes(checkout, empty_url):
    migrate(empty_url)
    entry_points = checkout.root / "sql/access/1_entry_points.sql"
    entry_points.write_text(entry_points.read_text().replace("{demand, ", "{"))
    with ordinary_role(empty_url) as (role, role_url):
        rows(empty_url, f"select dtpg.grant_access('{role}', 'monitor')")
        assert rows(role_url, "select dtpg.demand('activity', 'a')") == [(0,)]
        checkout.migrate(empty_url)
        assert rows(role_url, "select dtpg.worker_demand('a')") == [(0,)]
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            rows(role_url, "select dtpg.demand('activity', 'a')")
