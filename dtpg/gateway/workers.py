"""The calls of one hub's workers."""

import asyncio
import itertools
import secrets
from collections.abc import Awaitable, Callable, Mapping

from dtpg.gateway.proxy import Proxy
from dtpg.gateway.registration import registration_of
from dtpg.gateway.stream import Stream, Subject
from dtpg.gateway.stubs import pb
from dtpg.model.errors import DatabaseUnavailableError, DtpgError
from dtpg.settings import Settings


class UnknownTokenError(DtpgError):
    """Another gateway has handed the item out."""


class Workers:
    """Runs a proxy for each connected SDK worker, and passes each answer to the right one."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._name = secrets.token_hex(8)
        self._numbers = itertools.count(1)
        self._proxies: dict[str, Proxy] = {}
        self._leaving: set[asyncio.Task[None]] = set()
        self._is_closing = False

    async def serve(
        self,
        request: pb.GetWorkItemsRequest,
        headers: Mapping[str, str],
        peer: str,
        write: Callable[[bytes], Awaitable[object]],
    ) -> None:
        if self._is_closing:
            raise DatabaseUnavailableError("The gateway is shutting down.")
        stream = Stream(f"{self._name}-{next(self._numbers)}", peer)
        proxy = Proxy(self._settings, registration_of(request, headers, peer), request, stream)
        self._proxies[stream.name] = proxy
        try:
            await proxy.serve(write)
        finally:
            self._leaving.add(task := asyncio.create_task(self._see_off(proxy)))
            task.add_done_callback(self._leaving.remove)

    async def _see_off(self, proxy: Proxy) -> None:
        await proxy.wind_down()
        del self._proxies[proxy.stream.name]

    def answer(self, token: str, answer: object) -> None:
        """It commits with the next batch. If the gateway dies first, the item runs again.

        A stale answer is discarded: an error would make the Python SDK reset its stream.
        """
        if not token.startswith(self._name):
            raise UnknownTokenError(
                "This gateway did not hand that work item out, and it will run again if its own "
                "gateway has ended. A worker's calls must all reach one gateway."
            )
        if (proxy := self._proxies.get(token.partition(".")[0])) is not None:
            proxy.stream.answer(token, answer)

    def answer_by_subject(self, subject: Subject, peer: str, answer: object) -> None:
        for proxy in self._proxies.values():
            if proxy.stream.peer == peer and (token := proxy.stream.token_for(subject)):
                proxy.stream.answer(token, answer, was_echoed=False)
                return

    async def drain(self, seconds: float) -> None:
        """Let the workers finish what they hold. The rest goes back with no attempt spent."""
        self._is_closing = True
        for stop, patience in ((Proxy.stop_claiming, seconds), (Proxy.abandon, 3)):
            endings = []
            for proxy in self._proxies.values():
                stop(proxy)
                endings.append(asyncio.create_task(proxy.has_ended.wait()))
            if endings:
                await asyncio.wait(endings, timeout=patience)
