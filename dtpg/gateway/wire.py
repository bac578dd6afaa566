"""Payloads, times, statuses and failures, between the protocol and the tables."""

from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
from google.protobuf.json_format import ParseDict
from google.protobuf.struct_pb2 import Value
from google.protobuf.timestamp_pb2 import Timestamp
from google.protobuf.wrappers_pb2 import StringValue

from dtpg.gateway.stubs import pb
from dtpg.model import envelopes, limits
from dtpg.model.errors import InvalidArgumentError
from dtpg.model.failures import FailureDetails, TaskFailedError, is_retryable

STATUSES = {
    "pending": pb.ORCHESTRATION_STATUS_PENDING,
    "running": pb.ORCHESTRATION_STATUS_RUNNING,
    "suspended": pb.ORCHESTRATION_STATUS_SUSPENDED,
    "completed": pb.ORCHESTRATION_STATUS_COMPLETED,
    "failed": pb.ORCHESTRATION_STATUS_FAILED,
    "terminated": pb.ORCHESTRATION_STATUS_TERMINATED,
}
PAGE_BYTES = 1024 * 1024
"""What one message carries beyond its first item. Most SDKs accept 4 MiB at most."""

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LONGEST_CHAIN = 20
# An SDK's payload may be any text, such as a blob's token, and the tables hold JSON. Such text is
# stored as a JSON string, behind whitespace that says so and that every other reader skips.
_QUOTED = "\r\t\r\t"
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


def stored_payload(given: StringValue, what: str) -> str | None:
    """The SDKs send no payload as an absent field or as empty text."""
    if not (text := given.value):
        return None
    limits.check_size(what, limits.byte_size(text), limits.PAYLOAD_BYTES)
    if _is_json(text) and not text.startswith((_QUOTED, envelopes.MARK)):
        return text
    return _QUOTED + msgspec.json.encode(text).decode()


def _is_json(text: str) -> bool:
    try:
        _check_json(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def payload(stored: str | None) -> StringValue | None:
    envelopes.check_available(stored, "payload")
    if stored is not None and stored.startswith(_QUOTED + '"'):
        stored = msgspec.json.decode(stored, type=str)
    return text(stored)


def text(value: str | None) -> StringValue | None:
    return StringValue(value=value) if value else None


def stored_time(given: Timestamp, what: str) -> datetime:
    """Rounded up to the microsecond, so that nothing happens early."""
    try:
        return _EPOCH + timedelta(seconds=given.seconds, microseconds=-(-given.nanos // 1000))
    except OverflowError:
        if given.seconds == int(datetime.max.replace(microsecond=0, tzinfo=UTC).timestamp()):
            return datetime.max.replace(tzinfo=UTC)  # .NET's DateTime.MaxValue
        raise InvalidArgumentError(f"{what} is not between the years 1 and 9999.") from None


def optional_time(message: Any, field: str) -> datetime | None:
    return stored_time(getattr(message, field), field) if message.HasField(field) else None


def timestamp(moment: datetime | None) -> Timestamp | None:
    if moment is None:
        return None
    since = moment - _EPOCH
    return Timestamp(seconds=since.days * 86400 + since.seconds, nanos=since.microseconds * 1000)


def status_names(statuses: Any) -> list[str]:
    return [name for name, number in STATUSES.items() if number in statuses]


def stored_trace(given: pb.TraceContext) -> str | None:
    return limits.storable_text(given.traceParent, limits.NAME_BYTES) or None


def trace_context(parent: str | None, state: str | None = None) -> pb.TraceContext | None:
    return pb.TraceContext(traceParent=parent, traceState=text(state)) if parent else None


class _Failure(msgspec.Struct, omit_defaults=True):
    """`FailureDetails`, and what only the SDKs record."""

    message: str
    error_type: str
    stack_trace: str | None = None
    inner_failure: "_Failure | None" = None
    properties: dict[str, Any] | None = None
    non_retriable: bool | None = None


_decode_failure = msgspec.json.Decoder(_Failure).decode


def stored_failure(given: pb.TaskFailureDetails) -> str:
    return msgspec.json.encode(_described(given, _LONGEST_CHAIN)).decode()


def _described(given: pb.TaskFailureDetails, levels: int) -> _Failure:
    has_inner = levels > 1 and given.HasField("innerFailure")
    properties = given.properties.items() if given.ByteSize() <= limits.PAYLOAD_BYTES else ()
    return _Failure(
        limits.storable_text(given.errorMessage),
        limits.storable_text(given.errorType),
        limits.storable_text(given.stackTrace.value) if given.HasField("stackTrace") else None,
        _described(given.innerFailure, levels - 1) if has_inner else None,
        {name: _plain(value) for name, value in properties} or None,
        given.isNonRetriable,
    )


def _plain(value: Value) -> object:
    """Unlike protobuf's MessageToDict, it accepts NaN, so that no property can lose a failure."""
    match value.WhichOneof("kind"):
        case None | "null_value":
            return None
        case "struct_value":
            return {name: _plain(part) for name, part in value.struct_value.fields.items()}
        case "list_value":
            return list(map(_plain, value.list_value.values))
        case kind:
            return getattr(value, kind)


def failure(stored: str | None) -> pb.TaskFailureDetails | None:
    if stored is None:
        return None
    found = _decode_failure(stored)
    if found.non_retriable is None:  # native code, or the scheduler itself, has written it
        details = msgspec.json.decode(stored, type=FailureDetails)
        found.non_retriable = not is_retryable(TaskFailedError("", details))
    return _details(found)


def _details(found: _Failure) -> pb.TaskFailureDetails:
    properties = (found.properties or {}).items()
    return pb.TaskFailureDetails(
        errorType=found.error_type,
        errorMessage=found.message,
        stackTrace=None if found.stack_trace is None else StringValue(value=found.stack_trace),
        innerFailure=None if found.inner_failure is None else _details(found.inner_failure),
        isNonRetriable=bool(found.non_retriable),
        properties={name: ParseDict(value, Value()) for name, value in properties},
    )
