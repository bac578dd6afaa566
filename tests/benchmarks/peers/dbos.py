"""DBOS. Steps run inside the workflow's process, so a routed activity is a child workflow."""

import asyncio
import threading
import time

import sqlalchemy
from dbos import DBOS, DBOSClient

from tests.benchmarks import common
from tests.benchmarks.common import ACTIVITIES, FLOW, item, setting

# Queues and results are both polled, by default once a second.
POLL = setting("poll", 0.02, chain=0.05, routed=0.2, latency=0.001, latency_routed=0.005)
RESULT_POLL = setting("result_poll", 0.01, routed=0.5, latency=0.002, latency_routed=0.005)
CONCURRENCY = setting("concurrency", 100, routed=250)
POOL = setting("pool", 8, chain=4, routed=4)
BATCH = setting("batch", 200)  # enqueues per client transaction


def partition_of(value):
    return {"queue_partition_key": common.tenant_of(value)} if common.TENANTS else {}


def partitioning(role):
    """Only a limit makes a queue partitioned, so for fairness alone it is one that never binds."""
    if common.WORKLOAD == "tenant_limits" and role != "main":
        return {"partition_concurrency": common.TENANT_CONCURRENCY}
    return {"partition_worker_concurrency": CONCURRENCY} if common.TENANTS else {}


@DBOS.step()
def echo(value):
    return value


@DBOS.step()
async def echo_async(value):
    return value


@DBOS.workflow(name="chain")
def chain(value):
    return echo(echo(echo(value)))


@DBOS.workflow(name="long")
def long(n):
    return [echo(item(i)) for i in range(n)]


@DBOS.workflow(name="fanout")
async def fanout(n):
    return await asyncio.gather(*(echo_async(item(i)) for i in range(n)))


@DBOS.workflow(name="routed")
def routed(value):
    for name in ACTIVITIES:
        options = {"workflow_name": name, "queue_name": name} | partition_of(value)
        child = DBOS.enqueue_workflow_with_options(options, value)
        value = child.get_result(polling_interval_sec=RESULT_POLL)  # beats send() and recv()
    return value


def activity(value):
    return value


def worker(role):
    DBOS(
        config={
            "name": "bench",
            "system_database_url": common.url(),
            "application_version": "1",
            "executor_id": role,
            "sys_db_pool_size": POOL,
            "log_level": "ERROR",
            "enable_otlp": False,
        }
    )
    if role != "main":
        DBOS.workflow(name=role)(activity)
    DBOS.listen_queues([role])
    DBOS.launch()
    DBOS.register_queue(
        role, worker_concurrency=CONCURRENCY, polling_interval_sec=POLL, **partitioning(role)
    )
    common.ready()
    threading.Event().wait()


class Client:
    def __init__(self):
        self.options = {"workflow_name": FLOW, "queue_name": "main"}
        address = sqlalchemy.make_url(common.url()).set(drivername="postgresql+psycopg")
        self.engine = sqlalchemy.create_engine(address)
        self.dbos = DBOSClient(system_database_engine=self.engine, application_name="bench")

    def one(self, value):
        return self.dbos.enqueue(self.options, value).get_result(polling_interval_sec=RESULT_POLL)

    def many(self, inputs):
        ids = []
        for at in range(0, len(inputs), BATCH):
            with self.engine.begin() as db:
                for value in inputs[at : at + BATCH]:
                    options = self.options | partition_of(value)
                    handle = self.dbos.enqueue_in_transaction(db, options, value)
                    ids.append(handle.workflow_id)
        common.until(self.drained, 0.05)
        end = time.time()
        outputs = {w.workflow_id: w.output for w in self.dbos.list_workflows(name=FLOW)}
        return end, [outputs[run_id] for run_id in ids]

    def drained(self):
        return not self.dbos.list_queued_workflows(limit=1, load_input=False, load_output=False)


if __name__ == "__main__":
    sizes = {"chain": 1500, "routed": 250, "tenants": 250, "tenant_limits": 250}
    common.main("dbos", sizes | common.SIZES, worker, Client)
