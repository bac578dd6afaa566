"""One worker's GetWorkItems stream, and the items that it has yet to answer.

Only `offer` may be called from outside the gateway's event loop.
"""

import asyncio
import enum
import itertools
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from ipaddress import IPv6Address, ip_address
from typing import Any
from urllib.parse import unquote

import psutil

from dtpg.gateway.stubs import pb

logger = logging.getLogger("dtpg.gateway")

_GATHER_SECONDS = 0.01
_PING_SECONDS = 20.0
_PING = pb.WorkItem(healthPing={})
_USUAL_LIMIT = 4 * 1024 * 1024

Subject = tuple[str, int | None]
"""An instance's id and, for an activity, its task's."""


class Unanswered(enum.Enum):
    """Why an offer has come back without a response."""

    ABANDONED = enum.auto()
    """The worker has handed it back."""
    UNSENT = enum.auto()


class Offer:
    """A work item for the worker, and what to call with the answer."""

    __slots__ = ("chunks", "item", "on_answer", "size", "subject")

    def __init__(self, subject: Subject, item: pb.WorkItem, on_answer: Callable[[Any], object]):
        self.subject, self.on_answer = subject, on_answer
        self.item: pb.WorkItem | None = item
        self.size = 0
        self.chunks: dict[int, pb.OrchestratorResponse] = {}

    def whole(self, chunk: pb.OrchestratorResponse) -> pb.OrchestratorResponse | None:
        """Gather a response that comes in parts. A part may be sent twice."""
        if not chunk.isPartial and not self.chunks:
            return chunk
        self.chunks[chunk.chunkIndex.value] = chunk
        if chunk.isPartial:
            return None
        first, *rest = (part for _, part in sorted(self.chunks.items()))
        for part in rest:
            first.actions.extend(part.actions)
        return first


class Stream:
    """Sends offers to one worker, and matches its answers to them by token."""

    def __init__(self, name: str, peer: str) -> None:
        self.name, self.peer = name, peer
        """Each of its tokens begins with the name."""
        self._event_loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._unsent: deque[Offer] = deque()
        self._has_news = asyncio.Event()
        self._is_closed = False
        self.out: dict[str, Offer] = {}
        self.heard_at = 0.0
        self._gathered: list[Callable[[], object]] = []
        self._timer: asyncio.TimerHandle | None = None
        # Go 0.6 echoes no token, so until one comes back a subject has one item out at a time.
        self._tokens: dict[Subject, str] | None = {}
        self._waiting: dict[Subject, list[Offer]] = {}

    def offer(self, offers: list[Offer]) -> None:
        if offers:
            self._event_loop.call_soon_threadsafe(self._queue, offers)

    def _queue(self, offers: list[Offer]) -> None:
        self._unsent += offers
        if self._is_closed:
            self.close()
        self._has_news.set()

    async def pump(self, write: Callable[[bytes], Awaitable[object]]) -> None:
        """Send the offers, and pings, until it is closed."""
        pinging = asyncio.create_task(self._ping())
        try:
            while not self._is_closed:
                if not self._unsent:
                    self._has_news.clear()
                    await self._has_news.wait()
                elif (message := self._issue(self._unsent.popleft())) is not None:
                    await write(message)
        finally:
            pinging.cancel()
            self.close()

    async def _ping(self) -> None:
        while True:
            await asyncio.sleep(_PING_SECONDS)
            self._queue([Offer(("", None), _PING, lambda _: None)])

    def _issue(self, offer: Offer) -> bytes | None:
        item = offer.item
        assert item is not None
        if item is _PING:
            return item.SerializeToString()
        token = f"{self.name}.{next(self._numbers)}"
        if self._tokens is not None and self._tokens.setdefault(offer.subject, token) != token:
            self._waiting.setdefault(offer.subject, []).append(offer)
            return None
        item.completionToken = token
        message = item.SerializeToString()
        offer.item, offer.size, self.out[token] = None, len(message), offer
        return message

    def token_for(self, subject: Subject) -> str | None:
        return None if self._tokens is None else self._tokens.get(subject)

    def answer(self, token: str, answer: object, *, was_echoed: bool = True) -> None:
        """A second answer to one token is discarded."""
        self.heard_at = time.monotonic()
        if (offer := self.out.get(token)) is None:
            return
        if isinstance(answer, pb.OrchestratorResponse) and (answer := offer.whole(answer)) is None:
            return
        del self.out[token]
        self._gather(partial(offer.on_answer, answer))
        if self._tokens is None:
            return
        del self._tokens[offer.subject]
        if was_echoed:
            self._tokens = None
        for subject in list(self._waiting) if was_echoed else [offer.subject]:
            self._queue(self._waiting.pop(subject, []))

    def _gather(self, handing_over: Callable[[], object]) -> None:
        """Answers come one by one, and each would get an exchange of its own.

        While the worker has more than that to get on with, they wait a moment for each other.
        """
        self._gathered.append(handing_over)
        if len(self._gathered) >= len(self.out):
            self._hand_over()
        elif self._timer is None:
            self._timer = self._event_loop.call_later(_GATHER_SECONDS, self._hand_over)

    def _hand_over(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        gathered, self._gathered, self._timer = self._gathered, [], None
        for handing_over in gathered:
            handing_over()

    def close(self) -> None:
        """What is out may still be answered."""
        self._is_closed = True
        self._has_news.set()
        unsent = [*self._unsent, *itertools.chain(*self._waiting.values())]
        self._unsent.clear()
        self._waiting.clear()
        for offer in unsent:
            offer.on_answer(Unanswered.UNSENT)

    def may_be_running_activities(self) -> bool:
        """Whether a worker that has ended its stream is there still, with activities to answer."""
        return (
            any(offer.subject[1] is not None for offer in self.out.values())
            and all(offer.size <= _USUAL_LIMIT for offer in self.out.values())  # else it broke
            and _is_connected(self.peer)
        )

    def explain_loss(self) -> None:
        for offer in self.out.values():
            if offer.size > _USUAL_LIMIT:
                logger.warning(
                    "A work item of %r has %d bytes, and gRPC clients accept 4 MiB by default. "
                    "Raise the worker's limit on received messages.",
                    *(offer.subject[0], offer.size),
                )


def _is_connected(peer: str) -> bool:
    """gRPC tells of calls and not of connections, so the operating system is asked.

    A peer is written as `ipv4:10.0.0.7:50312` or `ipv6:%5B::1%5D:50312`.
    """
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return any(
        found.status == psutil.CONN_ESTABLISHED
        and found.raddr
        and found.raddr.port == int(port)
        and _canonical(found.raddr.ip) == _canonical(host)
        for found in psutil.Process().net_connections("tcp")
    )


def _canonical(host: str) -> object:
    """An IPv6 socket shows an IPv4 peer as ::ffff:10.0.0.7."""
    address = ip_address(host.strip("[]").partition("%")[0])
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address
