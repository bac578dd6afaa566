"""Wakes a client's waits. It listens only while somebody waits, and for a while after."""

import threading
import time
from collections.abc import Callable

from dtpg.model.errors import DtpgError
from dtpg.store import forks
from dtpg.store.session import Session

_LINGER_SECONDS = 10.0
_FIRST_POLL_SECONDS = 0.02


class Watch:
    """One wait's interest in some instances."""

    def __init__(self, wake: Callable[[], object]) -> None:
        self._wake = wake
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
        if self.has_news():
            self._wake()


class Watcher:
    def __init__(self, conninfo: str, schema: str, channel: str, call_timeout: float) -> None:
        self._conninfo, self._schema, self._channel = conninfo, schema, channel
        self._check_seconds = min(call_timeout / 6, 5)
        self._reset()
        forks.reset_in_children(self, Watcher._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._watches: set[Watch] = set()
        self._thread: threading.Thread | None = None
        self._session: Session | None = None
        self._needed_at = 0.0
        self._is_listening = False

    def add(self, watch: Watch) -> None:
        with self._lock:
            self._watches.add(watch)
            watch.is_heard = self._is_listening
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="dtpg-watcher", daemon=True)
                self._thread.start()

    def remove(self, watch: Watch) -> None:
        with self._lock:
            self._watches.discard(watch)
            self._needed_at = time.monotonic()

    def close(self) -> None:
        with self._lock:
            self._thread = None
            if self._session is not None:
                self._session.interrupt()
        self._tell(None)  # so that the waits find the client closed

    def _is_needed(self) -> bool:
        with self._lock:
            if self._thread is not threading.current_thread():
                return False
            if not self._watches and time.monotonic() > self._needed_at + _LINGER_SECONDS:
                self._thread, self._is_listening = None, False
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
                    self._set_listening(False)
            if self._is_needed():
                time.sleep(0.5)

    def _set_listening(self, is_listening: bool) -> None:
        with self._lock:
            if self._thread is not threading.current_thread():
                return
            self._is_listening = is_listening
            for watch in self._watches:
                watch.is_heard = is_listening
        self._tell(None)

    def _listen(self, session: Session) -> None:
        session.listen([self._channel])
        self._set_listening(True)
        while self._is_needed():
            for _, payload in session.notifications(self._check_seconds):
                if self._watches:
                    self._tell({int(key) for key in payload.split() if key.isdecimal()})
            # Only a call that gets no answer shows that the connection is half open.
            session.rows("select")

    def _tell(self, keys: set[int] | None) -> None:
        with self._lock:
            watches = list(self._watches)
        for watch in watches:
            watch.tell(keys)
