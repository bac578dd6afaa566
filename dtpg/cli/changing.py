"""Makes one change to each of several things that the command line names."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import typer

from dtpg.cli.options import ExitCode, connected
from dtpg.model.errors import (
    DtpgError,
    OrchestrationAlreadyExistsError,
    OrchestrationStateError,
)

if TYPE_CHECKING:
    from dtpg import Client

Id = TypeVar("Id", str, int)


def change_each(
    ids: list[Id],
    database_url: str | None,
    done: str | None,
    change: Callable[["Client", Id], str | None],
) -> None:
    """Make a change, which may have its own words to say, to each. A refusal stops no other."""
    from dtpg.cli import output

    refusals = (LookupError, OrchestrationStateError, OrchestrationAlreadyExistsError)
    codes = []
    with connected(database_url) as client, output.progress("Working") as bar:
        for one in bar.track(dict.fromkeys(ids)):
            try:
                if words := change(client, one) or (done and f"{done} {one}."):
                    output.say(words)
            except DtpgError as error:
                if not isinstance(error, refusals):
                    raise
                output.note(f"Error: {error}")
                codes.append(ExitCode.of(error))
    if codes:
        raise typer.Exit(min(codes))
