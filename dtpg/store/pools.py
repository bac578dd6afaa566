"""A client's connections. A pool opens on first use, and starts afresh after an outage."""

import asyncio
import queue
import time
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import psycopg
from psycopg_pool import AsyncConnectionPool, PoolClosed, PoolTimeout

from dtpg.model.errors import DatabaseUnavailableError, DtpgError
from dtpg.store import forks
from dtpg.store.connect import connection_options
from dtpg.store.deadlines import Deadline
from dtpg.store.errors import translate
from dtpg.store.renaming import renamed_query
from dtpg.store.session import SET_ISOLATION, Row, Session

_APPLICATION = "dtpg client"
_MOST_CONNECTIONS = 10
_CHECKOUT_SECONDS = 1.0
_IDLE_SECONDS = 600.0


def _busy() -> DatabaseUnavailableError:
    return DatabaseUnavailableError("No connection to PostgreSQL became free in time.")


class Pool:
    """Lends a session to each call of a blocking client.

    With psycopg's pool and cursors a lone start took half as much processor time again. The session
    that was used last goes out first, so that a burst's other sessions grow idle and are closed.
    """

    def __init__(self, conninfo: str, schema: str) -> None:
        connection_options(conninfo)  # refuses a malformed URL at once
        self._conninfo, self._schema = conninfo, schema
        self._is_closed = False
        self._reset()
        forks.reset_in_children(self, Pool._reset)

    def _reset(self) -> None:
        self._idle: deque[tuple[Session, float]] = deque()
        """Each with the time of its last call."""
        # For a client that is never closed. In a child, a parent's sessions lead nowhere by then.
        weakref.finalize(self, _close_all, self._idle)
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(_MOST_CONNECTIONS):
            self._permits.put(None)

    def rows(
        self, query: str, parameters: Sequence[object], prepare: bool, seconds: float
    ) -> list[Row]:
        """Try once."""
        permits = self._permits
        try:
            permits.get(timeout=_CHECKOUT_SECONDS)
        except queue.Empty:
            raise _busy() from None
        try:
            session = self._take(seconds)
            try:
                rows = (session.prepared_rows if prepare else session.rows)(query, parameters)
            except BaseException as error:
                self._put_back_after(error, session)
                raise
            self._put_back(session)
            return rows
        finally:
            permits.put(None)

    def _take(self, seconds: float) -> Session:
        try:
            session, _ = self._idle.pop()
        except IndexError:
            session = Session(self._conninfo, self._schema, _APPLICATION, seconds)
            session.ignore_notifications()
        session.timeout = seconds
        return session

    def _put_back(self, session: Session) -> None:
        now = time.monotonic()
        self._idle.append((session, now))
        if self._is_closed:
            _close_all(self._idle)
        try:
            if self._idle[0][1] < now - _IDLE_SECONDS:
                self._idle.popleft()[0].close()
        except IndexError:
            pass  # other threads have taken them all

    def _put_back_after(self, error: BaseException, session: Session) -> None:
        if isinstance(error, DatabaseUnavailableError):
            session.close()
            _close_all(self._idle)  # the others have most likely gone too
        elif isinstance(error, DtpgError):
            self._put_back(session)
        else:  # such as Ctrl-C, which may have left the call unfinished
            session.close()

    def close(self) -> None:
        self._is_closed = True
        _close_all(self._idle)


def _close_all(idle: deque[tuple[Session, float]]) -> None:
    with suppress(IndexError):
        while True:
            idle.pop()[0].close()


class AsyncPool:
    """Lends one of psycopg's pooled connections to each call of an asynchronous client.

    That pool hides why it cannot connect, and backs off for as long as the outage has lasted. So a
    session goes first: it names the cause, and checks the schema.
    """

    def __init__(self, conninfo: str, schema: str) -> None:
        connection_options(conninfo)  # refuses a malformed URL at once
        self._conninfo, self._schema = conninfo, schema
        self._needs_isolation = self._is_direct = self._is_closed = False
        self._inherited: list[object] = []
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
            self._conninfo,
            configure=self._configure,
            kwargs=partial(_async_options, self._conninfo),
            min_size=1,
            max_size=_MOST_CONNECTIONS,
            max_idle=_IDLE_SECONDS,
            num_workers=1,
            name="dtpg",
            open=False,
        )
        await pool.open()
        self._pool = pool
        if self._is_closed:
            await self._discard(pool)
        return pool

    def _probe(self, seconds: float) -> None:
        """It gets only the time of one try, so that a half-open connection leaves time for more."""
        with Session(self._conninfo, self._schema, _APPLICATION, seconds) as session:
            self._needs_isolation, self._is_direct = session.needs_isolation, session.is_direct

    async def _configure(self, connection: psycopg.AsyncConnection[Any]) -> None:
        # Through a pooler each call may get another session, with others' notifications.
        connection.add_notify_handler(lambda _: None)
        forks.keep_from_children(connection.pgconn)
        if not self._is_direct:
            connection.prepare_threshold = None  # whatever a query asks for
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


def _async_options(conninfo: str) -> dict[str, Any]:
    return connection_options(conninfo, _APPLICATION) | {"cursor_factory": psycopg.AsyncRawCursor}
