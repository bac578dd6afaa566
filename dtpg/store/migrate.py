"""Creates and upgrades the schema from the alembic revisions in migrations/.

A revision is the SQL file beside it. `migrate` runs the very statement that `migration_sql`
prints, and touches none of alembic's global state: it is safe in a thread, and inside an
application's own alembic run.
"""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import psycopg
from alembic import context
from alembic.script import ScriptDirectory

from dtpg.model.errors import (
    ConfigurationError,
    DatabaseUnavailableError,
    DtpgError,
    PermissionDeniedError,
    SchemaMismatchError,
)
from dtpg.model.hubs import DEFAULT_SCHEMA
from dtpg.resources import shipped_folder
from dtpg.settings import load_schema
from dtpg.store.connect import connect
from dtpg.store.renaming import renamed

# Not alembic's default name: for a role named dtpg, that would hide the application's own table.
VERSION_TABLE = "migration_version"

_FOLDER = shipped_folder("migrations")
_WROTE_VERSION = "select 1 from dtpg.migration_version where xmin = pg_current_xact_id()::xid"
_HUBS = """
    select nspname from pg_proc join pg_namespace n on n.oid = pronamespace
    where proname in ('pin_settings', 'worker_access') group by nspname having count(*) = 2
"""


def migrate(
    conninfo: str, *, schema: str | None = None, folder: Path = _FOLDER, until: str = "head"
) -> bool:
    """Bring a hub to this release's schema, all or nothing. Safe to repeat and to race.

    Return whether this call applied a revision.
    """
    schema = load_schema(schema)
    statement = migration_sql(schema=schema, folder=folder, until=until).encode()
    with connect(conninfo, application_name="dtpg migrate") as connection:
        # Whoever waited for the lock must see what its holder committed.
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        try:
            with connection.transaction():
                connection.execute(statement)
                return connection.execute(renamed(_WROTE_VERSION, schema)).fetchone() is not None
        except psycopg.Error as error:
            raise _explain(error, schema) from None


def migration_sql(*, schema: str | None = None, folder: Path = _FOLDER, until: str = "head") -> str:
    """Return one statement that applies whichever revisions a hub lacks."""
    revisions = list(ScriptDirectory(folder).walk_revisions(head=until))[::-1]
    steps = "".join(
        _read("step.sql.in").format(
            previous=revision.down_revision or "",
            revision=revision.revision,
            sql=_revision_sql(revision.path),
        )
        for revision in revisions
    )
    statement = _read("statement.sql.in").format(
        opening=opening_sql(), steps=steps, head=revisions[-1].revision
    )
    return renamed(statement, load_schema(schema))


def include_name(name: str | None, type_: str, parent_names: Mapping[str, str | None]) -> bool:
    """Hide every hub from an application's autogenerate, which would propose to drop its tables.

    Pass it to `context.configure(include_name=...)` in the application's env.py.
    """
    if type_ == "schema":
        return not _is_hub(name)
    if type_ == "table" and parent_names.get("schema_name") is None and name in _table_names():
        # For a role with a hub's name that schema is the default one, and alembic does not name it.
        return not _is_hub(context.get_context().dialect.default_schema_name)
    return True


def _is_hub(schema: str | None) -> bool:
    return schema in context.get_bind().exec_driver_sql(_HUBS).scalars().all()


def opening_sql() -> str:
    """Return what precedes the revisions: it checks the server, locks, and creates the schema."""
    return _read("before.sql")


def closing_sql() -> str:
    """Return what follows each revision: it pins settings, and gives each role its rights."""
    return _read("after.sql")


def revision_sql(revision_file: str) -> str:
    """Return the SQL of the revision whose Python file this is, for the current alembic run."""
    schema = load_schema(context.get_context().version_table_schema)
    return renamed(_revision_sql(revision_file), schema)


def _revision_sql(revision_file: str) -> str:
    frozen = Path(revision_file).with_suffix(".sql").read_text(encoding="utf-8")
    return f"{_read('lock.sql')}\n{frozen}\n{closing_sql()}"


def execute_verbatim(sql: str) -> None:
    """Run SQL in the current alembic run. `op.execute` would take `:` and `%` for parameters."""
    if context.is_offline_mode():
        context.static_output(sql)
    else:
        context.get_bind().exec_driver_sql(sql, execution_options={"no_parameters": True})


def _read(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8")


@cache
def _table_names() -> frozenset[str]:
    sources = shipped_folder("sql").glob("tables/*.sql")  # a revision may have renamed a table
    text = migration_sql(schema=DEFAULT_SCHEMA) + "".join(
        path.read_text("utf-8") for path in sources
    )
    return frozenset(re.findall(r"create (?:unlogged )?table dtpg\.(\w+)", text))


def _explain(error: psycopg.Error, schema: str) -> DtpgError:
    cause = error.diag.message_primary or str(error).partition("\n")[0]
    match error:
        case psycopg.errors.FeatureNotSupported():
            return ConfigurationError(cause)
        case psycopg.errors.ObjectNotInPrerequisiteState():
            return SchemaMismatchError(cause)
        case psycopg.errors.DependentObjectsStillExist():
            dependents = (error.diag.message_detail or cause).replace("\n", "; ")
            return SchemaMismatchError(
                f"The migration changed nothing: it removes or changes what is in use "
                f"({dependents}). Drop what depends on it, migrate, and create that again."
            )
        case psycopg.errors.LockNotAvailable():
            return DatabaseUnavailableError(cause)
        case psycopg.errors.InsufficientPrivilege():
            return PermissionDeniedError(
                f"This role may not migrate the database: {cause}. Use the role that owns the "
                f"schema {schema} or, for a first migration, one with CREATE on the database."
            )
        case psycopg.OperationalError():
            return DatabaseUnavailableError(
                f"The migration was interrupted: {cause}. It is safe to run it again."
            )
    return SchemaMismatchError(
        f"The migration failed and changed nothing: {cause}. "
        f"Check that the schema {schema} holds only what dtpg's migrations put there."
    )
