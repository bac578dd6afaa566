"""What the log says when an instance fails or stalls. It says each thing once."""

import logging
from collections.abc import Iterable

from dtpg.model.errors import OrchestrationCancelledError
from dtpg.model.failures import decode_failure
from dtpg.replay.execution import Identity, Raised
from dtpg.replay.scheduled import ChildTask
from dtpg.replay.tasks import origin_of

logger = logging.getLogger("dtpg.orchestration")

_MOST_STALLS = 10_000


def log_failure(identity: Identity, failure: str, ending: object) -> None:
    """For a turn that has committed. `ending` has the exception, if it was raised here."""
    details, subject = decode_failure(failure), (identity.name, identity.instance_id)
    error = ending.error if isinstance(ending, Raised) else None
    if details.is_caused_by(OrchestrationCancelledError):
        logger.info('The orchestrator "%s" of %r has ended on its cancellation', *subject)
    elif error is not None and _is_a_childs(error):
        # The child has logged the error, and a deep chain would repeat it at every level.
        logger.warning('The orchestrator "%s" of %r failed, since a child did', *subject)
    else:
        remote_stack = f"\n{details.stack_trace}" if error is None and details.stack_trace else ""
        logger.error(
            'The orchestrator "%s" of %r failed with %s: %s%s',
            *(*subject, details.error_type, details.message, remote_stack),
            exc_info=error,
        )


def log_unconfirmed_failure(identity: Identity, failure: str, ending: object) -> None:
    """If its turn did commit, nobody will take it again, so this is the only word of it."""
    logger.warning(
        'The orchestrator "%s" of %r failed, and the connection was lost as that was recorded: %s',
        *(identity.name, identity.instance_id, decode_failure(failure).message),
        exc_info=ending.error if isinstance(ending, Raised) else None,
    )


def _is_a_childs(error: BaseException) -> bool:
    origin = origin_of(error)
    failed = list(origin._failed_leaves()) if origin is not None else []
    return bool(failed) and all(isinstance(task, ChildTask) for task in failed)


class StallLog:
    """Logs stalls. Only a new reason is an error, since an instance is tried again and again."""

    def __init__(self) -> None:
        self.reasons: dict[int, int] = {}
        """By key, the hash of the reason. A turn that commits removes it."""

    def forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            self.reasons.pop(key, None)

    def log(self, key: int, subject: str, reason: str, error: Exception | None = None) -> None:
        is_new = self.reasons.pop(key, None) != hash(reason)
        if len(self.reasons) >= _MOST_STALLS:
            del self.reasons[next(iter(self.reasons))]
        self.reasons[key] = hash(reason)
        level = logging.ERROR if is_new else logging.DEBUG
        logger.log(level, "%s is stalled. %s", subject, reason, exc_info=error)
