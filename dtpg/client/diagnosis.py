"""Why work waits, and what to do about it. The facts come from sql/functions/diagnosis.sql."""

import dataclasses
import difflib
import shlex
from datetime import datetime, timedelta

import msgspec

from dtpg.client.findings import Finding, Route, in_words, quoted
from dtpg.client.standstills import StandstillFacts, standstills
from dtpg.client.steps import Open, Plan, Query
from dtpg.model.envelopes import LABEL, TRACE, explain_need
from dtpg.model.filters import Kind
from dtpg.model.labels import MissingLabel, Requirement, describe
from dtpg.model.leases import Declared
from dtpg.store.scheduler import as_json

GRACE = timedelta(minutes=5)


class _PastHosts(msgspec.Struct):
    """The worker names that host a route and have met a requirement."""

    names: list[str]
    last_seen_at: datetime | None


class _Blocked(Route):
    """A route whose work waits, and what is in its way."""

    obstacle: str
    is_demand: bool
    """False if a limit holds all of it back, so that no autoscaler starts a worker for it."""
    is_paused: bool
    pending: int
    since: datetime
    last_seen_at: datetime | None
    require: Requirement
    missing_label: MissingLabel | None
    past_hosts: _PastHosts | None

    @property
    def labels(self) -> str:
        """What a worker could be started with to meet the requirement."""
        return describe({label: values[0] for label, values in self.require.items()})

    @property
    def labels_setting(self) -> str:
        return f"DTPG_LABELS={self.labels}"

    def finding(self, code: str, message: str, fix: str, nearest: str | None = None) -> Finding:
        found = super().finding(code, message, fix, nearest)
        return dataclasses.replace(found, require=self.require)


class _Stranded(Route):
    """A route whose live work a deploy would leave without a host."""

    count: int
    require: Requirement | None
    """Set if the code still hosts the route, and only its labels fall short."""


class _Declared(msgspec.Struct):
    """A name that a worker has declared."""

    worker_name: str
    kind: Kind
    name: str
    versions: list[str]


class _Stalled(msgspec.Struct):
    """The stalled instances of one orchestration, with an example."""

    name: str
    version: str
    instance_id: str
    stalled_reason: str = msgspec.field(name="reason")
    count: int = 0


class _Snapshot(msgspec.Struct):
    """An old snapshot that keeps dead rows from being removed, and who holds it."""

    holder: str
    id: str
    owner: str | None
    application: str | None
    transactions: int
    seconds: float | None


class _Facts(StandstillFacts):
    """All that a diagnosis reads from the hub."""

    blocked: list[_Blocked]
    declared: list[_Declared]
    stalled: list[_Stalled]
    polling: list[str]
    hoard: int | None
    snapshots: list[_Snapshot]


def diagnose(*, grace: timedelta = GRACE, snapshot_age: timedelta = GRACE) -> Plan[list[Finding]]:
    """Return what keeps work waiting or slows the hub, each with its fix.

    What may yet pass by itself, such as work whose host an autoscaler will start, counts after
    `grace`. A transaction counts once it has been open for `snapshot_age`.
    """
    [(row,)] = yield Query(
        "select dtpg.diagnose($1, $2)", (snapshot_age.total_seconds(), grace.total_seconds())
    )
    facts = msgspec.json.decode(row, type=_Facts)
    if TRACE in row:
        yield Open([*facts.stalled, *facts.dead_letters], most_bytes=0)
    return [
        *filter(None, (_blocked(route, facts, grace) for route in facts.blocked)),
        *(_stalled(stalled, facts) for stalled in facts.stalled),
        *standstills(facts, grace),
        *map(_old_snapshot, facts.snapshots),
        *([_polling(facts.polling)] if facts.polling else []),
        *([_no_retention(facts.hoard)] if facts.hoard else []),
    ]


def diagnose_deploy(
    worker_name: str, declared: Declared, labels: dict[str, str]
) -> Plan[list[Finding] | None]:
    """Return the routes with live work that nobody would host once this worker is replaced.

    Returns None if no worker of that name has ever connected.
    """
    [(row,)] = yield Query(
        "select dtpg.stranded_by($1, $2, $3)", (worker_name, as_json(declared), as_json(labels))
    )
    if row is None:
        return None
    routes = msgspec.json.decode(row, type=list[_Stranded])
    return [_stranded(route, worker_name, labels) for route in routes]


def _stranded(route: _Stranded, worker_name: str, labels: dict[str, str]) -> Finding:
    last_host = f'Worker "{worker_name}" is the last host of {route}'
    if route.require is None:
        return route.finding(
            "would_strand",
            f"{last_host} ({route.count:,} live), and this code does not host it.",
            "Keep it registered until that work has ended, or host it on another worker first.",
        )
    found = route.finding(
        "would_strand",
        f"{last_host} that requires {describe(route.require)} ({route.count:,} live), and would "
        f"have these labels: {describe(labels) or 'none'}.",
        "Keep those labels until that work has ended, or give them to another host first. If its "
        "container sets them, repeat them here with --label.",
    )
    return dataclasses.replace(found, require=route.require)


def _blocked(route: _Blocked, facts: _Facts, grace: timedelta) -> Finding | None:
    waited = facts.now - route.since
    backlog = f"{route} ({facts.counted(route.pending)} pending, oldest {in_words(waited)})"
    if route.obstacle == "other_engine":
        return route.finding(
            "other_engine",
            f"No live worker can replay {backlog}. An instance that a worker of Microsoft's SDKs "
            "began can go on only there, and one that a dtpg worker began only on a dtpg worker.",
            "Run a worker of the kind that began them until they have ended.",
        )
    if route.missing_label and route.missing_label.label.startswith(LABEL):
        # With no grace, since a worker has already had to give this work back.
        kept, setting = explain_need(route.missing_label.label.removeprefix(LABEL))
        return route.finding(
            "unreadable_payloads",
            f"No live worker can read {backlog}, whose payloads are {kept}.",
            f"Give a worker that hosts it {setting}, and the work goes on.",
        )
    if route.missing_label and route.past_hosts and route.last_seen_at:
        seen_at = route.past_hosts.last_seen_at
        if seen_at is None or (route.is_demand and min(waited, facts.now - seen_at) >= grace):
            return _missing_label(route, backlog, route.past_hosts, facts.now)
    elif route.obstacle == "unhosted" and (
        route.last_seen_at is None
        or (route.is_demand and min(waited, facts.now - route.last_seen_at) >= grace)
    ):
        return _unhosted(route, f"No live worker hosts {backlog}.", facts)
    if route.is_paused and waited >= grace:
        return route.finding(
            "paused",
            f"A concurrency limit of 0 holds back {backlog}.",
            f"Raise the limit, or run `dtpg limits remove {route.kind} {shlex.quote(route.name)}`.",
        )
    return None


def _missing_label(route: _Blocked, backlog: str, past: _PastHosts, now: datetime) -> Finding:
    message = f"No live worker with the label {route.missing_label} hosts {backlog}."
    if past.last_seen_at is None:
        message += " None ever has."
        fix = (
            f"Start a worker that hosts it with {route.labels_setting}, and the work goes on. If "
            "the requirement is wrong, correct the caller and terminate the instances that wait."
        )
    else:
        message += f" One was last seen {in_words(now - past.last_seen_at)} ago."
        fix = (
            f"Start worker {quoted(past.names)} with {describe(route.require)}, or find out why "
            "its autoscaler has not. A scaling rule counts this work only if it was made for such "
            f"labels, as by `dtpg keda TARGET --label {route.labels}`."
        )
    if len(route.require) > 1:
        message += f" The work requires {describe(route.require)}."
    return route.finding("missing_label", message, fix)


def _unhosted(route: _Blocked, message: str, facts: _Facts) -> Finding:
    namesakes = [d for d in facts.declared if (d.kind, d.name) == (route.kind, route.name)]
    hosts = [d.worker_name for d in namesakes if not d.versions or route.version in d.versions]
    if route.last_seen_at is not None:
        return route.finding(
            "no_live_worker",
            f"{message} One was last seen {in_words(facts.now - route.last_seen_at)} ago.",
            f"Start worker {quoted(hosts)}, or find out why its autoscaler has not."
            if hosts
            else "No worker declares it any more. Register it again until this work has ended.",
        )
    if namesakes:
        versions = quoted(version for found in namesakes for version in found.versions)
        workers = quoted(found.worker_name for found in namesakes)
        wanted = f'version "{route.version}"' if route.version else "it with no version"
        return route.finding(
            "version_not_hosted",
            f"{message} Worker {workers} hosts only version {versions}.",
            f"Register {wanted} on a worker, or terminate what waits and call a hosted version.",
        )
    return _never_hosted(route, f"{message} None ever has.", facts.declared)


def _never_hosted(route: _Blocked, message: str, declared: list[_Declared]) -> Finding:
    names = {found.name.casefold(): found.name for found in declared if found.kind == route.kind}
    close = difflib.get_close_matches(route.name.casefold(), names, n=1)
    nearest = names[close[0]] if close else None
    if other := next((found for found in declared if found.name == route.name), None):
        message += f" That name is declared as an {other.kind}."
    elif nearest:
        message += f' Did you mean "{nearest}"?'
    labels = f" and has {route.labels_setting}" if route.require else ""
    fix = (
        f'Start a worker that registers "{route.name}"{labels}, and the work goes on. If the name '
        "is wrong, correct the caller and terminate the instances that wait for it."
    )
    return route.finding("never_hosted", message, fix, nearest)


def _stalled(stalled: _Stalled, facts: _Facts) -> Finding:
    route = Route("orchestration", stalled.name, stalled.version)
    return route.finding(
        "stalled",
        f"No worker can continue {route} ({facts.counted(stalled.count)} stalled). "
        f'For "{stalled.instance_id}": {stalled.stalled_reason}',
        "Do what that reason says. They are tried again every few minutes, and when a worker "
        f"starts. List them with `dtpg list --stalled --name {shlex.quote(stalled.name)}`.",
    )


def _polling(workers: list[str]) -> Finding:
    return Finding(
        "polling",
        f"Notifications do not reach worker {quoted(workers)}, as behind a transaction pooler. "
        "It polls, so its work starts later.",
        "Set DTPG_LISTEN_URL for it to a direct connection, beside the pooler.",
    )


def _no_retention(instances: int) -> Finding:
    return Finding(
        "no_retention",
        f"The hub holds about {instances:,} instances, and nothing removes those that ended more "
        "than 30 days ago.",
        "Choose how long to keep them, as with `dtpg retention set 30d`.",
    )


def _old_snapshot(snapshot: _Snapshot) -> Finding:
    login = f'(role "{snapshot.owner}", application "{snapshot.application}")'
    holder, fix = {
        "session": (
            f"Session {snapshot.id} {login}",
            (
                f"End its transaction, or run `select pg_terminate_backend({snapshot.id})`, "
                "and set idle_in_transaction_session_timeout."
            ),
        ),
        "standby": (
            f"The standby served by process {snapshot.id} {login}",
            "End the long query on the standby, or turn its hot_standby_feedback off.",
        ),
        "slot": (
            f'The replication slot "{snapshot.id}"',
            "End the long query on its standby, or drop the slot if nothing uses it.",
        ),
        "prepared": (
            f'The prepared transaction "{snapshot.id}"',
            "Finish it with `commit prepared` or `rollback prepared`.",
        ),
    }[snapshot.holder]
    age = f"{snapshot.transactions:,} transactions"
    if snapshot.seconds is not None:
        age = f"{in_words(timedelta(seconds=snapshot.seconds))} and {age}"
    return Finding(
        "old_snapshot",
        f"{holder} has held a snapshot for {age}. Vacuum cannot remove finished work meanwhile, "
        "so claims slow down.",
        fix,
    )
