"""A failure or a stall is in the worker's log, once."""

import logging
from datetime import timedelta

import pytest

import dtpg
from dtpg.model import limits
from tests.support.programs import eventually


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.DEBUG, "dtpg.orchestration")

    def about(instance_id):
        records = (found for found in caplog.records if found.name == "dtpg.orchestration")
        return [found for found in records if repr(instance_id) in found.getMessage()]

    return about


async def crashing(ctx, _):
    return 1 / 0


async def waiting(ctx, _):
    return await ctx.wait_for_external_event("go")


def test_a_crash_is_one_error_with_its_traceback_and_the_parent_does_not_repeat_it(hub, said):
    async def parent(ctx, _):
        await ctx.call_sub_orchestrator(crashing, instance_id="child")

    worker = hub.serve(parent, crashing)
    hub.wait(hub.start(parent, instance_id="parent"))
    worker.stop()
    [crash], [passed_on] = said("child"), said("parent")
    assert (crash.levelname, crash.exc_info[0]) == ("ERROR", ZeroDivisionError)
    assert '"crashing"' in crash.getMessage()
    assert "return 1 / 0" in logging.Formatter().format(crash)
    assert (passed_on.levelname, passed_on.exc_info) == ("WARNING", None)


def test_a_crash_in_a_turn_that_did_not_count_is_not_logged(hub, said):
    async def overtaken(ctx, _):
        hub.client.terminate_orchestration(ctx.instance_id)
        raise KeyError

    worker = hub.serve(overtaken)
    instance_id = hub.start(overtaken)
    assert hub.wait(instance_id).runtime_status.name == "TERMINATED"
    worker.stop()
    assert said(instance_id) == []


def test_a_cancellation_is_no_error(hub, said):
    worker = hub.serve(waiting)
    instance_id = hub.start(waiting)
    hub.waiting_for(instance_id, "event")
    hub.client.cancel_orchestration(instance_id)
    hub.wait(instance_id)
    worker.stop()
    assert [found.levelname for found in said(instance_id)] == ["INFO"]


def test_a_full_history_is_an_error(hub, said, monkeypatch):
    worker = hub.serve(waiting)
    instance_id = hub.start(waiting)
    hub.waiting_for(instance_id, "event")
    monkeypatch.setattr(limits, "HISTORY_BYTES", 10)
    hub.client.raise_orchestration_event(instance_id, "go")
    hub.wait(instance_id)
    worker.stop()
    [record] = [found for found in said(instance_id) if found.levelname == "ERROR"]
    assert "continue_as_new" in record.getMessage()


def test_a_stall_is_an_error_only_the_first_time(hub, said):
    async def changed(ctx, _):
        await ctx.call_activity("new")

    first = hub.serve(waiting)
    instance_id = hub.start(waiting)
    hub.waiting_for(instance_id, "event")
    first.stop()
    second = dtpg.Worker()
    second.add_orchestrator(changed, name="waiting")
    hub.host(second)
    hub.client.raise_orchestration_event(instance_id, "go")
    eventually(lambda: hub.state(instance_id).stalled_reason)
    hub.advance(timedelta(minutes=5))
    eventually(lambda: len(said(instance_id)) > 1)
    assert [found.levelname for found in said(instance_id)[:2]] == ["ERROR", "DEBUG"]
