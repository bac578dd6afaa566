"""Where stored payloads are kept: a bucket of a cloud's object store, or a folder."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import SplitResult, parse_qsl, urlsplit

from dtpg.model.errors import ConfigurationError, PayloadUnavailableError
from dtpg.model.spools import CHUNK_BYTES, Bytes

_PART_BYTES = 8 * 1024 * 1024
_PATIENCE = 10
"""A request for an object of several parts may take this many times as long as another."""
_EXAMPLES = "s3://bucket/prefix, gs://bucket/prefix, az://container/prefix or file:///folder"


class StoreOutageError(PayloadUnavailableError, ConnectionError):
    """The payload store did not answer, or refused. Trying again may succeed."""


class MissingObjectError(PayloadUnavailableError):
    """The store does not have the object, perhaps because it was deleted a moment ago."""


class Bucket(Protocol):
    """Keeps objects by name. Any error is an outage, except FileNotFoundError for an object."""

    def put(self, name: str, chunks: Iterable[Bytes], size: int) -> None:
        """Return once it is durable. `size` is only about right."""

    def get(self, name: str, size: int) -> Iterator[Bytes]: ...

    def has(self, name: str) -> bool: ...

    def delete(self, name: str) -> None: ...


def location_of(url: str) -> str:
    """Return the URL without its options, which may hold a secret."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path.rstrip('/')}"


def open_bucket(url: str, schema: str, timeout: float, is_in_use: Callable[[], bool]) -> Bucket:
    """Each hub has a folder or a prefix of its own. Nothing is connected to yet."""
    try:
        parts = urlsplit(url)
    except ValueError:
        parts = urlsplit("")
    if parts.scheme == "file" and parts.netloc in ("", "localhost") and parts.path[:1] == "/":
        from urllib.request import url2pathname  # which is slow to import

        return _Folder(Path(url2pathname(parts.path)) / schema, is_in_use)
    if parts.scheme in ("s3", "gs", "az") and parts.netloc and "@" not in parts.netloc:
        return _Cloud(parts, schema, timeout)
    raise ConfigurationError(
        f"The payload store (DTPG_PAYLOAD_STORE) must be a URL such as {_EXAMPLES}."
    )


@contextmanager
def translated_errors(location: str) -> Iterator[None]:
    try:
        yield
    except PayloadUnavailableError:
        raise
    except Exception as error:
        reason = str(error).partition("\n")[0][:500]
        raise StoreOutageError(f"The payload store {location} is unavailable: {reason}") from None


class _Folder:
    """obstore can also write to a folder, but does not flush what it writes to the disk."""

    def __init__(self, path: Path, is_in_use: Callable[[], bool]) -> None:
        """`is_in_use` says whether the hub has objects there."""
        self._path, self._is_in_use, self._was_made = path, is_in_use, False

    def put(self, name: str, chunks: Iterable[Bytes], size: int) -> None:
        # A store's missing folder is mistyped or not mounted, and no other process would read one
        # that was made here. The hub's is made only once, since its volume is away if it vanishes.
        _require_folder(self._path.parent, "Mount or create it. Check its spelling")
        if not self._was_made and (self._path.is_dir() or not self._is_in_use()):
            self._path.mkdir(exist_ok=True)
            _flush_folder(self._path.parent)
            self._was_made = True
        with self._existing(name).open("wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        _flush_folder(self._path)

    def get(self, name: str, size: int) -> Iterator[Bytes]:
        with self._existing(name).open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk

    def has(self, name: str) -> bool:
        return (self._path / name).exists()

    def delete(self, name: str) -> None:
        self._existing(name).unlink()

    def _existing(self, name: str) -> Path:
        _require_folder(self._path, "Check that it is mounted")
        self._was_made = True
        return self._path / name


def _require_folder(path: Path, fix: str) -> None:
    if not path.is_dir():
        raise OSError(
            f"There is no folder {path}. {fix}, and that DTPG_PAYLOAD_STORE is the same everywhere."
        )


def _flush_folder(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class _Cloud:
    """S3, Google Cloud Storage or Azure Blob Storage. The URL's query has obstore's options."""

    def __init__(self, url: SplitResult, schema: str, timeout: float) -> None:
        try:
            from obstore.store import from_url
        except ImportError:
            raise ConfigurationError(
                f"A payload store on {url.scheme}:// needs obstore: pip install 'dtpg[store]'"
            ) from None
        options: Any = dict(parse_qsl(url.query))
        try:
            self._store, self._patient_store = (
                from_url(
                    f"{url.scheme}://{url.netloc}{url.path.rstrip('/')}/{schema}",
                    config=options,
                    # Only an endpoint that the user has written with http:// goes without TLS.
                    client_options={"allow_http": True, "timeout": timedelta(seconds=seconds)},
                    # Whoever waits for the payload tries again, and knows for how long to.
                    retry_config={"max_retries": 1, "retry_timeout": timedelta(seconds=5)},
                )
                for seconds in (timeout, _PATIENCE * timeout)
            )
        except Exception as error:  # whose text may quote a credential
            raise ConfigurationError(
                f"The payload store {location_of(url.geturl())} cannot be set up "
                f"({type(error).__name__}). Check its options and the provider's variables."
            ) from None

    def put(self, name: str, chunks: Iterable[Bytes], size: int) -> None:
        if size <= _PART_BYTES:
            self._store.put(name, b"".join(chunks), use_multipart=False)
        else:
            self._patient_store.put(
                name, map(bytes, chunks), chunk_size=_PART_BYTES, max_concurrency=3
            )

    def get(self, name: str, size: int) -> Iterator[Bytes]:
        store = self._store if size <= _PART_BYTES else self._patient_store
        return map(memoryview, store.get(name).stream(min_chunk_size=CHUNK_BYTES))

    def has(self, name: str) -> bool:
        try:
            self._store.head(name)
        except FileNotFoundError:
            return False
        return True

    def delete(self, name: str) -> None:
        self._store.delete(name)
