"""What stands in a payload's place once it is encrypted or in the payload store: this is a format.

An envelope is a JSON object whose first key is followed by a space. dtpg's encoder never writes
that, and text from elsewhere that begins so is stored behind one more space. No value can thus be
mistaken for an envelope. sql/functions/sealing.sql reads the same format.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from dtpg.model.errors import PayloadUnavailableError

TRACE = "$sealed"
"""Any text that holds an envelope has this, however it is quoted."""
MARK = f'{{"{TRACE}" '
"""Begins whatever stands for a payload, also in memory."""
SEALED = f'{MARK}:"'
"""Begins an envelope. What its reader needs comes next, joined by `+`."""

STORE, CODEC, KEY = "store", "codec", "key/"
"""The needs. That of a key ends in the key's id."""
LABEL = "payloads/"
"""A worker has a label for each need that it meets, whose name is the need after this."""

_UNAVAILABLE = f'{SEALED}unavailable"'
_STORED = re.compile(r'"object":"(\w+)/(\d+)/(\d+)"')
_QUOTED = re.compile(r'\\"object\\":\\"(\w{32})/(\d{1,18})/(\d{1,9})\\"')


class Reference(NamedTuple):
    """Where a payload is in the store."""

    name: str
    lease: int
    """Keeps the object until the reference has committed."""
    size: int

    def envelope(self, needs: str) -> str:
        return f'{SEALED}{needs}","object":"{self.name}/{self.lease}/{self.size}"}}'


def reference_in(text: str | None) -> Reference | None:
    if text is None or not text.startswith(SEALED + STORE) or not (found := _STORED.search(text)):
        return None
    return Reference(found[1], int(found[2]), int(found[3]))


def references_in(request: str) -> list[Reference]:
    """Of a request's JSON, in which each envelope is quoted once."""
    return [
        Reference(name, int(lease), int(size)) for name, lease, size in _QUOTED.findall(request)
    ]


def as_plain(text: str) -> str:
    """Return text that dtpg has not encoded itself, so that it cannot pass for an envelope."""
    return f" {text}" if text.startswith(MARK) else text


def explain_need(need: str) -> tuple[str, str]:
    """Return how a payload with that need is kept, and what its reader must be given."""
    if need == STORE:
        return "in the payload store", "DTPG_PAYLOAD_STORE"
    if need == CODEC:
        return "encrypted or encoded by a codec", "that codec, as codec= or in DTPG_CODEC"
    return f"encrypted with the key {need.removeprefix(KEY)}", "that key in DTPG_ENCRYPTION_KEYS"


def unavailable(message: str) -> str:
    """Return what a client shows for a payload that it cannot read. It is also a failure's JSON."""
    quoted = msgspec.json.encode(message).decode()
    return f'{_UNAVAILABLE},"error_type":"dtpg.PayloadUnavailableError","message":{quoted}}}'


def why_unavailable(text: str | None) -> str | None:
    if text is None or not text.startswith(_UNAVAILABLE):
        return None
    return str(msgspec.json.decode(text)["message"])


def check_available(text: str | None, what: str) -> None:
    if (message := why_unavailable(text)) is not None:
        raise PayloadUnavailableError(f"The {what} cannot be read. {message}")


Convert = Callable[[Any, str], Any]
"""Takes a payload or None, and the name of its field. Returns what stands in its place."""
