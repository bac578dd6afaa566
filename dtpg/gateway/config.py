"""Where a gateway listens, whom it lets in, and which hubs it serves."""

import ipaddress
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec
from pydantic import SecretStr
from pydantic_settings import BaseSettings

from dtpg.model.errors import ConfigurationError
from dtpg.settings import load_schema, load_settings, variables_config

DEFAULT_HUB = "default"
_SHORTEST_TOKEN = 16


class _Environment(BaseSettings):
    """The gateway's own environment variables."""

    model_config = variables_config("DTPG_GATEWAY_")

    token: SecretStr = SecretStr("")
    hubs: SecretStr = SecretStr("{}")


class HubAddress(NamedTuple):
    """Where a task hub is. A URL of None is the configured database."""

    database_url: str | None
    schema: str


@dataclass(frozen=True)
class Config:
    """All that a gateway is started with."""

    address: str
    hubs: dict[str, HubAddress] = field(repr=False)
    """By name, in lower case."""
    token: str = field(repr=False)
    tls: tuple[bytes, bytes] | None = field(repr=False)
    """The private key and the certificate chain."""
    drain_timeout: float


def load_config(
    *,
    host: str,
    port: int,
    hubs: Sequence[str],
    database_url: str | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    insecure: bool,
    drain_timeout: float,
) -> Config:
    load_settings("host=unused")  # says what is wrong with .env, if anything is
    environment = _Environment()
    token = environment.token.get_secret_value().strip()
    if token and (len(token) < _SHORTEST_TOKEN or not (token.isascii() and token.isprintable())):
        raise ConfigurationError(
            f"DTPG_GATEWAY_TOKEN must be at least {_SHORTEST_TOKEN} printable ASCII characters. "
            "Make one with `openssl rand -hex 32`."
        )
    tls = _read_tls(tls_cert, tls_key)
    host = "127.0.0.1" if host == "localhost" else host.strip("[]")
    if not (_is_loopback(host) or insecure or (token and tls)):
        raise ConfigurationError(
            f"Listening on {host} needs DTPG_GATEWAY_TOKEN, --tls-cert and --tls-key. Without "
            "them, others can read and change every orchestration. If the network itself "
            "prevents that, add --insecure."
        )
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    served = _hubs(hubs, environment.hubs.get_secret_value(), database_url)
    return Config(address, served, token, tls, drain_timeout)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _read_tls(certificate: Path | None, key: Path | None) -> tuple[bytes, bytes] | None:
    if certificate is None and key is None:
        return None
    if certificate is None or key is None:
        raise ConfigurationError("TLS needs both --tls-cert and --tls-key.")
    try:
        return key.read_bytes(), certificate.read_bytes()
    except OSError as error:
        raise ConfigurationError(f"{error.filename} cannot be read: {error.strerror}.") from None


def _hubs(options: Sequence[str], as_json: str, database_url: str | None) -> dict[str, HubAddress]:
    try:
        pairs = [*msgspec.json.decode(as_json, type=dict[str, str | None]).items()]
    except msgspec.MsgspecError:
        raise ConfigurationError(
            'DTPG_GATEWAY_HUBS must be a JSON object, as in {"orders": "postgresql://..."}.'
        ) from None
    for option in options:
        hub, has_url, url = option.partition("=")
        pairs.append((hub, url if has_url else None))
    served: dict[str, HubAddress] = {}
    for hub, own_url in pairs or [(DEFAULT_HUB, None)]:
        name, has_schema, schema = hub.strip().partition(":")
        if not name or "://" in hub:  # not shown: a URL may hold a password
            raise ConfigurationError(
                "Write a hub as NAME, NAME:SCHEMA, NAME=URL or NAME:SCHEMA=URL."
            )
        if name.lower() in served:
            raise ConfigurationError(f'The hub "{name}" is given more than once.')
        address = HubAddress(
            database_url if own_url is None else own_url,
            load_schema(schema if has_schema else None),
        )
        if address in served.values():
            raise ConfigurationError(
                f'The hub "{name}" has the same database and schema as another, so each would run '
                "the other's work. Give it one of its own, with NAME:SCHEMA or NAME=URL."
            )
        served[name.lower()] = address
    return served
