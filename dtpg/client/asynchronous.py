"""The client for asyncio."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from dtpg.client import bursts, diagnosis, inspecting, managing, policies, starting, states, waiting
from dtpg.client import dead_letters as letters
from dtpg.client.base import BaseClient, as_method
from dtpg.client.steps import AwaitNews, Collect, Join, Open, Pause, Plan, Query, Seal, Subscribe
from dtpg.model.at_rest import AtRest, Keys, StoreUrl
from dtpg.model.errors import DtpgError, OrchestrationNotFoundError, ScheduleNotFoundError
from dtpg.model.hubs import name_hub
from dtpg.sealing.sealer import PayloadCodec
from dtpg.store import foreign
from dtpg.store.pools import AsyncPool
from dtpg.store.session import Row

P = ParamSpec("P")
T = TypeVar("T")


def _method(
    operation: Callable[P, Plan[T]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    async def method(client: "AsyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await client._run(operation(*args, **kwargs))

    return as_method(method, operation)


class AsyncClient(BaseClient):
    """`Client`, with coroutines for methods."""

    _is_blocking = False

    def __init__(
        self,
        database_url: str | None = None,
        *,
        schema: str | None = None,
        encryption_keys: Keys | None = None,
        payload_store: StoreUrl | None = None,
        codec: PayloadCodec | None = None,
    ) -> None:
        super().__init__(database_url, schema, AtRest.of(encryption_keys, payload_store, codec))
        self._pool = AsyncPool(self._settings.conninfo, self.schema)

    schedule_new_orchestration = _method(starting.schedule_new_orchestration)
    schedule_many = _method(starting.schedule_many)
    raise_orchestration_event = _method(starting.raise_orchestration_event)
    signal_entity = _method(starting.signal_entity)
    raise_or_start = _method(bursts.raise_or_start)
    debounce = _method(bursts.debounce)
    wait_for_orchestration_start = _method(waiting.wait_for_orchestration_start)
    wait_for_orchestration_completion = _method(waiting.wait_for_orchestration_completion)
    wait_for_many = _method(waiting.wait_for_many)
    get_orchestration_state = _method(states.get_orchestration_state)
    get_all_orchestration_states = _method(states.get_all_orchestration_states)
    get_orchestration_history = _method(states.get_orchestration_history)
    cancel_orchestration = _method(managing.cancel_orchestration)
    terminate_orchestration = _method(managing.terminate_orchestration)
    suspend_orchestration = _method(managing.suspend_orchestration)
    resume_orchestration = _method(managing.resume_orchestration)
    rewind_orchestration = _method(managing.rewind_orchestration)
    restart_orchestration = _method(managing.restart_orchestration)
    purge_orchestration = _method(managing.purge_orchestration)
    purge_orchestrations_by = _method(managing.purge_orchestrations_by)
    erase_tenant = _method(managing.erase_tenant)
    get_entity = _method(inspecting.get_entity)
    get_all_entities = _method(inspecting.get_all_entities)
    dead_letters = _method(letters.dead_letters)
    resend_dead_letter = _method(letters.resend_dead_letter)
    drop_dead_letter = _method(letters.drop_dead_letter)
    backlog = _method(inspecting.backlog)
    tenant_backlog = _method(inspecting.tenant_backlog)
    workers = _method(inspecting.workers)
    set_limit = _method(policies.set_limit)
    remove_limit = _method(policies.remove_limit)
    set_tenant_limit = _method(policies.set_tenant_limit)
    remove_tenant_limit = _method(policies.remove_tenant_limit)
    limits = _method(policies.limits)
    create_schedule = _method(policies.create_schedule)
    pause_schedule = _method(policies.pause_schedule)
    resume_schedule = _method(policies.resume_schedule)
    trigger_schedule = _method(policies.trigger_schedule)
    delete_schedule = _method(policies.delete_schedule)
    schedules = _method(policies.schedules)
    set_retention = _method(policies.set_retention)
    retention = _method(policies.retention)
    diagnose = _method(diagnosis.diagnose)

    async def close(self) -> None:
        self._stop_watching()
        await self._pool.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, plan: Plan[T]) -> T:
        self._check_hub()
        plan = self._sealing.within_limits(plan)
        answer: object = None
        watch = None
        try:
            while True:
                try:
                    step = plan.send(answer)
                except StopIteration as stop:
                    result: T = stop.value
                    return result
                answer = None
                match step:
                    case Query():
                        answer = await self._query(step)
                    case Seal() | Open() | Collect() if self._sealing.may_block(step):
                        answer = await asyncio.to_thread(self._sealing.run, step)
                    case Seal() | Open() | Collect():
                        answer = self._sealing.run(step)
                    case Join():
                        answer = await foreign.request_async(self.schema, *step)
                    case Pause(seconds):
                        await asyncio.sleep(seconds)
                    case Subscribe(channel):
                        news = _News()
                        watcher, watch = self._subscribe(channel, news.tell)
                        answer = watch
                    case AwaitNews():
                        news.clear()
                        answer = step.watch.has_news() or await news.wait_for(
                            self._seconds_until_poll(step)
                        )
        except (OrchestrationNotFoundError, ScheduleNotFoundError) as error:
            name_hub(error, self.schema)
            raise
        finally:
            if watch is not None:
                watcher.remove(watch)

    async def _query(self, query: Query) -> list[Row]:
        retries = self._retries(query)
        while True:
            self._check_open()
            try:
                return await self._pool.rows(
                    query.text, query.parameters, query.is_frequent, retries.seconds_for_a_try()
                )
            except DtpgError as error:
                await asyncio.sleep(retries.pause_after(error))


class _News(asyncio.Event):
    """An event that the listener's thread can set."""

    def __init__(self) -> None:
        super().__init__()
        self._home = asyncio.get_running_loop()

    def tell(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed under a wait
            self._home.call_soon_threadsafe(self.set)

    async def wait_for(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.wait()
        return self.is_set()
