"""One connection to a hub, as a worker, a listener and a blocking client have."""

import logging
import secrets
import selectors
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from typing import Any, Self

import psycopg
from psycopg import sql
from psycopg.abc import Buffer
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, PGnotify
from psycopg.pq.abc import PGresult

from dtpg.store.connect import connect
from dtpg.store.deadlines import Deadline, sever, time_for
from dtpg.store.errors import check_schema, translate
from dtpg.store.renaming import renamed, renamed_channel, renamed_query

logger = logging.getLogger("dtpg.scheduler")

Row = tuple[Any, ...]

_TEXT = (PyFormat.TEXT,)
_SUCCESS = (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK)


class Session:
    """Calls one hub, whose `schema` takes the place of `dtpg` in each query and channel.

    It raises only dtpg's errors. Opening one checks the schema's version.
    """

    def __init__(self, conninfo: str, schema: str, application_name: str, timeout: float) -> None:
        self._conninfo, self.schema = conninfo, schema
        self._channels: dict[bytes, str] = {}
        """Each channel's name on the server, and the name that `listen` was given."""
        self._connection = connect(conninfo, application_name=application_name)
        self._connection.prepare_threshold = None
        self._prepared: dict[bytes, bytes] = {}
        self._heard: deque[PGnotify] = deque()
        self._connection.pgconn.notify_handler = self._heard.append
        self._connection.add_notice_handler(_log_notice)
        self._adapter = Transformer(self._connection)
        self.timeout = timeout
        self._closing = threading.Lock()
        self._patience = self._answer_by = 0.0
        self.has_timed_out = False
        """A call of `rows` got no answer."""
        self._selector, self._awaited_events = selectors.DefaultSelector(), selectors.EVENT_READ
        self.socket = self._connection.fileno()
        self._selector.register(self.socket, self._awaited_events)
        try:
            [(version, oldest_supported, isolation, pid)] = self.rows(
                "select version, oldest_supported, current_setting('transaction_isolation'), "
                "pg_backend_pid() from dtpg.schema_version()"
            )
            check_schema(schema, version, oldest_supported)
            self.is_direct: bool = pid == self.backend_pid
            """False behind a pooler, which gives its clients process ids of its own."""
            self.needs_isolation = isolation != "read committed"
            if self.needs_isolation:
                self.rows(SET_ISOLATION)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def backend_pid(self) -> int:
        return self._connection.info.backend_pid

    def rows(
        self, query: str, parameters: Sequence[object] | None = None, size: int = 0
    ) -> list[Row]:
        return self._execute(renamed_query(query, self.schema), parameters, size)

    def script(self, template: str, **values: object) -> list[Row]:
        """Run statements that can take no parameters, with each value as a literal for `{name}`."""
        return self._execute(sql.SQL(renamed(template, self.schema)).format(**values))

    def _execute(
        self, query: str | sql.Composed, parameters: Sequence[object] | None = None, size: int = 0
    ) -> list[Row]:
        deadline = Deadline(self._connection, time_for(size, self.timeout))
        try:
            with deadline:
                cursor = psycopg.RawCursor(self._connection).execute(query, parameters)
                while cursor.nextset():  # of several statements, the last one's
                    pass
                return cursor.fetchall() if cursor.rownumber is not None else []
        except psycopg.Error as error:
            self.has_timed_out = deadline.has_expired
            raise translate(error, self.schema) from None

    def prepared_rows(self, query: str, parameters: Sequence[object]) -> list[Row]:
        """Like `rows`, for one frequent statement. It is prepared, and needs no cursor."""
        adapter = self._adapter
        try:
            self.send(query.encode(), adapter.dump_sequence(parameters, _TEXT * len(parameters)))
            result = self._result()
        except psycopg.Error as error:
            raise translate(error, self.schema) from None
        adapter.set_pgresult(result)
        rows: list[Row] = adapter.load_rows(0, result.ntuples, tuple)
        adapter.set_pgresult(None)  # or an idle session would keep a large answer in memory
        return rows

    def send(
        self,
        query: bytes,
        parameters: Sequence[Buffer | None],
        formats: Sequence[int] | None = None,
    ) -> None:
        """Begin a call with one text for an answer, and return as soon as the server has it all.

        This and `receive` use libpq directly, so that the caller can work while the server does.
        """
        pgconn = self._connection.pgconn
        self._patience = time_for(sum(map(len, filter(None, parameters))), self.timeout)
        self._answer_by = time.monotonic() + self._patience
        try:
            if self.is_direct:  # through a pooler, each call may get another session
                pgconn.send_query_prepared(
                    self._prepared.get(query) or self._prepare(query), parameters, formats
                )
            else:
                pgconn.send_query_params(self._renamed(query), parameters, None, formats)
            self._flush()
        except psycopg.Error as error:
            raise translate(error, self.schema) from None

    def _renamed(self, query: bytes) -> bytes:
        return renamed_query(query.decode(), self.schema).encode()

    def _prepare(self, query: bytes) -> bytes:
        name = b"dtpg_%d" % len(self._prepared)
        self._connection.pgconn.send_prepare(name, self._renamed(query))
        self._flush()
        self._result()
        self._prepared[query] = name
        return name

    def _flush(self) -> None:
        while self._connection.pgconn.flush():
            self._await(selectors.EVENT_READ | selectors.EVENT_WRITE)

    def has_answer(self) -> bool:
        pgconn = self._connection.pgconn
        try:
            pgconn.consume_input()
        except psycopg.Error:
            return True  # `receive` says why
        return not pgconn.is_busy() or time.monotonic() > self._answer_by

    def receive(self) -> bytes:
        try:
            return self._result().get_value(0, 0) or b""
        except psycopg.Error as error:
            raise translate(error, self.schema) from None

    def _result(self) -> PGresult:
        pgconn = self._connection.pgconn
        results = []
        while True:
            while pgconn.is_busy():
                self._await(selectors.EVENT_READ)
            if (result := pgconn.get_result()) is None:
                break
            results.append(result)
        self._take_notifications()
        for result in results:
            if result.status not in _SUCCESS:
                error = psycopg.errors.error_from_result(result, self._connection.info.encoding)
                raise error if error.sqlstate else psycopg.OperationalError(str(error))
        if not results:
            raise psycopg.OperationalError("the connection is lost")
        return results[0]

    def _await(self, events: int) -> None:
        # Each wait gets the whole time, since this process may have been late between two.
        if not self._is_ready(events, self._patience):
            raise psycopg.OperationalError("the server did not answer in time")

    def _is_ready(self, events: int, seconds: float) -> bool:
        pgconn = self._connection.pgconn
        if events != self._awaited_events:
            self._selector.modify(pgconn.socket, events)
            self._awaited_events = events
        # A wait that was interrupted, as by SIGSTOP, can end without a last look.
        if not (self._selector.select(seconds) or self._selector.select(0)):
            return False
        pgconn.consume_input()
        return True

    def _take_notifications(self) -> None:
        while notification := self._connection.pgconn.notifies():
            self._heard.append(notification)

    def listen(self, channels: Iterable[str]) -> None:
        named = {renamed_channel(channel, self.schema): channel for channel in channels}
        self._channels |= {name.encode(): channel for name, channel in named.items()}
        self._execute(";".join(f"listen {sql.Identifier(name).as_string()}" for name in named))

    def notifications(self, seconds: float) -> Generator[tuple[str, str]]:
        """Give each channel and payload that arrives in that time."""
        until, is_over = time.monotonic() + seconds, False
        try:
            while True:
                yield from self.heard()
                left = until - time.monotonic()
                if is_over or not self._is_ready(selectors.EVENT_READ, left):
                    return
                self._take_notifications()
                is_over = left <= 0
        except psycopg.Error as error:
            raise translate(error, self.schema) from None

    def heard(self) -> Generator[tuple[str, str]]:
        """Give each channel and payload that has been read, such as along with an answer."""
        while self._heard:
            heard = self._heard.popleft()
            if channel := self._channels.get(heard.relname):
                yield channel, heard.extra.decode(errors="replace")

    def read(self) -> None:
        """Take in what has arrived, for a caller that waits on `socket` itself."""
        try:
            self._connection.pgconn.consume_input()
        except psycopg.Error as error:
            raise translate(error, self.schema) from None
        self._take_notifications()

    @property
    def has_notifications(self) -> bool:
        """Whether `notifications` has more to give without reading the socket."""
        return bool(self._heard)

    def can_listen(self) -> bool:
        """Whether notifications arrive. A transaction pooler accepts LISTEN and drops them."""
        if self.is_direct:
            return True
        channel = f"probe_{secrets.token_hex(8)}"
        self.listen([channel])
        with Session(self._conninfo, self.schema, "dtpg probe", self.timeout) as other:
            other.rows(f"notify {channel}")
        with closing(self.notifications(0.5)) as arriving:
            is_heard = any(heard == channel for heard, _ in arriving)
        self.rows(f"unlisten {channel}")
        return is_heard

    def ignore_notifications(self) -> None:
        """Behind a pooler other sessions' notifications stray in, and would pile up unread."""
        self._heard = deque(maxlen=0)
        self._connection.pgconn.notify_handler = None

    def interrupt(self) -> None:
        """From another thread, make the call in progress fail."""
        with self._closing:
            sever(self._connection)

    def close(self) -> None:
        with self._closing:
            self._selector.close()
            self._connection.close()


# The scheduler reads in a later statement than it locks, which needs a fresh snapshot each time.
SET_ISOLATION = "set default_transaction_isolation = 'read committed'"


def _log_notice(notice: psycopg.errors.Diagnostic) -> None:
    if notice.severity_nonlocalized == "WARNING":
        logger.warning("%s", notice.message_primary)
