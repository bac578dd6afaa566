"""`list` and `show`."""

import shlex
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from dtpg.cli.options import (
    AsJson,
    DatabaseUrl,
    InstanceId,
    Statuses,
    Tags,
    Tenant,
    ago,
    connected,
    duration,
    status_of,
    tags_from,
)

if TYPE_CHECKING:
    from dtpg import Client, Finding, OrchestrationState, Wait


def list_instances(
    name: Annotated[str | None, typer.Option(help="The orchestration's name.")] = None,
    version: Annotated[str | None, typer.Option(help="Its version.")] = None,
    status: Statuses = None,
    prefix: Annotated[str | None, typer.Option(help="The beginning of the id.")] = None,
    tag: Tags = None,
    tenant: Tenant = None,
    stalled: Annotated[bool, typer.Option("--stalled", help="Only the stalled.")] = False,
    since: Annotated[
        timedelta | None,
        typer.Option(parser=duration, metavar="DURATION", help="Created within this long."),
    ] = None,
    limit: Annotated[int, typer.Option(min=0, help="At most this many; 0 for all.")] = 50,
    after: Annotated[str | None, typer.Option(metavar="ID", help="Go on after this one.")] = None,
    ids: Annotated[bool, typer.Option("--ids", help="Print only the ids.")] = False,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    """List instances, newest first."""
    from dtpg.cli import drawing, output
    from dtpg.client.searching import newest_states
    from dtpg.client.states import checked_prefix
    from dtpg.model import limits

    filters = {
        "name": name and limits.checked_name("name", name),
        "version": version and limits.checked_version(version),
        "statuses": status or None,
        "prefix": checked_prefix(prefix),
        "tags": limits.checked_tags(tags_from(tag)),
        "tenant": limits.checked_tenant(tenant),
        "stalled": stalled or None,
        "created_from": ago(since),
    }
    after = after and limits.checked_name("instance id", after)
    search = newest_states(
        filters, after=after, limit=limit + 1 if limit else None, with_payloads=as_json
    )
    with connected(database_url) as client:
        found = client.run(search)
    states = found[: limit or None]
    if as_json:
        output.print_json(list(map(document_of, states)))
    elif ids:
        for state in states:
            output.say(state.instance_id)
    else:
        rows = [
            (
                state.instance_id,
                output.routed(state.name, state.version),
                output.status("stalled" if state.stalled_reason else status_of(state)),
                output.age(state.created_at),
                drawing.summary_of(state),
            )
            for state in states
        ]
        output.show_table(("id", "name", "status", ">age", "detail"), rows, "No instance matches.")
    if len(found) > len(states):
        output.note(f"There are more: add --after {shlex.quote(states[-1].instance_id)}")


def show(
    instance_id: InstanceId,
    everything: Annotated[
        bool, typer.Option("--all", help="Every step, whole payloads and stack traces.")
    ] = False,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Show an instance's steps, and what it waits for."""
    from dtpg.cli import drawing, output
    from dtpg.client.states import not_found
    from dtpg.model.hubs import name_hub

    with connected(database_url) as client:
        if (state := client.get_orchestration_state(instance_id)) is None:
            raise name_hub(not_found(instance_id), client.schema)
        history = client.get_orchestration_history(instance_id)
        findings = findings_for(client, state)
    if as_json:
        events = [event.to_dict() for event in history]
        output.print_json(document_of(state) | {"findings": findings, "history": events})
        return
    output.show(*drawing.draw(state, history, everything))
    for finding in findings:
        output.show("", output.explained(finding))


def document_of(state: "OrchestrationState") -> dict[str, object]:
    from dtpg.cli.output import embedded

    return {
        "instance_id": state.instance_id,
        "name": state.name,
        "version": state.version,
        "status": status_of(state),
        "created_at": state.created_at,
        "last_updated_at": state.last_updated_at,
        "input": embedded(state.serialized_input),
        "output": embedded(state.serialized_output),
        "custom_status": embedded(state.serialized_custom_status),
        "failure": state.failure_details,
        "tags": state.tags,
        "parent_instance_id": state.parent_instance_id,
        "stalled_reason": state.stalled_reason,
        "suspended_reason": state.suspended_reason,
        "priority": state.priority,
        "require": state.require,
        "tenant": state.tenant,
        "waiting_on": state.waiting_on,
        "unread_events": state.unread_events,
    }


def findings_for(client: "Client", state: "OrchestrationState | None") -> list["Finding"]:
    """Return the findings about the work that an instance waits for."""
    if state is None or not state.waiting_on:
        return []
    return [
        finding
        for finding in client.diagnose(grace=timedelta(0))
        if any(_explains(finding, wait) for wait in state.waiting_on)
        and (finding.code != "stalled" or state.stalled_reason)
        and finding.code != "cancel_ignored"
    ]


def _explains(finding: "Finding", wait: "Wait") -> bool:
    route = ("entity" if wait.kind == "lock" else wait.kind, wait.name, wait.version)
    is_its_route = (finding.kind, finding.name, finding.version) == route
    return is_its_route and finding.require in (None, wait.require)
