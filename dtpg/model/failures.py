"""A failure as it is stored, and the errors that carry one."""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from dtpg.model.errors import DtpgError, LimitExceededError, NonRetryableError, PayloadError
from dtpg.model.limits import storable_text

_LONGEST_CHAIN = 10
_REPEATED_TEXT = 200
_MOST_LISTED = 20
_LONGEST_LISTED = 1000
_PERMANENT = (NonRetryableError, PayloadError, LimitExceededError)


@dataclass(frozen=True)
class FailureDetails:
    """An exception from another process. It is described, never unpickled."""

    message: str
    error_type: str
    """The exception's module and name, such as `builtins.ValueError`."""
    stack_trace: str | None = None
    inner_failure: "FailureDetails | None" = None
    properties: dict[str, Any] | None = None
    """A Python exception's `notes`, and a group's `exceptions`, each with its type and message."""

    def is_caused_by(self, error_type: type[BaseException] | str) -> bool:
        """Whether this failure (not an inner one) has that name, class or imported subclass.

        An exception group also has those of its members.
        """
        names = {self.error_type, *self._member_types()}
        if isinstance(error_type, str):
            return any(name == error_type or name.endswith(f".{error_type}") for name in names)
        return any(_type_name(found) in names for found in _family(error_type))

    def _member_types(self) -> list[str]:
        members = (self.properties or {}).get("exceptions")
        if not isinstance(members, list):  # another SDK may store anything here
            return []
        return [str(found.get("error_type")) for found in members if isinstance(found, dict)]


class TaskFailedError(DtpgError):
    """An awaited activity, child or entity operation failed."""

    task_name: str | None = None
    """That of the activity, the child, the operation or the event."""

    def __init__(self, message: str, details: FailureDetails) -> None:
        super().__init__(message)
        self.details = details

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.details), {"task_name": self.task_name}


class TaskTimeoutError(TaskFailedError, TimeoutError):
    """An attempt, the wait for a worker, or the wait for an event took too long."""


class WorkerLostError(TaskFailedError):
    """The worker that `same_worker_as` names is gone, with all that it kept locally."""


class OrchestrationFailedError(DtpgError):
    """Raised by `state.raise_if_failed()`."""

    def __init__(self, message: str, failure_details: FailureDetails) -> None:
        super().__init__(message)
        self.failure_details = failure_details

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.failure_details)


def describe(error: BaseException, depth: int = 1) -> FailureDetails:
    members = _members(error)
    inner = None
    if isinstance(error, TaskFailedError) and not isinstance(error, TaskTimeoutError):
        inner = _cut(error.details, _LONGEST_CHAIN - depth)
    elif (cause := members[0] if members else cause_of(error)) and depth < _LONGEST_CHAIN:
        inner = describe(cause, depth + 1)
    message = _text(error) or type(error).__name__
    stack = "".join(traceback.format_tb(error.__traceback__, limit=-30))
    properties: dict[str, Any] = {}
    if members:
        properties["exceptions"] = listed = [_summary(found) for found in _varied(members)]
        message += ": " + "; ".join(f"{m['error_type']}: {m['message']}" for m in listed)
    if notes := _notes(error):
        properties["notes"] = notes
        stack += "\n".join(notes) + "\n"
    return FailureDetails(
        storable_text(message),
        storable_text(_type_name(type(error))),
        storable_text(stack) or None,
        inner,
        properties or None,
    )


def _members(error: BaseException) -> list[BaseException]:
    """Return the errors in a group and in its groups, first those that no retry can mend."""
    found, pending = [], [error] if isinstance(error, BaseExceptionGroup) else []
    while pending:
        group = pending.pop(0)
        pending += [one for one in group.exceptions if isinstance(one, BaseExceptionGroup)]
        found += [one for one in group.exceptions if not isinstance(one, BaseExceptionGroup)]
    return sorted(found, key=is_retryable)


def _varied(members: list[BaseException]) -> list[BaseException]:
    """Choose the members that are stored: one of each class before a second of any."""
    firsts = {type(found): found for found in reversed(members)}
    return sorted(members, key=lambda found: firsts[type(found)] is not found)[:_MOST_LISTED]


def _summary(error: BaseException) -> dict[str, str]:
    text = "\n".join([_text(error), *_notes(error)])
    if cause := cause_of(error):
        text += f" (caused by {_type_name(type(cause))}: {_text(cause)})"
    return {
        "error_type": storable_text(_type_name(type(error))),
        "message": storable_text(text, _LONGEST_LISTED),
    }


def _notes(error: BaseException) -> list[str]:
    notes = getattr(error, "__notes__", None)
    listed = notes[:_MOST_LISTED] if isinstance(notes, list) else []
    return [storable_text(_text(note), _LONGEST_LISTED) for note in listed]


def _text(subject: object) -> str:
    try:
        return str(subject)
    except Exception:
        return "(its message could not be read)"


def cause_of(error: BaseException) -> BaseException | None:
    return error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def is_retryable(error: BaseException) -> bool:
    """An orchestrator that lets an activity's NonRetryableError through is not retried either."""
    if isinstance(error, BaseExceptionGroup):
        return not isinstance(error, _PERMANENT) and all(map(is_retryable, error.exceptions))
    details = getattr(error, "details", None) if isinstance(error, TaskFailedError) else None
    if not isinstance(details, FailureDetails):
        return not isinstance(error, _PERMANENT)
    while details.inner_failure is not None and details.is_caused_by(TaskFailedError):
        details = details.inner_failure
    return not any(map(details.is_caused_by, _PERMANENT))


def encode_failure(error: BaseException) -> str:
    try:
        return msgspec.json.encode(describe(error)).decode()
    except BaseException:  # however odd the error, its task must still fail
        details = FailureDetails(
            "(it could not be described)", storable_text(_type_name(type(error)))
        )
        return msgspec.json.encode(details).decode()


decode_failure = msgspec.json.Decoder(FailureDetails).decode


def _cut(details: FailureDetails, levels: int) -> FailureDetails | None:
    """Shorten a chain that is too long to its outermost levels and its root cause."""
    chain = [details]
    while (inner := chain[-1].inner_failure) is not None:
        chain.append(inner)
    if len(chain) <= levels:
        return details
    if levels <= 0:
        return None
    kept = chain[-1]
    for link in reversed(chain[: levels - 1]):
        # Each level's message repeats the next one's, which would make every level large.
        message = storable_text(link.message, _REPEATED_TEXT)
        kept = replace(link, message=message, inner_failure=kept)
    return kept


def _type_name(error_type: type) -> str:
    # Stored names must not change when dtpg moves a class between its private modules.
    module = "dtpg" if error_type.__module__.startswith("dtpg.") else error_type.__module__
    if module == "__mp_main__":  # a child process's name for the worker's script
        module = "__main__"
    return f"{module}.{error_type.__qualname__}"


def _family(error_type: type) -> Iterator[type]:
    yield error_type
    subclasses: list[type] = type.__subclasses__(error_type)
    for subclass in subclasses:
        yield from _family(subclass)
