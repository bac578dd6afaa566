"""An entity's id, and what a client reads about one."""

import string
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self, TypeVar, overload

from dtpg.model import payloads
from dtpg.model.errors import InvalidArgumentError
from dtpg.model.failures import FailureDetails, TaskFailedError
from dtpg.model.limits import checked_name

T = TypeVar("T")

_TO_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


def entity_name(name: object) -> str:
    """Return the name as it is routed: its ASCII letters in lower case, as in `dtpg.entity_id`."""
    checked = checked_name("entity name", name)
    if "@" in checked:
        raise InvalidArgumentError(f'The entity name "{checked}" cannot contain @.')
    return checked.lower() if checked.isascii() else checked.translate(_TO_LOWER)


@dataclass(frozen=True, order=True)
class EntityInstanceId:
    """Names one entity. Its text form is `@entity@key`."""

    entity: str
    key: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "entity", entity_name(self.entity))
        object.__setattr__(self, "key", checked_name("entity key", self.key))
        if "@" in self.key:
            raise InvalidArgumentError(f'The entity key "{self.key}" cannot contain @.')
        checked_name("entity id", str(self))

    def __str__(self) -> str:
        return f"@{self.entity}@{self.key}"

    @classmethod
    def parse(cls, entity_id: str) -> Self:
        match checked_name("entity id", entity_id).split("@"):
            case ["", entity, key]:
                return cls(entity, key)
        raise InvalidArgumentError(f'"{entity_id}" is no entity id. Write it as @name@key.')


def stored_entity_id(text: str) -> EntityInstanceId:
    """The database has accepted this id, so it is not checked again."""
    entity_id = object.__new__(EntityInstanceId)
    _, entity, key = text.split("@", 2)
    vars(entity_id).update(entity=entity, key=key)
    return entity_id


def entity_id_text(entity: object) -> str:
    if not isinstance(entity, EntityInstanceId):
        raise InvalidArgumentError(f"An entity is named by an EntityInstanceId, not by {entity!r}.")
    return str(entity)


class EntityOperationFailedException(TaskFailedError):  # noqa: N818 (the SDK's name)
    """An awaited entity operation raised, and was rolled back."""

    def __init__(
        self,
        entity_instance_id: EntityInstanceId,
        operation_name: str,
        failure_details: FailureDetails,
    ) -> None:
        super().__init__(
            f"Operation '{operation_name}' on entity '{entity_instance_id}' "
            f"failed with error: {failure_details.message}",
            failure_details,
        )
        self.entity_instance_id = entity_instance_id
        self.operation_name = operation_name
        self.failure_details = failure_details

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.entity_instance_id, self.operation_name, self.details)


@dataclass(frozen=True)
class EntityMetadata:
    """An entity as a client sees it."""

    id: EntityInstanceId
    last_modified: datetime
    backlog_queue_size: int
    includes_state: bool
    serialized_state: str | None
    locked_by: str | None
    """The instance id of the orchestration whose critical section holds it."""

    @overload
    def get_typed_state(self, intended_type: None = None) -> Any: ...
    @overload
    def get_typed_state(self, intended_type: type[T]) -> T | None: ...
    def get_typed_state(self, intended_type: Any = None) -> Any:
        """Return the decoded state, or None if there is none or it was not read."""
        if self.serialized_state is None:
            return None
        decode = payloads.decoder(intended_type)
        return decode(self.serialized_state, f"state of {self.id}")

    @overload
    def get_state(self, intended_type: None = None) -> str | None: ...
    @overload
    def get_state(self, intended_type: type[T]) -> T | None: ...
    def get_state(self, intended_type: Any = None) -> Any:
        """Return the state's JSON text or, given a type, the decoded state."""
        if intended_type is None:
            return self.serialized_state
        return self.get_typed_state(intended_type)

    def get_locked_by(self) -> str | None:
        return self.locked_by


@dataclass(frozen=True)
class EntityQuery:
    """Which entities `get_all_entities` returns."""

    instance_id_starts_with: str | None = None
    """An entity name's beginning, or `@name@` and a key's."""
    last_modified_from: datetime | None = None
    last_modified_to: datetime | None = None
    include_state: bool = True
    include_transient: bool = False
    """Also those that have mail or a holder but no state."""
    page_size: int | None = None
