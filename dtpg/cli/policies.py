"""`limits`, `schedules` and `retention`. Without a subcommand, each shows what is set."""

from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from dtpg.cli.managing import ENDED
from dtpg.cli.options import (
    AsJson,
    DatabaseUrl,
    Required,
    Statuses,
    Tags,
    Tenant,
    Yes,
    confirm,
    connected,
    duration,
    exactly,
    is_listing,
    moment,
    tags_from,
)
from dtpg.cli.sending import File, Input, Priority, Version, connected_to_send
from dtpg.model.errors import InvalidArgumentError, ScheduleNotFoundError
from dtpg.model.filters import Kind
from dtpg.model.hubs import name_hub
from dtpg.model.labels import parse_requirement

if TYPE_CHECKING:
    from dtpg import Limit
    from dtpg.client.admin import AdminClient

limits = typer.Typer(invoke_without_command=True)
schedules = typer.Typer(invoke_without_command=True)
retention = typer.Typer(invoke_without_command=True)

LimitKind = Annotated[
    Kind, typer.Argument(metavar="KIND", help="orchestration, activity or entity.")
]
LimitName = Annotated[str, typer.Argument(metavar="NAME", help="The name that work is routed by.")]
EachTenant = Annotated[bool, typer.Option("--each-tenant", help="The default for each tenant.")]
OwnTenant = Annotated[
    str | None, typer.Option(metavar="NAME", help="This tenant's own, instead of the default.")
]
ScheduleId = Annotated[str, typer.Argument(metavar="ID", help="The schedule's id.")]


def _warn_if_never_hosted(client: "AdminClient", kind: Kind, name: str) -> None:
    """With a misspelled name a limit holds nothing back, and a schedule's runs only wait."""
    from difflib import get_close_matches

    from dtpg.cli import output
    from dtpg.client.browsing import routing_map
    from dtpg.model.entities import entity_name

    routes = client.run(routing_map()).routes
    hosted = {route.name for route in routes if route.kind == kind and route.hosts}
    if (entity_name(name) if kind == "entity" else name) not in hosted:
        guess = "".join(f' Did you mean "{near}"?' for near in get_close_matches(name, hosted, 1))
        output.note(f'Warning: No worker has declared {kind} "{name}".{guess}')


@limits.callback()
def list_limits(
    context: typer.Context, as_json: AsJson = False, database_url: DatabaseUrl = None
) -> None:
    """Show or set limits that hold across all workers."""
    from dtpg.cli import output

    if not is_listing(context, as_json, database_url):
        return
    with connected(database_url) as client:
        found = client.limits()
    if as_json:
        output.print_json(found)
        return
    has_tenants = any(one.per_tenant for one in found)
    rows = [
        (
            one.kind,
            one.name,
            *([_tenant_cell(one)] if has_tenants else []),
            one.concurrency,
            one.in_use,
            one.rate and f"{one.rate:,} in {exactly(one.per)}",
        )
        for one in found
    ]
    headings = ["kind", "name", *["tenant"] * has_tenants, ">concurrency", ">in use", "rate"]
    output.show_table(headings, rows, "No limit is set.")


def _tenant_cell(limit: "Limit") -> str:
    if not limit.per_tenant:
        return "(all together)"
    return "(each)" if limit.tenant is None else limit.tenant or "(none)"


def _subject(kind: Kind, name: str, each_tenant: bool, tenant: str | None) -> str:
    if each_tenant and tenant is not None:
        raise typer.BadParameter("Give --each-tenant or --tenant, not both.")
    subject = f'{kind} "{name}"'
    if each_tenant:
        return f"{subject} for each tenant"
    return subject if tenant is None else f'{subject} for tenant "{tenant}"'


@limits.command("set")
def set_limit(
    kind: LimitKind,
    name: LimitName,
    concurrency: Annotated[
        int | None, typer.Option(min=0, help="At most this many at once; 0 pauses the name.")
    ] = None,
    rate: Annotated[int | None, typer.Option(min=1, help="At most this many in --per.")] = None,
    per: Annotated[
        timedelta | None, typer.Option(parser=duration, metavar="DURATION", help="By default 1s.")
    ] = None,
    each_tenant: EachTenant = False,
    tenant: OwnTenant = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Limit a name or its tenants, replacing the earlier limit."""
    from dtpg.cli import output

    if concurrency is None and rate is None:
        raise typer.BadParameter("Give --concurrency or --rate.")
    if per is not None and rate is None:
        raise typer.BadParameter("--per is the window of --rate. Give both, or leave it out.")
    window = timedelta(seconds=1) if per is None else per
    subject = _subject(kind, name, each_tenant, tenant)
    with connected(database_url) as client:
        if each_tenant or tenant is not None:
            client.set_tenant_limit(
                kind, name, tenant=tenant, concurrency=concurrency, rate=rate, per=window
            )
        else:
            client.set_limit(kind, name, concurrency=concurrency, rate=rate, per=window)
        _warn_if_never_hosted(client, kind, name)
    output.say(f"Limited {subject}.")


@limits.command("remove")
def remove_limit(
    kind: LimitKind,
    name: LimitName,
    each_tenant: EachTenant = False,
    tenant: OwnTenant = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Lift the limit of a name or of its tenants."""
    from dtpg.cli import output

    subject = _subject(kind, name, each_tenant, tenant)
    with connected(database_url) as client:
        before = len(client.limits())
        if each_tenant or tenant is not None:
            client.remove_tenant_limit(kind, name, tenant=tenant)
        else:
            client.remove_limit(kind, name)
        if len(client.limits()) == before:
            raise InvalidArgumentError(f"The {subject} has no limit. See `dtpg limits`.")
    output.say(f"Lifted the limit of {subject}.")


@schedules.callback()
def list_schedules(
    context: typer.Context, as_json: AsJson = False, database_url: DatabaseUrl = None
) -> None:
    """Show or change schedules."""
    from dataclasses import asdict

    from dtpg.cli import output

    if not is_listing(context, as_json, database_url):
        return
    with connected(database_url) as client:
        found = client.schedules()
    if as_json:
        documents = [asdict(one) for one in found]
        for document in documents:
            document["input"] = output.embedded(document.pop("serialized_input"))
        output.print_json(documents)
        return
    rows = [
        (
            one.schedule_id,
            output.routed(one.name, one.version),
            f"every {exactly(one.interval)}" if one.interval else f"{one.cron} {one.timezone}",
            "paused" if one.paused else output.when(one.next_run_at) or "never",
            output.when(one.last_run_at),
        )
        for one in found
    ]
    output.show_table(("id", "starts", "timing", "next", "last"), rows, "There is no schedule.")


@schedules.command("create")
def create_schedule(
    schedule_id: ScheduleId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The orchestration to start.")],
    cron: Annotated[str | None, typer.Option(help="Such as '0 3 * * *'.")] = None,
    interval: Annotated[
        timedelta | None, typer.Option(parser=duration, metavar="DURATION", help="Such as 15m.")
    ] = None,
    timezone: Annotated[str, typer.Option(help="That of --cron.")] = "UTC",
    input: Input = None,
    file: File = None,
    overlap: Annotated[
        Literal["skip", "allow", "terminate"], typer.Option(help="If the last run is still live.")
    ] = "skip",
    catch_up: Annotated[
        Literal["latest", "all", "none"], typer.Option(help="Which missed ticks to make up for.")
    ] = "latest",
    start_at: Annotated[
        datetime | None, typer.Option(parser=moment, metavar="TIME", help="No tick before this.")
    ] = None,
    end_at: Annotated[
        datetime | None, typer.Option(parser=moment, metavar="TIME", help="No tick after this.")
    ] = None,
    version: Version = None,
    priority: Priority = None,
    require: Required = None,
    tenant: Tenant = None,
    tag: Tags = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Create a schedule, or update the one of that id."""
    from dtpg.cli import inputs, output

    if (cron is None) == (interval is None):
        raise typer.BadParameter("Give either --cron or --interval.")
    payload = inputs.one_payload(input, file)
    with connected_to_send(database_url) as client:
        client.create_schedule(
            schedule_id,
            name,
            cron=cron,
            interval=interval,
            timezone=timezone,
            input=payload,
            overlap=overlap,
            catch_up=catch_up,
            start_at=start_at,
            end_at=end_at,
            version=version,
            priority=priority,
            tags=tags_from(tag),
            require=parse_requirement(require or ()),
            tenant=tenant,
        )
        _warn_if_never_hosted(client, "orchestration", name)
        due = next(one.next_run_at for one in client.schedules() if one.schedule_id == schedule_id)
    upcoming = f"Its next tick is at {output.stamp(due)}." if due else "No tick is coming."
    output.say(f"Scheduled {schedule_id}. {upcoming}")


@schedules.command("pause")
def pause_schedule(schedule_id: ScheduleId, database_url: DatabaseUrl = None) -> None:
    """Start nothing more until it is resumed."""
    from dtpg.cli import output

    with connected(database_url) as client:
        client.pause_schedule(schedule_id)
    output.say(f"Paused {schedule_id}.")


@schedules.command("resume")
def resume_schedule(schedule_id: ScheduleId, database_url: DatabaseUrl = None) -> None:
    """Go on from the next tick."""
    from dtpg.cli import output

    with connected(database_url) as client:
        client.resume_schedule(schedule_id)
    output.say(f"Resumed {schedule_id}.")


@schedules.command("trigger")
def trigger_schedule(schedule_id: ScheduleId, database_url: DatabaseUrl = None) -> None:
    """Start a run now, and print its id."""
    from dtpg.cli import output

    with connected(database_url) as client:
        output.say(client.trigger_schedule(schedule_id))


@schedules.command("delete")
def delete_schedule(schedule_id: ScheduleId, database_url: DatabaseUrl = None) -> None:
    """Delete a schedule. Its runs go on."""
    from dtpg.cli import output

    with connected(database_url) as client:
        if schedule_id not in {one.schedule_id for one in client.schedules()}:
            missing = ScheduleNotFoundError(f'No schedule has the id "{schedule_id}".')
            raise name_hub(missing, client.schema)
        client.delete_schedule(schedule_id)
    output.say(f"Deleted {schedule_id}.")


@retention.callback()
def show_retention(
    context: typer.Context, as_json: AsJson = False, database_url: DatabaseUrl = None
) -> None:
    """Show or set how long ended instances are kept."""
    from dtpg.cli import output

    if not is_listing(context, as_json, database_url):
        return
    with connected(database_url) as client:
        found = client.retention()
    ages = {status.value: found.get(status.public()) for status in ENDED}
    if as_json:
        output.print_json(ages)
    else:
        rows = [(name, "ever" if age is None else exactly(age)) for name, age in ages.items()]
        output.show(output.table(("status", "kept for"), rows))


@retention.command("set")
def set_retention(
    age: Annotated[timedelta, typer.Argument(parser=duration, metavar="AGE", help="Such as 30d.")],
    status: Statuses = None,
    yes: Yes = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Have workers delete instances that ended this long ago."""
    from dtpg.cli import output

    what = f"every {' or '.join(status or ['ended'])} instance {exactly(age)} after its end"
    with connected(database_url) as client:
        confirm(f"Delete {what}, old ones too?", yes)
        client.set_retention(age, status=[found.public() for found in status or ENDED])
    output.say(f"Workers will delete {what}.")


@retention.command("off")
def keep_for_ever(status: Statuses = None, database_url: DatabaseUrl = None) -> None:
    """Keep instances until they are purged."""
    from dtpg.cli import output

    with connected(database_url) as client:
        client.set_retention(None, status=[found.public() for found in status or ENDED])
    output.say(f"Every {' or '.join(status or ['ended'])} instance is kept.")
