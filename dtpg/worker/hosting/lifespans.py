"""Enters a worker's lifespan, whose value its activities get as `ctx.resources`."""

import asyncio
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from typing import Any

from dtpg.model.at_rest import AtRest, of_worker
from dtpg.model.errors import ConfigurationError
from dtpg.settings import workers_schema
from dtpg.worker.hosting.config import Config
from dtpg.worker.pools import EventLoop

_MANAGERS = (AbstractContextManager, AbstractAsyncContextManager)


def check_lifespan(lifespan: object) -> None:
    if not (lifespan is None or callable(lifespan) or isinstance(lifespan, _MANAGERS)):
        raise _no_manager(lifespan)


def enter_lifespans(config: Config, event_loop: EventLoop, cleanup: ExitStack) -> dict[int, object]:
    """Return each one's value, by its id. One that only child processes need is left to them."""
    users = [one for one in config.registry if config.lifespan_of(one) is config.lifespan]
    own = None if users and all(one.is_process for one in users) else config.lifespan
    included = [
        one.lifespan for one in config.registry if one.kind == "activity" and not one.is_process
    ]
    settings = config.settings
    resources = enter_each(
        [own, *included], settings.hub_schema, settings.at_rest, event_loop, cleanup
    )
    resources[id(None)] = resources.get(id(config.lifespan))
    return resources


def enter_each(
    lifespans: list[object], schema: str, at_rest: AtRest, event_loop: EventLoop, cleanup: ExitStack
) -> dict[int, object]:
    resources: dict[int, object] = {}
    schema_token, at_rest_token = workers_schema.set(schema), of_worker.set(at_rest)
    try:
        for lifespan in lifespans:
            if lifespan is not None and id(lifespan) not in resources:
                resources[id(lifespan)] = _enter(lifespan, event_loop, cleanup)
    finally:
        workers_schema.reset(schema_token)
        of_worker.reset(at_rest_token)
    return resources


def _enter(lifespan: Any, event_loop: EventLoop, cleanup: ExitStack) -> object:
    manager = lifespan if isinstance(lifespan, _MANAGERS) else lifespan()
    if isinstance(manager, AbstractAsyncContextManager):
        return _enter_async(manager, event_loop, cleanup)
    if isinstance(manager, AbstractContextManager):
        return cleanup.enter_context(manager)
    raise _no_manager(manager)


def _enter_async(
    manager: AbstractAsyncContextManager[object], event_loop: EventLoop, cleanup: ExitStack
) -> object:
    entered: Future[object] = Future()
    is_over: Future[None] = Future()

    async def hold() -> None:  # in one task, as task groups and context variables need
        try:
            async with manager as resources:
                entered.set_result(resources)
                await asyncio.wrap_future(is_over)
        except BaseException as error:
            if entered.done():
                raise
            entered.set_exception(error)

    def leave() -> None:
        if not holding.cancelled() and is_over.set_running_or_notify_cancel():
            is_over.set_result(None)
            holding.result()

    holding = event_loop.submit(hold())
    resources = entered.result()
    cleanup.callback(leave)
    return resources


def _no_manager(found: object) -> ConfigurationError:
    return ConfigurationError(
        "lifespan must be a context manager, or a function of no arguments that returns one, "
        f"not {type(found).__name__}. Decorate a generator with @contextlib.contextmanager."
    )
