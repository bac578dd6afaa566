"""The limits on what enters, and the checks of names and times."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta

from dtpg.model.errors import InvalidArgumentError, LimitExceededError

_MIB = 1024 * 1024

NAME_BYTES = 512
PAYLOAD_BYTES = 16 * _MIB
STORED_FROM_BYTES = 256 * 1024
STORED_BYTES = 256 * _MIB
"""With a payload store, this is the limit of a payload."""
PAYLOAD_DEPTH = 200
HISTORY_EVENTS = 1_000_000
HISTORY_BYTES = 512 * _MIB
# One turn, and one bulk start, must each fit a jsonb value.
TURN_BYTES = 64 * _MIB
BULK_BYTES = 200 * _MIB
TAGS = 100
LONGEST_DURATION = timedelta(days=365_000)


def check_size(what: str, size: int, limit: int, advice: str = "") -> None:
    if size > limit:
        raise LimitExceededError(
            f"The {what} is {size} bytes long, and the limit is {limit}.{advice}"
        )


def checked_name(what: str, value: object) -> str:
    """Return a name or an id, or say why PostgreSQL could not store it."""
    if not isinstance(value, str):
        raise InvalidArgumentError(f"The {what} must be a string, not {type(value).__name__}.")
    try:
        encoded = value.encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"The {what} {value[:60]!r} is not valid Unicode.") from None
    if len(encoded) > NAME_BYTES:
        check_size(what, len(encoded), NAME_BYTES)
    if not value or value.isspace():
        raise InvalidArgumentError(f"The {what} is empty.")
    if "\0" in value:
        raise InvalidArgumentError(f"The {what} {value!r} contains a NUL character.")
    # Plain text, also for a member of an enum that mixes in str.
    return value if type(value) is str else encoded.decode()


def checked_instance_id(value: object) -> str:
    instance_id = checked_name("instance id", value)
    if instance_id[0] == "@":
        raise InvalidArgumentError(
            f'The instance id "{instance_id}" begins with @, which marks an entity.'
        )
    return instance_id


def checked_version(value: object) -> str:
    """Return a version as it is stored, where none is the empty string."""
    return "" if value is None or value == "" else checked_name("version", value)


def checked_tenant(tenant: str | None) -> str | None:
    return None if tenant is None else checked_name("tenant", tenant)


def checked_priority(value: object) -> int | None:
    if value is None or (isinstance(value, int) and -9 <= value <= 9):
        return None if value is None else int(value)
    raise InvalidArgumentError(f"The priority is {value!r}, and must be an integer from -9 to 9.")


def checked_tags(tags: Mapping[str, str] | None) -> dict[str, str] | None:
    if tags is None:
        return None
    if not isinstance(tags, Mapping):
        raise InvalidArgumentError(f"The tags must be a mapping, not {type(tags).__name__}.")
    if len(tags) > TAGS:
        raise LimitExceededError(f"There are {len(tags)} tags, and the limit is {TAGS}.")
    return {
        checked_name("tag name", name): "" if value == "" else checked_name(f"tag {name}", value)
        for name, value in tags.items()
    }


def checked_time(what: str, value: object) -> datetime:
    """Return the moment in UTC. A naive one is refused, since it could be hours off."""
    if not isinstance(value, datetime):
        raise InvalidArgumentError(f"{what} must be a datetime, not {type(value).__name__}.")
    if value.utcoffset() is None:
        raise InvalidArgumentError(
            f"{what} is the naive datetime {value}. Give it a time zone, as datetime.now(UTC) does."
        )
    try:
        return value.astimezone(UTC)
    except OverflowError:
        raise InvalidArgumentError(f"{what} is {value}, which is out of range in UTC.") from None


def optional_time(what: str, value: object) -> datetime | None:
    return None if value is None else checked_time(what, value)


def checked_duration(what: str, value: object) -> timedelta:
    if not isinstance(value, timedelta):
        raise InvalidArgumentError(
            f"{what} must be a timedelta, as in timedelta(seconds=5), not {type(value).__name__}."
        )
    if not timedelta(0) <= value <= LONGEST_DURATION:
        raise InvalidArgumentError(f"{what} is {value}, and must be from zero to 1000 years.")
    return value


def optional_seconds(what: str, value: object) -> float | None:
    return None if value is None else checked_duration(what, value).total_seconds()


def storable_text(text: str, limit: int = 8000) -> str:
    """Return free text, such as an error message, cut and escaped so that it is never refused."""
    if len(text) > limit:
        half = limit // 2
        text = f"{text[:half]} [... {len(text) - limit} characters cut ...] {text[-half:]}"
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")


def byte_size(text: str | None) -> int:
    if text is None:
        return 0
    # A payload that waits in a file takes only the bytes of the text that stands for it.
    return str.__len__(text) if text.isascii() else len(text.encode())
