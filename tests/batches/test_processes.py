"""Batches in real processes, the workers' or their children's, which are killed and traced."""

from pathlib import Path

from tests.batches import hosted
from tests.batches.support import FOR_EVER, backlog, cancellable, many, one, outputs, retried, serve
from tests.policies.test_tracing import TRACED
from tests.processes.support import child_pids
from tests.support.fleet import expire
from tests.support.programs import eventually


def test_after_kill_9_in_mid_batch_each_item_runs_again_with_its_key_and_attempt(hub, fleet):
    code = """
        @worker.batch_activity(max_size=4, max_concurrency=1)
        def work(ctx, inputs):
            for item, value in zip(ctx.items, inputs):
                note(value, item.idempotency_key, item.attempt)
            wait_for_file("go on")
            return inputs
        """
    ids = backlog(hub, range(10))
    victim = fleet.start(code)
    eventually(lambda: len(fleet.ledger()) == 4)
    victim.kill()
    victim.wait()
    expire(hub, victim)
    fleet.touch("go on")
    fleet.start(code)

    assert outputs(hub, ids) == list(range(10))
    runs = fleet.ledger()
    assert (len(runs), len(set(runs))) == (14, 10)
    assert all(run.endswith(" 1") for run in runs)


def test_an_item_that_kills_its_workers_comes_to_run_alone_and_fails_alone(hub, fleet):
    code = """
        @worker.batch_activity
        def work(ctx, inputs):
            note(*sorted(inputs))
            if 2 in inputs:
                os._exit(9)
            return inputs
        """
    ids = backlog(hub, range(4))
    for _ in range(5):
        process = fleet.start(code, wait=False)
        assert process.wait(30) == 9
        expire(hub, process)
    fleet.start(code)

    results = outputs(hub, ids)
    assert results.pop(2).startswith("PoisonError")
    assert results == [0, 1, 3]
    assert fleet.ledger()[:2] == ["0 1 2 3"] * 2
    assert sorted(fleet.ledger()[2:]) == ["0", "1", "2", "2", "2", "3"]


def test_each_item_has_a_span_in_its_own_trace_which_the_batch_links_to(hub, fleet):
    ids = backlog(hub, range(2))
    fleet.start(f"""{TRACED}
@worker.batch_activity
def work(ctx, inputs):
    note("links", *sorted(link.context.span_id for link in trace.get_current_span().links))
    with tracer.start_as_current_span("inner"):
        return [ValueError("bad") if value else value for value in inputs]
""")
    outputs(hub, ids)
    eventually(lambda: len(fleet.ledger()) == 5)
    links, inner, first, second, batch = [line.split() for line in fleet.ledger()]
    assert [span[0] for span in (first, second, batch)] == [*["activity:work"] * 2, "batch:work"]
    assert len({span[1] for span in (first, second, batch)}) == 3
    assert set(links[1:]) == {first[2], second[2]}
    assert inner[3] == batch[2]
    assert {first[4], second[4]} == {"True", "False"}


def test_in_a_child_process_each_item_keeps_its_outcome_heartbeat_and_cancellation(hub):
    options = {"max_size": 2, "max_wait": FOR_EVER, "split_on_error": True, "max_concurrency": 1}
    worker = serve(hub, hosted.work, process=True, **options)
    assert hub.run(many, ["sound", "fail"]) == ["2 1 None False", "LookupError: fail"]
    assert hub.run(many, ["sound", "raise"]) == ["1 1 None False", "ValueError: on purpose"]
    sound, fatal = hub.run(many, ["sound", "die"])
    assert (sound, fatal.partition(":")[0]) == ("1 1 None False", "ProcessDiedError")

    kept, cancelled = hub.start(one, "sound"), hub.start(cancellable, "await cancellation")
    eventually(Path("began").exists)
    hub.client.raise_orchestration_event(cancelled, "cancel")
    assert outputs(hub, [kept, cancelled]) == ["2 1 None False", "2 1 None True"]

    hub.start(many, ["sound", "hang"])
    eventually(Path("hanging").exists)
    worker._stop(0)
    assert not child_pids()
    assert hub.route("activity", "work").pending == 2


def test_with_no_splitting_a_childs_death_costs_each_item_an_attempt(hub, caplog):
    serve(hub, hosted.work, process=True, max_size=2, max_wait=FOR_EVER, max_concurrency=1)
    assert hub.run(retried, ["sound", "die once"]) == ["2 2 sound False", "2 2 die once False"]
    assert "failed for a batch of 2" in caplog.text
