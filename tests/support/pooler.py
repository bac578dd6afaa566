"""PgBouncer in transaction mode, and `--pooler`, which runs the tests through it."""

import os
import pwd
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from dtpg.store.connect import connect
from dtpg.store.sandbox import changed_url
from tests.support import unavailable

# Tests that `--pooler` skips, by a part of their ids, under the reason.
CANNOT_BE_POOLED = {
    "it is about notifications, which a pooler drops": [
        "test_a_flood_of_starts_sends_few_notifications",
        "test_a_start_is_announced_only_while",
        "test_a_wait_for_the_start_is_woken",
        "test_an_ending_while_the_listener_is_away",
        "test_a_wait_for_many_reads_endings_together",
        "test_any_name_is_routed",
        "test_ctrl_c_in_a_wait_or_a_call",
        "test_closing_a_client_ends_its_waits",
        "test_mail_for_a_kept_instance_is_announced",
        "test_every_event_wakes_its_instance",
        "test_every_step_is_woken_not_polled",
        "test_held_back_work_causes_no_exchanges",
        "test_only_work_that_is_left_for_others_is_announced",
        "test_waits_are_woken_and_not_polled",
        "test_waits_are_woken_whichever",
        "test_work_that_comes_while_the_listener_is_down",
    ],
    "a pooler hides a worker's death, so its lease lasts a minute": [
        "test_a_child_has_no_connection_and_does_not_keep_a_killed_workers_lease",
        "test_a_renewal_through_a_pooler_leaves_the_lease_direct",
        "test_a_killed_workers_item_moves_to_one_that_has_only_just_started",
        "test_a_closed_connection_shortens_the_lease_only_if_it_was_direct",
        "test_an_order_survives_workers_that_are_killed_in_the_middle_of_it",
    ],
    "it expects no warning, and a worker that polls is worth one": [
        "test_a_worker_names_unhosted_work_but_not_what_a_limit_holds_back",
        "test_an_instance_that_swallowed_its_cancellation",
        "test_a_thread_that_runs_on_after_its_timeout",
        "test_health_finds_a_real_worker_on_this_host",
        "test_the_readme_example_prints_what_it_says",
        "test_stalled_instances_are_counted_with_a_reason",
    ],
    "it looks for the server's session of one connection": [
        "test_a_client_has_at_most_ten_connections",
        "test_clients_work_in_a_child_whose_exit_spares",
        "test_a_transaction_outlives_the_closing_of_the_heartbeats",
        "test_a_stopped_worker_leaves_no_thread_or_connection",
        "test_children_entities_terminations_and_purges_at_once_never_deadlock",
        "test_an_old_snapshot_is_traced_to_its_session",
        "test_sessions_that_turn_read_only_are_replaced_and_no_attempt_is_spent",
    ],
    "PgBouncer refuses the startup parameter `options`": [
        "test_a_database_that_defaults_to_serializable_works",
        "test_a_large_purge_keeps_its_progress",
    ],
    "the pooler of the tests knows only the superuser": [
        "test_a_worker_whose_heartbeat_cannot_reconnect",
        "test_a_monitor_can_read_everything_and_a_worker_its_health",
        "test_the_guides_settings_reach_a_gateway_that_has_only_the_rights_it_needs",
    ],
}

_POLL_SECONDS = "0.1"
_PORT = 6432  # It only names the socket's file.
_SETTINGS = """
[databases]
* = host='{host}' port={port}

[pgbouncer]
pool_mode = transaction
; Consecutive transactions get different sessions, so nothing works by luck.
server_round_robin = 1
default_pool_size = 50
max_client_conn = 500
listen_port = {listen_port}
unix_socket_dir = {folder}
auth_type = trust
auth_file = {folder}/users
log_connections = 0
log_disconnections = 0
"""


def pytest_addoption(parser):
    parser.addoption(
        "--pooler",
        action="store_true",
        help="run the tests that use the `url` fixture through PgBouncer in transaction mode",
    )


def pytest_collection_modifyitems(config, items):
    if not config.option.pooler:
        return
    config.hook.pytest_deselected(items=[item for item in items if "url" not in item.fixturenames])
    items[:] = [item for item in items if "url" in item.fixturenames]
    for item in items:
        for reason, parts in CANNOT_BE_POOLED.items():
            if any(part in item.nodeid for part in parts):
                item.add_marker(pytest.mark.skip(reason=f"Not through a pooler: {reason}"))


@pytest.fixture(autouse=True)
def _direct_look(request, _quick_polling):
    """A test's own look into the database, `hub.db`, is not what is being tested."""
    if request.config.option.pooler and "hub" in request.fixturenames:
        with connect(request.getfixturevalue("direct_url")) as connection:
            request.getfixturevalue("hub").db = connection
            yield
    else:
        yield


@pytest.fixture(autouse=True)
def _quick_polling(pytestconfig, monkeypatch):
    """With no notifications, each hand-over would take up to a second."""
    if pytestconfig.option.pooler:
        monkeypatch.setenv("DTPG_POLL_INTERVAL", _POLL_SECONDS)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item):
    """Overrule the fixtures that turn polling off."""
    if item.config.option.pooler:
        item.funcargs["monkeypatch"].setenv("DTPG_POLL_INTERVAL", _POLL_SECONDS)


@pytest.fixture(scope="session")
def pooled(server_url):
    """A function that turns a superuser's URL on the shared server into one through PgBouncer."""
    with _pgbouncer(server_url) as folder:
        yield lambda url: changed_url(url, host=str(folder), port=_PORT)


@contextmanager
def _pgbouncer(server_url):
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if program is None:
        unavailable("PgBouncer is not installed: on Debian, `apt-get install pgbouncer`")
    # It has no port, and its private folder guards the socket.
    with tempfile.TemporaryDirectory(prefix="dtpg-pooler-", dir="/tmp") as name:
        folder = Path(name)
        with connect(server_url) as connection:
            server = connection.info
            (folder / "users").write_text(f'"{server.user}" "{server.password}"\n')
            (folder / "pgbouncer.ini").write_text(
                _SETTINGS.format(
                    host=server.host, port=server.port, listen_port=_PORT, folder=folder
                )
            )
        user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None  # It refuses to run as root.
        if user:
            for path in (folder, *folder.iterdir()):
                os.chown(path, user.pw_uid, user.pw_gid)
        log = folder / "log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [program, folder / "pgbouncer.ini"],
                stdout=output,
                stderr=output,
                user=user and user.pw_uid,
                group=user and user.pw_gid,
            )
        try:
            while "process up" not in log.read_text():
                assert process.poll() is None, log.read_text()
                time.sleep(0.01)
            yield folder
        finally:
            process.kill()
            process.wait()
