"""Turns the scheduler's notifications into messages for a worker's loop."""

import re
import time
from collections.abc import Callable

from dtpg.model.exchange import Cursor
from dtpg.model.filters import Kind
from dtpg.model.leases import Lease
from dtpg.store import scheduler
from dtpg.store.session import Session
from dtpg.worker.messages import MailAnnounced, Post, Signal

_FLOOD_SECONDS = 0.05
"""See `dtpg.join_flood`."""
_CURSOR = re.compile(r"([0-9]{1,9}) ([0-9]{1,18}) ([tf]) ([tf])")


class Listener:
    """Listens on the loop's own connection or, if that leads to a pooler, on the heartbeat's."""

    def __init__(self, deliver: Post, look_at: Callable[[float], object]) -> None:
        """`look_at` asks for a full look at a monotonic time."""
        self._deliver, self._look_at = deliver, look_at
        self._session: Session | None = None
        self._channels: dict[str, tuple[Kind, str]] = {}
        self._mail_channel = ""

    def follow(self, session: Session, lease: Lease) -> None:
        """Listen anew if the connection, the lease or its channels have changed."""
        if session is not self._session or lease.channels is not self._channels:
            channels, self._mail_channel = lease.channels, scheduler.mail_channel(lease)
            session.listen([scheduler.MAINTENANCE_CHANNEL, self._mail_channel, *channels])
            self._session, self._channels = session, channels
            self._look_at(0)  # for what was announced before

    def hear(self, channel: str, payload: str) -> None:
        """Any role may notify, so a payload that makes no sense is ignored."""
        if channel == self._mail_channel:
            keys = [int(key) for key in payload.split() if key.isdecimal() and len(key) < 20]
            self._deliver(MailAnnounced(keys))
        elif payload == "flood":
            self._look_at(time.monotonic() + _FLOOD_SECONDS)
        elif channel == scheduler.MAINTENANCE_CHANNEL:
            self._deliver(Signal.MAINTENANCE_DUE)
        elif channel in self._channels and (found := _CURSOR.fullmatch(payload)):
            queue, position, is_new, is_suspect = found.groups()
            if is_suspect == "t":
                self._look_at(0)
            else:
                kind, name = self._channels[channel]
                self._deliver(Cursor(int(queue), int(position), kind, name, is_new == "t", False))
