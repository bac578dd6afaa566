import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.request import urlopen

import dtpg
from dtpg.store.connect import connect
from tests.support.programs import DTPG, eventually, run

SHOP = """
import dtpg
worker = dtpg.Worker({elsewhere!r})
worker.add_orchestrator(lambda ctx, _: {answer}, name="ask")
"""


@contextmanager
def dev(folder, env, *arguments):
    with subprocess.Popen(
        [*DTPG, "dev", *arguments],
        cwd=folder,
        env=os.environ | env,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process.stdout.readline().strip().removeprefix("export DATABASE_URL=")
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()
    assert process.returncode == 0


def page(port):
    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/") as response:
        return response.read().decode()


def test_dev_reloads_keeps_its_data_and_reaches_no_other_database(temp_root, closed_port):
    elsewhere = f"postgresql://127.0.0.1:{closed_port}/production"
    project = temp_root.path / "project"
    project.mkdir()
    (project / ".env").write_text(f"DTPG_DATABASE_URL={elsewhere}\nDTPG_LISTEN_URL={elsewhere}")
    env = temp_root.env | {"DATABASE_URL": elsewhere}
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def save(answer):
        (project / "shop.py").write_text(SHOP.format(elsewhere=elsewhere, answer=answer))

    def ask(client):
        started = client.schedule_new_orchestration("ask")
        return client.wait_for_orchestration_completion(started, timeout=30).get_output()

    save(1)
    with dev(project, env, "shop.py", "--port", str(port)) as url, dtpg.Client(url) as client:
        assert ask(client) == 1
        assert "ask" in eventually(lambda: page(port))
        save("a syntax error")
        eventually(lambda: not client.workers())
        save(2)
        assert ask(client) == 2
        assert "another is using" in run(*DTPG, "dev", cwd=project, env=env).stderr
    assert temp_root.leftovers() == [project]

    with dev(project, env, "--no-dashboard") as same_url, dtpg.Client(url) as client:
        assert same_url == url
        assert len(client.get_all_orchestration_states()) == 2


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['uvicorn'] = None; from dtpg.cli import main; main()"
    result = run(sys.executable, "-c", code, "dashboard")
    assert result.returncode == 1
    assert "`dashboard` extra" in result.stderr


def test_dev_makes_the_hub_that_a_workers_code_names(temp_root):
    code = SHOP.format(elsewhere=None, answer=1).replace("None", "schema='shop'")
    (temp_root.path / "shop.py").write_text(code)
    with dev(temp_root.path, temp_root.env, "shop.py", "--no-dashboard") as url:
        with connect(url) as connection:
            eventually(lambda: connection.execute("select to_regnamespace('shop')").fetchone()[0])
        with dtpg.Client(url, schema="shop") as client:
            started = client.schedule_new_orchestration("ask")
            assert client.wait_for_orchestration_completion(started, timeout=30).get_output() == 1
