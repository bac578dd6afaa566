"""The program of a child process: it enters the lifespans, and runs one attempt after another.

A `def` runs in its main thread, and an `async def` on its event loop. A third thread listens.
"""

import contextlib
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from queue import SimpleQueue

from dtpg.model import registrations, tracing
from dtpg.settings import note_hub
from dtpg.worker import django_connections
from dtpg.worker.activities import executors
from dtpg.worker.activities.attempts import Attempt, Control, Outcome
from dtpg.worker.activities.batch_calls import BatchCaller, batch_of, with_batch_tracing
from dtpg.worker.hosting import importing
from dtpg.worker.hosting.lifespans import enter_each
from dtpg.worker.hosting.registry import Hosted
from dtpg.worker.pools import EventLoop
from dtpg.worker.processes import logs, protocol, spans
from dtpg.worker.signals import default_signals_in_children

_WINDOW_SECONDS = 0.1
_HEARTBEATS_A_WINDOW = 20


class _Heartbeats:
    """Sends each at once, so that it outlasts a crash. Of a flood it sends only the last."""

    def __init__(self, channel: protocol.Channel, item: int | None = None) -> None:
        self._channel, self._item, self._lock = channel, item, threading.Lock()
        self._unsent: protocol.Progress | None = None
        self._window_end, self._count, self._is_over = 0.0, 0, False

    def note(self, details: str | None) -> None:
        with self._lock:
            self._unsent = protocol.Progress(details, self._item)
        if (now := time.monotonic()) >= self._window_end:
            self._window_end, self._count = now + _WINDOW_SECONDS, 0
        self._count += 1
        if self._count <= _HEARTBEATS_A_WINDOW:
            self.flush()
        elif self._count == _HEARTBEATS_A_WINDOW + 1:
            threading.Timer(self._window_end - now, self.flush).start()

    def flush(self, *, is_last: bool = False) -> None:
        """What a leftover thread notes after the last would count for the next attempt."""
        with self._lock:
            if self._unsent is not None and not self._is_over:
                self._channel.send(self._unsent)
            self._unsent, self._is_over = None, self._is_over or is_last


class _ChildControl(Control, kw_only=True):
    """Passes the code's heartbeats on to the worker."""

    heartbeats: _Heartbeats

    def note_progress(self, details: str | None) -> None:
        self.heartbeats.note(details)


class _Child:
    """Does what the worker's messages say."""

    def __init__(self, channel: protocol.Channel) -> None:
        self._channel = channel
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._answers: SimpleQueue[bool] = SimpleQueue()
        self._activities: list[tuple[Hosted, executors.Executor]] = []
        self._control = _ChildControl(heartbeats=_Heartbeats(channel))
        self._item_controls: list[_ChildControl] = []
        self._traceparent: str | None = None

    def serve(self, setup: protocol.Setup) -> None:
        threading.Thread(target=self._listen, name="dtpg-listener", daemon=True).start()
        with default_signals_in_children(), ExitStack() as cleanup:
            try:
                self._start_up(setup, cleanup)
            except BaseException as error:
                summary = " ".join("".join(traceback.format_exception_only(error)).split())
                self._channel.send(protocol.CannotStart(summary, traceback.format_exc()))
                return
            self._channel.send(protocol.Ready())
            while (job := self._jobs.get()) is not None:
                job()
                del job  # it holds an input, which may be large
        self._channel.send(protocol.Left())

    def _start_up(self, setup: protocol.Setup, cleanup: ExitStack) -> None:
        activities = self._import(setup)
        cleanup.callback(note_hub(self, setup.schema))
        event_loop = cleanup.enter_context(closing(EventLoop(None)))
        lifespans = [hosted.lifespan for hosted in activities]
        resources = enter_each(lifespans, setup.schema, setup.at_rest, event_loop, cleanup)
        cleanup.callback(django_connections.close_all)
        call = executors.Caller(
            event_loop, resources, self._may_hand_back, setup.schema, setup.at_rest
        ).call
        for hosted in activities:
            own = call if hosted.batching is None else BatchCaller(call, self._may_hand_back).call
            trace = partial(self._with_tracing, hosted)
            on_loop = executors.EventLoopExecutor(event_loop, own, trace)
            in_thread = executors.ThreadExecutor(self._submit, own, trace)
            self._activities.append((hosted, on_loop if hosted.is_async else in_thread))

    def _import(self, setup: protocol.Setup) -> list[Hosted]:
        sys.path[:], sys.argv[:] = setup.path, setup.argv
        logging.disable()  # the worker has already logged what these imports have to say
        if setup.django is not None:
            setup.django.before_imports()
        activities = [Hosted(**fields) for fields in importing.unpack(setup.activities)]
        if setup.django is not None:
            setup.django.after_imports()
        logging.disable(logging.NOTSET)
        forwarder = logs.Forwarder(lambda record: self._channel.send(protocol.Logged(record)))
        forwarder.replace_handlers()
        logs.set_levels(setup.levels)
        # A client's start by function needs the names that were given under the script's guard.
        for module, name, target in setup.orchestrators:
            if (code := getattr(sys.modules.get(module), name, None)) is not None:
                registrations.remember("orchestration", code, target)
        for hosted in activities:
            hosted.remember()
            hosted.prepare()
        return activities

    def _listen(self) -> None:
        try:
            while True:
                self._handle(self._channel.receive())
        except (EOFError, OSError):
            pass  # the worker has died
        except BaseException:
            traceback.print_exc()
        os.killpg(os.getpid(), signal.SIGKILL)

    def _handle(self, message: protocol.ToChild) -> None:
        match message:
            case protocol.Run():
                self._start(message)
            case protocol.Cancel(item=int(place)):
                self._item_controls[place].cancel()
            case protocol.Cancel():
                self._control.cancel()
            case protocol.HandBackAnswer():
                self._answers.put(message.is_allowed)
            case protocol.Leave():
                self._jobs.put(None)

    def _start(self, run: protocol.Run) -> None:
        if run.levels is not None:
            logs.set_levels(run.levels)
        self._control = _ChildControl(heartbeats=_Heartbeats(self._channel))
        self._traceparent = run.traceparent
        if run.is_cancelled:
            self._control.cancel()
        hosted, executor = self._activities[run.activity]
        attempt = Attempt(run.invocation, hosted, run.version, token=0, control=self._control)
        executor.start([self._as_batch(attempt, run) if run.items else attempt], self._finish)

    def _as_batch(self, whole: Attempt, run: protocol.Run) -> Attempt:
        places: dict[Attempt, int] = {}
        controls = self._item_controls = []
        for place, (invocation, is_cancelled) in enumerate(run.items):
            controls.append(control := _ChildControl(heartbeats=_Heartbeats(self._channel, place)))
            if is_cancelled:
                control.cancel()
            places[Attempt(invocation, whole.hosted, run.version, token=0, control=control)] = place

        def finish(item: Attempt, outcome: Outcome) -> None:
            controls[places[item]].heartbeats.flush(is_last=True)
            self._channel.send(protocol.ItemEnded(places[item], outcome))

        batch = batch_of(list(places), finish)
        batch.control = whole.control
        return batch

    def _submit(self, jobs: list[Callable[[], object]]) -> None:
        for job in jobs:
            self._jobs.put(job)

    def _finish(self, _attempt: Attempt, outcome: Outcome) -> None:
        with contextlib.suppress(Exception):  # the code may have closed or replaced it
            sys.stdout.flush()  # or a later kill would lose what the code has printed
        self._control.heartbeats.flush(is_last=True)
        self._channel.send(outcome)

    def _may_hand_back(self) -> bool:
        return self._channel.send(protocol.MayHandBack()) and self._answers.get()

    def _with_tracing(self, hosted: Hosted, call: executors.Call) -> executors.Call:
        """A worker that traces makes the attempt's span itself, so that a crash loses none."""
        if (traceparent := self._traceparent) is None:
            return with_batch_tracing(call) if hosted.batching else executors.with_tracing(call)
        if tracing.tracer() is None:
            spans.forward_to(lambda span: self._channel.send(protocol.SpanEnded(span)))

        async def nested(attempt: Attempt) -> Outcome:
            with spans.under(traceparent):
                return await call(attempt)

        return nested


def main(socket: int) -> None:
    # The worker decides when its children stop. Unlike SIG_IGN, a handler is not passed on to the
    # programs that an activity starts.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    if sys.stderr is not None:
        faulthandler.enable()  # a crash then prints where the code was
    with contextlib.suppress(OSError):  # when memory runs out, Linux then spares the worker
        Path("/proc/self/oom_score_adj").write_text("1000")
    os.set_inheritable(socket, False)
    channel = protocol.Channel(Connection(socket))
    try:
        setup = channel.receive()
    except (EOFError, OSError):
        return
    _Child(channel).serve(setup)
