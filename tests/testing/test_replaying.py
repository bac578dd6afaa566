"""task_hub replays what it runs, so that a test finds code which would stall after a restart."""

import os
import random
import subprocess
import sys
import uuid
from datetime import UTC, datetime, timedelta

import pydantic
import pytest

import dtpg
from tests.support.hub import Hub

USERS = ["ann", "bob", "cy"]


@pytest.fixture
def hub(url):
    class Replaying(Hub):
        replays = True

    with Replaying(url) as fresh:
        yield fresh


def echo(ctx, value):
    return value


async def random_input(ctx, _):
    await ctx.call_activity(echo, input={"payment": uuid.uuid4()})


async def random_key(ctx, _):
    await ctx.call_activity(echo, input={"kind": 1, uuid.uuid4().hex: 1})


async def random_output(ctx, _):
    return {"draw": random.random()}


async def wall_clock(ctx, _):
    await ctx.create_timer(datetime.now(UTC) + timedelta(days=1))


async def loop_over_a_set(ctx, _):
    await dtpg.when_all([ctx.call_activity(echo, input=user) for user in set(USERS)])


def without_repeats(values):
    return list(set(values))


def helper_lists_a_set(ctx, _):
    yield ctx.call_activity(echo, input=without_repeats(USERS))


async def map_over_a_set(ctx, _):
    await ctx.map(echo, set(USERS), max_concurrency=2)


async def only_at_first(ctx, is_last):
    if not is_last:
        await random_input(ctx, None)
        ctx.continue_as_new(True)


async def parent(ctx, _):
    await ctx.call_sub_orchestrator(random_input)


@pytest.mark.parametrize(
    ("code", "named"),
    [
        (random_input, r"`input\.payment`"),
        (random_key, "from one replay to the next"),
        (random_output, r"`output\.draw`"),
        (wall_clock, "create a timer.*fire_at"),
        (loop_over_a_set, "sets were iterated"),
        (helper_lists_a_set, "sets were iterated"),
        (map_over_a_set, "sets were iterated"),
        (only_at_first, r"`input\.payment`"),
        (parent, '"random_input"'),
    ],
)
def test_run_raises_for_code_that_replays_differently(hub, code, named):
    hub.serve(*{code, random_input}, activities=[echo])
    with pytest.raises(dtpg.NonDeterminismError, match=named):
        hub.run(code)


class Greeter:
    def greet(self, user):
        return f"hello {user}"


class LoudGreeter(Greeter):
    __mark = "!"

    def greet(self, user):
        return super().greet(user) + self.__mark


def test_sound_code_is_replayed_once_and_its_activities_are_not(hub):
    runs, calls = [], []

    async def flow(ctx, users: set[str]):
        runs.append(ctx.is_replaying)
        await ctx.call_activity("note", input={"users": {user for user in users if user}})
        for number in set(range(3)):
            await ctx.call_activity("note", input=[number, ctx.new_uuid()])
        for user in sorted(users):
            await ctx.call_activity("note", input=LoudGreeter().greet(user))
        await ctx.create_timer(timedelta(days=1))
        return {user: dict.fromkeys("a", users) for user in users}

    hub.serve(flow)
    hub.mock("note", lambda ctx, value: calls.append(value))
    assert hub.run(flow, set(USERS)).keys() == set(USERS)
    hub.check_replay()
    assert (runs, len(calls)) == ([False, True], 7)


USERS_TESTS = """
import uuid
from unittest import mock
import dtpg

worker = dtpg.Worker()
PREFIX = "real"

@worker.orchestrator
async def flow(ctx, is_random):
    await ctx.call_activity("unhosted", input=f"{PREFIX} {is_random and uuid.uuid4()}")

def start(task_hub, is_random):
    task_hub.host(worker)
    task_hub.client.schedule_new_orchestration(flow, input=is_random)
    task_hub.settle()

def test_unsound(task_hub):
    start(task_hub, True)

def test_on_purpose(task_hub):
    task_hub.replays = False
    start(task_hub, True)

def test_patched(task_hub, monkeypatch):
    monkeypatch.setitem(globals(), "PREFIX", "patched")
    start(task_hub, False)

@mock.patch(f"{__name__}.PREFIX", "patched")
def test_patch_that_ends_with_the_test(task_hub):
    start(task_hub, False)
"""


def test_a_test_fails_for_an_instance_that_it_never_finished(server_url, tmp_path):
    (tmp_path / "test_user.py").write_text(USERS_TESTS, encoding="utf-8")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest"],
        env={**os.environ, "DTPG_TEST_DATABASE_URL": server_url},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "FAILED test_user.py::test_unsound" in result.stdout, result.stdout
    assert "1 failed, 3 passed" in result.stdout


class Team(pydantic.BaseModel):
    users: set[str] = set()
    admins: frozenset[str] = frozenset()


class SortedTeam(Team):
    @pydantic.field_serializer("users")
    def in_order(self, users):
        return sorted(users)


class Ticket(pydantic.BaseModel):
    id: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)


def run_with_input(hub, make_input):
    async def send(ctx, _):
        return await ctx.call_activity(echo, input=make_input())

    worker = dtpg.Worker()
    worker.add_orchestrator(send)
    worker.add_activity(echo)
    hub.host(worker)
    return hub.run(send)


@pytest.mark.parametrize("name", ["users", "admins"])
def test_a_set_that_a_model_dumps_as_a_list_is_found(hub, name):
    with pytest.raises(dtpg.NonDeterminismError, match=f"input.{name}"):
        run_with_input(hub, lambda: Team(**{name: USERS}).model_dump(mode="json"))


def test_a_dumped_set_that_is_sorted_or_stays_a_set_passes(hub):
    def make_input():
        return [SortedTeam(users=USERS).model_dump(mode="json"), Team(users=USERS).model_dump()]

    assert run_with_input(hub, make_input)[0]["users"] == USERS


def test_the_stall_names_a_default_factory_as_a_cause(hub):
    with pytest.raises(dtpg.NonDeterminismError, match=r"input\.id.*default_factory"):
        run_with_input(hub, Ticket)
