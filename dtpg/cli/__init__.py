"""The `dtpg` command. Each command imports what it needs when it runs, so `--help` is quick."""

from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from dtpg.cli import (
    bursts,
    checking,
    dead_letters,
    dev,
    fleet,
    gateway,
    instances,
    keda,
    managing,
    policies,
    schema_option,
    sending,
    serving,
    tenants,
)
from dtpg.cli.options import ExitCode
from dtpg.model.errors import DtpgError


class _Commands(TyperGroup):
    """The top-level group, which adds what all commands share."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        schema_option.add_to_commands(self)

    def invoke(self, ctx: Any) -> Any:
        """Show dtpg's own errors without a traceback."""
        try:
            return super().invoke(ctx)
        except DtpgError as error:
            from dtpg.cli.output import paragraph

            typer.echo(paragraph(f"Error: {error}").plain, err=True)
            raise typer.Exit(ExitCode.of(error)) from None


app = typer.Typer(
    name="dtpg",
    cls=_Commands,
    help="Durable workflows in Python, with Postgres as the only scheduler.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    # A fault in a user's module gets Python's own traceback, which shows no local variables.
    pretty_exceptions_enable=False,
)


def main() -> None:
    app(prog_name="dtpg")


def _print_version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        typer.echo(f"dtpg {version('dtpg')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


app.command()(serving.demo)
app.command()(dev.dev)
app.command()(serving.migrate)
app.command()(serving.worker)
app.command()(serving.dashboard)
app.command()(gateway.gateway)
app.command()(sending.start)
app.command("raise")(sending.raise_event)
app.command()(sending.signal)
app.command("raise-or-start")(bursts.raise_or_start)
app.command()(bursts.debounce)
app.command("list")(instances.list_instances)
app.command()(instances.show)
app.command()(managing.cancel)
app.command()(managing.terminate)
app.command()(managing.suspend)
app.command()(managing.resume)
app.command()(managing.rewind)
app.command()(managing.restart)
app.command()(managing.purge)
app.command()(fleet.backlog)
app.command()(fleet.workers)
app.command()(fleet.entities)
app.command()(fleet.health)
app.command()(checking.doctor)
app.command()(checking.replay)
app.command()(keda.keda)
app.command()(serving.keygen)
app.add_typer(policies.schedules, name="schedules")
app.add_typer(policies.limits, name="limits")
app.add_typer(tenants.app, name="tenants")
app.add_typer(policies.retention, name="retention")
app.add_typer(dead_letters.app, name="dead-letters")
