"""Release 0.1 itself leaves work in every state, all of which must go on after the migration."""

from datetime import timedelta

import pytest

import dtpg
from dtpg.store.migrate import migrate
from tests.support.direct import DirectWorker
from tests.support.hub import Hub
from tests.support.programs import eventually

PRIORITIES = range(-9, 10)

# Both releases run this code.
CODE = """
from datetime import timedelta
import dtpg

async def job(ctx, then):
    match then:
        case None:
            return None
        case "event":
            return await ctx.wait_for_external_event("go")
        case "fan out":
            return await dtpg.when_all([
                ctx.call_activity("ranked", input=[priority, place], priority=priority)
                for place in (2, 1) for priority in range(-9, 10)])
        case "retry":
            policy = dtpg.RetryPolicy(
                first_retry_interval=timedelta(days=1), max_number_of_attempts=2)
            return await ctx.call_activity("failing", input=then, retry_policy=policy)
    return [await ctx.call_activity("echo", input=1), await ctx.call_activity(then, input=then)]

def echo(ctx, value):
    return value

def counter(ctx, amount):
    ctx.set_state(ctx.get_state(int, 0) + amount)
"""

# A program for 0.1, on which the steps below build.
OPENING = """
import datetime, uuid, psycopg
from dtpg.model.exchange import Batch, Head, Slots, Turn, decode_claimed_turns
from dtpg.model.leases import Registration
from dtpg.store import scheduler
from dtpg.store.session import Session

client = dtpg.Client()
db = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)

def start(instance_id, then=None, name="job", **options):
    client.schedule_new_orchestration(name, input=then, instance_id=instance_id, **options)

def until(condition):
    while not db.execute(f"select {condition}").fetchone()[0]:
        time.sleep(0.01)

def claim(kind, name, sdk=False):
    session = Session(os.environ["DATABASE_URL"], "test", 30)
    lease = scheduler.register(
        session, Registration(str(uuid.uuid4()), "dying", "host", 1, True, {kind: {name: []}}, sdk))
    wanted = [Head(kind, name, "", rank << 56) for rank in range(60)]
    reply = scheduler.exchange(session, lease, Batch(wanted=wanted, slots=Slots(**{kind: 9})))
    return session, lease, reply

def kill_twice(kind, name, sdk=False):
    for _ in range(2):
        claim(kind, name, sdk)
        db.execute("update dtpg.leases set seen_at = '2000-01-01' where name = 'dying'")
        db.execute("select dtpg.reap()")

def serve(*names, activities, orchestrator=job):
    worker = dtpg.Worker()
    for name in names:
        worker.add_orchestrator(orchestrator, name=name)
    for name, activity in activities.items():
        worker.add_activity(activity, name=name)
    worker.start()
    return worker

def fail(ctx, _):
    raise ValueError("not repaired yet")

async def bad_deploy(ctx, _):
    await ctx.create_timer(timedelta(days=1))
"""
STEPS = """
# What takes a first turn by one of dtpg's own workers.
client.set_limit("orchestration", "limited", concurrency=1)
client.set_limit("activity", "scarce", concurrency=1)
first = serve("job", "limited", "fatal", "stalling", activities={"echo": echo, "failing": fail})
for instance_id, then, name in [
    ("fanned-out", "fan out", "job"), ("retrying", "retry", "job"), ("rewound", "failing", "job"),
    ("poisoned", "poison", "job"), ("scarce-1", "scarce", "job"), ("scarce-2", "scarce", "job"),
    ("native-2", "event", "job"), ("native-1", "event", "job"), ("suspended", "event", "job"),
    ("native-suspect", "event", "fatal"), ("stalled", "event", "stalling"),
    ("admitted", "event", "limited"),
]:
    start(instance_id, then, name)
    client.wait_for_orchestration_start(instance_id)
    until("not exists (select from dtpg.work_items where name in ('echo', 'job', 'failing') "
          "and position is not null)")
first.stop()
start("held-back", name="limited")
client.suspend_orchestration("suspended")
for instance_id in ("native-2", "native-1", "native-suspect", "suspended", "stalled"):
    client.raise_orchestration_event(instance_id, "go", data=instance_id)
client.rewind_orchestration("rewound")
second = serve("stalling", activities={}, orchestrator=bad_deploy)
until("exists (select from dtpg.instances where stalled_reason is not null)")
second.stop()

# What an SDK's worker has begun.
for name in ("foreign", "foreign-fatal"):
    start(name, name=name, priority=3)
    session, lease, reply = claim("orchestration", name, sdk=True)
    [key] = [turn.key for claims in reply.claims for turn in decode_claimed_turns(claims.items)]
    scheduler.exchange(session, lease, Batch(turns=[Turn(key, reply.token, events="[]")]))
    client.raise_orchestration_event(name, "go")

# Suspects.
start("new-suspect", name="fatal", priority=-2)
client.signal_entity(dtpg.EntityInstanceId("fatal", "suspect"), "add", 1)
kill_twice("orchestration", "fatal")
kill_twice("orchestration", "foreign-fatal", sdk=True)
kill_twice("activity", "poison")
kill_twice("entity", "fatal")

# Claims, among them that of a sticky instance, whose worker is running its activity.
start("claimed", name="taken")
claim("orchestration", "taken")
client.signal_entity(dtpg.EntityInstanceId("taken", "claimed"), "add", 1)
claim("entity", "taken")
claim("activity", "scarce")
start("sticky", "hanging", name="eager")
def hang(ctx, _):
    note("hanging")
    wait_for_file("never")
serve("eager", activities={"echo": echo, "hanging": hang})

# What no worker has touched.
for place in (2, 1):
    client.signal_entity(dtpg.EntityInstanceId("counter", str(place)), "add", 1)
    for priority in range(-9, 10):
        start(f"new {priority} {place}", priority=priority)
start("versioned", version='2,"b')
start("delayed", start_at=datetime.datetime.now(datetime.UTC) + timedelta(days=1))
note("done")
wait_for_file("never")
"""


def in_order(prefix):
    return [f"{prefix}2", f"{prefix}1"]


# The ready items of each queue (kind, name, version, priority, history, is_suspect), in order:
# an activity by its input, and any other by its instance.
READY = {
    **{("orchestration", "job", "", p, "none", False): in_order(f"new {p} ") for p in PRIORITIES},
    **{("activity", "ranked", "", p, "none", False): [f"[{p},2]", f"[{p},1]"] for p in PRIORITIES},
    ("orchestration", "job", "", 0, "native", False): [*in_order("native-"), "rewound"],
    ("orchestration", "job", '2,"b', 0, "none", False): ["versioned"],
    ("orchestration", "limited", "", 0, "none", False): ["held-back"],
    ("orchestration", "foreign", "", 3, "sdk", False): ["foreign"],
    ("orchestration", "foreign-fatal", "", 3, "sdk", True): ["foreign-fatal"],
    ("orchestration", "fatal", "", 0, "native", True): ["native-suspect"],
    ("orchestration", "fatal", "", -2, "none", True): ["new-suspect"],
    ("activity", "poison", "", 0, "none", True): ['"poison"'],
    ("activity", "scarce", "", 0, "none", False): ['"scarce"'],
    ("entity", "counter", "", 0, "none", False): in_order("@counter@"),
    ("entity", "fatal", "", 0, "none", True): ["@fatal@suspect"],
}
CLAIMED = [
    ("@taken@claimed", "entity", "taken"),
    ("claimed", "orchestration", "taken"),
    ("scarce-1", "activity", "scarce"),
    ("sticky", "activity", "hanging"),
    ("sticky", "orchestration", "eager"),
]
PARKED = [
    ("delayed", "orchestration", "job"),
    ("retrying", "activity", "failing"),
    ("stalled", "orchestration", "stalling"),
]
OUTPUTS = {
    **{f"new {p} {place}": None for p in PRIORITIES for place in (1, 2)},
    **dict.fromkeys(["versioned", "held-back", "new-suspect", "claimed", "delayed"]),
    **{name: name for name in ("native-1", "native-2", "native-suspect", "suspended", "admitted")},
    "stalled": "stalled",
    "fanned-out": [[p, place] for place in (2, 1) for p in PRIORITIES],
    "retrying": "retry",
    "rewound": [1, "failing"],
    "poisoned": [1, "poison"],
    "scarce-1": [1, "scarce"],
    "scarce-2": [1, "scarce"],
    "sticky": [1, "hanging"],
}
ENTITIES = [("counter", "1"), ("counter", "2"), ("fatal", "suspect"), ("taken", "claimed")]


@pytest.fixture
def hub(former, first_fleet):
    """Migrated, just after the worker of 0.1 was killed."""
    program = first_fleet.start(CODE + OPENING + STEPS, run="", env=former, wait=False)
    eventually(lambda: len(first_fleet.ledger()) == 2 or program.poll() is not None)
    assert program.poll() is None, program.log()
    program.kill()
    program.wait()
    migrate(first_fleet.url)
    with Hub(first_fleet.url) as migrated:
        yield migrated


def test_each_item_lands_in_its_queue_and_keeps_its_order(hub):
    ready = hub.rows("""
        select q.kind, q.name, q.version, q.priority, q.history, q.is_suspect,
               array_agg(coalesce(w.input, i.instance_id) order by w.position)
        from dtpg.queues q, dtpg.ready_items(q.id) w join dtpg._instances i using (key)
        group by q.id""")
    assert sorted(ready) == sorted((*queue, items) for queue, items in READY.items())

    others = """select i.instance_id, w.kind::text, w.name
        from dtpg.items w join dtpg._instances i using (key) where {} order by 1, 2"""
    assert hub.rows(others.format("worker_id is not null")) == CLAIMED
    assert hub.rows(others.format("position is null")) == PARKED
    assert hub.rows("select name, in_use from dtpg.limits order by 1") == [
        ("limited", 1),
        ("scarce", 1),
    ]


def test_work_that_comes_after_the_migration_waits_behind_what_came_before(hub):
    hub.start("job", instance_id="later", priority=9)
    worker = DirectWorker(hub.url, orchestration=["job"])
    with worker.session:
        keys = [worker.ask("orchestration", "job")[0].key for _ in range(4)]
    ids = dict(hub.rows("select key, instance_id from dtpg._instances"))
    assert [ids[key] for key in keys] == ["new 9 2", "new 9 1", "later", "new 8 2"]


def test_all_of_it_runs_to_its_end(hub):
    hub.rows("update dtpg._workers set seen_at = dtpg.now() - interval '1 hour'")
    hub.rows("select dtpg.reap()")
    code = {}
    exec(CODE, code)
    worker = dtpg.Worker()
    for name in ("job", "limited", "fatal", "stalling", "taken", "eager"):
        worker.add_orchestrator(code["job"], name=name)
    for name in ("echo", "ranked", "failing", "poison", "scarce", "hanging"):
        worker.add_activity(code["echo"], name=name)
    for name in ("counter", "fatal", "taken"):
        worker.add_entity(code["counter"], name)
    hub.host(worker)
    hub.client.resume_orchestration("suspended")
    hub.advance(timedelta(days=2))
    assert hub.state("held-back").runtime_status is dtpg.OrchestrationStatus.PENDING
    hub.client.raise_orchestration_event("admitted", "go", data="admitted")

    assert {name: hub.output(name) for name in OUTPUTS} == OUTPUTS
    entities = [hub.client.get_entity(dtpg.EntityInstanceId(*entity)) for entity in ENTITIES]
    assert [entity.get_state(int) for entity in entities] == [1, 1, 1, 1]

    names = ["foreign", "foreign-fatal"]
    native = DirectWorker(hub.url, orchestration=names)
    sdk = DirectWorker(hub.url, orchestration=names)
    hub.rows("update dtpg._workers set sdk = true where worker_id = %s", sdk.lease.worker_id)
    with native.session, sdk.session:
        for name in names:
            assert native.ask("orchestration", name) == []
            [claim] = sdk.ask("orchestration", name)
            read_to = hub.value("select max(id) from dtpg.inbox where key = %s", claim.key)
            sdk.turn(claim, number=1, read_to=read_to, status="completed", output="7")
            assert hub.output(name) == 7
    assert hub.is_empty("work_items", "timers", "sends")
