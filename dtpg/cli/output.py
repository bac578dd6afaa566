"""Writes to the terminal. Whatever users have named or stored is shown, never interpreted."""

import re
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import msgspec
import typer
from rich import box
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from dtpg.client.findings import Finding, in_words
from dtpg.model.envelopes import why_unavailable

# Control characters, and those that break a line or turn its direction.
_INVISIBLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_STYLES = {
    "completed": "green",
    "running": "cyan",
    "pending": "yellow",
    "suspended": "yellow",
    "failed": "red",
    "stalled": "red",
    "terminated": "magenta",
}


def visible(text: str) -> str:
    """Return one line, with JSON's escapes for what a terminal would act on."""
    return _INVISIBLE.sub(lambda found: f"\\u{ord(found[0]):04x}", text.replace("\n", "\\n"))


def paragraph(text: str, style: str = "") -> Text:
    return Text("\n".join(map(visible, text.split("\n"))), style)


def cell(value: object, style: str = "") -> Text:
    if isinstance(value, Text):
        return value
    text = f"{value:,}" if isinstance(value, int) else "" if value is None else str(value)
    return Text(visible(text), style)


def status(word: str) -> Text:
    return Text(word, _STYLES.get(word, ""))


def age(then: datetime | None) -> str | None:
    return None if then is None else in_words(datetime.now(UTC) - then)


def when(then: datetime | None) -> str | None:
    if then is None:
        return None
    ahead = then - datetime.now(UTC)
    return f"in {in_words(ahead)}" if ahead.total_seconds() > 1 else f"{in_words(-ahead)} ago"


def stamp(then: datetime) -> str:
    return f"{then.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC, {when(then)}"


def shortened(text: str | None, length: int) -> str | None:
    return text if text is None or len(text) <= length else f"{text[: length - 1]}…"


def readable(payload: str | None) -> str | None:
    """Return a payload's JSON, or the reason why this process cannot read it."""
    reason = why_unavailable(payload)
    return payload if reason is None else f"({reason})"


def routed(name: str | None, version: str | None) -> str:
    return f"{name} ({version})" if version else name or ""


def console(*, stderr: bool = False) -> Console:
    # A pipe has no width, and an id that is folded cannot be found in it.
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(
        stderr=stderr,
        width=None if is_terminal else 100_000,
        markup=False,
        emoji=False,
        highlight=False,
    )


def show(*parts: RenderableType) -> None:
    for part in parts:
        console().print(part)


def say(line: str) -> None:
    print(visible(line), flush=True)  # unlike typer.echo, this goes above a progress bar


def note(line: str) -> None:
    """Say something that is no part of the result."""
    print(visible(line), file=sys.stderr, flush=True)


def table(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> Table:
    """A heading that begins with `>` is that of a column of numbers."""
    columns = (
        Column(name.lstrip(">"), justify="right" if name[:1] == ">" else "left", overflow="fold")
        for name in headings
    )
    made = Table(
        *columns,
        box=box.SIMPLE_HEAD,
        padding=(0, 1, 0, 0),
        show_edge=False,
        pad_edge=False,
        show_header=any(headings),
    )
    for row in rows:
        made.add_row(*map(cell, row))
    if headings[0] == "id":  # which is for copying, so the other columns give way
        made.columns[0].no_wrap = all(len(str(found)) <= 40 for found in made.columns[0].cells)
    return made


def show_table(headings: Sequence[str], rows: Sequence[Iterable[object]], if_empty: str) -> None:
    if rows:
        show(table(headings, rows))
    else:
        note(if_empty)


def explained(finding: Finding) -> Text:
    return Text.assemble(
        (f"{finding.code}: ", "bold red"),
        cell(finding.message),
        ("\n  Fix: ", "bold"),
        cell(finding.fix),
    )


def embedded(payload: str | None) -> msgspec.Raw | None:
    """Return a stored payload as a part of the JSON to print, with its numbers untouched."""
    return None if payload is None else msgspec.Raw(payload)


def print_json(value: object) -> None:
    lines = msgspec.json.format(msgspec.json.encode(value)).decode().split("\n")
    typer.echo("\n".join(map(visible, lines)).encode())


def progress(what: str, *, has_total: bool = True) -> Progress:
    """A bar on standard error that goes away at the end."""
    return Progress(
        TextColumn(what),
        BarColumn(),
        MofNCompleteColumn() if has_total else TextColumn("{task.completed:,}"),
        TimeElapsedColumn(),
        console=console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not sys.stderr.isatty(),
    )
