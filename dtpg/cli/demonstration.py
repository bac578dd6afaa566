"""`dtpg demo`: strict routing, shown with the three files of workers/ as real processes.

All that it reports is read back from the database.
"""

import logging
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, chdir, closing
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table

import dtpg
from dtpg.local import LocalServer
from dtpg.local.processes import ChildProcesses, forget_variables
from dtpg.model.errors import DtpgError
from dtpg.model.states import DeclaredFilter, WorkerInfo
from dtpg.resources import shipped_folder
from dtpg.settings import load_schema, load_settings
from dtpg.store.migrate import migrate

_ORDERS = [
    {"item": "kettle", "quantity": 1},
    {"item": "teapot", "quantity": 2},
    {"item": "cup", "quantity": 6},
]
_WORKERS = shipped_folder("workers")
_PATIENCE_SECONDS = 60.0

# Wide, so that no name is cut in two. The tables take only the room that they need.
_console = Console(width=200, markup=False, emoji=False, highlight=False)


class DemoError(DtpgError):
    """The demo did not see what it set out to show."""


def run_demo(database_url: str | None) -> None:
    """Run on a throwaway server or, under names of its own, in the given database."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The pool warns of the connection that Ctrl-C interrupts, which is no news to the user.
    logging.getLogger("psycopg").setLevel(logging.ERROR)
    started = time.monotonic()
    with ExitStack() as stack:
        if database_url is None:
            # libpq's variables too: PGHOSTADDR or PGSERVICE would redirect even an explicit URL.
            forget_variables("DATABASE_URL", "DTPG_", "PG")
            stack.enter_context(chdir(_WORKERS))  # Away from any .env.
            _heading("Starting a throwaway PostgreSQL")
            url, prefix = stack.enter_context(LocalServer()).url, ""
        else:
            schema = load_schema()
            forget_variables("DATABASE_URL", "DTPG_")
            os.environ["DTPG_SCHEMA"] = schema
            # Real workers there may host the same names. Neither side must get the other's work.
            url, prefix = load_settings(database_url).conninfo, "demo."
        migrate(url)
        client = stack.enter_context(dtpg.Client(url))
        fleet = stack.enter_context(closing(ChildProcesses()))
        _Demo(client, fleet, url, prefix).run()
    _heading(f"Done in {time.monotonic() - started:.1f} s. All that the demo started has stopped.")


@dataclass
class _Demo:
    """Starts the workers and the orders, and narrates what happens."""

    client: dtpg.Client
    fleet: ChildProcesses
    url: str
    prefix: str

    def run(self) -> None:
        _heading("1. Starting the orchestrator and the validator, but no shipper")
        self._start_workers("orchestrator", "validator")

        _heading(f"2. Starting {len(_ORDERS)} orders")
        batch = secrets.token_hex(2)
        orders = self.client.schedule_many(
            f"{self.prefix}OrderProcessingOrchestration",
            _ORDERS,
            instance_ids=[f"order-{batch}-{number + 1}" for number in range(len(_ORDERS))],
        )
        self._wait_until(lambda: self._await_shipper(orders), "the orders to reach ShipOrder")
        self._show_orders(orders)

        _heading("3. ShipOrder stays pending: no live worker hosts it, and no other may take it")
        self._show_backlog()

        _heading("4. Starting the shipper")
        self._start_workers("shipper")
        states = self.client.wait_for_many(orders, timeout=_PATIENCE_SECONDS)
        if any(state.runtime_status != dtpg.OrchestrationStatus.COMPLETED for state in states):
            self._show_orders(orders)
            raise DemoError("Not every order completed.")

        _heading("5. Every order has completed")
        self._show_orders(orders)

        _heading("6. Which process ran which step, from each order's history")
        self._show_steps(orders)

    def _start_workers(self, *names: str) -> None:
        environment = os.environ | {"DATABASE_URL": self.url, "ORDERS_PREFIX": self.prefix}
        files: dict[int | None, str] = {
            self.fleet.start(_WORKERS / f"{name}.py", environment, quiet=True): name
            for name in names
        }

        def connected() -> list[WorkerInfo]:
            # Another machine's worker can have the same pid, hence the name as well.
            return [
                row
                for row in self.client.workers()
                if row.live and row.name == f"{self.prefix}{files.get(row.pid)}"
            ]

        self._wait_until(lambda: len(connected()) == len(files), "the workers to connect")
        _table(
            ("worker", "pid", "file", "hosts only"),
            (
                (row.name, row.pid, f"workers/{files[row.pid]}.py", _hosted(row.filters))
                for row in sorted(connected(), key=lambda row: row.name)
            ),
        )

    def _await_shipper(self, orders: list[str]) -> bool:
        return all(
            any(
                isinstance(event, dtpg.TaskScheduledEvent) and event.name.endswith("ShipOrder")
                for event in self.client.get_orchestration_history(order)
            )
            for order in orders
        )

    def _show_orders(self, orders: list[str]) -> None:
        states = filter(None, map(self.client.get_orchestration_state, orders))
        _table(
            ("order", "status", "output"),
            (
                (state.instance_id, state.runtime_status.name.title(), state.get_output() or "")
                for state in states
            ),
        )

    def _show_backlog(self) -> None:
        _table(
            ("kind", "name", "pending", "running", "live workers"),
            (
                (row.kind, row.name, row.pending, row.running, row.live_workers)
                for row in self.client.backlog()
                if row.name.startswith(self.prefix)
            ),
        )

    def _show_steps(self, orders: list[str]) -> None:
        pids: dict[int | None, int | None] = {w.worker_id: w.pid for w in self.client.workers()}
        _table(
            ("order", "step", "worker", "pid"),
            (
                (order, step, worker, pids.get(worker_id))
                for order in orders
                for step, worker, worker_id in dict.fromkeys(self._steps(order))
            ),
        )

    def _steps(self, order: str) -> Iterator[tuple[str, str | None, int | None]]:
        scheduled = {}
        for event in self.client.get_orchestration_history(order):
            if isinstance(event, dtpg.OrchestratorStartedEvent):
                yield f"{self.prefix}OrderProcessingOrchestration", event.worker, event.worker_id
            elif isinstance(event, dtpg.TaskScheduledEvent):
                scheduled[event.event_id] = event.name
            elif isinstance(event, dtpg.TaskCompletedEvent):
                yield scheduled[event.task_scheduled_id], event.worker, event.worker_id

    def _wait_until(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not condition():
            if ended := self.fleet.ended():
                raise DemoError(f"workers/{ended[0].name} exited while waiting for {what}.")
            if time.monotonic() > deadline:
                raise DemoError(f"Gave up after {_PATIENCE_SECONDS:.0f} s of waiting for {what}.")
            time.sleep(0.05)


def _hosted(filters: Iterable[DeclaredFilter]) -> str:
    return ", ".join(each.name for each in filters)


def _heading(text: str) -> None:
    _console.print(text, style="bold")


def _table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for row in rows:
        table.add_row(*map(str, row))
    _console.print(table)
