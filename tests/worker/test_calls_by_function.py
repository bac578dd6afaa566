"""A call by function reaches the code that it names, or is refused."""

import dataclasses
import functools
import gc
import weakref

import pytest

import dtpg
from dtpg.model.names import result_decoder, target_of


class Gateway:
    def charge(self, ctx, cents): ...

    @classmethod
    def refund(cls, ctx, cents): ...


class Sandbox(Gateway):
    def charge(self, ctx, cents): ...


def made():
    def price(ctx, cents): ...

    return price


def wrapped(fn):
    @functools.wraps(fn)
    def wrapper(ctx, value):
        return fn(ctx, value)

    return wrapper


def namesake():
    def price(ctx, euros): ...

    return price


def with_wrapper():
    inner = made()
    return inner, wrapped(inner)


def with_partial():
    inner = made()
    return inner, functools.update_wrapper(functools.partial(inner), inner)


PAIRS = {
    "two objects": lambda: (Gateway().charge, Gateway().charge),
    "an override": lambda: (Gateway().charge, Sandbox().charge),
    "a class method": lambda: (Gateway.refund, type("Other", (Gateway,), {}).refund),
    "two closures": lambda: (made(), made()),
    "one name": lambda: (made(), namesake()),
    "a wrapper": with_wrapper,
    "a partial": with_partial,
}


def routed(fn):
    return target_of("activity", fn).name


@pytest.mark.parametrize("pair", PAIRS)
def test_code_that_looks_alike_is_routed_apart_or_refused(pair):
    first, second = PAIRS[pair]()
    worker = dtpg.Worker()
    worker.add_activity(first)
    refused = pytest.raises(dtpg.InvalidArgumentError, match="is not registered, but")
    with worker._registry.running(), refused:
        routed(second)
    worker.add_activity(second, name="second")
    assert (routed(first), routed(second)) == (first.__name__, "second")


def test_an_orchestrator_is_refused_only_by_the_code_of_its_own_worker(hub):
    hosted, unhosted = made(), made()

    async def flow(ctx, _):
        await ctx.call_activity(unhosted)

    async def elsewhere(ctx, _):
        await ctx.call_activity(unhosted)

    hub.serve(flow, activities=[hosted])
    hub.serve(elsewhere)
    assert "other code of that name" in hub.wait(hub.start(flow)).failure_details.message
    assert hub.output(hub.start(elsewhere)) is None


def test_a_worker_that_is_not_running_refuses_nothing():
    worker = dtpg.Worker()
    worker.add_activity(made())
    assert routed(made()) == "price"


def test_a_function_reaches_what_was_put_in_its_place_on_purpose():
    inner, wrapper = with_wrapper()
    for stand_in in (wrapper, lambda ctx, cents: None):
        worker = dtpg.Worker()
        worker.add_activity(stand_in, name="price")
        with worker._registry.running():
            assert routed(inner) == "price"


def test_an_activity_and_an_orchestrator_of_one_function_keep_their_names():
    worker, fn = dtpg.Worker(), made()
    worker.add_activity(fn, name="step")
    worker.add_orchestrator(fn, name="flow")
    assert (routed(fn), target_of("orchestration", fn).name) == ("step", "flow")


def test_equal_callable_objects_are_told_apart():
    @dataclasses.dataclass
    class Scale:
        def __call__(self, ctx, value: int) -> int: ...

    worker, one, other = dtpg.Worker(), Scale(), Scale()
    worker.add_activity(one, name="one")
    worker.add_activity(other, name="other")
    assert (routed(one), routed(other), result_decoder(one)("1", "result")) == ("one", "other", 1)


def test_registering_keeps_no_object_alive():
    worker, gateways = dtpg.Worker(), [Gateway()]
    worker.add_activity(gateways[0].charge, name="gone")
    alive = weakref.ref(gateways.pop())
    del worker
    gc.collect()
    assert alive() is None
