"""`raise-or-start` and `debounce`."""

from datetime import timedelta
from typing import Annotated

import typer

from dtpg.cli.options import (
    AsJson,
    DatabaseUrl,
    InstanceId,
    Required,
    Tags,
    Tenant,
    duration,
    tags_from,
)
from dtpg.cli.sending import (
    File,
    Input,
    Key,
    Priority,
    Version,
    connected_to_send,
    warn_if_unhosted,
)
from dtpg.model.labels import parse_requirement

Name = Annotated[str, typer.Argument(metavar="NAME", help="The orchestration's name.")]


def raise_or_start(
    name: Name,
    instance_id: InstanceId,
    event: Annotated[str, typer.Argument(metavar="EVENT", help="The event's name.")],
    data: Annotated[str | None, typer.Option(metavar="JSON", help="The event's payload.")] = None,
    file: File = None,
    input: Annotated[
        str | None, typer.Option(metavar="JSON", help="The input, if an instance is started.")
    ] = None,
    idempotency_key: Key = None,
    version: Version = None,
    priority: Priority = None,
    require: Required = None,
    tenant: Tenant = None,
    tag: Tags = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Raise an event, and start its instance if none is live."""
    from dtpg.cli import inputs, output

    event_data, start_input = inputs.one_payload(data, file), inputs.one_payload(input, None)
    with connected_to_send(database_url) as client:
        client.raise_or_start(
            name,
            instance_id,
            event,
            data=event_data,
            input=start_input,
            idempotency_key=idempotency_key,
            tags=tags_from(tag),
            require=parse_requirement(require or ()),
            tenant=tenant,
            version=version,
            priority=priority,
        )
        output.say(f'Raised "{event}" to {instance_id}.')
        warn_if_unhosted(client, "orchestration", name, parse_requirement(require or ()) or {})


def debounce(
    name: Name,
    key: Annotated[str, typer.Argument(metavar="KEY", help="Calls with one key start once.")],
    wait: Annotated[
        timedelta,
        typer.Option(parser=duration, metavar="DURATION", help="How long the calls must pause."),
    ],
    max_wait: Annotated[
        timedelta | None,
        typer.Option(parser=duration, metavar="DURATION", help="At most this after the first."),
    ] = None,
    input: Input = None,
    file: File = None,
    version: Version = None,
    priority: Priority = None,
    require: Required = None,
    tenant: Tenant = None,
    tag: Tags = None,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Start once for a burst of calls, and print the id."""
    from dtpg.cli import inputs, output

    start_input = inputs.one_payload(input, file)
    with connected_to_send(database_url) as client:
        instance_id = client.debounce(
            name,
            key,
            input=start_input,
            wait=wait,
            max_wait=max_wait,
            tags=tags_from(tag),
            require=parse_requirement(require or ()),
            tenant=tenant,
            version=version,
            priority=priority,
        )
    if as_json:
        output.print_json({"instance_id": instance_id})
    else:
        typer.echo(output.visible(instance_id))
