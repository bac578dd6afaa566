"""Prometheus metrics. They come from the database, so they exist while no worker does."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from dtpg.client.browsing import CAP, Route
from dtpg.dashboard.readings import Readings
from dtpg.model.errors import DtpgError
from dtpg.model.labels import describe

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PATIENCE = 3.0


def _age(since: datetime | None, now: datetime) -> float:
    return 0 if since is None else max((now - since).total_seconds(), 0)


_PER_ROUTE: dict[str, tuple[str, Callable[[Route, datetime], float]]] = {
    "pending_work_items": (f"Work that waits for a worker, up to {CAP}.", lambda r, _: r.pending),
    "pending_capped": ("1 if the pending count stopped at its cap.", lambda r, _: r.is_capped),
    "running_work_items": ("Work that live workers hold.", lambda r, _: r.running),
    "stuck_work_items": ("Slots held by code that cannot be stopped.", lambda r, _: r.stuck),
    "unhosted_work_items": ("Pending work that no live worker can take.", lambda r, _: r.unhosted),
    "limited_work_items": ("Pending work that a limit holds back.", lambda r, _: r.limited),
    "oldest_pending_age_seconds": (
        "How long the oldest pending item has waited.",
        lambda route, now: _age(route.oldest_pending_at, now),
    ),
    "live_workers": ("Live workers that host the route.", lambda r, _: r.live_workers),
    "ever_hosted": (
        "0 if no worker ever hosted the route, so that its name is probably misspelled.",
        lambda route, _: route.last_worker_seen_at is not None,
    ),
}


class Metrics(Collector):
    """Reads the hub's figures when Prometheus scrapes them."""

    def __init__(self, readings: Readings) -> None:
        self._readings = readings

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        try:
            routing = self._readings.routing.get(_PATIENCE)
            findings = self._readings.findings.get(_PATIENCE)
        except DtpgError:
            yield _up(False)  # and nothing else: old values would pass for a healthy hub
            return
        yield _up(True)
        for name, (meaning, value_of) in _PER_ROUTE.items():
            values = {route.key: value_of(route, routing.now) for route in routing.routes}
            yield _gauge(name, meaning, ["kind", "name", "version"], values)
        yield _gauge(
            "missing_label_work_items",
            "Pending work that requires a label which no live host of its route has.",
            ["kind", "name", "version", "require", "label", "nearest"],
            {
                (
                    *route.key,
                    describe(unmet.require),
                    missing.wanted,
                    missing.nearest or "",
                ): unmet.pending
                for route in routing.routes
                for unmet in route.unmet_requirements
                for missing in [unmet.missing_label]
            },
        )
        hosts = {host: 0 for route in routing.routes for host in route.hosts}
        yield _gauge(
            "worker_replicas",
            "Live workers of one name.",
            ["worker"],
            {(name,): live for name, live in (hosts | routing.workers).items()},
        )
        yield _gauge(
            "stalled_instances",
            f"Instances whose history the deployed code does not match, up to {CAP} in all.",
            ["name"],
            {(name,): count for name, count in routing.stalled.items()},
        )
        yield _gauge(
            "findings",
            "What `dtpg doctor` finds.",
            ["code"],
            Counter((finding.code,) for finding in findings),
        )
        yield GaugeMetricFamily(
            "dtpg_read_timestamp_seconds",
            "When the counts were read, by the database's clock.",
            routing.now.timestamp(),
        )


def _up(is_up: bool) -> GaugeMetricFamily:
    return GaugeMetricFamily("dtpg_up", "1 if the dashboard can read the hub.", is_up)


def _gauge(
    name: str, meaning: str, labels: list[str], values: Mapping[Any, float]
) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"dtpg_{name}", meaning, labels=labels)
    for label_values, value in values.items():
        gauge.add_metric(label_values, value)
    return gauge
