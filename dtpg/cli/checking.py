"""`doctor` and `replay`."""

from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from dtpg.cli import schema_option
from dtpg.cli.options import (
    AsJson,
    DatabaseUrl,
    ExitCode,
    Labels,
    Status,
    Target,
    connected,
    duration,
)
from dtpg.model.errors import NonDeterminismError, OrchestrationNotFoundError, SchemaMismatchError

if TYPE_CHECKING:
    from dtpg import Client
    from dtpg.model.leases import Declared

_LIVE = (Status.RUNNING, Status.SUSPENDED)


def doctor(
    target: Annotated[
        str | None,
        typer.Argument(metavar="[TARGET]", help="Check this worker's code before a deploy."),
    ] = None,
    grace: Annotated[
        timedelta | None,
        typer.Option(
            parser=duration,
            metavar="DURATION",
            help="How long work may wait for a worker that has gone.  [default: 5m]",
        ),
    ] = None,
    label: Labels = None,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Say what is stuck, why, and what to do.

    With TARGET, say instead which live work would lose its last host if that code were deployed.
    It exits with 1 if it finds anything.
    """
    from dtpg.cli import output
    from dtpg.cli.target import load_worker
    from dtpg.client.diagnosis import GRACE, diagnose_deploy
    from dtpg.client.findings import Finding
    from dtpg.model.hubs import migrate_command
    from dtpg.settings import load_schema
    from dtpg.worker.worker import config_of

    if label and target is None:
        raise typer.BadParameter("--label describes the worker in TARGET, so give that too.")
    planned = None if target is None else config_of(load_worker(target, label))
    schema = load_schema() if planned is None else planned.settings.hub_schema
    verdict = "No problems found."
    try:
        with connected(database_url, schema) as client:
            if planned is None:
                findings = client.diagnose(grace=GRACE if grace is None else grace)
                if not findings and _waits_for_a_host(client):
                    output.note(
                        "Some work waits for a worker that has gone and may yet return. "
                        "`dtpg doctor --grace 0s` names it."
                    )
            else:
                stranded = client.run(
                    diagnose_deploy(planned.name, planned.declared, planned.labels)
                )
                findings = stranded or []
                verdict = (
                    f'No worker named "{planned.name}" has ever connected, so this replaces none.'
                    if stranded is None
                    else f'No live work would lose its last host if this replaced "{planned.name}".'
                )
    except SchemaMismatchError as error:
        fix = (
            f"Run `{migrate_command(schema)}` with the newest release in use, and upgrade any "
            "that is too old."
        )
        findings = [Finding("schema_mismatch", str(error), fix)]

    if as_json:
        output.print_json(findings)
    elif findings:
        output.show(output.explained(findings[0]))
        for finding in findings[1:]:
            output.show("", output.explained(finding))
        if schema_option.given.get():
            output.note(f"Give each dtpg command above `--schema {schema}` too.")
    else:
        output.say(verdict)
    if findings:
        raise typer.Exit(ExitCode.PROBLEM)


def _waits_for_a_host(client: "Client") -> bool:
    findings = client.diagnose(grace=timedelta(0))
    return any(finding.code in ("no_live_worker", "missing_label") for finding in findings)


def replay(
    target: Target,
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ID]...", help="By default every live instance that it hosts."),
    ] = None,
    as_json: AsJson = False,
    database_url: DatabaseUrl = None,
) -> None:
    """Check a worker's code against stored histories.

    No activity runs and nothing is written. It exits with 1 if an instance would stall.
    """
    from dtpg.cli import output
    from dtpg.cli.target import load_worker
    from dtpg.worker.worker import config_of

    worker = load_worker(target)
    config = config_of(worker)
    schema, declared = config.settings.hub_schema, config.declared
    checked, problems = 0, []
    with connected(database_url, schema) as client, output.progress("Replaying") as bar:
        for instance_id in bar.track(ids or _live_instances(client, declared)):
            try:
                worker.check_replay([client.get_orchestration_history(instance_id)])
            except NonDeterminismError as error:
                problems.append({"instance_id": instance_id, "message": str(error)})
            except OrchestrationNotFoundError:
                if ids:
                    raise
                continue  # it has ended and was purged meanwhile
            checked += 1
    if as_json:
        output.print_json({"checked": checked, "problems": problems})
    else:
        for problem in problems:
            output.say(problem["message"])
        output.say(f"Replayed {checked:,}, of which {len(problems) or 'none'} would stall.")
    if problems:
        raise typer.Exit(ExitCode.PROBLEM)


def _live_instances(client: "Client", declared: "Declared") -> list[str]:
    from dtpg import OrchestrationQuery

    statuses = [status.public() for status in _LIVE]
    return [
        state.instance_id
        for name, versions in declared["orchestration"].items()
        for state in client.get_all_orchestration_states(
            OrchestrationQuery(name=name, runtime_status=statuses)
        )
        if not versions or (state.version or "") in versions
    ]
