"""Turns the server's errors into dtpg's, by code and never by message."""

import re

import psycopg

from dtpg.model import errors
from dtpg.model.hubs import DEFAULT_SCHEMA, migrate_command
from dtpg.model.limits import storable_text

SCHEMA_VERSION = 2


class LeaseLostError(errors.DtpgError):
    """The worker was taken for dead, and what it held has gone to others."""


class OutcomeUnknownError(errors.DatabaseUnavailableError):
    """The call failed, but perhaps only after its commit, in sending its notifications."""


_OWN: dict[str, type[errors.DtpgError]] = {
    "DT400": errors.InvalidArgumentError,
    "DT404": errors.OrchestrationNotFoundError,
    "DT406": errors.ScheduleNotFoundError,
    "DT409": errors.OrchestrationAlreadyExistsError,
    "DT410": errors.OrchestrationFinishedError,
    "DT412": errors.OrchestrationStateError,
    "DT413": errors.LimitExceededError,
    "DT419": LeaseLostError,
}
# A lost connection, a shutdown, a full disk or memory, and a primary that has become a standby.
_UNAVAILABLE = ("08", "57P", "53", "25006")
# A prepared statement is gone, or a migration has outdated it. A new connection prepares anew.
_STALE_STATEMENT = ("26000", "42P05", "0A000", "XX000")
_MISSING = ("3F000", "42883", "42P01")
# dtpg's own refusals, and JSON that cannot be read. The context of the latter quotes users' data.
_BEFORE_ANY_COMMIT = ("DT", "22P")
WORK_OF_PROCEDURES = {"exchange": "apply_batch", "submit": "request"}
"""Each procedure that commits midway, and the function that does its work before that."""
_DO_LESS = "do less in one step, with ctx.map or smaller payloads."


def refusal(code: str, message: str) -> errors.DtpgError:
    return _OWN[code](message) if code in _OWN else errors.DatabaseError(message, code)


def translate(error: psycopg.Error, schema: str, *, is_atomic: bool = False) -> errors.DtpgError:
    """`is_atomic` is for a caller which knows that it called no procedure that commits midway."""
    code = error.sqlstate or ""
    message = error.diag.message_primary or str(error).partition("\n")[0]
    is_lost = not code and isinstance(error, psycopg.OperationalError | psycopg.InterfaceError)
    is_stale = code in _STALE_STATEMENT and not error.diag.context
    if is_lost or is_stale or code.startswith(_UNAVAILABLE):
        return errors.DatabaseUnavailableError(f"The connection to PostgreSQL failed: {message}")
    if code in _MISSING and not error.diag.context:
        check = "" if schema == DEFAULT_SCHEMA else "check that name, or for a new hub "
        return errors.SchemaMismatchError(
            f"The database has no {hub_in(schema)}: {check}run `{migrate_command(schema)}`."
        )
    if code == "42501":
        return errors.PermissionDeniedError(
            f"The database refused the call: {message}. Grant this role the rights that it needs."
        )
    if _may_follow_the_commit(code, error.diag.context or "", is_atomic):
        return OutcomeUnknownError(f"A call to PostgreSQL was interrupted: {message}")
    return refusal(code, message)


def _may_follow_the_commit(code: str, call_stack: str, is_atomic: bool) -> bool:
    """Only an error within the work of a procedure that commits midway has undone that work.

    A timeout has one code on both sides of that commit, so there the call stack must decide. A code
    of its own would need an exception block, which is a subtransaction in every call.
    """
    if not call_stack:
        return code == "57014"
    if is_atomic or code.startswith(_BEFORE_ANY_COMMIT):
        return False
    # The words around a signature are translated, and the signature is not.
    frames = set(re.findall(r"(\w+)\(", call_stack))
    if frames.intersection(WORK_OF_PROCEDURES.values()):
        return False
    return not frames.isdisjoint(WORK_OF_PROCEDURES)


def is_contention(error: errors.DtpgError) -> bool:
    """Whether the call lost out to another transaction, and changed nothing."""
    return isinstance(error, errors.DatabaseError) and error.sqlstate in ("55P03", "40P01", "40001")


def is_bad_data(error: errors.DtpgError) -> bool:
    """Whether the same values will be refused however often they are sent."""
    return isinstance(error, errors.DatabaseError) and error.sqlstate[:2] in ("22", "23", "54")


def explain_refusal(action: str, error: errors.DatabaseError) -> str:
    """Say what the database would not do, why, and what to change."""
    if error.sqlstate == "57014":
        fix = f"Raise statement_timeout for the worker's role, or {_DO_LESS}"
    elif error.sqlstate.startswith(("08", "25P04")):
        fix = (
            "Raise transaction_timeout, the pooler's query timeout or DTPG_CALL_TIMEOUT, "
            f"whichever ends the call, or {_DO_LESS}"
        )
    else:
        fix = f"Look in the server's log for the cause (SQLSTATE {error.sqlstate})."
    return storable_text(f"The database refused to {action}: {str(error).rstrip('.')}. {fix}")


def hub_in(schema: str) -> str:
    return "dtpg schema" if schema == DEFAULT_SCHEMA else f'dtpg hub in the schema "{schema}"'


def check_schema(schema: str, version: int, oldest_supported: int) -> None:
    hub = "The database" if schema == DEFAULT_SCHEMA else f'The hub "{schema}"'
    if version < SCHEMA_VERSION:
        raise errors.SchemaMismatchError(
            f"{hub} has dtpg schema {version} and this release needs {SCHEMA_VERSION}: "
            f"run `{migrate_command(schema)}`."
        )
    if oldest_supported > SCHEMA_VERSION:
        raise errors.SchemaMismatchError(
            f"{hub} has dtpg schema {version}, which is too new for this release (schema "
            f"{SCHEMA_VERSION}): upgrade the dtpg package."
        )
