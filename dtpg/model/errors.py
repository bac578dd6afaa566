"""The errors that dtpg raises."""


class DtpgError(Exception):
    """The base of every error that dtpg raises."""


class ConfigurationError(DtpgError, ValueError):
    """A setting, a registration or a filter is missing or wrong."""


class DatabaseUnavailableError(DtpgError, ConnectionError):
    """The server could not be reached in time. Trying again may succeed."""


class LoginRefusedError(DtpgError):
    """The server refused the role, its password or the database. Trying again will not help."""


class PermissionDeniedError(DtpgError):
    """The role lacks a privilege that the call needs."""


class SchemaMismatchError(DtpgError):
    """The database has no dtpg schema, or one that this release cannot use."""


class DatabaseError(DtpgError):
    """The server refused a call for a reason that dtpg has no better name for."""

    def __init__(self, message: str, sqlstate: str = "") -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


class InvalidArgumentError(DtpgError, ValueError):
    """A name, an id or an option cannot be used."""


class LimitExceededError(DtpgError, ValueError):
    """A payload, a name or a history is past its limit."""


class PayloadError(DtpgError, ValueError, TypeError):
    """A value cannot be encoded, or does not fit its annotation."""


class PayloadUnavailableError(DtpgError):
    """A payload cannot be read or stored here: a key is missing, or a codec or store failed."""


class OrchestrationNotFoundError(DtpgError, LookupError):
    """No orchestration has that instance id."""


class OrchestrationAlreadyExistsError(DtpgError):
    """The instance id is taken."""


class OrchestrationStateError(DtpgError):
    """The instance's status does not allow the call."""


class OrchestrationFinishedError(OrchestrationStateError):
    """The instance has ended, and takes no more events."""


class OrchestrationCancelledError(DtpgError):
    """Raised in an orchestrator, once for each request to cancel its instance."""


class OrchestrationTerminatedError(DtpgError):
    """The cause of a child's failure when it was terminated."""


class TaskCancelledError(DtpgError):
    """The awaited task was cancelled before it finished."""


class NonRetryableError(DtpgError):
    """Raise it, or a subclass, to fail a task whatever attempts its retry policy has left."""


class NotRegisteredError(NonRetryableError):
    """The cause of a failure on an unfiltered worker that has no code for the name."""


class UnknownOperationError(DtpgError, AttributeError):
    """The entity's class has no such operation. A signal then waits for a worker that has it."""


class PoisonError(DtpgError):
    """The cause of a failure when a work item keeps killing its workers."""


class ProcessDiedError(DtpgError):
    """The cause of a failure when the child process that ran an activity crashed or was killed."""


class NonDeterminismError(DtpgError):
    """An orchestrator's code does not do what its history records."""


class ScheduleNotFoundError(DtpgError, LookupError):
    """No schedule has that id."""


class TransactionError(NonRetryableError):
    """A transactional activity tried to end its transaction itself. Nothing that it wrote stays."""
