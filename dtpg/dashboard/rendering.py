"""Turns values into pages. Jinja escapes everything, and nothing here marks text as safe."""

from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode

import jinja2
import msgspec
from starlette.responses import HTMLResponse

from dtpg.client import browsing
from dtpg.client.findings import in_words
from dtpg.model.labels import describe


def link(page: str, /, **query: object) -> str:
    """Every page is one level deep, so relative links work under any prefix or proxy.

    Ids travel in the query, where `/`, `..` and line breaks come through unchanged.
    """
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"./{page}?{urlencode(given)}" if given else f"./{page}"


def _count(number: int, is_capped: bool = False) -> str:
    return f"{number:,}+" if is_capped else f"{number:,}"


def _duration(span: timedelta) -> str:
    seconds = span.total_seconds()
    return f"{seconds:.1f} s" if 1 <= seconds < 10 else in_words(span)


def _period(span: timedelta) -> str:
    """Exactly, unlike a duration."""
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if span.total_seconds() % size == 0:
            return f"{span.total_seconds() // size:,.0f} {unit}"
    return f"{span.total_seconds():.12g} s"


def _stamp(moment: datetime) -> str:
    return moment.astimezone(UTC).isoformat(" ", "milliseconds").replace("+00:00", " UTC")


def _clip(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]}…"


def _indented(excerpt: browsing.Excerpt) -> str:
    if excerpt.is_cut:
        return f"{excerpt.text}…"
    try:
        indented = msgspec.json.format(excerpt.text, indent=2)
    except msgspec.DecodeError:  # PostgreSQL takes more than msgspec does, such as "\ud800"
        return excerpt.text
    # Indenting a deeply nested value would multiply its size.
    return indented if len(indented) < 4 * browsing.EXCERPT_CHARACTERS else excerpt.text


def _trend_points(values: list[int], width: int, height: int) -> str:
    """The points of an SVG line, scaled from zero to the highest value."""
    values = values * 2 if len(values) == 1 else values
    step, top = width / (len(values) - 1), max(*values, 1)
    last = len(values) - 1
    return " ".join(
        f"{at * step:.0f},{height - 1 - (height - 3) * value / top:.0f}"
        for at, value in enumerate(values)
        if at in (0, last) or not values[at - 1] == value == values[at + 1]
    )


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("dtpg.dashboard"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals.update(link=link, CAP=browsing.CAP, SCAN=browsing.SCAN)
_templates.filters.update(
    number=_count,
    duration=_duration,
    in_words=in_words,
    period=_period,
    stamp=_stamp,
    clip=_clip,
    labels=describe,
    indented=_indented,
    trend_points=_trend_points,
)


def compile_templates() -> None:
    """Spare the first visitor of each page the wait."""
    for name in _templates.list_templates():
        _templates.get_template(name)


def render(template: str, status: int = 200, /, **values: object) -> HTMLResponse:
    return HTMLResponse(_templates.get_template(f"{template}.html").render(values), status)
