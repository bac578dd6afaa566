"""What several commands take, and how they end."""

import enum
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from dtpg.model.errors import ConfigurationError, DtpgError

if TYPE_CHECKING:
    from dtpg import OrchestrationState, OrchestrationStatus
    from dtpg.client.admin import AdminClient

_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(s|min|m|h|d|w)")


class ExitCode(enum.IntEnum):
    """2 is a wrong command line."""

    PROBLEM = 1
    NOT_FOUND = 3
    NOT_COMPLETED = 4
    TIMED_OUT = 5

    @staticmethod
    def of(error: DtpgError) -> "ExitCode":
        return ExitCode.NOT_FOUND if isinstance(error, LookupError) else ExitCode.PROBLEM


class Status(enum.StrEnum):
    """`OrchestrationStatus` as a choice on the command line, with no slow import."""

    PENDING = enum.auto()
    RUNNING = enum.auto()
    SUSPENDED = enum.auto()
    COMPLETED = enum.auto()
    FAILED = enum.auto()
    TERMINATED = enum.auto()

    def public(self) -> "OrchestrationStatus":
        from dtpg import OrchestrationStatus

        return OrchestrationStatus[self.name]


def status_of(state: "OrchestrationState") -> str:
    return state.runtime_status.name.lower()


def duration(text: str) -> timedelta:
    found = _DURATION.fullmatch(text.strip())
    if found is None:
        raise typer.BadParameter(f"{text!r} is no duration. Write it as 90s, 15m, 12h or 30d.")
    seconds = float(found[1]) * _UNITS[found[2]]
    if seconds > 1000 * 365 * _UNITS["d"]:
        raise typer.BadParameter(f"{text!r} is more than a thousand years.")
    return timedelta(seconds=seconds)


def exactly(span: timedelta) -> str:
    """Return a duration as `duration` reads it."""
    seconds = span.total_seconds()
    unit = next((unit for unit in "dhm" if seconds and not seconds % _UNITS[unit]), "s")
    return f"{seconds / _UNITS[unit]:.12g}{unit}"


def moment(text: str) -> datetime:
    try:
        parsed = datetime.fromisoformat(text.strip())
    except ValueError:
        parsed = None
    if parsed is None or parsed.tzinfo is None:
        raise typer.BadParameter(
            f"{text!r} is no time with a zone. Write it as 2030-01-31T09:00Z or "
            "2030-01-31T09:00+01:00."
        )
    return parsed


def ago(span: timedelta | None) -> datetime | None:
    return None if span is None else datetime.now(UTC) - span


def tags_from(pairs: list[str] | None) -> dict[str, str] | None:
    if malformed := [pair for pair in pairs or () if "=" not in pair]:
        raise typer.BadParameter(f"Write the tag {malformed[0]!r} as NAME=VALUE.")
    return dict(pair.split("=", 1) for pair in pairs) if pairs else None


DatabaseUrl = Annotated[
    str | None, typer.Option(metavar="URL", help="Use this in place of DATABASE_URL.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
InstanceId = Annotated[str, typer.Argument(metavar="ID", help="An instance's id.")]
InstanceIds = Annotated[list[str], typer.Argument(metavar="ID...", help="Instance ids.")]
Tags = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="May be repeated.")]
Labels = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="A worker's label. May be repeated.")
]
Required = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE",
        help="A label that its workers need. Repeat a name to allow several values.",
    ),
]
Tenant = Annotated[str | None, typer.Option(metavar="NAME", help="The tenant.")]
Statuses = Annotated[
    list[Status] | None, typer.Option(case_sensitive=False, help="May be repeated.")
]
Target = Annotated[
    str, typer.Argument(metavar="TARGET", help="A module, module:attribute, or a file's path.")
]


@contextmanager
def connected(database_url: str | None, schema: str | None = None) -> Iterator["AdminClient"]:
    """Give a client. It would retry a server that is not there, and a person wants to know now."""
    from dtpg.client.admin import AdminClient
    from dtpg.settings import load_settings
    from dtpg.store.session import Session

    settings = load_settings(database_url, schema=schema)
    Session(settings.conninfo, settings.hub_schema, "dtpg command", settings.call_timeout).close()
    with AdminClient(database_url, schema=settings.hub_schema) as client:
        yield client


def confirm(question: str, yes: bool) -> None:
    try:
        is_confirmed = yes or typer.confirm(question, err=True)
    except typer.Abort:
        typer.echo(err=True)
        is_confirmed = False
    if not is_confirmed:
        raise ConfigurationError("Nothing was changed. To go ahead unasked, add --yes.")


def is_listing(context: typer.Context, as_json: bool, database_url: str | None) -> bool:
    # Ignoring the URL would send the subcommand to another database.
    if context.invoked_subcommand is not None and (as_json or database_url is not None):
        raise typer.BadParameter(f"Put the options after `{context.invoked_subcommand}`.")
    return context.invoked_subcommand is None
