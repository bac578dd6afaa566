"""`tenants`. Without a subcommand, it shows the backlog by tenant."""

from typing import Annotated

import typer

from dtpg.cli.options import (
    AsJson,
    DatabaseUrl,
    ExitCode,
    Tenant,
    Yes,
    confirm,
    connected,
    is_listing,
)

app = typer.Typer(invoke_without_command=True)


@app.callback()
def backlog(
    context: typer.Context,
    tenant: Tenant = None,
    limit: Annotated[int, typer.Option(min=0, help="At most this many rows; 0 for all.")] = 50,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Show each tenant's waiting work, or erase a tenant."""
    from dtpg.cli import output

    if not is_listing(context, as_json, database_url):
        return
    with connected(database_url) as client:
        found = client.tenant_backlog(tenant, limit=limit + 1 if limit else None)
    shown = found[: limit or None]
    if as_json:
        output.print_json(shown)
    else:
        rows = [
            (
                one.tenant or output.cell("(none)", "dim"),
                one.kind,
                one.name,
                f"{one.pending:,}" + (f" ({one.limited:,} limited)" if one.limited else ""),
                f"{one.running:,}",
                output.age(one.oldest_pending_at),
            )
            for one in shown
        ]
        headings = ("tenant", "kind", "name", ">pending", ">running", ">oldest")
        output.show_table(headings, rows, "No work is waiting or running.")
    if len(found) > len(shown):
        output.note("There are more: raise --limit.")


@app.command()
def erase(
    tenant: Annotated[str, typer.Argument(metavar="TENANT")],
    yes: Yes = False,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Terminate and delete all that a tenant has.

    It exits with 1 if objects remain in a payload store that this process does not reach.
    """
    from dtpg.cli import output

    with connected(database_url) as client:
        confirm(f'Terminate and delete all that tenant "{tenant}" has, for good?', yes)
        try:
            with output.progress("Erasing", has_total=False) as bar:
                bar.add_task("", total=None)
                result = client.erase_tenant(tenant)
        except KeyboardInterrupt:
            output.note("What was deleted stays deleted. Run the command again for the rest.")
            raise
    deleted = result.deleted_instance_count
    instances = f"{deleted:,} instance{'s' * (deleted != 1)}"
    if as_json:
        output.print_json({"deleted": deleted})
    elif result.is_complete:
        output.say(f'Erased tenant "{tenant}", with {instances}.')
    if not result.is_complete:
        output.note(
            f'Deleted {instances} of tenant "{tenant}", but objects remain in a payload store that '
            "this process does not reach. Run the command again with DTPG_PAYLOAD_STORE set to "
            "that store, or once a worker that has it has deleted them."
        )
        raise typer.Exit(ExitCode.PROBLEM)
    if not deleted:
        output.note(f'Warning: No instance had the tenant "{tenant}". Check its spelling.')
