"""dtpg on the workloads that it shares with the peers: the public API, on default settings."""

import contextlib
import threading
import time

import dtpg
from dtpg.store.migrate import migrate
from tests.benchmarks import common
from tests.benchmarks.common import ACTIVITIES, FLOW, ROUTED, TIMEOUT, item, setting

ASYNC_ACTIVITIES = setting("async_activities", 0)
BATCH = setting("batch", 200)  # starts per transaction, as for the peers


async def chain(ctx, value):
    for name in ACTIVITIES:
        value = await ctx.call_activity(name, input=value)
    return value


async def fanout(ctx, n):
    return await dtpg.when_all([ctx.call_activity("a", input=item(i)) for i in range(n)])


async def long(ctx, n):
    return [await ctx.call_activity("a", input=item(i)) for i in range(n)]


def add_activity(host, name, compute):
    """Register `compute` as a `def` or as an `async def` activity, whichever is being measured."""

    def in_thread(ctx, value):
        return compute(value)

    async def on_loop(ctx, value):
        return compute(value)

    host.add_activity(on_loop if ASYNC_ACTIVITIES else in_thread, name=name)


def serve(host):
    host.start()
    common.ready()
    threading.Event().wait()


def worker(role):
    host = dtpg.Worker(common.url(), name=role)
    if role == "main":
        flows = {"chain": chain, "routed": chain, "fanout": fanout, "long": long}
        host.add_orchestrator(flows[FLOW], name=FLOW)
    for name in ACTIVITIES:
        if role == (name if ROUTED else "main"):
            add_activity(host, name, lambda value: value)
    serve(host)


@contextlib.contextmanager
def setup():
    migrate(common.url())
    if common.WORKLOAD == "tenant_limits":
        with dtpg.Client(common.url()) as client:
            for name in ACTIVITIES:
                client.set_tenant_limit("activity", name, concurrency=common.TENANT_CONCURRENCY)
    yield


def output(state):
    state.raise_if_failed()
    return state.get_output()


class Client:
    def __init__(self):
        self.hub = dtpg.Client(common.url())

    def one(self, value, flow=FLOW):
        instance_id = self.hub.schedule_new_orchestration(flow, input=value)
        return output(self.hub.wait_for_orchestration_completion(instance_id, timeout=TIMEOUT))

    def many(self, inputs):
        batches = (inputs[at : at + BATCH] for at in range(0, len(inputs), BATCH))
        return self.wait([one for batch in batches for one in self.start(batch)])

    def start(self, inputs):
        tenants = map(common.tenant_of, inputs) if common.TENANTS else None
        return self.hub.schedule_many(FLOW, inputs, tenants=tenants)

    def wait(self, instance_ids):
        states = self.hub.wait_for_many(instance_ids, timeout=TIMEOUT)
        return time.time(), [output(state) for state in states]


if __name__ == "__main__":
    sizes = {"chain": 10_000, "routed": 10_000, "tenants": 100_000, "tenant_limits": 100_000}
    common.main("dtpg", sizes | common.SIZES, worker, Client, setup)
