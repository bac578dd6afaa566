"""`debounce` starts once for a burst, with its last input, on a clock that the test moves."""

from datetime import timedelta

import psycopg
import pytest

import dtpg
from dtpg.model.exchange import Slots

MINUTE = timedelta(minutes=1)


@pytest.fixture
def worker(direct):
    return direct.worker(orchestration=["index"])


def call(hub, value, key="doc", **options):
    return hub.client.debounce("index", key, input=value, wait=10 * MINUTE, **options)


def demand_after(hub, minutes):
    hub._clock.advance(minutes * MINUTE)
    return hub.value("select dtpg.demand('orchestration', 'index')")


def inputs(hub):
    return dict(hub.rows("select instance_id, input from dtpg.instances"))


def test_each_call_moves_the_start_which_is_demand_with_no_worker_alive(hub, client):
    first = client.debounce("index", "doc", input=1, wait=10 * MINUTE, tags={"a": "b"})
    assert demand_after(hub, 9) == 0
    assert call(hub, 2, version="2", priority=3, require={"site": "eu"}) == first
    assert (demand_after(hub, 9), demand_after(hub, 1)) == (0, 1)
    assert hub.rows("select input, tags from dtpg.instances") == [(2, None)]
    assert hub.rows("select version, priority, require from dtpg.items") == [
        ("2", 3, {"site": ["eu"]})
    ]


def test_calls_that_never_pause_start_at_max_wait(hub):
    ids = set()
    for value in range(3):
        assert demand_after(hub, 9) == 0
        ids.add(call(hub, value, max_wait=20 * MINUTE))
    assert (demand_after(hub, 1), demand_after(hub, 1)) == (0, 1)
    assert inputs(hub) == {ids.pop(): 2}


@pytest.mark.parametrize("stage", ["due", "ready", "claimed", "running", "completed"])
def test_once_its_time_has_come_the_next_call_makes_a_new_instance(hub, worker, stage):
    first = call(hub, 1)
    hub._clock.advance(10 * MINUTE)
    if stage != "due":
        worker.exchange(maintain=True)
    if stage not in ("due", "ready"):
        [claim] = worker.claim(worker.cursors("orchestration", "index"), Slots(orchestration=1))
        if stage != "claimed":
            worker.turn(claim, status="completed" if stage == "completed" else None)
    hub._clock.advance(-5 * MINUTE if stage != "due" else 0 * MINUTE)  # as for a slow statement
    second = call(hub, 2)
    assert call(hub, 3) == second
    assert inputs(hub) == {first: 1, second: 3}


def test_a_terminated_instance_is_not_joined_and_a_suspended_one_is(hub):
    hub.client.terminate_orchestration(first := call(hub, 1))
    hub.client.suspend_orchestration(second := call(hub, 2))
    assert call(hub, 3) == second
    hub.client.resume_orchestration(second)
    assert (demand_after(hub, 9), demand_after(hub, 1)) == (0, 1)
    assert inputs(hub) == {first: 1, second: 3}


def test_keys_are_separate_for_each_orchestrator_and_tenant(hub):
    long = "é" * 200
    ids = [call(hub, 1, key) for key in ("doc", "@doc", "doc:", long, f"{long}2")]
    ids.append(hub.client.debounce("other", "doc", wait=MINUTE))
    ids.append(call(hub, 1, tenant="acme"))
    assert len(set(ids)) == hub.count("instances") == 7
    assert hub.value("select dtpg.debounce('index', 'doc', '1 hour', tenant => 'acme')") == ids[-1]
    assert hub.state(ids[-1]).tenant == "acme"


def test_open_transactions_wait_for_nobody_and_the_last_commit_wins(hub, caller):
    first, second = caller(), caller()
    turns = [(first, "a", 1), (second, "b", 2), (first, "b", 1), (second, "a", 2)]
    a, b, *again = [call(hub, value, key, connection=db) for db, key, value in turns]
    assert [*again, call(hub, 3, "a")] == [b, a, a]
    second.execute("commit")
    first.execute("commit")
    assert inputs(hub) == {a: 1, b: 1}


def test_an_open_transaction_delays_no_start_and_its_input_goes_to_the_next(hub, worker, caller):
    first, transaction = call(hub, 1), caller()
    call(hub, 2, connection=transaction)
    hub._clock.advance(10 * MINUTE)
    worker.exchange(maintain=True)
    assert worker.claim(worker.cursors("orchestration", "index"), Slots(orchestration=1))
    transaction.execute("commit")
    assert inputs(hub)[first] == 1
    assert sorted(inputs(hub).values()) == [1, 2]


def test_a_retry_gets_the_first_answer_and_undoes_no_later_call(hub, first_try):
    retry = first_try("debounce", "index", "doc", input=1, wait=MINUTE)
    instance_id = call(hub, 2)
    assert demand_after(hub, 10) == 1
    assert retry() == [(f'"{instance_id}"',)]
    assert inputs(hub) == {instance_id: 2}


def test_sql_and_the_command_join_the_same_instance(hub, cli):
    first = hub.value("select dtpg.debounce('index', 'doc', '1 hour', '1')")
    assert inputs(hub) == {first: 1}
    options = ["index", "doc", "--wait", "1h", "--max-wait", "5m", "-i", "2", "--tag", "a=b"]
    assert cli("debounce", *options).stdout == f"{first}\n"
    assert cli.json("debounce", *options) == {"instance_id": first}
    assert (inputs(hub), demand_after(hub, 5)) == ({first: 2}, 1)


def test_bad_arguments_are_named(hub):
    for options, message in [
        ({"wait": 5}, "wait must be a timedelta"),
        ({"wait": -MINUTE}, "from zero"),
        ({"wait": MINUTE, "max_wait": 5}, "max_wait must be a timedelta"),
        ({"wait": MINUTE, "key": ""}, "debounce key is empty"),
        ({"wait": MINUTE, "priority": 10}, "from -9 to 9"),
    ]:
        with pytest.raises(dtpg.InvalidArgumentError, match=message):
            hub.client.debounce("index", **{"key": "doc"} | options)
    for arguments in ("null, '1 s'", "'k', null", "'k', '-1 s'", "'k', '1 s', null, '2000 years'"):
        with pytest.raises(psycopg.Error) as refused:
            hub.rows(f"select dtpg.debounce('index', {arguments})")
        assert refused.value.sqlstate == "DT400"
