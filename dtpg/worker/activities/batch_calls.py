"""Calls a batch activity's code once for many attempts, and gives each its own outcome."""

import logging
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from dtpg.model import tracing
from dtpg.model.failures import is_retryable
from dtpg.worker.activities.attempts import (
    HANDED_BACK,
    ActivityContext,
    Attempt,
    Ending,
    Outcome,
)
from dtpg.worker.activities.executors import Call, Finish, begin_span, mark_outcome
from dtpg.worker.activities.stopping import is_caused_by_stop

logger = logging.getLogger("dtpg.activity")

_RETURNED = Outcome(Ending.RETURNED)
_FAILURES = (Ending.FAILED, Ending.FAILED_FOR_GOOD)


class BatchContext:
    """What a batch activity is given."""

    __slots__ = ("items",)

    def __init__(self, items: Iterable[ActivityContext]) -> None:
        self.items = tuple(items)
        """The context of each input, with its own attempt, idempotency key and heartbeat."""

    @property
    def resources(self) -> Any:
        """The value of the worker's lifespan."""
        return self.items[0].resources

    @property
    def cancelled(self) -> bool:
        """True once every item is cancelled, so that nobody waits for the batch."""
        return all(item.cancelled for item in self.items)


class _Inputs(list[Any]):
    """The code's list. It notes a sorting, which results written over it would hide."""

    was_reordered = False

    def sort(self, **options: Any) -> None:
        before = self.copy()
        super().sort(**options)
        self.was_reordered |= any(map(operator.is_not, before, self))

    def reverse(self) -> None:
        super().reverse()
        self.was_reordered |= any(map(operator.is_not, reversed(self), self))


class BatchAttempt(Attempt, kw_only=True, eq=False):
    """A batch as one attempt, which an executor runs as it would any other.

    The scheduler knows only of its items. Its own invocation is that of the first.
    """

    items: list[Attempt]
    finish: Finish
    """Takes the outcome of an item."""
    inputs: dict[Attempt, Any] = msgspec.field(default_factory=dict)
    """The items of the present call, which are fewer than all if the batch was split."""
    given: _Inputs = msgspec.field(default_factory=_Inputs)
    """The list of those inputs that the code has, and may change."""
    results: list[Any] = msgspec.field(default_factory=list)
    """What the present call has returned: a value or an exception for each of `inputs`."""

    def unfinished(self) -> list[Attempt]:
        return [item for item in self.items if item.is_running]

    def finish_rest(self, outcome: Outcome) -> None:
        for item in self.unfinished():
            self.finish(item, outcome)

    def cancel_if_unwanted(self) -> None:
        """Stop the code once every item that still waits for it is cancelled."""
        if (items := self.unfinished()) and all(item.is_cancelled for item in items):
            self.control.cancel()

    def called(self) -> list[Attempt]:
        """The items of the present call. Of a child's, the worker knows only which are left."""
        return list(self.inputs) or self.unfinished()

    def may_be_split(self) -> bool:
        batching = self.hosted.batching
        return batching is not None and batching.split_on_error and len(self.called()) > 1

    def halves_to_run(self, outcome: Outcome) -> list[list[Attempt]]:
        """What runs again after a call with this outcome. With none, the outcome is final."""
        if outcome.ending not in _FAILURES or not self.may_be_split():
            return []
        middle = len(items := self.called()) // 2
        return [items[:middle], items[middle:]]

    def arguments(self, resources: Any) -> tuple[Any, Any]:
        items = (ActivityContext(one.invocation, one.control, resources) for one in self.inputs)
        self.given = _Inputs(self.inputs.values())
        return BatchContext(items), self.given

    def returned(self, result: object) -> Outcome:
        subject, count = f'The batch activity "{self.hosted.name}"', len(self.inputs)
        advice = "Return a list with a result or an exception for each input, in their order."
        if not isinstance(result, list | tuple):
            return self.failure(TypeError(f"{subject} returned {type(result).__name__}. {advice}"))
        if len(result) != count:
            problem = f"returned {len(result)} results for {count} inputs"
            return self.failure(ValueError(f"{subject} {problem}. {advice}"))
        if self.given.was_reordered if result is self.given else self._were_inputs_reordered():
            problem = "reordered its list of inputs, so callers could get each other's results"
            return self.failure(ValueError(f"{subject} {problem}. Sort a copy. {advice}"))
        self.results = list(result)
        return _RETURNED

    def _were_inputs_reordered(self) -> bool:
        before, after = list(map(id, self.inputs.values())), list(map(id, self.given))
        return before != after and sorted(before) == sorted(after)

    def log_failure(self, error: BaseException) -> None:
        if len(items := self.called()) == 1:
            items[0].log_failure(error)
        elif not self.may_be_split():
            name, count = self.hosted.name, len(items)
            logger.warning('Activity "%s" failed for a batch of %d', name, count, exc_info=error)


def batch_of(items: list[Attempt], finish: Finish) -> BatchAttempt:
    first = items[0]
    return BatchAttempt(
        first.invocation, first.hosted, first.version, first.token, items=items, finish=finish
    )


class BatchCaller(NamedTuple):
    """Wraps the call of a batch, and finishes its items."""

    call_code: Call
    may_hand_back: Callable[[], bool]

    async def call(self, batch: Attempt) -> Outcome:
        assert isinstance(batch, BatchAttempt)
        await self._run(batch, batch.items)
        return _RETURNED

    async def _run(self, batch: BatchAttempt, items: list[Attempt]) -> None:
        # Decoded anew for each half, since the call that failed may have changed its inputs.
        batch.inputs = dict(_inputs(items, batch.finish))
        if not (items := list(batch.inputs)):
            return
        outcome = await self.call_code(batch)
        if outcome.ending is Ending.RETURNED:
            await self._share_results(batch, items)
        elif halves := batch.halves_to_run(outcome):
            for half in halves:
                await self._run(batch, half)
        else:
            for item in items:
                batch.finish(item, outcome)

    async def _share_results(self, batch: BatchAttempt, items: list[Attempt]) -> None:
        retryable = [e for e in batch.results if isinstance(e, BaseException) and is_retryable(e)]
        is_stopped = bool(retryable) and await is_caused_by_stop(
            batch, BaseExceptionGroup("", retryable), self.may_hand_back, batch.hosted.is_async
        )
        for item, result in zip(items, batch.results, strict=True):
            if not isinstance(result, BaseException):
                batch.finish(item, item.returned(result))
            elif is_stopped and is_retryable(result):
                batch.finish(item, HANDED_BACK)
            else:
                batch.finish(item, item.failure(result))


def _inputs(items: list[Attempt], finish: Finish) -> Iterator[tuple[Attempt, Any]]:
    """An item that is cancelled, or whose input cannot be decoded, is finished and left out."""
    for item in items:
        if item.is_cancelled:
            finish(item, left_out(item))
            continue
        try:
            value = item.hosted.decode_input(item.invocation.input, item.hosted.input_label)
        except BaseException as error:
            finish(item, item.failure(error, retryable=False))
        else:
            yield item, value


def left_out(item: Attempt) -> Outcome:
    """The outcome of an item that was cancelled before its batch ran."""
    return item.cancellation("while its batch gathered")


def with_batch_tracing(call: Call) -> Call:
    """Each item has a span in its workflow's trace, and the code's own nest under the batch's."""
    if (tracer := tracing.tracer()) is None:
        return call

    async def traced(batch: Attempt) -> Outcome:
        assert isinstance(batch, BatchAttempt)
        spans, finish = {item: begin_span(tracer, item) for item in batch.items}, batch.finish

        def end_span(item: Attempt, outcome: Outcome) -> None:
            mark_outcome(spans[item], outcome)
            spans[item].end()
            finish(item, outcome)

        batch.finish = end_span
        with tracing.batch(tracer, batch.hosted.name, list(spans.values())):
            return await call(batch)

    return traced
