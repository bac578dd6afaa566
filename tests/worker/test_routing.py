from datetime import timedelta

import pytest

import dtpg


async def order(ctx, names):
    return [await ctx.call_activity(name) for name in names]


def worker_with(*names, worker_name="worker", **options):
    worker = dtpg.Worker(name=worker_name, **options)
    for name in names:
        worker.add_activity(lambda ctx, _: [worker_name, ctx.attempt], name=name)
    return worker


def test_each_worker_gets_only_its_own_names_and_no_attempt_is_spent(hub):
    hub.serve(order)
    # An activity that shares its name with the orchestration.
    hub.host(worker_with("order", worker_name="first"))
    hub.host(worker_with("ship", worker_name="second"))
    ids = hub.client.schedule_many(order, [["order", "ship"]] * 200)
    outputs = [state.get_output() for state in hub.client.wait_for_many(ids)]
    assert outputs == [[["first", 1], ["second", 1]]] * 200


def test_unhosted_work_waits_however_long_and_runs_when_its_worker_comes(hub):
    hub.serve(order)
    hub.host(worker_with("validate"))
    instance_id = hub.start(order, ["validate", "ship"])
    assert hub.waiting_for(instance_id, "activity", "ship").live_workers == 0
    hub.advance(timedelta(days=3650))
    assert hub.state(instance_id).runtime_status is dtpg.OrchestrationStatus.RUNNING
    assert hub.route("activity", "ship").pending == 1

    hub.host(worker_with("ship", worker_name="late"))
    assert hub.output(instance_id)[1] == ["late", 1]


def test_every_step_is_woken_not_polled(hub, monkeypatch):
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "600")
    hub.serve(order)
    for name in ("a", "b"):
        hub.host(worker_with(name))
    assert len(hub.output(hub.start(order, ["a", "b"] * 5))) == 10
    assert len(hub.output(hub.start(order, ["a", "b"], version="never seen", priority=4))) == 2


def test_polling_alone_is_enough(hub, monkeypatch):
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "0.05")
    hub.rows(
        "create or replace function dtpg.announce(p_cursors dtpg.queue_cursor[], "
        "p_except integer[] default null) returns void "
        "language plpgsql as 'begin end'"
    )
    hub.serve(order)
    hub.host(worker_with("a"))
    assert len(hub.output(hub.start(order, ["a"] * 3))) == 3


@pytest.mark.parametrize("named", ["a", dtpg.ActivityWorkItemFilter("a")])
def test_custom_filters_take_a_part_of_what_is_registered(hub, named):
    hub.serve(order)
    worker = worker_with("a", "b")
    worker.add_orchestrator(lambda ctx, _: None, name="other")
    worker.use_work_item_filters(dtpg.WorkItemFilters(activities=[named]))
    hub.host(worker)
    instance_id = hub.start(order, ["a", "b"])
    assert hub.waiting_for(instance_id, "activity", "b").live_workers == 0
    [filters] = [found.filters for found in hub.client.workers() if found.name == "worker"]
    assert filters == [dtpg.DeclaredFilter("activity", "a", [])]


def test_a_worker_does_not_keep_an_activity_that_its_filters_leave_out(hub):
    worker = worker_with("a")
    worker.add_orchestrator(order)
    worker.use_work_item_filters(dtpg.WorkItemFilters(orchestrations=["order"]))
    hub.host(worker)
    assert hub.waiting_for(hub.start(order, ["a"]), "activity", "a").state == "pending"


def test_a_filter_for_something_unregistered_is_an_error_at_start(hub):
    worker = worker_with("ShipOrder")
    worker.use_work_item_filters(dtpg.WorkItemFilters(activities=["ShipOrdr"]))
    with pytest.raises(dtpg.ConfigurationError, match='Did you mean "ShipOrder"'):
        hub.host(worker)


def test_with_filtering_off_undeclared_names_fail_and_declared_ones_wait(hub, monkeypatch):
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "0.1")  # it finds its names only by looking
    hub.host(worker_with("elsewhere")).stop()
    worker = dtpg.Worker()
    worker.add_orchestrator(order)
    worker.use_work_item_filters(None)
    hub.host(worker)
    declared, typo, unknown = (
        hub.start(order, ["elsewhere"]),
        hub.start(order, ["typo"]),
        hub.start("x"),
    )

    assert hub.wait(typo).failure_details.inner_failure.is_caused_by(dtpg.NotRegisteredError)
    assert hub.wait(unknown).failure_details.is_caused_by(dtpg.NotRegisteredError)
    assert hub.waiting_for(declared, "activity").state == "pending"


def test_a_backlog_of_one_name_does_not_starve_another(hub):
    seen = []

    async def fan(ctx, spec):
        await dtpg.when_all([ctx.call_activity(spec[0]) for _ in range(spec[1])])

    hub.serve(fan)
    many = hub.start(fan, ["a", 300])
    hub.waiting_for(many, "activity")
    hub.waiting_for(hub.start(fan, ["b", 1]), "activity")
    worker = dtpg.Worker(max_activities=1)
    for name in "ab":
        worker.add_activity(lambda ctx, _, name=name: seen.append(name), name=name)
    hub.host(worker)
    hub.wait(many)
    assert seen.index("b") <= 1


@pytest.mark.parametrize("name", ['it\'s "x"; --', "订单 🚚", "a\nb\\", "%s $1 {}", "é" * 256])
def test_any_name_is_routed(hub, name, monkeypatch):
    monkeypatch.setenv("DTPG_POLL_INTERVAL", "600")
    worker = dtpg.Worker(name=name)
    worker.add_orchestrator(lambda ctx, names: order(ctx, names), name=name)  # noqa: PLW0108
    hub.host(worker)
    hub.host(worker_with(name))
    assert hub.output(hub.start(name, [name], instance_id=name, version=name)) == [["worker", 1]]
