import json
import re
from datetime import timedelta

import pytest

from dtpg.model.exchange import Slots

HOSTILE = "[red]a[/]:smile:\x1b[2J\x9b\u202e\rb"


def check(ctx, value):
    if value == "fail":
        raise ValueError(HOSTILE)
    return value


async def order(ctx, value):
    await ctx.call_activity(check, input=value)
    return await ctx.call_activity("chek") if value == "typo" else value


def statuses(cli):
    return {row["instance_id"]: row["status"] for row in cli.json("list")}


def test_show_draws_the_steps_and_says_why_it_waits(cli, hub):
    hub.serve(order, activities=[check], name="shop")
    hub.waiting_for(hub.start(order, "typo", instance_id="a"), "activity", "chek")
    shown = cli("show", "a").stdout
    assert re.search(r'check +completed .* shop +"typo"', shown)
    assert re.search(r"activity chek: pending for .*, no live worker", shown)
    assert 'Did you mean "check"?' in shown
    assert "no worker for chek" in cli("list").stdout
    assert re.search(r"activity +chek +1 +0 .* none, ever", cli("backlog").stdout)
    document = cli.json("show", "a")
    assert [found["nearest_name"] for found in document["findings"]] == ["check"]
    assert [event["name"] for event in document["history"] if event["type"] == "TaskScheduled"] == [
        "check",
        "chek",
    ]
    assert "No orchestration" in cli.error("show", "b", code=3)


def test_users_text_stays_text(cli, hub, direct):
    hub.serve(order, activities=[check], name=HOSTILE)
    hub.wait(hub.start(order, "fail", instance_id=HOSTILE, tags={HOSTILE: HOSTILE}))
    hub.start(HOSTILE, HOSTILE)
    results = [cli(*command) for command in (["list"], ["show", HOSTILE], ["backlog"], ["workers"])]
    results += [cli("doctor", code=1), cli("show", f"{HOSTILE}!", code=3), cli("list", "--json")]
    for result in results:
        assert r"[red]a[/]:smile:\u001b[2J\u009b\u202e" in result.output
        assert not re.search("[\x1b\x9b\u202e\r]", result.output)
    assert HOSTILE in [row["instance_id"] for row in json.loads(results[-1].stdout)]


def test_list_filters_and_pages_from_the_newest(cli, hub):
    hub.client.schedule_many("order", [1, 2, 3], instance_ids=["a1", "a2", "b1"], tags={"t": "1"})
    hub.start("other", instance_id="c")
    cli("suspend", "a2")

    def listed(options):
        return cli("list", "--ids", *options.split()).stdout.split()

    assert listed("") == ["c", "b1", "a2", "a1"]
    assert listed("--name order --status pending") == ["b1", "a1"]
    assert listed("--prefix a --tag t=1 --since 1h") == ["a2", "a1"]
    assert listed("--stalled") == []
    assert "--after b1" in cli("list", "--limit", "2").stderr
    assert listed("--limit 2 --after b1") == ["a2", "a1"]


def test_an_instance_is_suspended_resumed_and_cancelled(cli, hub):
    hub.serve(order, activities=[check])
    hub.waiting_for(hub.start(order, "typo", instance_id="a"), "activity", "chek")
    cli("suspend", "a", "--reason", "an audit")
    assert re.search("suspended.*an audit", cli("list").stdout)
    cli("resume", "a")
    assert statuses(cli) == {"a": "running"}
    cli("cancel", "a", "--reason", "a typo")
    assert "Cancelled" in hub.wait("a").failure_details.error_type


def test_a_failed_instance_is_rewound_and_restarted(cli, hub):
    worker = hub.serve(order, activities=[check])
    hub.wait(hub.start(order, "fail", instance_id="a"))
    worker.stop()
    copy = cli("restart", "a", "--new-id").stdout.split()[-1].rstrip(".")
    cli("rewind", "a")
    assert statuses(cli) == {"a": "running", copy: "pending"}


@pytest.mark.parametrize("answer", ["n\n", ""], ids=["refused", "unattended"])
@pytest.mark.parametrize(
    "command", ["terminate a b", "cancel a b", "restart c a", "purge c a", "purge --all"]
)
def test_nothing_is_destroyed_in_bulk_without_a_yes(cli, hub, command, answer):
    hub.client.schedule_many("order", [1, 2, 3], instance_ids=["a", "b", "c"])
    cli("terminate", "c")
    assert "--yes" in cli(*command.split(), input=answer, code=1).stderr
    assert statuses(cli) == {"a": "pending", "b": "pending", "c": "terminated"}


def test_a_refusal_is_reported_and_stops_no_other(cli, hub):
    hub.client.schedule_many("order", [1, 2], instance_ids=["a", "b"])
    result = cli("terminate", "absent", "a", "--output", '"stop"', input="y\n", code=3)
    assert "Terminated a." in result.stdout
    assert hub.state("a").get_output() == "stop"
    assert '"b" is pending' in cli("purge", "b", "a", "--yes", code=1).stderr
    assert statuses(cli) == {"b": "pending"}


def test_a_bulk_purge_deletes_only_what_matches_past_one_step(cli, hub):
    hub.client.schedule_many("old", [None] * 2500)
    hub.rows("update dtpg._instances set status = 'completed'; delete from dtpg.work_items")
    hub.client.schedule_many("order", [1, 2], instance_ids=["live", "terminated"])
    cli("terminate", "terminated")
    hub.rows("update dtpg._instances set created_at = created_at - %s", timedelta(days=2))
    assert cli.json("purge", "--older-than", "3d", "-y") == {"deleted": 0}
    assert cli.json("purge", "--older-than", "1d", "--status", "completed", "-y") == {
        "deleted": 2500
    }
    assert statuses(cli) == {"live": "pending", "terminated": "terminated"}
    assert "--all" in cli.error("purge", code=2)


def test_show_counts_a_sticky_claim_from_the_last_turn(cli, hub, direct):
    worker = direct.worker(orchestration=["flow"])
    hub.start("flow", instance_id="a")
    [claim] = worker.claim(worker.cursors("orchestration", "flow"), Slots(orchestration=1))
    hub.rows("update dtpg.work_items set created_at = created_at - interval '9 hours'")
    assert not worker.turn(claim, sticky=True).rejected
    state = hub.state("a")
    assert [wait.since for wait in state.waiting_on] == [state.last_updated_at]
    assert "its next turn: with a worker for" in cli("show", "a").stdout
