"""Makes asyncio, used in an orchestrator, fail with a message that says what to use instead."""

import asyncio
from typing import Any, NoReturn, cast

ADVICE = (
    "An orchestrator can await only dtpg tasks. Use ctx.create_timer to sleep, dtpg.when_all or "
    "dtpg.when_any to wait for several, and an activity for I/O."
)


class _NoLoop:
    """Stands in for the running loop, and raises on any use."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise _AsyncioUsedError(f"The orchestrator used asyncio. {ADVICE}")


class _AsyncioUsedError(TypeError, RuntimeError):
    """Also a RuntimeError, which is what libraries that look for a running loop expect."""


_NO_LOOP = cast(Any, _NoLoop())


class WithoutAsyncio:
    """Puts `_NoLoop` in the place of this thread's running loop for a `with` block."""

    def __enter__(self) -> None:
        self._running = asyncio._get_running_loop()
        asyncio._set_running_loop(_NO_LOOP)

    def __exit__(self, *_: object) -> None:
        asyncio._set_running_loop(self._running)
