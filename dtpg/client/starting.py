"""Starting orchestrations, and sending events and signals."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from datetime import datetime
from typing import Any, Literal, get_args

from dtpg.client.steps import Plan, request
from dtpg.model import limits, payloads, tracing
from dtpg.model.entities import EntityInstanceId, entity_id_text
from dtpg.model.errors import InvalidArgumentError
from dtpg.model.labels import Require, checked_requirement
from dtpg.model.names import input_annotation, target_of
from dtpg.model.registrations import Target

ReuseIdPolicy = Literal["error", "use_existing", "if_finished", "terminate"]


def new_ids(count: int) -> list[str]:
    digits = os.urandom(16 * count).hex()
    return [digits[at : at + 32] for at in range(0, len(digits), 32)]


def schedule_new_orchestration(
    orchestrator: str | Callable[..., object],
    *,
    input: object = payloads.NO_INPUT,
    instance_id: str | None = None,
    start_at: datetime | None = None,
    reuse_id_policy: ReuseIdPolicy | None = None,
    tags: Mapping[str, str] | None = None,
    version: str | None = None,
    priority: int | None = None,
    require: Require | None = None,
    tenant: str | None = None,
    connection: object = None,
) -> Plan[str]:
    """Start an orchestration, and return its instance id.

    An id that is taken raises OrchestrationAlreadyExistsError, unless `reuse_id_policy` says to
    `"use_existing"`, to replace it `"if_finished"`, or to `"terminate"` and replace it.
    Only workers with the labels in `require` run it, its activities and its children.
    They inherit its `tenant` too, and take turns with other tenants' work.
    With `connection`, the start commits or rolls back with that connection's transaction.
    """
    [started] = yield from schedule_many(
        orchestrator,
        [input],
        instance_ids=None if instance_id is None else [instance_id],
        start_at=start_at,
        reuse_id_policy=reuse_id_policy,
        tags=tags,
        version=version,
        priority=priority,
        require=require,
        tenant=tenant,
        connection=connection,
    )
    return started


def schedule_many(
    orchestrator: str | Callable[..., object],
    inputs: Iterable[object],
    *,
    instance_ids: Iterable[str] | None = None,
    start_at: datetime | None = None,
    reuse_id_policy: ReuseIdPolicy | None = None,
    tags: Mapping[str, str] | None = None,
    version: str | None = None,
    priority: int | None = None,
    require: Require | None = None,
    tenant: str | None = None,
    tenants: Iterable[str | None] | None = None,
    connection: object = None,
) -> Plan[list[str]]:
    """Start an orchestration for each input, all or none, and return their ids in order.

    `tenants` gives each its own, in place of one `tenant` for all.
    """
    target = target_of("orchestration", orchestrator)
    if reuse_id_policy is not None and reuse_id_policy not in get_args(ReuseIdPolicy):
        raise InvalidArgumentError(
            f"The reuse_id_policy is {reuse_id_policy!r}, and must be one of "
            f"{', '.join(map(repr, get_args(ReuseIdPolicy)))}."
        )
    encoded = _encoded_inputs(listed("inputs", inputs), input_annotation(orchestrator))
    ids = (
        new_ids(len(encoded)) if instance_ids is None else _checked_ids(instance_ids, len(encoded))
    )
    own_tenants = None if tenants is None else _checked_tenants(tenants, tenant, len(encoded))
    if not encoded:
        return ids
    with start_options(target, ids[0], tags, version, priority, require, tenant) as options:
        yield from request(
            "start",
            connection,
            **options,
            tenants=own_tenants,
            start_at=limits.optional_time("start_at", start_at),
            reuse_id_policy=reuse_id_policy,
            notify_first=instance_ids is None,  # nobody else can yet know of these ids
            instances=list(zip(ids, encoded, strict=True)),
        )
    return ids


@contextmanager
def start_options(
    target: Target,
    subject: str,
    tags: Mapping[str, str] | None,
    version: str | None,
    priority: int | None,
    require: Require | None,
    tenant: str | None,
) -> Iterator[dict[str, object]]:
    """Give a start's checked options, inside its span."""
    name, registered = target
    version = limits.checked_version(registered if version is None else version)
    span = None
    if tracer := tracing.tracer():
        created = tracing.Subject("create_orchestration", name, version, subject)
        span = tracing.begin(tracer, created)
    with span or nullcontext():
        yield {
            "name": name,
            "version": version,
            "priority": limits.checked_priority(priority),
            "require": checked_requirement(require),
            "tenant": limits.checked_tenant(tenant),
            "tags": limits.checked_tags(tags),
            "trace": span and tracing.traceparent(span),
        }


def listed(what: str, values: Iterable[object]) -> list[object]:
    """A string or a dict can be iterated, but whoever passes one meant a single value."""
    if type(values) is list:  # the usual case is spared asking the abstract classes
        return values
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InvalidArgumentError(f"{what} must be a list of values, not {type(values).__name__}.")
    return list(values)


def _encoded_inputs(inputs: list[object], annotation: Any) -> list[str | None]:
    if len(inputs) == 1:
        return [payloads.encode_input(inputs[0], "input", annotation)]
    encoded, size = [], 0
    for place, value in enumerate(inputs):
        payload = payloads.encode_input(value, f"input at index {place}", annotation)
        encoded.append(payload)
        size += 64 + limits.byte_size(payload)
        if size > limits.BULK_BYTES:
            limits.check_size(
                "bulk start", size, limits.BULK_BYTES, " Split it into several calls."
            )
    return encoded


def _checked_ids(instance_ids: Iterable[str], count: int) -> list[str]:
    ids = [limits.checked_instance_id(found) for found in listed("instance_ids", instance_ids)]
    if len(ids) != count:
        raise InvalidArgumentError(f"There are {count} inputs and {len(ids)} instance ids.")
    if len(set(ids)) < count:
        [(repeated, _)] = Counter(ids).most_common(1)
        raise InvalidArgumentError(f'The instance id "{repeated}" is given more than once.')
    return ids


def _checked_tenants(
    tenants: Iterable[str | None], tenant: str | None, count: int
) -> list[str | None]:
    if tenant is not None:
        raise InvalidArgumentError("Give tenant= for all of them, or tenants= for each, not both.")
    checked = [
        None if one is None else limits.checked_name("tenant", one)
        for one in listed("tenants", tenants)
    ]
    if len(checked) != count:
        raise InvalidArgumentError(f"There are {count} inputs and {len(checked)} tenants.")
    return checked


def raise_orchestration_event(
    instance_id: str,
    event_name: str,
    *,
    data: object = None,
    idempotency_key: str | None = None,
    connection: object = None,
) -> Plan[None]:
    """Raise an event to a live instance. Repeating an `idempotency_key` does nothing."""
    yield from request(
        "event",
        connection,
        instance_id=limits.checked_instance_id(instance_id),
        name=limits.checked_name("event name", event_name),
        payload=payloads.encode(data, "event data"),
        idempotency_key=checked_key(idempotency_key),
    )


def signal_entity(
    entity_instance_id: EntityInstanceId,
    operation_name: str,
    input: object = payloads.NO_INPUT,
    signal_time: datetime | None = None,
    *,
    idempotency_key: str | None = None,
    connection: object = None,
) -> Plan[None]:
    """Send an entity an operation, now or at `signal_time`, without waiting for it."""
    yield from request(
        "signal",
        connection,
        instance_id=entity_id_text(entity_instance_id),
        name=limits.checked_name("operation name", operation_name),
        payload=payloads.encode_input(input, "input"),
        due_at=limits.optional_time("signal_time", signal_time),
        idempotency_key=checked_key(idempotency_key),
    )


def checked_key(key: str | None) -> str | None:
    return None if key is None else limits.checked_name("idempotency key", key)
