"""A child process has nothing of the worker or the client in its parent."""

import json

import psutil
import pytest

from tests.support.programs import DTPG, eventually, run

PROCESSES = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

def square(x):
    return x * x

@worker.activity
def use_processes(ctx, method):
    context = multiprocessing.get_context(method)
    with context.Pool(1) as pool:
        squares = pool.map(square, [2])
        pool.apply_async(time.sleep, [60])
    with ProcessPoolExecutor(1, context) as executor:
        squares += executor.map(square, [3])
    endings = set()
    for _ in range(20 if method == "fork" else 1):  # each is signalled while it is still forking
        process = context.Process(target=time.sleep, args=[60])
        process.start()
        process.terminate()
        process.join()
        endings.add(process.exitcode)
    return [*squares, *endings]
"""
SERVE_IN_AN_APPLICATION = """
async def main():
    import signal
    serving = asyncio.create_task(worker.serve())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, serving.cancel)
    await serving
asyncio.run(main())
"""


@pytest.fixture
def call(hub):
    async def flow(ctx, call):
        return await ctx.call_activity(call[0], input=call[1])

    hub.serve(flow)
    return lambda name, value=None: hub.output(hub.start(flow, [name, value]))


@pytest.mark.parametrize("serve", ["worker.run()", SERVE_IN_AN_APPLICATION], ids=["run", "serve"])
def test_forked_children_can_be_terminated_and_their_signals_spare_the_worker(fleet, call, serve):
    worker = fleet.start(PROCESSES, run=serve)
    assert call("use_processes", "fork") == [4, 9, -15]
    assert "is finishing" not in worker.log()


def test_an_activity_under_the_worker_command_can_use_a_fork_server(fleet, call):
    module = fleet.folder / "tasks.py"
    module.write_text(f"import time, dtpg\nworker = dtpg.Worker()\n{PROCESSES}")
    fleet.run(*DTPG[1:], "worker", module)
    assert call("use_processes", "forkserver") == [4, 9, -15]


def test_a_spawned_child_refuses_to_start_the_worker_of_an_unguarded_module(fleet, call):
    code = """
        import multiprocessing

        @worker.activity
        def spawn(ctx, _):
            process = multiprocessing.get_context("spawn").Process(target=print)
            process.start()
            process.join()
            return process.exitcode
        """
    worker = fleet.start(code)
    assert call("spawn") == 1
    assert 'Start the worker under `if __name__ == "__main__":`' in worker.log()


def test_a_child_has_no_connection_and_does_not_keep_a_killed_workers_lease(hub, fleet, call):
    code = """
        import subprocess
        client = dtpg.Client()

        @worker.activity(transactional=True)
        def leave_a_child(ctx, _):
            try:
                client.wait_for_orchestration_start("x", timeout=0.2)
            except TimeoutError:
                pass
            subprocess.run(["true"], preexec_fn=lambda: None, check=True)
            if (child := os.fork()) == 0:
                note("forked")
                time.sleep(60)
                os._exit(0)
            return child
        """
    hub.start("unhosted", instance_id="x")
    worker = fleet.start(code)
    child = psutil.Process(call("leave_a_child"))
    try:
        eventually(fleet.ledger)
        assert child.net_connections("all") == []
        worker.kill()

        def is_reaped():
            age = "update dtpg._workers set seen_at = dtpg.now() - interval '5 s' where pid = %s"
            hub.rows(age, worker.pid)
            hub.rows("select dtpg.reap()")
            return not hub.rows("select from dtpg._workers where pid = %s", worker.pid)

        eventually(is_reaped, 10)
    finally:
        child.kill()


def test_a_child_that_leaves_its_activity_ends_as_a_program_would(fleet, call):
    code = """
        def fork(how):
            if child := os.fork():
                return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            return eval(how)

        @worker.activity
        def in_thread(ctx, how):
            return fork(how)

        @worker.activity
        async def in_loop(ctx, how):
            return fork(how)
        """
    fleet.start(code)
    for name in ("in_thread", "in_loop"):
        assert [call(name, how) for how in ("sys.exit(3)", "1 / 0", "'returned'")] == [3, 1, 0]


def test_clients_work_in_a_child_whose_exit_spares_its_parents_sessions(hub, tmp_path):
    program = tmp_path / "program.py"
    program.write_text(
        """
import asyncio, gc, json, os, sys
import dtpg, psycopg

def sessions():
    with psycopg.connect(os.environ["DATABASE_URL"]) as db:
        query = "select pid from pg_stat_activity where datname = current_database() "
        return {pid for (pid,) in db.execute(query + "and query like '%dtpg.submit%'"
                                             "and pid <> pg_backend_pid()")}

loop = asyncio.new_event_loop()
with dtpg.Client() as client:
    other = dtpg.AsyncClient()
    client.schedule_new_orchestration("parent")
    loop.run_until_complete(other.schedule_new_orchestration("parent"))
    before = sessions()
    if (child := os.fork()) == 0:
        async def use():
            async with other:
                await other.schedule_new_orchestration("child")
        client.schedule_new_orchestration("child")
        asyncio.run(use())
        gc.collect()
        sys.exit()
    status = os.waitpid(child, 0)[1]
    print(json.dumps([status, len(before), len(before - sessions())]))
    loop.run_until_complete(other.close())
"""
    )
    ran = run(DTPG[0], program, env={"DATABASE_URL": hub.url})
    assert json.loads(ran.stdout) == [0, 2, 0], ran.stderr
    assert hub.value("select count(*) from dtpg.instances where name = 'child'") == 2


def test_a_child_does_not_share_the_loops_wake_up_socket(hub, fleet):
    fleet.start("""
        import gc
        from dtpg.worker.messages import InboundQueue

        @worker.activity
        def forking(ctx, _):
            [inbound] = [found for found in gc.get_objects() if type(found) is InboundQueue]
            if not (pid := os.fork()):
                os._exit(inbound._reader.fileno() != -1 or inbound._writer.fileno() != -1)
            return os.waitpid(pid, 0)[1], inbound._reader.fileno() != -1
    """)

    async def flow(ctx, _):
        return await ctx.call_activity("forking")

    hub.serve(flow)
    assert hub.output(hub.start(flow)) == [0, True]
