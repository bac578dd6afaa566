"""The systems that can be measured, what each runs, and the environment that the peers need."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
PEERS_FOLDER = CHECKOUT / "tests/benchmarks/peers"
PEERS_PYTHON = PEERS_FOLDER / ".venv/bin/python"
UV_FOLDER = CHECKOUT / ".tools/bin"  # where `make` installs it

SHARED = {
    "routed": "workflows of 3 activities, each on another process",
    "chain": "workflows of 3 activities on one worker",
    "fanout": "activities side by side in one workflow",
    "long": "activities in sequence in one workflow",
    "latency": "chain workflows, one at a time",
    "latency_routed": "routed workflows, one at a time",
    "idle": "seconds of the latency_routed workers with nothing to do",
}
TENANTS = {
    "tenants": "routed workflows, each of another tenant",
    "tenant_limits": "the same, with a concurrency of 2 for each tenant of each activity",
}
DTPG_ONLY = {
    "timers": "workflows, each with a 100 ms timer",
    "events": "waiting workflows, each sent an event by a client",
    "children": "sub-orchestrations of one parent",
    "entities": "workflows, each signalling and calling one of 100 entities",
    "long_scale": "steps of one instance: the cost of the last against those near step 500",
    "fanout_scale": "activities side by side against a tenth as many, and the worker's memory",
    "transactional": "workflows of one activity, whose insert commits with its result",
    "limited": "workflows of one activity, under a fleet-wide concurrency of 50",
    "priority": "workflows in the backlog that urgent ones overtake, one at a time",
    "newcomer": "activities of one tenant in the backlog, while other tenants call one each",
    "schedules": "schedules that tick at the same moment, each starting a workflow",
}
SDK = {
    "sdk_routed": "routed workflows, on workers of Microsoft's Python SDK",
    "sdk_chain": "chain workflows, on a worker of that SDK",
}
WORKLOADS = (
    SHARED
    | TENANTS
    | DTPG_ONLY
    | SDK
    | {"jobs": "jobs through a plain queue that stores no results"}
)


@dataclass(frozen=True)
class System:
    name: str
    label: str
    drivers: dict[str, str]  # workload: module in this package
    variables: dict[str, str] = field(default_factory=dict)
    program: str | None = None  # needed beside the Python packages
    checkout: Path | None = None  # of another version of dtpg, with its own drivers and .venv

    @property
    def is_peer(self):
        return not self.name.startswith("dtpg")

    def environment(self):
        """Its variables, and its program by absolute path, since drivers run in another folder."""
        if self.program is None:
            return self.variables
        return self.variables | {"BENCH_PROGRAM": str(Path(shutil.which(self.program)).absolute())}

    def command(self, workload):
        python = PEERS_PYTHON if self.is_peer else sys.executable
        if self.checkout is not None:
            python = self.checkout / ".venv/bin/python"
        return [python, "-m", f"{__package__}.{self.drivers[workload]}", workload]


def peer(name, label, workloads=SHARED, program=None):
    return System(name, label, dict.fromkeys(workloads, f"peers.{name}"), program=program)


ON_SHARED = dict.fromkeys(SHARED, "dtpg_shared")
SYSTEMS = [
    System(
        "dtpg-def",
        "dtpg, def",
        ON_SHARED | dict.fromkeys(TENANTS, "dtpg_shared") | dict.fromkeys(DTPG_ONLY, "dtpg_only"),
        {"BENCH_ASYNC_ACTIVITIES": "0"},
    ),
    System(
        "dtpg-async",
        "dtpg, async def",
        # The other workloads are not about activities, so they would only repeat the row above.
        ON_SHARED | dict.fromkeys(["long_scale", "fanout_scale", "transactional"], "dtpg_only"),
        {"BENCH_ASYNC_ACTIVITIES": "1"},
    ),
    System("dtpg-gateway", "dtpg gateway", dict.fromkeys(SDK, "gateway")),
    System(
        "dtpg-gateway-memory",
        "the SDK's in-memory backend",
        dict.fromkeys(SDK, "gateway"),
        {"BENCH_BACKEND": "memory"},
    ),
    peer("absurd", "Absurd", program="psql"),
    peer("dbos", "DBOS", SHARED | TENANTS),
    peer("duroxide", "duroxide"),
    peer(
        "temporal",
        "Temporal, on SQLite",
        [workload for workload in SHARED if workload != "idle"],
        program=os.environ.get("TEMPORAL_BIN", "temporal"),
    ),
    peer("pgqueuer", "PgQueuer", ["jobs"]),
]


def baseline(checkout):
    """dtpg with `def` activities, as it is in another checkout."""
    if not (checkout / ".venv").is_dir():
        raise SystemExit(f"The baseline has no environment: run `make install` in {checkout}.")
    own = SYSTEMS[0]
    variables = own.variables | {"PYTHONPATH": str(checkout)}
    return System("dtpg-baseline", "baseline", own.drivers, variables, checkout=checkout)


def runnable(systems):
    """Those whose programs are installed. The others are named, with the reason."""
    for system in systems:
        if system.program is None or shutil.which(system.program):
            yield system
        else:
            hint = ", or name it in TEMPORAL_BIN" if system.name == "temporal" else ""
            print(f"Leaving out {system.name}: no program {system.program}. Put it on PATH{hint}.")


def install_peers():
    """Give the peers an environment of their own, so that their pins never constrain dtpg's."""
    uv = shutil.which("uv", path=os.pathsep.join([str(UV_FOLDER), *os.get_exec_path()]))
    if uv is None:
        raise SystemExit("Installing the peers needs uv: run `make install`, or pass --no-peers.")
    if not PEERS_PYTHON.exists():
        print(f"Installing the peers in {PEERS_PYTHON.parents[1]}", flush=True)
        create = [uv, "venv", "--quiet", "--clear", "--python", sys.executable]
        subprocess.run([*create, PEERS_PYTHON.parents[1]], check=True)
    install = [uv, "pip", "install", "--quiet", "--python", PEERS_PYTHON]
    subprocess.run([*install, "-r", PEERS_FOLDER / "requirements.txt"], check=True)
