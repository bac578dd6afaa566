"""Waiting for instances. A notification ends the wait; a slow poll covers one that got lost."""

import math
import time
from collections.abc import Iterable
from datetime import timedelta

from dtpg.client.starting import listed
from dtpg.client.states import decode_state, not_found, read_states
from dtpg.client.steps import AwaitNews, Open, Pause, Plan, Subscribe
from dtpg.model import limits
from dtpg.model.envelopes import TRACE
from dtpg.model.errors import InvalidArgumentError
from dtpg.model.states import OrchestrationState

_IDS_A_READ = 2000
_LEAST_PATIENCE = 2.0
_FEW = 50
_MOST_ENDINGS_A_SECOND = 20_000
_LONGEST_PAUSE = 0.1


def wait_for_orchestration_start(
    instance_id: str, *, fetch_payloads: bool = False, timeout: float | timedelta | None = 60
) -> Plan[OrchestrationState]:
    """Wait until the instance is no longer Pending, or raise TimeoutError."""
    [state] = yield from _wait([instance_id], "started", fetch_payloads, timeout)
    return state


def wait_for_orchestration_completion(
    instance_id: str, *, fetch_payloads: bool = True, timeout: float | timedelta | None = 60
) -> Plan[OrchestrationState]:
    """Wait until the instance has ended, or raise TimeoutError. A failed one is returned too."""
    [state] = yield from _wait([instance_id], "ended", fetch_payloads, timeout)
    return state


def wait_for_many(
    instance_ids: Iterable[str],
    *,
    fetch_payloads: bool = True,
    timeout: float | timedelta | None = 60,
) -> Plan[list[OrchestrationState]]:
    """Wait until all have ended, and return their states in the order given."""
    return (
        yield from _wait(listed("instance_ids", instance_ids), "ended", fetch_payloads, timeout)
    )


def seconds_in(timeout: float | timedelta | None) -> float:
    if timeout is None:
        return math.inf
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or math.isnan(seconds):
        raise InvalidArgumentError(f"The timeout is {timeout!r}, and must be seconds or None.")
    return seconds


def _wait(
    given: list[object], until: str, fetch_payloads: bool, timeout: float | timedelta | None
) -> Plan[list[OrchestrationState]]:
    ids = [limits.checked_name("instance id", found) for found in given]
    seconds = seconds_in(timeout)
    deadline = time.monotonic() + seconds
    if not ids:
        return []
    # Before the first read, so that an ending just after it is not missed.
    watch = yield Subscribe(f"dtpg_{until}")
    states: dict[str, OrchestrationState] = {}
    waiting: dict[int, str] = {}
    due, is_full, full_read_seconds = list(dict.fromkeys(ids)), True, 0.0
    while True:
        began, has_new_keys = time.monotonic(), False
        if is_full:
            waiting = {}
        for at in range(0, len(due), _IDS_A_READ):
            chunk = due[at : at + _IDS_A_READ]
            # A wait outlasts an outage, and an outage does not prolong it much.
            patience = max(deadline - time.monotonic(), _LEAST_PATIENCE)
            rows = yield read_states(chunk, fetch_payloads, until, patience)
            if len(rows) < len(chunk):
                raise not_found(min(set(chunk) - {row[0] for row in rows}))
            sealed = []
            for instance_id, key, state in rows:
                if state is None:
                    waiting[key], has_new_keys = instance_id, True
                elif TRACE in state:
                    sealed.append(decode_state(state))
                else:
                    states[instance_id] = decode_state(state).public()
            if sealed:
                yield Open(sealed, patience)
                states |= {row.instance_id: row.public() for row in sealed}
        if not waiting:
            return [states[instance_id] for instance_id in ids]
        if has_new_keys:
            watch.narrow(set(waiting))
        now = time.monotonic()
        if is_full:
            full_read_seconds = now - began
        if now >= deadline and is_full:
            raise _timed_out(list(waiting.values()), until, seconds)

        if len(waiting) > _FEW and now < deadline:
            # Endings gather into one read, for less time than that many are likely to take.
            yield Pause(min(len(waiting) / _MOST_ENDINGS_A_SECOND, _LONGEST_PAUSE, deadline - now))
            now = time.monotonic()
        has_news = now < deadline and (
            yield AwaitNews(watch, 20 * full_read_seconds, deadline - now)
        )
        keys = watch.take()
        is_full = keys is None or not has_news
        due = (
            list(waiting.values())
            if is_full
            else [waiting.pop(key) for key in keys if key in waiting]
        )


def _timed_out(waiting: list[str], until: str, seconds: float) -> TimeoutError:
    others = f" and {len(waiting) - 1} more" if len(waiting) > 1 else ""
    return TimeoutError(
        f'The orchestration "{waiting[0]}"{others} had not {until} after {seconds:g} s. '
        "Its state's waiting_on says what it waits for."
    )
