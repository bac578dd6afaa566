"""The scheduler's own rules for labels, against a caller that asks for anything."""

import json
from datetime import timedelta

import psycopg
import pytest

import dtpg
from dtpg.model.exchange import Call, Slots
from dtpg.model.history import ActivityOptions
from dtpg.model.labels import checked_requirement

EU, US = {"region": "eu"}, {"region": "us"}
BAD = [
    ("eu", 'such as {"region": "eu"'),
    ({"": "eu"}, "1 to 63 letters"),
    ({"@worker": "1"}, "begin with a letter"),
    ({"a" * 64: "eu"}, "1 to 63 letters"),
    ({"gpus": 2}, "must be a string"),
    ({"region": None}, "must be a string"),
    ({"region": [["eu"]]}, "must be a string"),
    ({"region": ""}, "1 to 253 letters"),
    ({"region": "eu,us"}, "1 to 253 letters"),
    ({"region": "eu\n"}, "1 to 253 letters"),
    ({"region": []}, "with no value|must be a string"),
    ({f"label{n}": "v" * 200 for n in range(5)}, "is 1130 bytes long, and the limit is 1000"),
]


def requiring(**labels):
    return ActivityOptions(require=checked_requirement(labels))


def test_bad_labels_are_refused_with_the_fix_in_python_and_in_sql(hub):
    for bad, fix in BAD:
        for call in (
            lambda given: dtpg.Worker(labels=given),
            lambda given: dtpg.ActivityRef("Ship", require=given),
            lambda given: hub.start("Order", require=given),
            lambda given: hub.client.create_schedule("s", "Order", cron="@daily", require=given),
        ):
            with pytest.raises((dtpg.InvalidArgumentError, dtpg.LimitExceededError), match=fix):
                call(bad)
        for query in (
            "select dtpg.start_orchestration('Order', require => %s)",
            "select dtpg.demand('activity', 'Ship', labels => %s)",
            "select dtpg.worker_demand('shop', labels => %s)",
            """select dtpg.register_worker(jsonb_build_object(
                   'name', 'w', 'filters', '{}'::jsonb, 'labels', %s::jsonb))""",
        ):
            with pytest.raises(psycopg.Error, match=fix):
                hub.rows(query, json.dumps(bad))
    assert hub.is_empty("_instances", "_schedules", "_workers")


def test_equal_requirements_share_a_queue_however_they_are_written(hub):
    hub.start("Order", require={"gpu": {"h100", "A100"}, "region": "eu"})
    written = '{"region": ["eu", "eu"], "gpu": ["h100", "A100"]}'
    hub.rows("select dtpg.start_orchestration('Order', require => %s)", written)
    hub.start("Order", require={})
    hub.start("Order")
    assert hub.rows("select require from dtpg.queues order by id") == [
        ({"gpu": ["A100", "h100"], "region": ["eu"]},),
        ({},),
    ]


def test_no_claim_gets_work_whose_label_the_worker_lacks(direct, hub):
    direct.schedule("Ship", options=requiring(region="eu", gpu=["a100", "h100"]))
    hub.start("Order", require=EU)
    routes = {"orchestration": ["Order"], "activity": ["Ship"]}
    for labels in ({}, US | {"gpu": "a100"}, {"region": "EU", "gpu": "a100"}, {"eu": "region"}):
        for filtered in (True, False):
            other = direct.worker(labels=labels, filtered=filtered, **routes)
            assert other.look() == other.ask("activity", "Ship") == []
            assert other.ask("orchestration", "Order") == []

    cpu = direct.worker(labels=EU, **routes)
    assert (len(cpu.ask("orchestration", "Order")), cpu.ask("activity", "Ship")) == (1, [])
    gpu = direct.worker(labels=EU | {"gpu": "h100", "more": "yes"}, **routes)
    assert len(gpu.ask("activity", "Ship")) == 1


@pytest.mark.parametrize("sticky", [False, True])
def test_an_eager_activity_needs_the_label_too(direct, hub, sticky):
    worker = direct.worker(labels=US, orchestration=["Order"], activity=["Ship"])
    for region, is_refused in [("eu", True), ("us", False)]:
        hub.start("Order")
        [claim] = worker.ask("orchestration", "Order")
        call = Call(1, "Ship", "", options=requiring(region=region), eager=True)
        reply = worker.turn(claim, calls=[call], sticky=sticky)
        assert reply.refused == ([(claim.key, 1)] if is_refused else None)


def test_work_that_is_taken_from_dead_workers_keeps_its_requirement(direct, hub):
    hub.start("Order", require=EU)
    routes = {"orchestration": ["Order"], "activity": ["Ship"]}
    worker, other = direct.worker(labels=EU, **routes), direct.worker(labels=US, **routes)
    [claim] = worker.ask("orchestration", "Order")
    worker.turn(claim, calls=[Call(1, "Ship", "", eager=True)], sticky=True)
    assert hub.count("work_items") == 1  # the activity is only noted on its instance
    for _ in range(3):  # the later deaths make suspects
        direct.silence(worker)
        assert not other.beat().orphans
        direct.reap()
        assert other.ask("activity", "Ship") == other.ask("orchestration", "Order") == []
        worker = direct.worker(labels=EU, **routes)
        assert len(worker.ask("activity", "Ship") + worker.ask("orchestration", "Order")) == 2


def test_demand_counts_only_what_the_labels_allow(direct, hub):
    def demands(call):
        given = (None, *map(json.dumps, ({}, EU, US)))
        return [hub.value(f"select dtpg.{call}, labels => %s)", labels) for labels in given]

    for count, require in [(1, None), (2, EU), (4, US), (8, {"region": ["eu", "us"]})]:
        hub.client.schedule_many("Order", [None] * count, require=require)
    hub.client.create_schedule("s", "Order", interval=timedelta(hours=1), require=US)
    hub.start("Order", require=US, start_at=hub.now + timedelta(hours=1))
    hub._clock.advance(timedelta(minutes=61))
    assert demands("demand('orchestration', 'Order'") == [17, 1, 11, 15]

    worker = direct.worker("shop", labels=EU, orchestration=["Order"])
    assert len(worker.ask("orchestration", "Order", slots=5)) == 5
    direct.silence(worker)
    direct.reap()
    assert demands("worker_demand('shop'") == [11, 1, 11, 15]
    direct.worker("shop", labels=US, orchestration=["Order"])
    assert demands("worker_demand('shop'") == [17, 1, 11, 15]
    hub.client.set_limit("orchestration", "Order", concurrency=12)
    assert demands("demand('orchestration', 'Order'") == [12, 1, 11, 12]


def test_a_backlog_for_absent_labels_costs_other_work_no_pages(direct, hub):
    worker = direct.worker(labels=US, orchestration=["Order"])

    def pages_of(query, *parameters):
        [plan] = hub.value(f"explain (analyze, buffers, format json) {query}", *parameters)
        return plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]

    def pages():
        start = "select dtpg.start_orchestration('Order', require => %s)"
        demand = "select dtpg.demand('orchestration', 'Order', labels => %s)"
        return [
            pages_of(start, json.dumps(US)),
            pages_of("select dtpg.poll(%s)", worker.lease.worker_id),
            pages_of(demand, json.dumps(US)),
            worker.buffers(wanted=worker.look(), slots=Slots(orchestration=1)),
        ]

    hub.start("Order", require=EU)
    few = [pages() for _ in range(2)][-1]
    hub.client.schedule_many("Order", [None] * 10_000, require=EU)
    assert all(now <= 2 * before + 10 for now, before in zip(pages(), few, strict=True))

    hub.rows("""select dtpg.start_orchestration(
                    'Order', require => jsonb_build_object('site', n::text))
                from generate_series(1, 500) n""")
    start, *_, claim = pages()
    assert (start <= 2 * few[0] + 10, claim <= 2 * few[-1] + 10) == (True, True)
