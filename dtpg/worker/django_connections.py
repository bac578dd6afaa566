"""Treats an activity or an entity's operation as Django treats a request.

Django keeps a connection for each thread, and replaces a broken or old one only between requests.
Nothing here imports Django before the application has.
"""

import asyncio
import contextlib
import logging
import sys
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

logger = logging.getLogger("dtpg.worker")

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


def is_in_use() -> bool:
    if "django.db" not in sys.modules:
        return False
    from django.conf import settings  # type: ignore[import-untyped]

    return bool(settings.configured)


def call(code: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
    _close_old()
    try:
        return code(*arguments)
    finally:
        _close_old()


async def call_async(work: Awaitable[None]) -> None:
    """Give the work's `sync_to_async` calls a thread of their own, as an async view has."""
    from asgiref.sync import SyncToAsync, ThreadSensitiveContext, sync_to_async

    async with ThreadSensitiveContext() as context:
        try:
            await work
        finally:
            if context in SyncToAsync.context_to_thread_executor:  # else it has made no thread
                with contextlib.suppress(asyncio.CancelledError):  # the worker is ending
                    await sync_to_async(close_all)()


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
