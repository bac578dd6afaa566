"""Workers with process activities, as the programs that users start and signal."""

import os
import signal
import textwrap
from functools import partial

import pytest
from psycopg.conninfo import conninfo_to_dict

import dtpg
from dtpg.store.migrate import migrate
from tests.processes import hosted
from tests.processes.hosted import call, spec
from tests.processes.support import child_pids, has_ended, pids_in
from tests.support import ROOT
from tests.support.hub import Hub
from tests.support.programs import eventually

ENV = {"PYTHONPATH": str(ROOT), "DTPG_MAX_PROCESSES": "1"}


def write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def named(name, input=None):
    return spec(hosted.echo, input) | {"name": name}


SCRIPT = """
    import contextlib, logging, os, pathlib, subprocess, dtpg
    from tests.processes import hosted

    logging.basicConfig(level=logging.INFO)

    @contextlib.asynccontextmanager
    async def lifespan():
        with hosted.lifespan(pathlib.Path.cwd()):
            yield

    worker = dtpg.Worker(lifespan=lifespan, max_processes=3)
    worker.add_activity(hosted.holds, process=True)

    class OwnError(Exception): ...

    @worker.activity(process=True)
    def fails(ctx, _):
        logging.info("written once")
        raise OwnError

    @worker.activity(process=True)
    def runs_a_command(ctx, _):
        with subprocess.Popen(["sleep", "100"]) as command:
            pathlib.Path(f"command {command.pid}").touch()
        raise subprocess.CalledProcessError(command.returncode, "sleep")

    if __name__ == "__main__":
        worker.run()
"""


def test_a_script_drains_its_children_when_all_its_processes_are_signalled(hub, fleet, tmp_path):
    worker = fleet.run(write(tmp_path / "script.py", SCRIPT), env=ENV)
    hub.serve(call)
    failure = hub.wait(hub.start(call, named("fails"))).failure_details.inner_failure
    assert failure.error_type == "__main__.OwnError"
    assert worker.log().count("written once") == 1

    finishing = hub.start(call, spec(hosted.holds, "go"))
    interrupted = hub.start(call, named("runs_a_command"))
    eventually(lambda: pids_in(tmp_path, "go") and pids_in(tmp_path, "command"))
    children = child_pids(worker.pid)
    for pid in (*pids_in(tmp_path, "command"), *children, worker.pid):
        os.kill(pid, signal.SIGTERM)
    eventually(lambda: hub.route("activity", "runs_a_command").pending)
    fleet.touch("go")
    assert hub.output(finishing)[1] == 1
    assert worker.wait(30) == 0
    assert hub.waiting_for(interrupted, "activity").attempt == 1
    # The worker hosts nothing else, so it has not entered the lifespan itself.
    assert len(children) == 3
    assert pids_in(tmp_path, "entered") == pids_in(tmp_path, "left") == children
    assert all(map(has_ended, children))


def test_nothing_outlives_a_killed_worker_that_the_command_line_runs(hub, fleet, tmp_path):
    # The file is named like a module that dtpg needs, and so is imported under another name.
    program = """
        import dtpg
        from tests.processes import hosted

        worker = dtpg.Worker(max_processes=5)

        @worker.activity(process=True)
        def hangs(ctx, file):
            hosted.hangs(ctx, file)
    """
    file = write(tmp_path / "app/queue.py", program)
    worker = fleet.run("-m", "dtpg", "worker", f"{file}:worker", "--max-processes=2", env=ENV)
    hub.serve(call)
    hub.start(call, spec(hosted.hangs, "pids"))
    eventually((tmp_path / "pids").exists)
    children = child_pids(worker.pid)
    busy, grandchild, daemon = map(int, (tmp_path / "pids").read_text().split())
    os.kill(daemon, signal.SIGKILL)  # it has a session of its own
    assert len(children) == 2
    assert busy in children
    worker.kill()
    eventually(lambda: all(map(has_ended, [*children, grandchild])))


APPLICATION = """
    import logging, sys, django, dtpg
    from django.conf import settings
    from django.db import connection
    from opentelemetry import trace
    from . import DATABASE

    tracer = trace.get_tracer("application")

    async def follow_up(ctx, _): ...

    def works(ctx, _):
        with tracer.start_as_current_span("inner", attributes={"rows": 3}) as span:
            span.add_event("halfway")
            with connection.cursor() as cursor, dtpg.Client() as client:
                cursor.execute("select current_database()")
                return [cursor.fetchone()[0], client.schedule_new_orchestration(follow_up)]

    if __name__ == "__main__":
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

        class Noting(SpanProcessor):
            def on_end(self, span):
                parts = [span.name, span.context.span_id, span.parent and span.parent.span_id]
                parts += [span.attributes.get("rows"), len(span.events)]
                with open("ledger", "a") as ledger:
                    print(*parts, file=ledger)

        trace.set_tracer_provider(TracerProvider())
        trace.get_tracer_provider().add_span_processor(Noting())
        settings.configure(DATABASES={"default": DATABASE})
        django.setup()
        logging.basicConfig(level=logging.INFO)
        worker = dtpg.Worker(schema="staging")
        worker.add_orchestrator(follow_up, name="FollowUp")
        worker.add_activity(works, process=True)
        worker.run()
"""


def django_database(url):
    options = conninfo_to_dict(url)
    name = options.pop("dbname")
    return {"ENGINE": "django.db.backends.postgresql", "NAME": name, "OPTIONS": options}


def test_what_a_module_sets_up_under_its_guard_holds_in_its_children(fleet, direct_url, tmp_path):
    database = django_database(direct_url)
    write(tmp_path / "shop/__init__.py", f"DATABASE = {database!r}")
    write(tmp_path / "shop/__main__.py", APPLICATION)
    migrate(direct_url, schema="staging")
    fleet.run("-m", "shop", env=ENV)
    with Hub(fleet.url, "staging") as staging:
        staging.serve(call)
        name, started = staging.output(staging.start(call, named("works")))
        assert (name, staging.wait(started).name) == (database["NAME"], "FollowUp")
    spans = [line.split() for line in fleet.ledger()]
    [outer] = [span for span in spans if span[0] == "activity:works"]
    assert [span[2:] for span in spans if span[0] == "inner"] == [[outer[1], "3", "1"]]


def test_a_child_uses_the_database_that_a_test_runner_gave_django(hub, fleet, direct_url, tmp_path):
    database = django_database(direct_url)
    real = {"default": database | {"NAME": "production"}}
    apps = ["django.contrib.contenttypes"]
    write(tmp_path / "site_settings.py", f"DATABASES, INSTALLED_APPS = {real!r}, {apps!r}")
    tasks = """
        from django.contrib.contenttypes import models  # it needs django.setup()
        from django.db import connection

        def query(ctx, _):
            with connection.cursor() as cursor:
                return cursor.execute("select current_database()").fetchone()[0]
    """
    write(tmp_path / "tasks.py", tasks)
    program = f"""
        import django
        from django.conf import settings

        os.environ["DJANGO_SETTINGS_MODULE"] = "site_settings"
        django.setup()
        settings.DATABASES["default"]["NAME"] = {database["NAME"]!r}
        import tasks

        worker.add_activity(tasks.query, process=True)
    """
    fleet.start(program, env=ENV)  # with no guard, since no child needs the script
    hub.serve(call)
    assert hub.output(hub.start(call, named("query"))) == database["NAME"]


UNGUARDED = """
    import dtpg
    print("has run")
    worker = dtpg.Worker()
    def work(ctx, _): ...
    worker.add_activity(work, process=True)
    worker.run()
"""
UNDER_THE_GUARD = f"if __name__ == '__main__':{UNGUARDED}"


@pytest.mark.parametrize(
    ("program", "command", "runs", "words"),
    [
        (UNGUARDED, ["app.py"], 1, "Start the worker, and do the script's other work, under `if"),
        (UNGUARDED, ["-m", "dtpg", "worker", "app"], 2, "Start the worker under `if __name__"),
        (UNDER_THE_GUARD, ["app.py"], 1, "Define it at the top level of its module, and not under"),
    ],
    ids=["script", "module", "function under the guard"],
)
def test_a_misplaced_guard_is_refused_with_the_fix(fleet, tmp_path, program, command, runs, words):
    write(tmp_path / "app.py", program)
    worker = fleet.run(*command, env=ENV | {"PYTHONUNBUFFERED": "1"}, wait=False)
    assert worker.wait(30) == 1
    assert words in worker.log()
    assert worker.log().splitlines().count("has run") == runs


def test_a_lifespan_that_fails_in_a_child_fails_the_start(hub, tmp_path):
    before = child_pids()
    (tmp_path / "broken").touch()
    worker = dtpg.Worker(lifespan=partial(hosted.lifespan, tmp_path), max_processes=1)
    worker.add_activity(hosted.echo, process=True)
    with pytest.raises(dtpg.ConfigurationError, match="OSError: the model is missing"):
        hub.host(worker)
    assert child_pids() == before


def test_what_outlasts_the_drain_is_killed_and_handed_back(hub, tmp_path):
    worker = dtpg.Worker(max_processes=1, drain_timeout=0)
    worker.add_orchestrator(call)
    worker.add_activity(hosted.hangs, process=True)
    hub.host(worker)
    instance_id = hub.start(call, spec(hosted.hangs, "pids"))
    eventually((tmp_path / "pids").exists)
    worker.stop()
    child, *descendants = (tmp_path / "pids").read_text().split()
    assert has_ended(child)
    eventually(lambda: all(map(has_ended, descendants)))
    assert hub.route("activity", "hangs").pending == 1
    assert hub.waiting_for(instance_id, "activity").attempt == 1
