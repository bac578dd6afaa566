import os

import pytest

from tests.faults.chaos import bursts, ledger, losses, placement
from tests.faults.chaos.run import run


@pytest.fixture
def bin_dir(own_server):
    own_server.close()
    return own_server._programs.bin_dir


def forgeries(runs, expected):
    """For each loss, ways to make a sound run look as if it had happened.

    Each is a ledger, and a statement for the database.
    """

    def without(name):
        return [run for run in runs if run.name != name]

    def repeated(name, **changes):
        return [*runs, next(run for run in runs if run.name == name)._replace(**changes)]

    def changed(assignment, condition):
        return runs, f"update dtpg._instances set {assignment} where {condition}"

    terminated = next(found for found, due in expected.receipts.items() if not due)
    successor = "instance_id like 'lose\\_%'"
    return {
        losses.RAN_AGAIN: [(repeated("crunch"), ""), (repeated("hold_gil"), "")],
        losses.FORK_HUNG: [
            (repeated("reserve", details="hung"), ""),
            changed("status = 'running'", "instance_id like 'fork-%'"),
        ],
        losses.EVENT_UNREAD: [(without("handle"), "")],
        bursts.DEBOUNCE_WRONG: [changed("output = '-1'", "name = 'debounced'")],
        losses.NEVER_RAN: [(without("receipt"), "")],
        losses.ACTIVITY_OUTLIVED: [(repeated("receipt", instance_id=terminated), "")],
        losses.CHILD_OUTLIVED: [
            changed("status = 'running'", "name = 'approval' and parent_id is not null")
        ],
        losses.APPLIED_TWICE: [
            (repeated("handle", key="another task's"), ""),
            (repeated("receipt", key="another task's"), ""),
            (runs, f"select dtpg.start_orchestration('call', null, '{min(expected.starts)}')"),
        ],
        losses.HIT_SUCCESSOR: [
            changed("output = '\"predecessor\"'", successor),
            changed("status = 'terminated'", successor),
        ],
    }


@pytest.mark.timeout(400)
@pytest.mark.parametrize("is_sealed", [True, False] if os.environ.get("CI") else [True])
def test_every_promise_is_kept_under_random_faults_and_each_loss_would_be_found(
    tmp_path, bin_dir, is_sealed
):
    def examine(db, report):
        assert report.problems == []
        assert bool(report.expected.documents) == is_sealed
        consumed = next(run for run in ledger.read(tmp_path) if run.name == "consume")
        for elsewhere in ({"site": "other"}, {"pid": 0}):
            details = consumed.details | {"place": consumed.details["place"] | elsewhere}
            assert placement.misplaced([consumed._replace(details=details)])
        for loss, forged in forgeries(ledger.read(tmp_path), report.expected).items():
            for runs, statement in forged:
                with db.transaction(force_rollback=True):
                    db.execute(statement)
                    assert losses.losses(db, report.expected, runs).keys() == {loss}

    seconds = 60 if os.environ.get("CI") else 10
    run(
        tmp_path,
        seed=1,
        seconds=seconds,
        faults=6,
        bin_dir=bin_dir,
        is_sealed=is_sealed,
        examine=examine,
    )


def take_out_fencing(db):
    for function, check, nothing in [
        ("commit_turns", "own.worker_id = p_worker.worker_id and own.token = t.token", "true"),
        ("commit_turns", "t.number in (was.turns, -1)", "true"),
        ("valid_claims", "w.token = r.token and w.worker_id = p_worker_id", "true"),
        ("enter_lease", "if not found or v_worker.epoch <> p_epoch then", "if false then"),
    ]:
        [definition] = db.execute(
            f"select pg_get_functiondef('dtpg.{function}'::regproc)"
        ).fetchone()
        assert check in definition
        db.execute(definition.replace(check, nothing))


@pytest.mark.timeout(900)
def test_the_checker_fails_when_fencing_is_taken_out(tmp_path, bin_dir):
    def finds_a_broken_promise(seed):
        options = {
            "sabotage": take_out_fencing,
            "only": "freeze",
            "patience": 5,
            "has_scenarios": False,
            "bin_dir": bin_dir,
        }
        problems = run(tmp_path, seed=seed, seconds=6, **options).problems
        print(problems)
        harms = ("recorded twice", "lost or repeated", "did not end as it should", "has not ended")
        return any(harm in problem for problem in problems for harm in harms)

    assert any(map(finds_a_broken_promise, range(8)))
