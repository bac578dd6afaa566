"""One chaos run, on a server of its own. The seed fixes the load and the order of the faults."""

import os
import random
import threading
import time
import traceback
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from unittest import mock

import dtpg
from dtpg.local import LocalServer
from dtpg.store.connect import connect
from tests.faults.chaos import checker, ledger, policies, sealing, tenants
from tests.faults.chaos.faults import Faults
from tests.faults.chaos.load import Load
from tests.faults.chaos.scenarios import Expected, Scenarios
from tests.support.postgres import SERVER_SETTINGS, apply_source
from tests.support.proxy import Proxy


@dataclass
class Report:
    workflows: int = 0
    faults: dict = field(default_factory=dict)
    memory: list = field(default_factory=list)
    """After each fault, the megabytes of the workers that are never killed."""
    expected: Expected = field(default_factory=Expected)
    problems: list = field(default_factory=list)


def run(
    folder,
    *,
    seed,
    seconds,
    workflows=0,
    faults=0,
    bin_dir=None,
    sabotage=None,
    only=None,
    patience=90,
    has_scenarios=True,
    is_sealed=False,
    examine=lambda db, report: None,
):
    """Go on until that long, that many workflows and that many faults have all been reached.

    `examine` is called after the checker, while the server is still there. With `is_sealed`,
    payloads are encrypted and large ones are stored.
    """
    (folder / ledger.FILE).write_text("")
    report, is_over = Report(), threading.Event()
    with ExitStack() as cleanup:
        if is_sealed:
            cleanup.enter_context(mock.patch.dict(os.environ, sealing.settings(folder)))
        # A crash here kills the server and not the machine, so it loses the same without fsync.
        server = cleanup.enter_context(LocalServer(bin_dir=bin_dir, settings=SERVER_SETTINGS))
        apply_source(server.url)
        policies.set_up(server.url)
        tenants.set_up(server.url)
        if sabotage is not None:
            with connect(server.url) as db:
                sabotage(db)
        proxy = cleanup.enter_context(closing(Proxy(server.url)))
        fleet = cleanup.enter_context(closing(Faults(server, proxy, folder, random.Random(seed))))
        load = Load(cleanup.enter_context(dtpg.Client(proxy.url)), random.Random(seed), patience)
        client = cleanup.enter_context(dtpg.Client(server.url))
        proxied = cleanup.enter_context(dtpg.Client(proxy.url))
        scenarios = Scenarios(proxied, client, proxy, fleet, folder, seed, patience)

        def strike():
            pauses = random.Random(seed)
            try:
                while not is_over.wait(pauses.uniform(0.3, 2.0)):
                    fleet.strike(only)
                    report.memory.append(fleet.memory())
            except Exception as error:
                report.problems.append(f"a fault could not be made: {error!r}")

        striking = threading.Thread(target=strike)
        ends = time.monotonic() + seconds
        try:
            if has_scenarios:
                scenarios.start()
            load.step()
            striking.start()
            while striking.is_alive() and (
                time.monotonic() < ends
                or len(load.started) < workflows
                or fleet.struck.total() < faults
            ):
                load.step()
            is_over.set()
            scenarios.stop()
            striking.join()
            policies.end_schedule(server.url)
            load.finish()
        except (TimeoutError, dtpg.DtpgError) as error:
            report.problems.append(f"a client's call failed: {error!r}")
            traceback.print_exc()
        finally:
            is_over.set()
            if striking.is_alive():
                striking.join()
            scenarios.join()

        db = cleanup.enter_context(connect(server.url))
        settled_by = time.monotonic() + patience
        while not (report.problems or checker.is_quiet(db)) and time.monotonic() < settled_by:
            time.sleep(0.1)
        server_log = (server.folder / "server.log").read_text()
        (folder / "server.log").write_text(server_log)
        report.expected = scenarios.expected
        if is_sealed:
            cleanup.enter_context(sealing.open_payloads(db, server.url))
            report.problems += sealing.broken_promises(db, client, folder)
        report.problems += scenarios.problems + checker.broken_promises(
            db, client, load, report.expected, ledger.read(folder), server_log
        )
        report.problems += [f"a worker ended: {role}" for role in fleet.exited]
        report.workflows, report.faults = len(load.started), dict(fleet.struck)
        examine(db, report)
    return report
