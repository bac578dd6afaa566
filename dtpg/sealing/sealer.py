"""The one place where a payload becomes what is stored, and back."""

import hashlib
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable, Iterator
from typing import Protocol, runtime_checkable

import msgspec

from dtpg.model import limits, spools
from dtpg.model.envelopes import (
    CODEC,
    KEY,
    LABEL,
    SEALED,
    STORE,
    Reference,
    explain_need,
    reference_in,
)
from dtpg.model.errors import ConfigurationError, PayloadUnavailableError
from dtpg.model.spools import Bytes
from dtpg.sealing.keys import Key, parse_keys
from dtpg.sealing.payload_store import PayloadStore
from dtpg.settings import Settings

_LENGTH_BYTES = 4
_DAMAGED = "Its stored form is damaged. Restore it from a backup."
FEWEST_STORED_CHARACTERS = limits.STORED_FROM_BYTES // 4
"""No shorter text has enough bytes for the store."""


@runtime_checkable
class PayloadCodec(Protocol):
    """Your own encryption or other encoding of payloads, such as by a key service.

    Its methods are called from several threads at once, and may block. If one raises, the work
    waits and is tried again. A large payload is given to it in parts of 1 MiB.
    """

    def encode(self, data: bytes, /) -> bytes: ...

    def decode(self, data: bytes, /) -> bytes: ...


class UnmetNeedError(PayloadUnavailableError):
    """This process lacks a key, the codec or the store, so only another can read the payload."""

    def __init__(self, needs: list[str]) -> None:
        kept, settings = zip(*map(explain_need, needs), strict=True)
        super().__init__(
            f"It is {' and '.join(kept)}. This process lacks {' and '.join(settings)}."
        )
        self.needs = needs


class Sealer:
    """Encrypts payloads and moves large ones to the store, as far as the settings ask for it.

    Any thread may use it. It blocks only where `blocks_to_seal` or `blocks_to_open` says so.
    """

    def __init__(self, settings: Settings) -> None:
        at_rest = settings.at_rest
        keys = parse_keys(at_rest.keys or ())
        self._keys = {KEY + key.id: key for key in keys}
        self._key = keys[0] if keys else None
        self._codec = _checked_codec(at_rest.codec)
        self.store = None if at_rest.store is None else PayloadStore(at_rest.store, settings)
        codecs, stores = [CODEC] * (self._codec is not None), [STORE] * (self.store is not None)
        self._met = {*stores, *codecs, *self._keys}
        written = [*codecs, *list(self._keys)[:1]]
        self._needs, self._stored_needs = "+".join(written), "+".join([STORE, *written])
        self._context = self._needs.encode()
        self.head = f'{SEALED}{self._needs}","data":"'
        """How the envelopes begin that it writes for the database."""
        self.is_on = bool(self._met)
        self.may_ever_block = bool(codecs or stores)
        self.labels = {LABEL + need: "yes" for need in self._met}

    def close(self) -> None:
        if self.store is not None:
            self.store.close()

    def may_block(self, characters: int) -> bool:
        """Whether sealing so much text in all may wait for something else."""
        is_large = characters >= FEWEST_STORED_CHARACTERS
        return self._codec is not None or (is_large and self.store is not None)

    def blocks_to_seal(self, text: str | None) -> bool:
        is_stored = self.store is not None and bool(text and _belongs_in_store(text))
        return is_stored or self._codec is not None

    def blocks_to_open(self, text: str) -> bool:
        """For an envelope, or a history's turn that has some."""
        return self._codec is not None or (self.store is not None and f'"{STORE}' in text)

    def seal(self, text: str | None) -> str | None:
        """The absence of a payload is encrypted too, so that its work needs the key."""
        if self.store is not None and text and _belongs_in_store(text):
            return self._upload(self.store, text).envelope(self._stored_needs)
        if not self._needs:
            return text
        data = self._encoded(text.encode() if text else b"", self._context)
        return f'{self.head}{b2a_base64(data, newline=False).decode()}"}}'

    def open(self, envelope: str, *, spools_large: bool = False) -> str | None:
        """Raises PayloadUnavailableError. With `spools_large`, a large one stays in a file."""
        try:
            _, _, _, needs, _, kind, _, data, rest = envelope.split('"', 8)
            key, is_coded = self._key, self._codec is not None
            if needs != self._needs:
                key, is_coded = self._readers(needs.split("+"))
            elif key is not None and not is_coded and rest == "}":  # as usual, with one call fewer
                return key.decrypt(a2b_base64(data), self._context).decode() or None
            if kind != "data":
                return self._download(envelope, key, is_coded, spools_large)
            text = self._decoded(a2b_base64(data), needs.encode(), key, is_coded).decode()
            return (text or None) if rest == "}" else _quoted_in_failure(text, envelope)
        except ValueError:
            raise PayloadUnavailableError(_DAMAGED) from None

    def _readers(self, needs: list[str]) -> tuple[Key | None, bool]:
        if unmet := [need for need in needs if need not in self._met]:
            raise UnmetNeedError(unmet)
        return self._keys.get(needs[-1]), CODEC in needs

    def _encoded(self, data: Bytes, context: bytes) -> Bytes:
        if self._codec is not None:
            data = self._call_codec("encode", bytes(data))
        return data if self._key is None else self._key.encrypt(data, context)

    def _decoded(self, data: bytes, context: bytes, key: Key | None, is_coded: bool) -> bytes:
        if key is not None:
            data = key.decrypt(data, context)
        return self._call_codec("decode", data) if is_coded else data

    def _call_codec(self, method: str, data: bytes) -> bytes:
        try:
            result = getattr(self._codec, method)(data)
        except PayloadUnavailableError:
            raise
        except Exception as error:  # whose text may quote the payload, and this message is stored
            message = f"The codec's {method} raised {type(error).__name__}."
            raise PayloadUnavailableError(message) from error
        if not isinstance(result, Bytes):
            raise PayloadUnavailableError(
                f"The codec's {method} returned {type(result).__name__}, and must return bytes."
            )
        return bytes(result)

    def _upload(self, store: PayloadStore, text: str) -> Reference:
        """A plain object is the payload's JSON. Any other is encoded parts, with their lengths."""
        large = spools.find(text) if text.startswith(spools.SPOOLED) else None
        data = b"" if large else text.encode()
        size, digest = len(large or data), large.digest if large else hashlib.sha256(data).digest()
        if self._key is not None:  # or the catalog would confirm a guess at the content
            digest = self._key.derived(b"digest", digest)

        def content(name: str) -> Iterator[Bytes]:
            chunks: Iterable[Bytes] = large.chunks() if large else spools.chunks_of(data)
            for place, chunk in enumerate(chunks):
                if self._needs:
                    chunk = self._encoded(chunk, _context_of(name, size, place))  # noqa: PLW2901
                    yield len(chunk).to_bytes(_LENGTH_BYTES)
                yield chunk

        return store.put(f"{self._stored_needs}:{digest.hex()}", size, content)

    def _download(self, envelope: str, key: Key | None, is_coded: bool, spools_large: bool) -> str:
        if self.store is None or (reference := reference_in(envelope)) is None:
            raise PayloadUnavailableError(_DAMAGED)
        name, _, size = reference
        chunks = self.store.get(name, size)
        if key is not None or is_coded:
            chunks = (
                self._decoded(part, _context_of(name, size, place), key, is_coded)
                for place, part in enumerate(_parts_in(chunks))
            )
        if spools_large and size > limits.PAYLOAD_BYTES:
            return spools.spool_chunks(_complete(chunks, size))
        data = bytearray()
        for chunk in _complete(chunks, size):
            data += chunk
        return data.decode()


def _belongs_in_store(text: str) -> bool:
    if len(text) < FEWEST_STORED_CHARACTERS:
        return text.startswith(spools.SPOOLED)
    return len(text) >= limits.STORED_FROM_BYTES or len(text.encode()) >= limits.STORED_FROM_BYTES


def _context_of(name: str, size: int, place: int) -> bytes:
    """Binds a part to its place, so that parts cannot be swapped or left out."""
    return f"{name}/{size}/{place}".encode()


def _parts_in(chunks: Iterable[Bytes]) -> Iterator[bytes]:
    waiting = bytearray()
    for chunk in chunks:
        waiting += chunk
        while len(waiting) >= (end := _LENGTH_BYTES + int.from_bytes(waiting[:_LENGTH_BYTES])):
            yield bytes(memoryview(waiting)[_LENGTH_BYTES:end])
            del waiting[:end]


def _complete(chunks: Iterable[Bytes], size: int) -> Iterator[Bytes]:
    for chunk in chunks:
        size -= len(chunk)
        yield chunk
    if size:
        raise PayloadUnavailableError(_DAMAGED)


def _quoted_in_failure(reason: str, envelope: str) -> str:
    """See `dtpg.failure_with_reason`."""
    failure = msgspec.json.decode(envelope)["failure"]
    failure["message"] += f": {reason}"
    return msgspec.json.encode(failure).decode()


def _checked_codec(codec: object) -> PayloadCodec | None:
    if codec is None:
        return None
    if isinstance(codec, PayloadCodec) and not isinstance(codec, type):
        return codec
    raise ConfigurationError(
        "The codec must be an object with encode(bytes) and decode(bytes), not "
        f"{'the class ' + codec.__name__ if isinstance(codec, type) else type(codec).__name__}."
    )
