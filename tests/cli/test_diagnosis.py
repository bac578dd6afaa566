from datetime import timedelta

import dtpg
from dtpg.store import scheduler
from dtpg.store.connect import connect
from tests.support.programs import eventually


def only_finding(hub, **options):
    [finding] = hub.client.diagnose(**options)
    return finding


def test_a_hosted_backlog_is_no_finding(hub, direct):
    direct.worker(activity=["ShipOrder"])
    direct.schedule("ShipOrder", 3)
    assert hub.client.diagnose(grace=timedelta(0)) == []


def test_a_misspelled_name_is_found_at_once_with_the_nearest(hub, direct):
    direct.worker(activity=["ShipOrder", "Refund"])
    direct.schedule("ShipOrdr", 3)
    hub.advance(timedelta(minutes=4))
    finding = only_finding(hub)
    assert (finding.code, finding.kind, finding.name) == ("never_hosted", "activity", "ShipOrdr")
    assert finding.nearest_name == "ShipOrder"
    assert '"ShipOrdr" (3 pending, oldest 4 min)' in finding.message


def test_a_name_of_another_kind_is_pointed_out(hub, direct):
    direct.worker(activity=["ShipOrder"])
    hub.start("ShipOrder")
    assert "declared as an activity" in only_finding(hub).message


def test_a_version_that_nobody_hosts_names_the_hosted_ones(hub, direct):
    direct.worker("shipper", activity={"ShipOrder": ["1", "2"]})
    direct.schedule("ShipOrder", version="3")
    finding = only_finding(hub)
    assert (finding.code, finding.version) == ("version_not_hosted", "3")
    assert 'Worker "shipper" hosts only version "1", "2"' in finding.message


def test_a_host_at_zero_replicas_is_found_after_the_grace(hub, direct):
    shipper = direct.worker("shipper", activity=["ShipOrder"])
    scheduler.unregister(shipper.session, shipper.lease)
    direct.schedule("ShipOrder")
    assert hub.client.diagnose() == []
    hub.advance(timedelta(minutes=6))
    finding = only_finding(hub)
    assert finding.code == "no_live_worker"
    assert "last seen 6 min ago" in finding.message
    assert '"shipper"' in finding.fix


def test_a_signal_that_no_worker_has_relayed_is_found(hub):
    hub.client.signal_entity(dtpg.EntityInstanceId("acount", "a"), "deposit")
    assert (only_finding(hub).kind, only_finding(hub).name) == ("entity", "acount")


def test_a_typo_is_found_behind_a_backlog_that_is_not_read(hub, direct):
    direct.worker(orchestration=["busy"])
    hub.client.schedule_many("busy", [None] * 2000)
    hub.start("typo")
    assert only_finding(hub).name == "typo"

    def rows_read():
        query = """select idx_tup_fetch + seq_tup_read from pg_stat_xact_user_tables
                   where relname = 'work_items'"""
        with hub.db.transaction():
            before = hub.value(query)
            hub.rows("select dtpg.diagnose(300, 300)")
            return hub.value(query) - before

    assert 0 < rows_read() < 100


def test_an_old_snapshot_is_traced_to_its_session(hub):
    def about(session):
        findings = hub.client.diagnose(snapshot_age=timedelta(0))
        return [found for found in findings if f"({session.info.backend_pid})" in found.fix]

    with connect(hub.url, application_name="report") as report:
        report.execute("begin isolation level repeatable read; select from dtpg.instances")
        assert hub.client.diagnose() == []
        [finding] = about(report)
        assert finding.code == "old_snapshot"
        assert 'application "report"' in finding.message
        report.execute("commit")
        assert about(report) == []


def test_stalled_instances_are_counted_with_a_reason(hub):
    async def before(ctx, _):
        await ctx.create_timer(timedelta(hours=1))

    async def after(ctx, _):
        await ctx.call_activity("other")

    old, new = dtpg.Worker(), dtpg.Worker()
    old.add_orchestrator(before, name="order")
    new.add_orchestrator(after, name="order")
    hub.host(old)
    hub.waiting_for(hub.start("order", instance_id="a"), "timer")
    old.stop()
    hub.host(new)
    hub.advance(timedelta(hours=2))
    [finding] = eventually(hub.client.diagnose)
    assert (finding.code, finding.name) == ("stalled", "order")
    assert hub.state("a").stalled_reason in finding.message


def test_instances_that_only_the_other_engine_can_replay_are_found(hub, direct):
    native = direct.worker(orchestration=["order"])
    hub.start("order", instance_id="order")
    [claim] = native.ask("orchestration", "order")
    native.turn(claim)
    hub.client.raise_orchestration_event("order", "go")
    native.exchange(maintain=True)
    assert hub.client.diagnose() == []
    hub.rows("update dtpg._workers set sdk = true")
    assert hub.route("orchestration", "order").other_engine == 1
    assert only_finding(hub).code == "other_engine"


def test_work_that_a_limit_holds_back_needs_no_worker(hub, direct):
    direct.silence(direct.worker(orchestration=["order"]))
    hub.start("order")
    assert only_finding(hub, grace=timedelta(0)).code == "no_live_worker"
    hub.client.set_limit("orchestration", "order", concurrency=0)
    assert only_finding(hub, grace=timedelta(0)).code == "paused"


def test_a_large_hub_of_old_instances_needs_retention(hub):
    hub.rows(
        """insert into dtpg._instances
               (created_at, updated_at, request_id, kind, status, instance_id, name)
           select now(), now(), gen_random_uuid(), 'orchestration', 'completed', n, 'old'
           from generate_series(1, 110000) n;
           analyze dtpg._instances"""
    )
    assert hub.client.diagnose() == []
    hub.advance(timedelta(days=31))
    assert only_finding(hub).code == "no_retention"
    hub.client.set_retention(timedelta(days=365))
    assert hub.client.diagnose() == []
