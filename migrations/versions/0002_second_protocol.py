"""Move to the second protocol, which the workers and clients of 0.1 do not speak."""

from dtpg.store.migrate import execute_verbatim, revision_sql

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    execute_verbatim(revision_sql(__file__))
