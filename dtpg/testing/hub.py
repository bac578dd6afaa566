"""A hub for one test."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from datetime import datetime, timedelta
from typing import Any, Self, TypeVar

from dtpg.client.blocking import Client
from dtpg.client.states import not_found
from dtpg.model import limits, payloads
from dtpg.model.at_rest import AtRest, Keys, StoreUrl
from dtpg.model.errors import NonDeterminismError, OrchestrationTerminatedError
from dtpg.model.names import result_decoder
from dtpg.model.states import OrchestrationState, OrchestrationStatus, Wait
from dtpg.sealing.sealer import PayloadCodec
from dtpg.settings import load_schema, load_settings
from dtpg.store.sandbox import Clock
from dtpg.store.session import Session
from dtpg.testing.mocks import Activity, Mock, Mocks
from dtpg.testing.replaying import Replayer
from dtpg.worker.hosting.registry import Registry
from dtpg.worker.worker import Worker

Code = TypeVar("Code", bound=Callable[..., object])

_SETTLE_SECONDS = 30.0
_GLANCE_SECONDS = 0.003
_ENDED = (OrchestrationStatus.COMPLETED, OrchestrationStatus.FAILED, OrchestrationStatus.TERMINATED)


class TaskHub:
    """Takes a migrated database that is the test's own, since it changes that database's clock."""

    replays = True
    """Whether `run`, `finish` and the end of a test replay the orchestrators that have run."""

    def __init__(
        self,
        url: str,
        *,
        schema: str | None = None,
        encryption_keys: Keys | None = None,
        payload_store: StoreUrl | None = None,
        codec: PayloadCodec | None = None,
    ) -> None:
        """What is not said here about payloads at rest is taken from the workers that it hosts."""
        self._at_rest = AtRest.of(encryption_keys, payload_store, codec)
        self.url, self.schema = url, load_schema(schema)
        self._cleanup = ExitStack()
        self._session = self._cleanup.enter_context(Session(url, self.schema, "dtpg test", 30))
        self._clock = Clock(self._session)
        self.client = self._cleanup.enter_context(
            Client(
                url,
                schema=self.schema,
                encryption_keys=encryption_keys,
                payload_store=payload_store,
                codec=codec,
            )
        )
        self._mocks = Mocks(self._session, self._serve)
        self._registries: list[Registry] = []
        self._replayer = Replayer(self._session, self.client)
        if self.replays:
            self._replayer.prepare()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def now(self) -> datetime:
        """The hub's time."""
        return self._clock.now()

    def host(self, worker: Worker) -> Worker:
        """Serve the worker on this hub until the test ends, whatever its own URL and schema."""
        if (at_rest := self._at_rest.over(worker._at_rest)) != self._at_rest:
            self._at_rest = at_rest
            self.client._keep_payloads(load_settings(self.url, schema=self.schema, at_rest=at_rest))
            self._mocks.forget_worker()
        self._mocks.before_hosting(worker)
        self._serve(worker)
        self._registries.append(worker._registry)
        return worker

    def _serve(self, worker: Worker) -> None:
        worker._start(self.url, self.schema, self._at_rest)
        self._cleanup.callback(worker._stop, 0.5)

    def mock(self, activity: Activity, fn: Code, *, transactional: bool = False) -> Code:
        """Run `fn(ctx, input)` in place of the activity, in every version, and return `fn`.

        The real one does not run again on this hub, whichever worker hosts it now or later.
        """
        self._mocks.add(Mock(activity, fn, transactional))
        return fn

    def advance(
        self, by: timedelta, *, ignoring: Iterable[Activity] = (), timeout: float | None = None
    ) -> None:
        """Move the clock, stopping at each timer on the way to `settle`, whose options it takes."""
        ignored = self._names_of(ignoring)
        until = self.now + limits.checked_duration("by", by)
        while (due_in := self._settle(ignored, timeout)) and self.now + due_in < until:
            self._clock.advance(due_in)
        self._clock.advance(max(until - self.now, timedelta(0)))
        self._settle(ignored, timeout)

    def run(
        self,
        orchestrator: str | Callable[..., object],
        input: object = payloads.NO_INPUT,
        *,
        timeout: float = 30,
        **options: Any,
    ) -> Any:
        """Run an orchestration to its end, skipping over timers, and return its output.

        A failure raises OrchestrationFailedError. `options` are those of a start.
        """
        instance_id = self.client.schedule_new_orchestration(orchestrator, input=input, **options)
        state = self.finish(instance_id, timeout=timeout)
        state.raise_if_failed()
        if state.runtime_status is OrchestrationStatus.TERMINATED:
            raise OrchestrationTerminatedError(f'The orchestration "{instance_id}" was terminated.')
        decode = payloads.decode if isinstance(orchestrator, str) else result_decoder(orchestrator)
        return decode(state.serialized_output, "output")

    def finish(self, instance_id: str, *, timeout: float = 30) -> OrchestrationState:
        """Wait for an instance to end, skipping over timers, replay it, and return its state."""
        deadline = time.monotonic() + timeout
        while True:
            # In this order, so that the clock does not move once the instance has ended.
            is_busy, due_in, _ = self._clock.pending_work()
            state = self.client.get_orchestration_state(instance_id)
            if state is None:
                raise not_found(instance_id)
            if state.runtime_status in _ENDED:
                if self.replays:
                    self._replayer.check(self._registries, instance_id)
                return state
            if state.stalled_reason is not None and not is_busy:
                raise NonDeterminismError(state.stalled_reason)
            if time.monotonic() > deadline:
                waits = "; ".join(map(_describe, state.waiting_on[:5])) or "nothing"
                raise TimeoutError(
                    f'"{state.name}" did not end in {timeout:g} s. It waits for {waits}.'
                )
            if due_in and not is_busy:
                self._clock.advance(due_in)
            time.sleep(_GLANCE_SECONDS)

    def settle(self, *, ignoring: Iterable[Activity] = (), timeout: float | None = None) -> None:
        """Wait until the workers have done all that they can now, or raise TimeoutError.

        It does not wait for the activities in `ignoring`, which the test is holding up.
        """
        self._settle(self._names_of(ignoring), timeout)

    def check_replay(self) -> None:
        """Replay what has run since it was last replayed, or raise NonDeterminismError."""
        self._replayer.check(self._registries, None)

    def _check_after_test(self) -> None:
        self._mocks.check_names()
        if self.replays:
            self._replayer.check(self._registries, None, after_test=True)

    def _names_of(self, activities: Iterable[Activity]) -> set[str]:
        given = [activities] if isinstance(activities, str) else activities
        return {name for activity in given for name in self._mocks.names_of(activity)}

    def _settle(self, ignored: set[str], timeout: float | None) -> timedelta | None:
        seconds = _SETTLE_SECONDS if timeout is None else timeout
        deadline = time.monotonic() + seconds
        while (pending := self._clock.pending_work(ignored)).is_busy:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"The workers did not catch up in {seconds:g} s. {_explain(pending.work)}"
                )
            time.sleep(_GLANCE_SECONDS)
        return pending.next_due_in


def _explain(work: tuple[str, str] | None) -> str:
    if work is None:
        return "No worker has handled a timer, a retry or a message that is due."
    kind, name = work
    advice = f'If the test is holding it up, pass ignoring=["{name}"]. ' * (kind == "activity")
    return f'The {kind} "{name}" has not finished. {advice}If it is slow, pass a longer timeout.'


def _describe(wait: Wait) -> str:
    name = f' "{wait.name}"' if wait.name else ""
    if wait.missing_label is not None:
        return f"{wait.kind}{name}, which needs a worker with the label {wait.missing_label}"
    return f"{wait.kind}{name}{', which no worker hosts' if wait.live_workers == 0 else ''}"
