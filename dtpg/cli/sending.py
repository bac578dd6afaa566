"""`start`, `raise` and `signal`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from dtpg.cli.options import (
    AsJson,
    DatabaseUrl,
    ExitCode,
    InstanceId,
    Required,
    Tags,
    Tenant,
    connected,
    duration,
    moment,
    status_of,
    tags_from,
)
from dtpg.model.errors import InvalidArgumentError
from dtpg.model.labels import Requirement, parse_requirement

if TYPE_CHECKING:
    from dtpg import Client, OrchestrationState
    from dtpg.client.admin import AdminClient

Input = Annotated[
    str | None, typer.Option("--input", "--data", "-i", metavar="JSON", help="The payload.")
]
File = Annotated[
    str | None,
    typer.Option("--file", "-f", metavar="PATH", help="Read the payload; - is standard input."),
]
At = Annotated[
    datetime | None, typer.Option(parser=moment, metavar="TIME", help="Not before this time.")
]
Version = Annotated[str | None, typer.Option(help="The version to route by.")]
Priority = Annotated[int | None, typer.Option(min=-9, max=9, help="Higher goes first.")]
Key = Annotated[str | None, typer.Option(metavar="KEY", help="Repeating a key does nothing.")]


def start(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The orchestration's name.")],
    input: Input = None,
    file: File = None,
    lines: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="JSON Lines: start one for each line, all or none."),
    ] = None,
    instance_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="By default a random one.")
    ] = None,
    id_field: Annotated[
        str | None, typer.Option(metavar="FIELD", help="Take each id from this field of the input.")
    ] = None,
    reuse_id: Annotated[
        Literal["error", "use_existing", "if_finished", "terminate"],
        typer.Option(help="What to do if an id is taken."),
    ] = "error",
    version: Version = None,
    priority: Priority = None,
    require: Required = None,
    tenant: Tenant = None,
    tag: Tags = None,
    at: At = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait, and print the output.")] = False,
    timeout: Annotated[
        timedelta | None,
        typer.Option(parser=duration, metavar="DURATION", help="Wait at most this long."),
    ] = None,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Start an orchestration, or many, and print the ids."""
    from dtpg.cli import inputs, output

    if lines is not None and (input, file, instance_id) != (None, None, None):
        raise typer.BadParameter("--lines goes with none of --input, --file and --id.")
    if instance_id is not None and id_field is not None:
        raise typer.BadParameter("Give --id or --id-field, not both.")
    if lines is None:
        given = {"The input": inputs.one_payload(input, file)}
    elif not (given := dict(inputs.payload_lines(lines))):
        raise InvalidArgumentError("The JSON Lines are empty, so there is nothing to start.")
    ids = None if instance_id is None else [instance_id]
    if id_field is not None:
        ids = [inputs.id_in(payload, id_field, place) for place, payload in given.items()]
    requirement = parse_requirement(require or ()) or {}

    with connected_to_send(database_url) as client:
        with output.progress("Starting", has_total=False) as bar:
            bar.add_task("", total=None, completed=len(given))
            started = client.schedule_many(
                name,
                given.values(),
                instance_ids=ids,
                start_at=at,
                reuse_id_policy=reuse_id,
                tags=tags_from(tag),
                require=requirement,
                tenant=tenant,
                version=version,
                priority=priority,
            )
        if wait or timeout is not None:
            output.note(f"Started {started[0] if lines is None else f'{len(started):,}'}.")
            states = _wait(client, started, timeout)
            _print_outcomes(states, as_json, is_bulk=lines is not None)
            return
        if as_json:
            documents = [{"instance_id": found} for found in started]
            output.print_json(documents if lines is not None else documents[0])
        else:
            typer.echo("\n".join(map(output.visible, started)))
        warn_if_unhosted(client, "orchestration", name, requirement)


def raise_event(
    instance_id: InstanceId,
    event: Annotated[str, typer.Argument(metavar="EVENT", help="The event's name.")],
    input: Input = None,
    file: File = None,
    idempotency_key: Key = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Raise an event to an instance."""
    from dtpg.cli import inputs, output

    data = inputs.one_payload(input, file)
    with connected_to_send(database_url) as client:
        client.raise_orchestration_event(
            instance_id, event, data=data, idempotency_key=idempotency_key
        )
    output.say(f'Raised "{event}" to {instance_id}.')


def signal(
    entity: Annotated[str, typer.Argument(metavar="ENTITY", help="Its id: @name@key.")],
    operation: Annotated[str, typer.Argument(metavar="OPERATION", help="The operation's name.")],
    input: Input = None,
    file: File = None,
    at: At = None,
    idempotency_key: Key = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Send an entity an operation."""
    from dtpg import EntityInstanceId
    from dtpg.cli import inputs, output

    entity_id, data = EntityInstanceId.parse(entity), inputs.one_payload(input, file)
    with connected_to_send(database_url) as client:
        client.signal_entity(entity_id, operation, data, at, idempotency_key=idempotency_key)
        output.say(f'Sent "{operation}" to {entity_id}.')
        warn_if_unhosted(client, "entity", entity_id.entity, {})


@contextmanager
def connected_to_send(database_url: str | None) -> Iterator["AdminClient"]:
    """Give a client, and warn if it would store in the clear what the workers encrypt."""
    from dtpg.cli import output
    from dtpg.model.envelopes import CODEC, KEY, LABEL

    with connected(database_url) as client:
        workers = [] if client.encrypts else client.workers()
        labels = (label for worker in workers if worker.live for label in worker.labels)
        if any(label.startswith((LABEL + KEY, LABEL + CODEC)) for label in labels):
            output.note(
                "Warning: This hub's workers encrypt payloads, but what this command sends is "
                "stored unencrypted. Give it their DTPG_ENCRYPTION_KEYS or DTPG_CODEC."
            )
        yield client


def warn_if_unhosted(client: "Client", kind: str, name: str, require: Requirement) -> None:
    from dtpg.cli import output

    for finding in client.diagnose():
        if (finding.kind, finding.name) == (kind, name) and finding.require in (None, require):
            output.note(f"Warning: {finding.message}")


def _wait(
    client: "Client", ids: list[str], timeout: timedelta | None
) -> list["OrchestrationState"]:
    """Wait for all of them, and say meanwhile why one of them waits in vain."""
    from dtpg.cli import output
    from dtpg.cli.instances import findings_for

    seconds = float("inf") if timeout is None else timeout.total_seconds()
    deadline, step = time.monotonic() + seconds, min(len(ids) // 100 + 1, 1000)
    states: list[OrchestrationState] = []
    told = set()
    with output.progress("Waiting") as bar:
        task = bar.add_task("", total=len(ids))
        while waited_for := ids[len(states) : len(states) + step]:
            left = deadline - time.monotonic()
            try:
                states += client.wait_for_many(waited_for, timeout=min(left, 2))
            except TimeoutError:
                for finding in findings_for(client, client.get_orchestration_state(waited_for[0])):
                    if (cause := (finding.code, finding.kind, finding.name)) not in told:
                        told.add(cause)
                        bar.console.print(output.cell(f"Warning: {finding.message}"))
                if left <= 2:
                    bar.stop()
                    output.note(f"Gave up waiting after {seconds:g} s. The work goes on.")
                    raise typer.Exit(ExitCode.TIMED_OUT) from None
            bar.update(task, completed=len(states))
    return states


def _print_outcomes(states: list["OrchestrationState"], as_json: bool, *, is_bulk: bool) -> None:
    from dtpg.cli import output
    from dtpg.cli.instances import document_of

    if as_json:
        output.print_json(list(map(document_of, states)) if is_bulk else document_of(states[0]))
    else:
        for state in states:
            if status_of(state) == "completed" or is_bulk:  # a line for each, so that they pair up
                output.say(state.serialized_output or "null")
    if unfinished := [state for state in states if status_of(state) != "completed"]:
        for state in unfinished:
            cause = f": {state.failure_details.message}" if state.failure_details else "."
            output.note(f"{state.instance_id} {status_of(state)}{cause}")
        raise typer.Exit(ExitCode.NOT_COMPLETED)
