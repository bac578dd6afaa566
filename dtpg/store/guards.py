"""The connections that transactional activities are lent, which refuse to end their transaction.

A statement is refused before it is sent. The server cannot do that: what follows a `rollback` in
the same string may open and commit a transaction of its own.
"""

from functools import cache
from typing import Any, NoReturn

import psycopg
from psycopg import sql

from dtpg.model.errors import DtpgError, TransactionError
from dtpg.store.statements import transaction_ending

AnyConnection = psycopg.Connection[Any] | psycopg.AsyncConnection[Any]


def misuse(what: str) -> TransactionError:
    return TransactionError(
        f"A transactional activity must not {what}: dtpg commits its writes with its result, and "
        "rolls them back if it raises. To undo a part, use `with ctx.connection.transaction():`."
    )


class _Guard:
    """Keeps an activity's code from ending the transaction that will record its result."""

    refusal: TransactionError | None = None
    """The last one, which fails the attempt also if the code has caught it."""
    has_fixed_snapshot = False
    """Whether the isolation level is above read committed."""

    @property
    def cursor_factory(self) -> Any:
        return self._guarded_factory

    @cursor_factory.setter
    def cursor_factory(self, factory: type) -> None:
        self._guarded_factory = _guarded_cursor(factory)

    def refuse(self, what: str) -> NoReturn:
        self.refusal = misuse(what)
        raise self.refusal


class GuardedSync(_Guard, psycopg.Connection[Any]):
    """The connection of a transactional `def` activity."""

    def commit(self) -> None:
        self.refuse("commit")

    def rollback(self) -> None:
        self.refuse("roll back")

    def __enter__(self) -> NoReturn:
        self.refuse("use its connection in `with`, which commits")


class GuardedAsync(_Guard, psycopg.AsyncConnection[Any]):
    """The connection of a transactional `async def` activity."""

    async def commit(self) -> None:
        self.refuse("commit")

    async def rollback(self) -> None:
        self.refuse("roll back")

    async def __aenter__(self) -> NoReturn:
        self.refuse("use its connection in `async with`, which commits")


GuardedConnection = GuardedSync | GuardedAsync


@cache
def _guarded_cursor(base: Any) -> type:
    """Return a subclass of any of psycopg's cursor classes, sync or async."""

    class Cursor(base):  # type: ignore[misc]
        """Checks each statement before it is sent."""

        def execute(self, query: Any, *args: Any, **options: Any) -> Any:
            return super().execute(_checked(self.connection, query), *args, **options)

        def executemany(self, query: Any, *args: Any, **options: Any) -> Any:
            return super().executemany(_checked(self.connection, query), *args, **options)

        def stream(self, query: Any, *args: Any, **options: Any) -> Any:
            return super().stream(_checked(self.connection, query), *args, **options)

        def copy(self, statement: Any, *args: Any, **options: Any) -> Any:
            return super().copy(_checked(self.connection, statement), *args, **options)

    return Cursor


def _checked(connection: GuardedConnection, query: Any) -> Any:
    if isinstance(query, bytes):
        text = query.decode(connection.info.encoding, "replace")
    else:
        text = query if isinstance(query, str) else sql.as_string(query, connection)
    if (word := transaction_ending(text)) is not None:
        connection.refuse(f"end its transaction with `{word}`")
    return query


def own_fault_in(error: BaseException) -> DtpgError | None:
    """Return the clear error for what the server's guards made an activity's statement raise."""
    if isinstance(error, psycopg.Error) and error.sqlstate == "DT425":
        return misuse("commit")
    if isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
        return misuse("end its transaction")
    return None
