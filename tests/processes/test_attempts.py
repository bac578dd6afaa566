"""What an attempt in a child process can count on. The tests share a worker with two children."""

import logging
import os
import re
import signal
from datetime import timedelta
from functools import partial
from pathlib import Path

import psutil
import pytest

import dtpg
from dtpg.store.sandbox import scratch_database
from tests.processes import hosted
from tests.processes.hosted import call, spec
from tests.processes.support import child_pids, has_ended, pids_in
from tests.support.hub import Hub
from tests.support.programs import eventually


@pytest.fixture(scope="module")
def hub(server_url, template, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lifespans")
    with scratch_database(server_url, template) as url, Hub(url) as shared:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DTPG_POLL_INTERVAL", "0.1")
            worker = dtpg.Worker(max_processes=2, lifespan=partial(hosted.lifespan, folder))
            worker.add_orchestrator(call)
            for name in (
                *("context", "context_async", "last_day", "echo", "declines", "logs", "dies"),
                *("floods", "holds", "hangs", "obeys", "obeys_async"),
            ):
                worker.add_activity(getattr(hosted, name), process=True)
            shared.host(worker)
        shared.folder = folder
        yield shared


def cause(hub, instance_id):
    return hub.wait(instance_id).failure_details.inner_failure


@pytest.mark.parametrize("activity", [hosted.context, hosted.context_async])
def test_it_runs_in_a_reused_child_that_has_entered_the_lifespan(hub, activity):
    ids = [hub.start(call, spec(activity)) for _ in range(10)]
    seen = [hub.output(instance_id) for instance_id in ids]
    assert {found["pid"] for found in seen} <= child_pids()
    assert len(child_pids()) == 2
    for instance_id, found in zip(ids, seen, strict=True):
        assert (found["resources"], found["cancelled"]) == (found["pid"], False)
        assert found["ids"][:3] == [instance_id, 1, 1]
    assert len({found["ids"][3] for found in seen}) == 10


def test_payloads_arrive_with_their_types_and_at_any_size(hub):
    stay = {"first": "2030-01-30", "nights": 3}
    assert hub.output(hub.start(call, spec(hosted.last_day, stay))) == "2030-02-02"
    wrong = hub.start(call, spec(hosted.last_day, {"first": "soon"}))
    assert cause(hub, wrong).is_caused_by(dtpg.PayloadError)
    large = "é" * 1_000_000
    assert hub.output(hub.start(call, spec(hosted.echo, large))) == large


def test_an_exception_keeps_its_type_its_cause_and_its_claim_not_to_be_retried(hub):
    failure = cause(hub, hub.start(call, spec(hosted.declines, attempts=3)))
    assert failure.is_caused_by(hosted.DeclinedError)
    assert failure.message == "card 1: expired"
    assert "in declines" in failure.stack_trace
    assert failure.inner_failure.is_caused_by(KeyError)


def test_its_log_reaches_the_workers_handlers_at_the_workers_levels(hub, caplog):
    caplog.set_level(logging.INFO, hosted.logger.name)
    caplog.handler.setLevel(logging.DEBUG)
    hub.wait(hub.start(call, spec(hosted.logs)))
    [record] = [found for found in caplog.records if found.name == hosted.logger.name]
    assert (record.getMessage(), record.order, record.day) == ("took 7 ms", 42, "2030-01-02")
    assert record.process in child_pids()
    assert "ValueError: on purpose" in caplog.text


def test_the_last_of_a_flood_of_heartbeats_is_saved_while_it_runs(hub, tmp_path):
    instance_id = hub.start(call, spec(hosted.floods, str(tmp_path / "go"), attempts=2))
    eventually(lambda: hub.rows("select from dtpg.work_items w where w::text like '%%,4999,%%'"))
    (tmp_path / "go").touch()
    assert hub.output(instance_id) == 4999


def test_a_death_fails_that_attempt_alone_and_names_its_cause(hub, tmp_path):
    bystander = hub.start(call, spec(hosted.holds, str(tmp_path / "go")))
    [pid] = eventually(lambda: pids_in(tmp_path, "go"))
    causes = {"kill": "SIGKILL, which .* out of memory", "segfault": "SIGSEGV", "exit": "status 3"}
    for how, words in causes.items():
        failure = cause(hub, hub.start(call, spec(hosted.dies, how)))
        assert failure.is_caused_by(dtpg.ProcessDiedError)
        assert re.search(f'"dies" .*{words}', failure.message)
    retried = hub.start(call, spec(hosted.dies, "kill", attempts=2))
    assert hub.output(retried) == [2, "kill"]  # with the heartbeat of its last moment
    (tmp_path / "go").touch()
    assert hub.output(bystander) == [pid, 1]


def test_a_timeout_kills_the_child_and_all_that_it_started(hub, tmp_path):
    instance_id = hub.start(call, spec(hosted.hangs, str(tmp_path / "pids"), timeout=60))
    eventually((tmp_path / "pids").exists)
    hub.advance(timedelta(seconds=61), ignoring=["hangs"])
    assert hub.wait(instance_id).failure_details.is_caused_by(dtpg.TaskTimeoutError)
    eventually(lambda: all(map(has_ended, (tmp_path / "pids").read_text().split())))


@pytest.mark.parametrize(
    ("activity", "request_"), [(hosted.obeys, "terminate"), (hosted.obeys_async, "cancel")]
)
def test_code_that_stops_when_it_is_cancelled_keeps_its_process(hub, tmp_path, activity, request_):
    instance_id = hub.start(call, spec(activity, str(tmp_path / "it")))
    eventually((tmp_path / "it").exists)
    before = eventually(lambda: len(pids := child_pids()) == 2 and pids)
    getattr(hub.client, f"{request_}_orchestration")(instance_id)
    eventually((tmp_path / "it stopped").exists)
    hub.settle()
    assert child_pids() == before


def test_a_worker_claims_only_for_children_that_are_ready(hub, tmp_path, caplog):
    def pending_and_running():
        route = hub.route("activity", "holds")
        return route.pending, route.running

    eventually(lambda: len(child_pids() & pids_in(hub.folder, "entered")) == 2)
    (hub.folder / "broken").touch()
    os.kill(min(child_pids()), signal.SIGKILL)
    eventually(lambda: "OSError: the model is missing" in caplog.text)
    ids = [hub.start(call, spec(hosted.holds, str(tmp_path / "go"))) for _ in range(5)]
    eventually(lambda: pending_and_running() == (4, 1))
    (hub.folder / "broken").unlink()
    eventually(lambda: pending_and_running() == (3, 2))
    (tmp_path / "go").touch()
    assert [hub.output(instance_id)[1] for instance_id in ids] == [1] * 5


def test_a_child_that_dies_before_it_reads_its_attempt_spends_none(hub):
    def both_ready():
        return len(ready := child_pids() & pids_in(hub.folder, "entered")) == 2 and ready

    children = list(map(psutil.Process, eventually(both_ready)))
    hub.output(hub.start(call, spec(hosted.context)))
    for child in children:
        child.suspend()
    instance_id = hub.start(call, spec(hosted.context))
    eventually(lambda: hub.route("activity", "context").running)
    for child in children:
        child.kill()
    assert hub.output(instance_id)["ids"][2] == 1


@pytest.mark.skipif(not Path("/proc/self/oom_score_adj").exists(), reason="only Linux has it")
def test_the_kernel_is_told_to_kill_a_child_before_the_worker(hub):
    pid = hub.output(hub.start(call, spec(hosted.context)))["pid"]
    assert Path(f"/proc/{pid}/oom_score_adj").read_text() == "1000\n"
