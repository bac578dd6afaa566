"""The public views and functions, as an operator or a trigger uses them."""

import json
import uuid
from datetime import timedelta

import psycopg
import pytest

import dtpg
from dtpg.store.errors import SCHEMA_VERSION
from tests.client.flows import HOSTILE, await_go, call, collect, echo, fail
from tests.entities.kinds import log, until_state
from tests.support.programs import eventually

MIB = 1024 * 1024


def sql_call(hub, function, **arguments):
    named = ", ".join(f"{name} => %s" for name in arguments)
    return hub.value(f"select dtpg.{function}({named})", *arguments.values())


def refusal(hub, function, **arguments):
    try:
        sql_call(hub, function, **arguments)
    except psycopg.Error as error:
        return error.sqlstate
    return None


def pending(hub):
    """By the view, which `demand` must agree with."""
    rows = hub.rows(
        "select name, pending, running, dtpg.demand(kind, name, coalesce(version, '')) "
        "from dtpg.backlog"
    )
    assert all(waiting + running == demand for _, waiting, running, demand in rows)
    return {name: waiting for name, waiting, _, _ in rows if waiting}


def test_a_trigger_starts_raises_and_signals_with_its_transaction(hub):
    hub.rows(
        """
        create table orders (id text, body json);
        create function on_order() returns trigger language plpgsql as $$
        begin
            perform dtpg.start_orchestration('await_go', new.body, new.id);
            perform dtpg.raise_event(new.id, 'GO', new.body);
            perform dtpg.signal_entity('LOG', new.id, 'add', new.body);
            return new;
        end $$;
        create trigger on_order after insert on orders for each row execute function on_order()
        """
    )
    hub.serve(await_go, entities=[log])
    body = {"z": HOSTILE + "\0", "a": 10**30}
    with hub.db.transaction(force_rollback=True):
        hub.rows("insert into orders values ('undone', '1')")
    hub.rows("insert into orders values (%s, %s)", HOSTILE, json.dumps(body))

    assert list(hub.output(HOSTILE).items()) == list(body.items())
    until_state(hub, dtpg.EntityInstanceId("log", HOSTILE), [body])
    assert hub.rows("select instance_id, input, output from dtpg.instances") == [
        (HOSTILE, body, body)
    ]
    assert hub.rows("select key, state from dtpg.entities") == [(HOSTILE, [body])]
    assert hub.rows("select payload from dtpg.history_events where name = 'GO'") == [(body,)]


def test_a_start_from_sql_takes_the_clients_options(hub):
    due = hub.now + timedelta(days=1)
    options = {"version": "2", "start_at": due, "tags": '{"a": "b"}', "priority": 9}
    instance_id = sql_call(hub, "start_orchestration", name=HOSTILE, input="null", **options)
    state = hub.state(instance_id)
    assert (state.name, state.version, state.tags) == (HOSTILE, "2", {"a": "b"})
    assert (state.serialized_input, state.waiting_on[0].until) == ("null", due)
    assert hub.value("select priority from dtpg.instances") == 9

    again = {"name": "other", "instance_id": instance_id}
    assert refusal(hub, "start_orchestration", **again) == "DT409"
    for policy, name in (("use_existing", HOSTILE), ("terminate", "other")):
        assert sql_call(hub, "start_orchestration", **again, reuse_id_policy=policy) == instance_id
        assert hub.state(instance_id).name == name


def nested(depth):
    """With brackets and escapes in its strings, which must not count."""
    return '{"a[":' * (depth - 1) + r'["]\\\"[["]' + "}" * (depth - 1)


def tags(count):
    return json.dumps(dict.fromkeys(map(str, range(count)), ""))


NAMES = {"é" * 256: None, "é" * 256 + "x": "DT413", "": "DT400", " \t": "DT400"}
REQUIRED = NAMES | {None: "DT400"}
TIMES = {"9998-01-01": None, "infinity": "DT400", "20000-01-01": "DT400"}
PAYLOADS = {nested(200): None, nested(201): "DT413"}
ARGUMENTS = {
    "start_orchestration": (
        {"name": "a"},
        {
            "name": REQUIRED,
            "input": PAYLOADS,
            "instance_id": NAMES | {"@a@b": "DT400"},
            "version": NAMES | {"": None},
            "start_at": TIMES,
            "priority": {-9: None, 9: None, 10: "DT400", -10: "DT400", 100_000: "DT400"},
            "reuse_id_policy": {"replace": "DT400"},
            "tags": {
                tags(100): None,
                tags(101): "DT413",
                json.dumps({"a": " " * 513}): "DT400",
                json.dumps({"a": "x" * 513}): "DT413",
                **dict.fromkeys(["[]", '{"a": 1}', '{"a": ["b"]}', '{"": "b"}'], "DT400"),
            },
        },
    ),
    "raise_event": (
        {"instance_id": "live", "event_name": "go"},
        {
            "instance_id": {"absent": "DT404", None: "DT400", "ended": "DT410"},
            "event_name": REQUIRED,
            "data": PAYLOADS,
            "idempotency_key": NAMES,
        },
    ),
    "signal_entity": (
        {"entity_name": "a", "entity_key": "b", "operation": "add"},
        {
            "entity_name": {"a@b": "DT400", "": "DT400", None: "DT400"},
            "entity_key": {"k" * 509: None, "k" * 510: "DT413", "@": "DT400", None: "DT400"},
            "operation": REQUIRED,
            "input": PAYLOADS,
            "signal_time": TIMES,
            "idempotency_key": NAMES,
        },
    ),
    "demand": (
        {"kind": "activity", "name": "a"},
        {"kind": {"task": "DT400", None: "DT400"}, "cap": {0: None, -1: "DT400"}},
    ),
}


@pytest.mark.parametrize("function", ARGUMENTS)
def test_an_argument_is_taken_at_its_limit_and_refused_past_it_with_a_code(hub, function):
    hub.client.schedule_many(echo, [1, 2], instance_ids=["live", "ended"])
    hub.client.terminate_orchestration("ended")
    good, cases = ARGUMENTS[function]
    for argument, expected in cases.items():
        codes = {value: refusal(hub, function, **good | {argument: value}) for value in expected}
        assert codes == expected, argument


def test_what_sql_takes_at_the_payload_limits_a_worker_can_run(hub):
    hub.serve(echo)
    largest = '"' + "x" * (16 * MIB - 2) + '"'
    for payload in (largest, nested(200)):
        instance_id = sql_call(hub, "start_orchestration", name="echo", input=payload)
        assert hub.wait(instance_id).serialized_output == payload
    assert refusal(hub, "start_orchestration", name="echo", input=largest + " ") == "DT413"


def test_an_idempotency_key_is_shared_by_sql_and_the_client(hub):
    hub.serve(collect, entities=[log])
    instance_id, entity = hub.start(collect), dtpg.EntityInstanceId("log", "a")
    for key in "aab":
        data = json.dumps(key)
        hub.rows("select dtpg.raise_event(%s, 'item', %s, %s)", instance_id, data, key)
        hub.client.raise_orchestration_event(instance_id, "item", data=key, idempotency_key=key)
        hub.rows("select dtpg.signal_entity('log', 'a', 'add', %s, null, %s)", data, key)
        hub.client.signal_entity(entity, "add", key, idempotency_key=key)
    hub.client.raise_orchestration_event(instance_id, "item")
    assert hub.output(instance_id) == ["a", "b"]
    until_state(hub, entity, ["a", "b"])


def test_whatever_is_due_counts_once_as_pending_with_no_worker_alive(hub):
    async def nap(ctx, _):
        await dtpg.when_all([ctx.create_timer(timedelta(hours=1)) for _ in range(2)])

    async def retry(ctx, _):
        policy = dtpg.RetryPolicy(first_retry_interval=timedelta(hours=1), max_number_of_attempts=2)
        await ctx.call_activity(fail, retry_policy=policy)

    worker = hub.serve(nap, retry, await_go, activities=[fail], name="shop")
    *_, suspended = naps = hub.client.schedule_many(nap, range(3))
    for instance_id in naps:
        hub.waiting_for(instance_id, "timer")
    hub.waiting_for(waiter := hub.start(await_go), "event")
    retrying = hub.start(retry)
    eventually(lambda: hub.waiting_for(retrying, "activity").attempt == 2)
    worker.stop()
    hub.client.suspend_orchestration(suspended)
    hub.start("later", start_at=hub.now + timedelta(hours=1))
    hub.rows("select dtpg.signal_entity('log', 'b', 'add', null, dtpg.now() + '1 hour')")
    assert pending(hub) == {}
    assert hub.value("select dtpg.worker_demand('shop')") == 0

    for _ in range(2):
        hub.rows("select dtpg.raise_event(%s, 'go'), dtpg.signal_entity('log', 'a', 'add')", waiter)
    assert pending(hub) == {"await_go": 1, "log": 1}
    hub._clock.advance(timedelta(hours=1))
    expected = {"await_go": 1, "log": 2, "nap": 2, "fail": 1, "later": 1}
    assert pending(hub) == expected
    assert hub.rows("select dtpg.worker_demand('shop'), dtpg.worker_demand('shop', 3)") == [(4, 3)]
    route = hub.route("orchestration", "nap")
    assert (route.live_workers, route.last_worker_seen_at is None) == (0, False)

    hub.rows("select dtpg.maintain()")  # the counts were of what this makes
    assert pending(hub) == expected


def test_demand_counts_running_work_up_to_a_cap_and_is_never_null(hub):
    def long(ctx, _):
        eventually(lambda: ctx.cancelled or hub.count("instances") > 1)

    hub.serve(call, activities=[long])
    hub.start(call, "long")
    eventually(lambda: hub.route("activity", "long").running == 1)
    assert hub.value("select dtpg.demand('activity', 'long')") == 1
    assert hub.value("select running from dtpg.workers") >= 1

    hub.client.schedule_many(HOSTILE, range(10_001))
    hub.client.schedule_many(HOSTILE, range(2), version="2")
    demands = [{}, {"cap": 20_000}, {"version": "2"}, {"name": "unknown"}, {"name": None}]
    assert [
        sql_call(hub, "demand", **{"kind": "orchestration", "name": HOSTILE} | options)
        for options in demands
    ] == [10_000, 10_003, 2, 0, 0]
    assert hub.route("orchestration", HOSTILE).pending == 10_001
    assert hub.value("select dtpg.worker_demand('unknown')") == 0


def test_reading_the_backlog_compiles_nothing(hub):
    [plan] = hub.value("explain (format json) select * from dtpg.backlog")
    assert plan["Plan"]["Total Cost"] < float(hub.value("show jit_above_cost"))
    assert "jit=off" in hub.value("select proconfig from pg_proc where proname = 'read_backlog'")


def test_the_views_show_an_instance_and_its_history(hub):
    hub.serve(call, activities=[fail], name="shop")
    state = hub.wait(hub.start(call, "fail"))
    assert hub.rows(
        "select name, version, status, input, output, completed_at, failure ->> 'error_type' "
        "from dtpg.instances"
    ) == [("call", None, "failed", "fail", None, state.last_updated_at, "dtpg.TaskFailedError")]
    assert hub.rows(
        "select type, task_id, name, payload, failure ->> 'error_type', worker "
        "from dtpg.history_events where type <> 'OrchestratorStarted' order by turn, position"
    ) == [
        ("ExecutionStarted", None, None, "fail", None, None),
        ("TaskScheduled", 1, "fail", None, None, None),
        ("TaskFailed", 1, None, None, "builtins.ValueError", "shop"),
        ("ExecutionCompleted", None, None, None, "dtpg.TaskFailedError", None),
    ]


def test_a_call_planned_on_empty_tables_reads_few_rows_of_full_ones(hub):
    def request(operation, **fields):
        hub.rows(
            "select dtpg.request(%s, %s)",
            operation,
            json.dumps(fields | {"request_id": str(uuid.uuid4()), "schema": SCHEMA_VERSION}),
        )

    def use_everything():
        hub.rows("select dtpg.start_orchestration('a', instance_id => 'a')")
        hub.rows("select dtpg.start_orchestration('a', null, 'a', reuse_id_policy => 'terminate')")
        request("event", instance_id="a", name="go", idempotency_key="key")
        request("signal", instance_id="@log@a", name="add")
        hub.rows("""select dtpg.read_states('["a"]', true, null), dtpg.demand('activity', 'a')""")
        hub.rows("""select dtpg.query_entities('{"prefix": "@log@"}', '', 10)""")
        hub.rows("select dtpg.query_states('{}', false, 0, 5), dtpg.worker_demand('a')")
        for operation in ("suspend", "resume", "cancel", "restart", "terminate", "purge"):
            request(operation, instance_id="a", new_id="a", recursive=True)

    hub.rows("vacuum analyze")
    use_everything()

    async def busy(ctx, n):
        ctx.signal_entity(dtpg.EntityInstanceId("idle", str(n)), "add", signal_time=later)
        await dtpg.when_all(
            [
                ctx.call_entity(dtpg.EntityInstanceId("idle", str(n)), "add"),
                ctx.lock_entities([dtpg.EntityInstanceId("idle", str(n))]),
                ctx.call_sub_orchestrator("idle"),
                ctx.call_activity("idle"),
                ctx.create_timer(later),
            ]
        )

    later = hub.now + timedelta(days=1)
    worker = hub.serve(busy)
    hub.client.schedule_many(busy, range(1000))
    eventually(lambda: hub.count("inbox") == 2001)
    worker.stop()

    rows_read = (
        "select relname, pg_stat_get_xact_tuples_returned(oid) from pg_class "
        "where relnamespace = 'dtpg'::regnamespace"
    )
    use_everything()  # marks the dead index entries that the worker has left
    with hub.db.transaction():
        before = dict(hub.rows(rows_read))
        use_everything()
        read = {name: count - before[name] for name, count in hub.rows(rows_read)}
    assert 0 < max(read.values()) < 500, read
