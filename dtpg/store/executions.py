"""The executions that a test has run, also those whose history the scheduler has deleted."""

from typing import NamedTuple

from dtpg.store.session import Session

_COLUMNS = """
    o.key, o.execution, o.request_id::text, o.instance_id, o.parent_id, o.tenant, o.name, o.version,
    o.input, o.output, array(select events from {} h where h.key = o.key order by turn) as turns
"""
_IS_REPLAYABLE = "o.kind = 'orchestration' and not o.sdk and o.stalled_reason is null"


class StoredExecution(NamedTuple):
    """One execution of an orchestration, as the hub has recorded it."""

    key: int
    execution: int
    request_id: str
    instance_id: str
    parent_id: str | None
    tenant: str | None
    name: str
    version: str
    input: str | None
    output: str | None
    turns: list[str]


def keep_past_executions(session: Session) -> None:
    """From now on, copy each history that a continue-as-new or a purge deletes."""
    session.rows(
        f"""
        create table if not exists dtpg.past_executions as
            select {_COLUMNS.format("dtpg.history")} from dtpg._instances o with no data;
        create or replace function dtpg.keep_execution() returns trigger language plpgsql as $$
        begin
            insert into dtpg.past_executions
            select {_COLUMNS.format("deleted")} from dtpg._instances o
            where o.key = any (array(select key from deleted)) and {_IS_REPLAYABLE}
              and o.failure is null;  -- a test of retries makes a child fail only at first
            return null;
        end $$;
        create or replace trigger keep_execution after delete on dtpg.history
            referencing old table as deleted for each statement
            execute function dtpg.keep_execution()
        """
    )


def read_executions(session: Session, root_id: str | None) -> list[StoredExecution]:
    """Return those of an instance and its descendants, or of every instance."""
    rows = session.rows(
        f"""
        with recursive family as (
            select key from dtpg._instances where instance_id = $1 or $1 is null
            union
            select o.key from family f join dtpg._instances o on o.parent_key = f.key)
        select * from dtpg.past_executions where key in (table family) or $1 is null
        union all
        select {_COLUMNS.format("dtpg.history")} from dtpg._instances o
        where key in (table family) and {_IS_REPLAYABLE}
        order by key, execution
        """,
        [root_id],
    )
    return [StoredExecution(*row) for row in rows]
