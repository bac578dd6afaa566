"""Tells the failures that a worker's stop may have caused from an activity's own.

Ctrl-C and most supervisors signal every process of a service. An activity's children then end,
and the activity fails through no fault of its own.
"""

import asyncio
import contextlib
import logging
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor

from dtpg.model.failures import is_retryable
from dtpg.worker.activities.attempts import Attempt

logger = logging.getLogger("dtpg.activity")

_GRACE_SECONDS = 5.0
"""How long an application may take from a signal until it stops its worker."""
_COMMAND_GRACE_SECONDS = 1.0
"""For any other status, since a command may handle the signal and exit as it likes."""
_PAUSE_SECONDS = 0.02
_SIGNALLED_STATUSES = {
    *(status for number in (signal.SIGINT, signal.SIGTERM) for status in (-number, 128 + number)),
    0xC000013A,  # Ctrl-C on Windows
}


async def is_caused_by_stop(
    attempt: Attempt, error: BaseException, may_hand_back: Callable[[], bool], is_on_loop: bool
) -> bool:
    """For code that has raised, whether its attempt is to be handed back."""
    # A child can be seen to end before this process has handled the same signal.
    wait_until = time.monotonic() + max(map(_grace_for, _with_causes(error)))
    while is_retryable(error) and not attempt.is_cancelled:
        if may_hand_back():
            logger.warning(
                'Activity "%s" of %r raised while its worker was stopping, and will run again',
                *(attempt.hosted.name, attempt.invocation.instance_id),
                exc_info=error,
            )
            return True
        if time.monotonic() >= wait_until:
            break
        await pause(_PAUSE_SECONDS, is_on_loop)
    return False


async def pause(seconds: float, is_on_loop: bool) -> None:
    with contextlib.suppress(asyncio.CancelledError):  # the application is ending
        if is_on_loop:
            await asyncio.sleep(seconds)
        else:
            time.sleep(seconds)  # noqa: ASYNC251


def _grace_for(error: BaseException) -> float:
    if isinstance(error, subprocess.CalledProcessError):
        return _GRACE_SECONDS if error.returncode in _SIGNALLED_STATUSES else _COMMAND_GRACE_SECONDS
    return _GRACE_SECONDS if isinstance(error, KeyboardInterrupt | BrokenExecutor) else 0


def _with_causes(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], set()
    while pending:
        if id(found := pending.pop()) not in seen:
            seen.add(id(found))
            yield found
            pending += [one for one in (found.__cause__, found.__context__) if one is not None]
            if isinstance(found, BaseExceptionGroup):
                pending += found.exceptions
