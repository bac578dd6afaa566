"""Runs an entity's operations, one at a time. Each commits or rolls back by itself."""

import contextlib
import contextvars
import inspect
import logging
from collections.abc import Callable, Container, Sequence

from dtpg.model import limits
from dtpg.model.entities import EntityInstanceId
from dtpg.model.exchange import Actions, FailedSignal, Message, Send, Turn
from dtpg.model.failures import encode_failure
from dtpg.replay.entities import EntityContext, Operate

logger = logging.getLogger("dtpg.entity")


def run_operations(
    operate: Operate,
    known: Container[str] | None,
    entity_id: EntityInstanceId,
    state: str | None,
    messages: Sequence[Message],
    is_time_up: Callable[[], bool],
) -> Turn:
    """Run a prefix of the messages, and return the turn that commits them.

    `known` are the operations of an entity that is a class. A signal for another one waits.
    """
    turn, actions, size = Turn(output=state), Actions(), 0
    for message in messages:
        ctx = EntityContext(entity_id, message.name or "", turn.output)
        answer = Send(
            type="completed",
            target_key=message.sender_key,
            execution=message.execution,
            task=message.task,
        )
        try:
            result = contextvars.Context().run(operate, ctx, message.payload)
            if inspect.iscoroutine(result):  # behind a decorator, where registering cannot see it
                result.close()
                raise TypeError(f'The operation "{ctx.operation}" must be a plain `def`.')
            if message.task is not None:
                answer.payload = ctx._encode(result, f'result of "{ctx.operation}"')
        except BaseException as error:
            answer.type, answer.payload = "failed", encode_failure(error)
            size += len(answer.payload)
            if message.task is None:
                is_unknown = known is not None and ctx.operation not in known
                with contextlib.suppress(BaseException):  # printing an error runs its own code
                    _log_failed_signal(ctx, error, is_unknown)
                actions.failed_signals.append(
                    FailedSignal(
                        ctx.operation,
                        answer.payload,
                        message.payload,
                        message.sender_key,
                        message.tenant,
                        is_unknown,
                    )
                )
                size += len(message.payload or "")
        else:
            turn.output = ctx._state
            actions.sends += ctx._sends
            actions.starts += ctx._starts
        if message.task is not None:
            actions.sends.append(answer)
        if message.type == "waiting_signal":
            actions.resumed_signals.append(message.id)
        else:
            turn.read_to = message.id
        size += ctx._bytes
        if size > limits.PAYLOAD_BYTES or is_time_up():
            break
    if actions != Actions():
        turn.actions = actions
    return turn


def _log_failed_signal(ctx: EntityContext, error: BaseException, is_unknown: bool) -> None:
    if is_unknown:
        logger.warning(
            'Signal "%s" to %s waits for a worker. %s', ctx.operation, ctx.entity_id, error
        )
    else:
        logger.error(
            'Signal "%s" to %s failed, and is kept as a dead letter',
            *(ctx.operation, ctx.entity_id),
            exc_info=error,
        )
