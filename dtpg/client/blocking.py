"""The client for threads."""

import threading
import time
from collections.abc import Callable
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
from dtpg.store.pools import Pool
from dtpg.store.session import Row
from dtpg.store.watcher import Watch, Watcher

P = ParamSpec("P")
T = TypeVar("T")


def _method(operation: Callable[P, Plan[T]]) -> Callable[Concatenate[Any, P], T]:
    def method(client: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return client._run(operation(*args, **kwargs))

    return as_method(method, operation)


class Client(BaseClient):
    """Starts, reads and manages orchestrations. It is thread-safe, and connects on first use.

    A call reconnects and retries by itself, applying once, until `DTPG_CALL_TIMEOUT`.
    """

    _is_blocking = True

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
        self._pool = Pool(self._settings.conninfo, self.schema)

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

    def close(self) -> None:
        self._stop_watching()
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, plan: Plan[T]) -> T:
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
                        answer = self._query(step)
                    case Seal() | Open() | Collect():
                        answer = self._sealing.run(step)
                    case Join():
                        answer = foreign.request(self.schema, *step)
                    case Pause(seconds):
                        time.sleep(seconds)
                    case Subscribe(channel):
                        woken = threading.Event()
                        watcher, watch = self._subscribe(channel, woken.set)
                        answer = watch
                    case AwaitNews():
                        seconds = self._seconds_until_poll(step)
                        answer = _await_news(watcher, step.watch, woken, seconds)
        except (OrchestrationNotFoundError, ScheduleNotFoundError) as error:
            name_hub(error, self.schema)
            raise
        finally:
            if watch is not None:
                watcher.remove(watch)

    def _query(self, query: Query) -> list[Row]:
        retries = self._retries(query)
        while True:
            self._check_open()
            try:
                return self._pool.rows(
                    query.text, query.parameters, query.is_frequent, retries.seconds_for_a_try()
                )
            except DtpgError as error:
                time.sleep(retries.pause_after(error))


def _await_news(watcher: Watcher, watch: Watch, woken: threading.Event, seconds: float) -> bool:
    until = time.monotonic() + seconds
    while not watch.has_news() and (left := until - time.monotonic()) > 0:
        if not watcher.read_for(watch, until):
            woken.wait(left)
            woken.clear()
    return watch.has_news()
