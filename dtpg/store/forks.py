"""Keeps what belongs to this process out of the children that it forks."""

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import psycopg
from psycopg.pq.abc import PGconn

T = TypeVar("T")

_resets: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()
_count = 0

postponed = threading.RLock()
"""No thread forks while another holds this."""


def reset_in_children(owner: T, reset: Callable[[T], object]) -> None:
    """Have each forked child call `reset(owner)` first, for as long as the owner exists."""
    _resets[owner] = reset


def keep_from_children(pgconn: PGconn) -> None:
    """A child can then neither use nor end the session, nor keep it open after this process."""
    reset_in_children(pgconn, _drop_socket)


def count() -> int:
    """How often this process has forked."""
    return _count


def exit_child(error: BaseException | None) -> NoReturn:
    """End a forked child that has left the user's code, as the end of a program would."""
    status = error.code if isinstance(error, SystemExit) else error
    try:
        if isinstance(status, BaseException):
            traceback.print_exception(status)
        elif not isinstance(status, int | None):
            print(status, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status & 0xFF if isinstance(status, int) else int(status is not None))


def _drop_socket(pgconn: PGconn) -> None:
    # The number stays taken, so that libpq cannot write to or close a file that the child opens.
    with contextlib.suppress(psycopg.OperationalError), Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), pgconn.socket, inheritable=False)


def _before() -> None:
    global _count  # noqa: PLW0603
    postponed.acquire()
    _count += 1


def _in_child() -> None:
    postponed.release()
    for owner, reset in list(_resets.items()):
        reset(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=postponed.release, after_in_child=_in_child)
