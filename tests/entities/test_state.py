"""What an entity stores is what it reads back, also when replicas know different fields."""

import json
import typing
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from typing import Any

import pydantic
import pytest

import dtpg
from dtpg.model.entity_state import EntityState
from tests.entities.kinds import call, operate


@dataclass(frozen=True)
class Item:
    sku: str
    count: int = 1


class Owner(typing.TypedDict, total=False):
    name: str
    phone: str


@dataclass
class Cart:
    items: list[Item] = field(default_factory=list)
    saved: dict[str, Item] = field(default_factory=dict)
    seen: set[Item] = field(default_factory=set)
    last: Item | None = None
    owner: Owner = field(default_factory=dict)


def item(sku, count=1):
    """As newer code has stored it."""
    return {"sku": sku, "count": count, "colour": f"of {sku}"}


def known(sku):
    return {"sku": sku, "count": 1}


NEW = {"sku": "z", "count": 2}
STORED = {
    "items": [item("a"), item("b"), item("c")],
    "saved": {"x": item("x"), "y": item("y")},
    "seen": [item("s")],
    "last": item("l"),
    "owner": {"name": "n", "phone": "1", "email": "e"},
    "points": 507,
}


def written(annotation, stored, change):
    state = EntityState(json.dumps(stored))
    state.set(change(state.get(annotation, None)))
    return json.loads(state.payload)


@pytest.mark.parametrize(
    ("name", "change", "expected"),
    [
        ("items", lambda cart: cart.items[::-1], [item("c"), item("b"), item("a")]),
        ("items", lambda cart: [*cart.items[1:], Item("d")], [item("b"), item("c"), known("d")]),
        ("items", lambda cart: [*cart.items[:2], Item("d")], [item("a"), item("b"), known("d")]),
        ("items", lambda cart: [*cart.items[1:], Item("z", 2)], [*STORED["items"][1:], NEW]),
        ("items", lambda cart: [cart.saved["x"]], [item("x")]),
        ("saved", lambda cart: {"y": replace(cart.saved["y"], count=2)}, {"y": item("y", 2)}),
        ("last", lambda cart: cart.items[0], item("a")),
        ("last", lambda cart: None, None),
        ("owner", lambda cart: {"name": "n"}, {"name": "n", "email": "e"}),
        ("owner", lambda cart: {"name": "m"}, {"name": "m"}),
        ("last", lambda cart: Item("z", 2), NEW),
    ],
)
def test_unknown_fields_follow_their_object_and_deleted_keys_stay_deleted(name, change, expected):
    changed = written(Cart, STORED, lambda cart: replace(cart, **{name: change(cart)}))
    assert changed == {**STORED, name: expected}


def test_a_new_object_gets_nothing_of_one_that_has_moved():
    def rotate(cart):
        cart.items, cart.last = [cart.last], Item("new")
        return cart

    assert written(Cart, STORED, rotate) == {**STORED, "items": [item("l")], "last": known("new")}


def test_a_models_unknown_fields_survive_but_a_key_that_it_renames_does_not():
    class Person(pydantic.BaseModel):
        full_name: str
        nickname: str | None = None

        @pydantic.model_validator(mode="before")
        @classmethod
        def rename(cls, data):
            return {"full_name": data["name"]} if "name" in data else data

    def rename(person):
        return person.model_copy(update={"full_name": "b"})

    assert written(Person, {"full_name": "a", "age": 1}, rename) == {"full_name": "b", "age": 1}
    assert written(Person, {"name": "a"}, rename) == {"full_name": "b"}


def test_a_state_of_another_type_replaces_the_old_one():
    assert written(Cart, STORED, lambda cart: cart.items[0]) == known("a")


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (None, {7: 1}, "has the key 7"),
        (dict[str, int], {7: 1}, "has the key 7"),
        (Item, Item("a", 1.5), "`count`"),
    ],
)
def test_a_state_that_would_not_be_read_back_equal_is_refused(annotation, value, message):
    state = EntityState(None)
    state.get(annotation, None)
    with pytest.raises(dtpg.PayloadError, match=message):
        state.set(value)


@pytest.mark.parametrize("annotation", [None, dict[str, Any]])
def test_values_in_a_state_without_a_type_are_read_back_as_plain_data(annotation):
    value = {"seen": [(1, 2)], "on": date(2030, 1, 1)}
    assert written(annotation, {}, lambda _: value) == {"seen": [[1, 2]], "on": "2030-01-01"}


def test_a_counter_may_be_stored_and_read_as_plain_data():
    assert written(None, {"a": 1}, Counter) == {"a": 1}


def test_an_operation_of_old_code_keeps_what_new_code_stored(hub):
    def cart(ctx, stored=None):
        ctx.set_state(stored or replace(ctx.get_state(Cart), last=None))

    hub.serve(operate, entities=[cart])
    entity = dtpg.EntityInstanceId("cart", "k")
    call(hub, entity, "new", STORED)
    call(hub, entity, "old")
    assert hub.client.get_entity(entity).get_typed_state() == {**STORED, "last": None}


class Score(pydantic.BaseModel):
    points: int = 0
    by_price: dict[float, Item] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def renamed(cls, data):
        return {"points" if key == "score" else key: part for key, part in data.items()}

    @pydantic.computed_field
    def double(self) -> int:
        return 2 * self.points


def test_unknown_fields_survive_a_state_that_is_written_as_a_dict():
    stored = {"points": 1, "by_price": {}, "tier": "gold"}
    assert written(Score, stored, Score.model_dump) == {**stored, "double": 2}
    assert written(Item, item("a"), asdict) == item("a")


def test_renamed_respelled_and_computed_keys_go_and_unknown_ones_stay():
    stored = {"score": 1, "double": 2, "by_price": {"1": item("a")}, "tier": "gold"}
    changed = written(Score, stored, lambda read: read.model_copy(update={"points": 7}))
    assert changed == {"points": 7, "by_price": {"1.0": item("a")}, "tier": "gold"}


@dataclass
class Job:
    status: str
    title: str
    owner: str = ""


def job(status, title, owner=""):
    return {"status": status, "title": title, "owner": owner}


def test_a_shared_status_does_not_make_a_new_item_the_heir_of_a_removed_one():
    stored = [job("open", title, f"{title}'s") | {"due": title} for title in "ab"]
    changed = written(list[Job], stored, lambda jobs: [jobs[1], Job("open", "c", "c's")])
    assert changed == [stored[1], job("open", "c", "c's")]


@pytest.mark.parametrize("sku", ["a", "b"])
def test_a_new_list_item_inherits_nothing_from_one_with_the_same_text(sku):
    stored = [item("a", 1), item("a", 2), item("b", 1), item("b", 2)]
    new = {"sku": sku, "count": 9}
    assert written(list[Item], stored, lambda old: [*old[1:], Item(sku, 9)]) == [*stored[1:], new]
    assert written(list[Item], stored, lambda old: [Item(sku, 9)]) == [new]
    again = written(list[Item], stored, lambda old: [*old[1:], Item("a", 1)])
    assert again == [*stored[1:], known("a")]


def test_a_changed_copy_in_the_same_place_or_with_the_same_id_keeps_unknown_fields():
    stored = job("open", "a") | {"due": 1}
    changed = written(
        dict[str, Job], {"k": stored}, lambda jobs: {"k": replace(jobs["k"], status="done")}
    )
    assert changed == {"k": stored | {"status": "done"}}

    row = pydantic.create_model("Row", id=(int, ...), text=(str, ...))
    rows = [{"id": at, "text": "old", "due": at} for at in (1, 2)]
    changed = written(list[row], rows, lambda old: [row(id=2, text="new"), row(id=3, text="old")])
    assert changed == [{"id": 2, "text": "new", "due": 2}, {"id": 3, "text": "old"}]


def test_a_model_made_from_the_states_dict_keeps_its_other_keys_unless_it_renames_one():
    account = pydantic.create_model("Account", cents=(int, 0))
    stored = {"cents": 1, "frozen": True}
    assert written(dict, stored, account.model_validate) == stored
    assert written(None, stored, lambda old: account(cents=old.pop("frozen") + 1)) == {"cents": 2}
    assert written(dict, {"sum": 1}, lambda old: account(cents=old["sum"])) == {"cents": 1}


def test_an_unclear_copy_is_refused_only_if_there_are_fields_to_inherit():
    def change(jobs):
        return [replace(jobs[0], status="done")]

    assert written(list[Job], [job("open", "a", "b")], change) == [job("done", "a", "b")]
    with pytest.raises(dtpg.PayloadError, match=r"new Job at `0`.*\(due\)"):
        written(list[Job], [job("open", "a", "b") | {"due": 1}], change)
    with pytest.raises(dtpg.PayloadError, match=r"new Item at `0`.*\(colour\)"):
        written(list[Item], STORED["items"], lambda old: [replace(old[2], count=2)])


def test_deleting_the_state_drops_its_unknown_fields():
    state = EntityState(json.dumps(item("a")))
    state.get(Item, None)
    state.set(None)
    state.set(Item("b"))
    assert json.loads(state.payload) == known("b")


def test_a_state_that_fits_two_members_of_a_union_is_not_guessed():
    @dataclass
    class Refund:
        sku: str
        count: int

    state = EntityState(None)
    state.set(Refund("a", 1))
    with pytest.raises(dtpg.PayloadError, match=r"both Item and .*Refund"):
        state.get(Item | Refund, None)
    seen = dtpg.EntityMetadata(dtpg.EntityInstanceId("a", "k"), None, 0, True, state.payload, None)
    with pytest.raises(dtpg.PayloadError, match=r"both Item and .*Refund"):
        seen.get_state(Item | Refund)
