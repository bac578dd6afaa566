"""A copy of migrations/ with one more revision, which exists only in the tests."""

import re
import shutil
from pathlib import Path

from alembic.script import ScriptDirectory

from dtpg.resources import shipped_folder
from dtpg.store.errors import SCHEMA_VERSION
from dtpg.store.migrate import migration_sql

_REVISION = """
alter table dtpg.work_items add column note text not null default '';
alter table dtpg._instances add column note text;
alter table dtpg._workers add column note text;

create sequence dtpg.new_exchanges;
{apply_batch}

drop function dtpg.demand;
{demand}

create or replace function dtpg.schema_version(out version integer, out oldest_supported integer)
language sql immutable as 'select {version}, {oldest_supported}';
"""


def next_release(parent, *, oldest_supported=SCHEMA_VERSION):
    """Return its folder. It widens the hot tables, and its exchange counts in `new_exchanges`."""
    folder = shutil.copytree(shipped_folder("migrations"), parent / "next_release")
    script = ScriptDirectory(folder).generate_revision("next", "Change what is hot")
    counting = "\nbegin\n    perform nextval('dtpg.new_exchanges');\n"
    sql = _REVISION.format(
        apply_batch=_definition("apply_batch").replace("\nbegin\n", counting, 1),
        demand=_definition("demand"),
        version=SCHEMA_VERSION + 1,
        oldest_supported=oldest_supported,
    )
    Path(script.path).with_suffix(".sql").write_text(sql, encoding="utf-8")
    return folder


def _definition(name):
    pattern = rf"create (?:or replace )?(function dtpg\.{name}\(.*?\$\$;)"
    return f"create or replace {re.findall(pattern, migration_sql(), re.DOTALL)[-1]}"
