"""Reads JSON from an argument, a file or standard input. Its text reaches the hub unchanged."""

import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
import pydantic_core
import typer

from dtpg.model import limits, payloads
from dtpg.model.errors import DtpgError, InvalidArgumentError

Payload = object
"""JSON text as `msgspec.Raw`, None for null, or NO_INPUT."""


def one_payload(inline: str | None, file: str | None, *, option: str = "--input") -> Payload:
    if inline is not None and file is not None:
        raise typer.BadParameter("Give --input or --file, not both.")
    if file is not None:
        return _payload(_read(file), _name_of(file), 1)
    if inline is None:
        return payloads.NO_INPUT
    try:
        return _payload(inline, option, 1)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(
            f"""{error} Text needs quotes that the shell leaves in: '"tea"', '{{"item": "tea"}}'."""
        ) from None


def payload_lines(file: str) -> Iterator[tuple[str, Payload]]:
    """Give each line of JSON Lines that is not blank: where it is, and its value."""
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    for number, line in enumerate(re.split("\r\n|\r|\n", _read(file)), 1):
        if line.strip() in ("[", "{"):
            raise InvalidArgumentError(
                f"{_name_of(file)}, line {number}, begins a value of several lines. --lines takes "
                "one a line: convert an array with `jq -c '.[]'`, or give one value with --file."
            )
        if line.strip():
            yield f"{_name_of(file)}, line {number}", _payload(line, _name_of(file), number)


def id_in(payload: Payload, field: str, place: str) -> str:
    value = msgspec.json.decode(payload) if isinstance(payload, msgspec.Raw) else None
    found = value.get(field) if isinstance(value, dict) else None
    if type(found) not in (str, int):
        raise InvalidArgumentError(f'{place} has no text or whole number under "{field}".')
    try:
        return limits.checked_instance_id(str(found))
    except DtpgError as error:
        raise type(error)(f"{place}: {error}") from None


def _name_of(file: str) -> str:
    return "standard input" if file == "-" else file


def _read(file: str) -> str:
    try:
        with sys.stdin.buffer if file == "-" else Path(file).expanduser().open("rb") as source:
            data = source.read(limits.BULK_BYTES + 1)
        if len(data) > limits.BULK_BYTES:
            raise InvalidArgumentError(
                f"{_name_of(file)} is larger than {limits.BULK_BYTES >> 20} MiB. Split it."
            )
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InvalidArgumentError(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise InvalidArgumentError(f"{_name_of(file)} is not UTF-8. Save it as UTF-8.") from None


def _payload(text: str, source: str, first_line: int) -> Payload:
    data = text.encode(errors="surrogatepass")
    try:
        pydantic_core.from_json(data, allow_inf_nan=False)  # for errors that have a place
    except ValueError as error:
        raise InvalidArgumentError(
            f"{source} is not valid JSON: {_placed(str(error), data, first_line)}."
        ) from None
    what = f"value at line {first_line} of {source}"
    if payloads.encode(payloads.decode(text, what), what) is None:  # which also checks the limits
        return None
    return msgspec.Raw(msgspec.json.format(data, indent=-1))


def _placed(problem: str, data: bytes, first_line: int) -> str:
    """Give the parser's message the file's line number, and the text that it stumbled on."""
    found = re.fullmatch(r"(.*) at line (\d+) column (\d+)", problem)
    if found is None or not data.strip():
        return problem if data.strip() else "it is empty"
    line, column = int(found[2]), int(found[3])
    near = data.split(b"\n")[line - 1][max(column - 20, 0) : column + 20].decode(errors="ignore")
    return f"{found[1]} at line {line + first_line - 1} column {column}, near `{near.strip()}`"
