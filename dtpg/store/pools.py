"""A client's connections. A pool opens on first use, and is made anew after an outage.

psycopg's pool hides why it cannot connect, and backs off for as long as the outage has lasted.
So a direct connection goes first: it names the cause, and checks the schema.
"""

import asyncio
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import psycopg
from psycopg_pool import AsyncConnectionPool, ConnectionPool, PoolClosed, PoolTimeout

from dtpg.model.errors import DatabaseUnavailableError
from dtpg.store import forks
from dtpg.store.connect import connection_options
from dtpg.store.deadlines import Deadline
from dtpg.store.errors import translate
from dtpg.store.renaming import renamed_query
from dtpg.store.session import SET_ISOLATION, Row, Session

_APPLICATION = "dtpg client"
_CHECKOUT_SECONDS = 1.0


class _Pools:
    _cursor_factory: type

    def __init__(self, conninfo: str, schema: str, timeout: float) -> None:
        self._conninfo, self._schema, self._timeout = conninfo, schema, timeout
        self._needs_isolation = self._is_direct = self._is_closed = False
        self._inherited: list[object] = []
        connection_options(conninfo)  # refuses a malformed URL at once
        self._options: dict[str, Any] = {
            "kwargs": partial(_connection_options, conninfo, self._cursor_factory),
            "min_size": 1,
            "max_size": 10,
            "num_workers": 1,
            "name": "dtpg",
            "open": False,
        }

    def _probe(self, seconds: float) -> None:
        """It gets only the time of one try, so that a half-open connection leaves time for more."""
        with Session(
            self._conninfo, self._schema, _APPLICATION, min(seconds, self._timeout)
        ) as session:
            self._needs_isolation, self._is_direct = session.needs_isolation, session.is_direct

    def _adapt(self, connection: psycopg.BaseConnection[Any]) -> None:
        """Through a pooler each call may get another session, with others' notifications."""
        connection.add_notify_handler(lambda _: None)
        forks.keep_from_children(connection.pgconn)
        if not self._is_direct:
            connection.prepare_threshold = None  # whatever a query asks for


def _connection_options(conninfo: str, cursor_factory: type) -> dict[str, Any]:
    return connection_options(conninfo, _APPLICATION) | {"cursor_factory": cursor_factory}


def _busy() -> DatabaseUnavailableError:
    return DatabaseUnavailableError("No connection to PostgreSQL became free in time.")


class Pool(_Pools):
    _cursor_factory = psycopg.RawCursor

    def __init__(self, conninfo: str, schema: str, timeout: float) -> None:
        super().__init__(conninfo, schema, timeout)
        self._pool: ConnectionPool | None = None
        self._opening = threading.Lock()
        forks.reset_in_children(self, Pool._start_afresh)

    def _start_afresh(self) -> None:
        # Collecting the parent's pool would take locks that its threads may have held.
        self._inherited.append(self._pool)
        self._pool, self._opening = None, threading.Lock()

    def rows(
        self, query: str, parameters: Sequence[object], prepare: bool, seconds: float
    ) -> list[Row]:
        """Try once."""
        query = renamed_query(query, self._schema)
        pool = self._pool or self._open(seconds)
        try:
            connection = pool.getconn(_CHECKOUT_SECONDS)
        except (PoolTimeout, PoolClosed):
            if pool.get_stats().get("connections_errors"):
                self._discard(pool)
            raise _busy() from None
        try:
            try:
                with Deadline(connection, seconds):
                    return connection.execute(query, parameters, prepare=prepare).fetchall()
            finally:
                pool.putconn(connection)
        except psycopg.Error as error:
            translated = translate(error, self._schema)
        if isinstance(translated, DatabaseUnavailableError):
            self._discard(pool)  # the others have most likely gone too
        raise translated

    def _open(self, seconds: float) -> ConnectionPool:
        if not self._opening.acquire(timeout=_CHECKOUT_SECONDS):
            raise _busy()
        try:
            if (pool := self._pool) is None:  # read once: any thread may discard it
                self._probe(seconds)
                pool = ConnectionPool(self._conninfo, configure=self._configure, **self._options)
                pool.open()
                self._pool = pool
                if self._is_closed:
                    self._discard(pool)
            return pool
        finally:
            self._opening.release()

    def _configure(self, connection: psycopg.Connection[Any]) -> None:
        self._adapt(connection)
        if self._needs_isolation:
            connection.execute(SET_ISOLATION)

    def _discard(self, pool: ConnectionPool) -> None:
        if self._pool is pool:
            self._pool = None
        pool.close(timeout=0.1)

    def close(self) -> None:
        self._is_closed = True
        if (pool := self._pool) is not None:
            self._discard(pool)


class AsyncPool(_Pools):
    _cursor_factory = psycopg.AsyncRawCursor

    def __init__(self, conninfo: str, schema: str, timeout: float) -> None:
        super().__init__(conninfo, schema, timeout)
        self._pool: AsyncConnectionPool | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        self._opening: asyncio.Future[AsyncConnectionPool] | None = None
        forks.reset_in_children(self, AsyncPool._start_afresh)

    def _start_afresh(self) -> None:
        # Collecting the parent's pool would unwind its tasks, on the parent's event loop.
        self._inherited.append((self._pool, self._loop))
        self._pool = self._opening = self._loop = None

    async def rows(
        self, query: str, parameters: Sequence[object], prepare: bool, seconds: float
    ) -> list[Row]:
        """Try once."""
        query = renamed_query(query, self._schema)
        if self._loop is not (loop := asyncio.get_running_loop()):  # a pool serves one loop
            self._pool, self._opening, self._loop = None, None, loop
        pool = self._pool or await self._opened(seconds)
        try:
            connection = await pool.getconn(_CHECKOUT_SECONDS)
        except (PoolTimeout, PoolClosed):
            if pool.get_stats().get("connections_errors"):
                await self._discard(pool)
            raise _busy() from None
        try:
            try:
                with Deadline(connection, seconds):
                    cursor = await connection.execute(query, parameters, prepare=prepare)
                    return await cursor.fetchall()
            finally:
                await pool.putconn(connection)
        except psycopg.Error as error:
            translated = translate(error, self._schema)
        if isinstance(translated, DatabaseUnavailableError):
            await self._discard(pool)
        raise translated

    async def _opened(self, seconds: float) -> AsyncConnectionPool:
        """Callers that arrive together share one attempt."""
        if self._opening is None or self._opening.done():
            self._opening = asyncio.ensure_future(self._open(seconds))
        return await asyncio.shield(self._opening)

    async def _open(self, seconds: float) -> AsyncConnectionPool:
        await asyncio.to_thread(self._probe, seconds)
        pool: AsyncConnectionPool = AsyncConnectionPool(
            self._conninfo, configure=self._configure, **self._options
        )
        await pool.open()
        self._pool = pool
        if self._is_closed:
            await self._discard(pool)
        return pool

    async def _configure(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._adapt(connection)
        if self._needs_isolation:
            await connection.execute(SET_ISOLATION)

    async def _discard(self, pool: AsyncConnectionPool) -> None:
        if self._pool is pool:
            self._pool = None
        await pool.close(timeout=0.1)

    async def close(self) -> None:
        self._is_closed = True
        if self._pool is not None and self._loop is asyncio.get_running_loop():
            await self._discard(self._pool)
