"""Payloads that are too large for the database, while a process holds them.

Such a payload waits in a temporary file, and a short text that names its content stands for it in
calls and histories. So it is in memory only as the value that the code has, and for a moment while
that is encoded or decoded.
"""

import hashlib
import itertools
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, BinaryIO

import msgspec

from dtpg.model import limits
from dtpg.model.envelopes import MARK, check_available
from dtpg.model.errors import PayloadUnavailableError

SPOOLED = f'{MARK} :"spooled'
CHUNK_BYTES = 1024 * 1024
_LONGEST_ESCAPE = len(r"\ud83d\ude00")

are_allowed: ContextVar[bool] = ContextVar("are_allowed", default=False)
"""Set for code whose payloads can go to a payload store."""

Bytes = bytes | bytearray | memoryview
_by_text: "weakref.WeakValueDictionary[str, Spooled]" = weakref.WeakValueDictionary()


class Spooled(str):
    """The text that stands for a large payload. Its file lasts as long as this object."""

    digest: bytes
    _file: "_File"

    def __len__(self) -> int:
        """That of the payload, so that every budget of bytes counts it."""
        return self._file.size

    def __reduce__(self) -> tuple[Any, ...]:
        return spool, (self.read(),)

    def chunks(self) -> Iterator[bytes]:
        return self._file.chunks()

    def read(self) -> bytearray:
        data, at = bytearray(len(self)), 0
        for chunk in self.chunks():
            data[at : (at := at + len(chunk))] = chunk
        return data


def chunks_of(data: Bytes) -> Iterator[memoryview]:
    view = memoryview(data)
    return (view[at : at + CHUNK_BYTES] for at in range(0, len(view), CHUNK_BYTES))


def spool(data: Bytes) -> Spooled:
    digest = hashlib.sha256(data).digest()
    return _by_text.get(_text_of(digest)) or _spooled(digest, _File(chunks_of(data)))


def spool_chunks(chunks: Iterable[Bytes]) -> Spooled:
    hashed = hashlib.sha256()

    def hashing(chunk: Bytes) -> Bytes:
        hashed.update(chunk)
        return chunk

    file = _File(map(hashing, chunks))
    return _spooled(hashed.digest(), file)


def find(text: str) -> Spooled:
    """A history gives its text back as a plain string. Its instance keeps the file meanwhile."""
    return text if isinstance(text, Spooled) else _by_text[text]


def restored(payload: str | None) -> str | None:
    """Return a payload of a history as it was before, so that its length is right again."""
    return find(payload) if payload and payload.startswith(SPOOLED) else payload


def limit() -> int:
    """The most bytes that a payload of the current code may have."""
    return limits.STORED_BYTES if are_allowed.get() else limits.PAYLOAD_BYTES


def behind(text: str, what: str) -> Spooled:
    """Return the payload that a marked text stands for, or raise why it cannot be read."""
    check_available(text, what)
    if not text.startswith(SPOOLED):
        raise PayloadUnavailableError(f"The {what} is sealed. Read it through a client.")
    return find(text)


def in_memory(payload: str | None) -> str | None:
    return payload.read().decode() if isinstance(payload, Spooled) else payload


def spool_string(value: str) -> Spooled:
    """Encode a string piece by piece, so that no second copy of it is in memory."""
    pieces = (
        memoryview(msgspec.json.encode(value[at : at + CHUNK_BYTES]))[1:-1]
        for at in range(0, len(value), CHUNK_BYTES)
    )
    return spool_chunks(itertools.chain([b'"'], pieces, [b'"']))


def read_string(spooled: Spooled) -> str | None:
    """The reverse. Returns None if the payload is anything but one string."""
    value, left, seen = "", b"", 0
    for chunk in spooled.chunks():
        left, seen = left + chunk, seen + len(chunk)
        if left[:1] != b'"':
            return None
        is_last = seen == len(spooled)
        # A chunk may end inside a character or an escape, which is then left for the next.
        for end in range(len(left), len(left) - _LONGEST_ESCAPE, -1):
            with suppress(ValueError, msgspec.DecodeError):
                # CPython extends a string that has one reference in place.
                value += msgspec.json.decode(left if is_last else left[:end] + b'"', type=str)
                left = b'"' + left[end:]
                break
        else:
            return None
    return value


def _text_of(digest: bytes) -> str:
    return f'{SPOOLED}/{digest.hex()}"}}'


_registering = threading.RLock()


def _spooled(digest: bytes, file: "_File") -> Spooled:
    made = Spooled(text := _text_of(digest))
    made.digest, made._file = digest, file
    with _registering:  # equal payloads must share the one object that `find` knows
        return _by_text.setdefault(text, made)


class _File:
    """A temporary file with no name, encrypted under a key that only this object has.

    What the disk does not take stays in memory, since a container's may be small or read-only.
    """

    def __init__(self, chunks: Iterable[Bytes]) -> None:
        self._key, self._lock = os.urandom(32), threading.Lock()
        self._file: BinaryIO | None = None
        self._in_memory: list[bytes] = []
        self.size = self._on_disk = 0
        for chunk in map(self._cipher(), chunks):
            self.size += len(chunk)
            if self._in_memory or not self._write(chunk):
                self._in_memory.append(chunk)

    def _write(self, chunk: bytes) -> bool:
        with suppress(OSError):
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            if self._file.write(chunk) == len(chunk):
                self._on_disk += len(chunk)
                return True
        return False

    def chunks(self) -> Iterator[bytes]:
        decrypt, at = self._cipher(), 0
        while self._file is not None and at < self._on_disk:
            with self._lock:
                self._file.seek(at)
                chunk = self._file.read(min(CHUNK_BYTES, self._on_disk - at))
            at += len(chunk)
            yield decrypt(chunk)
        yield from map(decrypt, self._in_memory)

    def _cipher(self) -> Callable[[Bytes], bytes]:
        try:
            from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
        except ImportError:  # then this process has no keys either
            return bytes
        # In this mode, encrypting again decrypts.
        return Cipher(algorithms.AES(self._key), modes.CTR(bytes(16))).encryptor().update
