"""`dead-letters`. Without a subcommand, it lists them."""

from typing import TYPE_CHECKING, Annotated

import typer

from dtpg.cli.changing import change_each
from dtpg.cli.options import AsJson, DatabaseUrl, Yes, confirm, connected, is_listing
from dtpg.model.errors import DtpgError

if TYPE_CHECKING:
    from dtpg import Client, DeadLetter

app = typer.Typer(invoke_without_command=True)

LetterIds = Annotated[list[int], typer.Argument(metavar="ID...", help="Dead letters' ids.")]


@app.callback()
def list_dead_letters(
    context: typer.Context,
    target: Annotated[
        str | None, typer.Option(metavar="ID", help="Only those for this instance or entity.")
    ] = None,
    limit: Annotated[int, typer.Option(min=0, help="At most this many; 0 for all.")] = 50,
    after: Annotated[int | None, typer.Option(metavar="ID", help="Go on after this one.")] = None,
    ids: Annotated[bool, typer.Option("--ids", help="Print only the ids.")] = False,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Show, resend or drop failed signals, undeliverable events and refused starts."""
    from dtpg.cli import output

    if not is_listing(context, as_json, database_url):
        return
    with connected(database_url) as client:
        found = client.dead_letters(target, limit=limit + 1 if limit else None, after=after)
    letters = found[: limit or None]
    if as_json:
        output.print_json(list(map(_document_of, letters)))
    elif ids:
        for letter in letters:
            output.say(str(letter.id))
    else:
        rows = [
            (
                str(letter.id),
                f"{letter.type} (waiting)" if letter.awaits_operation else letter.type,
                output.routed(letter.name, letter.version),
                letter.target_id,
                output.age(letter.created_at),
                output.shortened(output.readable(letter.serialized_payload), 40),
                output.shortened(letter.failure_details.message, 120),
            )
            for letter in letters
        ]
        headings = ("id", "type", "name", "to", ">age", "payload", "error")
        output.show_table(headings, rows, "There are no dead letters.")
    if len(found) > len(letters):
        output.note(f"There are more: add --after {letters[-1].id}")


@app.command()
def resend(
    ids: LetterIds,
    to: Annotated[
        str | None, typer.Option(metavar="ID", help="Another instance or entity.")
    ] = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Send them again. One that is refused again stays."""

    def again(client: "Client", one: int) -> None:
        _check_found(one, client.resend_dead_letter(one, to=to))

    change_each(ids, database_url, "Resent", again)


@app.command()
def drop(ids: LetterIds, yes: Yes = False, database_url: DatabaseUrl = None) -> None:
    """Delete them for good."""
    confirm(f"Delete {len(ids):,} dead letters for good?", yes or len(ids) == 1)
    change_each(
        ids,
        database_url,
        "Dropped",
        lambda client, one: _check_found(one, client.drop_dead_letter(one)),
    )


class _NotFoundError(DtpgError, LookupError):
    """Gives the exit code of anything else that is missing."""


def _check_found(letter_id: int, was_found: bool) -> None:
    if not was_found:
        raise _NotFoundError(f"No dead letter has the id {letter_id}.")


def _document_of(letter: "DeadLetter") -> dict[str, object]:
    from dtpg.cli.output import embedded

    return {
        "id": letter.id,
        "type": letter.type,
        "target_id": letter.target_id,
        "name": letter.name,
        "version": letter.version,
        "payload": embedded(letter.serialized_payload),
        "failure": letter.failure_details,
        "sender_id": letter.sender_id,
        "created_at": letter.created_at,
        "awaits_operation": letter.awaits_operation,
    }
