"""The same requests through each interface. One that an interface lacks is not a method of it."""

import asyncio
import contextlib
import json
import logging
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import psycopg
from durabletask.client import TaskHubGrpcClient
from durabletask.entities import EntityInstanceId

import dtpg
from dtpg.model import payloads
from tests.benchmarks.common import TIMEOUT, free_port, until
from tests.benchmarks.dtpg_shared import output
from tests.benchmarks.processes import environment, serving_grpc

CALLERS = 32  # threads or tasks, where each request is a call of its own


def as_json(value):
    return payloads.encode(value, "input") or "null"


def in_threads(request, values):
    with ThreadPoolExecutor(CALLERS) as threads:
        return list(threads.map(request, values))


class Blocking:
    def __init__(self, url):
        self.client = dtpg.Client(url)
        self.call("backlog")

    def close(self):
        self.call("close")

    def call(self, method, *arguments, **options):
        return getattr(self.client, method)(*arguments, **options)

    def each(self, request, values):
        return in_threads(request, values)

    def run(self, name, inputs, kind=None):
        ids = self.call("schedule_many", name, inputs)
        states = self.call("wait_for_many", ids, timeout=TIMEOUT)
        return [state.get_output(kind) if kind else output(state) for state in states]

    def start_singly(self, name, inputs):
        return self.each(lambda v: self.client.schedule_new_orchestration(name, input=v), inputs)

    def raise_events(self, data_by_id):
        send = self.client.raise_orchestration_event
        self.each(lambda one: send(one, "go", data=data_by_id[one]), data_by_id)

    def raise_or_start(self, ids, input):
        send = self.client.raise_or_start
        self.each(lambda one: send("gather_events", one, "go", data=1, input=input), ids)

    def debounce(self, keys, wait):
        return self.each(lambda key: self.client.debounce("echo", key, input=key, wait=wait), keys)

    def signal(self, entities):
        self.each(lambda entity: self.client.signal_entity(entity, "add", 1), entities)

    def entity_states(self):
        return [entity.get_typed_state(int) for entity in self.call("get_all_entities")]

    def limit(self, kind, name, concurrency):
        self.call("set_limit", kind, name, concurrency=concurrency)

    def schedule(self, name, schedule_ids):
        options = {"interval": timedelta(days=1), "start_at": datetime.now(UTC)}
        self.each(lambda one: self.client.create_schedule(one, name, **options), schedule_ids)

    def tagged(self, tag, value):
        query = dtpg.OrchestrationQuery(tags={tag: value})
        return [state.instance_id for state in self.call("get_all_orchestration_states", query)]

    def history(self, instance_id):
        return self.call("get_orchestration_history", instance_id)

    def terminate(self, ids):
        self.each(self.client.terminate_orchestration, ids)

    def purge(self):
        return self.call("purge_orchestrations_by").deleted_instance_count

    def pending(self):
        return sum(route.pending for route in self.call("backlog"))


class Asynchronous(Blocking):
    def __init__(self, url):
        self.client, self.runner = dtpg.AsyncClient(url), asyncio.Runner()
        self.call("backlog")

    def close(self):
        super().close()
        self.runner.close()

    def call(self, method, *arguments, **options):
        return self.complete(super().call(method, *arguments, **options))

    def complete(self, coroutine):
        # Runner.run would format the whole result, in restoring the handler of SIGINT.
        return self.runner.get_loop().run_until_complete(coroutine)

    def each(self, request, values):
        results, left = [None] * len(values), enumerate(values)

        async def caller():
            for place, value in left:
                results[place] = await request(value)

        async def callers():
            await asyncio.gather(*(caller() for _ in range(CALLERS)))

        self.complete(callers())
        return results


class Sql:
    """One connection. It cannot wait, so it polls."""

    def __init__(self, url):
        self.db = psycopg.connect(url, autocommit=True)
        self.close = self.db.close

    def column(self, query, *parameters):
        return [row[0] for row in self.db.execute(query, parameters)]

    def run(self, name, inputs, kind=None):
        start = "select dtpg.start_orchestration(%s, i) from json_array_elements(%s::json) i"
        ids = self.column(start, name, f"[{','.join(map(as_json, inputs))}]")
        live = "select true from dtpg.instances where status in ('pending', 'running') limit 1"
        until(lambda: not self.column(live), 0.05)
        outputs = dict(self.db.execute("select instance_id, output::text from dtpg.instances"))
        return [payloads.decoder(kind)(outputs[one], "output") for one in ids]

    def start_singly(self, name, inputs):
        start = "select dtpg.start_orchestration(%s, %s)"
        return [self.column(start, name, as_json(value))[0] for value in inputs]

    def raise_events(self, data_by_id):
        self.column(
            "select dtpg.raise_event(key, 'go', value) from json_each(%s)", as_json(data_by_id)
        )

    def raise_or_start(self, ids, input):
        query = "select dtpg.raise_or_start('gather_events', %s, 'go', '1', %s)"
        for one in ids:
            self.column(query, one, as_json(input))

    def debounce(self, keys, wait):
        query = "select dtpg.debounce('echo', %s, %s, %s)"
        return [self.column(query, key, wait, as_json(key))[0] for key in keys]

    def signal(self, entities):
        query = "select dtpg.signal_entity(%s, key, 'add', '1') from unnest(%s::text[]) key"
        self.column(query, entities[0].entity, [entity.key for entity in entities])

    def entity_states(self):
        return self.column("select state from dtpg.entities where state is not null")

    def tagged(self, tag, value):
        query = "select instance_id from dtpg.instances where tags @> %s"
        return self.column(query, as_json({tag: value}))

    def history(self, instance_id):
        query = "select event from dtpg.history_events where instance_id = %s"
        return self.column(query + " order by turn, position", instance_id)

    def pending(self):
        return sum(self.column("select pending from dtpg.backlog"))


class CommandLine:
    """Each command is a process, and its start-up is counted."""

    def __init__(self, url):
        self.url, self.folder = url, tempfile.TemporaryDirectory()
        self.close = self.folder.cleanup

    def dtpg(self, *words, given=None):
        command, folder = [sys.executable, "-m", "dtpg", *words], self.folder.name
        options = {"cwd": folder, "env": environment(self.url, folder), "text": True}
        done = subprocess.run(command, input=given, capture_output=True, check=False, **options)
        if done.returncode:
            raise SystemExit(f"dtpg {words[0]} failed: {done.stderr:.1000}")
        return done.stdout

    def read(self, *words):
        return json.loads(self.dtpg(*words, "--json"))

    def run(self, name, inputs, kind=None):
        lines = "\n".join(map(as_json, inputs))
        printed = self.dtpg("start", name, "--lines", "-", "--wait", given=lines)
        return [payloads.decoder(kind)(line, "output") for line in printed.splitlines()]

    def start_singly(self, name, inputs):
        return [self.dtpg("start", name, "--input", as_json(value)).strip() for value in inputs]

    def raise_events(self, data_by_id):
        for instance_id, data in data_by_id.items():
            self.dtpg("raise", instance_id, "go", "--input", as_json(data))

    def signal(self, entities):
        for entity in entities:
            self.dtpg("signal", str(entity), "add", "--input", "1")

    def entity_states(self):
        return [entity["state"] for entity in self.read("entities")]

    def limit(self, kind, name, concurrency):
        self.dtpg("limits", "set", kind, name, "--concurrency", str(concurrency))

    def schedule(self, name, schedule_ids):
        for one in schedule_ids:
            options = ["--interval", "1d", "--start-at", datetime.now(UTC).isoformat()]
            self.dtpg("schedules", "create", one, name, *options)

    def tagged(self, tag, value):
        return self.dtpg("list", "--tag", f"{tag}={value}", "--limit", "0", "--ids").split()

    def history(self, instance_id):
        return self.read("show", instance_id)["history"]

    def terminate(self, ids):
        self.dtpg("terminate", "--yes", *ids)

    def purge(self):
        return self.read("purge", "--all", "--yes")["deleted"]

    def pending(self):
        return sum(route["pending"] for route in self.read("backlog"))


class Gateway:
    """The client of Microsoft's Python SDK. Its protocol has no bulk calls."""

    def __init__(self, url):
        cleanup, port = contextlib.ExitStack(), free_port()
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        command, env = ["dtpg", "gateway", "--port", port], environment(url, folder)
        channel = cleanup.enter_context(
            serving_grpc(command, f"localhost:{port}", cwd=folder, env=env)
        )
        self.client = TaskHubGrpcClient(channel=channel, logger=logging.getLogger("sdk"))
        self.client.get_all_entities()
        self.close = cleanup.close

    def run(self, name, inputs, kind=None):
        def result(one):
            state = self.client.wait_for_orchestration_completion(one, timeout=TIMEOUT)
            return payloads.decoder(kind)(state.serialized_output, "output")

        plain = [json.loads(as_json(value)) for value in inputs]
        return in_threads(result, self.start_singly(name, plain))

    def start_singly(self, name, inputs):
        return in_threads(lambda v: self.client.schedule_new_orchestration(name, input=v), inputs)

    def raise_events(self, data_by_id):
        send = self.client.raise_orchestration_event
        in_threads(lambda one: send(one, "go", data=data_by_id[one]), data_by_id)

    def signal(self, entities):
        ids = [EntityInstanceId(entity.entity, entity.key) for entity in entities]
        in_threads(lambda one: self.client.signal_entity(one, "add", 1), ids)

    def entity_states(self):
        return [entity.get_typed_state(int) for entity in self.client.get_all_entities()]

    def history(self, instance_id):
        return self.client.get_orchestration_history(instance_id)

    def terminate(self, ids):
        in_threads(self.client.terminate_orchestration, ids)

    def purge(self):
        return self.client.purge_orchestrations_by().deleted_instance_count


INTERFACES = {
    "Client": Blocking,
    "AsyncClient": Asynchronous,
    "SQL": Sql,
    "CLI": CommandLine,
    "gateway": Gateway,
}
