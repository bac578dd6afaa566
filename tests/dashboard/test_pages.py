import re
import threading
from dataclasses import astuple
from datetime import timedelta

import dtpg
from dtpg.client import browsing
from dtpg.client.admin import DashboardClient
from dtpg.dashboard import create_app, readings
from tests.dashboard.conftest import ids_in, next_link, words
from tests.support.programs import eventually


def ship_order(ctx, value):
    return value


async def call(ctx, name):
    return await ctx.call_activity(name)


def counter(ctx, value):
    ctx.set_state(value)


def all_ids(visitor, path):
    found = []
    while path:
        page = visitor.page(path)
        found += ids_in(page)
        path = next_link(page)
    return found


def test_a_misspelled_name_leads_the_map_with_its_cause_until_a_worker_takes_it(hub, visitor):
    hub.serve(call, activities=[ship_order], name="shop")
    hub.start(call, "ship_ordr", instance_id="stuck")
    hub.output(hub.start(call, "ship_order"))
    page = visitor.sees("Did you mean", "/")
    assert 'Did you mean "ship_order"?' in words(page)
    page = visitor.sees("Never hosted", "/")
    assert re.search(r"Workers A ship_ordr activity 1 0 [\d.]+ m?s", words(page, "routes"))
    assert ids_in(visitor.page("/instances", activity="ship_ordr")) == ["stuck"]
    waits = words(visitor.page("/instance", id="stuck"), "waits")
    assert "ship_ordr Did you mean “ship_order”? No live worker for" in waits

    late = dtpg.Worker()
    late.add_activity(ship_order, name="ship_ordr")
    hub.host(late)
    eventually(lambda: not re.search("Did you mean|unhosted|alarm", visitor.page("/")))


def test_below_the_cap_the_maps_counts_are_the_backlogs(hub, direct):
    direct.schedule("limited", 5)
    direct.schedule("held", 3, version="2")
    direct.worker(activity=["held"]).ask("activity", "held", version="2")
    hub.client.set_limit("activity", "limited", concurrency=2)
    for priority in (-1, 0, 3):
        hub.start("order", priority=priority)
    hub.start("later", start_at=hub.now + timedelta(seconds=1))
    hub.rows("select dtpg.signal_entity('counter', 'a', 'add')")
    hub._clock.advance(timedelta(seconds=1))

    with DashboardClient(hub.url) as reader:
        routes = reader.run(browsing.routing_map()).routes
    assert sorted(repr(astuple(route)[:-1]) for route in routes) == sorted(
        repr(astuple(route)) for route in hub.client.backlog()
    )
    assert {route.name: route.pending for route in routes if route.pending} == {
        "limited": 5, "held": 2, "order": 3, "later": 1, "counter": 1,
    }  # fmt: skip


def test_a_capped_count_is_marked_and_hides_no_other_route(hub, visit, monkeypatch):
    monkeypatch.setattr(browsing, "CAP", 20)
    hub.client.schedule_many("flood", [None] * 30)
    hub.start("trickle")
    page = words(visit(create_app(hub.url)).page("/"))
    assert "flood orchestration 20+ 0" in page
    assert "trickle orchestration 1 0" in page
    assert "dtpg backlog is exact" in page


def test_counting_and_searching_cost_no_more_on_a_larger_hub(hub):
    def buffers():
        calls = (
            "browse_routes(100)",
            """browse_instances('{"statuses": ["failed"]}', 1e15::bigint, 50, 100)""",
            """browse_instances('{"prefix": "1"}', 1e15::bigint, 50, 100)""",
            """browse_instances('{"activity": "none"}', 1e15::bigint, 50, 100)""",
            "browse_entities('@', '', 50, 100, 100)",
        )
        plans = [
            hub.value(f"explain (analyze, buffers, format json) select dtpg.{call}")[0]["Plan"]
            for call in calls
        ]
        return [plan["Shared Hit Blocks"] + plan["Shared Read Blocks"] for plan in plans]

    hub.client.schedule_many("flood", [None] * 500)
    buffers()  # plans them
    small = buffers()
    hub.client.schedule_many("flood", [None] * 15_000)
    assert all(large <= 2 * was + 30 for large, was in zip(buffers(), small, strict=True))


def test_the_trend_rises_with_the_backlog(hub, visit, monkeypatch):
    monkeypatch.setattr(readings, "SAMPLE_SECONDS", 0.02)
    visitor = visit(create_app(hub.url))
    visitor.page("/")

    def heights():
        points = re.search(r'<polyline points="([^"]*)"', visitor.sees("polyline", "/"))[1]
        return {point.partition(",")[2] for point in points.split()}

    hub.client.schedule_many("order", [None] * 9)
    eventually(lambda: len(heights()) > 1)


def test_paging_gives_each_instance_once_newest_first(hub, visitor, monkeypatch):
    ids = [f"order-{number:03}" for number in range(130)]
    hub.client.schedule_many("order", [None] * len(ids), instance_ids=ids)
    assert all_ids(visitor, "/instances") == all_ids(visitor, "/instances?q=order") == ids[::-1]

    monkeypatch.setattr(browsing, "SCAN", 25)
    ended = [ids[at] for at in (129, 105, 104, 80, 79, 0)]
    for instance_id in ended:
        hub.client.terminate_orchestration(instance_id)
    assert "Continue the search" in visitor.page("/instances?status=terminated")
    assert all_ids(visitor, "/instances?status=terminated") == ended
    assert all_ids(visitor, "/instances?q=order-00") == ids[9::-1]
    assert ids_in(visitor.page("/instances?q=order-000")) == ["order-000"]


def test_each_filter_narrows_the_list(hub, visitor):
    hub.start("order", instance_id="old", tags={"region": "eu"})
    hub.client.suspend_orchestration("old")
    hub._clock.advance(timedelta(days=2))
    hub.start("refund", instance_id="new%", version="2")
    hub.client.suspend_orchestration("new%")
    hub.rows("update dtpg._instances set stalled_reason = 'why' where instance_id = 'old'")
    yesterday = (hub.now - timedelta(days=1)).strftime("%Y-%m-%dT%H:%M")
    for query, expected in (
        ({"q": " new% "}, ["new%"]),
        ({"q": "%"}, []),
        ({"name": "order"}, ["old"]),
        ({"version": "2"}, ["new%"]),
        ({"tag": "region = eu"}, ["old"]),
        ({"status": "stalled"}, ["old"]),
        ({"status": "suspended", "q": ""}, ["new%", "old"]),
        ({"from": yesterday}, ["new%"]),
        ({"to": yesterday}, ["old"]),
    ):
        assert ids_in(visitor.page("/instances", **query)) == expected, query


def test_a_wrong_address_is_explained(visitor):
    for path, status, explanation in (
        ("/instance?id=none", 404, 'No orchestration has the id "none"'),
        ("/instance", 400, "is empty"),
        ("/instances?status=lost", 400, "must be one of"),
        ("/instances?before=1e99", 400, "whole number"),
        ("/instances?from=noon", 400, "is no time"),
        ("/instances?tag=region", 400, "region=value"),
        ("/instances?q=%00", 400, "NUL"),
        ("/entity?id=counter", 400, "@name@key"),
        ("/payload?id=a&part=key", 400, "part must be"),
    ):
        response = visitor.get(path)
        assert (response.status_code, explanation in words(response.text)) == (status, True), path


def test_an_unmigrated_database_is_named_with_its_fix(empty_url, visit):
    response = visit(create_app(empty_url)).get("/")
    assert (response.status_code, "dtpg migrate" in response.text) == (503, True)


def test_the_timeline_tells_waiting_from_running_and_names_the_worker(hub, visitor):
    began, go_on = threading.Event(), threading.Event()

    def slow(ctx, _):
        began.set()
        go_on.wait(30)

    def timeline():
        return words(visitor.page("/instance", id="a"), "timeline")

    hub.serve(call, name="planner")
    hub.start(call, "slow", instance_id="a")
    hub.waiting_for("a", "activity")
    assert re.search(r"start call planner .* activity slow [\d.]+ m?s No live worker", timeline())
    hub._clock.advance(timedelta(seconds=30))
    hub.serve(activities=[slow], name="mule")
    assert began.wait(30)
    assert re.search(r"activity slow mule 3\d s [\d.]+ m?s Running", timeline())
    hub._clock.advance(timedelta(seconds=10))
    go_on.set()
    hub.output("a")
    assert re.search(r"activity slow mule 3\d s 1\d s Completed", timeline())


def test_an_instance_shows_its_failure_its_children_and_a_timer_that_lost(hub, visitor):
    def decline(ctx, _):
        raise ValueError("The card was declined")

    async def parent(ctx, _):
        await ctx.wait_for_external_event("go", timeout=timedelta(days=1))
        await ctx.call_sub_orchestrator(call, input="decline", instance_id="child")

    hub.serve(parent, call, activities=[decline])
    hub.start(parent, {"total": 12}, instance_id="a")
    hub.waiting_for("a", "timer")
    hub.client.raise_orchestration_event("a", "go")
    hub.wait("a")
    page = visitor.page("/instance", id="a")
    assert "Caused by builtins.ValueError The card was declined" in words(page, "failure")
    assert re.search(r"timer until [^C]*UTC .*Cancelled event go", words(page, "timeline"))
    assert '"total": 12' in words(page, "input")
    assert ids_in(page) == ids_in(visitor.page("/instances", parent="a")) == ["child"]


def test_huge_payloads_make_a_small_page_and_download_whole(hub, visitor):
    huge = "ø" * 1_000_000

    async def relay(ctx, value):
        ctx.signal_entity(dtpg.EntityInstanceId("counter", "a"), "set", value)
        return await ctx.call_activity(ship_order, input=value)

    hub.serve(relay, activities=[ship_order], entities=[counter])
    hub.output(hub.start(relay, huge, instance_id="a"))
    visitor.sees("øø", "/entities")
    for path in ("/instance?id=a", "/instance?id=a&from=0", "/entities", "/entity?id=@counter@a"):
        assert len(visitor.page(path)) < 40_000
    assert "The beginning of 1.9 MiB" in visitor.page("/instance?id=a")
    for query in ("id=a&part=input", "id=a&part=output", "id=@counter@a&part=state"):
        download = visitor.get(f"/payload?{query}")
        assert download.json() == huge
        assert download.headers["content-disposition"].startswith("attachment")


def test_a_long_history_makes_small_pages_that_leave_no_turn_out(hub, visitor):
    hub.start("order", instance_id="a")
    hub.rows("""
        with moved as (update dtpg._instances set turns = 2500 returning key)
        insert into dtpg.history
        select key, turn, json_build_array(
            json_build_object('type', 'OrchestratorStarted', 'timestamp', now()),
            json_build_object('type', 'TaskScheduled', 'id', turn + 1, 'name', 'step' || turn))
        from moved, generate_series(0, 2499) turn""")
    for query, turns in (
        ("", "1,501 to 2,500"),
        ("&to=1499", "501 to 1,500"),
        ("&to=499", "1 to 500"),
        ("&from=1000", "1,001 to 2,000"),
    ):
        page = visitor.page(f"/instance?id=a{query}")
        assert f"turns {turns} of 2,500" in page
        assert len(page) < 120_000
    last = visitor.page("/instance?id=a&steps=900&events=1900")
    assert "step2499" in words(last, "timeline")
    assert "step2499" in words(last, "history")


def test_workers_are_listed_and_remembered_at_zero(hub, visitor):
    hub.serve(call, name="planner")
    hub.serve(activities=[ship_order], name="shipper").stop()
    page = visitor.sees("Not running", "/workers")
    assert re.search(r"planner .* Live .*O call", words(page, "workers"))
    assert "shipper A ship_order" in words(page, "away")


def test_entities_are_searched_and_paged(hub, visitor):
    ids = [dtpg.EntityInstanceId("counter", f"{number:02}") for number in range(60)]
    for entity in (*ids, dtpg.EntityInstanceId("other", "a")):
        hub.client.signal_entity(entity, "set", 1)
    assert all_ids(visitor, "/entities?q=Counter") == [str(entity) for entity in ids]
    assert ids_in(visitor.page("/entities", q="@counter@59")) == ["@counter@59"]
