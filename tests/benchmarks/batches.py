"""Workflows of one call each, on a device that runs one call or one batch at a time."""

import contextlib
import statistics
import sys
import time

import dtpg
from dtpg.store.migrate import migrate
from tests.benchmarks.common import TIMEOUT, verify
from tests.benchmarks.dtpg_shared import output, serve
from tests.benchmarks.processes import running
from tests.benchmarks.report import number, print_header, print_row
from tests.benchmarks.server import new_database

DEVICES = {"stand-in": (100, 8000), "model": (500, 1500)}
"""How many workflows run unbatched, and how many in batches."""
STAND_IN_SECONDS = 0.02
MAX_SIZE, MAX_WAIT = 64, 0.01
LONE_CALLS = 30
QUERY = "That is a happy person"


def text(i):
    return f"Order {i} was packed on Monday and has left the warehouse"


def stand_in(texts):
    time.sleep(STAND_IN_SECONDS)
    return [len(one) for one in texts]


def load(device):
    if device == "stand-in":
        return stand_in
    from workers.scorer import Encoder

    encoder = Encoder()
    [query] = encoder.embed([QUERY])
    return lambda texts: (encoder.embed(texts) @ query).tolist()


async def score(ctx, call):
    return await ctx.call_activity(call["name"], input=call["text"])


def make_worker(role):
    """An activity answers with its score, the size of its batch, and when that began."""
    worker = dtpg.Worker()
    if role == "orchestrator":
        worker.add_orchestrator(score)
        return worker
    device = load(role)

    def batched(ctx, texts):
        began = time.time()
        return [[result, len(texts), began] for result in device(texts)]

    def unbatched(ctx, one):
        return batched(ctx, [one])[0]

    worker.add_activity(unbatched, max_concurrency=1)
    worker.add_batch_activity(batched, max_size=MAX_SIZE, max_wait=MAX_WAIT, max_concurrency=1)
    return worker


def run(client, name, count):
    calls = [{"name": name, "text": text(i)} for i in range(count)]
    states = client.wait_for_many(client.schedule_many(score, calls), timeout=TIMEOUT)
    return [output(state) for state in states]


def throughput(client, name, count):
    """Workflows a second, the mean size of a batch, and the scores."""
    began = time.perf_counter()
    answers = run(client, name, count)
    rate = count / (time.perf_counter() - began)
    return rate, count / sum(1 / size for _, size, _ in answers), [found[0] for found in answers]


def lone_wait_ms(client, name):
    """From the request that starts the workflow until the device is called."""
    waits = []
    for _ in range(LONE_CALLS):
        asked = time.time()
        [(_, _, began)] = run(client, name, 1)
        waits.append(1000 * (began - asked))
    return statistics.median(waits)


@contextlib.contextmanager
def serving(server, device):
    with new_database(server.url) as url:
        migrate(url)
        with (
            running(url, "batches", "orchestrator"),
            running(url, "batches", device),
            dtpg.Client(url) as client,
        ):
            yield client


def batches(server, devices, fraction):
    print_header("Device", "Calls", "Workflows/s", "Gain", "Mean batch", "A lone call's wait, ms")
    for device in devices:
        rates, scores = [], []
        with serving(server, device) as client:
            for name, count in zip(("unbatched", "batched"), DEVICES[device], strict=True):
                wait = lone_wait_ms(client, name)
                rate, size, found = throughput(client, name, round(count * fraction) or 1)
                rates.append(rate)
                scores.append(found)
                print_row(device, name, *map(number, (rate, rate / rates[0], size, wait)))
        verify([(a, b) for a, b in zip(*scores, strict=False) if abs(a - b) > 1e-4], [])


if __name__ == "__main__":
    serve(make_worker(sys.argv[1]))
