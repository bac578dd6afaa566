import json
import os
import signal
import threading
from pathlib import Path

import pytest

import dtpg
from tests.examples.conftest import Guide
from tests.processes.support import child_pids
from tests.support.programs import eventually
from workers import aggregator

GUIDE = Guide("big-worker")
LINE = '{"path": "/café", "ms": 7}\n'


def write(log):
    Path("logs", log).write_text(LINE, encoding="utf-8")


def test_each_aggregator_holds_one_log_and_outlives_a_kill_for_memory(terminal, hub):
    def pending_and_running():
        route = hub.route("activity", "SummarizeLog")
        return route and (route.pending, route.running)

    terminal.start(GUIDE.command("workers/reporting.py"))
    first = terminal.start(GUIDE.command("workers/aggregator.py"))
    terminal.run(GUIDE.command("mkdir"))
    assert json.loads(terminal.run(GUIDE.command("dtpg start"))) == GUIDE.output()

    logs = ["a", "b", "c"]
    for log in logs:
        os.mkfifo(f"logs/{log}")  # its reader waits until the test writes it
    report = hub.start("LatencyReport", logs)
    eventually(lambda: pending_and_running() == (2, 1))
    terminal.start("python workers/aggregator.py")
    eventually(lambda: pending_and_running() == (1, 2))

    # As the kernel does when memory runs out. The worker goes on to the next log.
    [child] = child_pids(first.pid)
    os.kill(child, signal.SIGKILL)
    eventually(lambda: "out of memory" in first.log() and pending_and_running() == (0, 2))
    assert first.poll() is None

    for log in logs:  # in threads, since the killed one is read again only after its backoff
        threading.Thread(target=write, args=[log], daemon=True).start()
    hub.finish(report)
    assert hub.output(report) == {
        log: {"/café": {"requests": 1, "p50": 7, "p99": 7}} for log in logs
    }


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.setattr(aggregator, "LOGS", tmp_path.resolve() / "logs")
    aggregator.LOGS.mkdir()
    return aggregator.LOGS


def test_a_log_saved_on_windows_reads_the_same(logs):
    (logs / "log").write_text(f"{LINE}\n{LINE} \n", encoding="utf-8-sig", newline="\r\n")
    assert list(aggregator.read_requests("log")) == [aggregator.Request(path="/café", ms=7)] * 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"{LINE}\n{{\n".encode(), "log, line 3: Invalid JSON: [a-zA-Z ]+ at column 1"),
        (b'{"path": "/"}', "log, line 1, ms: Field required"),
        (b'{"path": "/", "ms": NaN}', "log, line 1, ms: .* finite"),
        (b'{"path": "/", "ms": "1.250"}', "log, line 1, ms: .* number"),
        (LINE.encode("utf-16"), "log is not UTF-8"),
    ],
)
def test_a_bad_log_is_refused_with_its_cause(logs, content, cause):
    (logs / "log").write_bytes(content)
    with pytest.raises(dtpg.NonRetryableError, match=cause):
        list(aggregator.read_requests("log"))


def test_only_files_inside_the_folder_are_read(logs):
    outside = logs.parent / "outside"
    outside.write_text(LINE, encoding="utf-8")
    (logs / "link").symlink_to(outside)
    for name in ("../outside", str(outside), "link", "missing", ""):
        with pytest.raises(dtpg.NonRetryableError, match="has no log"):
            list(aggregator.read_requests(name))
