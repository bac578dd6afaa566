"""The findings about what has a worker and still does not move: sql/functions/standstills.sql."""

import shlex
from datetime import datetime, timedelta

import msgspec

from dtpg.client.findings import Facts, Finding, Route, in_words
from dtpg.model.failures import decode_failure
from dtpg.model.stuck import FIXES, PROBLEMS, StuckReason


class _DeadLetters(msgspec.Struct):
    """The dead letters of one type and name."""

    type: str
    name: str
    entity: str | None
    awaits_operation: bool
    count: int
    since: datetime
    failure: str


class _Cancelled(msgspec.Struct):
    """The instances of one orchestration that go on although they were cancelled."""

    name: str
    version: str
    instance_id: str
    since: datetime
    count: int


class _LockDeadlock(msgspec.Struct):
    """An entity's holder that waits for an instance which waits for that entity."""

    holder_id: str
    waiter_id: str
    entity_id: str


class _Stuck(Route):
    """Code of one route that a worker cannot stop."""

    reason: StuckReason
    worker: str
    count: int
    since: datetime
    instance_id: str


class _Unended(msgspec.Struct):
    """A backend whose transaction has outlived its claim, and that no worker may end."""

    pid: int
    role: str


class _PausedTenant(Route):
    """The work that a limit of 0 holds back, for one tenant or as the default."""

    tenant: str | None
    pending: int
    since: datetime


class _TenantDeadlock(msgspec.Struct):
    """A tenant whose every slot of a name is held by an instance that waits for another."""

    name: str
    tenant: str


class StandstillFacts(Facts):
    """What the findings of this file are made from."""

    stuck: list[_Stuck]
    unended: list[_Unended]
    unresponsive: dict[str, datetime]
    dead_letters: list[_DeadLetters]
    cancelled: list[_Cancelled]
    lock_deadlocks: list[_LockDeadlock]
    limit_deadlocks: list[str]
    tenant_deadlocks: list[_TenantDeadlock]
    paused_tenants: list[_PausedTenant]


def standstills(facts: StandstillFacts, grace: timedelta) -> list[Finding]:
    return [
        # What holds slots may be starving other work already, so it gets no grace.
        *(_stuck(stuck, facts) for stuck in facts.stuck),
        *map(_unended, facts.unended),
        *(
            _unresponsive(worker, facts.now - since)
            for worker, since in facts.unresponsive.items()
            if facts.now - since >= grace
        ),
        *(
            _dead_letters(letters, facts)
            for letters in facts.dead_letters
            if not letters.awaits_operation or facts.now - letters.since >= grace
        ),
        *(_cancelled(cancelled, facts) for cancelled in facts.cancelled),
        *map(_lock_deadlock, facts.lock_deadlocks),
        *map(_limit_deadlock, facts.limit_deadlocks),
        *(_limit_deadlock(found.name, found.tenant) for found in facts.tenant_deadlocks),
        *(
            _paused_tenant(paused, facts)
            for paused in facts.paused_tenants
            if facts.now - paused.since >= grace
        ),
    ]


def _stuck(stuck: _Stuck, facts: Facts) -> Finding:
    return stuck.finding(
        "stuck",
        f'On worker "{stuck.worker}", {stuck} of "{stuck.instance_id}" {PROBLEMS[stuck.reason]} '
        f"({stuck.count:,} like it, oldest {in_words(facts.now - stuck.since)}).",
        f"{FIXES[stuck.reason]} Restart the worker to free its slots now.",
    )


def _unended(backend: _Unended) -> Finding:
    return Finding(
        "stale_transaction",
        f'Session {backend.pid} (role "{backend.role}") holds the transaction of a worker that '
        "is gone, with its locks.",
        f"Run `select pg_terminate_backend({backend.pid})`. So that workers of other roles can do "
        "that, grant pg_signal_backend to the owner of the hub's schema.",
    )


def _unresponsive(worker: str, span: timedelta) -> Finding:
    return Finding(
        "unresponsive",
        f'Code in worker "{worker}" has held Python\'s interpreter for {in_words(span)}. The '
        "worker keeps its lease, and all else that it holds waits.",
        "If that call is not expected to take so long, restart the worker. Otherwise give its "
        "activity a worker of its own.",
    )


def _dead_letters(letters: _DeadLetters, facts: Facts) -> Finding:
    target = f' to entity "{letters.entity}"' if letters.entity else ""
    subject = (
        f'The {letters.type} "{letters.name}"{target} '
        f"({facts.counted(letters.count)} kept, oldest {in_words(facts.now - letters.since)})"
    )
    cause = decode_failure(letters.failure).message[:300]
    if letters.awaits_operation:
        return Finding(
            "unknown_operation",
            f"{subject} waits for a worker that has that operation. {cause}",
            "Deploy one, and it runs. If the name is wrong, drop it with `dtpg dead-letters`.",
        )
    return Finding(
        "dead_letters",
        f"{subject} failed: {cause}",
        "List them with `dtpg dead-letters`. Fix the cause and resend them, or drop them.",
    )


def _cancelled(cancelled: _Cancelled, facts: Facts) -> Finding:
    route = Route("orchestration", cancelled.name, cancelled.version)
    return route.finding(
        "cancel_ignored",
        f'"{cancelled.instance_id}" of {route} is still live '
        f"{in_words(facts.now - cancelled.since)} after it was cancelled "
        f"({facts.counted(cancelled.count)} like it). Its code may have swallowed the error.",
        f"`dtpg show {shlex.quote(cancelled.instance_id)}` says what it waits for. Unless it is "
        "compensating, cancel it again or terminate it.",
    )


def _lock_deadlock(found: _LockDeadlock) -> Finding:
    return Finding(
        "lock_deadlock",
        f'"{found.waiter_id}" waits for {found.entity_id}, which its ancestor "{found.holder_id}" '
        "has locked. If that awaits it, neither can go on.",
        f"Run `dtpg terminate {shlex.quote(found.holder_id)}`, and change the code so that it "
        "awaits the child outside the critical section.",
    )


def _paused_tenant(paused: _PausedTenant, facts: Facts) -> Finding:
    whom, option = "each tenant", "--each-tenant"
    if paused.tenant is not None:
        whom, option = f'tenant "{paused.tenant}"', f"--tenant {shlex.quote(paused.tenant)}"
    return paused.finding(
        "tenant_paused",
        f"A limit of 0 has paused {paused} for {whom} ({facts.counted(paused.pending)} pending, "
        f"oldest {in_words(facts.now - paused.since)}).",
        "Raise the limit, or run "
        f"`dtpg limits remove {paused.kind} {shlex.quote(paused.name)} {option}`.",
    )


def _limit_deadlock(name: str, tenant: str | None = None) -> Finding:
    whose = "" if tenant is None else f' for tenant "{tenant}"'
    return Route("orchestration", name, "").finding(
        "limit_deadlock",
        f'Every slot of the limit of orchestration "{name}"{whose} is held by an instance whose '
        "child needs one too. If they await their children, none can go on.",
        "Raise the limit, and give the children a name of their own.",
    )
