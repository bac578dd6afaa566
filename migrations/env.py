"""Runs the revisions for the `alembic` command, on the hub in dtpg's settings.

`alembic -x schema=staging` chooses another schema than DTPG_SCHEMA.
"""

from alembic import context
from alembic.util import CommandError
from sqlalchemy import Connection, NullPool, create_engine

from dtpg.model.errors import DtpgError
from dtpg.settings import load_schema, load_settings
from dtpg.store.connect import connect
from dtpg.store.migrate import VERSION_TABLE, execute_verbatim, opening_sql
from dtpg.store.renaming import renamed


def run_revisions(connection: Connection | None, schema: str) -> None:
    context.configure(
        connection=connection,
        dialect_name="postgresql",
        version_table=VERSION_TABLE,
        version_table_schema=schema,
    )
    with context.begin_transaction():
        execute_verbatim(renamed(opening_sql(), schema))
        context.run_migrations()


def run_online(schema: str) -> None:
    conninfo = load_settings(schema=schema).conninfo
    engine = create_engine(
        "postgresql+psycopg://",
        creator=lambda: connect(conninfo, application_name="dtpg migrate"),
        poolclass=NullPool,
        # Whoever waited for the lock must see what its holder committed.
        isolation_level="READ COMMITTED",
    )
    with engine.connect() as connection:
        run_revisions(connection, schema)


try:
    chosen = load_schema(context.get_x_argument(as_dictionary=True).get("schema"))
    if context.is_offline_mode():
        run_revisions(None, chosen)
    else:
        run_online(chosen)
except DtpgError as error:
    raise CommandError(str(error)) from None
