"""Wakes a client's waits. It listens only while somebody waits, and for a while after.

A thread keeps the listening connection open, and reads it for the waits. A blocking wait that is
alone reads it itself, which saves waking two threads in turn.
"""

import threading
import time
from collections.abc import Callable

from dtpg.model.errors import DtpgError
from dtpg.store import forks
from dtpg.store.session import Session

_LINGER_SECONDS = 10.0
_FIRST_POLL_SECONDS = 0.02
_TURN_SECONDS = 0.5
"""How often the thread decides anew whether it has to read."""


class Watch:
    """One wait's interest in some instances."""

    def __init__(self, wake: Callable[[], object]) -> None:
        self.wake = wake
        self._lock = threading.Lock()
        self._keys: set[int] | None = None  # any, until the waiter has read its own
        self._hits: set[int] = set()
        self._may_have_missed = False
        self._began = time.monotonic()
        self.is_heard = False
        """Whether notifications reach it: not while connecting, nor through a pooler."""

    def poll_interval(self, longest: float) -> float:
        """Without notifications, an ending is seen about a quarter of the wait late."""
        if self.is_heard:
            return longest
        return min(max((time.monotonic() - self._began) / 4, _FIRST_POLL_SECONDS), longest)

    def narrow(self, keys: set[int]) -> None:
        with self._lock:
            self._keys = keys
            self._hits &= keys

    def has_news(self) -> bool:
        return bool(self._hits) or self._may_have_missed

    def take(self) -> set[int] | None:
        """Return the keys that were announced, or None if any may have been."""
        with self._lock:
            hits, self._hits = self._hits, set()
            may_have_missed, self._may_have_missed = self._may_have_missed, False
        return None if may_have_missed else hits

    def tell(self, keys: set[int] | None) -> None:
        with self._lock:
            if keys is None:
                self._may_have_missed = True
            else:
                self._hits |= keys if self._keys is None else keys & self._keys


class _Listener:
    """A session that listens, and the right to read it."""

    def __init__(self, session: Session, check_at: float) -> None:
        self.session = session
        self.reading = threading.Lock()
        self.check_at = check_at
        """When the thread next makes sure that the server still answers."""


class Watcher:
    """Passes the notifications of one channel on to the waits of one client."""

    def __init__(
        self, conninfo: str, schema: str, channel: str, call_timeout: float, *, is_blocking: bool
    ) -> None:
        self._conninfo, self._schema, self._channel = conninfo, schema, channel
        self._check_seconds = min(call_timeout / 6, 5)
        self._is_blocking = is_blocking
        """Whether the waits have threads of their own, and so can call `read_for`."""
        self._reset()
        forks.reset_in_children(self, Watcher._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._watches: set[Watch] = set()
        self._thread: threading.Thread | None = None
        self._wake_thread = threading.Event()
        self._session: Session | None = None
        self._listener: _Listener | None = None
        self._needed_at = 0.0

    def add(self, watch: Watch) -> None:
        with self._lock:
            self._watches.add(watch)
            watch.is_heard = self._listener is not None
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="dtpg-watcher", daemon=True)
                self._thread.start()
        if self._must_thread_read():
            self._wake_thread.set()

    def remove(self, watch: Watch) -> None:
        with self._lock:
            self._watches.discard(watch)
            self._needed_at = time.monotonic()

    def read_for(self, watch: Watch, until: float) -> bool:
        """Read on the caller's thread, until the watch has news or at most until then.

        Return False if that is not possible now. The watch is woken when it may be.
        """
        listener = self._listener
        if listener is None or (now := time.monotonic()) >= listener.check_at:
            return False
        if not listener.reading.acquire(blocking=False):
            return False
        try:
            self._read(listener, min(until, listener.check_at) - now, watch)
        except BaseException as error:
            # Other waits may have missed something. The thread connects again, and tells them.
            listener.session.interrupt()
            listener.check_at = 0.0
            self._wake_thread.set()
            if not isinstance(error, DtpgError):
                raise
        finally:
            listener.reading.release()
        return True

    def close(self) -> None:
        with self._lock:
            self._thread = self._listener = None
            if self._session is not None:
                self._session.interrupt()
        self._wake_thread.set()
        self._tell(None)  # so that the waits find the client closed

    def _must_thread_read(self) -> bool:
        return len(self._watches) > 1 or not self._is_blocking

    def _is_needed(self) -> bool:
        with self._lock:
            if self._thread is not threading.current_thread():
                return False
            if not self._watches and time.monotonic() > self._needed_at + _LINGER_SECONDS:
                self._thread = self._listener = None
            return self._thread is not None

    def _run(self) -> None:
        can_listen = True
        while self._is_needed():
            if can_listen:
                try:
                    timeout = 2 * self._check_seconds
                    with Session(
                        self._conninfo, self._schema, "dtpg client listener", timeout
                    ) as session:
                        self._session = session
                        if can_listen := session.can_listen():
                            self._listen(session)
                except DtpgError:  # the waits poll meanwhile, and their own calls name the cause
                    self._set_listener(None)
            if self._is_needed():
                time.sleep(0.5)

    def _set_listener(self, listener: _Listener | None) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():
                return
            self._listener = listener
            for watch in self._watches:
                watch.is_heard = listener is not None
        self._tell(None)

    def _listen(self, session: Session) -> None:
        if self._channel == "dtpg_started":  # see `dtpg.is_start_awaited`
            session.rows("select pg_advisory_lock_shared(hashtext('dtpg started'), 0)")
        session.listen([self._channel])
        listener = _Listener(session, time.monotonic() + self._check_seconds)
        self._set_listener(listener)
        try:
            while self._is_needed():
                self._wake_thread.clear()
                self._take_turn(listener)
                if not self._must_thread_read():
                    for watch in self._current_watches():
                        watch.wake()  # to read for itself
                    self._wake_thread.wait(min(_TURN_SECONDS, listener.check_at - time.monotonic()))
        finally:
            listener.reading.acquire()  # for good, since the session is about to be closed

    def _take_turn(self, listener: _Listener) -> None:
        """With no wait to read for, it still clears away what has piled up."""
        is_check_due = time.monotonic() >= listener.check_at
        if not listener.reading.acquire(blocking=is_check_due or self._must_thread_read()):
            return
        try:
            self._read(listener, _TURN_SECONDS if self._must_thread_read() else 0)
            if is_check_due:
                # Only a call that gets no answer shows that the connection is half open.
                listener.session.rows("select")
                listener.check_at = time.monotonic() + self._check_seconds
        finally:
            listener.reading.release()

    def _read(self, listener: _Listener, seconds: float, reader: Watch | None = None) -> None:
        session = listener.session
        for _, payload in session.notifications(seconds):
            if self._watches:
                self._tell({int(key) for key in payload.split() if key.isdecimal()}, reader)
            if reader is not None and reader.has_news() and not session.has_notifications:
                return

    def _current_watches(self) -> list[Watch]:
        with self._lock:
            return list(self._watches)

    def _tell(self, keys: set[int] | None, reader: Watch | None = None) -> None:
        for watch in self._current_watches():
            watch.tell(keys)
            if watch is not reader and watch.has_news():
                watch.wake()
