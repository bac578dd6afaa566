"""Workflows and a device for the tests of batch activities."""

import threading
from datetime import timedelta

import dtpg
from tests.support.programs import eventually

FOR_EVER = 3600
"""A `max_wait` with which only a full batch runs."""
RETRY = dtpg.RetryPolicy(first_retry_interval=timedelta(0), max_number_of_attempts=3)


async def one(ctx, value):
    return await outcome(ctx.call_activity("work", input=value))


async def many(ctx, values):
    tasks = [ctx.call_activity("work", input=value) for value in values]
    return [await outcome(task) for task in tasks]


async def retried(ctx, values):
    tasks = [ctx.call_activity("work", input=value, retry_policy=RETRY) for value in values]
    return [await outcome(task) for task in tasks]


async def cancellable(ctx, value):
    task = ctx.call_activity("work", input=value)
    if await dtpg.when_any([task, ctx.wait_for_external_event("cancel")]) is not task:
        task.cancel()
    return await outcome(task)


async def outcome(task):
    try:
        return await task
    except dtpg.TaskCancelledError:
        return "cancelled"
    except dtpg.TaskFailedError as error:
        return f"{error.details.error_type.rpartition('.')[2]}: {error.details.message}"


FLOWS = (one, many, retried, cancellable)


def serve(hub, work, *, together=True, max_activities=100, **options):
    """Host `work` as a batch activity, and the workflows on the same worker or on another."""
    worker = dtpg.Worker(max_activities=max_activities)
    worker.add_batch_activity(work, name="work", **options)
    if together:
        for flow in FLOWS:
            worker.add_orchestrator(flow)
    return hub.host(worker)


def backlog(hub, values):
    """Start a workflow for each, on a worker of their own, and wait until all have called."""
    hub.serve(*FLOWS)
    ids = hub.client.schedule_many(one, values)
    eventually(lambda: hub.value("select dtpg.demand('activity', 'work')") == len(ids))
    return ids


def outputs(hub, ids):
    return [state.get_output() for state in hub.client.wait_for_many(ids, timeout=30)]


def held(hub):
    """How many calls workers have claimed."""
    route = hub.route("activity", "work")
    return route.running if route else 0


class Device:
    """Notes each batch, and returns it once it is let through."""

    def __init__(self, passes=0):
        self.batches, self._passes = [], threading.Semaphore(passes)

    def __call__(self, ctx, inputs):
        self.batches.append(inputs)
        assert self._passes.acquire(timeout=30)
        return inputs

    def let_through(self, count=10_000):
        self._passes.release(count)

    def sizes(self):
        return [len(batch) for batch in self.batches]
