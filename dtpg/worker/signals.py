"""The signals that stop a worker, and what a child that it forks makes of them."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

_DEFAULTS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}

_serving: list[None] = []
"""An entry for each worker that is serving in this process."""
_forking = threading.local()


@contextlib.contextmanager
def on_signals(handle: Callable[[], object]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    numbers = list(_DEFAULTS) if is_main else []
    previous = [signal.signal(number, lambda *_: handle()) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@contextlib.contextmanager
def default_signals_in_children() -> Iterator[None]:
    """A handler, the worker's or its application's, would keep a child from being terminated."""
    _serving.append(None)
    try:
        yield
    finally:
        _serving.pop()


def _before_fork() -> None:
    # Python forgets a signal that reaches a child before it has finished forking.
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _DEFAULTS) if _serving else None


def _unblock() -> None:
    if _forking.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    if _forking.mask is not None:
        _serving.clear()
        # Through an event loop's wakeup socket, the child's signals would reach the parent.
        signal.set_wakeup_fd(-1)
        for number, default in _DEFAULTS.items():
            if callable(signal.getsignal(number)):
                signal.signal(number, default)
    _unblock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_unblock, after_in_child=_in_child)
