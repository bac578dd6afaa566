"""Makes a request inside a caller's transaction, through the caller's own driver."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import psycopg
from psycopg.rows import tuple_row

from dtpg.model.errors import InvalidArgumentError, SchemaMismatchError
from dtpg.model.hubs import migrate_command
from dtpg.store.errors import hub_in, refusal
from dtpg.store.renaming import renamed_query

_CALL = "select dtpg.request_in_transaction({}, {})"
_NO_SUCH_SCHEMA = "3F000"
_ANSWERS: msgspec.json.Decoder[str | tuple[str, str]] = msgspec.json.Decoder(str | tuple[str, str])


def request(schema: str, connection: Any, operation: str, body: str) -> str | None:
    if _is_async(connection):
        raise InvalidArgumentError(f"{type(connection).__name__} is asynchronous. Use AsyncClient.")
    call = renamed_query(_CALL, schema)
    with _naming_missing(schema):
        if isinstance(connection, psycopg.Connection):
            with psycopg.Cursor(connection, row_factory=tuple_row) as cursor:
                [(answer,)] = cursor.execute(call.format("%s", "%s"), (operation, body))
        elif _is_sqlalchemy(connection):
            answer = connection.scalar(*_for_sqlalchemy(call, operation, body))
        elif hasattr(connection, "cursor"):  # Django's, or another driver's
            with connection.cursor() as cursor:
                cursor.execute(call.format("%s", "%s") + " as answer", (operation, body))
                row = cursor.fetchone()
            answer = row["answer"] if isinstance(row, dict) else row[0]
        else:
            raise _unknown(connection)
    return _unless_refused(answer)


async def request_async(schema: str, connection: Any, operation: str, body: str) -> str | None:
    if not _is_async(connection):
        raise InvalidArgumentError(
            f"{type(connection).__name__} is no asynchronous connection or session. Use Client."
        )
    call = renamed_query(_CALL, schema)
    with _naming_missing(schema):
        if isinstance(connection, psycopg.AsyncConnection):
            async with psycopg.AsyncCursor(connection, row_factory=tuple_row) as cursor:
                await cursor.execute(call.format("%s", "%s"), (operation, body))
                [(answer,)] = await cursor.fetchall()
        elif _is_sqlalchemy(connection):
            answer = await connection.scalar(*_for_sqlalchemy(call, operation, body))
        elif hasattr(connection, "is_in_transaction"):  # asyncpg's connection, and not its pool
            answer = await connection.fetchval(call.format("$1", "$2"), operation, body)
        else:
            raise _unknown(connection)
    return _unless_refused(answer)


def _is_async(connection: object) -> bool:
    return inspect.iscoroutinefunction(getattr(connection, "execute", None)) or hasattr(
        connection, "fetchval"
    )


def _is_sqlalchemy(connection: object) -> bool:
    return hasattr(connection, "scalar")


def _for_sqlalchemy(call: str, operation: str, body: str) -> tuple[object, dict[str, str]]:
    from sqlalchemy import text

    return text(call.format(":operation", ":body")), {"operation": operation, "body": body}


def _unknown(connection: object) -> InvalidArgumentError:
    return InvalidArgumentError(
        "connection= takes a connection of psycopg, SQLAlchemy or Django, or a SQLAlchemy session, "
        f"not {type(connection).__name__}."
    )


def _unless_refused(answer: str | None) -> str | None:
    decoded = None if answer is None else _ANSWERS.decode(answer)
    if isinstance(decoded, tuple):
        raise refusal(*decoded)
    return decoded


@contextmanager
def _naming_missing(schema: str) -> Iterator[None]:
    """Any other error belongs to the caller's transaction, whose handling expects its driver's."""
    try:
        yield
    except Exception as error:
        driver_error = error.__cause__ or error  # SQLAlchemy and Django wrap it
        if _NO_SUCH_SCHEMA in (
            getattr(driver_error, name, None) for name in ("sqlstate", "pgcode")
        ):
            raise SchemaMismatchError(
                f"This connection's database has no {hub_in(schema)}. Use a connection to the "
                f"hub's database, or run `{migrate_command(schema)}`."
            ) from None
        raise
