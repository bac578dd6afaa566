"""`demo`, `migrate`, `worker`, `dashboard` and `keygen`."""

import logging
from collections.abc import Callable
from typing import Annotated, Literal

import typer

from dtpg.cli.options import DatabaseUrl, Labels, Target
from dtpg.model.errors import ConfigurationError


def demo(
    database_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Migrate this database and run there, under names that begin with 'demo.'.",
        ),
    ] = None,
) -> None:
    """Run orders across three worker processes.

    It starts a throwaway PostgreSQL and ignores every configured URL.
    """
    from dtpg.cli.demonstration import run_demo

    run_demo(database_url)


def migrate(
    database_url: DatabaseUrl = None,
    sql: Annotated[
        bool, typer.Option("--sql", help="Print the SQL, and connect to nothing.")
    ] = False,
) -> None:
    """Create or upgrade the hub's schema."""
    from dtpg.settings import load_schema, load_settings
    from dtpg.store import migrate as migrations

    if sql:
        typer.echo(migrations.migration_sql(), nl=False)
    elif migrations.migrate(load_settings(database_url).conninfo):
        typer.echo(f"Migrated the {load_schema()} schema to this release.")
    else:
        typer.echo(f"The {load_schema()} schema was already up to date.")


def worker(
    target: Target,
    label: Labels = None,
    idle_timeout: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="Exit after this long without work."),
    ] = None,
    max_runtime: Annotated[
        float | None,
        typer.Option(min=0, metavar="SECONDS", help="Stop claiming after this long, then exit."),
    ] = None,
    max_processes: Annotated[
        int | None,
        typer.Option(min=1, metavar="COUNT", help="Child processes for process=True activities."),
    ] = None,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        typer.Option(case_sensitive=False, help="Unless TARGET sets up logging itself."),
    ] = "info",
) -> None:
    """Run a worker until SIGTERM or Ctrl-C."""
    from dtpg.cli.target import load_worker
    from dtpg.worker.worker import set_max_processes

    found = load_worker(target, label)
    if max_processes is not None:
        set_max_processes(found, max_processes)
    log_to_terminal(log_level)
    found.run(idle_timeout=idle_timeout, max_runtime=max_runtime)


def log_to_terminal(level: str) -> None:
    """Call it after a target's import, so that the target's own logging set-up wins."""
    logging.basicConfig(
        level=level.upper(), format="%(asctime)s %(levelname)s %(name)s: %(message)s"
    )


def dashboard(
    host: Annotated[
        str, typer.Option(help="Any but a loopback address needs DTPG_DASHBOARD_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Where to listen.")] = 8082,
    read_only: Annotated[bool, typer.Option("--read-only", help="Allow no change.")] = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Serve the dashboard and the Prometheus metrics."""
    dashboard_server()(database_url, host=host, port=port, read_only=read_only)


def dashboard_server() -> Callable[..., None]:
    try:
        from dtpg.dashboard import serve
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"The dashboard needs {error.name}. Install dtpg with its `dashboard` extra: "
            'pip install "dtpg[dashboard]"'
        ) from None
    return serve


def keygen() -> None:
    """Print a new key for DTPG_ENCRYPTION_KEYS."""
    from dtpg.sealing.keys import new_key

    typer.echo(new_key())
