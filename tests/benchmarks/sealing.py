"""What encryption costs `routed`, and how much memory a payload of 200 MB takes on its way."""

import dataclasses
import os
import re
import statistics
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import dtpg
from dtpg.sealing.keys import new_key
from dtpg.store.migrate import migrate
from tests.benchmarks.common import TIMEOUT, ready, verify
from tests.benchmarks.processes import running
from tests.benchmarks.server import new_database
from tests.benchmarks.systems import SYSTEMS

PARTS = ("encryption", "memory")
BYTES = 200_000_000
SHAPES = {"a string": str, "a dict": dict}
FLEETS = {"two workers": ("orchestrator", "activity"), "one worker": ("both",)}


def encryption(server, measure, rounds, size):
    """The two take turns, so that a slow spell of the machine falls on both."""
    plain = SYSTEMS[0]
    keys = {"DTPG_ENCRYPTION_KEYS": new_key()}
    systems = (plain, dataclasses.replace(plain, variables=plain.variables | keys))
    samples = [
        [measure(server.url, system, "routed", size)["value"] for system in systems]
        for _ in range(rounds)
    ]
    without, with_keys = map(statistics.median, zip(*samples, strict=True))
    print(f"routed, workflows/s: {without:,.0f} plain and {with_keys:,.0f} encrypted, ", end="")
    print(f"which costs {1 - with_keys / without:.1%}")


def echo(ctx, value):
    return value


def length(ctx, value):
    return len(value if isinstance(value, str) else value["text"])


async def pass_along(ctx, value):
    """It lets go of its input, which it would otherwise hold beside the result."""
    echoed = ctx.call_activity(echo, input=value)
    del value
    return await ctx.call_activity(length, input=await echoed)


def peak_bytes(pid):
    """On Linux."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def memory(server):
    """Each figure is a process's highest resident size, interpreter and all."""
    print(
        f"Peak memory as a multiple of a payload of {BYTES / 1e6:.0f} MB, encrypted, in a folder:"
    )
    for shape in SHAPES:
        for fleet, roles in FLEETS.items():
            with ExitStack() as stack:
                url = stack.enter_context(new_database(server.url))
                migrate(url)
                store = Path(stack.enter_context(tempfile.TemporaryDirectory())).as_uri()
                variables = {"DTPG_ENCRYPTION_KEYS": new_key(), "DTPG_PAYLOAD_STORE": store}
                processes = {}
                for role in (*roles, "client"):  # the client is ready once it has its result
                    began = time.perf_counter()
                    process = running(url, "sealing", role, shape, **variables)
                    processes[role] = stack.enter_context(process)
                seconds = time.perf_counter() - began
                peaks = (f"{role} {peak_bytes(p.pid) / BYTES:.2f}" for role, p in processes.items())
                print(f"  {shape}, {fleet}: {', '.join(peaks)}, in {seconds:.1f} s", flush=True)


def send(shape):
    with dtpg.Client() as client:
        text = os.urandom(500).hex() * (BYTES // 1000)
        value = text if SHAPES[shape] is str else {"text": text}
        instance_id = client.schedule_new_orchestration(pass_along, input=value)
        del text, value
        state = client.wait_for_orchestration_completion(instance_id, timeout=TIMEOUT)
        state.raise_if_failed()
        verify((state.get_output(), length(None, state.get_input())), (BYTES, BYTES))


def serve(role):
    worker = dtpg.Worker()
    if role != "activity":
        worker.add_orchestrator(pass_along)
    if role != "orchestrator":
        worker.add_activity(echo)
        worker.add_activity(length)
    worker.start()


if __name__ == "__main__":
    send(sys.argv[2]) if sys.argv[1] == "client" else serve(sys.argv[1])
    ready()
    threading.Event().wait()
