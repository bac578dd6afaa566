"""All that other threads can tell a worker's loop."""

import contextlib
import enum
import selectors
import socket
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from dtpg.model.exchange import ClaimedTurn, Cursor, Turn
from dtpg.store import forks
from dtpg.store.session import Session
from dtpg.worker.activities.attempts import Attempt


class Signal(enum.Enum):
    """A message with no data."""

    STOP_CLAIMING = enum.auto()
    ABANDON = enum.auto()
    """End without waiting for what is still running."""
    LEASE_LOST = enum.auto()
    MAINTENANCE_DUE = enum.auto()
    BATCH_MOVED = enum.auto()
    """A batch has begun or has given up its slot, so there may be room for more."""


class MailAnnounced(msgspec.Struct):
    """Instances that this worker holds have new mail."""

    keys: list[int]


class BeatAnswered(msgspec.Struct):
    """What a heartbeat or a poll has found."""

    cursors: list[Cursor] | None
    due_in: float
    is_listening: bool
    """Whether notifications reach the worker."""
    tenants_wait: bool = False


class Borrow(msgspec.Struct):
    """The heartbeat cannot connect, and wants this called on the loop's connection."""

    beat: Callable[[Session], object]


class TransactionEnded(msgspec.Struct):
    """An attempt that still runs no longer has a connection."""

    attempt: Attempt


class GroupResized(msgspec.Struct):
    """A group of activities now has so many slots."""

    key: str
    slots: int


class TurnEnded(msgspec.Struct):
    """An `Instance`'s turn has ended, which ran so long that another thread took the loop over."""

    instance: Any
    outcome: Turn | str


class EntityTurnEnded(msgspec.Struct):
    """An entity's turn has run."""

    claim: ClaimedTurn
    token: int
    outcome: Turn | str | None
    """A string says why it must stall. None hands it back."""


class Answered(msgspec.Struct):
    """Another process's answer, and what reads it in the loop's thread."""

    on_answer: Callable[[Any], object]
    answer: object


Inbound = (
    Attempt  # that has finished
    | Cursor
    | MailAnnounced
    | EntityTurnEnded
    | Answered
    | BeatAnswered
    | TransactionEnded
    | GroupResized
    | TurnEnded
    | Borrow
    | Signal
)
Post = Callable[[Inbound], object]


# Unlike epoll these keep nothing in the kernel, which a closed socket or a fork could upset.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class InboundQueue:
    """Carries messages to the loop, which can wait for them and for a connection at once."""

    def __init__(self) -> None:
        self.messages: deque[Inbound] = deque()
        self._is_awaited = False
        self.on_put: Post | None = None
        """Hears of each message while the loop's thread runs an activity: see standby.py."""
        self._reader, self._writer = socket.socketpair()
        self._selector = _Selector()
        self._wake_up = self._selector.register(self._reader, selectors.EVENT_READ)
        self._watched: int | None = None
        self.close = weakref.finalize(self, _close, self._reader, self._writer)
        self.close.atexit = False  # the loop may still be running then
        forks.reset_in_children(self, lambda queue: queue.close())

    def put(self, message: Inbound) -> None:
        """From any thread."""
        self.messages.append(message)
        if (on_put := self.on_put) is not None:
            on_put(message)
        if self._is_awaited:
            self._is_awaited = False
            with contextlib.suppress(OSError):  # the loop has ended
                self._writer.send(b"!")

    def wait(self, seconds: float, session: Session | None) -> bool:
        """Wait up to that long for a message. Returns True as soon as the session can be read."""
        if (watched := None if session is None else session.socket) != self._watched:
            if self._watched is not None:
                self._selector.unregister(self._watched)
            if watched is not None:
                self._selector.register(watched, selectors.EVENT_READ)
            self._watched = watched
        self._is_awaited = True  # first, or a message could be put unseen between the two
        ready = self._selector.select(0 if self.messages else seconds)
        self._is_awaited = is_readable = False
        for key, _ in ready:
            if key is self._wake_up:
                self._reader.recv(4096)
            else:
                is_readable = True
        return is_readable


def _close(*sockets: socket.socket) -> None:
    for one in sockets:
        one.close()


class LoopHandle(Protocol):
    """The loop as the heartbeat's thread may use it."""

    @property
    def busy_at(self) -> float: ...
    @property
    def post(self) -> Post: ...
    def running_attempts(self) -> list[Attempt]: ...
