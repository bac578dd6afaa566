"""Measure dtpg and its peers in turn, each on a new database of one PostgreSQL server.

Every result is verified. Rounds differ, so compare figures only within one run.
"""

import argparse
import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import psycopg

from tests.benchmarks import batches, cores, scale, sealing, upgrade, wide
from tests.benchmarks.chart import chart
from tests.benchmarks.processes import environment
from tests.benchmarks.report import conditions, describe, report
from tests.benchmarks.server import (
    PROFILING,
    delayed,
    describe_durable_server,
    new_database,
    throwaway_server,
)
from tests.benchmarks.systems import SYSTEMS, WORKLOADS, baseline, install_peers, runnable

DRIVER_TIMEOUT = 900


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def above_zero(text):
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
    return float(text)


def server_url(text):
    if not text.startswith(("postgresql://", "postgres://")):
        raise argparse.ArgumentTypeError("the peers need a URL that starts with postgresql://")
    return text


def parse_arguments():
    names = [system.name for system in SYSTEMS]
    sizes = "\n".join(f"  {name:16}N {meaning}" for name, meaning in WORKLOADS.items())
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks",
        description=__doc__,
        epilog=f"workloads:\n{sizes}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    several = {"nargs": "+", "action": "extend", "metavar": "NAME"}
    add = parser.add_argument
    add("-w", "--workloads", choices=WORKLOADS, **several, help="default: all those below")
    add("-s", "--systems", choices=["dtpg", *names], **several, help="default: all of %(choices)s")
    add("--peers", action=argparse.BooleanOptionalAction, default=True, help="or dtpg alone")
    add("-r", "--rounds", type=positive, default=1, help="default: 1")
    add("-n", "--size", type=positive, metavar="N", help="default: each driver's own")
    add("--server-url", type=server_url, metavar="URL", help="of a role that may create databases")
    add("--delay", type=above_zero, metavar="MS", help="added to each round trip by a local proxy")
    add("--baseline", type=Path, metavar="CHECKOUT", help="another version of dtpg to measure too")
    add("--save", type=Path, metavar="FILE", help="also write the results as JSON, for the chart")
    parser.set_defaults(command=compare)
    commands = parser.add_subparsers(title="or, in place of the comparison")

    def command(name, function, purpose):
        found = commands.add_parser(name, help=purpose, description=purpose)
        found.set_defaults(command=function)
        return found.add_argument

    fraction = {"type": above_zero, "default": 1.0, "help": "of the full sizes; default: 1"}
    profile = {"action": "store_true", "help": "show the statements that read the most pages"}
    rounds = {"type": positive, "default": 3, "help": "for each median; default: 3"}
    add = command("wide", run_wide, "every feature through every interface, at two sizes")
    add("--features", choices=wide.FEATURES, **several, help="default: all of %(choices)s")
    add("--interfaces", choices=wide.INTERFACES, **several, help="default: all of %(choices)s")
    add("--fraction", **fraction)
    add("--profile", **profile)
    add = command("scale", run_scale, "routed on a large or crowded hub, and the database's costs")
    add("--conditions", choices=scale.CONDITIONS, **several, help="default: all of %(choices)s")
    add("--fraction", **fraction)
    add("--profile", **profile)
    add("-r", "--rounds", **rounds)
    add = command("soak", run_soak, "routed without a pause, with retention on")
    add("--minutes", type=positive, default=20, help="default: 20")
    add("--fraction", **fraction)
    add("-r", "--rounds", **rounds)
    add = command("batches", run_batches, "batch activities on a stand-in device and a real model")
    add("--devices", choices=batches.DEVICES, **several, help="default: all of %(choices)s")
    add("--fraction", **fraction)
    add = command("upgrade", run_upgrade, "how long migrating locks a large hub of release 0.1")
    add("--fraction", **fraction)
    add("--profile", **profile)
    add = command("cores", run_cores, "CPU-bound activities in processes, and the cost of a call")
    add("-r", "--rounds", **rounds)
    add = command("sealing", run_sealing, "the cost of encryption, and a large payload's memory")
    add("--parts", choices=sealing.PARTS, **several, help="default: all of %(choices)s")
    add("-r", "--rounds", **rounds)
    add = command("chart", draw_chart, "draw a saved run")
    add("results", type=Path, help="written by --save")
    add("svg", type=Path)

    arguments = parser.parse_args()
    if arguments.command is not compare and (
        arguments.server_url or arguments.delay or arguments.save
    ):
        parser.error("--server-url, --delay and --save are for the comparison only")
    return arguments


def chosen_systems(arguments, workloads):
    return [
        system
        for system in SYSTEMS
        if not arguments.systems or {system.name, system.name.split("-")[0]} & {*arguments.systems}
        if arguments.peers or not system.is_peer
        if system.drivers.keys() & workloads
    ]


def measure(url, system, workload, size):
    """The driver's result, or None if it failed."""
    command = system.command(workload) + ([str(size)] if size else [])
    with (
        new_database(url) as database_url,
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command,
            cwd=folder,
            env=environment(database_url, folder) | system.environment(),
            stdout=subprocess.PIPE,
            start_new_session=True,
        ) as driver,
    ):
        try:
            lines = driver.communicate(timeout=DRIVER_TIMEOUT)[0].splitlines()
        except subprocess.TimeoutExpired:
            print(f"No result after {DRIVER_TIMEOUT} s.", file=sys.stderr)
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGKILL)  # its workers and servers with it
    return json.loads(lines[-1]) if driver.returncode == 0 else None


def run(url, systems, workloads, rounds, size, save):
    server = describe_durable_server(url)
    results, failed = {}, []
    # The systems alternate, so that a slow spell of the machine falls on all of them.
    for number, workload, system in itertools.product(range(1, rounds + 1), workloads, systems):
        if workload not in system.drivers:
            continue
        result = measure(url, system, workload, size)
        outcome = describe(result) if result else "FAILED"
        print(f"round {number}  {workload:15} {system.name:11} {outcome}", flush=True)
        if result:
            results.setdefault(workload, {}).setdefault(system.name, []).append(result)
        else:
            failed.append(f"{system.name} on {workload} in round {number}")
    if results:
        print("\n" + report(systems, results, rounds, server), flush=True)
    if save:
        save.write_text(json.dumps({"server": server, "results": results}, indent=1) + "\n")
    if failed:
        raise SystemExit(f"\nFailed, and left out of the figures: {'; '.join(failed)}.")


def compare(arguments):
    workloads = list(dict.fromkeys(arguments.workloads or WORKLOADS))
    systems = list(runnable(chosen_systems(arguments, workloads)))
    if arguments.baseline:
        systems.append(baseline(arguments.baseline.absolute()))
    if not systems:
        raise SystemExit("None of the chosen systems can run the chosen workloads.")
    if any(system.is_peer for system in systems):
        install_peers()
    with contextlib.ExitStack() as stack:
        url = arguments.server_url or stack.enter_context(throwaway_server()).url
        if arguments.delay:
            url = stack.enter_context(delayed(url, arguments.delay))
        run(url, systems, workloads, arguments.rounds, arguments.size, arguments.save)


@contextlib.contextmanager
def own_server(profile=False):
    """Always a throwaway one, since its processes' CPU time is read."""
    for name in [name for name in os.environ if name.startswith("DTPG_")]:
        del os.environ[name]  # this process is the client, and uses the defaults too
    with throwaway_server(max_connections=200, **(PROFILING if profile else {})) as server:
        print(conditions([f"dtpg {version('dtpg')}"], describe_durable_server(server.url)))
        yield server


def run_wide(arguments):
    with own_server(arguments.profile) as server:
        features = arguments.features or wide.FEATURES
        interfaces = arguments.interfaces or wide.INTERFACES
        wide.wide(server, features, interfaces, arguments.fraction)


def run_scale(arguments):
    with own_server(arguments.profile) as server:
        chosen = arguments.conditions or scale.CONDITIONS
        scale.scale(server, chosen, arguments.rounds, arguments.fraction)


def run_soak(arguments):
    with own_server() as server:
        scale.soak(server, arguments.minutes, arguments.rounds, arguments.fraction)


def run_batches(arguments):
    with own_server() as server:
        batches.batches(server, arguments.devices or batches.DEVICES, arguments.fraction)


def run_upgrade(arguments):
    with own_server(arguments.profile) as server:
        upgrade.upgrade(server, arguments.fraction)


def run_cores(arguments):
    with own_server() as server:
        cores.cores(server, arguments.rounds)


def run_sealing(arguments):
    with own_server() as server:
        parts = arguments.parts or sealing.PARTS
        if "encryption" in parts:
            sealing.encryption(server, measure, arguments.rounds, arguments.size)
        if "memory" in parts:
            sealing.memory(server)


def draw_chart(arguments):
    arguments.svg.write_text(chart(arguments.results.read_text()))


def main():
    arguments = parse_arguments()
    arguments.command(arguments)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as after Ctrl-C
    try:
        main()
    except psycopg.Error as error:
        raise SystemExit(f"Cannot use the server: {error}") from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
