"""A hub is a schema, and a database can have several. This says what one may be called."""

import re

from dtpg.model.errors import ConfigurationError, DtpgError

DEFAULT_SCHEMA = "dtpg"
LONGEST_SCHEMA = 40
"""A hub's channels have its name in theirs, and PostgreSQL allows those 63 bytes."""

_OTHERS_SCHEMAS = re.compile(r"public|information_schema|pg_.*")


def checked_schema(name: object, subject: str = "The schema") -> str:
    """Accept only what reads the same in SQL, in a channel's name and on a command line."""
    if not isinstance(name, str):
        raise ConfigurationError(f"{subject} must be a string, not {type(name).__name__}.")
    if not name.strip():
        # Taking the default here would let a deploy with an unset variable join production.
        raise ConfigurationError(
            f"{subject} is empty. Name the hub's schema, or leave it out for `{DEFAULT_SCHEMA}`."
        )
    if _OTHERS_SCHEMAS.fullmatch(name):
        problem = "A hub needs a schema of its own"
    elif len(name) > LONGEST_SCHEMA:
        problem = f"It must have at most {LONGEST_SCHEMA} characters"
    elif not re.fullmatch(r"[a-z_][a-z0-9_]*", name):
        problem = "It must be lower-case letters, digits and underscores, and begin with no digit"
    else:
        return name
    raise ConfigurationError(f"{subject} is {name[:80]!r}. {problem}, such as {_nearest(name)}.")


def _nearest(name: str) -> str:
    plain = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_") or "staging"
    if plain[0].isdigit() or _OTHERS_SCHEMAS.fullmatch(plain):
        plain = f"dtpg_{plain}"
    return plain[:LONGEST_SCHEMA]


def name_hub(error: DtpgError, schema: str) -> DtpgError:
    """Have an error about something missing say where it was looked for, and return it."""
    if schema != DEFAULT_SCHEMA:
        error.args = (f'{error} The hub is "{schema}".',)
    return error


def migrate_command(schema: str) -> str:
    return "dtpg migrate" if schema == DEFAULT_SCHEMA else f"dtpg migrate --schema {schema}"
