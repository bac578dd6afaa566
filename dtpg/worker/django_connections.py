"""Treats an activity or an entity's operation as Django treats a request.

Django keeps a connection for each thread, and replaces a broken or old one only between requests.
Nothing here imports Django before the application has.
"""

import asyncio
import contextlib
import functools
import logging
import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, TypeVar

logger = logging.getLogger("dtpg.worker")

T = TypeVar("T")

_opened: ContextVar[set[str]] = ContextVar("opened")
"""The databases to which the running async work has connected."""


def is_in_use() -> bool:
    if "django.db" not in sys.modules:
        return False
    from django.conf import settings  # type: ignore[import-untyped]

    return bool(settings.configured)


def call(code: Callable[..., T], *arguments: object) -> T:
    _close_old()
    try:
        return code(*arguments)
    finally:
        _close_old()


async def call_async(code: Callable[..., Awaitable[T]], *arguments: object) -> T:
    """Give the work's `sync_to_async` calls a thread of their own, as an async view has."""
    from asgiref.sync import ThreadSensitiveContext, sync_to_async

    _watch_for_connections()
    _opened.set(opened := set[str]())
    async with ThreadSensitiveContext():
        try:
            return await code(*arguments)
        finally:
            if opened:  # else closing would start a thread for nothing
                with contextlib.suppress(asyncio.CancelledError):  # the worker is ending
                    await sync_to_async(close_all)()


@functools.cache
def _watch_for_connections() -> None:
    from django.db.backends.signals import connection_created  # type: ignore[import-untyped]

    connection_created.connect(_note_connection)


def _note_connection(connection: Any, **_: object) -> None:
    """Runs in the thread that connected, to which `sync_to_async` has copied the context."""
    if (opened := _opened.get(None)) is not None:
        opened.add(connection.alias)


def close_all() -> None:
    """Close the connections of a thread that is about to end."""
    if is_in_use():
        from django.db import connections  # type: ignore[import-untyped]

        _logging_errors(connections.close_all)


def _close_old() -> None:
    if is_in_use():
        from django.db import close_old_connections

        _logging_errors(close_old_connections)


def _logging_errors(close: Callable[[], object]) -> None:
    try:
        close()
    except Exception:  # the work's own outcome must still be reported
        logger.exception("Django could not close a database connection")
