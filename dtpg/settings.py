"""Settings: arguments, then the environment, then `.env` in the current folder."""

import pkgutil
import re
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import AliasChoices, Field, PrivateAttr, SecretStr, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, SettingsConfigDict

from dtpg.model.at_rest import NOTHING, AtRest, of_worker
from dtpg.model.errors import ConfigurationError, DtpgError
from dtpg.model.hubs import DEFAULT_SCHEMA, checked_schema
from dtpg.model.labels import parse_labels

EXAMPLE_URL = "postgresql://user:password@host:5432/database"

S = TypeVar("S", bound=BaseSettings)

workers_schema: ContextVar[str] = ContextVar("workers_schema")
"""Set for code that a worker calls, so that a client made there stays in the worker's hub."""
_hubs_of_workers: dict[object, str] = {}

_Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_LONGEST_WAIT = 2_000_000  # seconds: a wait on a socket counts milliseconds in 31 bits
_SCHEME = re.compile(r"(?P<dialect>[\w:]+)(?:\+(?P<driver>\w+))?://")


def variables_config(prefix: str) -> SettingsConfigDict:
    """Read each field from the variable that has its name after `prefix`, and from no other."""
    return SettingsConfigDict(
        # With `env_prefix`, pydantic-settings before 2.11 also reads the bare name from .env.
        alias_generator=lambda field: f"{prefix}{field.upper()}",
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",
        frozen=True,
        hide_input_in_errors=True,
    )


class Settings(BaseSettings):
    """Everything that can be set from outside. Make one with `load_settings`."""

    model_config = variables_config("DTPG_")

    database_url: SecretStr = Field(
        default=SecretStr(""), validation_alias=AliasChoices("DTPG_DATABASE_URL", "DATABASE_URL")
    )
    hub_schema: str = Field(default=DEFAULT_SCHEMA, validation_alias="DTPG_SCHEMA")
    """The schema of the hub, where a database has several."""
    listen_url: SecretStr | None = None
    """A direct connection for notifications, where `database_url` goes through a pooler."""
    labels: str = ""
    """A worker's, as in `region=eu,gpu=a100`."""
    call_timeout: Annotated[_Seconds, Field(le=_LONGEST_WAIT)] = 30.0
    """The deadline of a client's call, reconnections included."""
    start_timeout: _Seconds = 30.0
    """How long `Worker.start()` waits for the server."""
    turn_warning: _Seconds = 5.0
    """An orchestrator's turn that runs longer than this is named in the log."""
    transaction_pool_size: Annotated[int, Field(gt=0)] = 10
    """The most transactional activities that a worker runs at once, each on a connection."""
    max_processes: Annotated[int | None, Field(gt=0)] = None
    """How many child processes a worker keeps for its activities. By default, one for each core."""
    payload_budget_mib: Annotated[int, Field(gt=0)] = 128
    """With this much in large payloads of one kind of work, a worker takes only small items."""
    poll_interval: _Seconds = 1.0
    """How often to look for what a notification did not announce."""
    dashboard_token: SecretStr | None = None
    """What a visitor must show. Without one, the dashboard answers only this machine."""
    payload_store: SecretStr | None = None
    """The URL of the bucket or folder for large payloads."""
    codec: str | None = None
    """A `PayloadCodec`, or a class of one that takes no arguments, as in `module:name`."""
    _at_rest: AtRest = PrivateAttr(NOTHING)

    @property
    def at_rest(self) -> AtRest:
        """The keys and the last two, unless the constructor's arguments have replaced them."""
        return self._at_rest

    @property
    def conninfo(self) -> str:
        """The database's URL, as libpq takes it."""
        return _for_libpq(self.database_url, "The database URL")

    @property
    def listen_conninfo(self) -> str | None:
        """The direct URL, as libpq takes it, if there is one."""
        return _for_libpq(self.listen_url, "The listen URL") if self.listen_url else None


class _Schema(BaseSettings):
    """Reads DTPG_SCHEMA, which must not count as unset when it is empty."""

    model_config = variables_config("DTPG_") | SettingsConfigDict(env_ignore_empty=False)

    name: str | None = Field(default=None, validation_alias="DTPG_SCHEMA")


class _Keys(BaseSettings):
    """Reads DTPG_ENCRYPTION_KEYS. A secret that came out empty must not turn encryption off."""

    model_config = variables_config("DTPG_") | SettingsConfigDict(env_ignore_empty=False)

    encryption_keys: SecretStr | None = None
    """With commas between them. The first encrypts, and all decrypt."""
    encryption_key: SecretStr | None = None
    """Read only to be refused: ignoring this slip would leave payloads unencrypted."""


def load_schema(schema: str | None = None) -> str:
    """Return the hub's schema: the one given, else the worker's, DTPG_SCHEMA or the default."""
    return chosen_schema(schema) or DEFAULT_SCHEMA


def chosen_schema(schema: str | None) -> str | None:
    """Like `load_schema`, but None where nothing has chosen a hub."""
    if schema is not None:
        return checked_schema(schema)
    if (of_caller := workers_schema.get(None)) is not None:
        return of_caller
    name = _read(_Schema).name
    return None if name is None else checked_schema(name, "DTPG_SCHEMA")


def note_hub(worker: object, schema: str) -> Callable[[], object]:
    """Note a worker's hub, until that object is gone or the returned function is called."""
    _hubs_of_workers[key := object()] = schema
    return weakref.finalize(worker, _hubs_of_workers.pop, key)


def check_default_is_meant() -> None:
    """Refuse a client that has fallen back on the default hub, beside a worker in another."""
    of_caller = workers_schema.get(None)
    for schema in [of_caller] if of_caller else _hubs_of_workers.copy().values():
        if schema != DEFAULT_SCHEMA:
            raise ConfigurationError(
                f'This client names no hub, and would use "{DEFAULT_SCHEMA}", but a worker of this '
                f'process is in "{schema}". Make the client with schema="{schema}" or '
                f'schema="{DEFAULT_SCHEMA}", or set DTPG_SCHEMA before it is made.'
            )


def load_settings(
    database_url: str | None = None,
    *,
    schema: str | None = None,
    listen_url: str | None = None,
    at_rest: AtRest = NOTHING,
) -> Settings:
    """Read the settings, or raise `ConfigurationError` with the fix."""
    configured = _read(Settings)
    arguments: dict[str, object] = {"hub_schema": load_schema(schema)}
    if database_url is not None and database_url != configured.database_url.get_secret_value():
        # A configured listen URL belongs to the configured database, not to this one.
        arguments |= {"database_url": SecretStr(database_url), "listen_url": None}
    if listen_url:
        arguments["listen_url"] = SecretStr(listen_url)
    settings = configured.model_copy(update=arguments)
    settings._at_rest = _completed(at_rest.over(of_worker.get()), configured)

    if not settings.conninfo:
        # An empty argument is a mistake. Falling back to the environment would hide it.
        cause = "No database URL is set" if database_url is None else "The database URL is empty"
        raise ConfigurationError(
            f"{cause}. Set DATABASE_URL in the environment or in .env, such as {EXAMPLE_URL}"
        )
    _ = settings.listen_conninfo  # Refuse a wrong one now, not when it is first used.
    return settings


def _completed(chosen: AtRest, configured: Settings) -> AtRest:
    variables = _read(_Keys)
    keys, store, codec = variables.encryption_keys, configured.payload_store, None
    if variables.encryption_key and keys is None and chosen.keys is None:
        raise ConfigurationError(
            "DTPG_ENCRYPTION_KEY is not a setting, so nothing would be encrypted. Name it "
            "DTPG_ENCRYPTION_KEYS."
        )
    if chosen.codec is None and configured.codec is not None:
        try:
            found = pkgutil.resolve_name(configured.codec)
            codec = found() if isinstance(found, type) else found
        except (ImportError, AttributeError, ValueError, TypeError) as error:
            raise ConfigurationError(
                f"DTPG_CODEC cannot be loaded: {error}. Write it as module:name, with that module "
                "installed or on PYTHONPATH."
            ) from None
    keys_text, url = (None if one is None else one.get_secret_value() for one in (keys, store))
    return chosen.over(AtRest.of(keys_text, url, codec))


def load_labels() -> dict[str, str]:
    text = _read(Settings).labels
    try:
        return parse_labels([text])
    except DtpgError as error:
        raise ConfigurationError(f"DTPG_LABELS is wrong. {error}") from None


def load_dashboard_token() -> str | None:
    token = _read(Settings).dashboard_token
    return None if token is None else token.get_secret_value()


def _read(settings: type[S]) -> S:
    try:
        return settings()
    except ValidationError as error:
        problem = " ".join(_explain(found) for found in error.errors())
    except UnicodeError:
        problem = f"{Path('.env').absolute()} is not UTF-8 text. Save it as UTF-8."
    except OSError as error:
        problem = f"{Path('.env').absolute()} cannot be read: {error.strerror}."
    # Raised out here because the caught error holds the file's content, passwords included.
    raise ConfigurationError(problem)


def _explain(problem: ErrorDetails) -> str:
    variable = str(problem["loc"][0])
    if problem["type"] == "less_than_equal":
        return f"{variable} must be at most {problem['ctx']['le']:.0f}."
    annotation = Settings.model_fields[variable.removeprefix("DTPG_").lower()].annotation
    if annotation in (int, int | None):
        return f"{variable} must be a positive whole number."
    return f"{variable} must be a positive number of seconds, such as 30 or 0.5."


def _for_libpq(secret: SecretStr, subject: str) -> str:
    url = secret.get_secret_value().strip()
    # `docker run --env-file` and cmd.exe keep the quotes around a value.
    if url[:1] in {'"', "'"} and url.endswith(url[0]):
        url = url[1:-1].strip()
    scheme = _SCHEME.match(url)
    if scheme is None:
        return url
    if scheme["dialect"].lower() not in {"postgres", "postgresql"}:
        raise ConfigurationError(
            f"{subject} is not a PostgreSQL URL. Write it as {EXAMPLE_URL}, in "
            "DTPG_DATABASE_URL if the application needs its own DATABASE_URL."
        )
    rest = url[scheme.end() :]
    if scheme["driver"] == "asyncpg":
        rest = re.sub(r"(?<=[?&])ssl=(?=(disable|allow|prefer|require|verify-))", "sslmode=", rest)
    return f"postgresql://{rest}"
