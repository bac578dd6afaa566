"""Retries and timeouts, which the database carries out."""

import random
import threading
from collections import Counter
from datetime import timedelta

import pytest

import dtpg
from tests.support.programs import eventually

HOUR = timedelta(hours=1)


def policy(attempts, **options):
    return dtpg.RetryPolicy(first_retry_interval=HOUR, max_number_of_attempts=attempts, **options)


def calling(name, **options):
    async def call(ctx, value):
        try:
            return await ctx.call_activity(name, input=value, **options)
        except dtpg.TaskFailedError as error:
            return f"{type(error).__name__}: {error.details.message}"

    return call


def test_parallel_retries_in_any_order_each_take_one_task_and_leave_no_timer(hub):
    runs, keys = Counter(), set()
    gates = {(n, attempt): threading.Event() for n in range(40) for attempt in (1, 2, 3)}
    minimal = dtpg.RetryPolicy(first_retry_interval=timedelta(0), max_number_of_attempts=3)
    fan_outs, shuffle = (range(20), range(20, 40)), random.Random(1).shuffle

    def flaky(ctx, number):
        runs[number] += 1
        keys.add((number, ctx.idempotency_key))
        gates[number, ctx.attempt].wait()
        return number // (ctx.attempt // 3)

    async def fan_out_twice(ctx, _):
        return [
            await dtpg.when_all(
                ctx.call_activity(flaky, input=number, retry_policy=minimal) for number in numbers
            )
            for numbers in fan_outs
        ]

    def end_attempts_in_random_order(numbers):
        """Returns the numbers in the order of their last attempts."""
        order, ended, completed = [*numbers] * 3, Counter(), []
        shuffle(order)
        for number in order:
            ended[number] += 1
            eventually(lambda n=number: runs[n] == ended[n])
            gates[number, ended[number]].set()
            if ended[number] == 3:
                completed.append(number)
                eventually(lambda n=number: str(n) in results())
        return completed

    def results():
        return [event.result for event in hub.events("i", dtpg.TaskCompletedEvent)]

    hub.serve(activities=[flaky])
    hub.start(fan_out_twice, instance_id="i")
    completed = []
    for numbers in fan_outs:  # a new worker for each, so that the second replays the first's order
        with hub.serve(fan_out_twice):
            completed += end_attempts_in_random_order(numbers)
    assert hub.output("i") == [list(numbers) for numbers in fan_outs]
    assert list(map(int, results())) == completed != sorted(completed)
    assert runs == dict.fromkeys(range(40), 3)
    assert len(keys) == len({key for _, key in keys}) == 40
    assert len(hub.events("i", dtpg.TaskScheduledEvent)) == 40
    assert hub.events("i", dtpg.TimerCreatedEvent) == []
    assert (hub.count("timers"), hub.count("work_items")) == (0, 0)


@pytest.mark.parametrize(
    ("retry_policy", "hours"),
    [
        (policy(5, backoff_coefficient=2, max_retry_interval=5 * HOUR), [0, 1, 3, 7, 12]),
        (policy(100, retry_timeout=2.5 * HOUR), [0, 1, 2]),
    ],
)
def test_attempts_follow_the_policy_and_replay_the_same_much_later(hub, retry_policy, hours):
    began, ran_at = hub.now, []

    def failing(ctx, _):
        ran_at.append(round((hub.value("select dtpg.now()") - began) / HOUR))
        raise ValueError(f"attempt {ctx.attempt}")

    worker = hub.serve(call := calling("failing", retry_policy=retry_policy), activities=[failing])
    assert hub.run(call, instance_id="i") == f"TaskFailedError: attempt {len(hours)}"
    assert ran_at == hours
    hub.advance(1000 * HOUR)
    worker.check_replay([hub.events("i")])


def test_a_backoff_never_overflows(hub):
    steep = '{"first": 1, "attempts": 2147483647, "backoff": 1e300}'
    assert hub.value("select dtpg.retry_at(%s, 2000000000, now()) > now()", steep)


def test_a_non_retryable_error_is_retried_at_no_level(hub):
    runs = []

    class DeclinedError(dtpg.NonRetryableError): ...

    def charge(ctx, _):
        runs.append(ctx.attempt)
        raise DeclinedError("no funds")

    async def nest(ctx, levels):
        if levels:
            await ctx.call_sub_orchestrator(nest, input=levels - 1, retry_policy=policy(3))
        await ctx.call_activity(charge, retry_policy=policy(3))

    hub.serve(nest, activities=[charge])
    with pytest.raises(dtpg.OrchestrationFailedError, match="no funds"):
        hub.run(nest, 2)
    assert runs == [1]


def test_a_waiting_retry_shows_its_failure_and_resumes_from_the_heartbeat(hub):
    def resuming(ctx, _):
        if ctx.last_heartbeat is None:
            ctx.heartbeat({"row": 41})
            raise OSError("disk")
        return ctx.last_heartbeat

    hub.serve(call := calling("resuming", retry_policy=policy(2)), activities=[resuming])
    instance_id = hub.start(call)
    eventually(lambda: hub.waiting_for(instance_id, "activity").state == "delayed")
    wait = hub.waiting_for(instance_id, "activity")
    assert (wait.attempt, wait.last_failure.message) == (2, "disk")
    assert hub.finish(instance_id).get_output() == {"row": 41}


def test_an_attempt_that_runs_too_long_is_retried_and_its_result_discarded(hub):
    attempts, release = [], threading.Event()

    def hanging(ctx, _):
        attempts.append(ctx)
        release.wait(20)
        return "too late"

    brief = timedelta(milliseconds=100)
    at_once = dtpg.RetryPolicy(first_retry_interval=timedelta(0), max_number_of_attempts=2)
    hub.serve(call := calling("hanging", timeout=brief, retry_policy=at_once), activities=[hanging])
    instance_id = hub.start(call)
    output = hub.output(instance_id)
    assert output == 'TaskTimeoutError: Activity "hanging" did not finish within 0.1 s.'
    eventually(lambda: [ctx.cancelled for ctx in attempts] == [True, True])
    release.set()
    assert len(attempts) == 2
    assert hub.events(instance_id, dtpg.TaskCompletedEvent) == []


def test_a_name_that_nobody_hosts_shows_as_such_and_drains_later(hub):
    def shipp(ctx, _):
        return "shipped"

    hub.serve(call := calling("shipp", timeout=HOUR))
    instance_id = hub.start(call)
    hub.advance(2 * HOUR)
    wait = hub.waiting_for(instance_id, "activity", "shipp")
    assert (wait.state, wait.live_workers, wait.attempt) == ("pending", 0, 1)
    assert hub.now - wait.since >= 1.9 * HOUR
    assert hub.route("activity", "shipp").last_worker_seen_at is None
    hub.serve(activities=[shipp])
    assert hub.output(instance_id) == "shipped"


def test_a_start_timeout_ends_the_wait_for_a_worker_without_a_retry(hub):
    hub.serve(call := calling("shipp", start_timeout=HOUR, retry_policy=policy(5)))
    began = hub.now
    assert hub.run(call) == 'TaskTimeoutError: No worker took activity "shipp" within 3600 s.'
    assert HOUR <= hub.now - began < 2 * HOUR
    assert hub.count("work_items") == 0


def test_demand_counts_running_and_due_work_but_no_distant_timer(hub):
    has_begun, release = threading.Event(), threading.Event()

    def long(ctx, _):
        has_begun.set()
        release.wait(20)

    async def flow(ctx, _):
        await ctx.call_activity(long)
        await ctx.create_timer(HOUR)

    def demand(kind, name):
        return hub.value("select dtpg.demand(%s, %s)", kind, name)

    worker = hub.serve(flow, activities=[long])
    instance_id = hub.start(flow)
    assert has_begun.wait(20)
    assert demand("activity", "long") == 1
    release.set()
    hub.waiting_for(instance_id, "timer")
    worker.stop()
    assert (demand("activity", "long"), demand("orchestration", "flow")) == (0, 0)
    hub.advance(2 * HOUR)
    assert (demand("orchestration", "flow"), demand("orchestration", "unknown")) == (1, 0)


@pytest.mark.parametrize(
    "wrong",
    [
        {"first_retry_interval": -HOUR},
        {"first_retry_interval": 5},
        {"max_number_of_attempts": 0},
        {"backoff_coefficient": float("nan")},
        {"retry_timeout": -HOUR},
    ],
)
def test_a_wrong_policy_is_refused_by_its_field(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        dtpg.RetryPolicy(**{"first_retry_interval": HOUR, "max_number_of_attempts": 2, **wrong})
