"""Ends calls that get no answer. TCP's timeouts miss a proxy that has stopped forwarding.

A call can also be slow because this process is: its thread waits for the GIL at every step. So
deadlines go by a clock that slows down by as much as threads are kept waiting.
"""

import contextlib
import selectors
import socket
import statistics
import threading
import time
from collections import deque
from typing import Any

import psycopg

from dtpg.store import forks

_TICK = 0.25
_PUNCTUAL = 0.025
"""A thread that wakes no later than this is not being kept waiting."""
_QUIET_TICKS = 40


def sever(connection: psycopg.BaseConnection[Any]) -> None:
    """Make whatever waits on this connection, in any thread, fail at once."""
    with (
        contextlib.suppress(OSError, psycopg.Error),
        socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as duplicate,
    ):
        duplicate.shutdown(socket.SHUT_RDWR)


def _is_readable(connection: psycopg.BaseConnection[Any]) -> bool:
    with contextlib.suppress(OSError, psycopg.Error), selectors.DefaultSelector() as selector:
        selector.register(connection.fileno(), selectors.EVENT_READ)
        return bool(selector.select(0))
    return False


class _DeadlineClock:
    """Keeps the clock and enforces the deadlines, on a thread that runs while they are used."""

    def __init__(self) -> None:
        self._reading = (0.0, 0.0, 0.0)
        """The clock's time at the last tick, the monotonic time then, and its rate since."""
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.watched: dict[Deadline, float] = {}
        self.delays = deque([0.0], maxlen=9)
        """How late the last ticks were."""
        self._quiet_ticks = 0
        self._is_running = False

    def now(self) -> float:
        """Call it with the lock held."""
        self._quiet_ticks = 0
        if not self._is_running:
            self._reading = (self._read(), time.monotonic(), 1.0)
            threading.Thread(target=self._run, name="dtpg-deadlines", daemon=True).start()
            self._is_running = True
        return self._read()

    def _read(self) -> float:
        then, ticked_at, rate = self._reading
        # It stands still while a tick is overdue, as during a long native call.
        return then + rate * min(time.monotonic() - ticked_at, _TICK + _PUNCTUAL)

    def _run(self) -> None:
        while True:
            began = time.monotonic()
            time.sleep(_TICK)
            delay = time.monotonic() - began - _TICK
            with self.lock:
                self.delays.append(delay)
                now = self._read()
                self._reading = (now, time.monotonic(), _PUNCTUAL / max(delay, _PUNCTUAL))
                self._quiet_ticks = 0 if self.watched else self._quiet_ticks + 1
                if self._quiet_ticks > _QUIET_TICKS:
                    self._is_running = False
                    return
                watched = list(self.watched)
            # Outside the lock, since each look lets go of the GIL.
            held_up = {deadline for deadline in watched if deadline.is_held_up()}
            with self.lock:
                for deadline, due in self.watched.items():
                    if deadline in held_up:
                        self.watched[deadline] = now + deadline.seconds
                    elif due < now:
                        deadline.expire()


_clock = _DeadlineClock()
forks.reset_in_children(_clock, _DeadlineClock.reset)


def responsive_time() -> float:
    """Like `time.monotonic`, less the time that this process's threads were kept waiting."""
    with _clock.lock:
        return _clock.now()


def slowdown() -> float:
    """How many times longer than usual to wait, for a timeout not set by `responsive_time`."""
    return max(statistics.median_low(_clock.delays.copy()) / _PUNCTUAL, 1.0)


class Deadline:
    """Severs the connection if the block still waits for the server after that many seconds."""

    __slots__ = ("_connection", "has_expired", "seconds")

    def __init__(self, connection: psycopg.BaseConnection[Any], seconds: float) -> None:
        self._connection, self.seconds = connection, seconds
        self.has_expired = False

    def __enter__(self) -> None:
        with _clock.lock:
            _clock.watched[self] = _clock.now() + self.seconds

    def __exit__(self, *_: object) -> None:
        with _clock.lock:
            _clock.watched.pop(self, None)  # a forked child has forgotten it

    def is_held_up(self) -> bool:
        """Whether the server has answered, and a blocked event loop has yet to read it."""
        is_async = isinstance(self._connection, psycopg.AsyncConnection)
        return is_async and _is_readable(self._connection)

    def expire(self) -> None:
        self.has_expired = True
        sever(self._connection)


def time_for(request_bytes: int, base: float) -> float:
    """A large request gets longer, so that it is not cut off and sent again for ever."""
    return base + request_bytes / 250_000
