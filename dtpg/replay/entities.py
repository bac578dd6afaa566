"""What an entity's code is given, and how one of its operations is called."""

import inspect
import uuid
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar, overload

from dtpg.model import limits, payloads
from dtpg.model.annotations import signature
from dtpg.model.entities import EntityInstanceId, entity_id_text
from dtpg.model.entity_state import EntityState
from dtpg.model.errors import ConfigurationError, UnknownOperationError
from dtpg.model.exchange import Send, Start
from dtpg.model.labels import Require, checked_requirement
from dtpg.model.names import input_annotation, input_decoder, result_annotation, target_of
from dtpg.model.payloads import NO_INPUT

T = TypeVar("T")


class EntityContext:
    """One operation's view of its entity. If the operation raises, nothing that it did counts."""

    def __init__(self, entity_id: EntityInstanceId, operation: str, state: str | None) -> None:
        self.entity_id = entity_id
        self.operation = operation
        self._entity_state = EntityState(state)
        self._sends: list[Send] = []
        self._starts: list[Start] = []
        self._bytes = 0
        self._result_annotation: Any = Any

    @property
    def orchestration_id(self) -> str:
        """The entity's id as text."""
        return str(self.entity_id)

    @overload
    def get_state(self, intended_type: type[T], default: T) -> T: ...
    @overload
    def get_state(self, intended_type: type[T], default: None = None) -> T | None: ...
    @overload
    def get_state(self, intended_type: Any = None, default: Any = None) -> Any: ...
    def get_state(self, intended_type: Any = None, default: Any = None) -> Any:
        """Return a fresh copy of the state. A change to it needs `set_state`."""
        return self._entity_state.get(intended_type, default)

    def set_state(self, new_state: object) -> None:
        """Replace the state, keeping stored fields that its type lacks. None deletes it."""
        self._entity_state.set(new_state)

    @property
    def _state(self) -> str | None:
        return self._entity_state.payload

    def signal_entity(
        self,
        entity_instance_id: EntityInstanceId,
        operation: str,
        input: object = NO_INPUT,
        signal_time: datetime | None = None,
    ) -> None:
        name = limits.checked_name("operation name", operation)
        send = Send(
            type="operation",
            target_id=entity_id_text(entity_instance_id),
            name=name,
            due_at=limits.optional_time("signal_time", signal_time),
            payload=self._counted(payloads.encode_input(input, f'input of "{name}"')),
        )
        self._sends.append(send)

    def schedule_new_orchestration(
        self,
        orchestration_name: str | Callable[..., object],
        input: object = NO_INPUT,
        instance_id: str | None = None,
        *,
        version: str | None = None,
        require: Require | None = None,
        tenant: str | None = None,
    ) -> str:
        """Start an orchestration when this operation commits, unless the id is taken by then."""
        name, registered = target_of("orchestration", orchestration_name)
        annotation = input_annotation(orchestration_name)
        start = Start(
            uuid.uuid4().hex if instance_id is None else limits.checked_instance_id(instance_id),
            name,
            limits.checked_version(registered if version is None else version),
            self._counted(payloads.encode_input(input, f'input of "{name}"', annotation)),
            require=checked_requirement(require),
            tenant=limits.checked_tenant(tenant),
        )
        self._starts.append(start)
        return start.instance_id

    def _encode(self, result: object, what: str) -> str | None:
        return self._counted(payloads.encode(result, what, self._result_annotation))

    def _counted(self, payload: str | None) -> str | None:
        total = self._bytes + limits.byte_size(payload)
        limits.check_size("output of one operation", total, limits.TURN_BYTES)
        self._bytes = total
        return payload


class DurableEntity:
    """An entity whose public methods are its operations. Each runs on a new object."""

    entity_context: EntityContext

    @overload
    def get_state(self, intended_type: type[T], default: T) -> T: ...
    @overload
    def get_state(self, intended_type: type[T], default: None = None) -> T | None: ...
    @overload
    def get_state(self, intended_type: Any = None, default: Any = None) -> Any: ...
    def get_state(self, intended_type: Any = None, default: Any = None) -> Any:
        return self.entity_context.get_state(intended_type, default)

    def set_state(self, state: object) -> None:
        self.entity_context.set_state(state)

    def signal_entity(
        self,
        entity_instance_id: EntityInstanceId,
        operation: str,
        input: object = NO_INPUT,
        signal_time: datetime | None = None,
    ) -> None:
        self.entity_context.signal_entity(entity_instance_id, operation, input, signal_time)

    def schedule_new_orchestration(
        self,
        orchestration_name: str | Callable[..., object],
        input: object = NO_INPUT,
        instance_id: str | None = None,
        *,
        version: str | None = None,
        require: Require | None = None,
        tenant: str | None = None,
    ) -> str:
        return self.entity_context.schedule_new_orchestration(
            orchestration_name, input, instance_id, version=version, require=require, tenant=tenant
        )

    def delete(self, input: object = None) -> None:
        self.set_state(None)


Operate = Callable[[EntityContext, str | None], object]
"""Decodes an operation's input and runs it."""


def operate_with(code: Callable[..., object]) -> Operate:
    """Check an entity's function or class, and return how to run its operations."""
    if not isinstance(code, type):
        _refuse_async(code)
        return _function_operation(code)

    methods = methods_of(code)
    operations = {name: _method_operation(code, name, method) for name, method in methods.items()}

    def operate(ctx: EntityContext, payload: str | None) -> object:
        if ctx.operation not in operations:
            raise UnknownOperationError(
                f'The entity {code.__name__} has no operation "{ctx.operation}". '
                f"It has: {', '.join(operations)}."
            )
        return operations[ctx.operation](ctx, payload)

    return operate


def methods_of(cls: type) -> dict[str, Callable[..., object]]:
    """Return an entity class's operations."""
    # The helpers are no operations: a sender must not be able to overwrite the state.
    helpers = set(vars(DurableEntity)) - {"delete"}
    return {
        name: method
        for name, method in inspect.getmembers(cls, inspect.isroutine)
        if not name.startswith("_")
        and (name not in helpers or method is not getattr(DurableEntity, name))
    }


def _function_operation(fn: Callable[..., object]) -> Operate:
    decode, returns = input_decoder(fn), result_annotation(fn)

    def operate(ctx: EntityContext, payload: str | None) -> object:
        ctx._result_annotation = returns
        return fn(ctx, decode(payload, f'input of "{ctx.operation}"'))

    return operate


def _method_operation(cls: type, name: str, method: Callable[..., object]) -> Operate:
    _refuse_async(method)
    takes_self = inspect.isfunction(inspect.getattr_static(cls, name))
    parameters = list(signature(method).parameters.values())[takes_self:]
    has_parameter = any(found.kind <= found.POSITIONAL_OR_KEYWORD for found in parameters)
    decode, returns = input_decoder(method, int(takes_self)), result_annotation(method)

    def operate(ctx: EntityContext, payload: str | None) -> object:
        entity = cls()
        entity.entity_context = ctx
        ctx._result_annotation = returns
        if not has_parameter and payload in (None, "null"):
            return getattr(entity, name)()
        return getattr(entity, name)(decode(payload, f'input of "{name}"'))

    return operate


def _refuse_async(fn: Callable[..., object]) -> None:
    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_kind(fn) for is_kind in kinds):
        raise ConfigurationError(
            f"{fn.__qualname__} must be a plain `def`: an entity's operations run in a thread, "
            "and cannot await. To wait for something, start an orchestration."
        )
