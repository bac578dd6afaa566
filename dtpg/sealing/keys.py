"""Authenticated encryption under a list of keys. The first encrypts, and all decrypt."""

import base64
import hmac
import os
import re
from collections.abc import Sequence
from functools import lru_cache

from dtpg.model.errors import ConfigurationError, PayloadUnavailableError
from dtpg.model.spools import Bytes

_KEY = re.compile(r"[A-Za-z0-9+/_-]{43}=?")
_SALT_BYTES = _NONCE_BYTES = 12
_HEAD_BYTES = _SALT_BYTES + _NONCE_BYTES
_USES_OF_A_SALT = 2**24
"""Random nonces are safe for about 2**32 messages, which a busy hub would send in a few days."""


def new_key() -> str:
    return base64.urlsafe_b64encode(os.urandom(32)).decode()


class Key:
    """AES-256-GCM, under keys that are derived from this one and a random salt."""

    def __init__(self, secret: bytes) -> None:
        try:
            from cryptography.exceptions import InvalidTag
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM
        except ImportError:
            raise ConfigurationError(
                "Encryption needs the cryptography library: pip install 'dtpg[encryption]'"
            ) from None
        self._secret, self._invalid = secret, InvalidTag
        self.id = self.derived(b"id", b"").hex()[:12]
        """Stored with each payload. It tells nothing of the key."""
        self._cipher_for = lru_cache(4096)(lambda salt: AESGCM(self.derived(b"cipher", salt)))
        self._current: tuple[bytes, AESGCM]
        self._renew()

    def _renew(self) -> None:
        salt = os.urandom(_SALT_BYTES)
        self._current, self._uses_left = (salt, self._cipher_for(salt)), _USES_OF_A_SALT

    def derived(self, purpose: bytes, data: bytes) -> bytes:
        return hmac.digest(self._secret, b"dtpg %s\0%s" % (purpose, data), "sha256")

    def encrypt(self, data: Bytes, context: bytes) -> bytes:
        """`context` is not stored, and must be the same to decrypt."""
        self._uses_left -= 1
        if self._uses_left < 0:
            self._renew()
        (salt, cipher), nonce = self._current, os.urandom(_NONCE_BYTES)
        return salt + nonce + cipher.encrypt(nonce, data, context)

    def decrypt(self, data: bytes, context: bytes) -> bytes:
        cipher = self._cipher_for(data[:_SALT_BYTES])
        try:
            return cipher.decrypt(data[_SALT_BYTES:_HEAD_BYTES], data[_HEAD_BYTES:], context)
        except (self._invalid, ValueError):
            raise PayloadUnavailableError(
                f"It was changed after it was encrypted with the key {self.id}. Restore it from a "
                "backup."
            ) from None


def parse_keys(texts: Sequence[str]) -> list[Key]:
    """An error names a key by its place, since a mistyped one is still nearly the secret."""
    for place, text in enumerate(texts, 1):
        if not _KEY.fullmatch(text):
            raise ConfigurationError(
                f"Encryption key {place} of {len(texts)} is malformed: a key is 32 bytes in "
                "base64. Make one with `dtpg keygen`, and separate several with commas in "
                "DTPG_ENCRYPTION_KEYS, or give them as a list in encryption_keys=."
            )
    return [Key(base64.urlsafe_b64decode(f"{text}=")) for text in texts]
