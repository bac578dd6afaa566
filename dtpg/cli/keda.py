"""`keda`: autoscaling rules for KEDA's PostgreSQL scaler, made from a worker's code."""

import re
from typing import Annotated, Literal

import typer

from dtpg.cli.options import AsJson, Labels, Target
from dtpg.model.errors import ConfigurationError
from dtpg.model.hubs import DEFAULT_SCHEMA
from dtpg.model.labels import describe, parse_labels

_POLLING_SECONDS = 10
_JOB_IDLE_SECONDS = 30
# KEDA puts "keda-hpa-" before the name, and the whole must fit in a label of 63.
_LONGEST_NAME = 54
_DNS_LABEL = re.compile(rf"[a-z0-9]([a-z0-9-]{{0,{_LONGEST_NAME - 2}}}[a-z0-9])?")


def keda(
    target: Target,
    kind: Annotated[
        Literal["scaled-object", "scaled-job", "container-app", "query"],
        typer.Option(help="What to print."),
    ] = "scaled-object",
    name: Annotated[
        str | None, typer.Option(help="The Deployment's or the job's; by default the worker's.")
    ] = None,
    image: Annotated[str | None, typer.Option(help="The image of a scaled-job.")] = None,
    secret: Annotated[
        str, typer.Option(help="The name of the secret that holds DATABASE_URL.")
    ] = "dtpg",
    per_replica: Annotated[
        int | None,
        typer.Option(min=1, max=1_000_000, help="Items for each replica; by default its slots."),
    ] = None,
    max_replicas: Annotated[int, typer.Option(min=1, max=1000, help="The most to run.")] = 10,
    label: Labels = None,
    as_json: AsJson = False,
) -> None:
    """Print a rule that scales a worker from zero.

    It reads only TARGET's code, so it works before that worker has ever run.
    """
    import yaml

    from dtpg.cli import output
    from dtpg.cli.target import load_worker
    from dtpg.store.monitoring import demand_query
    from dtpg.worker.hosting.slot_groups import calls_at_once
    from dtpg.worker.worker import config_of

    if kind == "scaled-job" and image is None:
        raise typer.BadParameter("A scaled-job needs --image.")
    worker = config_of(load_worker(target, label))
    kinds = [found for found, names in worker.declared.items() if names and found != "activity"]
    hosted = [worker.slots[found] for found in kinds] + calls_at_once(worker)
    if not hosted:
        raise ConfigurationError(f"{target} registers nothing, so no work could ever wake it.")
    per_replica = per_replica or min(hosted)
    # Counting further would not add a replica.
    schema = worker.settings.hub_schema
    query = demand_query(worker.declared, worker.labels, schema, cap=per_replica * max_replicas)
    output.note(
        f"This rule is for replicas with these labels: {describe(worker.labels) or 'none'}. "
        "It counts no work that requires others, so give each of the container's with --label."
    )
    if kind == "query":
        typer.echo(query)
        return

    # The rules for two regions of one worker must not replace each other.
    words = " ".join([worker.name, *parse_labels(label or ()).values()])
    name = name or re.sub("[^a-z0-9]+", "-", words.lower())[:_LONGEST_NAME].strip("-")
    if not _DNS_LABEL.fullmatch(name):
        raise typer.BadParameter(
            f"Give a --name of up to {_LONGEST_NAME} lower-case letters, digits and hyphens."
        )
    metadata = {"query": query, "targetQueryValue": str(per_replica)}
    if kind == "container-app":
        documents = [_container_app(name, secret, metadata, max_replicas)]
    else:
        own = (
            _job(name, secret, image, target, schema, worker.labels)
            if kind == "scaled-job"
            else _deployment(name)
        )
        resource = "ScaledJob" if kind == "scaled-job" else "ScaledObject"
        trigger = {"type": "postgresql", "metadata": metadata, "authenticationRef": {"name": name}}
        spec = own | {
            "pollingInterval": _POLLING_SECONDS,
            "minReplicaCount": 0,
            "maxReplicaCount": max_replicas,
            "triggers": [trigger],
        }
        login = {"parameter": "connection", "name": secret, "key": "DATABASE_URL"}
        documents = [
            _resource("TriggerAuthentication", name, {"secretTargetRef": [login]}),
            _resource(resource, name, spec),
        ]
    if not as_json:
        typer.echo(yaml.safe_dump_all(documents, sort_keys=False, width=100), nl=False)
    elif kind == "container-app":
        output.print_json(documents[0])
    else:
        output.print_json({"apiVersion": "v1", "kind": "List", "items": documents})


def _resource(kind: str, name: str, spec: object) -> dict[str, object]:
    return {
        "apiVersion": "keda.sh/v1alpha1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": spec,
    }


def _deployment(name: str) -> dict[str, object]:
    return {"scaleTargetRef": {"name": name}}


def _job(
    name: str, secret: str, image: str | None, target: str, schema: str, labels: dict[str, str]
) -> dict[str, object]:
    options = [] if schema == DEFAULT_SCHEMA else ["--schema", schema]
    options += ["--label", describe(labels)] if labels else []
    url = {"secretKeyRef": {"name": secret, "key": "DATABASE_URL"}}
    container = {
        "name": name,
        "image": image,
        "command": ["dtpg", "worker", target, *options, "--idle-timeout", str(_JOB_IDLE_SECONDS)],
        "env": [{"name": "DATABASE_URL", "valueFrom": url}],
    }
    return {
        "jobTargetRef": {
            "template": {"spec": {"restartPolicy": "Never", "containers": [container]}}
        },
        # By default a change to the ScaledJob would end the jobs that are at work.
        "rollout": {"strategy": "gradual"},
    }


def _container_app(
    name: str, secret: str, metadata: dict[str, str], max_replicas: int
) -> dict[str, object]:
    auth = [{"secretRef": secret, "triggerParameter": "connection"}]
    rule = {"name": name, "custom": {"type": "postgresql", "metadata": metadata, "auth": auth}}
    return {"scale": {"minReplicas": 0, "maxReplicas": max_replicas, "rules": [rule]}}
