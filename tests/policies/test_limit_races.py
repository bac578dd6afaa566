"""Nothing slips past a limit while a rewind, or the limit itself, is taking effect."""

from concurrent.futures import ThreadPoolExecutor

from dtpg.store.connect import connect
from tests.support.programs import eventually


async def limited(ctx, fails):
    await ctx.call_activity("check", input=fails)
    await ctx.wait_for_external_event("go")


async def parent(ctx, _):
    await ctx.call_sub_orchestrator(limited, input=True, instance_id="child")


def running(hub):
    query = "select instance_id from dtpg.instances where name = 'limited' and status = 'running'"
    return [instance_id for (instance_id,) in hub.rows(query)]


def rewound_beside_a_newcomer(hub):
    """The parent is rewound and has no worker yet, and another instance wants the one slot."""
    is_broken = [True]

    def check(ctx, fails):
        if fails and is_broken:
            raise ValueError

    hub.client.set_limit("orchestration", limited, concurrency=1)
    hub.serve(limited, activities=[check])
    with hub.serve(parent):
        hub.wait(hub.start(parent, instance_id="parent"))
    is_broken.clear()
    hub.client.rewind_orchestration("parent")
    hub.start(limited, instance_id="newcomer")
    eventually(lambda: hub.state("newcomer").waiting_on[0].state == "limited")


def test_a_rewind_keeps_the_slot_of_the_child_that_it_is_about_to_reopen(hub):
    rewound_beside_a_newcomer(hub)
    hub.serve(parent)
    hub.waiting_for("child", "event")
    assert running(hub) == ["child"]
    hub.client.raise_orchestration_event("child", "go")
    hub.waiting_for("newcomer", "event")


def test_a_slot_that_is_kept_for_a_child_is_freed_when_its_parent_ends(hub):
    rewound_beside_a_newcomer(hub)
    hub.client.terminate_orchestration("parent")
    hub.waiting_for("newcomer", "event")
    assert running(hub) == ["newcomer"]


def test_a_worker_that_registers_while_a_limit_is_being_set_keeps_to_it(hub):
    hub.client.schedule_many(limited, [False] * 5)
    with ThreadPoolExecutor() as threads, connect(hub.url) as setter:
        with setter.transaction():
            setter.execute(
                "select dtpg.set_limit(('orchestration', 'limited', 2, null, '1 s', null))"
            )
            serving = threads.submit(hub.serve, limited)
            waiting = """select from pg_locks join pg_database d on d.oid = database
                where locktype = 'advisory' and not granted and datname = current_database()"""
            eventually(lambda: serving.done() or hub.rows(waiting))
        serving.result()
    eventually(lambda: len(running(hub)) >= 2)
    hub.settle()
    assert len(running(hub)) == hub.client.limits()[0].in_use == 2
