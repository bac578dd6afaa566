"""What a call costs must not follow the size of the tables. Cost is counted in pages."""

import re

import psycopg
import pytest
from msgspec.structs import replace

from dtpg.model.exchange import Call, Report, Slots, Turn
from dtpg.store.connect import connect
from dtpg.store.scheduler import as_json
from tests.sql.test_eager import Held

TABLES = ["_instances", "history", "work_items", "timers", "inbox", "sends", "queues"]


def one_step(direct, worker, name="Ship"):
    """Take three instances through every hot statement. Returns the pages of each call."""
    hub = direct.hub
    hub.client.schedule_many("Order", [1, 2, 3])

    def held(task):
        query = """select key, execution, task, token from dtpg.work_items
                   where worker_id = %s and task = %s"""
        return [Report(*row) for row in hub.rows(query, worker.lease.worker_id, task)]

    def turns(**fields):
        read_to = hub.value("select coalesce(max(id), 0) from dtpg.inbox")
        folded = {c.key: [c] for c in held(2)}
        return [
            Turn(c.key, c.token, read_to, "[]", folded=folded.get(c.key, []), **fields)
            for c in held(0)
        ]

    wanted = [cursor for cursor in worker.look() if cursor.name == "Order"]
    calls = [Call(1, name, ""), Call(2, name, "", eager=True)]
    pages = [
        worker.buffers(wanted=wanted, slots=Slots(orchestration=3)),
        worker.buffers(turns=turns(calls=calls), slots=Slots(activity=3)),
        worker.buffers(results=held(1), slots=Slots(orchestration=3)),
        worker.buffers(turns=turns(status="completed"), maintain=True),
    ]
    assert not held(0) + held(1) + held(2)
    return pages


def load(hub, count):
    """That many instances, each with an unroutable item, a future timer, history and mail."""
    hub.rows(
        """with made as (
               insert into dtpg._instances
                   (kind, status, instance_id, name, request_id, created_at, updated_at)
               select 'orchestration', 'running', 'load ' || i, 'Other',
                      gen_random_uuid(), now(), now()
               from generate_series(1, %s) i returning key, instance_id),
           history as (insert into dtpg.history select key, 0, '[]' from made),
           timers as (insert into dtpg.timers select key, 2, 1, now(), now() + '1 day' from made),
           mail as (insert into dtpg.inbox (key, type) select key, 'event' from made),
           sends as (insert into dtpg.sends (target_id, type, due_at)
                     select instance_id, 'event', now() + '1 day' from made)
           insert into dtpg.work_items
               (key, execution, task, queue_id, position, bytes, created_at, ready_at)
           select key, 1, 1, (select dtpg.queue_for('activity', 'Nobody', '', '0', '{}')),
                  nextval('dtpg.positions'), 0, now(), now()
           from made""",
        count,
    )


@pytest.fixture
def worker(direct, hub):
    for table in TABLES:
        hub.rows(f"alter table dtpg.{table} set (autovacuum_enabled = off)")
    return direct.worker(orchestration=["Order"], activity=["Ship", "Nobody"])


@pytest.mark.parametrize("statistics", ["none", "empty", "tiny", "fresh"])
def test_cost_stays_flat_whatever_the_statistics_said_when_the_plans_were_made(
    direct, hub, worker, statistics
):
    if statistics == "tiny":
        one_step(direct, worker)
    if statistics != "none":
        hub.rows("vacuum analyze")
    small = [one_step(direct, worker) for _ in range(7)][-1]
    load(hub, 30_000)
    if statistics == "fresh":
        hub.rows("analyze")
        one_step(direct, worker)  # planning reads the catalog
    large = one_step(direct, worker)
    # The indexes have grown a level or two. One scan of the smallest would add 80 pages an item.
    assert all(after < 2.5 * before + 20 for before, after in zip(small, large, strict=True)), (
        small,
        large,
    )


def test_a_backlog_of_one_name_does_not_slow_the_claim_of_another(direct, hub, worker):
    def claim_both():
        direct.schedule("Ship")
        pages = worker.buffers(wanted=worker.look(), slots=Slots(activity=2))
        assert hub.route("activity", "Ship").pending == 0
        return pages

    direct.schedule("Nobody", 5)
    small = [claim_both() for _ in range(3)][-1]
    load(hub, 30_000)
    assert claim_both() < 2.5 * small


@pytest.mark.parametrize("statistics", ["none", "tiny"])
@pytest.mark.parametrize("crowd", ["waiting", "running"])
def test_steps_and_looks_at_an_eager_activity_cost_the_same_in_a_crowd(
    direct, hub, worker, statistics, crowd
):
    held = Held(direct)
    lease = held.worker.lease

    def pages():
        step = held.worker.buffers(turns=[held.next_turn()])
        [noted] = hub.rows("select key, execution, task, token from dtpg.items where name = 'Ship'")
        held.turns, held.running = held.turns + 1, Report(*noted)
        beat = as_json({"request_id": lease.request_id, "running": [held.running]})
        looks = [
            f"dtpg.heartbeat({lease.worker_id}, '{beat}')",
            f"dtpg.read_states('{as_json([held.id])}', true, null)",
            f"dtpg.browse_tasks('{held.id}', '[{held.turns}]')",
            *(["dtpg.demand('activity', 'Ship')"] if crowd == "waiting" else []),
        ]
        plans = [hub.value(f"explain (analyze, buffers, format json) select {q}") for q in looks]
        return [step, *(plan["Plan"]["Shared Hit Blocks"] for [plan] in plans)]

    if statistics == "tiny":
        hub.rows("vacuum analyze")
    small = [pages() for _ in range(3)][-1]
    load(hub, 30_000)
    if crowd == "running":
        hub.rows("update dtpg.work_items set worker_id = 0 where worker_id is null")
    large = pages()
    assert all(after < 2.5 * before + 20 for before, after in zip(small, large, strict=True)), (
        small,
        large,
    )


def test_a_look_costs_the_same_however_many_versions_a_name_has_had(direct, hub, worker):
    def pages():
        query = "explain (analyze, buffers, format json) select dtpg.poll(%s)"
        return hub.value(query, worker.lease.worker_id)[0]["Plan"]["Shared Hit Blocks"]

    def deploy(versions):
        query = """select dtpg.queue_for('activity', 'Ship', v::text, '0', '{}')
                   from generate_series(1, %s) v"""
        hub.rows(query, versions)
        return [pages() for _ in range(2)][-1]

    direct.schedule("Ship")
    direct.schedule("Elsewhere")
    assert deploy(30) * 2.5 > deploy(3000)
    assert [cursor.name for cursor in worker.look()] == ["Ship"]


def count_copies(hub, *functions):
    """Make each assignment to an array in these functions add its length to `public.copied`."""
    hub.rows("create sequence public.copied")
    for function in functions:
        definition = hub.value("select pg_get_functiondef(%s::regproc)", f"dtpg.{function}")
        head, declared, body = re.split(
            r"^(?:declare|begin)$", definition, maxsplit=2, flags=re.MULTILINE
        )
        for element in set(re.findall(r" (\w+)\[\]", declared)):
            domain = f"public.{function}_{element}"
            hub.rows(
                f"create domain {domain} as {element}[] check (setval('public.copied', "
                "nextval('public.copied') + coalesce(cardinality(value), 0)) > 0)"
            )
            declared = declared.replace(f" {element}[]", f" {domain}")
        hub.rows(f"{head}declare{declared}begin{body}")


def test_a_claim_that_its_bytes_cut_short_costs_in_proportion_to_its_slots(direct, hub, worker):
    def pages_and_copies(slots):
        before = hub.value("select nextval('public.copied')")
        pages = worker.buffers(wanted=worker.look(), slots=Slots(activity=slots))
        return pages, hub.value("select nextval('public.copied')") - before

    direct.schedule("Ship", 2100)
    hub.rows("update dtpg.work_items set bytes = dtpg.batch_bytes() / 4")
    count_copies(hub, "claim_from")
    _, few, many = map(pages_and_copies, (1, 200, 2000))
    assert hub.route("activity", "Ship").running == 1 + 4 + 4
    assert many[0] < 15 * few[0]
    assert 2000 <= many[1] < 15 * few[1]


def test_a_claim_steps_over_the_dead_rows_that_an_old_snapshot_keeps(direct, hub, worker):
    with connect(hub.url) as old:
        old.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
        with old.transaction():
            old.execute("select 1")
            direct.schedule("Ship", 20_002)
            [claims] = worker.exchange(wanted=worker.look(), slots=Slots(activity=20_000)).claims

            def pages_from(position):
                cursor = replace(claims.cursor, position=position)
                return worker.buffers(wanted=[cursor], slots=Slots(activity=1))

            assert 5 * pages_from(claims.resume_at) < pages_from(claims.cursor.position)
