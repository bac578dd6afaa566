"""Work moves on when an SDK's worker, a gateway or a connection ends."""

import signal
import socket
import threading

import pytest
from durabletask.internal import orchestrator_service_pb2 as pb

from dtpg.gateway.stream import _is_connected
from tests.gateway.raw import RawWorker, call, complete, news
from tests.gateway.support import Gateway
from tests.support.fleet import expire
from tests.support.programs import eventually


def flow(ctx, _):
    return (yield ctx.call_activity("block"))


class Blocker:
    def __init__(self, gateway):
        self.has_begun, self.release, self.runs = threading.Event(), threading.Event(), 0

        def block(ctx, _):
            self.runs += 1
            self.has_begun.set()
            self.release.wait(20)
            return "done"

        self.worker = gateway.serve(flow, activities=[block])
        gateway.on_disconnect(self.release.set)
        self.instance_id = gateway.start(flow)
        assert self.has_begun.wait(20)


def test_a_worker_that_is_stopping_still_delivers_what_it_has_begun(gateway, native):
    blocker = Blocker(gateway)
    hangups = gateway.log().count("has hung up")
    gateway.dismiss(blocker.worker)
    eventually(lambda: gateway.log().count("has hung up") > hangups)
    blocker.release.set()
    gateway.serve(flow)
    assert gateway.output(blocker.instance_id) == "done"


def test_a_stopping_worker_keeps_a_slow_activity_while_it_stays_connected(gateway, native):
    stopping = RawWorker(gateway)
    gateway.start("flow", instance_id="i")
    stopping.decide(stopping.take(), (0, call("a")))
    slow = stopping.take()
    waits = gateway.log().count("is still connected")
    stopping.begin_to_stop()
    eventually(lambda: gateway.log().count("is still connected") > waits)
    heir = RawWorker(gateway)
    stopping.finish(slow, '"once"')
    assert news(heir.take())[1].taskCompleted.result.value == '"once"'


def test_a_turn_from_a_lost_lease_keeps_its_slot_until_it_is_answered(gateway, native):
    worker = RawWorker(gateway, maxConcurrentOrchestrationWorkItems=1)
    gateway.start("flow")
    worker.decide(worker.take(), (0, complete()))  # now it is known to echo tokens
    gateway.start("flow", instance_id="i")
    stale = worker.take()
    native.rows("select dtpg.unregister_worker(worker_id) from dtpg._workers")
    eventually(lambda: native.value("select count(*) from dtpg._workers"))
    for number in range(3):  # by the last of these, a turn would have been claimed too
        gateway.stub.SignalEntity(pb.SignalEntityRequest(instanceId=f"@e@{number}", name="op"))
        assert worker.take().HasField("entityRequestV2")
    worker.decide(stale, (0, complete('"stale"')))
    worker.decide(worker.take(), (0, complete('"fresh"')))
    assert gateway.output("i") == "fresh"


def test_a_dead_workers_items_move_on_and_its_late_answer_is_discarded(gateway, native):
    dying = RawWorker(gateway)
    gateway.start("flow", instance_id="i")
    dying.decide(dying.take(), (0, call("a")))
    lost = dying.take()
    dying.hang_up()
    heir = RawWorker(gateway)
    again = heir.take()
    assert native.rows("select attempt, deaths from dtpg.work_items where task <> 0") == [(1, 1)]
    dying.finish(lost, '"late"')
    heir.finish(again, '"heir"')
    turn = heir.take()
    assert news(turn)[1].taskCompleted.result.value == '"heir"'
    heir.decide(turn, (1, complete()))
    gateway.output("i")


def test_a_result_and_a_refusal_outlive_the_loss_of_connection_and_lease(gateway, native):
    worker = RawWorker(gateway)
    gateway.start("flow", instance_id="i")
    worker.decide(worker.take(), (0, call("a")), (1, call("b")))
    kept, lacking = sorted((worker.take(), worker.take()), key=lambda i: i.activityRequest.name)
    worker.finish(
        lacking, failureDetails={"errorType": "ActivityTaskNotFound", "errorMessage": "'b'"}
    )
    eventually(lambda: native.route("activity", "b").live_workers == 0)
    native.rows(
        "select pg_terminate_backend(pid) from pg_stat_activity "
        "where datname = current_database() and application_name = 'dtpg worker'"
    )
    worker.finish(kept, "1")
    turn = worker.take()
    assert news(turn)[1].taskCompleted.result.value == "1"

    lease = native.value("select worker_id from dtpg._workers")
    native.rows("select dtpg.unregister_worker(%s)", lease)
    worker.decide(turn, (2, complete('"stale"')))
    worker.decide(worker.take(), (2, complete('"fresh"')))
    assert gateway.output("i") == "fresh"
    assert native.route("activity", "b").live_workers == 0


def test_another_gateway_takes_over_from_a_killed_one_and_drains_on_sigterm(url, hub, tmp_path):
    with Gateway(url, tmp_path) as first, Gateway(url, tmp_path) as second:
        lost = Blocker(first)
        first.process.kill()
        first.process.wait()
        hub.rows("update dtpg._workers set pid = %s", first.process.pid)
        expire(hub, first.process)
        lost.release.set()

        blocker = Blocker(second)
        eventually(lambda: blocker.runs == 2)
        second.process.send_signal(signal.SIGTERM)
        eventually(lambda: "finish what they hold" in second.log())
        blocker.release.set()
        assert second.process.wait(20) == 0
        assert "Traceback" not in second.log()
    assert hub.client.workers() == []
    assert hub.value("select count(*) from dtpg.items where kind = 'activity'") == 0


@pytest.mark.parametrize(
    ("listening", "dialled", "peer"),
    [
        ("127.0.0.1", "127.0.0.1", "ipv4:127.0.0.1"),
        ("::1", "::1", "ipv6:%5B::1%5D"),
        ("::ffff:127.0.0.1", "127.0.0.1", "ipv4:127.0.0.1"),
    ],
)
def test_a_peer_counts_as_connected_until_it_closes_its_socket(listening, dialled, peer):
    with socket.socket(socket.AF_INET6 if ":" in listening else socket.AF_INET) as server:
        try:
            server.bind((listening, 0))
        except OSError:
            pytest.skip("This machine has no IPv6.")
        server.listen()
        with socket.create_connection((dialled, server.getsockname()[1])) as client:
            peer = f"{peer}:{client.getsockname()[1]}"
            with server.accept()[0]:
                assert _is_connected(peer)
                client.close()
                eventually(lambda: not _is_connected(peer))
