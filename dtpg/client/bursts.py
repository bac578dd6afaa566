"""Starts for calls that come in bursts, such as webhooks."""

from collections.abc import Callable, Mapping
from datetime import timedelta

from dtpg.client.starting import checked_key, start_options
from dtpg.client.steps import Plan, request
from dtpg.model import limits, payloads
from dtpg.model.labels import Require
from dtpg.model.names import input_annotation, target_of


def raise_or_start(
    orchestrator: str | Callable[..., object],
    instance_id: str,
    event_name: str,
    *,
    data: object = None,
    input: object = payloads.NO_INPUT,
    idempotency_key: str | None = None,
    tags: Mapping[str, str] | None = None,
    version: str | None = None,
    priority: int | None = None,
    require: Require | None = None,
    tenant: str | None = None,
    connection: object = None,
) -> Plan[str]:
    """Raise an event to the id's live instance, or start one that gets it. Return the id.

    An ended instance is replaced. `input` and the options count only where this call starts one.
    If the instance completes or fails without reading the event, a new one gets it, unless the
    instance read none of the events that it was started for. Those become dead letters.
    With a `tenant`, it raises OrchestrationStateError if the live instance is not that tenant's.
    Repeating an `idempotency_key` does nothing. With `connection`, it takes effect at the commit.
    """
    instance_id = limits.checked_instance_id(instance_id)
    target = target_of("orchestration", orchestrator)
    with start_options(target, instance_id, tags, version, priority, require, tenant) as options:
        yield from request(
            "raise_or_start",
            connection,
            instance_id=instance_id,
            name=limits.checked_name("event name", event_name),
            idempotency_key=checked_key(idempotency_key),
            payload=payloads.encode(data, "event data"),
            input=payloads.encode_input(input, "input", input_annotation(orchestrator)),
            options=options,
        )
    return instance_id


def debounce(
    orchestrator: str | Callable[..., object],
    key: str,
    *,
    input: object = payloads.NO_INPUT,
    wait: timedelta,
    max_wait: timedelta | None = None,
    tags: Mapping[str, str] | None = None,
    version: str | None = None,
    priority: int | None = None,
    require: Require | None = None,
    tenant: str | None = None,
    connection: object = None,
) -> Plan[str]:
    """Start once, when the calls with this key have paused for `wait`. Return the instance id.

    It starts at the latest `max_wait` after the first call, with the last one's input and options.
    From then on, the next call makes a new instance. With `connection`, it counts at the commit.
    """
    key = limits.checked_name("debounce key", key)
    target = target_of("orchestration", orchestrator)
    with start_options(target, key, tags, version, priority, require, tenant) as options:
        instance_id: str = yield from request(
            "debounce",
            connection,
            key=key,
            wait=limits.checked_duration("wait", wait).total_seconds(),
            max_wait=limits.optional_seconds("max_wait", max_wait),
            input=payloads.encode_input(input, "input", input_annotation(orchestrator)),
            options=options,
        )
    return instance_id
