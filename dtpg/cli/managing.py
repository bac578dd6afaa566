"""The commands that change an instance's course, or delete it."""

from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from dtpg.cli.changing import change_each
from dtpg.cli.options import (
    AsJson,
    DatabaseUrl,
    InstanceIds,
    Status,
    Statuses,
    Tags,
    Tenant,
    Yes,
    ago,
    confirm,
    connected,
    duration,
    exactly,
    status_of,
    tags_from,
)
from dtpg.model.errors import OrchestrationStateError

if TYPE_CHECKING:
    from dtpg import Client

ENDED = (Status.COMPLETED, Status.FAILED, Status.TERMINATED)
Reason = Annotated[str | None, typer.Option(help="Kept with the instance.")]
Recursive = Annotated[bool, typer.Option(help="Their descendants too.")]


def cancel(
    ids: InstanceIds, reason: Reason = None, yes: Yes = False, database_url: DatabaseUrl = None
) -> None:
    """Ask instances to stop, so that they can compensate."""
    confirm(f"Cancel {len(ids):,} instances?", yes or len(ids) == 1)
    change_each(
        ids,
        database_url,
        "Asked to cancel",
        lambda client, one: client.cancel_orchestration(one, reason=reason),
    )


def terminate(
    ids: InstanceIds,
    output: Annotated[str | None, typer.Option(metavar="JSON", help="Their output.")] = None,
    recursive: Recursive = True,
    yes: Yes = False,
    database_url: DatabaseUrl = None,
) -> None:
    """End instances at once. None of their code runs."""
    from dtpg.cli import inputs

    result = inputs.one_payload(output, None, option="--output")
    confirm(f"Terminate {len(ids):,} instances?", yes or len(ids) == 1)

    def end(client: "Client", one: str) -> str | None:
        client.terminate_orchestration(one, output=result, recursive=recursive)
        state = client.get_orchestration_state(one, fetch_payloads=False)
        if state is None or status_of(state) != Status.TERMINATED:
            ending = "been purged" if state is None else status_of(state)
            return f"{one} had already {ending}. Whatever it had left running is stopped."
        return None

    change_each(ids, database_url, "Terminated", end)


def suspend(ids: InstanceIds, reason: Reason = None, database_url: DatabaseUrl = None) -> None:
    """Give instances no more turns."""
    change_each(
        ids,
        database_url,
        "Suspended",
        lambda client, one: client.suspend_orchestration(one, reason=reason),
    )


def resume(ids: InstanceIds, database_url: DatabaseUrl = None) -> None:
    """Undo suspend."""
    change_each(ids, database_url, "Resumed", lambda client, one: client.resume_orchestration(one))


def rewind(
    ids: InstanceIds,
    reason: Reason = None,
    force: Annotated[
        bool, typer.Option("--force", help="Even if work ran after the failure, or past a limit.")
    ] = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Reopen failed instances, and rerun what failed."""
    change_each(
        ids,
        database_url,
        "Rewound",
        lambda client, one: client.rewind_orchestration(one, reason=reason, force=force),
    )


def restart(
    ids: InstanceIds,
    new_id: Annotated[
        bool, typer.Option("--new-id", help="Keep the old instance, and start under a new id.")
    ] = False,
    yes: Yes = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Run ended instances again from their input."""
    confirm(f"Run {len(ids):,} instances again?", yes or len(ids) == 1)

    def again(client: "Client", one: str) -> str | None:
        started = client.restart_orchestration(one, restart_with_new_instance_id=new_id)
        return f"Restarted {one} as {started}." if new_id else None

    change_each(ids, database_url, "Restarted", again)


def purge(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Instance ids.")
    ] = None,
    older_than: Annotated[
        timedelta | None,
        typer.Option(parser=duration, metavar="DURATION", help="All created that long ago."),
    ] = None,
    status: Statuses = None,
    tenant: Tenant = None,
    tag: Tags = None,
    everything: Annotated[bool, typer.Option("--all", help="All that have ended.")] = False,
    yes: Yes = False,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Delete ended instances. Live ones are never touched."""
    from dtpg.cli import output

    is_filtered = older_than is not None or tenant is not None or bool(status or tag)
    if [bool(ids), is_filtered, everything].count(True) != 1:
        raise typer.BadParameter("Give ids, or filters such as --older-than, or --all.")
    if live := [found for found in status or () if found not in ENDED]:
        raise typer.BadParameter(f"A {live[0]} instance cannot be purged. Terminate it first.")
    if ids:
        confirm(f"Delete {len(ids):,} instances for good?", yes or len(ids) == 1)
        counts: list[int] = []
        try:
            change_each(
                ids, database_url, None, lambda client, one: counts.append(_purge(client, one))
            )
        finally:
            _report_purged(sum(counts), as_json)
        return
    created = "" if older_than is None else f" created over {exactly(older_than)} ago"
    whose = "" if tenant is None else f' of tenant "{tenant}"'
    whose += f" tagged {', '.join(tag)}" if tag else ""
    with connected(database_url) as client:
        confirm(f"Delete every {' or '.join(status or ['ended'])} instance{whose}{created}?", yes)
        try:
            deleted = _purge_matching(
                client, ago(older_than), status or list(ENDED), tenant, tags_from(tag)
            )
        except KeyboardInterrupt:
            output.note("What was deleted stays deleted. Run the command again for the rest.")
            raise
    _report_purged(deleted, as_json)


def _report_purged(deleted: int, as_json: bool) -> None:
    from dtpg.cli import output

    if as_json:
        output.print_json({"deleted": deleted})
    else:
        output.say(f"Deleted {deleted:,} instance{'' if deleted == 1 else 's'}.")


def _purge(client: "Client", instance_id: str) -> int:
    deleted = client.purge_orchestration(instance_id).deleted_instance_count
    if not deleted:
        raise OrchestrationStateError(
            f'The orchestration "{instance_id}" is {_status(client, instance_id)}, so it cannot '
            "be purged. Terminate it first."
        )
    return deleted


def _purge_matching(
    client: "Client",
    before: datetime | None,
    statuses: list[Status],
    tenant: str | None,
    tags: dict[str, str] | None,
) -> int:
    from dtpg.cli import output

    deleted, seconds = 0, 1.0
    with output.progress("Deleting", has_total=False) as bar:
        task = bar.add_task("", total=None)
        while True:
            result = client.purge_orchestrations_by(
                None,
                before,
                [found.public() for found in statuses],
                timeout=seconds,
                tenant=tenant,
                tags=tags,
            )
            deleted += result.deleted_instance_count
            if result.is_complete:
                return deleted
            bar.update(task, completed=deleted)
            seconds *= 1.25  # each call first goes over the instances that the last one kept


def _status(client: "Client", instance_id: str) -> str:
    from dtpg.client.states import not_found
    from dtpg.model.hubs import name_hub

    if (state := client.get_orchestration_state(instance_id, fetch_payloads=False)) is None:
        raise name_hub(not_found(instance_id), client.schema)
    return status_of(state)
