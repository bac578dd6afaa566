"""The connections of transactional activities. See sql/functions/transactional.sql."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import psycopg
from psycopg import pq, sql
from psycopg.pq.abc import PGconn

from dtpg.model.errors import DatabaseError, TransactionError
from dtpg.model.exchange import Report
from dtpg.store import forks
from dtpg.store.connect import connection_options, explain_connect_error
from dtpg.store.deadlines import Deadline, sever, time_for
from dtpg.store.errors import translate
from dtpg.store.guards import AnyConnection, GuardedAsync, GuardedConnection, GuardedSync, misuse
from dtpg.store.renaming import renamed
from dtpg.store.scheduler import as_json

_IDLE_SECONDS = 60.0
# Any other transaction on the connection is read-only, so a rollback cannot lead to stray writes.
_BEGIN = (
    "set transaction read write; "
    "declare dtpg_guard cursor with hold for select dtpg.refuse_commit(); "
    "select pg_catalog.current_setting('transaction_isolation') "
    "in ('repeatable read', 'serializable'), dtpg.mark_transaction({:d}, {:d}, {:d}, {:d}, {:d})"
)
# The same for a cursor that bypasses guards.py. A pooler would pass this on to its other clients,
# and is told by the process id, which it makes up.
_LOCK_DOWN = sql.SQL(
    "select pg_catalog.set_config('default_transaction_read_only', 'on', false) "
    "where pg_catalog.pg_backend_pid() = {}"
)
# What `discard all` does, which cannot share a message. A pooler gives a message one session.
# The lock keeps the session from other work while a worker is about to end it as stale.
_RESET = (
    "close all; reset session authorization; reset role; reset all; deallocate all; unlisten *; "
    "discard temp; discard sequences; select pg_catalog.pg_advisory_unlock_all(), "
    "pg_catalog.pg_advisory_xact_lock_shared("
    "pg_catalog.hashtext('dtpg ending'), pg_catalog.pg_backend_pid()); {}"
)
# One message, so that a worker that freezes cannot be left holding its item's row.
_COMMIT = (
    "close dtpg_guard; set constraints all immediate; reset session authorization; reset role; "
    "select dtpg.complete_in_transaction({}, {}); commit; {}"
)

_CLOSED = pq.PGconn.connect_start(b"malformed, so that it connects to nothing")
_CLOSED.finish()


Guarded = TypeVar("Guarded", GuardedSync, GuardedAsync)


class Transactions:
    """The worker claims no more of these activities than it may have connections, so none waits.

    Only libpq's connection is reused. Each attempt gets a psycopg object of its own, closed when
    the attempt ends, so neither its adapters nor a reference that it kept can reach the next.
    """

    def __init__(self, conninfo: str, schema: str, timeout: float) -> None:
        self._conninfo, self._schema, self._timeout = conninfo, schema, timeout
        self._begin_sql = renamed(_BEGIN, schema)
        self._commit_sql = sql.SQL(renamed(_COMMIT, schema))
        self._reset_sql = sql.SQL(renamed(_RESET, schema))
        self._idle: list[tuple[PGconn, float]] = []
        self._in_use: set[AnyConnection] = set()
        self._lock = threading.Lock()

    def begin(self, worker_id: int, claim: Report) -> GuardedSync:
        while True:
            is_new = (connection := self._take(GuardedSync)) is None
            if connection is None:
                with self._connecting():
                    connection = GuardedSync.connect(self._conninfo, **self._options())
            with self._beginning(connection, is_new):
                if is_new:
                    connection.execute(_lock_down(connection))
                connection.set_autocommit(False)
                connection.set_read_only(True)
                cursor = psycopg.Cursor(connection).execute(self._begin(worker_id, claim))
                [(connection.has_fixed_snapshot, _)] = cursor.set_result(-1).fetchall()
                return connection

    async def begin_async(self, worker_id: int, claim: Report) -> GuardedAsync:
        while True:
            is_new = (connection := self._take(GuardedAsync)) is None
            if connection is None:
                with self._connecting():
                    connection = await GuardedAsync.connect(self._conninfo, **self._options())
            with self._beginning(connection, is_new):
                if is_new:
                    await connection.execute(_lock_down(connection))
                await connection.set_autocommit(False)
                await connection.set_read_only(True)
                cursor = await psycopg.AsyncCursor(connection).execute(
                    self._begin(worker_id, claim)
                )
                [(connection.has_fixed_snapshot, _)] = await (
                    await cursor.set_result(-1)
                ).fetchall()
                return connection

    def commit(self, connection: GuardedSync, worker_id: int, report: Report) -> None:
        with self._committing(connection, worker_id, report) as statement:
            psycopg.Cursor(connection).execute(statement, prepare=False)

    async def commit_async(self, connection: GuardedAsync, worker_id: int, report: Report) -> None:
        with self._committing(connection, worker_id, report) as statement:
            await psycopg.AsyncCursor(connection).execute(statement, prepare=False)

    def end(self, connection: psycopg.Connection[Any], *, is_committed: bool) -> None:
        """Roll back what is not committed, and put the connection away."""
        with self._ending(connection):
            if not is_committed:
                psycopg.Cursor(connection).execute(self._roll_back(connection), prepare=False)

    async def end_async(
        self, connection: psycopg.AsyncConnection[Any], *, is_committed: bool
    ) -> None:
        with self._ending(connection):
            if not is_committed:
                await psycopg.AsyncCursor(connection).execute(
                    self._roll_back(connection), prepare=False
                )

    def close_idle(self, *, all_of_them: bool = False) -> None:
        with self._lock:
            while self._idle and (
                all_of_them or self._idle[0][1] < time.monotonic() - _IDLE_SECONDS
            ):
                self._idle.pop(0)[0].finish()

    def interrupt(self) -> None:
        """Give up every connection. An activity's own statements have no deadline to end a hang."""
        self.close_idle(all_of_them=True)
        with self._lock:
            for connection in self._in_use:
                sever(connection)

    def disconnect(self, connection: AnyConnection) -> None:
        """From any thread. Does nothing once the connection's attempt has ended."""
        with self._lock:
            if connection in self._in_use:
                sever(connection)

    def _options(self) -> dict[str, Any]:
        return connection_options(self._conninfo, "dtpg transaction")

    def _take(self, kind: type[Guarded]) -> Guarded | None:
        with self._lock:
            return kind(self._idle.pop()[0]) if self._idle else None

    @contextlib.contextmanager
    def _connecting(self) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            explained = explain_connect_error(error, self._conninfo)
        else:
            return
        raise explained

    @contextlib.contextmanager
    def _beginning(self, connection: AnyConnection, is_new: bool) -> Iterator[None]:
        """Swallows the failure of a connection that had died while it was idle."""
        connection.prepare_threshold = None
        if is_new:
            forks.keep_from_children(connection.pgconn)
        with self._lock:
            self._in_use.add(connection)
        try:
            with Deadline(connection, self._timeout):
                yield
        except BaseException as error:
            with self._lock:
                self._in_use.remove(connection)
            connection.pgconn.finish()
            if not isinstance(error, psycopg.Error):
                raise
            if is_new:
                raise translate(error, self._schema) from None

    @contextlib.contextmanager
    def _committing(
        self, connection: GuardedConnection, worker_id: int, report: Report
    ) -> Iterator[sql.Composed]:
        # The code caught the refusal, but meant to undo or keep something.
        if connection.refusal is not None:
            raise connection.refusal
        if connection.closed and not connection.broken:
            raise misuse("close its connection")
        if connection.info.transaction_status is pq.TransactionStatus.INERROR:
            raise TransactionError(
                "The activity caught a database error and went on, but its transaction had failed. "
                "Put what may fail in `with ctx.connection.transaction():`."
            )
        body = as_json(report)
        try:
            with Deadline(connection, time_for(len(body), self._timeout)):
                yield self._commit_sql.format(worker_id, body, self._reset(connection))
        except psycopg.errors.InvalidCursorName:
            raise misuse("end its transaction") from None
        except psycopg.Error as error:
            translated = translate(error, self._schema, is_atomic=True)
            # A deferred constraint or a serialization failure is the activity's own error.
            raise (error if type(translated) is DatabaseError else translated) from None

    @contextlib.contextmanager
    def _ending(self, connection: AnyConnection) -> Iterator[None]:
        is_clean = False
        try:
            with contextlib.suppress(psycopg.Error), Deadline(connection, self._timeout):
                yield
                is_clean = connection.info.transaction_status is pq.TransactionStatus.IDLE
        finally:
            with self._lock:
                self._in_use.remove(connection)
            pgconn, connection.pgconn = connection.pgconn, _CLOSED
            if is_clean:
                with self._lock:
                    self._idle.append((pgconn, time.monotonic()))
            else:
                pgconn.finish()

    def _begin(self, worker_id: int, claim: Report) -> str:
        return self._begin_sql.format(
            worker_id, claim.key, claim.execution, claim.task, claim.token
        )

    def _reset(self, connection: AnyConnection) -> sql.Composed:
        return self._reset_sql.format(_lock_down(connection))

    def _roll_back(self, connection: AnyConnection) -> sql.Composed:
        return sql.SQL("rollback; {}").format(self._reset(connection))


def _lock_down(connection: AnyConnection) -> sql.Composed:
    return _LOCK_DOWN.format(connection.info.backend_pid)
