"""`--schema`, which every command takes.

It sets DTPG_SCHEMA while the command runs, so that it also reaches the clients that a worker's own
code makes, and the processes that the command starts.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Annotated, Any

import typer

from dtpg.model.errors import ConfigurationError
from dtpg.model.hubs import checked_schema

given: ContextVar[str | None] = ContextVar("schema", default=None)


def add_to_commands(group: Any) -> None:
    """Give the option to the group, and to each command under it."""
    template = typer.Typer(add_completion=False)
    template.command()(_command_with_option)
    [option] = typer.main.get_command(template).params
    commands = [group]
    for command in commands:
        command.params.append(option)
        commands += getattr(command, "commands", {}).values()


def _choose(context: typer.Context, schema: str | None) -> None:
    if schema is not None:
        try:
            context.with_resource(_chosen(checked_schema(schema)))
        except ConfigurationError as error:
            raise typer.BadParameter(str(error)) from None


def _command_with_option(
    schema: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            callback=_choose,
            expose_value=False,
            help="Use the hub in this schema, in place of DTPG_SCHEMA or dtpg.",
        ),
    ] = None,
) -> None:
    pass


@contextmanager
def _chosen(schema: str) -> Iterator[None]:
    configured, token = os.environ.get("DTPG_SCHEMA"), given.set(schema)
    os.environ["DTPG_SCHEMA"] = schema
    try:
        yield
    finally:
        given.reset(token)
        os.environ.pop("DTPG_SCHEMA", None)
        if configured is not None:
            os.environ["DTPG_SCHEMA"] = configured
