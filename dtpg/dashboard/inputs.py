"""Reads what a form or an address holds, or says what is wrong with it."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, get_args
from urllib.parse import parse_qsl

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request

from dtpg.model import limits, payloads
from dtpg.model.errors import InvalidArgumentError

FORM_BYTES = 1024 * 1024
LAST_KEY = 2**63 - 1

Fields = Mapping[str, str]


async def read_form(request: Request) -> Fields:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > FORM_BYTES:
            raise HTTPException(413, "A form holds up to 1 MiB. For more, use the command line.")
    try:
        return dict(parse_qsl(body.decode(), keep_blank_values=True, errors="strict"))
    except UnicodeError:
        raise HTTPException(400, "The form is not UTF-8 text.") from None


def typed(fields: Fields, name: str) -> str | None:
    """A name or an id that someone typed or pasted, perhaps with space around it."""
    value = fields.get(name, "").strip()
    return limits.checked_name(name.replace("_", " "), value) if value else None


def required(fields: Fields, name: str) -> str:
    return limits.checked_name(name.replace("_", " "), fields.get(name, "").strip())


def linked(fields: Fields, name: str) -> str:
    """A name or an id that a link carries, exactly as it is."""
    return limits.checked_name(name, fields.get(name, ""))


def integer(fields: Fields, name: str, least: int = 0, most: int = 10**9) -> int | None:
    if (text := typed(fields, name)) is None:
        return None
    if not (text.removeprefix("-").isdecimal() and least <= int(text) <= most):
        raise InvalidArgumentError(
            f'The {name} is "{text}", and must be a whole number from {least} to {most}.'
        )
    return int(text)


def seconds(fields: Fields, name: str) -> timedelta | None:
    if (text := typed(fields, name)) is None:
        return None
    try:
        return timedelta(seconds=float(text))
    except (ValueError, OverflowError):
        raise InvalidArgumentError(f'"{text}" is no number of seconds. Write 30 or 0.5.') from None


def choice(fields: Fields, name: str, literal: object) -> Any:
    """One of a Literal's values, by default its first."""
    options = get_args(literal)
    if (value := typed(fields, name) or options[0]) not in options:
        raise InvalidArgumentError(f'The {name} is "{value}". Use one of {", ".join(options)}.')
    return value


def moment(fields: Fields, name: str) -> datetime | None:
    """The pages label their time fields as UTC."""
    if (text := typed(fields, name)) is None:
        return None
    try:
        parsed = datetime.fromisoformat(text)
    except ValueError:
        raise InvalidArgumentError(f'"{text}" is no time. Write 2030-01-31T12:00.') from None
    return limits.checked_time(name, parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC))


def payload(fields: Fields, name: str) -> object:
    """JSON as it was typed, so that no number is rounded. An empty field is no payload."""
    if not (text := fields.get(name, "").removeprefix("\ufeff").strip()):
        return payloads.NO_INPUT
    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidArgumentError(
            f'The {name} is not JSON ({error}). Text needs double quotes, as in "tea".'
        ) from None
    payloads.encode(value, name)  # for its limits
    return None if value is None else msgspec.Raw(msgspec.json.format(text, indent=-1))
