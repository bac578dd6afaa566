"""Opens connections, and explains a failure without giving away the password."""

import re
from typing import Any
from urllib.parse import parse_qs

import psycopg
from psycopg.conninfo import conninfo_to_dict

from dtpg.model.errors import (
    ConfigurationError,
    DatabaseUnavailableError,
    DtpgError,
    LoginRefusedError,
)
from dtpg.store import forks
from dtpg.store.deadlines import slowdown

_CONNECT_SECONDS = 3
_LONGEST_CONNECT_SECONDS = 60
_TRIES_BESIDE_FORKS = 3

# The system's defaults take from minutes to hours to notice that a server has gone.
_DEFAULTS = {
    "keepalives": 1,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "keepalives_count": 3,
    "tcp_user_timeout": 20_000,
    "client_encoding": "UTF8",
    "target_session_attrs": "read-write",
}

_UNAVAILABLE = (DatabaseUnavailableError, "PostgreSQL at {place} is not available")
_REFUSED = (LoginRefusedError, "PostgreSQL at {place} refused the login")
_MISCONFIGURED = (ConfigurationError, "The connection to PostgreSQL at {place} is set up wrongly")
_UNREACHABLE = (DatabaseUnavailableError, "Cannot reach PostgreSQL at {place}")

# libpq gives no SQLSTATE for a failed connection, so here alone the text is read. Passing causes
# come first: one error can list several attempts, and a worker gives up on a refused login.
_CAUSES = (
    (
        r"the database system is|not currently accepting connections",
        _UNAVAILABLE,
        "Try again shortly.",
    ),
    (
        r"too many (clients|connections)|remaining connection slots|no more connections allowed",
        _UNAVAILABLE,
        "Close other connections, or raise the connection limit.",
    ),
    (
        r"session is read-only|hot standby mode",
        _UNAVAILABLE,
        "dtpg writes: point the database URL at the primary server.",
    ),
    (
        r"authentication failed|no password supplied",
        _REFUSED,
        "Check the user and the password in the database URL.",
    ),
    (
        r"role .* (does not exist|is not permitted to log in)",
        _REFUSED,
        "Check the user in the database URL.",
    ),
    (
        r"database .* does not exist|no such database",
        _REFUSED,
        "Create the database, or correct its name in the database URL.",
    ),
    (r"permission denied for database", _REFUSED, "Grant the user CONNECT on the database."),
    (r"pg_hba\.conf", _REFUSED, "Allow this user and host in the server's pg_hba.conf."),
    (
        r"invalid .*(value|port)|bad value|could not match \d|of service|certificate file",
        _MISCONFIGURED,
        "Correct the database URL.",
    ),
    (
        r"does not support SSL|certificate verify failed|does not match host name",
        _UNREACHABLE,
        "Check sslmode and sslrootcert in the database URL.",
    ),
    (
        r"\S",
        _UNREACHABLE,
        "Check that the server is running, and the host and port in the database URL.",
    ),
)
_ATTEMPT_PREFIX = re.compile(r".*(connection (failed|is bad)|connection to server .*? failed): ")


def connect(conninfo: str, *, application_name: str = "dtpg") -> psycopg.Connection[Any]:
    """Open an autocommit connection, or raise what `explain_connect_error` gives."""
    options = connection_options(conninfo, application_name)
    try:
        return _connect_unshared(conninfo, options)
    except (psycopg.Error, UnicodeError) as error:
        explained = explain_connect_error(error, conninfo)
    # Raised out here so that psycopg's error, which holds the password, is not chained to it.
    raise explained


def _connect_unshared(conninfo: str, options: dict[str, Any]) -> psycopg.Connection[Any]:
    """A child that was forked while connecting has the socket, so such a connection is replaced."""
    tries_left = _TRIES_BESIDE_FORKS
    while True:
        earlier_forks, tries_left = forks.count(), tries_left - 1
        connection = psycopg.connect(conninfo, **options)
        forks.keep_from_children(connection.pgconn)
        if forks.count() == earlier_forks or not tries_left:
            return connection
        connection.close()


def connection_options(conninfo: str, application_name: str = "dtpg") -> dict[str, Any]:
    """Return psycopg's keyword arguments for a connection, leaving out what the URL sets.

    Raises `ConfigurationError` for a malformed URL.
    """
    given = _parse(conninfo)
    if given is None:
        raise _malformed(conninfo)
    seconds = min(int(_CONNECT_SECONDS * slowdown()), _LONGEST_CONNECT_SECONDS)
    defaults = {**_DEFAULTS, "connect_timeout": seconds, "application_name": application_name}
    return {"autocommit": True} | {key: defaults[key] for key in defaults if key not in given}


def explain_connect_error(error: BaseException, conninfo: str) -> DtpgError:
    """Say why a connection failed and what to do. Only `DatabaseUnavailableError` may pass.

    Raise the result outside the `except` block, so that `error` is not chained to it.
    """
    given = _parse(conninfo)
    if given is None or isinstance(error, UnicodeError):
        return _malformed(conninfo)
    text = str(error).strip() or type(error).__name__
    line, (error_class, headline), fix = next(
        (line, kind, fix)
        for pattern, kind, fix in _CAUSES
        for line in text.splitlines()
        if re.search(pattern, line)
    )
    cause = _ATTEMPT_PREFIX.sub("", line).removeprefix("FATAL:").strip(" .\t")
    return error_class(f"{headline.format(place=_place(given))}: {cause}. {fix}")


def _place(given: dict[str, Any]) -> str:
    host = given.get("host") or given.get("hostaddr") or "the default host"
    return f"{host}:{given['port']}" if given.get("port") else str(host)


def _parse(conninfo: str) -> dict[str, Any] | None:
    """Return None unless libpq reads the URL as it was meant.

    After an unescaped @ or /, libpq takes the rest of a password for the host, port or database,
    and would send it to a name server and print it.
    """
    if "\0" in conninfo or "@" in _after_credentials(conninfo).partition("?")[0]:
        return None
    try:
        given = conninfo_to_dict(conninfo)
    except (psycopg.Error, UnicodeError):
        return None
    return given if re.fullmatch(r"[\d,]*", str(given.get("port", ""))) else None


def _after_credentials(conninfo: str) -> str:
    """Return a URL from its host on, and nothing for the key=value form."""
    url = re.match(r"postgres(?:ql)?://(?:[^@/]*@)?(.*)", conninfo, re.DOTALL)
    return url[1] if url else ""


def _malformed(conninfo: str) -> ConfigurationError:
    from dtpg.settings import EXAMPLE_URL  # late, so that a renewer need not load pydantic

    # libpq's own complaint quotes the URL, so it is never passed on.
    rest = _after_credentials(conninfo)
    parameters = parse_qs(rest.partition("?")[2])
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    may_be_password = "@" in rest or any("password" in name for name in parameters)
    if not may_be_password and (unknown := sorted(parameters.keys() - known)):
        return ConfigurationError(
            f"The database URL has parameters that PostgreSQL does not know: {', '.join(unknown)}. "
            "Remove them, in DTPG_DATABASE_URL if the application needs them in DATABASE_URL."
        )
    return ConfigurationError(
        f"The database URL is malformed. Write it as {EXAMPLE_URL}, with special characters in "
        "the password percent-encoded (@ as %40, / as %2F, % as %25, a space as %20)."
    )
