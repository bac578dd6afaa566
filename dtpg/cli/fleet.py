"""`backlog`, `workers`, `entities` and `health`."""

import shlex
import socket
import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from dtpg.cli.options import AsJson, DatabaseUrl, ExitCode, connected
from dtpg.model.errors import DatabaseUnavailableError
from dtpg.model.labels import describe

if TYPE_CHECKING:
    from rich.console import RenderableType

    from dtpg import Client, RouteBacklog, WorkerInfo

_HEALTH_SECONDS = 3.0


def backlog(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Update until Ctrl-C.")] = False,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Show each route's waiting work and live workers."""
    from rich.live import Live

    from dtpg.cli import output

    def print_once(client: "Client") -> None:
        if as_json:
            output.print_json(client.backlog())
        else:
            output.show(_drawn_backlog(client))

    with connected(database_url) as client:
        if not watch:
            print_once(client)
            return
        is_redrawn = sys.stdout.isatty() and not as_json
        live = Live(console=output.console(), auto_refresh=False)
        try:
            while True:
                began = time.monotonic()
                if is_redrawn:
                    live.start()
                    live.update(_drawn_backlog(client), refresh=True)
                else:
                    print_once(client)
                # The counts are exact, so a huge backlog is counted less often.
                time.sleep(min(max(1.0, 10 * (time.monotonic() - began)), 30))
        except KeyboardInterrupt:
            return
        finally:
            live.stop()


def _drawn_backlog(client: "Client") -> "RenderableType":
    from rich.console import Group

    from dtpg.cli import output

    def hosts(route: "RouteBacklog") -> object:
        if route.live_workers:
            return f"{route.live_workers} live"
        seen = output.when(route.last_worker_seen_at)
        words = f"none, last {seen}" if seen else "none, ever"
        return output.cell(words, "bold red" if route.pending else "dim")

    routes = client.backlog()
    rows = [
        (
            route.kind,
            output.routed(route.name, route.version),
            f"{route.pending:,}" + (f" ({route.limited:,} limited)" if route.limited else ""),
            f"{route.running:,}" + (f" ({route.stuck:,} stuck)" if route.stuck else ""),
            output.age(route.oldest_pending_at),
            hosts(route),
        )
        for route in routes
    ]
    if not rows:
        return "No work is waiting, and no worker has ever connected."
    parts: list[RenderableType] = [
        output.table(("kind", "name", ">pending", ">running", ">oldest", "workers"), rows)
    ]
    unmet = [
        (
            output.routed(route.name, route.version),
            describe(one.require),
            f"{one.pending:,}",
            one.missing_label,
        )
        for route in routes
        for one in route.unmet_requirements
    ]
    if unmet:
        parts += ["", output.table(("name", "requires", ">pending", "no live host has"), unmet)]
    for finding in client.diagnose():
        if finding.kind is not None:
            parts += ["", output.explained(finding)]
    return Group(*parts)


def workers(as_json: AsJson = False, database_url: DatabaseUrl = None) -> None:
    """List the connected workers, and what each hosts."""
    from dtpg.cli import output

    def state_of(worker: "WorkerInfo") -> object:
        if not worker.live:
            return output.cell(f"silent {output.age(worker.last_seen_at)}", "red")
        if worker.unresponsive_since is not None:
            return output.cell(f"unresponsive {output.age(worker.unresponsive_since)}", "yellow")
        return output.cell(*(("live", "green") if worker.listening else ("polling", "yellow")))

    with connected(database_url) as client:
        found = client.workers()
    if as_json:
        output.print_json(found)
        return
    has_labels = any(worker.labels for worker in found)
    rows = [
        (
            f"{worker.name} (SDK)" if worker.sdk else worker.name,
            worker.worker_id,
            f"{worker.host}:{worker.pid}",
            state_of(worker),
            output.age(worker.started_at),
            f"{worker.running:,}" + (f" ({len(worker.stuck):,} stuck)" if worker.stuck else ""),
            ", ".join(
                [output.routed(one.name, ", ".join(one.versions)) for one in worker.filters]
                + ([] if worker.filtered else ["any undeclared name"])
            ),
            *([describe(worker.labels)] if has_labels else []),
        )
        for worker in found
    ]
    headings = ["worker", ">id", "process", "state", ">up", ">running", "hosts"]
    headings += ["labels"] * has_labels
    output.show_table(headings, rows, "No worker is connected.")


def entities(
    prefix: Annotated[
        str | None, typer.Argument(metavar="[PREFIX]", help="The beginning of @name@key.")
    ] = None,
    limit: Annotated[int, typer.Option(min=0, help="At most this many; 0 for all.")] = 50,
    after: Annotated[str | None, typer.Option(metavar="ID", help="Go on after this one.")] = None,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    """List entities in id order, with their state."""
    from dtpg.cli import output
    from dtpg.client.browsing import entity_prefix
    from dtpg.client.searching import entities_after
    from dtpg.client.states import checked_prefix
    from dtpg.model.entities import EntityInstanceId

    search = entities_after(
        entity_prefix(checked_prefix(prefix)),
        str(EntityInstanceId.parse(after)) if after else "",
        limit=limit + 1 if limit else None,
        with_payloads=as_json,
    )
    with connected(database_url) as client:
        found = client.run(search)
    shown = found[: limit or None]
    if as_json:
        output.print_json(
            [
                {
                    "entity_id": entity.entity_id,
                    "state": output.embedded(entity.state.text if entity.state else None),
                    "last_modified": entity.updated_at,
                    "locked_by": entity.locked_by,
                    "backlog": entity.backlog,
                }
                for entity in shown
            ]
        )
    else:
        rows = [
            (
                entity.entity_id,
                output.shortened(output.readable(entity.state.text) if entity.state else None, 60),
                output.when(entity.updated_at),
                entity.backlog,
                entity.locked_by,
            )
            for entity in shown
        ]
        headings = ("entity", "state", "modified", ">backlog", "locked by")
        output.show_table(headings, rows, "No entity matches.")
    if len(found) > len(shown):
        output.note(f"There are more: add --after {shlex.quote(shown[-1].entity_id)}")


def health(
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="The worker's name; by default any.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="By default this one.")] = None,
    any_host: Annotated[bool, typer.Option("--any-host", help="Wherever it runs.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail if it is degraded.")] = False,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Check that a worker has a live heartbeat."""
    from dtpg.cli import output
    from dtpg.model.limits import checked_name
    from dtpg.settings import load_settings
    from dtpg.store.monitoring import worker_health
    from dtpg.store.session import Session

    name = name and checked_name("worker name", name)
    host = None if any_host else checked_name("host", host or socket.gethostname())
    subject = ("worker" if name is None else f'worker "{name}"') + (f" on {host}" if host else "")
    settings = load_settings(database_url)
    try:
        with Session(settings.conninfo, settings.hub_schema, "dtpg health", _HEALTH_SECONDS) as hub:
            live, polling = worker_health(hub, name, host)
    except DatabaseUnavailableError as error:
        status, detail = "unhealthy", str(error)
    else:
        if not live:
            status, detail = "unhealthy", f"No {subject} has a live heartbeat."
        elif polling:
            status, detail = "degraded", f"A {subject} gets no notifications, and polls."
        else:
            status, detail = "healthy", f"A {subject} has a live heartbeat."
    if as_json:
        output.print_json({"status": status, "detail": detail})
    else:
        output.say(f"{status}: {detail}")
    if status == "unhealthy" or (strict and status == "degraded"):
        raise typer.Exit(ExitCode.PROBLEM)
